"""Products of vectors and matrices in registers."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Record, class_of, describe
from cubepy.frontend.operations import operators, records
from cubepy.lang.types import Vector

_ADD, _MULTIPLY = ast.Add(), ast.Mult()


def sum_of_products(ctx: Context, pairs: Iterable[tuple[Any, Any]]) -> Any:
    terms = (operators.on_numbers(ctx, _MULTIPLY, a, b) for a, b in pairs)
    return functools.reduce(functools.partial(operators.on_numbers, ctx, _ADD), terms)


def matmul(ctx: Context, a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices; or NotImplemented."""
    if not all(class_of(x) in (Vector, np.ndarray, tuple, list) for x in (a, b)):
        return NotImplemented
    is_own = all(x.is_own for x in (a, b) if records.is_vector(x))
    a, b = records.as_vector(ctx, a), records.as_vector(ctx, b)
    try:
        shape, sums = _plan(a.shape, b.shape)
    except ValueError:
        if len(a.shape) == len(b.shape) == 1:
            lengths = " and ".join(map(str, sorted(a.shape + b.shape)))
            raise ctx.error(f"vectors of different lengths: {lengths}") from None
        raise ctx.error(
            f"`@` cannot be used on {describe(a)} and {describe(b)}",
            "the first needs as many columns as the second has rows",
        ) from None
    records.check_size(ctx, shape)
    x, y = (_numbers(ctx, side) for side in (a, b))
    items = [sum_of_products(ctx, ((x[i], y[j]) for i, j in pairs)) for pairs in sums]
    return records.make_array(ctx, shape, items, is_own) if shape else items[0]


def _numbers(ctx: Context, array: Record) -> list[Any]:
    return [numbers.number(ctx, x) for x in records.fields(ctx, array)]


@functools.lru_cache(maxsize=64)
def _plan(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], list[Any]]:
    """The product's shape, and for each element the pairs of places whose products it adds."""
    shape = np.shape(np.zeros(a) @ np.zeros(b))
    rows, columns = (np.arange(functools.reduce(operator.mul, s)).reshape(s) for s in (a, b))
    rows = np.atleast_2d(rows)[..., :, None, :]
    columns = (columns[None] if len(b) == 1 else columns.swapaxes(-1, -2))[..., None, :, :]
    pairs = np.stack(np.broadcast_arrays(rows, columns), axis=-1)
    return shape, pairs.reshape(-1, a[-1], 2).tolist()
