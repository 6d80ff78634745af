"""Tiles in shared memory: where their elements lie, and the accesses of a unit's share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Buffer, Value
from cubepy.ir.tiles import Bit
from cubepy.ir.types import DType
from cubepy.passes.tiles.layouts import Layout
from cubepy.passes.tiles.units import Units, Weights

_BANKS = 128  # bytes that shared memory serves at once


def wide_bits(dtype: DType) -> int:
    """How many bits number the items of the widest access."""
    return (WIDE_ACCESS // dtype.itemsize).bit_length() - 1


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
    size: int

    @property
    def order(self) -> list[Bit]:
        return list(self.weights)


def arrange(dtype: DType, order: Sequence[Bit], accesses: Sequence[Layout] = ()) -> Arrangement:
    """Lays the bits out in this order, with the gaps that keep each access off its own banks."""
    groups = []
    for layout in accesses:
        run = dtype.itemsize << len(leading(order, layout.registers, wide_bits(dtype)))
        together = (_BANKS // max(run, 4)).bit_length() - 1
        groups.append([bit for bit in layout.units[:5] if bit][:together])
    weights: Weights = {}

    def is_apart(bit: Bit, weight: int) -> bool:
        """Sums of steps differ if the steps differ in their lowest set bits."""
        others = [weights[x] for group in groups if bit in group for x in group if x in weights]
        lowest = weight & -weight
        return lowest * dtype.itemsize < _BANKS and all(lowest != x & -x for x in others)

    size, gap = 1, 1 << wide_bits(dtype)
    for bit in order:
        matters = size >= gap and any(bit in group for group in groups)
        choices = range(size, size + _BANKS // dtype.itemsize, gap) if matters else ()
        weights[bit] = next((weight for weight in choices if is_apart(bit, weight)), size)
        size += weights[bit]
    return Arrangement(dtype, weights, size + -size % gap)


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
        weights = self.arrangement.weights
        further = sum(weights.get(bit, 0) for bit in ones)
        places = self.units.addresses(layout, weights, self.start)
        return [self.units.b.op("add", place, further) for place in places]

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
