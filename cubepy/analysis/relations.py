"""Proves comparisons from how values relate, where their separate ranges cannot.

    if i < len(x) - 1:                    fact   len - 2 - i >= 0
        x[i + 1]                 ->       goal   len - 1 - (i + 1) >= 0

Guards and loops give facts. A check gives none: a unit that has faulted still runs its loads.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from cubepy.analysis.ranges import Ranges, comparisons_behind
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Op, Value

# Coefficients by value, and the constant under None. It is the true sum: nothing in it wraps.
Sum = dict[Value | None, int]

_MOST_TERMS = 6
_MOST_FACTS = 16  # the innermost
_MOST_STEPS = 5  # in one proof
_MOST_ATTEMPTS = 40  # for one comparison
_ID = operator.attrgetter("id")
_FACTORS = {"add": [1, 1], "sub": [1, -1], "neg": [-1], "cast": [1]}


def _combined(*parts: tuple[int, Sum], plus: int = 0) -> Sum:
    total: Sum = {None: plus}
    for factor, part in parts:
        for term, coefficient in part.items():
            total[term] = total.get(term, 0) + factor * coefficient
    if all(total.values()):
        return total
    return {term: coefficient for term, coefficient in total.items() if coefficient}


class Relations:
    """Follows a walk over the function: show it each operation, and each region that is entered."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._sums: dict[Value, Sum] = {}
        self._facts: list[Sum] = []  # each is at least zero
        self._attempts = 0
        self._about_terms: dict[Value, list[Sum]] = {}
        # By its terms, the greatest constant with which a goal has failed under the present facts.
        self._failed: dict[frozenset[tuple[Value | None, int]], int] = {}

    def define(self, op: Op) -> None:
        if op not in self._ranges.exact:
            return
        factors = _FACTORS.get(op.name)
        if op.name in ("mul", "shl") and (last := integer(op.args[1])) is not None:
            factors = [last if op.name == "mul" else 1 << last]
        if factors:
            found = _combined(*zip(factors, map(self._sum, op.args), strict=False))
            if len(found) <= _MOST_TERMS:
                self._sums[op.result] = found

    def _sum(self, value: Value) -> Sum:
        if not value.id and (constant := integer(value)) is not None:
            return {None: constant}
        return self._sums[value] if value in self._sums else {value: 1}

    def _gap(self, low: Value, high: Value, strict: bool) -> Sum:
        return _combined((1, self._sum(high)), (-1, self._sum(low)), plus=-strict)

    @contextmanager
    def inside(self, op: Op, arm: int) -> Iterator[None]:
        before = len(self._facts)
        if op.name == "loop":
            self._facts.append(self._gap(op.regions[0].params[0], op.args[0], True))
        else:
            for name, a, b in comparisons_behind(op.args[0], arm == 0):
                if name == "ne":  # `if len(x):`, and the like
                    self._facts += [
                        self._gap(low, high, True)
                        for low, high in ((a, b), (b, a))
                        if self._least(self._gap(low, high, False)) >= 0
                    ]
                    continue
                self._facts.append(self._gap(a, b, name == "lt"))
                self._facts += [self._gap(b, a, False)] * (name == "eq")
        outer, self._failed = self._failed, {}
        try:
            yield
        finally:
            del self._facts[before:]
            self._failed = outer

    def proves(self, comparison: Op) -> bool:
        """Whether an `lt` or `le` of integers is sure to hold here."""
        self._attempts = _MOST_ATTEMPTS
        low, high = comparison.args
        goal = self._gap(low, high, comparison.name == "lt")
        constant, terms = goal.get(None, 0), frozenset(x for x in goal.items() if x[0] is not None)
        if constant <= self._failed.get(terms, constant - 1):
            return False
        if not (holds := self._holds(goal, _MOST_STEPS)):
            self._failed[terms] = constant
        return holds

    def _least(self, total: Sum) -> int:
        least = 0
        for term, factor in total.items():
            least += factor if term is None else factor * self._ranges.of(term)[factor < 0]
        return least

    def _holds(self, goal: Sum, steps: int) -> bool:
        """Cancels one term after another against a fact, until the ranges show the rest."""
        if self._least(goal) >= 0:
            return True
        if steps == 0 or self._attempts <= 0:
            return False
        self._attempts -= 1
        recent = self._facts[: -_MOST_FACTS - 1 : -1]
        for term in sorted(filter(None, goal), key=_ID, reverse=True):
            factor = goal[term]
            if (options := self._options(term, factor)) and all(
                self._holds(_combined((1, goal), (factor, self._gap(term, x, False))), steps - 1)
                for x in options
            ):
                return True
            for fact in self._about(term, steps) + recent:
                if term in fact and (own := fact[term]) * factor > 0 and factor % own == 0:
                    if self._holds(_combined((1, goal), (-factor // own, fact)), steps - 1):
                        return True
        return False

    def _options(self, term: Value, factor: int) -> list[Value]:
        """The values that the term is one of, where the goal must hold for each."""
        if (op := term.op) is None or op.name not in ("select", "min" if factor > 0 else "max"):
            return []
        return op.args[-2:]

    def _about(self, term: Value, steps: int) -> list[Sum]:
        """Facts that follow from the operation that made the term."""
        if (op := term.op) is None or len(op.args) != 2 or op not in self._ranges.exact:
            return []
        if op.name == "mod" or term not in self._about_terms:  # a divisor's sign depends on guards
            self._about_terms[term] = self._derived_facts(term, op, steps)
        return self._about_terms[term]

    def _derived_facts(self, term: Value, op: Op, steps: int) -> list[Sum]:
        (a, b), constant = op.args, integer(op.args[1])
        (a_least, _), (b_least, _) = self._ranges.operands[op]
        match op.name:
            case "min":
                return [self._gap(term, x, False) for x in op.args]
            case "max":
                return [self._gap(x, term, False) for x in op.args]
            case "and":
                pairs = ((a, a_least), (b, b_least))
                return [self._gap(term, x, False) for x, least in pairs if least >= 0]
            case "mod":
                facts = [self._gap(term, a, False)] * (a_least >= 0 and b_least >= 0)
                if self._holds(_combined((1, self._sum(b)), plus=-1), min(steps - 1, 2)):
                    facts += [self._gap(term, b, True), {term: 1}]
                return facts
            case "floordiv" | "shr":
                facts = [self._gap(term, a, False)] * (a_least >= 0 and b_least >= 0)
                if constant is not None and constant > 0:
                    by = constant if op.name == "floordiv" else 1 << constant % term.type.bits
                    rest = _combined((1, self._sum(a)), (-by, {term: 1}))
                    facts += [rest, _combined((-1, rest), plus=by - 1)]
                return facts
        return []
