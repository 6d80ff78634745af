"""Turns each branch whose arms only compute into selects.

    r = if c: f x           ->      a = f x;  b = g x
        else: g x                   r = select c, a, b

The time and memory that SwiftShader takes to compile grow steeply with a kernel's blocks, and most
maths routines have a branch for rare operands.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter


def flatten_pure_branches(function: Function) -> Function:
    pure: set[Op] = set()
    for op in reversed(list(function.walk())):  # inner branches first
        inner = (each for arm in op.regions for each in arm.ops)
        if op.name == "if" and all(is_pure(each) or each in pure for each in inner):
            pure.add(op)
    return _Flattener(function, pure).run() if pure else function


class _Flattener(Rewriter):
    def __init__(self, function: Function, pure: set[Op]) -> None:
        super().__init__(function)
        self.pure = pure

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.pure:
            return self.copy(op)
        condition, arms = self.get(op.args[0]), map(self.region, op.regions)
        return [self.b.op("select", condition, x, y) for x, y in zip(*arms, strict=True)]
