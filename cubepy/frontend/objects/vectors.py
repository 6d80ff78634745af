"""Vectors: short rows of numbers in registers, which behave as 1-D NumPy arrays do."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.frontend.core import limits, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handles
from cubepy.frontend.core.values import Record
from cubepy.frontend.objects import reductions, scalars, sequences
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import calls, iteration, records, write_through
from cubepy.ir.types import VectorType
from cubepy.lang.annotations import item_type
from cubepy.lang.types import Vector, VectorOf


@handles(Record, of=Vector)
class VectorHandlers(sequences.RecordSequenceHandlers):
    priority = 1
    is_elementwise = True
    methods = {"astype": scalars.astype, "copy": records.copy, **reductions.METHODS}
    methods |= scalars.COMPLEX_METHODS
    functions = {copy.copy: records.copy}
    attribute_hints = {
        **dict.fromkeys(["norm", "length", "magnitude"], "write length(v)"),
        **dict.fromkeys(["normalize", "normalized"], "write normalize(v)"),
        **{"cross": "write cross(a, b)", "norm_sqr": "write dot(v, v)", "clone": "write v.copy()"},
    }
    truth_hint = "use any(...) or all(...)"

    def attribute(self, ctx: Context, vector: Record, name: str) -> Any:
        if (index := records.field_index(vector, name)) is not None:
            return records.field(ctx, vector, index, name)
        if name in scalars.COMPLEX_ATTRIBUTES:
            return scalars.COMPLEX_ATTRIBUTES[name](ctx, vector)
        if name == "dtype":
            elements = [numbers.number(ctx, x) for x in records.fields(ctx, vector)]
            return numbers.promote(ctx, elements).type
        return super().attribute(ctx, vector, name)

    def set_attribute(self, ctx: Context, vector: Record, name: str, new: Any) -> bool:
        if (index := records.field_index(vector, name)) is not None:
            write_through.assign_field(ctx, vector, index, new)
        return index is not None

    def item(self, ctx: Context, vector: Record, key: Any) -> Any:
        if isinstance(key, slice):
            return _slice(ctx, vector, sequences.comptime_slice(ctx, key))
        return super().item(ctx, vector, key)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return reductions.matmul(ctx, op, a, b)

    def elementwise(
        self, ctx: Context, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Any:
        return map_elements(ctx, function, operands)


def map_elements(ctx: Context, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if implicit := records.implicit_vectors(operands):
        operands = [
            records.as_vector(ctx, x) if n in implicit else x for n, x in enumerate(operands)
        ]
    lengths = {len(operand.initial) for operand in operands if records.is_vector(operand)}
    if not lengths:
        return function(*(numbers.number(ctx, operand) for operand in operands))
    if len(lengths) > 1:
        raise ctx.error(f"vectors of different lengths: {' and '.join(map(str, sorted(lengths)))}")
    (length,) = lengths
    columns = [records.fields(ctx, x) if records.is_vector(x) else [x] * length for x in operands]
    rows = zip(*columns, strict=True)
    results = [function(*(numbers.number(ctx, x) for x in row)) for row in rows]
    return records.make_vector(ctx, results)


def _slice(ctx: Context, vector: Record, key: slice) -> Record:
    """A copy of some elements. Like the vector, it writes through to its tensor."""
    places = ctx.python(range(len(vector.initial)).__getitem__, key)
    part = records.make_vector(ctx, [records.field(ctx, vector, index) for index in places])
    if vector.source and places.step == 1:
        place, item, byte = vector.source
        first = byte + places.start * item.element.itemsize
        part.source = place, VectorType(item.element, len(places)), first
        part.loaded = vector.loaded
    elif vector.source:
        part.frozen = f"it is a slice with a step of an item of `{vector.source[0].view.name}`"
    elif vector in ctx.changes.arguments:
        ctx.changes.arguments.add(part)
    return ctx.aliases.view(part, vector, [places])


@handles(VectorOf)
class VectorTypeHandlers(ComptimeHandlers):
    """A type such as `Vector[f32, 3]`, which makes a vector when it is called."""

    def call(self, ctx: Context, cls: VectorOf, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return calls.call_builtin(ctx, "Vector", functools.partial(_construct, cls), args, kwargs)


def _construct(spelling: VectorOf, ctx: Context, *items: Any) -> Record:
    if spelling.element is float or spelling.element is complex:
        spelling = VectorOf(numbers.kind_of(ctx, spelling.element()).type, spelling.length)
    item: Any = ctx.python(item_type, spelling, ctx.frame.bound)
    if item is None or item.length > limits.VECTOR_LENGTH:
        raise ctx.error(
            f"{spelling} needs a number type and a length of 1 to {limits.VECTOR_LENGTH}"
        )
    parts = list(items or [0])
    if len(parts) == 1:
        single = numbers.as_number(parts[0]) is not None
        parts = parts * item.length if single else iteration.unpacked(ctx, parts[0], item.length)
    if len(parts) != item.length:
        raise ctx.error(f"{item} takes {item.length} numbers or one, not {len(parts)}")
    return Record(
        Vector, tuple(calls.cast(item.element, ctx, numbers.number(ctx, x)) for x in parts)
    )
