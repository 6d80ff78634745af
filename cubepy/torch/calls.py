"""The two ways in which torch calls an operator's function: `Running` it, or `Tracing` it.

Both implement `runtime.operator_context.OperatorContext`, which documents their methods.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cubepy.errors import LaunchError
from cubepy.runtime import devices, operator_context, recording, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, as_torch_dtype, torch_dtype
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.memory import Memory
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor
from cubepy.torch.fake_client import NoData, fake_client

_UNKNOWN_SIZE = 64  # stands for a size that depends on data
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def storage_of(x: torch.Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    try:
        return int(x.untyped_storage()._cdata)
    except RuntimeError:  # it is sparse, or inside vmap
        return id(x)


class _Call(operator_context.OperatorContext):
    def __init__(self, name: str, values: Sequence[Any]) -> None:
        self.name, self.tensors = name, list(_tensors_in(values))
        found = [x.device for x in self.tensors]
        found += [value for value in values if isinstance(value, torch.device)]
        self.gpu: int | None = None
        self.device = found[0] if found else torch.device("cpu")
        for device in found:
            if device.type == "cuda":
                self.gpu = torch.cuda.current_device() if device.index is None else device.index
                self.device = device
                break

    def _real_client(self) -> Client:
        if self.gpu is not None:
            return importing.cuda_client(self.gpu)
        return devices.client(devices.chosen_name() or "cpu")

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        token = operator_context.current.set(self)
        try:
            return self._for_torch(function(*args, **kwargs))
        finally:
            operator_context.current.reset(token)

    def _for_torch(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(self._for_torch, result))
        return self._converted(result) if isinstance(result, Tensor) else result

    @abc.abstractmethod
    def _converted(self, result: Tensor[Any]) -> torch.Tensor: ...


class Running(_Call):
    """A real call. It uses torch's stream and allocator, so that a CUDA graph can capture it."""

    def __init__(self, name: str, values: Sequence[Any], written: Sequence[Any]) -> None:
        super().__init__(name, values)
        # The storages of the arguments that the operator has not declared that it writes.
        self.read_only = set(map(storage_of, self.tensors))
        self.read_only.difference_update(map(storage_of, _tensors_in(written)))
        self.client = client = self._real_client()
        client._current.get().refuse_while_recording(name)
        self.queue = (
            client._synchronous_queue() if self.gpu is None else importing.torch_queue(self.gpu)
        )
        self.shares_memory = self.gpu is not None or client._uses_host_arrays

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        queue = self.queue
        result = queue.run(lambda: _Call.call(self, function, args, kwargs))
        may_be_unfinished = (
            queue.report[waiting.FAULT] or queue.upstream or queue.buffers or queue.backlog
        )
        if self.gpu is None and may_be_unfinished:  # torch reads the results with no wait
            waiting.finish(queue)
        return result

    def skips_launch(self) -> bool:
        return False

    def view(self, x: Any, queue: Queue) -> Tensor[Any] | None:
        if x.__class__ not in _PLAIN or queue is not self.queue or not self.shares_memory:
            return None
        if recording.recorders and any(each.keeps_arrays for each in recording.recorders):
            return None  # these views do not keep their tensors alive
        if not x.is_cpu or self.client._held if self.gpu is None else x.get_device() != self.gpu:
            return None
        try:
            address, read_only = x.data_ptr(), storage_of(x) in self.read_only
            key = address, x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj(), read_only
            if (found := queue.views.get(key)) is not None:
                return found
            dtype = pytorch.described_by_torch(x, None, read_only).dtype
        except (LaunchError, RuntimeError):  # the slow path raises it, with the argument's name
            return None
        if address % dtype.alignment:
            return None
        memory = self._memory(None, address, 0, "read-only" * read_only)
        view: Tensor[Any] = Tensor(self.client, memory, address, dtype, tuple(x.shape), x.stride())
        return queue.remember(key, view)

    def _memory(self, owner: Any, address: int, size: int, read_only: str = "") -> Memory:
        memory = Memory(owner, address, size, read_only)
        if self.gpu is not None:
            memory.share_with(self.queue)
        return memory

    def import_array(self, x: torch.Tensor) -> Tensor[Any] | NDArray:
        read_only = storage_of(x) in self.read_only
        if not x.is_cuda:
            return importing.from_torch_on_host(x, read_only)
        view = importing.from_torch(x, None, read_only)
        view._memory.handle = x
        return view

    def allocate(self, size: int, queue: Queue) -> Memory | None:
        if queue is not self.queue or not self.shares_memory:
            return None
        block = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._memory(block, block.data_ptr(), size)

    def concrete(self, size: Any) -> Any:
        return size

    def _converted(self, result: Tensor[Any]) -> torch.Tensor:
        """A result for torch. It is contiguous, as `Tracing` has promised."""
        dtype, block = as_torch_dtype(result.dtype), result._memory.handle
        is_whole = result._layout.contiguous and 0 < result.nbytes == result._memory.size
        if is_whole and isinstance(block, torch.Tensor):
            return block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), 0, result.shape)
        copy = torch.empty(result.shape, dtype=dtype, device=self.device)
        importing.from_dlpack(copy).copy_from(result)
        return copy


class Tracing(_Call):
    """A call on fake tensors, to find the results' shapes. Launches are skipped.

    Symbolic sizes are replaced by their hints with no guard, so one graph serves all shapes.
    """

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        super().__init__(name, values)
        self.client = self._fake_client = fake_client(self._real_client())
        self.was_used = False
        self._guessed: list[torch.SymInt] = []

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().call(function, args, kwargs)
        except NoData as error:
            raise LaunchError(
                f"{self.name} reads or exports a tensor's items, so its results' shapes cannot be "
                "found without running it: return cubepy's tensor as it is, or give the shapes "
                "with register_fake"
            ) from error

    def skips_launch(self) -> bool:
        self.was_used = True
        return True

    def view(self, x: Any, queue: Queue) -> None:
        return None

    def import_array(self, x: torch.Tensor) -> Tensor[Any]:
        self.was_used = True
        shape, strides = (tuple(map(self.concrete, sizes)) for sizes in (x.shape, x.stride()))
        return self._fake_client.fake_tensor(torch_dtype(x.dtype), shape, strides)

    def allocate(self, size: int, queue: Queue) -> None:
        return None

    def concrete(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        self._guessed.append(size)
        return _UNKNOWN_SIZE if (hint := size.node.hint) is None else int(hint)

    def _converted(self, result: Tensor[Any]) -> torch.Tensor:
        self.was_used = True
        for size in self._guessed:  # the shape came from these hints, so make torch guard them
            int(size)
        dtype = as_torch_dtype(result.dtype)
        return torch.empty(result.shape, dtype=dtype, device=self.device)
