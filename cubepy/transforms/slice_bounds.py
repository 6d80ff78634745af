"""Drops the clamps of a slice whose bounds are loaded, as those of a sparse matrix's row are.

    a = select (p < 0), max(n + p, 0), min(n, p)    ->      assume 0 <= p <= n;  a = p

The loop over `x[starts[i]:starts[i + 1]]` is then the one over `range(starts[i], starts[i + 1])`.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.dependence import LOADED, Dependence
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.counted_loops import assume
from cubepy.transforms.dead_code import remove_dead_code


def unclamp_slices(function: Function) -> Function:
    """The result stands for the function only where no check fails, and it may add checks."""
    found = {op: parts for op in function.body.ops if (parts := _bound_and_size(op))}
    if found:
        dependence = Dependence(function)
        found = {op: parts for op, parts in found.items() if dependence.of(parts[0]) & LOADED}
    return remove_dead_code(_Unclamper(function, found).run()) if found else function


def _bound_and_size(op: Op) -> tuple[Value, Value] | None:
    if op.name != "select" or not op.result.type.is_integer:
        return None
    is_negative, least = op.args[0].made_by("lt"), op.args[2].made_by("min")
    if not (is_negative and least) or integer(is_negative.args[1]) != 0:
        return None
    bound = is_negative.args[0]
    return (bound, least.args[least.args[0] is bound]) if bound in least.args else None


class _Unclamper(Rewriter):
    def __init__(self, function: Function, clamps: dict[Op, tuple[Value, Value]]) -> None:
        super().__init__(function)
        self.clamps = clamps

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.clamps:
            return self.copy(op)
        b, (bound, size) = self.b, map(self.get, self.clamps[op])
        assume(b, b.op("and", b.op("le", 0, bound), b.op("le", bound, size)))
        return [bound]
