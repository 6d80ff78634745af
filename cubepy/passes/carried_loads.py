"""Hides the index of a load that may read what an earlier trip of its loop stored.

    loop: store @x, j, (load @x, j - 1)    ->    loop: store @x, j, (load @x, opaque (j - 1))

NVIDIA's Vulkan driver has been seen to let such a load miss the store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cubepy.ir.nodes import Buffer, Function, Op, Value
from cubepy.ir.rewriter import Rewriter


def hide_carried_loads(function: Function) -> Function:
    carried: set[Op] = set()
    for loop in (op for op in function.walk() if op.name == "loop"):
        stored: dict[Buffer, set[Value]] = defaultdict(set)
        for op in loop.walk():
            if op.name == "store" and op.buffer.space == "global":
                stored[op.buffer].add(op.args[0])
        for op in loop.walk() if stored else ():
            if op.name == "load" and any(
                op.buffer.may_overlap(buffer) and indexes != {op.args[0]}
                for buffer, indexes in stored.items()
            ):
                carried.add(op)
    return _Hider(function, carried).run() if carried else function


class _Hider(Rewriter):
    def __init__(self, function: Function, loads: set[Op]) -> None:
        super().__init__(function)
        self.loads = loads

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loads:
            return self.copy(op)
        index, mask = self.args(op)
        return self.b.copy(op, [self.b.op("opaque", index), mask])
