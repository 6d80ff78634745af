"""The types that annotate a kernel's parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from cubepy.ir import types as ir

T = TypeVar("T")

COMPTIME = "cubepy.Comptime"
Comptime: TypeAlias = Annotated[T, COMPTIME]
"""A parameter known at compile time: any hashable value. Each value compiles once."""

if TYPE_CHECKING:
    # To a type checker the scalar types are classes that mix with any number.
    _Number: Any

    class i8(_Number): ...

    class i16(_Number): ...

    class i32(_Number): ...

    class i64(_Number): ...

    class u8(_Number): ...

    class u16(_Number): ...

    class u32(_Number): ...

    class u64(_Number): ...

    class f16(_Number): ...

    class bf16(_Number): ...

    class f32(_Number): ...

    class f64(_Number): ...

    class F(_Number):
        """Any float type, bound from the arguments. `F(x)` casts."""

    class I(_Number):  # noqa: E742
        """Any integer type, bound from the arguments. `I(x)` casts."""

    class N(_Number):
        """Any number type, bound from the arguments. `N(x)` casts."""

else:
    i8, i16, i32, i64 = ir.i8, ir.i16, ir.i32, ir.i64
    u8, u16, u32, u64 = ir.u8, ir.u16, ir.u32, ir.u64
    f16, bf16, f32, f64 = ir.f16, ir.bf16, ir.f32, ir.f64
    F = TypeVar("F", bound=float)
    I = TypeVar("I", bound=int)  # noqa: E741
    N = TypeVar("N", bound=complex)


class Array(Generic[T]):
    """A contiguous tensor of any rank, seen flat."""

    if TYPE_CHECKING:
        dtype: Any
        shape: tuple[int]
        size: int
        ndim: int

        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __reversed__(self) -> Iterator[Any]: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def vectorized(self, length: int) -> Array[Any]:
            """The same memory as an array of vectors. Items that fill no vector are left out."""


class Strided:
    """Marks `Tensor`, which the runtime defines, as the annotation for any rank and strides."""

    __slots__ = ()


if TYPE_CHECKING:

    class _Vector(_Number):
        def __getitem__(self, key: Any) -> Any: ...

    Vector: TypeAlias = Annotated[T, _Vector]
else:

    class Vector:
        """`Vector[T, n]` is `n` numbers of type `T`; calling it makes one."""

        def __class_getitem__(cls, key):
            if not (isinstance(key, tuple) and len(key) == 2):
                raise TypeError("write Vector[type, length]")
            return VectorOf(*key)


class VectorOf:
    """`Vector[element, length]`, whose element may still be generic."""

    def __init__(self, element: Any, length: int) -> None:
        self.element, self.length = element, length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorOf) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.element, self.length))

    def __repr__(self) -> str:
        return f"Vector[{self.element}, {self.length}]"
