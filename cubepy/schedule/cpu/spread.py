"""Lays the lanes along the row, where rows are long, or too few to keep every core busy.

    for j in range(k):               if k is large or the units are few, one unit at a time:
        acc += w[row * k + j]   ->       for j in range(lane, k, 16): part += w[row * k + j]
                                         acc += plane_sum(part)
                                     else: a plane of rows at a time

Outside those loops all lanes compute the same, which the emitter does once, in scalars.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from cubepy.analysis.reductions import accumulators, identity
from cubepy.analysis.work import own_work, work
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import FALSE, TRUE, Const, Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.schedule.cpu.row_loops import Rows
from cubepy.schedule.cpu.side_by_side import SideBySide
from cubepy.schedule.units import Unit, global_accesses
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import all_units, coordinates, product, unflattened, used_axes

NAME = "lanes along the row"
_FEW_UNITS = 256
_MOST_CUBES = 1024
_LONG_ROW = 32
_LIGHT_WORK = 16  # operations on a trip, with which it waits for memory
_STREAMS = 4  # one core reads memory faster in several places at once
_JOINED = ("add", "mul", "min", "max", "and", "or")


def spread_along_rows(rows: Rows, gangs: Function, notes: list[Note]) -> Function:
    """`gangs` is the same kernel with a plane of units to a cube. May raise `Declined`."""
    for op in rows.clean.walk():
        if op.name == "atomic":
            raise Declined("all the lanes would repeat this", op)
        if "buffer" in op.attrs and op.buffer.space == "local":
            raise Declined("each unit has memory of its own", op)
    rows.check_own_rows()
    rows.check_writes()
    kinds = {loop: _joins(rows, loop) for loop in rows.loops}
    spreader = _Spreader(rows, kinds, gangs.grid.units)
    b, long = spreader.b, spreader.all_long()
    few = b.op("le", spreader.units, _FEW_UNITS)
    b.if_(b.op("or", long, few), spreader.along_rows, lambda: spreader.across_rows(gangs))
    cases = f"rows of {spreader.long} or more", f"at most {_FEW_UNITS} units"
    when = cases[long is FALSE] if isinstance(long, Const) else ", or ".join(cases)
    reason = f"with {when}, each unit has all the lanes of a thread"
    notes += [Note(NAME, True, reason, loop.location) for loop in kinds]
    return remove_dead_code(dataclasses.replace(gangs, body=b.region, grid=spreader.grid))


class _Spreader:
    def __init__(self, rows: Rows, kinds: dict[Op, list[str]], width: int) -> None:
        self.rows, self.kinds, self.width, self.b = rows, kinds, width, Builder()
        self.grid = Grid(
            (width, 1, 1),
            1,
            covers=(1, 1, 1),
            cube_limit=_MOST_CUBES,
            flat=not rows.function.grid.linear,
        )
        outside = (op for op in rows.clean.walk() if op not in rows.owner)
        self.long = max(_LONG_ROW, sum(map(own_work, outside)))  # which is done in scalars
        self.units = all_units(self.b, rows.function.grid)

    def all_long(self) -> Value:
        """Whether nearly all the work would be on vectors of consecutive items."""
        b, rows, tests = self.b, self.rows, []
        for op in rows.clean.walk():
            if op.name == "loop" and rows.loops.keys().isdisjoint(op.walk()):
                return FALSE
        for loop, steps in rows.loops.items():
            trips = rows.everywhere(b, loop.args[0])
            if not trips or any(steps.of(op) not in (0, 1, -1) for op in global_accesses([loop])):
                return FALSE
            tests.append(b.op("le", self.long, b.cast(trips, i64)))
        return b.all(tests)

    def _share_out(self, total: Value, run: Callable[[Value], object], **attrs: bool) -> None:
        """This cube's share of `range(total)`."""
        b = self.b
        share = b.ceil_div(total, _MOST_CUBES)
        first = b.op("mul", b.op("min", b.position(self.grid, "cube", 0), _MOST_CUBES), share)
        own = b.op("max", b.op("min", b.op("sub", total, first), share), 0)

        def trip(number: Value, _: list[Value]) -> list[Value]:
            run(b.op("add", first, number))
            return [TRUE]

        b.loop(own, [], trip, **attrs)

    def across_rows(self, gangs: Function) -> None:
        b, grid = self.b, self.rows.function.grid
        assert gangs.grid.covers
        cubes = [
            b.ceil_div(b.launch_param(grid, "extent", axis), gangs.grid.covers[axis])
            for axis in range(used_axes(grid)[-1] + 1)
        ]

        def run(number: Value) -> None:
            _Plane(gangs, b, coordinates(b, number, cubes)).region(gangs.body)

        self._share_out(product(b, grid, cubes), run, units=True)

    def along_rows(self) -> None:
        b, rows, (loop, *others) = self.b, self.rows, self.kinds
        checks = any(op.name == "check" for op in rows.clean.walk())
        stores = any(op.name == "store" for op in loop.walk())
        if others or checks or stores or work(loop.regions[0]) > _LIGHT_WORK:
            self._share_out(self.units, self._one, units=True)
            return
        many = b.op("lt", _FEW_UNITS, self.units)
        apart = b.op("select", many, b.ceil_div(self.units, _STREAMS), self.units)

        def several(first: Value) -> None:
            def one(n: Value, _: list[Value]) -> list[Value]:
                self._one(b.op("add", first, b.op("mul", n, apart)))
                return [TRUE]

            units = [_Row(self, b.op("add", first, b.op("mul", apart, n))) for n in range(_STREAMS)]
            b.if_(
                b.all([rows.test(b, unit.absolute) for unit in units]),
                lambda: _Lanes(self, units).region(rows.clean.body),
                lambda: b.loop(const(i64, _STREAMS), [], one, units=True),
            )

        self._share_out(apart, several)

    def _one(self, row: Value) -> None:
        spread = _Row(self, row)
        as_written = Unit(self.rows.function, self.b, spread.absolute)
        fails = self.b.op("not", self.rows.test(self.b, spread.absolute))
        self.b.if_(fails, as_written.run_here, spread.run_here, rare=True)


class _Plane(Rewriter):
    def __init__(self, function: Function, b: Builder, cube: list[Value]) -> None:
        super().__init__(function, b)
        self.cube = cube

    def visit(self, op: Op) -> Sequence[Value]:
        b, grid = self.b, self.function.grid
        if op.name != "position" or op.attrs["kind"] == "unit":
            return self.copy(op)
        if op.attrs["kind"] == "cube":
            return [self.cube[op.attrs["axis"]]]
        assert op.attrs == {"kind": "absolute", "axis": 0}
        return [b.op("add", b.op("mul", self.cube[0], grid.units), b.position(grid, "unit", 0))]


def _joins(rows: Rows, loop: Op) -> list[str]:
    """How the lanes' results join."""
    kinds = accumulators(loop, rows.function.reassociate)
    if not set(kinds) <= set(_JOINED):
        raise Declined("the lanes cannot join what this loop carries", loop)
    return kinds


class _Row(Unit):
    def __init__(self, plan: _Spreader, row: Value) -> None:
        super().__init__(plan.rows.clean, plan.b, unflattened(plan.b, plan.rows.function.grid, row))
        self.plan = plan

    def visit(self, op: Op) -> Sequence[Value]:
        return _Lanes(self.plan, [self]).loop(op) if op in self.plan.kinds else super().visit(op)


class _Lanes(SideBySide):
    """Units whose row loops each take all the lanes."""

    def __init__(self, plan: _Spreader, units: Sequence[_Row]) -> None:
        super().__init__(units)
        self.plan = plan

    def loop(self, op: Op) -> list[Value]:
        if op not in self.plan.kinds:
            return super().loop(op)
        b, width, initial = self.b, self.plan.width, self.get(op.args[1:])
        kinds = [kind for kind in self.plan.kinds[op] for _ in self.units]
        count = b.op("max", b.cast(self.units[0].get(op.args[0]), i64), 0)
        lane = b.cast(b.op("register", kind="lane"), i64)

        def trip(step: Value, parts: list[Value]) -> list[Value]:
            number = b.op("add", b.op("mul", step, width), lane)
            return self.trip(op, b.cast(number, op.args[0].type), parts)

        starts = [identity(kind, value.type) for kind, value in zip(kinds, initial, strict=True)]
        steps = b.op("floordiv", count, width)
        whole = b.loop(steps, starts, trip, streams=len(self.units) == 1)
        rest = b.op("mod", count, width)
        parts = b.if_(
            b.op("ne", rest, 0),
            lambda: b.if_(b.op("lt", lane, rest), lambda: trip(steps, whole)[1:], lambda: whole),
            lambda: whole,
        )
        return [
            b.op(kind, first, b.emit("plane_reduce", [part], [part.type], kind=kind)[0])
            for kind, first, part in zip(kinds, initial, parts, strict=True)
        ]
