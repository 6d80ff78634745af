"""Makes a function that launches kernels into a PyTorch operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cubepy.errors import ArgumentTypeError, ArgumentValueError, LaunchError
from cubepy.runtime import devices, embedding, exchange, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.memory import Memory
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import NDArray, Tensor
from cubepy.runtime.understudy import NoData, understudy

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "cubepy.torch needs PyTorch: pip install torch", name="torch"
    ) from error

__all__ = ["custom_op"]

_UNKNOWN_SIZE = 64  # stands for a size that depends on data
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def custom_op(
    name: str,
    /,
    *,
    mutates_args: Iterable[str] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Callable[[Callable[..., Any]], torch.library.CustomOpDef]:
    """Registers the decorated function as the operator `name`, such as `"mylib::blur"`.

    The function is annotated as for `torch.library.custom_op`, and makes its results with torch.
    Its kernels may write only those arguments that `mutates_args` names. For the results' shapes,
    torch's compiler runs it with the launches left out. `backward` and `setup_context` are those
    of `torch.library.register_autograd`.
    """
    if not isinstance(name, str) or not all(map(str.isidentifier, name.partition("::")[::2])):
        raise ArgumentValueError(
            f'write @custom_op("namespace::name"), with a name of that form, not {name!r}'
        )
    if setup_context and not backward:
        raise ArgumentValueError(f"{name} has a setup_context, but no backward")
    mutated = (mutates_args,) if isinstance(mutates_args, str) else tuple(mutates_args)

    def decorate(function: Callable[..., Any]) -> torch.library.CustomOpDef:
        if not inspect.isfunction(function):
            raise ArgumentTypeError(
                f"custom_op needs a Python function that launches kernels, not {function!r}"
            )
        try:
            schema = torch.library.infer_schema(function, mutates_args=mutated)
        except ValueError as error:
            raise ArgumentTypeError(f"cannot make the operator {name}: {error}") from None
        body = _Body(name, function, mutated)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            return body.run(args, kwargs)

        operator = torch.library.custom_op(name, run, mutates_args=mutated, schema=schema)
        operator.register_fake(body.rehearse)
        if backward:
            operator.register_autograd(backward, setup_context=setup_context)
        return operator

    return decorate


class _Body:
    def __init__(self, name: str, function: Callable[..., Any], mutated: tuple[str, ...]) -> None:
        self.name, self.function, self.mutated = name, function, mutated
        self.parameters = list(inspect.signature(function).parameters)

    def _tensors(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in (*zip(self.parameters, args, strict=False), *kwargs.items()):
            for item in value if isinstance(value, list | tuple) else (value,):
                if isinstance(item, torch.Tensor):
                    yield name, item

    def _gpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        named = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)]
        for device in [x.device for _, x in self._tensors(args, kwargs)] + named:
            if device.type == "cuda":
                return int(torch.cuda.current_device() if device.index is None else device.index)
        return None

    def _within(self, outer: embedding.Embedding, args: Any, kwargs: dict[str, Any]) -> Any:
        token = embedding.current.set(outer)
        try:
            result = self.function(*args, **kwargs)
        finally:
            embedding.current.reset(token)
        for item in result if isinstance(result, list | tuple) else (result,):
            if isinstance(item, Tensor):
                raise ArgumentTypeError(
                    f"{self.name} returns a cubepy tensor: make the result with torch.empty, "
                    "and pass that to the kernel, or as out="
                )
        return result

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        storages = [(name, _storage(x)) for name, x in self._tensors(args, kwargs)]
        written = {storage for name, storage in storages if name in self.mutated}
        outer = _Running(self._gpu(args, kwargs), {storage for _, storage in storages} - written)
        outer.client._current.get().refuse_while_recording(f"the operator {self.name}")
        try:
            result = outer.queue.run(lambda: self._within(outer, args, kwargs))
        except ArgumentValueError as error:
            if "read-only" in str(error):
                error.add_note(f"hint: name in mutates_args each argument that {self.name} writes")
            raise
        queue = outer.queue
        has_news = queue.report[waiting.FAULT] or queue.upstream or queue.buffers or queue.backlog
        if outer.device is None and has_news:  # torch will read the results without asking
            waiting.finish(queue)
        return result

    def rehearse(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._within(_Rehearsal(self._gpu(args, kwargs)), args, kwargs)
        except NoData as error:
            raise LaunchError(
                f"{self.name} reads a tensor's items, so its results' shapes cannot be found "
                "without running it: give them with its register_fake"
            ) from error


def _client_for(gpu: int | None) -> Client:
    if gpu is not None:
        return exchange.cuda_client(gpu)
    return devices.client(devices.chosen_name() or "cpu")


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout is torch.strided else id(x)


class _Running:
    """All work goes to torch's stream, in torch's memory, so a CUDA graph can capture it."""

    is_rehearsal = False

    def __init__(self, device: int | None, frozen: set[int]) -> None:
        client = _client_for(device)
        self.client, self.frozen, self.device = client, frozen, device
        self.queue = client._waiting_queue() if device is None else exchange.torch_queue(device)

    def view(self, x: Any, queue: Queue) -> Tensor[Any] | None:
        if x.__class__ not in _PLAIN or queue is not self.queue or x.layout is not torch.strided:
            return None
        if self.device is None:
            if not (x.is_cpu and self.client._in_place) or self.client._held:
                return None
        elif x.get_device() != self.device:
            return None
        address, frozen = x.data_ptr(), _storage(x) in self.frozen
        key = address, x.shape, x.stride(), x.dtype, x.is_neg(), frozen
        if (found := queue.views.get(key)) is not None:
            return found
        try:
            dtype = exchange.torch_dtype(x)
        except LaunchError:  # the slow way names the argument
            return None
        if x.is_neg() or address % dtype.alignment:
            return None
        memory = Memory(None, address, 0, "read-only" * frozen)
        if self.device is not None:
            memory.share_with(queue)
        view: Tensor[Any] = Tensor(self.client, memory, address, dtype, tuple(x.shape), x.stride())
        return queue.remember(key, view)

    def lend(self, x: torch.Tensor) -> Tensor[Any] | NDArray:
        frozen = _storage(x) in self.frozen
        if not x.is_cuda:
            return exchange.from_torch_on_host(x, frozen)
        view = exchange.from_torch(x, None, frozen)
        view._memory.handle = x
        return view

    def allocate(self, size: int, queue: Queue) -> Memory | None:
        if self.device is None or queue is not self.queue:
            return None
        block = torch.empty(size, dtype=torch.uint8, device=self.device)
        memory = Memory(block, block.data_ptr(), size)
        memory.share_with(queue)
        return memory

    def concrete(self, size: Any) -> Any:
        return size


class _Rehearsal:
    """It adds no guard on a symbolic size, so one compiled graph serves all shapes."""

    is_rehearsal = True

    def __init__(self, device: int | None) -> None:
        self._understudy = understudy(_client_for(device))
        self.client: Client = self._understudy

    def lend(self, x: torch.Tensor) -> Tensor[Any]:
        shape, strides = (tuple(map(self.concrete, sizes)) for sizes in (x.shape, x.stride()))
        return self._understudy.hollow(exchange.torch_dtype(x), shape, strides)

    def view(self, x: Any, queue: Queue) -> None:
        return None

    def allocate(self, size: int, queue: Queue) -> None:
        return None

    def concrete(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        return _UNKNOWN_SIZE if (hint := size.node.hint) is None else int(hint)
