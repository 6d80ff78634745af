"""Loads the driver's bindings, and turns its result codes into errors."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from cubepy.errors import DeviceError, OutOfMemoryError


@functools.cache
def driver() -> Any:
    """`cuda.bindings.driver`, initialised. It is slow to import, so look for the driver first."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError(
            "no NVIDIA driver was found; CUDA needs the driver, but no toolkit"
        ) from None
    try:
        from cuda.bindings import driver as cu
    except ImportError:
        raise DeviceError(
            "CUDA needs the package cuda-bindings: pip install cuda-bindings"
        ) from None
    try:
        checked(cu.cuInit(0), "start the NVIDIA driver")
    except RuntimeError as error:
        raise DeviceError(f"cannot start the NVIDIA driver: {error}") from None
    return cu


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """What a driver call gives after its code."""
    if result[0]:
        kind = OutOfMemoryError if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"cannot {doing}: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]
