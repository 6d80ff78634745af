"""What users give for a dtype or for data, as NumPy's own."""

from __future__ import annotations

import ctypes
import dataclasses
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, CubeError
from cubepy.ir.types import TYPES, VectorType, scalar_type
from cubepy.lang.annotations import item_type
from cubepy.lang.structs import struct_info

NDArray = np.ndarray[Any, Any]
_Stored = tuple[np.dtype[Any], tuple[int, ...]]
_KIND_RANK = {"b": 0, "i": 1, "u": 1, "f": 2}
_ANY_SIZE = 1 << 60  # one type for all, since ctypes makes a class for each length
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
    item = item_type(spelling) or (TYPES.get(spelling) if isinstance(spelling, str) else None)
    if isinstance(item, VectorType):
        return item.element.dtype, (item.length,)
    try:
        if spelling is None:
            raise TypeError
        dtype = item.dtype if item else np.dtype(spelling)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{spelling!r} is not a dtype") from None
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.hasobject or not (dtype.names or scalar_type(dtype)):
        raise ArgumentTypeError(f"a tensor cannot hold {dtype}; its types are {', '.join(TYPES)}")
    return dtype, ()


def refuse_masked(array: NDArray) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise ArgumentTypeError("a kernel would not see a masked array's mask")


def is_worth_packing(spanned: int, nbytes: int) -> bool:
    """Whether strided items should be gathered before they cross to or from a device."""
    return spanned > 4 * nbytes + 4096


def bytes_at(address: int, size: int) -> NDArray:
    """A view of host memory, which it does not keep alive."""
    memory: Any = (ctypes.c_char * _ANY_SIZE).from_address(address)
    return np.frombuffer(memory, np.uint8, size)


def _struct_in(data: Any) -> type | None:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return type(data) if struct_info(type(data)) else None


def _as_records(data: Any) -> Any:
    """NumPy takes a tuple for a record, and lists for the axes."""
    if isinstance(data, list | tuple):
        return [_as_records(item) for item in data]
    return dataclasses.astuple(data)


def host_array(data: Any, dtype: np.dtype[Any] | None) -> NDArray:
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


def converted(data: Any, dtype: np.dtype[Any]) -> NDArray:
    """As a kernel's store converts: within a kind, and from integer to float."""
    if dtype.names or (isinstance(data, np.ndarray) and data.dtype == dtype):
        return host_array(data, dtype)
    given = host_array(data, None)
    source, wanted = scalar_type(given.dtype.newbyteorder("=")), scalar_type(dtype)
    assert wanted is not None
    if given.size and (source is None or _KIND_RANK[source.kind] > _KIND_RANK[wanted.kind]):
        raise ArgumentTypeError(
            f"cannot copy {source or given.dtype} into a tensor of {wanted}: cast it first"
        )
    return host_array(data if isinstance(data, int | list | tuple) else given, dtype)
