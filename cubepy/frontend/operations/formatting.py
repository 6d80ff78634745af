"""Turns a value into the parts of an `FString`: text, and run-time numbers with their formats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import (
    NOTHING,
    Complex,
    FString,
    Integer,
    Scalar,
    Variant,
    is_comptime,
)
from cubepy.frontend.operations import captured_tensors
from cubepy.ir import reports
from cubepy.ir.folding import integer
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


def array(ctx: Context, shape: Sequence[Integer], item_at: Callable[[Any], Any]) -> list[Any]:
    """An array as NumPy shows it. Its size may be a run-time one, but that of a record may not."""
    b, edge = ctx.b, reports.edge_items(len(shape))
    if not edge:
        raise ctx.error(f"cannot print an array of {len(shape)} axes", "print a part of it")
    lengths = [numbers.index_value(ctx, length) for length in shape]
    size = numbers.index_value(ctx, numbers.product(ctx, shape))
    is_whole = b.op("le", size, reports.PRINTED_ITEMS)
    shown = [b.op("select", is_whole, n, b.op("min", n, 2 * edge)) for n in lengths]
    count = functools.reduce(functools.partial(b.op, "mul"), shown)

    def item(slot: Value) -> Scalar:
        index: list[Integer] = []
        for length, kept in zip(lengths[::-1], shown[::-1], strict=True):
            slot, at = b.op("floordiv", slot, kept), b.op("mod", slot, kept)
            skipped = b.op("select", b.op("lt", at, edge), 0, b.op("sub", length, kept))
            at = b.op("add", at, skipped)
            index.insert(0, known if (known := integer(at)) is not None else Scalar(at, True))
        return numbers.as_scalar(ctx, item_at(tuple(index)))

    parts: list[Any] = [(reports.AXIS, Scalar(length, True)) for length in lengths]
    if (slots := integer(count)) == 0:
        return ["[]"]
    for slot in range(slots or reports.PRINTED_ITEMS):
        read = functools.partial(item, const(i64, slot))
        value = flow.choose(ctx, b.op("lt", slot, count), read, lambda: NOTHING)
        if isinstance(value, Complex):
            parts += [(reports.REAL_PART, value.real), (reports.ITEM, value.imag)]
        elif value is not NOTHING:
            parts.append((reports.ITEM, value))
    return parts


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
