"""Supposes that two executions name the same item, and works out what else must then be equal.

    (y - y') * n + (x - x') = 0,  0 <= x, x' < n      so  y = y'  and  x = x'

The second execution's variables are twins of the first's, but for those that the two must share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from cubepy.analysis.races.executions import Execution
from cubepy.analysis.races.inequalities import Facts, Polynomial, Variable

_MOST_DEDUCTIONS = 48
Name = list[tuple[str, int | None]]  # keys of `Symbols.positions`
_CUBE: Name = [("cube", axis) for axis in range(3)]
_UNIT: Name = [("unit", axis) for axis in range(3)]
_ABSOLUTE: Name = [("absolute", axis) for axis in range(3)]
# Any one of these lists of positions tells a cube from the others, or a unit.
_NAMES_OF_A_CUBE: list[Name] = [_CUBE, [("cube", None)], _ABSOLUTE, [("absolute", None)]]
_NAMES_IN_A_CUBE: list[Name] = [_UNIT, [("unit", None)], [("plane", None), ("lane", None)]]
_NAMES_OF_A_UNIT: list[Name] = [
    *_NAMES_OF_A_CUBE[2:],
    *([*cube, *unit] for cube in _NAMES_OF_A_CUBE[:2] for unit in _NAMES_IN_A_CUBE),
]


class Collision:
    def __init__(
        self,
        first: Execution,
        second: Execution,
        equal: Iterable[tuple[Polynomial, Polynomial]],
        may_differ: Callable[[Variable], bool],
    ) -> None:
        """Each pair in `equal` has a polynomial of the first execution, and one of the second."""
        self._first, self._second, self._may_differ = first, second, may_differ
        symbols = self._symbols = first.symbols
        self._differing: set[Variable] = set()
        self._solved: dict[Variable, Polynomial] = {}
        self._equations = [*first.equations, *map(self._twinned, second.equations)]
        self._equations += [a - self._twinned(b) for a, b in equal]
        common = [x for x in first.definitions if x in second.definitions]
        # These wait until something is learnt of their variables.
        self._dormant = [x - self._twinned(x) for x in dict.fromkeys(symbols.definitions + common)]
        self._injections = [
            (result, *operands)
            for result, operands in first.injections.items()
            if second.injections.get(result) == operands
        ]
        self._facts: Facts | None = None
        self._tried: set[Polynomial] = set()
        self._is_absurd = self._is_expanded = False

    def is_within_a_unit(self) -> bool:
        """Whether the two are one unit's, or cannot name the same item at all."""
        return self._shows(_NAMES_OF_A_UNIT, _ABSOLUTE + _CUBE + _UNIT)

    def is_within_a_cube(self) -> bool:
        return self._shows(_NAMES_OF_A_CUBE, _CUBE)

    def _twinned(self, polynomial: Polynomial) -> Polynomial:
        twins = {v: self._symbols.twin(v) for v in polynomial.variables if self._may_differ(v)}
        self._differing.update(twins, twins.values())
        return polynomial.substituted({v: Polynomial.of(twin) for v, twin in twins.items()})

    def _gap(self, polynomial: Polynomial) -> Polynomial:
        """How much less it is in the second execution."""
        return (polynomial - self._twinned(polynomial)).substituted(self._solved)

    def _shows(self, names: Sequence[Name], parts: Name) -> bool:
        """Whether one of the names must be the same in both. `parts` may have just one value."""
        positions = self._symbols.positions
        for _ in range(_MOST_DEDUCTIONS):
            while self._solve_one(simple=True):
                pass
            if self._is_absurd or any(
                all(key in positions and not self._gap(positions[key]) for key in name)
                for name in names
            ):
                return True
            gaps = (self._gap(positions[key]) for key in parts)
            if not (
                self._invert()
                or self._split()
                or self._squeeze(gaps)
                or self._solve_one(simple=False)
                or self._expand()
            ):
                break
        return self._is_absurd

    @property
    def facts(self) -> Facts:
        if self._facts is None:
            known = [*self._first.facts.known, *map(self._twinned, self._second.facts.known)]
            for variable in self._solved:
                low, high = variable.bounds
                known += [Polynomial.of(variable) - low, -Polynomial.of(variable) + high]
            solved = [fact.substituted(self._solved) for fact in known]
            self._is_absurd |= any(fact.bounds()[1] < 0 for fact in solved)
            self._facts = Facts(self._first.facts.host, self._first.facts.budget, solved)
        return self._facts

    def _solve_one(self, simple: bool) -> bool:
        """Replaces a variable everywhere. If `simple`, by just another or by what both share."""
        self._equations = [x for x in dict.fromkeys(map(self._normal, self._equations)) if x]
        for equation in [] if self._is_absurd else self._equations:
            differing = equation.variables & self._differing
            is_pair = len(equation.terms) == 2 and not sum(equation.terms.values())
            if simple and len(differing) > 1 + is_pair:
                continue
            for variable in sorted(differing, reverse=True):
                sign = equation.coefficient(variable).constant
                others = [x for x in self._equations + self._dormant if x is not equation]
                if (
                    sign
                    and abs(sign) == 1
                    and (simple or any(variable in x.variables for x in others))
                ):
                    self._replace(variable, Polynomial.of(variable) - equation * sign)
                    return True
        return False

    def _normal(self, equation: Polynomial) -> Polynomial:
        factor = math.gcd(*(c for monomial, c in equation.terms.items() if monomial))
        constant = equation.terms.get((), 0)
        self._is_absurd |= bool(constant % factor if factor else constant)
        return equation.reduced()

    def _replace(self, variable: Variable, value: Polynomial) -> None:
        change = {variable: value}
        self._solved = {v: x.substituted(change) for v, x in self._solved.items()} | change
        woken = [x for x in self._dormant if variable in x.variables]
        self._dormant = [x for x in self._dormant if variable not in x.variables]
        self._equations = [x.substituted(change) for x in self._equations + woken]
        self._facts = None

    def _invert(self) -> bool:
        """Where `x ^ y` and one of its operands are the same in both, so is the other."""
        for injection in self._injections:
            result, x, y = map(self._gap, injection)
            if not result and bool(x) != bool(y):
                self._injections.remove(injection)
                self._equations.append(x or y)
                return True
        return False

    def _split(self) -> bool:
        """From `radix * high + low = 0` and `|low| < |radix|`, both `high` and `low` are 0."""
        for equation in self._equations:
            if equation in self._tried:
                continue
            self._tried.add(equation)
            for radix in self._radixes(equation):
                high, low = divmod(equation, radix)
                if self.facts.prove(radix - 1 - low, radix - 1 + low):
                    self._equations.remove(equation)
                    self._equations += [high, low]
                    return True
            if self.facts.prove(equation - 1) or self.facts.prove(-equation - 1):
                self._is_absurd = True
                return True
        return self._is_absurd

    def _radixes(self, equation: Polynomial) -> Iterator[Polynomial]:
        variables = sorted(equation.variables & self._differing)
        factors = [equation.coefficient(variable) for variable in variables]
        # `i * n` is not among them where the two have different constants in the place of `i`.
        factors += [Polynomial.of(x) for x in sorted(equation.variables - self._differing)]
        positive = (x if x.terms[max(x.terms)] > 0 else -x for x in factors)
        for radix in dict.fromkeys(positive):
            if radix.constant != 1:
                yield radix
            if radix.constant is None and radix.bounds()[0] < 0:
                yield -radix

    def _squeeze(self, gaps: Iterable[Polynomial]) -> bool:
        """Finds a position that guards, or the size of the launch, leave only one value."""
        for gap in gaps:
            if gap and -gap not in self._tried:
                self._tried.add(-gap)
                if self.facts.prove(gap, -gap):
                    self._equations.append(gap)
                    return True
        return False

    def _expand(self) -> bool:
        """Adds each execution's own definitions, for two accesses that are spelt differently."""
        if self._is_expanded or self._first is self._second:
            return False
        self._is_expanded = True
        own = self._symbols.definitions
        both = [*own, *self._first.definitions, *map(self._twinned, own + self._second.definitions)]
        self._equations += [x.substituted(self._solved) for x in both]
        return True
