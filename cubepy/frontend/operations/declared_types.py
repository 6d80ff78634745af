"""Checks a value against an annotation, and converts it: for parameters, results and fields."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from cubepy.frontend.core import flattening, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    INT,
    Kind,
    Record,
    Scalar,
    Tile,
    View,
    class_of,
    describe,
    is_host_vector,
)
from cubepy.frontend.operations import array_parts, memory, records
from cubepy.ir.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, i32
from cubepy.lang.annotations import Declared, admits, item_type
from cubepy.lang.annotations import describe as describe_type
from cubepy.lang.records import record_type
from cubepy.lang.types import Vector, VectorOf


def conform_all(
    ctx: Context, values: dict[str, Any], declared: dict[str, Declared], bound: dict[Any, Any]
) -> dict[str, Any]:
    """Arrays bind the type variables first, then typed numbers; literals take what is bound.

    An f32 comes before a narrower float, so that a sum which a helper adds to stays wide.
    """

    def binding_order(name: str) -> int:
        value = values[name]
        value = value.element if isinstance(value, Tile) else value
        if isinstance(value, View):
            return 0
        if not isinstance(value, Scalar) or value.weak:
            return 3
        return 1 + (value.kind.type.is_float and value.kind.type.bits < 32)

    conformed = dict(values)
    for name in sorted(
        values.keys() & declared.keys(), key=lambda name: (binding_order(name), name)
    ):
        conformed[name] = conform(ctx, values[name], declared[name], bound, f"`{name}`")
    return conformed


def conform(ctx: Context, value: Any, declared: Declared, bound: dict[Any, Any], what: str) -> Any:
    """The value in its declared type. It binds type variables in `bound`; errors say `what`."""
    role, spelling, optional = declared
    if role == "comptime":
        return ctx.comptime(value, what)
    if role in ("any", "tuple", "enum") or (optional and value is None):
        return value
    if (
        found := handlers_of(value).conform(ctx, value, declared, bound, what)
    ) is not NotImplemented:
        return found
    expected = describe_type(spelling, bound)
    if role != "value":
        if records.is_vector(value) and value.is_own and role != "partition":
            if ctx.python(admits, spelling, records.kind_of(ctx, value).type, bound):
                is_flat = role == "array" and len(value.shape) > 1
                return array_parts.rearranged(ctx, value, np.ravel) if is_flat else value
        view = memory.table(ctx, value) if isinstance(value, np.ndarray) else value
        if isinstance(view, View) and ctx.python(admits, spelling, view.item, bound):
            return view
        expected = f"an array of {expected}" if spelling else "an array"
    elif isinstance(spelling, VectorOf):
        if isinstance(value, tuple) or is_host_vector(value):
            value = records.as_vector(ctx, value)
            value.is_own = False
        if records.is_vector(value) and value.shape == spelling.shape:
            element, given = Declared("value", spelling.element), records.fields(ctx, value)
            parts = [conform(ctx, part, element, bound, what) for part in given]
            same = all(
                a is b or (isinstance(a, Scalar) and a.kind == b.kind)
                for a, b in zip(given, parts, strict=True)
            )
            return value if same else _converted(ctx, value, parts)
    elif hasattr(spelling, "__cubepy_struct__") or isinstance(spelling, np.dtype):
        record = record_type(spelling)
        if issubclass(class_of(value), record.cls if record else spelling):
            return value
    elif (number := numbers.as_number(value)) is not None:
        if (conformed := _number(ctx, number, spelling, bound, what)) is not None:
            return conformed
    elif (
        isinstance(spelling, TypeVar) and not (spelling.__bound__ or spelling.__constraints__)
    ) or (isinstance(spelling, TypeVar) and records.is_vector(value)):
        return value
    raise ctx.error(f"{what} is declared as {expected}, but this is {describe(value)}")


def _converted(ctx: Context, vector: Record, parts: list[Any]) -> Record:
    """The vector with converted elements. In Python it is one object, so these are aliases."""
    copy = Record(Vector, tuple(parts), shape=vector.shape, is_own=vector.is_own)
    if not flattening.PathView(ctx, ctx.env, 0).reference_count(vector.root):
        return copy
    kinds = {numbers.kind_of(ctx, numbers.number(ctx, x)) for x in records.fields(ctx, vector)}
    is_selected = vector.part is not None and vector.part.offset is not None
    if kinds <= {ctx.float, Kind(ctx.float.type)} and not is_selected:
        if getattr(parts[0], "kind", None) == Kind(ctx.float.type):
            for index, part in enumerate(parts):  # no more is lost than if a loop had carried it
                ctx.bind(vector.key(index), part)
            return vector
    copy.frozen = vector.root.frozen
    for record in (vector, copy):
        ctx.may_alias.add(record, ctx.b.location)
    return copy


def _number(
    ctx: Context, value: numbers.Number, spelling: Any, bound: dict[Any, Any], what: str
) -> numbers.Number | None:
    kind = numbers.kind_of(ctx, value)
    if spelling is complex:
        if not isinstance(value, Scalar):
            return complex(value)
        return numbers.as_kind(ctx, value, numbers.promote(ctx, (value, 1j)))
    if kind.type.is_complex and (spelling is int or spelling is float):
        return None
    if spelling is int:
        if kind.type.is_float:
            return None
        return numbers.as_kind(ctx, value, INT) if isinstance(value, Scalar) else value
    if spelling is float:
        if not isinstance(value, Scalar):
            return float(ctx.python(float, value))
        return value if kind.type.is_float else numbers.as_kind(ctx, value, ctx.float)
    if isinstance(spelling, TypeVar):
        if spelling not in bound:
            options: list[Any] = [kind.type, ctx.float.type, i32] if kind.weak else [kind.type]
            if (
                isinstance(value, float) and spelling in ctx.frame.bound
            ):  # a literal follows the caller
                options = [
                    t for t in [ctx.frame.bound[spelling]] if getattr(t, "is_float", 0)
                ] + options
            if not any(admits(spelling, option, bound) for option in options):
                return None
        elif not kind.weak and kind.type is not bound[spelling]:
            # A sum of narrower floats is an f32, and still passes for one of them.
            if {kind.type, bound[spelling]} not in ({f32, t} for t in (f16, bf16, f8e4m3, f8e5m2)):
                return None
    dtype = ctx.python(item_type, spelling, bound)
    if not isinstance(dtype, DType):
        return None
    return numbers.as_stored(ctx, value, dtype, f"{what}, which is declared as {dtype}")


def conform_as_aliases(
    ctx: Context, values: dict[str, Any], wanted: dict[str, Declared], bound: dict[Any, Any]
) -> dict[str, Any]:
    """As `conform_all`. An annotation copies nothing, so each result aliases its input."""
    found = conform_all(ctx, values, wanted, bound)
    return {name: ctx.aliases.view(value, values[name]) for name, value in found.items()}
