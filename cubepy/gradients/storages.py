"""Says which tensors share memory, without keeping cubepy's own tensors alive.

Memory that only cubepy can reach is known by its allocation. Other memory is known by its range of
addresses, since each import makes a new `Memory`. That is kept alive, or its addresses could come
to mean something else.
"""

from __future__ import annotations

import bisect
import weakref
from typing import Any, NamedTuple

import numpy as np

from cubepy.gradients.arithmetic import fields_of
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.types import DType
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Memory, Pooled
from cubepy.runtime.tensor import Tensor
from cubepy.support.locks import new_lock


class Storage:
    """A range of addresses. One that turns out to overlap another is merged into it."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high
        self.types: set[DType] = set()  # of the numbers that it has been used for
        self.field_types: set[DType] = set()  # those that lie side by side in structs
        self.is_exposed = False  # another library can reach it
        self.root = self  # the one that it has been merged into
        self._merged: list[Storage] = []

    @property
    def origin(self) -> int:
        """The address at which its shadows start, so that they are aligned as its tensors are."""
        return self.low - self.low % WIDE_ACCESS

    def absorb(self, other: Storage) -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.types |= other.types
        self.field_types |= other.field_types
        for each in (other, *other._merged):
            each.root = self
            self._merged.append(each)
        other._merged.clear()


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
        return Key(self.storage.root, dtype)

    @property
    def keys(self) -> set[Key]:
        if self.dtype is None:
            return set(map(self.key, self.storage.root.types))
        return {self.key(field.type) for field in fields_of(self.dtype)}

    def holds_only(self, dtype: DType) -> bool:
        return self.dtype is not None and all(x.type is dtype for x in fields_of(self.dtype))

    @property
    def fills_storage(self) -> bool:
        """Whether it has each byte of its storage exactly once."""
        storage = self.storage.root
        if self.dtype is None or (self.first, self.last) != (storage.low, storage.high):
            return False
        reach = 1
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride != reach:
                return False
            reach *= length
        return True


class Storages:
    def __init__(self) -> None:
        self._own: weakref.WeakKeyDictionary[Memory, Storage] = weakref.WeakKeyDictionary()
        self._by_address: dict[Client | None, list[Storage]] = {}  # in order; None is the host
        self._kept: dict[tuple[Client | None, int, int], Memory] = {}
        self._lock = new_lock()

    def release(self) -> None:
        """No more tensors will be placed, so no memory has to be kept."""
        self._kept.clear()

    def knows(self, memory: Memory) -> bool:
        return memory in self._own

    def place(self, tensor: Tensor[Any]) -> Place:
        span = tensor._first, tensor._last
        storage = self._storage(tensor.client, tensor._memory, *span)
        types = {field.type for field in fields_of(tensor.dtype)}
        storage.types |= types
        storage.field_types |= types if len(types) > 1 else set()
        form = tensor.dtype, tensor.shape, tensor.strides
        return Place(storage, tensor.client, tensor._address, *form, *span)

    def whole(self, client: Client, memory: Memory) -> Place:
        """Of imported memory, only the first address is known."""
        span = memory.address, memory.address + max(memory.size, 1)
        storage = self._storage(client, memory, *span)
        return Place(storage, client, memory.address, None, (), (), storage.low, storage.high)

    def _storage(self, client: Client, memory: Memory, low: int, high: int) -> Storage:
        with self._lock:
            if isinstance(memory, Pooled):
                low, high = memory.address, memory.address + memory.size
                storage = self._own.setdefault(memory, Storage(low, high)).root
            else:
                storage = Storage(low, high)
            if not memory.is_exposed or low == high:
                return storage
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
