"""The loop nests that walk an expression, and the values that expressions become."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from cubepy.frontend.array_expressions import operands, sizes
from cubepy.frontend.array_expressions.expression import (
    Expression,
    Index,
    item_at,
    kind_of,
    parts_of,
    position,
)
from cubepy.frontend.core import flow, limits, loops, numbers
from cubepy.frontend.core.array_state import Slice
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Iteration, Record, View
from cubepy.frontend.operations import memory, own_arrays, records
from cubepy.ir.nodes import TRUE, Value
from cubepy.ir.types import ItemType, StructType
from cubepy.lang.structs import struct_info

Partial = tuple[Integer | None, ...]  # an index, with None for the axes that no loop has yet
Step = Callable[[Any, Index, Value], Any]  # takes what is carried, an index and the mask

_SMALL = 16  # items of a result that is computed at once, in registers
_CAPACITIES = (16, 64, 256, 1024)  # items of a copy. A launch that outgrows one compiles again


def versioned(ctx: Context, windows: Sequence[Slice], step: Callable[[], Any]) -> Any:
    """Lowers `step` once for units whose windows are all inside, and again for the others."""
    if not (inside := sizes.all_inside(ctx, windows)).id or ctx.b.recalled("at a border"):
        return step()

    def at_border() -> Any:
        ctx.b.remember("at a border", TRUE)
        return step()

    return flow.choose(ctx, inside, step, at_border)


def _hoist(ctx: Context, array: Expression, index: Partial, mask: Value, seen: set[Any]) -> None:
    """Computes the parts that have loops of their own, as soon as their index is known."""
    key = (array, *(getattr(at, "value", at) for at in index))
    if not array.contains_loop or key in seen:
        return
    seen.add(key)
    index = tuple(0 if size == 1 else at for at, size in zip(index, array.shape, strict=True))
    if None not in index:
        item_at(ctx, array, cast(Index, index), mask)
        return
    for source, axes in array.links:
        _hoist(ctx, source, tuple(x and position(ctx, x, index) for x in axes), mask, seen)


def best_order(ctx: Context, array: Expression, axes: Sequence[int]) -> list[int]:
    """These axes, outermost first, so that `t - t.mean(axis=0)` takes each mean only once."""
    if not array.contains_loop:
        return list(axes)
    loops_vary = [
        {axis.along for axis, size in zip(own, part.shape, strict=True) if axis and size != 1}
        for part, own in parts_of(ctx, array)
        if part.has_loop
    ]
    return sorted(axes, key=lambda axis: -sum(axis in used for used in loops_vary))


def _unrolled_axes(ctx: Context, array: Expression) -> set[int | None]:
    found = (own[n] for part, own in parts_of(ctx, array) for n in part.unrolls)
    return {axis.along for axis in found if axis}


def walk(
    ctx: Context,
    array: Expression,
    order: Sequence[int],
    start: Any,
    step: Step,
    index: Partial | None = None,
    mask: Value = TRUE,
    forward: Sequence[Value] | None = None,
) -> Any:
    """Folds `step` over the indexes along these axes, outermost first. `index` has the others.

    `forward` says for each axis of the array whether to count up.
    """
    unrolled = _unrolled_axes(ctx, array)

    def level(depth: int, at: Partial, mask: Value, carried: Any) -> Any:
        if depth == len(order):
            return step(carried, cast(Index, at), mask)
        _hoist(ctx, array, at, mask, set())
        axis = order[depth]
        count = sizes.usual(ctx, array.shape[axis])

        def trip(carried: Any, n: Integer) -> Any:
            if forward and forward[axis] is not TRUE:
                back = sizes.op(ctx, "sub", sizes.op(ctx, "sub", count, 1), n)
                n = sizes.compute(ctx, "select", forward[axis], n, back)
            return level(depth + 1, (*at[:axis], n, *at[axis + 1 :]), mask, carried)

        most = limits.ARRAY_ELEMENTS if axis in unrolled else 1
        unrolls = isinstance(count, int) and count <= most
        return loops.fold(ctx, Iteration(count, lambda n: n, unrolls), carried, trip)

    def nest() -> Any:
        whole = sizes.usual_value(ctx, ctx.b.op("and", mask, array.mask))
        return level(0, index or (None,) * len(array.shape), ctx.b.known(whole), start)

    return versioned(ctx, array.windows, nest)


def items_at(ctx: Context, array: Expression, indexes: Sequence[Index]) -> tuple[Any, ...]:
    def compute() -> tuple[Any, ...]:
        mask = sizes.usual_value(ctx, array.mask)
        return tuple(item_at(ctx, array, index, mask) for index in indexes)

    found: tuple[Any, ...] = versioned(ctx, array.windows, compute)
    return found


def comptime_size(array: Expression) -> int | None:
    shape = [size for size in array.shape if isinstance(size, int)]
    return math.prod(shape) if len(shape) == len(array.shape) else None


def all_indexes(shape: Sequence[Integer]) -> list[Index]:
    """Of a comptime shape, in row-major order."""
    return [*itertools.product(*map(range, cast(Sequence[int], shape)))]


def result(
    ctx: Context,
    array: Expression,
    given: Sequence[Any] = (),
    most: int = _SMALL,
    is_new: bool = True,
) -> Any:
    """What the kernel's code gets: a number, a small array, or else the expression itself.

    If a vector or matrix is among the operands, `given`, so is the result wherever it can be.
    `is_new` says that NumPy would make a new array here, so that a copy can stand for it.
    """
    if not array.shape:
        return items_at(ctx, array, [()])[0]
    vectors = [value for value in given if records.is_vector(value)]
    most = limits.ARRAY_ELEMENTS if vectors else most
    is_numbers = numbers.as_number(array.sample) is not None
    if is_new and is_numbers and 0 < (comptime_size(array) or 0) <= most:
        shape = cast(tuple[int, ...], array.shape)
        items = items_at(ctx, array, all_indexes(shape))
        found = records.make_array(ctx, shape, items, all(vector.is_own for vector in vectors))
        return own_arrays.named(ctx, found)
    if is_new and ctx.b.location in ctx.placement.in_memory and (copy := in_memory(ctx, array)):
        return copy
    array.site, array.is_part = ctx.b.location if is_new else None, not is_new
    return array


def capacity(ctx: Context, array: Expression) -> int | None:
    """How many items a copy of it must have room for, or None if that is past the limit."""
    bounds = [sizes.upper_bound(ctx, size) for size in array.shape]
    if any(bound is None for bound in bounds):
        return None
    total = numbers.product(ctx, cast(list[Integer], bounds))
    if isinstance(total, int):
        return max(total, 1) if total <= limits.COPIED_ITEMS else None
    if sizes.holds(ctx, "le", total, limits.COPIED_ITEMS) is not TRUE:
        return None
    return next(n for n in _CAPACITIES if sizes.holds(ctx, "le", total, n) is TRUE)


def _item_type(ctx: Context, array: Expression) -> ItemType:
    if isinstance(array.sample, Record) and array.sample.source:
        item: StructType = array.sample.source[1]
        return item
    if struct_info(getattr(array.sample, "cls", None)):
        raise ctx.error("these structs cannot be copied as an array", "copy them one by one")
    return kind_of(ctx, array).type


def in_memory(ctx: Context, array: Expression) -> View | None:
    """A copy in a new local array, or None if it may be too large for one."""
    if (room := capacity(ctx, array)) is None:
        return None
    (buffer,) = memory.allocate(ctx, "local", _item_type(ctx, array), [room]).buffers
    copy = memory.whole(ctx, buffer, array.shape)
    if getattr(array.sample, "weak", False):
        ctx.weak_tables.add(buffer)

    def store(_: None, index: Index, mask: Value) -> None:
        item = item_at(ctx, array, index, mask)
        memory.store(ctx, operands.place_of(ctx, copy, index, mask), item)

    walk(ctx, array, best_order(ctx, array, range(len(array.shape))), None, store)
    return copy


def copied(ctx: Context, value: Any, /) -> Any:
    """`.copy()`. Like any expression, it gets memory only if it or its source is changed."""
    array = operands.of(ctx, value)
    return result(ctx, operands.with_axes(ctx, array, range(len(array.shape)), len(array.shape)))


def elementwise(ctx: Context, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    arrays = [operands.of_operand(ctx, value, values) for value in values]
    return result(ctx, operands.mapped(ctx, function, *arrays), values)
