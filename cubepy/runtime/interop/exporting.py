"""Lets other libraries use a tensor's memory, through DLPack or the CUDA array interface."""

from __future__ import annotations

import sys
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, cast

from cubepy.ir.types import ML_DTYPES, scalar_type
from cubepy.runtime import recording, waiting
from cubepy.runtime.interop import dlpack
from cubepy.runtime.interop.dlpack import LEGACY_STREAM, Described
from cubepy.runtime.tensor import Tensor, contiguous_strides

if TYPE_CHECKING:
    from cubepy.runtime.client import Client
    from cubepy.runtime.cuda.client import CudaClient

_VULKAN = 7
_DEVICE_TYPES = {"cuda": dlpack.CUDA, "vulkan": _VULKAN, "wgpu": dlpack.WEBGPU}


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
        return dlpack.write(items, (dlpack.CPU, 0), max_version, is_copy=True)
    if device[0] in (_VULKAN, dlpack.WEBGPU):
        kind = client.name.partition(":")[0]
        raise BufferError(f"{kind}'s memory cannot be shared with other libraries: use .numpy()")
    if copy:
        tensor = client.array(tensor)
    steps = [step for step, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1]
    if min(steps, default=0) < 0 and _is_called_by_torch():  # it would abort the process
        raise BufferError("torch cannot take a tensor with negative strides: use .contiguous()")
    recording.expose(tensor)
    if device[0] == dlpack.CUDA:
        foreign = tensor._memory.foreign  # all work on the memory is already ordered with it
        if foreign is None or foreign.backlog or int(foreign.handle) != stream:
            cast("CudaClient", client)._share(tensor._memory, stream)
    else:
        queue = client._current.get()
        queue.submit(None, writes=(tensor._memory,))
        waiting.finish(queue)
    return dlpack.write(_described(tensor), device, max_version, is_copy=bool(copy))


def _is_called_by_torch() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    return next((m for m in modules if not m.startswith("cubepy.")), "").startswith("torch.")


def cuda_array_interface(tensor: Tensor[Any]) -> dict[str, Any]:
    if dlpack_device(tensor.client)[0] != dlpack.CUDA:
        raise AttributeError(f"a tensor of {tensor.client.name} has no __cuda_array_interface__")
    if (item := scalar_type(tensor.dtype)) and item.name in ML_DTYPES:
        raise AttributeError(f"__cuda_array_interface__ cannot describe {item}: use DLPack")
    recording.expose(tensor)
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
