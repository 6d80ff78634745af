"""Aggregates atomics, so that a cube makes few where its units would have made many.

| the units' atomics                  | become                                                |
| ----------------------------------- | ----------------------------------------------------- |
| repeat on one item, in a loop       | a total in a register, and one atomic after the loop  |
| share an item along some axes       | a reduction among those threads, and one atomic       |
| count, and use the old value        | a prefix sum over the cube, and one atomic            |
| fall on few items, as in histograms | atomics on a table in shared memory, added at the end |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import AXES, MUTABLE, Dependence
from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import backward_slice, count_uses
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Const, Function, Op, Value, const, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32, u32, u64
from cubepy.mapping.groups import Groups, share_memory, shared_buffer
from cubepy.transforms.local_arrays import replace_local_arrays

_COMMUTATIVE = ("add", "min", "max", "and", "or", "xor")
_MOST_TOTALS = 32
_FIRST = const(i32, 0)


def deferrable(function: Function) -> list[Op]:
    """The atomics that could take effect later and in another order, since nothing sees them."""
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    atomics = [op for op in accesses if op.name == "atomic" and op.buffer.space == "global"]
    uses = count_uses(function) if atomics else {}

    def commute(op: Op, other: Op) -> bool:
        if other.name != "atomic" or other.result in uses:
            return False
        constants = op.buffer is other.buffer and not (op.args[0].id or other.args[0].id)
        same = (op.attrs["kind"], op.result.type) == (other.attrs["kind"], other.result.type)
        return same or (constants and op.args[0] is not other.args[0])

    return [
        op
        for op in atomics
        if op.attrs["kind"] in _COMMUTATIVE and op.result.type.bits >= 32
        if all(commute(op, x) for x in accesses if x.buffer.may_overlap(op.buffer))
    ]


def total_atomics(function: Function) -> Function:
    """Moves to the unit's end the atomics of loops and branches whose item is known there."""
    top = set(function.body.ops)
    outside = {value for op in top for value in op.results}
    inner = [op for op in function.walk() if op not in top and is_pure(op)]
    totals: dict[Op, list[Op]] = {}
    for op in deferrable(function):
        ops = backward_slice(inner, op.args[:1])
        known = outside | {x.result for x in ops}
        needed = [op.args[0], *(arg for x in ops for arg in x.args)]
        if op not in top and all(x in known or not x.id for x in needed):
            totals[op] = ops
    if not totals or len({(op.buffer, op.args[0]) for op in totals}) > _MOST_TOTALS:
        return function
    return replace_local_arrays(_Totals(function, totals).run())


class _Totals(Rewriter):
    def __init__(self, function: Function, slices: dict[Op, list[Op]]) -> None:
        super().__init__(function)
        self.slices = slices
        self.items = {self._item(op): op for op in slices}
        self.totals = {item: Buffer("total", "local", item[3], 1) for item in self.items}

    @staticmethod
    def _item(op: Op) -> tuple[Buffer, Value, str, DType]:
        return op.buffer, op.args[0], op.attrs["kind"], op.result.type

    def body(self) -> list[Value]:
        b = self.b
        for (_, _, kind, dtype), total in self.totals.items():
            b.store(total, _FIRST, identity(kind, dtype))
        yields = super().body()
        for item, op in self.items.items():
            self.ops(self.slices[op])
            b.location = op.location
            hand_in(b, op, self.get(op.args[0]), b.load(self.totals[item], item[3], _FIRST))
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.slices:
            return self.copy(op)
        b, total, (_, mask, term) = self.b, self.totals[self._item(op)], self.args(op)
        b.store(total, _FIRST, b.op(op.attrs["kind"], b.load(total, term.type, _FIRST), term), mask)
        return [undefined(term.type)]


def hand_in(b: Builder, op: Op, index: Value, total: Value, mask: Value = TRUE) -> None:
    """If no unit got as far as the atomic, its index may be out of bounds, so it is skipped."""
    changes = b.op("ne", total, identity(op.attrs["kind"], total.type))
    b.atomic(op.attrs["kind"], op.buffer, index, total, mask=b.op("and", mask, changes))


def combinable(function: Function, dependence: Dependence, axes: int) -> dict[Op, int]:
    """The atomics at the top level whose item some axes do not change, and those axes."""
    top = set(function.body.ops)
    found = {op: axes & ~dependence.of(op.args[0]) for op in deferrable(function) if op in top}
    return {op: x for op, x in found.items() if x and not dependence.of(op.args[0]) & MUTABLE}


def counters(function: Function, dependence: Dependence, target: Target) -> list[Op]:
    """The atomics by which units take tickets from one counter, as in a compaction."""
    if not target.has("planes") or target.plane not in (8, 16, 32):
        return []
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    return [
        op
        for op in function.body.ops
        if op.name == "atomic" and op.attrs["kind"] == "add" and op.buffer.space == "global"
        if integer(op.args[2]) and op.result.type.bits >= 32
        if not dependence.of(op.args[0]) & (AXES | MUTABLE) and count_uses(function)[op.result]
        if sum(other.buffer.may_overlap(op.buffer) for other in accesses) == 1
    ]


def take_tickets(groups: Groups, op: Op, index: Value, masks: Sequence[Value]) -> list[Value]:
    """The old value for each of a thread's units. Neighbouring lanes get neighbouring tickets."""
    b, thread, width, dtype = groups.b, groups.thread, groups.plane, op.result.type
    lane, plane = b.op("mod", thread, width), b.op("floordiv", thread, width)
    earlier_lanes = b.op("sub", b.op("shl", const(u32, 1), b.cast(lane, u32)), 1)
    taken: Value = const(u32, 0)
    places = []
    for mask in masks:
        (votes,) = b.emit("plane_ballot", [mask], [u32])
        places.append(b.op("add", taken, b.op("count_ones", b.op("and", votes, earlier_lanes))))
        taken = b.op("add", taken, b.op("count_ones", votes))
    planes = [const(i32, n) for n in range(max(groups.threads // width, 1))]
    firsts = shared_buffer("tickets", dtype, len(planes))

    def reserve() -> None:
        counts = [b.load(firsts, dtype, n) for n in planes]
        total = functools.reduce(functools.partial(b.op, "add"), counts)
        first = b.atomic("add", op.buffer, index, total, mask=b.op("ne", total, 0))
        for n, count in zip(planes, counts, strict=True):
            b.store(firsts, n, first)
            first = b.op("add", first, count)

    share_memory(b)  # an earlier round may still be reading
    b.store(firsts, plane, b.op("mul", b.cast(taken, dtype), op.args[2]), b.op("eq", lane, 0))
    share_memory(b)
    b.if_(b.op("eq", thread, 0), reserve)
    share_memory(b)
    first = b.load(firsts, dtype, plane)
    return [b.op("add", first, b.op("mul", b.cast(n, dtype), op.args[2])) for n in places]


class _Table(NamedTuple):
    """Shared atomics are quickest on 32-bit integers, so other sums of a constant are counted."""

    buffer: Buffer
    kind: str
    type: DType
    step: Const | None  # what each hit adds, if the table counts hits

    @classmethod
    def of(cls, op: Op) -> _Table:
        dtype, kind, term = op.result.type, op.attrs["kind"], op.args[2]
        quick = dtype.is_integer and dtype.bits == 32
        step = term if kind == "add" and isinstance(term, Const) and not quick else None
        return cls(op.buffer, kind, dtype, step)

    @property
    def start(self) -> Const:
        return const(u32, 0) if self.step else identity(self.kind, self.type)


def tabulable(function: Function, dependence: Dependence, target: Target) -> list[Op]:
    """The atomics on items that differ from unit to unit, which a table could gather."""
    return [
        op
        for op in deferrable(function)
        if op.buffer.argument is not None and dependence.variables(op.args[0])
        if _Table.of(op).start.type.bits <= 32 or target.has("pointers")
    ]


class Tables:
    """A cube's own copy of the first `size` items of each tensor that its atomics update."""

    def __init__(self, groups: Groups, size: int) -> None:
        self.groups, self.size = groups, size
        self.buffers: dict[_Table, Buffer] = {}

    def redirect(self, function: Function, atomics: Sequence[Op]) -> Function:
        for table in map(_Table.of, atomics):
            self.buffers.setdefault(table, shared_buffer("table", table.start.type, self.size))
        return _Redirector(function, set(atomics), self).run()

    def _own_items(self) -> Iterator[tuple[_Table, Buffer, Value]]:
        groups = self.groups
        for table, buffer in self.buffers.items():
            for first in range(0, self.size, groups.threads):
                yield table, buffer, groups.b.op("add", groups.thread, first)

    def clear(self) -> None:
        for table, buffer, index in self._own_items():
            self.groups.b.store(buffer, index, table.start)
        share_memory(self.groups.b)

    def hand_in(self) -> None:
        b = self.groups.b
        share_memory(b)
        for table, buffer, index in self._own_items():
            found = b.load(buffer, table.start.type, index)
            term = b.op("mul", b.cast(found, table.type), table.step) if table.step else found
            # An item that no unit reached may lie beyond the tensor.
            b.atomic(table.kind, table.buffer, index, term, mask=b.op("ne", found, table.start))


class _Redirector(Rewriter):
    """Items from `size` on are updated as written: strides can put a short tensor's anywhere."""

    def __init__(self, function: Function, atomics: set[Op], tables: Tables) -> None:
        super().__init__(function)
        self.atomics, self.tables = atomics, tables

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.atomics:
            return self.copy(op)
        b, table, (index, mask, term) = self.b, _Table.of(op), self.args(op)
        inside = b.op("lt", b.cast(index, u32 if op.buffer.small else u64), self.tables.size)

        def update(buffer: Buffer, value: Value) -> None:
            b.atomic(table.kind, buffer, index, value, mask=mask)

        b.if_(
            b.op("not", inside),
            lambda: update(op.buffer, term),
            lambda: update(self.tables.buffers[table], const(u32, 1) if table.step else term),
            rare=True,
        )
        return [undefined(op.result.type)]
