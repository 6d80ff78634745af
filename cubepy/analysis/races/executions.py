"""What is known of a unit's integers at one point of a kernel, as polynomials and facts.

    for j in range(k):                    trip >= 0,  k - 1 - trip >= 0
        if j < n:                         n - 1 - trip >= 0
            t[i * n + j] += 1             index = position * n + trip

Sums and products wrap, but agree with their polynomial modulo the width of their type. So a value
counts as its polynomial only where that is proved to fit the type.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubepy.analysis.intervals import fits
from cubepy.analysis.races.inequalities import Budget, Facts, Host, Polynomial, Variable
from cubepy.analysis.races.symbols import ONE, Path, Symbols
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Op, Undefined, Value
from cubepy.ir.types import BOOL, DType, wrap
from cubepy.support.arithmetic import is_power_of_two

_MOST_TERMS, _MOST_DEPTH = 24, 48
_COMPARISONS = ("lt", "le", "eq", "ne")
Choice = Value  # a condition; or a `min` or `max`, for whether its first operand is the lesser


class Induction(NamedTuple):
    """A carried value that every trip changes by the same amount."""

    step: Polynomial
    never_wraps: bool
    relies_on: list[Polynomial]  # what the host confirmed for it


class Context:
    """What the executions of one attempt at a proof have in common."""

    def __init__(self, symbols: Symbols, host: Host | None, budget: Budget) -> None:
        self.symbols, self.host, self.budget = symbols, host, budget
        self.inductions: dict[Value, Induction | None] = {}


class Execution:
    """One unit's arrival at the end of a path. With `choices`, in only the case that they pick."""

    def __init__(
        self, context: Context, path: Path, choices: Mapping[Choice, bool] | None = None
    ) -> None:
        self.context, self.symbols, self.path = context, context.symbols, path
        self.facts = Facts(context.host, context.budget, self.symbols.facts)
        self.equations: list[Polynomial] = []  # that guards make 0
        self.definitions: list[Polynomial] = []  # that are 0 by what a quotient is
        self.injections: dict[Polynomial, tuple[Polynomial, Polynomial]] = {}  # x ^ y: (x, y)
        self.undecided: dict[Choice, None] = {}
        self._choices, self._chosen = dict(choices or {}), list[Polynomial]()
        self.is_split = bool(choices)
        self._truths: dict[Value, bool] = {}
        self._modular: dict[Value, Polynomial] = {}
        self._carried: dict[Value, int] = {}  # how far along the path each one's loop is
        self._depth = 0
        for depth, step in enumerate(path):
            for op in step.region.ops[: step.place]:
                if op.name == "check" and op.attrs["fault"].kind == "index":
                    # A unit that fails has no further effect. These are no facts, so that a
                    # checked launch is given no other proof than an unchecked one.
                    self._truths[op.args[0]] = True
            if depth + 1 < len(path) and step.op.name == "loop":
                self._enter_loop(step.op, depth)
            elif depth + 1 < len(path):
                self.assume(step.op.args[0], path[depth + 1].region is step.op.regions[0])

    def _enter_loop(self, loop: Op, depth: int) -> None:
        trip, *carried = loop.regions[0].params
        count = None if loop.args[0] is UNBOUNDED else self.exact(loop.args[0])
        self._modular[trip] = self.symbols.unknown(trip, (0, trip.type.max))
        if count is not None:
            self.facts.add(count - 1 - self._modular[trip])
        self._carried.update(dict.fromkeys(carried, depth))

    def is_impossible(self, also: Sequence[Polynomial]) -> bool:
        """Whether a guard cannot hold, or the choices contradict the rest and these facts."""
        facts = Facts(self.context.host, self.context.budget, [*self.facts.known, *also])
        is_false = any(fact.bounds()[1] < 0 for fact in facts.known)
        return is_false or any(facts.prove(-fact - 1) for fact in self._chosen)

    def assume(self, condition: Value, truth: bool, depth: int = 0) -> None:
        self._truths[condition] = truth
        if (op := condition.op) is None or depth > _MOST_DEPTH:
            return
        parts: list[tuple[Value, bool]] = []
        if op.name in ("not", "and" if truth else "or"):
            parts = [(arg, truth != (op.name == "not")) for arg in op.args]
        elif op.name == "if":  # a short-circuit `and` or `or`: one arm gives the other answer
            arms = [arm.yields[op.results.index(condition)] for arm in op.regions]
            if (other := FALSE if truth else TRUE) in arms:
                first_ran = arms[1] is other
                parts = [(op.args[0], first_ran), (arms[not first_ran], truth)]
        elif op.name in _COMPARISONS and op.args[0].type.is_integer:
            self._assume_comparison(op, truth)
        for part, holds in parts:
            self.assume(part, holds, depth + 1)

    def _assume_comparison(self, op: Op, truth: bool) -> None:
        gap = -self.exact(op.args[0]) + self.exact(op.args[1])
        if op.name in ("lt", "le"):
            gap -= op.name == "lt"
            self.facts.add(gap if truth else -gap - 1)
        elif truth == (op.name == "eq"):
            self.facts.add(gap, -gap)
            self.equations.append(gap)
        elif side := next((x for x in (gap, -gap) if self.facts.prove(x, asks=False)), None):
            self.facts.add(side - 1)

    def _truth(self, condition: Value, depth: int = 0) -> bool | None:
        if (known := integer(condition)) is not None:
            return bool(known)
        op = condition.op
        if condition in self._truths or op is None or depth > _MOST_DEPTH // 8:
            return self._truths.get(condition)
        if op.name in ("not", "and", "or"):
            parts = [self._truth(arg, depth + 1) for arg in op.args]
            if op.name == "not":
                return None if parts[0] is None else not parts[0]
            decisive = op.name == "or"
            return decisive if decisive in parts else None if None in parts else not decisive
        if op.name not in _COMPARISONS or not op.args[0].type.is_integer:
            return None
        gap = -self.exact(op.args[0]) + self.exact(op.args[1])
        if op.name in ("lt", "le"):
            return self._is_at_least_zero(gap - (op.name == "lt"))
        return op.name == "ne" if self.facts.prove(gap - 1) else None

    def _is_at_least_zero(self, gap: Polynomial) -> bool | None:
        return True if self.facts.prove(gap) else False if self.facts.prove(-gap - 1) else None

    def fits(self, polynomial: Polynomial, dtype: DType) -> bool:
        return fits(polynomial.bounds(), dtype) or self.facts.prove(
            polynomial - dtype.min, -polynomial + dtype.max
        )

    def exact(self, value: Value) -> Polynomial:
        found = self.modular(value)
        return found if self.fits(found, value.type) else self.symbols.unknown(value)

    def modular(self, value: Value) -> Polynomial:
        """Equal to the value modulo the width of its type."""
        if (number := integer(value)) is not None:
            return Polynomial.of(int(number))
        if (found := self._modular.get(value)) is None:
            self._depth += 1
            found = self._derived(value) if self._depth < _MOST_DEPTH else None
            self._depth -= 1
            if found is None or len(found.terms) > _MOST_TERMS or _degree(found) > _MOST_TERMS // 4:
                found = self.symbols.unknown(value)
            self._modular[value] = found
        return found

    def _derived(self, value: Value) -> Polynomial | None:
        op, dtype = value.op, value.type
        if op is None:
            return self._counted(value) if value in self._carried else None
        match op.name:
            case "param":
                return self.symbols.parameter(op)
            case "position" | "register":
                return self.symbols.position(op)
            case "select" | "if":
                return self._selected(op, value)
            case "cast" if op.args[0].type.is_integer:
                widens = op.args[0].type.bits < dtype.bits
                return (self.exact if widens else self.modular)(op.args[0])
            case "add" | "sub":
                a, b = map(self._signed, op.args)
                return self.symbols.with_absolute_positions(a + b if op.name == "add" else a - b)
            case "mul":
                return self.modular(op.args[0]) * self.modular(op.args[1])
            case "neg":
                return -self.modular(op.args[0])
            case "not":
                return -self.modular(op.args[0]) - 1
            case "shl" | "shr" if power := self._power_of_two(op.args[1]):
                if op.name == "shl":
                    return self.modular(op.args[0]) * power
                return self._divided(self.exact(op.args[0]), power, "floordiv")
            case "floordiv" | "mod":
                return self._divided(self.exact(op.args[0]), self.exact(op.args[1]), op.name)
            case "min" | "max":
                return self._extreme(op)
            case "and" | "or" | "xor":
                return self._bitwise(op)
        return None

    def _signed(self, value: Value) -> Polynomial:
        """An unsigned `x - 1` is spelt as a sum with the type's greatest number."""
        number, bits = integer(value), value.type.bits
        if number is not None and number >> bits - 1 > 0:
            return Polynomial.of(number - (1 << bits))
        return self.modular(value)

    def _power_of_two(self, count: Value) -> Polynomial | None:
        exponent, bits = self.exact(count), count.type.bits
        if (number := exponent.constant) is not None:
            return Polynomial.of(1 << number % bits)
        if not self.facts.prove(exponent, -exponent + (bits - 1)):
            return None
        return self.symbols.applied("pow2", (1, 1 << min(exponent.bounds()[1], 63)), exponent)

    def _divided(self, whole: Polynomial, divisor: Polynomial, name: str) -> Polynomial | None:
        if not self.facts.prove(divisor - 1):
            return None
        quotient, rest = divmod(whole, divisor)
        if not rest or (rest.bounds()[0] >= 0 and rest.bounds()[1] < divisor.bounds()[0]):
            return quotient if name == "floordiv" else rest
        (low, high), (least, most) = whole.bounds(), divisor.bounds()
        limits = min(low // max(least, 1), 0), max(high // max(least, 1), 0)
        quotient = self.symbols.applied("floordiv", limits, whole, divisor)
        rest = self.symbols.applied("mod", (0, most - 1), whole, divisor)
        left = whole - quotient * divisor
        self.facts.add(left - rest, rest - left, left, divisor - 1 - left, divisor - 1 - rest)
        self.definitions.append(left - rest)
        return quotient if name == "floordiv" else rest

    def _bitwise(self, op: Op) -> Polynomial | None:
        mask, dtype = integer(op.args[1]), op.result.type
        if op.name == "and" and mask is not None:
            for size in (mask + 1, wrap(-mask, dtype)):
                if size > 0 and is_power_of_two(size):
                    whole = self.modular(op.args[0])
                    rest = self._divided(whole, Polynomial.of(size), "mod")
                    return rest if size == mask + 1 or rest is None else whole - rest
        a, b = map(self.exact, op.args)
        for high, low in ((a, b), (b, a)) if op.name != "and" else ():
            lowest_bit = min((c & -c for c in high.terms.values()), default=1)
            if lowest_bit > 1 and self.facts.prove(low, -low + (lowest_bit - 1)):
                return high + low
        if op.name == "xor":
            self.injections[self.symbols.unknown(op.result)] = a, b
        return None

    def _selected(self, op: Op, value: Value) -> Polynomial | None:
        condition = op.args[0]
        arms = [arm.yields[op.results.index(value)] for arm in op.regions] or op.args[1:]
        if len(defined := [arm for arm in arms if not isinstance(arm, Undefined)]) == 1:
            return self.modular(defined[0])
        if condition in self._choices and condition not in self._truths:
            earlier = len(self.facts.known)
            self.assume(condition, self._choices[condition])
            self._chosen += list(self.facts.known)[earlier:]
        if (truth := self._truth(condition)) is None:
            self.undecided[condition] = None
            return None
        return self.modular(arms[not truth])

    def _extreme(self, op: Op) -> Polynomial | None:
        (a, b), least = map(self.exact, op.args), op.name == "min"
        first_is_less = self._choices.get(op.result)
        if first_is_less is not None:
            self._chosen.append(b - a if first_is_less else a - b - 1)
            self.facts.add(self._chosen[-1])
        elif self.facts.prove(b - a):
            first_is_less = True
        elif self.facts.prove(a - b):
            first_is_less = False
        else:
            pick = min if least else max
            low, high = map(pick, a.bounds(), b.bounds())
            found = self.symbols.applied(op.name, (low, high), a, b)
            self.facts.add(*((x - found) * (1 if least else -1) for x in (a, b)))
            self.undecided[op.result] = None
            return found
        return a if first_is_less == least else b

    def _counted(self, carried: Value) -> Polynomial | None:
        """A carried value as its first plus so many steps."""
        depth, inductions = self._carried[carried], self.context.inductions
        if carried.type is BOOL:
            return None
        loop = self.path[depth].op
        (body,) = loop.regions
        slot = body.params.index(carried)
        if carried not in inductions:
            inductions[carried] = self._induction(depth, slot)
        if (induction := inductions[carried]) is None:
            return None
        found = self.exact(loop.args[slot]) + self._modular[body.params[0]] * induction.step
        if self.context.host:
            self.context.host.relied_on += induction.relies_on
        if induction.never_wraps:
            self.facts.add(found - carried.type.min, -found + carried.type.max)
        return found

    def _induction(self, depth: int, slot: int) -> Induction | None:
        (body,) = self.path[depth].op.regions
        relied_on = self.context.host.relied_on if self.context.host else []
        earlier = len(relied_on)
        end = self.path[depth + 1]._replace(place=0)
        trip = Execution(self.context, (*self.path[: depth + 1], end))
        for value in body.params[1:]:
            del trip._carried[value]
        trip.assume(body.yields[0], True)
        later = trip.modular(body.yields[slot])
        step = later - trip.modular(body.params[slot])
        if not all(self._precedes(variable, body.opened) for variable in step.variables):
            return None
        return Induction(step, trip.fits(later, body.params[slot].type), relied_on[earlier:])

    def _precedes(self, variable: Variable, time: int) -> bool:
        """Whether it is made only of values that were known by then."""
        if value := self.symbols.values.get(variable):
            return 0 < value.id < time
        return all(self._precedes(x, time) for x in self.symbols.operands.get(variable, ()))


def _degree(polynomial: Polynomial) -> int:
    return max(map(len, (polynomial or ONE).terms))
