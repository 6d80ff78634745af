"""IEEE 754 arithmetic on the bits of an f64, held in a u64, for devices that lack the type.

Every result is correctly rounded, subnormals included. Nothing here loops.
"""

from __future__ import annotations

from typing import Any

from cubepy.ir.types import DType, f32, i32, i64, u32, u64
from cubepy.lang.intrinsics import bitcast, leading_zeros, mul_hi, primitive, unroll
from cubepy.lang.maths import select
from cubepy.stdlib import helper, routine
from cubepy.stdlib.float_helpers import approximate

SIGN, HIDDEN = 1 << 63, 1 << 52
ONE, INFINITY = 1023 << 52, 2047 << 52
NAN = INFINITY | HIDDEN >> 1
WHOLE = 1075  # the exponent field of the numbers whose last place is 1


@helper
def _left(x: Any, count: Any) -> Any:
    return primitive("shl", u64, u64(x), u64(u32(count)))


@helper
def _right(x: Any, count: Any) -> Any:
    return primitive("shr", u64, x, u64(u32(count)))


@helper
def _sticky_right(x: Any, count: Any) -> Any:
    """Of an `x` below 2**63. The last bit says whether any ones were shifted out."""
    kept = _right(x, min(count, 63))
    return kept | u64(_left(kept, min(count, 63)) != x)


@helper
def _size(x: Any) -> Any:
    return x & SIGN - 1


@helper
def _parts(x: Any) -> Any:
    """`m` and `e` with `abs(x) = m * 2**(e - WHOLE)`."""
    field = i32(x >> 52) & 2047
    return x & HIDDEN - 1 | u64(field > 0) << 52, max(field, 1)


@helper
def _normalised(x: Any) -> Any:
    """The same, with `HIDDEN <= m` unless `x` is zero."""
    m, e = _parts(x)
    shift = i32(leading_zeros(m)) - 11
    return _left(m, shift), e - shift


@helper
def _rounded(m: Any, e: Any) -> Any:
    """The f64 nearest to `m * 2**(e - WHOLE)`, for an `m` below 2**63."""
    field = e + 10  # if bit 62 is the leading one
    shift = min(i32(leading_zeros(m)) - 1, field - 1)
    top = select(shift >= 0, _left(m, shift), _sticky_right(m, -shift))
    # The leading one adds 1 to the field, as does a carry out of the rounding.
    bits = (u64(u32(min(field - shift - 1, 2047))) << 52) + (top + 511 + (top >> 10 & 1) >> 10)
    return select(m == 0, 0, min(bits, INFINITY))


@helper
def _is_nan(x: Any) -> Any:
    return _size(x) > INFINITY


@routine("soft_neg", "u")
def _neg(x: Any) -> Any:
    return x ^ SIGN


@routine("soft_abs", "u")
def _abs(x: Any) -> Any:
    return _size(x)


@routine("soft_add", "u")
def _add(a: Any, b: Any) -> Any:
    swapped, opposed = _size(a) < _size(b), a ^ b >= SIGN
    large, small = select(swapped, b, a), select(swapped, a, b)
    (m, e), (other, other_e) = _parts(large), _parts(small)
    other = _sticky_right(other << 9, e - other_e)
    total = select(opposed, (m << 9) - other, (m << 9) + other)
    finite = select(total == 0, a & b & SIGN, large & SIGN | _rounded(total, e - 9))
    special = select(opposed & (_size(small) == INFINITY), NAN, large)
    return select(_size(large) < INFINITY, finite, special)


@routine("soft_sub", "u")
def _sub(a: Any, b: Any) -> Any:
    return _add(a, b ^ SIGN)


@routine("soft_mul", "u")
def _mul(a: Any, b: Any) -> Any:
    (x, x_e), (y, y_e) = _normalised(a), _normalised(b)
    x, y = x << 11, y << 10
    finite = _rounded(mul_hi(x, y) | u64(x * y != 0), x_e + y_e - WHOLE + 43)
    large, small = max(_size(a), _size(b)), min(_size(a), _size(b))
    return (a ^ b) & SIGN | select(large < INFINITY, finite, select(small == 0, NAN, large))


@routine("soft_fma", "u")
def _fma(a: Any, b: Any, c: Any) -> Any:
    """It rounds twice, as Vulkan allows an `fma` to."""
    return _add(_mul(a, b), c)


@helper
def _digit(rest: Any, dropped: int, factor: Any) -> Any:
    """Roughly `(rest >> dropped) * factor`, for a signed `rest`."""
    return u64(primitive("truncate", i32, f32(i32(rest >> dropped)) * factor))


@routine("soft_div", "u")
def _div(a: Any, b: Any) -> Any:
    """Long division, 15 bits at a time. An f32 estimates each digit, and the next corrects it."""
    (rest, x_e), (y, y_e) = _normalised(a), _normalised(b)
    factor, q = approximate("div", 2.0**15, f32(i32(y >> 25))), u64(0)
    for _ in unroll(range(4)):
        digit = _digit(rest, 25, factor)
        q, rest = (q << 15) + digit, (rest << 15) - digit * y
    q, rest = q - 2, rest + 2 * y
    for _ in unroll(range(3)):
        q, rest = q + u64(rest >= y), select(rest >= y, rest - y, rest)
    finite = _rounded(q | u64(rest != 0), x_e - y_e + WHOLE - 60)
    vanishes = (_size(a) == 0) | (_size(b) == INFINITY)
    overflows = (_size(a) == INFINITY) | (_size(b) == 0)
    size = select(vanishes, 0, select(overflows, INFINITY, finite))
    return select(_is_nan(a) | _is_nan(b) | vanishes & overflows, NAN, (a ^ b) & SIGN | size)


@routine("soft_sqrt", "u")
def _sqrt(x: Any) -> Any:
    """Two of Newton's steps from an f32's root. Each remainder is small, so it is exact."""
    m, e = _normalised(x)
    m, half = _left(m, e - WHOLE & 1), e - WHOLE >> 1
    top = f32(u32(m >> 24))
    inverse = approximate("rsqrt", top)
    q = u64(primitive("truncate", u32, top * inverse * 2.0**12))
    q = (q << 14) + _digit(m - q * q, 6, inverse * 2.0**7)
    q = (q << 15) + _digit((m << 28) - q * q, 16, inverse * 2.0**4) - 3
    rest = (m << 58) - q * q
    for _ in unroll(range(5)):
        q, rest = q + u64(rest > 2 * q), select(rest > 2 * q, rest - (2 * q + 1), rest)
    root = select(x < INFINITY, _rounded(q | u64(rest != 0), half + WHOLE - 29), NAN)
    return select((_size(x) == 0) | (x == INFINITY), x, root)


@helper
def _rank(x: Any) -> Any:
    """An integer that orders numbers as floats are ordered."""
    return select(x >= SIGN, SIGN - _size(x), SIGN + x)


@helper
def _ordered(a: Any, b: Any) -> Any:
    return ~(_is_nan(a) | _is_nan(b))


@routine("soft_eq", "u")
def _eq(a: Any, b: Any) -> Any:
    return _ordered(a, b) & (_rank(a) == _rank(b))


@routine("soft_ne", "u")
def _ne(a: Any, b: Any) -> Any:
    return ~_eq(a, b)


@routine("soft_lt", "u")
def _lt(a: Any, b: Any) -> Any:
    return _ordered(a, b) & (_rank(a) < _rank(b))


@routine("soft_le", "u")
def _le(a: Any, b: Any) -> Any:
    return _ordered(a, b) & (_rank(a) <= _rank(b))


@helper
def _whole(x: Any, outwards: Any, nearest: bool) -> Any:
    """Rounds to the nearest whole number, or else towards zero or away from it."""
    size, places = _size(x), WHOLE - (i32(x >> 52) & 2047)
    fraction = _left(1, min(max(places, 0), 52)) - 1
    if nearest:
        added = (fraction >> 1) + (_right(size, places) & fraction & 1)
        is_one = size > ONE - HIDDEN
    else:
        added, is_one = select(outwards, fraction, 0), outwards & (size != 0)
    return x & SIGN | select(size < ONE, select(is_one, u64(ONE), 0), size + added & ~fraction)


@routine("soft_trunc", "u")
def _trunc(x: Any) -> Any:
    return _whole(x, False, False)


@routine("soft_floor", "u")
def _floor(x: Any) -> Any:
    return _whole(x, x >= SIGN, False)


@routine("soft_ceil", "u")
def _ceil(x: Any) -> Any:
    return _whole(x, x < SIGN, False)


@routine("soft_rint", "u")
def _rint(x: Any) -> Any:
    return _whole(x, False, True)


@routine("soft_truncate", "u")
def _truncate(x: Any, R: DType) -> Any:
    m, e = _parts(x)
    size = select(e >= WHOLE, _left(m, e - WHOLE), _right(m, min(WHOLE - e, 63)))
    return R(select(x >= SIGN, -size, size))


@routine("soft_to_f32", "u")
def _to_f32(x: Any) -> Any:
    m, e = _parts(x)
    field = e - (1023 - 127)
    top = u32(_sticky_right(m, 27 + max(1 - field, 0)))
    bits = (u32(min(max(field - 1, 0), 255)) << 23) + (top + 1 + (top >> 2 & 1) >> 2)
    bits = select(_is_nan(x), 0x7FC00000, min(bits, 0x7F800000))
    return bitcast(f32, u32(x >> 63) << 31 | bits)


@routine("soft_from", "iuf")
def _from(x: Any, T: DType) -> Any:
    """Of an integer or an f32."""
    if T.is_float:
        bits = bitcast(u32, x)
        field, fraction = i32(bits >> 23 & 255), u64(bits & 0x7FFFFF)
        finite = _rounded(fraction | u64(field > 0) << 23, max(field, 1) + WHOLE - 150)
        return u64(bits >> 31) << 63 | select(field < 255, finite, INFINITY | fraction << 29)
    wide = u64(i64(x) if T.is_signed else x)
    negative = (wide >= SIGN) & T.is_signed
    size = select(negative, -wide, wide)
    halved = select(size >= SIGN, size >> 1 | size & 1, size)
    return u64(negative) << 63 | _rounded(halved, i32(size >= SIGN) + WHOLE)


# For a device that lacks 64-bit integers too: the operations that lowering does not split itself.


@routine("soft_cast", "iu")
def _long_to_f32(x: Any) -> Any:
    """Converts the leading 32 bits. The last of them says whether any ones were shifted out."""
    size = u64(select(x < 0, -x, x))
    shift = 32 - leading_zeros(u32(size >> 32))
    top = u32(_right(size, shift)) | u32(u32(size) << 32 - shift != 0)
    return bitcast(f32, bitcast(u32, f32(top)) + (u32(shift) << 23) | u32(x < 0) << 31)


@routine("soft_truncate", "f")
def _f32_to_long(x: Any, R: DType) -> Any:
    bits = bitcast(u32, x)
    leading, power = u64(bits << 8 | 1 << 31) << 32, i32(bits >> 23 & 255) - 127
    size = select(power < 0, 0, _right(leading, 63 - power))
    return R(select(x < 0, -size, size))
