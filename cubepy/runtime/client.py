"""`Client`: the tensors, streams, copies and reads that every device offers.

It is written in terms of the few methods of `Backend`, which each kind of device fills in.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cubepy.codegen.abi import LaunchPlan
from cubepy.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    DeviceError,
    OutOfMemoryError,
)
from cubepy.ir.facts import Triple
from cubepy.ir.mma import tensor_core_types
from cubepy.ir.reports import STATUS_WORDS, Fault, Print
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, NUMBER_TYPES, f32, i32, scalar_type
from cubepy.runtime import devices, operator_context, recording, unreported, waiting
from cubepy.runtime.backend import Backend
from cubepy.runtime.conversions import (
    NDArray,
    converted,
    host_array,
    is_worth_packing,
    storage_dtype,
)
from cubepy.runtime.graphs import Graph, HostReplay, Node, Replay
from cubepy.runtime.interop import exporting
from cubepy.runtime.interop.importing import from_dlpack
from cubepy.runtime.memory import Memory, MemoryUsage, Pool
from cubepy.runtime.operations import Operation, value
from cubepy.runtime.queues import NEVER, Queue, advance
from cubepy.runtime.streams import MemoryOperation, Stream, batch_on_host
from cubepy.runtime.tensor import Tensor, as_shape, contiguous_strides
from cubepy.support.locks import after_fork, new_lock
from cubepy.support.untraced import untraced

_PUBLIC_FEATURES = {
    "planes",
    "atomic_cas",
    "atomic_i64",
    "fma",
    "clusters",
    "inline_ptx",
    "warpgroups",
}
_MAIN_THREAD = threading.main_thread().ident
_MOST_AXES = 64
_MANY_STREAMS = 32
_FORKED = (
    "cannot be used in a forked child, since GPU drivers do not survive a fork: start processes "
    "with the 'spawn' method, as in multiprocessing.get_context('spawn')"
)


@dataclass(frozen=True)
class Properties:
    name: str  # of the device, as its driver gives it
    is_gpu: bool
    plane_size: int | None  # None where only a running kernel knows, from PLANE_DIM
    max_units: int  # in a cube
    max_dim: Triple
    max_shared_bytes: int
    max_tensor_bytes: int
    types: frozenset[str]  # that kernels can compute in
    features: frozenset[str]
    processors: int | None  # a GPU's multiprocessors or the CPU's threads; None if unknown
    tensor_core_types: frozenset[str] = frozenset()  # whose matrix products run on tensor cores


class Messages(NamedTuple):
    """What it takes to turn a program's faults and prints into text."""

    kernel: str
    faults: tuple[Fault, ...]
    prints: tuple[Print, ...]


class Client(Backend):
    """One device. Get one from `cubepy.client()`. Any thread may use it."""

    _survives_fork: ClassVar[bool] = False
    _uses_host_arrays = False  # kernels can run directly on a NumPy array's memory

    def __init__(
        self, name: str, target: Target, device: str, is_gpu: bool, max_bytes: int
    ) -> None:
        self.name = name
        self._target = target
        lacking = set() if target.has("f64") else {"f64", "c128"}
        self.properties = Properties(
            device,
            is_gpu,
            target.plane,
            target.max_units,
            target.max_dim,
            target.shared_bytes,
            max_bytes,
            frozenset(NUMBER_TYPES.keys() - lacking),
            target.features & _PUBLIC_FEATURES | self._attributes & {"cooperative"},
            target.processors or None,
            frozenset(dtype.name for dtype in tensor_core_types(target)),
        )
        self._lock = new_lock()
        self._lost = ""  # why it can no longer be used
        self._messages: dict[int, Messages] = {}  # by a program's number
        self._numbers: dict[Messages, int] = {}
        self._own_words = {"status": STATUS_WORDS}  # the sizes of a queue's `buffers`
        self._pool = Pool(self, self._most_cached())
        self._held: set[Queue] = set()  # the queues that have a backlog
        self._default = Queue(self, self._default_handle())
        self._current = ContextVar(f"stream of {name}", default=self._default)
        # For work that must not wait behind any of the user's.
        self._internal = Queue(self, self._open_queue(0))
        self._streams: dict[Queue, weakref.ref[Stream]] = {}
        self._queues = [self._default]
        self._threads = threading.local()
        self.default_stream = Stream(self._default)
        unreported.check_at_exit(self)
        after_fork(self._forked)

    def __repr__(self) -> str:
        return f"<cubepy client {self.name}: {self.properties.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return devices.nearest, (self.name,)

    def _default_handle(self) -> Any:
        return None

    def _most_cached(self) -> int:
        """How many bytes of free blocks the pool may keep."""
        return 1 << 30

    def _require_alive(self) -> None:
        if self._lost:
            raise DeviceError(f"{self.name} {self._lost}")

    def _forked(self) -> None:
        if not self._survives_fork:
            self._lost = _FORKED
            for queue in self._queues:
                queue.ready, queue.report = NEVER, Backend._new_report(self)

    def _register(self, plan: LaunchPlan) -> int:
        """The number by which a fault or a `print` names its program.

        A fault may be read after its kernel has been dropped, so numbers are never given back.
        Programs with the same messages, such as the closures of one function, share one.
        """
        messages = Messages(plan.kernel, plan.faults, plan.prints)
        with self._lock:
            self._own_words.update({b.name: b.words for b in plan.bindings if b.position is None})
            if not (plan.faults or plan.prints):
                return 0
            number = plan.number or self._numbers.get(messages, len(self._messages))
            self._messages[number] = messages
            if not plan.number:
                self._numbers[messages] = number
            return number

    def stream(self, priority: int = 0) -> Stream:
        """A new stream. On CUDA, work on one with a lower `priority` goes first."""
        if not isinstance(priority, int | np.integer) or not -(2**31) <= priority < 2**31:
            raise ArgumentTypeError(f"a priority is a small int, not {priority!r}")
        self._require_alive()
        with self._lock:
            for queue, user in self._streams.items():  # reuse the queue of a dropped stream
                unused = user() is None and queue.priority == priority and queue.is_idle()
                if unused and not waiting.may_have_fault(queue, len(self._streams) > _MANY_STREAMS):
                    queue.may_block = queue.private = False
                    queue.upstream.clear()
                    break
            else:
                queue = Queue(self, self._open_queue(int(priority)), int(priority))
                self._queues.append(queue)
            self._streams[queue] = weakref.ref(stream := Stream(queue))
        return stream

    def _synchronous_queue(self) -> Queue:
        """The queue for work that its thread will wait for at once.

        Such work needs no order with other threads', so it avoids the default queue, which they
        share, and whose faults it would otherwise get.
        """
        queue = self._current.get()
        is_shared = queue is self._default and threading.get_ident() != _MAIN_THREAD
        return self._thread_queue() if is_shared else queue

    def _thread_queue(self) -> Queue:
        """A queue for this thread alone, whose faults go to no one else."""
        if (stream := getattr(self._threads, "stream", None)) is None:
            stream = self._threads.stream = self.stream()
            stream._queue.private = True
        return stream._queue

    def _has_blocked_work(self) -> bool:
        return any(queue.may_block and not queue.is_idle() for queue in self._queues)

    def _batch(self, queue: Queue, batch: list[MemoryOperation]) -> None:
        batch_on_host(queue, batch)

    def graph(self) -> Graph:
        """Records what is launched within `with client.graph() as g:`, for `g.replay()`."""
        return Graph(self)

    def _instantiate(self, nodes: list[Node]) -> Replay:
        return HostReplay(self, nodes)

    def sync(self) -> None:
        """Waits for all work, and raises the first fault of a checked launch."""
        self._current.get().refuse_while_recording("a wait for the device")
        self._require_alive()
        others = self._queues[1:]
        for queue in others:
            if queue.may_block or not queue.is_idle():
                queue.wait_unlocked()
        self._default.upstream.update([queue for queue in others if not queue.private])
        waiting.finish(self._default)

    def _unraised_errors(self) -> list[Exception]:
        """At exit: waits for the work in flight, and takes the faults that nothing has raised."""
        errors: list[Exception] = []
        for queue in [] if self._is_lost() else self._queues.copy():
            try:
                advance(self)
                if self._is_stuck(queue):
                    errors += filter(None, [waiting.known_error(queue)])
                    queue.error, queue.report[waiting.FAULT] = None, 0
                elif not queue.private or queue.is_idle():  # else a daemon thread is using it
                    queue.upstream.clear()  # each of those gets its own turn
                    with queue.lock:  # another thread may be running a launch
                        waiting.fetch_started(queue)
                    waiting.report(queue)
            except Exception as error:
                errors.append(error)
                if self._is_lost():
                    break  # every other queue would fail in the same way
        return errors

    def _is_lost(self) -> bool:
        """Whether the device can no longer be used, and an error has said or will say so."""
        return bool(self._lost)

    def _is_stuck(self, queue: Queue) -> bool:
        """At exit: whether the device waits on this queue for a value that will never come."""
        return False

    @untraced
    def read(self, *tensors: Tensor[Any]) -> list[NDArray]:
        """Copies of the tensors on the host, in order, after one wait for all."""
        queue = self._current.get()
        queue.refuse_while_recording("a read")
        dense = self._checked_for_reading(tensors, "read")
        for tensor in tensors:
            recording.copy_out(tensor)
        for n, t in enumerate(tensors):
            if not t._layout.contiguous and is_worth_packing(t._last - t._first, t.nbytes):
                dense[n] = t.contiguous()
        spans = waiting.fetch(queue, dense)
        waiting.report(queue)
        return [
            np.ndarray(t._shape, t._dtype, span)
            if t._layout.contiguous
            else np.array(host_view(t, span), order="C")
            for t, span in zip(dense, spans, strict=True)
        ]

    async def read_async(self, *tensors: Tensor[Any]) -> list[NDArray]:
        """The same as `read`, but the event loop goes on meanwhile."""
        self._checked_for_reading(tensors, "read_async")
        self._current.get().refuse_while_recording("a read")
        return await Operation[list[NDArray]](lambda _: self.read(*tensors), clients=[self])

    def _lazy_read(self, tensor: Tensor[Any]) -> Operation[NDArray]:
        return value(tensor).to_host()

    # A tensor's export methods call these, since `interop` depends on `Tensor` and not the reverse.
    _dlpack_device = exporting.dlpack_device
    _to_dlpack = staticmethod(exporting.to_dlpack)
    _cuda_array_interface = staticmethod(exporting.cuda_array_interface)

    def _checked_for_reading(self, tensors: Sequence[Any], method: str) -> list[Tensor[Any]]:
        for n, tensor in enumerate(tensors):
            if tensor.__class__ is not Tensor:
                raise ArgumentTypeError(
                    f"tensor {n} of {method}() is a {type(tensor).__name__}, not a cubepy tensor"
                )
            if tensor.client is not self:
                raise ArgumentValueError(
                    f"tensor {n} of {method}() is on {tensor.client.name}, not on {self.name}: "
                    "a Transaction reads from several clients"
                )
        return list(tensors)

    def memory_usage(self) -> MemoryUsage:
        """The bytes that tensors use, and those of freed tensors that are kept for reuse."""
        return self._pool.usage()

    def empty_cache(self) -> None:
        """Gives the memory of freed tensors back to the device, for other libraries to use."""
        self._require_alive()
        self._pool.trim()

    def empty(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        """A tensor whose items are not set."""
        dtype, inner = storage_dtype(dtype)
        shape = as_shape(shape) + inner
        if min(shape, default=0) < 0:
            raise ArgumentValueError(f"a shape cannot be negative: {shape}")
        size = math.prod(shape) * dtype.itemsize
        if len(shape) > _MOST_AXES or (not size and math.prod(filter(None, shape)) >> 60):
            raise ArgumentValueError(f"the shape {shape} is beyond NumPy's limits")
        memory = self._new_memory(size)
        return Tensor(self, memory, memory.address, dtype, shape, contiguous_strides(shape))

    def _new_memory(self, size: int) -> Memory:
        self._require_alive()
        if size > (most := self.properties.max_tensor_bytes):
            raise OutOfMemoryError(
                f"cannot allocate {size:,} bytes on {self.name}: its limit for a tensor is {most:,}"
            )
        return self._allocate(size)

    def _allocate(self, size: int) -> Memory:
        queue, outer = self._current.get(), operator_context.current.get()
        return (outer and outer.allocate(size, queue)) or self._pool.allocate(size, queue)

    def zeros(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        """A tensor of zeros."""
        tensor = self.empty(shape, dtype)
        memory = tensor._memory
        self._current.get().submit(lambda: self._clear(memory), writes=(memory,))
        return tensor

    def ones(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        """A tensor of ones."""
        return self.full(shape, 1, dtype)

    @untraced
    def full(self, shape: Any, value: Any, dtype: Any = f32) -> Tensor[Any]:
        """A tensor with `value` in every item."""
        value = _unwrapped(value)
        if recording.recorders and recording.is_listening():
            return _recorded(None, value, functools.partial(self.full, shape, value, dtype))
        tensor = self.empty(shape, dtype)
        return tensor.copy_from(host_array(value, tensor.dtype))

    def arange(self, n: int, dtype: Any = i32) -> Tensor[Any]:
        """0, 1, ... `n - 1`."""
        stored, inner = storage_dtype(dtype)
        if inner or scalar_type(stored) in (None, BOOL):
            raise ArgumentTypeError(f"arange() needs a number type, not {dtype}")
        try:
            tensor = self.empty(max(operator.index(n), 0), dtype)
        except TypeError:
            raise ArgumentTypeError(f"arange() needs an int, not {n!r}") from None
        self._count_up(tensor)
        return tensor

    @untraced
    def array(self, data: Any, dtype: Any = None) -> Tensor[Any]:
        """A copy of `data` on the device. With no dtype it has NumPy's."""
        stored, inner = (None, ()) if dtype is None else storage_dtype(dtype)
        data = _unwrapped(data)
        if recording.recorders and recording.is_listening():
            return _recorded(None, data, functools.partial(self.array, data, dtype))
        here = isinstance(data, Tensor) and data.client is self
        source = (
            data if here and (stored is None or stored == data.dtype) else host_array(data, stored)
        )
        if inner and source.shape[-1:] != inner:
            raise ArgumentValueError(f"{dtype} needs a last axis of {inner[0]}, not {source.shape}")
        return self.empty(source.shape, source.dtype).copy_from(source)

    def _count_up(self, tensor: Tensor[Any]) -> None:
        """Fills a new tensor with 0, 1, 2... A subclass does it without going through the host."""
        tensor.copy_from(np.arange(tensor.size).astype(tensor.dtype))

    @untraced
    def _copy_into(self, destination: Tensor[Any], data: Any) -> None:
        if why := destination._layout.read_only:
            raise ArgumentValueError(f"cannot write to this tensor: it is {why}")
        data = _unwrapped(data)
        recording.notice(destination)
        if recording.recorders and recording.is_listening():
            _recorded(destination, data, functools.partial(destination.copy_from, data))
            return
        here = isinstance(data, Tensor) and data.client is self and data.dtype == destination.dtype
        source: Any = data if here else converted(data, destination.dtype)
        if source.shape != destination.shape:
            while source.ndim > destination.ndim and source.shape[0] == 1:
                source = source[0, ...]
            try:
                broadcast = np.broadcast_to(source._dummy() if here else source, destination.shape)
            except ValueError:
                raise ArgumentValueError(
                    f"cannot copy shape {source.shape} into shape {destination.shape}"
                ) from None
            source = source._view(destination.shape, broadcast.strides) if here else source
        if not destination.size:
            return
        if here:
            self._copy(destination, source)
        elif source.size == 1 and destination.size > 1:
            self._fill(destination, source.reshape(()))
        elif source.size == destination.size and self._can_upload(destination):
            memory, flat = destination._memory, np.ascontiguousarray(source).reshape(-1)
            start, queue = destination._address - memory.address, self._current.get()
            flat = flat.copy() if self._held else flat  # the upload may come after a wait
            queue.submit(lambda: self._upload(memory, start, flat.view(np.uint8)), writes=(memory,))
        else:
            self._copy_into(destination, self._staged(source))

    def _can_upload(self, tensor: Tensor[Any]) -> bool:
        """Whether the host can write the tensor directly, with no copy on the device."""
        memory, unit = tensor._memory, self._upload_unit
        ends_well = tensor._last % unit == 0 or tensor._last == memory.address + memory.size
        fits = tensor._layout.contiguous and tensor._first % unit == 0 and ends_well
        queue = self._current.get()
        if not fits or queue.recording:
            return False
        # An upload can block the host, which may yet have to write the value that a queue awaits.
        return not (queue.may_block or any(epoch.queue.may_block for epoch in memory.uses()))

    def _staged(self, data: NDArray) -> Tensor[Any]:
        """A copy on the device that is made now, whatever the current queue is waiting for."""
        return self._internal.run(lambda: self.array(data))

    def _fill(self, destination: Tensor[Any], value: NDArray) -> None:
        """Sets every item to the 0-d `value`."""
        self._copy_into(destination, self._staged(value))

    def _copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None:
        """Copies between tensors of one shape and dtype, which may overlap.

        This goes through the host, which any device can do. A subclass has a faster way.
        """
        memory, start = destination._memory, destination._first - destination._memory.address

        def copy() -> None:
            items, result = self._download([source, destination])
            host_view(destination, result)[...] = host_view(source, items)
            self._upload(memory, start, result)

        self._current.get().submit(copy, (source._memory,), (memory,))


def _recorded(
    destination: Tensor[Any] | None, source: Any, run: Callable[[], Tensor[Any]]
) -> Tensor[Any]:
    made: Tensor[Any] = recording.submit(recording.Copy(destination, source, run))
    return made


def _unwrapped(data: Any) -> Any:
    """Another library's array as a tensor, and anything else as it is."""
    if isinstance(data, Tensor):
        recording.notice(data)
    if isinstance(data, (Tensor, np.ndarray, int, float)):
        return data
    if not any(hasattr(type(data), name) for name in ("__dlpack__", "__cuda_array_interface__")):
        return data
    return from_dlpack(data)


def host_view(tensor: Tensor[Any], span: NDArray) -> NDArray:
    """A NumPy view of the tensor's items in `span`, which holds the bytes that it spans."""
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype)
    return np.ndarray(tensor.shape, tensor.dtype, span, tensor._address - tensor._first, strides)
