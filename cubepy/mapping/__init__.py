"""How data and work are laid over a cube's threads, for the tile compiler and the scheduler."""
