"""The interface of a microkernel: the code that multiplies two tiles once they are on the chip.

It fixes the layout of the accumulator, and says how the operands should lie in shared memory. Here
and in the files around it, `side` is 0 for the left operand and 1 for the right, and `depth` is the
length of the summed (K) axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS
from cubepy.ir.nodes import Op, Value
from cubepy.ir.tiles import Bit, bits_of, in_order
from cubepy.ir.types import DType
from cubepy.mapping.shared_tiles import SharedLayout, SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.core.varying_bits import product_bits

SUMMED = (COLUMNS, ROWS)  # the axis, in the left operand and in the right one


class RegisterOperand(NamedTuple):
    """An operand that stays in registers."""

    layout: Layout
    values: Sequence[Value]


def operand_bits(product: Op, side: int) -> list[Bit]:
    return bits_of(product.attrs["right" if side else "left"])


def with_replicas(registers: Sequence[Bit], units: Sequence[Bit], unit_bits: int) -> Layout:
    """A layout for `2 ** unit_bits` units. Those that `units` does not tell apart hold copies."""
    return Layout(tuple(registers), (*units, *[None] * (unit_bits - len(units))))


def along(bits: Sequence[Bit], axis: int) -> list[Bit]:
    return [bit for bit in bits if bit[0] == axis]


def summed_bits(side: int, numbers: Sequence[int]) -> list[Bit]:
    return [(SUMMED[side], n) for n in numbers]


class Microkernel:
    layout: Layout  # of the result
    dtype: DType  # of the operands, in shared memory
    least_depth = 1  # it sums multiples of this, so operands are padded with zeros
    left_in_registers: Layout | None = None  # if it can take that operand from registers

    def __init__(self, product: Op) -> None:
        self.product, self.depth = product, product.attrs["left"][-1]
        bits = in_order(product_bits(product))
        self.rows, self.columns = along(bits, ROWS), along(bits, COLUMNS)
        self.batch = [bit for bit in bits if bit[0] < ROWS]

    def operand_type(self, side: int) -> DType:
        """`dtype`, or another type of its size."""
        return self.dtype

    def unit_slice(self, side: int) -> Layout:
        """The elements of an operand that a unit's sums need, at one step along the summed axis."""
        bits = operand_bits(self.product, side)
        return self.layout.within([bit for bit in bits if bit[0] != SUMMED[side]])

    def order(self, side: int, given: Sequence[Bit]) -> list[Bit]:
        """The order of an operand's bits in shared memory, if its source has the `given` order."""
        return list(given)

    def shared_layout(self, side: int, order: Sequence[Bit], writing: Layout) -> SharedLayout:
        """That order, padded or swizzled. `writing` is the layout of the units that store it."""
        raise NotImplementedError

    def multiply(
        self,
        units: UnitGroup,
        left: SharedTile | RegisterOperand,
        right: SharedTile,
        steps: range,
        sums: list[Value],
    ) -> list[Value]:
        """Adds the products at these steps along the summed axis."""
        raise NotImplementedError
