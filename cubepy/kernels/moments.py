"""The mean and the sum of squares of each row of a tile, for `layer_norm` and `rms_norm`.

The textbook formulas fail in two ways: squares overflow or underflow long before the items do, and
the rounding error of a mean can exceed the deviations of a nearly constant row. So a row is first
divided by a power of two that brings its largest item close to 1. If all its items have one sign,
the one nearest to zero is then subtracted from all, which leaves a constant row exactly 0.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import bitcast, cube, tile


class Moments(NamedTuple):
    """One number for each row. An item's deviation is `item / unit - origin - mean`."""

    unit: Any  # a power of two, so dividing by it is exact
    origin: Any  # this and the mean are 0 for `rms_norm`
    mean: Any
    squares: Any  # the sum of the squared deviations


@cube
def row_moments(
    values: Any, count: int, subtracts_mean: bool, root_eps: Any
) -> tuple[Moments, Any]:
    """The moments and deviations of the first `count` items of each row. The rest must be zeros."""
    origin = mean = tile.zeros((values.shape[0], 1), values.dtype)
    if subtracts_mean:
        low = _first(count, values, math.inf).min(1, keepdims=True)
        high = _first(count, values, -math.inf).max(1, keepdims=True)
        largest, origin = tile.maximum(-low, high), origin.clip(low, high)
    else:
        largest = abs(values).max(1, keepdims=True)
    unit = _power_of_two_below(tile.maximum(largest, root_eps))
    values, origin = values * reciprocal(unit), origin * reciprocal(unit)
    if subtracts_mean:
        values = _first(count, values - origin, 0)
        mean = values.sum(1, keepdims=True) / count
        values = _first(count, values - mean, 0)
    return Moments(unit, origin, mean, (values * values).sum(1, keepdims=True)), values


@cube
def scaled_variance(moments: Moments, length: int, root_eps: Any) -> Any:
    """The variance plus `eps`, in the moments' unit."""
    scaled_root = root_eps * reciprocal(moments.unit)
    # If `eps` underflowed to 0, a huge constant row would give 0 / 0.
    least = tile.minimum(root_eps, np.finfo(root_eps.dtype).tiny)
    return moments.squares / length + tile.maximum(scaled_root * scaled_root, least)


@cube
def reciprocal(unit: Any) -> Any:
    """`1 / unit`, by negating the exponent: a GPU's division need not be exact."""
    bits = np.dtype(f"i{unit.dtype.itemsize}")
    exponent_of_one = np.finfo(unit.dtype).maxexp - 1 << np.finfo(unit.dtype).nmant
    return bitcast(unit.dtype, 2 * exponent_of_one - bitcast(bits, unit))


@cube
def _power_of_two_below(size: Any) -> Any:
    """It is kept within the range where it and its reciprocal are both normal numbers."""
    bits, limits = np.dtype(f"i{size.dtype.itemsize}"), np.finfo(size.dtype)
    exponent = (bitcast(bits, abs(size)) >> limits.nmant).clip(1, 2 * limits.maxexp - 3)
    return bitcast(size.dtype, exponent << limits.nmant)


@cube
def _first(count: int, values: Any, padding: Any) -> Any:
    return tile.where(tile.arange(values.shape[1]) < count, values, padding)
