"""The inverse sine, cosine and tangent."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType
from cubepy.lang.intrinsics import bitcast
from cubepy.lang.maths import fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import ASIN, ATAN, HALF_PI
from cubepy.stdlib.division import divide
from cubepy.stdlib.float_helpers import (
    Format,
    abs_bits,
    at_most,
    format_of,
    is_negative,
    keep_tiny,
    odd_polynomial,
    odd_result,
    polynomial,
    quotient,
    root,
    times_sign,
)


@helper
def _quarter_turns_less(count: int, angle: Any, f: Format) -> Any:
    """`count * pi / 2 - angle`, with pi in two parts."""
    high, low = HALF_PI[f.bits][:2]
    return count * high - (angle - count * low)


@helper
def _folded_asin(a: Any, f: Format) -> Any:
    """Whether `a` is near 1; if so half of `acos(a)`, and otherwise `asin(a)`."""
    is_steep, half_gap = a > 0.57, fma(a, -0.5, 0.5)
    t, square = select(is_steep, root(half_gap, f), a), select(is_steep, half_gap, a * a)
    return is_steep, fma(square * polynomial(square, ASIN[f.bits]), t, t)


@routine("asin", "f")
def _asin(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    is_steep, angle = _folded_asin(abs(x), f)
    return odd_result(select(is_steep, _quarter_turns_less(1, angle + angle, f), angle), x, f)


@routine("acos", "f")
def _acos(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    is_steep, angle = _folded_asin(abs(x), f)
    steep = select(x < 0, _quarter_turns_less(2, angle + angle, f), angle + angle)
    return select(is_steep, steep, _quarter_turns_less(1, times_sign(angle, x, f), f))


@routine("atan", "f")
def _atan(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f, a = format_of(T, target, fast), abs(x)
    angle = odd_polynomial(select(a > 1, quotient(1.0, at_most(a, 2.0**60), f), a), ATAN[f.bits])
    return odd_result(select(a > 1, _quarter_turns_less(1, angle, f), angle), x, f)


@routine("atan2", "f")
def _atan2(y: Any, x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    rise, run = abs_bits(y, f), abs_bits(x, f)
    long = max(rise, run)
    t = divide(bitcast(T, min(rise, run)), bitcast(T, max(long, 1)), f)
    angle = keep_tiny(odd_polynomial(t, ATAN[f.bits]), t, f)
    angle = select(long == 0, 0.0, select((rise == run) & (x == x), math.pi / 4, angle))
    angle = select(rise > run, _quarter_turns_less(1, angle, f), angle)
    return times_sign(select(is_negative(x, f), _quarter_turns_less(2, angle, f), angle), y, f)
