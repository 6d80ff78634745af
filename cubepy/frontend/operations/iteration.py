"""Iteration: turns any iterable into a count, and a function that gives each item."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cubepy.errors import CompileError
from cubepy.frontend.core import limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    Integer,
    Iteration,
    Record,
    Scalar,
    describe,
)
from cubepy.frontend.operations import records
from cubepy.ir.nodes import Const, Value
from cubepy.lang.structs import struct_info


def iterate(ctx: Context, value: Any) -> Iteration:
    return handlers_of(value).iterate(ctx, value)


def note_made(ctx: Context, iterator: Iterator[Any]) -> None:
    """Records where a Python iterator was made, for `advance`."""
    ctx.iterators.setdefault(id(iterator), (iterator, ctx.b.region, ctx.loop_depth, False))


def advance(ctx: Context, value: Any, to_end: bool) -> None:
    """Records that a Python iterator is being consumed, and refuses if that cannot be right.

    It advances once, at compile time, so run-time control flow must not decide how far it goes.
    """
    if known := ctx.iterators.get(id(value)):
        _, region, loop_depth, spent = known
        if spent or loop_depth < ctx.loop_depth:
            raise walked_again(ctx)
        ctx.iterators[id(value)] = (value, region, loop_depth, to_end or region is not ctx.b.region)


def walked_again(ctx: Context) -> CompileError:
    return ctx.error("an iterator can be walked only once", "make it where it is used")


def resized(ctx: Context) -> CompileError:
    return ctx.error("a list's length changes while a loop walks it", "loop over a copy")


def _may_be_huge(bound: Value, depth: int = 4) -> bool:
    """Whether it is made from a 64-bit number that the user supplies.

    Other bounds keep the plain form of the count, which the optimiser reads more easily.
    """
    if isinstance(bound, Const):
        return bool(abs(bound.value) >= 1 << 61)
    if bound.type.bits < 64 or bound.op is None or depth == 0:
        return False
    return bound.op.name in ("param", "load") or any(
        _may_be_huge(x, depth - 1) for x in bound.op.args
    )


def over_range(ctx: Context, start: Integer, stop: Integer, step: Integer) -> Iteration:
    def compute(name: str, a: Integer, b: Integer) -> Integer:
        return numbers.compute(ctx, name, a, b)

    if isinstance(step, Scalar):
        ctx.check(ctx.b.op("ne", step.value, 0), "value", "the step of range() must not be zero")
        count = compute("sub", 0, compute("floordiv", compute("sub", start, stop), step))
    elif step == 0:
        raise ctx.error("the step of range() must not be zero")
    else:
        low, high = (start, stop) if step > 0 else (stop, start)
        span = compute("sub", high, low)
        if isinstance(span, Scalar) and any(
            _may_be_huge(numbers.index_value(ctx, x)) for x in (low, high)
        ):
            if low != 0 and not isinstance(span.value, Const):  # the difference could wrap
                some = ctx.b.op("lt", *(numbers.index_value(ctx, x) for x in (low, high)))
                span = Scalar(ctx.b.op("select", some, span.value, 0), True)
            elif abs(step) > 1:
                span = compute("max", span, 0)
            count = compute("add", compute("floordiv", compute("sub", span, 1), abs(step)), 1)
        else:
            count = compute("floordiv", compute("add", span, abs(step) - 1), abs(step))

    def item(trip: Integer) -> Integer:
        value = compute("add", start, compute("mul", trip, step))
        if isinstance(value, Scalar) and isinstance(step, int):  # so that `x[i]` needs no check
            limit = numbers.index_value(ctx, stop)
            ctx.b.assume(
                ctx.b.op("lt", *((value.value, limit) if step > 0 else (limit, value.value)))
            )
        return value

    return Iteration(
        max(count, 0) if isinstance(count, int) else count, item, if_empty=lambda: start
    )


def unpacked(ctx: Context, value: Any, count: int) -> list[Any]:
    """The items of something that should have `count`. An array's length is checked at run time."""
    items = handlers_of(value).unpack(ctx, value, count)
    return items_of(ctx, value, describe(value)) if items is None else items


def items_of(ctx: Context, value: Any, what: str) -> list[Any]:
    """All the items of something whose length is known at compile time."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Record) and not struct_info(value.cls):
        return records.fields(ctx, value)
    items = iterate(ctx, value)
    count = ctx.comptime_int(items.count, f"the length of {what}")
    if count > limits.UNROLLED_COPIES:
        raise ctx.error(f"{what} has more items than the limit of {limits.UNROLLED_COPIES}")
    ctx.steps += count // 4
    return [items.item(n) for n in range(count)]
