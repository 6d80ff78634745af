"""Range analysis: bounds on every integer, from the launch, the guards and the loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cubepy.analysis.intervals import Interval, fits, union, unwrapped, whole
from cubepy.ir.nodes import FALSE, TRUE, Const, Function, Op, Region, Undefined, Value
from cubepy.ir.ops import OPS
from cubepy.ir.types import DType, i32

_ROUNDS = 6  # before carried values that still grow are given up on
_MOST_PARTS = 32  # of one condition
_MOST_STEPS = 64  # followed back from what a loop yields, to find how much a trip adds
_OPPOSITES = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}  # with the operands exchanged

Comparison = tuple[str, Value, Value]


def decided_with(condition: Value, truth: bool) -> list[tuple[Value, bool]]:
    """The condition, and those that are decided with it."""
    found = [(condition, truth)]
    for part, holds in found:
        if (op := part.op) is None or len(found) > _MOST_PARTS:
            continue
        if op.name in ("not", "and" if holds else "or"):
            found += [(arg, holds != (op.name == "not")) for arg in op.args]
        elif op.name == "if":  # a short-circuit `and` or `or`: one arm gives the other answer
            arms = [arm.yields[op.results.index(part)] for arm in op.regions]
            if (other := FALSE if holds else TRUE) in arms:
                first_ran = arms[1] is other
                found += [(op.args[0], first_ran), (arms[not first_ran], holds)]
    return found


def comparison_of(condition: Value, truth: bool) -> Comparison | None:
    if (op := condition.op) is None or op.name not in _OPPOSITES or op.args[0].type.is_float:
        return None
    a, b = op.args
    return (op.name, a, b) if truth else (_OPPOSITES[op.name], b, a)


def comparisons_behind(condition: Value, truth: bool) -> list[Comparison]:
    """The comparisons of integers that hold wherever the condition has this truth."""
    return [found for part in decided_with(condition, truth) if (found := comparison_of(*part))]


def _after(first: Interval, step: Interval, trips: int) -> Interval:
    """An accumulator's range throughout so many trips."""
    trips = max(trips, 0)
    return first[0] + min(step[0], 0) * trips, first[1] + max(step[1], 0) * trips


def _within(interval: Interval, limits: Interval) -> Interval:
    low, high = (min(max(end, limits[0]), limits[1]) for end in interval)
    return low, high


def _widened(dtype: DType, now: Interval, later: Interval) -> Interval:
    (least, most), (low, high) = whole(dtype), union(now, later)
    return (
        next(x for x in (now[0], 0, -1, i32.min, least) if least <= x <= low),
        next(x for x in (now[1], i32.max, most) if high <= x <= most),
    )


class Ranges:
    """`of` holds wherever a value is defined; `operands` also knows the guards around a use."""

    def __init__(self, function: Function) -> None:
        self._grid = function.grid
        self._now: dict[Value, Interval] = {}
        self._carried: dict[Value, Interval] = {}
        self.operands: dict[Op, list[Interval]] = {}
        self.exact: set[Op] = set()  # those that cannot wrap
        self._round = 0
        self._growing = True
        while self._growing:
            self._growing = False
            self._region(function.body)
            self._round += 1

    def of(self, value: Value) -> Interval:
        if (found := self._now.get(value)) is not None:
            return found
        if isinstance(value, Const) and not value.type.is_float:
            found = self._now[value] = int(value.value), int(value.value)
            return found
        return value.type.min, value.type.max

    def _region(self, region: Region) -> None:
        now = self._now
        for op in region.ops:
            operands, earlier = [], self.operands.get(op)
            for arg in op.args:
                operands.append(now[arg] if arg in now else self.of(arg))
            self.operands[op] = operands
            if op.name == "if":
                self._if(op)
            elif op.name == "loop":
                self._loop(op, operands[0])
            elif OPS[op.name].pure and not (result := op.result).type.is_float:
                if operands == earlier and op.name != "select":  # as in the last round
                    continue
                found = self._compute(op, operands)
                now[result] = found or whole(result.type)
                (self.exact.add if found else self.exact.discard)(op)

    def _compute(self, op: Op, operands: list[Interval]) -> Interval | None:
        if op.name == "select" and operands[0] == (0, 1):
            for side, truth in ((1, True), (2, False)):
                with self._given(op.args[0], truth):
                    operands = [
                        *operands[:side],
                        self._afresh(op.args[side]),
                        *operands[side + 1 :],
                    ]
        found = unwrapped(op, operands, self._grid)
        return found if found and fits(found, op.result.type) else None

    def _afresh(self, value: Value) -> Interval:
        """The range of a value that was computed before the present guards were known."""
        low, high = self.of(value)
        if (op := value.op) and op.name in ("add", "sub", "mul"):
            again = self._compute(op, [self.of(arg) for arg in op.args])
            if again and max(low, again[0]) <= min(high, again[1]):
                return max(low, again[0]), min(high, again[1])
        return low, high

    def _yielded(self, values: list[Value]) -> list[Interval | None]:
        return [
            None if v.type.is_float or isinstance(v, Undefined) else self._afresh(v) for v in values
        ]

    def _merge(self, value: Value, *options: Interval | None) -> None:
        if not value.type.is_float:
            known = [option for option in options if option] or [whole(value.type)]
            self._now[value] = union(known[0], known[-1])

    def _if(self, op: Op) -> None:
        arms = []
        for arm, truth in zip(op.regions, (True, False), strict=True):
            with self._given(op.args[0], truth):
                self._region(arm)
                arms.append(self._yielded(arm.yields))
        for result, *options in zip(op.results, *arms, strict=True):
            self._merge(result, *options)

    def _loop(self, op: Op, count: Interval) -> None:
        (body,) = op.regions
        trip, *params = body.params
        initial = self._yielded(op.args[1:])
        self._now[trip] = (0, max(count[1] - 1, 0))
        for param, first in zip(params, initial, strict=True):
            self._merge(param, first or (0, 0), self._carried.get(param))
        self._region(body)
        last = self._yielded(body.yields[1:])
        with self._given(body.yields[0], True):
            onward = self._yielded(body.yields[1:])
        for param, result, yielded, first, final, later in zip(
            params, op.results, body.yields[1:], initial, last, onward, strict=True
        ):
            if param.type.is_float:
                continue
            reach = limit = whole(param.type)
            if first and (step := self._added(yielded, param, [_MOST_STEPS])):
                reach = _after(first, step, count[1] - 1)
                limit = _after(first, step, count[1])
                if not fits(limit, param.type):
                    reach = limit = whole(param.type)
            self._merge(result, first, final and _within(final, limit))
            now = self._now[param]
            if later and union(later := _within(later, reach), now) != now:
                self._carried[param] = _within(_widened(param.type, now, later), union(reach, now))
                self._growing = True
        if self._round >= _ROUNDS:
            self._growing |= any(self.of(param) != whole(param.type) for param in params)
            self._carried.update((param, whole(param.type)) for param in params)

    def _added(self, value: Value, base: Value, steps: list[int]) -> Interval | None:
        """The range of `value - base` but for wrapping, if the one only adds to the other."""
        steps[0] -= 1
        if value is base:
            return 0, 0
        if (op := value.op) is None or value.id < base.id or steps[0] < 0:
            return None
        if op.name in ("add", "sub"):
            for side in (0, 1) if op.name == "add" else (0,):
                if so_far := self._added(op.args[side], base, steps):
                    low, high = self.operands[op][1 - side]
                    low, high = (low, high) if op.name == "add" else (-high, -low)
                    return so_far[0] + low, so_far[1] + high
        elif op.name in ("select", "if"):
            place = op.results.index(value)
            a, b = [arm.yields[place] for arm in op.regions] or op.args[1:]
            if (one := self._added(a, base, steps)) and (other := self._added(b, base, steps)):
                return union(one, other)
        elif op.name == "loop":
            (body,), place = op.regions, 1 + op.results.index(value)
            so_far = self._added(op.args[place], base, steps)
            if so_far and (step := self._added(body.yields[place], body.params[place], steps)):
                return _after(so_far, step, self.operands[op][0][1])
        return None

    @contextmanager
    def _given(self, condition: Value, truth: bool) -> Iterator[None]:
        earlier: dict[Value, Interval] = {}

        def bound(value: Value, low: int, high: int) -> None:
            old = self.of(value)
            new = max(low, old[0]), min(high, old[1])
            if value.id and new != old and new[0] <= new[1]:
                earlier.setdefault(value, old)
                self._now[value] = new
                if (op := value.op) in self.exact and op and op.name in ("cast", "add"):
                    least, most = self.of(op.args[1]) if op.name == "add" else (0, 0)
                    bound(op.args[0], low - most, high - least)

        for part, holds in decided_with(condition, truth):
            bound(part, holds, holds)
            if comparison := comparison_of(part, holds):
                for value, low, high in self._implied(*comparison):
                    bound(value, low, high)
        try:
            yield
        finally:
            self._now.update(earlier)

    def _implied(self, name: str, a: Value, b: Value) -> Iterator[tuple[Value, int, int]]:
        (a0, a1), (b0, b1) = self.of(a), self.of(b)
        if name == "eq":
            yield from ((a, b0, b1), (b, a0, a1))
        elif name == "ne":
            for value, (low, high), (x, y) in ((a, (a0, a1), (b0, b1)), (b, (b0, b1), (a0, a1))):
                if x == y:
                    yield value, low + (low == x), high - (high == x)
        else:
            gap = name == "lt"
            yield from ((a, a0, b1 - gap), (b, a0 + gap, b1))
