"""How data and work are laid over a cube's threads, for the tile compiler and the scheduler.

These are building blocks that emit IR through a `Builder`. None of them is a pass, and none knows
what a tile operation is. Those that take a `Layout` (see `ir.layouts`) build on one another:

    blocking        the default layout, which coalesces accesses
    unit_groups     a unit's share of the addresses; conversion from one layout to another
    shared_tiles    tiles in shared memory, padded or swizzled against bank conflicts
    collectives     reductions and scans along a layout's axes
"""
