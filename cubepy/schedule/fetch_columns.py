"""Has other threads load each unit's column ahead. The unit does its arithmetic, so the bits stay.

for i in range(n):                  for each tile of trips:
    acc += x[i, column]     ->          the other lanes put this tile in place, and load the next
                                        the first lane: for i in the tile: acc += tile[column, i]
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import depending_on, operands_within
from cubepy.ir.facts import WIDE_ACCESS, Lanes
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, undefined
from cubepy.ir.notes import FETCH_COLUMNS, Declined, Note, Offer
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i64, unsigned
from cubepy.mapping.groups import joined_as, share_memory
from cubepy.schedule.blocks import trips_at_once
from cubepy.schedule.columns import ColumnCube, Columns
from cubepy.schedule.rows import check_nesting, holds_any, known_ahead
from cubepy.schedule.units import Together, Unit

_RUN = 4  # trips that a lane puts in place with one wide store
_MOST_LOADS = 40  # of each access, that a lane has on their way at once
_TRIPS_AT_ONCE = 32


def offer_to_fetch(columns: Columns, target: Target, notes: list[Note]) -> Offer:
    streams = _Streams(columns)

    def fetch(lanes: Lanes) -> Function:
        cube = ColumnCube(columns, lanes)
        fetcher = _Fetcher(streams, cube, target.shared_bytes)
        function = cube.run(fetcher.run_here, target.shared_bytes)
        reason = f"other threads load {fetcher.depth} trips ahead for each unit"
        notes.extend(Note(FETCH_COLUMNS, True, reason, loop.location) for loop in streams.loads)
        return function

    return Offer(columns.hint(FETCH_COLUMNS), fetch)


class _Streams:
    """The loads of each loop that any of a unit's lanes can make, at any time."""

    def __init__(self, columns: Columns) -> None:
        ops = list(columns.clean.walk())
        check_nesting(columns, columns.clean.body)
        if early := [op for op in ops[: ops.index([*columns.loops][-1])] if op.name == "check"]:
            raise Declined("a unit that failed this check would still be loaded for", early[0])
        own = [op for op in ops if not (is_pure(op) or op.is_steady_load or op.regions)]
        own += [op for op in ops if op.regions and not holds_any(op, columns.loops)]
        seeds = [value for op in [*own, *columns.loops] for value in op.results]
        self.private = depending_on(ops, seeds)  # what only the first lane knows
        self.ahead = {
            loop: [op for op in known_ahead(loop) if op.result not in self.private]
            for loop in columns.loops
        }
        needed = {loop: self._needed(loop, steps.moving) for loop, steps in columns.loops.items()}
        self.loads = {loop: loads for loop, loads in needed.items() if loads}
        if not self.loads:
            reason = "every load here is conditional, or needs what the unit has worked out"
            raise Declined(reason, next(iter(columns.loops)))

    def _needed(self, loop: Op, moving: set[Value]) -> list[Op]:
        """Leaves out those that only find where another load goes."""
        (body,), ahead, loads = loop.regions, set(self.ahead[loop]), []
        used = set(body.yields)
        for op in reversed(body.ops):
            if op in ahead and op.result not in used:
                continue
            if op in ahead and op.name == "load" and op.result in moving:
                loads.append(op)
            else:
                used.update(operands_within(op))
        return loads[::-1]


def _word(load: Op) -> DType:
    return unsigned(joined_as(load.result.type).bits)


class _Fetcher(Unit):
    """Every thread of the cube runs it. The mask is true in a unit's first lane alone."""

    def __init__(self, streams: _Streams, cube: ColumnCube, shared_bytes: int) -> None:
        b, self.streams, self.cube = cube.b, streams, cube
        first = b.op("eq", cube.lane, 0)
        super().__init__(cube.columns.clean, b, cube.absolute, b.op("and", cube.active, first))
        self.loader = b.op("and", cube.active, b.op("not", first))
        # Loops use the same tiles in turn.
        kinds = {(n, _word(op)) for loads in streams.loads.values() for n, op in enumerate(loads)}
        room = shared_bytes // (cube.across * sum(word.itemsize for _, word in kinds)) - _RUN
        self.runs = min(room // (cube.lanes - 1), _MOST_LOADS) // _RUN
        if self.runs < 1:
            raise Declined("the tiles would not fit in shared memory", next(iter(streams.loads)))
        self.depth = self.runs * _RUN * (cube.lanes - 1)
        pitch = self.depth | _RUN  # an odd number of runs keeps neighbours in different banks
        self.start = b.op("mul", cube.place, pitch)
        self.tiles = {
            (n, word): Buffer(
                "tile", "shared", word, cube.across * pitch, alignment=WIDE_ACCESS, written=True
            )
            for n, word in kinds
        }

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.streams.loads:
            return self._through_tiles(op)
        if op.is_steady_load and op.result not in self.streams.private:
            index, own = self.args(op)
            return self.b.copy(op, [index, self.b.op("and", own, self.cube.active)])
        # Loaders need what a branch works out beside a column loop, even one without tiles.
        loops = self.cube.columns.loops
        return self.copy(op) if op not in loops and holds_any(op, loops) else super().visit(op)

    def _through_tiles(self, loop: Op) -> list[Value]:
        """Each step loads one tile, and works on the one before."""
        b, (count, *initial), loads = self.b, self.args(loop), self.streams.loads[loop]
        count, own = b.op("max", b.cast(count, i64), 0), len(initial)
        tiles = b.ceil_div(count, self.depth)
        first = b.op("mul", b.op("max", b.op("sub", self.cube.lane, 1), 0), _RUN)
        runs = range(0, self.depth, self.depth // self.runs)
        offsets = [b.op("add", first, run + n) for run in runs for n in range(_RUN)]

        def step(following: Value, carried: list[Value]) -> list[Value]:
            started, loaded = b.op("lt", 0, following), carried[own:]
            share_memory(b)
            b.if_(b.op("and", started, self.loader), lambda: self._put(loads, offsets, loaded))
            share_memory(b)
            begin = b.op("mul", following, self.depth)
            later = b.if_(
                b.op("and", b.op("lt", following, tiles), self.loader),
                lambda: self._load(loop, [b.op("add", begin, n) for n in offsets], count),
                lambda: loaded,
            )
            results = b.if_(
                b.op("and", started, self.mask),
                lambda: self._consume(loop, b.op("sub", begin, self.depth), count, carried[:own]),
                lambda: carried[:own],
            )
            return [TRUE, *results, *later]

        nothing = [undefined(op.result.type) for op in loads for _ in offsets]
        return b.loop(b.op("add", tiles, 1), [*initial, *nothing], step)[:own]

    def _load(self, loop: Op, trips: list[Value], count: Value) -> list[Value]:
        """Past the end, the last trip is loaded again, so that loads need no masks."""
        b, number = self.b, loop.regions[0].params[0]
        last = b.op("sub", b.op("max", count, 1), 1)
        together = Together([self.fork(TRUE) for _ in trips])
        together.deal([number], [b.cast(b.op("min", n, last), number.type) for n in trips])
        together.ops(self.streams.ahead[loop])
        return together.get([op.result for op in self.streams.loads[loop]])

    def _put(self, loads: list[Op], offsets: list[Value], loaded: list[Value]) -> None:
        b, items = self.b, iter(loaded)
        for n, op in enumerate(loads):
            for offset, item in zip(offsets, items, strict=False):
                bits = item if item.type is BOOL else b.op("bitcast", item, type=_bits(op))
                index = b.op("add", self.start, offset)
                b.store(self.tiles[n, _word(op)], index, b.cast(bits, _word(op)))

    def _consume(self, loop: Op, begin: Value, count: Value, carried: list[Value]) -> list[Value]:
        b, at_once = self.b, trips_at_once(loop, min(_TRIPS_AT_ONCE, self.depth))
        trips = b.op("max", b.op("min", b.op("sub", count, begin), self.depth), 0)
        blocks, rest = (b.op(name, trips, at_once) for name in ("floordiv", "mod"))

        def whole(number: Value, values: list[Value]) -> list[Value]:
            offsets = [b.op("add", b.op("mul", number, at_once), n) for n in range(at_once)]
            return self._trips(loop, begin, offsets, values)

        def last(number: Value, values: list[Value]) -> list[Value]:
            return self._trips(loop, begin, [b.op("add", b.op("sub", trips, rest), number)], values)

        return b.loop(rest, b.loop(blocks, carried, whole), last)

    def _trips(
        self, loop: Op, begin: Value, offsets: list[Value], carried: list[Value]
    ) -> list[Value]:
        b, (body,), loads = self.b, loop.regions, self.streams.loads[loop]
        together = Together([self.fork(TRUE) for _ in offsets])
        for n, op in enumerate(loads):
            together.deal(op.results, [self._take(n, op, offset) for offset in offsets])
        for unit, offset in zip(together.units, offsets, strict=True):
            trip = b.cast(b.op("add", begin, offset), body.params[0].type)
            unit.values.update(zip(body.params, [trip, *carried], strict=True))
            unit.ops([op for op in body.ops if op not in loads])
            carried = [unit.get(value) for value in body.yields[1:]]
        return [TRUE, *carried]

    def _take(self, stream: int, load: Op, offset: Value) -> Value:
        b, word, dtype = self.b, _word(load), load.result.type
        found = b.load(self.tiles[stream, word], word, b.op("add", self.start, offset))
        if dtype is BOOL:
            return b.cast(found, BOOL)
        return b.op("bitcast", b.cast(found, _bits(load)), type=dtype)


def _bits(load: Op) -> DType:
    return unsigned(load.result.type.bits)
