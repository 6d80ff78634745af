"""Joins the results of the cubes that share one loop, where a few units would leave most idle.

    each cube:   runs its part of the trips, joins its lanes, and leaves the total in `totals`
                 takes a ticket, and ends unless it is the last of its group
    the last:    joins the totals in a fixed order, and runs the rest of the kernel

No cube waits for another, so they need not run at the same time.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.reductions import identity
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Value, const
from cubepy.ir.types import DType, i64, u32, u64
from cubepy.mapping.groups import joined_as
from cubepy.schedule.rewrites.cubes import MOST_PART_WORDS, MOST_SHARING_CUBES, Cube
from cubepy.schedule.rewrites.spread import lane_of_thread


class Parts:
    """For one thread's `values`, which its unit's lanes have joined already."""

    def __init__(self, cube: Cube, values: Sequence[Value]) -> None:
        self.cube, self.totals, self.values, self.b = cube, cube.totals, values, cube.b
        b, schedule = cube.b, cube.schedule
        self.lane = lane_of_thread(b, schedule, cube.thread)
        self.number = b.position(cube.grid, "cube", None)
        rows = schedule.threads // schedule.lanes  # threads that have different units
        row = b.op("floordiv", cube.thread, schedule.lanes)
        self.row = row if schedule.lanes_first else b.op("mod", cube.thread, rows)
        self.rows = rows

    def _index(self, cube: Value, word: int) -> Value:
        first = self.b.op("add", self.b.op("mul", cube, MOST_PART_WORDS), self.row)
        return self.b.op("add", first, MOST_SHARING_CUBES + word * self.rows)

    def arrive(self) -> Value:
        """Leaves the values for the group's last cube. Gives whether this is that one.

        Vulkan may have no fence, so each atomic here needs the results of those before it.
        """
        b, cube, parts = self.b, self.cube, self.cube.schedule.parts
        words = [word for value in self.values for word in _words(b, value)]
        assert len(words) * self.rows <= MOST_PART_WORDS
        everyone, first = cube.schedule.threads - 1, b.op("eq", self.lane, 0)
        written: Value = const(u32, 0)
        for n, word in enumerate(words):
            old = b.atomic("swap", self.totals, self._index(self.number, n), word, mask=first)
            written = b.op("or", written, b.op("select", first, old, 0))
        (written,) = cube.groups.join(["or"], [written], everyone)
        one = b.op("add", b.op("and", written, b.op("opaque", const(u32, 0))), 1)
        counter, leads = b.op("floordiv", self.number, parts), b.op("eq", cube.thread, 0)
        ticket = b.atomic("add", self.totals, counter, one, mask=leads)
        is_last = b.op("and", leads, b.op("eq", ticket, parts - 1))
        b.atomic("swap", self.totals, counter, const(u32, 0), mask=is_last)
        return b.op("not", cube.groups.all(b.op("not", is_last), everyone))

    def joined(self, kinds: Sequence[str]) -> list[Value]:
        """The group's totals. The lanes share the parts out, as they did the trips."""
        b, cube, schedule = self.b, self.cube, self.cube.schedule
        first = b.op("sub", self.number, cube.part)

        def trip(number: Value, totals: list[Value]) -> list[Value]:
            part = b.op("add", b.op("mul", number, schedule.lanes), self.lane)
            exists, places = b.op("lt", part, schedule.parts), iter(range(MOST_PART_WORDS))
            later = []
            for kind, total in zip(kinds, totals, strict=True):
                count = max(total.type.itemsize // 4, 1)
                indexes = [
                    self._index(b.op("add", first, part), next(places)) for _ in range(count)
                ]
                value = _from_words(b, [self._read(x, exists) for x in indexes], total.type)
                later.append(b.op("select", exists, b.op(kind, total, value), total))
            return [TRUE, *later]

        nothing = [identity(kind, x.type) for kind, x in zip(kinds, self.values, strict=True)]
        own = b.loop(const(i64, max(schedule.parts // schedule.lanes, 1)), nothing, trip)
        return cube.groups.join(kinds, own, cube.lane_bits)

    def _read(self, index: Value, mask: Value) -> Value:
        return self.b.emit("atomic", [index, mask], [u32], buffer=self.totals, kind="load")[0]


def _words(b: Builder, value: Value) -> list[Value]:
    value = b.cast(value, joined_as(value.type))
    if value.type.bits == 32:
        return [b.op("bitcast", value, type=u32)]
    bits = b.op("bitcast", value, type=u64)
    return [b.cast(bits, u32), b.cast(b.op("shr", bits, 32), u32)]


def _from_words(b: Builder, words: Sequence[Value], dtype: DType) -> Value:
    bits = words[0]
    if len(words) > 1:
        bits = b.op("or", b.cast(bits, u64), b.op("shl", b.cast(words[1], u64), 32))
    return b.cast(b.op("bitcast", bits, type=joined_as(dtype)), dtype)
