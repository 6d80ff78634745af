"""Tensors as storage buffers, and kernels as SPIR-V. All streams share wgpu's one queue."""

from __future__ import annotations

import dataclasses
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from cubepy.codegen.abi import Program
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.buffers import BufferClient
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Block
from cubepy.runtime.tensor import Tensor
from cubepy.runtime.wgpu.adapters import (
    FEATURES,
    adapters,
    driver_of,
    is_hardware,
    is_tried,
    plane_size,
    target_of,
)
from cubepy.runtime.wgpu.adapters import hardware_count as hardware_count
from cubepy.support.arithmetic import round_up

if TYPE_CHECKING:
    from cubepy.runtime.wgpu.native import Device
    from cubepy.runtime.wgpu.pipelines import Pipeline

_TIMESTAMPS = "timestamp-query"
_SLOT_BYTES = 1 << 18


def device_count() -> int:
    return len(adapters())


def open_device(index: int) -> Client:
    return WgpuClient(index)


class WgpuClient(BufferClient):
    _device: Device

    def __init__(self, index: int) -> None:
        from cubepy.runtime.wgpu import clock, native  # they import wgpu, which is slow

        adapter = adapters()[index]
        self._driver, self._is_tried = driver_of(adapter), is_tried(adapter)
        limits = self._limits = adapter.limits
        features = [name for name in (*FEATURES, _TIMESTAMPS) if name in adapter.features]
        device = native.Device(adapter, features)
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self._dropped_groups: deque[dict[Hashable, Any]] = deque()  # of pipelines that are gone
        self._slot_buffer: Any = None
        most = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        super().__init__(
            f"wgpu:{index}",
            target_of(adapter),
            adapter.info["device"],
            is_hardware(adapter),
            most - most % WIDE_ACCESS,
            device,
            clock.Clock(device, _TIMESTAMPS in features),
            max(limits["min-storage-buffer-offset-alignment"], WIDE_ACCESS),
        )
        self.properties = dataclasses.replace(self.properties, plane_size=plane_size(adapter))

    def _forked(self) -> None:
        super()._forked()
        self._device.abandon()

    def _most_cached(self) -> int:
        return self.properties.max_tensor_bytes * 2

    def _free_blocks(self, blocks: Sequence[Block]) -> None:
        with self._device.lock:
            self._device.flush()
            # A bind group keeps its buffers alive.
            self._release_groups([pipeline.groups for pipeline in self._pipelines])
            self._device.release([block.handle[0] for block in blocks])

    def _release_groups(self, of_live_pipelines: Sequence[dict[Hashable, Any]] = ()) -> None:
        """Releases these bind groups, and those of dropped pipelines. Hold the device's lock."""
        from cubepy.runtime.wgpu.pipelines import release_groups

        for groups in of_live_pipelines:
            release_groups(groups)
        while self._dropped_groups:
            release_groups(self._dropped_groups.pop())

    def _reach(self, tensor: Tensor[Any]) -> tuple[int, int]:
        """wgpu refuses one buffer bound for reading and for writing, even in ranges apart."""
        return tensor._memory.address, tensor._memory.address + 1

    def _slots(self) -> Any:
        if self._slot_buffer is None:
            self._slot_buffer = self._device.buffer(_SLOT_BYTES)
        return self._slot_buffer

    def _place_slots(self, data: bytes) -> int:
        """Scalars that are not push constants get a place of their own within each submission."""
        device = self._device
        if device.slots_used + len(data) > _SLOT_BYTES:
            device.flush()
        start = device.slots_used
        device.write_early(self._slots(), start, data)
        device.slots_used += round_up(len(data), self._alignment)
        return start

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        from cubepy.runtime.wgpu.pipelines import Pipeline

        pipeline = Pipeline(self, program, len(call.tensors))
        with self._device.lock:
            self._device.flush()  # commands keep their pipelines alive, dropped or not
            self._release_groups()
            self._pipelines.add(pipeline)
        return pipeline.launch_code(call)
