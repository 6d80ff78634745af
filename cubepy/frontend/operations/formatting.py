"""Turns a value into the parts of an `FString`: text, and run-time numbers with their formats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handlers_of
from cubepy.frontend.core.values import is_comptime
from cubepy.frontend.operations import captured_tensors
from cubepy.ir.reports import Field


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
