"""What the maths routines share: a float's fields, polynomials, and error-free sums and products.

Vulkan devices may flush subnormal numbers to zero, and CPUs are slow with them, so these helpers
read and make them as integers. A *pair* is a sum of two floats, `high + low`, for extra precision.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import DType, f32, i32, signed, unsigned
from cubepy.lang.intrinsics import bitcast, primitive, unroll
from cubepy.lang.maths import fma, select, sqrt
from cubepy.stdlib import helper


class Format:
    """f32 or f64, and what a target can do with it. Helpers take one, comptime, as `f`."""

    def __init__(self, dtype: DType, target: Target, fast: bool) -> None:
        self.T: Any = dtype
        self.I: Any = signed(dtype.bits)
        self.U: Any = unsigned(dtype.bits)
        self.bits = dtype.bits
        self.single = dtype is f32
        # The bits of the fraction, and the exponent's bias.
        self.point, self.bias = (23, 127) if self.single else (52, 1023)
        self.tiny = 2.0 ** (1 - self.bias)  # the least normal number
        self.small = 2.0 ** -(self.point + 2)  # adding anything less to 1 changes nothing
        # Adding this rounds a number to an integer, which is then in the low bits of the sum.
        self.rounder = 1.5 * 2.0**self.point

        self.sign_bit = 1 << self.bits - 1
        self.tiny_bits = 1 << self.point
        self.one_bits = self.bias << self.point
        self.infinity_bits = 2 * self.bias + 1 << self.point
        self.rounder_bits = 2 * (self.bias + self.point) + 1 << self.point - 1

        self.fused = target.has("fma") and (self.single or target.computes_f64)
        self.flushes = not target.has("strict_floats")  # subnormals may be taken for zeros
        self.divides = target.has("exact_division") or not self.single
        self.fast = fast and self.single
        # Whether to use the device's approximations. Vulkan promises little, but GPUs give 2 ulp.
        self.hardware = self.single and target.has("approximations") and (self.fused or fast)


@functools.cache
def format_of(dtype: DType, target: Target, fast: bool = False) -> Format:
    return Format(dtype, target, fast)


@helper
def approximate(name: str, *operands: Any) -> Any:
    return primitive("approx_" + name, f32, *operands)


@helper
def keep_branch(x: Any, f: Format) -> Any:
    """`x` itself. Calling it stops a short, rare branch from being turned into selects."""
    return primitive("opaque", f.T, x)


@helper
def polynomial(x: Any, coefficients: Any) -> Any:
    total = coefficients[-1]
    for n in unroll(range(2, len(coefficients) + 1)):
        total = fma(total, x, coefficients[-n])
    return total


@helper
def odd_polynomial(x: Any, coefficients: Any) -> Any:
    """`x + x**3 * P(x**2)`."""
    square = x * x
    return fma(square * polynomial(square, coefficients), x, x)


@helper
def at_most(x: Any, limit: Any) -> Any:
    """The lesser, where only `x` may be NaN: one instruction on a CPU."""
    return select(x > limit, limit, x)


@helper
def at_least(x: Any, limit: Any) -> Any:
    return select(x < limit, limit, x)


@helper
def abs_bits(x: Any, f: Format) -> Any:
    """The bits of `abs(x)`, which are in the same order as the numbers."""
    return bitcast(f.U, x) & f.sign_bit - 1


@helper
def magnitude(x: Any, f: Format) -> Any:
    """`abs(x)`, which keeps a subnormal on every device."""
    return bitcast(f.T, abs_bits(x, f)) if f.flushes else abs(x)


@helper
def is_negative(x: Any, f: Format) -> Any:
    return bitcast(f.I, x) < 0


@helper
def is_finite_nonzero(x: Any, f: Format) -> Any:
    """Whether it is neither zero, infinite nor NaN."""
    return abs_bits(x, f) - 1 < f.infinity_bits - 1


@helper
def is_outside(bits: Any, low: int, high: int, f: Format) -> Any:
    """Whether the number with these bits is outside `2**low <= x < 2**high`, or is NaN."""
    return bits - (f.bias + low << f.point) >= high - low << f.point


@helper
def times_sign(value: Any, x: Any, f: Format) -> Any:
    """`value`, negated if the sign bit of `x` is set."""
    return bitcast(f.T, bitcast(f.U, value) ^ bitcast(f.U, x) & f.sign_bit)


@helper
def keep_tiny(value: Any, x: Any, f: Format) -> Any:
    """The value of a function that is `x` near 0, on a device that would lose a subnormal `x`."""
    return select(abs(x) < f.small, x, value) if f.flushes else value


@helper
def odd_result(value: Any, x: Any, f: Format) -> Any:
    """An odd function of `x` whose slope is 1 at 0, from its value at `abs(x)`."""
    return keep_tiny(times_sign(value, x, f), x, f)


@helper
def nearest(x: Any, factor: Any, f: Format) -> Any:
    """The integer nearest to a product of moderate size, as a float and as an i32."""
    total = x + f.rounder if factor == 1 else fma(x, factor, f.rounder)
    return total - f.rounder, i32(bitcast(f.I, total) - f.rounder_bits)


@helper
def pow2(k: Any, f: Format) -> Any:
    return bitcast(f.T, f.I(k + f.bias) << f.point)


@helper
def shifted(x: Any, k: Any, f: Format) -> Any:
    """`x * 2**k`, where both that and `x` are normal."""
    return bitcast(f.T, bitcast(f.I, x) + (f.I(k) << f.point))


@helper
def times_tiny(x: Any, f: Format) -> Any:
    """`x * f.tiny`, for `0 <= x <= 1`. The sum rounds at the place of a subnormal's last bit."""
    return bitcast(f.T, bitcast(f.I, x + 1.0) - f.one_bits)


@helper
def scaled(x: Any, k: Any, f: Format) -> Any:
    """`x * 2**k` for a positive normal `x`, which may overflow or underflow."""
    field = i32(bitcast(f.I, x) >> f.point)
    exponent = field + k
    subnormal = times_tiny(shifted(x, max(exponent, -60) + (f.bias - 1) - field, f), f)
    return select(
        exponent > 2 * f.bias, math.inf, select(exponent > 0, shifted(x, k, f), subnormal)
    )


@helper
def normalized(x: Any, f: Format) -> Any:
    """`y` and `k` with `abs(x) = y * 2**k`, where `y` is not subnormal."""
    size = abs_bits(x, f)
    is_tiny = size < f.tiny_bits
    whole = bitcast(f.T, size | f.bias + f.point << f.point) - 2.0**f.point
    k = select(is_tiny, i32(1 - f.bias - f.point), 0)
    return select(is_tiny, whole, bitcast(f.T, size)), k


@helper
def split(x: Any, f: Format) -> Any:
    """`m` and `k` with `abs(x) = m * 2**k` and `1 <= m < 2`, for a finite `x` that is not zero."""
    y, k = normalized(x, f)
    bits = bitcast(f.I, y)
    return bitcast(f.T, bits & f.tiny_bits - 1 | f.one_bits), i32(bits >> f.point) - f.bias + k


@helper
def fast_two_sum(a: Any, b: Any) -> Any:
    """Dekker's Fast2Sum: the rounded sum and its error, where `abs(a) >= abs(b)` or `a` is 0."""
    total = a + b
    return total, b - (total - a)


@helper
def two_sum(a: Any, b: Any) -> Any:
    """Knuth's TwoSum: the rounded sum and its exact error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@helper
def _halves(x: Any, f: Format) -> Any:
    high = bitcast(f.T, bitcast(f.I, x) & -1 << (f.point + 2) // 2)
    return high, x - high


@helper
def two_product(a: Any, b: Any, f: Format) -> Any:
    """The rounded product and its error, by an `fma` or else by Dekker's splitting."""
    product = a * b
    if f.fused:
        return product, fma(a, b, -product)
    (a_high, a_low), (b_high, b_low) = _halves(a, f), _halves(f.T(b), f)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


@helper
def residual(c: Any, a: Any, b: Any, f: Format) -> Any:
    """`c - a * b`, rounded once, where the two nearly cancel."""
    if f.fused:
        return fma(-a, b, c)
    product, error = two_product(a, b, f)
    return c - product - error


@helper
def reciprocal(x: Any, f: Format) -> Any:
    """`1 / x` to an ulp or two."""
    return approximate("div", 1.0, x) if f.hardware or not f.divides else 1.0 / x


@helper
def quotient(a: Any, b: Any, f: Format) -> Any:
    """`a / b` to half an ulp or a little more, for finite numbers of moderate size."""
    if f.divides and not f.hardware:
        return a / b
    inverse = reciprocal(b, f)
    estimate = a * inverse
    return estimate if f.fast else fma(residual(a, estimate, b, f), inverse, estimate)


@helper
def root(x: Any, f: Format) -> Any:
    """`sqrt(x)` to half an ulp or a little more, for 0 or a finite number of moderate size."""
    if f.divides and not f.hardware:
        return sqrt(x)
    inverse = approximate("rsqrt", x + f.tiny)
    estimate = x * inverse
    return fma(residual(x, estimate, estimate, f), 0.5 * inverse, estimate)
