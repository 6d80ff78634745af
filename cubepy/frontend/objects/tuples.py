"""Tuples and named tuples. They are Python's own, even where they hold run-time values."""

from __future__ import annotations

import ast
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handles
from cubepy.frontend.core.values import Integer, Method, is_comptime
from cubepy.frontend.objects import sequences
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import attributes, formatting, operators, records


def _replace(ctx: Context, named: Any, /, **changes: Any) -> Any:
    return ctx.python(named._replace, **changes)


@handles(tuple)
class TupleHandlers(ComptimeHandlers):
    functions = {type: records.type_of}

    def attribute(self, ctx: Context, items: tuple[Any, ...], name: str) -> Any:
        fields = getattr(items, "_fields", None)
        if fields is not None and name == "_replace":
            return Method(_replace, items, built_in=True, name=name)
        if is_comptime(items):
            return super().attribute(ctx, items, name)
        if type(items) is tuple and name in sequences.SEARCHES:
            return Method(sequences.SEARCHES[name], items, built_in=True, name=name)
        if fields is None:
            return NotImplemented
        if name in fields:
            return items[fields.index(name)]
        return fields if name == "_fields" else attributes.class_member(ctx, items, name)

    def item_at_run_time(self, ctx: Context, items: tuple[Any, ...], key: Any) -> Any:
        return sequences.item(ctx, items, key)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return sequences.concatenate_or_repeat(ctx, op, a, b, in_place)

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        if not (isinstance(a, tuple) and isinstance(b, tuple)):
            return NotImplemented
        if isinstance(op, ast.NotEq):  # as in Python, this ignores a named tuple's own `__eq__`
            return operators.negate(ctx, operators.compare(ctx, ast.Eq(), tuple(a), tuple(b)))
        return sequences.compare(ctx, op, tuple(a), tuple(b))

    def length(self, ctx: Context, items: tuple[Any, ...]) -> Integer:
        return self.iterate(ctx, items).count

    def format(self, ctx: Context, items: tuple[Any, ...], spec: str, conversion: str) -> list[Any]:
        if spec:
            return super().format(ctx, items, spec, conversion)
        if names := getattr(items, "_fields", ()):
            return formatting.listed(ctx, f"{type(items).__name__}(", items, ")", names)
        return formatting.listed(ctx, "(", items, ",)" if len(items) == 1 else ")")
