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
_NOTHING = "@compute @workgroup_size(1) fn main() {}"


class Clock:
    def __init__(self, device: Device, has_timestamps: bool) -> None:
        self.device = device
        self._uses_timestamps = None if has_timestamps else False  # None until they are tried
        self._filler: Any = None  # a pipeline that does nothing, for passes that may not be empty
        self._spare: deque[tuple[Any, int]] = deque()
        self._origin: int | None = None
        self._resolved: Any = None

    def mark(self, timed: bool) -> Mark:
        device = self.device
        with device.lock:
            if timed and self._uses_timestamps is None:
                self._uses_timestamps = self._try_timestamps()
            if timed and self._uses_timestamps:
                return self._stamped()
            mark = Mark(device.batch)
            if timed:
                device.wait(device.flush())
                mark.seconds = time.perf_counter()
            return mark

    def _try_timestamps(self) -> bool:
        """Metal writes none for an empty pass. If a dispatch is no cure, the host keeps time."""

        def advances() -> bool:
            first = self._ticks(self._stamped())
            return 0 < first < self._ticks(self._stamped())

        if advances():
            return True
        device = self.device.device
        stage = {"module": device.create_shader_module(code=_NOTHING), "entry_point": "main"}
        self._filler = device.create_compute_pipeline(layout="auto", compute=stage)
        return advances()

    def _stamped(self) -> Mark:
        device, mark = self.device, Mark(self.device.batch)
        if not self._spare:
            queries = device.device.create_query_set(type="timestamp", count=_QUERIES_AT_ONCE)
            self._spare += [(queries, n) for n in range(_QUERIES_AT_ONCE)]
        mark.query, mark.spare = self._spare.popleft(), self._spare
        device.timestamp(*mark.query, self._filler)
        return mark

    def _ticks(self, mark: Mark) -> int:
        device = self.device
        assert mark.query
        if self._resolved is None:
            usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
            self._resolved = device.buffer(_RESOLVED_BYTES, usage)
        queries, index = mark.query
        lib.wgpuCommandEncoderResolveQuerySet(
            device.commands(), queries._internal, index, 1, self._resolved, 0
        )
        return int(device.read([(self._resolved, 0, 8)])[0].view(np.uint64)[0])

    def seconds(self, mark: Mark) -> float:
        with self.device.lock:
            if mark.seconds is None:
                ticks = self._ticks(mark)
                self._origin = ticks if self._origin is None else self._origin
                period = lib.wgpuQueueGetTimestampPeriod(self.device.queue)
                mark.seconds = (ticks - self._origin) * period * 1e-9
            return float(mark.seconds)
