"""Turns a value into the parts of an `FString`: text, and run-time numbers with their formats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import FString, Scalar, Variant, is_comptime
from cubepy.frontend.operations import captured_tensors
from cubepy.ir.nodes import Value, const
from cubepy.ir.reports import Field, Print
from cubepy.ir.types import BOOL, i32, i64, signed


def formatted(ctx: Context, value: Any, spec: str = "", conversion: str = "") -> list[Any]:
    """As in `f"{value!conversion:spec}"`."""
    if is_comptime(value):
        captured_tensors.refuse_reading(ctx, value)
        return [ctx.python(Field(spec, conversion).show, value)]
    return handlers_of(value).format(ctx, value, spec, conversion)


def listed(
    ctx: Context, opening: str, items: Sequence[Any], closing: str, names: Iterable[str] = ()
) -> list[Any]:
    """Items between brackets, as in `[1, 2]`, or with `names` as in `Point(x=1, y=2)`."""
    labels = [f"{name}=" for name in names] or [""] * len(items)
    parts: list[Any] = [opening]
    for n, (label, item) in enumerate(zip(labels, items, strict=True)):
        parts += [", " * (n > 0) + label, *formatted(ctx, item, "", "r" * isinstance(item, str))]
    return [*parts, closing]


def taken_apart(parts: list[Any]) -> tuple[tuple[str | Field, ...], list[Value]]:
    """The text with a `Field` for each run-time number, and those numbers."""
    layout = tuple(part[0] if isinstance(part, tuple) else part for part in parts if part)
    return layout, [part[1].value for part in parts if isinstance(part, tuple)]


def for_fault(ctx: Context, reason: Any) -> tuple[Print | None, list[Value]]:
    """A fault's message, and the bits of its numbers. A fault has room for only two."""
    is_numbers = type(reason) is tuple and all(isinstance(x, Scalar | int) for x in reason)
    parts = formatted(ctx, reason) if is_numbers or isinstance(reason, FString | Scalar) else None
    if parts is None or any(isinstance(part, Variant) for part in parts):
        return None, []
    layout, operands = taken_apart(parts)
    if len(operands) > 2:
        return None, []

    def bits(value: Value) -> Value:
        if value.type is not BOOL:
            value = ctx.b.op("bitcast", value, type=signed(value.type.bits))
        return ctx.b.cast(value, i64)

    shown = Print(layout, tuple(x.type for x in operands))
    return shown, [*map(bits, operands), *[const(i32, 0)] * (2 - len(operands))]
