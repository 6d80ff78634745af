"""Products, lengths and NumPy's reductions, for arguments whose kind has no overload of its own.

Each turns tuples and lists into arrays, and then uses an operator or a method.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import expression, operands
from cubepy.frontend.core import hints, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, Tile, View, class_of, describe
from cubepy.frontend.operations import attributes, calls, iteration, operators, records, subscripts
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.frontend.tiles import tile_prelude
from cubepy.lang import intrinsics, maths


@builtin(intrinsics.dot, always=True)
@builtin(np.dot)
def _dot(ctx: Context, a: Any, b: Any) -> Any:
    def operand(x: Any) -> Any:
        has_axes = isinstance(x, View | Tile | np.ndarray) and len(x.shape) <= 2
        return x if has_axes else records.as_vector(ctx, x)

    return operators.binary(ctx, ast.MatMult(), operand(a), operand(b))


@builtin(np.matmul)
def _matmul(ctx: Context, a: Any, b: Any, /) -> Any:
    return operators.binary(ctx, ast.MatMult(), a, b)


@builtin(intrinsics.length, always=True)
def _length(ctx: Context, v: Any) -> Any:
    if numbers.is_complex(square := _dot(ctx, v, v)):
        square = _dot(ctx, calls.call(ctx, np.conjugate, [v], {}), v).real
    return calls.call(ctx, maths.sqrt, [square], {})


@builtin(intrinsics.normalize, always=True)
def _normalize(ctx: Context, v: Any) -> Any:
    v = records.as_vector(ctx, v) if isinstance(v, tuple) else v
    return operators.binary(ctx, ast.Div(), v, _length(ctx, v))


@builtin(math.dist)
def _dist(ctx: Context, p: Any, q: Any, /) -> Any:
    def point(x: Any) -> Any:
        return x if operands.is_array(x) else tuple(iteration.items_of(ctx, x, "a point"))

    both = operands.of(ctx, (point(p), point(q)))
    if len(both.shape) != 2:
        raise ctx.error("dist() needs two sequences of numbers")
    if not expression.kind_of(ctx, both).type.is_float:  # or their difference could wrap
        both = operands.mapped(ctx, lambda x: numbers.as_kind(ctx, x, INT), both)
    a, b = (subscripts.item(ctx, both, n) for n in range(2))
    if records.is_vector(offsets := operators.binary(ctx, ast.Sub(), a, b)):
        return calls.call(ctx, math.hypot, records.fields(ctx, offsets), {})
    return calls.call(ctx, functools.reduce, [math.hypot, offsets, 0.0], {})


@builtin(np.linalg.norm)
def _norm(ctx: Context, v: Any, /, *args: Any, **kwargs: Any) -> Any:
    if class_of(v) in (tuple, list):
        return calls.call(ctx, np.linalg.norm, [_as_array(ctx, v), *args], kwargs)
    return calls.call(ctx, intrinsics.length, [v, *args], kwargs)


def _as_array(ctx: Context, items: Any) -> Any:
    """A tuple or a list, as NumPy's functions take it."""
    if any(map(operands.is_lazy, records.as_tuple(ctx, items))):
        return calls.call(ctx, np.stack, [items], {})
    return records.as_vector(ctx, items)


def _as_method(name: str, ctx: Context, items: Any, /, *args: Any, **kwargs: Any) -> Any:
    if class_of(items) in (tuple, list):
        items = _as_array(ctx, items)
    elif not (isinstance(items, View | Tile) or records.is_vector(items)):
        raise ctx.error(f"np.{name}() needs a vector, an array or a tile, not {describe(items)}")
    return calls.call(ctx, attributes.attribute(ctx, items, name), list(args), kwargs)


def _on_tile(helper: Callable[..., Any], ctx: Context, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Tile):
        hint = hints.for_call(None, helper.__name__.removesuffix("_like"))
        raise ctx.error(f"np.{helper.__name__}() needs a tile, not {describe(x)}", hint)
    return calls.call(ctx, as_kernel_code(helper), [x, *args], kwargs)


for _name in (
    "sum prod mean var std min max argmin argmax any all cumsum "
    "reshape ravel squeeze transpose swapaxes"
).split():
    builtin(getattr(np, _name))(functools.partial(_as_method, _name))
for _helper in tile_prelude.FUNCTIONS:
    builtin(getattr(np, _helper.__name__))(functools.partial(_on_tile, _helper))
