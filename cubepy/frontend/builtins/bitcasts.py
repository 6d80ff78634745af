"""`bitcast`: the same bits as another number, or as a vector."""

from __future__ import annotations

from typing import Any

from cubepy.frontend.core import limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Complex, Record, Scalar, describe
from cubepy.frontend.operations import attributes, elementwise, records
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import Value, const
from cubepy.ir.types import BOOL, DType, VectorType, scalar_type, unsigned
from cubepy.lang import intrinsics
from cubepy.lang.annotations import item_type
from cubepy.lang.types import Vector, VectorOf


@builtin(intrinsics.bitcast, always=True)
def bitcast(ctx: Context, dtype: Any, value: Any) -> Any:
    """A vector keeps its length if its elements have the width of `dtype`."""
    is_vector = isinstance(dtype, VectorOf)
    to = ctx.python(item_type, dtype, ctx.frame.bound) if is_vector else scalar_type(dtype)
    if to is None or (isinstance(to, VectorType) and to.length > limits.VECTOR_LENGTH):
        raise ctx.error(f"expected a type such as f32 or u32, found {describe(dtype)}")
    if isinstance(to, VectorType):
        parts = _regrouped(ctx, _bits_of(ctx, value), to.element, to.length, value)
        return Record(Vector, tuple(parts), shape=to.shape)
    if records.is_vector(value) and attributes.attribute(ctx, value, "dtype").bits != to.bits:
        return _regrouped(ctx, _bits_of(ctx, value), to, 1, value)[0]
    return elementwise.apply(ctx, lambda x: _regrouped(ctx, _bits_of(ctx, x), to, 1, x)[0], [value])


def _bits_of(ctx: Context, value: Any) -> list[Value]:
    parts = records.fields(ctx, value) if records.is_vector(value) else [value]
    return [half.value for part in parts for half in numbers.as_scalar(ctx, part).parts]


def _regrouped(ctx: Context, given: list[Value], to: DType, count: int, whole: Any) -> list[Scalar]:
    """The first element has the lowest bits, as in memory."""
    if to.is_complex:
        parts = _regrouped(ctx, given, to.part, 2 * count, whole)
        return list(map(Complex, parts[::2], parts[1::2]))
    b, width = ctx.b, given[0].type.bits
    if to is BOOL or given[0].type is BOOL:
        raise ctx.error("a bool cannot be bitcast", "compare with 0, or cast it")
    if sum(x.type.bits for x in given) != to.bits * count:
        total, wanted = width * len(given), f"{count} of {to}" if count > 1 else to
        split = f"a Vector[{to}, {total // to.bits}], or " * (
            total > to.bits and not total % to.bits
        )
        raise ctx.error(
            f"cannot bitcast {describe(whole)} ({total} bits) to {wanted} ({to.bits * count} bits)",
            f"bitcast to {split}a type of {total} bits; to convert the value, write {to}(...)",
        )
    if width != to.bits:
        bits, made = [b.op("bitcast", x, type=unsigned(width)) for x in given], unsigned(to.bits)
        if width > to.bits:
            shifts = range(0, width, to.bits)
            given = [b.cast(b.op("shr", x, shift), made) for x in bits for shift in shifts]
        else:
            given = [const(made, 0)] * count
            for n, x in enumerate(bits):
                at, shift = divmod(n * width, to.bits)
                given[at] = b.op("or", given[at], b.op("shl", b.cast(x, made), shift))
    return [Scalar(b.op("bitcast", x, type=to)) for x in given]
