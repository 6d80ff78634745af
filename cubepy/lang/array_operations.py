"""For editors: what a kernel can do with a whole `Array` or `Tensor`, as with NumPy's arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Axes = int | tuple[int, ...] | None


class ArrayOperations:
    __slots__ = ()

    if TYPE_CHECKING:
        real: Any
        imag: Any
        flat: Any

        def _binary(self, other: Any, /) -> Any: ...
        def _unary(self) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __matmul__ = __rpow__ = _binary
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rmatmul__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = dot = _binary
        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        copy = ravel = flatten = conj = conjugate = _unary

        def _reduction(self, axis: Axes = None, *args: Any, **options: Any) -> Any:
            """In a kernel: as NumPy's."""

        sum = prod = mean = var = std = min = max = argmin = argmax = any = all = _reduction
        cumsum = cumprod = squeeze = _reduction

        def _method(self, *args: Any, **options: Any) -> Any:
            """In a kernel: as NumPy's."""

        clip = round = take = trace = diagonal = swapaxes = _method

        def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
