"""Interprets a plane's matrix instructions, by their layouts in `ir.mma` or `ir.cooperative`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from cubepy.ir.cooperative import LEFT, RESULT, RIGHT, CooperativeProduct
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, FP8_SUM_BITS, LANES, ROWS, Instruction
from cubepy.ir.types import DType
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.debug.units import Batch, Numbers

_TF32_BITS = np.uint32(0xFFFFE000)
_FP8_SUM_MASK = ~np.uint32((1 << 23 - FP8_SUM_BITS) - 1)


def _by_plane(batch: Batch, values: Sequence[Numbers]) -> NDArray:
    """Indexed by plane, lane and value."""
    found = np.zeros((batch.planes, LANES, len(values)), values[0].dtype)
    for n, value in enumerate(values):
        found[batch.plane, batch.lane, n] = value
    return found


def _by_unit(batch: Batch, values: NDArray) -> list[Numbers]:
    return list(values[batch.plane, batch.lane].T)


@functools.cache
def coordinates(fragment: Layout) -> tuple[NDArray, NDArray]:
    """The row and the column of each lane's elements."""
    lanes, registers = np.indices((LANES, 1 << len(fragment.registers)))
    found = {axis: np.zeros_like(lanes) for axis in (ROWS, COLUMNS)}
    for numbers, bits in ((lanes, fragment.lanes), (registers, fragment.registers)):
        for n, (axis, bit) in enumerate(bits):
            found[axis] |= (numbers >> n & 1) << bit
    return found[ROWS], found[COLUMNS]


def as_factor(items: NDArray) -> NDArray:
    if items.dtype == np.float32:
        items = (items.view(np.uint32) & _TF32_BITS).view(np.float32)
    return items.astype(np.float64)


def factor(batch: Batch, fragment: Layout, dtype: DType, words: Sequence[Numbers]) -> NDArray:
    bits = _by_plane(batch, words)
    rows, columns = coordinates(fragment)
    matrices = np.zeros((batch.planes, rows.max() + 1, columns.max() + 1))
    matrices[:, rows, columns] = as_factor(bits.view(dtype.dtype))
    return matrices


def multiply(batch: Batch, how: Instruction, operands: Sequence[Numbers]) -> list[Numbers]:
    first, second = how.words(how.left), how.words(how.left) + how.words(how.right)
    left = factor(batch, how.left, how.left_type, operands[:first])
    right = factor(batch, how.right, how.right_type, operands[first:second])
    rows, columns = coordinates(how.result)
    sums = _by_plane(batch, operands[second:]) + (left @ right)[:, rows, columns]
    return _by_unit(batch, as_result(how, sums))


def multiply_cooperatively(
    batch: Batch, how: CooperativeProduct, operands: Sequence[Numbers]
) -> list[Numbers]:
    first, second = how.values(LEFT), how.values(LEFT) + how.values(RIGHT)
    left = factor(batch, how.layouts[LEFT], how.dtype, operands[:first])
    right = factor(batch, how.layouts[RIGHT], how.dtype, operands[first:second])
    rows, columns = coordinates(how.layouts[RESULT])
    sums = _by_plane(batch, operands[second:]) + (left @ right)[:, rows, columns]
    exact = sums if how.result_type.is_float else sums.astype(np.int64)
    return _by_unit(batch, exact.astype(how.result_type.dtype))


def words(batch: Batch, items: Sequence[Numbers]) -> list[Numbers]:
    return _by_unit(batch, _by_plane(batch, items).view(np.uint32))


def as_result(how: Instruction, sums: NDArray) -> NDArray:
    """Exact sums as the instruction gives them. Those of 8-bit floats are cut short."""
    if how.left_type.is_fp8:
        return (sums.astype(np.float32).view(np.uint32) & _FP8_SUM_MASK).view(np.float32)
    exact = sums if how.result_type.is_float else sums.astype(np.int64)
    return exact.astype(how.result_type.dtype)


def load_matrices(
    batch: Batch, row: Sequence[Numbers], count: int, transposed: bool
) -> list[Numbers]:
    """What `load_matrices` gives, when each lane has read the 16 bytes at its index."""
    matrices = _by_plane(batch, row).view(np.uint16).reshape(batch.planes, 4, 8, 8)[:, :count]
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    words = np.ascontiguousarray(matrices).view(np.uint32).reshape(batch.planes, count, LANES)
    return _by_unit(batch, words.swapaxes(1, 2))
