"""What lies behind a stream: work in order, and the ordering between queues that share memory.

A queue's work is cut into epochs, and memory remembers the epochs that last used it. Work on memory
that its own epoch already owns starts at once. Otherwise the other queue's epoch is closed, which
puts a mark on the device, and this queue waits for that mark.

While a queue waits for a value, the host may hold its work in a backlog.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from cubepy.errors import DeviceError, LaunchError
from cubepy.runtime import workers
from cubepy.runtime.memory import Memory
from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.tensor import Tensor

T = TypeVar("T")
Work = Callable[[], object]
Purpose = Literal["order", "wait", "time"]

NEVER = object()  # no memory's owner
_KEPT_VIEWS = 4096
_POLL_SECONDS = 0.002
_tagging = new_lock()


class Epoch:
    """A queue's work up to some point."""

    __slots__ = ("issued", "mark", "may_block", "number", "queue")

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.number = 0  # among its queue's, from 1, once it is closed
        self.issued = False  # the device has been given all of it
        self.may_block = False
        self.mark: Any = None

    def close(self) -> None:
        if not self.number:
            with self.queue.lock:
                if self is self.queue.epoch:
                    self.queue.close_epoch()

    def is_over(self) -> bool:
        """Whether other work on its memory may start, on any queue. It never waits."""
        queue = self.queue
        if not self.number:
            if not queue.lock.acquire(blocking=False):
                return False
            try:
                self.close()
            finally:
                queue.lock.release()
        return self.issued and (queue.client._in_order or queue.client._passed(self.mark))

    def wait(self) -> None:
        self.queue.client._require_alive()
        _advance_until(self.queue.client, lambda: self.issued)
        self.queue.client._wait_for(self.mark)


class _OwnBuffers(dict[str, "Tensor[Any]"]):
    """The buffers that kernels need besides their arguments, each made on first use."""

    def __init__(self, client: Client) -> None:
        self.client = client

    def __missing__(self, name: str) -> Tensor[Any]:
        client = self.client
        with client._setting_up():
            buffer = client._internal.run(lambda: client.zeros(client._own_words[name], np.uint32))
            if not client._in_order:
                client._internal.mark("order").wait()
        return self.setdefault(name, buffer)


class Queue:
    recording = False

    def __init__(self, client: Client, handle: Any, priority: int = 0) -> None:
        self.client, self.handle, self.priority = client, handle, priority
        self.lock = new_lock()
        self.epoch = Epoch(self)
        self.ready: object = self.epoch  # the epoch, unless work cannot start at once
        self.backlog: deque[tuple[Callable[[], bool] | None, Work | None]] = deque()
        self.may_block = False  # it may be waiting for a value that only later work will write
        self.private = False  # its faults are one operation's alone
        self.upstream: set[Queue] = set()  # whose work it has waited for since its last report
        self.error: Exception | None = None  # of work from the backlog
        self.buffers = _OwnBuffers(client)
        self.views: dict[Hashable, Tensor[Any]] = {}  # of other libraries' arrays
        self.report = client._new_report()
        self.report_address = ctypes.addressof(self.report)
        self._marks = self._marks_issued = 0
        self._last_wait_at = 0  # how many marks the device had been given at the latest gate
        self._followed: dict[Queue, int] = {}
        self._advancing = False

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` with this as the client's current queue."""
        current = self.client._current
        if current.get() is self:
            return work()
        token = current.set(self)
        try:
            return work()
        finally:
            current.reset(token)

    def remember(self, key: Hashable, view: Tensor[Any]) -> Tensor[Any]:
        if len(self.views) >= _KEPT_VIEWS:
            self.views.clear()
        self.views[key] = view
        return view

    def _do(self, work: Work) -> None:
        if self.backlog:
            self.backlog.append((None, work))
        else:
            self.run(work)

    def submit(
        self, work: Work | None, reads: Sequence[Memory] = (), writes: Sequence[Memory] = ()
    ) -> None:
        """Starts `work` after this queue's, and after all other work that conflicts with it."""
        self.client._require_alive()
        earlier, lenders, signals = self._conflicts(reads, writes)
        with self.lock:
            for epoch in earlier:
                self.follow(epoch)
            self._tag(reads, writes)
            if work is not None:
                self._do(
                    functools.partial(_signalling, self.client, work, writes) if signals else work
                )
        for lender in lenders:
            lender.follow(self.mark("order"))
        if signals:
            advance(self.client)
        # Another library's streams cannot be ordered with work that is still on the host.
        if self.backlog and any(memory.foreign for memory in (*reads, *writes)):
            self.client._release_backlogs()

    def follow_writers(self, memories: Sequence[Memory]) -> None:
        """Orders a read that the host is about to wait for, and which so needs no record."""
        self.client._require_alive()
        earlier = self._conflicts(memories, ())[0]
        with self.lock:
            for epoch in earlier:
                self.follow(epoch)

    def _conflicts(
        self, reads: Sequence[Memory], writes: Sequence[Memory]
    ) -> tuple[list[Epoch], set[Queue], bool]:
        """It takes other queues' locks, so this queue's must not be held."""
        earlier, lenders, signals = [], set(), False
        for memory in (*reads, *writes):
            if (writer := memory.writer) is not None and writer.queue is not self:
                earlier.append(writer)
            if memory.is_semaphore:
                signals = True
            elif memory.foreign is not None and memory.foreign is not self:
                lenders.add(memory.foreign)
        for memory in writes:
            if memory.readers:
                earlier += [epoch for epoch in memory.readers if epoch.queue is not self]
        for epoch in earlier:
            epoch.close()
        if lenders:
            earlier += [lender.mark("order") for lender in lenders]
        return earlier, lenders, signals

    def _tag(self, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        epoch = self.epoch
        with _tagging:
            for memory in reads:
                if memory.is_semaphore:
                    continue
                token = epoch if memory.foreign is None or memory.foreign is self else None
                writer = memory.writer
                if not memory.readers and writer is not None and writer is epoch:
                    memory.owner = memory.reader = token
                else:
                    others = [use for use in memory.readers if use.queue is not self]
                    memory.readers, memory.owner, memory.reader = (*others, epoch), None, token
            for memory in writes:
                if not memory.is_semaphore:
                    token = epoch if memory.foreign is None or memory.foreign is self else None
                    memory.writer, memory.readers = epoch, ()
                    memory.owner = memory.reader = token

    def follow(self, epoch: Epoch) -> None:
        """Makes later work wait for a closed epoch."""
        other = epoch.queue
        with self.lock:
            if other is self or self._followed.get(other, 0) >= epoch.number:
                return
            self._followed[other] = epoch.number
            if not other.private:
                self.upstream |= {other, *other.upstream.copy()} - {self}
            if not epoch.issued:
                self.hold_until(lambda: epoch.issued)
            if not self.client._in_order:
                self._do(lambda: self._follow_on_device(epoch))

    def _follow_on_device(self, epoch: Epoch) -> None:
        self.client._follow(self, epoch.mark)
        if epoch.may_block:
            self.note_device_wait()

    def mark(self, purpose: Purpose, epoch: Epoch | None = None) -> Epoch:
        """The work so far, as a closed epoch."""
        closed = epoch or Epoch(self)

        def issue() -> None:
            closed.mark = self.client._mark(purpose)
            self._marks_issued += 1
            closed.may_block, closed.issued = self.may_block, True

        self.client._require_alive()
        with self.lock:
            self._do(issue)
            closed.number = self._marks = self._marks + 1
        return closed

    def close_epoch(self) -> None:
        with self.lock:
            closed = self.mark("order", self.epoch)
            self.epoch = Epoch(self)
            if self.ready is closed:
                self.ready = self.epoch

    def hold_until(self, test: Callable[[], bool]) -> None:
        with self.lock:
            self.backlog.append((test, None))
            self.ready = NEVER
            self.client._held.add(self)

    def advance(self) -> bool:
        """Starts what it can of the backlog, and says whether there was any such."""
        if self._advancing or not self.lock.acquire(blocking=False):
            return False
        self._advancing, before = True, len(self.backlog)
        try:
            while self.backlog:
                test, work = self.backlog[0]
                if test is not None and not self.run(test):
                    break
                try:
                    if work is not None:
                        self.run(work)
                except Exception as error:
                    self.error = self.error or error
                self.backlog.popleft()
            else:
                self.ready = self.epoch
                self.client._held.discard(self)
            return len(self.backlog) < before
        finally:
            self._advancing = False
            self.lock.release()

    def wait_unlocked(self) -> None:
        """Waits for the work so far, without spinning and without holding a lock."""
        epoch = self.mark("wait")
        epoch.wait()
        with self.lock:
            self.may_block &= self._last_wait_at >= epoch.number

    def note_device_wait(self) -> None:
        """Notes that the device now waits for a value."""
        with self.lock:
            self.may_block = True
            self._last_wait_at = self._marks_issued

    def is_idle(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        try:
            return not self.backlog and self.client._is_idle(self)
        finally:
            self.lock.release()

    def refuse_while_recording(self, what: str) -> None:
        if self.recording:
            raise LaunchError(f"{what} cannot be part of a graph: do it outside the `with` block")


def _signalling(client: Client, work: Work, writes: Sequence[Memory]) -> None:
    work()
    for memory in writes:
        if memory.is_semaphore:
            memory.signal = client._mark("order")


def advance(client: Client) -> bool:
    """Starts all held work that has been released."""
    moved = False
    while client._held and any([queue.advance() for queue in list(client._held)]):
        moved = True
    return moved


def _advance_until(client: Client, done: Callable[[], bool]) -> None:
    while not done():
        alone = workers.is_only_thread()
        if advance(client) or done():
            continue
        if alone and not client._release_backlogs():
            raise DeviceError(
                f"a stream of {client.name} waits for a value that nothing is left to write: "
                "write it before waiting for that stream, or from another thread"
            )
        time.sleep(_POLL_SECONDS)
