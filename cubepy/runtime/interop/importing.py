"""Makes tensors of other libraries' arrays, with no copy and in order with their streams."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError
from cubepy.runtime import devices, operator_context
from cubepy.runtime.conversions import NDArray, storage_dtype
from cubepy.runtime.interop import dlpack, pytorch
from cubepy.runtime.interop.dlpack import LEGACY_STREAM as LEGACY_STREAM
from cubepy.runtime.interop.dlpack import Described
from cubepy.runtime.interop.pytorch import described_by_torch, is_torch, torch_streams
from cubepy.runtime.memory import Imported, Memory
from cubepy.runtime.queues import Queue
from cubepy.runtime.tensor import Tensor, contiguous_strides
from cubepy.support.untraced import untraced

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.cuda.client import CudaClient

_ON_HOST = (dlpack.CPU, dlpack.CUDA_HOST)


def cuda_client(index: int) -> CudaClient:
    return cast("CudaClient", devices.client(f"cuda:{index}"))


@untraced
def from_dlpack(x: Any) -> Tensor[Any]:
    """A tensor on the memory of another library's array, with no copy.

    Host memory gives a tensor of the `cpu` client, and CUDA memory one of `cuda`.
    """
    if isinstance(x, Tensor):
        return x
    view = _shared(x)
    if isinstance(owner := (memory := view._memory).on_write, pytorch.Owner):
        memory.notice = owner.notice
        view = view._view(view.shape, view.strides)  # with the key that says so
        if not operator_context.is_tracing():
            owner.notice(memory)
    return view


def _shared(x: Any) -> Tensor[Any]:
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
    return _linked(view_of(devices.client("cpu"), found, found), x)


def _linked(view: Tensor[Any], x: Any) -> Tensor[Any]:
    """If `x` is torch's, it makes every write through the view known to autograd."""
    if is_torch(x):
        view._memory.on_write = pytorch.Owner(x)
    return view


def view_of(client: Client, array: NDArray, owner: Any) -> Tensor[Any]:
    """A tensor on the memory of an array that `is_regular`. Only `owner` keeps that alive."""
    why = "" if array.flags.writeable else "read-only"
    memory = Memory(owner, array.ctypes.data, array.nbytes, why)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Tensor(client, memory, memory.address, array.dtype, array.shape, strides)


def offers_memory(x: Any) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


def is_shareable(array: NDArray) -> bool:
    """Whether `from_dlpack` takes it."""
    try:
        storage_dtype(array.dtype)
    except CubeError:
        return False
    return is_regular(array) and not isinstance(array, np.ma.MaskedArray)


def is_regular(array: NDArray) -> bool:
    """Whether a kernel can use it as it is: aligned, with strides of whole items, not swapped."""
    size = max(array.itemsize, 1)
    in_place = array.flags.aligned and not any(stride % size for stride in array.strides)
    return in_place and array.dtype.isnative


@untraced
def imported(x: Any) -> tuple[Tensor[Any] | NDArray, int | None]:
    """A view of another library's array: a tensor if it is on CUDA, else a NumPy array.

    With it comes the CUDA stream that the library is using, or None if it does not tell. In that
    case the library has been asked to order its work before the default stream's.
    """
    if isinstance(x, Tensor):
        return x, LEGACY_STREAM
    try:
        if is_torch(x):
            if (outer := operator_context.current.get()) is not None:
                found = outer.import_array(x)
            else:
                found = from_torch(x, x) if x.is_cuda else from_torch_on_host(x)
            return _linked(found, x) if isinstance(found, Tensor) else found, LEGACY_STREAM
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
    except TypeError:  # the library predates DLPack 1.0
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
    client = cuda_client(devices._module("cuda").device_holding(address))
    items = Described(address, storage_dtype(dtype)[0], shape, strides, read_only, x)
    return _on_cuda(client, items, client._default)


def _on_cuda(client: CudaClient, items: Described, foreign: Queue) -> Tensor[Any]:
    if items.address % items.dtype.alignment:
        raise ArgumentValueError(f"this array's address is not aligned for {items.dtype}")
    why = "read-only" if items.read_only else ""
    if items.owner is None:
        memory = Memory(None, items.address, 0, why)
    else:
        client._pool.release_imports()
        memory = Imported(items.owner, items.address, 0, why)
        memory.pool = client._pool
    memory.share_with(foreign)
    return Tensor(client, memory, items.address, items.dtype, items.shape, items.strides)


def torch_queue(index: int) -> Queue:
    """The queue for the stream that torch is now using on that GPU."""
    return cuda_client(index)._adopt_stream(torch_streams()(index))


def from_torch(x: Any, owner: Any, read_only: bool = False) -> Tensor[Any]:
    """A view of a CUDA tensor. With no owner, it is safe only in order with torch's stream."""
    items, index = described_by_torch(x, owner, read_only), x.get_device()
    return _on_cuda(cuda_client(index), items, torch_queue(index))


def from_torch_on_host(x: Any, read_only: bool = False) -> NDArray:
    items = described_by_torch(x, x, read_only)
    if not x.is_cpu:
        raise ArgumentValueError(f"cubepy cannot use the memory of torch's device {x.device}")
    return dlpack.as_array(items)
