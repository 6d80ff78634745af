"""Marks in a Vulkan device's work, with the device's own time where it can tell it."""

from __future__ import annotations

import ctypes
import time
from collections import deque

from cubepy.runtime.batching import Mark
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.device import Device
from cubepy.runtime.vulkan.loader import check, new

_QUERIES_AT_ONCE = 256


class Clock:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._spare: deque[tuple[int, int]] = deque()  # a pool of queries, and an index in it
        self._ticks: int | None = None  # the last reading, counted on past the counter's width
        self._origin = 0

    def mark(self, timed: bool) -> Mark:
        device, vk = self.device, self.device.vk
        with device.lock:
            mark = Mark(device.latest)
            if timed and device.adapter.timestamp_bits:
                if not self._spare:
                    kind = api.VK_QUERY_TYPE_TIMESTAMP
                    pool = new("VkQueryPoolCreateInfo", queryType=kind, queryCount=_QUERIES_AT_ONCE)
                    queries = vk.make("vkCreateQueryPool", pool, "make timestamps")
                    self._spare += [(queries, n) for n in range(_QUERIES_AT_ONCE)]
                mark.query, mark.spare = self._spare.popleft(), self._spare
                commands, mark.batch = device.recording(), device.batch
                vk.vkCmdResetQueryPool(commands, *mark.query, 1)
                after_all = api.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
                vk.vkCmdWriteTimestamp(commands, after_all, *mark.query)
            elif timed:
                device.wait(device.flush())
                mark.seconds = time.perf_counter()
        return mark

    def seconds(self, mark: Mark) -> float:
        device = self.device
        if mark.seconds is None:
            assert mark.query
            if not device.has_done(mark.batch):
                device.wait(mark.batch)
            ticks, flags = (
                ctypes.c_uint64(),
                api.VK_QUERY_RESULT_64_BIT | api.VK_QUERY_RESULT_WAIT_BIT,
            )
            result = device.vk.vkGetQueryPoolResults(
                device.handle, *mark.query, 1, 8, ctypes.byref(ticks), 8, flags
            )
            check(result, "read a timestamp")
            with device.lock:
                elapsed = self._unwrapped(ticks.value) - self._origin
            mark.seconds = elapsed * device.adapter.limits.timestampPeriod * 1e-9
        return float(mark.seconds)

    def _unwrapped(self, ticks: int) -> int:
        """The counter may have as few as 36 bits. This takes the time nearest to the last one."""
        if self._ticks is None:
            self._origin = self._ticks = ticks
        half = 1 << self.device.adapter.timestamp_bits - 1
        self._ticks += (ticks - self._ticks + half) % (2 * half) - half
        return self._ticks
