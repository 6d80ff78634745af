"""NumPy's other functions on views and expressions, and the table of them all."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from dataclasses import replace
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
from cubepy.frontend.array_expressions.expression import Expression, kind_of
from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import INT, Integer, View, describe
from cubepy.frontend.operations import (
    attributes,
    calls,
    elementwise,
    iteration,
    memory,
    operators,
    subscripts,
)
from cubepy.ir.facts import SMALL_TENSOR
from cubepy.ir.nodes import TRUE, Buffer
from cubepy.ir.types import BOOL, DType, StructType, VectorType, scalar_type
from cubepy.lang import intrinsics


def reinterpreted(ctx: Context, view: View, dtype: Any, /) -> View:
    """`view.view(dtype)`: the same bytes as other items, regrouped along the last axis."""
    view, new = operands.as_numbers(ctx, view), scalar_type(dtype)
    if new is None or (new is BOOL and view.item is not BOOL):
        raise ctx.error(f"view() needs a sized type such as f32 or u8, not {describe(dtype)}")
    if any(buffer.space == "constant" for buffer in view.buffers) or ctx.weak_tables & {
        *view.buffers
    }:
        raise ctx.error("view() needs an array of a sized type that is not a constant table")
    old, size = view.item.itemsize, new.itemsize
    if old != size and not view.shape:
        raise ctx.error(f"an array with no axes cannot be viewed as {new}, which has another size")
    if min(buffer.alignment for buffer in view.buffers) < new.part.itemsize > old:
        raise ctx.error(
            f"`{view.name}` is not aligned to {new.part.itemsize} bytes, as {new} must be",
            "pass it as a tensor of that type",
        )
    unit = new.part.itemsize
    for buffer in view.buffers if new is not view.item else ():
        buffer.retyped = True
        buffer.small = buffer.small and _is_small(ctx, buffer, unit)
    in_bytes = memory.in_units(ctx, view, 1)
    shape, strides, tests = list(view.shape), list(in_bytes.strides), []
    if old != size:
        is_dense = sizes.holds(ctx, "eq", strides[-1], old)
        is_dense = ctx.b.op("or", is_dense, sizes.op(ctx, "le", shape[-1], 1))
        total = numbers.compute(ctx, "mul", shape[-1], old)
        tests += [(is_dense, "its last axis is not contiguous")]
        tests += [(_divides(ctx, size, total), f"its last axis is no multiple of {size} bytes")]
        shape[-1], strides[-1] = _quotient(ctx, total, size), size
    if (isinstance(view.item, DType) and unit > view.item.part.itemsize) or isinstance(
        view.item, StructType
    ):
        is_aligned = ctx.b.all([_divides(ctx, unit, x) for x in (in_bytes.offset, *strides)])
        tests += [(is_aligned, f"its items would not lie at multiples of {unit} bytes")]
    for test, why in tests:
        ctx.require(test, f"`{view.name}` cannot be viewed as {new}: {why}")
    offset, *strides = (_quotient(ctx, x, unit) for x in (in_bytes.offset, *strides))
    found = replace(view, item=new, offset=offset, shape=(*shape,), strides=(*strides,), unit=unit)
    fits = ctx.b.all([test for test, _ in tests])
    return memory.guarded(ctx, found, fits) if ctx.checked and shape else found


def _is_small(ctx: Context, buffer: Buffer, unit: int) -> bool:
    """Whether its indexes still fit in 31 bits when they count units of this many bytes."""
    if (whole := ctx.arrays.arguments.get(buffer)) is None or unit >= buffer.item.itemsize:
        return True
    span: Integer = 1
    for size, stride in zip(whole.shape, whole.strides, strict=True):
        span = sizes.compute(
            ctx, "add", span, sizes.op(ctx, "mul", size, sizes.op(ctx, "abs", stride))
        )
    return sizes.holds(ctx, "le", span, SMALL_TENSOR * unit // buffer.item.itemsize) is TRUE


def _divides(ctx: Context, divisor: int, size: Any) -> Any:
    terms = {factors: n for factors, n in sizes.terms_of(ctx, size).items() if n % divisor}
    return sizes.op(ctx, "eq", sizes.op(ctx, "mod", sizes.from_terms(ctx, terms), divisor), 0)


def _quotient(ctx: Context, size: Any, divisor: int) -> Any:
    """`size // divisor`, with each term that is a multiple divided by itself."""
    terms = sizes.terms_of(ctx, size)
    whole = {factors: n // divisor for factors, n in terms.items() if n % divisor == 0}
    rest = sizes.from_terms(ctx, {x: n for x, n in terms.items() if x not in whole})
    return sizes.compute(
        ctx, "add", sizes.from_terms(ctx, whole), sizes.op(ctx, "floordiv", rest, divisor)
    )


def _member(ctx: Context, view: View, item: Any, byte: int) -> View:
    unit = math.gcd(view.item.itemsize, byte, item.itemsize)
    view = memory.in_units(ctx, view, unit)
    offset = numbers.compute(ctx, "add", view.offset, byte // unit)
    return replace(view, item=item, offset=offset, unit=unit)


def field(ctx: Context, view: View, name: str) -> View:
    """`view["mass"]`: one field of each struct."""
    if not isinstance(item := view.item, StructType) or name not in dict(item.fields):
        raise ctx.error(f"{describe(view)} has no field {name!r}")
    member = dict(item.fields)[name]
    found = _member(ctx, view, member, item.offset(name))
    return operands.as_numbers(ctx, found) if isinstance(member, VectorType) else found


def part(name: str, ctx: Context, array: View | Expression) -> Any:
    """`.real` and `.imag`. Of a view they are views."""
    if isinstance(array, View):
        view = operands.as_numbers(ctx, array)
        if isinstance(item := view.item, DType) and item.is_complex:
            return _member(ctx, view, item.part, item.part.itemsize * (name == "imag"))
        if name == "real":
            return array
    return nests.elementwise(ctx, lambda x: calls.call(ctx, getattr(np, name), [x], {}), [array])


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
STATISTICS: dict[Any, Callable[..., Any]] = {
    **reductions.FUNCTIONS,
    **{
        getattr(np, "nan" + name): functools.partial(_without_nan, name)
        for name in "sum prod mean var std min max".split()
    },
    np.average: _average,
}
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **STATISTICS,
    **{getattr(np, name): method for name, method in reductions.RUNNING.items()},
    **{
        getattr(np, x): getattr(products, x)
        for x in ("matmul", "dot", "inner", "outer", "allclose")
    },
    **{
        getattr(np, x): getattr(shaping, x) for x in ("ravel", "swapaxes", "squeeze", "expand_dims")
    },
    **{getattr(np, x): getattr(shaping, x) for x in ("broadcast_to", "flip", "diagonal")},
    **{getattr(np, x): functools.partial(_attribute, x) for x in ("shape", "size", "ndim")},
    **{np.transpose: _transpose, np.reshape: _reshape, np.trace: trace, np.take: take},
    **{np.array: _array, np.copy: nests.copied, np.asarray: _asarray, np.diff: _diff},
    **{np.full_like: _full_like, np.vdot: _vdot, intrinsics.normalize: _normalize},
    **{intrinsics.length: reductions.norm, intrinsics.dot: products.dot},
    **{getattr(np, x): getattr(joining, x) for x in ("concatenate", "stack", "roll")},
    **{np.copyto: _copyto, np.array_equal: _array_equal},
    **{np.fliplr: functools.partial(_flip_along, 1), np.flipud: functools.partial(_flip_along, 0)},
    np.zeros_like: functools.partial(_filled_like, 0),
    np.empty_like: functools.partial(_filled_like, 0),
    np.ones_like: functools.partial(_filled_like, 1),
}
