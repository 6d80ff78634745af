"""Says which tensors share memory, without keeping cubepy's own tensors alive.

Memory that only cubepy can reach is known by its allocation. Other memory is known by its range of
addresses, since each import makes a new `Memory`. That is kept alive, or its addresses could come
to mean something else.
"""

from __future__ import annotations

import bisect
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cubepy.gradients.arithmetic import fields_of
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.types import DType
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Memory, Pooled
from cubepy.runtime.tensor import Tensor
from cubepy.support.locks import new_lock

_NONE = frozenset[DType]()
_new = tuple.__new__  # several times quicker than calling a named tuple's class


@functools.lru_cache(256)
def _types_in(dtype: np.dtype[Any]) -> frozenset[DType]:
    return frozenset(field.type for field in fields_of(dtype))


@functools.lru_cache(4096)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 1
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride != reach:
            return False
        reach *= length
    return True


@functools.lru_cache(4096)
def _dense_size(
    item: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], number: DType
) -> int | None:
    is_dense = _types_in(item) == {number} and _is_dense(shape, strides)
    return math.prod(shape) * item.itemsize // number.itemsize if is_dense else None


class Storage:
    """A range of addresses. One that turns out to overlap another is merged into it."""

    types = _NONE  # of the numbers that it has been used for
    field_types = _NONE  # those that lie side by side in structs
    is_exposed = False  # another library can reach it
    is_written = False  # by a step, while it was exposed
    _merged: tuple[Storage, ...] = ()

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high
        self.origin = low - low % WIDE_ACCESS  # its shadows start here, to be aligned as it is
        self.root = self  # the one that it has been merged into

    def absorb(self, other: Storage) -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.origin = min(self.origin, other.origin)
        self.is_written |= other.is_written
        self.types |= other.types
        self.field_types |= other.field_types
        for each in (other, *other._merged):
            each.root = self
        self._merged, other._merged = (*self._merged, other, *other._merged), ()


class Key(NamedTuple):
    """The numbers of one type in a storage. Gradients are traced at this grain."""

    storage: Storage
    type: DType


class Place(NamedTuple):
    """Where a tensor's items are."""

    storage: Storage
    client: Client
    address: int
    dtype: np.dtype[Any] | None  # None for all of an allocation, as whatever it holds
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first: int
    last: int

    def key(self, dtype: DType) -> Key:
        return _new(Key, (self.storage.root, dtype))

    @property
    def keys(self) -> set[Key]:
        if self.dtype is None:
            return set(map(self.key, self.storage.root.types))
        return {self.key(field.type) for field in fields_of(self.dtype)}

    @property
    def fills_storage(self) -> bool:
        """Whether it has each byte of its storage exactly once."""
        storage = self.storage.root
        is_as_long = self.first == storage.low and self.last == storage.high
        return is_as_long and self.dtype is not None and _is_dense(self.shape, self.strides)

    def size_of_whole(self, dtype: DType) -> int | None:
        """How many numbers it has, if they are all of this type and fill its storage."""
        storage = self.storage.root
        if self.first != storage.low or self.last != storage.high:
            return None
        return _dense_size(self.dtype, self.shape, self.strides, dtype)


class Storages:
    def __init__(self) -> None:
        self._own: dict[int, Storage] = {}  # by the number of the allocation
        self._by_address: dict[Client | None, list[Storage]] = {}  # in order; None is the host
        self._kept: dict[tuple[Client | None, int, int], Memory] = {}
        self._lock = new_lock()

    def release(self) -> None:
        """No more tensors will be placed, so no memory has to be kept."""
        self._kept.clear()

    def knows(self, memory: Memory) -> bool:
        return isinstance(memory, Pooled) and memory.number in self._own

    def place(self, tensor: Tensor[Any]) -> Place:
        client, first, last = tensor.client, tensor._first, tensor._last
        storage = self._storage(client, tensor._memory, first, last)
        if (types := _types_in(tensor._dtype)) is not storage.types:
            with self._lock:
                storage.types = storage.types | types if storage.types else types
                storage.field_types |= types if len(types) > 1 else _NONE
        form = tensor._dtype, tensor._shape, tensor._strides
        return _new(Place, (storage, client, tensor._address, *form, first, last))

    def whole(self, client: Client, memory: Memory) -> Place:
        """Of imported memory, only the first address is known."""
        span = memory.address, memory.address + max(memory.size, 1)
        storage = self._storage(client, memory, *span)
        return Place(storage, client, memory.address, None, (), (), storage.low, storage.high)

    def _storage(self, client: Client, memory: Memory, low: int, high: int) -> Storage:
        if isinstance(memory, Pooled):
            low, high = memory.address, memory.address + memory.size
            own = self._own.get(memory.number)
            storage = own or self._own.setdefault(memory.number, Storage(low, high))
        else:
            storage = Storage(low, high)
        if not memory.is_exposed or low == high:
            return storage.root
        with self._lock:
            storage = storage.root
            space = None if client._has_host_addresses else client
            self._kept.setdefault((space, low, high), memory)
            known = self._by_address.setdefault(space, [])
            start = bisect.bisect_right(known, storage.low, key=lambda x: x.high)
            end = bisect.bisect_left(known, storage.high, key=lambda x: x.low)
            first, *others = dict.fromkeys([*known[start:end], storage])
            for other in others:
                first.absorb(other)
            known[start:end], first.is_exposed = [first], True
            return first
