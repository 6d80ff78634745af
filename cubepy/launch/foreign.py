"""Launches on arrays that are not cubepy's.

NumPy's arrays on the CPU and torch's tensors on CUDA are used as they lie. Each queue remembers
views of those that it has seen, by address and form. The views own nothing: the launch has ended,
or is in order with torch's stream, before the memory can be used for anything else.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, LaunchError
from cubepy.runtime import devices, operator_context, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, refuse_masked, storage_dtype
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.interop.host_arrays import HostArrays
from cubepy.runtime.operator_context import OperatorContext
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.support.untraced import is_traced, untraced

if TYPE_CHECKING:
    from cubepy.launch.launcher import Launcher
    from cubepy.runtime.cuda.client import CudaClient

_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's C interface fixes it, and `.ctypes` is slow


class Launched(Protocol):
    @property
    def written(self) -> Collection[int]: ...


class Arguments(NamedTuple):
    """What is known of a kernel's flattened arguments."""

    tensors: Sequence[int]  # where arrays go
    where: Callable[[int], str]  # names one, for a message
    launch: Callable[..., Launched]  # takes the launcher, and values with only cubepy's tensors


def client_for(kernel: Arguments, launcher: Launcher, values: Sequence[Any]) -> Client:
    client = launcher._client
    for n in kernel.tensors:
        if isinstance(tensor := values[n], Tensor):
            client = client or tensor.client
            if tensor.client is not client:
                raise ArgumentValueError(
                    f"{kernel.where(n)} is a tensor of {tensor.client.name}, but the launch is on "
                    f"{client.name}: move it with .to(client)"
                )
    return client or devices.client()


def launch(kernel: Arguments, launcher: Launcher, values: list[Any]) -> None:
    if is_traced():
        return _launch_untraced(kernel, launcher, values)
    if (outer := operator_context.current.get()) is not None:
        return None if outer.skips_launch() else _in_operator(outer, kernel, launcher, values)
    for n in kernel.tensors:
        if (kind := values[n].__class__) is not Tensor:
            quick = _on_numpy if kind is np.ndarray else _on_torch
            if not quick(kernel, launcher, values):
                _on_anything(kernel, launcher, values)
            return


_launch_untraced = untraced(launch)


def launch_any(kernel: Arguments, launcher: Launcher, values: list[Any]) -> None:
    """The same, for values that may all be cubepy's own."""
    if all(values[n].__class__ is Tensor for n in kernel.tensors):
        kernel.launch(launcher, *values)
    else:
        launch(kernel, launcher, values)


def _queue_for(client: Client, launcher: Launcher, shares_tensors: bool) -> Queue:
    """A launch that waits and touches no tensor needs no order with other threads' work."""
    queue = client._current.get()
    if queue.recording:
        return queue
    if launcher._queue is not None:
        return launcher._queue
    return queue if shares_tensors else client._synchronous_queue()


def _on_numpy(kernel: Arguments, launcher: Launcher, values: list[Any]) -> bool:
    client, shares = launcher._client, False
    for n in kernel.tensors:
        if (kind := values[n].__class__) is Tensor:
            client, shares = client or values[n].client, True
        elif kind is not np.ndarray:
            return False
    client = client or devices.client()
    if not client._uses_host_arrays or client._held:
        return False
    if (queue := _queue_for(client, launcher, shares)).recording:
        return False
    views, known = values.copy(), queue.views
    for n in kernel.tensors:
        if (x := values[n]).__class__ is not Tensor:
            key = _word_at(id(x) + _DATA_FIELD).value, x.shape, x.strides, x.dtype, x.flags.num
            if (view := known.get(key)) is None:
                if not importing.is_regular(x):
                    return False
                view = queue.remember(key, importing.view_of(client, _checked(kernel, n, x), None))
            views[n] = view
    if queue is client._current.get():
        kernel.launch(launcher, *views)
    else:
        queue.run(lambda: kernel.launch(launcher, *views))
    if queue.report[waiting.FAULT] or queue.upstream or queue.buffers:
        waiting.finish(queue)
    return True


@functools.cache
def _torch_device(index: int) -> tuple[CudaClient, Callable[[int], int]]:
    return importing.cuda_client(index), pytorch.torch_streams()


def _remembered(lender: Queue, x: Any) -> Tensor[Any]:
    key = x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_neg()
    if (view := lender.views.get(key)) is None:
        view = lender.remember(key, importing.from_torch(x, None))
    return view


def borrowed_view(x: Any) -> Tensor[Any] | None:
    """Of torch's CUDA tensor, if work that starts now goes to torch's stream. It owns nothing."""
    if not (pytorch.is_torch(x) and x.is_cuda) or operator_context.current.get() is not None:
        return None
    client, stream_of = _torch_device(index := x.get_device())
    lender = client._adopt_stream(stream_of(index))
    try:
        return (
            _remembered(lender, x)
            if lender is client._current.get() and not lender.recording
            else None
        )
    except (RuntimeError, LaunchError):
        return None


def _on_torch(kernel: Arguments, launcher: Launcher, values: list[Any]) -> bool:
    if (plain := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
        return False
    views, lender = values.copy(), None
    for n in kernel.tensors:
        if (x := values[n]).__class__ is Tensor:
            continue
        if not (isinstance(x, plain) and x.is_cuda):
            return False
        if lender is None:
            client, stream_of = _torch_device(index := x.get_device())
            lender = client._adopt_stream(stream_of(index))
        try:
            views[n] = _remembered(lender, x)
        except (RuntimeError, LaunchError):
            return False
    assert lender is not None
    queue = client._current.get()
    if queue.recording:
        return False
    if queue is lender or queue is not client._default:
        kernel.launch(launcher, *views)
    else:
        lender.run(lambda: kernel.launch(launcher, *views))
    return True


def _in_operator(
    outer: OperatorContext,
    kernel: Arguments,
    launcher: Launcher,
    values: list[Any],
) -> None:
    queue, views = outer.client._current.get(), values.copy()
    is_plain = launcher._client in (None, outer.client) and launcher._queue is None
    for n in kernel.tensors:
        if (x := values[n]).__class__ is Tensor:
            continue
        if not is_plain or (view := outer.view(x, queue)) is None:
            return _on_anything(kernel, launcher, values)
        views[n] = view
    kernel.launch(launcher, *views)


def _checked(kernel: Arguments, n: int, array: NDArray) -> NDArray:
    try:
        refuse_masked(array)
        storage_dtype(array.dtype)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{kernel.where(n)}: {error}") from None
    return array


class ImportedArguments(NamedTuple):
    values: list[Any]  # with tensors in the place of arrays on devices
    on_host: dict[int, NDArray]
    streams: set[int | None]  # of the libraries that own those on devices; None if unknown


def import_arguments(kernel: Arguments, values: Sequence[Any]) -> ImportedArguments:
    lent = ImportedArguments(list(values), {}, set())
    for n in kernel.tensors:
        x = lent.values[n] = values[n].tensor if isinstance(values[n], Partition) else values[n]
        if not isinstance(x, Tensor | np.ndarray):
            try:
                x, stream = importing.imported(x)
            except LaunchError as error:
                raise type(error)(f"{kernel.where(n)}: {error}") from None
            if isinstance(x, Tensor):
                lent.values[n] = x
                lent.streams.add(stream)
        if isinstance(x, np.ndarray):
            lent.on_host[n] = _checked(kernel, n, x)
    return lent


def _on_anything(kernel: Arguments, launcher: Launcher, given: list[Any]) -> None:
    values, on_host, streams = import_arguments(kernel, given)
    client = client_for(kernel, launcher, values)
    queue = _queue_for(client, launcher, len(on_host) < len(kernel.tensors))
    if on_host:
        queue.refuse_while_recording(f"{kernel.where(min(on_host))}, an array on the host,")
    others = [] if queue.recording else streams - {None, importing.LEGACY_STREAM}

    def start() -> None:
        cuda = cast("CudaClient", client)
        for stream in others:
            cuda._fence(stream, queue.handle)
        arrays = HostArrays(client, on_host)
        launched = kernel.launch(
            launcher, *(arrays.tensors.get(n, v) for n, v in enumerate(values))
        )
        for stream in others:
            cuda._fence(queue.handle, stream)
        # A library whose stream is unknown can be ordered only by waiting.
        if on_host or (None in streams and not queue.recording):
            arrays.finish(launched.written)

    queue.run(start)
