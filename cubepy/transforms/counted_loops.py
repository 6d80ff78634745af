"""Brings the many spellings of a loop to one, whose indexes follow from its trip number.

while j < n: ...; j += 1              ->      for trip in range(n): j = trip; ...
for j in range(r * k, (r + 1) * k)    ->      for trip in range(k): j = r * k + trip; ...
for v in x[r * k : (r + 1) * k]       ->      for trip in range(k): v = x[r * k + trip]; ...
for _ in range(k): ...; at += 2       ->      for trip in range(k): at = first + 2 * trip; ...
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import changing_in
from cubepy.analysis.polynomials import Polynomials, difference, spell
from cubepy.analysis.ranges import decided_with
from cubepy.analysis.uses import backward_slice, depending_on
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import ConditionFolder, Rewriter
from cubepy.ir.types import i64, u64
from cubepy.transforms.dead_code import remove_dead_code


def count_loops(function: Function) -> Function:
    """The result stands for the function only where no check fails, and it may add checks."""
    if any(op.name == "loop" and _counting_test(op) for op in function.walk()):
        function = remove_dead_code(_Whiles(function).run())
    if (slices := _Slices(function)).ends:
        function = slices.run()
    return remove_dead_code(_Inductions(function).run())


class _Slices(Rewriter):
    """Takes it that each unit's slice lies within its array, so that its two ends can cancel."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        ops = list(function.walk())
        moving = depending_on(ops, [op.result for op in ops if op.name == "position"])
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
            if op.name == "sub":
                self._find_ends(op, moving)

    def _find_ends(self, length: Op, moving: set[Value]) -> None:
        """A slice clamps both its ends. Many units reach the `n` of `range(i, min(i + r, n))`."""
        ends = [
            (wrap := end.made_by("select"), wrap.args[2] if wrap else end) for end in length.args
        ]
        clamps = [(wrap, clamp) for wrap, end in ends if (clamp := end.made_by("min"))]
        limits = [x for _, clamp in clamps for x in clamp.args if x not in moving]
        if len(limits) == len(clamps) == 2 and limits[0] is limits[1]:
            for wrap, clamp in clamps:
                self.ends[clamp] = clamp.args[1] in moving
                self.wraps.add(wrap)
            self.lengths.add(length)

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.wraps:
            is_negative, _, end = self.args(op)
            assume(self.b, self.b.op("not", is_negative))
            return [end]
        if op in self.ends:
            end, limit = self.args(op)[:: -1 if self.ends[op] else 1]
            assume(self.b, self.b.op("le", end, limit))
            return [end]
        results = self.copy(op)
        if op in self.lengths:
            return [_one_product(self.b, results[0]) or results[0]]
        return results


def assume(b: Builder, condition: Value) -> None:
    """A check that is no fault: where it may fail, the code as written must run instead."""
    if b.known(condition) is not TRUE:
        b.emit("check", [condition, const(i64, 0), const(i64, 0)], assumed=True)


class _Whiles(ConditionFolder):
    """A `while` tests its condition in the body. So the trip that fails the test comes last."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "loop" or (test := _counting_test(op)) is None:
            return self.copy(op)
        b, (body,), initial = self.b, op.regions, self.args(op)[1:]
        counter, slot = test.args[0], body.params.index(test.args[0]) - 1
        self.ops(backward_slice(body.ops, test.args[1:]))
        first, limit = (b.cast(x, i64) for x in (initial[slot], self.get(test.args[1])))
        count = b.op("sub", b.op("max", limit, first), first)
        if counter.type is i64 and not _is_narrow(first, limit):
            assume(b, b.op("le", 0, first))  # so that the count cannot overflow

        only_counts = body.yields[0] is test.result

        def run(truth: Value, trip: Value, carried: list[Value]) -> list[Value]:
            self.decided[test.result], values = truth, list(carried)
            if truth is TRUE or only_counts:  # or else the loop must carry the counter anyway
                values[slot] = b.cast(b.op("add", first, trip), counter.type)
            yields = self.region(body, [trip, *values])
            del self.decided[test.result]
            return yields

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            go_on, *later = run(TRUE, number, carried[1:])
            return [go_on, go_on, *later]

        going, *last = b.loop(count, [TRUE, *initial], trip)
        going = TRUE if only_counts else going
        return b.if_(going, lambda: run(FALSE, count, last)[1:], lambda: last)


def _counting_test(loop: Op) -> Op | None:
    """The `counter < limit` of a `while` that counts up by ones to a fixed limit."""
    (body,) = loop.regions
    going_on = dict(decided_with(body.yields[0], True)) if loop.args[0] is UNBOUNDED else {}
    for condition, truth in going_on.items():
        test = condition.made_by("lt")
        if not truth or test is None or test.args[0] not in body.params[1:]:
            continue
        counter, limit = test.args
        slot = body.params.index(counter)
        later = body.yields[slot]
        while (op := later.op) and op.name in ("if", "select") and op.args[0] in going_on:
            arms = [arm.yields[op.results.index(later)] for arm in op.regions] or op.args[1:]
            later = arms[not going_on[op.args[0]]]
        step = later.made_by("add")
        if step and step.args[0] is counter and integer(step.args[1]) == 1:
            can_count = counter.type is not u64 and (integer(loop.args[slot]) or 0) >= 0
            # The limit may be loaded in the loop, as in `while p < starts[i + 1]`.
            is_fixed = limit not in changing_in(loop, steady_loads=True)
            return test if can_count and is_fixed else None
    return None


def _is_narrow(*values: Value) -> bool:
    """Whether each is widened from an integer of under 64 bits."""
    casts = (value.made_by("cast") for value in values)
    return all(op and op.args[0].type.is_integer and op.args[0].type.bits < 64 for op in casts)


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
        """The count without the position or trip that both ends of its range contain."""
        b, span = self.b, range_span(count)
        if span is count:
            return _one_product(b, count) or count
        ends = count.op and count.op.args[0].op
        assert ends
        polynomials, start = Polynomials(count.type.bits), ends.args[0]
        length = polynomials.of(span)
        if {*itertools.chain(*polynomials.of(start))} <= {*itertools.chain(*length)}:
            return count
        span, half = spell(b, length, count.type), 1 << count.type.bits - 2
        for value in (start, span):  # their sum cannot wrap
            assume(b, b.op("and", b.op("lt", -half, value), b.op("lt", value, half)))
        return span


def range_span(count: Value) -> Value:
    """`end - start`, if the count is `end - start if start < end else 0`. Else the count itself."""
    choice = count.made_by("select")
    if not choice or integer(choice.args[2]) != 0 or not count.type.is_signed:
        return count
    ends = choice.args[0].made_by("lt")
    if not ends or ends.args[0].type is not count.type:
        return count
    start, end, span = map(Polynomials(count.type.bits).of, (*ends.args, choice.args[1]))
    return choice.args[1] if span == difference(end, start) else count


def _one_product(b: Builder, value: Value) -> Value | None:
    terms = Polynomials(value.type.bits).of(value)
    if len(terms) != 1 or next(iter(terms)) == (value,):
        return None
    return spell(b, terms, value.type)


def restart_extremes(function: Function) -> Function:
    """`max(row)` starts from the first item and loops over the rest. This loops over them all.

    Its trips then line up with those of other loops over the row, and with wide loads.
    """
    loops = [op for op in function.walk() if op.name == "loop" and _skips_first(op)]
    return remove_dead_code(_Restarter(function, loops).run()) if loops else function


def _skips_first(loop: Op) -> bool:
    (body,) = loop.regions
    users = [op for op in body.ops if body.params[0] in op.args]
    last = body.yields[-1].op
    return (
        len(body.params) == 2
        and body.yields[0] is TRUE
        and all(is_pure(op) or op.is_steady_load for op in body.ops)
        and [(op.name, integer(op.args[-1])) for op in users] == [("add", 1)]
        and [op for op in body.ops if body.params[1] in op.args] == [last]
        and bool(last and last.name in ("min", "max"))
    )


class _Restarter(Rewriter):
    def __init__(self, function: Function, loops: list[Op]) -> None:
        super().__init__(function)
        self.loops = loops

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        b, (body,), (count, first) = self.b, op.regions, self.args(op)

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            return self.region(body, [b.op("sub", number, 1), *carried])

        if trip(const(count.type, 0), [first])[1] is not first:  # `max(a, a)` folds to `a`
            return self.copy(op)
        return b.loop(b.op("add", count, 1), [first], trip, **op.attrs)
