"""`print` and `breakpoint`."""

from __future__ import annotations

from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import (
    Complex,
    Record,
    RunTimeDict,
    Scalar,
    Unreadable,
    Variant,
    View,
    describe,
    is_comptime,
    is_plain_tuple,
)
from cubepy.frontend.operations import calls, choices, formatting
from cubepy.frontend.operations.calls import builtin
from cubepy.ir.nodes import TRUE, Value


@builtin(print, always=True)
@calls.takes_variants
def _print(ctx: Context, *values: Any, sep: Any = " ", end: Any = "\n", flush: Any = False) -> None:
    if not all(isinstance(text, str | None) for text in (sep, end)):
        raise ctx.error("`sep` and `end` must be comptime strings")
    parts: list[Any] = []
    for n, value in enumerate(values):
        parts += [(" " if sep is None else sep) * (n > 0), *formatting.formatted(ctx, value)]
    parts.append("\n" if end is None else end)
    _emit(ctx, parts)


def _emit(ctx: Context, parts: list[Any]) -> None:
    """One record in the log, so that no other unit's text comes between the parts."""
    at = next((n for n, part in enumerate(parts) if isinstance(part, Variant)), None)
    if at is None:
        layout, operands = formatting.taken_apart(parts)
        ctx.b.emit("print", [TRUE, *operands], parts=layout)
    else:
        before, after = parts[:at], parts[at + 1 :]
        choices.each(ctx, parts[at], lambda text: _emit(ctx, before + text.parts + after))


@builtin(breakpoint, always=True)
def _breakpoint(ctx: Context) -> None:
    """Emits the locals as operands, with a tagged tree for each that tells how to rebuild it."""
    if not ctx.debug:
        return
    operands: list[Value] = []

    def plan(value: Any) -> Any:
        if isinstance(value, Complex):
            return "complex", complex if value.weak else value.kind.type, *map(plan, value.parts)
        if isinstance(value, Scalar):
            operands.append(value.value)
            return "number", len(operands) - 1, value.weak
        if isinstance(value, View):
            buffers = {ctx.number(buffer): buffer for buffer in value.buffers}
            parts = (value.which, value.offset, value.shape, value.strides)
            return "view", buffers, value.item, *map(plan, parts)
        if isinstance(value, Record) and value.shape:
            return "array", value.shape, *map(plan, ctx.fields(value))
        if isinstance(value, Record):
            return "record", value.cls, *map(plan, ctx.fields(value))
        if isinstance(value, RunTimeDict):
            return "record", dict, *map(plan, value.items.items())
        if type(value) is tuple:
            return "tuple", *map(plan, value)
        if is_plain_tuple(value):
            return "record", type(value), *map(plan, value)
        return "comptime", value if is_comptime(value) else f"<{describe(value)}>"

    variables = {
        name: plan(binding.value)
        for name in sorted(ctx.frame.locals)
        if (binding := ctx.env.get((ctx.frame, name))) and not isinstance(binding.value, Unreadable)
    }
    ctx.b.emit("breakpoint", operands, variables=variables)
