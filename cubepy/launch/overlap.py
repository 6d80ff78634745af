"""Finds the tensors among a launch's arguments, and whether two have an item in common.

A tile kernel uses this to refuse an argument that overlaps a partitioned one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from cubepy.errors import ArgumentTypeError
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.interop.host_arrays import have_common_items
from cubepy.runtime.interop.importing import imported, offers_memory
from cubepy.runtime.tensor import Partition, Tensor

PLAIN_ARGUMENTS = frozenset([Tensor, np.ndarray, bool, int, float, str, tuple])


def tensors_in(value: Any) -> Iterator[Tensor[Any] | NDArray]:
    if isinstance(value, (Tensor, np.ndarray, Partition)):
        yield value.tensor if isinstance(value, Partition) else value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif type(value) in PLAIN_ARGUMENTS or isinstance(value, type):
        return
    elif offers_memory(value):
        yield imported(value)[0]
    elif hasattr(value, "__cubepy_struct__"):
        for field in dataclasses.fields(value):
            if isinstance(inner := getattr(value, field.name), Partition):
                raise ArgumentTypeError("a partition must be an argument, not a struct's field")
            yield from tensors_in(inner)


def shares_items(a: Tensor[Any], b: Tensor[Any] | NDArray) -> bool:
    if isinstance(b, Tensor):
        if a._last <= b._first or b._last <= a._first or a.client is not b.client:
            return False
    elif not a.client._has_host_addresses:
        return False
    return have_common_items(_addresses(a), _addresses(b) if isinstance(b, Tensor) else b)


def _addresses(tensor: Tensor[Any]) -> Addresses:
    return Addresses(tensor._address, tensor.shape, tensor.strides, tensor.dtype)


class Addresses:
    """Lets NumPy reason about where a tensor's items are. They are never read."""

    def __init__(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        size = dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "strides": tuple(stride * size for stride in strides),
            "typestr": f"|S{size}",  # NumPy 2.1 crashes on a V that has no "descr"
            "data": (address, True),
        }
