"""Functions of `math` and NumPy that are made of others, written as kernel code.

`derived_maths` checks and converts the operands, and then inlines these.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.ir.types import DType, signed, u64
from cubepy.lang.intrinsics import bitcast, leading_zeros, unroll


def _layout(dtype: DType) -> tuple[Any, int, int]:
    """A float type's integer of the same width, bits of fraction, and exponent bias."""
    return signed(dtype.bits), dtype.fraction_bits, dtype.exponent_bias


def ldexp(x: Any, n: Any) -> Any:
    bits, fraction, bias = _layout(x.dtype)
    # Steps downwards leave room for the fraction, so that a tiny result is rounded only once.
    down = fraction + 2 - bias
    for _ in unroll(range(2)):
        if n > bias:
            x, n = x * 2.0**bias, n - bias
        elif n < 1 - bias:
            x, n = x * 2.0**down, n - down
    return x * bitcast(x.dtype, bits(min(max(n, 1 - bias), bias) + bias) << fraction)


def frexp(x: Any) -> Any:
    bits, fraction, bias = _layout(x.dtype)
    raw = bitcast(bits, x)
    size = raw & bits.max
    if size == 0 or size >> fraction == 2 * bias + 1:
        return x, 0
    shift = max(leading_zeros(size) - (bits.bits - fraction - 1), 0)  # for a subnormal
    digits = (size << shift) & ((1 << fraction) - 1)
    mantissa = bitcast(x.dtype, digits | (raw & bits.min) | ((bias - 1) << fraction))
    return mantissa, int(max(size >> fraction, 1)) - shift - (bias - 1)


def modf(x: Any) -> Any:
    whole = np.trunc(x)
    part = math.copysign(0.0 if math.isinf(x) else x - whole, x)
    return x if x == 0 else part, whole  # `copysign` has no slope at 0


def nextafter(x: Any, towards: Any) -> Any:
    bits = _layout(x.dtype)[0]
    if math.isnan(x) or math.isnan(towards):
        return x + towards
    # As integers, which order subnormals on a device that flushes them.
    raw, goal = bitcast(bits, x), bitcast(bits, towards)
    size, goal_size = raw & bits.max, goal & bits.max
    if raw == goal or (size == 0 and goal_size == 0):
        return towards
    if size == 0:
        return bitcast(x.dtype, (goal & bits.min) | 1)
    outwards = (raw < 0) == (goal < 0) and goal_size > size
    return bitcast(x.dtype, raw + 1 if outwards else raw - 1)


def remainder(x: Any, y: Any) -> Any:
    size, step = abs(x), abs(y)
    over = math.fmod(size, step)
    under = step - over
    tie_rounds_up = over == under and math.fmod(size, 2 * step) >= step
    found = (-under if over > under or tie_rounds_up else over) * math.copysign(1.0, x)
    return x if x == 0 and step > 0 else found  # `abs` has no slope at 0


def logaddexp(a: Any, b: Any) -> Any:
    high, low = a if a > b else b, b if a > b else a  # with no kink at a tie, for derivatives
    return a if a == b and math.isinf(a) else high + math.log1p(math.exp(low - high))


def logaddexp2(a: Any, b: Any) -> Any:
    high, low = a if a > b else b, b if a > b else a
    return a if a == b and math.isinf(a) else high + math.log1p(np.exp2(low - high)) / math.log(2)


def heaviside(x: Any, at_zero: Any) -> Any:
    return at_zero if x == 0 else 1.0 if x > 0 else 0.0 if x < 0 else x


def sinc(x: Any) -> Any:
    angle = math.pi * x
    return 1 - angle * angle / 6 if x == 0 else math.sin(angle) / angle  # 1, with its curvature


def isclose(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    finite = math.isfinite(a) and math.isfinite(b)
    return a == b or (finite and abs(a - b) <= max(relative * max(abs(a), abs(b)), absolute))


def isclose_to_second(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    return a == b or (math.isfinite(b) and abs(a - b) <= absolute + relative * abs(b))


def gcd(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


def lcm(a: Any, b: Any) -> Any:
    divisor = np.gcd(a, b)
    return abs(a // (divisor | a.dtype(divisor == 0))) * abs(b)


def modular_power(base: Any, power: Any, modulus: Any) -> Any:
    size = u64(abs(modulus))

    def plus(a: Any, b: Any) -> Any:
        return a - (size - b) if a >= size - b else a + b

    def times(a: Any, b: Any) -> Any:
        if size <= 1 << 32:
            return a * b % size
        product = u64(0)  # by doubling, since the full product could pass 64 bits
        while b != 0:
            product, a, b = plus(product, a) if b & 1 else product, plus(a, a), b >> 1
        return product

    factor, result = u64(abs(base)) % size, 1 % size
    if base < 0:
        factor = (size - factor) % size
    while power != 0:
        if power & 1:
            result = times(result, factor)
        factor, power = times(factor, factor), power >> 1
    return modulus.dtype(result - size if modulus < 0 and result != 0 else result)


def isqrt(n: Any) -> Any:
    square, root = u64(n), u64(0)
    for place in range(31, -1, -1):
        trial = root | u64(1) << u64(place)
        if trial * trial <= square:
            root = trial
    return int(root)
