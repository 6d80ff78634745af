"""Finds the updates whose item no other unit updates at the same time.

Two accesses are compared by supposing that they name one item, and deducing that one unit must then
make both, or that a barrier lies between them. A proof may rest on premises about the launch, such
as that its extent is within the pitch of a row. Indexes are taken to be in bounds: a unit that
fails a check has no further effect.

| module         | its part                                                |
| -------------- | ------------------------------------------------------- |
| `symbols`      | a variable for each position, argument and unknown      |
| `executions`   | the integers and guards at one access, as polynomials   |
| `coordinates`  | its index, by axis                                      |
| `phases`       | the barriers between two accesses                       |
| `collisions`   | what follows if two name the same item                  |
| `inequalities` | the proofs that each of those steps needs               |
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.races.collisions import Collision
from cubepy.analysis.races.coordinates import Coordinates, Indexes, exact, fixed_part, pairs
from cubepy.analysis.races.executions import Choice, Context, Execution
from cubepy.analysis.races.inequalities import Budget, Host, Polynomial, Variable
from cubepy.analysis.races.phases import IN_A_CUBE, IN_THE_GRID, Order, order_of
from cubepy.analysis.races.symbols import Path, Symbols, expression, paths
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import TensorArgument
from cubepy.ir.nodes import Buffer, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.types import StructType
from cubepy.ir.updates import Premise, PremiseTest

# Steps of search for one attempt at a proof, and for a kernel. What they do not prove is contended.
_STEPS_OF_AN_ATTEMPT, _STEPS_OF_A_KERNEL = 400, 12_000
_FEWEST_MERGED = 4  # accesses to one tensor, from which they are first tried all at once
_MOST_GROUPS = 8  # that they may then fall into
_MOST_CHOICES = 4  # by which one access is split into cases
_MOST_REFUTED = 4  # premises that the host goes on testing for an update that is atomic
# Premises with numbers as large as these come from the limits of types, and of 64-bit ones.
_HUGE, _BEYOND_SIZES = 1 << 24, 1 << 44
_LIMITS = 1 << 29, 1 << 15  # on arguments, which rule out most overflows
_ALONE, _WITH_HOST, _IN_CASES = range(3)  # the attempts, each of which does more


class Verdict(NamedTuple):
    rival: Op | None  # an access by which another unit may change the item; None if there is none
    premises: tuple[Premise, ...]  # that the proof needs, or that would help and are false


class _Outcome(NamedTuple):
    is_safe: bool
    premises: Sequence[Premise] = ()


class _Case(NamedTuple):
    execution: Execution
    coordinates: Coordinates


def find_owners(
    function: Function, tensors: Sequence[TensorArgument], plane: int | None, holds: PremiseTest
) -> dict[Op, Verdict]:
    """For each store that is marked as an update. `plane` is its width, where that is known."""
    prover = _Prover(function, tensors, plane, holds)
    return {
        path[-1].op: prover.verdict(path)
        for accesses in prover.accesses.values()
        for path in accesses
        if path[-1].op.name == "store"
    }


class _Prover:
    def __init__(
        self,
        function: Function,
        tensors: Sequence[TensorArgument],
        plane: int | None,
        holds: PremiseTest,
    ) -> None:
        self.function, self.holds = function, functools.cache(holds)
        self.accesses: dict[Buffer, list[Path]] = defaultdict(list)
        for path in paths(function.body):
            op = path[-1].op
            if op.buffer.space == "global" and ("update" in op.attrs or op.name == "atomic"):
                self.accesses[op.buffer].append(path)
        self.symbols = Symbols(function, plane)
        self.indexes = Indexes(self.symbols, tensors)
        self.host = Host(lambda goal: self.holds(_as_premise(goal)))
        self.budget, self.steps_left = Budget(0), _STEPS_OF_A_KERNEL
        self.contexts = [Context(self.symbols, host, self.budget) for host in (None, self.host)]
        self.has_barriers = any(op.name == "barrier" for op in function.walk())
        self.outcomes: dict[frozenset[Op] | Buffer, _Outcome] = {}
        self.cases: dict[Hashable, tuple[list[_Case], list[Polynomial]]] = {}
        self.proofs: dict[Hashable, list[Polynomial]] = {}
        self.varying: dict[Hashable, set[Value]] = {}

    def verdict(self, path: Path) -> Verdict:
        op, premises = path[-1].op, list[Premise]()
        for buffer in sorted(self.accesses, key=lambda buffer: buffer is not op.buffer):
            if not buffer.may_overlap(op.buffer):
                continue
            others, positions = self.accesses[buffer], _positions(buffer, op.buffer)
            if buffer is op.buffer:
                at_once, others = self._all_at_once(buffer), [path, *others]
            else:
                at_once = _Outcome(self.holds(apart := ("apart", *positions)), [apart])
            premises += at_once.premises if at_once.is_safe else ()
            for other in () if at_once.is_safe else others:
                is_safe, needed = self._compared(path, other)
                if not is_safe:
                    hopes = at_once.premises if buffer is not op.buffer else ()
                    return Verdict(other[-1].op, (*hopes, *needed))
                premises += needed
        return Verdict(None, tuple(dict.fromkeys(premises)))

    def _all_at_once(self, buffer: Buffer) -> _Outcome:
        """Spares the comparison of every pair, under just the guards that all have in common."""
        if buffer in self.outcomes:
            return self.outcomes[buffer]
        accesses = self.accesses[buffer]
        ops = [path[-1].op for path in accesses]
        levels = zip(*accesses, strict=False)
        depth = sum(
            1 for _ in itertools.takewhile(lambda x: len({y.region for y in x}) == 1, levels)
        )
        loops = {step.op for path in accesses for step in path if step.op.name == "loop"}
        by_axis, asked = self._is_by_axis(buffer)

        def never_meet(attempt: int) -> bool:
            execution = Execution(self.contexts[attempt], accesses[0][:depth])
            each = (self.indexes.coordinates(execution, op, by_axis) for op in ops)
            groups = [exact(execution, group) for group in self.indexes.merged(each)]
            differs = self._differing(frozenset(loops), False)
            return len(groups) <= _MOST_GROUPS and all(
                Collision(execution, execution, pairs(x, y), differs).is_within_a_unit()
                for x, y in itertools.combinations_with_replacement(groups, 2)
            )

        is_tried = len(ops) >= _FEWEST_MERGED and len(set(map(_size, ops))) == 1
        outcome = self._attempted(never_meet, (_ALONE, _WITH_HOST) if is_tried else (), asked)
        return self.outcomes.setdefault(buffer, outcome)

    def _is_by_axis(self, buffer: Buffer) -> tuple[bool, list[Premise]]:
        if self.indexes.tensor(buffer).facts.contiguous:
            return True, []
        return self.holds(premise := ("distinct", buffer.argument)), [premise]

    def _compared(self, first: Path, second: Path) -> _Outcome:
        a, b = first[-1].op, second[-1].op
        if (key := frozenset((a, b))) in self.outcomes:
            return self.outcomes[key]
        has_fields = isinstance(a.buffer.item, StructType) and not a.buffer.retyped
        if a.buffer is b.buffer and _size(a) != _size(b) and has_fields:
            return _Outcome(True)  # two different fields
        self.steps_left = max(self.steps_left - 1, 0)
        by_axis, asked = self._is_by_axis(a.buffer)
        compares = _size(a) == _size(b)
        if a.buffer is not b.buffer:
            x, y = (self.indexes.tensor(op.buffer) for op in (a, b))
            asked.append(same := ("same", *_positions(a.buffer, b.buffer)))
            compares &= (x.facts, x.flat) == (y.facts, y.flat) and self.holds(same)
        never_meet = functools.partial(self._never_meet, first, second, compares, by_axis)
        attempts = (_ALONE, _WITH_HOST, _IN_CASES) if self.steps_left else ()
        return self.outcomes.setdefault(key, self._attempted(never_meet, attempts, asked))

    def _attempted(
        self, proves: Callable[[int], bool], attempts: Sequence[int], asked: Sequence[Premise]
    ) -> _Outcome:
        """`asked` are the premises that have shaped the question."""
        host, refuted = self.host, dict[Polynomial, None]()
        for attempt in attempts:
            host.relied_on.clear()
            host.refuted.clear()
            self.budget.steps = allowed = min(_STEPS_OF_AN_ATTEMPT << attempt, self.steps_left)
            is_safe = proves(attempt)
            self.steps_left -= allowed - self.budget.steps
            if is_safe:
                needed = (x for goal in _strongest(host.relied_on) for x in self._cheapest(goal))
                return _Outcome(True, [*filter(self.holds, asked), *needed])
            refuted |= {x: None for x in host.refuted if max(map(abs, x.terms.values())) < _HUGE}
        missing = [premise for premise in asked if not self.holds(premise)]
        return _Outcome(False, [*missing, *map(_as_premise, [*refuted][:_MOST_REFUTED])])

    def _cheapest(self, goal: Polynomial) -> list[Premise]:
        """Limits on 64-bit arguments rule out an overflow with less work than the sum itself."""
        wide = [x for x in sorted(goal.variables) if x.bounds[1] >= _BEYOND_SIZES]
        for limit in _LIMITS if (premise := _as_premise(goal))[0] == "fits" else ():
            within = {x: Polynomial.of(Variable(x, (-limit, limit))) for x in wide}
            limits: list[Premise] = [("fits", ("abs", x.expression), limit) for x in wide]
            if goal.substituted(within).bounds()[0] >= 0 and all(map(self.holds, limits)):
                return limits
        return [premise]

    def _never_meet(
        self, first: Path, second: Path, compares: bool, by_axis: bool, attempt: int
    ) -> bool:
        """Unless it `compares` them, any two indexes may name the same item."""
        cases = [self._cases(path, attempt, by_axis) for path in (first, second)]
        if attempt == _IN_CASES and all(len(x) == 1 and not x[0].execution.is_split for x in cases):
            return False
        orders = [
            order_of(first, second, scopes) if self.has_barriers else Order()
            for scopes in (IN_A_CUBE, IN_THE_GRID)
        ]
        for x, y in itertools.product(*cases):
            equal = pairs(x.coordinates, y.coordinates) if compares else []
            # Of the fixed parts, by which unrolled copies differ, only the gap matters.
            gaps = tuple((a - (shift := fixed_part(a)), b - shift) for a, b in equal)
            key = attempt, first[-1].region, second[-1].region, gaps, *orders
            if key not in self.proofs or attempt == _IN_CASES:
                earlier = len(self.host.relied_on)
                if not self._is_safe(x.execution, y.execution, equal, *orders):
                    return False
                self.proofs[key] = self.host.relied_on[earlier:]
            self.host.relied_on += self.proofs[key]
        return True

    def _is_safe(
        self,
        first: Execution,
        second: Execution,
        equal: list[tuple[Polynomial, Polynomial]],
        in_a_cube: Order,
        in_the_grid: Order,
    ) -> bool:
        loops = frozenset(step.op for step in first.path + second.path if step.op.name == "loop")

        def collision(order: Order, in_one_cube: bool) -> Collision:
            return Collision(
                first, second, equal, self._differing(loops - order.loops, in_one_cube)
            )

        if in_the_grid.are_apart or (anywhere := collision(in_the_grid, False)).is_within_a_unit():
            return True
        if in_a_cube == in_the_grid or not anywhere.is_within_a_cube():
            return False
        return in_a_cube.are_apart or collision(in_a_cube, True).is_within_a_unit()

    def _differing(self, loops: frozenset[Op], in_one_cube: bool) -> Callable[[Variable], bool]:
        """Which variables two units may disagree on, if they may be in any trips of these loops."""
        symbols, params = self.symbols, {x for loop in loops for x in loop.regions[0].params}

        @functools.cache
        def differs(variable: Variable) -> bool:
            if variable in symbols.scopes:
                return symbols.scopes[variable] == "unit" or not in_one_cube
            if (value := symbols.values.get(variable)) is None:
                return any(map(differs, symbols.operands.get(variable, ())))
            if value in params or not value.id:
                return True
            if (key := (loops, in_one_cube)) not in self.varying:
                ops = list(self.function.walk())
                seeds = [x for op in ops if _differs(op, in_one_cube) for x in op.results]
                self.varying[key] = depending_on(ops, [*seeds, *params])
            return value in self.varying[key]

        return differs

    def _cases(self, path: Path, attempt: int, by_axis: bool) -> list[_Case]:
        if (key := (path[-1], attempt, by_axis)) not in self.cases:
            earlier = len(self.host.relied_on)
            cases = list(self._split(path, attempt, by_axis, {}))
            self.cases[key] = cases, self.host.relied_on[earlier:]
        cases, relied_on = self.cases[key]
        self.host.relied_on += relied_on
        return cases

    def _split(
        self, path: Path, attempt: int, by_axis: bool, choices: dict[Choice, bool]
    ) -> Iterator[_Case]:
        execution = Execution(self.contexts[attempt != _ALONE], path, choices)
        coordinates = exact(execution, self.indexes.coordinates(execution, path[-1].op, by_axis))
        in_bounds = self.indexes.in_bounds(path[-1].op, coordinates) if choices and by_axis else []
        if execution.is_impossible(in_bounds):
            return
        choice = next((x for x in execution.undecided if x not in choices), None)
        if attempt != _IN_CASES or choice is None or len(choices) == _MOST_CHOICES:
            yield _Case(execution, coordinates)
            return
        for truth in (True, False):
            yield from self._split(path, attempt, by_axis, choices | {choice: truth})


def _positions(*buffers: Buffer) -> list[int]:
    return sorted(buffer.argument or 0 for buffer in buffers)


def _size(access: Op) -> int:
    return access.moved[0].type.itemsize


def _differs(op: Op, in_one_cube: bool) -> bool:
    """Whether it may give two units different results from equal operands."""
    if op.name in ("position", "register"):
        return op.attrs["kind"] not in ("count", "plane_dim", *["cube"] * in_one_cube)
    return not (is_pure(op) or op.regions or op.is_steady_load)


def _as_premise(goal: Polynomial) -> Premise:
    """`goal >= 0`, with the negative terms on the other side."""
    taken = Polynomial((monomial, -c) for monomial, c in goal.terms.items() if c < 0)
    name = "fits" if max(goal.terms.values()) >= _BEYOND_SIZES else "le"
    return name, expression(taken), expression(goal + taken)


def _strongest(goals: Sequence[Polynomial]) -> list[Polynomial]:
    """Less those that follow from another, since the host tests each at every launch."""
    kept: list[Polynomial] = []
    for goal in dict.fromkeys(goals):
        if not any((goal - other).bounds()[0] >= 0 for other in kept):
            kept = [other for other in kept if (other - goal).bounds()[0] < 0] + [goal]
    return kept
