"""Keeps what a tensor holds now, for a backward pass.

cubepy's own memory is copied only when something is about to write it, or to share it with another
library. Memory that others can reach is copied at once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable
from typing import Any

from cubepy.ir.facts import WIDE_ACCESS
from cubepy.runtime import recording, watching
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor


def form_of(tensor: Tensor[Any]) -> Hashable:
    return tensor.client, tensor._address, tensor._dtype, tensor._shape, tensor._strides


def is_in_graph(client: Client) -> bool:
    return watching.is_recording(client._current.get())


class Saved:
    def __init__(self, tensor: Tensor[Any]) -> None:
        self.items, self.is_copy = tensor, False
        self._lead = tensor._address % WIDE_ACCESS
        self._span = tensor._first - tensor._address, tensor._last - tensor._address
        self._strides = tensor._strides

    def copy(self) -> Saved:
        """Stops depending on the original. A copy has no gaps, unless they are small."""
        if not self.is_copy:
            items = self.items
            has_gaps = self._span[1] - self._span[0] > 2 * items.nbytes
            copy = functools.partial(items.client.array, items) if has_gaps else self._laid_out
            self.items = recording.unseen(copy) if recording.is_listening() else copy()
            self.is_copy = True
        return self

    def tensor(self) -> Tensor[Any]:
        """With the strides and the alignment of the original, which its kernel was compiled for."""
        client = self.items.client
        if not self.is_copy and is_in_graph(client):  # a replay must not see later changes
            client._internal.run(self.copy)
        is_alike = (self.items.strides, self.items._address % WIDE_ACCESS) == (
            self._strides,
            self._lead,
        )
        return self.items if is_alike else self._laid_out()

    def _laid_out(self) -> Tensor[Any]:
        items, (low, high) = self.items, self._span
        before = -low + (self._lead + low) % WIDE_ACCESS
        client, memory = items.client, items.client._new_memory(before + high)
        form = items.dtype, items.shape, self._strides
        copy: Tensor[Any] = Tensor(client, memory, memory.address + before, *form)
        if 0 in self._strides:
            once = tuple(slice(None) if stride else slice(1) for stride in self._strides)
            copy[once] = items[once]
        elif items.size:
            client._copy(copy, items)
        return copy


class _Pending(dict[Hashable, weakref.ref[Saved]]):
    """The `on_write` of an allocation: those of its views that are saved but not yet copied."""

    def __call__(self) -> None:
        for reference in list(self.values()):
            if (saved := reference()) and not saved.is_copy:
                memory = saved.items._memory
                saved.copy()
                memory.on_write = None
        self.clear()


def save(tensor: Tensor[Any]) -> Saved:
    """A graph's replays write without notice, so within one the copy is recorded at once."""
    memory = tensor._memory
    if memory.is_exposed or is_in_graph(tensor.client):
        return Saved(tensor).copy()
    if not isinstance(pending := memory.on_write, _Pending):
        pending = memory.on_write = _Pending()
    if not ((reference := pending.get(form := form_of(tensor))) and (found := reference())):
        pending[form] = weakref.ref(found := Saved(tensor))
    return found


def about_to_write(tensor: Tensor[Any]) -> None:
    pending = tensor._memory.on_write
    if pending and isinstance(pending, _Pending) and not is_in_graph(tensor.client):
        pending()
