"""Matrix products of tiles on Hopper: warp specialisation, TMA copies and `wgmma`."""
