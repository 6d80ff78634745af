"""Tries the ways to lower a tile kernel, from the fastest."""

from __future__ import annotations

from cubepy.errors import CompileError
from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.notes import Note
from cubepy.passes.tiles.engine import Engine
from cubepy.passes.tiles.loops import straighten_loops
from cubepy.passes.tiles.lower import Lowering
from cubepy.passes.tiles.order import order_instances
from cubepy.passes.tiles.product import ProductEngine
from cubepy.passes.tiles.warpgroups import lower_for_warpgroups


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
