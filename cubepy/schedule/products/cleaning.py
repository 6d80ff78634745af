"""Store-to-load forwarding, for a kernel that keeps its sum in the result tensor.

    store @c, i, 0.0
    first = load @c, i, 0 < n
    sum = loop n, first ...         ->      sum = loop n, 0.0 ...
    store @c, i, 0 < n, sum                 store @c, i, sum

It takes for granted that every loop makes a trip, which the product's kernel tests first.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value
from cubepy.ir.rewriter import ConditionFolder
from cubepy.transforms.dead_code import remove_dead_code


def forward_stores(function: Function) -> Function:
    counts = {op.args[0] for op in function.body.ops if op.name == "loop"}
    entered = [
        op.result
        for op in function.body.ops
        if op.name == "lt" and integer(op.args[0]) == 0 and op.args[1] in counts
    ]
    return remove_dead_code(_Forwarder(function, entered).run())


class _Forwarder(ConditionFolder):
    def __init__(self, function: Function, entered: list[Value]) -> None:
        super().__init__(function, dict.fromkeys(entered, TRUE))
        self.top = self.b.region
        self.last: Op | None = None  # a store, if no access that may meet it has come since

    def visit(self, op: Op) -> Sequence[Value]:
        if "buffer" not in op.attrs or op.buffer.invariant:
            return self.copy(op)
        last, self.last = self.last, None
        if self.b.region is not self.top or self.get(op.args[1]) is not TRUE:
            return self.copy(op)
        if last and last.buffer is op.buffer and last.args[0] is self.get(op.args[0]):
            alike = [x.type for x in op.moved] == [x.type for x in last.moved]
            if alike and op.name == "load":
                self.last = last
                return last.moved
            if alike and op.name == "store":
                self.top.ops.remove(last)
        results = self.copy(op)
        self.last = self.top.ops[-1] if op.name == "store" else None
        return results
