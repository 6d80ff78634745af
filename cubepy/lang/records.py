"""NumPy's record dtypes as the types of a tensor's items, with whatever layout they have."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.ir.types import DType, ItemType, StructType, VectorType, scalar_type


class NumpyRecord:
    """The base of the class that a kernel sees for each record dtype."""

    dtype: np.dtype[Any]


def record_type(dtype: object) -> StructType | None:
    """None unless it is a record dtype whose fields are numbers, small arrays or such records."""
    return _record_type(dtype) if isinstance(dtype, np.dtype) and dtype.names else None


@functools.cache
def _record_type(dtype: np.dtype[Any]) -> StructType | None:
    fields = [(name, _field_type(dtype[name])) for name in dtype.names or ()]
    known = tuple((name, item) for name, item in fields if item is not None)
    if len(known) < len(fields):
        return None
    return StructType(type("record", (NumpyRecord,), {"dtype": dtype}), known, dtype)


def _field_type(dtype: np.dtype[Any]) -> ItemType | None:
    element = scalar_type(dtype.base) if dtype.base.isnative else None
    if not dtype.shape:
        return element or record_type(dtype)
    if element is None or len(dtype.shape) > 2 or not dtype.itemsize:
        return None
    return VectorType(element, dtype.itemsize // element.itemsize, sum(dtype.shape[1:]))


def laid_out_as(item: ItemType, dtype: np.dtype[Any]) -> ItemType | None:
    """The item with the layout of `dtype`, or None if they differ in more than their offsets."""
    if dtype == item.dtype:
        return item
    if isinstance(item, DType | VectorType) or dtype.names != item.dtype.names or not dtype.names:
        return None
    fields = [(name, laid_out_as(field, dtype[name])) for name, field in item.fields]
    known = tuple((name, field) for name, field in fields if field is not None)
    return replace(item, fields=known, layout=dtype) if len(known) == len(fields) else None
