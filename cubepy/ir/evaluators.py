"""NumPy evaluators for the operations that no ufunc matches. Callers silence NumPy's warnings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.ir.types import BOOL, ML_DTYPES, DType, f64, scalar_type, wrap

Evaluator = Callable[..., Any]


def in_f64(function: Evaluator) -> Evaluator:
    return lambda *xs: np.asarray(function(*map(np.float64, xs))).astype(xs[0].dtype)


def _on_floats(function: Callable[[float], float], pole: Callable[[float], float]) -> Evaluator:
    def total(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return pole(x)

    return np.vectorize(total, otypes=[np.float64])


erf = np.vectorize(math.erf, otypes=[np.float64])
erfc = np.vectorize(math.erfc, otypes=[np.float64])
gamma = _on_floats(math.gamma, lambda x: math.copysign(math.inf, x) if x > -1 else math.nan)
lgamma = _on_floats(math.lgamma, lambda x: math.inf)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    (p, q), (r, s), (t, u) = (float(x).as_integer_ratio() for x in (a, b, c))
    total = p * r * u + t * q * s
    try:
        return total / (q * s * u) if total else a * b + c  # Python rounds this quotient correctly
    except OverflowError:
        return math.inf if total > 0 else -math.inf


_exact_fmas = np.frompyfunc(_exact_fma, 3, 1)


def fma(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float64:
        return np.asarray(_exact_fmas(a, b, c), np.float64)
    product, addend = np.float64(a) * np.float64(b), np.float64(c)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    return _round_to_odd(total, np.where(np.isfinite(total), error, 0)).astype(a.dtype)


def _round_to_odd(nearest: Any, error: Any) -> Any:
    """Sets the last bit of an inexact result, so that a second rounding gives the correct value."""
    nearest = np.asarray(nearest)
    even = (nearest.view(f"u{nearest.itemsize}") & 1) == 0
    towards = np.copysign(np.inf, error).astype(nearest.dtype)
    return np.where(even & (abs(error) > 0), np.nextafter(nearest, towards), nearest)


def cast(to: DType, x: Any) -> Any:
    x = np.asarray(x)
    source = scalar_type(x.dtype)
    assert source is not None
    if to is BOOL:
        return x != 0
    if source.is_float and to.is_integer:
        x = np.trunc(x.astype(np.float64))
        low, high = x <= to.min, x >= float(to.max)
        inside = np.where(low | high | np.isnan(x), 0, x).astype(to.dtype)
        return np.where(high, to(to.max), np.where(low, to(to.min), inside))
    if to.name in ML_DTYPES and source is f64:
        nearest = x.astype(np.float32)
        x = _round_to_odd(nearest, x - nearest)
    elif to.name in ML_DTYPES or source.name in ML_DTYPES:
        x = x.astype(np.float32)
    return x.astype(to.dtype)


def bitcast(to: DType, x: Any) -> Any:
    return np.asarray(x).view(to.dtype)


def shl(x: Any, count: Any) -> Any:
    return np.left_shift(x, count & (8 * x.itemsize - 1))


def shr(x: Any, count: Any) -> Any:
    return np.right_shift(x, count & (8 * x.itemsize - 1))


def _on_integers(function: Callable[..., int]) -> Evaluator:
    """Lifts a function of a type and Python integers to arrays. Its result wraps."""

    def evaluate(*xs: Any) -> Any:
        dtype = scalar_type(xs[0].dtype)
        assert dtype is not None
        each = np.frompyfunc(lambda *v: wrap(function(dtype, *map(int, v)), dtype), len(xs), 1)
        return np.asarray(each(*xs), dtype.dtype)

    return evaluate


def _digits(dtype: DType, x: int) -> str:
    return format(x % (1 << dtype.bits), f"0{dtype.bits}b")


def _power(dtype: DType, x: int, n: int) -> int:
    return pow(x, abs(n), 1 << dtype.bits) if n >= 0 or abs(x) == 1 else 0


ipow = _on_integers(_power)
count_ones = _on_integers(lambda t, x: _digits(t, x).count("1"))
leading_zeros = _on_integers(lambda t, x: t.bits - len(_digits(t, x).lstrip("0")))
trailing_zeros = _on_integers(lambda t, x: t.bits - len(_digits(t, x).rstrip("0")))
reverse_bits = _on_integers(lambda t, x: int(_digits(t, x)[::-1], 2))
mul_hi = _on_integers(lambda t, x, y: x * y >> t.bits)
saturating_add = _on_integers(lambda t, x, y: max(t.min, min(x + y, t.max)))
saturating_sub = _on_integers(lambda t, x, y: max(t.min, min(x - y, t.max)))
