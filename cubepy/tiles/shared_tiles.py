"""Tiles in shared memory: where their elements lie, and the accesses of a unit's share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Buffer, Value
from cubepy.ir.tiles import Bit
from cubepy.ir.types import DType, ItemType
from cubepy.mapping.layouts import LANE_BITS, Layout
from cubepy.tiles.units import Units, Weights

BANKS = 128  # bytes that shared memory serves at once


def wide_bits(item: ItemType) -> int:
    """How many bits number the items of the widest access."""
    return (WIDE_ACCESS // item.itemsize).bit_length() - 1


def leading(order: Sequence[Bit], among: Collection[Bit], most: int) -> list[Bit]:
    """The first of `order`, as far as they are all `among` those."""
    count = next((n for n, bit in enumerate(order[:most]) if bit not in among), most)
    return list(order[:count])


def with_first(layout: Layout, bits: Sequence[Bit]) -> Layout:
    """The same registers, numbered so that these bits count fastest."""
    return Layout((*bits, *(bit for bit in layout.registers if bit not in bits)), layout.units)


def renumbered(values: Sequence[Value], old: Layout, new: Layout) -> list[Value]:
    return [values[old.register(new.ones(r))] for r in range(new.size)]


class Arrangement(NamedTuple):
    dtype: DType
    weights: Weights  # from the least significant
    flips: Weights  # the bits of the address that each inverts, once the weights are summed
    size: int

    @property
    def order(self) -> list[Bit]:
        return list(self.weights)


def _served_together(dtype: DType, order: Sequence[Bit], access: Layout) -> list[Bit]:
    """The bits in which the lanes differ whose items should lie in different banks."""
    run = dtype.itemsize << len(leading(order, access.registers, wide_bits(dtype)))
    lanes = [bit for bit in access.units[:LANE_BITS] if bit]
    return lanes[: (BANKS // max(run, 4)).bit_length() - 1]


def with_gaps(dtype: DType, order: Sequence[Bit], accesses: Sequence[Layout]) -> Arrangement:
    """Lays the bits out in this order, with gaps that keep each access off its own banks."""
    groups = [_served_together(dtype, order, access) for access in accesses]
    weights: Weights = {}

    def is_apart(bit: Bit, weight: int) -> bool:
        """Sums of steps differ if the steps differ in their lowest set bits."""
        others = [weights[x] for group in groups if bit in group for x in group if x in weights]
        lowest = weight & -weight
        return lowest * dtype.itemsize < BANKS and all(lowest != x & -x for x in others)

    size, gap = 1, 1 << wide_bits(dtype)
    for bit in order:
        matters = size >= gap and any(bit in group for group in groups)
        choices = range(size, size + BANKS // dtype.itemsize, gap) if matters else ()
        weights[bit] = next((weight for weight in choices if is_apart(bit, weight)), size)
        size += weights[bit]
    return Arrangement(dtype, weights, {}, size + -size % gap)


def swizzled(dtype: DType, order: Sequence[Bit], reading: Layout) -> Arrangement:
    """Keeps one access off its own banks by permuting each line. Copies are fastest into this."""
    weights, line = {bit: 1 << n for n, bit in enumerate(order)}, BANKS // dtype.itemsize
    group = _served_together(dtype, order, reading)
    free = [x for x in (line // 8, line // 4, line // 2) if x not in map(weights.get, group)]
    flips = dict(zip((bit for bit in group if weights.get(bit, 0) >= line), free, strict=False))
    return Arrangement(dtype, weights, flips, max(1 << len(order), line))


class SharedTile(NamedTuple):
    units: Units
    buffer: Buffer
    arrangement: Arrangement
    start: Value

    def moved(self, bits: Sequence[Bit], number: Value) -> SharedTile:
        """The part in which these bits of the coordinates spell the number."""
        b, weights = self.units.b, [self.arrangement.weights.get(bit, 0) for bit in bits]
        start = self.start
        for n, weight in enumerate(weights):  # each bit corrects what doubling would give
            step = weight - 2 * weights[n - 1] if n else weight
            start = b.op("add", start, b.op("mul", b.op("shr", number, n), step))
        return self._replace(start=start)

    def addresses(self, layout: Layout, ones: Collection[Bit] = ()) -> list[Value]:
        """`ones` are further bits that are set in all the coordinates."""
        units, b, (_, weights, flips, _) = self.units, self.units.b, self.arrangement
        own = b.op("xor", units.own_part(layout, weights), units.own_part(layout, flips))
        places, flipped = [], sum(flips.values())
        for bits in (layout.ones(r).union(ones) for r in range(layout.size)):
            part = sum(weights.get(x, 0) for x in bits) ^ sum(flips.get(x, 0) for x in bits)
            base = b.op("add", b.op("xor", own, part & flipped), self.start)
            places.append(b.op("add", base, part & ~flipped))
        return places

    def _runs(self, layout: Layout) -> tuple[Layout, int]:
        most = 0 if self.units.target.has("simd") else wide_bits(self.arrangement.dtype)
        bits = leading(self.arrangement.order, layout.registers, most)
        return with_first(layout, bits), 1 << len(bits)

    def _attributes(self, run: int) -> dict[str, object]:
        return {"buffer": self.buffer} | ({"aligned": True} if run > 1 else {})

    def read(self, layout: Layout, ones: Collection[Bit] = ()) -> list[Value]:
        (own, run), values = self._runs(layout), []
        for place in self.addresses(own, ones)[::run]:
            types = [self.arrangement.dtype] * run
            values += self.units.b.emit("load", [place, TRUE], types, **self._attributes(run))
        return renumbered(values, own, layout)

    def write(self, layout: Layout, values: Sequence[Value], mask: Value = TRUE) -> None:
        b, (own, run) = self.units.b, self._runs(layout)
        values = [b.cast(x, self.arrangement.dtype) for x in renumbered(values, layout, own)]
        places = self.addresses(own)

        def store() -> None:
            for r in range(0, own.size, run):
                b.emit("store", [places[r], TRUE, *values[r : r + run]], **self._attributes(run))

        b.if_(b.op("and", self.units.owns(layout), mask), store)
