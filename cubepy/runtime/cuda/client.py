"""Tensors in a GPU's memory, and kernels as PTX, in the device's primary context.

The default stream is CUDA's own, so that work is in order with torch's and CuPy's at no cost.
"""

from __future__ import annotations

import ctypes
import dataclasses
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, TypeVar

from cubepy.codegen.abi import Program, layout
from cubepy.codegen.targets import nearest_arch, ptx_target
from cubepy.errors import ArgumentTypeError
from cubepy.ir.reports import STATUS_WORDS
from cubepy.ir.target import Figures
from cubepy.runtime.backend import Call, LaunchCode
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.cuda.driver import (
    Context,
    checked,
    current_device,
    device_of,
    driver,
    elapsed_time,
    require,
    version,
)
from cubepy.runtime.cuda.functions import CudaStream, Function, Module
from cubepy.runtime.cuda.graphs import NativeReplay
from cubepy.runtime.cuda.signals import submit_batch
from cubepy.runtime.cuda.tensor_maps import MAP_BYTES, encoder
from cubepy.runtime.cuda.transfers import Reader, pinned
from cubepy.runtime.gpu import GpuClient
from cubepy.runtime.graphs import Node, Replay
from cubepy.runtime.memory import Block, Memory
from cubepy.runtime.queues import Purpose, Queue, advance
from cubepy.runtime.streams import MemoryOperation
from cubepy.runtime.tensor import Tensor
from cubepy.support.interrupts import with_cleanup

T = TypeVar("T")

_EVENT_FLAGS = {"order": 2, "wait": 3, "time": 0}  # 1: the host sleeps, 2: with no timing
_NON_BLOCKING, _NOT_READY = 1, 600
_REPORTS_AT_ONCE = 128
_COPIED_FIRST = 64 << 10  # bytes; a smaller upload is copied on the host, and then needs no wait
_PASSES_TENSOR_MAPS = 12040  # the first driver that tells where a parameter lies
_UNLOADED_AT_ONCE = 64  # modules; unloading waits for the device
_PATIENCE_AT_EXIT = 2.0  # seconds for a stream to get past a `wait_value`
_HEAD_START = 40_000  # cycles, which is longer than the host takes to queue a timed launch


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount(), "count CUDA devices"))


def device_holding(address: int) -> int:
    """The GPU of another library's array. An empty one may have no address."""
    return device_of(address) if address else current_device()


def open_device(index: int) -> Client:
    return CudaClient(index)


class _Event:
    """A `CUevent`, which goes back among the spare ones when it is dropped."""

    __slots__ = ("handle", "spare")

    def __init__(self, handle: Any, spare: deque[Any]) -> None:
        self.handle, self.spare = handle, spare

    def __del__(self) -> None:
        if hasattr(self, "spare"):  # Ctrl-C may have stopped `__init__`
            self.spare.append(self.handle)


def _figures(context: Context) -> Figures:
    clock, memory_clock = (context.attribute(name) for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE"))
    # Memory moves data on both edges of its clock. Devices that share the host's may not say.
    memory_bytes = 2 * memory_clock * context.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / clock
    return Figures(
        context.attribute("MULTIPROCESSOR_COUNT"),
        clock * 1e3,
        round(memory_bytes) or Figures().memory_bytes,
        context.attribute("L2_CACHE_SIZE"),
        context.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        context.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


class CudaClient(GpuClient):
    _in_order = False
    _attributes = frozenset(["cluster_dim", "cooperative", "raw_attributes"])

    def __init__(self, index: int) -> None:
        context = self._context = Context(index)
        cu = self._cu = context.cu
        self._call = context.call
        capability = [context.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR")]
        name = checked(cu.cuDeviceGetName(256, context.device), "query the device")
        self._total = checked(cu.cuDeviceTotalMem(context.device), "query the device")
        self._spare_events: dict[str, deque[Any]] = {purpose: deque() for purpose in _EVENT_FLAGS}
        self._spare_reports: list[int] = []
        self._dropped_graphs: deque[tuple[Any, Any]] = deque()  # how to destroy each, its handle
        self._helpers: dict[str, Function] = {}
        self._adopted: dict[int, Queue] = {}
        self._releasers: set[object] = set()  # one for each `_release_backlogs` in progress
        self._reader = Reader(self)
        processors = context.attribute("MULTIPROCESSOR_COUNT")
        target = ptx_target(nearest_arch(*capability), ["host_memory"], processors)
        target = dataclasses.replace(target, figures=_figures(context))
        if version() < _PASSES_TENSOR_MAPS:
            target = dataclasses.replace(target, features=target.features - {"warpgroups"})
        self._driver = f"CUDA {version() // 1000}.{version() % 1000 // 10}, as {target.arch}"
        device = name.partition(b"\0")[0].decode()
        super().__init__(f"cuda:{index}", target, device, True, self._total)

    def _require(self, feature: str) -> None:
        require(feature)

    def _outside_capture(self, work: Callable[[], T]) -> T:
        """In the relaxed mode, this thread may allocate and wait during a stream's capture."""
        exchange = self._cu.cuThreadExchangeStreamCaptureMode
        relaxed = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before: list[Any] = []

        def in_relaxed_mode() -> T:
            before.append(self._call("set up a launch", exchange, relaxed))
            return work()

        return with_cleanup(in_relaxed_mode, lambda: [exchange(mode) for mode in before])

    def _is_lost(self) -> bool:
        return self._context.lost or super()._is_lost()

    def _is_stuck(self, queue: Queue) -> bool:
        deadline = time.monotonic() + _PATIENCE_AT_EXIT
        while queue.may_block and not queue.is_idle() and time.monotonic() < deadline:
            time.sleep(0.01)
        return queue.may_block and not queue.is_idle()

    def _stream(self) -> int:
        address: int = self._current.get().handle.address
        return address

    def _default_handle(self) -> CudaStream:
        return CudaStream(0)

    def _open_queue(self, priority: int) -> CudaStream:
        create = self._cu.cuStreamCreateWithPriority
        return CudaStream(int(self._call("make a stream", create, _NON_BLOCKING, priority)))

    def _adopt_stream(self, address: int) -> Queue:
        """The queue for another library's stream, which that library must never destroy."""
        if address in (0, 1):
            return self._default
        with self._lock:
            if address not in self._adopted:
                queue = self._outside_capture(lambda: Queue(self, CudaStream(address, True)))
                self._queues.append(queue)
                self._adopted[address] = queue
            return self._adopted[address]

    def _new_report(self) -> ctypes.Array[ctypes.c_uint32]:
        size = 4 * STATUS_WORDS
        with self._lock:
            if not self._spare_reports:
                start = pinned(self._context, size * _REPORTS_AT_ONCE)
                ctypes.memset(start, 0, size * _REPORTS_AT_ONCE)
                self._spare_reports += range(start, start + size * _REPORTS_AT_ONCE, size)
            return (ctypes.c_uint32 * STATUS_WORDS).from_address(self._spare_reports.pop())

    def _event(self, purpose: Purpose, stream: int) -> _Event:
        spare = self._spare_events[purpose]
        try:
            handle = spare.pop()
        except IndexError:
            handle = self._call("make an event", self._cu.cuEventCreate, _EVENT_FLAGS[purpose])
        self._call("record an event", self._cu.cuEventRecord, handle, stream)
        return _Event(handle, spare)

    def _mark(self, purpose: Purpose) -> _Event:
        return self._event(purpose, self._stream())

    def _timed(self, work: Callable[[], object]) -> tuple[Any, Any]:
        # Keep an idle device busy, or it would reach the first mark and then time the host.
        if self._is_idle(self._current.get()) and not self._has_blocked_work():
            self._run_helper("delay", self._stream(), 1, 1, _HEAD_START)
        return super()._timed(work)

    def _is_capturing(self, queue: Queue) -> bool:
        code, status = self._context.attempt(self._cu.cuStreamIsCapturing, queue.handle.address)
        return bool(code or status)

    def _is_ready(self, query: Any, handle: Any) -> bool:
        result = self._context.attempt(query, handle)
        if result[0] != _NOT_READY:
            checked(result, "finish the work on the device")
        return not result[0]

    def _passed(self, mark: _Event) -> bool:
        return self._is_ready(self._cu.cuEventQuery, mark.handle)

    def _is_idle(self, queue: Queue) -> bool:
        return self._is_ready(self._cu.cuStreamQuery, queue.handle.address)

    def _wait_for(self, mark: _Event) -> None:
        self._call("finish the work on the device", self._cu.cuEventSynchronize, mark.handle)

    def _elapsed(self, first: _Event, second: _Event) -> float:
        return float(self._call("time events", elapsed_time, first.handle, second.handle)) / 1000

    def _follow(self, queue: Queue, mark: _Event) -> None:
        self._call("order streams", self._cu.cuStreamWaitEvent, int(queue.handle), mark.handle, 0)

    def _fence(self, earlier: Any, later: Any) -> None:
        """Makes one stream wait for another's work so far. Each may be a bare `CUstream`."""
        self._release_backlogs()
        event = self._event("order", int(earlier))
        self._call("order streams", self._cu.cuStreamWaitEvent, int(later), event.handle, 0)

    def _share(self, memory: Memory, stream: int | None) -> None:
        """Another library is about to use the memory, on that stream or the default one."""
        if stream is not None and (not isinstance(stream, int) or stream < -1):
            raise ArgumentTypeError(f"a CUDA stream is given as an int, not {stream!r}")
        self._default.submit(None, writes=(memory,))
        memory.share_with(memory.foreign or self._default)
        if self._default.backlog or memory.is_semaphore:
            self._release_backlogs()
        if stream not in (None, 0, 1):
            memory.untracked = True
        if stream not in (None, -1, 0, 1):
            self._fence(0, stream)

    def _most_cached(self) -> int:
        return int(self._total) // 4

    def _new_block(self, size: int) -> Block:
        return Block(None, int(self._call("allocate", self._cu.cuMemAlloc, size)), size)

    def _free_blocks(self, blocks: Sequence[Block]) -> None:
        if blocks:
            self._call("finish the work on the device", self._cu.cuCtxSynchronize)
        for block in blocks:
            self._call("free memory", self._cu.cuMemFree, block.address)

    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        # The driver reads pageable memory before it returns, but the user's may be pinned.
        small, stream = data.size <= _COPIED_FIRST, self._stream()
        source = data.copy() if small else data
        copy = (memory.address + start, source.ctypes.data, source.size, stream)
        self._call("copy to the device", self._cu.cuMemcpyHtoDAsync, *copy)
        if not small:
            self._call("copy to the device", self._cu.cuStreamSynchronize, stream)

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return self._reader.read(self._stream(), tensors)

    def _clear(self, memory: Memory) -> None:
        if memory.size:
            clear = self._cu.cuMemsetD8Async
            self._call("clear memory", clear, memory.address, 0, memory.size, self._stream())

    def _fill(self, destination: Tensor[Any], value: NDArray) -> None:
        size = destination.dtype.itemsize
        if (
            size not in (1, 2, 4)
            or destination._address % size
            or not destination._layout.contiguous
        ):
            return super()._fill(destination, value)
        fill = getattr(self._cu, f"cuMemsetD{8 * size}Async")
        what = (destination._address, int.from_bytes(value.tobytes(), "little"), destination.size)
        return self._current.get().submit(
            lambda: self._call("fill memory", fill, *what, self._stream()),
            writes=(destination._memory,),
        )

    def _copy_bytes(self, destination: Tensor[Any], source: Tensor[Any]) -> bool:
        copy = (self._cu.cuMemcpyDtoDAsync, destination._address, source._address, source.nbytes)
        self._current.get().submit(
            lambda: self._call("copy on the device", *copy, self._stream()),
            (source._memory,),
            (destination._memory,),
        )
        return True

    def _helper(self, name: str) -> Function:
        """One of the kernels in the `.ptx` files of this folder."""
        if name not in self._helpers:
            text = resources.files(__package__).joinpath(f"{name}.ptx").read_bytes()
            self._helpers[name] = Module(self._context, text, name).function(name)
        return self._helpers[name]

    def _run_helper(self, name: str, stream: int, count: int, dim: int, *words: int) -> None:
        arguments = (words, (ctypes.c_uint64,) * len(words))
        launch = (self._helper(name).handle, count, 1, 1, dim, 1, 1, 0, stream, arguments, 0)
        self._call(f"launch {name}", self._cu.cuLaunchKernel, *launch)

    def _batch(self, queue: Queue, batch: list[MemoryOperation]) -> None:
        submit_batch(self, queue, batch)

    def _release_backlogs(self) -> bool:
        token = object()

        def release() -> None:
            self._releasers.add(token)
            advance(self)

        with_cleanup(release, lambda: self._releasers.discard(token))
        return True

    def _instantiate(self, nodes: list[Node]) -> Replay:
        require("graphs")
        self._destroy_dropped_graphs()
        return NativeReplay(self, nodes)

    def _destroy_dropped_graphs(self) -> None:
        with self._lock:
            while self._dropped_graphs:
                self._call("destroy a graph", *self._dropped_graphs.pop())

    def _load_module(self, ptx: bytes, what: str) -> Module:
        if len(self._context.dropped_modules) >= _UNLOADED_AT_ONCE:
            self._unload_dropped_modules()
        return Module(self._context, ptx, what)

    def _unload_dropped_modules(self) -> None:
        """Their kernels may still be running, so it waits for the device, unless that is unsafe."""
        dropped = self._context.dropped_modules
        self._destroy_dropped_graphs()
        with self._pool.freeing_nothing():  # which also keeps cubepy's own graph captures out
            shared = [queue for queue in self._queues.copy() if queue.handle.is_shared]
            if any(map(self._is_capturing, shared)) or self._has_blocked_work():
                return
            count = len(dropped)  # any that is dropped later may be launched after the wait
            self._call("finish the work on the device", self._cu.cuCtxSynchronize)
            for _ in range(count):
                self._call("unload a kernel", self._cu.cuModuleUnload, dropped.popleft())

    def _share_stream(self, queue: Queue) -> None:
        queue.handle.is_shared = True
        self._release_backlogs()

    def _launch_code(self, program: Program, call: Call) -> LaunchCode:
        plan = program.plan
        module = self._load_module(program.binary, plan.kernel)
        function = module.function(plan.entry, plan.kernel)
        own = [
            "queue.report_address" if b.name == "report" else f"queue.buffers[{b.name!r}]._address"
            for b in plan.bindings[len(call.tensors) :]
        ]
        values = [*(f"{t}._address" for t in call.tensors), *call.numbers, *own]
        dim = ", ".join(map(str, plan.grid.dim))
        formats = layout(plan.parameters)[0][1:]
        tensors = {b.position: name for b, name in zip(plan.bindings, call.tensors, strict=False)}
        encoders = {}
        for n, described in enumerate(plan.tensor_maps):
            gap = function.offset_of(len(values)) - struct.calcsize("<" + formats)
            formats += f"{gap}x{MAP_BYTES}s"
            encoders[f"map{n}"], t = encoder(self._context, described), tensors[described.position]
            form = [f"{t}._shape", f"{t}._strides"]
            if described.view:
                form = [call.numbers[plan.slots.index(slot)] for slot in described.view.slots]
            values.append(f"map{n}({t}._address, {', '.join(form)})")
        code = function.launch_code(formats, values, dim, call.attributes, plan.dynamic_bytes)
        code.names.update(encoders)
        return code._replace(admit=lambda count, asked: function.admit(count, plan.grid.dim, asked))
