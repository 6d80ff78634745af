"""A Vulkan device with one queue, whose commands gather in a batch until something needs them.

Batches are numbered from 1, and a timeline semaphore counts those that are done. A barrier goes
before each command, so that all run in order.

A batch holds launches that have already returned. So each call that ends or submits one stores its
result `atomically`, where Ctrl-C cannot part the two.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref
from functools import partial
from typing import Any

import numpy as np

from cubepy.errors import DeviceError
from cubepy.runtime.batching import BatchingDevice
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.adapters import Adapter
from cubepy.runtime.vulkan.heaps import Heap, Region
from cubepy.runtime.vulkan.loader import Commands, array, check, new, strings
from cubepy.support.arithmetic import round_up
from cubepy.support.interrupts import atomically, storing

_MOST_IN_FLIGHT = 64  # batches, after which the host waits for the oldest
_LARGEST_UPDATE = 65536  # bytes that a command buffer can hold in itself
_LARGEST_STAGE = 16 << 20
_MOST_UPLOADED = 64 << 20  # bytes that may wait in staging memory
_LARGEST_TRANSFER = 1 << 30
_WAIT_NANOSECONDS = 50_000_000  # after which Python gets a turn to handle Ctrl-C
_STAGES = api.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | api.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = api.VK_ACCESS_SHADER_WRITE_BIT | api.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = api.VK_ACCESS_SHADER_READ_BIT | api.VK_ACCESS_TRANSFER_READ_BIT


def _opened(adapter: Adapter) -> int:
    features, extensions = adapter.enabling()
    queues = new(
        "VkDeviceQueueCreateInfo",
        queueFamilyIndex=adapter.family,
        queueCount=1,
        pQueuePriorities=ctypes.c_float(1),
    )
    request = new(
        "VkDeviceCreateInfo",
        pNext=features,
        queueCreateInfoCount=1,
        pQueueCreateInfos=queues,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=strings(extensions),
    )
    handle = ctypes.c_void_p()
    result = adapter.vk.vkCreateDevice(adapter.handle, byref(request), None, byref(handle))
    check(result, f"open {adapter.name}")
    return handle.value or 0


class Device(BatchingDevice):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter, self.handle = adapter, _opened(adapter)
        vk = self.vk = Commands(adapter.vk.vkGetDeviceProcAddr, self.handle)
        self._queue = ctypes.c_void_p()
        vk.vkGetDeviceQueue(self.handle, adapter.family, 0, byref(self._queue))
        self._memory, self._staging = (Heap(vk, self.handle, adapter, x) for x in (False, True))
        timeline = new("VkSemaphoreTypeCreateInfo", semaphoreType=api.VK_SEMAPHORE_TYPE_TIMELINE)
        semaphore = new("VkSemaphoreCreateInfo", pNext=timeline)
        self._timeline = ctypes.c_uint64(
            vk.make("vkCreateSemaphore", semaphore, "make a semaphore")
        )
        self._buffers = self._command_buffers()  # batch n is recorded in the nth, cyclically
        once = api.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
        self._beginning = byref(new("VkCommandBufferBeginInfo", flags=once))
        self._submitted, self._signalled = ctypes.c_void_p(), ctypes.c_uint64()
        self._submission = byref(self._submit_info())
        self._pipeline_barrier = vk.unconverted("vkCmdPipelineBarrier")
        # All the arguments of that command but the command buffer.
        self._between_commands = _barrier(_STAGES, _READS | _WRITES)
        self._before_host = _barrier(api.VK_PIPELINE_STAGE_HOST_BIT, api.VK_ACCESS_HOST_READ_BIT)

        self.commands: ctypes.c_void_p | None = None  # the command buffer that is being recorded
        self.recorded: Any = None  # the same, as an argument that ctypes need not convert
        self.barrier: Callable[[], object]  # makes the next command in it follow the earlier ones
        self.pipeline: object = None  # the one that is bound in it
        self.bound: object = None  # the descriptor set that has been bound since that pipeline
        self._ended: int | None = None  # the result of ending a batch that is yet to be submitted
        self._outcome = 0  # of the last submission
        self._done = 0  # the latest batch that is known to be done
        self._uploaded = 0  # bytes staged since the last wait for them
        self._retired: deque[tuple[int, Callable[[], object]]] = deque()

    def _command_buffers(self) -> list[ctypes.c_void_p]:
        doing, flags = "make command buffers", api.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool = new("VkCommandPoolCreateInfo", flags=flags, queueFamilyIndex=self.adapter.family)
        request = new(
            "VkCommandBufferAllocateInfo",
            commandPool=self.vk.make("vkCreateCommandPool", pool, doing),
            commandBufferCount=_MOST_IN_FLIGHT,
        )
        handles = array("pointer", [0] * _MOST_IN_FLIGHT)
        check(self.vk.vkAllocateCommandBuffers(self.handle, byref(request), handles), doing)
        return [ctypes.c_void_p(handle) for handle in handles]

    def _submit_info(self) -> Any:
        values = new(
            "VkTimelineSemaphoreSubmitInfo",
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._signalled,
        )
        return new(
            "VkSubmitInfo",
            pNext=values,
            commandBufferCount=1,
            pCommandBuffers=self._submitted,
            signalSemaphoreCount=1,
            pSignalSemaphores=self._timeline,
        )

    def recording(self) -> ctypes.c_void_p:
        """The open command buffer. Hold the lock."""
        if self.commands is None:
            self.flush()
            if (earlier := self.batch - _MOST_IN_FLIGHT) > self._done:
                self.wait(earlier)
            commands = self._buffers[self.batch % _MOST_IN_FLIGHT]
            check(self.vk.vkResetCommandBuffer(commands, 0), "begin a batch")
            check(self.vk.vkBeginCommandBuffer(commands, self._beginning), "begin a batch")
            self.pipeline, self.recorded = None, ctypes.c_void_p.from_param(commands.value)
            self.barrier = partial(self._pipeline_barrier, self.recorded, *self._between_commands)
            self.commands = commands
        return self.commands

    def ordered(self) -> ctypes.c_void_p:
        """The open command buffer, in which the next command will follow all the earlier ones."""
        commands = self.recording()
        self.barrier()
        return commands

    def use(self, pipeline: object, handle: int) -> None:
        """Sets the pipeline of the next dispatches. Hold the lock."""
        commands = self.recording()
        self.pipeline = self.bound = None  # neither the old one nor the new, if this is interrupted
        self.vk.vkCmdBindPipeline(commands, api.VK_PIPELINE_BIND_POINT_COMPUTE, handle)
        self.pipeline = pipeline

    @property
    def latest(self) -> int:
        """The batch that has the last command so far. Hold the lock."""
        return self.batch - (self.commands is None and self._ended is None)

    def flush(self) -> int:
        with self.lock:
            if (commands := self.commands) is not None:
                self.pipeline = None
                self._submitted.value, self._signalled.value = commands.value, self.batch
                end = storing(self, "_ended", self.vk.vkEndCommandBuffer, commands)
                atomically(partial(setattr, self, "commands", None), end)
            if self._ended is not None:
                check(self._ended, "record a batch of launches")
                submit = self.vk.vkQueueSubmit, self._queue, 1, self._submission, 0
                atomically(
                    partial(setattr, self, "_ended", None),
                    storing(self, "_outcome", *submit),
                    partial(setattr, self, "batch", self.batch + 1),
                )
                self.load = 0
            if self._outcome:  # later work would build on launches that never ran
                reason = api.ERRORS.get(self._outcome, self._outcome)
                raise DeviceError(f"{self.adapter.name} has been lost, with its work: {reason}")
            return self.batch - 1

    def wait(self, submission: int) -> None:
        if submission > self._done:
            request = new(
                "VkSemaphoreWaitInfo",
                semaphoreCount=1,
                pSemaphores=self._timeline,
                pValues=ctypes.c_uint64(submission),
            )
            while result := self.vk.vkWaitSemaphores(
                self.handle, byref(request), _WAIT_NANOSECONDS
            ):
                check(result, f"wait for {self.adapter.name}")
        self._reached(submission)
        if submission == self.batch - 1:
            self.batching.caught_up()

    def has_done(self, batch: int) -> bool:
        if batch > self._done:
            if batch >= self.batch:
                self.flush()
            count = ctypes.c_uint64()
            result = self.vk.vkGetSemaphoreCounterValue(self.handle, self._timeline, byref(count))
            check(result, f"ask {self.adapter.name} for its progress")
            self._reached(count.value)
        return batch <= self._done

    def _reached(self, batch: int) -> None:
        with self.lock:
            self._done = max(self._done, batch)
            while self._retired and self._retired[0][0] <= self._done:
                self._retired.popleft()[1]()

    def retire(self, release: Callable[[], object]) -> None:
        """Has `release` called once the commands so far are done."""
        with self.lock:
            self._retired.append((self.latest, release))

    def buffer(self, size: int) -> Region:
        with self.lock:
            return self._memory.allocate(size)

    def release(self, buffers: Sequence[Region]) -> None:
        self.wait(self.flush())
        with self.lock:
            for region in buffers:
                self._memory.free(region)
            self._memory.trim()
            self._staging.trim()

    def clear(self, buffer: Region, size: int) -> None:
        commands = self.ordered()
        for at in range(0, size, _LARGEST_TRANSFER):
            length = min(size - at, _LARGEST_TRANSFER)
            self.vk.vkCmdFillBuffer(commands, buffer.chunk.buffer, buffer.start + at, length, 0)

    def copy(self, source: Region, start: int, destination: Region, to: int, size: int) -> None:
        self._copy(self.ordered(), source, start, destination, to, size)

    def _copy(
        self, commands: object, source: Region, start: int, destination: Region, to: int, size: int
    ) -> None:
        buffers = source.chunk.buffer, destination.chunk.buffer
        for at in range(0, size, _LARGEST_TRANSFER):
            piece = new("VkBufferCopy", size=min(size - at, _LARGEST_TRANSFER))
            piece.srcOffset, piece.dstOffset = (
                source.start + start + at,
                destination.start + to + at,
            )
            self.vk.vkCmdCopyBuffer(commands, *buffers, 1, byref(piece))

    def update(self, buffer: Region, start: int, data: bytes) -> None:
        """Writes a few whole words. Hold the lock."""
        place = buffer.chunk.buffer, buffer.start + start
        self.vk.vkCmdUpdateBuffer(self.ordered(), *place, len(data), data)

    def write(self, buffer: Region, start: int, data: NDArray) -> None:
        with self.lock:
            for at in range(0, data.size, _LARGEST_STAGE):
                piece = data[at : at + _LARGEST_STAGE]
                if piece.size <= _LARGEST_UPDATE:
                    self.update(buffer, start + at, piece.tobytes())
                else:
                    stage = self._staging.allocate(piece.size)
                    _mapped(stage, piece.size)[:] = piece
                    self.copy(stage, 0, buffer, start + at, piece.size)
                    self.retire(partial(self._staging.free, stage))
                self._uploaded += max(piece.size, _LARGEST_UPDATE // 4)
                if self._uploaded >= _MOST_UPLOADED:
                    self.wait(self.flush())
                    self._uploaded = 0
                elif piece.size == _LARGEST_STAGE:  # it is copied while the host stages the next
                    self.flush()

    def read(self, ranges: Sequence[tuple[Region, int, int]]) -> list[NDArray]:
        places = [0]  # of each range in the result
        for _, _, size in ranges:
            places.append(round_up(places[-1] + size, 16))
        data = np.empty(places[-1], np.uint8)
        for low in range(0, data.size, _LARGEST_STAGE):
            self._read_window(ranges, places, low, data[low : low + _LARGEST_STAGE])
        if not data.size:
            self.wait(self.flush())
        return [data[at : at + size] for at, (_, _, size) in zip(places, ranges, strict=False)]

    def _read_window(
        self, ranges: Sequence[tuple[Region, int, int]], places: list[int], low: int, out: NDArray
    ) -> None:
        """Fills `out` with the result's bytes from `low` on, through one staging region."""
        with self.lock:
            stage = self._staging.allocate(out.size)
        try:
            with self.lock:
                commands = self.ordered()
                for at, (buffer, start, size) in zip(places, ranges, strict=False):
                    first, last = max(at, low), min(at + size, low + out.size)
                    self._copy(
                        commands, buffer, start + first - at, stage, first - low, last - first
                    )
                self._pipeline_barrier(commands, *self._before_host)
                batch = self.flush()
            self.wait(batch)
            out[:] = _mapped(stage, out.size)
        finally:
            self.retire(partial(self._staging.free, stage))


def _barrier(stages: int, accesses: int) -> tuple[Any, ...]:
    memory = new("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=accesses)
    return _STAGES, stages, 0, 1, byref(memory), 0, None, 0, None


def _mapped(stage: Region, size: int) -> NDArray:
    # ctypes keeps a type for each length, so one length serves all.
    whole: Any = (ctypes.c_uint8 * _LARGEST_STAGE).from_address(stage.address)
    return np.frombuffer(whole, np.uint8, size)
