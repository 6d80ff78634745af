"""What the reductions of arrays and of tiles share, as kernel code."""

from __future__ import annotations

from typing import Any

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType, f32, i64, u64
from cubepy.lang.maths import select


def accumulator(dtype: DType) -> Any:
    """The type in which NumPy sums these."""
    if dtype.is_float:
        return f32 if dtype.bits < 32 else dtype
    return u64 if dtype.kind == "u" else i64


@as_kernel_code
def long_sum(wrapped: Any, highs: Any) -> Any:
    """The sum of 64-bit integers as a `float`, from the wrapped sum and that of `item >> 32`."""
    lows = wrapped - (highs << 32)
    return select(abs(highs) < 1 << 30, float(wrapped), highs * 2.0**32 + lows)
