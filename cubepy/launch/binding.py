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


def vector_check(name: str, item: tuple[int, ...], is_flat: bool) -> str:
    """Source text that is true if the tensor `name` cannot be read as items of this shape."""
    length, shape = math.prod(item), f"{name}._shape"
    if not is_flat and len(item) == 1:
        return f"{shape}[-1] != {length}"
    if not is_flat:
        is_padded = f" or {name}.size and {name}._strides[-2] != {item[1]}" * (item[0] > 1)
        return f"{shape}[-2:] != {item}{is_padded}"
    # A last axis of 2 to 4 probably holds vectors of another length, which regrouping would mix.
    others = tuple(n for n in range(2, 5) if n % length and n != item[-1])
    tests = [f"{name}.size % {length}"] * (length > 1)
    tests += [f"{shape} and {shape}[-1] in {others}"] * bool(others)
    if len(item) > 1:  # and three axes probably hold matrices
        tests.append(f"len({shape}) > 2 and {shape}[-2:] != {item} and {shape}[-1] != {length}")
    return " or ".join(tests) or "False"


def refuse_vectors(
    shape: tuple[int, ...], item: tuple[int, ...], is_flat: bool, where: str
) -> None:
    held = f"vectors of {item[0]}" if len(item) == 1 else f"matrices of {item[0]}x{item[1]}"
    message = f"{where} holds {held}, but has shape {shape}"
    if is_flat and not math.prod(shape) % math.prod(item):
        message += ": pass it with .reshape(-1) if its rows are meant to be regrouped"
    elif shape[-2:] == item:
        message = f"{where} holds {held}, so its last two axes must be contiguous"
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
