"""What the clients of wgpu and Vulkan share: tensors in buffers, and one queue for all streams."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.codegen.abi import LaunchPlan
from cubepy.errors import FeatureNotSupported
from cubepy.ir.target import Target
from cubepy.runtime.batching import BatchingDevice, Clock, Mark
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.gpu import GpuClient
from cubepy.runtime.memory import Block, Memory
from cubepy.runtime.queues import Purpose
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import round_up

_SPACING = 1 << 44  # between the made-up addresses of buffers
_HELD_BACK = 1 << 200  # taken off the load for a while, so that no launch causes a submission
# Operations that are worth a submission of their own: some hundreds of microseconds.
_HARDWARE_LOAD, _SOFTWARE_LOAD = 1 << 31, 1 << 23
_MOST_BATCHED = 256  # commands in one load


class BufferClient(GpuClient):
    """A block's handle is the device's buffer and its size. Its address may be made up."""

    _reports_to_host = False
    _upload_unit = 4

    def __init__(
        self,
        name: str,
        target: Target,
        description: str,
        is_gpu: bool,
        max_bytes: int,
        device: BatchingDevice,
        clock: Clock,
        alignment: int,
    ) -> None:
        """A binding starts at a multiple of `alignment` bytes."""
        self._device, self._clock, self._alignment = device, clock, alignment
        self._addresses = itertools.count(_SPACING, _SPACING)
        self._batch_load = _HARDWARE_LOAD if is_gpu else _SOFTWARE_LOAD
        super().__init__(name, target, description, is_gpu, max_bytes)

    def _new_block(self, size: int) -> Block:
        return Block((self._device.buffer(size), size), next(self._addresses), size)

    def _offset(self, tensor: Tensor[Any]) -> int:
        return tensor._address - (tensor._first - tensor._first % self._alignment)

    def _binding(self, tensor: Tensor[Any]) -> tuple[Any, int, int]:
        """A buffer, offset and size. It runs to the buffer's end, so views can share a binding."""
        (buffer, size), start = tensor._memory.handle, tensor._first - tensor._memory.address
        start -= start % self._alignment
        return buffer, start, size - start

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        raise FeatureNotSupported(f"the buffers of {self.name} have no address", "data_ptr")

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
                self._device.clear(memory.handle[0], size := round_up(memory.size, 4))
                self._add_load(size)

    def _add_load(self, size: int) -> None:
        self._device.add_load(size + self._batch_load // _MOST_BATCHED, self._batch_load)

    def _copy_bytes(self, destination: Tensor[Any], source: Tensor[Any]) -> bool:
        to, of, size = destination._memory, source._memory, source.nbytes
        if to is of or (destination._address | source._address | size) % 4:
            return False

        def copy() -> None:
            with self._device.lock:
                self._device.copy(
                    *(of.handle[0], source._address - of.address),
                    *(to.handle[0], destination._address - to.address),
                    size,
                )
                self._add_load(size)

        self._current.get().submit(copy, (of,), (to,))
        return True

    def _launch_lines(self, plan: LaunchPlan, own: list[str], dispatch: list[str]) -> list[str]:
        """Puts the lines that dispatch under the lock of `device`, and counts their load."""
        counting = [
            f"device.load += x * y * z * {plan.cost} + {self._batch_load // _MOST_BATCHED}",
            f"if device.load > {self._batch_load}: device.loaded()",
        ]
        # The queue's buffers are made first, since that takes locks that precede the device's.
        lines = [f"queue.buffers[{name!r}]" for name in own]
        return [*lines, "with device.lock:", *(f"    {line}" for line in dispatch + counting)]
