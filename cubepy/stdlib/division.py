"""Float division where the device only approximates it, and the exact remainders."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType, f32, i32
from cubepy.lang.intrinsics import bitcast, primitive
from cubepy.lang.maths import floor, fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.float_helpers import (
    Format,
    abs_bits,
    approximate,
    format_of,
    is_finite_nonzero,
    is_negative,
    is_outside,
    magnitude,
    nearest,
    quotient,
    reciprocal,
    residual,
    scaled,
    split,
    times_sign,
)


@helper
def _quotient_by_integers(a: Any, b: Any, f: Format) -> Any:
    """Corrects an estimate by its exact remainder, which is small enough to fit an i32.

    The operands and the quotient must be normal. No such quotient lies halfway between two floats.
    """
    x, y, fraction = bitcast(i32, a), bitcast(i32, b), f.tiny_bits - 1
    top, bottom = x & fraction | f.tiny_bits, y & fraction | f.tiny_bits
    is_less = i32(top < bottom)
    top, inverse = top + top * is_less, approximate("div", 1.0, f32(bottom))
    q = primitive("truncate", i32, f32(top) * (inverse * 2.0**f.point))
    q += nearest(f32((top << f.point) - q * bottom), inverse, f)[1]
    twice_rest = 2 * ((top << f.point) - q * bottom)
    q += i32(twice_rest > bottom) - i32(twice_rest < -bottom)
    return bitcast(f32, (x & ~fraction) - (y & ~fraction) + (f.bias - 1 - is_less << f.point) + q)


@helper
def _rounded_quotient(a: Any, b: Any, f: Format) -> Any:
    """Markstein's division: from a refined reciprocal, one correction rounds correctly."""
    if f.divides:
        return quotient(a, b, f)
    if not f.fused:
        return _quotient_by_integers(a, b, f)
    inverse = reciprocal(b, f)
    inverse = fma(fma(-b, inverse, 1.0), inverse, inverse)
    estimate = a * inverse
    return fma(fma(-b, estimate, a), inverse, estimate)


@helper
def _divide_any(a: Any, b: Any, f: Format) -> Any:
    """Divides the mantissas, and rounds to the result's own last place as an integer."""
    (top, top_k), (bottom, bottom_k) = split(a, f), split(b, f)
    q = _rounded_quotient(top, bottom, f)
    rest, bits = residual(top, q, bottom, f), bitcast(f.U, q)
    exponent = i32(bits >> f.point) + top_k - bottom_k
    # Two more bits say on which side of `q` the true quotient lies.
    wide = ((bits & f.tiny_bits - 1 | f.tiny_bits) << 2) + f.U(rest > 0) - f.U(rest < 0)
    shift = f.U(min(max(3 - exponent, 2), f.bits - 1))
    mantissa = wide + (f.U(1) << shift - 1) - 1 + (wide >> shift & 1) >> shift
    size = (f.U(min(max(exponent, 1), 2 * f.bias + 1) - 1) << f.point) + mantissa
    # Beside a zero, an infinity or a NaN, any other number acts as 1 does.
    special = select(is_finite_nonzero(a, f), 1.0, abs(a)) * select(
        is_finite_nonzero(b, f), 1.0, select(b == 0, math.inf, select(b != b, b, 0.0))
    )
    both = is_finite_nonzero(a, f) & is_finite_nonzero(b, f)
    result = select(both, bitcast(f.T, min(size, f.infinity_bits)), special)
    return times_sign(times_sign(result, a, f), b, f)


@helper
def divide(a: Any, b: Any, f: Format) -> Any:
    """`a / b` over the whole range, whatever the device does with subnormals."""
    if f.fast and f.hardware:
        return approximate("div", a, b)
    if f.fast or (f.divides and not f.flushes):
        return a / b
    reach, top = f.bias // 2 - 1, abs_bits(a, f)
    result = select(top == 0, times_sign(a, b, f), _rounded_quotient(a, b, f))
    if is_outside(abs_bits(b, f), -reach, reach, f) | is_outside(top, -reach, reach, f) & (
        top != 0
    ):
        result = _divide_any(a, b, f)
    return result


@routine("div", "f")
def _div(a: Any, b: Any, T: DType, target: Target) -> Any:
    return divide(a, b, format_of(T, target))


@routine("reciprocal", "f")
def _reciprocal(one: Any, b: Any, T: DType, target: Target) -> Any:
    """`1 / b`. Its rare cases take a third of the code that those of a general division do."""
    f = format_of(T, target)
    if not f.fused:
        return divide(one, b, f)
    size, result = abs_bits(b, f), _rounded_quotient(1.0, b, f)
    if is_outside(size, 1 - f.bias, f.bias - 2, f):
        # `y` is `abs(b)` in units of the least subnormal, or else of `1 / f.tiny`.
        is_tiny, down = size < f.tiny_bits, f.bias - 1 << f.point
        y = select(is_tiny, f.T(max(size, 1)), bitcast(f.T, size - down))
        r = _rounded_quotient(1.0, y, f)
        bits = bitcast(f.U, r) + select(is_tiny, f.U(down + (f.point << f.point)), -f.U(down))
        # Adding 1 rounds at a subnormal's last place. The fma corrects for the double rounding.
        near = r + 1.0
        subnormal = bitcast(f.U, fma(fma(-y, near - 1.0, 1.0), r, near)) - f.one_bits
        bits = select((y > 1) & ~is_tiny, subnormal, min(bits, f.infinity_bits))
        bits = select(size < f.infinity_bits, bits, select(size > f.infinity_bits, size, 0))
        result = times_sign(bitcast(f.T, bits), b, f)
    return result


@helper
def _long_remainder(a: Any, b: Any, f: Format) -> Any:
    """Long division of the mantissas, by as many bits at a time as a word has to spare."""
    (top, top_k), (bottom, bottom_k) = split(a, f), split(b, f)
    rest = bitcast(f.U, top) & f.tiny_bits - 1 | f.tiny_bits
    divisor = bitcast(f.U, bottom) & f.tiny_bits - 1 | f.tiny_bits
    both = is_finite_nonzero(a, f) & is_finite_nonzero(b, f)
    places = select(both, top_k - bottom_k, 0)
    rest = select(rest >= divisor, rest - divisor, rest)
    while places > 0:
        step = min(places, f.bits - f.point - 1)
        rest = (rest << f.U(step)) % divisor
        places -= step
    result = select(rest == 0, 0.0, scaled(f.T(f.I(rest)), bottom_k - f.point, f))
    result = select(abs_bits(a, f) < abs_bits(b, f), a, select(both, result, math.nan))
    return select(b != b, b, result)


@helper
def _remainder(x: Any, y: Any, f: Format) -> Any:
    """`abs(fmod(x, y))`."""
    a, b = magnitude(x, f), magnitude(y, f)
    inverse = reciprocal(b, f)
    n, _ = nearest(a, inverse, f)
    rest = residual(a, n, b, f)
    result = select(a < b, a, select(rest < 0, rest + b, rest))
    if is_outside(bitcast(f.U, b), -60, 60, f) | ~(n < (2.0**20 if f.single else 2.0**26)):
        result = _long_remainder(a, b, f)
    return result


@routine("fmod", "f")
def _fmod(a: Any, b: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    return times_sign(_remainder(a, b, f), a, f)


@helper
def _overshoots(rest: Any, a: Any, b: Any, f: Format) -> Any:
    """Whether the quotient that was cut towards zero is above its floor."""
    return (is_negative(a, f) != is_negative(b, f)) & (abs_bits(rest, f) != 0)


@helper
def _difference(a: Any, b: Any, f: Format) -> Any:
    """`a - b` for `a >= b >= 0`, whatever the device does with subnormals."""
    result = a - b
    if f.flushes:
        if a < 2.0 ** (f.point + 4 - f.bias):
            (top, top_k), (bottom, bottom_k) = split(a, f), split(b, f)
            gap = top - select(abs_bits(b, f) == 0, 0.0, scaled(bottom, bottom_k - top_k, f))
            result = select((gap > 0) & (abs_bits(a, f) != 0), scaled(gap, top_k, f), 0.0)
            result = select(b != b, b, result)
    return result


@routine("mod", "f")
def _mod(a: Any, b: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    rest = _remainder(a, b, f)
    size = select(_overshoots(rest, a, b, f), _difference(magnitude(b, f), rest, f), rest)
    return times_sign(size, b, f)


@routine("floordiv", "f")
def _floordiv(a: Any, b: Any, T: DType, target: Target, fast: bool) -> Any:
    """As Python does it: the remainder comes off first, so that the quotient is nearly whole."""
    f = format_of(T, target)
    rest = _remainder(a, b, f)
    top = select(abs_bits(b, f) == 0, a, _difference(magnitude(a, f), rest, f))
    q = divide(magnitude(top, f), magnitude(b, f), format_of(T, target, fast))
    q = times_sign(times_sign(q, a, f), b, f)
    q = select(_overshoots(rest, a, b, f), q - 1.0, q)
    whole = floor(q)
    return select(q - whole > 0.5, whole + 1.0, whole)
