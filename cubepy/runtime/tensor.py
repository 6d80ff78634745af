"""A strided view of a device's memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cubepy.errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError
from cubepy.ir.facts import SMALL_TENSOR, WIDE_ACCESS
from cubepy.ir.types import scalar_type
from cubepy.lang.types import Strided

if TYPE_CHECKING:
    from cubepy.runtime.client import Client

T = TypeVar("T")
NDArray = np.ndarray[Any, Any]


class Memory:
    """One allocation. `handle` is whatever the client needs, and keeps it alive."""

    __slots__ = ("__weakref__", "address", "handle", "read_only", "size")

    def __init__(self, handle: Any, address: int, size: int, read_only: str = "") -> None:
        self.handle, self.address, self.size = handle, address, size
        self.read_only = read_only  # why, if it is


class Layout(NamedTuple):
    """All that a compilation may know about a tensor."""

    client: Client
    dtype: np.dtype[Any]
    ndim: int
    contiguous: bool
    unit_stride: bool
    aligned: bool
    rows_aligned: bool
    small: bool
    offset: bool
    read_only: str


_layout_numbers: dict[Hashable, tuple[int, Layout]] = {}
_counter = itertools.count()


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise ArgumentTypeError(f"a shape is an int or a tuple of ints, not {shape!r}") from None


class Tensor(Strided, Generic[T]):
    """An array on a device. As an annotation, `Tensor[T]` takes any rank and strides.

    Clients make tensors. `strides` count items, not bytes.
    """

    __slots__ = (
        *("__weakref__", "client", "dtype", "shape", "size", "strides"),
        *("_address", "_first", "_key", "_last", "_layout", "_memory", "_reach"),
    )

    def __init__(
        self,
        client: Client,
        memory: Memory,
        address: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        self.client, self.dtype, self.shape, self.strides = client, dtype, shape, strides
        self.size = size = math.prod(shape)
        self._memory, self._address = memory, address
        itemsize, expected, contiguous, rows_aligned = dtype.itemsize, 1, True, True
        first, last = address, address + itemsize * (size > 0)
        for axis in range(len(shape) - 1, -1, -1) if size else ():
            length, step = shape[axis], strides[axis] * itemsize
            contiguous &= length == 1 or strides[axis] == expected
            rows_aligned &= axis == len(shape) - 1 or step % WIDE_ACCESS == 0
            expected *= length
            first, last = first + min(step * (length - 1), 0), last + max(step * (length - 1), 0)
        self._first, self._last = first, last  # the bytes that it spans
        self._reach = client._reach(self)  # those in which another argument counts as overlapping
        scalars = (last - first) // (1 if dtype.names else itemsize)
        facts = (
            client,
            dtype,
            len(shape),
            contiguous,
            not shape or strides[-1] == 1,
            address % WIDE_ACCESS == 0,
            rows_aligned and size > 0,
            max(scalars, size, *shape, *map(abs, strides)) <= SMALL_TENSOR,
            client._offset(self) != 0,
            memory.read_only,
        )
        known = _layout_numbers.get(facts)
        self._key, self._layout = known or _layout_numbers.setdefault(
            facts, (next(_counter), Layout(*facts))
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def data_ptr(self) -> int:
        """The address of the first item, where the device has addresses."""
        return self.client._data_ptr(self)

    def numpy(self) -> NDArray:
        """A copy on the host, once earlier work is done."""
        return self.client.read(self)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ArgumentValueError("a tensor becomes a NumPy array only by a copy")
        return np.asarray(self.numpy(), dtype)

    def copy_from(self, data: Any) -> Tensor[T]:
        """Overwrites the items with `data`, broadcast and converted as NumPy's `copyto` does."""
        self.client._copy_into(self, data)
        return self

    def contiguous(self) -> Tensor[T]:
        """This tensor if its items lie in order with no gaps, else such a copy."""
        if self._layout.contiguous:
            return self
        return self.client.empty(self.shape, self.dtype).copy_from(self)

    def to(self, client: Client | str) -> Tensor[T]:
        """This tensor if it is on that client, else a copy there."""
        from cubepy.runtime.devices import as_client

        other = as_client(client)
        return self if other is self.client else other.array(self.numpy())

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], items: int = 0) -> Tensor[T]:
        address = self._address + items * self.dtype.itemsize * (0 not in shape)
        return Tensor(self.client, self._memory, address, self.dtype, shape, strides)

    def _outline(self) -> NDArray:
        """A NumPy array of bytes with this shape and these strides, which must never be read."""
        return as_strided(_NOWHERE, self.shape, self.strides)

    @property
    def T(self) -> Tensor[T]:  # type: ignore[valid-type]
        return self._view(self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: Any) -> Tensor[T]:
        """A view where the strides allow one, else a copy. One length may be -1."""
        wanted = as_shape(shape[0] if len(shape) == 1 else shape)
        try:
            wanted = np.broadcast_to(_NOWHERE[0], self.shape).reshape(wanted, copy=False).shape
        except ValueError as error:
            raise ArgumentValueError(f"cannot reshape {self.shape} to {wanted}: {error}") from None
        if not self._layout.contiguous:
            try:
                return self._view(wanted, self._outline().reshape(wanted, copy=False).strides)
            except ValueError:
                pass
        return self.contiguous()._view(wanted, contiguous_strides(wanted))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a 0-d tensor has no len()")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """NumPy's basic indexing. It gives a view, even of one item."""
        keys = key if isinstance(key, tuple) else (key,)
        for part in keys:
            basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not basic or isinstance(part, bool):
                raise ArgumentTypeError(
                    f"a tensor is indexed by ints, slices, None and ..., not {type(part).__name__}"
                )
        try:
            view = self._outline()[keys if ... in keys else (*keys, ...)]
        except (IndexError, TypeError, ValueError) as error:
            kinds = {IndexError: ArgumentIndexError, TypeError: ArgumentTypeError}
            raise kinds.get(type(error), ArgumentValueError)(str(error)) from None
        moved = (view.ctypes.data - _NOWHERE.ctypes.data + 2**63) % 2**64 - 2**63
        return self._view(view.shape, view.strides, moved)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].copy_from(value)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={scalar_type(self.dtype) or self.dtype}, client={self.client.name!r})"


_NOWHERE = np.zeros(1, np.uint8)
