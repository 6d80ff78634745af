"""What the ways to multiply two tiles have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.mma.matrices import COLUMNS, ROWS
from cubepy.ir.nodes import Op, Value
from cubepy.ir.tiles import Bit, bits_of, in_order
from cubepy.ir.types import DType
from cubepy.mapping.layouts import Layout
from cubepy.tiles.shared_tiles import Arrangement, SharedTile
from cubepy.tiles.units import Units
from cubepy.tiles.variation import product_bits

SUMMED = (COLUMNS, ROWS)  # the axis, in the left operand and in the right one


class Held(NamedTuple):
    """An operand that stays in registers."""

    layout: Layout
    values: Sequence[Value]


def operand_bits(product: Op, side: int) -> list[Bit]:
    return bits_of(product.attrs["right" if side else "left"])


def filled_up(registers: Sequence[Bit], units: Sequence[Bit], unit_bits: int) -> Layout:
    """The units that are left over hold copies."""
    return Layout(tuple(registers), (*units, *[None] * (unit_bits - len(units))))


def along(bits: Sequence[Bit], axis: int) -> list[Bit]:
    return [bit for bit in bits if bit[0] == axis]


def summed_bits(side: int, numbers: Sequence[int]) -> list[Bit]:
    return [(SUMMED[side], n) for n in numbers]


class Method:
    layout: Layout  # of the result
    dtype: DType  # of the operands, in shared memory
    least_depth = 1  # it sums multiples of this, so operands are padded with zeros
    held: Layout | None = None  # in which it can take the left operand from registers

    def __init__(self, product: Op) -> None:
        self.product, self.depth = product, product.attrs["left"][-1]
        bits = in_order(product_bits(product))
        self.rows, self.columns = along(bits, ROWS), along(bits, COLUMNS)
        self.batch = [bit for bit in bits if bit[0] < ROWS]

    def share(self, side: int) -> Layout:
        """The elements of an operand that a unit's sums need, at one step along the summed axis."""
        bits = operand_bits(self.product, side)
        return self.layout.within([bit for bit in bits if bit[0] != SUMMED[side]])

    def order(self, side: int, given: Sequence[Bit]) -> list[Bit]:
        """How an operand should lie in shared memory, if it comes in the `given` order."""
        return list(given)

    def arrange(self, side: int, order: Sequence[Bit], writing: Layout) -> Arrangement:
        raise NotImplementedError

    def multiply(
        self,
        units: Units,
        left: SharedTile | Held,
        right: SharedTile,
        steps: range,
        sums: list[Value],
    ) -> list[Value]:
        """Adds the products at these steps along the summed axis."""
        raise NotImplementedError
