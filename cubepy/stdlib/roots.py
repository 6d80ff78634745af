"""Square and cube roots, and the hypotenuse."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType, f32, i32, u32
from cubepy.lang.intrinsics import bitcast, primitive
from cubepy.lang.maths import fma, select, sqrt
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import CBRT
from cubepy.stdlib.float_helpers import (
    Format,
    abs_bits,
    approximate,
    format_of,
    is_finite_nonzero,
    is_negative,
    is_outside,
    nearest,
    polynomial,
    quotient,
    reciprocal,
    residual,
    root,
    scaled,
    shifted,
    split,
    times_sign,
)


@helper
def _split_even_exponent(x: Any, f: Format) -> Any:
    """`m` and `k` with `abs(x) = m * 4**k` and `1 <= m < 4`."""
    m, k = split(x, f)
    return shifted(m, k & 1, f), k >> 1


@helper
def _or_extreme(value: Any, x: Any, at_zero: Any, at_infinity: Any, f: Format) -> Any:
    """A square root's `value` if `x` is positive and finite."""
    extreme = select(abs_bits(x, f) == 0, at_zero, select(x > 0, at_infinity, math.nan))
    return select(is_finite_nonzero(x, f) & ~is_negative(x, f), value, extreme)


@helper
def _rounded_root(x: Any, f: Format) -> Any:
    """Of a normal number. With no sure `fma`, an estimate's exact remainder is found in an i32."""
    if f.fused:
        return root(x, f)
    bits = bitcast(i32, x)
    field = bits >> f.point
    m = (bits & f.tiny_bits - 1 | f.tiny_bits) * (2 - (field & 1))
    inverse = approximate("rsqrt", square := f32(m) * 2.0**f.point)
    q = primitive("truncate", i32, square * inverse)
    q += nearest(f32((m << f.point) - q * q), 0.5 * inverse, f)[1]
    rest = (m << f.point) - q * q
    q += i32(rest > q) - i32(rest <= -q)
    return bitcast(f32, ((field + f.bias >> 1) - 1 << f.point) + q)


@routine("sqrt", "f")
def _sqrt(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    result = _rounded_root(x, f)
    if is_outside(bitcast(f.U, x), -96, 126, f):
        m, k = _split_even_exponent(x, f)
        result = _or_extreme(shifted(_rounded_root(m, f), k, f), x, x, x, f)
    return result


@helper
def _inverse_root(x: Any, f: Format) -> Any:
    if f.hardware:
        return approximate("rsqrt", x)
    return 1.0 / sqrt(x) if f.divides else quotient(1.0, root(x, f), f)


@routine("rsqrt", "f")
def _rsqrt(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast or not (f.hardware or f.flushes):
        return _inverse_root(x, f)
    if not f.flushes:
        is_tiny = abs(x) < f.tiny
        result = _inverse_root(select(is_tiny, x * 2.0**24, x), f)
        return select(is_tiny, result * 2.0**12, result)
    if f.hardware:  # which is right for all but subnormals. A negative one stays negative here.
        is_tiny = (bitcast(f.U, x) << 1) - 1 < 2 * f.tiny_bits - 1
        result = _inverse_root(select(is_tiny, bitcast(T, bitcast(f.U, x) | f.one_bits) - 1, x), f)
        return select(is_tiny, result * f.tiny**-0.5, result)
    result = _inverse_root(x, f)
    if is_outside(bitcast(f.U, x), -96, 126, f):
        m, k = _split_even_exponent(x, f)
        pole = times_sign(f.T(math.inf), x, f)
        result = _or_extreme(shifted(_inverse_root(m, f), -k, f), x, pole, f.T(0), f)
    return result


@routine("cbrt", "f")
def _cbrt(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    m, k = split(x, f)
    thirds = i32(u32(k + 1200) * 43691 >> 17) - 400  # k // 3
    left = k - 3 * thirds
    factor = select(left == 0, 1.0, select(left == 1, f.T(2 ** (1 / 3)), 2 ** (2 / 3)))
    y, m = polynomial(m, CBRT[f.bits]) * factor, shifted(m, left, f)
    slope = reciprocal(3.0 * y * y, f)
    y = fma(residual(m, y * y, y, f), slope, y)
    if not f.single:
        y = fma(residual(m, y * y, y, f), reciprocal(3.0 * y * y, f), y)
    return select(is_finite_nonzero(x, f), times_sign(shifted(y, thirds, f), x, f), x)


@routine("hypot", "f")
def _hypot(x: Any, y: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    long, short = max(abs_bits(x, f), abs_bits(y, f)), min(abs_bits(x, f), abs_bits(y, f))
    a, b = bitcast(T, long), bitcast(T, short)
    result = root(fma(a, a, b * b), f)
    if is_outside(long, 32 - f.bias // 2, f.bias // 2 - 1, f) & (long != 0):
        (m, k), (other, other_k) = split(a, f), split(b, f)
        other = select(short == 0, 0.0, shifted(other, max(other_k - k, -40), f))
        result = scaled(root(fma(m, m, other * other), f), k, f)
        result = select(short == f.infinity_bits, b, select(long < f.infinity_bits, result, a))
    return result
