"""Marks the stores that an augmented assignment makes to a tensor, with what it adds to each.

The assignment is lowered as a load and a store. `transforms.updates` later turns the marked stores
into atomics where units may share an item.
"""

from __future__ import annotations

import ast
from collections import Counter
from typing import Any

from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Record, Scalar
from cubepy.frontend.operations import array_parts, records
from cubepy.ir.nodes import Buffer, Op, Value, const, deciders, merged_values
from cubepy.ir.types import DType
from cubepy.ir.updates import Update

_KINDS = {ast.Add: "add", ast.Sub: "sub", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}


class Marker:
    """Make it before the operator is lowered, and call `mark` once the result is assigned."""

    def __init__(self, ctx: Context, operator: ast.operator, old: Any, operand: Any) -> None:
        self.ctx, self.kind, self.old, self.operand = ctx, _KINDS.get(type(operator)), old, operand
        self.region, self.location = ctx.b.region, ctx.b.location
        self.first = len(self.region.ops)
        self.olds = _numbers_in(ctx, old) if self.kind else []

    def mark(self, new: Any) -> None:
        if not self.olds:
            return
        ops = [inner for op in self.region.ops[self.first :] for inner in op.walk()]
        warnings = tuple(op for op in ops if op.name == "warn_of_overflow")
        stored = Counter[Buffer]()
        for op in ops:
            if op.name != "store" or op.buffer.space != "global" or "update" in op.attrs:
                continue
            if op.location is self.location:  # the statement's own, one for each number in turn
                place: int | None = stored[op.buffer] % len(self.olds)
                stored[op.buffer] += 1
            else:
                place = self._written_back(op, new)
            if place is not None:
                op.attrs["update"] = self._update(op, place, new)._replace(warnings=warnings)

    def _written_back(self, store: Op, new: Any) -> int | None:
        """Which number a `__setitem__` or a property's setter stores where it was loaded from."""
        pairs = zip(self.olds, _numbers_in(self.ctx, new), strict=False)
        for place, (before, after) in enumerate(pairs):
            load = before.value.made_by("load") if isinstance(before, Scalar) else None
            if load and (load.buffer, load.args[0]) == (store.buffer, store.args[0]):
                return place if _uncast(store.args[2]) in _forms(after) else None
        return None

    def _update(self, store: Op, place: int, new: Any) -> Update:
        assert self.kind
        value, may_be_packed = store.args[2], getattr(store.buffer.item, "layout", None) is not None
        if (
            may_be_packed
            and value.type.bits < numbers.kind_of(self.ctx, self.olds[place]).type.bits
        ):
            return Update("misaligned")
        found = _as_update(value, self.olds[place])
        if isinstance(self.old, Record) and not records.is_vector(self.old):
            # `__iadd__` has made its changes through the copy that it returns.
            if new is self.old or _uncast(value) in _forms(self.olds[place]):
                return Update("unchanged")
            olds = {form for old in self.olds for form in _forms(old) if form.id}
            return found if found and not _depends(found.term, olds) else Update("other")
        if found and value.type.is_float:  # the term as the sum took it, which may be wider
            return found
        operand = self.operand
        first = records.fields(self.ctx, self.old)[0] if records.is_vector(self.old) else self.old
        is_complex = numbers.is_complex(first)
        if numbers.as_number(operand) is None:
            operand = array_parts.broadcast(self.ctx, operand, self.old.shape)[place >> is_complex]
        if is_complex:
            operand = numbers.as_kind(self.ctx, operand, numbers.promote(self.ctx, (operand, 1j)))
            operand = operand.parts[place % 2]
        return Update(self.kind, _as_term(self.ctx, operand, value.type))


def _numbers_in(ctx: Context, value: Any) -> list[Any]:
    if isinstance(value, Record):
        fields = records.fields(ctx, value) if value.part else ctx.fields(value, ctx.env)
        return [x for field in fields for x in _numbers_in(ctx, field)]
    if isinstance(value, tuple):
        return [x for item in value for x in _numbers_in(ctx, item)]
    if isinstance(value, Scalar):
        return list(value.parts)
    return [value] if numbers.as_number(value) is not None else []


def _uncast(value: Value) -> Value:
    """Through the casts that stay within floats or within integers."""
    while (op := value.made_by("cast")) and op.args[0].type.is_float == value.type.is_float:
        value = op.args[0]
    return value


def _forms(number: Any) -> list[Value]:
    forms = (number.value, number.wide) if isinstance(number, Scalar) else ()
    return [_uncast(form) for form in forms if form]


def _as_update(value: Value, old: Any) -> Update | None:
    """If the value is the old number with one term joined to it."""
    op = _uncast(value).op
    if op is None or op.name not in _KINDS.values():
        return None
    for side in (0,) if op.name == "sub" else (0, 1):
        if _uncast(op.args[side]) in _forms(old):
            return Update(op.name, op.args[1 - side])
    return None


def _as_term(ctx: Context, operand: Any, dtype: DType) -> Value:
    number = numbers.number(ctx, operand)
    return number.value if isinstance(number, Scalar) else const(dtype, number)


def _depends(value: Value | None, sources: set[Value]) -> bool:
    oldest = min((source.id for source in sources), default=0)
    pending, seen = [value] if value and sources else [], set()
    while pending:
        if (value := pending.pop()) in sources:
            return True
        if value.id > oldest and (op := value.op) and op not in seen:
            seen.add(op)
            for inner in op.walk():
                pending += deciders(inner) if inner.regions else inner.args
                pending += [source for _, pair in merged_values(inner) for source in pair]
    return False
