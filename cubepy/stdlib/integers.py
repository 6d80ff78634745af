"""Integer operations, built from the few that every device has."""

from __future__ import annotations

from typing import Any

from cubepy.ir.types import TYPES, DType, f32, i32, u32, u64, unsigned
from cubepy.lang.intrinsics import count_ones, leading_zeros, mul_hi, primitive, reverse_bits
from cubepy.lang.maths import select
from cubepy.stdlib import helper, routine


@routine("cast", "u")
def _word_to_f32(x: Any) -> Any:
    """By a signed conversion, of half the number if need be. Its lost bit is kept in the last."""
    halved = f32(i32(x >> 1 | x & 1))
    return select(x >> 31 == 0, f32(i32(x)), halved + halved)


@helper
def _magnitude(x: Any, T: DType) -> Any:
    return unsigned(T.bits)(abs(x))


# Division works on magnitudes: drivers disagree about remainders of negative numbers.
@routine("floordiv", "i")
def _floordiv(a: Any, b: Any, T: DType) -> Any:
    top, bottom = _magnitude(a, T), _magnitude(b, T)
    opposed = ((a ^ b) < 0) & (a != 0) & (b != 0)
    quotient = T(select(opposed, top - 1, top) // bottom)
    return select(opposed, ~quotient, quotient)


@routine("mod", "i")
def _mod(a: Any, b: Any, T: DType) -> Any:
    bottom = _magnitude(b, T)
    rest = _magnitude(a, T) % bottom
    rest = T(select(((a ^ b) < 0) & (rest != 0), bottom - rest, rest))
    return select(b < 0, -rest, rest)


@routine("ipow", "iu")
def _ipow(base: Any, exponent: Any, T: DType) -> Any:
    result, bits = T(1), _magnitude(exponent, T)
    vanishes = (exponent < 0) & (base != 1) & (base != -1)
    while bits != 0:
        result = select((bits & 1) != 0, result * base, result)
        base *= base
        bits >>= 1
    return select(vanishes, 0, result)


@routine("shl", "iu")
def _shl(x: Any, count: Any, T: DType) -> Any:
    return T(primitive("shl", u32, u32(x), u32(count) & (T.bits - 1)))


@routine("shr", "iu")
def _shr(x: Any, count: Any, T: DType) -> Any:
    W = TYPES[T.kind + "32"]
    return T(primitive("shr", W, W(x), W(count) & (T.bits - 1)))


@helper
def _low_word(x: Any, T: DType) -> Any:
    return u32(unsigned(T.bits)(x))


@routine("count_ones", "iu")
def _count_ones(x: Any, T: DType) -> Any:
    ones = count_ones(_low_word(x, T))
    return T(ones + count_ones(u32(x >> 32)) if T.bits == 64 else ones)


@routine("leading_zeros", "iu")
def _leading_zeros(x: Any, T: DType) -> Any:
    if T.bits == 64:
        high = u32(x >> 32)
        return T(select(high != 0, leading_zeros(high), leading_zeros(u32(x)) + 32))
    return T(leading_zeros(_low_word(x, T)) - (32 - T.bits))


@routine("trailing_zeros", "iu")
def _trailing_zeros(x: Any) -> Any:
    return count_ones(~x & (x - 1))


@routine("reverse_bits", "iu")
def _reverse_bits(x: Any, T: DType) -> Any:
    low = reverse_bits(u32(x))
    if T.bits == 64:
        return T(u64(low) << 32 | u64(reverse_bits(u32(x >> 32))))
    return T(low >> (32 - T.bits))


@routine("mul_hi", "iu")
def _mul_hi(a: Any, b: Any, T: DType, target: Any) -> Any:
    if T.bits < 32 or (T.bits == 32 and target.has("pointers")):
        W = TYPES[f"{T.kind}{max(2 * T.bits, 32)}"]
        return T(W(a) * W(b) >> T.bits)
    if T.is_signed:
        U = unsigned(T.bits)
        return T(mul_hi(U(a), U(b))) - select(a < 0, b, 0) - select(b < 0, a, 0)
    half = T.bits // 2
    mask = (1 << half) - 1
    a_low, a_high, b_low, b_high = a & mask, a >> half, b & mask, b >> half
    middle = a_high * b_low + (a_low * b_low >> half)
    other = a_low * b_high + (middle & mask)
    return a_high * b_high + (middle >> half) + (other >> half)


@helper
def _hide_from_driver(x: Any, T: DType) -> Any:
    """NVIDIA's Vulkan driver recognises the saturation idiom, and miscompiles it for 64 bits."""
    return primitive("opaque", T, x) if T.bits == 64 else x


@routine("saturating_add", "iu")
def _saturating_add(a: Any, b: Any, T: DType) -> Any:
    total = _hide_from_driver(a + b, T)
    if not T.is_signed:
        return select(total < a, T.max, total)
    return select((a ^ total) & (b ^ total) < 0, select(a < 0, T(T.min), T.max), total)


@routine("saturating_sub", "iu")
def _saturating_sub(a: Any, b: Any, T: DType) -> Any:
    rest = _hide_from_driver(a - b, T)
    if not T.is_signed:
        return select(a < b, 0, rest)
    return select((a ^ b) & (a ^ rest) < 0, select(a < 0, T(T.min), T.max), rest)
