"""Gives each thread several neighbouring units of a kernel whose units are independent.

    if i < n:                     if the cube's last i < n:
        out[i] = f(x[i])    ->        a, b, c, d = x[4t], x[4t + 1], x[4t + 2], x[4t + 3]
                                      out[4t], out[4t + 1], ... = f(a), f(b), ...
                                  else: four units one by one, as written

The units run operation by operation, which keeps each one's own order, so arguments may overlap.
`merge_accesses` then makes the neighbouring accesses one. Guards and bounds checks that depend on
the position alone are tested once, ahead, for many units.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.target import Target
from cubepy.ir.types import i32, i64
from cubepy.passes import combine_atomics
from cubepy.passes.affine import Affine
from cubepy.passes.blocks import Block, Run, choose_block
from cubepy.passes.borders import Borders, expose_clamps
from cubepy.passes.box import Span
from cubepy.passes.combine_atomics import Totals, combinable
from cubepy.passes.counted_loops import unroll_short_loops
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.forecast import Forecast
from cubepy.passes.groups import Groups
from cubepy.passes.logical import used_axes
from cubepy.passes.notes import Note
from cubepy.passes.units import Together, Unit

NAME = "re-block"
_FEWEST_COVERED = 16  # along X, by what `Grid.folded` was worked out for


def reblock(function: Function, target: Target, notes: list[Note]) -> Function:
    """Takes what `independent_units` gives, and raises `Declined` if it would not pay."""
    function = expose_clamps(unroll_short_loops(function))
    atomics = combinable(function, notes)
    totals = Totals(function, atomics)
    function = totals.run() if atomics else function
    grid, guess = function.grid, Borders(function).guess
    forecast = Forecast(grid, function.body.ops, used_axes(grid), guess)
    clean = forecast.cleaned(function)
    block = choose_block(clean, bool(atomics))
    reblocked = _Reblocker(function, block).run(forecast, clean, totals, target)
    shape = "x".join(str(run.units) for _, run in sorted(block.runs.items()))
    units = f"{shape} units" if block.units > 1 else "one unit"
    notes.append(Note(NAME, True, f"each thread runs {units}, in cubes of {block.threads} threads"))
    reason = "each cube joins its units' values, and makes one atomic"
    notes += [Note(combine_atomics.NAME, True, reason, op.location) for op in atomics]
    return reblocked


class _Reblocker:
    def __init__(self, function: Function, block: Block) -> None:
        self.function, self.block, self.b = function, block, Builder()
        b, grid = self.b, function.grid
        folded = grid.folded or block.covers[0] < _FEWEST_COVERED
        rank = used_axes(grid)[-1] + 1
        self.grid = Grid((block.threads, 1, 1), rank, grid.small, False, folded, block.covers)
        self.thread = b.position(self.grid, "unit", 0)
        self.runs = [block.runs.get(axis, Run()) for axis in range(3)]
        self.corner = [
            b.op("mul", b.position(self.grid, "cube", a), block.covers[a]) for a in range(3)
        ]
        self.place: list[Value] = [const(i64, 0)] * 3  # the thread's, among those of its cube
        rest = self.thread
        for axis, run in block.runs.items():
            self.place[axis] = b.op("mod", rest, run.threads)
            rest = b.op("floordiv", rest, run.threads)

    def run(self, forecast: Forecast, clean: Function, totals: Totals, target: Target) -> Function:
        b = self.b
        totals.start(b)
        if self.block.units == 1 and not totals.totals:
            Unit(self.function, b, [self._first(axis) for axis in range(3)]).run_here()
        elif self.block.units == 1:
            self._one_by_one()
        else:
            test = forecast.test(b, {axis: self._span(axis) for axis in range(3)})
            b.if_(test, lambda: self._side_by_side(clean), self._one_by_one)
        totals.finish(b, Groups(b, target, self.thread, const(i64, self.block.threads)))
        return remove_dead_code(dataclasses.replace(self.function, body=b.region, grid=self.grid))

    def _first(self, axis: int) -> Value:
        b = self.b
        return b.op("add", self.corner[axis], b.op("mul", self.place[axis], self.runs[axis].width))

    def _span(self, axis: int) -> Span:
        """Threads in a line share one test, so that they can share its units out another way."""
        run = self.runs[axis]
        if axis == self.block.shared_axis:
            return self.corner[axis], self.b.op("add", self.corner[axis], run.covers - 1)
        return self._first(axis), self.b.op("add", self._first(axis), run.offsets[-1])

    def _side_by_side(self, clean: Function) -> None:
        b = self.b
        along = [
            [b.op("add", self._first(axis), offset) for offset in run.offsets]
            for axis, run in enumerate(self.runs)
        ]
        places = itertools.product(*along[::-1])
        Together([_Neighbour(clean, b, place[::-1]) for place in places]).region(clean.body)

    def _one_by_one(self) -> None:
        b = self.b

        def trip(number: Value, _: list[Value]) -> list[Value]:
            absolute = [self._first(axis) for axis in range(3)]
            for axis, run in self.block.runs.items():
                own, number = (b.op(name, number, run.units) for name in ("mod", "floordiv"))
                if axis == self.block.shared_axis:  # neighbouring threads take neighbouring units
                    offset = b.op("add", b.op("mul", own, run.threads), self.place[axis])
                    absolute[axis] = b.op("add", self.corner[axis], offset)
                else:
                    absolute[axis] = b.op("add", absolute[axis], own)
            Unit(self.function, b, absolute).run_here()
            return [TRUE]

        count: Value = const(i64, self.block.units)
        if self.block.units == 1:  # it must stay a loop, since a fault ends only a trip
            count = b.cast(b.op("opaque", const(i32, 1)), i64)
        b.loop(count, [], trip, units=True)


class _Neighbour(Unit):
    """Shares divisions among neighbours: `(4t + 1) // 8` is `4t // 8`, as in a flat broadcast."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in ("floordiv", "mod", "shr", "and") or op.result.type.kind not in "iu":
            return super().visit(op)
        b, (value, by), affine = self.b, self.args(op), Affine(32)
        if (number := integer(by)) is None or number <= 0 or value.type.bits < 32:
            return super().visit(op)
        divisor = {"shr": 1 << number % value.type.bits, "and": number + 1}.get(op.name, number)
        form = affine.of(value)
        within = form.constant % math.gcd(affine.multiple_of(form.terms), divisor)
        if not within or (op.name == "and" and divisor & number):
            return super().visit(op)
        shared = b.op(op.name, b.op("sub", value, within), by)
        return [b.op("add", shared, within) if op.name in ("mod", "and") else shared]
