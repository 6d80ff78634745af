"""Where a tile's elements are: a map from the bits of (register, unit) to those of its coordinates.

Blocked, broadcast, transposed and matrix-instruction layouts are all of this one form, and a
transpose or reshape only renames the bits.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from cubepy.ir.nodes import Op
from cubepy.ir.tiles import Bit, in_order

LANE_BITS = 5  # of a GPU's plane
_SECTOR_BITS = 3  # so many neighbouring elements make a memory access worth its while


class Layout(NamedTuple):
    registers: tuple[Bit, ...]
    units: tuple[Bit | None, ...]  # None where units hold copies of the same elements

    @property
    def size(self) -> int:
        return 1 << len(self.registers)

    @property
    def bits(self) -> list[Bit]:
        """Those that its elements vary with, from the least significant."""
        return in_order([*self.registers, *filter(None, self.units)])

    def within(self, bits: Collection[Bit]) -> Layout:
        """The layout of an operand that varies only with `bits`, and is broadcast to this one."""
        registers = tuple(bit for bit in self.registers if bit in bits)
        return Layout(registers, tuple(bit if bit in bits else None for bit in self.units))

    def renamed(self, moves: Mapping[Bit, Bit]) -> Layout:
        registers = tuple(moves.get(bit, bit) for bit in self.registers)
        return Layout(registers, tuple(bit and moves.get(bit, bit) for bit in self.units))

    def before(self, relabel: Op) -> Layout:
        """That of a `tile_relabel`'s operand, if this is its result's."""
        return self.renamed({new: old for old, new in relabel.attrs["moves"]})

    def ones(self, register: int) -> set[Bit]:
        """The bits that are set in the coordinates of a register's element."""
        return {bit for n, bit in enumerate(self.registers) if register >> n & 1}

    def register(self, ones: Collection[Bit]) -> int:
        return sum(1 << n for n, bit in enumerate(self.registers) if bit in ones)

    def suits_memory(self) -> bool:
        """Whether a plane holds runs of neighbouring elements."""
        first = self.bits[:_SECTOR_BITS]
        return all(bit in self.registers or bit in self.units[:LANE_BITS] for bit in first)


class Style(NamedTuple):
    """What a kernel's layouts have in common."""

    unit_bits: int  # an instance has 2 ** unit_bits units
    wide_bits: int  # a unit holds runs of up to 2 ** wide_bits neighbouring elements

    def _dealt(self, first: list[Bit], rest: list[Bit]) -> Layout:
        """Registers take `first` as far as the units can spare them; the units take the next."""
        spare = max(len(first) + len(rest) - self.unit_bits, 0)
        rest = first[spare:] + rest
        units = (*rest[: self.unit_bits], *[None] * (self.unit_bits - len(rest)))
        return Layout((*first[:spare], *rest[self.unit_bits :]), units)

    def blocked(self, bits: Collection[Bit]) -> Layout:
        order = in_order(bits)
        return self._dealt(order[: self.wide_bits], order[self.wide_bits :])
