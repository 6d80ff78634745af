"""Scalar types, and the layouts of the compound items that a tensor can hold."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Union

import numpy as np

# Each float's bits of fraction, and its greatest finite value.
_FLOATS = {
    "f8e4m3": (3, 448.0),
    "f8e5m2": (2, 57344.0),
    "f16": (10, 65504.0),
    "bf16": (7, (2 - 2.0**-7) * 2.0**127),
    "f32": (23, (2 - 2.0**-23) * 2.0**127),
    "f64": (52, sys.float_info.max),
}
# The types that NumPy lacks, with the names that ml_dtypes and torch give them.
ML_DTYPES = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}


class DType:
    """A type of number. Calling one casts. In the IR, a complex number is two floats."""

    def __init__(self, name: str, kind: str, bits: int) -> None:
        self.name = self.__name__ = name
        self.kind = kind  # as NumPy's: b, i, u, f or c
        self.bits = bits
        self.itemsize = max(bits // 8, 1)
        self.is_float = kind == "f"
        self.is_fp8 = self.is_float and bits == 8
        self.is_integer = kind in "iu"
        self.is_complex = kind == "c"
        self.is_signed = kind == "i"
        self.min: Any = -(1 << bits - 1) if self.is_signed else 0
        self.max: Any = self.min + (1 << bits) - 1
        if self.is_float:
            self.fraction_bits, self.max = _FLOATS[name]
            self.min = -self.max
            self.exponent_bias = (1 << bits - self.fraction_bits - 2) - 1

    @property
    def computed(self) -> DType:
        """The type of the results of arithmetic on it. An 8-bit float is only for storage."""
        return f32 if self.is_fp8 else self

    @property
    def part(self) -> DType:
        """The type of `.real`."""
        return TYPES[f"f{self.bits // 2}"] if self.is_complex else self

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's equivalent. Under this name, NumPy accepts a `DType` wherever it takes one."""
        if self.name in ML_DTYPES:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, ML_DTYPES[self.name])
            return np.dtype(scalar)
        return np.dtype(f"{self.kind}{self.itemsize}")

    def __call__(self, *value: Any) -> Any:
        return self.dtype.type(*value or [0])

    def __or__(self, other: object) -> Any:
        """For annotations such as `f32 | None`."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return type_named, (self.name,)


BOOL = DType("bool", "b", 1)
i8, i16, i32, i64 = (DType(f"i{bits}", "i", bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{bits}", "u", bits) for bits in (8, 16, 32, 64))
f16, f32, f64 = (DType(f"f{bits}", "f", bits) for bits in (16, 32, 64))
bf16 = DType("bf16", "f", 16)
f8e4m3, f8e5m2 = DType("f8e4m3", "f", 8), DType("f8e5m2", "f", 8)
c64, c128 = (DType(f"c{bits}", "c", bits) for bits in (64, 128))

# Those that a value of the IR can have.
TYPES = {t.name: t for t in (BOOL, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)}
TYPES |= {"f8e4m3": f8e4m3, "f8e5m2": f8e5m2}
NUMBER_TYPES = TYPES | {"c64": c64, "c128": c128}
_BY_NUMPY_NAME = {ML_DTYPES.get(name) or t.dtype.name: t for name, t in NUMBER_TYPES.items()}


def type_named(name: str) -> DType:
    return NUMBER_TYPES[name]


def complex_type(part: DType) -> DType:
    """The least complex type that holds this float."""
    return c128 if part is f64 else c64


@cache
def signed(bits: int) -> DType:
    return TYPES[f"i{bits}"]


@cache
def unsigned(bits: int) -> DType:
    return TYPES[f"u{bits}"]


def carrier(dtype: DType) -> DType:
    """The type in which the host passes a number: every one travels in 32 or 64 bits."""
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else u32 if dtype is BOOL else i32


def wrap(value: int, dtype: DType) -> int:
    """`value` modulo the width of an integer type."""
    least: int = dtype.min
    return (value - least) % (1 << dtype.bits) + least


def scalar_type(spelling: object) -> DType | None:
    """The type that `f32`, `np.float32`, `np.dtype("f4")` or `bool` spells, else None."""
    if isinstance(spelling, DType):
        return spelling
    if spelling is bool:
        return BOOL
    if isinstance(spelling, type) and issubclass(spelling, np.generic):
        try:
            spelling = np.dtype(spelling)
        except TypeError:  # abstract, as np.floating is
            return None
    return _BY_NUMPY_NAME.get(spelling.name) if isinstance(spelling, np.dtype) else None


@dataclass(frozen=True)
class VectorType:
    """`length` numbers of one type, with no padding. With `columns`, a matrix's, row by row."""

    element: DType
    length: int
    columns: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length // self.columns, self.columns) if self.columns else (self.length,)

    @property
    def itemsize(self) -> int:
        return self.element.itemsize * self.length

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype((self.element.dtype, self.shape))

    def __repr__(self) -> str:
        name = "Matrix" if self.columns else "Vector"
        return f"{name}[{self.element}, {', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class StructType:
    """A `@struct` class or a tuple of numbers. By default it is laid out as C would."""

    cls: type
    fields: tuple[tuple[str, ItemType], ...]
    layout: np.dtype[Any] | None = None  # another layout of the same fields, such as a packed one

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.layout is not None:
            return self.layout
        kinds = {item for _, item in self.fields}
        if self.cls is tuple and len(kinds) == 1 and isinstance(only := kinds.pop(), DType):
            return np.dtype((only.dtype, (len(self.fields),)))
        return np.dtype([(name, item.dtype) for name, item in self.fields], align=True)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def offset(self, name: str) -> int:
        if self.dtype.fields is None:
            return [*dict(self.fields)].index(name) * self.dtype.base.itemsize
        return self.dtype.fields[name][1]

    def __repr__(self) -> str:
        return self.cls.__name__


ItemType = DType | VectorType | StructType
