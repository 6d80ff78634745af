"""Gives views and expressions other shapes: `reshape`, `ravel`, `transpose` and the like.

A view stays a view wherever its strides allow. Otherwise the result is an expression, to be read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cubepy.frontend.array_expressions import expression, nests, operands, sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Link,
    item_at,
    make,
    require_same,
    shown,
    stretched,
    transposed,
)
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, View, describe
from cubepy.frontend.operations import iteration, memory, records, subscripts
from cubepy.ir.nodes import TRUE, Value


def name_of(array: View | Expression) -> str:
    return f"`{array.name}`" if isinstance(array, View) else "this array expression"


def as_view_of(ctx: Context, array: Expression, base: Any) -> Any:
    """What the kernel gets for an expression that NumPy would make a view of `base`."""
    found = nests.result(ctx, array, is_new=False)
    if isinstance(found, Expression) and isinstance(base, Expression):
        found.site = base.site
    return ctx.aliases.view(found, base) if isinstance(found, Expression) else found


def unravelled(ctx: Context, flat: Integer, shape: Sequence[Integer]) -> Index:
    index = []
    for size in shape[:0:-1]:
        size = numbers.compute(ctx, "max", size, 1)
        index.append(sizes.compute(ctx, "mod", flat, size))
        flat = sizes.compute(ctx, "floordiv", flat, size)
    return (flat, *index[::-1])[: len(shape)]


def reshaped(ctx: Context, array: Expression, shape: Sequence[Integer], mask: Value) -> Expression:
    def item(index: Index, mask: Value) -> Any:
        flat: Integer = 0
        for at, size in zip(index, shape, strict=True):
            flat = sizes.compute(ctx, "add", sizes.op(ctx, "mul", flat, sizes.usual(ctx, size)), at)
        own = [sizes.usual(ctx, size) for size in array.shape]
        return item_at(ctx, array, unravelled(ctx, flat, own), mask)

    link = Link(array, (None,) * len(array.shape))
    return make(ctx, shape, item, array.sample, [link], mask)


def flat(ctx: Context, array: Expression) -> Expression:
    if len(array.shape) == 1:
        return array
    return reshaped(ctx, array, [numbers.product(ctx, array.shape)], TRUE)


def as_row(ctx: Context, view: View) -> View | None:
    """The view with one axis, if one stride takes it through all its items in order."""
    if len(view.shape) == 1:
        return view
    shape, _ = sizes.unguarded(ctx, view.shape)
    axes = [(sizes.usual(ctx, n), s) for n, s in zip(shape, view.strides, strict=True) if n != 1]
    step = reach = axes[-1][1] if axes else 1
    for size, stride in axes[::-1]:
        gap = sizes.difference(ctx, stride, reach)
        fits = ctx.b.op("or", sizes.op(ctx, "eq", gap, 0), sizes.op(ctx, "le", size, 1))
        if sizes.decided(ctx, fits) is not TRUE:
            return None
        reach = numbers.compute(ctx, "mul", reach, size)
    return replace(view, shape=(memory.size_of(ctx, view),), strides=(step,))


def _new_shape(
    ctx: Context, length: Integer, given: Sequence[Any], name: str
) -> tuple[list[Integer], Value]:
    shape = [numbers.integer(ctx, size, "a size") for size in given]
    if -1 in shape:
        others = numbers.product(ctx, [size for size in shape if size != -1])
        others = numbers.compute(ctx, "max", others, 1)
        shape[shape.index(-1)] = numbers.compute(ctx, "floordiv", length, others)
    tests = [sizes.op(ctx, "le", 0, size) for size in shape]
    tests.append(sizes.op(ctx, "eq", numbers.product(ctx, shape), length))
    for size in shape:  # or a product that wraps could seem to fit
        within = sizes.op(ctx, "le", size, length)
        tests.append(ctx.b.op("or", within, sizes.op(ctx, "eq", length, 0)))
    ctx.require(fits := ctx.b.all(tests), f"this shape does not fit the length of {name}")
    return shape, fits if ctx.checked else TRUE


def reshape(ctx: Context, holder: View | Expression, /, *shape: Any) -> Any:
    first = records.as_tuple(ctx, shape[0]) if len(shape) == 1 else None
    given = first if isinstance(first, tuple) else shape
    name = name_of(holder)
    if isinstance(holder, View) and (row := as_row(ctx, holder)):
        new, fits = _new_shape(ctx, row.shape[0], given, name)
        strides = [numbers.product(ctx, [row.strides[0], *new[n + 1 :]]) for n in range(len(new))]
        return memory.guarded(ctx, replace(row, shape=(*new,), strides=(*strides,)), fits)
    array = operands.of(ctx, holder)
    new, fits = _new_shape(ctx, numbers.product(ctx, array.shape), given, name)
    return as_view_of(ctx, reshaped(ctx, array, new, fits), holder)


def ravel(ctx: Context, holder: View | Expression, /) -> Any:
    """Unlike `reshape`, it copies any view whose items have gaps between them, as NumPy's does."""
    if isinstance(holder, View) and (row := as_row(ctx, holder)):
        unit, size = memory.unit_of(ctx, row), row.item.itemsize
        is_dense = sizes.holds(ctx, "eq", numbers.compute(ctx, "mul", row.strides[0], unit), size)
        if is_dense is TRUE:
            return row
        if not is_dense.id:
            return flatten(ctx, row)
    array = operands.of(ctx, holder)
    return as_view_of(ctx, reshaped(ctx, array, [numbers.product(ctx, array.shape)], TRUE), holder)


def flatten(ctx: Context, holder: View | Expression, /) -> Any:
    row = as_row(ctx, holder) if isinstance(holder, View) else None
    return nests.copied(ctx, flat(ctx, operands.of(ctx, row or holder)))


def transpose(ctx: Context, holder: Any, /, *axes: Any) -> Any:
    is_listed = len(axes) == 1 and numbers.as_number(axes[0]) is None
    given = iteration.items_of(ctx, axes[0] or (), "the axes") if is_listed else axes
    if isinstance(holder, View):
        order = memory.order_of(ctx, given or range(len(holder.shape))[::-1], len(holder.shape))
        shape, strides = (tuple(x[n] for n in order) for x in (holder.shape, holder.strides))
        return replace(holder, shape=shape, strides=strides)
    array = operands.of(ctx, holder)
    order = memory.order_of(ctx, given or range(len(array.shape))[::-1], len(array.shape))
    return as_view_of(ctx, transposed(ctx, array, order), holder)


def swapaxes(ctx: Context, holder: View | Expression, axis1: Any, axis2: Any, /) -> Any:
    order = list(range(len(holder.shape)))
    a, b = (memory.axis_of(ctx, axis, len(order)) for axis in (axis1, axis2))
    order[a], order[b] = b, a
    return transpose(ctx, holder, *order)


def expand_dims(ctx: Context, holder: View | Expression, axis: Any) -> Any:
    before = memory.axis_of(ctx, axis, len(holder.shape) + 1)
    return subscripts.item(ctx, holder, (*[slice(None)] * before, None))


def squeeze(ctx: Context, holder: View | Expression, axis: Any = None) -> Any:
    if axis is None and not all(isinstance(size, int) for size in holder.shape):
        raise ctx.error(
            f"only run time knows which axes of {describe(holder)} have length 1", "give `axis`"
        )
    given = axis if isinstance(axis, tuple) else [axis]
    ones = [n for n, size in enumerate(holder.shape) if size == 1] if axis is None else given
    gone = [memory.axis_of(ctx, n, len(holder.shape)) for n in ones]
    for n in gone:
        require_same(ctx, holder.shape[n], 1, (), "squeeze() needs an axis of length 1")
    return subscripts.item(
        ctx, holder, tuple(0 if n in gone else slice(None) for n in range(len(holder.shape)))
    )


def broadcast_to(ctx: Context, array: Any, shape: Any) -> Any:
    source, given = operands.of_operand(ctx, array), records.as_tuple(ctx, shape)
    wanted = tuple(
        numbers.integer(ctx, n, "a size") for n in (given if isinstance(given, tuple) else [given])
    )
    message = f"shape {shown(source.shape)} cannot be broadcast to {shown(wanted)}"
    if len(wanted) < len(source.shape):
        raise ctx.error(message)
    link, mask = stretched(ctx, source, wanted, message)
    return as_view_of(ctx, expression.rearranged(ctx, source, wanted, link.axes, mask), array)


def flip(ctx: Context, holder: View | Expression, axis: Any = None) -> Any:
    rank = len(holder.shape)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = [memory.axis_of(ctx, n, rank) for n in given]
    return subscripts.item(
        ctx, holder, tuple(slice(None, None, 1 - 2 * (n in axes)) for n in range(rank))
    )


def diagonal(ctx: Context, holder: View | Expression, offset: Any = 0) -> Any:
    if len(holder.shape) != 2:
        raise ctx.error(f"in a kernel, a diagonal needs two axes, unlike {describe(holder)}")
    shift = numbers.integer(ctx, offset, "the offset")
    starts = [
        numbers.compute(ctx, "max", numbers.compute(ctx, "mul", shift, s), 0) for s in (-1, 1)
    ]
    square = subscripts.item(ctx, holder, tuple(slice(start, None) for start in starts))
    length = sizes.compute(ctx, "min", *square.shape)
    if isinstance(square, View):
        return replace(
            square, shape=(length,), strides=(sizes.compute(ctx, "add", *square.strides),)
        )
    return as_view_of(ctx, expression.rearranged(ctx, square, [length], (Axis(0), Axis(0))), holder)
