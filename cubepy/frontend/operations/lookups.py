"""Looks up a run-time key among comptime ones: those of a dict, or the values of an enum."""

from __future__ import annotations

import ast
import bisect
import collections
import enum
import functools
from collections.abc import Mapping
from types import BuiltinMethodType
from typing import Any

from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Integer,
    RunTimeDict,
    Scalar,
    Variant,
    at_run_time,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import (
    attributes,
    calls,
    choices,
    formatting,
    operators,
    subscripts,
)
from cubepy.ir.nodes import FALSE, Value
from cubepy.ir.types import i64, scalar_type

_LONGEST_CHAIN = 8  # of comparisons; more integer keys than this are searched by halves


def as_spelled_in(container: Any, key: Any) -> Any:
    """The key as a dict has it: `f32` and `np.float32` are one type, with two hashes."""
    if isinstance(container, Mapping) and (dtype := scalar_type(key)):
        return next((known for known in container if scalar_type(known) is dtype), key)
    return key


def position(
    ctx: Context, mapping: Mapping[Any, Any], key: Any
) -> tuple[Value, Integer, list[Any]]:
    """Whether the key is in the mapping, and an index into the list of values. It is in bounds."""
    keys = [*mapping]
    is_integer = isinstance(key, Scalar) and key.kind.type.is_integer
    if is_integer and len(keys) > _LONGEST_CHAIN and all(map(_is_plain_integer, keys)):
        keys.sort()
        found, index = _among_sorted(ctx, [*map(int, keys)], key)
    else:
        found, index = FALSE, 0
        for n, known in enumerate(keys):
            is_it = choices.holds(ctx, key, functools.partial(_equals, ctx, known=known))
            found = ctx.b.op("or", found, is_it)
            index = Scalar(ctx.b.op("select", is_it, n, numbers.index_value(ctx, index)), True)
    return found, index, [attributes.capture(ctx, mapping[known]) for known in keys]


def _is_plain_integer(key: Any) -> bool:
    return type(number := numbers.as_number(key)) is int and i64.min < number < i64.max


def _equals(ctx: Context, key: Any, known: Any) -> Value:
    """As `==`, which a dict also answers for keys of different kinds."""
    if isinstance(key, tuple) != isinstance(known, tuple):
        return FALSE
    if isinstance(key, Scalar) and numbers.as_number(known) is None:
        return FALSE
    return operators.truth(ctx, operators.compare(ctx, ast.Eq(), key, known))


def _among_sorted(ctx: Context, keys: list[int], key: Scalar) -> tuple[Value, Integer]:
    wanted = numbers.integer(ctx, key, "a key")
    is_dense = keys[-1] - keys[0] == len(keys) - 1
    if is_dense:
        at = numbers.compute(ctx, "sub", numbers.compute(ctx, "max", wanted, keys[0]), keys[0])
    else:
        at = calls.call(ctx, bisect.bisect_left, [keys, wanted], {})
    at = numbers.compute(ctx, "max", numbers.compute(ctx, "min", at, len(keys) - 1), 0)
    there = numbers.compute(ctx, "add", at, keys[0]) if is_dense else subscripts.item(ctx, keys, at)
    return _equals(ctx, key, there), at


def require(ctx: Context, found: Value, key: Any, exception: type[Exception], message: str) -> None:
    """Faults unless the key was found. The message ends with it, if it is made of few numbers."""
    shown, bits = formatting.for_fault(ctx, key)
    text = message + (": " if shown else "")
    ctx.raise_unless(found, exception, text, *bits, shown=shown)


def value_at(ctx: Context, mapping: Mapping[Any, Any], key: Any) -> Any:
    """`mapping[key]`"""
    if isinstance(mapping, collections.Counter):
        return get(ctx, mapping, key, 0)
    if isinstance(mapping, collections.defaultdict) and mapping.default_factory:
        return get(ctx, mapping, key, calls.call(ctx, mapping.default_factory, [], {}))
    index, values = checked_position(ctx, mapping, key)
    return subscripts.item(ctx, values, index)


def checked_position(
    ctx: Context, mapping: Mapping[Any, Any], key: Any
) -> tuple[Integer, list[Any]]:
    if getattr(mapping, "default_factory", hasattr(mapping, "__missing__")):
        raise ctx.error(f"{describe(mapping)} has `__missing__`, so its keys must be comptime")
    if not mapping or (isinstance(key, Scalar) and all(isinstance(x, str) for x in mapping)):
        raise ctx.error(f"the dict has no such key as {at_run_time(key)}")
    found, index, values = position(ctx, mapping, key)
    require(ctx, found, key, KeyError, "the dict has no such key")
    return index, values


def is_get(function: Any) -> bool:
    """Whether it is the method `get` of a comptime dict."""
    is_method = isinstance(function, BuiltinMethodType) and function.__name__ == "get"
    return is_method and isinstance(function.__self__, Mapping)


@calls.takes_variants
def get(ctx: Context, mapping: Any, key: Any, default: Any = None, /) -> Any:
    items = mapping.items if isinstance(mapping, RunTimeDict) else mapping
    if is_comptime(known := ctx.as_python(key)):
        return ctx.python(items.get, as_spelled_in(items, known), default)
    found, index, values = position(ctx, items, key)
    return flow.choose(ctx, found, lambda: subscripts.item(ctx, values, index), lambda: default)


def contains(ctx: Context, mapping: Mapping[Any, Any], key: Any) -> Any:
    return choices.as_bool(position(ctx, mapping, key)[0] if mapping else FALSE)


def member_of(ctx: Context, cls: Any, value: Any) -> Any:
    """`Colour(value)`. An `IntEnum`'s member is a plain number at run time."""
    if issubclass(cls, enum.IntFlag):
        return numbers.integer(ctx, value, "a flag")
    if issubclass(cls, enum.Flag) or "_missing_" in vars(cls):
        raise ctx.error(f"{cls.__name__}() needs a comptime value", "use an IntFlag or an IntEnum")
    members = ctx.python(dict, [(member.value, member) for member in cls])
    if isinstance(value, Variant) and all(isinstance(x, cls) for x in value.options):
        return value
    found, index, values = position(ctx, members, value)
    require(ctx, found, value, ValueError, f"{cls.__name__} has no member with this value")
    if issubclass(cls, int):
        return numbers.integer(ctx, value, "the value")
    return subscripts.item(ctx, values, index)
