"""Subscripts, read and assigned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubepy.frontend.core import flow, hints, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Keywords,
    Record,
    RunTime,
    Scalar,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
    sort_of,
)
from cubepy.frontend.operations import (
    attributes,
    calls,
    captured_tensors,
    iteration,
    memory,
    records,
)
from cubepy.frontend.tiles import accesses, shaping
from cubepy.ir.nodes import Value
from cubepy.ir.types import ItemType, VectorType, i64
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector

_LONGEST_PICK = 8
_UNEQUAL_SIDES = "the two sides of this assignment differ in length"


def item(ctx: Context, holder: Any, key: Any) -> Any:
    if isinstance(holder, Tile):
        return shaping.subscript(ctx, holder, key)
    if isinstance(holder, Keywords):
        return ctx.python(holder.items.__getitem__, ctx.comptime(key, "a key"))
    keys = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Tile) for part in keys) and (table := accesses.as_table(ctx, holder)):
        return accesses.looked_up(ctx, table, keys)
    if not is_comptime(key) and is_table(holder):
        holder = memory.table(ctx, list(holder) if isinstance(holder, bytes) else holder)
    if isinstance(holder, View):
        found = memory.subscript(ctx, holder, key)
        return found if isinstance(found, View) else memory.load(ctx, found)
    if struct_info(class_of(holder)):
        return calls.call(ctx, attributes.attribute(ctx, holder, "__getitem__"), [key], {})
    if numbers.as_number(holder) is not None and (hint := hints.for_axes(holder, ctx.b.location)):
        raise ctx.error(f"{describe(holder)} cannot be indexed", hint)
    if not isinstance(holder, RunTime) and is_comptime(known := ctx.as_python(key)):
        captured_tensors.refuse_reading(ctx, holder, known)
        return attributes.from_outside(ctx, ctx.python(lambda: holder[known]))
    if not isinstance(holder, Record | tuple | list | range):
        when = "" if isinstance(holder, RunTime) else " at run time"
        hint = "pass it as an argument" if hasattr(holder, "__dlpack__") else ""
        hint = "index a tuple or a NumPy array, or use `match`" if type(holder) is dict else hint
        raise ctx.error(
            f"{describe(holder)} cannot be indexed{when}", hints.for_tiles(holder) or hint
        )
    if isinstance(holder, Record) and type(key) is int and 0 <= key < len(holder.initial):
        return records.field(ctx, holder, key)
    if isinstance(holder, Record) and holder.cls is Vector and isinstance(key, slice):
        return records.vector_slice(ctx, holder, _comptime_slice(ctx, key))
    items = iteration.items_of(ctx, holder, describe(holder))
    if isinstance(key, slice):
        chosen = tuple(ctx.python(items.__getitem__, _comptime_slice(ctx, key)))
        return Record(list, chosen) if isinstance(holder, Record) else chosen
    if not isinstance(key, Scalar):
        return ctx.python(items.__getitem__, numbers.integer(ctx, key, "an index"))
    index, _ = memory.checked_index(ctx, key, len(items), sort_of(holder))
    if not items:
        raise ctx.error("an empty sequence cannot be indexed")
    return pick(ctx, numbers.index_value(ctx, index), items, lambda picked: picked)


def is_table(items: Any) -> bool:
    """Comptime numbers that a run-time index reads from memory, not by comparisons."""
    if not isinstance(items, tuple | list):
        return isinstance(items, np.ndarray | bytes)
    if len(items) <= _LONGEST_PICK and not (items and type(items[0]) is list):
        return False
    while all(type(row) is list and len(row) == len(items[0]) > 0 for row in items):
        items = [x for row in items for x in row]
    return all(type(x) is float or (type(x) is int and i64.min <= x <= i64.max) for x in items)


def _comptime_slice(ctx: Context, key: slice) -> slice:
    return slice(*ctx.comptime((key.start, key.stop, key.step), "this slice"))


def pick(
    ctx: Context, index: Value, items: list[Any], use: Callable[[Any], Any], first: int = 0
) -> Any:
    """`use(items[index])`, under a branch for each item."""
    if len(items) == 1:
        return use(items[0])
    half = len(items) // 2
    return flow.choose(
        ctx,
        ctx.b.op("lt", index, first + half),
        lambda: pick(ctx, index, items[:half], use, first),
        lambda: pick(ctx, index, items[half:], use, first + half),
    )


def set_item(ctx: Context, holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, View):
        found = memory.subscript(ctx, holder, key)
        return (
            fill(ctx, found, value) if isinstance(found, View) else memory.store(ctx, found, value)
        )
    if isinstance(holder, Record) and struct_info(holder.cls):
        calls.call(ctx, attributes.attribute(ctx, holder, "__setitem__"), [key, value], {})
        return None
    if not isinstance(holder, Record):
        is_array = isinstance(holder, list) or hasattr(holder, "__dlpack__")
        hint = "pass it as an argument, or make it with local(T, shape)" if is_array else ""
        raise ctx.error(
            f"cannot assign to an item of {describe(holder)}", hints.for_tiles(holder) or hint
        )
    count = len(holder.initial)
    if isinstance(key, slice):
        places = ctx.python(range(count).__getitem__, _comptime_slice(ctx, key))
        return _set_members(ctx, holder, places, value)
    if not isinstance(key, Scalar):
        index = numbers.integer(ctx, key, "an index")
        return attributes.set_member(
            ctx, holder, ctx.python(range(count).__getitem__, index), value
        )
    at = numbers.index_value(ctx, memory.checked_index(ctx, key, count, sort_of(holder))[0])
    for n in range(count):
        flow.branch(
            ctx, ctx.b.op("eq", at, n), partial(attributes.set_member, ctx, holder, n, value), list
        )
    return None


def _set_members(ctx: Context, record: Record, places: range, value: Any) -> None:
    spread = records.is_vector(record) and numbers.as_number(value) is not None
    parts = [value] * len(places) if spread else iteration.unpacked(ctx, value, len(places))
    if len(parts) != len(places):
        raise ctx.error(_UNEQUAL_SIDES)
    for index, part in zip(places, parts, strict=True):
        attributes.set_member(ctx, record, index, part)


def _overlaps(ctx: Context, view: View, value: Any) -> bool:
    if isinstance(value, View):
        return any(a.may_overlap(b) for a in view.buffers for b in value.buffers)
    parts = ctx.fields(value) if isinstance(value, Record) else value
    return isinstance(parts, tuple | list) and any(_overlaps(ctx, view, x) for x in parts)


def _read_first(ctx: Context, value: Any) -> Any:
    """The items of the arrays in a value, so that storing one cannot change another."""
    if isinstance(value, View):
        size = memory.size_of(ctx, value)
        if not isinstance(size, int) or size > limits.OVERLAPPING_ITEMS:
            raise ctx.error(
                "an array cannot be assigned to one that it may overlap", "copy the items in a loop"
            )
    elif not (isinstance(value, tuple) or class_of(value) is list):
        return value
    return tuple(_read_first(ctx, x) for x in iteration.items_of(ctx, value, "an array"))


def _rank(ctx: Context, value: Any, item: ItemType) -> int:
    """How many axes a value has, whose items are to be stored as these."""
    if isinstance(value, View):
        return len(value.shape)
    if class_of(value) not in (list, Vector) and not isinstance(value, tuple | range):
        return 0
    parts = records.fields(ctx, value) if isinstance(value, Record) else value
    if isinstance(item, VectorType) and records.is_vector(value):
        return 0
    return 1 + (_rank(ctx, parts[0], item) if parts else 0)


def fill(
    ctx: Context, view: View, value: Any, put: Callable[[Context, View, Any, Any], None] = set_item
) -> None:
    """`x[a:b] = value`, where the value is one item for all, or has an item for each."""
    count = numbers.index_value(ctx, view.shape[0])
    if isinstance(value, np.ndarray):
        value = memory.table(ctx, value)
    if _overlaps(ctx, view, value):
        value = _read_first(ctx, value)
    if _rank(ctx, value, view.item) < len(view.shape):
        return loops.loop(ctx, None, count, [], lambda n: put(ctx, view, Scalar(n, True), value))
    items = iteration.iterate(ctx, value)
    same = ctx.b.op("eq", count, numbers.index_value(ctx, items.count))
    ctx.require(same, _UNEQUAL_SIDES)
    numbered = replace(items, item=lambda n: (n, items.item(n)))
    return loops.for_each(ctx, None, numbered, [], lambda pair: put(ctx, view, *pair))
