"""How a running kernel reports faults and `print` output, and how the host decodes them."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy import errors
from cubepy.errors import CubeError, Location
from cubepy.ir.types import DType

_ERRORS: dict[str, type[CubeError]] = {
    "index": errors.KernelIndexError,
    "division": errors.KernelZeroDivisionError,
    "assert": errors.KernelAssertionError,
    "value": errors.KernelValueError,
    "device": errors.DeviceError,
    "gradient": errors.GradientError,
}


class Fault(NamedTuple):
    """One place where a checked kernel can fail."""

    kind: str
    message: str  # for an index, what was indexed
    location: Location | None
    shown: Print | None = None  # the rest of the message, with the bits of the two numbers in it
    exception: str = ""  # for an "assert" that stands for another built-in exception, its name

    def error(self, kernel: str, first: int, second: int) -> CubeError:
        message = self.message
        if self.kind == "index":
            message = f"index {first} is out of bounds for {message} with length {second}"
        if self.shown:
            pairs = zip((first, second), self.shown.types, strict=False)
            message += self.shown.text(
                np.frombuffer(np.int64(bits).tobytes(), dtype.dtype, 1)[0] for bits, dtype in pairs
            )
        where = f"\n{self.location.traceback()}" if self.location else ""
        cls = errors.kernel_error(self.exception) if self.exception else _ERRORS[self.kind]
        return cls(f"{message}, in kernel {kernel}{where}")

    def __repr__(self) -> str:
        shown = f" {self.shown}" if self.shown else ""
        return f"{self.exception or self.kind} {self.message!r}{shown}"


class Field(NamedTuple):
    """How `print` shows one run-time number: as in `f"{value!conversion:spec}"`."""

    spec: str = ""
    conversion: str = ""
    weak: bool = False  # an `int` or a `float`, which shows as Python's own

    def show(self, value: Any) -> str:
        if self.weak and isinstance(value, np.generic):
            as_python = complex if value.dtype.kind == "c" else float
            value = int(value) if value.dtype.kind == "i" else as_python(str(value))
        if self.conversion:
            value = {"r": repr, "s": str, "a": ascii}[self.conversion](value)
        return format(value, self.spec) if self.spec else str(value)


# It shows nothing itself. The next field is the imaginary part, and shows the whole number.
REAL_PART = Field(conversion="real")
# An array is the length of each axis, then the items to show and any padding.
AXIS, ITEM = Field(conversion="axis"), Field(conversion="item")
PRINTED_ITEMS = 64


class StatusWord(enum.IntEnum):
    """The u32s of a status buffer. It starts as zeros, and the first unit to fault fills it."""

    CLAIM = 0
    FAULT = 1  # which of the kernel's faults, from 1
    PROGRAM = 2
    FIRST = 4  # two i64s, low word first
    SECOND = 6


STATUS_WORDS = 8
LOG_WORDS = 1 << 20


class Print(NamedTuple):
    """One `print` in a kernel."""

    parts: tuple[str | Field, ...]
    types: tuple[DType, ...]  # of the fields

    def text(self, values: Iterable[Any]) -> str:
        numbers, real, texts = iter(values), None, []
        shape: list[int] = []
        items: list[Any] = []
        for part in (*self.parts, ""):
            if shape and part != ITEM and (items if part == AXIS else part != REAL_PART):
                texts.append(_array_text(shape, items))
                shape, items = [], []
            if isinstance(part, str):
                texts.append(part)
                continue
            value = next(numbers)
            if real is not None:
                value, real = np.result_type(real, np.complex64).type(real, value), None
            if part == REAL_PART:
                real = value
            elif part == AXIS:
                shape.append(int(value))
            elif part == ITEM:
                items.append(value)
            else:
                texts.append(part.show(value))
        return "".join(texts)


def edge_items(rank: int) -> int:
    """How many items `print` shows at each end of an axis, if it cannot show the whole array."""
    return next((n for n in (3, 2, 1) if (2 * n) ** rank <= PRINTED_ITEMS), 0)


def _array_text(shape: list[int], items: list[Any]) -> str:
    if (size := math.prod(shape)) <= PRINTED_ITEMS:
        return np.array2string(np.array(items[:size]).reshape(shape), threshold=PRINTED_ITEMS)
    edge = edge_items(len(shape))
    shown = [min(length, 2 * edge) for length in shape]
    array = np.array(items[: math.prod(shown)]).reshape(shown)
    for axis, length in enumerate(shape):  # a middle item, for NumPy to leave out
        if length > 2 * edge:
            array = np.insert(array, edge, array.flat[0], axis)
    return np.array2string(array, threshold=0, edgeitems=edge)


class Reports(NamedTuple):
    """The tables with which the host decodes one program's faults and prints."""

    faults: tuple[Fault, ...]
    prints: tuple[Print, ...]
    number: int = 0  # an export's fixed program number; other programs get theirs at launch


def decode_log(log: np.ndarray[Any, Any], prints_of: Callable[[int], Sequence[Print]]) -> str:
    """The text in a log of LOG_WORDS u32s. Zero its first two words to use it again.

    Word 0 counts the words asked for, and word 1 those that found room; `log` may end after them.
    A record is the program's number, the print's, and one or two words for each field.
    """
    texts, at, end = [], 2, 2 + int(log[1])
    while at < end:
        site, values = prints_of(int(log[at]))[log[at + 1]], []
        at += 2
        for dtype in site.types:
            values.append(np.frombuffer(log[at : at + 2].tobytes(), dtype.dtype, 1)[0])
            at += 1 + dtype.itemsize // 8
        texts.append(site.text(values))
    if log[0] > log[1]:
        texts.append(f"cubepy: output was dropped after {4 * LOG_WORDS >> 20} MiB between waits\n")
    return "".join(texts)
