"""Range analysis: bounds on every integer, from the launch, the guards and the loops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cubepy.ir.nodes import Const, Function, Op, Region, Undefined, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.types import i32
from cubepy.passes.intervals import Interval, fits, union, unwrapped, whole

_ROUNDS = 6  # before carried values that still grow are given up on
_ORDERS = ("lt", "le", "eq", "ne")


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
            return int(value.value), int(value.value)
        return whole(value.type)

    def _region(self, region: Region) -> None:
        for op in region.ops:
            operands = self.operands[op] = [self.of(arg) for arg in op.args]
            if op.name == "if":
                self._if(op)
            elif op.name == "loop":
                self._loop(op, operands[0])
            elif is_pure(op) and not op.result.type.is_float:
                found = self._compute(op, operands)
                self._now[op.result] = found or whole(op.result.type)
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
        return [None if isinstance(v, Undefined) else self._afresh(v) for v in values]

    def _merge(self, value: Value, *options: Interval | None) -> None:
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
        for param, result, first, final, later in zip(
            params, op.results, initial, last, onward, strict=True
        ):
            self._merge(result, first, final)
            if later and not param.type.is_float and union(later, now := self._now[param]) != now:
                self._carried[param] = self._widened(param, now, later)
                self._growing = True
        if self._round >= _ROUNDS:
            self._growing |= any(self._now[param] != whole(param.type) for param in params)
            self._carried.update((param, whole(param.type)) for param in params)

    def _widened(self, param: Value, now: Interval, later: Interval) -> Interval:
        least, most = whole(param.type)
        low = next(
            x for x in (now[0], 0, -1, i32.min, least) if least <= x <= min(now[0], later[0])
        )
        high = next(x for x in (now[1], i32.max, most) if max(now[1], later[1]) <= x <= most)
        return low, high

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

        pending = [(condition, truth)]
        for condition, truth in pending:
            bound(condition, truth, truth)
            if (op := condition.op) is None or len(pending) > 32:
                continue
            if op.name == "not" or op.name == ("and" if truth else "or"):
                pending += [(arg, truth != (op.name == "not")) for arg in op.args]
            elif op.name in _ORDERS and not op.args[0].type.is_float:
                for value, low, high in self._implied(op, truth):
                    bound(value, low, high)
        try:
            yield
        finally:
            self._now.update(earlier)

    def _implied(self, op: Op, truth: bool) -> Iterator[tuple[Value, int, int]]:
        a, b = op.args if truth else op.args[::-1]
        name = op.name if truth else {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}[op.name]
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
