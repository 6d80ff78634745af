"""A plane's matrix instructions, as data: their shapes, their types and where the elements are.

The factors travel in 32-bit words, with the first element in the lowest bits; f64 as itself.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit
from cubepy.ir.types import DType, bf16, f16, f32, f64, i8, i32, u8

LANES = 32
ROWS, COLUMNS = -2, -1  # as axes


class Fragment(NamedTuple):
    """The bits of the row and column that those of an element's number and lane stand for."""

    registers: tuple[Bit, ...]
    lanes: tuple[Bit, ...]

    def elements(self) -> list[frozenset[Bit]]:
        """For each that a lane holds, the bits that its number sets."""
        bits = list(enumerate(self.registers))
        return [frozenset(bit for n, bit in bits if r >> n & 1) for r in range(1 << len(bits))]

    def register(self, ones: Collection[Bit]) -> int:
        return sum(1 << n for n, bit in enumerate(self.registers) if bit in ones)


def set_bits(axis: int, coordinate: int) -> list[Bit]:
    return [(axis, n) for n in range(coordinate.bit_length()) if coordinate >> n & 1]


def _bits(axis: int, start: int, stop: int) -> tuple[Bit, ...]:
    return tuple((axis, bit) for bit in range(start, stop))


class Instruction(NamedTuple):
    """Adds to a matrix of 16 rows and 8 columns the product of two others.

    Factors of f32 count as tf32: their low 13 bits are ignored.
    """

    left_type: DType
    right_type: DType
    depth: int  # the length of the summed axis

    def __str__(self) -> str:
        return f"m16n8k{self.depth}.{self.left_type}.{self.right_type}"

    @property
    def result_type(self) -> DType:
        return f64 if self.left_type is f64 else f32 if self.left_type.is_float else i32

    @property
    def packed(self) -> int:
        """How many bits number the elements of one word."""
        return max(4 // self.left_type.itemsize, 1).bit_length() - 1

    @property
    def left(self) -> Fragment:
        summed, n = _bits(COLUMNS, 0, self.depth.bit_length() - 1), self.packed
        return Fragment(
            (*summed[:n], (ROWS, 3), *summed[n + 2 :]), (*summed[n : n + 2], *_bits(ROWS, 0, 3))
        )

    @property
    def right(self) -> Fragment:
        summed, n = _bits(ROWS, 0, self.depth.bit_length() - 1), self.packed
        return Fragment(
            (*summed[:n], *summed[n + 2 :]), (*summed[n : n + 2], *_bits(COLUMNS, 0, 3))
        )

    @property
    def result(self) -> Fragment:
        return Fragment(((COLUMNS, 0), (ROWS, 3)), (*_bits(COLUMNS, 1, 3), *_bits(ROWS, 0, 3)))

    @property
    def as_result(self) -> tuple[int, ...]:
        """Both factors may number the summed axis in any one way. In this one, the lanes hold the
        left factor as they hold a result: it gives the true bit for each of the instruction's."""
        return ((1, 2, 0), (0, 1, 2, 3), (0, 3, 1, 2, 4))[self.packed][
            : self.depth.bit_length() - 1
        ]

    def words(self, factor: Fragment) -> int:
        return 1 << len(factor.registers) - self.packed


def instruction_for(target: Target, left: DType, right: DType, tf32: bool) -> Instruction | None:
    """The deepest that the target has for factors of these types."""
    if target.has("deep_mma"):
        alike = left is right and (left in (f16, bf16) or (left is f32 and tf32))
        if alike or {left, right} <= {i8, u8}:
            return Instruction(left, right, 32 // left.itemsize)
    elif target.has("mma") and left is right is f16:
        return Instruction(left, right, 8)
    return None


def plane_instruction(target: Target, left: DType, right: DType, tf32: bool) -> Instruction | None:
    """The same, or that for f64, which only single planes have."""
    if left is right is f64 and target.has("f64_mma"):
        return Instruction(f64, f64, 8)
    return instruction_for(target, left, right, tf32)
