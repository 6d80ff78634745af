"""Sine, cosine and tangent: `x = r + k * pi / 2` with `abs(r) <= pi / 4`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32
from cubepy.lang.intrinsics import bitcast, leading_zeros, mul_hi, unroll
from cubepy.lang.maths import fma, select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.coefficients import (
    COS,
    HALF_PI,
    HALF_PI_SHORT,
    QUARTER_PI_WORD,
    SIN,
    SIN_FAST,
    TAN,
    TURNS,
)
from cubepy.stdlib.float_helpers import (
    Format,
    approximate,
    fast_two_sum,
    format_of,
    nearest,
    odd_polynomial,
    odd_result,
    polynomial,
    pow2,
    quotient,
)

# The angle from which Cody-Waite reduction is too inexact, by width and by whether fma is fused.
_LARGE = {(32, True): 2.0**16, (32, False): 2.0**11, (64, True): 2.0**30, (64, False): 2.0**24}
_TURNS_64 = np.array(TURNS[64], np.uint64)


@helper
def _minus_quarter_turns(a: Any, n: Any, count: int, f: Format) -> Any:
    """`a - n * pi / 2`, with the first `count` parts of the constant."""
    parts = (HALF_PI if f.fused else HALF_PI_SHORT)[f.bits][:count]
    for place in unroll(range(len(parts))):
        a = fma(n, -parts[place], a)
    return a


@helper
def _reduced(a: Any, f: Format) -> Any:
    """Cody-Waite reduction: subtracts `k * pi / 2` in parts, of which the first are exact."""
    n, k = nearest(a, 2 / math.pi, f)
    if f.fused:
        return _minus_quarter_turns(a, n, 3, f), k
    third, fourth = HALF_PI_SHORT[f.bits][2:]
    r, error = fast_two_sum(_minus_quarter_turns(a, n, 2, f), n * -third)
    return r + fma(n, -fourth, error), k


@helper
def _turns_word(index: Any, offset: int, f: Format) -> Any:
    """The word at `index + offset` in the binary expansion of 1 / (2 pi)."""
    if not f.single:
        return _TURNS_64[index + offset]
    # Some drivers copy a table for every unit, whether or not it gets here.
    word = f.U(TURNS[32][offset])
    for n in unroll(range(1, 5)):
        word = select(index == n, TURNS[32][n + offset], word)
    return word


@helper
def _funnel_shift(high: Any, low: Any, shift: Any, f: Format) -> Any:
    """The high word, after shifting both left by less than a word."""
    return high << (shift & f.bits - 1) | low >> 1 >> (~shift & f.bits - 1)


@helper
def _reduced_large(a: Any, f: Format) -> Any:
    """Payne-Hanek reduction: only three words of 1 / (2 pi) affect the fraction of a turn."""
    U, bits = f.U, bitcast(f.U, a)
    whole = bits & f.tiny_bits - 1 | f.tiny_bits
    place = max(bits >> f.point, f.bias) - (f.bias + f.point - f.bits)
    index = i32(place // f.bits)
    w0, w1 = _turns_word(index, 0, f), _turns_word(index, 1, f)
    w2, w3 = _turns_word(index, 2, f), _turns_word(index, 3, f)
    w0, w1, w2 = (
        _funnel_shift(w0, w1, place, f),
        _funnel_shift(w1, w2, place, f),
        _funnel_shift(w2, w3, place, f),
    )
    carried = mul_hi(whole, w2)
    low = whole * w1 + carried
    high = whole * w0 + mul_hi(whole, w1) + U(low < carried)
    k = i32(high + (f.sign_bit >> 2) >> f.bits - 2)
    # What is left is a signed fraction of a quarter turn. Its high word is never all zeros.
    high, low = _funnel_shift(high, low, U(2), f), low << 2
    sign = U(f.I(high) >> f.bits - 1)
    zeros = leading_zeros(high ^ sign)
    size = mul_hi(_funnel_shift(high ^ sign, low ^ sign, zeros, f), U(QUARTER_PI_WORD[f.bits][0]))
    r = f.T(size) * pow2(1 - f.bits - i32(zeros), f)
    return select(a < math.inf, select(sign != 0, -r, r), math.nan), k


@helper
def _sine(r: Any, k: Any, f: Format) -> Any:
    """`sin(r + k * pi / 2)`."""
    cosine = polynomial(r * r, (1.0,) + COS[f.bits])
    value = select(k & 1 != 0, cosine, odd_polynomial(r, SIN[f.bits]))
    return bitcast(f.T, bitcast(f.U, value) ^ f.U(k) << f.bits - 2 & f.sign_bit)


@helper
def _cosine(r: Any, k: Any, f: Format) -> Any:
    return _sine(r, k + 1, f)


@helper
def _tangent(r: Any, k: Any, f: Format) -> Any:
    value = odd_polynomial(r, TAN[f.bits])
    return select(k & 1 != 0, quotient(-1.0, value, f), value)


@helper
def _periodic(function: Any, a: Any, f: Format) -> Any:
    """The common path comes before the branch, so that a sine and a cosine can share it."""
    r, k = _reduced(a, f)
    result = function(r, k, f)
    if a >= _LARGE[f.bits, f.fused]:
        r, k = _reduced_large(a, f)
        result = function(r, k, f)
    return result


@helper
def _fast_sine(x: Any, quarters: int, f: Format) -> Any:
    """`sin(x + quarters * pi / 2)`, with one polynomial for half a turn."""
    if f.hardware:
        return approximate("cos" if quarters else "sin", x)
    n, k = nearest(fma(x, 1 / math.pi, 0.5), 1, f) if quarters else nearest(x, 1 / math.pi, f)
    r = _minus_quarter_turns(x, fma(n, 2.0, -quarters), 2 if f.fused else 3, f)
    return bitcast(f.T, bitcast(i32, odd_polynomial(r, SIN_FAST[32])) ^ k << 31)


@routine("sin", "f")
def _sin(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    return _fast_sine(x, 0, f) if f.fast else odd_result(_periodic(_sine, abs(x), f), x, f)


@routine("cos", "f")
def _cos(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    return _fast_sine(x, 1, f) if f.fast else _periodic(_cosine, abs(x), f)


@routine("tan", "f")
def _tan(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f = format_of(T, target, fast)
    if f.fast:
        return quotient(_fast_sine(x, 0, f), _fast_sine(x, 1, f), f)
    return odd_result(_periodic(_tangent, abs(x), f), x, f)


@helper
def sin_pi(x: Any, f: Format) -> Any:
    """`sin(pi * x)` for `abs(x) <= 1`."""
    n, k = nearest(x, 2.0, f)
    t = fma(n, -0.5, x)
    high, low = HALF_PI[f.bits][:2]
    return _sine(fma(t, 2 * high, t * (2 * low)), k, f)
