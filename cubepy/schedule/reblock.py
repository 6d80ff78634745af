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
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Protocol

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import Box, Span
from cubepy.ir.builder import Arm, Builder
from cubepy.ir.facts import Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.notes import Note
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import i32, i64
from cubepy.mapping.groups import Groups
from cubepy.schedule import combine_atomics
from cubepy.schedule.blocks import Run, choose_block
from cubepy.schedule.borders import Borders, expose_clamps
from cubepy.schedule.combine_atomics import Totals, combinable
from cubepy.schedule.units import Together, Unit, loads_first
from cubepy.transforms.counted_loops import unroll_short_loops
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import used_axes
from cubepy.transforms.versioning import Forecast

NAME = "re-block"
_FEWEST_COVERED = 16  # along X, by what `Grid.folded` was worked out for


def reblock(function: Function, target: Target, notes: list[Note]) -> Function:
    """Takes what `independent_units` gives, and raises `Declined` if it would not pay."""
    function = expose_clamps(unroll_short_loops(function))
    atomics = combinable(function, notes)
    reblocker = Reblocker(function, Totals(function, atomics) if atomics else None)
    reblocked, block = reblocker.run(target), reblocker.block
    shape = "x".join(str(run.units) for _, run in sorted(block.runs.items()))
    units = f"{shape} units" if block.units > 1 else "one unit"
    notes.append(Note(NAME, True, f"each thread runs {units}, in cubes of {block.threads} threads"))
    reason = "each cube joins its units' values, and makes one atomic"
    notes += [Note(combine_atomics.NAME, True, reason, op.location) for op in atomics]
    return reblocked


class Gathering(Protocol):
    """Keeps what a cube's atomics amount to, and hands it in at the end."""

    BYTES_IN_FLIGHT: int

    def run(self) -> Function:
        """The function, with its atomics led aside."""

    def start(self, b: Builder, cube: Groups) -> None: ...

    def finish(self, b: Builder, cube: Groups) -> None: ...


class Reblocker:
    """Each cube runs one block of units after another, until it has run `least` units."""

    def __init__(self, function: Function, gathering: Gathering | None, least: int = 1) -> None:
        self.function = function = gathering.run() if gathering else function
        self.gathering, self.b = gathering, Builder()
        b, grid, guess = self.b, function.grid, Borders(function).guess
        self.forecast = Forecast(grid, function.body.ops, used_axes(grid), guess)
        self.clean = self.forecast.cleaned(function)
        self.block = block = choose_block(self.clean, gathering.BYTES_IN_FLIGHT if gathering else 0)
        self.rounds = max(least // math.prod(block.covers), 1)
        self.onward = next((axis for axis in reversed(block.runs) if not grid.narrow[axis]), 0)
        x, y, z = (n * self.rounds if a == self.onward else n for a, n in enumerate(block.covers))
        folded, rank = grid.folded or x < _FEWEST_COVERED, used_axes(grid)[-1] + 1
        self.grid = Grid((block.threads, 1, 1), rank, grid.small, False, folded, (x, y, z))
        self.thread = b.position(self.grid, "unit", 0)
        self.runs = [block.runs.get(axis, Run()) for axis in range(3)]
        self.corner = [
            b.op("mul", b.position(self.grid, "cube", a), n) for a, n in enumerate((x, y, z))
        ]
        self.place: list[Value] = [const(i64, 0)] * 3  # the thread's, among those of its cube
        rest = self.thread
        for axis, run in block.runs.items():
            self.place[axis] = b.op("mod", rest, run.threads)
            rest = b.op("floordiv", rest, run.threads)

    def run(self, target: Target) -> Function:
        b = self.b
        if self.gathering:
            cube = Groups(b, target, self.thread, const(i64, self.block.threads))
            self.gathering.start(b, cube)
            self._compute_what_all_share()
            b.loop(const(i64, self.rounds), [], self._round, units=True)
            self.gathering.finish(b, cube)
        elif self.block.units == 1:
            Unit(self.function, b, [self._first(axis) for axis in range(3)]).run_here()
        else:
            self._block()
        return remove_dead_code(dataclasses.replace(self.function, body=b.region, grid=self.grid))

    def _compute_what_all_share(self) -> None:
        """The builder then finds these again, in whichever branch a unit needs them."""
        box = Box.of_all_units(self.b, self.clean)
        for op in filter(is_pure, self.clean.walk()):
            box.fixed(op.result)

    def _round(self, number: Value, _: list[Value]) -> list[Value]:
        b, axis = self.b, self.onward
        self.corner[axis] = b.op(
            "add", self.corner[axis], b.op("mul", number, self.runs[axis].covers)
        )
        self._block()
        return [TRUE]

    def _block(self) -> None:
        if self.block.units == 1:
            return self._one_by_one()
        test = self.forecast.test(self.b, {axis: self._span(axis) for axis in range(3)})
        self.b.if_(test, self._side_by_side, self._one_by_one)

    def _first(self, axis: int) -> Value:
        b = self.b
        return b.op("add", self.corner[axis], b.op("mul", self.place[axis], self.runs[axis].width))

    def _span(self, axis: int) -> Span:
        """Threads in a line share one test, so that they can share its units out another way."""
        run = self.runs[axis]
        if axis == self.block.shared_axis:
            return self.corner[axis], self.b.op("add", self.corner[axis], run.covers - 1)
        return self._first(axis), self.b.op("add", self._first(axis), run.offsets[-1])

    def _side_by_side(self) -> None:
        b, clean = self.b, self.clean
        along = [
            [b.op("add", self._first(axis), offset) for offset in run.offsets]
            for axis, run in enumerate(self.runs)
        ]
        places = itertools.product(*along[::-1])
        together = Together([_Neighbour(clean, b, place[::-1]) for place in places])
        if not any(op.name == "check" for op in clean.walk()):
            return together.ops(clean.body.ops)
        early, late = loads_first(clean.body)
        together.ops(early)
        for unit in together.units:
            self._apart(functools.partial(unit.ops, late))

    def _one_by_one(self) -> None:
        def trip(number: Value, _: list[Value]) -> list[Value]:
            self._run_unit(number)
            return [TRUE]

        if self.block.units > 1:
            self.b.loop(const(i64, self.block.units), [], trip, units=True)
        else:
            self._apart(lambda: self._run_unit(const(i64, 0)))

    def _run_unit(self, number: Value) -> None:
        b = self.b
        absolute = [self._first(axis) for axis in range(3)]
        for axis, run in self.block.runs.items():
            own, number = (b.op(name, number, run.units) for name in ("mod", "floordiv"))
            if axis == self.block.shared_axis:  # neighbouring threads take neighbouring units
                offset = b.op("add", b.op("mul", own, run.threads), self.place[axis])
                absolute[axis] = b.op("add", self.corner[axis], offset)
            else:
                absolute[axis] = b.op("add", absolute[axis], own)
        Unit(self.function, b, absolute).run_here()

    def _apart(self, unit: Arm) -> None:
        """Marks off a unit's code, which is all that a fault in it ends."""
        self.b.if_(self.b.op("ne", self.b.op("opaque", const(i32, 1)), 0), unit, units=True)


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
