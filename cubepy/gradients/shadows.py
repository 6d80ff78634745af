"""The cotangents of one backward pass. Each storage has a shadow for each type of float in it."""

from __future__ import annotations

from typing import Any

from cubepy.autodiff.rules import working_type
from cubepy.gradients.arithmetic import Field, field_layout
from cubepy.gradients.storages import Key, Place
from cubepy.ir.types import DType
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import ceil_div


class Shadows:
    def __init__(self, sources: set[Key]) -> None:
        self.sources = sources
        self.useful: set[Key] = set()  # the target depends on these, integers among them
        self._flat: dict[Key, Tensor[Any]] = {}  # one that is absent is zero

    def has(self, key: Key) -> bool:
        return key in self._flat

    def drop(self, key: Key) -> None:
        self.useful.discard(key)
        self._flat.pop(key, None)

    def field(self, place: Place, field: Field) -> Tensor[Any]:
        """The cotangents of one field of a tensor's items."""
        assert place.dtype is not None
        key, client, dtype = place.key(field.type), place.client, working_type(field.type)
        origin, size = key.storage.origin, field.type.itemsize
        if key not in self._flat:
            self._flat[key] = client.zeros(ceil_div(key.storage.high - origin, size), dtype)
        flat = self._flat[key]
        self.useful.add(key)
        memory = flat._memory
        if flat.client is not client:  # two clients that share the host's memory
            memory = Memory(flat, memory.address, memory.size)
        address = flat._address + (place.address + field.offset - origin) // size * dtype.itemsize
        layout = field_layout(place.dtype, place.shape, place.strides, field)
        return Tensor(client, memory, address, dtype.dtype, *layout)

    def for_kernel(self, place: Place, dtype: DType) -> Tensor[Any]:
        """A view that takes the same indexes as the tensor does, for its numbers of one type."""
        assert place.dtype is not None
        count = place.dtype.itemsize // dtype.itemsize
        return self.field(place, Field(0, dtype, (count,) * (count > 1)))

    def depends_on(self, place: Place, key: Key) -> bool:
        """Whether the target may depend on what is there. It waits for the device if it can."""
        if key not in self.useful:
            return False
        flat = self._flat.get(key)
        if flat is None or flat.client._current.get().recording:
            return True
        if place.dtype is not None and place.dtype.itemsize % key.type.itemsize == 0:
            return bool(self.for_kernel(place, key.type).numpy().any())
        first, last = (x - key.storage.origin for x in (place.first, place.last))
        if place.dtype is None:
            return bool(flat.numpy().any())
        return bool(
            flat[first // key.type.itemsize : ceil_div(last, key.type.itemsize)].numpy().any()
        )
