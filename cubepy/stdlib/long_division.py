"""Division of u64s, from that of u32s. Nothing here loops."""

from __future__ import annotations

from typing import Any

from cubepy.ir.types import u32, u64
from cubepy.lang.intrinsics import leading_zeros, primitive
from cubepy.lang.maths import select
from cubepy.stdlib import helper, routine


@helper
def _left(x: Any, count: Any) -> Any:
    return primitive("shl", u64, x, u64(count))


@helper
def _half_digit(rest: Any, digit: Any, divisor: Any) -> Any:
    """Divides `rest << 16 | digit`. An estimate from the divisor's top half is up to 2 over."""
    q = rest // (divisor >> 16)
    taken, left = q * (divisor & 0xFFFF), rest - q * (divisor >> 16) << 16 | digit
    q -= select(taken > left, u32(1) + u32(taken - left > divisor), 0)
    return q, (rest << 16 | digit) - q * divisor


@helper
def _word_quotient(n: Any, divisor: Any) -> Any:
    """For a u32 `divisor` whose top bit is set, and a u64 `n` for which the quotient fits a u32."""
    high, rest = _half_digit(u32(n >> 32), u32(n) >> 16, divisor)
    return high << 16 | _half_digit(rest, u32(n) & 0xFFFF, divisor)[0]


@routine("floordiv", "u")
def _quotient(a: Any, b: Any) -> Any:
    """Schoolbook division, by the leading 32 bits of `b`."""
    if (a | b) >> 32 == 0:
        return u64(u32(a) // u32(b))
    zeros, is_word = u32(leading_zeros(b)), b >> 32 == 0
    high = u32(a >> 32) // u32(b)
    rest = a - (u64(high * u32(b)) << 32)
    q = _word_quotient(select(is_word, _left(rest, zeros - 32), a >> 1), u32(_left(b, zeros) >> 32))
    # The bits of a longer `b` that were left out can make the quotient 1 too large.
    least = u64(max(q >> (31 - zeros & 31), 1) - 1)
    whole = select(is_word, u64(high) << 32 | u64(q), least + u64(a - least * b >= b))
    return select(b == 0, 0, whole)


@routine("mod", "u")
def _remainder(a: Any, b: Any) -> Any:
    return select(b == 0, 0, a - _quotient(a, b) * b)
