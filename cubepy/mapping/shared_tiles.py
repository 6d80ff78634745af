"""Tiles in shared memory: where each element lies, and the loads and stores of a unit's share.

Lanes that read different words of one bank take turns, which is a bank conflict. There are two
remedies here: padding between rows, and a swizzle, which XORs bits of the row into the column.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import TRUE, Buffer, Value
from cubepy.ir.tiles import Bit
from cubepy.ir.types import DType, ItemType
from cubepy.mapping.unit_groups import UnitGroup, Weights
from cubepy.support.arithmetic import floor_log2, round_up

BANK_CYCLE_BYTES = 128  # 32 banks of four bytes: addresses so far apart share a bank


def vector_bits(item: ItemType) -> int:
    """log2 of the number of items in the widest access."""
    return floor_log2(WIDE_ACCESS // item.itemsize)


def prefix_among(order: Sequence[Bit], among: Collection[Bit], most: int) -> list[Bit]:
    """The longest prefix of `order`, of up to `most` bits, that are all in `among`."""
    count = next((n for n, bit in enumerate(order[:most]) if bit not in among), most)
    return list(order[:count])


def with_fastest_bits(layout: Layout, bits: Sequence[Bit]) -> Layout:
    """The same registers, numbered so that these bits count fastest."""
    return Layout((*bits, *(bit for bit in layout.registers if bit not in bits)), layout.units)


def renumbered(values: Sequence[Value], old: Layout, new: Layout) -> list[Value]:
    """Reorders a unit's values, for layouts that differ only in the order of their registers."""
    return [values[old.register(new.ones(r))] for r in range(new.size)]


class SharedLayout(NamedTuple):
    """An element's address is the sum of its set bits' weights, XORed with their swizzles."""

    dtype: DType
    weights: Weights  # from the least significant
    swizzle: Weights  # the address bits that each coordinate bit inverts
    size: int  # in items, with the padding

    @property
    def order(self) -> list[Bit]:
        return list(self.weights)


def _conflicting_bits(dtype: DType, order: Sequence[Bit], access: Layout) -> list[Bit]:
    """The coordinate bits that tell apart the lanes which one memory transaction serves."""
    run = dtype.itemsize << len(prefix_among(order, access.registers, vector_bits(dtype)))
    lanes = list(access.lanes)
    return lanes[: floor_log2(BANK_CYCLE_BYTES // max(run, 4))]


def padded_layout(dtype: DType, order: Sequence[Bit], accesses: Sequence[Layout]) -> SharedLayout:
    """Lays the bits out in this order, padded so that none of the accesses has bank conflicts."""
    groups = [_conflicting_bits(dtype, order, access) for access in accesses]
    weights: Weights = {}

    def avoids_conflicts(bit: Bit, weight: int) -> bool:
        """Lanes reach different banks if their bits' weights differ in their lowest set bit."""
        others = [weights[x] for group in groups if bit in group for x in group if x in weights]
        lowest = weight & -weight
        return lowest * dtype.itemsize < BANK_CYCLE_BYTES and all(lowest != x & -x for x in others)

    size, gap = 1, 1 << vector_bits(dtype)
    for bit in order:
        matters = size >= gap and any(bit in group for group in groups)
        choices = range(size, size + BANK_CYCLE_BYTES // dtype.itemsize, gap) if matters else ()
        weights[bit] = next((weight for weight in choices if avoids_conflicts(bit, weight)), size)
        size += weights[bit]
    return SharedLayout(dtype, weights, {}, round_up(size, gap))


def swizzled_layout(dtype: DType, order: Sequence[Bit], reading: Layout) -> SharedLayout:
    """Lays the bits out in this order, swizzled so that `reading` has no bank conflicts.

    It has no padding, which makes asynchronous copies into it fastest.
    """
    weights, line = {bit: 1 << n for n, bit in enumerate(order)}, BANK_CYCLE_BYTES // dtype.itemsize
    group = _conflicting_bits(dtype, order, reading)
    free = [x for x in (line // 8, line // 4, line // 2) if x not in map(weights.get, group)]
    swizzle = dict(zip((bit for bit in group if weights.get(bit, 0) >= line), free, strict=False))
    return SharedLayout(dtype, weights, swizzle, max(1 << len(order), line))


class SharedTile(NamedTuple):
    """A tile that lies in `buffer` from the item `start` on."""

    units: UnitGroup
    buffer: Buffer
    shared_layout: SharedLayout
    start: Value

    def moved(self, bits: Sequence[Bit], number: Value) -> SharedTile:
        """The sub-tile whose coordinates have the run-time `number` in these bits."""
        b, weights = self.units.b, [self.shared_layout.weights.get(bit, 0) for bit in bits]
        start = self.start
        for n, weight in enumerate(weights):  # each bit corrects what doubling would give
            step = weight - 2 * weights[n - 1] if n else weight
            start = b.op("add", start, b.op("mul", b.op("shr", number, n), step))
        return self._replace(start=start)

    def addresses(self, layout: Layout, ones: Collection[Bit] = ()) -> list[Value]:
        """`ones` are further bits that are set in all the coordinates."""
        units, b, (_, weights, swizzle, _) = self.units, self.units.b, self.shared_layout
        own = b.op("xor", units.unit_offset(layout, weights), units.unit_offset(layout, swizzle))
        places, flipped = [], sum(swizzle.values())
        for bits in (layout.ones(r).union(ones) for r in range(layout.size)):
            part = sum(weights.get(x, 0) for x in bits) ^ sum(swizzle.get(x, 0) for x in bits)
            base = b.op("add", b.op("xor", own, part & flipped), self.start)
            places.append(b.op("add", base, part & ~flipped))
        return places

    def _runs(self, layout: Layout) -> tuple[Layout, int]:
        """The layout with neighbouring elements in consecutive registers, and how many they are."""
        most = 0 if self.units.target.has("simd") else vector_bits(self.shared_layout.dtype)
        bits = prefix_among(self.shared_layout.order, layout.registers, most)
        return with_fastest_bits(layout, bits), 1 << len(bits)

    def _attributes(self, run: int) -> dict[str, object]:
        return {"buffer": self.buffer} | ({"aligned": True} if run > 1 else {})

    def read(self, layout: Layout, ones: Collection[Bit] = ()) -> list[Value]:
        (own, run), values = self._runs(layout), []
        for place in self.addresses(own, ones)[::run]:
            types = [self.shared_layout.dtype] * run
            values += self.units.b.emit("load", [place, TRUE], types, **self._attributes(run))
        return renumbered(values, own, layout)

    def write(self, layout: Layout, values: Sequence[Value], mask: Value = TRUE) -> None:
        b, (own, run) = self.units.b, self._runs(layout)
        values = [b.cast(x, self.shared_layout.dtype) for x in renumbered(values, layout, own)]
        places = self.addresses(own)

        def store() -> None:
            for r in range(0, own.size, run):
                b.emit("store", [places[r], TRUE, *values[r : r + run]], **self._attributes(run))

        b.if_(b.op("and", self.units.owns(layout), mask), store)
