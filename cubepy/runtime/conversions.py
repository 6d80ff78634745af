"""Converts the dtypes and the data that users give into NumPy's dtypes and arrays."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError
from cubepy.ir.types import ML_DTYPES, NUMBER_TYPES, VectorType, scalar_type
from cubepy.lang.annotations import item_type
from cubepy.lang.structs import struct_info

NDArray = np.ndarray[Any, Any]
_Stored = tuple[np.dtype[Any], tuple[int, ...]]
_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_ANY_SIZE = 1 << 60  # `bytes_at` uses this one length, since ctypes makes a class for each
_BY_TORCH_NAME = {
    f"torch.{ML_DTYPES.get(name) or t.dtype.name}": t for name, t in NUMBER_TYPES.items()
}
_known: dict[Any, _Stored] = {}


def storage_dtype(spelling: Any) -> _Stored:
    """The dtype that a user means, and the axis that a vector type adds."""
    try:
        key = type(spelling), spelling
        return _known.get(key) or _known.setdefault(key, _storage_dtype(spelling))
    except ArgumentTypeError:
        raise
    except TypeError:  # NumPy also takes lists of fields
        return _storage_dtype(spelling)


def _storage_dtype(spelling: Any) -> _Stored:
    if isinstance(spelling, str) and spelling in ("i8", "u8"):
        raise ArgumentTypeError(f"{spelling!r} is 8 bytes to NumPy and 8 bits here: give the type")
    if isinstance(spelling, getattr(sys.modules.get("torch"), "dtype", ())):
        return torch_dtype(spelling), ()
    item = item_type(spelling) or (
        NUMBER_TYPES.get(spelling) if isinstance(spelling, str) else None
    )
    if isinstance(item, VectorType):
        return item.element.dtype, item.shape
    try:
        if spelling is None:
            raise TypeError
        dtype = item.dtype if item else np.dtype(spelling)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{spelling!r} is not a dtype") from None
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.hasobject or not (dtype.names or scalar_type(dtype)):
        raise ArgumentTypeError(
            f"a tensor cannot hold {dtype}; its types are {', '.join(NUMBER_TYPES)}"
        )
    return dtype, ()


def torch_dtype(dtype: Any) -> np.dtype[Any]:
    if (item := _BY_TORCH_NAME.get(str(dtype))) is None:
        raise ArgumentTypeError(
            f"a tensor cannot hold {dtype}; its types are {', '.join(NUMBER_TYPES)}"
        )
    return item.dtype


def as_torch_dtype(dtype: np.dtype[Any]) -> Any:
    for name, item in _BY_TORCH_NAME.items():
        if item is scalar_type(dtype):
            return getattr(sys.modules["torch"], name.removeprefix("torch."))
    raise ArgumentTypeError(f"torch cannot hold items of {dtype}")


def refuse_masked(array: NDArray) -> None:
    if _is_masked(array):
        raise ArgumentTypeError("a kernel would not see a masked array's mask")


def _is_masked(data: Any) -> bool:
    return "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray)  # it is slow to import


def is_worth_packing(spanned: int, nbytes: int) -> bool:
    """Whether strided items should be gathered before they cross to or from a device."""
    return spanned > 4 * nbytes + 4096


def bytes_at(address: int, size: int) -> NDArray:
    """A view of host memory, which it does not keep alive."""
    memory: Any = (ctypes.c_char * _ANY_SIZE).from_address(address)
    return np.frombuffer(memory, np.uint8, size)


def _struct_in(data: Any) -> type | None:
    """The `@struct` class of the items of nested lists, going by the first."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return type(data) if struct_info(type(data)) else None


def _as_records(data: Any) -> Any:
    """NumPy takes a tuple for a record, and lists for the axes."""
    if isinstance(data, list | tuple):
        return [_as_records(item) for item in data]
    return dataclasses.astuple(data)


def _refuse_losses(array: NDArray, dtype: np.dtype[Any] | None) -> None:
    """NumPy would drop a mask, and pair fields by their places whatever their names."""
    if _is_masked(array) and np.ma.is_masked(array):
        raise ArgumentValueError("a tensor cannot hold masked items: call .filled(value) first")
    given, wanted = array.dtype.names, None if dtype is None else dtype.names
    if given and wanted and given != wanted:
        raise ArgumentTypeError(f"cannot copy the fields {given} into {wanted}")


def host_array(data: Any, dtype: np.dtype[Any] | None) -> NDArray:
    """`np.asarray`, but it also takes `@struct` instances, and raises cubepy's errors."""
    if isinstance(data, np.ndarray):
        _refuse_losses(data, dtype)
    try:
        if (cls := _struct_in(data)) and (dtype is None or dtype.names):
            data, dtype = _as_records(data), dtype or np.dtype(cls)
        return np.asarray(data, dtype)
    except CubeError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
        wanted = "" if dtype is None else f" of {dtype}"
        raise kind(f"cannot make an array{wanted} from this data: {error}") from None


def _are_ints(data: Any) -> bool:
    return all(map(_are_ints, data)) if isinstance(data, list | tuple) else isinstance(data, int)


def converted(data: Any, dtype: np.dtype[Any]) -> NDArray:
    """An array of that dtype. As in a kernel's store, floats do not become integers unasked."""
    if dtype.names or (isinstance(data, np.ndarray) and data.dtype == dtype):
        return host_array(data, dtype)
    given = host_array(data, None)
    source, wanted = scalar_type(given.dtype.newbyteorder("=")), scalar_type(dtype)
    assert wanted is not None
    if given.dtype.kind in "fO" and wanted.kind in "iu" and _are_ints(data):
        return host_array(data, dtype)  # NumPy makes floats of a list with one of 2**63 or more
    if given.size and (source is None or _KIND_RANK[source.kind] > _KIND_RANK[wanted.kind]):
        raise ArgumentTypeError(
            f"cannot copy {source or given.dtype} into a tensor of {wanted}: cast it first"
        )
    return host_array(data if isinstance(data, int | list | tuple) else given, dtype)
