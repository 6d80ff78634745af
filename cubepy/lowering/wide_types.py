"""Computes with the 64-bit types that a device lacks: an f64 as its bits, an integer as two u32s.

    c: f64 = add a, b       ->      c: u64 = the library's soft_add, inlined, of a and b
    c: u64 = xor a, b       ->      c_low: u32 = xor a_low, b_low;  c_high: u32 = xor a_high, b_high

It runs after the other passes that can make 64-bit values, and leaves none behind. So positions,
checks, schedules and routines are the same on every device. `narrow_integers` has already moved to
32 bits whatever fits there.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from cubepy.errors import FeatureNotSupported
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, UNBOUNDED, Const, Function, Op, Region, Value, const
from cubepy.ir.target import Target
from cubepy.ir.types import DType, f64, i32, i64, u32, u64
from cubepy.lowering.legalize import refusal
from cubepy.transforms.dead_code import remove_dead_code

# The routine for an operation's name, operand types and result type, legal for the back end.
Library = Callable[[str, tuple[DType, ...], DType], Function | None]
Words = tuple[Value, ...]  # what stands for one value


def refuse_f64_tensors(function: Function, target: Target) -> None:
    """Emulating a whole kernel would be very slow, and f64 is often only NumPy's default."""
    if target.has("f64"):
        return
    for op in function.walk():
        if "buffer" in op.attrs and op.buffer.argument is not None and op.moved[0].type is f64:
            where = f"\n{op.location.traceback()}" if op.location else ""
            raise FeatureNotSupported(
                f"this device does not support f64, and `{op.buffer.name}` holds float64, which is "
                'NumPy\'s default: use .astype(np.float32), or cubepy.client("cpu")' + where,
                "f64",
            )


def emulate_wide_types(function: Function, target: Target, library: Library) -> Function:
    if not target.computes_f64 and _has_values(function, _Doubles):
        function = remove_dead_code(_Doubles(library).run(function))
    keeps_i64 = target.has("i64") and (not target.has("avoids_i64") or _needs_i64(function))
    if not keeps_i64 and _has_values(function, _Longs):
        function = remove_dead_code(_Longs(library).run(function))
    return function


def _has_values(function: Function, splitter: type[_Splitter]) -> bool:
    values = (x for op in function.walk() for x in (*op.args, *op.results) if x is not UNBOUNDED)
    return any(splitter.splits(value.type) for value in values)


def _needs_i64(function: Function) -> bool:
    has_wide_atomic = any(
        op.name == "atomic" and op.result.type.bits == 64 for op in function.walk()
    )
    return has_wide_atomic or _has_values(function, _Doubles)


class _Splitter:
    """Copies a function, with each value of some types held as words of another."""

    word: DType
    count: int

    def __init__(self, library: Library) -> None:
        self.b, self.library = Builder(), library
        self.values: dict[Value, Words] = {}
        self.in_routine = False

    @staticmethod
    def splits(dtype: DType) -> bool:
        raise NotImplementedError

    def compute(self, op: Op, args: list[Words]) -> Words:
        """For an operation that does not merely move values."""
        raise NotImplementedError

    def run(self, function: Function) -> Function:
        self._region(function.body, [])
        return dataclasses.replace(function, body=self.b.region)

    def inline(self, name: str, types: Sequence[DType], result: DType, args: list[Words]) -> Words:
        routine = self.library(name, tuple(types), result)
        assert routine, name
        outer, self.in_routine = self.in_routine, True
        (words,) = self._region(routine.body, args)
        self.in_routine = outer
        return words

    def _get(self, value: Value) -> Words:
        if value.id:
            return self.values[value]
        if not self.splits(value.type):
            return (value,)
        number = value.value if isinstance(value, Const) else 0
        words = np.array([number], value.type.dtype).view(self.word.dtype)
        return tuple(const(self.word, int(word)) for word in words)

    def _region(self, region: Region, params: Sequence[Words]) -> list[Words]:
        self.values.update(zip(region.params, params, strict=True))
        for op in region.ops:
            if not self.in_routine:  # whose operations take the place of what it stands in for
                self.b.location = op.location or self.b.location
            self.values.update(zip(op.results, self._visit(op), strict=True))
        return list(map(self._get, region.yields))

    def _visit(self, op: Op) -> Sequence[Words]:
        args = list(map(self._get, op.args))
        if op.regions:
            return self._grouped(op.results, self._structure(op, args))
        if not any(self.splits(x.type) for x in (*op.args, *op.results)):
            return [(x,) for x in self.b.copy(op, _flat(args))]
        if op.name == "select":
            return [self._select(args[0][0], *args[1:])]
        if op.name == "opaque":
            return args
        if op.name in ("load", "store"):
            return self._grouped(op.results, self._access(op, args))
        return [self.compute(op, args)]

    def _select(self, condition: Value, x: Words, y: Words) -> Words:
        return tuple(self.b.op("select", condition, *words) for words in zip(x, y, strict=True))

    def _access(self, op: Op, args: list[Words]) -> list[Value]:
        """A back end with no pointers takes the type of a buffer's items from its accesses."""
        (index,), (mask,), *items = args
        is_whole_item = self.count > len(op.moved) and op.buffer.space in ("global", "shared")
        attrs = op.attrs | ({"aligned": True} if is_whole_item else {})
        operands = [self.b.op("mul", index, self.count), mask, *_flat(items)]
        return self.b.emit(op.name, operands, [self.word] * self.count * len(op.results), **attrs)

    def _grouped(self, like: Sequence[Value], words: Sequence[Value]) -> list[Words]:
        rest = iter(words)
        counts = (self.count if self.splits(x.type) else 1 for x in like)
        return [tuple(next(rest) for _ in range(count)) for count in counts]

    def _structure(self, op: Op, args: list[Words]) -> list[Value]:
        if op.name == "if":
            then, otherwise = (lambda arm=arm: _flat(self._region(arm, [])) for arm in op.regions)
            return self.b.if_(args[0][0], then, otherwise, **op.attrs)
        return self._loop(op, args[0], _flat(args[1:]))

    def _loop(self, op: Op, count: Words, initial: list[Value]) -> list[Value]:
        return self.b.loop(
            count[0], initial, lambda number, rest: self._trip(op, (number,), rest), **op.attrs
        )

    def _trip(self, op: Op, number: Words, carried: list[Value]) -> list[Value]:
        return _flat(self._region(op.regions[0], [number, *self._grouped(op.results, carried)]))


def _flat(values: Sequence[Words]) -> list[Value]:
    return [word for words in values for word in words]


class _Doubles(_Splitter):
    word, count = u64, 1

    @staticmethod
    def splits(dtype: DType) -> bool:
        return dtype is f64

    def compute(self, op: Op, args: list[Words]) -> Words:
        name, result = op.name, u64 if op.result.type is f64 else op.result.type
        if name == "param":
            return (self.b.op("param", type=u64, **op.attrs),)
        if name == "bitcast":
            return (self.b.cast(args[0][0], result),)
        if name == "cast":
            name = "from" if op.result.type is f64 else "to_f32"
        return self.inline(f"soft_{name}", [words[0].type for words in args], result, args)


class _Longs(_Splitter):
    """The low word comes first."""

    word, count = u32, 2

    @staticmethod
    def splits(dtype: DType) -> bool:
        return dtype in (i64, u64)

    def _loop(self, op: Op, count: Words, initial: list[Value]) -> list[Value]:
        """A loop with a 64-bit count becomes a `while` that carries its trip number."""
        if len(count) == 1:
            return super()._loop(op, count, initial)
        b, zero, one = self.b, self._get(const(i64, 0)), self._get(const(i64, 1))

        def remains(number: Words) -> Value:
            return TRUE if op.args[0] is UNBOUNDED else self._less(number, count, i64)

        def trip(_: Value, carried: list[Value]) -> list[Value]:
            go_on, *later = self._trip(op, tuple(carried[:2]), carried[2:])
            following = self._sum(tuple(carried[:2]), one)
            return [b.op("and", go_on, remains(following)), *following, *later]

        return b.if_(
            remains(zero), lambda: b.loop(UNBOUNDED, [*zero, *initial], trip)[2:], lambda: initial
        )

    def compute(self, op: Op, args: list[Words]) -> Words:
        b, name, result = self.b, op.name, op.result.type
        if name == "param":
            return tuple(b.op(name, type=u32, slot=op.attrs["slot"], word=n) for n in (0, 1))
        if name == "plane_ballot":
            return tuple(b.emit(name, args[0], [u32], word=n)[0] for n in (0, 1))
        source = op.args[-1].type
        zero = (const(u32, 0),) * 2
        x, y = args[0], args[-1]
        match name:
            case "cast" | "truncate" if source.is_float or result.is_float:
                return self.inline(f"soft_{name}", [source], result, args)
            case "floordiv" | "mod":
                return self.inline(name, [source] * 2, result, args)
            case "cast" | "bitcast":
                return self._cast(x, source, result)
            case "and" | "or" | "xor" | "not":
                return tuple(b.op(name, *words) for words in zip(*args, strict=True))
            case "add":
                return self._sum(x, y)
            case "sub" | "neg":
                return self._difference(x if name == "sub" else zero, y)
            case "abs":
                return self._select(self._less(x, zero, source), self._difference(zero, x), x)
            case "mul":
                across = b.op("add", b.op("mul", x[0], y[1]), b.op("mul", x[1], y[0]))
                (carry,) = self.inline("mul_hi", [u32, u32], u32, [x[:1], y[:1]])
                return b.op("mul", x[0], y[0]), b.op("add", carry, across)
            case "eq" | "ne":
                same = b.all([b.op("eq", *words) for words in zip(x, y, strict=True)])
                return (same if name == "eq" else b.op("not", same),)
            case "lt":
                return (self._less(x, y, source),)
            case "le":
                return (b.op("not", self._less(y, x, source)),)
            case "min" | "max":
                return self._select(self._less(x, y, source), *(args if name == "min" else (y, x)))
            case "shl" | "shr":
                return self._shift(name, x, y[0], source)
        raise refusal(f"{name} on {source}", op, "i64")

    def _cast(self, x: Words, source: DType, result: DType) -> Words:
        if self.splits(source):
            return x if self.splits(result) else (self.b.cast(x[0], result),)
        low = self.b.cast(x[0], u32)
        return low, self._sign(low) if source.is_signed else const(u32, 0)

    def _sign(self, word: Value) -> Value:
        return self.b.op("neg", self.b.op("shr", word, 31))

    def _sum(self, x: Words, y: Words) -> Words:
        b = self.b
        low = b.op("add", x[0], y[0])
        return low, b.op("add", b.op("add", x[1], y[1]), b.cast(b.op("lt", low, x[0]), u32))

    def _difference(self, x: Words, y: Words) -> Words:
        b = self.b
        borrow = b.cast(b.op("lt", x[0], y[0]), u32)
        return b.op("sub", x[0], y[0]), b.op("sub", b.op("sub", x[1], y[1]), borrow)

    def _less(self, x: Words, y: Words, dtype: DType) -> Value:
        b = self.b
        highs = [b.cast(words[1], i32 if dtype.is_signed else u32) for words in (x, y)]
        return b.op("select", b.op("eq", *highs), b.op("lt", x[0], y[0]), b.op("lt", *highs))

    def _shift(self, name: str, x: Words, count: Value, dtype: DType) -> Words:
        b, fills_sign = self.b, name == "shr" and dtype.is_signed
        source, sink = x if name == "shl" else x[::-1]  # bits move from one word into the other
        back, by = "shr" if name == "shl" else "shl", b.op("and", count, 31)
        moved = b.cast(
            b.op(name, *(b.cast(v, i32 if fills_sign else u32) for v in (source, by))), u32
        )
        crossing = b.op(back, b.op(back, source, 1), b.op("xor", by, 31))
        near = moved, b.op("or", b.op(name, sink, by), crossing)
        far = self._sign(source) if fills_sign else const(u32, 0), moved
        words = self._select(b.op("eq", b.op("and", count, 32), 0), near, far)
        return words if name == "shl" else words[::-1]
