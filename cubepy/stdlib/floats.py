"""Exact float operations and conversions."""

from __future__ import annotations

from typing import Any

from cubepy.ir.target import Target
from cubepy.ir.types import (
    DType,
    bf16,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    signed,
    u8,
    u16,
    u32,
    u64,
    unsigned,
)
from cubepy.lang.intrinsics import bitcast, primitive
from cubepy.lang.maths import select
from cubepy.stdlib import helper, routine


@routine("min", "f")
def _min(a: Any, b: Any) -> Any:
    return select((a < b) | (a != a), a, b)


@routine("max", "f")
def _max(a: Any, b: Any) -> Any:
    return select((a > b) | (a != a), a, b)


@routine("fmin", "f")
def _fmin(a: Any, b: Any) -> Any:
    return select((a < b) | (b != b), a, b)


@routine("fmax", "f")
def _fmax(a: Any, b: Any) -> Any:
    return select((a > b) | (b != b), a, b)


@routine("copysign", "f")
def _copysign(a: Any, b: Any, T: DType) -> Any:
    U, sign = unsigned(T.bits), 1 << T.bits - 1
    return bitcast(T, bitcast(U, a) & (sign - 1) | bitcast(U, b) & sign)


@routine("fma", "f")
def _fma(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


@routine("rint", "f")
def _rint(x: Any, T: DType) -> Any:
    """Floats from `whole` up have no fraction, so adding it and subtracting it again rounds."""
    whole = 2.0 ** (23 if T is f32 else 52)
    return select(abs(x) < whole, _copysign(abs(x) + whole - whole, x, T), x)


@routine("floor", "f")
def _floor(x: Any, T: DType) -> Any:
    near = _rint(x, T)
    return select(near > x, near - 1.0, near)


@routine("ceil", "f")
def _ceil(x: Any, T: DType) -> Any:
    return -_floor(-x, T)


@routine("trunc", "f")
def _trunc(x: Any, T: DType) -> Any:
    return _copysign(_floor(abs(x), T), x, T)


@routine("cast", "f")
def _cast(x: Any, T: DType, R: DType, target: Target) -> Any:
    if R.is_integer:
        return _saturate(x, R)
    if T is f64:
        return R(_round_to_odd(x, R is bf16 and not target.has("strict_floats")))
    if T is f8e5m2:  # the upper half of an f16
        return f32(bitcast(f16, u16(bitcast(u8, x)) << 8))
    if T is f8e4m3:
        return f32(f16(x)) if target.has("fp8") else _from_e4m3(u32(bitcast(u8, x)))
    if R.is_fp8:
        return bitcast(R, u8(_to_fp8(x, R, target.has("fp8"))))
    if T is bf16:
        return bitcast(f32, u32(bitcast(u16, x)) << 16)
    if T is f16:
        return _from_half(u32(bitcast(u16, x)))
    return bitcast(R, u16(_to_half(x) if R is f16 else _to_bfloat(x)))


@helper
def _saturate(x: Any, R: DType) -> Any:
    inside = R(primitive("truncate", R if R.bits >= 32 else signed(32), x))
    low_or_nan = select(x != x, 0, R(R.min))
    return select(x >= float(R.max + 1), R.max, select(x > float(R.min), inside, low_or_nan))


@helper
def _round_to_odd(x: Any, flushes: bool) -> Any:
    """An f32 that rounds to a narrower float as the f64 itself would."""
    nearest = f32(x)
    bits = bitcast(u32, nearest)
    bits = select(abs(f64(nearest)) > abs(x), bits - 1, bits)
    bits = select(f64(nearest) != x, bits | 1, bits)
    if flushes:  # the device may take a subnormal f32 for 0
        steps = abs(x) * 2.0**149
        whole = primitive("truncate", u32, steps)
        subnormal = whole | u32(f64(whole) != steps) | u32(bitcast(u64, x) >> 63) << 31
        bits = select(steps < 2.0**23, subnormal, bits)
    return bitcast(f32, bits)


@helper
def _to_bfloat(x: Any) -> Any:
    bits = bitcast(u32, x)
    return select(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@helper
def _to_half(x: Any) -> Any:
    bits = bitcast(u32, x)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # Adding a half lines the subnormal's bits up with the low end of an f32, rounding as it does.
    subnormal = bitcast(u32, bitcast(f32, size) + 0.5) - (126 << 23)
    finite = select(size < 113 << 23, subnormal, min(normal, 0x7C00))
    return select(size > 0x7F800000, 0x7E00, finite) | bits >> 16 & 0x8000


@helper
def _to_fp8(x: Any, R: DType, has_instruction: bool) -> Any:
    """As ml_dtypes rounds. What is too large becomes infinite, or NaN in `f8e4m3`."""
    bits = bitcast(u32, x)
    size, dropped = bits & 0x7FFFFFFF, 23 - R.fraction_bits
    too_large = 0x7F if R is f8e4m3 else 0x7C
    if has_instruction:
        finite = u32(bitcast(u8, primitive("cast_finite", R, x)))
        # The instruction saturates. A tie past the greatest number goes to the even side.
        finite = select(abs(x) <= 464 if R is f8e4m3 else abs(x) < 61440, finite, too_large)
    else:
        rebiased = size - (127 - R.exponent_bias << 23)
        normal = (rebiased + ((1 << dropped - 1) - 1) + (size >> dropped & 1)) >> dropped
        # The sum's last place is the least subnormal, so the addition does the rounding.
        offset = f32(2.0 ** (dropped + 1 - R.exponent_bias))
        subnormal = bitcast(u32, bitcast(f32, size) + offset) - bitcast(u32, offset)
        finite = min(normal, too_large)
        finite = select(size < 128 - R.exponent_bias << 23, subnormal, finite)
    return (finite if R is f8e4m3 else select(size > 0x7F800000, 0x7E, finite)) | bits >> 24 & 0x80


@helper
def _from_e4m3(bits: Any) -> Any:
    """Its digits, one place lower, are those of an f16 that is 256 times smaller."""
    size = bits & 0x7F
    half = select(size == 0x7F, 0x7E00, size << 7) | (bits & 0x80) << 8
    return f32(bitcast(f16, u16(half))) * 256.0


@helper
def _from_half(bits: Any) -> Any:
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, u32(224 << 23), 112 << 23)
    subnormal = bitcast(u32, f32(size) * 2.0**-24)
    return bitcast(f32, select(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16)
