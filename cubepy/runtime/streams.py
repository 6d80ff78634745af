"""Streams, events, and the memory operations by which one stream releases another."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from contextvars import ContextVar, Token
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cubepy.errors import (
    ArgumentIndexError,
    ArgumentTypeError,
    ArgumentValueError,
    FeatureNotSupported,
)
from cubepy.runtime import waiting
from cubepy.runtime.queues import Epoch, Queue, advance
from cubepy.runtime.tensor import Tensor

MOST_BATCHED = 255
COMPARISONS = (">=", "==", "&", "nor")  # in the order of the driver's flags
FLUSH, _NO_BARRIER = 1 << 30, 1

# The streams whose `with` blocks are open, each with what restores the one before.
_entered: ContextVar[tuple[tuple[Stream, Token[Queue]], ...]] = ContextVar("entered", default=())


class Event:
    """A point in a stream's work. `stream.record()` makes one."""

    __slots__ = ("_epoch", "client")

    def __init__(self, epoch: Epoch) -> None:
        self._epoch, self.client = epoch, epoch.queue.client

    def sync(self) -> None:
        """Waits until the device reaches it."""
        self._epoch.wait()

    def done(self) -> bool:
        """Whether the device has reached it. It does not wait."""
        self.client._require_alive()
        advance(self.client)
        return self._epoch.issued and self.client._passed(self._epoch.mark)

    def elapsed(self, later: Event) -> float:
        """Seconds from this event to `later`, by the device's clock. It waits for both."""
        if not isinstance(later, Event) or later.client is not self.client:
            raise ArgumentTypeError(f"expected an event of {self.client.name}, not {later!r}")
        later.sync()
        self.sync()
        return self.client._elapsed(self._epoch.mark, later._epoch.mark)

    def __repr__(self) -> str:
        return f"<cubepy event on {self.client.name}>"


class Stream:
    """Work that keeps its order. Within `with stream:`, all of its client's work goes to it."""

    __slots__ = ("__weakref__", "_queue", "client")

    def __init__(self, queue: Queue) -> None:
        self._queue, self.client = queue, queue.client

    @property
    def priority(self) -> int:
        """The priority that it was made with."""
        return self._queue.priority

    @property
    def handle(self) -> int:
        """The `CUstream`, for other libraries."""
        if self._queue.handle is None:
            raise FeatureNotSupported(f"the streams of {self.client.name} have no handle", "handle")
        self.client._share_stream(self._queue)
        return int(self._queue.handle)

    def __enter__(self) -> Stream:
        current = self.client._current
        token = current.set(current.get() if current.get().recording else self._queue)
        _entered.set((*_entered.get(), (self, token)))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = list(_entered.get())
        latest = max(n for n, (stream, _) in enumerate(entered) if stream is self)
        self.client._current.reset(entered.pop(latest)[1])
        _entered.set(tuple(entered))

    def _direct(self, what: str) -> Queue:
        """Its queue, for something that cannot be recorded into a graph."""
        self.client._current.get().refuse_while_recording(what)
        return self._queue

    def sync(self) -> None:
        """Waits for its work, and raises the first fault in it."""
        waiting.finish(self._direct("a wait for the device"))

    def record(self) -> Event:
        """An event that is reached when the work so far is done."""
        return Event(self._direct("an event").mark("time"))

    def wait(self, event: Event) -> None:
        """Makes later work wait for the event. For another client's event, the host waits."""
        if not isinstance(event, Event):
            raise ArgumentTypeError(f"wait() needs an event, not {type(event).__name__}")
        queue = self._direct("an event")
        if event.client is self.client:
            self.client._require_alive()
            queue.follow(event._epoch)
        else:
            event.sync()

    def batch_mem_op(self, operations: Iterable[MemoryOperation], flags: int = 0) -> None:
        """Does each `write_value` and `wait_value` in turn, in this stream's order."""
        queue = self._direct("a batch of memory operations")
        if not np.iterable(operations) or isinstance(operations, MemoryOperation):
            raise ArgumentTypeError("batch_mem_op() needs a list of write_value and wait_value")
        batch = list(operations)
        if flags != 0:
            raise ArgumentValueError(f"the flags of a batch must be 0, not {flags!r}")
        if len(batch) > MOST_BATCHED:
            raise ArgumentValueError(
                f"a batch of {len(batch)} operations is over the limit of {MOST_BATCHED}"
            )
        for n, operation in enumerate(batch):
            if not isinstance(operation, MemoryOperation):
                raise ArgumentTypeError(
                    f"item {n} of the batch must be a write_value or wait_value, not {operation!r}"
                )
            if operation.cell.client is not self.client:
                raise ArgumentValueError(
                    f"item {n} of the batch is on a tensor of {operation.cell.client.name}, "
                    f"but the stream is on {self.client.name}"
                )
        memories = [operation.cell._memory for operation in batch]
        for memory in memories:
            memory.owner = memory.reader = None
            memory.is_semaphore = memory.untracked = True
        for operation in batch:
            if not operation.comparison and (on_write := operation.cell._memory.on_write):
                on_write()
        if batch:
            queue.submit(None, writes=memories)
            self.client._batch(queue, batch)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a stream cannot be pickled, and nor can a launcher that names one")

    def __repr__(self) -> str:
        return f"<cubepy stream on {self.client.name}>"


class MemoryOperation(NamedTuple):
    """What `write_value` and `wait_value` give."""

    cell: Tensor[Any]
    bits: int
    comparison: str | None  # None for a write
    flags: int

    def read(self) -> int:
        """The cell's bits, once the current queue's work is done."""
        return int.from_bytes(self.cell.client._download([self.cell])[0].tobytes(), sys.byteorder)

    def is_met(self, found: int) -> bool:
        width = 8 * self.cell.dtype.itemsize
        ones = (1 << width) - 1
        return {
            ">=": not (found - self.bits) >> width - 1 & 1,  # cyclic, as on CUDA
            "==": found == self.bits,
            "&": found & self.bits != 0,
            "nor": found | self.bits != ones,
        }[self.comparison or ""]


def write_value(tensor: Tensor[Any], index: Any, value: int, flags: int = 0) -> MemoryOperation:
    """For `stream.batch_mem_op`: stores `value` in one item of 32- or 64-bit integers."""
    cell = _cell(tensor, index)
    if why := cell._layout.read_only:
        raise ArgumentValueError(f"cannot write to this tensor: it is {why}")
    return MemoryOperation(cell, _bits(cell, value), None, _flags(flags, _NO_BARRIER))


def wait_value(
    tensor: Tensor[Any], index: Any, value: int, op: str = ">=", flags: int = 0
) -> MemoryOperation:
    """For `stream.batch_mem_op`: holds the stream until `tensor[index] op value`.

    `op` is `">="` (of the wrapped difference), `"=="`, `"&"` or `"nor"`.
    """
    cell = _cell(tensor, index)
    if not isinstance(op, str) or op not in COMPARISONS:
        raise ArgumentValueError(f"op must be one of {', '.join(COMPARISONS)}, not {op!r}")
    flags = _flags(flags, FLUSH | 3)
    if flags & 3 and op not in (">=", COMPARISONS[flags & 3]):
        raise ArgumentValueError(f"op is {op!r}, but flags ask for {COMPARISONS[flags & 3]!r}")
    comparison = COMPARISONS[flags & 3] if flags & 3 else op
    return MemoryOperation(cell, _bits(cell, value), comparison, flags)


def _cell(tensor: Tensor[Any], index: Any) -> Tensor[Any]:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"expected a cubepy tensor, not {type(tensor).__name__}")
    if tensor.dtype.kind not in "iu" or tensor.dtype.itemsize < 4:
        raise ArgumentTypeError(
            f"a stream reads and writes 32- and 64-bit integers, not {tensor.dtype}"
        )
    flat = not isinstance(index, tuple) and tensor._layout.contiguous
    cell: Tensor[Any] = (tensor.reshape(-1) if flat else tensor)[index]
    if cell.shape:
        raise ArgumentIndexError(f"{index!r} is not one item of a tensor of shape {tensor.shape}")
    return cell


def _bits(cell: Tensor[Any], value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"the value must be an integer, not {value!r}") from None
    limits = np.iinfo(cell.dtype)
    if not limits.min <= number <= limits.max:
        raise ArgumentValueError(f"{number} does not fit in {cell.dtype}")
    return number % (1 << limits.bits)


def _flags(flags: Any, known: int) -> int:
    if not isinstance(flags, int) or flags & ~known:
        raise ArgumentValueError(f"flags may have the bits {known:#x}, and cannot be {flags!r}")
    return int(flags)


def batch_on_host(queue: Queue, batch: list[MemoryOperation]) -> None:
    """Does the batch on the host, for a device that cannot write and wait for values itself."""
    client = queue.client

    def enqueue(operation: MemoryOperation) -> None:
        cell, size = operation.cell, operation.cell.dtype.itemsize
        if operation.comparison:
            queue.hold_until(lambda: operation.is_met(operation.read()))
            return
        data = np.array([operation.bits], f"u{size}").view(np.uint8)
        queue.submit(
            lambda: client._upload(cell._memory, cell._address - cell._memory.address, data)
        )

    for operation in batch:
        enqueue(operation)
        advance(client)
