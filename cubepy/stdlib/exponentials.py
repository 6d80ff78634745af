"""Exponentials and the hyperbolic functions: `exp(x) = 2**n * exp(r)` for a small `r`."""

from __future__ import annotations

import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType, f32, i32
from cubepy.lang.intrinsics import bitcast
from cubepy.lang.maths import fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import EXP, EXP2, EXP2_FAST, EXPM1, LN2, LOG2_E, SINH, TANH
from cubepy.stdlib.float_helpers import (
    Format,
    approximate,
    at_least,
    at_most,
    fast_two_sum,
    format_of,
    nearest,
    odd_polynomial,
    odd_result,
    polynomial,
    pow2,
    quotient,
    reciprocal,
    scaled,
    shifted,
    times_tiny,
)

_LN2 = math.log(2)


@helper
def _reduced(x: Any, f: Format) -> Any:
    """`r` and `k` with `x = r + k * ln(2)`."""
    n, k = nearest(x, 1 / _LN2, f)
    high, low = LN2[f.bits]
    return fma(n, -low, fma(n, -high, x)), k


@helper
def _assembled(p: Any, k: Any, x: Any, octave: float, f: Format) -> Any:
    """`p * 2**k`, the exponential of `x`, which may be out of range. `octave` is log(2) or 1."""
    result = shifted(p, k, f)
    if not abs(x) < (f.bias - 3) * octave:
        beyond = select(x < 0, 0.0, x + math.inf)
        result = select(abs(x) < 2 * f.bias * octave, scaled(p, k, f), beyond)
    return result


@helper
def _exp_over(x: Any, halvings: int, f: Format) -> Any:
    """`exp(x) / 2**halvings`."""
    r, k = _reduced(x, f)
    return _assembled(polynomial(r, (1.0, 1.0) + EXP[f.bits]), k - halvings, x, _LN2, f)


@helper
def exp_of_pair(high: Any, low: Any, f: Format) -> Any:
    """`exp(high + low)` as `(head + tail) * 2**k`, to a fraction of an ulp."""
    n, k = nearest(high, 1 / _LN2, f)
    exact, rest = fma(n, -LN2[f.bits][0], high), fma(n, -LN2[f.bits][1], low)
    r = exact + rest
    head, tail = fast_two_sum(1.0, exact)
    return head, fma(r * r, polynomial(r, EXP[f.bits]), tail + rest), k


@helper
def moderate_exp2(x: Any, f: Format) -> Any:
    """`2**x`, where that is normal."""
    if f.hardware:
        return approximate("exp2", x)
    n, k = nearest(x, 1, f)
    return polynomial(x - n, (1.0,) + (EXP2_FAST if f.fast else EXP2)[f.bits]) * pow2(k, f)


@helper
def fast_exp2(x: Any, f: Format) -> Any:
    if f.hardware:
        return approximate("exp2", x)
    # At the two ends the power of two has the bits of 0 and of infinity.
    x = at_most(at_least(x, -126.0), 129.0)
    n, k = nearest(x, 1, f)
    return polynomial(x - n, (1.0,) + EXP2_FAST[32]) * 2.0 * pow2(k - 1, f)


@helper
def _hardware_exp(x: Any, halvings: int, f: Format) -> Any:
    # The power of two stays normal; past that, the hardware's own range takes over.
    bits = bitcast(i32, fma(x, 1 / _LN2, f.rounder + f.bias - halvings))
    bits = min(max(bits, f.rounder_bits + 1), f.rounder_bits + 2 * f.bias)
    minus_n = (f.rounder + f.bias - halvings) - bitcast(f32, bits)
    high, low = LOG2_E[32]
    p = approximate("exp2", fma(x, low, fma(x, high, minus_n)))
    result = p * bitcast(f32, bits << f.point)
    if not f.flushes:
        return result
    return select(bitcast(f.U, result) < f.tiny_bits, times_tiny(p, f), result)


@routine("exp", "f")
def _exp(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast:
        return fast_exp2(x * (1 / _LN2), f)
    return _hardware_exp(x, 0, f) if f.hardware else _exp_over(x, 0, f)


@routine("exp2", "f")
def _exp2(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast:
        return fast_exp2(x, f)
    if f.hardware:
        is_tiny = x < 1 - f.bias
        p = approximate("exp2", select(is_tiny, x + (f.bias - 1), x))
        return select(is_tiny, times_tiny(p, f) if f.flushes else p * f.tiny, p)
    n, k = nearest(x, 1, f)
    return _assembled(polynomial(x - n, (1.0,) + EXP2[f.bits]), k, x, 1.0, f)


@helper
def _expm1_parts(x: Any, f: Format) -> Any:
    """`q` and `k` with `exp(x) = (1 + q) * 2**k`."""
    r, k = _reduced(x, f)
    return fma(r * r, polynomial(r, EXPM1[f.bits]), r), k


@routine("expm1", "f")
def _expm1(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    q, k = _expm1_parts(at_most(at_least(x, -40.0), (f.bias + 1.25) * _LN2), f)
    half = pow2(k - 1, f)  # the whole power could overflow before the result does
    return select(abs(x) < f.small, x, 2.0 * fma(half, q, half - 0.5))


@helper
def _half_exps(a: Any, f: Format) -> Any:
    """Halves of `exp(a)` and, where it matters, of `exp(-a)`."""
    if f.hardware:
        rising = _hardware_exp(a, 1, f)
        return rising, 0.25 * reciprocal(rising, f)
    rising = _exp_over(a, 1, f)
    return rising, quotient(0.25, at_most(rising, 2.0**60), f)


@routine("sinh", "f")
def _sinh(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f, a = format_of(T, target, fast), abs(x)
    rising, falling = _half_exps(a, f)
    return odd_result(select(a < 1, odd_polynomial(a, SINH[f.bits]), rising - falling), x, f)


@routine("cosh", "f")
def _cosh(x: Any, T: DType, target: Target, fast: bool) -> Any:
    rising, falling = _half_exps(abs(x), format_of(T, target, fast))
    return rising + falling


@routine("tanh", "f")
def _tanh(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f, a = format_of(T, target, fast), abs(x)
    if f.hardware:
        far = fma(-2.0, reciprocal(approximate("exp2", a * (2 / _LN2)) + 1.0, f), 1.0)
        return odd_result(select(a < 0.65, odd_polynomial(a, TANH[32]), far), x, f)
    q, k = _expm1_parts(at_most(a + a, 40.0), f)
    power = pow2(k, f)
    grown = fma(power, q, power - 1.0)
    return odd_result(quotient(grown, grown + 2.0, f), x, f)
