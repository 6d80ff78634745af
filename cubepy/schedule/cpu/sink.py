"""Moves the loads and arithmetic of a loop down to where its running values first need them.

    a0, a1, a2 = x[i], x[i + 1], x[i + 2]           s0 += x[i] * y
    s0 += a0 * y;  s1 += a1 * y;  s2 += a2 * y  ->  s1 += x[i + 1] * y ...

Jamming and unrolling put all the loads first. A CPU starts loads early by itself, and to hold them
would push the sums out of their registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import depending_on, operands_within
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter

_FEWEST_CARRIED = 4  # with fewer, registers are not short


def sink_to_uses(function: Function) -> Function:
    orders = {
        op.regions[0]: _in_order_of_use(op.regions[0])
        for op in function.walk()
        if op.name == "loop" and len(op.results) >= _FEWEST_CARRIED
    }
    return _Reorderer(function, orders).run() if orders else function


def _in_order_of_use(body: Region) -> list[Op]:
    carried = depending_on(body.walk(), body.params[1:])
    written = {op.buffer for op in body.walk() if "buffer" in op.attrs and op.name != "load"}

    def can_wait(op: Op) -> bool:
        is_copy = "packed" in op.attrs and op.buffer not in written
        return (is_pure(op) or op.is_steady_load or is_copy) and carried.isdisjoint(op.results)

    place = {op: n for n, op in enumerate(body.ops)}
    waiting = {value: op for op in body.ops if can_wait(op) for value in op.results}
    order: list[Op] = []

    def release(values: Sequence[Value]) -> None:
        needed, pending = set[Op](), list(values)
        for value in pending:
            if op := waiting.get(value):
                needed.add(op)
                pending += op.args
                for result in op.results:
                    del waiting[result]
        order.extend(sorted(needed, key=place.__getitem__))

    for op in (op for op in body.ops if not can_wait(op)):
        release([*operands_within(op)])
        order.append(op)
    release(body.yields)
    return order


class _Reorderer(Rewriter):
    def __init__(self, function: Function, orders: dict[Region, list[Op]]) -> None:
        super().__init__(function)
        self.orders = orders

    def region(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        self.values.update(zip(region.params, params, strict=True))
        self.ops(self.orders.get(region, region.ops))
        return [self.get(value) for value in region.yields]
