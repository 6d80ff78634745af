"""A wgpu device, with the calls that a launch makes going straight to the C library.

wgpu-py checks and converts each argument, which costs many times what the call itself does.
Commands gather in one encoder until something needs them to have been submitted.

An encoder holds launches that have already returned, and wgpu gives each handle only once. So every
call that opens, finishes or submits one stores its result `atomically`, where Ctrl-C cannot part
the two.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, error_handler, ffi, lib, libf

from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.batching import BatchingDevice
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.drivers import skip_exit_handlers
from cubepy.support.arithmetic import next_power_of_two
from cubepy.support.interrupts import atomically, storing

__all__ = ["Device", "ffi", "lib"]

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_STAGING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_SMALLEST_STAGE, _LARGEST_STAGE = 64 << 10, 32 << 20
_MOST_IN_FLIGHT = 64  # submissions, after which the host waits for the oldest
_MOST_UPLOADED = 64 << 20  # bytes, which wgpu holds a copy of until they are submitted and done

_mappings: dict[int, SimpleQueue[int]] = {}  # for each read in progress: where its status goes
_numbers = itertools.count(1)
_interrupts: dict[
    int, BaseException
] = {}  # by thread: raised in a callback, and yet to be passed on


def _note_mapped(status: int, message: Any, number: Any, _: Any) -> None:
    if outcome := _mappings.get(int(ffi.cast("size_t", number))):
        outcome.put(status)


def _interrupted(kind: Any, error: BaseException, traceback: Any) -> None:
    """Ctrl-C during a wait is raised in the callback, which cannot pass it on."""
    _interrupts[threading.get_ident()] = error
    given = traceback.tb_frame.f_locals
    _note_mapped(given["status"], None, given["number"], None)


_mapped = ffi.callback(
    "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_mapped, onerror=_interrupted
)


class Device(BatchingDevice):
    def __init__(self, adapter: Any, features: Sequence[str]) -> None:
        super().__init__()
        try:
            self.device = adapter.request_device_sync(required_features=list(features))
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"cannot open {adapter.info['device']}: {error}") from None
        self.device._poller.stop()  # each wait here polls for itself
        self.handle, self.queue = self.device._internal, self.device.queue._internal
        self.encoder: Any = None
        self.compute: Any = None  # the encoder's open compute pass
        self.pipeline: Any = None  # the pipeline that is set in that pass
        self._finished: Any = None  # a command buffer that is yet to be submitted
        self.slots_used = 0  # bytes of the buffer of scalar arguments, for this submission
        self._uploaded = 0  # bytes written since the last submission
        self._done = 0  # the latest batch that is known to be done
        self._in_flight: deque[int] = deque([0], _MOST_IN_FLIGHT)
        self._stages: dict[int, deque[Any]] = {}  # spare staging buffers for reads, by size

    def abandon(self) -> None:
        """For a forked child: releasing the device there would wait for threads that are gone."""
        self.device._internal = self.device.queue._internal = self.device._poller = None
        skip_exit_handlers()

    def buffer(self, size: int, usage: int = STORAGE) -> Any:
        descriptor = ffi.new("WGPUBufferDescriptor *", {"size": size, "usage": usage})
        try:
            return libf.wgpuDeviceCreateBuffer(self.handle, descriptor)
        except wgpu.GPUError as error:
            raise OutOfMemoryError(f"cannot allocate {size:,} bytes: {error}") from None

    def release(self, buffers: Sequence[Any]) -> None:
        """A buffer lives on for as long as any command or bind group has it."""
        self.flush()
        for buffer in buffers:
            lib.wgpuBufferRelease(buffer)
        self.wait(self._in_flight[-1])

    def shader(self, binary: bytes) -> Any:
        """Loads SPIR-V with none of naga's bounds and loop checks, since cubepy makes its own."""
        words = ffi.from_buffer("uint32_t[]", binary)
        source = ffi.new("WGPUShaderSourceSPIRV *", {"codeSize": len(words), "code": words})
        source.chain.sType = lib.WGPUSType_ShaderSourceSPIRV
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", source)
        handle = libf.wgpuDeviceCreateShaderModuleTrusted(self.handle, descriptor, 0)
        return GPUShaderModule("", handle, self.device)

    def bind_group(self, layout: Any, ranges: Sequence[tuple[Any, int, int]]) -> Any:
        entries = ffi.new(
            "WGPUBindGroupEntry[]", [(ffi.NULL, n, *bound) for n, bound in enumerate(ranges)]
        )
        fields = {"layout": layout._internal, "entryCount": len(ranges), "entries": entries}
        try:
            return libf.wgpuDeviceCreateBindGroup(
                self.handle, ffi.new("WGPUBindGroupDescriptor *", fields)
            )
        except wgpu.GPUError as error:
            raise DeviceError(f"wgpu cannot bind the tensors: {error}") from None

    def commands(self) -> Any:
        """The encoder, outside any pass. Hold the lock."""
        if (compute := self.compute) is not None:
            self.pipeline = None
            end = partial(lib.wgpuComputePassEncoderEnd, compute)
            atomically(partial(setattr, self, "compute", None), end)
            lib.wgpuComputePassEncoderRelease(compute)
        if self.encoder is None:
            self.encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, ffi.NULL)
        return self.encoder

    def _begin_pass(self, descriptor: Any) -> None:
        begin = lib.wgpuCommandEncoderBeginComputePass
        atomically(storing(self, "compute", begin, self.commands(), descriptor))

    def use(self, pipeline: Any) -> None:
        """Sets the pipeline of the next dispatches, in a pass that it opens. Hold the lock."""
        if self.compute is None:
            self._begin_pass(ffi.NULL)
        self.pipeline = None  # neither the old one nor the new, if this is interrupted
        lib.wgpuComputePassEncoderSetPipeline(self.compute, pipeline._internal)
        self.pipeline = pipeline

    def timestamp(self, queries: Any, index: int, filler: Any = None) -> None:
        """Adds a pass that writes the device's time to a query. Hold the lock.

        It runs one cube of the pipeline `filler`, or is empty.
        """
        fields = (ffi.NULL, queries._internal, lib.WGPU_QUERY_SET_INDEX_UNDEFINED, index)
        writes = ffi.new("WGPUPassTimestampWrites *", fields)
        descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        self._begin_pass(descriptor)
        if filler:
            self.use(filler)
            lib.wgpuComputePassEncoderDispatchWorkgroups(self.compute, 1, 1, 1)
        self.commands()

    def clear(self, buffer: Any, size: int) -> None:
        lib.wgpuCommandEncoderClearBuffer(self.commands(), buffer, 0, size)

    def copy(self, source: Any, start: int, destination: Any, to: int, size: int) -> None:
        copy = lib.wgpuCommandEncoderCopyBufferToBuffer
        copy(self.commands(), source, start, destination, to, size)

    def flush(self) -> int:
        """Submits the commands so far, and gives what to wait for."""
        with self.lock:
            if self._finished is not None:  # an earlier flush was interrupted
                self._submit()
            if self.encoder is not None or self._uploaded:
                self._finish()
                self._submit()
                self.load = self._uploaded = self.slots_used = 0
            return self._in_flight[-1]

    def _finish(self) -> None:
        encoder = self.commands()
        error_handler.capture("finish")
        finish = storing(self, "_finished", lib.wgpuCommandEncoderFinish, encoder, ffi.NULL)
        atomically(partial(setattr, self, "encoder", None), finish)
        refusal = error_handler.release("finish")
        lib.wgpuCommandEncoderRelease(encoder)
        if refusal:  # submitting these would abort the process
            self._finished = None
            raise DeviceError(f"wgpu refused a batch of launches: {refusal[1]}")

    def _submit(self) -> None:
        if len(self._in_flight) == _MOST_IN_FLIGHT:
            self.wait(self._in_flight[0])
        finished = self._finished
        submitted = map(lib.wgpuQueueSubmitForIndex, [self.queue], [1], [[finished]])
        atomically(
            partial(setattr, self, "_finished", None),
            partial(self._in_flight.extend, submitted),
            partial(setattr, self, "batch", self.batch + 1),
        )
        lib.wgpuCommandBufferRelease(finished)

    def wait(self, submission: int) -> None:
        if submission:
            batch = (self.batch - 1) * (submission == self._in_flight[-1])
            lib.wgpuDevicePoll(self.handle, True, [submission])
            self._done = max(self._done, batch)
            if batch:
                self.batching.caught_up()

    def has_done(self, batch: int) -> bool:
        """Without waiting. wgpu can only tell whether all its work is done, so this may lag."""
        with self.lock:
            if batch > self._done:
                self.flush()
                if not lib.wgpuDevicePoll(self.handle, False, ffi.NULL):
                    return False
                self._done = self.batch - 1
        return True

    def write_early(self, buffer: Any, start: int, data: Any) -> None:
        """A write that takes effect before all the commands not yet submitted. Hold the lock."""
        libf.wgpuQueueWriteBuffer(self.queue, buffer, start, ffi.from_buffer(data), len(data))
        self._uploaded += len(data)

    def write(self, buffer: Any, start: int, data: NDArray) -> None:
        with self.lock:
            if self.encoder is not None or self._finished is not None:
                self.flush()
            for at in range(0, data.size, _LARGEST_STAGE):
                self.write_early(buffer, start + at, data[at : at + _LARGEST_STAGE])
                if self._uploaded >= _MOST_UPLOADED:
                    self.wait(self.flush())

    def read(self, ranges: Sequence[tuple[Any, int, int]]) -> list[NDArray]:
        """Waits for all work, and gives the bytes of each buffer, start and size."""
        # Each piece is a buffer, a start in it, a start in the result, and a size.
        pieces, places, total = [], [], 0
        for buffer, start, size in ranges:
            lead = start & 3  # wgpu copies whole words
            if size:
                pieces.append((buffer, start - lead, total, lead + size + 3 & -4))
            places.append((total + lead, total + lead + size))
            total += lead + size + 15 & -16
        data = np.empty(total, np.uint8)
        for low in range(0, total, _LARGEST_STAGE):
            self._read_window(pieces, low, data[low : low + _LARGEST_STAGE])
        if not total:
            self.wait(self.flush())
        if interrupt := _interrupts.pop(threading.get_ident(), None):
            raise interrupt
        return [data[start:end] for start, end in places]

    def _read_window(self, pieces: list[tuple[Any, int, int, int]], low: int, out: NDArray) -> None:
        """Fills `out` with the bytes from `low` on of the pieces, through one staging buffer."""
        capacity = max(next_power_of_two(out.size), _SMALLEST_STAGE)
        spare, number = self._stages.setdefault(capacity, deque()), next(_numbers)
        with self.lock:
            stage = spare.pop() if spare else self.buffer(capacity, _STAGING)
        try:
            self._copy_and_map(pieces, low, out.size, stage, number)
            source = lib.wgpuBufferGetConstMappedRange(stage, 0, out.size)
            out[:] = np.frombuffer(ffi.buffer(source, out.size), np.uint8)
            lib.wgpuBufferUnmap(stage)
        except BaseException:
            lib.wgpuBufferRelease(stage)  # it may be mapped, or about to be
            raise
        finally:
            _mappings.pop(number, None)
        spare.append(stage)

    def _copy_and_map(
        self, pieces: list[tuple[Any, int, int, int]], low: int, size: int, stage: Any, number: int
    ) -> None:
        copy, high = lib.wgpuCommandEncoderCopyBufferToBuffer, low + size
        outcome = _mappings[number] = SimpleQueue[int]()
        with self.lock:
            encoder = self.commands()
            for buffer, start, at, length in pieces:
                if low <= at and at + length <= high:
                    copy(encoder, buffer, start, stage, at - low, length)
                elif (first := max(at, low)) < (last := min(at + length, high)):
                    copy(encoder, buffer, start + first - at, stage, first - low, last - first)
            submission = self.flush()
            mode, cookie = lib.WGPUCallbackMode_AllowProcessEvents, ffi.cast("void *", number)
            callback = (ffi.NULL, mode, _mapped, cookie, ffi.NULL)
            libf.wgpuBufferMapAsync(stage, wgpu.MapMode.READ, 0, size, callback)
        status = None
        while status is None:  # another thread's poll may be running the callback
            self.wait(submission)
            with suppress(Empty):
                status = outcome.get(timeout=0.001)
        if status != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("cannot read from the device: it has been lost")
