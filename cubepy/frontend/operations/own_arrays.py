"""A unit's own arrays: those that NumPy's functions make in a kernel, which it may change.

    f = np.zeros(3)         three constants, so NumPy itself computes `np.cos(f)` or `f + 1`
    f += d                  three registers

One that is large, or that run-time indexes reach, is a view of local memory: see `placement`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    INT,
    Kind,
    Record,
    Scalar,
    Unreadable,
    View,
    describe,
    is_comptime,
    is_host_vector,
    is_plain_tuple,
    make_tuple,
)
from cubepy.frontend.operations import array_parts, memory, records, subscripts
from cubepy.ir.types import f64, i64, scalar_type
from cubepy.lang.types import Vector

_MOVED = Unreadable("this array has another name, and is too large to index at run time by both")


def is_own(value: Any) -> bool:
    return isinstance(value, Record) and value.is_own


def made(ctx: Context, shape: tuple[int, ...], items: Sequence[Any]) -> Any:
    """A new array of these numbers, which have one type."""
    array = Record(Vector, tuple(items), shape=shape, is_own=True)
    return placed(ctx, records.within_limits(ctx, array))


def placed(ctx: Context, array: Record) -> Any:
    """Makes this line the array's site. If the site's arrays are in memory, it moves there."""
    array.sites = frozenset([ctx.b.location])
    if ctx.b.location not in ctx.placement.in_memory:
        return array
    items = records.fields(ctx, array)
    view = allocate(ctx, records.kind_of(ctx, array), array.shape)
    if is_comptime(tuple(items)) and len({repr(item) for item in items}) == 1:
        subscripts.set_item(ctx, view, ..., items[0])
    else:
        for at, item in zip(np.ndindex(array.shape), items, strict=True):
            subscripts.set_item(ctx, view, at, item)
    for n in range(len(items)):
        ctx.bind((array, n), _MOVED)
    return view


def allocate(ctx: Context, kind: Kind, shape: tuple[int, ...]) -> View:
    if ctx.partitions is not None:
        raise ctx.error("a tile kernel has no local memory for this array", "use a tile")
    view = memory.allocate(ctx, "local", kind.type, shape)
    if kind == INT:
        ctx.weak_tables.update(view.buffers)
    return view


def from_numpy(ctx: Context, value: Any, keeps_f64: bool = False) -> Any:
    """What a kernel gets for a value that Python computed: its arrays become the unit's own.

    An array of `float64` holds `float`s, unless `keeps_f64` says that the type was asked for.
    """
    if ctx.partitions is not None or ctx.in_comptime:
        return value
    if is_plain_tuple(value) and any(type(part) is np.ndarray for part in value):
        return make_tuple(type(value), (from_numpy(ctx, part, keeps_f64) for part in value))
    if keeps_f64 and type(value) is np.float64:
        return numbers.as_kind(ctx, float(value), Kind(f64))
    if (
        type(value) is not np.ndarray
        or not (value.ndim and value.size)
        or ctx.placement.site_of(value)
    ):
        return value
    if (dtype := scalar_type(value.dtype)) is None:
        return value
    if is_host_vector(value):
        items: list[Any] = list(value.flat)
        if keeps_f64 and dtype is f64:
            items = [numbers.as_kind(ctx, float(item), Kind(f64)) for item in items]
        return made(ctx, value.shape, items)
    if ctx.b.location not in ctx.placement.in_memory:
        value = value if value.base is None else value.copy()
        ctx.placement.large[id(value)] = value, ctx.b.location
        return value
    kind = INT if dtype is i64 else ctx.float if dtype is f64 and not keeps_f64 else Kind(dtype)
    view, first = allocate(ctx, kind, value.shape), value.flat[0]
    is_uniform = value.tobytes() == first.tobytes() * value.size
    subscripts.set_item(ctx, view, ..., first if is_uniform else value)
    return view


def named(ctx: Context, value: Any) -> Any:
    """What a variable gets when it is assigned `value`: of a global array, the unit's own copy."""
    if is_host_vector(value):
        return from_numpy(ctx, value)
    if not records.is_vector(value) or value.sites or value.part or value.selected_at:
        return value
    if value.is_own and not value.frozen:
        return placed(ctx, value)
    # A `Vector` of integers must stay one, since as an index it means something else.
    if not ctx.changes.is_from_outside(value):
        first = numbers.as_number(value.initial[0])
        if len(value.shape) > 1 or (
            first is not None and numbers.kind_of(ctx, first).type.is_float
        ):
            return placed(ctx, value)
    return value


def unchangeable(ctx: Context, array: np.ndarray[Any, Any]) -> CompileError:
    """The error for a change to a NumPy array. If the kernel made it, it will move to memory."""
    if site := ctx.placement.site_of(array):
        ctx.placement.needed.add(site)
    return ctx.error(
        f"a kernel cannot change a comptime {describe(array)}",
        "pass it as an argument, or change a copy, as in a = TABLE.copy()",
    )


def need_memory(ctx: Context, array: Record, what: str) -> CompileError:
    """The error for what registers cannot do. An array that has a site will move to memory."""
    ctx.placement.needed |= array.root.sites
    return ctx.error(
        f"{what} needs an array in memory, but this is {describe(array)} in registers",
        "make one with np.array(...), and then change it only in place",
    )


def _among(ctx: Context, values: Sequence[Any]) -> list[Record]:
    """The own arrays among these values, and in their tuples and lists."""
    found, pending = [], list(values)
    for value in pending:
        if isinstance(value, tuple):
            pending += value
        elif isinstance(value, Record) and value.cls is list:
            pending += ctx.fields(value, ctx.env)
        elif is_own(value):
            found.append(value)
    return found


def are_constant(ctx: Context, values: Sequence[Any]) -> bool:
    """Whether there are own arrays among these values, and NumPy could compute with them all."""
    if any(isinstance(value, Scalar | View) for value in values) or not _among(ctx, values):
        return False
    return is_comptime(ctx.as_python(tuple(values)))


def has_f64(ctx: Context, values: Sequence[Any]) -> bool:
    """Whether a call with these arguments asks for `f64`, which is not the same as `float`."""
    return any(scalar_type(value) is f64 for value in values) or any(
        isinstance(first := ctx.fields(array, ctx.env)[0], Scalar) and first.kind == Kind(f64)
        for array in _among(ctx, values)
    )


def by_numpy(ctx: Context, run: Callable[[list[Any]], Any], values: Sequence[Any]) -> Any:
    """`run(values)` in Python, with NumPy arrays for the own ones, whose elements are constants.

    A change that it makes reaches the own array, and a view that it returns is one of that array.
    """
    roots = {value.root: ctx.as_python(value.root) for value in values if is_own(value)}
    roots = {root: data for root, data in roots.items() if is_comptime(data)}
    before = {root: data.tobytes() for root, data in roots.items()}

    def lent(value: Any) -> Any:
        if not (is_own(value) and value.root in roots) or (value.part and value.part.offset):
            return value
        data, places = roots[value.root], array_parts.whole(value).places
        return _strided(data, int(places.flat[0]), places) if value.part else data

    def returned(value: Any) -> Any:
        if is_plain_tuple(value) and roots:
            return make_tuple(type(value), map(returned, value))
        if type(value) is list and any(type(part) is np.ndarray for part in value) and roots:
            return Record(list, tuple(map(returned, value)))
        for root, data in roots.items() if type(value) is np.ndarray and value.size else ():
            if value is data:
                return root
            if np.may_share_memory(value, data) and value.dtype == data.dtype:
                first = (value.ctypes.data - data.ctypes.data) // data.itemsize
                return array_parts.rearranged(ctx, root, lambda p: _strided(p, first, value))  # noqa: B023
            if np.may_share_memory(value, data):
                return as_alias(ctx, from_numpy(ctx, value.copy()), root)
        return from_numpy(ctx, value, keeps_f64)

    keeps_f64 = has_f64(ctx, values)
    result = run(list(map(lent, values)))
    for root, data in roots.items():
        if data.tobytes() != before[root]:
            array_parts.write(ctx, array_parts.whole(root), list(data.flat))
    return returned(result)


def as_alias(ctx: Context, copy: Any, of: Record) -> Any:
    """Notes that NumPy would give a view. A change to either then makes the other unreadable."""
    if records.is_vector(copy):
        ctx.aliases.share(copy, ctx.aliases.extents(of))
        ctx.aliases.has_parts = True
        if of.root.source:
            copy.frozen = f"it is a copy of part of an item of `{of.root.source[0].view.name}`"
    return copy


def _strided(data: np.ndarray[Any, Any], first: int, like: np.ndarray[Any, Any]) -> Any:
    """A view of `data` that starts at its element `first`, and steps as `like` does."""
    strides = [stride // like.itemsize * data.itemsize for stride in like.strides]
    view = np.ndarray(like.shape, data.dtype, data, first * data.itemsize, strides)
    view.flags.writeable = like.flags.writeable
    return view


def widened(ctx: Context, element: Any) -> Any:
    """An element in its array's type, for an update. As a literal it would adopt a narrow one."""
    if numbers.kind_of(ctx, numbers.number(ctx, element)) == ctx.float:
        return numbers.as_kind(ctx, numbers.number(ctx, element), Kind(ctx.float.type))
    return numbers.as_scalar(ctx, element)
