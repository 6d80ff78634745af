"""Interval arithmetic at run time: code that bounds a value over many units and trips at once.

For `i` in 4t..4t + 3 and `j` in range(k), `i * k + j < n` holds if `(4t + 3) * k + k - 1 < n`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cubepy.analysis.intervals import Interval, binary, fits, unwrapped, whole
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.types import BOOL, i64, u32, u64

Span = tuple[Value, Value]  # the least and the greatest, as i64
_Path = tuple[tuple[Op, int], ...]  # the branches and loops around an operation, and their arms
ROOM = 1 << 61  # two such numbers add without wrapping
_OVERHANG = 1 << 16  # how far a span may reach beyond the launch
_MOST_DEPTH = 200

# For asking only what can be known ahead.
ANY_SPAN: Span = const(i64, 0), const(i64, (1 << 30) - 1)


class Bound(NamedTuple):
    """If `needs` holds, `low <= value <= high`. Both ends are i64s, and lie within `limits`."""

    low: Value
    high: Value
    limits: Interval
    needs: Value = TRUE  # it rules out arithmetic that wraps
    spread: int | None = None  # at least `high - low`


class SymbolicBounds:
    """Emits code that bounds the values of `ops` over a box of units and trips.

    The box is all the trips of their loops, and a span of absolute positions on each axis. An
    answer is None where it cannot be known ahead. `outer` translates what is defined before `ops`.
    With `reads`, it may load ahead what `ops` would load from memory that never changes; its
    answers then hold only if `needs` all hold too.
    """

    def __init__(
        self,
        b: Builder,
        grid: Grid,
        ops: Sequence[Op],
        axes: Mapping[int, Span],
        outer: Callable[[Value], Value] = lambda value: value,
        reads: bool = False,
    ) -> None:
        self.b, self.grid, self.axes, self.outer = b, grid, axes, outer
        self._loads = dict(_steady_loads(ops, ())) if reads else {}
        self.needs: list[Value] = []
        self._inner = defined_in(ops)
        loops = (inner for op in ops for inner in op.walk() if inner.name == "loop")
        self._counts = {loop.regions[0].params[0]: loop.args[0] for loop in loops}
        self._fixed: dict[Value, Value | None] = {}
        self._limits: dict[Value, Interval] = {}
        self._bounds: dict[Value, Bound | None] = {}
        self._unsettled: set[Value] = set()
        self._guarded: dict[Value, Bound] = {}
        self._holds: dict[tuple[Value, bool], Value | None] = {}

    @classmethod
    def of_all_units(cls, b: Builder, function: Function) -> SymbolicBounds:
        """Over the whole launch. So a value that is `fixed` depends on the arguments alone."""
        axes = (op.attrs["axis"] for op in function.walk() if op.name == "position")
        return cls(b, function.grid, function.body.ops, dict.fromkeys([0, 1, 2, *axes], ANY_SPAN))

    def fixed(self, value: Value, depth: int = 0) -> Value | None:
        """The value, if it is the same throughout the box."""
        if value not in self._inner:
            return self.outer(value)
        if value not in self._fixed:
            self._fixed[value] = self._compute(value, depth) if depth <= _MOST_DEPTH else None
        return self._fixed[value]

    def settle(self, condition: Value, truth: Value | None) -> None:
        """From now on a check's condition has this truth; with None, nothing can be told of it."""
        if truth is None:
            self._unsettled.add(condition)
        elif condition in self._inner:
            self._fixed[condition] = truth

    def _compute(self, value: Value, depth: int) -> Value | None:
        if (op := value.op) is None:
            return None
        if self._moves(op):
            bound = self._position(op)
            return bound.low if bound and bound.low is bound.high else None
        operands = op.args
        if op.name == "if":
            operands = [op.args[0], *(arm.yields[op.results.index(value)] for arm in op.regions)]
        elif not is_pure(op) and op not in self._loads:
            return None
        args = []
        for operand in operands:
            if (known := self.fixed(operand, depth + 1)) is None:
                return None
            args.append(known)
        if op.name == "if":
            return self.b.op("select", *args)
        return self._load(op, *args) if op in self._loads else self.b.copy(op, args)[0]

    def _load(self, op: Op, index: Value, mask: Value) -> Value | None:
        b, conditions = self.b, []
        for around, arm in self._loads[op]:
            if (decider := self.fixed(around.args[0])) is None:
                return None
            enters = b.op("lt", 0, decider) if around.name == "loop" else decider
            conditions.append(b.op("not", enters) if arm else enters)
        reached = b.all(conditions)
        self.needs.append(b.op("or", b.op("not", reached), mask))
        return b.load(op.buffer, op.result.type, index, b.op("and", reached, mask))

    def _moves(self, op: Op) -> bool:
        absolute = op.name == "position" and op.attrs["kind"] == "absolute"
        return absolute and op.attrs["axis"] in self.axes

    def _position(self, op: Op) -> Bound | None:
        return Bound(*self.axes[op.attrs["axis"]], (0, self.grid.most_units + _OVERHANG))

    def holds(self, condition: Value, truth: bool = True, depth: int = 0) -> Value | None:
        """A test that passes only if the condition has this truth throughout the box."""
        if (known := self.fixed(condition)) is not None:
            return known if truth else self.b.op("not", known)
        if (key := (condition, truth)) not in self._holds:
            op = condition.op if depth < _MOST_DEPTH else None
            self._holds[key] = self._test(op, truth, depth + 1) if op else None
        return self._holds[key]

    def _test(self, op: Op, truth: bool, depth: int) -> Value | None:
        b = self.b
        if op.name == "not":
            return self.holds(op.args[0], not truth, depth)
        if op.name in ("and", "or"):
            x, y = (self.holds(arg, truth, depth) for arg in op.args)
            if x is None or y is None:
                return None
            return b.op("and" if (op.name == "and") == truth else "or", x, y)
        if op.name not in ("lt", "le", "ne" if truth else "eq"):
            return None
        left, right = op.args if truth else op.args[::-1]
        if op.name in ("lt", "le"):
            return self.ordered("lt" if (op.name == "lt") == truth else "le", left, right)
        below, above = self.ordered("lt", left, right), self.ordered("lt", right, left)
        return below and above and b.op("or", below, above)

    def ordered(self, name: str, left: Value, right: Value) -> Value | None:
        """A test that passes only if `lt` or `le` holds throughout the box."""
        x, y = self.bound(left), self.bound(right)
        return x and y and self.b.all([x.needs, y.needs, self.b.op(name, x.high, y.low)])

    @contextmanager
    def given(self, conditions: Iterable[tuple[Value, bool]]) -> Iterator[None]:
        """For the code that these conditions guard, where `a < b` narrows both `a` and `b`."""
        b, outside = self.b, (self._guarded, self._bounds, self._holds)
        for condition, truth in conditions:
            if not (op := condition.op) or op.name not in ("lt", "le"):
                continue
            lesser, greater = op.args if truth else op.args[::-1]
            x, y, gap = self.bound(lesser), self.bound(greater), int((op.name == "lt") == truth)
            if not (x and y):
                continue
            self._guarded = dict(self._guarded)
            if x.low is not x.high:
                limit = self._within(y, (-ROOM, i64.max))
                high = b.op("max", b.op("min", x.high, b.op("sub", limit.high, gap)), x.low)
                self._guarded[lesser] = x._replace(high=high, needs=b.all([x.needs, limit.needs]))
            if y.low is not y.high:
                limit = self._within(x, (i64.min, ROOM))
                low = b.op("min", b.op("max", y.low, b.op("add", limit.low, gap)), y.high)
                self._guarded[greater] = y._replace(low=low, needs=b.all([y.needs, limit.needs]))
            self._bounds, self._holds = dict(self._guarded), {}
        yield
        self._guarded, self._bounds, self._holds = outside

    def bound(self, value: Value, depth: int = 0) -> Bound | None:
        if not value.type.is_integer or depth > _MOST_DEPTH:
            return None
        if value not in self._bounds:
            found = self._derive(value, depth + 1)
            self._bounds[value] = found and self._within(found, whole(value.type))
        return self._bounds[value]

    def _derive(self, value: Value, depth: int) -> Bound | None:
        b, op = self.b, value.op
        if (known := self.fixed(value)) is not None:
            point, limits = b.cast(known, i64), self._static_limits(value, depth)
            return Bound(point, point, limits if fits(limits, i64) else whole(i64), spread=0)
        if (count := self._counts.get(value)) is not None:
            if count is UNBOUNDED or not (trips := self.bound(count, depth)):
                return None
            last, most = b.op("sub", b.op("max", trips.high, 1), 1), max(trips.limits[1] - 1, 0)
            return Bound(const(i64, 0), last, (0, most), trips.needs, most)
        if op is None or not is_pure(op):
            return None
        if self._moves(op):
            return self._position(op)
        if op.name == "select" and op.args[0] in self._unsettled:
            return None  # such as the length of a row, which is 0 if its index is out of bounds
        operands = [self.bound(arg, depth) for arg in op.args if arg.type is not BOOL]
        bounds = [operand for operand in operands if operand]
        found = self._apply(op, bounds) if bounds and len(bounds) == len(operands) else None
        return found and (self._remainder(op, found) or found)

    def _remainder(self, op: Op, loose: Bound) -> Bound | None:
        """Of `x - x // n * n`. What the `loose` bound needs rules out wrapping, and `n < 1`."""
        product = op.args[1].made_by("mul") if op.name == "sub" else None
        for quotient, size in (product.args, product.args[::-1]) if product else ():
            division = self._uncast(quotient).op
            if not division or division.name not in ("floordiv", "shr"):
                continue
            if self.fixed(quotient) or self._uncast(division.args[0]) is not self._uncast(
                op.args[0]
            ):
                continue
            by, n = self.bound(division.args[1]), self.bound(size)
            if by and n and n.low is n.high:
                b, n = self.b, self._within(n, (1, i64.max))
                divisor = b.op("shl", 1, by.low) if division.name == "shr" else by.low
                needs = b.all([loose.needs, n.needs, b.op("eq", divisor, n.low)])
                return Bound(const(i64, 0), b.op("sub", n.low, 1), (0, n.limits[1] - 1), needs)
        return None

    @staticmethod
    def _uncast(value: Value) -> Value:
        while (cast := value.made_by("cast")) and cast.args[0].type.is_integer:
            value = cast.args[0]
        return value

    def _static_limits(self, value: Value, depth: int) -> Interval:
        """Those of a fixed value, which spare tests at run time."""
        if (number := integer(value)) is not None:
            return number, number
        if value not in self._limits:
            op, found = value.op, None
            if op and self._moves(op):
                found = (bound := self._position(op)) and bound.limits
            elif op and is_pure(op) and not value.type.is_float and depth < _MOST_DEPTH:
                operands = [self._static_limits(arg, depth + 1) for arg in op.args]
                found = unwrapped(op, operands, self.grid)
            self._limits[value] = found if found and fits(found, value.type) else whole(value.type)
        return self._limits[value]

    def _within(self, x: Bound, limits: Interval) -> Bound:
        """Tests at run time what is not known now."""
        b, needs = self.b, x.needs
        if x.limits[0] < limits[0]:
            needs = b.op("and", needs, b.op("le", limits[0], x.low))
        if x.limits[1] > limits[1]:
            needs = b.op("and", needs, b.op("le", x.high, limits[1]))
        low, high = (min(max(end, limits[0]), limits[1]) for end in x.limits)
        return x._replace(limits=(low, high), needs=needs)

    def _apply(self, op: Op, operands: list[Bound]) -> Bound | None:
        b, name, x, y = self.b, op.name, operands[0], operands[-1]
        count = integer(y.low) if y.low is y.high and y.needs is TRUE else None
        if name in ("shl", "shr") and count in range(min(op.result.type.bits, 61)):
            name, y = "mul" if name == "shl" else "floordiv", _number(1 << (count or 0))
        elif name == "and" and count and 0 < count < ROOM and not count & count + 1:
            name, y = "mod", _number(count + 1)
        needs = b.all([x.needs, y.needs])
        match name:
            case "cast":
                return x
            case "select":
                low, high = b.op("min", x.low, y.low), b.op("max", x.high, y.high)
                return Bound(
                    low, high, (min(*x.limits, *y.limits), max(*x.limits, *y.limits)), needs
                )
            case "and" if y.low is y.high:
                y = self._within(y, (0, i64.max))
                return Bound(const(i64, 0), y.high, (0, y.limits[1]), y.needs)
            case "floordiv" | "mod" if y.low is y.high:
                return self._divided(op, name, x, self._within(y, (1, i64.max)))
            case "neg":
                return self._arithmetic("sub", _number(0), x)
            case "add" | "sub" | "mul" | "min" | "max":
                return self._arithmetic(name, x, y)
        return None

    def _arithmetic(self, name: str, x: Bound, y: Bound) -> Bound:
        b = self.b
        if not fits(_limits_of(name, x, y), i64):
            x, y = self._with_room(name, x, y)
        spread = None if x.spread is None or y.spread is None else x.spread + y.spread
        if name == "sub":
            low, high = b.op("sub", x.low, y.high), b.op("sub", x.high, y.low)
        elif name == "mul" and min(x.limits[0], y.limits[0]) < 0:
            ends = dict.fromkeys(b.op("mul", p, q) for p in x[:2] for q in y[:2])
            low, high = (functools.reduce(functools.partial(b.op, f), ends) for f in ("min", "max"))
        else:
            low, high = b.op(name, x.low, y.low), b.op(name, x.high, y.high)
        if name == "mul" and spread:
            spread = next((spread * _size(factor) for factor in (x, y) if _is_number(factor)), None)
        return Bound(low, high, _limits_of(name, x, y), b.all([x.needs, y.needs]), spread)

    def _with_room(self, name: str, x: Bound, y: Bound) -> tuple[Bound, Bound]:
        """Operands small enough that nothing wraps."""
        if name != "mul":
            return self._within(x, (-ROOM, ROOM)), self._within(y, (-ROOM, ROOM))
        small, large = sorted((x, y), key=_size)
        small = small if _is_number(small) else self._within(small, (-1 << 31, 1 << 31))
        most = i64.max // max(_size(small), 1)
        return self._within(large, (-most, most)), small

    def _divided(self, op: Op, name: str, x: Bound, y: Bound) -> Bound:
        """`y` is one positive number."""
        b, divisor, needs = self.b, y.low, self.b.all([x.needs, y.needs])
        if name == "mod":
            most = b.op("sub", divisor, 1)
            high = b.op("select", b.op("le", 0, x.low), b.op("min", x.high, most), most)
            return Bound(const(i64, 0), high, (0, y.limits[1] - 1), needs)
        plain = next(t for t in (u32, u64, i64) if fits(x.limits, t) and fits(y.limits, t))
        low, high = (
            b.cast(b.op("floordiv", b.cast(end, plain), b.cast(divisor, plain)), i64)
            for end in x[:2]
        )
        return Bound(low, high, _limits_of("floordiv", x, y), needs)


def _number(value: int) -> Bound:
    return Bound(const(i64, value), const(i64, value), (value, value), spread=0)


def _is_number(x: Bound) -> bool:
    return x.limits[0] == x.limits[1]


def _size(x: Bound) -> int:
    return max(map(abs, x.limits))


def _limits_of(name: str, x: Bound, y: Bound) -> Interval:
    return binary(name, x.limits, y.limits, i64) or whole(i64)


def _steady_loads(ops: Sequence[Op], path: _Path) -> Iterator[tuple[Op, _Path]]:
    for op in ops:
        if op.is_steady_load and len(op.results) == 1:
            yield op, path
        for arm, region in enumerate(op.regions):
            yield from _steady_loads(region.ops, (*path, (op, arm)))


def defined_in(ops: Sequence[Op]) -> set[Value]:
    found: set[Value] = set()
    for op in (inner for outer in ops for inner in outer.walk()):
        found.update(op.results)
        for region in op.regions:
            found.update(region.params)
    return found
