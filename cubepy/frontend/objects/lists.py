"""Lists. One that a kernel makes is a `Record`, with a comptime length and run-time items."""

from __future__ import annotations

import ast
import copy
from typing import Any

from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import handles
from cubepy.frontend.core.values import Record, class_of, describe
from cubepy.frontend.objects import sequences
from cubepy.frontend.objects.comptime import ComptimeHandlers
from cubepy.frontend.operations import calls, iteration, records
from cubepy.ir.nodes import FALSE, TRUE, Value


@calls.takes_variants
def _append(ctx: Context, items: Record, value: Any, /) -> None:
    records.change_list(ctx, items, lambda plain: plain.append(value))


def _extend(ctx: Context, items: Record, iterable: Any, /) -> None:
    more = iteration.items_of(ctx, iterable, describe(iterable))
    records.change_list(ctx, items, lambda plain: plain.extend(more))


@calls.takes_variants
def _insert(ctx: Context, items: Record, index: Any, value: Any, /) -> None:
    at = ctx.comptime_int(index, "the index")
    records.change_list(ctx, items, lambda plain: plain.insert(at, value))


def _pop(ctx: Context, items: Record, index: Any = -1, /) -> Any:
    at = ctx.comptime_int(index, "the index")
    return records.change_list(ctx, items, lambda plain: plain.pop(at))


def _clear(ctx: Context, items: Record) -> None:
    records.change_list(ctx, items, list.clear)


def _sort(ctx: Context, items: Record, *, key: Any = None, reverse: Any = False) -> None:
    in_order = calls.call(ctx, sorted, [items], {"key": key, "reverse": reverse})
    for index, item in enumerate(records.fields(ctx, in_order)):
        records.set_field(ctx, items, index, item)


def _reverse(ctx: Context, items: Record) -> None:
    records.change_list(ctx, items, list.reverse)


@handles(Record, of=list)
class ListHandlers(sequences.RecordSequenceHandlers):
    methods = {
        "append": _append,
        "extend": _extend,
        "insert": _insert,
        "pop": _pop,
        "clear": _clear,
        "reverse": _reverse,
        "sort": _sort,
        "copy": records.copy,
        **sequences.SEARCHES,
    }
    functions = {copy.copy: records.copy, type: records.type_of}

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return sequences.concatenate_or_repeat(ctx, op, a, b, in_place)

    def compare(self, ctx: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
        if isinstance(op, ast.NotEq) or not (class_of(a) is class_of(b) is list):
            return NotImplemented
        x, y = (records.fields(ctx, v) if isinstance(v, Record) else v for v in (a, b))
        return sequences.compare(ctx, op, x, y)

    def truth(self, ctx: Context, items: Record) -> Value:
        return TRUE if items.initial else FALSE


@handles(list)
class ComptimeListHandlers(ComptimeHandlers):
    """A list from outside the kernel, which the kernel cannot change."""

    def item_at_run_time(self, ctx: Context, items: list[Any], key: Any) -> Any:
        return sequences.item(ctx, items, key)

    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        return sequences.concatenate_or_repeat(ctx, op, a, b, in_place)
