"""Operations on a `Variant`, by a branch for each of its options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.frontend.core import flow, variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Scalar, Variant
from cubepy.ir.nodes import FALSE, Const, Value


def each(ctx: Context, value: Any, use: Callable[[Any], Any]) -> Any:
    """`use(value)`, for whichever option it is."""
    if not isinstance(value := variants.narrowed(ctx, value), Variant):
        return use(value)
    variant = value

    def among(first: int, end: int) -> Any:  # a tree, so that a large enum nests only so deep
        if end - first == 1:
            return use(variant.options[first])
        half = (first + end) // 2
        flags = [flag.value for flag in variant.flags[first:half]]
        test = functools.reduce(lambda a, b: ctx.b.op("or", a, b), flags)
        return flow.choose(ctx, test, lambda: among(first, half), lambda: among(half, end))

    return among(0, len(variant.options))


def each_present(ctx: Context, value: Any, use: Callable[[Any], Any]) -> Any:
    """As `each`, for a use that Python refuses None."""
    return each(ctx, variants.present(ctx, value), use)


def each_combination(
    ctx: Context, values: Sequence[Any], use: Callable[[list[Any]], Any], takes_none: bool = False
) -> Any:
    """`use(values)`, with an option in place of each variant among them."""
    at = next((n for n, value in enumerate(values) if isinstance(value, Variant)), None)
    if at is None:
        return use(list(values))

    def with_option(option: Any) -> Any:
        return each_combination(ctx, [*values[:at], option, *values[at + 1 :]], use, takes_none)

    return (each if takes_none else each_present)(ctx, values[at], with_option)


def holds(ctx: Context, value: Any, test: Callable[[Any], Value]) -> Value:
    """Whether the value passes a test. The result is made of its flags, so a branch narrows it."""
    if not isinstance(value := variants.narrowed(ctx, value), Variant):
        return test(value)
    result: Value = FALSE
    failing: list[Value] = []
    for flag, option in zip(value.flags, value.options, strict=True):
        arm = functools.partial(lambda one: Scalar(test(one)), option)
        passes = flow.choose(ctx, flag.value, arm, lambda: Scalar(FALSE))
        result = ctx.b.op("or", result, passes.value)
        failing += [flag.value] * (passes.value is FALSE)
    for never in failing if result.id else ():
        ctx.ruled_out_by.setdefault(never, []).append(result)
    return result


def as_bool(truth: Value) -> Any:
    """A condition as the kernel's code sees it: Python's own bool, if it is known."""
    return truth.value if isinstance(truth, Const) else Scalar(truth)
