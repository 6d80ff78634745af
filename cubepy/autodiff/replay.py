"""Recomputes a function's values, with none of its effects."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter


def is_repeatable(op: Op) -> bool:
    """Whether running it again, at any time and in any lanes, gives the same results."""
    return bool(op.regions) or is_pure(op) or op.is_steady_load or op.name == "custom_rule"


class Replay(Rewriter):
    """What cannot be repeated becomes `unlogged`. If one is ever used, `logs` must save it."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "logged":
            return [self.get(op.args[1])]
        if is_repeatable(op) or op.name == "check":
            return self.copy(op)
        types = [result.type for result in op.results]
        return self.b.emit("unlogged", (), types, site=op.attrs.get("site")) if types else []
