"""Reductions and scans along the axes of a tile that a group of units holds.

They go through the axes' coordinate bits in turn. A bit that lies in registers is combined within
each unit, one that tells lanes apart by a shuffle, and one that tells planes apart through shared
memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import cast

from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import Value, const
from cubepy.ir.tiles import Bit
from cubepy.ir.types import i32
from cubepy.mapping.groups import for_any_plane
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2

Item = list[Value]  # one element of each of the tiles that are combined together
Items = dict[int, Item]  # by register

_BITS_AT_ONCE = 3  # through shared memory: each unit reads eight partners


class Collective:
    """Emits a reduction or a scan along `axes` of a tile in this layout.

    `combine` emits the operation, which must be associative, on an earlier and a later item. Unless
    it is `ordered`, it must be commutative too, and the cheapest bits are combined first.
    """

    def __init__(
        self,
        units: UnitGroup,
        layout: Layout,
        axes: Collection[int],
        combine: Callable[[Item, Item], Item],
        identity: Item,
        ordered: bool,
    ) -> None:
        self.units, self.b, self.layout = units, units.b, layout
        self.combine, self.identity, self.ordered = combine, identity, ordered
        self.bits = [bit for bit in layout.bits if bit[0] in axes]

    def _combine(self, earlier: Item, later: Item) -> Item:
        return later if earlier is self.identity else self.combine(earlier, later)

    def _next_step(self, bits: Sequence[Bit]) -> list[int]:
        """The bits of the unit's position to combine next, for the first of these coordinate bits.

        That is one lane bit, or up to three plane bits. It is empty if the first is in registers.
        """
        step: list[int] = []
        for bit in bits[:_BITS_AT_ONCE]:
            if bit in self.layout.registers:
                break
            if (n := self.layout.units.index(bit)) < self.units.lane_bits:
                return step or [n]
            step.append(n)
        return step

    def _register_pairs(self, items: Items, bit: Bit) -> list[tuple[int, int]]:
        step = self.layout.register([bit])
        return [(r, r + step) for r in items if not r & step]

    def _partners(
        self, items: Items, step: list[int], any_order: bool = False
    ) -> dict[int, list[Item]]:
        """For each register, its item in each unit that differs only in the bits of `step`."""
        flat, width = [value for item in items.values() for value in item], len(self.identity)
        if any_order and step[0] < self.units.lane_bits:
            found = [flat, self.units.shuffled(flat, step[0])]
        else:
            found = self.units.partners(flat, step)
        return {r: [each[n * width :][:width] for each in found] for n, r in enumerate(items)}

    def _for_any_plane(self, emit: Callable[[], list[Item]]) -> list[Item]:
        units, left = self.units, []
        known, pending = units.lane_bits, units.unsynchronised

        def version(plane: int) -> list[Value]:
            units.lane_bits, units.unsynchronised = floor_log2(plane), list(pending)
            results = [value for item in emit() for value in item]
            left.extend(units.unsynchronised)
            return results

        bits = sum(1 << n for n, bit in enumerate(self.layout.units) if bit in self.bits)
        flat = for_any_plane(self.b, units.target, bits, version)
        units.lane_bits, units.unsynchronised = known, left
        width = len(self.identity)
        return [list(flat[n : n + width]) for n in range(0, len(flat), width)]

    def reduce(self, items: Items) -> list[Item]:
        """Every unit gets the results, in the registers that the other axes leave."""
        return self._for_any_plane(lambda: self._reduce(items))

    def _reduce(self, items: Items) -> list[Item]:
        bits = self.bits
        if not self.ordered:
            bits = sorted(
                bits, key=lambda b: -1 if b in self.layout.registers else self.layout.units.index(b)
            )
        while bits:
            if step := self._next_step(bits):
                partners = self._partners(items, step, any_order=not self.ordered)
                items = {r: functools.reduce(self._combine, each) for r, each in partners.items()}
            else:
                items = {
                    low: self._combine(items[low], items[high])
                    for low, high in self._register_pairs(items, bits[0])
                }
            bits = bits[len(step) or 1 :]
        return list(items.values())

    def scan(self, items: Items) -> list[Item]:
        """An inclusive scan, in the same layout."""
        return self._for_any_plane(lambda: self._scan(items))

    def _scan(self, items: Items) -> list[Item]:
        before = self._exclusive_scan(items, self.bits)
        return [self._combine(before[r], item) for r, item in items.items()]

    def _exclusive_scan(self, items: Items, bits: Sequence[Bit]) -> Items:
        """For each item, all that comes before it along these bits, combined."""
        if not bits:
            return dict.fromkeys(items, self.identity)
        if not (step := self._next_step(bits)):
            halves = self._register_pairs(items, bits[0])
            outer = self._exclusive_scan(
                {low: self._combine(items[low], items[high]) for low, high in halves}, bits[1:]
            )
            return outer | {high: self._combine(outer[low], items[low]) for low, high in halves}
        b, totals, within = self.b, {}, {}
        place = functools.reduce(
            lambda so_far, n: b.op(
                "add", b.op("mul", so_far, 2), b.cast(self.units.has_bit(n), i32)
            ),
            step[::-1],
            cast(Value, const(i32, 0)),
        )
        for r, partners in self._partners(items, step).items():
            total, within[r] = partners[0], self.identity
            for n, partner in enumerate(partners[1:], 1):
                here = b.op("eq", place, n)
                within[r] = [
                    b.op("select", here, *pair) for pair in zip(total, within[r], strict=True)
                ]
                total = self._combine(total, partner)
            totals[r] = total
        outer = self._exclusive_scan(totals, bits[len(step) :])
        return {r: self._combine(outer[r], within[r]) for r in items}
