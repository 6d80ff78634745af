"""Attributes and subscripts, read and assigned."""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from cubepy.frontend import (
    calls,
    constants,
    cuda_builtins,
    declared,
    flow,
    iteration,
    loops,
    matrix_builtins,
    memory,
    methods,
    numbers,
    records,
    tile_builtins,
    tile_memory,
    tiles,
)
from cubepy.frontend.context import Context
from cubepy.frontend.values import (
    Keywords,
    Matrix,
    Method,
    Partition,
    Record,
    RunTime,
    Scalar,
    Tile,
    View,
    describe,
    is_comptime,
)
from cubepy.ir.nodes import FALSE
from cubepy.ir.types import DType, StructType, VectorType, i64
from cubepy.lang.cuda import ClusterPosition
from cubepy.lang.function import CubeFunction
from cubepy.lang.positions import Position
from cubepy.lang.structs import struct_info
from cubepy.lang.types import VectorOf

_LONGEST_PICK = 8


def from_outside(ctx: Context, value: Any) -> Any:
    """A Python object as a kernel sees it: positions and type variables have values here."""
    if isinstance(value, TypeVar):
        return ctx.frame.bound.get(value, value)
    if isinstance(value, Position) and ctx.partitions is not None:
        raise ctx.error(f"a tile kernel has no units, so no {value}", "use tile.index(axis)")
    if isinstance(value, ClusterPosition):
        return cuda_builtins.cluster_position(ctx, value.name)
    if not isinstance(value, Position):
        return value
    if value.kind == "dim":
        return ctx.grid.units if value.axis is None else ctx.grid.dim[value.axis]
    if value.kind in ("plane_dim", "plane", "lane"):
        return numbers.integer(ctx, Scalar(ctx.b.op("register", kind=value.kind)), value.name)
    return Scalar(ctx.b.position(ctx.grid, value.kind, value.axis), True)


def attribute(ctx: Context, holder: Any, name: str) -> Any:
    if isinstance(holder, View):
        found = _of_view(ctx, holder, name)
    elif isinstance(holder, Record):
        found = _of_record(ctx, holder, name)
    elif isinstance(holder, Scalar):
        found = holder.value.type if name == "dtype" else methods.find(holder, name)
    elif isinstance(holder, Tile):
        found = tile_builtins.attribute(ctx, holder, name)
    elif isinstance(holder, Matrix):
        found = matrix_builtins.attribute(ctx, holder, name)
    elif isinstance(holder, Partition):
        found = tile_memory.partition_attribute(holder, name)
    elif not is_comptime(holder):
        fields = getattr(holder, "_fields", ())  # of a named tuple
        found = holder[fields.index(name)] if name in fields else NotImplemented
    else:
        found = from_outside(ctx, constants.attribute(ctx, holder, name))
        if isinstance(found, MethodType) and isinstance(found.__func__, CubeFunction):
            return Method(found.__func__, found.__self__)
        if isinstance(found, MethodType) and (
            method := calls.method_of(
                holder if isinstance(holder, type) else type(holder), found.__func__
            )
        ):
            return Method(method, found.__self__)
        found = calls.method_of(holder, found) or found
    if found is NotImplemented:
        raise ctx.error(f"{describe(holder)} has no attribute `{name}` in a kernel")
    return found


def _of_view(ctx: Context, view: View, name: str) -> Any:
    match name:
        case "shape" | "strides":
            return getattr(view, name)
        case "ndim":
            return len(view.shape)
        case "size":
            return memory.size_of(ctx, view)
        case "T":
            return replace(view, shape=view.shape[::-1], strides=view.strides[::-1])
        case "vectorized":
            return Method(memory.vectorized, view, built_in=True)
        case "dtype" if isinstance(view.item, VectorType):
            return VectorOf(view.item.element, view.item.length)
        case "dtype":
            return view.item.cls if isinstance(view.item, StructType) else view.item
    return methods.find(view, name)


def _of_record(ctx: Context, record: Record, name: str) -> Any:
    if (index := records.field_index(record, name)) is not None:
        return flow.readable(ctx, ctx.fields(record)[index], name)
    if not struct_info(record.cls):
        if name == "dtype" and records.is_vector(record):
            elements = [numbers.number(ctx, x) for x in records.fields(ctx, record)]
            return numbers.promote(ctx, elements).type
        return methods.find(record, name)
    if (member := inspect.getattr_static(record.cls, name, NotImplemented)) is NotImplemented:
        return NotImplemented
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    method = (
        function if isinstance(function, CubeFunction) else calls.method_of(record.cls, function)
    )
    if method is None:
        return from_outside(ctx, constants.attribute(ctx, record.cls, name))
    if isinstance(member, property):
        return calls.call(ctx, method, [record], {})
    if isinstance(member, staticmethod):
        return method
    return Method(method, record.cls if isinstance(member, classmethod) else record)


def set_attribute(ctx: Context, holder: Any, name: str, value: Any) -> None:
    index = records.field_index(holder, name) if isinstance(holder, Record) else None
    if index is None:
        hint = "a kernel cannot change comptime objects" if is_comptime(holder) else ""
        raise ctx.error(f"cannot assign to the attribute `{name}` of {describe(holder)}", hint)
    if info := struct_info(holder.cls):
        if holder.cls.__dataclass_params__.frozen:
            raise ctx.error(f"cannot assign to `{name}`: {describe(holder)} is frozen")
        value = declared.conform(ctx, value, info.fields[name], dict(ctx.frame.bound), f"`{name}`")
    _set_member(ctx, holder, index, value)


def _set_member(ctx: Context, record: Record, index: int, value: Any) -> None:
    if records.is_vector(record):
        value = records.as_element(ctx, record, index, value)
    if record.home and not record.frozen:
        place, item, byte = record.home
        member, offset = memory.members(item)[index]
        memory.store(ctx, place, value, member, byte + offset)
        if not isinstance(member, DType):  # it is a copy now, whose changes go to memory too
            value = memory.load(ctx, place, member, byte + offset)
    records.set_field(ctx, record, index, value)


def item(ctx: Context, holder: Any, key: Any) -> Any:
    if isinstance(holder, Tile):
        return tiles.subscript(ctx, holder, key)
    if isinstance(holder, Keywords):
        return ctx.python(holder.items.__getitem__, ctx.comptime(key, "a key"))
    if not is_comptime(key) and (isinstance(holder, np.ndarray) or _is_long_table(holder)):
        holder = memory.table(ctx, holder)
    if isinstance(holder, View):
        found = memory.subscript(ctx, holder, key)
        return found if isinstance(found, View) else memory.load(ctx, found)
    if struct_info(holder.cls if isinstance(holder, Record) else type(holder)):
        return calls.call(ctx, attribute(ctx, holder, "__getitem__"), [key], {})
    if not isinstance(holder, RunTime) and is_comptime(known := ctx.as_python(key)):
        return from_outside(ctx, ctx.python(lambda: holder[known]))
    if not isinstance(holder, Record | tuple | list | range):
        when = "" if isinstance(holder, RunTime) else " at run time"
        raise ctx.error(f"{describe(holder)} cannot be indexed{when}")
    if isinstance(holder, Record) and type(key) is int and 0 <= key < len(holder.initial):
        return records.field(ctx, holder, key)
    items = iteration.items_of(ctx, holder, describe(holder))
    if isinstance(key, slice):
        chosen = ctx.python(items.__getitem__, _comptime_slice(ctx, key))
        if not isinstance(holder, Record):
            return tuple(chosen)
        return (
            records.make_vector(ctx, chosen)
            if records.is_vector(holder)
            else Record(list, (*chosen,))
        )
    if not isinstance(key, Scalar):
        return ctx.python(items.__getitem__, numbers.integer(ctx, key, "an index"))
    index, _ = memory.checked_index(ctx, key, len(items), describe(holder))
    if not items:
        raise ctx.error("an empty sequence cannot be indexed")
    return _pick(ctx, numbers.index_value(ctx, index), items, 0)


def _is_long_table(items: Any) -> bool:
    """A comptime sequence of ints or of floats, too long to pick from by comparisons."""
    if not isinstance(items, tuple | list) or len(items) <= _LONGEST_PICK:
        return False
    kinds = set(map(type, items))
    return kinds == {float} or (kinds == {int} and i64.min <= min(items) and max(items) <= i64.max)


def _comptime_slice(ctx: Context, key: slice) -> slice:
    return slice(*ctx.comptime((key.start, key.stop, key.step), "this slice"))


def _pick(ctx: Context, index: Any, items: list[Any], first: int) -> Any:
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return flow.choose(
        ctx,
        ctx.b.op("lt", index, first + half),
        lambda: _pick(ctx, index, items[:half], first),
        lambda: _pick(ctx, index, items[half:], first + half),
    )


def set_item(ctx: Context, holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, View):
        found = memory.subscript(ctx, holder, key)
        return (
            _fill(ctx, found, value) if isinstance(found, View) else memory.store(ctx, found, value)
        )
    if isinstance(holder, Record) and struct_info(holder.cls):
        calls.call(ctx, attribute(ctx, holder, "__setitem__"), [key, value], {})
        return None
    if not isinstance(holder, Record):
        hint = "pass it as an argument" if isinstance(holder, np.ndarray | list) else ""
        raise ctx.error(f"cannot assign to an item of {describe(holder)}", hint)
    count = len(holder.initial)
    if not isinstance(key, Scalar):
        index = numbers.integer(ctx, key, "an index")
        return _set_member(ctx, holder, ctx.python(range(count).__getitem__, index), value)
    at = numbers.index_value(ctx, memory.checked_index(ctx, key, count, describe(holder))[0])
    for n in range(count):
        flow.branch(ctx, ctx.b.op("eq", at, n), partial(_set_member, ctx, holder, n, value), list)
    return None


def _fill(ctx: Context, view: View, value: Any) -> None:
    """`x[a:b] = value`, where the value is one item for all, or has an item for each."""
    count = numbers.index_value(ctx, view.shape[0])
    if isinstance(value, np.ndarray):
        value = memory.table(ctx, value)
    many = isinstance(value, tuple) or (isinstance(value, Record) and not struct_info(value.cls))
    if isinstance(value, View) and len(value.shape) >= len(view.shape):
        if any(a.may_overlap(b) for a in view.buffers for b in value.buffers):
            raise ctx.error(
                "an array cannot be assigned to one that it may overlap", "copy the items in a loop"
            )
    elif (
        not many
        or len(view.shape) > 1
        or (records.is_vector(value) and isinstance(view.item, VectorType))
    ):
        return loops.loop(
            ctx, None, count, [], lambda n: set_item(ctx, view, Scalar(n, True), value)
        )
    items = iteration.iterate(ctx, value)
    same = ctx.b.op("eq", count, numbers.index_value(ctx, items.count))
    message = "the two sides of this assignment differ in length"
    if same is FALSE:
        raise ctx.error(message)
    ctx.check(same, "value", message)
    numbered = replace(items, item=lambda n: (n, items.item(n)))
    return loops.for_each(ctx, None, numbered, [], lambda pair: set_item(ctx, view, *pair))
