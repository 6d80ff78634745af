"""Calls of Python functions that have no decorator.

Python runs one at compile time if it can. If it is given a run-time value, uses what only a kernel
has, or changes an object that the kernel made, then it is inlined as a `@cube` function is.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend import syntax
from cubepy.frontend.core import hints
from cubepy.frontend.core.checkpoints import Checkpoint
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.guards import MISSING, Guards, fingerprint
from cubepy.frontend.core.plain_classes import is_plain_class
from cubepy.frontend.core.values import (
    Generator,
    Iteration,
    RunTimeForm,
    at_run_time,
    class_of,
    is_comptime,
)
from cubepy.frontend.operations import decorators, inlining, iteration, own_arrays, python_calls
from cubepy.lang import positions
from cubepy.lang.function import bare_copy

_POSITIONS = [name for name, x in vars(positions).items() if isinstance(x, positions.Position)]
_SMALL_DICT = 256
_SHORT_LIST = 8  # a longer list of numbers is better kept as a constant table


def call(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`function` is one for which `decorators.plain_function` finds code."""
    plain = decorators.plain_function(function)
    assert plain is not None

    def inlined() -> Any:
        return inline(ctx, plain, args, kwargs)

    given = (*args, *kwargs.values())
    is_generator = inspect.isgeneratorfunction(plain)
    if is_generator and not is_comptime(given) and not ctx.in_comptime:
        return inlined()  # it may change its arguments long after the call
    if not (ctx.in_comptime or is_generator) and _is_for_its_effect(ctx, plain, given):
        if (result := changeable(ctx, inlined, MISSING)) is not MISSING:
            return result
    if (result := _run_by_python(ctx, function, args, kwargs)) is MISSING:
        return inlined()
    if is_generator and not any(isinstance(x, Iterator) for x in given):
        ctx.run_time_forms[id(result)] = RunTimeForm(result, inlined, False, False)
    return changeable(ctx, inlined, result) if _may_be_changed(ctx, result) else result


def inline(ctx: Context, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
    is_users, location = ctx.guards.is_users(function), ctx.b.location
    if (compiled := ctx.plain_functions.get(function)) is None:
        compiled = ctx.plain_functions[function] = bare_copy(function)
        compiled._is_plain = True
        ctx.guards.read_code(function)
    try:
        syntax.supply(function.__code__, syntax.syntax_of(compiled))
        return inlining.call_function(ctx, compiled, args, kwargs)
    except CompileError as error:
        given = [x for x in (*args, *kwargs.values()) if not is_comptime(x)]
        if error.location and not error.location.text and not error.location.caller:
            raise CompileError(error.message, location, error.hint) from None  # it has no source
        if is_users or not given:
            raise
        name = function.__name__
        message = f"`{name}` runs only at compile time, but is given {at_run_time(given[0])}"
        raise CompileError(message, location, hints.for_call(function, name)) from error


def changeable(ctx: Context, make: Callable[[], Any], otherwise: Any) -> Any:
    """What `make` lowers, which the kernel can change, if that is comptime; or else `otherwise`."""
    before = Checkpoint(ctx)
    if (made := before.attempt(make, MISSING)) is not MISSING and is_comptime(ctx.as_python(made)):
        return made
    before.restore()
    return otherwise


def _is_for_its_effect(ctx: Context, function: FunctionType, given: tuple[Any, ...]) -> bool:
    """Whether it prints or only raises, which each unit should do, and not the compiler."""
    if not is_comptime(given) or any(isinstance(x, Iterator) for x in given):
        return False
    if _reach(ctx, function, given).is_named("print"):
        return True
    steps = dis.get_instructions(function) if ctx.nesting else None
    return steps is not None and not any(step.opname.startswith("RETURN") for step in steps)


def _may_be_changed(ctx: Context, result: Any) -> bool:
    """Whether a helper's result is an object that a kernel may go on to change."""
    if isinstance(result, tuple):
        return any(_may_be_changed(ctx, item) for item in result)
    if ctx.in_comptime:
        return False
    return len(result) <= _SHORT_LIST if type(result) is list else is_plain_class(ctx, type(result))


def _run_by_python(ctx: Context, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The call's result at compile time, or MISSING if it must be inlined."""
    given = (*args, *kwargs.values())
    lazy = [x for x in given if isinstance(x, Generator | Iteration)]
    if not all(x in lazy or is_comptime(ctx.as_python(x)) for x in given if not is_comptime(x)):
        return MISSING
    if reads_positions(ctx, function, given):
        return MISSING
    before = Checkpoint(ctx) if lazy else None
    result, known = MISSING, []
    with contextlib.suppress(CompileError):
        known = [python_calls.as_argument(ctx, _unspent(x)) for x in given]
    if len(known) == len(given) and is_comptime((*known,)):
        copies = [copy for copy, x in zip(known, given, strict=True) if not is_comptime(x)]
        was = [_contents(ctx, copy) for copy in copies]
        named = dict(zip(kwargs, known[len(args) :], strict=True))
        is_once = ctx.in_comptime or not ctx.nesting
        state = {} if is_once else _numbers_held(ctx, [x for x in given if is_comptime(x)])
        try:
            result = python_calls.run_python(ctx, function, known[: len(args)], named, set())
        except CompileError as error:
            if not iteration.needs_kernel(error) and was == [_contents(ctx, x) for x in copies]:
                raise
        now = _numbers_held(ctx, [x for x in given if is_comptime(x)]) if state else {}
        if any(now.get(place) != number for place, number in state.items()):
            raise ctx.error(
                f"`{function.__name__}` changes a comptime object once, at compile time, "
                "and not each time that a unit gets here",
                "make the object in the kernel; or write comptime(...) around the call",
            )
        is_changed = was != [_contents(ctx, copy) for copy in copies]
        if is_changed or _shares(ctx, result, copies) or (copies and _may_hold_on(result)):
            result = MISSING
    if before and result is MISSING:
        before.restore()
    return own_arrays.from_numpy(ctx, result, own_arrays.has_f64(ctx, given))


def reads_positions(ctx: Context, function: Any, given: tuple[Any, ...]) -> bool:
    """Whether it could read a position. In Python, `UNIT_POS == 0` would just be false."""
    seen = _reach(ctx, function, given)
    reaches = any(isinstance(x, positions.Position) for x in seen.reached())
    return reaches or any(map(seen.is_named, _POSITIONS))


def _reach(ctx: Context, function: Any, given: tuple[Any, ...]) -> Guards:
    """All that the call could get at by name."""
    key = (function, *(x if inspect.isfunction(x) else class_of(x) for x in given))
    if key not in ctx.reach:
        ctx.reach[key] = ctx.python(Guards.reaching, function, *map(ctx.as_python, given))
    return ctx.reach[key]


def _unspent(value: Any) -> Any:
    """A copy of an iterator, so that walking it leaves the original for the inlined call."""
    return replace(value) if isinstance(value, Iteration) else value


def _objects_in(ctx: Context, value: Any) -> list[Any]:
    """The value, and all that it holds in containers and attributes."""
    found, seen = [value], {id(value)}
    for holder in found:
        parts: Any = holder.values() if isinstance(holder, dict) else ()
        if isinstance(holder, list | tuple):
            parts = holder
        elif is_plain_class(ctx, type(holder)):
            names = [*getattr(holder, "__dict__", ()), *ctx.instance_fields.get(type(holder), ())]
            parts = [getattr(holder, name, None) for name in names]
        found += [x for x in parts if id(x) not in seen or _is_immutable(ctx, x)]
        seen.update(map(id, parts))
    return found


def _is_immutable(ctx: Context, value: Any) -> bool:
    is_container = isinstance(value, list | dict | np.ndarray)
    return not (is_container or is_plain_class(ctx, type(value)))


def _numbers_held(ctx: Context, values: list[Any]) -> dict[Hashable, Hashable]:
    """The numbers in their attributes and small dicts, by place. A memo only adds to those."""
    found: dict[Hashable, Hashable] = {}
    for value in values:
        items = getattr(value, "__dict__", {}) if is_plain_class(ctx, type(value)) else value
        if isinstance(items, dict) and len(items) <= _SMALL_DICT:
            numbers = {k: x for k, x in items.items() if isinstance(x, int | float | np.number)}
            found |= {(id(value), key): fingerprint(x) for key, x in numbers.items()}
    return found


def _contents(ctx: Context, value: Any) -> list[Hashable]:
    return [fingerprint(x) for x in _objects_in(ctx, value)]


def _may_hold_on(result: Any) -> bool:
    """Whether it could keep an argument, to read or change it after the call."""
    parts = result if isinstance(result, tuple) else (result,)
    return any(isinstance(x, Iterator | FunctionType | MethodType | partial) for x in parts)


def _shares(ctx: Context, result: Any, copies: list[Any]) -> bool:
    """Whether the result holds one of the copies that Python was given for the kernel's objects."""
    own = [x for copy in copies for x in _objects_in(ctx, copy) if not _is_immutable(ctx, x)]
    held = _objects_in(ctx, result) if own else []
    if not set(map(id, own)).isdisjoint(map(id, held)):
        return True
    arrays, views = ([x for x in group if isinstance(x, np.ndarray)] for group in (own, held))
    return any(np.may_share_memory(array, view) for array in arrays for view in views)
