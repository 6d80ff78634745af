"""NumPy's other functions on views and expressions, and the table of them all."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import (
    joining,
    nests,
    operands,
    products,
    reductions,
    shaping,
    sizes,
)
from cubepy.frontend.array_expressions.expression import kind_of
from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, View
from cubepy.frontend.operations import (
    attributes,
    calls,
    elementwise,
    iteration,
    memory,
    operators,
    subscripts,
)
from cubepy.ir.types import BOOL
from cubepy.lang import intrinsics


def trace(ctx: Context, a: Any, offset: Any = 0) -> Any:
    return reductions.METHODS["sum"](ctx, shaping.diagonal(ctx, a, offset))


def take(ctx: Context, a: Any, indices: Any, axis: Any = None) -> Any:
    if not operands.is_lazy(a):
        a = operands.of_operand(ctx, a)
    if axis is None:
        return subscripts.item(ctx, shaping.reshape(ctx, a, -1), (indices,))
    before = [slice(None)] * memory.axis_of(ctx, axis, len(a.shape))
    found = subscripts.item(ctx, a, (*before, indices))
    return nests.copied(ctx, found) if isinstance(found, View) else found


def _diff(ctx: Context, a: Any, n: Any = 1, axis: Any = -1) -> Any:
    before = [slice(None)] * memory.axis_of(ctx, axis, len(a.shape))
    is_bool = kind_of(ctx, operands.of(ctx, a)).type is BOOL
    for _ in range(ctx.comptime_int(n, "`n`")):
        pair = (subscripts.item(ctx, a, (*before, x)) for x in (slice(1, None), slice(None, -1)))
        a = operators.as_function(ast.NotEq() if is_bool else ast.Sub(), ctx, *pair)
    return a


def _array(ctx: Context, object: Any, dtype: Any = None) -> Any:
    return nests.copied(ctx, object) if dtype is None else elementwise.astype(ctx, object, dtype)


def _asarray(ctx: Context, a: Any, dtype: Any = None) -> Any:
    is_same = dtype is None or elementwise.kind_named(ctx, dtype) == kind_of(
        ctx, operands.of(ctx, a)
    )
    return a if is_same else elementwise.astype(ctx, a, dtype)


def _full_like(ctx: Context, a: Any, fill_value: Any, dtype: Any = None) -> Any:
    like = operands.of(ctx, a)
    kind = kind_of(ctx, like) if dtype is None else elementwise.kind_named(ctx, dtype)
    value = numbers.as_kind(ctx, numbers.number(ctx, fill_value), kind)
    return nests.result(ctx, operands.constant(ctx, like.shape, value, like.mask))


def _filled_like(value: int, ctx: Context, a: Any, dtype: Any = None) -> Any:
    return _full_like(ctx, a, value, dtype)


def _arange(ctx: Context, first: Any, stop: Any = None, step: Any = 1, /, dtype: Any = None) -> Any:
    bounds = (0, first, step) if stop is None else (first, stop, step)
    start, end, by = (numbers.integer(ctx, x, "a run-time argument of arange()") for x in bounds)
    count = sizes.simplified(ctx, iteration.over_range(ctx, start, end, by).count)
    array = nests.result(
        ctx, operands.counting(ctx, start, by, numbers.compute(ctx, "max", count, 0))
    )
    return array if dtype is None else elementwise.astype(ctx, array, dtype)


def _attribute(name: str, ctx: Context, a: Any, /) -> Any:
    return attributes.attribute(ctx, a, name)


def _vdot(ctx: Context, a: Any, b: Any, /) -> Any:
    x, y = (shaping.flat(ctx, operands.of_operand(ctx, side)) for side in (a, b))
    return products.matmul(ctx, calls.call(ctx, np.conjugate, [x], {}), y)


def _transpose(ctx: Context, a: Any, axes: Any = None) -> Any:
    return shaping.transpose(ctx, a, axes)


def _reshape(ctx: Context, a: Any, shape: Any) -> Any:
    return shaping.reshape(ctx, a, shape)


def _flip_along(axis: int, ctx: Context, m: Any) -> Any:
    return shaping.flip(ctx, m, axis)


def _copyto(ctx: Context, dst: Any, src: Any) -> None:
    subscripts.set_item(ctx, dst, ..., src)


def _average(ctx: Context, a: Any, axis: Any = None, weights: Any = None) -> Any:
    total = reductions.METHODS["sum"]
    if weights is None:
        return reductions.METHODS["mean"](ctx, a, axis)
    array, given = operands.of_operand(ctx, a), operands.of_operand(ctx, weights)
    if axis is not None and len(given.shape) == 1:
        along = memory.axis_of(ctx, axis, len(array.shape))
        given = operands.with_axes(ctx, given, [along], len(array.shape))
    elif len(given.shape) != len(array.shape):
        raise ctx.error("the weights must have the array's axes, or only the one given as `axis`")
    if not kind_of(ctx, given).type.is_float:  # or its products could wrap
        given = operands.mapped(ctx, lambda x: numbers.as_kind(ctx, x, INT), given)
    spread = shaping.broadcast_to(ctx, given, array.shape)
    weighted = operators.binary(ctx, ast.Mult(), array, spread)
    return operators.binary(ctx, ast.Div(), total(ctx, weighted, axis), total(ctx, spread, axis))


def _without_nan(name: str, ctx: Context, a: Any, axis: Any = None, **options: Any) -> Any:
    """`np.nansum` and its like."""
    is_number = operators.compare(ctx, ast.Eq(), a, a)
    if name not in ("min", "max"):
        return reductions.METHODS[name](ctx, a, axis, where=is_number, **options)
    worst = reductions.furthest(name, kind := numbers.computed(kind_of(ctx, operands.of(ctx, a))))
    found = reductions.METHODS[name](
        ctx, calls.call(ctx, np.where, [is_number, a, worst], {}), axis, **options
    )
    if not kind.type.is_float:
        return found
    some = reductions.METHODS["any"](ctx, is_number, axis, keepdims=options.get("keepdims", False))
    return calls.call(ctx, np.where, [some, found, math.nan], {})


def _array_equal(ctx: Context, a1: Any, a2: Any) -> Any:
    x, y = (operands.of_operand(ctx, side) for side in (a1, a2))
    if len(x.shape) != len(y.shape):
        return False
    same = ctx.b.all([sizes.are_equal(ctx, *pair) for pair in zip(x.shape, y.shape, strict=True)])
    every = reductions.METHODS["all"]
    return flow.choose(
        ctx, same, lambda: every(ctx, operators.compare(ctx, ast.Eq(), a1, a2)), lambda: False
    )


def _normalize(ctx: Context, v: Any, /) -> Any:
    return operators.binary(ctx, ast.Div(), v, reductions.norm(ctx, v))


calls.builtin(np.arange)(_arange)
# These serve for arrays in registers too.
FOR_ANY_ARRAY: dict[Any, Callable[..., Any]] = {
    **reductions.FUNCTIONS,
    **{
        getattr(np, "nan" + name): functools.partial(_without_nan, name)
        for name in "sum prod mean var std min max".split()
    },
    **{np.average: _average, np.diff: _diff, np.vdot: _vdot, np.copyto: _copyto},
    **{np.array_equal: _array_equal, np.allclose: products.allclose},
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **FOR_ANY_ARRAY,
    **{getattr(np, name): method for name, method in reductions.RUNNING.items()},
    **{getattr(np, x): getattr(products, x) for x in ("matmul", "dot", "inner", "outer")},
    **{
        getattr(np, x): getattr(shaping, x) for x in ("ravel", "swapaxes", "squeeze", "expand_dims")
    },
    **{getattr(np, x): getattr(shaping, x) for x in ("broadcast_to", "flip", "diagonal")},
    **{getattr(np, x): functools.partial(_attribute, x) for x in ("shape", "size", "ndim")},
    **{np.transpose: _transpose, np.reshape: _reshape, np.trace: trace, np.take: take},
    **{np.array: _array, np.copy: nests.copied, np.asarray: _asarray},
    **{np.full_like: _full_like, intrinsics.normalize: _normalize},
    **{intrinsics.length: reductions.norm, intrinsics.dot: products.dot},
    **{getattr(np, x): getattr(joining, x) for x in ("concatenate", "stack", "roll")},
    **{np.fliplr: functools.partial(_flip_along, 1), np.flipud: functools.partial(_flip_along, 0)},
    np.zeros_like: functools.partial(_filled_like, 0),
    np.empty_like: functools.partial(_filled_like, 0),
    np.ones_like: functools.partial(_filled_like, 1),
}
