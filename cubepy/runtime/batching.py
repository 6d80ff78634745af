"""Devices that gather commands into batches, as wgpu's and Vulkan's do, and when they submit them.

A submission idles a GPU for some 20 microseconds.

A "load" here is a workload, not a read: enough launches to be worth a submission. One that comes
alone is submitted at once. Loads in quick succession are submitted in batches of 1, 2, 4..., so
that the device has earlier ones to do meanwhile. A display driver's watchdog kills a batch that
takes seconds, so batches grow only while waits show that the loads are quick.
"""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

from cubepy.runtime.conversions import NDArray
from cubepy.support.locks import new_lock

_PAUSE = 0.0005  # seconds between loads, after which the next is a lone one
_QUICK = 0.01  # seconds for one load
_LARGEST_BATCH = 32


class Batching:
    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.is_quick = False
        self._clock = clock
        self._first = self._last = 0.0
        self._loads = 0  # since the device last caught up
        self._held, self._batch = 0, 1

    def is_due(self) -> bool:
        """Counts one more load, and says whether to submit now."""
        now = self._clock()
        if not self._loads:
            self._first = now
        if not (self._loads and self.is_quick and now - self._last < _PAUSE):
            self._batch = 1
        self._last = now
        self._loads += 1
        self._held += 1
        if self._held < self._batch:
            return False
        self._held, self._batch = 0, min(2 * self._batch, _LARGEST_BATCH)
        return True

    def caught_up(self) -> None:
        """Notes that a wait has just seen the device finish everything."""
        if loads := self._loads:
            self.is_quick = self._clock() - self._first < _QUICK * loads
            self._loads = self._held = 0


class BatchingDevice(abc.ABC):
    """Its commands run in the order given. A `buffer` is whatever the method of that name gives."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.batch = 1  # the number of the batch that is being gathered
        self.load = 0  # a guess at its operations
        self.batching = Batching()

    def add_load(self, operations: int, most: int) -> None:
        self.load += operations
        if self.load > most:
            self.loaded()

    def loaded(self) -> None:
        """The batch has gained enough work to be worth submitting. Hold the lock."""
        self.load = 0
        if self.batching.is_due():
            self.flush()

    @abc.abstractmethod
    def flush(self) -> int:
        """Submits the commands so far, and gives what to wait for."""

    @abc.abstractmethod
    def wait(self, submission: int) -> None:
        """Takes what `flush` gave."""

    @abc.abstractmethod
    def has_done(self, batch: int) -> bool:
        """It does not wait."""

    @abc.abstractmethod
    def buffer(self, size: int) -> Any:
        """Raises `OutOfMemoryError` if there is no room."""

    @abc.abstractmethod
    def clear(self, buffer: Any, size: int) -> None:
        """Sets its first bytes to zero, in whole words. Hold the lock."""

    @abc.abstractmethod
    def copy(self, source: Any, start: int, destination: Any, to: int, size: int) -> None:
        """Copies whole words between two buffers. Hold the lock."""

    @abc.abstractmethod
    def write(self, buffer: Any, start: int, data: NDArray) -> None:
        """Writes whole words. `data` may change once it returns."""

    @abc.abstractmethod
    def read(self, ranges: Sequence[tuple[Any, int, int]]) -> list[NDArray]:
        """Waits for all work, and gives the bytes of each buffer, start and size."""


class Mark:
    """A point in a batch. Its query for a timestamp goes back to `spare` when it is dropped."""

    __slots__ = ("batch", "query", "seconds", "spare")

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.query: tuple[Any, int] | None = None
        self.spare: deque[tuple[Any, int]] | None = None
        self.seconds: float | None = None

    def __del__(self) -> None:
        if self.query and self.spare is not None:
            self.spare.append(self.query)


class Clock(Protocol):
    def mark(self, timed: bool) -> Mark:
        """The point after the commands so far."""

    def seconds(self, mark: Mark) -> float:
        """When the device reached a timed mark, from any fixed origin. It waits for that."""
