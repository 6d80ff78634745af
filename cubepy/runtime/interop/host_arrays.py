"""NumPy arrays as the arguments of one launch.

The CPU uses an array where it lies. A GPU gets a copy, and arrays that overlap on the host share
one, so that the kernel sees the same aliasing. Written arrays are copied back afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from cubepy.errors import ArgumentValueError
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.runtime import recording, waiting
from cubepy.runtime.conversions import NDArray, is_worth_packing, storage_dtype
from cubepy.runtime.interop.importing import from_dlpack, is_regular
from cubepy.runtime.memory import Memory
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor
from cubepy.support.interrupts import to_completion

if TYPE_CHECKING:
    from cubepy.runtime.client import Client

_OVERLAP_EFFORT: Any = 100_000


class HostArrays:
    """Makes `tensors` of the arrays, which are keyed by their places among the arguments."""

    def __init__(self, client: Client, arrays: dict[int, NDArray]) -> None:
        self.client, self.arrays = client, arrays
        self.usable = _usable(arrays)
        self._irregular = [n for n, array in arrays.items() if self.usable[n] is not array]
        self.tensors: dict[int, Tensor[Any]] = {}
        self.copied: list[int] = []
        for n, array in self.usable.items():
            if memory := client._borrow(array):
                self._adopt(n, memory, memory.address)
        for group in _overlapping({n: a for n, a in self.usable.items() if n not in self.tensors}):
            recording.unseen(functools.partial(self._upload, group))

    def record_uploads(self) -> None:
        """Tells a tape which array each of the device's copies came from."""
        if not (recording.recorders and recording.is_listening()):
            return
        if self._irregular and recording.current():
            raise ArgumentValueError(
                "a tape cannot follow an array that is misaligned or byte-swapped: pass a copy"
            )
        for n in self.copied:
            tensor, array = self.tensors[n], self.arrays[n]
            span = tensor._last - tensor._first
            if self.usable[n] is array and (array.nbytes > span or 0 in array.strides):
                # It repeats its items, so the copy is one of the addresses that it covers.
                array = _bytes_from_lowest(array, span).view(array.dtype)
                form = array.dtype, array.shape, (1,)
                tensor = Tensor(self.client, tensor._memory, tensor._first, *form)
            recording.submit(recording.Copy(tensor, array, lambda: None, is_done=True))

    def record_downloads(self, written: Collection[int]) -> None:
        """Copies the results back in a way that a tape sees."""
        for n in self.copied if recording.recorders and recording.current() else ():
            if n in written and recording.is_listening():
                from_dlpack(self.arrays[n]).copy_from(self.tensors[n])

    def _adopt(self, n: int, memory: Memory, address: int) -> None:
        """Makes the tensor for array `n`. If a kernel may not write it, `why` gives the reason."""
        original, array = self.arrays[n], self.usable[n]
        why = "" if original.flags.writeable else "read-only"
        why = why if original.dtype.isnative else "byte-swapped"
        if (
            self._irregular
            and not why
            and any(self._lost_aliasing(n, other) for other in self.arrays)
        ):
            why = "in the memory of another argument, and one of them is misaligned or byte-swapped"
        strides = tuple(stride // array.itemsize for stride in array.strides)
        self.tensors[n] = Tensor(
            self.client, memory, address, array.dtype, array.shape, strides, why
        )

    def _lost_aliasing(self, n: int, other: int) -> bool:
        """Whether two arrays have items in common, but no longer do once one has been copied."""
        a, b = self.arrays[n], self.arrays[other]
        is_copied = n in self._irregular or other in self._irregular
        return is_copied and self.usable[n] is not self.usable[other] and have_common_items(a, b)

    def _upload(self, group: list[int]) -> None:
        bounds = [_bounds(self.usable[n]) for n in group]
        low, high = bounds[0][0], max(end for _, end in bounds)
        if len(group) == 1 and is_worth_packing(high - low, self.usable[group[0]].nbytes):
            packed = self.usable[group[0]] = _noncontiguous_copy(self.usable[group[0]])
            low, high = _bounds(packed)
        lead = low % WIDE_ACCESS if len(group) > 1 else 0  # keeps each array aligned as it was
        block = self.client.empty(lead + high - low, np.uint8)
        if high > low:
            data = _bytes_from_lowest(self.usable[group[0]], high - low)
            (block[lead:] if lead else block).copy_from(data)
        for n in group:
            start = self.usable[n].ctypes.data - low if self.usable[n].size else 0
            self._adopt(n, block._memory, block._address + lead + start)
        self.copied += group

    def finish(self, written: Collection[int]) -> None:
        """Waits for the launch, puts its results in the arrays, and raises its fault."""
        queue = self.client._current.get()
        if queue.backlog or queue.may_block:  # Ctrl-C must be able to end this wait
            queue.wait_unlocked()
        to_completion(lambda: self._copy_back(queue, written))  # all of the results, or none
        waiting.report(queue)

    def _copy_back(self, queue: Queue, written: Collection[int]) -> None:
        back = [n for n in self.copied if n in written]
        for n, span in zip(
            back, waiting.fetch(queue, [self.tensors[n] for n in back]), strict=True
        ):
            array = self.usable[n]
            if array.size:
                offset = self.tensors[n]._address - self.tensors[n]._first
                array[...] = np.ndarray(array.shape, array.dtype, span, offset, array.strides)
        for n in self.arrays:
            if n in written and self.usable[n] is not self.arrays[n]:
                self.arrays[n][...] = self.usable[n]


def have_common_items(a: Any, b: Any) -> bool:
    """Whether two arrays share memory. If that takes too long to find out, it assumes so."""
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def _usable(arrays: dict[int, NDArray]) -> dict[int, NDArray]:
    """Each array, or a copy if it is not `is_regular`. One that is given twice is copied once."""
    found, copies = dict(arrays), dict[Hashable, NDArray]()
    for n, array in arrays.items():
        if not is_regular(array):
            form = array.ctypes.data, array.shape, array.strides, array.dtype
            found[n] = copies[form] = copies[form] if form in copies else _regular_copy(array)
    return found


def _regular_copy(array: NDArray) -> NDArray:
    dtype = storage_dtype(array.dtype)[0]
    return (
        np.array(array, dtype, order="C")
        if array.flags.c_contiguous
        else _noncontiguous_copy(array)
    )


def _noncontiguous_copy(array: NDArray) -> NDArray:
    """A compact copy, with a gap after each item.

    An `Array` parameter refuses an array that is not contiguous, and must refuse its copy too.
    """
    copy = np.empty((*array.shape, 2), storage_dtype(array.dtype)[0])[..., 0]
    copy[...] = array
    return copy


def _bounds(array: NDArray) -> tuple[int, int]:
    return byte_bounds(array) if array.size else (0, 0)


def _bytes_from_lowest(array: NDArray, size: int) -> NDArray:
    """A view of `size` bytes, from the lowest address that the array covers."""
    lowest = np.asarray(array)[
        (*(slice(-1, None) if s < 0 else slice(1) for s in array.strides), None)
    ]
    return as_strided(np.ravel(lowest).view(np.uint8), (size,), (1,))


def _overlapping(arrays: dict[int, NDArray]) -> list[list[int]]:
    """The arrays' keys, in groups whose ranges of addresses overlap, lowest first."""
    groups: list[list[int]] = []
    reach = -1
    for (low, high), n in sorted((_bounds(array), n) for n, array in arrays.items()):
        if low >= reach:
            groups.append([])
        groups[-1].append(n)
        reach = max(reach, high)
    return groups
