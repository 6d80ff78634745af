"""The derivatives of the complex functions, in closed form.

Their code treats the two axes apart, for the signs of zeros, so its own slopes are wrong there.
The functions that have no rule here are made of those that do.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

from cubepy.frontend.builtins import complex_prelude as functions
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.lang.function import CubeFunction
from cubepy.lang.maths import select


def _holomorphic(function: CubeFunction, derivative: Callable[[Any], Any]) -> None:
    slope_at = as_kernel_code(derivative)

    @function.vjp
    def rule(cotangent: Any, z: Any) -> Any:
        slope = slope_at(z)
        is_unused = (cotangent == 0) & ~cmath.isfinite(slope)
        return cotangent * select(is_unused, 0j, slope).conjugate()


@as_kernel_code
def _root_of_one_plus(x: Any, y: Any) -> Any:
    """It keeps the sign of a zero `y`, and so the side of the branch cut."""
    return cmath.sqrt(complex(1 + x, y))


@as_kernel_code
def _roots(x: Any, y: Any) -> Any:
    """`sqrt(1 - z * z)`, for `z = x + y * 1j`."""
    return _root_of_one_plus(x, y) * _root_of_one_plus(-x, -y)


_holomorphic(functions.exp, lambda z: cmath.exp(z))
_holomorphic(functions.expm1, lambda z: cmath.exp(z))
_holomorphic(functions.log, lambda z: 1 / z)
_holomorphic(functions.log1p, lambda z: 1 / (1 + z))
_holomorphic(functions.sqrt, lambda z: 0.5 / cmath.sqrt(z))
_holomorphic(functions.sinh, lambda z: cmath.cosh(z))
_holomorphic(functions.cosh, lambda z: cmath.sinh(z))
_holomorphic(functions.tanh, lambda z: 1 - cmath.tanh(z) ** 2)
_holomorphic(functions.asinh, lambda z: 1 / _roots(z.imag, -z.real))
_holomorphic(functions.acos, lambda z: -1 / _roots(z.real, z.imag))
_holomorphic(functions.atanh, lambda z: 1 / (1 - z) / (1 + z))
_holomorphic(
    functions.acosh,
    lambda z: 1 / (cmath.sqrt(complex(z.real - 1, z.imag)) * _root_of_one_plus(z.real, z.imag)),
)


@functions.rect.vjp
def _rect(cotangent: Any, r: Any, phi: Any) -> Any:
    turned = cotangent * complex(math.cos(phi), -math.sin(phi))
    return turned.real, select((cotangent == 0) & ~math.isfinite(r), 0.0, r) * turned.imag
