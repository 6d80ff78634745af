"""Carries a schedule out on the CPU, with the same transforms as on a GPU.

A cube's rounds share one test, so that the loop over them is as tight as one written by hand:

    if the rounds that lie wholly inside the domain pass their test:    run those
    if the rest pass theirs:                                            run those, with masks
    run whatever is left as written

Where windows reach past the ends of the rounds' axis, that is done for the first rounds, the middle
ones and the last ones in turn.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cubepy.analysis.bounds import SymbolicBounds
from cubepy.analysis.dependence import Dependence
from cubepy.analysis.expressions import build
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import i32, i64, u32, unsigned
from cubepy.mapping.groups import Groups
from cubepy.schedule.cpu.fuse import fuse_trips
from cubepy.schedule.cpu.pack import Panels
from cubepy.schedule.cpu.tickets import Tickets, reservable
from cubepy.schedule.cpu.uneven import run_in_blocks
from cubepy.schedule.cpu.widen import widen_ahead
from cubepy.schedule.nests.nest import Nest, Version
from cubepy.schedule.rewrites.cubes import Cube
from cubepy.schedule.rewrites.edges import guard_edges
from cubepy.schedule.rewrites.jam import unroll_and_jam
from cubepy.schedule.rewrites.spread import spread_loops, stores_differ
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.hoist_checks import hoist_checks
from cubepy.transforms.unrolling import can_unroll, strip_mine

_REDUCED = ("add", "mul", "min", "max", "and", "or")
BORDER = 4  # units at either end of an axis, whose windows are likely to reach past it


def peels_ends(nest: Nest, schedule: Schedule) -> bool:
    """Whether a cube's rounds at the ends of their axis are tested apart from the others."""
    if not schedule.interior or schedule.rounds == 1 or schedule.staging.depth:
        return False
    axis = schedule.rounds_axis
    return bool(nest.interior.borders >> axis & 1 or nest.domain.axes[axis].low != 0)


def unrolled_by(loop: Op, schedule: Schedule) -> int:
    """A loop that is known to be shorter than the schedule's factor is unrolled whole."""
    return min(schedule.unroll, max(integer(loop.args[0]) or schedule.unroll, 1))


def carry_out(nest: Nest, schedule: Schedule, target: Target) -> Function:
    return _Emitter(nest, schedule, target).run()


class _Plane(Groups):
    def all(self, condition: Value, bits: int) -> Value:
        return self.join(["and"], [condition], bits)[0] if bits else condition

    def join(self, kinds: Sequence[str], values: Sequence[Value], bits: int) -> list[Value]:
        """Unlike shuffles, a reduction tells the back end that the lanes agree on its result."""
        if not bits or bits != self.threads - 1 or not set(kinds) <= set(_REDUCED):
            return super().join(kinds, values, bits)
        pairs = zip(kinds, values, strict=True)
        return [self.b.emit("plane_reduce", [x], [x.type], kind=kind)[0] for kind, x in pairs]


class _ForLanes(Rewriter):
    """Last touches for the back end: consecutive lanes, loops that stream, scalar divisions."""

    def __init__(self, function: Function, schedule: Schedule) -> None:
        super().__init__(function)
        self.lanes, self.streams = schedule.threads, schedule.lanes > 1 and schedule.units == 1

    def visit(self, op: Op) -> Sequence[Value]:
        # A thread's number has only one digit here.
        if op.name == "and" and (position := self.get(op.args[0]).made_by("position")):
            if position.attrs["kind"] == "unit" and integer(op.args[1]) == self.lanes - 1:
                return [self.get(op.args[0])]
        if op.name == "loop" and self.streams and can_unroll(op) and not op.attrs:
            op.attrs = {"streams": True}
        if op.name in ("floordiv", "mod") and self.lanes == 1 and op.args[1].id:
            if op.result.type in (i32, i64):
                return self._divide(op)
        return self.copy(op)

    def _divide(self, op: Op) -> list[Value]:
        """Operands are nearly always small and positive, and then need no mending of signs."""
        b, (x, y), dtype = self.b, self.args(op), op.result.type
        bits = b.cast(b.op("or", x, b.op("sub", y, 1)), unsigned(dtype.bits))

        def plainly() -> list[Value]:
            return [b.cast(b.op(op.name, b.cast(x, u32), b.cast(y, u32)), dtype)]

        return b.if_(b.op("lt", i32.max, bits), lambda: self.copy(op), plainly, rare=True)


class _Emitter:
    def __init__(self, nest: Nest, schedule: Schedule, target: Target) -> None:
        self.nest, self.schedule, self.target = nest, schedule, target
        target = dataclasses.replace(target, plane=schedule.threads)
        self.cube = cube = Cube(nest.units, nest.domain, schedule, target)
        self.b = b = cube.b
        cube.groups = _Plane(b, target, cube.thread, schedule.threads)
        self.axis, self.start = schedule.rounds_axis, cube.corners[schedule.rounds_axis]
        self.bounds = nest.domain.axes[self.axis]
        self.step = schedule.axes[self.axis].covers

    def run(self) -> Function:
        b, schedule, nest, cube = self.b, self.schedule, self.nest, self.cube
        rounds = self._rounds_before(build(b, self.bounds.extent), partly=True, least=1)
        if peels_ends(nest, schedule):
            self._in_three_parts(rounds)
        else:
            self._run_rounds(const(i64, 0), rounds)
        order = () if nest.domain.divisions else schedule.order
        order += tuple(axis for axis in range(3) if axis not in order)
        grid = dataclasses.replace(cube.grid, order=order)
        function = dataclasses.replace(nest.units, body=b.region, grid=grid)
        return remove_dead_code(_ForLanes(function, self.schedule).run())

    def _in_three_parts(self, rounds: Value) -> None:
        """The rounds near either end of the axis are tested apart, so that the others can pass."""
        b, low, high = self.b, build(self.b, self.bounds.low), build(self.b, self.bounds.high)
        head = b.op("min", self._rounds_before(b.op("add", low, BORDER), partly=True), rounds)
        tail = self._rounds_before(b.op("sub", high, BORDER), partly=False)
        tail = b.op("min", b.op("max", tail, head), rounds)

        def part(_: Value, carried: list[Value]) -> list[Value]:
            (first,) = carried
            stop = b.op("select", b.op("lt", first, tail), tail, rounds)
            stop = b.op("select", b.op("lt", first, head), head, stop)
            first = b.op("min", b.op("max", first, 0), rounds)  # for range analysis alone
            self._run_rounds(first, stop, is_part=True)
            return [b.op("lt", stop, rounds), stop]

        b.loop(const(i64, 3), [const(i64, 0)], part, units=True, most=3)

    def _run_rounds(self, first: Value, stop: Value, is_part: bool = False) -> None:
        b, schedule, nest, cube = self.b, self.schedule, self.nest, self.cube
        done = self._rounds_before(build(b, self.bounds.low), partly=False)
        done = b.op("min", b.op("max", done, first), stop) if is_part else done
        done = skipped = done if schedule.rounds > 1 else const(i64, 0)
        if schedule.interior:
            done = self._try(nest.interior, False, done, stop if is_part else None)
        if schedule.masked:
            done = self._try(nest.masked, True, done, stop if is_part else None)

        def as_written(trip: Value, _: list[Value]) -> list[Value]:
            trip = b.op("add", first, trip)
            later = b.op("add", b.op("sub", trip, skipped), done)
            cube.start_round(b.op("select", b.op("lt", trip, skipped), trip, later))
            self._one_by_one()
            return [TRUE]

        left = b.op("min", b.op("add", b.op("sub", stop, done), skipped), stop)
        left = b.op("sub", left, first)
        rest = functools.partial(b.loop, left, [], as_written, units=True)
        b.if_(b.op("lt", 0, left), rest, rare=True)

    def _one_by_one(self) -> None:
        """The round's units as written. In one lane the code is scalar, and quick to compile."""
        b, cube, along = self.b, self.cube, self.schedule.order[0]
        lanes = self.schedule.axes[along].threads

        def one(lane: Value, _: list[Value]) -> list[Value]:
            cube.firsts[along] = b.op("add", cube.corners[along], lane)
            cube.run_as_written()
            return [TRUE]

        is_first = b.op("eq", cube.thread, 0) if lanes > 1 else TRUE
        b.if_(is_first, lambda: b.loop(const(i64, lanes), [], one, units=True))

    def _rounds_before(self, end: Value, partly: bool, least: int = 0) -> Value:
        """How many of the cube's rounds lie before a position: wholly, or at least `partly`."""
        b, most = self.b, self.schedule.rounds
        if most == least:
            return const(i64, most)
        units = b.op("min", b.op("max", b.op("sub", end, self.start), 0), most * self.step)
        return b.ceil_div(units, self.step) if partly else b.op("floordiv", units, self.step)

    def _tickets(self, function: Function) -> Tickets | None:
        if self.schedule.units > 1 or self.schedule.spread:
            return None
        atomic = reservable(function, Dependence(function), self.target)
        return Tickets(function, atomic) if atomic else None

    def _with_loops_transformed(self, function: Function) -> Function:
        schedule = self.schedule
        if schedule.spread:
            function = spread_loops(function, schedule)
        if schedule.threads == schedule.units == 1:  # checks on data, such as a row's number
            function = hoist_checks(function, [])
        function = run_in_blocks(function, schedule, self.nest.arguments)
        function = fuse_trips(widen_ahead(function, schedule), schedule.fused)
        loops = [op for op in function.walk() if "number" in op.attrs and can_unroll(op)]
        factors = {op: unrolled_by(op, schedule) for op in loops if schedule.unroll > 1}
        return strip_mine(function, factors)

    def _try(self, version: Version, masked: bool, first: Value, stop: Value | None) -> Value:
        """Runs the rounds from `first` on that suit this version. Gives the next round to run."""
        b, schedule, cube = self.b, self.schedule, self.cube
        function = version.function
        if masked:
            function = guard_edges(function, self.nest, schedule, masks_loads=True)
        tickets = self._tickets(function)
        panels = Panels(tickets.taker() if tickets else function, schedule, self.nest.arguments)
        function = self._with_loops_transformed(panels.reader())
        high = build(b, self.bounds.high)
        cube.start_round(first if schedule.rounds > 1 else const(i64, 0))
        inside, spans = cube.spans(clipped=masked)
        count: Value = const(i64, 1)
        if schedule.rounds > 1:
            end = self._rounds_before(high, partly=masked)
            end = b.op("min", end, stop) if stop else end
            count = b.op("max", b.op("sub", end, first), 0)
            last = b.op("min", b.op("add", self.start, b.op("mul", end, self.step)), high)
            spans[self.axis] = spans[self.axis][0], b.op("max", b.op("sub", last, 1), 0)
        pending = b.op("lt", 0, count) if schedule.rounds > 1 else b.op("eq", first, 0)

        def one_round(trip: Value, _: list[Value]) -> list[Value]:
            number = b.op("add", first, trip) if schedule.rounds > 1 else trip
            cube.start_round(number)
            ended = self._round(version, masked, function)
            return [ended, b.op("add", number, b.cast(ended, i64))]

        def run() -> list[Value]:
            panels.fill(cube)
            if tickets:
                tickets.reserve(cube, first if schedule.rounds > 1 else const(i64, 0), count)
            return b.loop(count, [first], one_round, units=True, most=schedule.rounds)

        def test_and_run() -> list[Value]:
            tests = [version.precondition.test(b, spans), panels.fit(b)]
            tests.append(stores_differ(b, version.function, schedule))
            return b.if_(b.all(tests), run, lambda: [first])

        return b.if_(b.op("and", pending, inside), test_and_run, lambda: [first])[0]

    def _round(self, version: Version, masked: bool, function: Function) -> Value:
        """Gives whether it ran to its end. If not, it has written nothing."""
        b, jam = self.b, functools.partial(unroll_and_jam, function, self.cube)
        if version.guard is None:
            return jam()
        (guard, truth), spans = version.guard, self.cube.spans(clipped=masked)[1]
        bounds = SymbolicBounds(b, function.grid, version.guarded.body.ops, spans)
        idle = bounds.holds(guard.args[0], not truth) or FALSE
        return b.if_(idle, lambda: [TRUE], lambda: [jam()])[0]
