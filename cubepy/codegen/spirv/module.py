"""A SPIR-V module under construction, and its two forms: words and assembly text."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Hashable
from typing import NamedTuple

from cubepy.codegen.spirv.grammar import ENUMS, OPCODES
from cubepy.ir.types import BOOL, DType

_SECTIONS = (
    "capabilities",
    "extensions",
    "imports",
    "header",
    "names",
    "decorations",
    "globals",
    "code",
)


class Id(int):
    pass


class Text(str):
    """A string literal. A plain `str` operand is the name of an enumerant."""


class Number(NamedTuple):
    """A constant's value, which takes as many words as its type."""

    type: DType
    value: float


Operand = Id | int | str | Number
Instruction = tuple[str, Id | None, Id | None, tuple[Operand, ...]]  # with its type and result


class Module:
    def __init__(self) -> None:
        self.sections: dict[str, list[Instruction]] = {name: [] for name in _SECTIONS}
        self.minor_version = 3  # Vulkan 1.1's
        self.new_id: Callable[[], Id] = map(Id, itertools.count(1)).__next__
        self._declared: dict[Hashable, Id] = {}

    def append(self, section: str, name: str, *operands: Operand) -> None:
        """Adds an instruction that has no result. A capability or extension is added only once."""
        instruction = name, None, None, operands
        if (
            section not in ("capabilities", "extensions")
            or instruction not in self.sections[section]
        ):
            self.sections[section].append(instruction)

    def define(self, section: str, name: str, kind: Id | None, *operands: Operand) -> Id:
        """Adds an instruction, and gives its result."""
        result = self.new_id()
        self.sections[section].append((name, kind, result, operands))
        return result

    def declare(self, name: str, kind: Id | None, *operands: Operand) -> Id:
        """Gives a type or a constant, which is defined only the first time."""
        if (key := (name, kind, *operands)) not in self._declared:
            self._declared[key] = self.define("globals", name, kind, *operands)
        return self._declared[key]

    def require(self, capability: str) -> None:
        self.append("capabilities", "Capability", capability)

    def requires(self, capability: str) -> bool:
        return ("Capability", None, None, (capability,)) in self.sections["capabilities"]

    def extend(self, extension: str) -> None:
        self.append("extensions", "Extension", Text(extension))

    def decorate(self, target: Id, *decoration: Operand) -> None:
        self.append("decorations", "Decorate", target, *decoration)

    def scalar(self, dtype: DType) -> Id:
        return self._declared.get(dtype) or self._declared.setdefault(dtype, self._scalar(dtype))

    def _scalar(self, dtype: DType) -> Id:
        if dtype is BOOL:
            return self.declare("TypeBool", None)
        if dtype.bits == 64:
            self.require("Float64" if dtype.is_float else "Int64")
        if dtype.is_float:
            return self.declare("TypeFloat", None, dtype.bits)
        return self.declare("TypeInt", None, dtype.bits, int(dtype.is_signed))

    def vector(self, dtype: DType, length: int) -> Id:
        return (
            self.declare("TypeVector", None, self.scalar(dtype), length)
            if length > 1
            else self.scalar(dtype)
        )

    def pointer(self, storage: str, kind: Id) -> Id:
        return self.declare("TypePointer", None, storage, kind)

    def constant(self, dtype: DType, value: float) -> Id:
        kind = self.scalar(dtype)
        if dtype is BOOL:
            return self.declare("ConstantTrue" if value else "ConstantFalse", kind)
        if (
            key := (kind, dtype(value).tobytes() if dtype.is_float else value)
        ) not in self._declared:
            self._declared[key] = self.define("globals", "Constant", kind, Number(dtype, value))
        return self._declared[key]

    def interface(self) -> list[Id]:
        """The variables that an entry point lists: its inputs, and from version 1.4 all."""
        return [
            result
            for name, _, result, operands in self.sections["globals"]
            if result and name == "Variable" and (operands[0] == "Input" or self.minor_version > 3)
        ]

    def _instructions(self) -> list[Instruction]:
        return [instruction for section in self.sections.values() for instruction in section]

    def binary(self) -> bytes:
        words = [0x07230203, 1 << 16 | self.minor_version << 8, 0, self.new_id(), 0]
        for name, kind, result, operands in self._instructions():
            start = len(words)
            words.append(OPCODES[name])
            if kind:
                words.append(kind)
            if result:
                words.append(result)
            for operand in operands:
                if isinstance(operand, int):
                    words.append(operand)
                else:
                    words += _words(operand)
            words[start] |= len(words) - start << 16
        return struct.pack(f"<{len(words)}I", *words)

    def text(self) -> str:
        lines = ["; SPIR-V", f"; Version: 1.{self.minor_version}"]
        for name, kind, result, operands in self._instructions():
            shown = [_shown(part) for part in (kind, *operands) if part is not None]
            lines.append(" ".join([f"{f'%{result} =' if result else '':>8} Op{name}", *shown]))
        return "\n".join(lines) + "\n"


def _words(operand: Number | str) -> tuple[int, ...]:
    if isinstance(operand, Number):
        data = operand.type(operand.value).tobytes()
    elif isinstance(operand, Text):
        data = operand.encode() + bytes(4 - len(operand.encode()) % 4)
    else:
        return (ENUMS[operand],)
    return struct.unpack(f"<{len(data) // 4}I", data)


def _shown(operand: Operand) -> str:
    if isinstance(operand, Number):
        return _float_text(operand) if operand.type.is_float else str(operand.value)
    if isinstance(operand, Text):
        return '"' + operand.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"%{operand}" if isinstance(operand, Id) else str(operand).removesuffix("Capability")


def _float_text(number: Number) -> str:
    """SPIR-V's assembly writes an infinity or a NaN with the exponent after the greatest."""
    value, beyond = float(number.value), 128 if number.type.bits == 32 else 1024
    if math.isfinite(value):
        return value.hex()
    return f"{'-' * (math.copysign(1, value) < 0)}0x1{'.8' * math.isnan(value)}p+{beyond}"
