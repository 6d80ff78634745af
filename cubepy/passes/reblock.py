"""Gives each thread several neighbouring units of a kernel whose units are independent.

    if i < n:                     if 4t + 3 < n:
        out[i] = f(x[i])    ->        a, b, c, d = x[4t], x[4t + 1], x[4t + 2], x[4t + 3]
                                      out[4t], out[4t + 1], ... = f(a), f(b), ...
                                  else: the four units one by one, as written

The units run operation by operation, which keeps each one's own order, so arguments may overlap.
`merge_accesses` then makes the neighbouring accesses one. Guards and bounds checks that depend on
the position alone are tested once, ahead, for the whole group.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, const
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.passes.affine import Affine
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.logical import logical_position, within_extent
from cubepy.passes.uniformity import varying_values

_THREADS = 128
_LARGEST_RESULT = 20_000  # operations


def cooperation(function: Function) -> Op | None:
    """The first operation by which units depend on the cube or plane that they run in."""
    for op in function.walk():
        shares = "buffer" in op.attrs and op.buffer.space == "shared"
        if shares or op.name == "register" or OPS[op.name].effects & Effect.CONVERGENT:
            return op
    return None


def reblock(function: Function, target: Target) -> Function:
    grid = function.grid
    if cooperation(function):
        return function
    if target.has("simd"):  # the lanes move neighbouring items already; fill them
        assert target.plane
        sees_cubes = any(op.attrs.get("kind") in ("unit", "cube") for op in function.walk())
        if sees_cubes and grid.dim[0] % target.plane == 0:
            return function
        return _Reblocker(function, target.plane, 1).run()
    width = _width(function) if grid.linear else 1
    return _Reblocker(function, _THREADS, width).run() if width > 1 else function


def _width(function: Function) -> int:
    """How many units fill a wide access, or 1 if no access would become wide."""
    ops = list(function.walk())
    along_x = [op.result for op in ops if op.attrs == {"kind": "absolute", "axis": 0}]
    if function.buffers_in("local") or any(op.name == "print" for op in ops):
        return 1
    affine, sizes = Affine(32), []
    varying = varying_values(function, _differs_between_units)
    for op in ops:
        if op.name in ("load", "store") and op.buffer.space == "global":
            form = affine.of(op.args[0])
            step = sum(factor for term, factor in form.terms if term in along_x)
            others = any(term in varying and term not in along_x for term, _ in form.terms)
            if not others and step == 1 and op.buffer.alignment >= WIDE_ACCESS:
                sizes.append(op.moved[0].type.itemsize)
            elif op.args[0] in varying and any(inner.name == "loop" for inner in ops):
                return 1  # units that each walk their own memory want more threads, not fewer
    width = max(WIDE_ACCESS // max(sizes), 4 // min(sizes)) if sizes else 1
    return width if width * len(ops) <= _LARGEST_RESULT else 1


def _differs_between_units(op: Op) -> bool:
    return op.name == "atomic" or (op.name == "position" and op.attrs["kind"] != "count")


class _Unit(Rewriter):
    """Copies the code of the unit at one place in the user's grid."""

    def __init__(self, function: Function, b: Builder, absolute: Sequence[Value]) -> None:
        super().__init__(function, b)
        self.absolute = absolute

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.absolute)]
        return self.copy(op)

    def inside(self) -> Value:
        return within_extent(self.b, self.function.grid, self.absolute)

    def run_alone(self) -> None:
        self.b.if_(self.inside(), lambda: self.region(self.function.body))


class _Reblocker:
    def __init__(self, function: Function, threads: int, width: int) -> None:
        self.function, self.width, self.b = function, width, Builder()
        grid = function.grid
        rank = max(grid.rank, *(axis + 1 for axis in range(3) if axis == 0 or grid.dim[axis] > 1))
        self.grid = Grid(
            (threads, 1, 1), rank, grid.small, False, grid.folded, (threads * width, 1, 1)
        )
        self.varying = varying_values(function, _differs_between_units)

    def run(self) -> Function:
        b = self.b
        thread, *others = (b.position(self.grid, "absolute", axis) for axis in range(3))
        first = b.op("mul", thread, self.width)

        def unit(offset: Value) -> _Unit:
            return _Unit(self.function, b, [b.op("add", first, offset), *others])

        def one_by_one() -> None:
            b.loop(const(i64, self.width), [], lambda n, _: unit(n).run_alone() or [TRUE])

        if self.width == 1:
            one_by_one()
        else:
            units = [unit(const(i64, n)) for n in range(self.width)]
            expected = [units[-1].inside(), *self._expected(self.function.body, units)]

            def together() -> None:
                for condition in expected:
                    b.assume(condition)
                self._together(self.function.body, units)

            b.if_(b.all(expected), together, one_by_one)
        return remove_dead_code(dataclasses.replace(self.function, body=b.region, grid=self.grid))

    def _expected(self, region: Region, units: list[_Unit]) -> list[Value]:
        """The guards and checks that hold for all but a few groups, computed ahead."""
        expected: list[Value] = []

        def known_ahead(value: Value) -> bool:
            return not value.id or value in units[0].values

        for op in region.ops:
            if is_pure(op) and all(map(known_ahead, op.args)):
                for unit in units:
                    unit.ops([op])
            elif op.name == "check" and known_ahead(op.args[0]):
                expected += [unit.get(op.args[0]) for unit in units]
            elif (
                op.name == "if"
                and known_ahead(condition := op.args[0])
                and condition in self.varying
            ):
                work = [sum("buffer" in inner.attrs for inner in arm.walk()) for arm in op.regions]
                truth = work[0] >= work[1]
                if self._holds_in_runs(condition, truth):
                    conditions = [unit.get(condition) for unit in units]
                    expected += conditions if truth else [self.b.op("not", c) for c in conditions]
                    expected += self._expected(op.regions[not truth], units)
        return expected

    def _holds_in_runs(self, condition: Value, truth: bool) -> bool:
        """Whether it is a bound on the position, as opposed to a pattern such as `i % 2 == 0`."""
        if condition not in self.varying:
            return True
        op = condition.op
        if op is None or op.name not in ("not", "and", "or", "lt", "le", "ne" if truth else "eq"):
            return False
        if op.name in ("not", "and", "or"):
            return all(self._holds_in_runs(arg, truth != (op.name == "not")) for arg in op.args)
        terms = [term for arg in op.args for term, _ in Affine(32).of(arg).terms]
        return all(term not in self.varying or term.made_by("position") for term in terms)

    def _together(self, region: Region, units: list[_Unit]) -> list[Value]:
        """Runs a region for all the units, one operation at a time. Gives each one's yields."""
        for op in region.ops:
            self.b.location = op.location
            if op.name == "if" and len({unit.get(op.args[0]) for unit in units}) == 1:
                then, otherwise = (lambda arm=arm: self._together(arm, units) for arm in op.regions)
                _deal(units, op.results, self.b.if_(units[0].get(op.args[0]), then, otherwise))
            elif op.name == "loop" and self.varying.isdisjoint(
                [op.args[0], op.regions[0].yields[0]]
            ):
                self._loop_together(op, units)
            else:
                for unit in units:
                    unit.ops([op])
        return [unit.get(value) for value in region.yields for unit in units]

    def _loop_together(self, op: Op, units: list[_Unit]) -> None:
        (body,) = op.regions

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            _deal(units, body.params, [number] * len(units) + carried)
            return self._together(body, units)[len(units) - 1 :]

        initial = [unit.get(value) for value in op.args[1:] for unit in units]
        _deal(units, op.results, self.b.loop(units[0].get(op.args[0]), initial, trip))


def _deal(units: list[_Unit], old: Sequence[Value], new: Sequence[Value]) -> None:
    for n, unit in enumerate(units):
        unit.values.update(zip(old, new[n :: len(units)], strict=True))
