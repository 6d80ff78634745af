"""Allocations, what last used each, and the pool that reuses them."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.errors import OutOfMemoryError
from cubepy.support.arithmetic import round_up
from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.queues import Epoch, Queue

_SMALLEST = 512
_COARSEST = 2 << 20

allocation_count = itertools.count().__next__  # it only grows, so it tells which memory is older


class Memory:
    """One allocation, and its last uses. `handle` keeps it alive, and is the client's to choose."""

    __slots__ = (
        *("__weakref__", "address", "handle", "notice", "on_write", "read_only", "size"),
        *("foreign", "owner", "reader", "readers", "untracked", "writer"),
        *("is_semaphore", "posted", "signal"),
    )

    def __init__(self, handle: Any, address: int, size: int, read_only: str = "") -> None:
        self.handle, self.address, self.size = handle, address, size
        self.read_only = read_only  # the reason, for a message; empty if it can be written
        self.on_write: Callable[[], None] | None = None  # tells torch, or a tape that saved it
        # If it is torch's: call this before a use. See `interop.pytorch.Owner.notice`.
        self.notice: Callable[[Memory], bool] | None = None
        self.writer: Epoch | None = None  # of the last work that may have written it
        self.readers: tuple[Epoch, ...] = ()  # of reads since then, one for each queue
        self.owner: Epoch | None = None  # work in this epoch may write it with no more ordering
        self.reader: Epoch | None = None  # and work in this one may read it
        self.foreign: Queue | None = None  # the queue on which another library may be using it
        self.untracked = False  # work that no epoch records may be using it
        # Once it has been in a `write_value` or `wait_value`, its uses are no longer ordered.
        self.is_semaphore = False
        self.posted: dict[int, int] | None = None  # by address, the last `write_value` started
        self.signal: Any = None  # the mark after the last launch or copy that wrote it

    is_exposed = True  # something other than cubepy may write it

    def expose(self) -> None:
        """Another library is given its address."""

    def uses(self) -> tuple[Epoch, ...]:
        return (self.writer, *self.readers) if self.writer else self.readers

    def share_with(self, queue: Queue) -> None:
        self.foreign, self.owner, self.reader = queue, None, None


class Block(NamedTuple):
    """Memory as the device gives it. Its size is one of the pool's classes."""

    handle: Any
    address: int
    size: int


class Pooled(Memory):
    __slots__ = ("block", "is_exposed", "number", "pool")
    block: Block
    pool: Pool
    number: int  # from `allocation_count`

    def expose(self) -> None:
        if self.on_write is not None:  # a tape copies what it still needs
            self.on_write()
        self.is_exposed = True

    def __del__(self) -> None:
        if hasattr(self, "pool"):  # unless its making was interrupted
            self.pool.give_back(self)


class Imported(Memory):
    """Another library's memory, which is let go only once the device is done with it."""

    __slots__ = ("pool",)
    pool: Pool

    def __del__(self) -> None:
        if hasattr(self, "pool"):  # unless its making was interrupted
            self.pool.dropped_imports.append((self.handle, self.uses()))


class MemoryUsage(NamedTuple):
    """Bytes of a device's memory that a client holds."""

    used: int
    """By tensors."""
    cached: int
    """For reuse."""


@functools.lru_cache(1024)
def size_class(size: int) -> int:
    """The size of the block to use. There are eight for each doubling, so little is wasted."""
    step = min(max(1 << max(size.bit_length() - 4, 0), _SMALLEST), _COARSEST)
    return max(round_up(size, step), _SMALLEST)


_Free = deque[tuple[Block, "tuple[Epoch, ...]"]]


class Pool:
    """Keeps freed blocks by size, and by the queue that used them.

    That queue gets one back at once, since its work keeps its order. Any other gets it only when
    the device has finished with it.
    """

    def __init__(self, client: Client, most_cached: int) -> None:
        self.client, self.most_cached = client, most_cached
        self._cached = 0  # bytes in free blocks, roughly: `give_back` adds to it with no lock
        self.reserved = 0  # bytes in all blocks, used or free
        # Other libraries' arrays, kept alive until the epochs that use them are over.
        self.dropped_imports: deque[tuple[Any, tuple[Epoch, ...]]] = deque()
        self._free: dict[int, dict[Queue | None, _Free]] = {}
        self._untracked: deque[Block] = deque()  # never reused, since their uses are unknown
        self._dropped: deque[int] = deque()  # sizes that are still to come off `reserved`
        self._lock = new_lock()
        self._keeps_all = False

    @contextmanager
    def freeing_nothing(self) -> Iterator[None]:
        """Within it no block goes back to the device, and other threads wait to allocate."""
        with self._lock:
            self._keeps_all = True
            try:
                yield
            finally:
                self._keeps_all = False

    def give_back(self, memory: Pooled) -> None:
        """The collector calls this at any moment, so it takes no lock and calls no driver."""
        block, uses = memory.block, memory.uses()
        if self.client._blocks_free_themselves and self._cached + block.size > self.most_cached:
            self._dropped.append(block.size)
            return
        self._cached += block.size
        if memory.untracked:
            self._untracked.append(block)
        else:
            if memory.foreign:
                uses += (memory.foreign.epoch,)
            # Not `any(...)`: Python 3.14 crashes on that in its last collection, at exit.
            queue = uses[0].queue if uses else None
            for epoch in uses:
                queue = queue if epoch.queue is queue else None
            if (free := self._free[block.size].get(queue)) is None:
                free = self._free[block.size].setdefault(queue, deque())
            free.append((block, uses))

    def allocate(self, size: int, queue: Queue) -> Memory:
        rounded = min(size_class(size), self.client.properties.max_tensor_bytes)
        with self._lock:
            if reused := self._reuse(rounded, queue):
                self._cached -= rounded
            block, writer = reused or (self._new(rounded, size), None)
        memory = Pooled(block.handle, block.address, size)
        memory.block, memory.writer, memory.pool = block, writer, self
        memory.owner = memory.reader = writer
        memory.is_exposed, memory.number = False, allocation_count()
        return memory

    def _reuse(self, size: int, queue: Queue) -> tuple[Block, Epoch | None] | None:
        by_queue = self._free.get(size) or self._free.setdefault(size, {})
        if own := by_queue.get(queue):
            block, uses = own.pop()
            return block, uses[-1]
        for free in list(by_queue.values()):
            if free and all(epoch.is_over() for epoch in free[0][1]):
                return free.popleft()[0], None
            free.rotate(-1)
        return None

    def _new(self, size: int, asked: int) -> Block:
        self.release_imports()
        self._forget_dropped()
        room = self.most_cached - size * self.client._blocks_free_themselves
        crowded = self._cached > max(room, 0)
        # Freeing waits for the device, which would hang while the device waits for a value.
        wanted = (crowded or len(self._untracked) > 8) and not self._keeps_all
        if wanted and not self.client._has_blocked_work():
            self.trim()
        try:
            block = self.client._new_block(size)
        except OutOfMemoryError:
            self.trim()
            try:
                block = self.client._new_block(size)
            except OutOfMemoryError:
                raise OutOfMemoryError(
                    f"cannot allocate {asked:,} bytes on {self.client.name}: it is out of memory, "
                    f"with {self.usage().used:,} bytes in cubepy's tensors"
                ) from None
        self.reserved += size
        return block

    def _lists(self) -> list[_Free]:
        return [free for by_queue in list(self._free.values()) for free in list(by_queue.values())]

    def _forget_dropped(self) -> None:
        while self._dropped:
            self.reserved -= self._dropped.pop()

    def usage(self) -> MemoryUsage:
        with self._lock:
            self._forget_dropped()
            cached = sum(len(free) * free[0][0].size for free in self._lists() if free)
            cached += sum(block.size for block in self._untracked.copy())
            return MemoryUsage(self.reserved - cached, cached)

    def trim(self) -> None:
        """Gives every free block back to the device."""
        with self._lock:
            blocks = [free.pop()[0] for free in self._lists() for _ in range(len(free))]
            blocks += [self._untracked.pop() for _ in range(len(self._untracked))]
            self.reserved -= sum(block.size for block in blocks)
            self._cached = 0
            self.client._free_blocks(blocks)

    def release_imports(self) -> None:
        """Lets go of the dropped imports that the device has finished with."""
        with self._lock:
            dropped = self.dropped_imports
            while dropped:
                if not all(epoch.is_over() for epoch in dropped[0][1]):
                    return
                dropped.popleft()
