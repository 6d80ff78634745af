"""Views: an `Array` or `Tensor`, or part of one. `operations.memory` makes their accesses."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.core import hints, limits, loops, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Iteration, Record, Scalar, View, class_of
from cubepy.frontend.objects import reductions
from cubepy.frontend.operations import attributes, iteration, memory, operators, records, subscripts
from cubepy.ir.types import ItemType, StructType, VectorType
from cubepy.lang.types import Array, Vector, VectorOf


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
    order = memory.order_of(ctx, given or range(len(view.shape))[::-1], len(view.shape))
    shape, strides = (tuple(each[axis] for axis in order) for each in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _is_sequence(axes: tuple[Any, ...]) -> bool:
    return len(axes) == 1 and numbers.as_number(axes[0]) is None


def _fill(ctx: Context, view: View, value: Any, /) -> None:
    subscripts.set_item(ctx, view, ..., numbers.number(ctx, value))


def _refuse_copy(ctx: Context, view: View, /) -> None:
    raise ctx.error("an array cannot be copied in a kernel", "copy its items in a loop")


@handles(View)
class ViewHandlers(Handlers):
    methods = {
        "reshape": _reshape,
        "transpose": _transpose,
        "fill": _fill,
        "vectorized": memory.vectorized,
        **reductions.METHODS,
    }
    functions = {copy.copy: _refuse_copy}
    attribute_hints = {
        "norm": "write np.linalg.norm(x)",
        "stride": "write x.strides[axis]",
        **{"numel": "write x.size", "dim": "write x.ndim"},
    }
    truth_hint = "use any(...) or all(...)"
    print_hint = "print its items one by one"

    def attribute(self, ctx: Context, view: View, name: str) -> Any:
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
            case "mT":
                return attributes.last_axes_swapped(ctx, view)
            case "dtype" if isinstance(view.item, VectorType):
                return VectorOf(view.item.element, view.item.length, view.item.columns)
            case "dtype":
                return view.item.cls if isinstance(view.item, StructType) else view.item
        return super().attribute(ctx, view, name)

    def item(self, ctx: Context, view: View, key: Any) -> Any:
        return memory.read(ctx, view, key)

    def set_item(self, ctx: Context, view: View, key: Any, new: Any) -> None:
        if isinstance(found := memory.subscript(ctx, view, key), View):
            assign_all(ctx, found, new)
        else:
            memory.store(ctx, found, new)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return reductions.matmul(ctx, op, a, b)

    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
        for_tiles = hints.for_tiles(a, b) if isinstance(op, ast.operator) else ""
        return for_tiles or hints.WHOLE_ARRAYS

    def contains(self, ctx: Context, view: View, wanted: Any) -> Any:
        return operators.any_equal(ctx, view, wanted)

    def length(self, ctx: Context, view: View) -> Any:
        return view.shape[0] if view.shape else super().length(ctx, view)

    def iterate(self, ctx: Context, view: View) -> Iteration:
        if not view.shape:
            return super().iterate(ctx, view)
        return Iteration(view.shape[0], functools.partial(memory.read_in_bounds, ctx, view))

    def unpack(self, ctx: Context, view: View, count: int) -> list[Any] | None:
        if not (view.shape and isinstance(view.shape[0], Scalar)):
            return None
        fits = ctx.b.op("eq", view.shape[0].value, count)
        message = f"this unpacks {count} items, but `{view.name}` has another number"
        ctx.check(fits, "value", message)
        return [memory.read(ctx, view, n) for n in range(count)]

    def python_class(self, view: View) -> Any:
        return Array


def _overlaps(ctx: Context, view: View, value: Any) -> bool:
    if isinstance(value, View):
        return any(a.may_overlap(b) for a in view.buffers for b in value.buffers)
    parts = ctx.fields(value) if isinstance(value, Record) else value
    return isinstance(parts, tuple | list) and any(_overlaps(ctx, view, x) for x in parts)


def _read_first(ctx: Context, value: Any) -> Any:
    """Loads all the items of the views in a value, so that a store cannot change a later one."""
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
    """How many axes a value has, when it is assigned to a view whose items have the type `item`."""
    if isinstance(value, View):
        return len(value.shape)
    if class_of(value) not in (list, Vector) and not isinstance(value, tuple | range):
        return 0
    parts = records.fields(ctx, value) if isinstance(value, Record) else value
    if isinstance(item, VectorType) and records.is_vector(value):
        return 0
    return 1 + (_rank(ctx, parts[0], item) if parts else 0)


def assign_all(
    ctx: Context,
    view: View,
    value: Any,
    put: Callable[[Context, View, Any, Any], None] = subscripts.set_item,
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
    ctx.require(same, subscripts.UNEQUAL_SIDES)
    numbered = replace(items, item=lambda n: (n, items.item(n)))
    return loops.for_each(ctx, None, numbered, [], lambda pair: put(ctx, view, *pair))
