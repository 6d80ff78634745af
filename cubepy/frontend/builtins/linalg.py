"""Linear algebra on arrays of a comptime shape: `np.linalg`, `polar`, and products of vectors."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import sizes
from cubepy.frontend.builtins import linalg_forms, linalg_gradients  # noqa: F401  (it adds rules)
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.placement import Placement
from cubepy.frontend.core.values import Kind, Record, describe, make_tuple
from cubepy.frontend.objects import array_functions, products
from cubepy.frontend.operations import calls, decorators, elementwise, iteration, operators, records
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.types import f32
from cubepy.lang import intrinsics, linalg
from cubepy.lang.types import Vector


def _as_matrix(ctx: Context, name: str, value: Any, is_square: bool) -> Record:
    matrix = array_functions.as_array(ctx, value)
    if len(matrix.shape) != 2 or (is_square and matrix.shape[0] != matrix.shape[1]):
        raise ctx.error(f"{name}() needs a {'square ' * is_square}matrix, not {describe(matrix)}")
    return matrix


def _run(
    ctx: Context, form: Callable[..., Any], arrays: list[Record], *args: Any, **kw: Any
) -> Any:
    """Inlines a routine, on arrays of one float type. Those of 16 bits are worked on as f32."""
    kinds = [numbers.computed(records.kind_of(ctx, array)) for array in arrays]
    if form not in linalg_forms.OF_COMPLEX and any(kind.type.is_complex for kind in kinds):
        raise ctx.error(f"in a kernel, {form.__name__}() needs real numbers")
    floats = [numbers.computed(kind) for kind in kinds if kind.type.kind in "fc"] or [ctx.float]
    kind = functools.reduce(lambda a, b: numbers.join(a, b) or a, floats)
    working = Kind(f32) if numbers.is_half(kind) else Kind(kind.type)

    def converted(array: Record) -> Record:
        items = (numbers.number(ctx, x) for x in records.fields(ctx, array))
        elements = tuple(numbers.as_kind(ctx, x, working) for x in items)
        return Record(Vector, elements, shape=array.shape, is_own=True)

    def finished(result: Any) -> Any:
        if isinstance(result, tuple):
            return make_tuple(type(result), map(finished, result))
        if records.is_vector(result):
            result.sites = frozenset()  # it gets one from the name that it is given
        return elementwise.astype(ctx, result, kind.type) if numbers.is_half(kind) else result

    # The routines' indexes are within bounds, and their arrays are meant for registers.
    outer = ctx.checked, ctx.placement
    ctx.checked, ctx.placement = False, Placement()
    try:
        given = [*map(converted, arrays), *args]
        return finished(calls.call(ctx, decorators.as_kernel_code(form), given, kw))
    finally:
        ctx.checked, ctx.placement = outer


def _stacked(ctx: Context, results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        parts = (_stacked(ctx, list(part)) for part in zip(*results, strict=True))
        return make_tuple(type(results[0]), parts)
    return records.as_vector(ctx, tuple(results))


def _of_matrix(form: Any, is_square: bool, ctx: Context, a: Any, *args: Any, **kwargs: Any) -> Any:
    if len(array_functions.shape_of(a)) > 2:
        stack = iteration.items_of(ctx, a, "a stack of matrices")
        return _stacked(ctx, [_of_matrix(form, is_square, ctx, x, *args, **kwargs) for x in stack])
    matrix = _as_matrix(ctx, form.__name__, a, is_square)
    if form not in linalg_forms.WITH_TOLERANCE:
        args = ctx.comptime(args, f"an option of {form.__name__}()")
        kwargs = {name: ctx.comptime(value, f"`{name}`") for name, value in kwargs.items()}
    return _run(ctx, form, [matrix], *args, **kwargs)


for _forms, _is_square in ((linalg_forms.OF_SQUARE, True), (linalg_forms.OF_ANY_SHAPE, False)):
    for _form in _forms:
        _function = getattr(linalg, _form.__name__, None) or getattr(np.linalg, _form.__name__)
        builtin(_function)(functools.partial(_of_matrix, _form, _is_square))


@builtin(np.linalg.solve)
def _solve(ctx: Context, a: Any, b: Any) -> Any:
    matrix = _as_matrix(ctx, "solve", a, True)
    is_vector = len(array_functions.shape_of(b)) == 1
    sides = array_functions.as_array(ctx, b, matrix.shape[:1] if is_vector else ())
    if len(sides.shape) > 2 or sides.shape[0] != matrix.shape[0]:
        raise ctx.error(f"solve() cannot take {describe(sides)} with {describe(matrix)}")
    return _run(ctx, linalg_forms.solve, [matrix, sides])


@builtin(np.linalg.matrix_power)
def _matrix_power(ctx: Context, a: Any, n: Any) -> Any:
    matrix, power = _as_matrix(ctx, "matrix_power", a, True), ctx.comptime_int(n, "the power")
    return calls.call_prelude(ctx, linalg_forms.matrix_power, matrix, power)


def _product(function: Any, ctx: Context, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, options = array_functions.options(ctx, function.__name__, args, kwargs)
    sides = [array_functions.as_array(ctx, x) for x in (a, b)]
    return products.by_numpy(ctx, lambda x, y: function(x, y, *given, **options), sides)


for _function in (np.outer, np.linalg.outer, np.inner, np.kron, np.tensordot, np.convolve):
    builtin(_function)(functools.partial(_product, _function))


@builtin(np.einsum)
def _einsum(ctx: Context, subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise ctx.error("in a kernel, einsum() takes a comptime string first")
    arrays = [array_functions.as_array(ctx, x) for x in operands]
    return products.by_numpy(ctx, functools.partial(np.einsum, subscripts), arrays)


@builtin(np.linalg.multi_dot)
def _multi_dot(ctx: Context, arrays: Any) -> Any:
    given = [array_functions.as_array(ctx, x) for x in iteration.items_of(ctx, arrays, "the list")]
    return products.by_numpy(ctx, lambda *factors: np.linalg.multi_dot(factors), given)


@builtin(intrinsics.cross, always=True)
@builtin(np.cross, np.linalg.cross)
def _cross(ctx: Context, a: Any, b: Any) -> Any:
    """Of two vectors of 2 it is a number. A length that only run time knows must be the other's."""
    known = [sizes.expected(ctx, size) for x in (a, b) for size in array_functions.shape_of(x)]
    length = 2 if 2 in known else 3
    sides = [array_functions.as_array(ctx, x, (length,)) for x in (a, b)]
    if any(side.shape not in ((2,), (3,)) for side in sides):
        raise ctx.error("cross() needs two vectors of 3, or of 2")
    both = records.joined(ctx, [x for side in sides for x in records.fields(ctx, side)])
    x, y = both[: sides[0].shape[0]], both[sides[0].shape[0] :]

    def component(i: int, j: int) -> Any:
        first, second = (
            operators.binary(ctx, ast.Mult(), x[p], y[q]) if p < len(x) and q < len(y) else 0
            for p, q in ((i, j), (j, i))
        )
        return operators.binary(ctx, ast.Sub(), first, second)

    if len(x) == len(y) == 2:
        return component(0, 1)
    items = [component(1, 2), component(2, 0), component(0, 1)]
    return records.make_array(ctx, (3,), items, all(side.is_own for side in sides))
