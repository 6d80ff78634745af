"""Writes LLVM IR as text: types, constants, blocks, and arithmetic on scalars or vectors."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.types import BOOL, DType, f16, f32

_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}  # other floats are held as bits
_INSTRUCTIONS = {"add", "sub", "mul", "div", "and", "or", "xor"}
_FLOAT_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "fma", "copysign")
}
_INTEGER_OPS = frozenset(
    ["add", "sub", "mul", "neg", "abs", "min", "max", "and", "or", "xor", "not", "shl", "shr", "eq"]
    + ["ne", "lt", "le", "count_ones", "leading_zeros", "trailing_zeros", "reverse_bits"]
    + ["saturating_add", "saturating_sub"]
)
_FLOAT_OPS = frozenset(
    ["add", "sub", "mul", "div", "neg", "eq", "ne", "lt", "le", "truncate", *_FLOAT_INTRINSICS]
)
_ANY_TYPE = frozenset(
    ["select", "bitcast", "opaque", "param", "register", "load", "store", "barrier", "fence"]
)


def is_legal_arithmetic(op: Op, converts_f16: bool) -> bool:
    """Whether every LLVM target that we use can take the operation without a library call."""
    if op.name in _ANY_TYPE:
        return True
    source, result = (
        op.args[-1].type if op.args else BOOL,
        op.results[0].type if op.results else BOOL,
    )
    if op.name == "cast":
        if any(t.is_float and t.bits < 32 for t in (source, result)):
            return converts_f16 and {source, result} == {f16, f32}
        return result.is_float or not source.is_float
    if source.is_float:
        return source.bits > 16 and op.name in _FLOAT_OPS
    return op.name in _INTEGER_OPS or (op.name in ("floordiv", "mod") and not source.is_signed)


def type_text(dtype: DType, lanes: int = 0) -> str:
    scalar = _FLOATS.get(dtype.name) or f"i{dtype.bits}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


def suffix(dtype: DType, lanes: int = 0) -> str:
    """The type as it appears in an intrinsic's name, such as `v8f32`."""
    scalar = f"{'f' if dtype.name in _FLOATS else 'i'}{dtype.bits}"
    return f"v{lanes}{scalar}" if lanes else scalar


def number_text(dtype: DType, number: float, lanes: int = 0) -> str:
    if lanes:
        return f"splat ({type_text(dtype)} {number_text(dtype, number)})"
    if dtype is BOOL:
        return "true" if number else "false"
    if not dtype.is_float:
        return str(number)
    if dtype.bits < 32:
        bits = int(dtype(number).view(f"u{dtype.itemsize}"))
        return f"0xH{bits:04X}" if dtype is f16 else str(bits)
    return "0x" + struct.pack(">d", number).hex().upper()


def constant_text(value: Value, lanes: int = 0) -> str:
    return number_text(value.type, value.value if isinstance(value, Const) else 0, lanes)


def _literal(operand: str) -> int:
    """The value of an integer constant that is not negative, or of a vector of them. Else -1."""
    digits = operand.rpartition(" ")[2].rstrip(")")
    return int(digits) if digits.isdecimal() else -1


class Writer:
    """The text of one function, and of what it declares."""

    result_attributes = ""  # of each call's integer

    def __init__(self) -> None:
        self.globals: dict[str, None] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.block = ""  # the label of the one being written
        self._numbers = itertools.count()

    def name(self, prefix: str = "%v") -> str:
        """A new name for a value, or with another prefix for a block or a global."""
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Appends an instruction that has no result."""
        self.lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Appends an instruction, and gives the name of its result."""
        self.lines.append(f"{(name := self.name())} = {instruction}")
        return name

    def variable(self, text: str, align: int = 0) -> str:
        """Memory that LLVM turns into registers and phis."""
        self.entry.append(
            f"{(name := self.name())} = alloca {text}" + f", align {align}" * bool(align)
        )
        return name

    def call(self, result: str, function: str, *args: tuple[str, str]) -> str:
        kinds = ", ".join(kind.split(" align")[0] for kind, _ in args)
        self.globals[f"declare {result} @{function}({kinds})"] = None
        attributes = self.result_attributes * (result in ("i32", "i64"))
        call = f"call {attributes}{result} @{function}({', '.join(map(' '.join, args))})"
        if result != "void":
            return self.let(call)
        self.do(call)
        return ""

    def place(self, label: str) -> None:
        """Starts the block with this label."""
        self.block = label
        self.do(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def leave_unless(self, condition: str, label: str, rare: bool = False) -> None:
        """Jumps to `label` if the condition is false, and else goes on in a new block."""
        onward = self.name("b")
        self.do(f"br i1 {condition}, label %{onward}, label %{label}" + ", !prof !1" * rare)
        self.place(onward)

    @contextmanager
    def when(self, condition: str, rare: bool = False) -> Iterator[None]:
        if condition == "true":
            yield
            return
        self.leave_unless(condition, end := self.name("b"), rare)
        yield
        self.jump(end)
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """A loop. It gives the label by which to leave it."""
        head, end = self.name("b"), self.name("b")
        self.jump(head)
        self.place(head)
        yield end
        self.loop_back(head)
        self.place(end)

    def loop_back(self, head: str) -> None:
        self.jump(head)

    @contextmanager
    def counting(self, kind: str, start: str, stop: str | None) -> Iterator[tuple[str, str]]:
        """A loop. It gives its counter, and the label by which to leave it."""
        counter = self.variable(kind)
        self.do(f"store {kind} {start}, ptr {counter}")
        with self.forever() as end:
            now = self.let(f"load {kind}, ptr {counter}")
            if stop is not None:
                self.leave_unless(self.let(f"icmp slt {kind} {now}, {stop}"), end)
            yield now, end
            self.do(f"store {kind} {self.let(f'add nsw nuw {kind} {now}, 1')}, ptr {counter}")

    def module(self, header: str, rest: str = "") -> str:
        body = "\n".join([*self.entry, *self.lines])
        metadata = '!0 = !{}\n!1 = !{!"branch_weights", i32 1, i32 2000}\n'
        return "\n".join([*self.globals, f"{header} {{\n{body}\nret void\n}}", rest, metadata])

    def arithmetic(
        self, name: str, source: DType, result: DType, args: Sequence[str], lanes: int = 0
    ) -> str:
        """A pure operation. `source` is the type of its last operand."""
        kind, a, b = type_text(source, lanes), args[0], args[-1]
        sign = "s" if source.is_signed else "u"

        def intrinsic(function: str, *flags: str) -> str:
            operands = [(kind, arg) for arg in args] + [("i1", flag) for flag in flags]
            return self.call(kind, f"llvm.{function}.{suffix(source, lanes)}", *operands)

        def number(value: int) -> str:
            return number_text(source, value, lanes)

        if name in _INSTRUCTIONS:
            return self.let(f"{'f' * source.is_float}{name} {kind} {a}, {b}")
        if name in _FLOAT_INTRINSICS and source.is_float:
            return intrinsic(_FLOAT_INTRINSICS[name])
        match name:
            case "opaque":
                return a
            case "neg":
                return self.let(
                    f"fneg {kind} {a}" if source.is_float else f"sub {kind} {number(0)}, {a}"
                )
            case "not":
                return self.let(f"xor {kind} {a}, {number(-1)}")
            case "shl" | "shr":
                count = b
                if not 0 <= _literal(b) < source.bits:
                    count = self.let(f"and {kind} {b}, {number(source.bits - 1)}")
                shift = "shl" if name == "shl" else "ashr" if source.is_signed else "lshr"
                return self.let(f"{shift} {kind} {a}, {count}")
            case "floordiv" | "mod":
                divide = f"{'urem' if name == 'mod' else 'udiv'} {kind} {a}"
                if _literal(b) > 0:
                    return self.let(f"{divide}, {b}")
                zero = self.arithmetic("eq", source, BOOL, [b, number(0)], lanes)
                divisor = self.arithmetic("select", source, source, [zero, number(1), b], lanes)
                value = self.let(f"{divide}, {divisor}")
                return self.arithmetic("select", source, source, [zero, number(0), value], lanes)
            case "eq" | "ne" | "lt" | "le":
                if source.is_float:
                    return self.let(f"fcmp {'u' if name == 'ne' else 'o'}{name} {kind} {a}, {b}")
                return self.let(f"icmp {sign * (name[0] == 'l')}{name} {kind} {a}, {b}")
            case "select":
                return self.let(
                    f"select {type_text(BOOL, lanes)} {a}, {kind} {args[1]}, {kind} {b}"
                )
            case "cast" | "truncate" | "bitcast":
                return self._convert(name, source, result, a, lanes)
            case "min" | "max":
                return intrinsic(sign + name)
            case "saturating_add" | "saturating_sub":
                return intrinsic(f"{sign}{name[-3:]}.sat")
            case "count_ones" | "reverse_bits":
                return intrinsic("ctpop" if name == "count_ones" else "bitreverse")
        return intrinsic(
            {"abs": "abs", "leading_zeros": "ctlz", "trailing_zeros": "cttz"}[name], "false"
        )

    def _convert(self, name: str, source: DType, result: DType, value: str, lanes: int) -> str:
        before, after = type_text(source, lanes), type_text(result, lanes)
        if before == after:
            return value
        if name == "truncate":
            converted = self.let(
                f"fpto{'s' if result.is_signed else 'u'}i {before} {value} to {after}"
            )
            return self.let(f"freeze {after} {converted}")
        if name == "bitcast":
            how = name
        elif result.is_float and not source.is_float:
            how = "sitofp" if source.is_signed else "uitofp"
        elif result.bits < source.bits:
            how = "fptrunc" if source.is_float else "trunc"
        else:
            how = "fpext" if source.is_float else "sext" if source.is_signed else "zext"
        return self.let(f"{how} {before} {value} to {after}")

    def shuffle(self, dtype: DType, lanes: int, a: str, b: str, picks: Sequence[int]) -> str:
        kind, order = type_text(dtype, lanes), ", ".join(f"i32 {pick}" for pick in picks)
        return self.let(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{order}>")
