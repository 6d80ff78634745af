"""Makes a function that launches kernels into a PyTorch operator.

`operators` registers it, `calls` runs it either for real or on fake tensors, and `backward` does
the same for its gradient. `autograd` records plain launches, outside any operator. Launches that
need no gradient use none of this: see `runtime/interop`.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cubepy.torch needs PyTorch: pip install torch", name="torch"
    ) from error

from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.torch.backward import register_backward
from cubepy.torch.derived_backward import DerivedOperator, derived_backward, save_arguments
from cubepy.torch.operators import define

__all__ = ["custom_op"]


def custom_op(
    name: str,
    function: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: Iterable[str] = (),
    device_types: str | Sequence[str] | None = None,
    backward: Callable[..., Any] | Literal["auto"] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Registers the decorated function as the operator `name`, such as `"mylib::blur"`.

    The function is annotated as for `torch.library.custom_op`. Its kernels may write only those
    arguments that `mutates_args` names. For the results' shapes, torch's compiler runs it with the
    launches left out. `backward`, which may launch kernels too, and `setup_context` are those of
    `torch.library.register_autograd`; by default the tensor arguments are saved. `backward="auto"`
    derives it from the function.
    """
    if not isinstance(name, str) or not re.fullmatch(r"(?a)(?!\d)\w+::(?!\d)\w+", name):
        raise ArgumentValueError(
            f'write @custom_op("namespace::name"), with a name of that form, not {name!r}'
        )
    if setup_context and not backward:
        raise ArgumentValueError(f"{name} has a setup_context, but no backward")
    if backward == "auto" and (setup_context or mutates_args):
        raise ArgumentValueError(
            f'with backward="auto", {name} can have no setup_context and no mutates_args'
        )
    functions = (setup_context,) if backward == "auto" else (backward, setup_context)
    if not all(given is None or callable(given) for given in functions):
        raise ArgumentTypeError(
            f'the backward and setup_context of {name} must be functions, or backward="auto"'
        )
    mutated = (mutates_args,) if isinstance(mutates_args, str) else tuple(mutates_args)

    def decorate(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        if not inspect.isfunction(function):
            raise ArgumentTypeError(
                f"custom_op needs a Python function that launches kernels, not {function!r}"
            )
        operator = define(name, function, mutated, device_types)
        operator.register_autograd = functools.partial(
            register_backward, name, operator.register_autograd
        )
        if backward == "auto":
            operator.__class__ = DerivedOperator
            derived = derived_backward(name, function)
            operator.register_autograd(derived, setup_context=save_arguments)
        elif backward:
            operator.register_autograd(backward, setup_context=setup_context)
        return operator

    return decorate if function is None else decorate(function)
