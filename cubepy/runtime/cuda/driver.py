"""Loads the driver, calls it in a device's context, and turns its result codes into errors."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import sys
from collections import deque
from typing import Any

from cubepy.errors import (
    ArgumentValueError,
    CubeError,
    DeviceError,
    FeatureNotSupported,
    OutOfMemoryError,
)
from cubepy.runtime.backend import NoDevice
from cubepy.support.interrupts import with_cleanup

# By feature: the driver's function, and the first CUDA version that has it.
_SINCE = {
    "the bindings": ("cuGetProcAddress_v2", 12000),
    "graphs": ("cuStreamBeginCaptureToGraph", 12030),
    "conditional graphs": ("cuGraphConditionalHandleCreate", 12040),
}
# The driver's errors after which the context cannot be used again.
_STICKY = {214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721}
_OUT_OF_MEMORY, _OUT_OF_RESOURCES, _NOT_SUPPORTED = 2, 701, 801
_STUB_LIBRARY, _NO_DEVICE, _INVALID_DEVICE = 34, 100, 101
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DEVICE_FILES = "/dev/nvidia[0-9]*"
LOST = (
    "the CUDA context is lost, with every tensor in it, and only a new process can use this GPU "
    "again. An unchecked kernel may have gone out of bounds: run with CUBEPY_CHECKED=1 to find it"
)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        # The loader names a library that it found by its whole path.
        if sys.platform == "linux" and not str(error).startswith(f"{_LIBRARY}:"):
            raise DeviceError(f"cannot load the NVIDIA driver: {error}") from None
        kind = DeviceError if _has_gpu() else NoDevice
        raise kind(f"no NVIDIA driver was found: {_how_to_get_the_driver()}") from None


def _has_gpu() -> bool:
    """Whether the system shows an NVIDIA GPU, and the user has not chosen among the GPUs."""
    return "CUDA_VISIBLE_DEVICES" not in os.environ and bool(glob.glob(_DEVICE_FILES))


def _how_to_get_the_driver() -> str:
    if sys.platform not in ("linux", "win32"):
        return "NVIDIA makes none for this system, so use wgpu for the GPU"
    container = ", and start a container with --gpus all" * (sys.platform == "linux")
    return f"if this machine has an NVIDIA GPU, install its driver (no toolkit){container}"


def _cure(code: int) -> str:
    """What to do about a driver whose `cuInit` gives that code."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if code in (_NO_DEVICE, _INVALID_DEVICE):
        hidden = f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU"
        return "it sees no GPU, so check nvidia-smi" if visible is None else hidden
    return {
        3: "after a fork, use the 'spawn' method",
        _STUB_LIBRARY: "this libcuda is the toolkit's stub, so take its folder off LD_LIBRARY_PATH",
        803: "its library and kernel module differ in version, so restart after an update",
    }.get(code, "check nvidia-smi")


@functools.cache
def _started() -> tuple[Any, int]:
    # The bindings are slow to import, so see first that there is a driver with a device.
    if code := library().cuInit(0):
        name = ctypes.c_char_p()
        library().cuGetErrorName(code, ctypes.byref(name))
        failed = (name.value or b"").decode() or f"error {code}"
        absent = code in (_STUB_LIBRARY, _NO_DEVICE) and not _has_gpu()
        kind = NoDevice if absent else DeviceError
        raise kind(f"cannot start the NVIDIA driver ({failed}): {_cure(code)}")
    require("the bindings")  # they find all the other functions through that one
    try:
        from cuda.bindings import driver as cu
    except ImportError:
        raise DeviceError(
            "CUDA needs the package cuda-bindings: pip install cuda-bindings"
        ) from None
    return cu, os.getpid()


def driver() -> Any:
    """`cuda.bindings.driver`, initialised."""
    cu, process = _started()
    if process != os.getpid():
        raise DeviceError("CUDA does not survive a fork: start processes with the 'spawn' method")
    return cu


@functools.cache
def version() -> int:
    number = ctypes.c_int()
    library().cuDriverGetVersion(ctypes.byref(number))
    return number.value


def elapsed_time(first: Any, second: Any) -> tuple[int, float]:
    """`cuEventElapsedTime`. The bindings call a newer form of it, which came with CUDA 12.8."""
    milliseconds, events = ctypes.c_float(), (ctypes.c_void_p(int(x)) for x in (first, second))
    return library().cuEventElapsedTime(ctypes.byref(milliseconds), *events), milliseconds.value


def device_of(address: int) -> int:
    """The number of the GPU that has this memory. It opens none."""
    cu, index = driver(), ctypes.c_int()
    ordinal = int(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
    if code := library().cuPointerGetAttribute(
        ctypes.byref(index), ordinal, ctypes.c_uint64(address)
    ):
        name = cu.CUresult(code).name
        raise ArgumentValueError(f"{address:#x} is not an address of CUDA's: {name}")
    return index.value


def current_device() -> int:
    """The number of the GPU that this thread is using, or 0 if it uses none."""
    code, device = driver().cuCtxGetDevice()
    return 0 if code else int(device)


def require(feature: str, found: int | None = None) -> None:
    api, since = _SINCE[feature]
    if (found := found or version()) < since:
        needed, have = (f"{number // 1000}.{number % 1000 // 10}" for number in (since, found))
        raise FeatureNotSupported(
            f"{feature} need {api}, from CUDA {needed} on, but this driver has CUDA {have}: "
            "update the NVIDIA driver",
            api,
            needed,
        )


def failure(code: int, doing: str) -> CubeError:
    try:
        name = driver().CUresult(code).name
    except ValueError:
        name = f"error {code}"
    message = f"cannot {doing}: {name}"
    if code in _STICKY:
        return DeviceError(f"{message}; {LOST}")
    if "STREAM_CAPTURE" in name:
        return DeviceError(
            f"{message}; a stream is being captured into a graph, as by torch.cuda.graph, and this "
            "work cannot be part of it: do it in a cubepy.torch.custom_op, or outside the capture"
        )
    if code == _NOT_SUPPORTED:
        return FeatureNotSupported(message, doing)
    if code == _OUT_OF_RESOURCES:
        return ArgumentValueError(f"{message}; it needs too many registers for this dim")
    return OutOfMemoryError(message) if code == _OUT_OF_MEMORY else DeviceError(message)


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The results of a driver call, whose first item is its code. It raises if that is not 0."""
    if result[0]:
        raise failure(int(result[0]), doing)
    return result[1] if len(result) == 2 else result[1:]


class Context:
    """A device's primary context, which torch, CuPy and JAX use too."""

    def __init__(self, index: int) -> None:
        self.cu = cu = driver()
        self.device = checked(cu.cuDeviceGet(index), "open the device")
        self.handle = checked(cu.cuDevicePrimaryCtxRetain(self.device), "open the device")
        self.lost = False
        self.dropped_modules: deque[Any] = deque()  # handles, for the client to unload
        # Those launched on a stream of another library, whose captured graphs may still use them.
        self.kept_modules: set[object] = set()
        self._address = int(self.handle)

    def attempt(self, function: Any, *args: Any) -> Any:
        """Calls the driver in this context. If the thread had another one, it keeps that."""
        cu = self.cu
        current = int(cu.cuCtxGetCurrent()[1] or 0)
        if current == self._address:
            return function(*args)
        if not current:
            cu.cuCtxSetCurrent(self.handle)
            return function(*args)

        def in_this_context() -> Any:
            cu.cuCtxPushCurrent(self.handle)
            return function(*args)

        def restore() -> None:
            if int(cu.cuCtxGetCurrent()[1] or 0) == self._address:
                cu.cuCtxPopCurrent()

        return with_cleanup(in_this_context, restore)

    def call(self, doing: str, function: Any, *args: Any) -> Any:
        """The same, but a failure raises an error that says "cannot `doing`"."""
        result = self.attempt(function, *args)
        self.lost |= bool(result[0]) and result[0] in _STICKY
        return checked(result, doing)

    def attribute(self, name: str) -> int:
        which = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self.cu.cuDeviceGetAttribute(which, self.device), "query the device"))
