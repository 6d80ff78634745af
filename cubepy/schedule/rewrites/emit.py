"""Carries a schedule out: applies its transforms to a nest, and joins the versions of the code.

    if the cube is away from every edge:     the units side by side
    elif its checks all pass:                the same, with masks
    else:                                    the units one by one, as written

So a test that fails only costs time, and faults are the same under every schedule.
"""

from __future__ import annotations

import dataclasses
import functools

from cubepy.analysis.bounds import SymbolicBounds
from cubepy.analysis.dependence import Dependence
from cubepy.ir.nodes import FALSE, TRUE, Function, Value, const
from cubepy.ir.notes import Declined
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.schedule.nests import atomics
from cubepy.schedule.nests.nest import Nest, Version
from cubepy.schedule.rewrites.cubes import MOST_SHARING_CUBES, Cube
from cubepy.schedule.rewrites.edges import guard_edges
from cubepy.schedule.rewrites.exchange import exchange_loads
from cubepy.schedule.rewrites.extremes import rank_searches
from cubepy.schedule.rewrites.jam import unroll_and_jam
from cubepy.schedule.rewrites.privatise import Tables
from cubepy.schedule.rewrites.spread import spread_loops, stores_differ
from cubepy.schedule.rewrites.stage import StagedLoop, stage_loops
from cubepy.schedule.rewrites.stage_segments import StagedSegments
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.unrolling import can_unroll, strip_mine


def carry_out(nest: Nest, schedule: Schedule, target: Target) -> Function:
    function = _Emitter(nest, schedule, target).run()
    if function.bytes_in("shared") > target.most_shared:
        raise Declined("the schedule needs more shared memory than the device has")
    return function


class _Emitter:
    def __init__(self, nest: Nest, schedule: Schedule, target: Target) -> None:
        self.nest, self.schedule, self.target = nest, schedule, target
        self.cube = Cube(nest.units, nest.domain, schedule, target)
        self.b = self.cube.b
        self.tables = Tables(self.cube.groups, schedule.table)

    def run(self) -> Function:
        b, schedule, nest = self.b, self.schedule, self.nest
        wanted = [(nest.interior, False)] if schedule.interior else []
        wanted += [(nest.masked, True)] if schedule.masked else []
        versions = [
            (version, masked, self._transformed(version, masked)) for version, masked in wanted
        ]

        def one_round(number: Value, _: list[Value]) -> list[Value]:
            self.cube.start_round(number)
            (done,) = self._first_that_suits(versions)
            b.if_(b.op("not", done), self.cube.run_as_written, rare=True)
            return [TRUE]

        if schedule.table:
            self.tables.clear()
        b.loop(const(i64, schedule.rounds), [], one_round, units=True)
        if schedule.table:
            self.tables.flush()
        function = dataclasses.replace(nest.units, body=b.region, grid=self.cube.grid)
        return remove_dead_code(function.with_buffers(*[self.cube.totals] * (schedule.parts > 1)))

    def _transformed(self, version: Version, masked: bool) -> Function:
        schedule, function = self.schedule, version.function
        if schedule.table:
            gathered = atomics.privatisable(function, Dependence(function), self.target)
            function = self.tables.redirect(function, gathered)
        if masked:
            function = guard_edges(function, self.nest, schedule)
        function = rank_searches(function, {plan.loop for plan in schedule.spread})
        if schedule.exchanges:
            function = exchange_loads(function, schedule, self.target)
        elif schedule.staging.panels:
            kind = StagedSegments if schedule.staging.segments else StagedLoop
            function = stage_loops(function, schedule, self.target, kind)
        if schedule.lanes > 1 or schedule.spread:
            function = spread_loops(function, schedule)
        if schedule.unroll == 1:
            return function
        # The kernel's own loops, and those over a whole tile. Spread loops are unrolled already.
        loops = [op for op in function.walk() if op.name == "loop" and can_unroll(op)]
        loops = [op for op in loops if "number" in op.attrs or op.attrs.get("tile") == "unrolled"]
        return strip_mine(function, dict.fromkeys(loops, schedule.unroll))

    def _first_that_suits(self, versions: list[tuple[Version, bool, Function]]) -> list[Value]:
        """Emits each version under its test, in turn. Gives whether one of them ran."""
        if not versions:
            return [self.cube.is_later_part]
        b, (version, masked, function) = self.b, versions[0]
        inside, spans = self.cube.spans(clipped=masked)
        tests = [inside, version.precondition.test(b, spans)]
        tests.append(stores_differ(b, version.function, self.schedule))
        if self.schedule.parts > 1:
            tests.append(b.op("le", b.position(self.cube.grid, "count", None), MOST_SHARING_CUBES))
        if not self.target.plane and atomics.counters(function, Dependence(function), self.target):
            tests.append(self.cube.groups.plane_is_whole())  # tickets count a plane's votes

        def run() -> list[Value]:
            jam = functools.partial(unroll_and_jam, function, self.cube)
            if version.guard is None:
                return [jam()]
            (guard, truth), ops = version.guard, version.guarded.body.ops
            # A cube that lies wholly beyond a diagonal has nothing to do.
            idle = (
                SymbolicBounds(b, function.grid, ops, spans).holds(guard.args[0], not truth)
                or FALSE
            )
            return b.if_(idle, lambda: [TRUE], lambda: [jam()])

        return b.if_(b.all(tests), run, lambda: self._first_that_suits(versions[1:]))
