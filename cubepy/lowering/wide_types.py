"""Computes with the 64-bit types that a device lacks: an f64 as its bits, an integer as two u32s.

    c: f64 = add a, b       ->      c: u64 = the library's soft_add, inlined, of a and b
    c: u64 = xor a, b       ->      c_low: u32 = xor a_low, b_low;  c_high: u32 = xor a_high, b_high

This covers arithmetic, arguments and all memory but tensors. Any other operation keeps its 64-bit
type, and the back end then refuses it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from cubepy.ir import formulas
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import UNBOUNDED, Buffer, Const, Function, Op, Region, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import DType, f64, i32, i64, u32, u64
from cubepy.transforms.dead_code import remove_dead_code

# The routine for an operation's name, operand types and result type, legal for the back end.
Library = Callable[[str, tuple[DType, ...], DType], Function | None]
Words = tuple[Value, ...]  # what stands for one value


def emulate_wide_types(function: Function, target: Target, library: Library) -> Function:
    for feature, splitter in (("f64", _Doubles), ("i64", _Longs)):
        if not target.has(feature):
            if any(splitter.splits(x.type) for op in function.walk() for x in op.results):
                function = remove_dead_code(splitter(target, library).run(function))
    return function


class _Splitter:
    """Copies a function, with each value of some types held as words of another."""

    word: DType
    count: int

    def __init__(self, target: Target, library: Library) -> None:
        self.b, self.target, self.library = Builder(), target, library
        self.values: dict[Value, Words] = {}
        self.buffers: dict[Buffer, Buffer] = {}
        self.in_routine = False

    @staticmethod
    def splits(dtype: DType) -> bool:
        raise NotImplementedError

    def split(self, value: Value) -> Words:
        raise NotImplementedError

    def joined(self, words: Words, dtype: DType) -> Value:
        raise NotImplementedError

    def param(self, op: Op) -> Words:
        raise NotImplementedError

    def compute(self, op: Op, args: list[Words]) -> Words | None:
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
        if any(self.splits(x.type) for x in (*op.args, *op.results)):
            if op.name == "select":
                pairs = zip(args[1], args[2], strict=True)
                return [tuple(self.b.op("select", *args[0], x, y) for x, y in pairs)]
            if op.name == "opaque":
                return args
            if op.name == "param":
                if op.attrs["slot"].kind in ("scalar", "derived") and not self.target.has("export"):
                    return [self.param(op)]
            elif op.name in ("load", "store") and op.buffer.space != "global":
                if not self.splits(op.args[0].type):
                    return self._access(op, args)
            elif is_pure(op) and op.args and (words := self.compute(op, args)):
                return [words]
        whole = [self._whole(words, x.type) for words, x in zip(args, op.args, strict=True)]
        return [self.split(x) if self.splits(x.type) else (x,) for x in self.b.copy(op, whole)]

    def _whole(self, words: Words, dtype: DType) -> Value:
        return self.joined(words, dtype) if self.splits(dtype) else words[0]

    def _access(self, op: Op, args: list[Words]) -> list[Words]:
        (index,), (mask,), *items = args
        b, buffer = self.b, self._of_words(op.buffer)
        first = b.op("mul", index, self.count)
        places = [b.op("add", first, n) for n in range(self.count * len(op.moved))]
        if op.name == "load":
            return self._grouped(op.results, [b.load(buffer, self.word, at, mask) for at in places])
        for at, word in zip(places, itertools.chain(*items), strict=True):
            b.store(buffer, at, word, mask)
        return []

    def _of_words(self, buffer: Buffer) -> Buffer:
        if not (isinstance(buffer.item, DType) and self.splits(buffer.item)):
            return buffer
        if buffer not in self.buffers:
            size = buffer.size and buffer.size * self.count
            contents = None if buffer.contents is None else buffer.contents.view(self.word.dtype)
            self.buffers[buffer] = dataclasses.replace(
                buffer, item=self.word, size=size, contents=contents
            )
        return self.buffers[buffer]

    def _grouped(self, like: Sequence[Value], words: Sequence[Value]) -> list[Words]:
        rest = iter(words)
        counts = (self.count if self.splits(x.type) else 1 for x in like)
        return [tuple(next(rest) for _ in range(count)) for count in counts]

    def _structure(self, op: Op, args: list[Words]) -> list[Value]:
        def flat(values: Sequence[Words]) -> list[Value]:
            return [word for words in values for word in words]

        if op.name == "if":
            then, otherwise = (lambda arm=arm: flat(self._region(arm, [])) for arm in op.regions)
            return self.b.if_(args[0][0], then, otherwise, **op.attrs)
        (body,), count = op.regions, op.args[0]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            first = self.split(number) if self.splits(number.type) else (number,)
            return flat(self._region(body, [first, *self._grouped(op.results, carried)]))

        count = count if count is UNBOUNDED else self._whole(args[0], count.type)
        return self.b.loop(count, flat(args[1:]), trip, **op.attrs)


class _Doubles(_Splitter):
    word, count = u64, 1

    @staticmethod
    def splits(dtype: DType) -> bool:
        return dtype is f64

    def split(self, value: Value) -> Words:
        return (self.b.op("bitcast", value, type=u64),)

    def joined(self, words: Words, dtype: DType) -> Value:
        return self.b.emit("bitcast", words, [f64])[0]

    def param(self, op: Op) -> Words:
        return (self.b.param(formulas.extended(op.attrs["slot"], u64, ("bitcast", u64, 1))),)

    def compute(self, op: Op, args: list[Words]) -> Words:
        name, result = op.name, u64 if op.result.type is f64 else op.result.type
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

    def split(self, value: Value) -> Words:
        return self.b.cast(value, u32), self.b.cast(self.b.op("shr", value, 32), u32)

    def joined(self, words: Words, dtype: DType) -> Value:
        low, high = (self.b.cast(word, dtype) for word in words)
        return self.b.op("or", low, self.b.op("shl", high, 32))

    def param(self, op: Op) -> Words:
        slot, dtype = op.attrs["slot"], op.result.type
        shifted = ("constant", dtype, "32"), ("shr", dtype, 2, 1)
        halves = (formulas.extended(slot, u32, *steps, ("cast", u32, 1)) for steps in ((), shifted))
        return tuple(map(self.b.param, halves))

    def compute(self, op: Op, args: list[Words]) -> Words | None:
        b, name, source, result = self.b, op.name, op.args[-1].type, op.result.type
        zero = (const(u32, 0),) * 2
        x, y = args[0], args[-1]
        match name:
            case "cast" | "truncate" if source.is_float or result.is_float:
                return self.inline(f"soft_{name}", [source], result, args)
            case "floordiv" | "mod":
                return self.inline(f"soft_{name}", [source] * 2, result, args)
            case "cast" | "bitcast":
                return self._cast(x, source, result)
            case "and" | "or" | "xor" | "not":
                return tuple(b.op(name, *words) for words in zip(*args, strict=True))
            case "add":
                low = b.op("add", x[0], y[0])
                return low, b.op("add", b.op("add", x[1], y[1]), b.cast(b.op("lt", low, x[0]), u32))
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
        return None

    def _cast(self, x: Words, source: DType, result: DType) -> Words:
        if self.splits(source):
            return x if self.splits(result) else (self.b.cast(x[0], result),)
        low = self.b.cast(x[0], u32)
        return low, self._sign(low) if source.is_signed else const(u32, 0)

    def _sign(self, word: Value) -> Value:
        return self.b.op("neg", self.b.op("shr", word, 31))

    def _select(self, condition: Value, x: Words, y: Words) -> Words:
        return tuple(self.b.op("select", condition, *words) for words in zip(x, y, strict=True))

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
