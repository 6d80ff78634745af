"""Keeps a chain of float additions in order with no fences, on drivers that keep an `fma` whole.

    s = add r, x                  s = fma x, one, r
    t = add s, y        ->        t = fma y, other_one, s

Each `one` is an opaque 1.0, so the bits are the same. A fence would double the chain's latency.
Neighbouring links have different ones, or the driver could take that factor out.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import f32, u32


def chain_sums(function: Function) -> Function:
    loops = [op for op in function.walk() if op.name == "loop"]
    trips = {op: loop for loop in loops for op in loop.regions[0].walk() if _is_sum(op)}
    return _Chainer(function, trips).run() if trips else function


def _is_sum(op: Op) -> bool:
    return op.name in ("add", "sub") and op.result.type is f32


class _Chainer(Rewriter):
    def __init__(self, function: Function, loops: dict[Op, Op]) -> None:
        """`loops` has the innermost loop around each sum that is in one."""
        super().__init__(function)
        self.loops = loops
        self.links: dict[Value, int] = {}  # by their places in their chains

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        b, (trip, *carried) = self.b, self.loops[op].regions[0].params
        totals = [x for x in op.args[: 1 + (op.name == "add")] if x in carried or x in self.links]
        if len(totals) != 1 or not (term := op.args[op.args[0] is totals[0]]).id:
            return self.copy(op)
        place = self.links[op.result] = self.links.get(totals[0], 0) + 1
        # The driver may unroll the loop, so the ones differ from trip to trip too.
        factor = b.op("add", b.op("mul", b.cast(self.get(trip), u32), 2), 1 + place % 2)
        zero = b.op("mul", b.op("opaque", const(u32, 0)), factor)
        sign = b.op("bitcast", const(f32, 1 if op.name == "add" else -1), type=u32)
        one = b.op("bitcast", b.op("add", zero, sign), type=f32)
        return [b.op("fma", self.get(term), one, self.get(totals[0]))]
