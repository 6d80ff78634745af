"""Takes checks out of loops, by testing their first and last trips ahead. See `versioning`."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.notes import Note
from cubepy.ir.ops import Effect, effects
from cubepy.ir.rewriter import ConditionFolder
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.versioning import Precondition

NAME = "hoist checks"
_FEWEST_TRIPS = 4  # with fewer, the test costs as much as the checks
_LARGEST_LOOP = 1000  # operations; the loop is compiled twice
_MOST_VERSIONS = 32


def hoist_checks(function: Function, notes: list[Note]) -> Function:
    """Gives the same function if there is nothing to do."""
    if not any(map(_is_checked_loop, function.walk())):
        return function
    hoister = _Hoister(function, notes)
    hoisted = hoister.run()
    return remove_dead_code(hoisted) if hoister.versions else function


def _is_checked_loop(op: Op) -> bool:
    return op.name == "loop" and any(inner.name == "check" for inner in op.walk())


class _Hoister(ConditionFolder):
    def __init__(self, function: Function, notes: list[Note]) -> None:
        super().__init__(function)
        self.notes, self.versions = notes, 0
        self.as_written = False

    def visit(self, op: Op) -> Sequence[Value]:
        if self.as_written or not _is_checked_loop(op) or not self._worth_it(op):
            return self.copy(op)
        precondition = Precondition(self.function.grid, [op])
        checks = [x for x in op.walk() if x.name == "check" and x.args[0] not in self.decided]
        staying = [check for check in checks if check.args[0] not in precondition.decided]
        reason = "this check depends on what the loop loads, carries or tests"
        self.notes += [
            Note(NAME, False, reason, check.location)
            for check in staying
            if check in op.regions[0].ops
        ]
        if len(staying) == len(checks):
            return self.copy(op)
        self.versions += 1
        self.notes.append(Note(NAME, True, "this loop is checked once, ahead", op.location))
        return self.b.if_(
            precondition.test(self.b, {}, self.get),
            lambda: self._version(op, self.decided | precondition.decided, as_written=False),
            lambda: self._version(op, self.decided, as_written=True),
        )

    def _worth_it(self, op: Op) -> bool:
        size, trips = sum(1 for _ in op.walk()), integer(op.args[0])
        nested = any(inner.name == "loop" for inner in op.regions[0].walk())
        # Units that pass the test and units that fail it could not meet at a barrier or a shuffle.
        return (
            not effects(op) & Effect.CONVERGENT
            and op.attrs.keys() <= {"number"}
            and (nested or trips is None or trips >= _FEWEST_TRIPS)
            and size <= _LARGEST_LOOP
            and self.versions < _MOST_VERSIONS
        )

    def _version(self, op: Op, decided: dict[Value, Value], as_written: bool) -> Sequence[Value]:
        outer = self.decided, self.as_written
        self.decided, self.as_written = decided, as_written
        results = self.copy(op)
        self.decided, self.as_written = outer
        return results
