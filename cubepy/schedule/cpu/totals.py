"""Marks the atomics that the CPU back end may combine before it touches memory.

With {combine: plane}, lanes that name the same item make one update. With {combine: thread} a
thread also keeps totals of its own, for the latest item or a table of them, until its cubes end.
That is allowed only if nothing in the kernel reads those items. `codegen/cpu/atomics.py` does both.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.lanes import Lanes, plane_width
from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.notes import Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target

_REWRITE = "combine atomics"
_ASSOCIATIVE = ("add", "min", "max", "and", "or", "xor")


def mark_totals(function: Function, target: Target, notes: list[Note]) -> Function:
    if not any(op.name == "atomic" for op in function.walk()):
        return function
    return _Marker(function, plane_width(function, target), notes).run()


class _Marker(Rewriter):
    def __init__(self, function: Function, width: int, notes: list[Note]) -> None:
        super().__init__(function)
        self.lanes, self.has_lanes = Lanes(function, width), width > 1
        self.notes, self.uses = notes, count_uses(function)
        self.accesses = [op for op in function.walk() if "buffer" in op.attrs]

    def _is_write_only(self, op: Op, kind: str) -> bool:
        return op.name == "atomic" and op.attrs["kind"] == kind and not self.uses[op.result]

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "atomic" or op.attrs["kind"] not in _ASSOCIATIVE:
            return self.copy(op)
        kind, dtype = op.attrs["kind"], op.result.type
        if self.uses[op.result]:
            return self._leave(op, "the old value is used")
        if op.buffer.space == "local" or (dtype.is_float and dtype.bits < 32):
            return self.copy(op)
        rivals = [other for other in self.accesses if other.buffer.may_overlap(op.buffer)]
        unseen = op.buffer.space == "global" and all(self._is_write_only(x, kind) for x in rivals)
        if not (unseen or (self.has_lanes and self.lanes.uniform(op.args[0]))):
            return self._leave(op, "the units name different items, which the kernel may read")
        scope = "thread" if unseen else "plane"
        self.notes.append(Note(_REWRITE, True, f"one update for each {scope}", op.location))
        return self.b.emit("atomic", self.args(op), [dtype], **op.attrs, combine=scope)

    def _leave(self, op: Op, reason: str) -> Sequence[Value]:
        self.notes.append(Note(_REWRITE, False, reason, op.location))
        return self.copy(op)
