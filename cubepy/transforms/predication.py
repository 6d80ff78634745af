"""If-conversion: runs both arms of a branch, with masks on their effects.

    v = if c: load @x, i            a = load @x, i, c
        else: 0             ->      v = select c, a, 0

Units that disagree on the condition can then run side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Value, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code


class Predicated(Rewriter):
    """Copies code that has no effect where `mask` is false. Its results there are anything."""

    def __init__(self, function: Function, b: Builder | None = None, mask: Value = TRUE) -> None:
        super().__init__(function, b)
        self.mask = mask

    def masked(self, mask: Value, emit: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        outer, self.mask = self.mask, mask
        results = emit()
        self.mask = outer
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        b, mask = self.b, self.mask
        if mask is TRUE or is_pure(op):
            return self.copy(op)
        if op.name in ("load", "store", "atomic"):
            index, own, *rest = self.args(op)
            return b.copy(op, [index, b.op("and", own, mask), *rest])
        if op.name == "check":
            condition, *rest = self.args(op)
            return b.copy(op, [b.op("or", condition, b.op("not", mask)), *rest])
        return b.if_(
            mask,
            lambda: self.masked(TRUE, lambda: self.visit(op)),
            lambda: [undefined(value.type) for value in op.results],
        )


def convert_branches(function: Function, flattened: Container[Op]) -> Function:
    """A loop in `flattened` is run whatever the mask, which then applies inside it.

    Other counted loops make no trips where the mask is false.
    """
    return remove_dead_code(_Converter(function, flattened).run())


class _Converter(Predicated):
    def __init__(self, function: Function, flattened: Container[Op]) -> None:
        super().__init__(function)
        self.flattened = flattened

    def _arm(self, region: Region, condition: Value) -> Sequence[Value]:
        return self.masked(self.b.op("and", self.mask, condition), lambda: self.region(region))

    def visit(self, op: Op) -> Sequence[Value]:
        if op.attrs.get("speculative") or (op.name == "loop" and op in self.flattened):
            return self.copy(op)
        if op.name == "loop" and op.args[0] is not UNBOUNDED and self.mask is not TRUE:
            count, *initial = self.args(op)
            count = self.b.op("select", self.mask, count, 0)
            return self.masked(TRUE, lambda: self._loop(op, count, initial))
        if op not in self.flattened:
            return super().visit(op)
        b, condition = self.b, self.get(op.args[0])
        then = self._arm(op.regions[0], condition)
        otherwise = self._arm(op.regions[1], b.op("not", condition))
        return [b.op("select", condition, x, y) for x, y in zip(then, otherwise, strict=True)]
