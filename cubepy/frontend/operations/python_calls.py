"""Runs plain Python at compile time, and refuses calls that would be wrong to make only once."""

from __future__ import annotations

import datetime
import functools
import inspect
import os
import random
import sys
from collections.abc import Callable, MutableMapping, MutableSequence, MutableSet
from types import BuiltinMethodType
from typing import Any

import numpy as np

from cubepy.frontend.core import hints, limits
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import DESCRIBING, fingerprint
from cubepy.frontend.core.values import (
    Generator,
    Iteration,
    Record,
    at_run_time,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import captured_tensors, iteration, own_arrays

# Methods that would change a comptime object once, at compile time, and not as the kernel runs.
_MUTATORS = frozenset(
    ["append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "add"]
    + ["discard", "update", "setdefault", "fill", "put", "resize", "appendleft", "popleft"]
    + ["rotate"]
)
_CONTAINERS = (MutableSequence, MutableMapping, MutableSet, np.ndarray)
_SOURCES_OF_CHANGE = ("random", "_random", "secrets", "uuid", "time", "numpy.random")

# These would see the compiler's variables, or wait for the user.
_INTROSPECTION = (eval, exec, globals, locals, input, setattr, delattr)


def as_argument(ctx: Context, value: Any) -> Any:
    """What Python is given for a value: a copy of a list or the like, and an iterator's items."""
    is_counted = isinstance(value, Iteration) and isinstance(value.count, int)
    if is_counted or isinstance(value, Generator):
        value = tuple(iteration.items_of(ctx, value, "an iterator"))
    return ctx.as_python(value)


def call_python(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]

    def run(values: list[Any]) -> Any:
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        changeable = {id(new) for old, new in zip(given, values, strict=True) if new is not old}
        return run_python(ctx, function, values[: len(args)], named, changeable)

    return own_arrays.by_numpy(ctx, run, given)


def run_python(
    ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any], changeable: set[int]
) -> Any:
    """Python's own result. `changeable` has the ids of the arrays that stand for the unit's own."""
    plain = functools.partial(as_argument, ctx)
    name = getattr(function, "__name__", describe(function))
    lists = [value for value in args if isinstance(value, Record)]
    args, kwargs = list(map(plain, args)), {key: plain(value) for key, value in kwargs.items()}
    for value in (*args, *kwargs.values()):
        if not is_comptime(value):
            raise ctx.error(
                f"`{name}` runs only at compile time, but is given {at_run_time(value)}",
                hints.for_changing(function)
                if _differs_each_time(function)
                else hints.for_call(function, name),
            )
        if isinstance(value, range) and function is not len:
            refuse_long_range(ctx, value)
    receiver = getattr(function, "__self__", None)
    if name in _MUTATORS and isinstance(receiver, _CONTAINERS):
        raise ctx.error(f"a kernel cannot change a comptime {describe(receiver)}")
    if _differs_each_time(function) and not ctx.in_comptime:
        raise ctx.error(
            f"`{name}` would run once, at compile time, and give every unit and launch one value",
            hints.for_changing(function),
        )
    if function is sys.exit or type(function).__name__ == "Quitter":  # `exit` and `quit`
        raise ctx.error("a kernel cannot exit the process", "`return` ends the unit")
    if any(function is f for f in _INTROSPECTION):
        raise ctx.error(f"{name}() is not supported in a kernel")
    given = [*args, *kwargs.values(), receiver]
    if name not in DESCRIBING and function is not getattr and not inspect.isfunction(function):
        captured_tensors.refuse_reading(ctx, *given)
    watched = [x for x in given if isinstance(x, np.ndarray) or (lists and isinstance(x, list))]
    watched = [x for x in watched if id(x) not in changeable]
    before = list(map(fingerprint, watched))
    for value in given:
        iteration.advance(ctx, value, to_end=False)
    ctx.python(ctx.guards.read_by_call, function, [*args, *kwargs.values()])
    is_once_meant = ctx.in_comptime or isinstance(function, BuiltinMethodType | np.ufunc)
    states = None if is_once_meant else _random_states(ctx)
    result = call_quietly(ctx, functools.partial(function, **kwargs), *args)
    if states and states != _random_states(ctx):
        raise ctx.error(
            f"`{name}` draws random numbers once, at compile time, for every unit and launch",
            hints.for_changing(random.random),
        )
    for value, was in zip(watched, before, strict=True):
        if fingerprint(value) != was:
            is_list = isinstance(value, list)
            raise ctx.error(
                f"`{name}` changes the {'list' if is_list else 'array'} that it is given",
                "do that in a @cube function" if is_list else "a comptime array is a constant",
            )
    return result


def _differs_each_time(function: Any) -> bool:
    """Whether it draws a random number or reads the clock."""
    receiver = getattr(function, "__self__", None)
    owner = function if receiver is None or inspect.ismodule(receiver) else type(receiver)
    module = ".".join(str(getattr(owner, "__module__", "")).split(".")[:2])
    if isinstance(receiver, type) and issubclass(receiver, datetime.date):
        return function.__name__ in ("now", "today", "utcnow")
    return module in _SOURCES_OF_CHANGE or function is os.urandom


def _random_states(ctx: Context) -> list[Any]:
    """The states of the random generators that the user's code can reach. Empty if it seeds one."""
    reached = ctx.guards.reached()
    if ctx.guards.is_named("seed"):
        return []
    states: list[Any] = [x.getstate() for x in reached if type(x) is random.Random]
    if any(x is random for x in reached):
        states.append(random.getstate())
    if module := sys.modules.get("numpy.random"):
        states += [x.bit_generator.state for x in reached if isinstance(x, module.Generator)]
        states += [x.get_state() for x in reached if isinstance(x, module.RandomState)]
        if ctx.guards.is_named("random") and any(x is np or x is module for x in reached):
            states.append(module.get_state())
    return list(map(fingerprint, states))


def call_quietly(ctx: Context, function: Callable[..., Any], *args: Any) -> Any:
    """Runs Python at compile time with NumPy's warnings off, as they are at run time."""
    if all(type(arg) is int for arg in args) and isinstance(function, BuiltinMethodType):
        return ctx.python(function, *args)
    with np.errstate(all="ignore"):
        return ctx.python(function, *args)


def refuse_long_range(ctx: Context, items: range) -> None:
    if items[limits.COMPTIME_RANGE :]:
        raise ctx.error(
            f"this range is past the limit of {limits.COMPTIME_RANGE} items for compile time",
            "walk it with a `for` loop",
        )
