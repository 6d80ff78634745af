"""Applies a function of numbers to each element of vectors, tiles and the like, as a ufunc does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import by_priority, handlers_of
from cubepy.frontend.core.values import Kind, Scalar, describe, is_comptime
from cubepy.frontend.operations import records
from cubepy.ir.types import scalar_type

_NUMBERS = frozenset([Scalar, int, float])


def apply(ctx: Context, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The operand of highest priority broadcasts the others, and gives the result its kind."""
    if _NUMBERS.issuperset(map(type, operands)):
        return function(*[numbers.number(ctx, operand) for operand in operands])
    return by_priority(operands)[0].elementwise(ctx, function, operands)


def accepts(*operands: Any) -> bool:
    """Whether an operator on these works element by element."""
    if _NUMBERS.issuperset(map(type, operands)):
        return True
    vectors = () if is_comptime(operands) else records.implicit_vectors(operands)
    takes_arrays = any(handlers_of(operand).takes_arrays for operand in operands)
    return all(
        n in vectors
        or handlers_of(operand).is_elementwise
        or numbers.as_number(operand) is not None
        or (takes_arrays and type(operand) is np.ndarray)
        for n, operand in enumerate(operands)
    )


def kind_named(ctx: Context, dtype: Any) -> Kind:
    if dtype is int or dtype is float or dtype is complex:
        return numbers.kind_of(ctx, dtype())
    if (found := scalar_type(dtype)) is None:
        raise ctx.error(f"expected a type such as f32, found {describe(dtype)}")
    return Kind(found)


def astype(ctx: Context, x: Any, dtype: Any) -> Any:
    def converted(value: numbers.Number) -> Scalar:
        if (kind := kind_named(ctx, dtype)).weak or kind.type.is_complex:
            return numbers.as_kind(ctx, value, kind)
        return Scalar(numbers.convert(ctx, value, kind.type))

    return apply(ctx, converted, [x])


def copy(ctx: Context, value: Any) -> Any:
    """`.copy()` of an `ArrayValue`: one that stays readable when the other is updated in place."""
    return replace(value)


def call_ufunc(
    ctx: Context, inline: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Calls a user's ufunc, by `inline(args, kwargs)`. On arrays, each result is mapped alone."""
    values = [*args, *kwargs.values()]
    arrays = [n for n, value in enumerate(values) if handlers_of(value).is_elementwise]
    if not arrays:
        return inline(args, kwargs)
    places = [n for n, x in enumerate(values) if n in arrays or type(x) is np.ndarray]
    counts: list[int | None] = []

    def result(which: int, *items: Any) -> Any:
        given = [items[places.index(n)] if n in places else x for n, x in enumerate(values)]
        found = inline(given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))
        counts.append(len(found) if isinstance(found, tuple) else None)
        return numbers.as_scalar(ctx, found[which] if isinstance(found, tuple) else found)

    def mapped(which: int) -> Any:
        return apply(ctx, functools.partial(result, which), [values[n] for n in places])

    first = mapped(0)
    return first if counts[0] is None else (first, *map(mapped, range(1, counts[0])))
