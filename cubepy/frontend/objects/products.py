"""Products of vectors and matrices in registers.

NumPy itself multiplies arrays of objects, whose operators emit the arithmetic. So every product has
NumPy's rules for axes and broadcasting.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import BOOLEAN, Record, class_of, describe
from cubepy.frontend.operations import operators, records
from cubepy.lang.types import Vector


class _Term:
    """A number, as an item of an array of objects."""

    def __init__(self, ctx: Context, number: Any) -> None:
        self.ctx, self.number = ctx, number

    def _with(self, op: ast.operator, other: Any) -> _Term:
        if self.ctx.size > self.ctx.size_limit:
            raise self.ctx.too_large()
        return _Term(self.ctx, operators.on_numbers(self.ctx, op, self.number, other.number))

    def __add__(self, other: Any) -> _Term:
        return self._with(ast.Add(), other) if isinstance(other, _Term) else self  # a first 0

    def __mul__(self, other: Any) -> _Term:
        return self._with(ast.Mult(), other) if isinstance(other, _Term) else self  # a first 1

    __radd__, __rmul__ = __add__, __mul__


def by_numpy(ctx: Context, function: Callable[..., Any], arrays: Sequence[Record]) -> Any:
    """`function(*arrays)`, which may only add and multiply their elements."""
    operands = []
    elements = iter(records.joined(ctx, [x for a in arrays for x in records.fields(ctx, a)]))
    for array in arrays:
        terms = [_Term(ctx, numbers.number(ctx, next(elements))) for _ in array.initial]
        operands.append(np.array(terms, object).reshape(array.shape))
    found = np.asarray(ctx.python(function, *operands), object)
    items = [x.number if isinstance(x, _Term) else x for x in found.flat]
    if all(records.kind_of(ctx, array) == BOOLEAN for array in arrays):  # as in NumPy
        items = [operators.compare(ctx, ast.NotEq(), item, 0) for item in items]
    if not found.ndim:
        return items[0]
    return records.make_array(ctx, found.shape, items, all(array.is_own for array in arrays))


def matmul(ctx: Context, a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices; or NotImplemented."""
    if not all(class_of(x) in (Vector, np.ndarray, tuple, list) for x in (a, b)):
        return NotImplemented
    a, b = records.as_vector(ctx, a), records.as_vector(ctx, b)
    if a.shape[-1] == b.shape[-min(len(b.shape), 2)]:
        return by_numpy(ctx, np.matmul, (a, b))
    if len(a.shape) == len(b.shape) == 1:
        lengths = " and ".join(map(str, sorted(a.shape + b.shape)))
        raise ctx.error(f"vectors of different lengths: {lengths}")
    raise ctx.error(
        f"`@` cannot be used on {describe(a)} and {describe(b)}",
        "the first needs as many columns as the second has rows",
    )
