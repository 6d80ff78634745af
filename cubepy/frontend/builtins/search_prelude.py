"""Searches, interpolation, counting and rounding, written as kernel code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.lang.maths import fma

_LARGEST = 2**63 - 1
_FACTORIALS = [math.factorial(n) for n in range(21)]
_TENS = [10**n for n in range(19)]
_FLOAT_TENS = [float(10**n) for n in range(309)]


@as_kernel_code
def first_not(is_before: Any, low: Any, high: Any) -> Any:
    """The first index from `low` to `high` that fails the test, by halving."""
    if low < high:
        while low < high:
            middle = (low + high) >> 1
            if is_before(middle):
                low = middle + 1
            else:
                high = middle
    return low


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    if lo < 0:
        raise ValueError(f"lo must not be negative, but is {lo}")
    end = len(a) if hi is None else int(hi)
    return first_not(lambda n: (a[n] if key is None else key(a[n])) < x, int(lo), end)


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    if lo < 0:
        raise ValueError(f"lo must not be negative, but is {lo}")
    end = len(a) if hi is None else int(hi)
    return first_not(lambda n: not x < (a[n] if key is None else key(a[n])), int(lo), end)


@as_kernel_code
def _sorts_before(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))  # NaN comes last


@as_kernel_code
def searchsorted(a: Any, v: Any, is_left: Any, sorter: Any) -> Any:
    def is_before(n: Any) -> Any:
        item = a[n if sorter is None else sorter[n]]
        return _sorts_before(item, v) if is_left else not _sorts_before(v, item)

    return first_not(is_before, 0, len(a))


def digitize(x: Any, bins: Any, is_left: Any) -> Any:
    if len(bins) > 1 and bins[-1] < bins[0]:
        return len(bins) - searchsorted(bins[::-1], x, is_left, None)
    return searchsorted(bins, x, is_left, None)


def interp(x: Any, xp: Any, fp: Any, left: Any, right: Any) -> Any:
    count = len(xp)
    if count != len(fp) or count == 0:
        raise ValueError(f"interp() needs as many values as points: {len(fp)} and {count}")
    x = float(x)
    after = first_not(lambda n: xp[n] <= x, 0, count)
    if x != x and count > 1:
        return x
    if after == 0:
        return float(fp[0] if left is None or x != x else left)
    x0, y0 = float(xp[after - 1]), float(fp[after - 1])
    if after == count or x == x0:
        return y0 if right is None or x == x0 else float(right)
    x1, y1 = float(xp[after]), float(fp[after])
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    if y != y:  # beside an infinite value, NumPy tries from the other end
        y = y0 if y0 == y1 else slope * (x - x1) + y1
    return y


def polyval(p: Any, x: Any) -> Any:
    y = 0
    for coefficient in p:
        y = y * x + coefficient
    return y


def unravel_index(index: Any, shape: Any) -> Any:
    rest = int(index)
    places: Any = ()
    if rest < 0 or rest >= math.prod(shape):
        raise ValueError(f"index {rest} is out of bounds for a size of {math.prod(shape)}")
    for size in shape[:0:-1]:
        rest, places = rest // int(size), (rest % int(size), *places)
    return rest, *places


def ravel_multi_index(places: Any, shape: Any, mode: Any) -> Any:
    index = 0
    for given, size in zip(places, shape, strict=True):
        place = int(given)
        if mode != "raise":
            place = place % size if mode == "wrap" else min(max(place, 0), size - 1)
        elif place < 0 or place >= size:
            raise ValueError(f"index {place} is out of bounds for an axis of {size}")
        index = index * size + place
    return index


def factorial(n: Any) -> Any:
    if n < 0:
        raise ValueError(f"factorial() of the negative number {n}")
    if n >= len(_FACTORIALS):
        raise OverflowError(f"factorial({n}) does not fit in 64 bits")
    return _FACTORIALS[n]


def comb(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError(f"comb({n}, {k}) has a negative argument")
    result, fewer = int(k <= n), min(k, n - k)
    for i in range(1, fewer + 1):
        # This is `result * factor // i`, in an order that overflows only if that does.
        factor, whole = n - fewer + i, result // i
        result = whole * factor + result % i * factor // i if whole <= _LARGEST // factor else -1
        if result < 0:
            raise OverflowError(f"comb({n}, {k}) does not fit in 64 bits")
    return result


def perm(n: Any, k: Any) -> Any:
    if n < 0 or k < 0:
        raise ValueError(f"perm({n}, {k}) has a negative argument")
    result = int(k <= n)
    for i in range(k if k <= n else 0):
        if result > _LARGEST // (n - i):
            raise OverflowError(f"perm({n}, {k}) does not fit in 64 bits")
        result *= n - i
    return result


def round_integer(x: Any, digits: Any) -> Any:
    if digits >= 0:
        return x
    if digits <= -len(_TENS):
        return x - x
    step = _TENS[-digits]
    whole, rest = divmod(x if x.dtype.bits == 64 else int(x), step)
    return type(x)((whole + (2 * rest + whole % 2 > step)) * step)  # a tie goes to the even one


def round_float(x: Any, digits: Any, is_pythons: Any) -> Any:
    """NumPy rounds the scaled number. Python rounds the exact one, which differs at a tie."""
    scale = _FLOAT_TENS[min(abs(digits), len(_FLOAT_TENS) - 1)]
    scaled = x * scale if digits >= 0 else x / scale
    whole = np.rint(scaled)
    if is_pythons:
        error = fma(x, scale, -scaled) if digits >= 0 else fma(-scaled, scale, x)
        if error and scaled % 1 == 0.5:
            whole = np.ceil(scaled) if error > 0 else np.floor(scaled)
    result = whole / scale if digits >= 0 else whole * scale
    if is_pythons:
        return x if not abs(scaled) < 2.0**53 else whole if whole == 0 else result
    return result
