"""Proves that a polynomial in integer variables is never negative, from facts of the same form.

    goal   n - 1 - j + k >= 0
    facts  n - 1 - j >= 0,  k >= 0          the goal is the sum of the two

It removes the newest variable by subtracting a multiple of a fact, and repeats. What is left may
depend only on numbers that the host knows, and then it can become a premise of the launch.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cubepy.analysis.intervals import Interval

_DEPTH = 10  # facts in one proof
_STEPS = 40  # in the search for one


class Variable(int):
    """An unknown integer. As an `int` it is its rank: newer variables are eliminated first."""

    bounds: Interval
    expression: Any = None  # how the host computes it, if the host can

    def __new__(cls, rank: int, bounds: Interval, expression: Any = None) -> Variable:
        made = super().__new__(cls, rank)
        made.bounds, made.expression = bounds, expression
        return made


Monomial = tuple[Variable, ...]  # in order of rank


class Polynomial:
    """With integer coefficients. Nothing in it wraps."""

    __slots__ = ("_bounds", "_hash", "terms", "variables")

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        if 0 in total.values():
            total = {monomial: factor for monomial, factor in total.items() if factor}
        self.terms, self.variables = total, set(itertools.chain(*total))
        self._hash: int | None = None
        self._bounds: Interval | None = None

    @staticmethod
    def of(value: Polynomial | int) -> Polynomial:
        if isinstance(value, Polynomial):
            return value
        return Polynomial([((value,), 1) if isinstance(value, Variable) else ((), value)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __repr__(self) -> str:
        terms = ("".join([str(c), *(f" v{v}" for v in m)]) for m, c in self.terms.items())
        return " + ".join(terms) or "0"

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __neg__(self) -> Polynomial:
        return Polynomial((monomial, -factor) for monomial, factor in self.terms.items())

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        taken = Polynomial.of(other).terms.items()
        return Polynomial([*self.terms.items(), *((m, -c) for m, c in taken)])

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        others = Polynomial.of(other).terms.items()
        return Polynomial(
            (tuple(sorted(m + n)) if m and n else m or n, c * d)
            for m, c in self.terms.items()
            for n, d in others
        )

    def __divmod__(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """`self = quotient * divisor + rest`, by long division."""
        if (number := divisor.constant) is not None:
            terms = self.terms.items()
            quotient = Polynomial((m, c // number) for m, c in terms if c % number == 0)
            return quotient, Polynomial((m, c) for m, c in terms if c % number)
        leading = max(divisor.terms, key=_degree_order)
        quotient, rest = Polynomial(), self
        while True:
            for monomial in sorted(rest.terms, key=_degree_order, reverse=True):
                factor, left = divmod(rest.terms[monomial], divisor.terms[leading])
                if not left and (others := _without(monomial, leading)) is not None:
                    part = Polynomial([(others, factor)])
                    quotient, rest = quotient + part, rest - part * divisor
                    break
            else:
                return quotient, rest

    @property
    def constant(self) -> int | None:
        return None if self.variables else self.terms.get((), 0)

    @property
    def is_known_to_host(self) -> bool:
        return all(variable.expression is not None for variable in self.variables)

    def coefficient(self, variable: Variable) -> Polynomial:
        """What multiplies the variable."""
        parts = ((_without(m, (variable,)), c) for m, c in self.terms.items() if variable in m)
        return Polynomial((m or (), c) for m, c in parts)

    def substituted(self, values: Mapping[Variable, Polynomial]) -> Polynomial:
        if self.variables.isdisjoint(values):
            return self
        terms: list[tuple[Monomial, int]] = []
        for monomial, factor in self.terms.items():
            term = Polynomial([(tuple(v for v in monomial if v not in values), factor)])
            for variable in monomial:
                term = term * values[variable] if variable in values else term
            terms += term.terms.items()
        return Polynomial(terms)

    def reduced(self) -> Polynomial:
        """With no common factor among its variables' terms, and negative exactly where it was."""
        factor = math.gcd(*(c for m, c in self.terms.items() if m))
        return self if factor < 2 else Polynomial((m, c // factor) for m, c in self.terms.items())

    def bounds(self) -> Interval:
        if self._bounds:
            return self._bounds
        least = most = 0
        for monomial, factor in self.terms.items():
            low = high = factor
            for variable in monomial:
                a, b = variable.bounds
                corners = low * a, low * b, high * a, high * b
                low, high = min(corners), max(corners)
            least, most = least + low, most + high
        self._bounds = least, most
        return self._bounds


def _degree_order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


class Host:
    """Asks the launch whether polynomials in its numbers are at least 0, and keeps the answers."""

    def __init__(self, test: Callable[[Polynomial], bool]) -> None:
        self._test = test
        self.relied_on: list[Polynomial] = []
        self.refuted: list[Polynomial] = []

    def confirms(self, goal: Polynomial) -> bool:
        holds = self._test(goal)
        (self.relied_on if holds else self.refuted).append(goal)
        return holds


class Budget:
    """Steps of search that are left. A goal that cannot be tried counts as not proved."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class _Search(NamedTuple):
    asks: bool  # it may turn to the host
    detours: int  # how many more facts it may use that bring in a newer variable
    used: tuple[Polynomial, ...] = ()


class Facts:
    """Polynomials that are all at least 0."""

    def __init__(self, host: Host | None, budget: Budget, known: Iterable[Polynomial]) -> None:
        self.host, self.budget = host, budget
        self.known: dict[Polynomial, None] = {}
        self._about: dict[Variable, list[Polynomial]] = {}
        self._failed: set[tuple[Polynomial, bool, int]] = set()
        self._proved: set[Polynomial] = set()  # without the host
        self._last_step = 0
        self.add(*known)

    def add(self, *facts: Polynomial) -> None:
        for fact in map(Polynomial.reduced, facts):
            if fact not in self.known and fact.bounds()[0] < 0:
                self.known[fact] = None
                self._failed.clear()
                for variable in fact.variables:
                    self._about.setdefault(variable, []).append(fact)

    def prove(self, *goals: Polynomial, asks: bool = True) -> bool:
        """Whether all are at least 0. Only if so does it rely on what the host confirmed."""
        searches = [_Search(False, 0), _Search(False, 1)]
        searches += [_Search(True, 0), _Search(True, 1)] if asks and self.host else []

        def holds(goal: Polynomial) -> bool:
            for search in searches:
                self._last_step = max(self.budget.steps - _STEPS, 0)
                if self._holds(goal, search):
                    return True
            return False

        return self._all(map(holds, goals))

    def _all(self, outcomes: Iterator[bool]) -> bool:
        earlier = len(self.host.relied_on) if self.host else 0
        if all(outcomes):
            return True
        if self.host:
            del self.host.relied_on[earlier:]
        return False

    def _holds(self, goal: Polynomial, search: _Search) -> bool:
        goal = goal.reduced()
        least, most = goal.bounds()
        if least >= 0 or most < 0 or goal in self.known or goal in self._proved:
            return most >= 0
        if (key := (goal, search.asks, search.detours)) in self._failed:
            return False
        if search.asks and self.host and goal.is_known_to_host:
            return self._holds(goal, _Search(False, 1)) or self.host.confirms(goal)
        if len(search.used) >= _DEPTH or self.budget.steps <= self._last_step:
            return False
        self.budget.steps -= 1
        variable = max(goal.variables)
        factor = goal.coefficient(variable)
        for fact in self._bounds_on(variable):
            detours = search.detours - (max(fact.variables) != variable)
            if detours >= 0 and fact not in search.used:
                onward = _Search(search.asks, detours, (*search.used, fact))
                goals = _cancelled(goal, factor, fact, variable)
                if self._all(self._holds(x, onward) for x in goals):
                    self._proved.update([] if search.asks else [goal])
                    return True
        self._failed.add(key)
        return False

    def _bounds_on(self, variable: Variable) -> Iterator[Polynomial]:
        """Those in older variables first, from the innermost, since they lead to an end."""
        facts = self._about.get(variable, [])[::-1]
        yield from (fact for fact in facts if max(fact.variables) == variable)
        yield Polynomial.of(variable) - variable.bounds[0]
        yield -Polynomial.of(variable) + variable.bounds[1]
        yield from (fact for fact in facts if max(fact.variables) != variable)


def _cancelled(
    goal: Polynomial, factor: Polynomial, fact: Polynomial, variable: Variable
) -> Iterator[Polynomial]:
    """What must hold for the goal to follow, if the fact is to remove `factor * variable`."""
    own = fact.coefficient(variable)
    if own.constant and factor.constant and own.constant * factor.constant < 0:
        yield Polynomial.of(-1)  # the fact bounds the variable on the wrong side
        return
    times, rest = divmod(factor, own)
    if not rest:
        yield times
        yield goal - times * fact
        return
    if own.terms[max(own.terms, key=_degree_order)] < 0:
        own, factor = -own, -factor
    # For integers and d > 0, goal >= 0 exactly where d * (goal + 1) - 1 >= 0.
    yield from (factor, own - 1)
    yield own * (goal + 1) - 1 - factor * fact
