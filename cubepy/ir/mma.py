"""A plane's matrix multiply-accumulate instructions, as data: shapes, types and fragments.

They are PTX's `mma.sync`. A fragment is the `Layout` in which an instruction takes a matrix from
the lanes' registers. Factors are packed into 32-bit words, with the first element in the lowest
bits; f64 is not packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import Value, const
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit
from cubepy.ir.types import NUMBER_TYPES, DType, bf16, f16, f32, f64, i8, i32, u8
from cubepy.support.arithmetic import floor_log2

if TYPE_CHECKING:
    from cubepy.ir.builder import Builder

LANES = 32
ROWS, COLUMNS = -2, -1  # as axes
FP8_SUM_BITS, FP8_DEPTH = 13, 128


def set_bits(axis: int, coordinate: int) -> list[Bit]:
    """The coordinate bits that are set in this index along an axis."""
    return [(axis, n) for n in range(coordinate.bit_length()) if coordinate >> n & 1]


def _bits(axis: int, start: int, stop: int) -> tuple[Bit, ...]:
    return tuple((axis, bit) for bit in range(start, stop))


class Instruction(NamedTuple):
    """Adds to a matrix of 16 rows and 8 columns the product of two others.

    Factors of f32 count as tf32: their low 13 bits are ignored. With 8-bit floats, the sums may
    keep only `FP8_SUM_BITS` of fraction. So such products start from zero, and are added to the
    true sums after at most `FP8_DEPTH` terms.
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
        """log2 of the number of elements in one word."""
        return floor_log2(max(4 // self.left_type.itemsize, 1))

    @property
    def left(self) -> Layout:
        summed, n = _bits(COLUMNS, 0, floor_log2(self.depth)), self.packed
        return Layout(
            (*summed[:n], (ROWS, 3), *summed[n + 2 :]), (*summed[n : n + 2], *_bits(ROWS, 0, 3))
        )

    @property
    def right(self) -> Layout:
        summed, n = _bits(ROWS, 0, floor_log2(self.depth)), self.packed
        return Layout((*summed[:n], *summed[n + 2 :]), (*summed[n : n + 2], *_bits(COLUMNS, 0, 3)))

    @property
    def result(self) -> Layout:
        return Layout(((COLUMNS, 0), (ROWS, 3)), (*_bits(COLUMNS, 1, 3), *_bits(ROWS, 0, 3)))

    @property
    def chained_order(self) -> tuple[int, ...]:
        """A permutation of the summed axis's bits with which a result can be the next left factor.

        A product is the same in any order of the summed axis, as long as both factors agree. In
        this order the lanes hold a left factor just as they hold a result, so it needs no shuffles.
        Item n is the true bit for the instruction's bit n.
        """
        return ((1, 2, 0), (0, 1, 2, 3), (0, 3, 1, 2, 4))[self.packed][: floor_log2(self.depth)]

    def words(self, factor: Layout) -> int:
        """How many words of this fragment each lane holds."""
        return 1 << len(factor.registers) - self.packed

    def emit(self, b: Builder, factors: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
        """The sums, with the product of the factors' words added."""
        types = [self.result_type] * len(sums)
        if not self.left_type.is_fp8:
            return b.emit("mma", [*factors, *sums], types, instruction=self)
        terms = b.emit("mma", [*factors, *[const(f32, 0)] * len(sums)], types, instruction=self)
        return [b.op("add", *pair) for pair in zip(sums, terms, strict=True)]


def instruction_for(target: Target, left: DType, right: DType, tf32: bool) -> Instruction | None:
    """The target's instruction with the longest summed axis for factors of these types."""
    if target.has("deep_mma"):
        alike = left is right and (left in (f16, bf16) or (left is f32 and tf32))
        bytes_ = {left, right} <= {i8, u8} or (left.is_fp8 and right.is_fp8 and target.has("fp8"))
        if alike or bytes_:
            return Instruction(left, right, 32 // left.itemsize)
    elif target.has("mma") and left is right is f16:
        return Instruction(left, right, 8)
    return None


def plane_instruction(target: Target, left: DType, right: DType, tf32: bool) -> Instruction | None:
    """As `instruction_for`, but with the one for f64 too, which has no `wgmma` form."""
    if left is right is f64 and target.has("f64_mma"):
        return Instruction(f64, f64, 8)
    return instruction_for(target, left, right, tf32)


def tensor_core_types(target: Target) -> list[DType]:
    """The types of which the tensor cores multiply two matrices without being asked for tf32."""
    on_cuda = [x for x in NUMBER_TYPES.values() if plane_instruction(target, x, x, False)]
    return on_cuda + [how.dtype for how in target.matrices]
