"""Marks in a wgpu device's work, with the device's own time where it can tell it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import numpy as np
import wgpu

from cubepy.runtime.batching import Mark
from cubepy.runtime.wgpu.native import Device, lib

_QUERIES_AT_ONCE = 256
_RESOLVED_BYTES = 256


class Clock:
    def __init__(self, device: Device, has_timestamps: bool) -> None:
        self.device, self.has_timestamps = device, has_timestamps
        self._spare: deque[tuple[Any, int]] = deque()
        self._origin: int | None = None
        self._resolved: Any = None

    def mark(self, timed: bool) -> Mark:
        device = self.device
        with device.lock:
            mark = Mark(device.batch)
            if timed and self.has_timestamps:
                if not self._spare:
                    queries = device.device.create_query_set(
                        type="timestamp", count=_QUERIES_AT_ONCE
                    )
                    self._spare += [(queries, n) for n in range(_QUERIES_AT_ONCE)]
                mark.query, mark.spare = self._spare.popleft(), self._spare
                device.timestamp(*mark.query)
            elif timed:
                device.wait(device.flush())
                mark.seconds = time.perf_counter()
        return mark

    def seconds(self, mark: Mark) -> float:
        device = self.device
        with device.lock:
            if mark.seconds is None:
                assert mark.query
                if self._resolved is None:
                    usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
                    self._resolved = device.buffer(_RESOLVED_BYTES, usage)
                queries, index = mark.query
                lib.wgpuCommandEncoderResolveQuerySet(
                    device.commands(), queries._internal, index, 1, self._resolved, 0
                )
                ticks = int(device.read([(self._resolved, 0, 8)])[0].view(np.uint64)[0])
                self._origin = ticks if self._origin is None else self._origin
                period = lib.wgpuQueueGetTimestampPeriod(device.queue)
                mark.seconds = (ticks - self._origin) * period * 1e-9
            return float(mark.seconds)
