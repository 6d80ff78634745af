"""What tuples and lists share: subscripts, `+` and `*`, comparison and searching."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any

from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers
from cubepy.frontend.core.values import Integer, Iteration, Record, Scalar, describe, noun_of
from cubepy.frontend.objects import prelude
from cubepy.frontend.operations import (
    calls,
    elementwise,
    formatting,
    iteration,
    memory,
    operators,
    records,
    subscripts,
    write_through,
)


class RecordSequenceHandlers(Handlers):
    """The base for lists, whose items are the fields of a `Record`."""

    print_hint = "print its items one by one"

    def item(self, ctx: Context, record: Record, key: Any) -> Any:
        if type(key) is int and 0 <= key < len(record.initial):
            return records.field(ctx, record, key)
        return item(ctx, record, key)

    def set_item(self, ctx: Context, record: Record, key: Any, new: Any) -> None:
        count = len(record.initial)
        if isinstance(key, slice):
            places = ctx.python(range(count).__getitem__, comptime_slice(ctx, key))
            _set_slice(ctx, record, places, new)
        elif isinstance(key, Scalar):  # a branch for each item, since registers have no addresses
            at = numbers.index_value(ctx, memory.checked_index(ctx, key, count, noun_of(record))[0])
            for n in range(count):
                assign = functools.partial(write_through.assign_field, ctx, record, n, new)
                flow.branch(ctx, ctx.b.op("eq", at, n), assign, list)
        else:
            index = ctx.python(range(count).__getitem__, numbers.integer(ctx, key, "an index"))
            write_through.assign_field(ctx, record, index, new)

    def length(self, ctx: Context, record: Record) -> int:
        return len(record.initial)

    def iterate(self, ctx: Context, record: Record) -> Iteration:
        ctx.iterated_lists.append((record, len(record.initial)))
        return Iteration(len(record.initial), functools.partial(_member, ctx, record), True)

    def format(self, ctx: Context, record: Record, spec: str, conversion: str) -> list[Any]:
        if spec:
            return super().format(ctx, record, spec, conversion)
        return formatting.listed(ctx, "[", records.fields(ctx, record), "]")


def _member(ctx: Context, record: Record, index: Integer) -> Any:
    at = ctx.comptime_int(index, "this index")
    if at >= len(record.initial):
        raise iteration.resized(ctx)
    return records.field(ctx, record, at)


def _set_slice(ctx: Context, record: Record, places: range, value: Any) -> None:
    parts = iteration.unpacked(ctx, value, len(places))
    if len(parts) != len(places):
        raise ctx.error(subscripts.UNEQUAL_SIDES)
    for index, part in zip(places, parts, strict=True):
        write_through.assign_field(ctx, record, index, part)


def comptime_slice(ctx: Context, key: slice) -> slice:
    return slice(*ctx.comptime((key.start, key.stop, key.step), "this slice"))


def item(ctx: Context, sequence: Any, key: Any) -> Any:
    """`sequence[key]`, where the length is comptime. A run-time index selects by branches."""
    items = iteration.items_of(ctx, sequence, describe(sequence))
    if isinstance(key, slice):
        chosen = tuple(ctx.python(items.__getitem__, comptime_slice(ctx, key)))
        return Record(list, chosen) if isinstance(sequence, Record) else chosen
    if not isinstance(key, Scalar):
        return ctx.python(items.__getitem__, numbers.integer(ctx, key, "an index"))
    index, _ = memory.checked_index(ctx, key, len(items), noun_of(sequence))
    if not items:
        raise ctx.error("an empty sequence cannot be indexed")
    return subscripts.pick(ctx, numbers.index_value(ctx, index), items, lambda picked: picked)


def concatenate_or_repeat(ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
    """`+` and `*` where one side is a tuple or a list, or NotImplemented."""
    name = operators.PYTHON_NAMES[type(op)]
    x, y = (
        records.fields(ctx, v) if isinstance(v, Record) and v.cls is list else v for v in (a, b)
    )
    if in_place and name == "add" and isinstance(x, list):
        more = iteration.items_of(ctx, b, describe(b))
        records.change_list(ctx, a, lambda items: items.extend(more))
        return a
    others = [v for v in (x, y) if not isinstance(v, list | tuple)]
    if not ((name == "add" and not others) or (name == "mul" and elementwise.accepts(*others))):
        return NotImplemented
    x, y = (
        v if isinstance(v, list | tuple) else ctx.comptime_int(v, "a repeat count") for v in (x, y)
    )
    operators.refuse_huge(ctx, name, x, y)
    x, y = (
        tuple(v) if isinstance(v, tuple) else v for v in (x, y)
    )  # a named tuple loses its class
    joined = ctx.python(getattr(operator, name), x, y)
    if in_place and isinstance(x, list):
        records.change_list(ctx, a, lambda items: items.__setitem__(slice(None), joined))
        return a
    return Record(list, tuple(joined)) if isinstance(joined, list) else joined


def compare(ctx: Context, op: ast.cmpop, a: Sequence[Any], b: Sequence[Any]) -> Any:
    """Compares lexicographically. `op` is not `!=`."""
    if not a or not b:
        return operators.compare(ctx, op, len(a), len(b))
    return flow.choose(
        ctx,
        operators.truth(ctx, operators.compare(ctx, ast.Eq(), a[0], b[0])),
        lambda: compare(ctx, op, a[1:], b[1:]),
        lambda: False if isinstance(op, ast.Eq) else operators.compare(ctx, op, a[0], b[0]),
    )


def _count(ctx: Context, items: Any, value: Any, /) -> Any:
    return calls.call_prelude(ctx, prelude.count, items, value)


def _index(ctx: Context, items: Any, value: Any, /) -> Any:
    found = calls.call_prelude(ctx, prelude.index, items, value)
    ctx.require(ctx.b.op("le", 0, numbers.index_value(ctx, found)), "index() found no such item")
    return found


SEARCHES = {"count": _count, "index": _index}
