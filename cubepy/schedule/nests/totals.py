"""Keeps a total in a register where a unit's atomics repeat on one item.

for j in range(n):                      for j in range(n):
    atomic_add(out, i, x[j])    ->          total += x[j]
                                        atomic_add(out, i, total)
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import backward_slice
from cubepy.ir.nodes import Buffer, Function, Op, Value, const, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, i32
from cubepy.schedule.nests.atomics import deferrable, flush
from cubepy.transforms.local_arrays import replace_local_arrays

_MOST_TOTALS = 32
_FIRST = const(i32, 0)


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
            flush(b, op, self.get(op.args[0]), b.load(self.totals[item], item[3], _FIRST))
        return yields

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.slices:
            return self.copy(op)
        b, total, (_, mask, term) = self.b, self.totals[self._item(op)], self.args(op)
        b.store(total, _FIRST, b.op(op.attrs["kind"], b.load(total, term.type, _FIRST), term), mask)
        return [undefined(term.type)]
