"""The error function and its complement."""

from __future__ import annotations

from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType
from cubepy.lang.intrinsics import bitcast
from cubepy.lang.maths import fma, select
from cubepy.stdlib import routine
from cubepy.stdlib.coefficients import ERF, ERF_TAIL, ERFC
from cubepy.stdlib.exponentials import exp_of_pair, moderate_exp2
from cubepy.stdlib.float_helpers import (
    abs_bits,
    at_most,
    fast_two_sum,
    format_of,
    polynomial,
    reciprocal,
    residual,
    scaled,
    shifted,
    times_sign,
    two_product,
    two_sum,
)


@routine("erf", "f")
def _erf(x: Any, T: DType, target: Target, fast: bool) -> Any:
    f, a = format_of(T, target, fast), abs(x)
    p = polynomial(x * x, ERF[f.bits])
    near = (p + 1.0) * a if f.flushes and not f.fused else fma(p, a, a)  # p * a may be subnormal
    # The tail's polynomial falls without end, and the hardware's exp2 takes any number.
    t = a - 1.0 if f.hardware else at_most(a - 1.0, 3.0 if f.single else 5.0)
    result = select(a < 1, near, 1.0 - moderate_exp2(polynomial(t, ERF_TAIL[f.bits]), f))
    if f.flushes and not f.fast:
        # A subnormal's bits are those of the fraction in `1 + t`, and so is what it grows by.
        size, slope = abs_bits(x, f), ERF[f.bits][0]
        growth = fma(bitcast(T, size | f.one_bits), slope, 1 - slope)
        result = select(a < f.tiny, bitcast(T, size + bitcast(f.U, growth) - f.one_bits), result)
    return times_sign(result, x, f)


@routine("erfc", "f")
def _erfc(x: Any, T: DType, target: Target) -> Any:
    f = format_of(T, target)
    a = at_most(abs(x), 10.1 if f.single else 27.3)
    square, square_low = two_product(a, a, f)
    head, tail, k = exp_of_pair(-square, -square_low, f)
    # Near 0 this form of (a - 3) / (a + 3) rounds once.
    p = polynomial(fma(a + a, reciprocal(a + 3.0, f), -1.0), ERFC[f.bits])
    top, top_low = fast_two_sum(head, fma(head + tail, p, tail))
    bottom, bottom_low = two_sum(a + a, 1.0)
    inverse = reciprocal(bottom, f)
    q = top * inverse
    q = fma(fma(-q, bottom_low, residual(top, q, bottom, f) + top_low), inverse, q)
    result = shifted(q, k, f)
    if not a < (9.0 if f.single else 26.0):
        result = select(a != a, a, scaled(q, k, f))
    return select(x < 0, 2.0 - result, result)
