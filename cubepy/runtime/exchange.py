"""Shares memory with other libraries, in both directions, in order with their streams."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError
from cubepy.ir.types import bf16, scalar_type
from cubepy.runtime import devices, dlpack, embedding, waiting
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray, storage_dtype, torch_dtype
from cubepy.runtime.dlpack import Described
from cubepy.runtime.memory import Imported, Memory
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor, contiguous_strides
from cubepy.support.untraced import untraced

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient

LEGACY_STREAM = 1  # as both protocols call CUDA's default stream, which is cubepy's too
_DEVICE_TYPES = {"cuda": dlpack.CUDA, "wgpu": dlpack.WEBGPU}
_ON_HOST = (dlpack.CPU, dlpack.CUDA_HOST)


def cuda_client(index: int) -> CudaClient:
    return cast("CudaClient", devices.client(f"cuda:{index}"))


def dlpack_device(client: Client) -> tuple[int, int]:
    kind, _, index = client.name.partition(":")
    return _DEVICE_TYPES.get(kind, dlpack.CPU), int(index)


def _described(tensor: Tensor[Any]) -> Described:
    read_only = bool(tensor._layout.read_only)
    return Described(tensor._address, tensor.dtype, tensor.shape, tensor.strides, read_only, tensor)


def to_dlpack(
    tensor: Tensor[Any],
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    client, device = tensor.client, dlpack_device(tensor.client)
    client._current.get().refuse_while_recording("an export")
    if dl_device is not None and tuple(dl_device) != device:
        if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
            raise BufferError(f"cannot share a tensor of {client.name} with device {dl_device}")
        host = tensor.numpy()
        strides = contiguous_strides(host.shape)
        items = Described(host.ctypes.data, host.dtype, host.shape, strides, False, host)
        return dlpack.write(items, (dlpack.CPU, 0), max_version)
    if device[0] == dlpack.WEBGPU:
        raise BufferError("wgpu's memory cannot be shared with other libraries: use .numpy()")
    if copy:
        tensor = client.array(tensor)
    steps = [step for step, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1]
    if min(steps, default=0) < 0 and _is_called_by_torch():  # it would abort the process
        raise BufferError("torch cannot take a tensor with negative strides: use .contiguous()")
    if device[0] == dlpack.CUDA:
        lender = tensor._memory.foreign  # all work on the memory is in order with its stream
        if lender is None or lender.backlog or int(lender.handle) != stream:
            cast("CudaClient", client)._share(tensor._memory, stream)
    else:
        queue = client._current.get()
        queue.submit(None, writes=(tensor._memory,))
        waiting.finish(queue)
    return dlpack.write(_described(tensor), device, max_version)


def _is_called_by_torch() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    return next((m for m in modules if not m.startswith("cubepy.")), "").startswith("torch.")


def cuda_array_interface(tensor: Tensor[Any]) -> dict[str, Any]:
    if dlpack_device(tensor.client)[0] != dlpack.CUDA:
        raise AttributeError(f"a tensor of {tensor.client.name} has no __cuda_array_interface__")
    if scalar_type(tensor.dtype) is bf16:
        raise AttributeError("__cuda_array_interface__ cannot describe bf16: use DLPack")
    cast("CudaClient", tensor.client)._share(tensor._memory, None)
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    return {
        "version": 3,
        "data": (tensor._address if tensor.size else 0, bool(tensor._layout.read_only)),
        "typestr": tensor.dtype.str,
        "descr": tensor.dtype.descr,
        "shape": tensor.shape,
        "strides": None if tensor._layout.contiguous else strides,
        "stream": LEGACY_STREAM,
    }


@untraced
def from_dlpack(x: Any) -> Tensor[Any]:
    """A tensor on the memory of another library's array, with no copy.

    Host memory gives a tensor of the `cpu` client, and CUDA memory one of `cuda`.
    """
    if isinstance(x, Tensor):
        return x
    found, stream = (x, None) if isinstance(x, np.ndarray) else imported(x)
    if isinstance(found, Tensor):
        if stream not in (None, LEGACY_STREAM):
            client = cast("CudaClient", found.client)
            client._fence(stream, client._default.handle)
        return found
    if isinstance(found, np.ma.MaskedArray) or not is_regular(found):
        raise ArgumentValueError(
            "this array cannot be shared, since it is masked, byte-swapped or misaligned: "
            "copy it with client.array()"
        )
    storage_dtype(found.dtype)  # refuses what no tensor can hold
    return view_of(devices.client("cpu"), found, found)


def view_of(client: Client, array: NDArray, owner: Any) -> Tensor[Any]:
    """Of a regular array. With no owner, it does not keep the memory alive."""
    why = "" if array.flags.writeable else "read-only"
    memory = Memory(owner, array.ctypes.data, array.nbytes, why)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Tensor(client, memory, memory.address, array.dtype, array.shape, strides)


def offers_memory(x: Any) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


def is_regular(array: NDArray) -> bool:
    """Whether its items lie in their natural places, in the machine's byte order."""
    size = max(array.itemsize, 1)
    in_place = array.flags.aligned and not any(stride % size for stride in array.strides)
    return in_place and array.dtype.isnative


@untraced
def imported(x: Any) -> tuple[Tensor[Any] | NDArray, int | None]:
    """A view of a foreign array, and its library's CUDA stream, if that is known.

    Work on a stream that is not known comes before the current queue's.
    """
    if isinstance(x, Tensor):
        return x, LEGACY_STREAM
    try:
        if is_torch(x):
            if (outer := embedding.current.get()) is not None:
                return outer.lend(x), LEGACY_STREAM
            return from_torch(x, x) if x.is_cuda else from_torch_on_host(x), LEGACY_STREAM
        interface = _interface_of(x)
        if interface is not None and ("stream" in interface or not hasattr(x, "__dlpack__")):
            return _from_interface(x, interface), interface.get("stream") or LEGACY_STREAM
        if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
            raise ArgumentTypeError(
                "expected a tensor, a NumPy array, or an array with DLPack or the CUDA array "
                f"interface, not {type(x).__name__}"
            )
        kind, index = x.__dlpack_device__()
        if kind in _ON_HOST:
            return dlpack.as_array(dlpack.read(_capsule(x))), None
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise ArgumentValueError(f"cubepy cannot use the memory of DLPack's device {kind!r}")
        client = cuda_client(index)
        items = dlpack.read(_capsule(x, stream=LEGACY_STREAM))
        return _on_cuda(client, items, client._default), None
    except CubeError:
        raise
    except (BufferError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise ArgumentValueError(f"cannot share this {type(x).__name__}: {error!r}") from error


def _interface_of(x: Any) -> dict[str, Any] | None:
    try:
        return dict(x.__cuda_array_interface__)
    except (AttributeError, RuntimeError):
        return None


def _capsule(x: Any, **options: Any) -> Any:
    try:
        return x.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # it is older than versions
        return x.__dlpack__(**options)


def _from_interface(x: Any, interface: dict[str, Any]) -> Tensor[Any]:
    typestr = interface["typestr"]
    given = getattr(x, "dtype", None) if "V" in typestr else None
    dtype = np.dtype(typestr if given is None else given)
    if interface.get("mask") is not None or not dtype.isnative:
        raise ArgumentValueError("cannot share a masked or byte-swapped array")
    shape, (address, read_only) = tuple(map(int, interface["shape"])), interface["data"]
    steps = interface.get("strides") or [s * dtype.itemsize for s in contiguous_strides(shape)]
    if any(step % dtype.itemsize for step in steps):
        raise ArgumentValueError(f"the strides {steps} are not whole items of {dtype}")
    strides = tuple(int(step) // dtype.itemsize for step in steps)
    client = cuda_client(0)
    client = cuda_client(client._device_of(address)) if address else client
    items = Described(address, storage_dtype(dtype)[0], shape, strides, read_only, x)
    return _on_cuda(client, items, client._default)


def _on_cuda(client: CudaClient, items: Described, lender: Queue) -> Tensor[Any]:
    if items.address % items.dtype.alignment:
        raise ArgumentValueError(f"this array's address is not aligned for {items.dtype}")
    why = "read-only" if items.read_only else ""
    if items.owner is None:
        memory = Memory(None, items.address, 0, why)
    else:
        client._pool.release_imports()
        memory = Imported(items.owner, items.address, 0, why)
        memory.pool = client._pool
    memory.share_with(lender)
    return Tensor(client, memory, items.address, items.dtype, items.shape, items.strides)


def is_torch(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def torch_streams() -> Callable[[int], int]:
    """What gives the stream that torch is using on a device."""
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda index: int(torch.cuda.current_stream(index).cuda_stream))


def torch_queue(index: int) -> Queue:
    return cuda_client(index)._adopt_stream(torch_streams()(index))


def has_no_memory(x: Any) -> bool:
    return bool(x.is_meta or x._python_dispatch or sys.modules["torch"]._is_functional_tensor(x))


def described_by_torch(x: Any, owner: Any, read_only: bool) -> Described:
    if has_no_memory(x):
        raise ArgumentValueError(
            f"this {type(x).__name__} has no memory of its own. Where torch traces a function, "
            "launch from within a cubepy.torch.custom_op"
        )
    if x.is_neg():
        raise ArgumentValueError("this torch tensor is lazily negated: call .resolve_neg()")
    address, dtype = x.data_ptr(), torch_dtype(x.dtype)
    shape, strides = tuple(x.shape), x.stride()
    last = x.storage_offset() + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if all(shape) and not (address and last * dtype.itemsize < x.untyped_storage().nbytes()):
        raise ArgumentValueError("this torch tensor's storage has been freed, or is too small")
    return Described(address, dtype, shape, strides, read_only, owner)


def from_torch(x: Any, owner: Any, read_only: bool = False) -> Tensor[Any]:
    """For a CUDA tensor. With no owner, the view is good only for work ordered with torch's."""
    items, index = described_by_torch(x, owner, read_only), x.get_device()
    return _on_cuda(cuda_client(index), items, torch_queue(index))


def from_torch_on_host(x: Any, read_only: bool = False) -> NDArray:
    items = described_by_torch(x, x, read_only)
    if not x.is_cpu:
        raise ArgumentValueError(f"cubepy cannot use the memory of torch's device {x.device}")
    return dlpack.as_array(items)
