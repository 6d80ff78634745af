"""The methods of numbers, vectors, lists, dicts and arrays, and those that tiles make of others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    TRUTH,
    Integer,
    Keywords,
    Method,
    Record,
    Scalar,
    Tile,
    View,
    class_of,
    describe,
)
from cubepy.frontend.objects import prelude
from cubepy.frontend.operations import calls, iteration, records, subscripts
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.frontend.tiles import shaping, tile_prelude
from cubepy.ir.types import DType, scalar_type
from cubepy.lang import intrinsics
from cubepy.lang.types import Vector


def find(receiver: Scalar | Record | View | Keywords | Tile | tuple[Any, ...], name: str) -> Any:
    """The bound method, or NotImplemented."""
    if isinstance(receiver, Tile) and name not in _METHODS[Tile]:
        recipe = tile_prelude.METHODS.get(name)
        return Method(as_kernel_code(recipe), receiver) if recipe else NotImplemented
    methods = _METHODS[class_of(receiver)]
    return Method(methods[name], receiver, built_in=True) if name in methods else NotImplemented


def _astype(ctx: Context, value: Any, dtype: Any) -> Any:
    if not (scalar_type(dtype) or dtype is int or dtype is float):
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(dtype)}")
    return calls.call(ctx, dtype, [value], {})


def _item(ctx: Context, value: Scalar) -> Any:
    python_type = float if value.kind.type.is_float else bool if value.kind == TRUTH else int
    return calls.call(ctx, python_type, [value], {})


def _bit_count(ctx: Context, value: Scalar) -> Any:
    return calls.call(ctx, int, [calls.call(ctx, np.bitwise_count, [value], {})], {})


def _bit_length(ctx: Context, value: Scalar) -> Integer:
    whole = numbers.integer(ctx, value, "the number")
    size = whole if value.kind.type.kind == "u" else calls.call(ctx, abs, [whole], {})
    return numbers.compute(
        ctx, "sub", 64, Scalar(ctx.b.op("leading_zeros", numbers.index_value(ctx, size)), True)
    )


def _reshape(ctx: Context, view: View, /, *shape: Any) -> View:
    if len(view.shape) != 1:
        raise ctx.error("only an array of one axis can be reshaped in a kernel")
    given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    sizes = [numbers.integer(ctx, size, "a size") for size in given]
    if -1 in sizes:
        others = numbers.product(ctx, [size for size in sizes if size != -1])
        others = numbers.compute(ctx, "max", others, 1)
        sizes[sizes.index(-1)] = numbers.compute(ctx, "floordiv", view.shape[0], others)
    length, total = (
        numbers.index_value(ctx, x) for x in (view.shape[0], numbers.product(ctx, sizes))
    )
    tests = [ctx.b.op("le", 0, numbers.index_value(ctx, size)) for size in sizes]
    tests.append(ctx.b.op("eq", total, length))
    for size in sizes:  # or a product that wraps could seem to fit
        within = ctx.b.op("le", numbers.index_value(ctx, size), length)
        tests.append(ctx.b.op("or", within, ctx.b.op("eq", length, 0)))
    ctx.require(ctx.b.all(tests), f"this shape does not fit the length of `{view.name}`")
    strides = [
        numbers.product(ctx, [view.strides[0], *sizes[axis + 1 :]]) for axis in range(len(sizes))
    ]
    return replace(view, shape=(*sizes,), strides=(*strides,))


def _transpose(ctx: Context, view: View, /, *axes: Any) -> View:
    given = iteration.items_of(ctx, axes[0], "the axes") if _is_sequence(axes) else axes
    order = shaping.order_of(ctx, given or range(len(view.shape))[::-1], len(view.shape))
    shape, strides = (tuple(each[axis] for axis in order) for each in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _is_sequence(axes: tuple[Any, ...]) -> bool:
    return len(axes) == 1 and numbers.as_number(axes[0]) is None


def last_axes_swapped(ctx: Context, holder: View | Tile) -> Any:
    """`.mT`"""
    if (rank := len(holder.shape)) < 2:
        raise ctx.error(f"`mT` needs two axes or more, unlike {describe(holder)}")
    return calls.call(ctx, find(holder, "transpose"), [(*range(rank - 2), -1, -2)], {})


def _copy(ctx: Context, record: Record) -> Record:
    return Record(record.cls, tuple(records.fields(ctx, record)))


def _append(ctx: Context, items: Record, value: Any, /) -> None:
    records.change_list(ctx, items, lambda plain: plain.append(value))


def _extend(ctx: Context, items: Record, iterable: Any, /) -> None:
    more = iteration.items_of(ctx, iterable, describe(iterable))
    records.change_list(ctx, items, lambda plain: plain.extend(more))


def _insert(ctx: Context, items: Record, index: Any, value: Any, /) -> None:
    at = ctx.comptime_int(index, "the index")
    records.change_list(ctx, items, lambda plain: plain.insert(at, value))


def _pop(ctx: Context, items: Record, index: Any = -1, /) -> Any:
    at = ctx.comptime_int(index, "the index")
    return records.change_list(ctx, items, lambda plain: plain.pop(at))


def _clear(ctx: Context, items: Record) -> None:
    records.change_list(ctx, items, list.clear)


def _sort(ctx: Context, items: Record, *, key: Any = None, reverse: Any = False) -> None:
    in_order = calls.call(ctx, sorted, [items], {"key": key, "reverse": reverse})
    for index, item in enumerate(records.fields(ctx, in_order)):
        records.set_field(ctx, items, index, item)


def _count(ctx: Context, items: Any, value: Any, /) -> Any:
    return _follow(ctx, prelude.count, items, value)


def _index(ctx: Context, items: Any, value: Any, /) -> Any:
    found = _follow(ctx, prelude.index, items, value)
    ctx.require(ctx.b.op("le", 0, numbers.index_value(ctx, found)), "index() found no such item")
    return found


def _reverse(ctx: Context, items: Record) -> None:
    records.change_list(ctx, items, list.reverse)


def _items(ctx: Context, holder: Keywords) -> tuple[Any, ...]:
    return tuple(holder.items.items())


def _keys(ctx: Context, holder: Keywords) -> tuple[Any, ...]:
    return tuple(holder.items)


def _values(ctx: Context, holder: Keywords) -> tuple[Any, ...]:
    return tuple(holder.items.values())


def _get(ctx: Context, holder: Keywords, key: Any, default: Any = None, /) -> Any:
    return ctx.python(holder.items.get, ctx.comptime(key, "a key"), default)


def replace_fields(ctx: Context, named: Any, /, **changes: Any) -> Any:
    return ctx.python(named._replace, **changes)


def _view(ctx: Context, value: Any, dtype: Any) -> Any:
    return calls.call(ctx, intrinsics.bitcast, [dtype, value], {})


def _fill(ctx: Context, view: View, value: Any, /) -> None:
    subscripts.set_item(ctx, view, ..., numbers.number(ctx, value))


def _follow(ctx: Context, recipe: Callable[..., Any], *args: Any) -> Any:
    return calls.call(ctx, as_kernel_code(recipe), list(args), {})


def _flat(ctx: Context, items: Any) -> Any:
    if isinstance(items, View) and (len(items.shape) != 1 or not isinstance(items.item, DType)):
        raise ctx.error(
            f"only one axis of numbers can be reduced, not {describe(items)}",
            "take it row by row, as in sum(row.sum() for row in t)",
        )
    return items


def _reduction(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The method of arrays and vectors that a recipe or one of Python's built-ins spells out."""

    def method(ctx: Context, items: Any) -> Any:
        if isinstance(function, FunctionType):
            return _follow(ctx, function, _flat(ctx, items))
        return calls.call(ctx, function, [_flat(ctx, items)], {})

    method.__name__ = name
    return method


def dot(ctx: Context, a: Any, b: Any) -> Any:
    lengths = [
        numbers.index_value(ctx, iteration.iterate(ctx, _flat(ctx, x)).count) for x in (a, b)
    ]
    ctx.require(ctx.b.op("eq", *lengths), "the two sides of this product differ in length")
    return _follow(ctx, prelude.dot, a, b)


def _dot(ctx: Context, a: Any, b: Any, /) -> Any:
    return calls.call(ctx, intrinsics.dot, [a, b], {})


def _by_name(*methods: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {method.__name__.strip("_"): method for method in methods}


_REDUCTIONS = [
    *(_reduction(function.__name__, function) for function in (min, max, any, all)),
    _reduction("sum", prelude.total),
    _reduction("prod", prelude.product),
    *(
        _reduction(recipe.__name__, recipe)
        for recipe in (prelude.mean, prelude.argmin, prelude.argmax)
    ),
]
_METHODS = {
    Scalar: _by_name(_astype, _view, _item, _bit_count, _bit_length),
    Vector: _by_name(_astype, _copy, _dot, *_REDUCTIONS),
    list: _by_name(_copy, _append, _extend, _insert, _pop, _clear, _reverse, _sort, _count, _index),
    tuple: _by_name(_count, _index),
    View: _by_name(_reshape, _transpose, _fill, _dot, *_REDUCTIONS),
    Tile: _by_name(shaping.copy, shaping.flatten),
    Keywords: _by_name(_items, _keys, _values, _get),
}
