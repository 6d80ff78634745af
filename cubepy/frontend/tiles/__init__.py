"""Tiles and partitions as values, and the functions of `cubepy.tile`.

These only emit the IR's `tile_` operations. The package `cubepy.tiles` compiles them further.
"""

from cubepy.frontend.tiles import (  # noqa: F401  (importing each one registers it)
    accesses,
    constructors,
    products,
    tile_handlers,
    tile_reductions,
)
