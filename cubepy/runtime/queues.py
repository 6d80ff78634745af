"""What lies behind a stream: work in order, and the ordering between queues that share memory.

A queue's work is divided into epochs, and each allocation remembers the epochs that last read and
wrote it. Work on memory that the queue's current epoch already owns starts at once. Otherwise the
other queue's epoch is closed, which records a mark (a CUDA event, say) on the device, and this
queue waits for that mark.

After a `wait_value`, the host keeps a queue's work in a backlog until the wait can end.

Ctrl-C may come between any two statements here. They are ordered so that it can leave work more
ordered than it need be, but never less.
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
from cubepy.support.interrupts import if_unlocked, with_cleanup, with_ctrl_c_deferred, with_value
from cubepy.support.locks import new_lock

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.tensor import Tensor

T = TypeVar("T")
Work = Callable[[], object]
Purpose = Literal["order", "wait", "time"]  # of a mark: for a queue or the host to wait, or a clock

NEVER = object()  # owns no memory, so as `Queue.ready` it sends every launch through `submit`
_KEPT_VIEWS = 4096
_POLL_SECONDS = 0.002
_INTERRUPTED = "work that had waited for a value was interrupted, so its results are incomplete"
_tagging = new_lock()


class Epoch:
    """A queue's work up to some point. It is open while more work can join it."""

    __slots__ = ("issued", "mark", "may_block", "number", "queue")

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.number = 0  # 0 while it is open; then its place among the queue's marks, from 1
        self.issued = False  # the device has been given all of its work, and its mark
        self.may_block = False  # the queue's `may_block` when it was issued
        self.mark: Any = None

    def close(self) -> bool:
        if not self.number:
            with self.queue.lock:
                if not self.number:
                    self.queue.close_epoch(self)
        return True

    def is_over(self) -> bool:
        """Whether other work on its memory may start, on any queue. It never waits."""
        if not (self.number or if_unlocked(self.queue.lock, self.close)):
            return False
        client = self.queue.client
        return self.issued and (client._in_order or client._passed(self.mark))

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

        def create() -> Tensor[Any]:
            buffer = client._internal.run(lambda: client.zeros(client._own_words[name], np.uint32))
            if not client._in_order:
                client._internal.mark("order").wait()
            return buffer

        return self.setdefault(name, client._outside_capture(create))


class Queue:
    """The state of one stream. Its lock is held while work is given to the device."""

    recording = False  # it is a graph's recorder, which keeps work and does not start it

    def __init__(self, client: Client, handle: Any, priority: int = 0) -> None:
        self.client, self.handle, self.priority = client, handle, priority
        self.lock = new_lock()
        self.epoch = Epoch(self)
        self.ready: object = self.epoch  # the open epoch, or NEVER while there is a backlog
        # Each entry is a test that must pass before the rest may start, or else work.
        self.backlog: deque[tuple[Callable[[], bool] | None, Work | None]] = deque()
        self.may_block = False  # the device may be waiting for a value that is not yet written
        self.private = False  # it belongs to one thread, and other queues do not raise its faults
        self.upstream: set[Queue] = set()  # queues that it has followed, whose faults it raises
        self.error: Exception | None = None  # for the next wait to raise
        self.buffers = _OwnBuffers(client)
        self.views: dict[Hashable, Tensor[Any]] = {}  # of other libraries' arrays; see `remember`
        self.report = client._new_report()  # where a kernel's fault is written, by `StatusWord`
        self.report_address = ctypes.addressof(self.report)
        self._marks = self._marks_issued = 0
        self._last_wait_at = 0  # `_marks_issued` when the device was last given a `wait_value`
        self._followed: dict[Queue, int] = {}  # the latest of each one's epochs that it waits for
        self._advancing = False

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` with this as the client's current queue."""
        current = self.client._current
        return work() if current.get() is self else with_value(current, self, work)

    def remember(self, key: Hashable, view: Tensor[Any]) -> Tensor[Any]:
        """Caches a view of another library's array, by its address and layout."""
        if len(self.views) >= _KEPT_VIEWS:
            self.views.clear()
        self.views[key] = view
        return view

    def _start_or_hold(self, work: Work) -> None:
        if self.backlog:
            self.backlog.append((None, work))
        else:
            self.run(work)

    def submit(
        self, work: Work | None, reads: Sequence[Memory] = (), writes: Sequence[Memory] = ()
    ) -> None:
        """Starts `work` after this queue's, and after all other work that conflicts with it.

        With no work, it only orders the queue as if something used that memory.
        """
        self.client._require_alive()
        earlier, foreign_queues, signals = self._conflicts(reads, writes)
        if work is not None:
            for memory in writes:
                if memory.on_write is not None:
                    memory.on_write()
            if signals:
                work = functools.partial(_signalling, self.client, work, writes)
        if foreign_queues:
            start = functools.partial(self._start_after, earlier, work, reads, writes)
            with_cleanup(start, functools.partial(self._precede, foreign_queues))
        else:
            self._start_after(earlier, work, reads, writes)
        if signals:
            advance(self.client)
        # Another library's streams cannot be ordered with work that is still on the host.
        if self.backlog and any(memory.foreign for memory in (*reads, *writes)):
            self.client._release_backlogs()

    def _start_after(
        self,
        earlier: list[Epoch],
        work: Work | None,
        reads: Sequence[Memory],
        writes: Sequence[Memory],
    ) -> None:
        with self.lock:
            for epoch in earlier:
                self.follow(epoch)
            self._tag(reads, writes)
            if work is not None:
                self._start_or_hold(work)

    def _precede(self, others: set[Queue]) -> None:
        """Makes the other queues' later work wait for this one's so far."""
        for other in others:
            other.follow(self.mark("order"))

    def follow_writers(self, memories: Sequence[Memory]) -> None:
        """Orders a read by the host. It ends before any later work, so it need not be recorded."""
        self.client._require_alive()
        earlier = self._conflicts(memories, ())[0]
        with self.lock:
            for epoch in earlier:
                self.follow(epoch)

    def _conflicts(
        self, reads: Sequence[Memory], writes: Sequence[Memory]
    ) -> tuple[list[Epoch], set[Queue], bool]:
        """The closed epochs to wait for, the queues on which other libraries use the memory, and
        whether any of it is a semaphore. It takes other queues' locks, so do not hold this one's.
        """
        earlier, foreign_queues, signals = [], set(), False
        for memory in (*reads, *writes):
            if (writer := memory.writer) is not None and writer.queue is not self:
                earlier.append(writer)
            if memory.is_semaphore:
                signals = True
            elif memory.foreign is not None and memory.foreign is not self:
                foreign_queues.add(memory.foreign)
        for memory in writes:
            if memory.readers:
                earlier += [epoch for epoch in memory.readers if epoch.queue is not self]
        for epoch in earlier:
            epoch.close()
        if foreign_queues:
            earlier += [queue.mark("order") for queue in foreign_queues]
        return earlier, foreign_queues, signals

    def _tag(self, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        """Records that the open epoch uses the memory.

        Memory that another library uses on another queue gets no owner, since each later use must
        be ordered with that queue anew.
        """
        epoch = self.epoch
        with _tagging:
            for memory in reads:
                if memory.is_semaphore:
                    continue
                owner = epoch if memory.foreign is None or memory.foreign is self else None
                if not memory.readers and memory.writer is epoch:
                    memory.owner = memory.reader = owner
                else:
                    others = [use for use in memory.readers if use.queue is not self]
                    memory.readers, memory.owner, memory.reader = (*others, epoch), None, owner
            for memory in writes:
                if not memory.is_semaphore:
                    owner = epoch if memory.foreign is None or memory.foreign is self else None
                    memory.writer, memory.readers = epoch, ()
                    memory.owner = memory.reader = owner

    def follow(self, epoch: Epoch) -> None:
        """Makes later work wait for a closed epoch."""
        other = epoch.queue
        with self.lock:
            if other is self or self._followed.get(other, 0) >= epoch.number:
                return
            if not other.private:
                self.upstream |= {other, *other.upstream.copy()} - {self}
            if not epoch.issued:
                self.hold_until(lambda: epoch.issued)
            if not self.client._in_order:
                self._start_or_hold(lambda: self._follow_on_device(epoch))
            self._followed[other] = epoch.number

    def _follow_on_device(self, epoch: Epoch) -> None:
        if epoch.may_block:
            self.note_device_wait()
        self.client._follow(self, epoch.mark)

    def mark(self, purpose: Purpose, epoch: Epoch | None = None) -> Epoch:
        """The work so far, as a closed epoch: the one given, or a new one."""
        closed = epoch or Epoch(self)

        def issue() -> None:
            closed.mark = self.client._mark(purpose)
            self._marks_issued = number
            closed.may_block, closed.issued = self.may_block, True

        self.client._require_alive()
        with self.lock:
            number = self._marks = self._marks + 1
            self._start_or_hold(issue)
            closed.number = number
        return closed

    def close_epoch(self, epoch: Epoch) -> None:
        """Hold the lock. The next epoch opens first, so that no work joins one that is marked."""
        if epoch is self.epoch:
            following = Epoch(self)
            self.epoch, self.ready = following, (following if self.ready is epoch else self.ready)
        self.mark("order", epoch)

    def hold_until(self, test: Callable[[], bool]) -> None:
        """Keeps later work in the backlog until the test passes."""
        with self.lock:
            self.client._held.add(self)
            self.ready = NEVER
            self.backlog.append((test, None))

    def advance(self) -> bool:
        """Starts what it can of the backlog, and says whether it got any further."""

        def leave() -> None:
            self._advancing = False

        # A test or a piece of work may come back here, in the same thread.
        return if_unlocked(
            self.lock, lambda: not self._advancing and with_cleanup(self._drain, leave)
        )

    def _drain(self) -> bool:
        self._advancing, before = True, len(self.backlog)
        while self.backlog:
            if (test := self.backlog[0][0]) is None:
                # Its caller has been told that it will run, so it must run exactly once.
                with_ctrl_c_deferred(self._start_oldest)
            elif self.run(test):
                self.backlog.popleft()
            else:
                return len(self.backlog) < before
        self.ready = self.epoch
        self.client._held.discard(self)
        return before > 0

    def _start_oldest(self) -> None:
        work = self.backlog[0][1]
        assert work is not None
        try:
            self.run(work)
        except Exception as error:
            self.error = self.error or error
        except BaseException:
            self.error = self.error or DeviceError(_INTERRUPTED)
            raise
        finally:
            self.backlog.popleft()

    def wait_unlocked(self) -> None:
        """Waits for the work so far. It sleeps and holds no lock, so other threads can go on."""
        epoch = self.mark("wait")
        epoch.wait()
        with self.lock:
            self.may_block &= self._last_wait_at >= epoch.number

    def note_device_wait(self) -> None:
        """Notes that the device is being given a `wait_value`, which it may not pass for long."""
        with self.lock:
            self._last_wait_at = self._marks_issued
            self.may_block = True

    def is_idle(self) -> bool:
        """Whether all its work is known to be done. It never waits."""
        return if_unlocked(self.lock, lambda: not self.backlog and self.client._is_idle(self))

    def refuse_while_recording(self, what: str) -> None:
        if self.recording:
            raise LaunchError(f"{what} cannot be part of a graph: do it outside the `with` block")


def _signalling(client: Client, work: Work, writes: Sequence[Memory]) -> None:
    """Starts work that may release a `wait_value`, and notes when it will have done so."""
    work()
    for memory in writes:
        if memory.is_semaphore:
            memory.signal = client._mark("order")


def advance(client: Client) -> bool:
    """Starts all the work in backlogs that has been released, and says whether there was any."""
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
