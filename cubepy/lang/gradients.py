"""Derivatives inside kernels."""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from cubepy.lang.intrinsics import kernel_only

T = TypeVar("T")


def stop_gradient(value: T) -> T:
    """`value`, as a constant: no gradient flows through it. On the host, a tensor is copied."""
    given: Any = value
    if isinstance(given, np.ndarray):
        given = contextvars.Context().run(given.copy, "K")  # so a tape takes it for an older array
    elif hasattr(given, "_as_constant"):
        given = given._as_constant()
    elif (torch := sys.modules.get("torch")) and torch.is_tensor(given):
        given = given.detach().clone()
    return cast(T, given)


def grad(function: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Callable[..., Any]:
    """In kernels: the gradient of a function that returns one float, in the form of its argument.

    `argnums` says which argument, or which several.
    """
    return functools.partial(derivative, ("grad", function, argnums))


def jacobian(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0
) -> Callable[..., Any]:
    """In kernels: the derivative of each number of the result by each number of the argument.

    For a vector of `m` that is a function of a vector of `n`, it is a matrix of `(m, n)`.
    """
    return functools.partial(derivative, ("jacobian", function, argnums))


@kernel_only
def derivative(which: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    """What `grad` and `jacobian` return, with its first argument bound."""
