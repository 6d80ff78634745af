"""Chooses the cubes of a kernel whose units are independent: each is one plane of lanes.

The lanes lie along the axis on which most accesses are consecutive. Where others are consecutive
along a second axis, as in a transposition, each lane also walks some way along that one:

    out[x, y] = a[y, x]      ->      for n in range(32): out[x, y0 + n] = a[y0 + n, x]

which `simd_rows` then turns into wide accesses.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.lanes import Lanes
from cubepy.analysis.uniformity import varying_values
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import EXACTLY_NARROW, Grid
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.schedule.cpu.narrow import wrap_lanes
from cubepy.schedule.units import cooperation, global_accesses, independent_units
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import logical_position, used_axes, within_extent

_REWRITE = "fill the SIMD lanes"
_WALK = 32
_WIDENED_OPS = 200  # in a larger kernel, a wider plane would run out of registers


def form_gangs(function: Function, target: Target, notes: list[Note]) -> Function:
    assert target.plane
    if op := cooperation(function):
        notes.append(Note(_REWRITE, False, "the units of a cube work together", op.location))
        return function
    if function.grid.small and (op := _lock(function)):
        notes.append(Note(_REWRITE, False, "units wait here for a lock", op.location))
        return _Gangs(function, 1, 0, None).run()
    sees_cubes = any(op.attrs.get("kind") in ("unit", "cube") for op in function.walk())
    if sees_cubes and function.grid.dim[0] % target.plane == 0:
        notes.append(Note(_REWRITE, False, "the cubes as written fill them"))
        return function
    along, across = _axes(function)
    width = target.plane
    if 0 < function.grid.narrow[along] < EXACTLY_NARROW and function.grid.small:
        with contextlib.suppress(Declined):
            return _wrapped(function, width, along, notes)
    gangs = _Gangs(function, width, along, across).run()
    if across is None and "avx512bw" in target.arch and (more := _widening(gangs, width)) > 1:
        width *= more
        gangs = _Gangs(function, width, along, across).run()
    reason = f"{width} units along {'XYZ'[along]} run as the lanes of one thread"
    if across is not None:
        reason += f", in blocks of {_WALK} along {'XYZ'[across]}"
    notes.append(Note(_REWRITE, True, reason))
    return gangs


def _wrapped(function: Function, width: int, along: int, notes: list[Note]) -> Function:
    grid, units = function.grid, independent_units(function)
    nearest = sorted(used_axes(grid), key=lambda axis: abs(axis - along))
    beside = next((axis for axis in nearest if not 0 < grid.narrow[axis] < width), None)
    if beside is None:
        raise Declined("every axis is short")
    rows = f"{grid.narrow[along]} units along {'XYZ'[along]}"
    notes.append(Note(_REWRITE, True, f"{width} rows of {rows} run as the lanes of one thread"))
    return wrap_lanes(units, width, along, beside)


def _lock(function: Function) -> Op | None:
    """An atomic that a loop waits on, in a buffer that is written again after the loop.

    In lanes, the unit that holds such a lock would wait for the others to leave the loop.
    """
    ops = list(function.walk())
    for place, loop in enumerate(ops):
        inside = list(loop.walk()) if loop.name == "loop" else []
        later = ops[place + len(inside) :] if inside else []
        released = {op.buffer for op in later if _overwrites(op)}
        for op in inside:
            contended = op.name == "atomic" and op.buffer in released
            if contended and loop.regions[0].yields[0] in depending_on(inside, op.results):
                return op
    return None


def _overwrites(op: Op) -> bool:
    return op.name == "store" or (op.name == "atomic" and op.attrs["kind"] != "load")


def _axes(function: Function) -> tuple[int, int | None]:
    """The axis for the lanes, and the one for each to walk along."""
    if len(used_axes(function.grid)) == 1 or function.grid.folded:
        return 0, None
    affine, loops = Affine(32), [op for op in function.walk() if op.name == "loop"]
    repeated = set(global_accesses(loops))
    consecutive: dict[Op, set[int]] = {}
    votes: Counter[int] = Counter()
    for op in global_accesses(function.body.ops):
        consecutive[op] = {
            position.attrs["axis"] or 0
            for term, factor in affine.of(op.args[0]).terms
            if abs(factor) == 1
            and (position := term.made_by("position"))
            and position.attrs["kind"] == "absolute"
        }
        weight = 16 if op in repeated else 3 if op.name == "store" else 2
        votes.update(dict.fromkeys(consecutive[op], weight))
    along = max(range(3), key=votes.__getitem__)
    if loops or any(op.name == "print" for op in function.walk()):
        return along, None
    varying = varying_values(
        function, lambda op: op.name == "position" and (op.attrs["axis"] or 0) == along
    )
    others = [
        min(axes)
        for op, axes in consecutive.items()
        if axes and along not in axes and op.args[0] in varying
    ]
    return along, others[0] if others else None


def _widening(gangs: Function, width: int) -> int:
    """How many times more lanes pay, where there are registers and masks to spare."""
    ops = list(gangs.walk())
    if len(ops) > _WIDENED_OPS or gangs.buffers_in("local"):
        return 1
    lanes, loops = Lanes(gangs, width), [op for op in ops if op.name == "loop"]
    moving = [
        op for op in global_accesses(loops or gangs.body.ops) if not lanes.uniform(op.args[0])
    ]
    if any(lanes.stride(op.args[0]) != 1 for op in moving):
        return 1
    if not loops:  # narrow items need more lanes to fill a register
        return 4 // max((op.moved[0].type.itemsize for op in moving), default=4)
    # While each trip waits for the last one's result, a second vector comes for free.
    waits = any(result.type.is_float for loop in loops for result in loop.results)
    return 2 if waits or any(op.name == "store" for op in moving) else 1


class _Gangs(Rewriter):
    def __init__(self, function: Function, width: int, along: int, across: int | None) -> None:
        super().__init__(function)
        self.along, self.across, grid = along, across, function.grid
        x, y, z = ({across: _WALK, along: width}.get(axis, 1) for axis in range(3))
        rank = used_axes(grid)[-1] + 1
        self.grid = Grid((width, 1, 1), rank, grid.small, False, grid.folded, (x, y, z))
        self.absolute: list[Value] = []

    def run(self) -> Function:
        return remove_dead_code(dataclasses.replace(super().run(), grid=self.grid))

    def body(self) -> list[Value]:
        b, grid = self.b, self.grid
        assert grid.covers
        self.absolute = [
            b.op("mul", b.position(grid, "cube", axis), size)
            for axis, size in enumerate(grid.covers)
        ]
        self._advance(self.along, b.position(grid, "unit", 0))

        def step(trip: Value, _: list[Value]) -> list[Value]:
            self._advance(self.across or 0, trip)
            inside = within_extent(b, self.function.grid, self.absolute)
            b.if_(inside, lambda: self.region(self.function.body))
            return [TRUE]

        return b.loop(const(i64, 1 if self.across is None else _WALK), [], step)

    def _advance(self, axis: int, distance: Value) -> None:
        self.absolute[axis] = self.b.op("add", self.absolute[axis], distance)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.absolute)]
        return self.copy(op)
