"""The reductions and products that vectors and views share: `.sum()`, `.dot()`, `@` and others."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import View, describe
from cubepy.frontend.objects import prelude
from cubepy.frontend.operations import attributes, calls, iteration, memory, operators, records
from cubepy.ir.types import DType
from cubepy.lang import intrinsics


def _flat(ctx: Context, items: Any) -> Any:
    if isinstance(items, View) and (len(items.shape) != 1 or not isinstance(items.item, DType)):
        raise ctx.error(
            f"only one axis of numbers can be reduced, not {describe(items)}",
            "take it row by row, as in sum(row.sum() for row in t)",
        )
    return items


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method from a function of the prelude, or from one of Python's built-ins."""

    def method(ctx: Context, items: Any) -> Any:
        if isinstance(function, FunctionType):
            return calls.call_prelude(ctx, function, _flat(ctx, items))
        return calls.call(ctx, function, [_flat(ctx, items)], {})

    return method


def _dot_by_loop(ctx: Context, a: Any, b: Any) -> Any:
    lengths = [
        numbers.index_value(ctx, iteration.iterate(ctx, _flat(ctx, x)).count) for x in (a, b)
    ]
    ctx.require(ctx.b.op("eq", *lengths), "the two sides of this product differ in length")
    return calls.call_prelude(ctx, prelude.dot, a, b)


def _dot(ctx: Context, a: Any, b: Any, /) -> Any:
    return calls.call(ctx, intrinsics.dot, [a, b], {})


def matmul(ctx: Context, op: ast.operator, a: Any, b: Any) -> Any:
    """`a @ b` of vectors, views and NumPy arrays. For anything else it is NotImplemented."""
    has_axes = all(isinstance(x, View | np.ndarray) or records.is_vector(x) for x in (a, b))
    return _product(ctx, a, b) if isinstance(op, ast.MatMult) and has_axes else NotImplemented


def _product(ctx: Context, a: Any, b: Any) -> Any:
    """The product of two rows, or of a row and a small matrix."""
    ranks = [len(getattr(x, "shape", [0])) for x in (a, b)]
    if sorted(ranks) == [1, 2]:
        matrix, row = (a, b) if ranks[0] == 2 else (attributes.attribute(ctx, b, "T"), a)
        lines = iteration.items_of(ctx, matrix, "the result of `@`")
        return records.make_vector(
            ctx, [operators.binary(ctx, ast.MatMult(), x, row) for x in lines]
        )
    if ranks != [1, 1]:
        raise ctx.error(f"`@` cannot be used on {describe(a)} and {describe(b)}", "write the loops")
    if isinstance(a, View) or isinstance(b, View):
        a, b = (memory.table(ctx, x) if isinstance(x, np.ndarray) else x for x in (a, b))
        return _dot_by_loop(ctx, a, b)
    a, b = records.as_vector(ctx, a), records.as_vector(ctx, b)
    first, *rest = records.fields(ctx, operators.binary(ctx, ast.Mult(), a, b))
    return functools.reduce(functools.partial(operators.binary, ctx, ast.Add()), rest, first)


METHODS = {
    **{function.__name__: _reduction(function) for function in (min, max, any, all)},
    "sum": _reduction(prelude.total),
    "prod": _reduction(prelude.product),
    "mean": _reduction(prelude.mean),
    "argmin": _reduction(prelude.argmin),
    "argmax": _reduction(prelude.argmax),
    "dot": _dot,
}
