"""Forms `fma`, before any rewrite and never after, so that the optimiser changes no bit.

p = mul a, b              r = fma a, b, c
r = add p, c      ->
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Function, Op, Region, Value, merged_values
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import f32, f64
from cubepy.transforms.dead_code import remove_dead_code


def fuse_multiply_add(function: Function) -> Function:
    return remove_dead_code(_Fuser(function).run())


class _Fuser(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        uses, last_products = count_uses(function), Counter[Value]()
        for op in filter(_is_sum, function.walk()):
            last_products.update([x for x in op.args if x.made_by("mul")][-1:])
        # All uses of a product must see one value, so it fuses with all of them or with none.
        self.fusible = {x for x, count in uses.items() if count in (1, last_products[x])}
        self.fusible -= _python_floats(function)

    def visit(self, op: Op) -> Sequence[Value]:
        for side in (1, 0) if _is_sum(op) else ():
            if op.args[side] in self.fusible and (product := op.args[side].made_by("mul")):
                (a, b), c = self.args(product), self.get(op.args[1 - side])
                if op.name == "sub":
                    a, c = (self.b.op("neg", a), c) if side else (a, self.b.op("neg", c))
                return [self.b.op("fma", a, b, c)]
        return self.copy(op)


def _python_floats(function: Function) -> set[Value]:
    """The f64s that are made of integers, arguments and constants, without a loop.

    They are rounded step by step as Python rounds them, so that `int(n * 0.7 + 0.5)` agrees.
    """
    found: set[Value] = set()

    def survey(region: Region) -> None:
        for op in region.ops:
            for inner in op.regions:
                survey(inner)
            merged = dict(merged_values(op)) if op.name == "if" else {}
            for value in op.results if merged or is_pure(op) else ():
                inputs = merged.get(value, op.args)
                if value.type is f64 and all(
                    x in found or not x.id or not x.type.is_float for x in inputs
                ):
                    found.add(value)

    survey(function.body)
    return found


def _is_sum(op: Op) -> bool:
    return op.name in ("add", "sub") and op.result.type in (f32, f64)
