"""Code that bounds an integer over all the units of a cube and all the trips of their loops.

This is interval arithmetic done at run time, ahead of the kernel's own code and in scalars. It
covers what depends on positions, trips and the launch's numbers alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Const, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.types import DType, i64, u32, u64
from cubepy.passes.intervals import Interval, fits, unwrapped, whole

_LARGEST = {"mul": 1 << 31, "add": 1 << 61, "sub": 1 << 61, "neg": 1 << 61}  # operands
_SHORT_SPREAD = 1024


class Bound(NamedTuple):
    """`low <= value <= high`, if `needs` holds. Both ends are i64s, within `limits`."""

    low: Value
    high: Value
    limits: Interval
    needs: Value = TRUE
    spread: int | None = 0  # at least `high - low`


class Quotient(NamedTuple):
    """The one quotient of all the units' dividends, if `needs` holds."""

    value: Value
    multiple: Value  # of the divisor
    needs: Value


class Bounds:
    """Operations must be shown to `learn` in their order."""

    def __init__(self, function: Function, b: Builder) -> None:
        self.grid, self.b = function.grid, b
        self._same: dict[Value, Value] = {}
        self._bounds: dict[Value, Bound] = {}
        self.quotients: dict[Op, Quotient] = {}

    def same(self, value: Value) -> Value | None:
        """The value, computed ahead, if all units and trips agree on it."""
        return value if isinstance(value, Const) else self._same.get(value)

    def of(self, value: Value) -> Bound | None:
        if (number := integer(value)) is not None and value.type.is_integer:
            return self._point(value, (number, number))
        return self._bounds.get(value)

    def _point(self, value: Value, limits: Interval) -> Bound | None:
        if not fits(limits, i64):
            return None
        return Bound(point := self.b.cast(value, i64), point, limits)

    def learn(self, op: Op) -> None:
        if op.name == "loop" and op.args[0] is not UNBOUNDED and (count := self.of(op.args[0])):
            last = self.b.op("sub", self.b.op("max", count.high, 1), 1)
            most = max(count.limits[1] - 1, 0)
            trips = Bound(const(i64, 0), last, (0, most), count.needs, most)
            self._bounds[op.regions[0].params[0]] = trips
        elif is_pure(op) and op.name != "register" and (bound := self._derive(op)):
            self._bounds[op.result] = bound

    def _derive(self, op: Op) -> Bound | None:
        if op.name == "position" and op.attrs["kind"] in ("unit", "absolute"):
            return self._position(op)
        dtype, operands = op.result.type, [self.of(arg) for arg in op.args]
        known = [operand for operand in operands if operand]
        agreed = [same for arg in op.args if (same := self.same(arg))]
        if len(agreed) == len(op.args):
            self._same[op.result] = self.b.copy(op, agreed)[0]
            if not dtype.is_integer:
                return None
            limits = unwrapped(op, [x.limits for x in known], self.grid) if all(operands) else None
            limits = limits if limits and fits(limits, dtype) else whole(dtype)
            return self._point(self._same[op.result], limits)
        if op.name == "select" and len(known) == 2:
            return self._either(*known)
        if not dtype.is_integer or not all(operands):
            return None
        bound = self._arithmetic(op, known)
        return self._within(bound, whole(dtype)) if bound else None

    def _position(self, op: Op) -> Bound | None:
        b, axis, grid = self.b, op.attrs["axis"], self.grid
        size = grid.units if axis is None else grid.dim[axis]
        first: Value = const(i64, 0)
        if op.attrs["kind"] == "absolute":
            if axis is None:
                return None
            first = b.op("mul", b.position(grid, "cube", axis), size)
        limits = unwrapped(op, [], grid) or whole(i64)
        return Bound(first, b.op("add", first, size - 1), limits, TRUE, size - 1)

    def _within(self, x: Bound, limits: Interval) -> Bound:
        """Tests at run time what is not known now."""
        b, needs = self.b, x.needs
        if x.limits[0] < limits[0]:
            needs = b.op("and", needs, b.op("le", limits[0], x.low))
        if x.limits[1] > limits[1]:
            needs = b.op("and", needs, b.op("le", x.high, limits[1]))
        low, high = (min(max(end, limits[0]), limits[1]) for end in x.limits)
        return x._replace(limits=(low, high), needs=needs)

    def _either(self, x: Bound, y: Bound) -> Bound:
        b, limits = self.b, (*x.limits, *y.limits)
        low, high = b.op("min", x.low, y.low), b.op("max", x.high, y.high)
        return Bound(low, high, (min(limits), max(limits)), b.all([x.needs, y.needs]), None)

    def _arithmetic(self, op: Op, operands: Sequence[Bound]) -> Bound | None:
        b, name, bits = self.b, op.name, op.result.type.bits
        count = integer(op.args[-1])
        if name == "cast":
            return operands[0]
        if name in ("shl", "shr") and count is not None and 0 <= count < min(bits, 62):
            name, count = "mul" if name == "shl" else "floordiv", 1 << count
        elif name == "and" and count is not None and 0 < count < 1 << 61 and not count & count + 1:
            name, count = "mod", count + 1
        if name != op.name and count is not None:
            operands = [operands[0], Bound(end := const(i64, count), end, (count, count))]
        if name in ("floordiv", "mod"):
            return self._division(op, name, *operands)
        if name not in (*_LARGEST, "min", "max"):
            return None
        pattern = Op(name, op.args, [i64], {})
        limits = unwrapped(pattern, [x.limits for x in operands], self.grid)
        if limits and not fits(limits, i64):
            operands = [self._within(x, (-_LARGEST[name], _LARGEST[name])) for x in operands]
            limits = unwrapped(pattern, [x.limits for x in operands], self.grid)
        x, y = operands[0], operands[-1]
        spread = None if x.spread is None or y.spread is None else x.spread + y.spread
        if name == "neg":
            low, high = b.op("neg", x.high), b.op("neg", x.low)
        elif name == "sub":
            low, high = b.op("sub", x.low, y.high), b.op("sub", x.high, y.low)
        elif name == "mul" and min(x.limits[0], y.limits[0]) < 0:
            ends = [b.op("mul", p, q) for p in (x.low, x.high) for q in (y.low, y.high)]
            low, high = (functools.reduce(functools.partial(b.op, f), ends) for f in ("min", "max"))
        else:
            low, high = b.op(name, x.low, y.low), b.op(name, x.high, y.high)
        if name == "mul" and spread:
            spread = None if count is None else spread * abs(count)
        return Bound(low, high, limits, b.all([x.needs, y.needs]), spread) if limits else None

    def _division(self, op: Op, name: str, x: Bound, y: Bound) -> Bound | None:
        if y.low is not y.high:
            return None
        b, size = self.b, integer(y.low)
        x, y = self._within(x, (0, i64.max)), self._within(y, (1, i64.max))
        needs, divisor = b.all([x.needs, y.needs]), y.low
        plain: DType = u32 if fits(x.limits, u32) and fits(y.limits, u32) else u64
        low, high = (
            b.cast(b.op("floordiv", b.cast(end, plain), b.cast(divisor, plain)), i64)
            for end in (x.low, x.high)
        )
        limits = 0, x.limits[1] // y.limits[0] if name == "floordiv" else y.limits[1] - 1
        if x.spread is None or not _seldom_crosses(x.spread + 1, size):
            ends = (low, high) if name == "floordiv" else (const(i64, 0), b.op("sub", divisor, 1))
            return Bound(*ends, limits, needs, None)
        multiple = b.op("mul", low, divisor)
        first, last = (b.op("sub", end, multiple) for end in (x.low, x.high))
        needs = b.op("and", needs, b.op("lt", last, divisor))
        self.quotients[op] = Quotient(low, multiple, needs)
        if name == "floordiv":
            return Bound(low, low, limits, needs)
        return Bound(first, last, limits, needs, x.spread)

    @contextmanager
    def given(self, conditions: Iterable[tuple[Value, bool]]) -> Iterator[None]:
        """Within the code that these conditions guard, `a < b` lowers the high end of `a`."""
        b, earlier = self.b, dict[Value, Bound]()
        for condition, truth in conditions:
            if not (op := condition.op) or op.name not in ("lt", "le"):
                continue
            lesser, greater = op.args if truth else op.args[::-1]
            x, y = self._bounds.get(lesser), self.of(greater)
            if x and y and x.low is not x.high:
                y = self._within(y, (-_LARGEST["sub"], i64.max))
                most = b.op("sub", y.high, int((op.name == "lt") == truth))
                high = b.op("max", b.op("min", x.high, most), x.low)
                earlier.setdefault(lesser, x)
                self._bounds[lesser] = x._replace(high=high, needs=b.all([x.needs, y.needs]))
        yield
        self._bounds.update(earlier)

    def ordered(self, name: str, left: Value, right: Value) -> Value | None:
        """A condition under which `lt` or `le` holds throughout."""
        x, y = self.of(left), self.of(right)
        return self.b.all([x.needs, y.needs, self.b.op(name, x.high, y.low)]) if x and y else None

    def certain(self, condition: Value, truth: bool) -> Value | None:
        """A condition under which another has this truth throughout."""
        b, op = self.b, condition.op
        if same := self.same(condition):
            return same if truth else b.op("not", same)
        if op is None or op.name not in ("lt", "le", "eq", "ne"):
            return None
        left, right = op.args
        if op.name in ("lt", "le"):
            inverse = "le" if op.name == "lt" else "lt"
            return self.ordered(*((op.name, left, right) if truth else (inverse, right, left)))
        if (op.name == "eq") == truth:
            return None
        below, above = self.ordered("lt", left, right), self.ordered("lt", right, left)
        return b.op("or", below, above) if below and above else None


def _seldom_crosses(length: int, divisor: int | None) -> bool:
    """Whether few runs of this length hold a multiple of the divisor after their start."""
    if divisor is None:
        return length <= _SHORT_SPREAD
    return divisor > 0 and (divisor >= 4 * length or divisor % length == 0)
