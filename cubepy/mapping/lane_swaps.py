"""Gives each lane longer runs of neighbouring elements, by shuffles, before it stores them.

In a product's result, a lane holds pairs of columns, and four lanes hold a run of eight. As 16-bit
items, that is half a sector, which is slow to write. So lanes first swap half of their pairs:

    lane 0: 0 1 8 9           lane 0: 0 1 2 3
    lane 1: 2 3 10 11    ->   lane 1: 8 9 10 11
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.facts import SECTOR
from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import Value
from cubepy.ir.tiles import Bit, in_order
from cubepy.ir.types import BOOL
from cubepy.mapping.shared_tiles import prefix_among, renumbered, with_fastest_bits
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2


def in_longer_runs(
    units: UnitGroup, layout: Layout, values: Sequence[Value], longest: int
) -> tuple[Layout, Sequence[Value]]:
    """The same tile, in a layout with runs of up to `longest` items in each lane.

    A layout whose stores already fill whole sectors is returned as it is.
    """
    dtype, lanes = values[0].type, layout.units[: units.lane_bits]
    if dtype is BOOL or dtype.itemsize >= 4 or not units.target.has_tensor_cores:
        return layout, values
    sector = [(-1, n) for n in range(floor_log2(SECTOR // dtype.itemsize))]
    run, in_word = sector[: floor_log2(longest)], floor_log2(4 // dtype.itemsize)
    # Of a run's column bits, `held` are in registers and `wanted` in lanes. Each wanted bit is
    # swapped with a `spare` one, which is a higher column bit in registers.
    held = prefix_among(run, layout.registers, len(run))
    spare = [bit for bit in in_order(layout.registers) if bit[0] == -1 and bit not in run]
    wanted = prefix_among(run[len(held) :], [*filter(None, lanes)], len(spare))
    if not wanted or len(held) < in_word or spare[0] not in sector:
        return layout, values
    packed = with_fastest_bits(layout, run[:in_word])
    words = units.b.words(renumbered(values, layout, packed))
    by_words = Layout(packed.registers[in_word:], layout.units)
    for taken, given in zip(wanted, spare, strict=False):
        words = _swapped(units, by_words, words, taken, given)
        by_words = by_words.renamed({taken: given, given: taken})
    swapped = Layout((*run[:in_word], *by_words.registers), by_words.units)
    return swapped, units.b.items(words, dtype)


def _swapped(
    units: UnitGroup, layout: Layout, words: Sequence[Value], of_lanes: Bit, of_registers: Bit
) -> list[Value]:
    """The words in the layout in which these two bits have changed places."""
    b, n, step = units.b, layout.units.index(of_lanes), layout.register([of_registers])
    is_high, words = units.has_bit(n), list(words)
    for low in (r for r in range(layout.size) if not r & step):
        high = low + step
        (other,) = units.shuffled([b.op("select", is_high, words[low], words[high])], n)
        words[low] = b.op("select", is_high, other, words[low])
        words[high] = b.op("select", is_high, words[high], other)
    return words
