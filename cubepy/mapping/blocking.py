"""Blocked layouts: the default way to spread elements over units, which coalesces accesses."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from cubepy.ir.layouts import Layout
from cubepy.ir.tiles import Bit, in_order

_SECTOR_BITS = 3  # eight neighbouring elements of four bytes fill one 32-byte sector


class Blocking(NamedTuple):
    """The two sizes that all the blocked layouts of a kernel have in common."""

    unit_bits: int  # the elements are spread over 2 ** unit_bits units
    vector_bits: int  # a unit holds runs of up to 2 ** vector_bits neighbouring elements

    @classmethod
    def for_simd(cls, element_bits: int, most_unit_bits: int) -> Blocking:
        """For a CPU: neighbours go to neighbouring lanes, and a unit has up to 16 elements."""
        return cls(min(max(element_bits - 4, min(element_bits, 4)), most_unit_bits), 0)

    def layout(self, bits: Collection[Bit]) -> Layout:
        """Neighbouring units take neighbouring runs. What remains goes to further registers.

        The runs are shorter if there are too few elements to give every unit a whole one.
        """
        order = in_order(bits)
        in_run = min(self.vector_bits, max(len(order) - self.unit_bits, 0))
        rest = order[in_run:]
        units = (*rest[: self.unit_bits], *[None] * (self.unit_bits - len(rest)))
        return Layout((*order[:in_run], *rest[self.unit_bits :]), units)


def is_coalesced(layout: Layout) -> bool:
    """Whether each plane holds whole sectors of memory, and so wastes none that it moves."""
    return all(bit in layout.registers or bit in layout.lanes for bit in layout.bits[:_SECTOR_BITS])
