"""The shared memory of staged loops: how values are laid out in it, stored and loaded."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Buffer, Value, const
from cubepy.ir.schedules import ITEMS, TRIPS, Panel, Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i64, u32, unsigned
from cubepy.mapping.groups import shared_buffer
from cubepy.support.arithmetic import ceil_div, next_power_of_two

# A unit's offsets in its cube, by axis; under `TRIPS` a trip's in a tile, and `ITEMS` in a run.
Place = dict[int, Value]


def held_as(dtype: DType, target: Target) -> DType:
    """The type in which a panel holds values of this type.

    Without pointers it is a whole word, since threads that shared one would need atomics.
    """
    return u32 if dtype is BOOL or (dtype.bits < 32 and not target.has("pointers")) else dtype


class Layout(NamedTuple):
    """Where the items of one value's panel lie.

    The fastest axis is a run's items, or one along which a thread takes several units, or else the
    trips.
    """

    sizes: dict[int, int]  # by axis, from the fastest
    pitch: int  # of the lines along the fastest

    @classmethod
    def of(cls, schedule: Schedule, panel: Panel, itemsize: int) -> Layout:
        own, wide = [n for n in schedule.order if panel.axes >> n & 1], WIDE_ACCESS // itemsize
        if panel.loop is None:  # an odd number of words in a line, to be read either way
            sizes = {n: schedule.axes[n].covers for n in own}
            return cls(sizes, sizes[own[0]] + max(4 // itemsize, 1))
        if panel.run > 1:
            order = [ITEMS, *own, TRIPS]
        else:
            own.sort(key=lambda n: -schedule.axes[n].width)
            order = [*own, TRIPS] if own and schedule.axes[own[0]].width > 1 else [TRIPS, *own]
        lengths = {n: schedule.axes[n].covers for n in own}
        lengths |= {TRIPS: schedule.staging.depth, ITEMS: ceil_div(panel.run, wide) * wide}
        sizes, line = {n: lengths[n] for n in order}, lengths[order[0]]
        # An odd number of wide accesses in each line puts neighbouring lines in different banks.
        return cls(sizes, line + wide if own and line % (2 * wide) == 0 else line)

    @property
    def items(self) -> int:
        return self.pitch * math.prod([*self.sizes.values()][1:])

    def locate(self, b: Builder, place: Place, buffer: Value) -> Value:
        total, step = b.op("mul", buffer, self.items), 1
        for n, (axis, size) in enumerate(self.sizes.items()):
            total = b.op("add", total, b.op("mul", place[axis], step))
            step *= size if n else self.pitch
        return total


def places(
    b: Builder, schedule: Schedule, thread: Value, panel: Panel
) -> Iterator[tuple[Place, Value]]:
    """Those that a thread fills, and whether each exists. Neighbours lie along `panel.along`."""
    axes = [n for n in schedule.order if panel.axes >> n & 1]
    lengths = {ITEMS: next_power_of_two(panel.run), TRIPS: schedule.staging.depth}
    lengths |= {n: schedule.axes[n].covers for n in axes}
    order = sorted(lengths, key=lambda n: n != panel.along)
    sizes = [lengths[n] for n in order]
    width = min(panel.width, sizes[0])
    total, step = math.prod(sizes), schedule.threads * width
    exists = b.op("lt", thread, total // width) if total < step else TRUE
    # The sizes are powers of two, so a thread's start and a number past it share no bits, and
    # their digits can be added one by one.
    for number in (first + n for first in range(0, total, step) for n in range(width)):
        place, below = {}, 1
        for axis, size in zip(order, sizes, strict=True):
            digit = b.op("mod", b.op("floordiv", b.op("mul", thread, width), below), size)
            start = digit if below < step and below * size > width else const(i64, 0)
            place[axis] = b.op("add", start, number // below % size)
            below *= size
        if panel.run == lengths[ITEMS]:
            yield place, exists
        else:  # `width` divides the run's length, so neighbours share this mask
            first = b.op("sub", place[ITEMS], number % width)
            yield place, b.op("and", exists, b.op("lt", first, panel.run))


class Panels:
    """The shared buffers of all panels. Loops that come one after another reuse them."""

    def __init__(self, b: Builder, target: Target) -> None:
        self.b, self.target = b, target
        self._memory: dict[tuple[str, int, DType], Buffer] = {}

    def memory(self, name: str, number: int, dtype: DType, items: int) -> Buffer:
        """For values of this type."""
        dtype = held_as(dtype, self.target)
        buffer = self._memory.setdefault((name, number, dtype), shared_buffer(name, dtype, 0))
        buffer.size = max(buffer.size or 0, items)
        return buffer

    def put(self, memory: Buffer, index: Value, value: Value, mask: Value, **attrs: bool) -> None:
        b = self.b
        if value.type is not memory.item and value.type is not BOOL:
            value = b.op("bitcast", value, type=unsigned(value.type.bits))
        assert isinstance(memory.item, DType)
        b.emit("store", [index, mask, b.cast(value, memory.item)], buffer=memory, **attrs)

    def take(self, memory: Buffer, index: Value, dtype: DType, mask: Value = TRUE) -> Value:
        assert isinstance(memory.item, DType)
        b, found = self.b, self.b.load(memory, memory.item, index, mask)
        if dtype in (memory.item, BOOL):
            return b.cast(found, dtype)
        return b.op("bitcast", b.cast(found, unsigned(dtype.bits)), type=dtype)
