"""Interval arithmetic at run time: code that bounds a value over many units and trips at once.

For `i` in 4t..4t + 3 and `j` in range(k), `i * k + j < n` holds if `(4t + 3) * k + k - 1 < n`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.types import BOOL, DType, i64, u64

Span = tuple[Value, Value]  # the least and the greatest, as i64
_Path = tuple[tuple[Op, int], ...]  # the branches and loops around an operation, and their arms
_SAFE_BITS = 62  # two such numbers add without wrapping
_MOST_DEPTH = 200


class Box:
    """The values of `ops`, over all their trips and a span of absolute positions on each axis.

    An answer is None where it cannot be known ahead. Answers hold only if `needs` all hold too,
    which rule out arithmetic that wraps. `outer` translates what is defined before `ops`.
    With `reads`, it may load ahead what `ops` would load from memory that never changes.
    """

    def __init__(
        self,
        b: Builder,
        ops: Sequence[Op],
        axes: Mapping[int, Span],
        outer: Callable[[Value], Value] = lambda value: value,
        reads: bool = False,
    ) -> None:
        self.b, self.axes, self.outer = b, axes, outer
        self._loads = dict(_steady_loads(ops, ())) if reads else {}
        self.needs: list[Value] = []
        self._inner = defined_in(ops)
        loops = (inner for op in ops for inner in op.walk() if inner.name == "loop")
        self._counts = {loop.regions[0].params[0]: loop.args[0] for loop in loops}
        self._fixed: dict[Value, Value | None] = {}
        self._spans: dict[Value, Span | None] = {}
        self._holds: dict[tuple[Value, bool], Value | None] = {}

    def fixed(self, value: Value, depth: int = 0) -> Value | None:
        """The value, if it is the same throughout the box."""
        if value not in self._inner:
            return self.outer(value)
        if value not in self._fixed:
            self._fixed[value] = self._compute(value, depth) if depth <= _MOST_DEPTH else None
        return self._fixed[value]

    def _compute(self, value: Value, depth: int) -> Value | None:
        if (op := value.op) is None:
            return None
        if span := self._position(op):
            return span[0] if span[0] is span[1] else None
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

    def _position(self, op: Op) -> Span | None:
        absolute = op.name == "position" and op.attrs["kind"] == "absolute"
        return self.axes.get(op.attrs["axis"]) if absolute else None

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
        left, right = (self.span(arg) for arg in (op.args if truth else op.args[::-1]))
        if left is None or right is None:
            return None
        if op.name in ("eq", "ne"):
            return b.op("or", b.op("lt", left[1], right[0]), b.op("lt", right[1], left[0]))
        return b.op("lt" if (op.name == "lt") == truth else "le", left[1], right[0])

    def span(self, value: Value, depth: int = 0) -> Span | None:
        if not value.type.is_integer or depth > _MOST_DEPTH:
            return None
        if value not in self._spans:
            self._spans[value] = self._bound(value, depth + 1)
        return self._spans[value]

    def _bound(self, value: Value, depth: int) -> Span | None:
        b = self.b
        if (known := self.fixed(value)) is not None:
            return self._within((b.cast(known, i64),) * 2, u64 if value.type is u64 else i64)
        if (count := self._counts.get(value)) is not None:
            trips = None if count is UNBOUNDED else self.span(count, depth)
            return trips and (const(i64, 0), b.op("sub", trips[1], 1))
        if (op := value.op) is None or not is_pure(op):
            return None
        if op.name == "position":
            return self._position(op)
        spans = [self.span(arg, depth) for arg in op.args if arg.type is not BOOL]
        known_spans = [span for span in spans if span]
        if not spans or len(known_spans) < len(spans):
            return None
        found = self._apply(op, known_spans[0], known_spans[-1])
        return found and self._within(found, value.type)

    def _apply(self, op: Op, x: Span, y: Span) -> Span | None:
        b, name = self.b, op.name
        number = integer(y[0]) if y[0] is y[1] else None
        if name in ("add", "sub", "neg"):
            self._limit(x, _SAFE_BITS)
            self._limit(y, _SAFE_BITS)
        match name:
            case "cast":
                return x
            case "add" | "min" | "max":
                return b.op(name, x[0], y[0]), b.op(name, x[1], y[1])
            case "sub":
                return b.op(name, x[0], y[1]), b.op(name, x[1], y[0])
            case "neg":
                return b.op(name, x[1]), b.op(name, x[0])
            case "select":
                return b.op("min", x[0], y[0]), b.op("max", x[1], y[1])
            case "mul":
                return self._product(x, y, number)
            case "shl" if number is not None and 0 <= number < min(op.result.type.bits, 32):
                return self._product(x, y, 1 << number)
            case "shr" if number is not None and 0 <= number < op.result.type.bits:
                return b.op(name, x[0], number), b.op(name, x[1], number)
            case "floordiv" if y[0] is y[1]:
                self.needs.append(b.op("lt", 0, y[0]))
                return b.op(name, x[0], y[0]), b.op(name, x[1], y[0])
            case "mod" | "and" if y[0] is y[1]:
                self.needs.append(b.op("lt" if name == "mod" else "le", 0, y[0]))
                most = b.op("sub", y[0], int(name == "mod"))
                reduced = b.op("select", b.op("le", 0, x[0]), b.op("min", x[1], most), most)
                return const(i64, 0), reduced
        return None

    def _product(self, x: Span, y: Span, factor: int | None) -> Span:
        b = self.b
        if factor is not None:
            self._limit(x, max(_SAFE_BITS - factor.bit_length(), 0))
            low, high = (b.op("mul", end, factor) for end in (x if factor >= 0 else x[::-1]))
            return low, high
        self._limit(x, _SAFE_BITS // 2)
        self._limit(y, _SAFE_BITS // 2)
        corners = list(dict.fromkeys(b.op("mul", p, q) for p in x for q in y))
        low, high = (functools.reduce(functools.partial(b.op, n), corners) for n in ("min", "max"))
        return low, high

    def _limit(self, span: Span, bits: int) -> None:
        self.needs += [self.b.op("le", -(1 << bits), span[0]), self.b.op("lt", span[1], 1 << bits)]

    def _within(self, span: Span, dtype: DType) -> Span:
        if dtype.min > i64.min:
            self.needs.append(self.b.op("le", dtype.min, span[0]))
        if dtype.max < i64.max:
            self.needs.append(self.b.op("le", span[1], dtype.max))
        return span


def _steady_loads(ops: Sequence[Op], path: _Path) -> Iterator[tuple[Op, _Path]]:
    for op in ops:
        if op.name == "load" and op.buffer.invariant and len(op.results) == 1:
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
