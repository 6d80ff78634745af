"""Tries the ways to lower a tile kernel, from the fastest."""

from __future__ import annotations

from cubepy.errors import CompileError
from cubepy.ir.nodes import Function
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.tiles.engine import Engine
from cubepy.tiles.hopper.warpgroups import lower_for_warpgroups
from cubepy.tiles.lower import Lowering
from cubepy.tiles.matmul.loops import straighten_loops
from cubepy.tiles.matmul.order import order_instances
from cubepy.tiles.matmul.product import ProductEngine
from cubepy.transforms.dead_code import remove_dead_code


def lower_tiles(function: Function, target: Target, notes: list[Note]) -> Function:
    function = order_instances(straighten_loops(function))
    if target.has("warpgroups") and (found := lower_for_warpgroups(function, target, notes)):
        return found
    products = [op for op in function.walk() if op.name == "tile_mma"]

    def lowered(frugal: bool) -> Function:
        engine = ProductEngine(function, target, products, frugal) if products else Engine()
        found = remove_dead_code(Lowering(function, target, engine, frugal).run())
        notes.extend(engine.notes)
        return found

    try:
        return lowered(frugal=False)
    except CompileError:  # shared memory ran out
        return lowered(frugal=True)
