"""Software routines, written in cubepy's own language, for operations that a back end lacks.

Lowering inlines them. `coefficients` and `gamma_zeros` are generated tables.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from cubepy.ir.types import DType
from cubepy.lang.function import CubeFunction

# A module is imported only when one of its operations is met. `floats` has the rest.
_FAMILIES = {
    "exponentials": "exp exp2 expm1 sinh cosh tanh",
    "logarithms": "log log2 log10 log1p asinh acosh atanh",
    "powers": "pow",
    "roots": "sqrt rsqrt cbrt hypot",
    "division": "div reciprocal fmod mod floordiv",
    "trigonometry": "sin cos tan",
    "angles": "asin acos atan atan2",
    "error_function": "erf erfc",
    "gamma": "gamma lgamma",
}
_FLOAT_MODULES = {name: module for module, names in _FAMILIES.items() for name in names.split()}
_ROUTINES: dict[tuple[str, str], CubeFunction] = {}


def routine(name: str, kinds: str) -> Callable[[Any], Any]:
    """Registers a function for the operation `name` on operands of these kinds.

    After the operands it may take, by these names: `T`, their type; `R`, the result's; `target`;
    and `fast`, which is true under `fast_math`. All four are comptime.
    """

    def register(function: Any) -> Any:
        compiled = helper(function)
        _ROUTINES.update({(name, kind): compiled for kind in kinds})
        return compiled

    return register


def helper(function: Any) -> Any:
    """`@cube`, for the library's own use."""
    compiled = CubeFunction(function)
    compiled._is_trusted = True
    return compiled


def find_routine(name: str, dtype: DType) -> CubeFunction | None:
    module = _FLOAT_MODULES.get(name, "floats") if dtype.is_float else "integers"
    if dtype.kind == "u" and name in ("floordiv", "mod"):
        module = "long_division"
    module = "doubles" if name.startswith("soft_") else module
    importlib.import_module(f"{__name__}.{module}")
    return _ROUTINES.get((name, dtype.kind))
