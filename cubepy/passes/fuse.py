"""Forms `fma`, before any rewrite and never after, so that the optimiser changes no bit.

p = mul a, b              r = fma a, b, c
r = add p, c      ->
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import f32, f64
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.uses import count_uses


def fuse_multiply_add(function: Function) -> Function:
    return remove_dead_code(_Fuser(function).run())


class _Fuser(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.uses = count_uses(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in ("add", "sub") or op.result.type not in (f32, f64):
            return self.copy(op)
        for side in (1, 0):
            if (product := op.args[side].made_by("mul")) and self.uses[product.result] == 1:
                (a, b), c = self.args(product), self.get(op.args[1 - side])
                if op.name == "sub":
                    a, c = (self.b.op("neg", a), c) if side else (a, self.b.op("neg", c))
                return [self.b.op("fma", a, b, c)]
        return self.copy(op)
