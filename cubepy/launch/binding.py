"""Matches a call's arguments to a signature, as fast as Python itself does."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from cubepy.errors import ArgumentTypeError, ArgumentValueError

Bind = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]
Function = TypeVar("Function", bound=Callable[..., Any])

# The options of Triton's and cuTile's launches.
_FOREIGN_OPTIONS = {
    **dict.fromkeys(
        ["num_warps", "num_ctas", "occupancy"],
        "leave it out: a tile kernel's units follow from its tiles' sizes, "
        "and a @cube kernel's are the dim of kernel[count, dim]",
    ),
    "num_stages": "leave it out: the compiler chooses how far ahead tiles are loaded",
    "grid": "write kernel[grid](...)",
    "stream": "write kernel.configure(..., stream=stream)(...)",
}


def _advice(keywords: Iterable[str]) -> str:
    found = next((_FOREIGN_OPTIONS[key] for key in sorted(keywords) if key in _FOREIGN_OPTIONS), "")
    return found and f"; {found}"


def advising(function: Function) -> Function:
    """Wraps a function so that an option of Triton's or cuTile's gets an error with advice."""
    own = inspect.signature(function).parameters.keys()

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if (unknown := kwargs.keys() - own) and (advice := _advice(unknown)):
            names = ", ".join(f"`{name}`" for name in sorted(unknown))
            raise ArgumentTypeError(f"{function.__name__}() does not take {names}{advice}")
        return function(*args, **kwargs)

    return cast(Function, checked)


def vector_check(name: str, length: int, is_flat: bool) -> str:
    """Source text that is true if the tensor `name` cannot be read as vectors of this length."""
    if not is_flat:
        return f"{name}._shape[-1] != {length}"
    # A last axis of 2 to 4 probably holds vectors of another length, which regrouping would mix.
    others = tuple(n for n in range(2, 5) if n % length)
    return f"{name}.size % {length} or {name}._shape[-1] in {others}" if others else "False"


def refuse_vectors(shape: tuple[int, ...], length: int, is_flat: bool, where: str) -> None:
    message = f"{where} holds vectors of {length}, but has shape {shape}"
    if is_flat and not math.prod(shape) % length:
        message += ": pass it with .reshape(-1) if its rows are meant to be regrouped"
    raise ArgumentValueError(message)


def binder(name: str, parameters: Sequence[inspect.Parameter], hint: str = "") -> Bind:
    """Generates a function that returns each parameter's value, in order, for a call's arguments.

    The names are safe to put in source text: `inspect` has checked that they are identifiers.
    """
    plain = [p.replace(default=p.empty, annotation=p.empty) for p in parameters]
    scope: dict[str, Any] = {}
    values = "".join(f"{p.name}, " for p in plain)
    exec(f"def bind{inspect.Signature(plain)}: return ({values})", scope)
    function, optional = scope["bind"], [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in optional if p.kind is not p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind is p.KEYWORD_ONLY}

    def bind(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        try:
            found: Sequence[Any] = function(*args, **kwargs)
        except TypeError as error:
            called = f"{name}({', '.join(p.name for p in plain)})"
            advice = _advice(kwargs.keys() - {p.name for p in plain}) or hint
            raise ArgumentTypeError(str(error).replace("bind()", called, 1) + advice) from None
        return found

    return bind
