"""Reads structs that the host made. They are comptime, but their fields have declared types."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Record, describe
from cubepy.ir.types import DType
from cubepy.lang.structs import struct_info
from cubepy.lang.types import Vector, VectorOf

# A value for `Record.frozen`.
UNCHANGEABLE = "it may be, or be part of, a comptime struct"


def attribute(ctx: Context, holder: Any, name: str) -> Any:
    """A guarded attribute of any comptime object. A struct's vector field may hold any sequence."""
    value = ctx.python(ctx.guards.read_attribute, holder, name)
    spelling = _declared_type(ctx, holder, name)
    if not isinstance(spelling, VectorOf):
        return value
    items = np.array(value if isinstance(value, tuple | list | np.ndarray) else [], object)
    if items.shape != spelling.shape:
        raise ctx.error(f"`{name}` is declared as {spelling}, but this is {describe(value)}")
    elements = [_typed(ctx, numbers.number(ctx, x), spelling.element, name) for x in items.flat]
    return Record(Vector, tuple(elements), frozen=UNCHANGEABLE, shape=spelling.shape)


def typed_fields(ctx: Context, struct: Any) -> list[Any]:
    """Its fields, converted to their declared types as in a struct that a kernel makes."""
    info = struct_info(type(struct))
    assert info is not None
    return [
        _typed(ctx, attribute(ctx, struct, name), _declared_type(ctx, struct, name), name)
        for name in ctx.python(lambda: info.fields)
    ]


def _declared_type(ctx: Context, holder: Any, name: str) -> Any:
    info = struct_info(type(holder))
    declared = ctx.python(lambda: info.fields.get(name)) if info else None
    return declared.type if declared and declared.role == "value" else None


def _typed(ctx: Context, value: Any, spelling: Any, name: str) -> Any:
    if not isinstance(spelling, DType):
        return value
    return numbers.as_stored(ctx, value, spelling, f"`{name}`, which is declared as {spelling}")
