"""The types that annotate a kernel's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar, Union, overload

import numpy as np

from cubepy.errors import ArgumentTypeError
from cubepy.ir import types as ir
from cubepy.lang.array_operations import ArrayOperations

T = TypeVar("T")
_Selection: TypeAlias = Sized | EllipsisType | np.integer[Any] | None  # an index, but no float

COMPTIME = "cubepy.Comptime"
Comptime: TypeAlias = Annotated[T, COMPTIME]
"""A parameter known at compile time: any hashable value. Each value compiles once."""

if TYPE_CHECKING:
    # A type checker sees Python's own numbers, so literals mix with them and `f32(i)` is a float.
    i8: TypeAlias = int
    i16: TypeAlias = int
    i32: TypeAlias = int
    i64: TypeAlias = int
    u8: TypeAlias = int
    u16: TypeAlias = int
    u32: TypeAlias = int
    u64: TypeAlias = int
    f8e4m3: TypeAlias = float
    f8e5m2: TypeAlias = float
    f16: TypeAlias = float
    bf16: TypeAlias = float
    f32: TypeAlias = float
    f64: TypeAlias = float
    c64: TypeAlias = complex
    c128: TypeAlias = complex
    F: TypeAlias = float
    """Any float type, bound from the arguments. `F(x)` casts."""
    I: TypeAlias = int  # noqa: E741
    """Any integer type, bound from the arguments. `I(x)` casts."""
    N: TypeAlias = float
    """Any number type, bound from the arguments. `N(x)` casts."""
else:
    i8, i16, i32, i64 = ir.i8, ir.i16, ir.i32, ir.i64
    u8, u16, u32, u64 = ir.u8, ir.u16, ir.u32, ir.u64
    f16, bf16, f32, f64 = ir.f16, ir.bf16, ir.f32, ir.f64
    f8e4m3, f8e5m2 = ir.f8e4m3, ir.f8e5m2
    c64, c128 = ir.c64, ir.c128
    F = TypeVar("F", bound=float)
    I = TypeVar("I", bound=int)  # noqa: E741
    N = TypeVar("N", bound=complex)


class Array(ArrayOperations, Generic[T]):
    """A contiguous tensor of any rank, seen flat."""

    if TYPE_CHECKING:
        dtype: Any
        shape: tuple[int]
        strides: tuple[int]
        size: int
        ndim: int

        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def astype(self, dtype: Any) -> Any: ...
        def view(self, dtype: Any) -> Array[Any]: ...
        def reshape(self, *shape: Any) -> Any: ...
        def fill(self, value: Any) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[T]: ...
        def __reversed__(self) -> Iterator[T]: ...
        @overload
        def __getitem__(self, index: int) -> T: ...
        @overload
        def __getitem__(self, index: slice) -> Array[T]: ...
        @overload
        def __getitem__(self, index: _Selection) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: int | slice | _Selection, value: Any) -> None: ...
        def vectorized(self, length: int) -> Array[Any]:
            """The same memory as an array of vectors. Items that fill no vector are left out."""


class Strided(ArrayOperations):
    """Marks `Tensor`, which the runtime defines, as the annotation for any rank and strides."""

    __slots__ = ()


class Tiled:
    """Marks `tile.Partition`, which the runtime defines, as an annotation."""

    if TYPE_CHECKING:

        def load(self, padding: Any = 0) -> Any:
            """In a kernel: this instance's tile."""

        def store(self, value: Any) -> None:
            """In a kernel: writes this instance's tile."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Any]: ...
        def vectorized(self, length: int) -> Any:
            """In a kernel: the same memory, with the last axis in vectors."""


if TYPE_CHECKING:
    # Python's types cannot take a bare number, as `Vector[f32, 3]` does, unless they are `Any`.
    Vector: Any
    """`Vector[T, n]` is `n` numbers of type `T`; calling it makes one."""
    Matrix: Any
    """`Matrix[T, rows, columns]` is so many numbers of type `T`; calling it makes one."""
else:

    class Matrix:
        """`Matrix[T, rows, columns]` is so many numbers of type `T`; calling it makes one."""

        def __class_getitem__(cls, key):
            shape = key[1:] if isinstance(key, tuple) and len(key) == 3 else [None]
            if not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
                raise ArgumentTypeError(
                    "write Matrix[type, rows, columns], as in Matrix[f32, 3, 3]"
                )
            return VectorOf(key[0], int(shape[0]) * int(shape[1]), int(shape[1]))

        def __new__(cls, *items):
            raise ArgumentTypeError("write Matrix[type, rows, columns](...), or np.array(...)")

    class Vector:
        """`Vector[T, n]` is `n` numbers of type `T`; calling it makes one."""

        def __class_getitem__(cls, key):
            length = key[1] if isinstance(key, tuple) and len(key) == 2 else None
            if not isinstance(length, int | np.integer) or length < 1:
                raise ArgumentTypeError("write Vector[type, length], as in Vector[f32, 3]")
            return VectorOf(key[0], int(length))

        def __new__(cls, *items):
            raise ArgumentTypeError("write Vector[type, length](...), or vector(...)")


@dataclass(frozen=True, repr=False)
class VectorOf:
    """`Vector[element, length]`, or with `columns` a `Matrix`. The element may still be generic."""

    element: Any
    length: int  # the count of all its numbers
    columns: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length // self.columns, self.columns) if self.columns else (self.length,)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's equivalent: `np.zeros(n, Vector[f32, 3])` has the shape `(n, 3)`."""
        element = ir.scalar_type(self.element)
        if element is None:
            raise ArgumentTypeError(f"outside a kernel, {self} needs a sized type such as f32")
        return ir.VectorType(element, self.length, self.columns).dtype

    def __call__(self, *items: Any) -> np.ndarray[Any, Any]:
        """Outside kernels a vector or a matrix is a NumPy array."""
        given = np.hstack(items) if len(items) > 1 else np.asarray(items[0] if items else 0)
        given = given.reshape(self.shape) if given.ndim == 1 < given.size else given
        return np.full(self.shape, given, self.dtype.base)

    def __or__(self, other: object) -> Any:
        """For annotations such as `Vector[f32, 3] | None`."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__

    def __repr__(self) -> str:
        name, sizes = "Matrix" if self.columns else "Vector", ", ".join(map(str, self.shape))
        return f"{name}[{getattr(self.element, '__name__', self.element)}, {sizes}]"
