"""Values and arithmetic in WGSL.

WGSL has only `bool`, `i32`, `u32` and `f32`. A narrower integer is held in 32 bits, extended, and a
narrower float as its bit pattern.

A browser evaluates constant expressions when it compiles, and refuses any that overflows or is not
finite. Such a constant is therefore combined with `zero`, a run-time value that is always 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cubepy.ir.folding import integer
from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.types import BOOL, TYPES, DType, f16, f32, i32, u32, unsigned

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "approx_div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"xor": "^", "eq": "==", "lt": "<", "le": "<="}
_ON_FLOATS = {name: name for name in ("abs", "floor", "ceil", "trunc", "fma")} | {"rint": "round"}
_ON_FLOATS |= {f"approx_{name}": name for name in ("exp2", "log2", "sin", "cos", "sqrt")}
_ON_FLOATS |= {"approx_rsqrt": "inverseSqrt"}
_ON_WORDS = {"count_ones": "countOneBits", "reverse_bits": "reverseBits"}
_ON_WORDS |= {"leading_zeros": "countLeadingZeros"}
_LEAST_NORMAL = 2.0**-126
# As in SPIR-V, arithmetic fences have a zero of their own: see "Opaque values" in docs/drivers.md.
ZEROS = ("let zero = cubes.x >> 31u;", "let fence = (cubes.y | cubes.z) >> 24u;")


def is_legal_arithmetic(op: Op) -> bool:
    """For a 64-bit type, whether `lowering.wide_types` can emulate it."""
    name, source, result = op.name, op.args[-1].type, op.result.type
    if name in ("select", "bitcast"):
        return True
    if name == "cast":
        if any(t.is_float and t.bits < 32 for t in (source, result)):
            return source is f16 and result is f32
        if (source, result) == (u32, f32):  # SwiftShader rounds it twice
            return False
        return result.is_float or not source.is_float
    if 1 < source.bits < 32:
        return False
    if name in _ON_WORDS:
        return source is u32
    if name in _OPERATORS or name in ("ne", "neg", "not", "opaque"):
        return True
    if name in ("div", "sqrt"):  # the device's own do not round correctly
        return source.bits == 64
    if source.is_float:
        return name in _ON_FLOATS or name == "truncate"
    divides = name in ("floordiv", "mod") and not source.is_signed
    return divides or name in ("abs", "min", "max", "shl", "shr")


def held_as(dtype: DType) -> DType:
    if dtype.bits == 32 or dtype is BOOL:
        return dtype
    assert dtype.bits < 32, dtype
    return u32 if dtype.is_float else TYPES[f"{dtype.kind}32"]


def same_bits(source: DType, result: DType, text: str) -> str:
    return text if source is result else f"bitcast<{result}>({text})"


def opaque(dtype: DType, text: str, zero: str = "zero") -> str:
    return same_bits(u32, dtype, f"({same_bits(dtype, u32, text)} ^ {zero})")


def literal(dtype: DType, value: float) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.is_float:
        is_plain = _LEAST_NORMAL <= abs(value) < math.inf or str(float(value)) == "0.0"
        if dtype is f32 and is_plain:
            return f"{float(value)!r}f" if value >= 0 else f"({float(value)!r}f)"
        bits = int(np.array(value, dtype.dtype).view(f"u{dtype.itemsize}"))
        return f"bitcast<f32>({bits:#x}u | fence)" if dtype is f32 else f"{bits:#x}u"
    if dtype.is_signed:
        return f"{value}i" if value >= 0 else f"i32({value})"
    return f"{value}u"


class Writer:
    """The base of the WGSL emitter. It appends lines to the entry point's body."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[Value, str] = {}
        self._names = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def _new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def let(self, text: str) -> str:
        self.line(f"let {(name := self._new_name())} = {text};")
        return name

    def variable(self, dtype: DType, first: str = "") -> str:
        first = first or literal(held_as(dtype), 0)
        self.line(f"var {(name := self._new_name())}: {held_as(dtype)} = {first};")
        return name

    def get(self, value: Value) -> str:
        if value.id:
            return self.values[value]
        return literal(value.type, value.value if isinstance(value, Const) else 0)

    def arithmetic(self, op: Op) -> str:
        """An expression for a pure operation."""
        name, source, result = op.name, op.args[-1].type, op.result.type
        args = [self.get(arg) for arg in op.args]
        if name.startswith("opaque"):
            return self._hidden(op, args)
        if source is not BOOL and not any(arg.id for arg in op.args):
            args[-1] = opaque(held_as(source), args[-1])
        a, b = args[0], args[-1]
        if name == "xor" and source is BOOL:
            return f"{a} != {b}"
        if name in _OPERATORS:
            return f"({a} {_OPERATORS[name]} {b})"
        if function := (_ON_FLOATS if source.is_float else _ON_WORDS).get(name):
            return f"{function}({', '.join(args)})"
        zero = literal(held_as(source), 0)
        match name:
            case "select":
                return f"select({args[2]}, {args[1]}, {a})"
            case "ne":  # some compilers make `!=` false for NaN
                return f"!({a} == {b})"
            case "not":
                return f"!{a}" if source is BOOL else f"~{a}"
            case "neg":
                return f"-{a}" if source.is_float else f"{zero} - {a}"
            case "abs":
                # An opaque zero hides the pattern: NVIDIA's driver takes abs(-2^31) for positive.
                return f"select({a}, {opaque(source, zero)} - {a}, {a} < {zero})"
            case "min" | "max":
                return f"{name}({a}, {b})"
            case "shl" | "shr":
                count = integer(op.args[1]) if op.args[0].id else None
                by = f"(u32({b}) & 31u)" if count is None else f"{count & 31}u"
                return f"({a} {'<<' if name == 'shl' else '>>'} {by})"
            case "floordiv" | "mod":
                operator = "%" if name == "mod" else "/"
                if integer(op.args[1]):
                    return f"({a} {operator} {b})"
                return f"select({a} {operator} max({b}, 1u), 0u, {b} == 0u)"
            case "truncate":
                return f"{held_as(result)}({a})"
            case "bitcast" if source.bits == 32:
                return same_bits(source, result, a)
            case "bitcast":
                before, after = (unsigned(t.bits) if t.is_float else t for t in (source, result))
                return _converted(before, after, a)
        assert name == "cast", name
        return _converted(source, result, a)

    def _hidden(self, op: Op, args: Sequence[str]) -> str:
        dtype = op.result.type
        if op.name == "opaque":
            return opaque(dtype, args[0], "fence" if integer(op.args[0]) == 0 else "zero")
        join = _OPERATORS[op.attrs["join"]]
        return same_bits(u32, dtype, f"{same_bits(dtype, u32, args[0])} {join} {args[1]}")


def _converted(source: DType, result: DType, text: str) -> str:
    if source is f16:
        return f"unpack2x16float({text}).x"
    if result is f32:
        return f"f32({text})"
    text = same_bits(held_as(source), held_as(result), text)
    if result.bits == 32 or (result.min <= source.min and source.max <= result.max):
        return text
    if not result.is_signed:
        return f"{text} & {result.max}u"
    spare = f"{32 - result.bits}u"
    return f"({same_bits(u32, i32, f'{same_bits(i32, u32, text)} << {spare}')} >> {spare})"
