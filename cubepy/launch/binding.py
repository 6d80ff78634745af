"""Matches a call's arguments to a signature, as fast as Python itself does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubepy.errors import ArgumentTypeError

Bind = Callable[[Sequence[Any], Mapping[str, Any]], Sequence[Any]]


def binder(name: str, parameters: Sequence[inspect.Parameter], hint: str = "") -> Bind:
    """It gives a value for each parameter. `inspect` has checked that the names are identifiers."""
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
            raise ArgumentTypeError(str(error).replace("bind()", called, 1) + hint) from None
        return found

    return bind
