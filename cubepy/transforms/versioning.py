"""Finds the checks and guards that one test, made ahead, can decide for many units and trips.

    loop k with j:                    if k - 1 < n:
        check j < n           ->          loop k with j: load @x, j
        load @x, j                    else: the loop as written

A test that fails only costs time, since the code as written then runs, faults and all.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import ANY_SPAN, Span, SymbolicBounds, defined_in
from cubepy.analysis.ranges import decided_with
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Region, Value
from cubepy.ir.rewriter import ConditionFolder
from cubepy.transforms.dead_code import remove_dead_code

Guess = Callable[[Op], bool | None]  # the way that an `if` or `select` nearly always goes


_Premises = tuple[tuple[Value, bool], ...]


class _Claim(NamedTuple):
    condition: Value
    truth: bool
    premises: _Premises  # it is only claimed under these
    settles: tuple[tuple[Value, Value], ...] = ()  # later claims may rely on these


class Precondition:
    """The test that selects the fast version of some code, and the conditions that it decides.

    The code is `ops`, run by units whose positions differ along the axes in `spread`. `test` emits
    the test, `decided` has each condition's value if it passes, and `cleaned` gives the fast
    version. The object is false if it decides nothing.

    With `even_loops` it leaves alone the loops whose counts differ within the test's reach, such as
    `range(i, n)`. Their first and last trips, taken from different units, would fail the test.
    """

    def __init__(
        self,
        grid: Grid,
        ops: Sequence[Op],
        spread: Sequence[int] = (),
        guess: Guess = lambda op: None,
        reads: bool = False,
        even_loops: bool = False,
    ) -> None:
        self.grid, self.ops, self._guess, self._reads = grid, ops, guess, reads
        self._even_loops = even_loops
        self.decided: dict[Value, Value] = {}
        self.guesses: list[Value] = []  # the decided conditions that are not checks
        self._claims: list[_Claim] = []
        self._trial = SymbolicBounds(
            Builder(), grid, ops, dict.fromkeys(spread, ANY_SPAN), reads=reads
        )
        self._visit(ops, (), None)
        for op in (inner for outer in ops for inner in outer.walk() if inner.attrs.get("assumed")):
            if self._trial.fixed(op.args[0]) is not None:  # wherever it stands
                self._claim(_Claim(op.args[0], True, ()), None)

    def __bool__(self) -> bool:
        return bool(self._claims)

    def _visit(self, ops: Sequence[Op], premises: _Premises | None, own: set[Value] | None) -> None:
        """Under premises, only the values in `own`, which exist nowhere else, can be decided.

        With None for `premises`, a guard that is not understood may be what makes the checks pass.
        """
        for op in ops:
            if op.attrs.get("hint"):  # it must hold even for units that fail the guards
                common = tuple(x for x in premises or () if self._trial.fixed(x[0]) is not None)
                self._claim(_Claim(op.args[0], True, common), own if common else None)
            elif op.name == "loop":
                if not self._even_loops or self._trial.fixed(op.args[0]) is not None:
                    self._visit(op.regions[0].ops, premises, own)
            elif premises is None:
                for arm in op.regions:
                    self._visit(arm.ops, None, own)
            elif op.name == "check":
                self._claim(_Claim(op.args[0], True, premises), own)
            elif op.name in ("select", "if"):
                if op.args[0] not in self.decided and (guess := self._guess(op)) is not None:
                    self._claim(_Claim(op.args[0], guess, premises), own)
                    self.guesses += op.args[:1] * (op.args[0] in self.decided)
                for arm, truth in zip(op.regions, (True, False), strict=False):
                    self._arm(arm, op.args[0], truth, premises, own)

    def _arm(
        self, arm: Region, test: Value, truth: bool, premises: _Premises, own: set[Value] | None
    ) -> None:
        if test in self.decided:
            if (self.decided[test] is TRUE) == truth:
                self._visit(arm.ops, premises, own)
            return
        parts = [part for part in decided_with(test, truth) if _is_leaf(*part)]
        bounding = [part for part in parts if self._may_protect(part[0])]
        if self._trial.fixed(test) is not None:
            self._visit(arm.ops, (*premises, (test, truth)), defined_in(arm.ops))
        elif not bounding:
            self._visit(arm.ops, premises, own)
        elif all(part.op and part.op.name in ("lt", "le") for part, _ in bounding):
            self._visit(arm.ops, (*premises, *bounding), defined_in(arm.ops))
        else:
            self._visit(arm.ops, None, own)

    def _may_protect(self, condition: Value) -> bool:
        """Whether it bounds a position or a trip. `i != j` bounds neither."""
        if _leaves_out_one_point(condition):
            return False
        pending, seen = [condition], {condition}
        while pending:
            if (op := pending.pop().op) and op.name in ("not", "and", "or"):
                pending += [arg for arg in op.args if arg not in seen]
                seen.update(op.args)
            elif op and op.name in ("lt", "le", "eq", "ne"):
                moving = sum(
                    bool(x and x.low is not x.high) for x in map(self._trial.bound, op.args)
                )
                if moving == 1 or (moving and op.name in ("lt", "le")):
                    return True
        return False

    def _claim(self, claim: _Claim, own: set[Value] | None) -> None:
        if claim.condition in self.decided or not claim.condition.id:
            return
        if own is not None and claim.condition not in own:
            return
        if self._trial.holds(claim.condition, claim.truth) is None:
            self._trial.settle(claim.condition, None)
            return
        settles: dict[Value, Value] = {}
        for condition, truth in decided_with(claim.condition, claim.truth):
            if condition not in self.decided and (own is None or condition in own):
                settles[condition] = self.decided[condition] = TRUE if truth else FALSE
                self._trial.settle(condition, settles[condition])
        self._claims.append(claim._replace(settles=tuple(settles.items())))

    def test(
        self,
        b: Builder,
        axes: Mapping[int, Span],
        outer: Callable[[Value], Value] = lambda value: value,
    ) -> Value:
        """Emits the test that, if it passes, makes `decided` true of these positions."""
        bounds, tests = SymbolicBounds(b, self.grid, self.ops, axes, outer, self._reads), []
        for premises, claims in itertools.groupby(self._claims, lambda claim: claim.premises):
            with bounds.given(premises):
                test: Value = TRUE
                for claim in claims:
                    test = b.op("and", test, bounds.holds(claim.condition, claim.truth) or FALSE)
                    for condition, truth in claim.settles:
                        bounds.settle(condition, truth)
            for premise, given in premises:
                test = b.op("or", test, bounds.holds(premise, not given) or FALSE)
            tests.append(test)
        return b.all(list(dict.fromkeys(tests + bounds.needs)))

    def cleaned(self, function: Function) -> Function:
        """The function as it runs once the test has passed."""
        return remove_dead_code(ConditionFolder(function, self.decided).run())


def _leaves_out_one_point(condition: Value) -> bool:
    """Such as a window's centre, by `dy != 0 or dx != 0`. Both still reach their extremes."""
    op = condition.made_by("or") or condition.made_by("and")
    return op is not None and all(x.made_by("ne" if op.name == "or" else "eq") for x in op.args)


def _is_leaf(condition: Value, truth: bool) -> bool:
    """Whether `decided_with` does not take the condition apart."""
    return len(decided_with(condition, truth)) == 1
