"""Brings the many spellings of a loop to one, whose indexes follow from its trip number.

while j < n: ...; j += 1              ->      for trip in range(n): j = trip; ...
for j in range(r * k, (r + 1) * k)    ->      for trip in range(k): j = r * k + trip; ...
for v in x[r * k : (r + 1) * k]       ->      for trip in range(k): v = x[r * k + trip]; ...
for _ in range(k): ...; at += 2       ->      for trip in range(k): at = first + 2 * trip; ...
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from cubepy.analysis.bounds import defined_in
from cubepy.analysis.steps import Steps
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import ConditionFolder, Rewriter
from cubepy.ir.types import i64, u64
from cubepy.transforms.dead_code import remove_dead_code

_Polynomial = dict[tuple[Value, ...], int]
_MOST_DEPTH = 4
_MOST_TERMS = 16
_MOST_UNROLLED = 500  # operations


def count_loops(function: Function) -> Function:
    """The result stands for the function only where no check fails, and it may add checks."""
    function = remove_dead_code(_Whiles(function).run())
    if (slices := _Slices(function)).ends:
        function = slices.run()
    return remove_dead_code(_Inductions(function).run())


class _Slices(Rewriter):
    """Takes it that each unit's slice lies within its array, so that its two ends can cancel."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        moving = Steps.along_axis(function, 0).moving
        pending = [op.args[0] for op in function.walk() if op.name == "loop"]
        seen: set[Value] = set()
        self.ends: dict[Op, int] = {}  # a clamp, and which operand it leaves as it is
        self.wraps: set[Op | None] = set()
        self.lengths: set[Op] = set()
        while pending:
            value = pending.pop()
            if value in seen or value not in moving or not (op := value.op) or not is_pure(op):
                continue
            seen.add(value)
            pending += op.args
            for end in op.args if op.name == "sub" else ():
                wrap = end.made_by("select")  # of a negative end
                clamp = (wrap.args[2] if wrap else end).made_by("min")
                if clamp and sum(x in moving for x in clamp.args) == 1:
                    self.ends[clamp] = clamp.args[1] in moving
                    self.wraps.add(wrap)
                    self.lengths.add(op)

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.wraps:
            is_negative, _, end = self.args(op)
            _assume(self.b, self.b.op("not", is_negative))
            return [end]
        if op in self.ends:
            end, limit = self.args(op)[:: -1 if self.ends[op] else 1]
            _assume(self.b, self.b.op("le", end, limit))
            return [end]
        results = self.copy(op)
        if op in self.lengths:
            return [_one_product(self.b, results[0]) or results[0]]
        return results


def _assume(b: Builder, condition: Value) -> None:
    b.emit("check", [condition, const(i64, 0), const(i64, 0)], assumed=True)


class _Whiles(ConditionFolder):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "loop" or (slot := _counter(op)) is None:
            return self.copy(op)
        b, (body,), initial = self.b, op.regions, self.args(op)[1:]
        test = body.yields[0]
        assert test.op is not None
        first, limit = (b.cast(self.get(x), i64) for x in (op.args[slot], test.op.args[1]))
        count = b.op("sub", b.op("max", limit, first), first)

        def run(truth: Value, trip: Value, carried: list[Value]) -> list[Value]:
            self.decided[test] = truth
            yields = self.region(body, [trip, *carried])
            del self.decided[test]
            return yields

        last = b.loop(count, initial, functools.partial(run, TRUE))
        return run(FALSE, count, last)[1:]


def _counter(loop: Op) -> int | None:
    """Which carried value a `while` counts up by ones, from a constant to a limit."""
    (body,) = loop.regions
    test = body.yields[0].made_by("lt")
    if loop.args[0] is not UNBOUNDED or test is None or test.args[0] not in body.params[1:]:
        return None
    counter, limit = test.args
    slot = body.params.index(counter)
    later = body.yields[slot]
    if (branch := later.made_by("if")) and branch.args[0] is test.result:
        later = branch.regions[0].yields[branch.results.index(later)]
    step, first = later.made_by("add"), integer(loop.args[slot])
    counts = step is not None and step.args[0] is counter and integer(step.args[1]) == 1
    if not counts or first is None or first < 0 or counter.type is u64:
        return None
    return None if limit in defined_in([loop]) else slot


class _Inductions(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "loop" or op.args[0] is UNBOUNDED or op.regions[0].yields[0] is not TRUE:
            return self.copy(op)
        b, (body,), (count, *initial), own = self.b, op.regions, self.args(op), defined_in([op])
        count, steps = self._cancelled(count), {}
        for n, (now, later) in enumerate(zip(body.params[1:], body.yields[1:], strict=True)):
            if now.type.is_integer and (add := later.made_by("add")) and now in add.args:
                if (step := add.args[add.args[0] is now]) not in own:
                    steps[n] = self.get(step)

        def after(trips: Value, carried: list[Value]) -> list[Value]:
            return [
                b.op("add", initial[n], b.op("mul", b.cast(trips, value.type), steps[n]))
                if n in steps
                else value
                for n, value in enumerate(carried)
            ]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            return self.region(body, [number, *after(number, carried)])

        return after(b.op("max", count, 0), b.loop(count, initial, trip, **op.attrs))

    def _cancelled(self, count: Value) -> Value:
        """The count as one product, if the rest of it cancels."""
        b, choice = self.b, count.made_by("select")
        guarded = choice is not None and integer(choice.args[2]) == 0  # against a range that wraps
        span = choice.args[1] if choice and guarded else count
        if (product := _one_product(b, span)) is None:
            return count
        if choice and guarded:
            _assume(b, b.op("or", choice.args[0], b.op("le", product, 0)))
        return product


def _one_product(b: Builder, value: Value) -> Value | None:
    terms = _expanded(value, _MOST_DEPTH)
    if len(terms) != 1 or next(iter(terms)) == (value,):
        return None
    ((values, factor),) = terms.items()
    first: Value = const(value.type, factor)
    return functools.reduce(functools.partial(b.op, "mul"), values, first)


def _expanded(value: Value, depth: int) -> _Polynomial:
    if (number := integer(value)) is not None:
        return {(): number}
    if not depth or (op := value.op) is None or op.name not in ("add", "sub", "mul"):
        return {(value,): 1}
    left, right = (_expanded(arg, depth - 1) for arg in op.args)
    terms: Counter[tuple[Value, ...]] = Counter()
    if op.name == "mul":
        for x, factor in left.items():
            for y, other in right.items():
                terms[tuple(sorted(x + y, key=lambda v: v.id))] += factor * other
    else:
        terms.update(left)
        (terms.update if op.name == "add" else terms.subtract)(right)
    kept = {values: factor for values, factor in terms.items() if factor}
    return kept if len(kept) <= _MOST_TERMS else {(value,): 1}


def unroll_short_loops(function: Function) -> Function:
    """So that the taps of a stencil become accesses at constant offsets."""
    return _Unroller(function).run() if any(map(_is_short, function.walk())) else function


def _is_short(op: Op) -> bool:
    return op.name == "loop" and op.regions[0].yields[0] is TRUE and _size(op) <= _MOST_UNROLLED


def _size(op: Op) -> int:
    inner = 1 + sum(_size(x) for region in op.regions for x in region.ops)
    return inner * (max(integer(op.args[0]) or _MOST_UNROLLED, 1) if op.name == "loop" else 1)


class _Unroller(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _is_short(op) or (trips := integer(op.args[0])) is None:
            return self.copy(op)
        carried = self.args(op)[1:]
        for trip in range(trips):
            carried = self.region(op.regions[0], [const(op.args[0].type, trip), *carried])[1:]
        return carried
