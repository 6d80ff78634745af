"""Structs, lists and arrays in registers: making them, and reading and changing their fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from cubepy.frontend.core import arithmetic, flow, limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.lost_changes import Change
from cubepy.frontend.core.values import (
    Kind,
    Part,
    Record,
    Scalar,
    Unreadable,
    class_of,
    describe,
    is_host_vector,
    literal,
)
from cubepy.ir.types import i64
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector

_NUMBERS = frozenset([Scalar, int, float])


def is_vector(value: Any) -> bool:
    """Whether it is an array in registers, of any rank."""
    return isinstance(value, Record) and value.cls is Vector


def check_size(ctx: Context, shape: tuple[int, ...]) -> None:
    if not 0 < (size := math.prod(shape)) <= limits.ARRAY_ELEMENTS:
        raise ctx.error(
            f"an array in registers has 1 to {limits.ARRAY_ELEMENTS} elements, not {size}"
        )


def within_limits(ctx: Context, array: Record) -> Record:
    check_size(ctx, array.shape)
    return array


def make_vector(ctx: Context, items: Sequence[Any]) -> Record:
    if not 0 < len(items) <= limits.VECTOR_LENGTH:
        raise ctx.error(f"a vector has 1 to {limits.VECTOR_LENGTH} elements, not {len(items)}")
    return make_array(ctx, (len(items),), items, is_own=False)


def make_array(
    ctx: Context, shape: Sequence[int], items: Sequence[Any], is_own: bool = True
) -> Record:
    """An array of these numbers, row by row, in their common type."""
    check_size(ctx, shape := tuple(shape))
    values = [numbers.number(ctx, item) for item in items]
    kind = numbers.promote(ctx, values)
    if any(isinstance(value, Scalar) for value in values):
        elements = tuple(numbers.as_kind(ctx, value, kind) for value in values)
        return Record(Vector, elements, shape=shape, is_own=is_own)
    plain = {"b": bool, "i": int, "f": float, "c": complex}[kind.type.kind]
    literals = tuple(ctx.python(plain, value) for value in values)
    if is_own and plain is int and all(i64.min <= x <= i64.max for x in literals):
        literals = tuple(map(np.int64, literals))  # as the items of a global array are
    return Record(Vector, literals, shape=shape, is_own=is_own)


def is_narrow_integer(value: Any, bits: int = 32) -> bool:
    """Whether it is an integer of a sized type that has at most so many bits."""
    x = numbers.as_number(value)
    return isinstance(x, Scalar) and x.kind.type.is_integer and x.kind.type.bits <= bits


def as_typed(ctx: Context, element: Any) -> Any:
    """A comptime integer in an array is an `int`. As a literal it would adopt a narrower type."""
    return numbers.as_scalar(ctx, element) if type(literal(element)) is int else element


def joined(ctx: Context, elements: Sequence[Any]) -> Sequence[Any]:
    """Numbers that NumPy makes one array of, as in `np.array([byte, 300])`."""
    if any(map(is_narrow_integer, elements)):
        return [as_typed(ctx, x) for x in elements]
    return elements


def kind_of(ctx: Context, array: Any) -> Kind:
    """The type of an array's elements."""
    return numbers.promote(
        ctx, [numbers.number(ctx, x) for x in fields(ctx, as_vector(ctx, array))]
    )


def implicit_vectors(operands: Sequence[Any]) -> list[int]:
    """The positions of operands that become vectors: NumPy's, and sequences beside a vector."""
    if _NUMBERS.issuperset(map(type, operands)):
        return []
    sequences = (tuple, list) if any(map(is_vector, operands)) else ()
    return [n for n, x in enumerate(operands) if is_host_vector(x) or class_of(x) in sequences]


def as_vector(ctx: Context, items: Any) -> Record:
    """An array in registers itself, or one of the numbers in a NumPy array or nested sequences."""
    if is_vector(items):
        return cast(Record, items)
    if is_host_vector(items):
        return make_array(ctx, items.shape, list(items.flat))
    if not (isinstance(items, tuple) or class_of(items) is list):
        raise ctx.error(f"expected a vector, found {describe(items)}")
    rows = as_tuple(ctx, items)
    if not any(class_of(row) in (Vector, np.ndarray, tuple, list) for row in rows):
        return make_array(ctx, (len(rows),), joined(ctx, rows))
    arrays = [as_vector(ctx, row) for row in rows]
    if other := next((array for array in arrays if array.shape != arrays[0].shape), None):
        raise ctx.error(f"an array's rows differ in shape: {arrays[0].shape} and {other.shape}")
    elements = [x for array in arrays for x in fields(ctx, array)]
    return make_array(ctx, (len(rows), *arrays[0].shape), joined(ctx, elements))


def as_indexes(ctx: Context, key: Any, rank: int) -> tuple[Any, ...]:
    """The parts of a subscript. A `Vector` of integers gives an index for each of several axes."""
    if is_vector(key) and not key.is_own and len(key.shape) == 1 and 1 < key.shape[0] <= rank:
        if kind_of(ctx, key).type.is_integer:
            return tuple(fields(ctx, key))
    return key if isinstance(key, tuple) else (key,)


def fields(ctx: Context, record: Record) -> list[Any]:
    found = ctx.fields(record)
    if (part := record.part) and part.offset is not None and isinstance(found[0], Unreadable):
        return [selected(ctx, part, place, part.offsets) for place in part.places.ravel().tolist()]
    for value in found:
        if isinstance(value, Unreadable):
            flow.readable(ctx, value, f"a field of {describe(record)}")
    return found


def selected(ctx: Context, part: Part, place: int, offsets: Sequence[int]) -> Scalar:
    """The element at `place` and a run-time offset, which is one of `offsets`."""
    assert part.offset is not None
    if len(offsets) == 1:
        return numbers.as_scalar(ctx, field(ctx, part.root, place + offsets[0]))
    half = len(offsets) // 2
    low, high = (selected(ctx, part, place, some) for some in (offsets[:half], offsets[half:]))
    return arithmetic.select(ctx, ctx.b.op("lt", part.offset, offsets[half]), low, high)


def field(ctx: Context, record: Record, index: int, name: str = "") -> Any:
    if record.part and record.part.offset is not None:
        return fields(ctx, record)[index]
    binding = ctx.read(record.key(index))
    value = binding.value if binding else record.initial[index]
    if isinstance(value, Unreadable):
        flow.readable(ctx, value, name or f"a field of {describe(record)}")
    return value


def field_index(record: Record, name: str) -> int | None:
    info = struct_info(record.cls)
    names = (
        list(info.fields)
        if info
        else list("xyzw"[: len(record.initial)] * (len(record.shape) == 1))
    )
    return names.index(name) if name in names else None


def as_element(ctx: Context, vector: Record, index: int, value: Any) -> Any:
    """Converts a value that is assigned to a vector's element: like an array, it keeps its type."""
    old = (flow.lookup(ctx.env, (vector, index)) or [None])[0]
    current = numbers.number(ctx, flow.readable(ctx, old, f"a field of {describe(vector)}"))
    kind: Kind = numbers.kind_of(ctx, current)
    if kind.weak and vector.is_own:
        return _as_own_element(ctx, kind, value)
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


def _as_own_element(ctx: Context, kind: Kind, value: Any) -> Any:
    """In an own array of `int` or `float`, a value is never narrowed, and a literal stays one."""
    stored = numbers.as_stored(ctx, value, kind.type, f"an array of {kind}")
    given = numbers.kind_of(ctx, number := numbers.number(ctx, value))
    if literal(value) is not None and not kind.type.is_complex:
        return (np.float64 if kind.type.is_float else np.int64)(value)
    if given.weak or given.type.is_integer or kind.type.is_integer:
        return numbers.as_kind(ctx, number, kind)
    return number if given.type.part.bits > kind.type.part.bits else stored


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


def _invalidate_aliases(ctx: Context, record: Record, index: int) -> None:
    """Makes this field unreadable in every record that may be this one."""
    unreadable = Unreadable(
        f"`{{name}}` may or may not have been changed through another name at {ctx.b.location}, "
        f"since {record.selected_at} chose between objects at run time, or converted one",
        "change a copy there, made with copy.copy(...)",
    )
    ctx.steps += len(ctx.may_alias.records) // 4
    for other in ctx.may_alias.candidates(record):
        ctx.bind(other.key(index), unreadable)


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
    return Record(record.cls, tuple(fields(ctx, record)), shape=record.shape, is_own=record.is_own)


def type_of(ctx: Context, value: Any, /) -> Any:
    """`type(value)`, for a struct, a list or a tuple."""
    return class_of(value)
