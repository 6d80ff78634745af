"""References to an item of a list or tuple that a run-time index selects.

    rows[i][j] += 1
    bodies[i].move(v)

Selecting the item would copy it, and the change would be lost. So `rows[i]` is kept as a
`DynamicRef`, and the last step (the assignment or the call) gets a branch for each item.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cubepy.frontend.core import flow, numbers, variants
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.plain_classes import is_plain_class
from cubepy.frontend.core.values import (
    BOOLEAN,
    Closure,
    Method,
    Record,
    RunTime,
    RunTimeDict,
    Scalar,
    Variant,
    View,
    class_of,
    is_comptime,
    noun_of,
)
from cubepy.frontend.operations import attributes, lookups, memory, records, subscripts
from cubepy.ir.nodes import Value, const
from cubepy.ir.types import i64

_NEGATING = {ast.Sub, ast.USub, ast.Invert}


@dataclass(eq=False)
class DynamicRef(RunTime):
    """Whichever of `options` the index selects."""

    index: Value
    options: list[Any]  # which may be references themselves

    def leaves(self) -> list[Any]:
        return [y for x in self.options for y in (x.leaves() if isinstance(x, DynamicRef) else [x])]

    def map(self, step: Callable[[Any], Any]) -> DynamicRef:
        return DynamicRef(
            self.index,
            [x.map(step) if isinstance(x, DynamicRef) else step(x) for x in self.options],
        )


class ItemPlace(NamedTuple):
    """An item, and the place that holds it."""

    sequence: Any
    position: int
    item: Any


def apply(ctx: Context, holder: Any, step: Callable[[Any], Any]) -> Any:
    """`step(holder)`. For a `DynamicRef` it runs under a branch for each option."""
    if not isinstance(holder, DynamicRef):
        return step(holder)
    return subscripts.pick(ctx, holder.index, holder.options, lambda x: apply(ctx, x, step))


def lower(ctx: Context, node: ast.expr, if_none: type[Exception] = TypeError) -> Any:
    """Lowers what stands before the last `.`, `[` or `(`. The result may be a `DynamicRef`."""
    found = _lower(ctx, node)
    if isinstance(found, DynamicRef):
        if not any(isinstance(x, Variant) for x in found.leaves()):
            return found
        found = apply(ctx, found, lambda one: one)
    if not isinstance(found := variants.present(ctx, found, if_none), Variant):
        return found
    index: Value = const(i64, 0)
    for n, flag in enumerate(found.flags):
        index = ctx.b.op("select", flag.value, n, index)
    return DynamicRef(index, list(found.options))


def _lower(ctx: Context, node: ast.expr) -> Any:
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return ctx.lower(node)
    ctx.steps += 1
    outer, ctx.b.location = ctx.b.location, ctx.locate(node)
    holder = lower(
        ctx, node.value, AttributeError if isinstance(node, ast.Attribute) else TypeError
    )
    if isinstance(node, ast.Attribute):
        found = _attribute(ctx, holder, node.attr)
    else:
        found = _item(ctx, holder, lower_key(ctx, node.slice, holder))
    found = flow.readable(ctx, found, "this item")
    ctx.b.location = outer
    return found


def lower_key(ctx: Context, node: ast.expr, holder: Any) -> Any:
    """Lowers what stands between the brackets of a subscript."""
    key = ctx.lower(node)
    pairs = [(node, key)]
    if isinstance(node, ast.Tuple) and len(node.elts) == len(key):
        pairs = [*zip(node.elts, key, strict=True)]
    for part, value in pairs:
        if known := [x for x in (value if type(value) is tuple else [value]) if type(x) is int]:
            syntax = _kinds_of_syntax(part)
            ctx.from_end += ast.Name in syntax and (min(known) < 0 or bool(syntax & _NEGATING))
    sample = holder.leaves()[0] if isinstance(holder, DynamicRef) else holder
    if isinstance(sample, RunTimeDict | Mapping):
        return key
    is_sequence = issubclass(class_of(sample), tuple | list | range | bytes)
    if (
        is_sequence
        and isinstance(key := variants.present(ctx, key), Scalar)
        and key.kind == BOOLEAN
    ):
        return numbers.integer(ctx, key, "an index")  # but to NumPy, a bool is a mask
    if isinstance(sample, View | np.ndarray):
        present = functools.partial(variants.present, ctx)
        return tuple(map(present, key)) if type(key) is tuple else present(key)
    return key


@functools.lru_cache(maxsize=4096)
def _kinds_of_syntax(node: ast.expr) -> frozenset[type]:
    return frozenset(map(type, ast.walk(node)))


def _attribute(ctx: Context, holder: Any, name: str) -> Any:
    def read(one: Any) -> Any:
        return attributes.attribute(ctx, one, name)

    def runs_code(one: Any) -> bool:
        cls = class_of(one)
        return isinstance(inspect.getattr_static(cls, name, None), property)

    if isinstance(holder, DynamicRef) and not any(map(runs_code, holder.leaves())):
        return holder.map(read)
    return apply(ctx, holder, read)


def _item(ctx: Context, holder: Any, key: Any) -> Any:
    mapping = holder.items if isinstance(holder, RunTimeDict) else holder
    if type(mapping) is dict and not is_comptime(ctx.as_python(key)):
        if _objects_in(ctx, [*mapping.values()]):
            index, values = lookups.checked_position(ctx, mapping, key)
            return DynamicRef(numbers.index_value(ctx, index), values)
    if found := slots(ctx, holder, key):
        return found.map(lambda slot: slot.item)
    return apply(ctx, holder, lambda one: subscripts.item(ctx, one, key))


def slots(ctx: Context, holder: Any, key: Any) -> DynamicRef | None:
    """`holder[key]` as a reference to `ItemPlace`s, if it selects an object at run time."""
    if not (isinstance(key, Scalar) or (isinstance(key, int) and isinstance(holder, DynamicRef))):
        return None
    leaves = holder.leaves() if isinstance(holder, DynamicRef) else [holder]
    lengths = {len(_objects_in(ctx, leaf)) for leaf in leaves}
    if 0 in lengths or len(lengths) > 1:
        return None

    def of(one: Any) -> list[ItemPlace]:
        return [ItemPlace(one, n, item) for n, item in enumerate(_objects_in(ctx, one))]

    if isinstance(key, int):
        picked: DynamicRef = holder.map(lambda one: ctx.python(of(one).__getitem__, key))
        return picked
    at, _ = memory.checked_index(ctx, key, lengths.pop(), noun_of(leaves[0]))
    index = numbers.index_value(ctx, at)
    if isinstance(holder, DynamicRef):
        return holder.map(lambda one: DynamicRef(index, of(one)))
    return DynamicRef(index, of(holder))


def _objects_in(ctx: Context, sequence: Any) -> list[Any]:
    """The items of a list or tuple if any is mutable or callable, and so cannot be copied."""
    if isinstance(sequence, Record) and sequence.cls is list:
        items = ctx.fields(sequence)
    elif isinstance(sequence, tuple | list) and not subscripts.is_table(sequence):
        items = list(sequence)
    else:
        return []
    if not any(
        isinstance(x, Record | list | Closure | Method)
        or callable(x)
        or is_plain_class(ctx, type(x))
        for x in items
    ):
        return []
    return records.fields(ctx, sequence) if isinstance(sequence, Record) else items
