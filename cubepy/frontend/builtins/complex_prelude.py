"""The functions of `cmath`, and NumPy's on complex numbers, written as kernel code.

`complex_maths` converts the operands, and then inlines these. As in NumPy, the sign of a zero
chooses the side of a branch cut, and nothing raises. The inverse functions use the formulas of
Kahan's "Branch Cuts for Complex Elementary Functions". They choose with `select`, not with
branches, so that they also serve tiles.
"""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType
from cubepy.lang.maths import select


def _limits(dtype: DType) -> tuple[float, float, float]:
    """A float type's least normal number, its greatest, and its epsilon."""
    info = np.finfo(dtype.dtype)
    return float(info.tiny), float(info.max), float(info.eps)


@as_kernel_code
def _times_i(z: Any) -> Any:
    return complex(-z.imag, z.real)


@as_kernel_code
def _over_i(z: Any) -> Any:
    return complex(z.imag, -z.real)


@as_kernel_code
def _times(size: Any, factor: Any) -> Any:
    """A product that keeps a zero `factor` even if `size` is infinite."""
    return select(factor == 0, factor * math.copysign(1.0, size), size * factor)


@as_kernel_code
def _growth(x: Any) -> Any:
    """`x` less a step, and `e` to the step. Then `exp(x) * cos(y)` overflows only if it must."""
    step = math.floor(math.log(_limits(x.dtype)[1])) - 1
    is_large = abs(x) > step
    return select(is_large, x - math.copysign(step, x), x), is_large, math.exp(step)


@as_kernel_code
def _cosine(z: Any) -> Any:
    """Of the imaginary part. An infinite real part keeps the result infinite, whatever that is."""
    return select(math.isinf(z.real) & ~math.isfinite(z.imag), 1.0, math.cos(z.imag))


@as_kernel_code
def exp(z: Any) -> Any:
    reduced, is_large, boost = _growth(z.real)
    is_large = is_large & (z.real > 0)
    size, boost = math.exp(select(is_large, reduced, z.real)), select(is_large, boost, 1.0)
    sine = select((z.real == -math.inf) & ~math.isfinite(z.imag), 0.0, math.sin(z.imag))
    return complex(size * _cosine(z) * boost, _times(size, sine) * boost)


def exp2(z: Any) -> Any:
    return cmath.rect(np.exp2(z.real), z.imag * math.log(2))


@as_kernel_code
def expm1(z: Any) -> Any:
    half, whole = math.sin(z.imag / 2), cmath.exp(z)
    near_zero = math.expm1(z.real) * math.cos(z.imag) - 2 * half * half
    return complex(select(z.real < 1, near_zero, whole.real - 1), whole.imag)


@as_kernel_code
def rect(r: Any, phi: Any) -> Any:
    return complex(r * math.cos(phi), _times(r, math.sin(phi)))


@as_kernel_code
def log(z: Any) -> Any:
    tiny, most, eps = _limits(z.real.dtype)
    large, small = np.fmax(abs(z.real), abs(z.imag)), np.minimum(abs(z.real), abs(z.imag))
    scale = select(large > most / 2, 0.5, select(large < tiny / eps, eps**-2, 1.0))
    shift = select(large > most / 2, math.log(2), select(large < tiny / eps, math.log(eps**2), 0.0))
    size = math.hypot(z.real * scale, z.imag * scale)
    near_one = math.log1p((large - 1) * (large + 1) + small * small) / 2
    real = select((size > 0.71) & (size < 1.73), near_one, math.log(size) + shift)
    return complex(real, cmath.phase(z))


def log2(z: Any) -> Any:
    w = cmath.log(z)
    return complex(w.real / math.log(2), w.imag / math.log(2))


def log10(z: Any) -> Any:
    w = cmath.log(z)
    return complex(w.real / math.log(10), w.imag / math.log(10))


@as_kernel_code
def log1p(z: Any) -> Any:
    x, y = z.real, z.imag
    w = cmath.log(complex(1 + x, y))
    return complex(
        select(abs(x) + abs(y) < 0.5, math.log1p(x * (2 + x) + y * y) / 2, w.real), w.imag
    )


@as_kernel_code
def sqrt(z: Any) -> Any:
    tiny, most, eps = _limits(z.real.dtype)
    large = np.fmax(abs(z.real), abs(z.imag))
    scale = select(large > most / 4, 0.25, select(large < tiny / eps, eps**-2, 1.0))
    back = select(large > most / 4, 2.0, select(large < tiny / eps, eps, 1.0))
    x, y = abs(z.real) * scale, abs(z.imag) * scale
    root = math.sqrt((x + math.hypot(x, y)) / 2) * back
    other = select(root == 0, 0.0, abs(z.imag) / (2 * root))
    real, imag = select(z.real < 0, other, root), select(z.real < 0, root, other)
    is_infinite = math.isinf(z.imag)
    imag = math.copysign(select(is_infinite, math.inf, imag), z.imag)
    return complex(select(is_infinite, math.inf, real), imag)


@as_kernel_code
def sinh(z: Any) -> Any:
    x, is_large, boost = _growth(z.real)
    odd, even, boost = _hyperbolic(x, is_large, boost)
    return complex(_times(_cosine(z), odd) * boost, _times(even, math.sin(z.imag)) * boost)


@as_kernel_code
def cosh(z: Any) -> Any:
    x, is_large, boost = _growth(z.real)
    odd, even, boost = _hyperbolic(x, is_large, boost)
    sine = math.sin(z.imag)
    imag = select(odd == 0, _times(sine, odd), _times(odd, sine))
    return complex(even * _cosine(z) * boost, imag * boost)


@as_kernel_code
def _hyperbolic(x: Any, is_large: Any, boost: Any) -> Any:
    """`sinh` and `cosh` of what `_growth` was given, and the factor that both still lack."""
    half = math.exp(abs(x)) / 2
    odd = select(is_large, math.copysign(half, x), math.sinh(x))
    return odd, select(is_large, half, math.cosh(x)), select(is_large, boost, 1.0)


@as_kernel_code
def tanh(z: Any) -> Any:
    x, y = z.real, z.imag
    tangent, sine = math.tan(y), math.sinh(x)
    secant2 = 1 + tangent * tangent
    divisor = 1 + secant2 * sine * sine
    near = complex(_times(secant2 * math.cosh(x) / divisor, sine), _times(1 / divisor, tangent))
    imag = 4 * math.sin(y) * math.cos(y) * math.exp(-2 * abs(x))
    far = complex(math.copysign(1.0, x), select(math.isinf(x) & ~math.isfinite(y), 0.0, imag))
    is_far = (abs(x) > -math.log(_limits(x.dtype)[2]) / 2 + 1) & (math.isfinite(y) | math.isinf(x))
    return select(is_far, far, near)


def sin(z: Any) -> Any:
    return _over_i(cmath.sinh(_times_i(z)))


def cos(z: Any) -> Any:
    return cmath.cosh(_times_i(z))


def tan(z: Any) -> Any:
    return _over_i(cmath.tanh(_times_i(z)))


@as_kernel_code
def _is_far(z: Any) -> Any:
    """Whether 1 is lost beside `z * z`, so that an inverse function is a logarithm."""
    return np.fmax(abs(z.real), abs(z.imag)) > 1 / _limits(z.real.dtype)[2]


@as_kernel_code
def _log_of_twice(z: Any) -> Any:
    return math.log(math.hypot(z.real / 2, z.imag / 2)) + 2 * math.log(2)


@as_kernel_code
def asinh(z: Any) -> Any:
    x, y = z.real, z.imag
    a, b = cmath.sqrt(complex(1 + y, -x)), cmath.sqrt(complex(1 - y, x))
    real = math.asinh(a.real * b.imag - b.real * a.imag)
    near = complex(real, select(y == 0, y, math.atan2(y, a.real * b.real - a.imag * b.imag)))
    far = complex(math.copysign(_log_of_twice(z), x), math.atan2(y, abs(x)))
    return select(_is_far(z), far, near)


@as_kernel_code
def acosh(z: Any) -> Any:
    w = cmath.acos(z)
    return complex(abs(w.imag), math.copysign(w.real, z.imag))


@as_kernel_code
def acos(z: Any) -> Any:
    x, y = z.real, z.imag
    a, b = cmath.sqrt(complex(1 - x, -y)), cmath.sqrt(complex(1 + x, y))
    real = select(x == 0, math.pi / 2, 2 * math.atan2(a.real, b.real))
    near = complex(real, math.asinh(b.real * a.imag - b.imag * a.real))
    far = complex(math.atan2(abs(y), x), -math.copysign(_log_of_twice(z), y))
    return select(_is_far(z), far, near)


@as_kernel_code
def atanh(z: Any) -> Any:
    x, y = abs(z.real), abs(z.imag)
    gap = math.hypot(1 - x, y)
    # Near the pole at 1, the square of the gap would underflow.
    at_pole = (math.log(math.hypot(1 + x, y)) - math.log(gap)) / 2
    real = select(gap < 0.25, at_pole, math.log1p(4 * x / (gap * gap)) / 4)
    imag = math.atan2(2 * y, (1 - x) * (1 + x) - select(x == 1, 0.0, y * y)) / 2
    imag = select((x == 1) & (y > 0), math.atan2(2.0, -y) / 2, imag)
    size = math.hypot(x / 2, y / 2)
    is_far = _is_far(z) & (math.isinf(size) | ~math.isnan(size))
    real = select(is_far, select(math.isinf(size), 0.0, x / 4 / size / size), real)
    imag = select(is_far & ~math.isnan(y), math.pi / 2, imag)
    return complex(math.copysign(select(x == 0, x, real), z.real), math.copysign(imag, z.imag))


def asin(z: Any) -> Any:
    return _over_i(cmath.asinh(_times_i(z)))


def atan(z: Any) -> Any:
    return _over_i(cmath.atanh(_times_i(z)))


def sign(z: Any) -> Any:
    x, y = z.real, z.imag
    scale = select(np.fmax(abs(x), abs(y)) > 1, 0.25, 1 / _limits(x.dtype)[2])
    size = math.hypot(x * scale, y * scale)
    along_x, along_y = complex(math.copysign(1.0, x), 0), complex(0, math.copysign(1.0, y))
    result = select(size == 0, 0j, complex(x * scale / size, y * scale / size))
    return select(math.isinf(x) != math.isinf(y), select(math.isinf(x), along_x, along_y), result)


def isclose(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    finite = cmath.isfinite(a) & cmath.isfinite(b)
    return (a == b) | (finite & (abs(a - b) <= max(relative * max(abs(a), abs(b)), absolute)))


def isclose_to_second(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    return (a == b) | (cmath.isfinite(b) & (abs(a - b) <= absolute + relative * abs(b)))
