"""`@`, `np.dot` and `np.outer`, where a side is a view or an expression."""

from __future__ import annotations

import ast
import functools
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import nests, operands, reductions, shaping
from cubepy.frontend.array_expressions.expression import (
    Axis,
    Expression,
    kind_of,
    rearranged,
    require_same,
    straight,
)
from cubepy.frontend.core import arithmetic, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import BOOLEAN, describe
from cubepy.frontend.operations import calls, operators


def _computed_once(ctx: Context, array: Expression) -> Expression:
    """A side whose items are read several times. If each takes a loop, a copy is cheaper."""
    copy = nests.in_memory(ctx, array) if array.contains_loop else None
    return (
        rearranged(ctx, operands.of(ctx, copy), array.shape, straight(len(array.shape)), array.mask)
        if copy
        else array
    )


def matmul(ctx: Context, a: Any, b: Any, /) -> Any:
    x, y = (operands.of_operand(ctx, side, (a, b)) for side in (a, b))
    if not (x.shape and y.shape):
        raise ctx.error(
            f"`@` cannot be used on {describe(a)} and {describe(b)}", "write * for that"
        )
    rows, columns = len(x.shape) > 1, len(y.shape) > 1
    x, y = _computed_once(ctx, x) if columns else x, _computed_once(ctx, y) if rows else y
    lengths = x.shape[-1], y.shape[-1 - columns]
    why = "the two sides of this product differ in length"
    fits = require_same(ctx, *lengths, x.windows + y.windows, why)
    length = lengths[isinstance(lengths[1], int)]
    # Both become (..., rows, columns, length), without the axes that a vector lacks.
    left = [*x.shape[:-1], *[1] * columns, length]
    x = rearranged(ctx, x, left, (*straight(len(x.shape) - 1), Axis(len(left) - 1)), fits)
    stack = y.shape[:-2]
    right = [*stack, *[1] * rows, *y.shape[-1:] * columns, length]
    last = [Axis(len(right) - 1), Axis(len(right) - 2)][: 1 + columns]
    y = rearranged(ctx, y, right, (*straight(len(stack)), *last), fits)
    samples = [numbers.number(ctx, side.sample) for side in (x, y)]
    wide = kind = numbers.arithmetic_kind(ctx, samples)
    if kind.type.is_float:
        wide = reductions.accumulator(kind)
    elif numbers.promote(ctx, samples) == BOOLEAN:
        kind = BOOLEAN

    def product(p: Any, q: Any) -> Any:
        return arithmetic.binary(ctx, "mul", *(numbers.as_kind(ctx, n, wide) for n in (p, q)))

    over = reductions.Reduction(ctx, terms := operands.mapped(ctx, product, x, y), -1)
    total = over.cast(over.total(terms, kind_of(ctx, terms)), kind)
    if len(total.shape) == 1:
        return nests.result(ctx, total, (a, b), limits.VECTOR_LENGTH)
    return nests.result(ctx, total, (a, b))


def dot(ctx: Context, a: Any, b: Any, /) -> Any:
    ranks = [len(operands.of_operand(ctx, side).shape) for side in (a, b)]
    if 0 in ranks:
        return operators.binary(ctx, ast.Mult(), a, b)
    if ranks[1] > 2:
        raise ctx.error(f"dot() cannot be used on {describe(b)} in a kernel", "write a @ b")
    return matmul(ctx, a, b)


def inner(ctx: Context, a: Any, b: Any, /) -> Any:
    return dot(ctx, a, shaping.transpose(ctx, b) if operands.is_array(b) else b)


def outer(ctx: Context, a: Any, b: Any, /) -> Any:
    x, y = (shaping.flat(ctx, operands.of_operand(ctx, side)) for side in (a, b))
    multiply = functools.partial(operators.on_numbers, ctx, ast.Mult())
    column = operands.with_axes(ctx, x, [0], 2)
    return nests.result(ctx, operands.mapped(ctx, multiply, column, _computed_once(ctx, y)), (a, b))


def allclose(ctx: Context, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return reductions.METHODS["all"](ctx, calls.call(ctx, np.isclose, [a, b, rtol, atol], {}))
