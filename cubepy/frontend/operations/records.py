"""Structs, vectors and lists: making them, and reading and changing their fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from cubepy.frontend.core import aliases, flow, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.lost_changes import Change
from cubepy.frontend.core.values import (
    Kind,
    Record,
    Scalar,
    Unreadable,
    class_of,
    describe,
    is_host_vector,
)
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector

_NUMBERS = frozenset([Scalar, int, float])


def is_vector(value: Any) -> bool:
    return isinstance(value, Record) and value.cls is Vector


def make_vector(ctx: Context, items: Sequence[Any]) -> Record:
    if not 0 < len(items) <= limits.VECTOR_LENGTH:
        raise ctx.error(f"a vector has 1 to {limits.VECTOR_LENGTH} elements, not {len(items)}")
    values = [numbers.number(ctx, item) for item in items]
    kind = numbers.promote(ctx, values)
    if any(isinstance(value, Scalar) for value in values):
        return Record(Vector, tuple(numbers.as_kind(ctx, value, kind) for value in values))
    plain = {"b": bool, "i": int, "f": float, "c": complex}[kind.type.kind]
    return Record(Vector, tuple(ctx.python(plain, value) for value in values))


def implicit_vectors(operands: Sequence[Any]) -> list[int]:
    """The positions of operands that become vectors: NumPy rows, and sequences beside a vector."""
    if _NUMBERS.issuperset(map(type, operands)):
        return []
    sequences = (tuple, list) if any(map(is_vector, operands)) else ()
    return [n for n, x in enumerate(operands) if is_host_vector(x) or class_of(x) in sequences]


def as_vector(ctx: Context, items: Any) -> Record:
    """A vector itself, or one of the numbers in a tuple, list or NumPy array."""
    if is_vector(items):
        return cast(Record, items)
    if not (is_host_vector(items) or class_of(items) in (tuple, list)):
        raise ctx.error(f"expected a vector, found {describe(items)}")
    return make_vector(ctx, fields(ctx, items) if isinstance(items, Record) else list(items))


def fields(ctx: Context, record: Record) -> list[Any]:
    found = ctx.fields(record)
    for value in found:
        if isinstance(value, Unreadable):
            flow.readable(ctx, value, f"a field of {describe(record)}")
    return found


def field(ctx: Context, record: Record, index: int, name: str = "") -> Any:
    binding = ctx.read((record, index))
    value = binding.value if binding else record.initial[index]
    return flow.readable(ctx, value, name or f"a field of {describe(record)}")


def field_index(record: Record, name: str) -> int | None:
    info = struct_info(record.cls)
    names = list(info.fields) if info else list("xyzw"[: len(record.initial)] * is_vector(record))
    return names.index(name) if name in names else None


def as_element(ctx: Context, vector: Record, index: int, value: Any) -> Any:
    """Converts a value that is assigned to a vector's element: like an array, it keeps its type."""
    old = ctx.fields(vector, ctx.env)[index]
    current = numbers.number(ctx, flow.readable(ctx, old, f"a field of {describe(vector)}"))
    kind: Kind = numbers.kind_of(ctx, current)
    if kind.weak:
        kind = numbers.promote(
            ctx, (numbers.as_kind(ctx, current, kind), numbers.number(ctx, value))
        )
    stored = numbers.as_stored(ctx, value, kind.type, f"a vector of {kind}")
    return (
        numbers.as_kind(ctx, stored, kind)
        if kind.type.is_complex
        else Scalar(stored.value, kind.weak)
    )


def _changeable(ctx: Context, record: Record) -> None:
    if record.frozen:
        raise ctx.error(
            f"cannot change this {record.cls.__name__}: {record.frozen}",
            "make a new one with the change, or copy it first with copy.copy(...)",
        )


def set_field(ctx: Context, record: Record, index: int, value: Any) -> None:
    _changeable(ctx, record)
    if record.selected_at:
        _invalidate_aliases(ctx, record, index)
    ctx.bind(key := (record, index), value)
    if record in ctx.changes.arguments:
        ctx.note_change(Change(key, ctx.env[key].made))
    if is_vector(record):
        aliases.after_assignment(ctx, record, index)


def _invalidate_aliases(ctx: Context, record: Record, index: int) -> None:
    """Makes this field unreadable in every record that may be this one."""
    unreadable = Unreadable(
        f"`{{name}}` may or may not have been changed through another name at {ctx.b.location}, "
        f"since {record.selected_at} chose between objects at run time, or converted one",
        "change a copy there, made with copy.copy(...)",
    )
    ctx.steps += len(ctx.may_alias.records) // 4
    for other in ctx.may_alias.candidates(record):
        ctx.bind((other, index), unreadable)


def change_list(ctx: Context, record: Record, change: Callable[[list[Any]], Any]) -> Any:
    """Applies `change` to a Python list of the items. Run-time control flow must not enclose it."""
    _changeable(ctx, record)
    if record.created < ctx.b.region.opened or record.selected_at:
        raise ctx.error(
            "a list's length and order cannot depend on a run-time branch or loop",
            "unroll the loop, or use a local array and a count",
        )
    items = fields(ctx, record)
    for index in range(len(items)):
        ctx.env.pop((record, index), None)
    result = ctx.python(change, items)
    if len(items) > limits.UNROLLED_COPIES:
        raise ctx.error(f"this list has more items than the limit of {limits.UNROLLED_COPIES}")
    ctx.steps += len(items) // 16  # so that the limit on size also bounds this work
    record.initial = tuple(items)
    return result


def as_tuple(ctx: Context, value: Any) -> Any:
    """A list as a tuple, for an argument that may be either. Anything else is returned as it is."""
    if isinstance(value, Record) and value.cls is list:
        return tuple(fields(ctx, value))
    return tuple(value) if isinstance(value, list) else value


def copy(ctx: Context, record: Record, /) -> Record:
    return Record(record.cls, tuple(fields(ctx, record)))


def type_of(ctx: Context, value: Any, /) -> Any:
    """`type(value)`, for a struct, a list or a tuple."""
    return class_of(value)
