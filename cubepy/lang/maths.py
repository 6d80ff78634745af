"""The maths functions of kernels. On the host, and for comptime numbers, NumPy computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.ir import evaluators


def sqrt(x: Any) -> Any:
    """The square root."""
    return np.sqrt(x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / np.sqrt(x)


def exp(x: Any) -> Any:
    """`e ** x`."""
    return np.exp(x)


def exp2(x: Any) -> Any:
    """`2 ** x`."""
    return np.exp2(x)


def expm1(x: Any) -> Any:
    """`exp(x) - 1`, accurate near 0."""
    return np.expm1(x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return np.log(x)


def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return np.log2(x)


def log10(x: Any) -> Any:
    """The logarithm to base 10."""
    return np.log10(x)


def log1p(x: Any) -> Any:
    """`log(1 + x)`, accurate near 0."""
    return np.log1p(x)


def sin(x: Any) -> Any:
    """The sine of an angle in radians."""
    return np.sin(x)


def cos(x: Any) -> Any:
    """The cosine of an angle in radians."""
    return np.cos(x)


def tan(x: Any) -> Any:
    """The tangent of an angle in radians."""
    return np.tan(x)


def asin(x: Any) -> Any:
    """The inverse sine."""
    return np.arcsin(x)


def acos(x: Any) -> Any:
    """The inverse cosine."""
    return np.arccos(x)


def atan(x: Any) -> Any:
    """The inverse tangent."""
    return np.arctan(x)


def sinh(x: Any) -> Any:
    """The hyperbolic sine."""
    return np.sinh(x)


def cosh(x: Any) -> Any:
    """The hyperbolic cosine."""
    return np.cosh(x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return np.tanh(x)


def erf(x: Any) -> Any:
    """The error function."""
    return evaluators.erf(x)[()]


def floor(x: Any) -> Any:
    """The greatest whole float not above `x`."""
    return np.floor(x * 1.0)


def ceil(x: Any) -> Any:
    """The least whole float not below `x`."""
    return np.ceil(x * 1.0)


def trunc(x: Any) -> Any:
    """`x` without its fraction."""
    return np.trunc(x * 1.0)


def atan2(y: Any, x: Any) -> Any:
    """The angle of the point `(x, y)`."""
    return np.arctan2(y, x)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once where the device can."""
    return evaluators.fma(*np.array([a, b, c], np.result_type(a, b, c, 1.0)))[()]


def clamp(x: Any, low: Any, high: Any) -> Any:
    """`min(max(x, low), high)`, for integers too."""
    return np.minimum(np.maximum(x, low), high)


def fmin(a: Any, b: Any) -> Any:
    """The lesser; if one is NaN, the other."""
    return np.fmin(a, b)


def fmax(a: Any, b: Any) -> Any:
    """The greater; if one is NaN, the other."""
    return np.fmax(a, b)


def select(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with both computed and no branch."""
    return a if condition else b
