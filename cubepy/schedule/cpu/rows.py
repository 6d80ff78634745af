"""Moves a block of each lane's row at a time, where every unit walks a row of its own.

    for j in range(k):                 for first in range(0, k - 15, 16):
        acc += w[row * k + j]    ->        stage[0:16] = load @w, row * k + first
                                           for j in range(16): acc += stage[j]
                                       the last k % 16 trips, as written

The emitter turns the wide access into one vector for each lane and a transposition in registers,
in place of 16 gathers. The arithmetic keeps its order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.lanes import Lanes, plane_width
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Function, Op, Region, Value, const
from cubepy.ir.notes import Note
from cubepy.ir.ops import Effect, effects, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import i32
from cubepy.transforms.dead_code import remove_dead_code

_REWRITE = "move rows in blocks"
_LINE = 64  # bytes
_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 16
_NEAR = 4  # lanes this many items apart share one span of memory anyway
_MOST_ROWS = 12
_MOST_OPS = 1000

Row = list[Op]  # the accesses of a loop that all name the same item


def block_rows(function: Function, target: Target, notes: list[Note]) -> Function:
    if not (walkers := row_walkers(function, target)):
        return function
    blocker = _Blocker(function, walkers, Lanes(function, plane_width(function, target)), notes)
    return remove_dead_code(blocker.run()) if blocker.rows else function


def row_walkers(function: Function, target: Target) -> set[Op]:
    """The accesses that move on by one item with each trip, and lie far apart between lanes."""
    loops = [op.regions[0] for op in function.walk() if op.name == "loop"]
    if not loops:
        return set()
    lanes, affine = Lanes(function, plane_width(function, target)), Affine(32)
    return {
        op
        for body in loops
        for op in body.ops
        if op.name in ("load", "store") and op.buffer.space == "global" and len(op.moved) == 1
        if affine.of(op.args[0]).coefficient(body.params[0]) == 1
        if (stride := lanes.stride(op.args[0])) is None or abs(stride) > _NEAR
    }


def _depending(body: Region, params: Sequence[Value]) -> set[Value]:
    """The values that cannot be computed ahead of a loop without these parameters."""
    found = set(params)
    for op in body.ops:
        if not (is_pure(op) and found.isdisjoint(op.args)):
            found.update(op.results)
    return found


def _block_length(loop: Op, rows: Sequence[Row]) -> int:
    length = min(_LINE // max(row[0].moved[0].type.itemsize for row in rows), _LONGEST_BLOCK)
    trips = integer(loop.args[0])
    return length if trips is None else min(length, 1 << max(trips, 1).bit_length() - 1)


class _Blocker(Rewriter):
    def __init__(
        self, function: Function, walkers: set[Op], lanes: Lanes, notes: list[Note]
    ) -> None:
        super().__init__(function)
        self.walkers, self.lanes, self.notes = walkers, lanes, notes
        self.rows: dict[Op, list[Row]] = {}
        self.staged: dict[Op, tuple[Buffer, Value]] = {}
        seldom = {
            inner
            for op in function.walk()
            if op.attrs.get("rare")
            for inner in op.regions[0].walk()
        }
        for op in function.walk():
            if op.name == "loop" and op not in seldom and (rows := self._rows(op)):
                self.rows[op] = rows

    def _rows(self, loop: Op) -> list[Row]:
        (body,) = loop.regions
        trip, affine = body.params[0], {True: Affine(32), False: Affine(64)}
        changing, unknown = _depending(body, body.params), _depending(body, body.params[1:])
        found: dict[Hashable, Row] = defaultdict(list)
        for op in body.ops:
            if op in self.walkers and op.args[0] not in unknown:
                form = affine[op.buffer.small].of(op.args[0])
                if [term for term in form.terms if term[0] in changing] == [(trip, 1)]:
                    found[op.buffer, op.moved[0].type, op.args[1], form].append(op)
        rows = []
        for row in found.values():
            if obstacle := self._obstacle(loop, row, changing):
                self.notes.append(Note(_REWRITE, False, obstacle, row[0].location))
            else:
                rows.append(row)
        if not rows or (length := _block_length(loop, rows)) < _SHORTEST_BLOCK:
            return []
        reason = f"each lane moves {length} items of its row at a time"
        self.notes.append(Note(_REWRITE, True, reason, loop.location))
        return rows[:_MOST_ROWS]

    def _obstacle(self, loop: Op, row: Row, changing: set[Value]) -> str | None:
        (body,), count, buffer = loop.regions, loop.args[0], row[0].buffer
        inside, stores = list(body.walk()), any(op.name == "store" for op in row)
        if count is UNBOUNDED or body.yields[0] is not TRUE:
            return "the loop may end early"
        if not self.lanes.uniform(count):
            return "the units' rows differ in length"
        if row[0].args[1] in changing or (stores and effects(loop) & Effect.REPORTS):
            return "the loop holds a check that could not be made ahead"
        if effects(loop) & Effect.CONVERGENT or any(op.name == "atomic" for op in inside):
            return "the units work together in the loop"
        if len(inside) > _MOST_OPS:
            return "the loop is too large to compile twice"
        for op in inside:
            overlaps = "buffer" in op.attrs and op not in row and buffer.may_overlap(op.buffer)
            if overlaps and (stores or op.name != "load"):
                return f"the loop may read what it writes to `{buffer.name}`"
        return None

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.rows:
            return self._in_blocks(op, self.rows[op])
        if op not in self.staged:
            return self.copy(op)
        stage, place = self.staged[op]
        if op.name == "load":
            return [self.b.load(stage, op.result.type, place)]
        self._stage(stage, place, self.get(op.args[2]))
        return []

    def _stage(self, stage: Buffer, place: Value, item: Value) -> None:
        self.b.emit("store", [place, TRUE, item], buffer=stage, clobbers=True)

    def _at_trip(self, loop: Op, trip: Value, access: Op) -> list[Value]:
        """The index and the mask of an access."""
        (body,) = loop.regions
        self.values[body.params[0]] = trip
        wanted, ops = set(access.args[:2]), []
        for op in reversed(body.ops):
            if not wanted.isdisjoint(op.results):
                ops.append(op)
                wanted.update(op.args)
        self.ops(ops[::-1])
        return self.args(access)[:2]

    def _in_blocks(self, loop: Op, rows: list[Row]) -> Sequence[Value]:
        b, (body,), (count, *initial) = self.b, loop.regions, self.args(loop)
        length, count = _block_length(loop, rows), b.op("max", count, 0)
        places = [const(i32, n) for n in range(length)]
        types = [row[0].moved[0].type for row in rows]
        stages = [
            Buffer("stage", "local", t, length, alignment=t.itemsize, written=True) for t in types
        ]

        def block(number: Value, carried: list[Value]) -> list[Value]:
            first = b.op("mul", number, length)
            starts = [self._at_trip(loop, first, row[0]) for row in rows]
            for row, stage, dtype, start in zip(rows, stages, types, starts, strict=True):
                if row[0].name == "load":
                    items = b.emit("load", start, [dtype] * length, buffer=row[0].buffer)
                    for place, item in zip(places, items, strict=True):
                        self._stage(stage, place, item)

            def trip(place: Value, carried: list[Value]) -> list[Value]:
                for row, stage in zip(rows, stages, strict=True):
                    self.staged.update(dict.fromkeys(row, (stage, place)))
                return self.region(body, [b.op("add", first, place), *carried])

            carried = b.loop(const(count.type, length), carried, trip)
            for row, stage, dtype, start in zip(rows, stages, types, starts, strict=True):
                if any(op.name == "store" for op in row):
                    items = [b.load(stage, dtype, place) for place in places]
                    b.emit("store", [*start, *items], buffer=row[0].buffer)
                for op in row:
                    del self.staged[op]
            return [TRUE, *carried]

        carried = b.loop(b.op("floordiv", count, length), initial, block)
        done = b.op("and", count, -length)
        return b.loop(
            b.op("mod", count, length),
            carried,
            lambda trip, values: self.region(body, [b.op("add", done, trip), *values]),
        )
