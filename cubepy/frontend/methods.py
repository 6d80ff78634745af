"""The methods of numbers, vectors, lists and arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend import calls, iteration, numbers, records
from cubepy.frontend.context import Context
from cubepy.frontend.values import Integer, Method, Record, Scalar, View, describe
from cubepy.ir.nodes import FALSE
from cubepy.ir.types import DType, scalar_type
from cubepy.lang.types import Vector


def find(receiver: Scalar | Record | View, name: str) -> Any:
    """The bound method, or NotImplemented."""
    methods = _METHODS[receiver.cls if isinstance(receiver, Record) else type(receiver)]
    return Method(methods[name], receiver, built_in=True) if name in methods else NotImplemented


def _astype(ctx: Context, value: Any, dtype: Any) -> Any:
    if not (scalar_type(dtype) or dtype is int or dtype is float):
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(dtype)}")
    return calls.call(ctx, dtype, [value], {})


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
    message = f"this shape does not fit the length of `{view.name}`"
    if (fits := ctx.b.all(tests)) is FALSE:
        raise ctx.error(message)
    ctx.check(fits, "value", message)
    strides = [
        numbers.product(ctx, [view.strides[0], *sizes[axis + 1 :]]) for axis in range(len(sizes))
    ]
    return replace(view, shape=(*sizes,), strides=(*strides,))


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


def _reverse(ctx: Context, items: Record) -> None:
    records.change_list(ctx, items, list.reverse)


def _sum(ctx: Context, items: Any) -> Any:
    return calls.call(ctx, sum, [_flat(ctx, items)], {})


def _min(ctx: Context, items: Any) -> Any:
    return calls.call(ctx, min, [_flat(ctx, items)], {})


def _max(ctx: Context, items: Any) -> Any:
    return calls.call(ctx, max, [_flat(ctx, items)], {})


def _any(ctx: Context, items: Any) -> Any:
    return calls.call(ctx, any, [_flat(ctx, items)], {})


def _all(ctx: Context, items: Any) -> Any:
    return calls.call(ctx, all, [_flat(ctx, items)], {})


def _flat(ctx: Context, items: Any) -> Any:
    if isinstance(items, View) and (len(items.shape) != 1 or not isinstance(items.item, DType)):
        raise ctx.error(f"only one axis of numbers can be reduced, not {describe(items)}")
    return items


def _by_name(*methods: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {method.__name__.strip("_"): method for method in methods}


_REDUCTIONS = (_sum, _min, _max, _any, _all)
_METHODS = {
    Scalar: _by_name(_astype, _bit_count, _bit_length),
    Vector: _by_name(_astype, _copy, *_REDUCTIONS),
    list: _by_name(_copy, _append, _extend, _insert, _pop, _reverse),
    View: _by_name(_reshape, *_REDUCTIONS),
}
