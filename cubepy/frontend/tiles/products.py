"""Matrix products of tiles: `tile.mma` and `@`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.frontend.core import numbers, precision
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import BOOLEAN, Complex, Scalar, Tile
from cubepy.frontend.operations import calls, elementwise
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.tiles import shaping
from cubepy.ir.nodes import Value
from cubepy.ir.types import bf16, f16
from cubepy.lang import tiles as lang


@builtin(lang.mma, always=True)
def _mma(ctx: Context, a: Any, b: Any, acc: Any, *, tf32: Any = False) -> Any:
    left, right, start = (shaping.as_tile(ctx, x) for x in (a, b, acc))
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[-1] != right.shape[-2]:
        raise ctx.error(f"tiles of shapes {left.shape} and {right.shape} cannot be multiplied")
    outer = [
        Tile(shaping.with_size(x.shape, len(x.shape) + axis, 1), x.element)
        for x, axis in ((left, -1), (right, -2))
    ]
    shape = shaping.common_shape(ctx, outer)
    start = shaping.broadcast_to(ctx, start, shape)
    if isinstance(start.element, Complex):
        return calls.call_prelude(ctx, _complex_mma, left, right, start, tf32)
    if numbers.is_complex(left.element) or numbers.is_complex(right.element):
        raise ctx.error(f"complex products cannot be added to a tile of {start.element.kind}")
    kind, dtype = numbers.sum_of_products(ctx, left.element, right.element, start.element, "tile")
    factors = _factors(ctx, left.element.value, right.element.value)
    args = [*factors, numbers.convert(ctx, start.element, dtype)]
    attrs = {"left": left.shape, "right": right.shape, "tf32": shaping.flag(ctx, tf32, "`tf32`")}
    result = ctx.b.op("tile_mma", *args, type=dtype, **attrs)
    if numbers.is_half(kind):
        return shaping.make(ctx, shape, precision.unrounded(ctx, result, kind))
    return shaping.make(ctx, shape, numbers.as_kind(ctx, Scalar(result), kind))


def _complex_mma(a: Any, b: Any, acc: Any, tf32: Any) -> Any:
    real, imag = lang.mma(a.real, b.real, acc.real, tf32=tf32), acc.imag
    if a.dtype.is_complex:
        imag = lang.mma(a.imag, b.real, imag, tf32=tf32)
    if b.dtype.is_complex:
        imag = lang.mma(a.real, b.imag, imag, tf32=tf32)
    if a.dtype.is_complex and b.dtype.is_complex:
        real = lang.mma(-a.imag, b.imag, real, tf32=tf32)
    return complex(real, imag)


def _factors(ctx: Context, *factors: Value) -> Sequence[Value]:
    """An 8-bit float becomes a 16-bit one, which holds it exactly, if tensor cores need that."""
    types = {x.type for x in factors if not x.type.is_fp8}
    if not types and not ctx.target.has("fp8"):
        types = {f16}
    if not (ctx.target.has("mma") and types in ({f16}, {bf16})):
        return factors
    return [ctx.b.cast(x, *types) for x in factors]


def matmul(ctx: Context, a: Any, b: Any) -> Any:
    """`a @ b`: a tile of one axis is a row on the left and a column on the right."""
    left, right = shaping.as_tile(ctx, a), shaping.as_tile(ctx, b)
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-2:][0]:
        raise ctx.error(f"tiles of shapes {left.shape} and {right.shape} cannot be multiplied")
    row = shaping.reshape(ctx, left, (1, -1)) if len(left.shape) == 1 else left
    column = shaping.reshape(ctx, right, (-1, 1)) if len(right.shape) == 1 else right
    zero = numbers.as_kind(ctx, 0, numbers.arithmetic_kind(ctx, [left.element, right.element]))
    product = _mma(ctx, row, column, zero)
    if left.element.kind == right.element.kind == BOOLEAN:
        product = elementwise.astype(ctx, product, bool)
    *batch, m, n = product.shape
    return shaping.reshape(ctx, product, (*batch, *[m] * (row is left), *[n] * (column is right)))
