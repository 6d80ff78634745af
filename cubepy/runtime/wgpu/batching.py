"""Decides when gathered commands are submitted. A submission idles a GPU for some 20 microseconds.

A "load" here is a workload, not a read: enough launches to be worth a submission. One that comes
alone is submitted at once. Loads in quick succession are submitted in batches of 1, 2, 4..., so
that the device has earlier ones to do meanwhile. A display driver's watchdog kills a batch that
takes seconds, so batches grow only while waits show that the loads are quick.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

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
