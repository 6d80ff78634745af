"""Logarithms and the inverse hyperbolic functions: `x = m * 2**e` with `m` near 1."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32
from cubepy.lang.intrinsics import bitcast
from cubepy.lang.maths import fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import ATANH, ATANH_LONG, LN2, LOG, LOG10_2, LOG_FAST, THIRD
from cubepy.stdlib.float_helpers import (
    Format,
    approximate,
    fast_two_sum,
    format_of,
    is_outside,
    keep_branch,
    normalized,
    odd_result,
    polynomial,
    pow2,
    quotient,
    reciprocal,
    residual,
    root,
    shifted,
    two_product,
)

_LN2 = math.log(2)


@helper
def _exponent(x: Any, f: Format) -> Any:
    """The `k` that puts a normal `x / 2**k` between the roots of 1/2 and 2."""
    lowest = f.one_bits - int((2 - math.sqrt(2)) * f.tiny_bits)
    return i32(bitcast(f.I, x) - lowest >> f.point)


@helper
def _extreme(x: Any, f: Format) -> Any:
    """The logarithm of anything but a positive, finite number."""
    return select(x == 0, -math.inf, select(x > 0, x, math.nan))


@helper
def reduced(x: Any, f: Format) -> Any:
    """`m` and `e`. Where the logarithm is not finite, `e` is that logarithm."""
    if f.hardware and not f.flushes:  # its own logarithm has those values, and needs no branch
        is_tiny = x < f.tiny
        x = select(is_tiny, x * 2.0**f.point, x)
        k = _exponent(x, f)
        e = f.T(select(is_tiny, k - f.point, k))
        return shifted(x, -k, f), select((x > 0) & (x < math.inf), e, approximate("log2", x))
    offset = f.T(-0.0)
    bits = bitcast(f.U, x)
    if is_outside(bits, 1 - f.bias, f.bias + 1, f):
        x, k = normalized(keep_branch(x, f), f)
        signed_x = select(bits > f.sign_bit, -x, x)
        offset = select(bits - 1 < f.tiny_bits, f.T(k), _extreme(signed_x, f))
    k = _exponent(x, f)
    return shifted(x, -k, f), f.T(k) + offset


@helper
def _near_one(t: Any, f: Format) -> Any:
    """`log(1 + t)`."""
    if f.single:
        return fma(t * polynomial(t, (LOG_FAST if f.fast else LOG)[32]), t, t)
    # It is 2 atanh(s), and 2s = t - st.
    s = t / (t + 2.0)
    square = s * s
    return fma(-s, fma(-2.0 * square, polynomial(square, ATANH[64]), t), t)


@helper
def log_as_pair(m: Any, e: Any, f: Format) -> Any:
    """`log(m * 2**e)` as a sum of two floats, with some ten bits more than one has."""
    t, inverse = m - 1.0, reciprocal(m + 1.0, f)
    s = t * inverse
    s_low = residual(fma(-2.0, s, t), s, t, f) * inverse
    square, square_low = two_product(s, s, f)
    cube, cube_low = two_product(square, s, f)
    third, third_low = THIRD[f.bits]
    term, low = two_product(cube, third, f)
    low = fma(fma(square_low, s, cube_low), third, low)
    low = fma(s_low, fma(square, square, square), low + s_low)
    low = fma(cube, fma(square, polynomial(square, ATANH_LONG[f.bits]), third_low), low)
    atanh, atanh_low = fast_two_sum(s, term)
    high, high_low = fast_two_sum(e * LN2[f.bits][0], 2.0 * atanh)
    return fast_two_sum(high, fma(2.0, atanh_low + low, fma(e, LN2[f.bits][1], high_low)))


@helper
def log2(x: Any, f: Format) -> Any:
    if f.fast and f.hardware:
        return approximate("log2", x)
    m, e = reduced(x, f)
    return fma(_near_one(m - 1.0, f), 1 / _LN2, e)


@routine("log2", "f")
def _log2(x: Any, T: DType, target: Target, fast: bool) -> Any:
    return log2(x, format_of(T, target, fast))


@routine("log", "f")
def _log(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast and f.hardware:
        return log2(x, f) * _LN2
    m, e = reduced(x, f)
    return fma(e, _LN2, _near_one(m - 1.0, f))


@routine("log10", "f")
def _log10(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast and f.hardware:
        return log2(x, f) * math.log10(2)
    m, e = reduced(x, f)
    high, low = LOG10_2[f.bits]
    return fma(e, high, fma(_near_one(m - 1.0, f), math.log10(math.e), e * low))


@helper
def _log1p_plus(x: Any, doublings: Any, f: Format) -> Any:
    """`log((1 + x) * 2**octaves)` for a finite `x` above -1, with `1 + x` never rounded."""
    k = _exponent(x + 1.0, f)
    t = shifted(x, -k, f) + (pow2(-min(k, f.bias - 1), f) - 1.0)
    return fma(f.T(k + doublings), _LN2, _near_one(t, f))


@routine("log1p", "f")
def _log1p(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    result = select((x > -1) & (x < math.inf), _log1p_plus(x, 0, f), _extreme(x + 1.0, f))
    return select(abs(x) < f.small, x, result)


@helper
def _log1p_or_doubled(t: Any, a: Any, f: Format) -> Any:
    """`log(1 + t)`, which is `log(2a)` by the time that computing `t` could overflow."""
    is_large = a > 1 / f.small
    return select(a < math.inf, _log1p_plus(select(is_large, a, t), i32(is_large), f), a)


@routine("asinh", "f")
def _asinh(x: Any, T: DType, target: Target) -> Any:
    f, a = format_of(T, target), abs(x)
    t = fma(a, quotient(a, 1.0 + root(fma(a, a, 1.0), f), f), a)
    return odd_result(_log1p_or_doubled(t, a, f), x, f)


@routine("acosh", "f")
def _acosh(x: Any, T: DType, target: Target) -> Any:
    f, t = format_of(T, target), x - 1.0
    return select(x < 1, math.nan, _log1p_or_doubled(t + root(fma(t, t, t + t), f), x, f))


@routine("atanh", "f")
def _atanh(x: Any, T: DType, target: Target) -> Any:
    f, a = format_of(T, target), abs(x)
    # 2a / (1 - a), in a form that rounds only the lesser part when `a` is small.
    t = 2.0 * fma(a, quotient(a, 1.0 - a, f), a)
    edge = select(a == 1, f.T(math.inf), math.nan)
    return odd_result(select(a < 1, 0.5 * _log1p_plus(t, 0, f), edge), x, f)
