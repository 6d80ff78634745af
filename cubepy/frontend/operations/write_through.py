"""Keeps a struct or vector that was loaded from a tensor consistent with the tensor.

    r = x[2]            # a copy in registers
    x[2] = 3 * x[2]
    r[0] += 1.0         # writes through to `x`, so it must start from the tripled item

Assigning a field of such a copy stores it too. Before that, the fields that other writes may have
made stale are loaded again. A copy that is only read keeps its old value, as an object does when
its place in a list is reassigned, which is what lets two items swap.
"""

from __future__ import annotations

import ast
from typing import Any

from cubepy.frontend.core import aliases
from cubepy.frontend.core.context import Context, Write
from cubepy.frontend.core.values import Record, Scalar, Unreadable
from cubepy.frontend.operations import memory, records
from cubepy.ir.nodes import clock
from cubepy.ir.types import DType, StructType


class _Outdated(Unreadable):
    """A field that was changed through another copy of the same item."""


def after_change(ctx: Context, record: Record, index: int) -> None:
    """Marks the field stale in other copies of the item. In Python they would all be one object."""
    outdated = _Outdated(
        f"`{{name}}` was read from a tensor before {ctx.b.location} changed it there",
        "read the item again; or to keep the old value, take copy.copy(...) of the item first",
    )
    for other in aliases.held_values(ctx, ctx.env):
        if isinstance(other, Record) and other is not record and other.source and record.source:
            if (
                other.source[0][:2] == record.source[0][:2]
                and other.source[1:] == record.source[1:]
            ):
                ctx.bind((other, index), outdated)


def before_update(ctx: Context, vector: Record) -> None:
    """For `v += w`, which is refused after a store to the item: either value could be meant."""
    for index in range(len(vector.initial)):
        ctx.read(vector.key(index))
    refresh(ctx, vector)


def before_assignment(ctx: Context, target: ast.expr) -> None:
    """Refreshes the copy that a target names, before the right side can read it."""
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            before_assignment(ctx, part)
    elif isinstance(target, ast.Attribute | ast.Subscript):
        refresh(ctx, _peek(ctx, target.value))


def _peek(ctx: Context, node: ast.expr) -> Any:
    """The expression's value, or the copy that it is a part of; None if only running it tells."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        binding = ctx.env.get((ctx.frame.scope_of(node.id), node.id))
        return binding and binding.value
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return None
    holder = _peek(ctx, node.value)
    if isinstance(holder, Record) and (holder.source or records.is_vector(holder)):
        return holder
    if isinstance(node, ast.Subscript):
        index = _peek(ctx, node.slice)
    elif isinstance(holder, Record):
        index = records.field_index(holder, node.attr)
    else:
        return getattr(holder, node.attr, None) if node.attr in _field_names(holder) else None
    parts = ctx.fields(holder, ctx.env) if isinstance(holder, Record) else holder
    is_found = isinstance(parts, tuple | list) and type(index) is int and 0 <= index < len(parts)
    return parts[index] if is_found else None


def _field_names(holder: Any) -> tuple[str, ...]:
    return getattr(holder, "_fields", ()) if isinstance(holder, tuple) else ()


def refresh(ctx: Context, record: Any) -> None:
    """Loads again those of its numbers that something else may have overwritten."""
    record = record.root if isinstance(record, Record) else record
    if not (isinstance(record, Record) and record.source) or record.frozen:
        return
    place, item, first = record.source
    writes = []
    for write in reversed(ctx.writes):
        if write.time < record.loaded:
            break
        if write.through is not record and any(map(write.buffer.may_overlap, place.view.buffers)):
            writes.append(write)
    for index, ((member, offset), value) in enumerate(
        zip(memory.members(item), ctx.fields(record, ctx.env), strict=True)
    ):
        if isinstance(value, _Outdated):
            ctx.bind((record, index), memory.load(ctx, place, member, first + offset))
            ctx.refreshed[record, index] = clock()
        elif isinstance(value, tuple):
            if writes:
                ctx.bind((record, index), memory.load(ctx, place, member, first + offset))
        elif not isinstance(member, DType):
            refresh(ctx, value)
        elif not isinstance(value, Unreadable):
            if stale := [write for write in writes if _may_reach(write, place, first + offset)]:
                _refuse_if_used(ctx, record, index, value, stale)
                ctx.bind((record, index), memory.load(ctx, place, member, first + offset))
                ctx.refreshed[record, index] = clock()


def may_read_again(ctx: Context, record: Record) -> bool:
    """Whether the tensor is sure to hold the copy's numbers still, wherever this code runs."""
    assert record.source is not None
    place, item, byte = record.source
    if memory.piece_of(place, byte, item.element.part) is not item.element.part:
        return False
    buffers = place.view.buffers
    times = [w.time for w in ctx.writes if any(map(w.buffer.may_overlap, buffers))]
    held = aliases.held_values(ctx, ctx.env)
    if not any(isinstance(value, Record) and value.root is record for value in held):
        return record.loaded > max([ctx.b.region.opened, *times])
    if times or any(buffer.name in ctx.placement.written for buffer in buffers):
        return False
    ctx.placement.reread.update(buffers)
    return True


def _may_reach(write: Write, place: memory.Place, byte: int) -> bool:
    """Whether the write may overlap this member. In one array, different members never overlap."""
    if write.place is None:
        return True
    view = write.place.view
    is_alike = view is place.view or (
        isinstance(view.item, StructType) and view.buffers == place.view.buffers
    )
    return not is_alike or write.byte == byte


def _refuse_if_used(
    ctx: Context, record: Record, index: int, value: Scalar, writes: list[Write]
) -> None:
    """Raises if an earlier statement has read the stale number, since reloading comes too late."""
    assert record.source is not None
    place, key = record.source[0], (record, index)
    held = [part.value for part in value.parts]
    for write in writes:
        is_same_item = write.place and write.place[:2] == place[:2]
        is_between = ctx.refreshed.get(key, 0) < write.time < ctx.changes.last_read.get(key, 0)
        if is_same_item and is_between and write.value not in held and write.has_run(ctx):
            raise ctx.error(
                f"this changes a copy of an item of `{place.view.name}`, "
                f"whose old value is used after the item was overwritten at {write.location}",
                "read the item again after that line; or to keep the old value, copy it first",
            )


def assign_field(ctx: Context, record: Record, index: int, value: Any) -> None:
    """Assigns a field, in the record and in the tensor that it was loaded from, if any."""
    if records.is_vector(record):
        value = records.as_element(ctx, record, index, value)
    if record.source and not record.frozen:
        place, item, byte = record.source
        member, offset = memory.members(item)[index]
        memory.store(ctx, place, value, member, byte + offset, through=record)
        after_change(ctx, record, index)
        if not isinstance(member, DType):  # it is a copy now, whose changes go to memory too
            value = memory.load(ctx, place, member, byte + offset)
    records.set_field(ctx, record, index, value)
