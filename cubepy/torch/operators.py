"""Gives torch an operator whose function serves both to run it and to find its shapes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.torch.calls import Running, Tracing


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
    return operator
