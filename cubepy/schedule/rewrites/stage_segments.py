"""Stages the rows of a whole cube end to end, for the loops that `nests.segments` finds.

Each unit then consumes its own part of each tile. Where the order of the terms cannot matter, the
cube first joins them in chunks, so that a long row does not keep all the others waiting:

    terms     a a a b | b b b b | b b b b | b c c c
    chunks       .         B         B         .         row b joins 4 values, and not 10
"""

from __future__ import annotations

import functools

from cubepy.ir.nodes import TRUE, Buffer, Op, Value, const
from cubepy.ir.schedules import TRIPS, Panel
from cubepy.ir.types import i64
from cubepy.mapping.groups import share_memory
from cubepy.schedule.nests.segments import counter_of
from cubepy.schedule.rewrites.cuts import CHUNK, joined_terms
from cubepy.schedule.rewrites.panels import Place
from cubepy.schedule.rewrites.stage import Point, StagedLoop


class StagedSegments(StagedLoop):
    """The cube's trips run from its first row's start to its last row's end."""

    def _trips_of_cube(self) -> Value:
        b, found = self.b, counter_of(self.loop)
        assert found
        self.counter, start = found
        first: Place = {n: const(i64, 0) for n in self.units.here}
        last: Place = {n: const(i64, self.schedule.axes[n].covers - 1) for n in self.units.here}
        self.low, self.start = self.units.value(start, first, {}), self.stager.get(start)
        end = b.op("add", *(self.units.value(x, last, {}) for x in (start, self.loop.args[0])))
        return b.op("max", b.op("sub", end, self.low), 0)

    def _work(self, panel: Panel) -> list[Op]:
        return self.cut.producer((panel.axes, panel.run), [self.counter])

    def _counters(self, trip: Value) -> dict[Value, Value]:
        return {self.counter: self.b.op("add", self.low, trip)}

    def _is_made(self, point: Point, tile: Value, trip: Value) -> Value:
        """Data give the count, so it has 64 bits. The part of it in one tile needs only 32."""
        b = self.b
        left = b.op("sub", point.trips, b.op("mul", tile, self.depth))
        return b.op("lt", point.place[TRIPS], b.op("min", b.op("max", left, 0), self.depth))

    def _own_part(self, first: Value) -> tuple[Value, Value, Value]:
        b = self.b
        start = b.op("sub", b.op("sub", self.start, self.low), first)
        begin, end = (
            b.op("min", b.op("max", x, 0), self.depth)
            for x in (start, b.op("add", start, self.count))
        )
        return b.op("sub", begin, start), begin, b.op("max", b.op("sub", end, begin), 0)

    def _consume(self, tile: Value, buffer: Value, carried: list[Value]) -> list[Value]:
        b, terms = self.b, joined_terms(self.loop, self.cut)
        if not terms or self.depth <= CHUNK:
            return super()._consume(tile, buffer, carried)
        panels, base = [self.tiles[term][0] for _, term in terms], b.op("mul", buffer, self.depth)
        chunks = [self._chunks(n, kind, term, base) for n, (kind, term) in enumerate(terms)]
        share_memory(b)

        def join(
            memories: list[Buffer], first: Value, end: Value, totals: list[Value], how: str
        ) -> list[Value]:
            def trip(number: Value, values: list[Value]) -> list[Value]:
                index, each = b.op("add", first, number), zip(terms, memories, values, strict=True)
                return [
                    TRUE,
                    *(
                        b.op(kind, total, self.shared.take(memory, index, term.type))
                        for (kind, term), memory, total in each
                    ),
                ]

            return b.loop(b.op("max", b.op("sub", end, first), 0), totals, trip, tile=how)

        _, begin, count = self._own_part(b.op("mul", tile, self.depth))
        end = b.op("add", begin, count)
        first, last = b.ceil_div(begin, CHUNK), b.op("floordiv", end, CHUNK)
        head_end = b.op("min", b.op("mul", first, CHUNK), end)
        tail = b.op("max", b.op("mul", last, CHUNK), head_end)
        totals = join(chunks, first, last, carried[1:], "unrolled")
        for low, high in ((begin, head_end), (tail, end)):
            totals = join(panels, b.op("add", base, low), b.op("add", base, high), totals, "last")
        return [TRUE, *totals]

    def _chunks(self, number: int, kind: str, term: Value, base: Value) -> Buffer:
        """Joins each chunk of the tile's terms. The barrier of the next tile guards the result."""
        b, count, panel = self.b, self.depth // CHUNK, self.tiles[term][0]
        chunks = self.shared.memory("chunks", number, term.type, count)
        for start in range(0, count, self.schedule.threads):
            chunk = b.op("add", self.stager.thread, start)
            exists = b.op("lt", chunk, count)
            first = b.op("add", base, b.op("mul", chunk, CHUNK))
            items = [
                self.shared.take(panel, b.op("add", first, n), term.type, exists)
                for n in range(CHUNK)
            ]
            total = functools.reduce(functools.partial(b.op, kind), items)
            self.shared.put(chunks, chunk, total, exists, cooperative=True)
        return chunks
