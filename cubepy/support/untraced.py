"""Keeps `torch.compile` out of cubepy's own code.

Where a compiled function calls cubepy, torch would go on to trace each frame that holds an array,
with stand-ins for NumPy and for addresses. That gives errors and wrong results.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_TRACER = "torch._dynamo"


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator: `torch.compiler.disable`, applied only once torch's tracer has been imported."""
    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _TRACER not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def is_traced() -> bool:
    """Whether torch is tracing the caller. It is cheaper than `untraced`, but is enough only in a
    frame that holds an array: torch skips other frames, and still traces what they call.
    """
    return _TRACER in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
