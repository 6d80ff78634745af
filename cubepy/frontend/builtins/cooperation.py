"""The built-ins by which units work together: memory, barriers, plane operations and atomics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import sizes
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Complex,
    Record,
    Scalar,
    View,
    describe,
    is_plain_tuple,
    make_tuple,
)
from cubepy.frontend.objects.plane_matrices import PlaneMatrix
from cubepy.frontend.operations import array_parts, atomics, elementwise, memory, operators, records
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import Value, const
from cubepy.ir.types import BOOL, DType, StructType, VectorType, i32, i64, u64
from cubepy.lang import intrinsics
from cubepy.lang.annotations import item_type

_WIDEST_PLANE = 64


def _define(name: str, lower: Any, *bound: Any) -> None:
    builtin(getattr(intrinsics, name), always=True)(functools.partial(lower, *bound))


def _allocate(space: str, ctx: Context, dtype: Any, shape: Any) -> View:
    if dtype is float or dtype is complex:
        dtype = numbers.kind_of(ctx, dtype()).type
    item = ctx.python(item_type, dtype, ctx.frame.bound)
    if item is None:
        raise ctx.error(f"{space}() needs a type first, such as f32, not {describe(dtype)}")
    what = f"the shape of {space} memory"
    shape = ctx.comptime(shape, what)
    lengths = [
        ctx.comptime_int(n, what) for n in (shape if isinstance(shape, tuple | list) else [shape])
    ]
    if not lengths or min(lengths) < 1:
        raise ctx.error(f"{what} must be positive, not {shape}")
    return memory.allocate(ctx, space, item, lengths)


def _barrier(scope: str, ctx: Context) -> None:
    ctx.b.emit("barrier", scope=scope)


for _name in ("shared", "local"):
    _define(_name, _allocate, _name)
for _name in ("cube", "plane", "storage"):
    _define(f"sync_{_name}", _barrier, _name)


@builtin(intrinsics.memory_fence, always=True)
def _memory_fence(ctx: Context) -> None:
    """Without fences it is a barrier, which lowering lifts out of the branches around it."""
    if ctx.partitions is not None:
        raise ctx.error("a tile kernel has no units, so no fences", "write a @cube kernel")
    ctx.b.emit("fence" if ctx.target.has("fence") else "barrier", scope="storage")


def _count_in_cube(ctx: Context, holds: Value) -> Value:
    """Every unit clears the counter, since any one of them may have returned."""
    b, first = ctx.b, const(i64, 0)
    if (key := "the barriers' counter") not in ctx.tables:
        (ctx.tables[key],) = memory.allocate(ctx, "shared", i32, [1]).buffers
    counter = memory.writable(ctx, ctx.tables[key])
    b.store(counter, first, const(i32, 0))
    _barrier("cube", ctx)
    b.atomic("add", counter, first, const(i32, 1), mask=holds)
    b.emit("barrier", scope="cube", shared_only=True)
    count = b.load(counter, i32, first)
    b.emit("barrier", scope="cube", shared_only=True)  # before the next call clears it
    return count


@builtin(intrinsics.sync_cube_count, always=True)
def _sync_cube_count(ctx: Context, condition: Any) -> Scalar:
    return Scalar(ctx.b.cast(_count_in_cube(ctx, operators.truth(ctx, condition)), i64), True)


@builtin(intrinsics.sync_cube_and, always=True)
def _sync_cube_and(ctx: Context, condition: Any) -> Scalar:
    fails = ctx.b.op("not", operators.truth(ctx, condition))
    return Scalar(ctx.b.op("eq", _count_in_cube(ctx, fails), 0))


@builtin(intrinsics.sync_cube_or, always=True)
def _sync_cube_or(ctx: Context, condition: Any) -> Scalar:
    return Scalar(ctx.b.op("ne", _count_in_cube(ctx, operators.truth(ctx, condition)), 0))


def _each_element(ctx: Context, function: Callable[[Any], Scalar], value: Any) -> Any:
    if isinstance(value, PlaneMatrix):
        raise ctx.error(
            "a plane operation cannot take a matrix, which the whole plane holds",
            "cmma.store it in shared memory, and read its items there",
        )

    def on_parts(x: numbers.Number) -> Scalar:
        is_complex = numbers.is_complex(x)
        return (
            Complex(*map(function, numbers.as_scalar(ctx, x).parts)) if is_complex else function(x)
        )

    return elementwise.apply(ctx, on_parts, [value])


def _across(name: str, attrs: dict[str, Any], ctx: Context, value: Any) -> Any:
    def on_number(x: Any) -> Scalar:
        x = numbers.as_kind(ctx, x, numbers.arithmetic_kind(ctx, [x]))
        return Scalar(ctx.b.emit(name, [x.value], [x.value.type], **attrs)[0], x.weak)

    def refuse_complex(x: numbers.Number) -> numbers.Number:
        if numbers.is_complex(x):
            raise ctx.error("a plane can sum complex numbers, but not multiply or order them")
        return x

    if attrs["kind"] != "add" and not isinstance(value, PlaneMatrix):
        elementwise.apply(ctx, refuse_complex, [value])
    return _each_element(ctx, on_number, value)


def _vote(kind: str, ctx: Context, condition: Any) -> Scalar:
    return Scalar(
        ctx.b.emit("plane_reduce", [operators.truth(ctx, condition)], [BOOL], kind=kind)[0]
    )


for _name, _kind in {"sum": "add", "prod": "mul", "min": "min", "max": "max"}.items():
    _define(f"plane_{_name}", _across, "plane_reduce", {"kind": _kind})
    for _form in ("inclusive", "exclusive") if _kind in ("add", "mul") else ():
        _attrs = {"kind": _kind, "inclusive": _form == "inclusive"}
        _define(f"plane_{_form}_{_name}", _across, "plane_scan", _attrs)
_define("plane_all", _vote, "and")
_define("plane_any", _vote, "or")


@builtin(intrinsics.plane_ballot, always=True)
def _ballot(ctx: Context, condition: Any) -> Scalar:
    return Scalar(ctx.b.emit("plane_ballot", [operators.truth(ctx, condition)], [u64])[0])


@builtin(intrinsics.plane_elect, always=True)
def _elect(ctx: Context) -> Scalar:
    lane = ctx.b.op("register", kind="lane")
    return Scalar(ctx.b.op("eq", lane, ctx.b.emit("plane_reduce", [lane], [i32], kind="min")[0]))


def _shuffle(ctx: Context, value: Any, by: Any, relation: str | None) -> Any:
    b = ctx.b
    own = b.cast(b.op("register", kind="lane"), i64)
    source = numbers.index_value(ctx, numbers.integer(ctx, by, "a lane"))
    source = b.op(relation, own, source) if relation else source
    # A cube's last plane ends where the cube does.
    width = b.cast(b.op("register", kind="plane_dim"), i64)
    if ctx.grid.units % _WIDEST_PLANE:
        before = b.op("mul", b.cast(b.op("register", kind="plane"), i64), width)
        width = b.op("min", width, b.op("sub", const(i64, ctx.grid.units), before))
    inside = b.op("and", b.op("le", 0, source), b.op("lt", source, width))
    lane = b.cast(b.op("select", inside, source, own), i32)

    def on_number(x: Any) -> Scalar:
        x = numbers.as_scalar(ctx, x)
        return Scalar(b.emit("plane_shuffle", [x.value, lane], [x.value.type])[0], x.weak)

    def moved(whole: Any) -> Any:
        if is_plain_tuple(whole):
            return make_tuple(type(whole), map(moved, whole))
        if isinstance(whole, Record):
            return Record(
                whole.cls, tuple(map(moved, records.fields(ctx, whole))), shape=whole.shape
            )
        return _each_element(ctx, on_number, whole)

    return moved(value)


@builtin(intrinsics.plane_shuffle, intrinsics.plane_broadcast, always=True)
def _shuffle_from(ctx: Context, value: Any, lane: Any) -> Any:
    return _shuffle(ctx, value, lane, None)


@builtin(intrinsics.plane_shuffle_xor, always=True)
def _shuffle_xor(ctx: Context, value: Any, mask: Any) -> Any:
    return _shuffle(ctx, value, mask, "xor")


def _shuffle_along(relation: str, ctx: Context, value: Any, delta: Any) -> Any:
    return _shuffle(ctx, value, delta, relation)


_define("plane_shuffle_up", _shuffle_along, "sub")
_define("plane_shuffle_down", _shuffle_along, "add")


def _elements_in_memory(ctx: Context, array: Record) -> View:
    """The memory that a vector or matrix was read from, as a view of numbers."""
    assert array.source
    place, item, byte = array.source
    size, view = item.element.itemsize, place.view
    position = ctx.b.op("select", place.mask, place.position, 0)
    unit = math.gcd(size, byte, *(view.unit or buffer.item.itemsize for buffer in view.buffers))
    view = memory.in_units(ctx, replace(view, offset=Scalar(position, True), strides=()), unit)
    strides = (item.columns * size // unit, size // unit)[-len(item.shape) :]
    offset = numbers.compute(ctx, "add", view.offset, byte // unit)
    return replace(
        view, item=item.element, offset=offset, shape=item.shape, strides=strides, unit=unit
    )


def _on_each(name: str, ctx: Context, part: View, values: tuple[Any, ...]) -> Record:
    """An atomic on each number of a small part of an array, such as a field that is a vector."""
    given = values[0].shape if values and records.is_vector(values[0]) else ()
    known = [sizes.expected(ctx, size) for size in part.shape]
    shape = given if None in known else tuple(size or 0 for size in known)
    if len(shape) != len(known) or not isinstance(part.item, DType) or name == "cas":
        raise ctx.error(f"atomic_{name}() needs an index for each axis", "pass a tuple of them")
    for size, wanted in zip(part.shape, shape, strict=True):
        same = ctx.b.op("eq", numbers.index_value(ctx, size), wanted)
        ctx.require(same, f"atomic_{name}() is given {wanted} numbers for a row of another length")
    records.check_size(ctx, shape)
    columns = [array_parts.broadcast(ctx, value, shape) for value in values]
    rows = zip(np.ndindex(shape), *columns, strict=True)
    return records.make_array(ctx, shape, [_atomic(name, ctx, part, *row) for row in rows])


def _atomic(name: str, ctx: Context, array: Any, index: Any, *values: Any) -> Any:
    if records.is_vector(array) and array.source:  # as in `atomic_add(bodies[i].force, 0, f)`
        array = _elements_in_memory(ctx, array)
    item = array.item if isinstance(array, View) else None
    dtype = item.element if isinstance(item, VectorType) and name != "cas" else item
    if not isinstance(dtype, DType) or dtype is BOOL:
        hint = f'name a field, as in atomic_{name}(x["mass"], ...)' * isinstance(item, StructType)
        raise ctx.error(
            f"atomic_{name}() needs an array of numbers first, not {describe(array)}", hint
        )
    atomics.check_type(ctx, name, dtype)
    place = memory.subscript(ctx, array, index)
    if isinstance(place, View):
        return _on_each(name, ctx, place, values)

    def update(element: int, *given: Any) -> Scalar:
        return atomics.emit(ctx, name, place, dtype, element * dtype.itemsize, given)

    if not isinstance(item, VectorType):
        return update(0, *values)
    return elementwise.apply(
        ctx, update, [records.make_array(ctx, item.shape, range(item.length), False), *values]
    )


def _update(name: str, ctx: Context, array: Any, index: Any, value: Any) -> Any:
    return _atomic(name, ctx, array, index, value)


for _name in atomics.UPDATES:
    _define(f"atomic_{_name}", _update, _name)


@builtin(intrinsics.atomic_load, always=True)
def _atomic_load(ctx: Context, array: Any, index: Any) -> Any:
    return _atomic("load", ctx, array, index)


@builtin(intrinsics.atomic_cas, always=True)
def _atomic_cas(ctx: Context, array: Any, index: Any, expected: Any, value: Any) -> Any:
    return _atomic("cas", ctx, array, index, expected, value)
