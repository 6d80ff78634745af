"""The cotangents of one backward pass. Each storage has a shadow for each type of float in it.

A shadow is made when something is first added to it. If that term is all of it, the term becomes
the shadow, with no copy. One that is *borrowed* so, such as the seed, is copied before a change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from cubepy.autodiff.rules import working_type
from cubepy.gradients import arithmetic
from cubepy.gradients.arithmetic import Field, field_layout, fields_of, new_flat
from cubepy.gradients.storages import Key, Place
from cubepy.ir.types import DType, complex_type
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Memory
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import ceil_div

_MOST_REUSED = 1 << 16  # items. For more, the pool's time does not count, and it can free them


class Shadows:
    def __init__(self) -> None:
        self.useful: set[Key] = set()  # the target depends on these, integers among them
        self._flat: dict[Key, Tensor[Any]] = {}  # one that is absent is zero
        self._borrowed: set[Key] = set()
        # For each shadow, the views of it that kernels have taken, by their address and form.
        self._views: dict[Key, dict[Hashable, Tensor[Any]]] = {}

        self._private: set[Key] = set()  # only kernels have seen these, so they can be reused
        self._spare: defaultdict[Hashable, list[Tensor[Any]]] = defaultdict(list)

    def has(self, key: Key) -> bool:
        return key in self._flat

    def drop(self, key: Key) -> None:
        self.useful.discard(key)
        self._borrowed.discard(key)
        self._views.pop(key, None)
        flat = self._flat.pop(key, None)
        if key in self._private and flat is not None:
            self._private.remove(key)
            if flat.size <= _MOST_REUSED:
                self._spare[flat.client, flat.size, working_type(key.type)].append(flat)

    def state_of(self, keys: Collection[Key]) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """Which are useful, and which have a shadow."""
        return (*map(self.useful.__contains__, keys),), (*map(self._flat.__contains__, keys),)

    def _set(self, key: Key, flat: Tensor[Any]) -> None:
        self._flat[key], self._views[key] = flat, {}
        self._private.discard(key)

    def is_new_and_whole(self, place: Place, dtype: DType) -> bool:
        """Whether the place is all of a shadow that is still zero."""
        return place.size_of_whole(dtype) is not None and not self.has(place.key(dtype))

    def leave_unset(self, client: Client, key: Key) -> None:
        """Makes a shadow without clearing it. The caller writes all of its storage."""
        spare = self._spare.get(form := (client, _length(key), working_type(key.type)))
        self._flat[key], self._views[key] = spare.pop() if spare else new_flat(*form), {}
        self._private.add(key)

    def field(self, place: Place, field: Field, writes: bool = True) -> Tensor[Any]:
        """The cotangents of one field of a tensor's items."""
        self._private.discard(place.key(field.type))
        return self._field(place, field, writes)

    def _field(self, place: Place, field: Field, writes: bool) -> Tensor[Any]:
        assert place.dtype is not None
        key, client, dtype = place.key(field.type), place.client, working_type(field.type)
        if key not in self._flat:
            self._set(key, client.zeros(_length(key), dtype))
        elif writes and key in self._borrowed:
            self._set(key, self._flat[key].client.array(self._flat[key]))
            self._borrowed.remove(key)
        flat = self._flat[key]
        self.useful.add(key)
        memory = flat._memory
        if flat.client is not client:  # two clients that share the host's memory
            memory = Memory(flat, memory.address, memory.size)
        first = (place.address + field.offset - key.storage.origin) // field.type.itemsize
        layout = field_layout(place.dtype, place.shape, place.strides, field)
        return Tensor(client, memory, flat._address + first * dtype.itemsize, dtype.dtype, *layout)

    def for_kernel(self, place: Place, key: Key, writes: bool = True) -> Tensor[Any]:
        """A view that takes the same indexes as the tensor does, for its numbers of one type."""
        form = place[1:6]
        if (flat := self._flat.get(key)) is not None and not (writes and key in self._borrowed):
            self.useful.add(key)
            if form == (flat.client, key.storage.origin, flat._dtype, flat._shape, (1,)):
                return flat
            if form in (views := self._views[key]):
                return views[form]
        assert place.dtype is not None
        count = place.dtype.itemsize // key.type.itemsize
        view = self._field(place, Field(0, key.type, (count,) * (count > 1)), writes)
        self._views[key][form] = view
        return view

    def whole(self, place: Place) -> Tensor[Any]:
        """For reading: the cotangents of a contiguous tensor of numbers, complex ones as such."""
        assert place.dtype is not None
        (field,) = fields_of(place.dtype)
        found = self.field(place, field, writes=False)
        dtype = complex_type(field.type).dtype if field.shape else found.dtype
        return Tensor(found.client, found._memory, found._address, dtype, *place[4:6])

    def take(self, place: Place) -> Tensor[Any] | None:
        """The shadow itself, if it can serve as the place's gradient. It is then only borrowed."""
        assert place.dtype is not None
        field, *others = fields_of(place.dtype)
        key = place.key(field.type)
        if others or place.dtype.names or field.type.bits < 32 or not place.fills_storage:
            return None
        if not self.has(key) or key in self._borrowed:
            return None
        if not (found := self.whole(place))._layout.contiguous:
            return None
        self._borrowed.add(key)
        return found

    def add(self, place: Place, field: Field, term: Tensor[Any], is_spare: bool = False) -> None:
        """Adds a term of the field's shape. If it `is_spare`, nothing else will use it."""
        assert place.dtype is not None
        key, storage = place.key(field.type), place.storage.root
        if len(fields_of(place.dtype)) > 1 or not self.is_new_and_whole(place, field.type):
            arithmetic.add(self.field(place, field), term)
            return
        layout = field_layout(place.dtype, place.shape, place.strides, field)
        is_alike = (term.shape, term.strides) == layout and term._layout.contiguous
        is_alike &= term.client is place.client and term.dtype == working_type(field.type).dtype
        if is_alike and storage.origin == storage.low:
            self._set(key, term.reshape(-1))
            self.useful.add(key)
            self._borrowed |= set() if is_spare else {key}
        else:
            self.leave_unset(place.client, key)
            arithmetic.convert(self.field(place, field), term)

    def depends_on(self, place: Place, key: Key) -> bool:
        """Whether the target may depend on what is there. It waits for the device if it can."""
        if key not in self.useful:
            return False
        flat, size = self._flat.get(key), key.type.itemsize
        if flat is None or flat.client._current.get().recording:
            return True
        if place.dtype is not None and place.dtype.itemsize % size == 0:
            return bool(self.for_kernel(place, key, writes=False).numpy().any())
        span = (key.storage.low, key.storage.high) if place.dtype is None else place[6:8]
        first, last = (address - key.storage.origin for address in span)
        return bool(flat[first // size : ceil_div(last, size)].numpy().any())


def _length(key: Key) -> int:
    return ceil_div(key.storage.high - key.storage.origin, key.type.itemsize)
