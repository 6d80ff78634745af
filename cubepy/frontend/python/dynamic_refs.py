"""References to an item of a list or tuple that a run-time index selects.

    rows[i][j] += 1
    bodies[i].move(v)

Selecting the item would copy it, and the change would be lost. So `rows[i]` is kept as a
`DynamicRef`, and the last step (the assignment or the call) gets a branch for each item.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubepy.frontend.core import flow, numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Closure, Method, Record, RunTime, Scalar, class_of, noun_of
from cubepy.frontend.operations import attributes, memory, records, subscripts
from cubepy.ir.nodes import Value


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


def lower(ctx: Context, node: ast.expr) -> Any:
    """Lowers what stands before the last `.`, `[` or `(`. The result may be a `DynamicRef`."""
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return ctx.lower(node)
    ctx.steps += 1
    outer, ctx.b.location = ctx.b.location, ctx.locate(node)
    holder = lower(ctx, node.value)
    if isinstance(node, ast.Attribute):
        found = _attribute(ctx, holder, node.attr)
    else:
        found = _item(ctx, holder, lower_key(ctx, node.slice))
    found = flow.readable(ctx, found, "this item")
    ctx.b.location = outer
    return found


def lower_key(ctx: Context, node: ast.expr) -> Any:
    """Lowers what stands between the brackets of a subscript."""
    key = ctx.lower(node)
    pairs = [(node, key)]
    if isinstance(node, ast.Tuple) and len(node.elts) == len(key):
        pairs = [*zip(node.elts, key, strict=True)]
    for part, value in pairs:
        if any(type(x) is int and x < 0 for x in (value if type(value) is tuple else [value])):
            ctx.from_end += any(isinstance(inner, ast.Name) for inner in ast.walk(part))
    return key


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
    if not any(isinstance(x, Record | list | Closure | Method) or callable(x) for x in items):
        return []
    return records.fields(ctx, sequence) if isinstance(sequence, Record) else items
