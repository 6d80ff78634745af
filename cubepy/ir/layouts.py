"""A layout says which unit holds each element of a tile or a matrix, and in which register.

Every size is a power of two, so an element's coordinates are a set of bits (see `ir.tiles`), and so
are the numbers of a register and of a unit. A layout maps each bit of those two numbers to one bit
of the coordinates. In this one, unit u holds the elements 2u, 2u + 1, 2u + 8 and 2u + 9:

    Layout(registers=((-1, 0), (-1, 3)), units=((-1, 1), (-1, 2)))

Blocked, broadcast and transposed layouts all have this form, as do the fragments that matrix
instructions take. A transpose or a reshape only renames bits, and moves no data.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from cubepy.ir.nodes import Op
from cubepy.ir.tiles import Bit, in_order

LANE_BITS = 5  # the low bits of a unit's number give its lane in a GPU's plane


class Layout(NamedTuple):
    # The coordinate bit for each bit of a register's number, from the least significant.
    registers: tuple[Bit, ...]
    # The same for a unit's number. Units that differ only in a None bit hold the same elements.
    units: tuple[Bit | None, ...]

    @property
    def size(self) -> int:
        """How many elements each unit holds."""
        return 1 << len(self.registers)

    @property
    def bits(self) -> list[Bit]:
        """All the coordinate bits that it maps, from the least significant."""
        return in_order([*self.registers, *filter(None, self.units)])

    @property
    def lanes(self) -> tuple[Bit, ...]:
        """The coordinate bits in which the lanes of one plane differ."""
        return tuple(filter(None, self.units[:LANE_BITS]))

    def within(self, bits: Collection[Bit]) -> Layout:
        """The layout of an operand that varies only with `bits`, and is broadcast to this one."""
        registers = tuple(bit for bit in self.registers if bit in bits)
        return Layout(registers, tuple(bit if bit in bits else None for bit in self.units))

    def renamed(self, moves: Mapping[Bit, Bit]) -> Layout:
        registers = tuple(moves.get(bit, bit) for bit in self.registers)
        return Layout(registers, tuple(bit and moves.get(bit, bit) for bit in self.units))

    def before(self, relabel: Op) -> Layout:
        """The layout of a `tile_relabel`'s operand, if this is the layout of its result."""
        return self.renamed({new: old for old, new in relabel.attrs["moves"]})

    def ones(self, register: int) -> frozenset[Bit]:
        """The coordinate bits that this register's number sets."""
        return frozenset(bit for n, bit in enumerate(self.registers) if register >> n & 1)

    def elements(self) -> list[frozenset[Bit]]:
        """`ones`, for every register."""
        return [self.ones(register) for register in range(self.size)]

    def register(self, ones: Collection[Bit]) -> int:
        """The register of the element whose coordinates have these bits set."""
        return sum(1 << n for n, bit in enumerate(self.registers) if bit in ones)
