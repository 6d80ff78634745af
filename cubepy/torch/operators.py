"""Gives torch an operator whose function serves both to run it and to find its shapes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.runtime.interop.pytorch import has_tangent
from cubepy.torch.autograd import UnsupportedError
from cubepy.torch.calls import Running, Tracing


class Operator(torch.library.CustomOpDef):  # type: ignore[misc]
    """Refuses forward mode, in which torch would give an operator's results tangents of zero."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and forward_ad._current_level >= 0:
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            if any(map(has_tangent, tensors)):
                raise UnsupportedError(f"autograd has no forward mode for {self._qualname}")
        return self._opoverload(*args, **kwargs)


def define(
    name: str,
    function: Callable[..., Any],
    mutated: tuple[str, ...] = (),
    device_types: str | Sequence[str] | None = None,
) -> torch.library.CustomOpDef:
    try:
        schema = torch.library.infer_schema(function, mutates_args=mutated)
    except ValueError as error:
        raise ArgumentTypeError(f"cannot make the operator {name}: {error}") from None
    parameters = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(parameters, args, strict=False)) | kwargs if mutated else {}
        written = [named.get(key) for key in mutated]
        try:
            return Running(name, [*args, *kwargs.values()], written).call(function, args, kwargs)
        except ArgumentValueError as error:
            if "read-only" in str(error):
                error.add_note(f"hint: name in mutates_args each argument that {name} writes")
            raise

    def trace(*args: Any, **kwargs: Any) -> Any:
        return Tracing(name, [*args, *kwargs.values()]).call(function, args, kwargs)

    operator = torch.library.custom_op(
        name, run, mutates_args=mutated, device_types=device_types, schema=schema
    )
    operator.register_fake(trace)
    operator.__class__ = Operator
    return operator
