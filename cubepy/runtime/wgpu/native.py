"""A wgpu device, with the calls that a launch makes going straight to the C library.

wgpu-py checks and converts each argument, which costs many times what the call itself does.
Commands gather in one encoder until something needs them to have been submitted.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, ffi, lib, libf

from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.wgpu.batching import Batching
from cubepy.support.arithmetic import next_power_of_two
from cubepy.support.locks import new_lock

__all__ = ["Device", "ffi", "lib"]

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_STAGING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_SMALLEST_STAGE, _LARGEST_STAGE = 64 << 10, 32 << 20
_MOST_IN_FLIGHT = 64  # submissions, after which the host waits for the oldest
_MOST_UPLOADED = 64 << 20  # bytes, which wgpu holds a copy of until they are submitted and done

_mappings: dict[int, SimpleQueue[int]] = {}  # each gets its status
_numbers = itertools.count(1)
_interrupts: dict[int, BaseException] = {}  # by thread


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


def _skip_exit_handlers() -> None:
    """NVIDIA's would wait for its threads too, or abort. They run after Python's own."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's; the last to be registered runs first
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class Device:
    def __init__(self, adapter: Any, features: Sequence[str]) -> None:
        try:
            self.device = adapter.request_device_sync(required_features=list(features))
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"cannot open {adapter.info['device']}: {error}") from None
        self.device._poller.stop()  # each wait here polls for itself
        self.handle, self.queue = self.device._internal, self.device.queue._internal
        self.lock = new_lock()
        self.encoder: Any = None
        self.compute: Any = None  # the open pass
        self.pipeline: Any = None  # that is set in it
        self.load = 0  # a guess at the operations in the encoder
        self.batching = Batching()
        self.batch = 1  # which submission the encoder will be
        self.slots_used = 0
        self._uploaded = 0
        self._done = 0  # the latest batch known to be
        self._in_flight: deque[int] = deque([0], _MOST_IN_FLIGHT)
        self._stages: dict[int, deque[Any]] = {}

    def abandon(self) -> None:
        """In a forked child, where releasing the device would wait for threads that are gone."""
        self.device._internal = self.device.queue._internal = self.device._poller = None
        _skip_exit_handlers()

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
        """With none of naga's bounds and loop checks, since cubepy makes its own."""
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
            # No Python code runs between these two, so Ctrl-C cannot part them.
            self.compute = self.pipeline = None
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
        if self.encoder is None:
            self.encoder = lib.wgpuDeviceCreateCommandEncoder(self.handle, ffi.NULL)
        return self.encoder

    def use(self, pipeline: Any) -> None:
        """Hold the lock."""
        if self.compute is None:
            self.compute = lib.wgpuCommandEncoderBeginComputePass(self.commands(), ffi.NULL)
        lib.wgpuComputePassEncoderSetPipeline(self.compute, pipeline._internal)
        self.pipeline = pipeline

    def timestamp(self, queries: Any, index: int) -> None:
        """Hold the lock."""
        fields = (ffi.NULL, queries._internal, lib.WGPU_QUERY_SET_INDEX_UNDEFINED, index)
        writes = ffi.new("WGPUPassTimestampWrites *", fields)
        descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
        self.compute = lib.wgpuCommandEncoderBeginComputePass(self.commands(), descriptor)
        self.commands()

    def add_load(self, operations: int, most: int) -> None:
        self.load += operations
        if self.load > most:
            self.loaded()

    def loaded(self) -> None:
        """The encoder has gained enough work to be worth submitting. Hold the lock."""
        self.load = 0
        if self.batching.is_due():
            self.flush()

    def flush(self) -> int:
        """Submits the commands so far, and gives what to wait for."""
        with self.lock:
            if self.encoder is not None or self._uploaded:
                if len(self._in_flight) == _MOST_IN_FLIGHT:  # first, or Ctrl-C would lose them
                    self.wait(self._in_flight[0])
                encoder, self.encoder = self.commands(), None
                self.load = self._uploaded = self.slots_used = 0
                try:
                    finished = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
                except wgpu.GPUError as error:  # submitting these would abort the process
                    raise DeviceError(f"wgpu refused a batch of launches: {error}") from None
                finally:
                    lib.wgpuCommandEncoderRelease(encoder)
                self._in_flight.append(lib.wgpuQueueSubmitForIndex(self.queue, 1, [finished]))
                lib.wgpuCommandBufferRelease(finished)
                self.batch += 1
            return self._in_flight[-1]

    def wait(self, submission: int) -> None:
        if submission:
            batch = (self.batch - 1) * (submission == self._in_flight[-1])
            lib.wgpuDevicePoll(self.handle, True, [submission])
            self._done = max(self._done, batch)
            if batch:
                self.batching.caught_up()

    def has_done(self, batch: int) -> bool:
        """wgpu can say without waiting only whether it has done everything."""
        with self.lock:
            if batch > self._done:
                self.flush()
                if not lib.wgpuDevicePoll(self.handle, False, ffi.NULL):
                    return False
                self._done = self.batch - 1
        return True

    def write_early(self, buffer: Any, start: int, data: Any) -> None:
        """It lands before all commands that have not been submitted. Hold the lock."""
        libf.wgpuQueueWriteBuffer(self.queue, buffer, start, ffi.from_buffer(data), len(data))
        self._uploaded += len(data)

    def write(self, buffer: Any, start: int, data: NDArray) -> None:
        with self.lock:
            if self.encoder is not None:
                self.flush()
            for at in range(0, data.size, _LARGEST_STAGE):
                self.write_early(buffer, start + at, data[at : at + _LARGEST_STAGE])
                if self._uploaded >= _MOST_UPLOADED:
                    self.wait(self.flush())

    def read(self, ranges: Sequence[tuple[Any, int, int]]) -> list[NDArray]:
        """Waits for all work, and gives the bytes of each buffer, start and size."""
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
        capacity, high = max(next_power_of_two(out.size), _SMALLEST_STAGE), low + out.size
        spare = self._stages.setdefault(capacity, deque())
        copy = lib.wgpuCommandEncoderCopyBufferToBuffer
        with self.lock:
            stage = spare.pop() if spare else self.buffer(capacity, _STAGING)
            encoder = self.commands()
            for buffer, start, at, size in pieces:
                if low <= at and at + size <= high:
                    copy(encoder, buffer, start, stage, at - low, size)
                elif (first := max(at, low)) < (last := min(at + size, high)):
                    copy(encoder, buffer, start + first - at, stage, first - low, last - first)
            submission = self.flush()
            number, outcome = next(_numbers), SimpleQueue[int]()
            _mappings[number] = outcome
            mode, cookie = lib.WGPUCallbackMode_AllowProcessEvents, ffi.cast("void *", number)
            callback = (ffi.NULL, mode, _mapped, cookie, ffi.NULL)
            libf.wgpuBufferMapAsync(stage, wgpu.MapMode.READ, 0, out.size, callback)
        status = None
        while status is None:  # another thread's poll may be running the callback
            self.wait(submission)
            with suppress(Empty):
                status = outcome.get(timeout=0.001)
        del _mappings[number]
        if status != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("cannot read from the device: it has been lost")
        source = lib.wgpuBufferGetConstMappedRange(stage, 0, out.size)
        out[:] = np.frombuffer(ffi.buffer(source, out.size), np.uint8)
        lib.wgpuBufferUnmap(stage)
        spare.append(stage)
