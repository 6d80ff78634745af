"""Iteration: turns any iterable into a count, and a function that gives each item."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cubepy.errors import CompileError, CubeError
from cubepy.frontend.core import generators, limits, numbers, variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    Generator,
    Integer,
    Iteration,
    Record,
    Scalar,
    describe,
    is_comptime,
)
from cubepy.frontend.operations import attributes, calls, records
from cubepy.ir.nodes import UNBOUNDED, Const, Value
from cubepy.lang.types import Vector


def walk(ctx: Context, value: Any) -> Iteration | Generator:
    """What a loop over the value walks, for `loops.for_each`."""
    if isinstance(value := variants.present(ctx, value), Generator):
        return value
    if not is_comptime(value) and (method := attributes.special_method(ctx, value, "iter")):
        return walk(ctx, calls.call(ctx, method, [], {}))
    if (form := ctx.run_time_forms.get(id(value))) is None:
        return handlers_of(value).iterate(ctx, value)
    if form.is_endless:
        advance(ctx, value, to_end=True)
        return walk(ctx, form.make())
    try:
        items = handlers_of(value).iterate(ctx, value)
    except CompileError as error:
        if not needs_kernel(error):
            raise
        return walk(ctx, form.make())
    if isinstance(items.count, int) and items.count > limits.UNROLLED_COPIES:
        return walk(ctx, form.make())
    return replace(items, rolled=lambda: form.make().rolled()) if form.is_product else items


def iterate(ctx: Context, value: Any, what: str = "this sequence") -> Iteration:
    """As `walk`, for code that takes the items in any order. A generator runs to its end first."""
    if isinstance(walked := walk(ctx, value), Iteration):
        return walked
    items = generators.collect(ctx, walked, what)
    return Iteration(len(items), lambda n: items[ctx.comptime_int(n, "this index")], True)


def needs_kernel(error: CompileError) -> bool:
    """Whether Python failed at compile time on a function that only kernels can call."""
    return type(error.__context__) is CubeError


def note_made(ctx: Context, iterator: Iterator[Any]) -> None:
    """Records where a Python iterator was made, for `advance`."""
    ctx.iterators.setdefault(id(iterator), (iterator, ctx.b.region, ctx.loop_depth, False))


def advance(ctx: Context, value: Any, to_end: bool) -> None:
    """Records that a Python iterator is being consumed, and refuses if that cannot be right.

    It advances once, at compile time, so run-time control flow must not decide how far it goes.
    """
    ctx.run_time_forms.pop(id(value), None)
    if known := ctx.iterators.get(id(value)):
        _, region, loop_depth, spent = known
        if spent or loop_depth < ctx.loop_depth:
            raise generators.walked_again(ctx)
        ctx.iterators[id(value)] = (value, region, loop_depth, to_end or region is not ctx.b.region)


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
    if isinstance(value, Record) and value.cls in (list, Vector) and len(value.shape) < 2:
        return records.fields(ctx, value)
    if (found := handlers_of(value).unpack(ctx, value, None)) is not None:
        return found
    items = iterate(ctx, value, what)
    count = ctx.comptime_int(items.count, f"the length of {what}")
    if count > limits.UNROLLED_COPIES:
        raise ctx.error(f"{what} has more items than the limit of {limits.UNROLLED_COPIES}")
    ctx.steps += count // 4
    return [items.item(n) for n in range(count)]


def endless(ctx: Context, start: Integer, step: Integer) -> Iteration:
    """`itertools.count` of integers."""

    def item(n: Integer) -> Integer:
        return numbers.compute(ctx, "add", start, numbers.compute(ctx, "mul", n, step))

    return Iteration(Scalar(UNBOUNDED, True), item, one_shot_depth=ctx.loop_depth)


def unrolled(items: Iteration | Generator) -> Iteration | Generator:
    """The same items, for a loop that must be unrolled."""
    if isinstance(items, Generator):
        return replace(items, unrolled=True)
    return replace(items, unrolled=True, rolled=None)
