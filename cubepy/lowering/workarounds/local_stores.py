"""Gives each store to a local array an index of its own.

    j = add k, -1                   j = add k, -1
    store @row, k, v        ->      store @row, (opaque k), v
    yield j                         yield j

lavapipe 22.3 overlooks that such a store uses its index. If nothing else uses `k` after `j` is
computed, it keeps the two in one register, and so stores to `row[j]`.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter


def copy_local_indexes(function: Function) -> Function:
    return _Copier(function).run() if any(map(_is_at_risk, function.walk())) else function


def _is_at_risk(op: Op) -> bool:
    return op.name == "store" and op.buffer.space == "local" and bool(op.args[0].id)


class _Copier(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _is_at_risk(op):
            return self.copy(op)
        index, *rest = self.args(op)
        return self.b.copy(op, [self.b.op("opaque", index), *rest])
