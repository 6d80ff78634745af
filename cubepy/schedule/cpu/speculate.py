"""Gives the usual cube a version with no guards and no bounds checks, chosen by one scalar test.

    if i < n:                        if the cube's last i < min(n, len(x)) and i // w is one q:
        check i < len(x)      ->         load @x, i;  load @b, i - q * w
        load @x, i                   else:
        load @b, i % w                   as written

Remainders and clamps that do nothing within the cube go too, so that more accesses are consecutive.
The second version reports any fault exactly as before.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cubepy.ir.builder import Arm, Builder
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Region, Value
from cubepy.ir.notes import Note
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.schedule.cpu.bounds import CubeBounds
from cubepy.transforms.dead_code import remove_dead_code

_REWRITE = "test guards and checks once a cube"
_MOST_OPS, _MOST_OPS_THRICE = 3000, 200
_MOST_PARTS = 64


def speculate(function: Function, notes: list[Note]) -> Function:
    ops = list(function.walk())
    if len(ops) > _MOST_OPS:
        notes.append(Note(_REWRITE, False, "the kernel is too large to compile twice"))
        return function
    b = Builder()
    plan = _Plan(function, b, keeps_guards=False)
    plan.scan(function.body, TRUE)
    if plan.left:
        reason = "this check depends on data, or on a loop's carried values"
        notes.append(Note(_REWRITE, False, reason, plan.left[0].location))
    if not (plan.truths or plan.choices or plan.divisions):
        return function
    notes.append(Note(_REWRITE, True, "cubes away from the edges run with no masks"))

    def at_an_edge() -> None:
        """On several axes, many cubes hang over an edge: theirs keeps the guards as masks."""
        edge = _Plan(function, b, keeps_guards=True)
        edge.scan(function.body, TRUE)
        edge.choose(Rewriter(function, b).body)

    checks = any(op.name == "check" for op in ops) and not plan.left
    has_edges = checks and len(ops) <= _MOST_OPS_THRICE and function.grid.rank > 1
    plan.choose(at_an_edge if has_edges else Rewriter(function, b).body)
    return remove_dead_code(dataclasses.replace(function, body=b.region))


def _parts(condition: Value, truth: bool) -> Iterator[tuple[Value, bool]]:
    """The conditions that together make this one true, or false."""
    pending = [(condition, truth)]
    for condition, truth in pending:
        op = condition.op
        if op and op.name in ("not", "and" if truth else "or") and len(pending) < _MOST_PARTS:
            pending += [(arg, truth != (op.name == "not")) for arg in op.args]
        else:
            yield condition, truth


def _all_with_least_limits(b: Builder, conditions: list[Value]) -> Value:
    """`x < m and x < n` as `x < min(m, n)`, of which the limit is the same for a row of cubes."""
    limits: dict[tuple[str, Value], list[Value]] = defaultdict(list)
    tests = []
    for part, truth in dict.fromkeys(x for whole in conditions for x in _parts(whole, True)):
        op = part.made_by("lt") or part.made_by("le")
        if truth and op and op.args[0].id and op.args[0].type.is_integer:
            limits[op.name, op.args[0]].append(op.args[1])
        else:
            tests.append(part if truth else b.op("not", part))
    for (name, value), ends in limits.items():
        tests.append(b.op(name, value, functools.reduce(functools.partial(b.op, "min"), ends)))
    return b.all(tests)


def _work(region: Region) -> tuple[int, int]:
    ops = list(region.walk())
    return sum("buffer" in op.attrs for op in ops), len(ops)


def _made_from(ops: Iterable[Op]) -> set[Op]:
    """The operations behind the first operand of these."""
    pending = [op.args[0] for op in ops]
    found: set[Op] = set()
    for value in pending:
        if (op := value.op) and op not in found and is_pure(op):
            found.add(op)
            pending += op.args
    return found


class _Plan:
    """What the usual version takes for granted, and what must hold for it to run."""

    def __init__(self, function: Function, b: Builder, keeps_guards: bool) -> None:
        self.function, self.b, self.bounds = function, b, CubeBounds(b, function)
        self.needs: list[Value] = []
        self.truths: dict[Op, list[tuple[Value, bool]]] = defaultdict(list)
        self.choices: dict[Op, Value] = {}  # the operand that a select, min or max gives
        self.divisions: set[Op] = set()
        self.left: list[Op] = []
        self._indexing = _made_from(op for op in function.walk() if "buffer" in op.attrs)
        self._counting = _made_from(op for op in function.walk() if op.name == "loop")
        self._keeps_guards = keeps_guards

    def choose(self, otherwise: Arm) -> None:
        unusual = self.b.op("not", _all_with_least_limits(self.b, self.needs))
        self.b.if_(unusual, otherwise, _Usual(self.function, self).body, rare=True)

    def _need(self, condition: Value | None, reached: Value) -> bool:
        if condition is None or condition is FALSE:
            return False
        self.needs.append(self.b.op("or", self.b.op("not", reached), condition))
        return True

    def _certain(self, condition: Value, truth: bool) -> Value | None:
        """Not of an `or`, whose parts may each hold in only some lanes."""
        joined = condition.op and condition.op.name in ("and", "or")
        if joined and not self.bounds.fixed(condition):
            return None
        return self.bounds.holds(condition, truth)

    def _expect(self, op: Op, truth: bool, reached: Value) -> bool:
        parts = list(_parts(op.args[0], truth))
        certain = [part for part in parts if self._need(self._certain(*part), reached)]
        if certain:
            self.truths[op] += certain
        return certain == parts

    def scan(self, region: Region, reached: Value) -> None:
        """The region cannot run unless `reached` holds."""
        for op in region.ops:
            if op.name == "check" and not self._expect(op, True, reached):
                self.left.append(op)
            elif op.name == "if":
                self._if(op, reached)
            elif op.name == "loop":
                self.scan(op.regions[0], reached)
            elif (op in self._indexing or op in self._counting) and not self.bounds.fixed(
                op.result
            ):
                self._index(op, reached)

    def _if(self, op: Op, reached: Value) -> None:
        b, (then, otherwise) = self.b, op.regions
        if agreed := self.bounds.fixed(op.args[0]):
            self.scan(then, b.op("and", reached, agreed))
            self.scan(otherwise, b.op("and", reached, b.op("not", agreed)))
            return
        truth = _work(then) >= _work(otherwise)
        if self._keeps_guards and op.regions[not truth].ops:
            with self.bounds.given(_parts(op.args[0], truth)):
                self.scan(op.regions[not truth], reached)
            self.scan(op.regions[truth], reached)
            return
        decided = self._expect(op, truth, reached)
        for arm in [op.regions[not truth]] if decided else op.regions:
            self.scan(arm, reached)

    def _index(self, op: Op, reached: Value) -> None:
        bounds = self.bounds
        divides = op.name in ("floordiv", "mod", "shr", "and") and bounds.bound(op.result)
        if divides and op in bounds.quotients and self._need(bounds.quotients[op].needs, reached):
            self.divisions.add(op)
        chooses = op.name in ("select", "min", "max") and op.result.type.is_integer
        if not chooses or op not in self._indexing:
            return
        first, second = op.args[-2:]
        if bool(bounds.fixed(first)) == bool(bounds.fixed(second)):
            return
        moving, fixed = (second, first) if bounds.fixed(first) else (first, second)
        if op.name == "select":
            condition = (
                None if bounds.fixed(op.args[0]) else self._certain(op.args[0], moving is first)
            )
        else:
            condition = bounds.ordered("le", *((moving, fixed)[:: 1 if op.name == "min" else -1]))
        if self._need(condition, reached):
            self.choices[op] = moving


class _Usual(Rewriter):
    def __init__(self, function: Function, plan: _Plan) -> None:
        super().__init__(function, plan.b)
        self.plan = plan

    def get(self, value: Value) -> Value:
        """A conjunction may have been made before its parts became known."""
        new = super().get(value)
        if new.type is TRUE.type and (op := new.op) and op.name in ("and", "or", "not"):
            for truth in (True, False):
                wanted = {True: TRUE, False: FALSE}
                if all(self.b.known(part) is wanted[t] for part, t in _parts(new, truth)):
                    return wanted[truth]
        return new

    def visit(self, op: Op) -> Sequence[Value]:
        b, plan = self.b, self.plan
        for condition, truth in plan.truths.get(op, ()):
            b.assume(self.get(condition), truth)
        if op in plan.choices:
            return [self.get(plan.choices[op])]
        if op not in plan.divisions:
            return self.copy(op)
        quotient, dtype = plan.bounds.quotients[op], op.result.type
        if op.name in ("floordiv", "shr"):
            return [b.cast(quotient.value, dtype)]
        return [b.op("sub", self.get(op.args[0]), b.cast(quotient.multiple, dtype))]
