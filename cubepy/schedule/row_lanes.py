"""What the rewrites that give one unit's loops to several threads, its lanes, have in common."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.reductions import accumulators, identity
from cubepy.analysis.uses import depending_on, operands_within
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Op, Value, deciders
from cubepy.ir.notes import Declined
from cubepy.schedule.rows import Rows, check_nesting, holds_any
from cubepy.schedule.units import Unit, loads_first


class Sharing:
    """How lanes can share the units of `rows`. It raises `Declined` if their order could matter."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.kinds = {loop: accumulators(loop, rows.function.reassociate) for loop in rows.loops}
        check_nesting(rows, rows.clean.body)
        rows.check_writes()
        self.first_lane_only = self._first_lane_only()

    def _first_lane_only(self) -> set[Op]:
        """The accesses outside the shared loops that one lane makes for them all.

        What it reads there may start a sum, or be written back, but the other lanes do not have it.
        """
        rows = self.rows
        outside = [op for op in rows.clean.walk() if op not in rows.owner]
        accesses = [op for op in rows.changing_accesses() if op not in rows.owner]
        private = depending_on(outside, [value for op in accesses for value in op.results])
        for op in rows.clean.walk():
            needed = deciders(op) if op.regions else []
            if op in rows.owner and op not in rows.loops:
                needed = operands_within(op)
            if not private.isdisjoint(op.args if op.name == "check" else needed):
                raise Declined("this needs an item that the kernel may also write", op)
        return {*accesses, *(op for op in outside if op.name == "load" and op.result in private)}


class Lane(Unit):
    """One thread's share of a unit. Every thread of the cube runs it, masked if it has no unit."""

    def __init__(
        self, sharing: Sharing, b: Builder, absolute: Sequence[Value], mask: Value, lane: Value
    ) -> None:
        super().__init__(sharing.rows.clean, b, absolute, mask)
        self.sharing, self.lane = sharing, lane

    def visit(self, op: Op) -> Sequence[Value]:
        b, sharing = self.b, self.sharing
        if op in sharing.rows.loops:
            return self.spread(op)
        if op in sharing.first_lane_only:
            index, own, *rest = self.args(op)
            return b.copy(op, [index, b.all([own, self.mask, b.op("eq", self.lane, 0)]), *rest])
        return self.copy(op) if holds_any(op, sharing.rows.loops) else super().visit(op)

    def spread(self, loop: Op) -> list[Value]:
        """Runs this lane's trips, and gives the results of all the lanes, joined."""
        raise NotImplementedError

    def starts(self, loop: Op) -> list[Value]:
        """What the loop starts from counts once."""
        first = self.b.op("eq", self.lane, 0)
        return [
            self.b.op("select", first, value, identity(kind, value.type))
            for kind, value in zip(self.sharing.kinds[loop], self.args(loop)[1:], strict=True)
        ]


def run_trips(
    unit: Unit, loop: Op, runs: Sequence[tuple[Value, list[Value]]], carried: list[Value]
) -> list[Value]:
    """Runs the body for runs of trips, each where its mask is true. The loads go first."""
    b, (body,) = unit.b, loop.regions
    early, late = loads_first(body)
    copies = []
    for inside, trips in runs:
        copies.append([unit.fork(b.op("and", unit.mask, inside)) for _ in trips])
        for copy, trip in zip(copies[-1], trips, strict=True):
            copy.values[body.params[0]] = b.cast(trip, body.params[0].type)
            copy.ops(early)
    for (inside, _), run in zip(runs, copies, strict=True):
        before = carried
        for copy in run:
            copy.values.update(zip(body.params[1:], carried, strict=True))
            copy.ops(late)
            carried = [copy.get(value) for value in body.yields[1:]]
        carried = [b.op("select", inside, *pair) for pair in zip(carried, before, strict=True)]
    return carried
