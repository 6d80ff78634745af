"""Views of the same bytes as other items: `.view(dtype)`, a struct's field, `.real`, `.imag`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions import (
    nests,
    operands,
    sizes,
)
from cubepy.frontend.array_expressions.expression import Expression
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, View, describe
from cubepy.frontend.operations import (
    calls,
    memory,
)
from cubepy.ir.facts import SMALL_TENSOR
from cubepy.ir.nodes import TRUE, Buffer
from cubepy.ir.types import BOOL, DType, StructType, VectorType, scalar_type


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
