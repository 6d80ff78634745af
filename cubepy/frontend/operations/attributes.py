"""Attributes, read and assigned."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from types import MethodType
from typing import Any, TypeVar

from cubepy.frontend.builtins import cmma, cuda
from cubepy.frontend.core import flow, hints, host_structs, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Keywords,
    Matrix,
    Method,
    Partition,
    Record,
    Scalar,
    Super,
    Tile,
    View,
    class_of,
    describe,
    is_comptime,
    is_host_vector,
)
from cubepy.frontend.objects import methods
from cubepy.frontend.operations import (
    calls,
    declared_types,
    decorators,
    iteration,
    memory,
    records,
    write_through,
)
from cubepy.frontend.tiles import accesses, constructors
from cubepy.ir.types import DType, StructType, VectorType
from cubepy.lang.cuda import ClusterPosition
from cubepy.lang.function import CubeFunction
from cubepy.lang.positions import Position
from cubepy.lang.structs import struct_info
from cubepy.lang.types import VectorOf


def from_outside(ctx: Context, value: Any) -> Any:
    """A Python object as a kernel sees it: positions and type variables have values here."""
    if isinstance(value, TypeVar):
        return ctx.frame.bound.get(value, value)
    if isinstance(value, Position) and ctx.partitions is not None:
        raise ctx.error(f"a tile kernel has no units, so no {value}", "use tile.index(axis)")
    if isinstance(value, ClusterPosition):
        return cuda.cluster_position(ctx, value.name)
    if isinstance(value, Iterator):
        iteration.note_made(ctx, value)
    if not isinstance(value, Position):
        return ctx.guards.read_operators(value)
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
        if (found := constructors.attribute(ctx, holder, name)) is NotImplemented:
            found = methods.find(holder, name)
    elif isinstance(holder, Matrix):
        found = cmma.attribute(ctx, holder, name)
    elif isinstance(holder, Partition):
        found = accesses.partition_attribute(holder, name)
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
    elif type(holder) is int and not hasattr(holder, name):
        found = NotImplemented
    else:
        found = from_outside(ctx, host_structs.attribute(ctx, holder, name))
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
        hint = hints.for_method(holder, name) or hints.for_axes(holder, ctx.b.location)
        raise ctx.error(f"{describe(holder)} has no attribute `{name}` in a kernel", hint)
    if isinstance(found, Method) and found.built_in and not found.name:
        found.name = name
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
        binding = ctx.read((record, index))
        return flow.readable(ctx, binding.value if binding else record.initial[index], name)
    if not struct_info(record.cls):
        if name == "dtype" and records.is_vector(record):
            elements = [numbers.number(ctx, x) for x in records.fields(ctx, record)]
            return numbers.promote(ctx, elements).type
        return methods.find(record, name)
    kernel = ctx.changes.kernel
    if record.home and kernel and ctx.guards.is_redefined(kernel.__globals__, record.cls):
        raise ctx.error(
            f"{describe(record)} has been defined again since the kernel was, "
            f"so this would be the old `{name}`",
            "define the kernel again too",
        )
    return _of_class(ctx, record, name)


def _of_class(ctx: Context, receiver: Any, name: str, after: type | None = None) -> Any:
    """What a struct or named tuple gets from its class, or from the bases that follow `after`."""
    cls = receiver if isinstance(receiver, type) else class_of(receiver)
    bases = cls.__mro__[cls.__mro__.index(after) + 1 if after else 0 :]
    if (owner := next((base for base in bases if name in vars(base)), None)) is None:
        return NotImplemented
    member = vars(owner)[name]
    ctx.guards.read_member(owner if after else cls, name)
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    method = calls.method_of(cls, function) or decorators.own_method(cls, function)
    if method is None:
        if isinstance(member, cached_property) or (issubclass(cls, tuple) and callable(function)):
            return NotImplemented
        return from_outside(ctx, host_structs.attribute(ctx, owner if after else cls, name))
    if isinstance(member, property):
        return calls.call(ctx, method, [receiver], {})
    if isinstance(member, staticmethod):
        return method
    return Method(method, cls if isinstance(member, classmethod) else receiver)


def set_attribute(ctx: Context, holder: Any, name: str, value: Any) -> None:
    name = _mangled(ctx, name)
    index = records.field_index(holder, name) if isinstance(holder, Record) else None
    if index is None:
        member = ctx.guards.read_member(cls := class_of(holder), name)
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
        typed = declared_types.conform(
            ctx, value, info.fields[name], dict(ctx.frame.bound), f"`{name}`"
        )
        value = ctx.aliases.view(typed, value)
    set_member(ctx, holder, index, value)


def set_member(ctx: Context, record: Record, index: int, value: Any) -> None:
    if records.is_vector(record):
        value = records.as_element(ctx, record, index, value)
    if record.home and not record.frozen:
        place, item, byte = record.home
        member, offset = memory.members(item)[index]
        memory.store(ctx, place, value, member, byte + offset, through=record)
        write_through.after_change(ctx, record, index)
        if not isinstance(member, DType):  # it is a copy now, whose changes go to memory too
            value = memory.load(ctx, place, member, byte + offset)
    records.set_field(ctx, record, index, value)
