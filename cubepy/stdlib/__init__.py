"""What stands in for an operation that a back end lacks, written in cubepy's own language."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from cubepy.ir.types import DType
from cubepy.lang.function import CubeFunction

_MODULES = ("integers", "floats")
_ROUTINES: dict[tuple[str, str], CubeFunction] = {}


def routine(name: str, kinds: str) -> Callable[[Any], Any]:
    """Registers a function for the operation `name` on operands of these kinds.

    After the operands it may take, by these names: `T`, their type; `R`, the result's; `target`;
    and `fast`, which is true under `fast_math`. All four are comptime.
    """

    def register(function: Any) -> CubeFunction:
        compiled = helper(function)
        _ROUTINES.update({(name, kind): compiled for kind in kinds})
        return compiled

    return register


def helper(function: Any) -> Any:
    """`@cube`, for the library's own use."""
    return CubeFunction(function)


def find_routine(name: str, dtype: DType) -> CubeFunction | None:
    for module in _MODULES:
        if (name, dtype.kind) in _ROUTINES:
            break
        importlib.import_module(f"{__name__}.{module}")
    return _ROUTINES.get((name, dtype.kind))
