"""Spreads each unit's column over several threads, where the order of the trips cannot matter.

for i in range(n):                  for i in range(lane, n, lanes), many trips at a time:
    acc += x[i, column]     ->          acc += x[i, column]
                                    acc = the lanes' values of acc, joined
"""

from __future__ import annotations

from cubepy.ir.facts import Lanes
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value
from cubepy.ir.notes import SPREAD_COLUMNS, Note, Offer
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i64
from cubepy.mapping.groups import joined_as, share_memory
from cubepy.schedule.blocks import trips_at_once
from cubepy.schedule.columns import ColumnCube, Columns
from cubepy.schedule.row_lanes import Lane, Sharing, run_trips

_LOADS = 16  # that a lane has on their way at once
_LAST_AT_ONCE = 4  # of the trips that do not fill a block


def offer_to_spread(columns: Columns, target: Target, notes: list[Note]) -> Offer:
    sharing = Sharing(columns)

    def spread(lanes: Lanes) -> Function:
        cube = ColumnCube(columns, lanes)
        function = cube.run(_ColumnLane(sharing, cube).run_here, target.shared_bytes)
        reason = f"{lanes.number} threads share each column"
        notes.extend(Note(SPREAD_COLUMNS, True, reason, loop.location) for loop in columns.loops)
        return function

    return Offer(columns.hint(SPREAD_COLUMNS), spread)


class _ColumnLane(Lane):
    def __init__(self, sharing: Sharing, cube: ColumnCube) -> None:
        super().__init__(sharing, cube.b, cube.absolute, cube.active, cube.lane)
        self.cube = cube
        self.memory: dict[DType, Buffer] = {}

    def spread(self, loop: Op) -> list[Value]:
        starts = self.starts(loop)
        partial = self.b.if_(self.mask, lambda: self._walk(loop, starts), lambda: starts)
        return [self._join(*pair) for pair in zip(self.sharing.kinds[loop], partial, strict=True)]

    def _walk(self, loop: Op, carried: list[Value]) -> list[Value]:
        """This lane's trips, in blocks that need no masks, and then those that are left."""
        b, lanes, unit = self.b, self.cube.lanes, self.fork(TRUE)
        loads = sum(op.name == "load" for op in loop.regions[0].ops) or 1
        at_once = trips_at_once(loop, _LOADS // loads)
        count = b.op("max", b.cast(self.get(loop.args[0]), i64), 0)
        blocks, rest = (b.op(name, count, at_once * lanes) for name in ("floordiv", "mod"))

        def trips(number: Value, size: int) -> list[Value]:
            first = b.op("add", b.op("mul", number, size * lanes), self.lane)
            return [b.op("add", first, n * lanes) for n in range(size)]

        def whole(number: Value, values: list[Value]) -> list[Value]:
            return [TRUE, *run_trips(unit, loop, [(TRUE, trips(number, at_once))], values)]

        def last(number: Value, values: list[Value]) -> list[Value]:
            done, left = b.op("sub", count, rest), trips(number, _LAST_AT_ONCE)
            runs = [(b.op("lt", trip, rest), [b.op("add", done, trip)]) for trip in left]
            return [TRUE, *run_trips(unit, loop, runs, values)]

        return b.loop(b.ceil_div(rest, _LAST_AT_ONCE * lanes), b.loop(blocks, carried, whole), last)

    def _join(self, kind: str, value: Value) -> Value:
        """Halves the lanes again and again. All of them get the first one's result."""
        b, cube, dtype = self.b, self.cube, value.type
        wide = joined_as(dtype)
        fresh = Buffer(
            "partials", "shared", wide, cube.threads, alignment=wide.itemsize, written=True
        )
        memory, value = self.memory.setdefault(wide, fresh), b.cast(value, wide)
        share_memory(b)  # the last join may still be reading
        b.store(memory, cube.thread, value)
        for half in reversed(range(cube.lanes.bit_length() - 1)):
            share_memory(b)
            takes, apart = b.op("lt", self.lane, 1 << half), cube.across << half
            other = b.load(memory, wide, b.op("add", cube.thread, apart), takes)
            b.store(memory, cube.thread, value := b.op(kind, value, other), takes)
        share_memory(b)
        return b.cast(b.load(memory, wide, cube.place), dtype)
