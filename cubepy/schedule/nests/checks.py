"""Deals with the checks that one test for a whole cube could not decide.

Until a unit first writes, nothing is lost by starting it again. So a check before that only notes
that it failed, and the thread then runs its units as written, which reports the exact fault:

    check j < n                         check j < n, redo
    v = load @x, j, j < n       ->      v = load @x, j, j < n
    store @out, i, v                    barrier scope=commit
                                        store @out, i, v

A check after a write stays as it is, and from there on the thread runs one unit at a time.

An {assumed} check masks nothing, and the code after it is only safe if it passed. So a commit
follows it at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.dependence import LOADED, Dependence
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import Declined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import ConditionFolder, Rewriter
from cubepy.ir.types import i32, i64
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.versioning import Precondition


def is_commit(op: Op) -> bool:
    """Past it, no {redo} check has failed."""
    return op.name == "barrier" and op.attrs["scope"] == "commit"


def writes_tensor(op: Op) -> bool:
    return any(x.name in ("store", "atomic") and x.buffer.space == "global" for x in op.walk())


def checks_after_writes(function: Function) -> list[Op]:
    """The operations at the top level, from the first that holds a check after a write."""
    ops, written = function.body.ops, False
    for n, op in enumerate(ops):
        written = written or writes_tensor(op)
        if written and any(x.name == "check" and "hint" not in x.attrs for x in op.walk()):
            return ops[n:]
    return []


def test_each_unit_ahead(function: Function) -> Function:
    """Tests at a unit's start the checks that its own position and loads can decide.

    Such are those of a loop over `range(starts[row], starts[row + 1])`.
    """
    loops = [op for op in function.walk() if op.name == "loop"]
    in_loops = any(x.name == "check" for loop in loops for x in loop.walk())
    assumes = any(op.attrs.get("assumed") for op in function.walk())
    # An `assert` may be all that keeps a loop from running for ever.
    counted_by_data = loops and Dependence(function).of(*(x.args[0] for x in loops)) & LOADED
    if in_loops or assumes or counted_by_data or checks_after_writes(function):
        if precondition := Precondition(
            function.grid, function.body.ops, reads=True, even_loops=True
        ):
            function = _Tested(function, precondition).run()
    if any("hint" in op.attrs for op in function.walk()):
        function = _HintRemover(function).run()
    return remove_dead_code(function)


class _Tested(ConditionFolder):
    def __init__(self, function: Function, precondition: Precondition) -> None:
        super().__init__(function, precondition.decided)
        zero = const(i64, 0)
        self.b.emit("check", [precondition.test(self.b, {}), zero, zero], assumed=True)
        self.b.emit("barrier", scope="commit")


class _HintRemover(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        return [] if op.attrs.get("hint") else self.copy(op)


def place_commit(function: Function) -> Function:
    if not any(op.name == "check" for op in function.walk()):
        return function
    late = checks_after_writes(function)
    early = set(function.body.ops).difference(late)
    for op in function.walk():
        if op.attrs.get("assumed") and op not in early:
            raise Declined("the bounds of this loop cannot be tested ahead", op)
    return _Committer(function, late).run()


class _Committer(Rewriter):
    def __init__(self, function: Function, late: list[Op]) -> None:
        super().__init__(function)
        self.late = late
        self.redoes = True  # nothing has been written yet
        self.pending = False  # a {redo} check has come since the last commit
        self.assumes = False  # and it was an assumption

    def body(self) -> list[Value]:
        b, ops = self.b, self.function.body.ops
        early = ops[: len(ops) - len(self.late)]
        first_write = next((n for n, op in enumerate(early) if writes_tensor(op)), len(early))
        self.ops(early[:first_write])
        self._commit()
        self.redoes = False
        self.ops(early[first_write:])
        if self.late:
            always = b.op("ne", b.op("opaque", const(i32, 1)), 0)
            b.if_(always, lambda: self.ops(self.late), units=True)
        return []

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "check" and self.redoes:
            self.pending, zero = True, const(i64, 0)
            self.assumes = self.assumes or "assumed" in op.attrs
            return self.b.emit("check", [self.get(op.args[0]), zero, zero], redo=True)
        if is_commit(op) or (self.assumes and not is_pure(op)):
            self._commit()
        return [] if is_commit(op) else self.copy(op)

    def _commit(self) -> None:
        if self.pending:
            self.b.emit("barrier", scope="commit")
        self.pending = self.assumes = False
