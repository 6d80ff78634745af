"""Structs, vectors and lists: making them, and reading and changing their fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.frontend import flow, limits, numbers
from cubepy.frontend.context import Context
from cubepy.frontend.values import Kind, Record, Scalar, describe
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector


def is_vector(value: Any) -> bool:
    return isinstance(value, Record) and value.cls is Vector


def make_vector(ctx: Context, items: Sequence[Any]) -> Record:
    if not 0 < len(items) <= limits.VECTOR_LENGTH:
        raise ctx.error(f"a vector has 1 to {limits.VECTOR_LENGTH} elements, not {len(items)}")
    values = [numbers.number(ctx, item) for item in items]
    kind = numbers.promote(ctx, values)
    if any(isinstance(value, Scalar) for value in values):
        return Record(Vector, tuple(numbers.as_kind(ctx, value, kind) for value in values))
    return Record(Vector, tuple(float(v) if kind.type.is_float else v for v in values))  # type: ignore[arg-type]


def elementwise(ctx: Context, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Applies a function of numbers, element by element if there are vectors among them."""
    lengths = {len(operand.initial) for operand in operands if is_vector(operand)}
    if not lengths:
        return function(*(numbers.number(ctx, operand) for operand in operands))
    if len(lengths) > 1:
        raise ctx.error(f"vectors of different lengths: {' and '.join(map(str, sorted(lengths)))}")
    (length,) = lengths
    columns = [fields(ctx, x) if is_vector(x) else [x] * length for x in operands]
    rows = zip(*columns, strict=True)
    return make_vector(ctx, [function(*(numbers.number(ctx, x) for x in row)) for row in rows])


def fields(ctx: Context, record: Record) -> list[Any]:
    return [
        flow.readable(ctx, field, f"a field of {describe(record)}") for field in ctx.fields(record)
    ]


def field_index(record: Record, name: str) -> int | None:
    info = struct_info(record.cls)
    names = list(info.fields) if info else list("xyzw"[: len(record.initial)] * is_vector(record))
    return names.index(name) if name in names else None


def as_element(ctx: Context, vector: Record, index: int, value: Any) -> Any:
    """A value on its way into a vector, which keeps its type as an array does."""
    current = numbers.number(ctx, ctx.fields(vector)[index])
    kind: Kind = numbers.kind_of(ctx, current)
    if kind.weak:
        kind = numbers.promote(
            ctx, (numbers.as_kind(ctx, current, kind), numbers.number(ctx, value))
        )
    return Scalar(numbers.stored(ctx, value, kind.type, f"a vector of {kind}"), kind.weak)


def set_field(ctx: Context, record: Record, index: int, value: Any) -> None:
    if record.frozen:
        raise ctx.error(
            f"cannot change this {record.cls.__name__}: the branch or loop at {record.frozen} "
            "chose between it and another, and the change would not reach its other names",
            "make a new one with the changed field, and assign that",
        )
    ctx.bind((record, index), value)
