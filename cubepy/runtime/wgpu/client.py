"""Tensors as storage buffers, and kernels as SPIR-V. All streams share wgpu's one queue."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.codegen.abi import Program
from cubepy.errors import FeatureNotSupported
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.gpu import GpuClient
from cubepy.runtime.memory import Block, Memory
from cubepy.runtime.queues import Purpose
from cubepy.runtime.tensor import Tensor
from cubepy.runtime.wgpu.adapters import FEATURES, adapters, is_hardware, plane_size, target_of
from cubepy.runtime.wgpu.adapters import hardware_count as hardware_count
from cubepy.support.arithmetic import round_up

if TYPE_CHECKING:
    from cubepy.runtime.wgpu.clock import Mark
    from cubepy.runtime.wgpu.pipelines import Pipeline

_SPACING = 1 << 44  # between the made-up addresses of buffers
_TIMESTAMPS = "timestamp-query"
_SLOT_BYTES = 1 << 18
_HELD_BACK = 1 << 200  # taken off the load for a while, so that no launch causes a submission
# Operations that are worth a submission of their own: some hundreds of microseconds.
_HARDWARE_LOAD, _SOFTWARE_LOAD = 1 << 31, 1 << 23


def device_count() -> int:
    return len(adapters())


def open_device(index: int) -> Client:
    return WgpuClient(index)


class WgpuClient(GpuClient):
    _reports_to_host = False
    _upload_unit = 4

    def __init__(self, index: int) -> None:
        from cubepy.runtime.wgpu import clock, native  # they import wgpu, which is slow

        adapter = adapters()[index]
        limits = self._limits = adapter.limits
        features = [name for name in (*FEATURES, _TIMESTAMPS) if name in adapter.features]
        self._lib = native.lib
        self._device = native.Device(adapter, features)
        self._clock = clock.Clock(self._device, _TIMESTAMPS in features)
        self._alignment: int = max(limits["min-storage-buffer-offset-alignment"], WIDE_ACCESS)
        self._addresses = itertools.count(_SPACING, _SPACING)
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self._dropped_groups: deque[dict[Hashable, Any]] = deque()  # of pipelines that are gone
        self._slot_buffer: Any = None
        self._batch_load = _HARDWARE_LOAD if is_hardware(adapter) else _SOFTWARE_LOAD
        most = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        super().__init__(
            f"wgpu:{index}",
            target_of(adapter),
            adapter.info["device"],
            is_hardware(adapter),
            most - most % WIDE_ACCESS,
        )
        self.properties = dataclasses.replace(self.properties, plane_size=plane_size(adapter))

    def _forked(self) -> None:
        super()._forked()
        self._device.abandon()

    def _most_cached(self) -> int:
        return self.properties.max_tensor_bytes * 2

    def _new_block(self, size: int) -> Block:
        return Block((self._device.buffer(size), size), next(self._addresses), size)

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

    def _offset(self, tensor: Tensor[Any]) -> int:
        return tensor._address - (tensor._first - tensor._first % self._alignment)

    def _binding(self, tensor: Tensor[Any]) -> tuple[Any, int, int]:
        """A buffer, offset and size. It runs to the buffer's end, so views can share a binding."""
        (buffer, size), start = tensor._memory.handle, tensor._first - tensor._memory.address
        start -= start % self._alignment
        return buffer, start, size - start

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        raise FeatureNotSupported("wgpu buffers have no address", "data_ptr")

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

    def _mark(self, purpose: Purpose) -> Mark | None:
        return None if purpose == "order" else self._clock.mark(purpose == "time")

    def _timed(self, work: Callable[[], object]) -> tuple[Any, Any]:
        # If the launch filled its submission, the second mark would wait for the next one.
        device, batch = self._device, self._device.batch
        device.load -= _HELD_BACK
        try:
            return super()._timed(work)
        finally:
            with device.lock:
                device.add_load(_HELD_BACK * (device.batch == batch), self._batch_load)

    def _passed(self, mark: Mark) -> bool:
        return self._device.has_done(mark.batch)

    def _wait_for(self, mark: Mark | None) -> None:
        self._device.wait(self._device.flush())

    def _elapsed(self, first: Mark, second: Mark) -> float:
        return self._clock.seconds(second) - self._clock.seconds(first)

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        whole = data.size & -4
        self._device.write(memory.handle[0], start, data[:whole])
        if whole < data.size:  # only at the end of the memory, where the block has room to spare
            self._device.write(memory.handle[0], start + whole, np.resize(data[whole:], 4))

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return self._device.read(
            [
                (t._memory.handle[0], t._first - t._memory.address, t._last - t._first)
                for t in tensors
            ]
        )

    def _clear(self, memory: Memory) -> None:
        if memory.size:
            with self._device.lock:
                encoder, size = self._device.commands(), round_up(memory.size, 4)
                self._lib.wgpuCommandEncoderClearBuffer(encoder, memory.handle[0], 0, size)
                self._add_load(size)

    def _add_load(self, size: int) -> None:
        self._device.add_load(size + self._batch_load // 256, self._batch_load)

    def _copy_bytes(self, destination: Tensor[Any], source: Tensor[Any]) -> bool:
        to, of, size = destination._memory, source._memory, source.nbytes
        if to is of or (destination._address | source._address | size) % 4:
            return False

        def copy() -> None:
            with self._device.lock:
                self._lib.wgpuCommandEncoderCopyBufferToBuffer(
                    self._device.commands(),
                    *(of.handle[0], source._address - of.address),
                    *(to.handle[0], destination._address - to.address),
                    size,
                )
                self._add_load(size)

        self._current.get().submit(copy, (of,), (to,))
        return True

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        from cubepy.runtime.wgpu.pipelines import Pipeline

        pipeline = Pipeline(self, program, len(call.tensors))
        with self._device.lock:
            self._device.flush()  # commands keep their pipelines alive, dropped or not
            self._release_groups()
            self._pipelines.add(pipeline)
        return pipeline.launch_code(call)
