"""Functions and methods of `math` and NumPy that are made of others. This is kernel code.

`derived_maths` and `methods` check the operands first.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType, f32, i64, signed, u64
from cubepy.lang.intrinsics import bitcast, leading_zeros, unroll
from cubepy.lang.maths import select


def _layout(dtype: DType) -> tuple[Any, int, int]:
    """A float type's integer of the same width, bits of fraction, and exponent bias."""
    fraction = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}[dtype.name]
    return signed(dtype.bits), fraction, (1 << dtype.bits - fraction - 2) - 1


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
    return math.copysign(0.0 if math.isinf(x) else x - whole, x), whole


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
    return (-under if over > under or tie_rounds_up else over) * math.copysign(1.0, x)


def logaddexp(a: Any, b: Any) -> Any:
    return a + math.log(2) if a == b else max(a, b) + math.log1p(math.exp(-abs(a - b)))


def logaddexp2(a: Any, b: Any) -> Any:
    return a + 1 if a == b else max(a, b) + math.log1p(np.exp2(-abs(a - b))) / math.log(2)


def heaviside(x: Any, at_zero: Any) -> Any:
    return at_zero if x == 0 else 1.0 if x > 0 else 0.0 if x < 0 else x


def sinc(x: Any) -> Any:
    return 1.0 if x == 0 else math.sin(math.pi * x) / (math.pi * x)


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


def accumulator(dtype: DType) -> Any:
    """The type in which NumPy sums these."""
    if dtype.is_float:
        return f32 if dtype.bits < 32 else dtype
    return u64 if dtype.kind == "u" else i64


def total(items: Any) -> Any:
    result = sum(items, accumulator(items.dtype)(0))
    return items.dtype(result) if items.dtype.is_float else result


def product(items: Any) -> Any:
    result = math.prod(items, start=accumulator(items.dtype)(1))
    return items.dtype(result) if items.dtype.is_float else result


@as_kernel_code
def long_sum(wrapped: Any, highs: Any) -> Any:
    """The sum of 64-bit integers as a `float`, from its low 64 bits and the sum of `item >> 32`."""
    lows = wrapped - (highs << 32)
    return select(abs(highs) < 1 << 30, float(wrapped), highs * 2.0**32 + lows)


def mean(items: Any) -> Any:
    if items.dtype.is_integer and items.dtype.bits == 64:
        wrapped, highs = items.dtype(0), items.dtype(0)
        for item in items:
            wrapped, highs = wrapped + item, highs + (item >> 32)
        return long_sum(wrapped, highs) / len(items)
    result = sum(items, accumulator(items.dtype)(0)) / len(items)
    return items.dtype(result) if items.dtype.is_float else result


def argmin(items: Any) -> Any:
    return min(range(len(items)), key=lambda n: (items[n] == items[n], items[n]))  # NaN wins


def argmax(items: Any) -> Any:
    return max(range(len(items)), key=lambda n: (items[n] != items[n], items[n]))


def dot(a: Any, b: Any) -> Any:
    dtype = (a.dtype(0) * b.dtype(0)).dtype
    wide = f32 if dtype.is_float and dtype.bits < 32 else dtype
    return dtype(sum((wide(x) * wide(y) for x, y in zip(a, b, strict=False)), wide(0)))


def count(items: Any, value: Any) -> Any:
    return sum(item == value for item in items)


def index(items: Any, value: Any) -> Any:
    return next((n for n, item in enumerate(items) if item == value), -1)
