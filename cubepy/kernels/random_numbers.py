"""Random numbers that depend only on a seed and an index, with the same bits on every client.

The bits are Philox4x32-10's (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3").
They are turned into uniform or normal numbers in integer arithmetic, since `log` and `cos` differ
in their last bits between devices.
"""

from __future__ import annotations

import decimal
import functools
import math
import operator
from decimal import Decimal
from typing import Any

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    Array,
    Client,
    Comptime,
    F,
    Tensor,
    bitcast,
    cube,
    f32,
    f64,
    i32,
    i64,
    leading_zeros,
    mul_hi,
    select,
    u32,
    u64,
    unroll,
)
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import FLOATS, Call, as_dtype, as_shape, fraction_bits
from cubepy.support.arithmetic import ceil_div
from cubepy.support.untraced import untraced

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_RIGHT_ANGLE = "1.570796326794896619231321691639751442"


@cube
def _philox(counter: Any, key: Any) -> tuple[Any, ...]:
    (a, b, c, d), (low, high) = counter, key
    for _ in unroll(range(10)):
        first, second = u32(_MULTIPLIERS[0]), u32(_MULTIPLIERS[1])
        a, b, c, d = mul_hi(c, second) ^ b ^ low, c * second, mul_hi(a, first) ^ d ^ high, a * first
        low, high = low + _KEY_STEPS[0], high + _KEY_STEPS[1]
    return a, b, c, d


@cube
def _halves(n: Any) -> tuple[Any, Any]:
    if isinstance(n, int):
        return u32(n & 0xFFFFFFFF), u32(n >> 32 & 0xFFFFFFFF)
    return u32(n), u32(n >> 32)


def _words_in_block(dtype: Any) -> int:
    return 2 if as_dtype(dtype).itemsize == 8 else 4


@cube
def _words(block: Any, key: Any, dtype: Any) -> tuple[Any, ...]:
    a, b, c, d = _philox((*_halves(block), u32(0), u32(0)), key)
    if _words_in_block(dtype) == 4:
        return a, b, c, d
    return u64(b) << 32 | u64(a), u64(d) << 32 | u64(c)


def _float_type(dtype: Any) -> Any:
    if (found := as_dtype(dtype)) not in FLOATS:
        raise TypeError(f"random numbers are floats, not {found}")
    return found


def _precision(dtype: Any) -> int:
    """The bits of the significand."""
    return fraction_bits(dtype) + 1


@cube
def _uniform_pair(first: Any, second: Any, dtype: Any) -> list[Any]:
    bits, wide = _precision(as_dtype(dtype)), f64 if dtype.itemsize == 8 else f32
    dropped = 8 * first.dtype.itemsize - bits
    return [(word >> dropped).astype(wide) * 2.0**-bits for word in (first, second)]


@functools.cache
def _taylor_series(function: str, bits: int) -> tuple[int, ...]:
    """Coefficients for |t| <= 1/2, highest power first, in fixed point with two integer bits."""
    with decimal.localcontext(decimal.Context(prec=40)):
        middle, ln2 = Decimal("1.5"), Decimal(2).ln()
        if function == "log2":  # of 3/2 + t
            terms = [middle.ln() / ln2] + [-((-1 / middle) ** n) / n / ln2 for n in range(1, 40)]
        elif function == "root":  # of 2 ln 2 (3/2 + t)
            terms = [(2 * ln2 * middle).sqrt()]
            for n in range(1, 40):
                terms.append(terms[-1] * (middle - n) / n / middle)
        else:  # the cosine of (1/2 + t) right angles
            terms = [Decimal("0.5").sqrt()]
            for n in range(1, 40):
                terms.append(terms[-1] * Decimal(_RIGHT_ANGLE) / n * (-1) ** n)
        scaled = [round(term * 2 ** (bits - 2)) for term in terms]
    return tuple(term for n, term in enumerate(scaled) if abs(term) >> n)[::-1]


@cube
def _evaluated(function: str, fraction: Any) -> Any:
    """The series at t = fraction / 2**bits - 1/2, where `fraction` is an unsigned integer."""
    bits = 8 * fraction.dtype.itemsize
    t = bitcast(i64 if bits == 64 else i32, fraction ^ 1 << bits - 1)
    value = t.dtype(0)
    for term in _taylor_series(function, bits):
        value = mul_hi(value, t) + term
    return value


@cube
def _normal_pair(first: Any, second: Any, dtype: Any) -> list[Any]:
    """Box and Muller's method: the first word gives a radius, and the second an angle."""
    word, bits = first.dtype, 8 * first.dtype.itemsize
    wide, zeros = f64 if bits == 64 else f32, word(leading_zeros(first | 1))
    # -log2(first / 2**bits), in fixed point with seven integer bits; then its square root,
    # normalised as a mantissa `root` and a power of two `scale`.
    mantissa_log = word(np.maximum(_evaluated("log2", (first | 1) << zeros << 1), 0)) >> 5
    log = np.maximum((zeros + 1 << bits - 7) - np.minimum(mantissa_log, 1 << bits - 7), 1)
    zeros = word(leading_zeros(log))
    root = _evaluated("root", log << zeros << 1)
    root = select(zeros & 1 == 1, mul_hi(root, math.isqrt(1 << 2 * bits - 3)), root >> 1)
    scale = wide(word(1) << bits // 2 - (zeros >> 1)) * 2.0 ** (8 - bits - bits // 2)
    # The angle lies in the first quadrant, and two more bits give the signs.
    sides = [mul_hi(root, _evaluated("cos", angle)) for angle in (second << 2, ~(second << 2))]
    signed = [select(second >> bits - 1 - n & 1 == 1, -side, side) for n, side in enumerate(sides)]
    return [side.astype(wide) * scale for side in signed]


@cube
def _item_at(distribution: Any, index: Any, seed: Any, dtype: Any) -> Any:
    block, place = divmod(index, _words_in_block(dtype))
    words = _words(block, _halves(seed), dtype)
    pair = [
        select(place < 2, early, late) for early, late in zip(words[:2], words[-2:], strict=True)
    ]
    even, odd = distribution(pair[0], pair[1], dtype)
    return select(place & 1 == 0, even, odd).astype(dtype)


@cube
def random_uniform_at(index: Any, seed: Any, dtype: Any = f32) -> Any:
    """In a kernel: the item at `index` of `random_uniform(shape, seed, dtype)`, seen flat."""
    return _item_at(_uniform_pair, index, seed, _float_type(dtype))


@cube
def random_normal_at(index: Any, seed: Any, dtype: Any = f32) -> Any:
    """In a kernel: the item at `index` of `random_normal(shape, seed, dtype)`, seen flat."""
    return _item_at(_normal_pair, index, seed, _float_type(dtype))


@cube(launch_unchecked=True)
def _fill(out: Array[F], distribution: Comptime[Any], low: u32, high: u32) -> None:
    words = _words(ABSOLUTE_POS, (low, high), out.dtype)
    values = [
        v for n in range(0, len(words), 2) for v in distribution(*words[n : n + 2], out.dtype)
    ]
    first = ABSOLUTE_POS * len(values)
    if first + len(values) <= len(out):
        for n, value in enumerate(values):
            out[first + n] = value
    else:
        for n, value in enumerate(values):
            if first + n < len(out):
                out[first + n] = value


def _run(call: Call, distribution: Any, shape: Any, seed: Any, dtype: Any) -> Tensor[Any]:
    call.require("the numbers", dtype := as_dtype(dtype), FLOATS)
    try:
        seed = operator.index(seed)
    except TypeError:
        raise call.refuse(f"the seed must be an int, not {seed!r}", ArgumentTypeError) from None
    if not -(2**63) <= seed < 2**64:
        raise call.refuse(f"the seed must fit 64 bits, unlike {seed}")
    if (result := call.result(as_shape(shape), dtype)).size:
        blocks = ceil_div(result.size, _words_in_block(dtype))
        _fill.forall(blocks, checked=False)(
            result, distribution, seed % 2**32, (seed >> 32) % 2**32
        )
    return call.finish()


@untraced
def random_uniform(
    shape: Any, seed: int, dtype: Any = f32, client: Client | str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """Numbers spread evenly from 0 up to, but never, 1."""
    return _run(Call("random_uniform", out, client), _uniform_pair, shape, seed, dtype)


@untraced
def random_normal(
    shape: Any, seed: int, dtype: Any = f32, client: Client | str | None = None, *, out: Any = None
) -> Tensor[Any]:
    """Normal numbers with a mean of 0 and a variance of 1."""
    return _run(Call("random_normal", out, client), _normal_pair, shape, seed, dtype)
