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


def _refuse_forward_mode(name: str, operator: torch.library.CustomOpDef) -> None:
    """torch would give the results tangents of zero. This is in its dispatcher, for `torch.ops`."""
    as_usual = torch._library.autograd.make_autograd_impl(operator._opoverload, operator)

    def with_autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            if any(has_tangent(x) for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
                raise UnsupportedError(f"autograd has no forward mode for {name}")
        return as_usual(keys, *args, **kwargs)

    for key in ("AutogradCPU", "AutogradCUDA"):
        operator._lib.impl(operator._name, with_autograd, key, with_keyset=True)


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
    _refuse_forward_mode(name, operator)
    return operator
