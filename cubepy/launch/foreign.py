"""Launches whose arguments include arrays of other libraries, such as NumPy's or torch's.

Each array is replaced by a cubepy tensor, and the launch starts again. `_on_anything` can do that
for any array. The common cases have quicker paths: arrays on the CPU, torch's tensors on
CUDA, and either within a torch operator. Those use views that each queue caches by address and
layout. Such a view does not keep its memory alive, and need not: the launch has ended, or is in
order with torch's stream, before the memory can be used for anything else.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, LaunchError
from cubepy.runtime import devices, operator_context, recording, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, refuse_masked, storage_dtype
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.interop.host_arrays import HostArrays
from cubepy.runtime.operator_context import OperatorContext
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Partition, Tensor
from cubepy.support.interrupts import with_cleanup
from cubepy.support.untraced import is_traced, untraced

if TYPE_CHECKING:
    from cubepy.launch.launcher import Launcher
    from cubepy.runtime.cuda.client import CudaClient

_FORWARD_AD = "torch.autograd.forward_ad"
_word_at = ctypes.c_size_t.from_address
# Where an ndarray holds its data pointer. NumPy's C interface fixes that, and `.ctypes` is slow.
_DATA_FIELD = object.__basicsize__


class Launched(Protocol):
    @property
    def written(self) -> Collection[int]:
        """The places of the arguments that the kernel writes."""


class Arguments(NamedTuple):
    """What is known of a kernel's flattened arguments."""

    tensors: Sequence[int]  # the places of the parameters that take arrays
    where: Callable[[int], str]  # names the parameter at a place, for a message
    launch: Callable[..., Launched]  # takes the launcher, and values with only cubepy's tensors


def client_for(kernel: Arguments, launcher: Launcher, values: Sequence[Any]) -> Client:
    """The launcher's client, else that of the tensors, else the default. They must all agree."""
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
    """Launches with values of which at least one array is not a cubepy tensor."""
    if is_traced():
        return _launch_untraced(kernel, launcher, values)
    if (outer := operator_context.current.get()) is not None and outer.skips_launch():
        return None
    # A tape needs views that keep their memory alive, and the quick paths look for no tangent.
    if recording.recorders or getattr(sys.modules.get(_FORWARD_AD), "_current_level", -1) >= 0:
        return _on_anything(kernel, launcher, values)
    if outer is not None:
        return _in_operator(outer, kernel, launcher, values)
    for n in kernel.tensors:
        if (kind := values[n].__class__) is not Tensor:
            on_host = kind is np.ndarray or getattr(values[n], "is_cpu", False)
            quick = _on_host if on_host else _on_torch
            if not quick(kernel, launcher, values):
                _on_anything(kernel, launcher, values)
            return


_launch_untraced = untraced(launch)


def launch_any(kernel: Arguments, launcher: Launcher, values: list[Any]) -> None:
    """As `launch`, for values whose arrays may all be cubepy's tensors."""
    for n in kernel.tensors:
        if values[n].__class__ is not Tensor:
            return launch(kernel, launcher, values)
    kernel.launch(launcher, *values)


def address_of(array: NDArray) -> int:
    """`array.ctypes.data`, but quicker."""
    return _word_at(id(array) + _DATA_FIELD).value


def _queue_for(client: Client, launcher: Launcher, shares_tensors: bool) -> Queue:
    """The queue to launch on. With only host arrays, it need not be ordered with other threads."""
    queue = client._current.get()
    if queue.recording:
        return queue
    if launcher._queue is not None:
        return launcher._queue
    return queue if shares_tensors else client._synchronous_queue()


def _is_plain_on_host(x: Any) -> bool:
    """Whether it is one of torch's tensors on the CPU, and autograd need not see it read."""
    if (torch := sys.modules.get("torch")) is None or x.__class__ is not torch.Tensor:
        return False
    return bool(x.is_cpu) and not (x.requires_grad and torch.is_grad_enabled())


def _host_view(client: Client, queue: Queue, x: Any) -> Tensor[Any] | None:
    try:
        key = x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj()
        if (view := queue.views.get(key)) is None:
            if importing.is_regular(array := importing.from_torch_on_host(x)):
                view = queue.remember(key, importing.view_of(client, array, None))
    except (RuntimeError, LaunchError):
        return None
    return view


def _on_host(kernel: Arguments, launcher: Launcher, values: list[Any]) -> bool:
    """The quick path for NumPy's and torch's arrays on the CPU. False if it does not apply."""
    client, shares, has_torch = launcher._client, False, False
    for n in kernel.tensors:
        if (kind := values[n].__class__) is Tensor:
            client, shares = client or values[n].client, True
        elif kind is not np.ndarray and not (has_torch := _is_plain_on_host(values[n])):
            return False
    client = client or devices.client()
    if not client._uses_host_arrays or client._held:
        return False
    if (queue := _queue_for(client, launcher, shares)).recording:
        return False
    views, known = values.copy(), queue.views
    for n in kernel.tensors:
        if (x := values[n]).__class__ is np.ndarray:
            key = _word_at(id(x) + _DATA_FIELD).value, x.shape, x.strides, x.dtype, x.flags.num
            if (view := known.get(key)) is None:
                if not importing.is_regular(x):
                    return False
                view = queue.remember(key, importing.view_of(client, _checked(kernel, n, x), None))
            views[n] = view
        elif x.__class__ is not Tensor:
            views[n] = _host_view(client, queue, x)
            if views[n] is None:
                return False
    if queue is client._current.get():
        launched = kernel.launch(launcher, *views)
    else:
        launched = queue.run(lambda: kernel.launch(launcher, *views))
    for n in launched.written if has_torch else ():
        if pytorch.is_torch(values[n]):
            pytorch.mark_written(values[n])
    if queue.report[waiting.FAULT] or queue.upstream or queue.buffers:
        waiting.finish(queue)
    return True


@functools.cache
def _torch_device(index: int) -> tuple[CudaClient, Callable[[int], int]]:
    return importing.cuda_client(index), pytorch.torch_streams()


def _cached_view(queue: Queue, x: Any) -> Tensor[Any]:
    key = x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj()
    if (view := queue.views.get(key)) is None:
        view = queue.remember(key, importing.from_torch(x, None))
    return view


def borrowed_view(x: Any) -> Tensor[Any] | None:
    """A view of torch's CUDA tensor that does not keep it alive, or None where that is unsafe.

    It is safe if work that starts now goes to torch's stream.
    """
    if not (pytorch.is_torch(x) and x.is_cuda) or operator_context.current.get() is not None:
        return None
    if recording.recorders:
        return None
    client, stream_of = _torch_device(index := x.get_device())
    queue = client._adopt_stream(stream_of(index))
    if queue is not client._current.get():
        return None
    try:
        return _cached_view(queue, x)
    except (RuntimeError, LaunchError):
        return None


def _on_torch(kernel: Arguments, launcher: Launcher, values: list[Any]) -> bool:
    """The quick path for torch's tensors on CUDA. It returns False if it does not apply."""
    if (plain := getattr(sys.modules.get("torch"), "Tensor", None)) is None:
        return False
    views, torchs_queue = values.copy(), None
    for n in kernel.tensors:
        if (x := values[n]).__class__ is Tensor:
            continue
        if not (isinstance(x, plain) and x.is_cuda):
            return False
        if x.requires_grad and sys.modules["torch"].is_grad_enabled():
            return False
        if torchs_queue is None:
            client, stream_of = _torch_device(index := x.get_device())
            stream = stream_of(index)
            torchs_queue = client._adopt_stream(stream) if stream else client._default
        try:  # the key is `_cached_view`'s, and a hit saves the call
            view = torchs_queue.views.get(
                (x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_neg(), x.is_conj())
            )
            views[n] = _cached_view(torchs_queue, x) if view is None else view
        except (RuntimeError, LaunchError):
            return False
    assert torchs_queue is not None
    queue = client._current.get()
    if queue.recording:
        return False
    if queue is torchs_queue or queue is not client._default:
        launched = kernel.launch(launcher, *views)
    else:
        launched = torchs_queue.run(functools.partial(kernel.launch, launcher, *views))
    for n in launched.written:
        if views[n] is not values[n]:
            pytorch.mark_written(values[n])
    return True


def _in_operator(
    outer: OperatorContext, kernel: Arguments, launcher: Launcher, values: list[Any]
) -> None:
    """The quick path inside a torch operator, which supplies the views."""
    queue, views = outer.client._current.get(), values.copy()
    is_plain = launcher._client in (None, outer.client) and launcher._queue is None
    for n in kernel.tensors:
        if (x := values[n]).__class__ is Tensor:
            continue
        needs_gradient = getattr(x, "requires_grad", False) and pytorch.wants_gradient([x])
        if needs_gradient or not is_plain or (view := outer.view(x, queue)) is None:
            return _on_anything(kernel, launcher, values)
        views[n] = view
    for n in kernel.launch(launcher, *views).written:
        if views[n] is not values[n]:
            pytorch.mark_written(values[n])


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
    """Imports each array: as a tensor if it is on a device, and else as a NumPy array."""
    found = ImportedArguments(list(values), {}, set())
    for n in kernel.tensors:
        x = found.values[n] = values[n].tensor if isinstance(values[n], Partition) else values[n]
        if not isinstance(x, Tensor | np.ndarray):
            try:
                x, stream = importing.imported(x)
            except LaunchError as error:
                raise type(error)(f"{kernel.where(n)}: {error}") from None
            if isinstance(x, Tensor):
                found.values[n] = x
                found.streams.add(stream)
        if isinstance(x, np.ndarray):
            found.on_host[n] = _checked(kernel, n, x)
    return found


def _on_anything(kernel: Arguments, launcher: Launcher, given: list[Any]) -> None:
    """The general path: imports any array, copies host arrays in and out, and orders streams."""
    if pytorch.wants_gradient(given):
        pytorch.autograd().record(functools.partial(_on_anything, kernel, launcher), given)
        return
    values, on_host, streams = import_arguments(kernel, given)
    client = client_for(kernel, launcher, values)
    queue = _queue_for(client, launcher, len(on_host) < len(kernel.tensors))
    if on_host:
        queue.refuse_while_recording(f"{kernel.where(min(on_host))}, an array on the host,")
    others = [] if queue.recording else streams - {None, importing.LEGACY_STREAM}

    cuda = cast("CudaClient", client)

    def launch_in_order() -> tuple[HostArrays, Collection[int]]:
        for stream in others:
            cuda._fence(stream, queue.handle)
        arrays = HostArrays(client, on_host)
        arrays.record_uploads()
        tensors = [arrays.tensors.get(n, value) for n, value in enumerate(values)]
        return arrays, kernel.launch(launcher, *tensors).written

    def order_others_after() -> None:
        for stream in others:
            cuda._fence(queue.handle, stream)

    def start() -> None:
        arrays, written = with_cleanup(launch_in_order, order_others_after)
        for n in written:
            if n in on_host and pytorch.is_torch(given[n]):  # a tensor's `on_write` does the rest
                pytorch.mark_written(given[n])
        # A library whose stream is unknown can be ordered only by waiting.
        if on_host or (None in streams and not queue.recording):
            arrays.record_downloads(written)
            arrays.finish(written)

    queue.run(start)
