"""Methods of arrays, vectors and sequences, written as kernel code that the frontend inlines."""

from __future__ import annotations

import math
from typing import Any

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType, f32, i64, u64
from cubepy.lang.maths import select


def accumulator(dtype: DType) -> Any:
    """The type in which NumPy sums these."""
    if dtype.is_float:
        return f32 if dtype.bits < 32 else dtype
    return u64 if dtype.kind == "u" else i64


def total(items: Any) -> Any:
    result = sum(items, accumulator(items.dtype)(0))
    return items.dtype(result) if items.dtype.is_float else result


def product(items: Any) -> Any:
    result = math.prod(items, start=accumulator(items.dtype)(1))
    return items.dtype(result) if items.dtype.is_float else result


@as_kernel_code
def long_sum(wrapped: Any, highs: Any) -> Any:
    """The sum of 64-bit integers as a `float`, from the wrapped sum and that of `item >> 32`."""
    lows = wrapped - (highs << 32)
    return select(abs(highs) < 1 << 30, float(wrapped), highs * 2.0**32 + lows)


def mean(items: Any) -> Any:
    if items.dtype.is_integer and items.dtype.bits == 64:
        wrapped, highs = items.dtype(0), items.dtype(0)
        for item in items:
            wrapped, highs = wrapped + item, highs + (item >> 32)
        return long_sum(wrapped, highs) / len(items)
    result = sum(items, accumulator(items.dtype)(0)) / len(items)
    return items.dtype(result) if items.dtype.is_float else result


def argmin(items: Any) -> Any:
    return min(range(len(items)), key=lambda n: (items[n] == items[n], items[n]))  # NaN wins


def argmax(items: Any) -> Any:
    return max(range(len(items)), key=lambda n: (items[n] != items[n], items[n]))


def dot(a: Any, b: Any) -> Any:
    dtype = (a.dtype(0) * b.dtype(0)).dtype
    wide = f32 if dtype.is_float and dtype.bits < 32 else dtype
    return dtype(sum((wide(x) * wide(y) for x, y in zip(a, b, strict=False)), wide(0)))


def count(items: Any, value: Any) -> Any:
    return sum(item == value for item in items)


def index(items: Any, value: Any) -> Any:
    return next((n for n, item in enumerate(items) if item == value), -1)
