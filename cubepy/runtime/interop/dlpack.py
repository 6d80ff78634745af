"""DLPack's C structures, read from capsules and written into them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.ir.types import NUMBER_TYPES, scalar_type
from cubepy.runtime.tensor import contiguous_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED, WEBGPU = 1, 2, 3, 13, 15
VERSION = (1, 0)
LEGACY_STREAM = 1  # the protocol's number for CUDA's default stream, which is cubepy's too
_READ_ONLY, _IS_COPIED = 1, 2  # flags
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_OWN_CODES = {"bf16": 4, "f8e4m3": 10, "f8e5m2": 12}
_ENCODED = {
    name: (_OWN_CODES.get(name) or _CODES[item.kind], 8 * item.itemsize)
    for name, item in NUMBER_TYPES.items()
}
_DECODED = {encoded: NUMBER_TYPES[name] for name, encoded in _ENCODED.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Described(NamedTuple):
    """Items in someone's memory, which `owner` keeps alive."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in items
    read_only: bool
    owner: Any


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    if _is_valid(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    if not _is_valid(capsule, b"dltensor_versioned"):
        raise ArgumentTypeError(f"__dlpack__ gave {type(capsule).__name__}, not an unused capsule")
    whole = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if whole.major != VERSION[0]:
        raise ArgumentValueError(f"cubepy reads DLPack {VERSION[0]}, not version {whole.major}")
    return whole.tensor, whole.flags


def read(capsule: Any) -> Described:
    """What a capsule describes. It is not marked as used, so dropping it calls its deleter."""
    tensor, flags = _contents(capsule)
    item = _DECODED.get((tensor.code, tensor.bits))
    if item is None or tensor.lanes != 1:
        kind = "complex numbers" if tensor.code == 5 else f"DLPack's type {tensor.code}"
        raise ArgumentTypeError(f"a tensor cannot hold {kind} of {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    if all(shape) and not tensor.data:
        raise ArgumentValueError(f"this array of shape {shape} has no memory")
    address = tensor.data + tensor.byte_offset
    return Described(address, item.dtype, shape, strides, bool(flags & _READ_ONLY), capsule)


class _Exposed:
    """Shows the items to NumPy as numbers of their size, since it cannot describe every dtype."""

    def __init__(self, items: Described) -> None:
        size, self.owner = items.dtype.itemsize, items.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (items.address or id(self), items.read_only),  # empty ones may have no address
            "typestr": np.dtype("c16" if size == 16 else f"u{size}").str,
            "shape": items.shape,
            "strides": tuple(stride * size for stride in items.strides),
        }


def as_array(items: Described) -> np.ndarray[Any, Any]:
    """A view of host memory, which keeps the owner alive."""
    return np.asarray(_Exposed(items)).view(items.dtype)


def write(
    items: Described, device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool
) -> Any:
    """A capsule. NumPy makes it, since NumPy's deleter is native and safe to call at any time."""
    if (item := scalar_type(items.dtype)) is None:
        raise BufferError(f"DLPack cannot describe items of {items.dtype}")
    capsule = np.asarray(_Exposed(items)).__dlpack__(max_version=max_version)
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _ENCODED[item.name][0]
    tensor.data = items.address
    if is_copy and _is_valid(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_pointer(capsule, b"dltensor_versioned")).flags |= _IS_COPIED
    return capsule
