"""What every client offers, on top of the few things that each does its own way."""

from __future__ import annotations

import abc
import atexit
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from cubepy.codegen.abi import LaunchPlan, Program
from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError, OutOfMemoryError
from cubepy.ir.facts import Triple
from cubepy.ir.reports import LOG_WORDS, STATUS_WORDS, StatusWord, decode_log
from cubepy.ir.target import Target
from cubepy.ir.types import TYPES, VectorType, f32, i32, scalar_type
from cubepy.lang.annotations import item_type
from cubepy.runtime.tensor import Memory, NDArray, Tensor, as_shape, contiguous_strides

# Takes the count for the device, then a tensor or number for each of the plan's parameters, less
# cubepy's own buffers.
Launch = Callable[..., None]


@dataclass(frozen=True)
class Properties:
    name: str  # of the device, as its driver gives it
    is_gpu: bool
    plane_size: int | None  # None if the device has no planes
    max_units: int  # in a cube
    max_dim: Triple
    max_shared_bytes: int
    max_tensor_bytes: int
    types: frozenset[str]  # that kernels can compute in
    features: frozenset[str]


class DeviceKernels(Protocol):
    """The work that a client does by kernels, which are written above the runtime."""

    def copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None: ...
    def count_up(self, destination: Tensor[Any]) -> None: ...


def storage_dtype(spelling: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype that a user means, and the axis that a vector type adds."""
    item = item_type(spelling)
    if isinstance(item, VectorType):
        return item.element.dtype, (item.length,)
    try:
        dtype = (
            item.dtype
            if item
            else TYPES[spelling].dtype
            if spelling in TYPES
            else np.dtype(spelling)
        )
    except TypeError:
        raise ArgumentTypeError(f"{spelling!r} is not a dtype") from None
    if dtype.hasobject or not (dtype.names or scalar_type(dtype)):
        raise ArgumentTypeError(f"a tensor cannot hold {dtype}; its types are {', '.join(TYPES)}")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype, ()


class Client(abc.ABC):
    """One device. Get one from `cubepy.client()`."""

    _kernels: ClassVar[DeviceKernels]

    def __init__(
        self, name: str, target: Target, device: str, is_gpu: bool, max_bytes: int
    ) -> None:
        self.name = name
        self._target = target
        lacking = {"f64"} - target.features | ({"i64", "u64"} if not target.has("i64") else set())
        features = target.features & {"planes", "atomic_cas", "atomic_i64", "fma"}
        self.properties = Properties(
            device,
            is_gpu,
            target.plane,
            target.max_units,
            target.max_dim,
            target.shared_bytes,
            max_bytes,
            frozenset(TYPES.keys() - lacking),
            features,
        )
        self._plans: list[LaunchPlan] = []
        self._buffers: dict[str, Tensor[Any]] = {}
        atexit.register(self._report_at_exit)

    def __repr__(self) -> str:
        return f"<cubepy client {self.name}: {self.properties.name}>"

    @abc.abstractmethod
    def _allocate(self, size: int) -> Memory: ...

    @abc.abstractmethod
    def _upload(self, memory: Memory, start: int, data: NDArray) -> None:
        """Writes bytes, after the work so far. `data` may change once it returns."""

    @abc.abstractmethod
    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        """The bytes that each tensor spans, after the work so far."""

    @abc.abstractmethod
    def _clear(self, memory: Memory) -> None: ...

    @abc.abstractmethod
    def _load(self, program: Program) -> Launch: ...

    @abc.abstractmethod
    def _take_status(self) -> NDArray | None:
        """Waits for all work. If a kernel has faulted, gives the status words and clears them."""

    def _reach(self, tensor: Tensor[Any]) -> tuple[int, int]:
        return tensor._first, tensor._last

    def _offset(self, tensor: Tensor[Any]) -> int:
        """Bytes from the start of the tensor's binding to its first item."""
        return 0

    def _data_ptr(self, tensor: Tensor[Any]) -> int:
        return tensor._address

    def _borrow(self, array: NDArray) -> Memory | None:
        """A NumPy array's own memory, if kernels can use it."""
        return None

    def _register(self, plan: LaunchPlan) -> int:
        """The number by which a fault names its program."""
        self._plans.append(plan)
        return next(n for n in range(len(self._plans) - 1, -1, -1) if self._plans[n] is plan)

    def _own(self, name: str) -> Tensor[Any]:
        """One of cubepy's own buffers, made on first use."""
        if name not in self._buffers:
            words = LOG_WORDS if name == "log" else STATUS_WORDS
            self._buffers.setdefault(name, self.zeros(words, np.uint32))
        return self._buffers[name]

    def _print_log(self) -> None:
        if (log := self._buffers.get("log")) is None:
            return
        asked, written = self._download([log[:2]])[0].view(np.uint32).tolist()
        if asked:
            words = self._download([log[: 2 + written]])[0].view(np.uint32)
            self._upload(log._memory, 0, np.zeros(8, np.uint8))
            sys.stdout.write(decode_log(words, lambda number: self._plans[number].prints))

    def sync(self) -> None:
        """Waits for all work, and raises the first fault of a checked launch."""
        status = self._take_status()
        self._print_log()
        if status is not None:
            plan = self._plans[status[StatusWord.PROGRAM]]
            first, second = status[StatusWord.FIRST :].view(np.int64).tolist()
            raise plan.faults[status[StatusWord.FAULT] - 1].error(plan.kernel, first, second)

    def _report_at_exit(self) -> None:
        try:
            self.sync()
        except CubeError as error:
            print(
                f"cubepy: a launch failed, and nothing read its results:\n{error}", file=sys.stderr
            )

    def read(self, *tensors: Tensor[Any]) -> list[NDArray]:
        """Copies of the tensors on the host, after one wait for all."""
        for n, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor) or tensor.client is not self:
                raise ArgumentTypeError(
                    f"argument {n} of read() is not a tensor of {self.name}: {tensor!r}"
                )
        sparse = [t._last - t._first > 4 * t.nbytes + 4096 for t in tensors]
        dense = [t.contiguous() if gather else t for t, gather in zip(tensors, sparse, strict=True)]
        spans = self._download(dense)
        self.sync()
        return [
            np.asarray(host_view(t, span), order="C") for t, span in zip(dense, spans, strict=True)
        ]

    def empty(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        """A tensor whose items are not set."""
        dtype, inner = storage_dtype(dtype)
        shape = as_shape(shape) + inner
        if min(shape, default=0) < 0:
            raise ArgumentValueError(f"a shape cannot be negative: {shape}")
        memory = self._new_memory(math.prod(shape) * dtype.itemsize)
        return Tensor(self, memory, memory.address, dtype, shape, contiguous_strides(shape))

    def _new_memory(self, size: int) -> Memory:
        if size > (most := self.properties.max_tensor_bytes):
            raise OutOfMemoryError(
                f"cannot allocate {size:,} bytes on {self.name}: its limit for a tensor is {most:,}"
            )
        return self._allocate(size)

    def zeros(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        tensor = self.empty(shape, dtype)
        self._clear(tensor._memory)
        return tensor

    def ones(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        return self.full(shape, 1, dtype)

    def full(self, shape: Any, value: Any, dtype: Any = f32) -> Tensor[Any]:
        tensor = self.empty(shape, dtype)
        return tensor.copy_from(_host_array(value, tensor.dtype))

    def arange(self, n: int, dtype: Any = i32) -> Tensor[Any]:
        """0, 1, ... `n - 1`."""
        if scalar_type(storage_dtype(dtype)[0]) in (None, TYPES["bool"]):
            raise ArgumentTypeError(f"arange() needs a number type, not {dtype}")
        (length,) = as_shape([n])
        tensor = self.empty(max(operator.index(length), 0), dtype)
        self._count_up(tensor)
        return tensor

    def array(self, data: Any, dtype: Any = None) -> Tensor[Any]:
        """A copy of `data` on the device. With no dtype it has NumPy's."""
        host = _host_array(data, None if dtype is None else storage_dtype(dtype)[0])
        return self.empty(host.shape, host.dtype).copy_from(host)

    def _count_up(self, tensor: Tensor[Any]) -> None:
        self._kernels.count_up(tensor)

    def _copy_into(self, destination: Tensor[Any], data: Any) -> None:
        if destination._memory.read_only:
            raise ArgumentValueError(
                f"cannot write to this tensor: it is {destination._memory.read_only}"
            )
        on_device = (
            isinstance(data, Tensor) and data.client is self and data.dtype == destination.dtype
        )
        source = data if on_device else _converted(data, destination.dtype)
        try:
            strides = np.broadcast_to(
                source._outline() if on_device else source, destination.shape
            ).strides
        except ValueError:
            raise ArgumentValueError(
                f"cannot copy shape {source.shape} into shape {destination.shape}"
            ) from None
        if not destination.size:
            return
        if on_device:
            self._copy(destination, source._view(destination.shape, strides))
        elif source.size == destination.size and destination._layout.contiguous:
            flat = np.ascontiguousarray(source).reshape(-1).view(np.uint8)
            self._upload(
                destination._memory, destination._address - destination._memory.address, flat
            )
        else:
            self._copy_into(destination, self.array(source))

    def _copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None:
        if source._first < destination._last and destination._first < source._last:
            source = self.empty(source.shape, source.dtype).copy_from(source)
        self._kernels.copy(destination, source)


def host_view(tensor: Tensor[Any], span: NDArray) -> NDArray:
    """The tensor's items within the bytes that it spans."""
    strides = [stride * tensor.dtype.itemsize for stride in tensor.strides]
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype)
    return np.ndarray(tensor.shape, tensor.dtype, span, tensor._address - tensor._first, strides)


def _host_array(data: Any, dtype: np.dtype[Any] | None) -> NDArray:
    try:
        return np.asarray(data, dtype)
    except CubeError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
        raise kind(
            f"cannot make an array{f' of {dtype}' if dtype else ''} from this data: {error}"
        ) from None


def _converted(data: Any, dtype: np.dtype[Any]) -> NDArray:
    """As a kernel's store converts: within a kind, and from integer to float."""
    if dtype.names:
        return _host_array(data, dtype)
    given = _host_array(data, None)
    source, wanted = scalar_type(given.dtype), scalar_type(dtype)
    assert wanted is not None
    rank = {"b": 0, "i": 1, "u": 1, "f": 2}
    if given.size and (source is None or rank[source.kind] > rank[wanted.kind]):
        raise ArgumentTypeError(
            f"cannot copy {source or given.dtype} into a tensor of {wanted}: cast it first"
        )
    return _host_array(data if isinstance(data, int | list | tuple) else given, dtype)
