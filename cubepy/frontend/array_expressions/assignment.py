"""`view[...] = value` and `view[...] += value`, with NumPy's result even if the two overlap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cubepy.errors import CompileError
from cubepy.frontend.array_expressions import nests, operands, overlap, sizes
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    Index,
    Shape,
    item_at,
    parts_of,
    rearranged,
    require_same,
    shown,
    stretched,
    without_warnings,
)
from cubepy.frontend.core import flow, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Record, Scalar, View
from cubepy.frontend.operations import memory, records, subscripts
from cubepy.ir.nodes import FALSE, TRUE, Value, const
from cubepy.ir.reports import Fault
from cubepy.ir.types import VectorType, i32

# As `subscripts.set_item`. It is given a `memory.Place`, the key `()` and one item.
Put = Callable[[Context, Any, Any, Any], None]
Store = Callable[[Index, Value, Any], None]  # takes an index, the mask and the item

_READ_FIRST = 16  # items, which wait in registers


def fitted(ctx: Context, source: Expression, shape: Shape, target: Expression) -> Expression:
    """The right side, broadcast to the shape of the left."""
    shapes = f"shape {shown(source.shape)} does not fit {shown(shape)}"
    message = f"{subscripts.UNEQUAL_SIDES}: {shapes}"
    if (extra := len(source.shape) - len(shape)) > 0:
        ones = [require_same(ctx, n, 1, source.windows, message) for n in source.shape[:extra]]
        axes = (*[Axis(None)] * extra, *map(Axis, range(len(shape))))
        source = rearranged(ctx, source, source.shape[extra:], axes, ctx.b.all(ones))
    link, fits = stretched(ctx, source, shape, message, target.windows)
    whole = rearranged(ctx, source, shape, link.axes, ctx.b.op("and", fits, target.mask))
    whole.windows += target.windows
    whole.unrolls = target.unrolls
    return whole


def in_registers(ctx: Context, value: Any, shape: tuple[int, ...]) -> Record:
    """A view or expression that is assigned to part of a vector or matrix, in that part's shape."""
    source = fitted(ctx, operands.of(ctx, value), shape, operands.constant(ctx, shape, 0))
    return records.make_array(ctx, shape, nests.items_at(ctx, source, nests.all_indexes(shape)))


def assign(ctx: Context, view: View, value: Any, put: Put = subscripts.set_item) -> None:
    source, target = operands.of(ctx, value, promoted=False), operands.of(ctx, view)
    plain = target.view
    assert plain
    source = fitted(ctx, source, target.shape, target)

    def store(index: Index, mask: Value, item: Any) -> None:
        with without_warnings(ctx):
            put(ctx, operands.place_of(ctx, plain, index, mask), (), item)

    def planned() -> None:
        is_small = 0 < (nests.comptime_size(source) or 0) <= _READ_FIRST
        if is_small and reads_from(ctx, source, plain):
            read_first(ctx, source, store)
        else:
            _by_plan(ctx, overlap.plan(ctx, plain, source), source, store, view.name)

    nests.versioned(ctx, source.windows, planned)


def reads_from(ctx: Context, source: Expression, target: View) -> bool:
    read = [x for part, _ in parts_of(ctx, source) if part.view for x in part.view.buffers]
    return any(overlap.may_share(ctx, a, b) for a in read for b in target.buffers)


def in_a_loop(
    ctx: Context,
    source: Expression,
    store: Store,
    order: Sequence[int] | None = None,
    forward: Sequence[Value] | None = None,
) -> None:
    def step(_: None, index: Index, mask: Value) -> None:
        store(index, mask, item_at(ctx, source, index, mask))

    order = order or nests.best_order(ctx, source, range(len(source.shape)))
    nests.walk(ctx, source, order, None, step, forward=forward)


def read_first(ctx: Context, source: Expression, store: Store) -> None:
    indexes = nests.all_indexes(source.shape)
    mask = sizes.usual_value(ctx, source.mask)
    for index, item in zip(indexes, nests.items_at(ctx, source, indexes), strict=True):
        store(index, mask, item)


def _by_plan(ctx: Context, plan: overlap.Plan, source: Expression, store: Store, name: str) -> None:
    """The first way that is sure to be right, or else a test of each in turn."""
    ways: list[tuple[Value, flow.Step]] = [(plan.apart, lambda: in_a_loop(ctx, source, store))]
    if in_order := plan.in_order:
        loop = functools.partial(in_a_loop, ctx, source, store, in_order.order, in_order.forward)
        ways.append((in_order.condition, loop))
    if in_pairs := plan.in_pairs:
        ways.append((in_pairs.condition, lambda: _in_pairs(ctx, source, store, in_pairs.partner)))
    sure = [way for way in ways if way[0] is TRUE]
    ways = sure[:1] or [way for way in ways if way[0] is not FALSE]

    def attempt(rest: Sequence[tuple[Value, flow.Step]]) -> None:
        if rest:
            flow.branch(ctx, rest[0][0], rest[0][1], lambda: attempt(rest[1:]))
        elif not through_a_copy(ctx, source, store):
            if not ways:
                raise overlap_error(ctx, name)
            _fail(ctx, overlap_error(ctx, name))

    attempt(ways)


def through_a_copy(ctx: Context, source: Expression, store: Store) -> bool:
    """False, with nothing done, if the right side may be too large to copy."""
    if (copy := nests.in_memory(ctx, source)) is None:
        return False
    in_a_loop(ctx, fitted(ctx, operands.of(ctx, copy), source.shape, source), store)
    return True


def overlap_error(ctx: Context, name: str) -> CompileError:
    return ctx.error(
        f"the right side overlaps `{name}`, and no order of a loop would read each item before it "
        "is overwritten",
        "store the right side in another array first: a kernel makes its own copy only of up to "
        f"{limits.COPIED_ITEMS} items",
    )


def _fail(ctx: Context, error: CompileError) -> None:
    """Raises the error as a fault, even in an unchecked launch."""
    fault = Fault("value", f"{error.message}: {error.hint}", ctx.b.location, None)
    ctx.b.emit("check", [FALSE, const(i32, 0), const(i32, 0)], fault=fault)


def _in_pairs(
    ctx: Context, source: Expression, store: Store, partner: Callable[[Index], Index]
) -> None:
    """The first index of each pair reads both items, and then stores both."""
    shape = [sizes.usual(ctx, size) for size in source.shape]

    def rank_of(index: Index) -> Integer:
        flat: Integer = 0
        for at, size in zip(index, shape, strict=True):
            flat = numbers.compute(ctx, "add", numbers.compute(ctx, "mul", flat, size), at)
        return flat

    def step(_: None, index: Index, mask: Value) -> None:
        other = partner(index)
        inside = [sizes.op(ctx, "le", 0, at) for at in other]
        inside += [sizes.op(ctx, "lt", at, size) for at, size in zip(other, shape, strict=True)]
        own, its = rank_of(index), rank_of(other)
        is_paired = ctx.b.all([*inside, sizes.op(ctx, "ne", own, its)])

        def together(*indexes: Index) -> None:
            items = [item_at(ctx, source, at, mask) for at in indexes]
            for at, item in zip(indexes, items, strict=True):
                store(at, mask, item)

        def paired() -> None:
            flow.branch(ctx, sizes.op(ctx, "lt", own, its), lambda: together(index, other), list)

        flow.branch(ctx, is_paired, paired, lambda: together(index))

    nests.walk(ctx, source, range(len(shape)), None, step)


def store_item(ctx: Context, place: memory.Place, value: Any) -> None:
    """`x[i] = value`, where an item that is a vector may be given a view or an expression."""
    if not (operands.is_lazy(value) and isinstance(place.view.item, VectorType)):
        memory.store(ctx, place, value)
        return
    one = replace(place.view, offset=Scalar(place.position, True), shape=(), strides=())
    flow.branch(ctx, place.mask, lambda: assign(ctx, one, value), list)
