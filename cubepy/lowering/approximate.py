"""Under `fast_math`, divides and takes roots of f32 with the hardware's approximations.

q = div x, y        q = approx_div x, y
r = div x, 4   ->   r = mul x, 0.25
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Const, Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import f32


def approximate(function: Function) -> Function:
    return _Approximator(function).run()


class _Approximator(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in ("div", "sqrt") or op.result.type is not f32:
            return self.copy(op)
        args = self.args(op)
        if op.name == "div" and isinstance(args[1], Const):
            return [self.b.op("mul", args[0], self.b.op("div", 1.0, args[1]))]
        return [self.b.op("approx_" + op.name, *args)]
