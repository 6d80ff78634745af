"""Gathers the atomics that every unit aims at one item, so that each cube makes only one.

atomic @out, 0, v, kind=add    ->    total = total + v
                                     ...
                                     atomic @out, 0, first thread, (the cube's totals joined)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import Box
from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import count_uses
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Buffer, Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, i32
from cubepy.mapping.groups import Groups

NAME = "combine atomics"
_KINDS = ("add", "min", "max", "and", "or", "xor")
_MOST_TOTALS = 16


class _Item(NamedTuple):
    buffer: Buffer
    place: Value
    kind: str
    type: DType


def combinable(function: Function, notes: list[Note]) -> list[Op]:
    """The atomics that can wait until the kernel ends. It must come from `independent_units`."""
    atomics = [op for op in function.walk() if op.name == "atomic"]
    if not atomics:
        return []
    box = Box.of_all_units(Builder(), function)
    deferrable = Deferrable(function)
    found: list[Op] = []
    for op in atomics:
        try:
            deferrable.check(op)
            if box.fixed(op.args[0]) is None:
                raise Declined("the index is not the same for all units", op)
            if len({(x.buffer, x.args[0]) for x in (*found, op)}) > _MOST_TOTALS:
                raise Declined(f"at most {_MOST_TOTALS} items are combined", op)
        except Declined as declined:
            notes.append(declined.note(NAME))
        else:
            found.append(op)
    return found


class Deferrable:
    """Which of a function's atomics could take effect later, and in another order."""

    def __init__(self, function: Function) -> None:
        self.uses = count_uses(function)
        self.accesses = [op for op in function.walk() if "buffer" in op.attrs]

    def check(self, op: Op) -> None:
        if op.attrs["kind"] not in _KINDS or op.result.type.bits < 32:
            raise Declined("only sums, extremes and bits of 32 bits or more combine", op)
        for other in (x for x in self.accesses if x.buffer.may_overlap(op.buffer)):
            if not _commute(op, other) or self.uses[other.result]:
                raise Declined("this could see the updates in progress", other)


def _commute(op: Op, other: Op) -> bool:
    if other.name != "atomic":
        return False
    apart = op.buffer is other.buffer and not (op.args[0].id or other.args[0].id)
    same = (op.attrs["kind"], op.result.type) == (other.attrs["kind"], other.result.type)
    return same or (apart and op.args[0] is not other.args[0])


class Totals(Rewriter):
    """`run` gives the function with `atomics` gathered in memory of the thread's own."""

    BYTES_IN_FLIGHT = 128

    def __init__(self, function: Function, atomics: Sequence[Op]) -> None:
        super().__init__(function)
        self.items = {
            op: _Item(op.buffer, op.args[0], op.attrs["kind"], op.result.type) for op in atomics
        }
        self.totals = {
            item: Buffer("total", "local", item.type, 1, alignment=item.type.itemsize, written=True)
            for item in self.items.values()
        }

    def visit(self, op: Op) -> Sequence[Value]:
        if (item := self.items.get(op)) is None:
            return self.copy(op)
        _, mask, term = self.args(op)
        # One operation, since the units of a thread take turns operation by operation.
        return [self.b.atomic(item.kind, self.totals[item], _FIRST, term, mask=mask)]

    def start(self, b: Builder, cube: Groups) -> None:
        for item, total in self.totals.items():
            b.store(total, _FIRST, identity(item.kind, item.type))

    def finish(self, b: Builder, cube: Groups) -> None:
        box = Box(b, self.function.grid, self.function.body.ops, {})
        for item, total in self.totals.items():
            value = cube.join(item.kind, b.load(total, item.type, _FIRST))
            index = box.fixed(item.place)
            assert index is not None
            # If no unit got as far as the atomic, its index may be out of bounds.
            changes = b.op("ne", value, identity(item.kind, item.type))
            mask = b.op("and", b.op("eq", cube.lane, 0), changes)
            b.atomic(item.kind, item.buffer, index, value, mask=mask)


_FIRST = const(i32, 0)
