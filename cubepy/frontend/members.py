"""Attributes and subscripts, read and assigned."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from cubepy.frontend import (
    calls,
    constants,
    cuda_builtins,
    declared,
    decorators,
    flow,
    hints,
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
    Super,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
    is_host_vector,
    sort_of,
)
from cubepy.ir.nodes import Value
from cubepy.ir.types import DType, ItemType, StructType, VectorType, i64
from cubepy.lang.cuda import ClusterPosition
from cubepy.lang.function import CubeFunction
from cubepy.lang.positions import Position
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector, VectorOf

_LONGEST_PICK = 8
_UNEQUAL_SIDES = "the two sides of this assignment differ in length"


def from_outside(ctx: Context, value: Any) -> Any:
    """A Python object as a kernel sees it: positions and type variables have values here."""
    if isinstance(value, TypeVar):
        return ctx.frame.bound.get(value, value)
    if isinstance(value, Position) and ctx.partitions is not None:
        raise ctx.error(f"a tile kernel has no units, so no {value}", "use tile.index(axis)")
    if isinstance(value, ClusterPosition):
        return cuda_builtins.cluster_position(ctx, value.name)
    if isinstance(value, Iterator):
        iteration.note_made(ctx, value)
    if not isinstance(value, Position):
        return value
    if value.kind == "dim":
        return ctx.grid.units if value.axis is None else ctx.grid.dim[value.axis]
    if value.kind in ("plane_dim", "plane", "lane"):
        return numbers.integer(ctx, Scalar(ctx.b.op("register", kind=value.kind)), value.name)
    return Scalar(ctx.b.position(ctx.grid, value.kind, value.axis), True)


def _mangled(ctx: Context, name: str) -> str:
    """Inside a class, Python spells `__x` as `_Class__x`."""
    if not name.startswith("__") or name.endswith("__"):
        return name
    scopes = ctx.frame.function.__code__.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(scopes) if "<locals>" not in (a, b)]
    return f"_{classes[-1].lstrip('_')}{name}" if classes else name


def attribute(ctx: Context, holder: Any, name: str) -> Any:
    name = _mangled(ctx, name)
    if name == "mT" and isinstance(holder, View | Tile):
        found = methods.last_axes_swapped(ctx, holder)
    elif isinstance(holder, View):
        found = _of_view(ctx, holder, name)
    elif isinstance(holder, Record):
        found = _of_record(ctx, holder, name)
    elif isinstance(holder, Scalar):
        found = holder.value.type if name == "dtype" else methods.find(holder, name)
    elif isinstance(holder, Tile):
        if (found := tile_builtins.attribute(ctx, holder, name)) is NotImplemented:
            found = methods.find(holder, name)
    elif isinstance(holder, Matrix):
        found = matrix_builtins.attribute(ctx, holder, name)
    elif isinstance(holder, Partition):
        found = tile_memory.partition_attribute(holder, name)
    elif isinstance(holder, Keywords):
        found = methods.find(holder, name)
    elif isinstance(holder, Super):
        found = _of_class(ctx, holder.receiver, name, after=holder.cls)
    elif isinstance(holder, DType) and name == "type":  # as in `x.dtype.type(0)`
        found = holder
    elif name in ("x", "y", "z", "w") and is_host_vector(holder):
        found = _of_record(ctx, records.as_vector(ctx, holder), name)
    elif type(holder) is tuple and not is_comptime(holder):
        found = methods.find(holder, name)
    elif hasattr(holder, "_fields") and (own := _of_named_tuple(ctx, holder, name)) is not None:
        (found,) = own
    elif not is_comptime(holder):
        found = NotImplemented
    elif (hint := hints.for_attribute(holder, name)) and not hasattr(holder, name):
        raise ctx.error(f"{holder.__name__} has no `{name}`", hint)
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


def _of_named_tuple(ctx: Context, holder: Any, name: str) -> tuple[Any] | None:
    """A member that has to be compiled, if it is one."""
    if not isinstance(holder, tuple):
        return None
    if name == "_replace":
        return (Method(methods.replace_fields, holder, built_in=True),)
    if is_comptime(holder):
        return None
    if name in (fields := getattr(holder, "_fields", ())):
        return (holder[fields.index(name)],)
    return (fields,) if name == "_fields" else (_of_class(ctx, holder, name),)


def _of_view(ctx: Context, view: View, name: str) -> Any:
    match name:
        case "shape" | "strides":
            return getattr(view, name)
        case "ndim":
            return len(view.shape)
        case "size":
            return memory.size_of(ctx, view)
        case "itemsize":
            return view.item.itemsize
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
    return _of_class(ctx, record, name)


def _of_class(ctx: Context, receiver: Any, name: str, after: type | None = None) -> Any:
    """What a struct or named tuple gets from its class, or from the bases that follow `after`."""
    cls = receiver if isinstance(receiver, type) else class_of(receiver)
    bases = cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]
    if (owner := next((base for base in bases if name in vars(base)), None)) is None:
        return NotImplemented
    member = vars(owner)[name]
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    method = calls.method_of(cls, function) or decorators.own_method(cls, function)
    if method is None:
        if isinstance(member, cached_property) or (issubclass(cls, tuple) and callable(function)):
            return NotImplemented
        return from_outside(ctx, constants.attribute(ctx, owner if after else cls, name))
    if isinstance(member, property):
        return calls.call(ctx, method, [receiver], {})
    if isinstance(member, staticmethod):
        return method
    return Method(method, cls if isinstance(member, classmethod) else receiver)


def set_attribute(ctx: Context, holder: Any, name: str, value: Any) -> None:
    name = _mangled(ctx, name)
    index = records.field_index(holder, name) if isinstance(holder, Record) else None
    if index is None:
        member = inspect.getattr_static(cls := class_of(holder), name, None)
        if setter := calls.method_of(cls, getattr(member, "fset", None)):
            calls.call(ctx, setter, [holder, value], {})
            return
        hint = "a kernel cannot change comptime objects" if is_comptime(holder) else ""
        raise ctx.error(f"cannot assign to the attribute `{name}` of {describe(holder)}", hint)
    if info := struct_info(holder.cls):
        if holder.cls.__dataclass_params__.frozen:
            raise ctx.error(f"cannot assign to `{name}`: {describe(holder)} is frozen")
        if calls.method_of(holder.cls, holder.cls.__setattr__):
            raise ctx.error(
                f"cannot assign to `{name}`: {describe(holder)} has its own __setattr__"
            )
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
    if not is_comptime(key) and is_table(holder):
        holder = memory.table(ctx, list(holder) if isinstance(holder, bytes) else holder)
    if isinstance(holder, View):
        found = memory.subscript(ctx, holder, key)
        return found if isinstance(found, View) else memory.load(ctx, found)
    if struct_info(class_of(holder)):
        return calls.call(ctx, attribute(ctx, holder, "__getitem__"), [key], {})
    if not isinstance(holder, RunTime) and is_comptime(known := ctx.as_python(key)):
        return from_outside(ctx, ctx.python(lambda: holder[known]))
    if not isinstance(holder, Record | tuple | list | range):
        when = "" if isinstance(holder, RunTime) else " at run time"
        hint = "pass it as an argument" if hasattr(holder, "__dlpack__") else ""
        hint = "index a tuple or a NumPy array, or use `match`" if type(holder) is dict else hint
        raise ctx.error(f"{describe(holder)} cannot be indexed{when}", hint)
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
            _fill(ctx, found, value) if isinstance(found, View) else memory.store(ctx, found, value)
        )
    if isinstance(holder, Record) and struct_info(holder.cls):
        calls.call(ctx, attribute(ctx, holder, "__setitem__"), [key, value], {})
        return None
    if not isinstance(holder, Record):
        is_array = isinstance(holder, list) or hasattr(holder, "__dlpack__")
        hint = "pass it as an argument, or make it with local(T, shape)" if is_array else ""
        raise ctx.error(f"cannot assign to an item of {describe(holder)}", hint)
    count = len(holder.initial)
    if isinstance(key, slice):
        places = ctx.python(range(count).__getitem__, _comptime_slice(ctx, key))
        return _set_members(ctx, holder, places, value)
    if not isinstance(key, Scalar):
        index = numbers.integer(ctx, key, "an index")
        return _set_member(ctx, holder, ctx.python(range(count).__getitem__, index), value)
    at = numbers.index_value(ctx, memory.checked_index(ctx, key, count, sort_of(holder))[0])
    for n in range(count):
        flow.branch(ctx, ctx.b.op("eq", at, n), partial(_set_member, ctx, holder, n, value), list)
    return None


def _set_members(ctx: Context, record: Record, places: range, value: Any) -> None:
    spread = records.is_vector(record) and numbers.as_number(value) is not None
    parts = [value] * len(places) if spread else iteration.unpacked(ctx, value, len(places))
    if len(parts) != len(places):
        raise ctx.error(_UNEQUAL_SIDES)
    for index, part in zip(places, parts, strict=True):
        _set_member(ctx, record, index, part)


def _overlaps(ctx: Context, view: View, value: Any) -> bool:
    if isinstance(value, View):
        return any(a.may_overlap(b) for a in view.buffers for b in value.buffers)
    parts = ctx.fields(value) if isinstance(value, Record) else value
    return isinstance(parts, tuple | list) and any(_overlaps(ctx, view, x) for x in parts)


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


def _fill(ctx: Context, view: View, value: Any) -> None:
    """`x[a:b] = value`, where the value is one item for all, or has an item for each."""
    count = numbers.index_value(ctx, view.shape[0])
    if isinstance(value, np.ndarray):
        value = memory.table(ctx, value)
    if _overlaps(ctx, view, value):
        raise ctx.error(
            "an array cannot be assigned to one that it may overlap", "copy the items in a loop"
        )
    if _rank(ctx, value, view.item) < len(view.shape):
        return loops.loop(
            ctx, None, count, [], lambda n: set_item(ctx, view, Scalar(n, True), value)
        )
    items = iteration.iterate(ctx, value)
    same = ctx.b.op("eq", count, numbers.index_value(ctx, items.count))
    ctx.require(same, _UNEQUAL_SIDES)
    numbered = replace(items, item=lambda n: (n, items.item(n)))
    return loops.for_each(ctx, None, numbered, [], lambda pair: set_item(ctx, view, *pair))
