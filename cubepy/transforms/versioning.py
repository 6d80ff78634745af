"""Finds the checks and guards that one test, made ahead, can decide for many units and trips.

    loop k with j:                    if k - 1 < n:
        check j < n           ->          loop k with j: load @x, j
        load @x, j                    else: the loop as written

A test that fails only costs time, since the code as written then runs, faults and all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import ANY_SPAN, Box, Span, defined_in
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value
from cubepy.ir.rewriter import ConditionFolder
from cubepy.transforms.dead_code import remove_dead_code

Guess = Callable[[Op], bool | None]  # the way that an `if` or `select` nearly always goes


class _Claim(NamedTuple):
    condition: Value
    truth: bool
    premises: tuple[tuple[Value, bool], ...]  # it is only claimed under these


class Forecast:
    """For `ops`, run by units whose positions differ along the axes in `spread`."""

    def __init__(
        self,
        grid: Grid,
        ops: Sequence[Op],
        spread: Sequence[int] = (),
        guess: Guess = lambda op: None,
        reads: bool = False,
    ) -> None:
        self.grid, self.ops, self._guess, self._reads = grid, ops, guess, reads
        self.decided: dict[Value, Value] = {}
        self._claims: list[_Claim] = []
        self._trial = Box(Builder(), grid, ops, dict.fromkeys(spread, ANY_SPAN), reads=reads)
        self._visit(ops, (), None)

    def __bool__(self) -> bool:
        return bool(self._claims)

    def _visit(
        self, ops: Sequence[Op], premises: tuple[tuple[Value, bool], ...], own: set[Value] | None
    ) -> None:
        """Under premises, only the values in `own`, which exist nowhere else, can be decided."""
        for op in ops:
            if op.name == "check":
                self._claim(_Claim(op.args[0], True, premises), own)
            elif op.name == "loop":
                self._visit(op.regions[0].ops, premises, own)
            elif op.name == "select" and (guess := self._guess(op)) is not None:
                self._claim(_Claim(op.args[0], guess, premises), own)
            elif op.name == "if":
                self._branch(op, premises, own)

    def _branch(
        self, op: Op, premises: tuple[tuple[Value, bool], ...], own: set[Value] | None
    ) -> None:
        condition, box = op.args[0], self._trial
        if condition not in self.decided and (guess := self._guess(op)) is not None:
            self._claim(_Claim(condition, guess, premises), own)
        for arm, truth in zip(op.regions, (True, False), strict=True):
            if condition in self.decided:
                if (self.decided[condition] is TRUE) == truth:
                    self._visit(arm.ops, premises, own)
            elif box.fixed(condition) is not None:
                self._visit(arm.ops, (*premises, (condition, truth)), defined_in(arm.ops))
            elif not self._may_protect(condition):
                self._visit(arm.ops, premises, own)

    def _may_protect(self, condition: Value) -> bool:
        """Whether it bounds a position or a trip: the checks under it would then fail the test."""
        pending, seen = [condition], {condition}
        while pending:
            if (op := pending.pop().op) and op.name in ("not", "and", "or"):
                pending += [arg for arg in op.args if arg not in seen]
                seen.update(op.args)
            elif op and op.name in ("lt", "le", "eq", "ne"):
                if any(x and x.low is not x.high for x in map(self._trial.bound, op.args)):
                    return True
        return False

    def _claim(self, claim: _Claim, own: set[Value] | None) -> None:
        if claim.condition in self.decided or not claim.condition.id:
            return
        if own is not None and claim.condition not in own:
            return
        if self._trial.holds(claim.condition, claim.truth) is None:
            return
        self._claims.append(claim)
        pending = [(claim.condition, claim.truth)]
        for condition, truth in pending:
            if condition not in self.decided and (own is None or condition in own):
                self.decided[condition] = TRUE if truth else FALSE
                op = condition.op
                if op and op.name in ("not", "and" if truth else "or"):
                    pending += [(arg, truth != (op.name == "not")) for arg in op.args]

    def test(
        self,
        b: Builder,
        axes: Mapping[int, Span],
        outer: Callable[[Value], Value] = lambda value: value,
    ) -> Value:
        """Emits the test that, if it passes, makes `decided` true of these positions."""
        box, tests = Box(b, self.grid, self.ops, axes, outer, self._reads), []
        for condition, truth, premises in self._claims:
            test = box.holds(condition, truth) or FALSE
            for premise, given in premises:
                test = b.op("or", test, box.holds(premise, not given) or FALSE)
            tests.append(test)
        return b.all(list(dict.fromkeys(tests + box.needs)))

    def cleaned(self, function: Function) -> Function:
        """The function as it runs once the test has passed."""
        return remove_dead_code(ConditionFolder(function, self.decided).run())
