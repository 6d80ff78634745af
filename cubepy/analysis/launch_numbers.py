"""Finds the launch parameters that a kernel's best schedule depends on.

They are the grid's extents, and the sizes and scalars that give trip counts or scale indexes. The
launch path (`launch/sizes.py`) reads them at each launch, to pick the program that suits them.
"""

from __future__ import annotations

from cubepy.analysis.dependence import LOADED, Dependence
from cubepy.ir.facts import Slot
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import Effect, effects
from cubepy.ir.types import i32, i64

_SCALES = ("mul", "floordiv", "mod")


def numbers_that_matter(function: Function) -> tuple[Slot, ...]:
    """Their slots. There are none if the kernel needs no choice of schedule.

    That is so of an elementwise kernel over one axis, and of one whose units cooperate.
    """
    ops, grid = list(function.walk()), function.grid
    if grid.tiled or any(effects(op) & Effect.CONVERGENT for op in function.body.ops):
        return ()
    dependence = Dependence(function, by_any_position=True)
    accesses = [op for op in ops if "buffer" in op.attrs and op.buffer.space == "global"]
    loops = [op for op in ops if op.name == "loop"]
    indexing = _producers([op.args[0] for op in accesses])
    guards = _producers([op.args[0] for op in ops if op.name == "if"])
    scaling = [
        op for op in indexing + guards if op.name in _SCALES and dependence.variables(op.result)
    ]
    divides = any(_divides(op) and dependence.variables(op.result) for op in indexing + guards)
    scattered = [op for op in accesses if dependence.of(op.args[0]) & LOADED or op.name == "atomic"]
    if grid.linear and not (loops or divides or any(op.name == "atomic" for op in scattered)):
        return ()
    limits = [op for op in guards if op.name in ("lt", "le") and dependence.variables(op.result)]
    seeds = [op.args[0] for op in loops]
    seeds += [x for op in scaling + limits * bool(loops) for x in op.args if not dependence.of(x)]
    slots = [op.attrs["slot"].number for op in _producers(seeds) if op.name == "param"]
    slots += [
        Slot("length", i32 if op.buffer.small else i64, op.buffer.argument)
        for op in scattered
        if op.buffer.argument is not None
    ]
    extents = [
        Slot("extent", i32 if grid.small else i64, axis=n) for n in range(1 if grid.linear else 3)
    ]
    return tuple(dict.fromkeys(extents + [slot for slot in slots if slot.is_size]))


def _divides(op: Op) -> bool:
    return op.name in ("floordiv", "mod", "shr", "and") and op.result.type.is_integer


def _producers(values: list[Value]) -> list[Op]:
    """The operations that compute these values, as far back as the loads."""
    found: dict[Op, None] = {}
    for value in values:
        if (op := value.op) and op not in found and op.name != "load":
            found[op] = None
            values += [*op.args, *(x for region in op.regions for x in region.yields)]
    return list(found)
