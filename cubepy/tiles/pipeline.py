"""The entry point of the tile compiler. It tries the ways to lower a kernel, from the fastest.

These are Hopper's warpgroups; then the portable lowering; then, if that needs more shared memory
than there is, the portable lowering with as little as possible.
"""

from __future__ import annotations

from cubepy.errors import CompileError
from cubepy.ir.nodes import Function
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.core.matmul_interface import MatmulLowering
from cubepy.tiles.hopper.warp_specialization import lower_for_warpgroups
from cubepy.tiles.matmul.instance_order import order_instances
from cubepy.tiles.matmul.loop_forms import canonicalize_loops
from cubepy.tiles.matmul.portable import PortableMatmul
from cubepy.transforms.dead_code import remove_dead_code


def lower_tiles(function: Function, target: Target, notes: list[Note]) -> Function:
    function = order_instances(canonicalize_loops(function))
    if target.has("warpgroups") and (found := lower_for_warpgroups(function, target, notes)):
        return found
    products = [op for op in function.walk() if op.name == "tile_mma"]

    def lowered(low_memory: bool) -> Function:
        matmuls = (
            PortableMatmul(function, target, products, low_memory) if products else MatmulLowering()
        )
        found = remove_dead_code(TileLowering(function, target, matmuls, low_memory).run())
        notes.extend(matmuls.notes)
        return found

    try:
        return lowered(low_memory=False)
    except CompileError:  # shared memory ran out
        return lowered(low_memory=True)
