"""Turns whatever can stand for an array into an `Expression`, and applies functions to those."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from cubepy.errors import CompileError
from cubepy.frontend.array_expressions import sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Link,
    broadcast,
    follow,
    in_scratch,
    item_at,
    kind_of,
    make,
    marker,
    require_same,
    shown,
    straight,
    stretched,
)
from cubepy.frontend.core import hints, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Record, View, class_of, describe
from cubepy.frontend.operations import memory, records, subscripts
from cubepy.ir.nodes import TRUE, Value
from cubepy.ir.ops import Effect, effects
from cubepy.ir.types import VectorType


def is_lazy(value: Any) -> bool:
    return isinstance(value, View | Expression)


def is_array(value: Any) -> bool:
    """Whether NumPy would take it for an array, and not for one item."""
    is_sequence = isinstance(value, tuple | range) or class_of(value) is list
    return (
        is_lazy(value) or is_sequence or isinstance(value, np.ndarray) or records.is_vector(value)
    )


def of(ctx: Context, value: Any, promoted: bool = True) -> Expression:
    """What NumPy's `asarray` gives. Without `promoted`, a list's numbers keep their own types."""
    if isinstance(value, Expression):
        return used(ctx, value)
    if isinstance(value, View):
        return _of_view(ctx, value)
    if isinstance(value, range):
        return counting(ctx, value.start, value.step, len(value))
    if isinstance(value, np.ndarray):
        return _of_table(ctx, value)
    if records.is_vector(value):
        return _of_items(ctx, value.shape, records.fields(ctx, value))
    if not is_array(value):
        return constant(ctx, (), value)
    items = records.fields(ctx, value) if isinstance(value, Record) else list(value)
    if any(map(is_array, items)):
        return _stacked(ctx, [of(ctx, item, promoted) for item in items], promoted)
    if promoted and items:
        found = [numbers.number(ctx, item) for item in records.joined(ctx, items)]
        kind = numbers.promote(ctx, found)
        items = [numbers.as_kind(ctx, item, kind) for item in found]
    return _of_items(ctx, (len(items),), items)


def needs_memory(ctx: Context, array: Expression, why: str) -> CompileError:
    """The error for what only an array in memory can do. The next lowering will try a copy."""
    ctx.placement.needed.update(filter(None, [array.site]))
    limit = f"A kernel makes a copy only of a new array of at most {limits.COPIED_ITEMS} items"
    return ctx.error(why, f"store it in an array first. {limit}")


def used(ctx: Context, array: Expression) -> Expression:
    """Notes that the kernel's code reads the expression here, for `staleness`."""
    if ctx.b.recalled(("in scope", array.made.result)) is None:
        why = f"this array expression was made at {array.made.location}, inside a branch or loop"
        raise needs_memory(ctx, array, why)
    ctx.arrays.uses.append((marker(ctx), array))
    return array


def as_numbers(ctx: Context, view: View) -> View:
    """A view of vectors or matrices as NumPy sees it, with axes for those of an item."""
    if not isinstance(item := view.item, VectorType):
        return view
    view = memory.in_units(ctx, view, item.element.itemsize)
    strides = (math.prod(item.shape[axis + 1 :]) for axis in range(len(item.shape)))
    shape = (*view.shape, *item.shape)
    return replace(view, item=item.element, shape=shape, strides=(*view.strides, *strides))


def plain_view(ctx: Context, view: View) -> tuple[View, Value]:
    """A view of numbers or structs that has the shape it usually has, and the mask for using it."""
    view = as_numbers(ctx, view)
    found, mask = sizes.unguarded(ctx, [view.offset, *view.shape])
    offset, *shape = (sizes.usual(ctx, size) for size in found)
    return replace(view, offset=offset, shape=(*shape,)), mask


def place_of(ctx: Context, view: View, index: Index, mask: Value) -> memory.Place:
    at = numbers.index_value(ctx, sizes.usual(ctx, view.offset))
    for position, stride in zip(index, view.strides, strict=True):
        at = ctx.b.op("add", at, sizes.op(ctx, "mul", position, stride))
    return memory.Place(view, at, mask)


def _of_view(ctx: Context, given: View) -> Expression:
    view, mask = plain_view(ctx, given)

    def load(index: Index, mask: Value) -> Any:
        return memory.load(ctx, place_of(ctx, view, index, mask))

    sample, _ = in_scratch(ctx, lambda: load((0,) * len(view.shape), TRUE))
    unrolls = tuple(range(len(given.shape), len(view.shape)))
    return make(ctx, view.shape, load, sample, mask=mask, view=view, unrolls=unrolls)


def _of_table(ctx: Context, data: np.ndarray[Any, Any]) -> Expression:
    data = data.copy()

    def item(index: Index, mask: Value) -> Any:
        if all(isinstance(at, int) for at in index):
            return data[cast(tuple[int, ...], index)] if data.size else data.dtype.type(0)
        return memory.load(ctx, place_of(ctx, memory.table(ctx, data), index, mask))

    is_short = data.size <= 16
    sample = numbers.as_scalar(ctx, ctx.python(data.dtype.type, 0))
    return make(ctx, data.shape, item, sample, unrolls=tuple(range(data.ndim * is_short)))


def _chosen(ctx: Context, at: Integer, options: Sequence[Any], use: Callable[[Any], Any]) -> Any:
    if isinstance(at, int):
        return use(options[at])
    return subscripts.pick(ctx, at.value, list(options), use)


def _of_items(ctx: Context, shape: Sequence[int], items: Sequence[Any]) -> Expression:
    """An array that is in registers, in row-major order."""

    def item(index: Index, mask: Value) -> Any:
        flat: Integer = 0
        for at, size in zip(index, shape, strict=True):
            flat = sizes.compute(ctx, "add", sizes.op(ctx, "mul", flat, size), at)
        return _chosen(ctx, flat, items, lambda x: x) if math.prod(shape) else 0

    sample = records.as_typed(ctx, items[0]) if items else 0.0
    return make(ctx, shape, item, sample, unrolls=tuple(range(len(shape))))


def _stacked(ctx: Context, rows: Sequence[Expression], promoted: bool) -> Expression:
    message, masks = "the items of this sequence differ in shape", []
    shape = max((row.shape for row in rows), key=lambda x: sum(type(n) is int for n in x))
    for row in rows:
        if len(row.shape) != len(shape):
            raise ctx.error(message)
        pairs = zip(row.shape, shape, strict=True)
        masks += [require_same(ctx, a, b, row.windows, message) for a, b in pairs]
    kind = numbers.promote(ctx, [numbers.number(ctx, x.sample) for x in rows]) if promoted else None

    def converted(x: Any) -> Any:
        return x if kind is None else numbers.as_kind(ctx, numbers.number(ctx, x), kind)

    def item(index: Index, mask: Value) -> Any:
        return _chosen(
            ctx, index[0], rows, lambda row: converted(item_at(ctx, row, index[1:], mask))
        )

    links = [Link(row, straight(len(shape), 1)) for row in rows]
    sample, _ = in_scratch(ctx, lambda: converted(rows[0].sample))
    return make(ctx, (len(rows), *shape), item, sample, links, ctx.b.all(masks), unrolls=(0,))


def constant(ctx: Context, shape: Sequence[Integer], value: Any, mask: Value = TRUE) -> Expression:
    return make(ctx, shape, lambda index, mask: value, value, mask=mask)


def counting(ctx: Context, start: Integer, step: Integer, count: Integer) -> Expression:
    """`np.arange` of integers."""

    def item(index: Index, mask: Value) -> Integer:
        return sizes.compute(ctx, "add", start, sizes.op(ctx, "mul", index[0], step))

    return make(ctx, (count,), item, numbers.as_scalar(ctx, 0))


def mapped(ctx: Context, function: Callable[..., Any], *arrays: Expression) -> Expression:
    """Applies a function of numbers to each item, with broadcasting."""
    shape, links, mask = broadcast(ctx, arrays)

    def applied(items: Sequence[Any]) -> Any:
        pairs = zip(items, arrays, strict=True)
        typed = (records.as_typed(ctx, item) if array.shape else item for item, array in pairs)
        return function(*(numbers.number(ctx, item) for item in typed))

    for array in arrays:
        kind_of(ctx, array)
    sample, region = in_scratch(ctx, lambda: applied([array.sample for array in arrays]))
    if any(effects(op) & (Effect.WRITES | Effect.CONVERGENT) for op in region.ops):
        raise ctx.error("this cannot be applied to a whole array", "loop over its items")

    def item(index: Index, mask: Value) -> Any:
        return applied([follow(ctx, link, index, mask) for link in links])

    return make(ctx, shape, item, sample, links, mask)


def of_operand(ctx: Context, value: Any, others: Sequence[Any] = ()) -> Expression:
    """As `of`, for an operand that must be a number or an array."""
    if not is_array(value) and numbers.as_number(value) is None:
        hint = hints.for_tiles(value, *others)
        raise ctx.error(f"expected a number or an array, found {describe(value)}", hint)
    return of(ctx, value)


def zipped(ctx: Context, array: Expression, other: Expression) -> Expression:
    """Pairs of items. The second array is broadcast to the shape of the first."""
    message = f"shape {shown(other.shape)} cannot be broadcast to {shown(array.shape)}"
    if len(other.shape) > len(array.shape):
        raise ctx.error(message)
    link, mask = stretched(ctx, other, array.shape, message, array.windows)
    links = [Link(array, straight(len(array.shape))), link]

    def pair(index: Index, mask: Value) -> tuple[Any, ...]:
        return tuple(follow(ctx, link, index, mask) for link in links)

    return make(ctx, array.shape, pair, (array.sample, other.sample), links, mask)


def with_axes(ctx: Context, array: Expression, places: Sequence[int], rank: int) -> Expression:
    """The array with its axes at these places among `rank`. The others have length 1."""
    shape = [array.shape[places.index(n)] if n in places else 1 for n in range(rank)]
    link = Link(array, tuple(map(Axis, places)))
    return make(ctx, shape, functools.partial(follow, ctx, link), array.sample, [link])
