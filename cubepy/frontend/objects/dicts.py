"""Dicts with comptime keys and run-time values. They cannot be changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import Iteration, RunTimeDict, is_comptime
from cubepy.frontend.operations import iteration, lookups
from cubepy.ir.nodes import FALSE, TRUE, Value


def make_dict(ctx: Context, pairs: Iterable[Any]) -> dict[Any, Any] | RunTimeDict:
    keyed = [(*(ctx.comptime(key, "a dict's key") for key in row[:1]), *row[1:]) for row in pairs]
    result: dict[Any, Any] = ctx.python(dict, keyed)
    return result if is_comptime((*result.values(),)) else RunTimeDict(result)


def _items(ctx: Context, mapping: RunTimeDict) -> tuple[Any, ...]:
    return tuple(mapping.items.items())


def _keys(ctx: Context, mapping: RunTimeDict) -> tuple[Any, ...]:
    return tuple(mapping.items)


def _values(ctx: Context, mapping: RunTimeDict) -> tuple[Any, ...]:
    return tuple(mapping.items.values())


@handles(RunTimeDict)
class DictHandlers(Handlers):
    methods = {
        "items": _items,
        "keys": _keys,
        "values": _values,
        "get": lookups.get,
    }

    def item(self, ctx: Context, mapping: RunTimeDict, key: Any) -> Any:
        if is_comptime(known := ctx.as_python(key)):
            return ctx.python(
                mapping.items.__getitem__, lookups.as_spelled_in(mapping.items, known)
            )
        return lookups.value_at(ctx, mapping.items, key)

    def contains(self, ctx: Context, mapping: RunTimeDict, key: Any) -> Any:
        return lookups.contains(ctx, mapping.items, key)

    def truth(self, ctx: Context, mapping: RunTimeDict) -> Value:
        return TRUE if mapping.items else FALSE

    def length(self, ctx: Context, mapping: RunTimeDict) -> int:
        return len(mapping.items)

    def iterate(self, ctx: Context, mapping: RunTimeDict) -> Iteration:
        return iteration.iterate(ctx, tuple(mapping.items))

    def python_class(self, mapping: RunTimeDict) -> Any:
        return dict
