"""Sums, conversions and comparisons of whole tensors, of any strides."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy.ir.types import DType, scalar_type
from cubepy.kernel import cube
from cubepy.lang.intrinsics import unroll
from cubepy.lang.positions import ABSOLUTE_POS
from cubepy.lang.types import Array, I, u32
from cubepy.runtime.client import Client, host_view
from cubepy.runtime.conversions import NDArray, bytes_at
from cubepy.runtime.tensor import Tensor

A = TypeVar("A")
B = TypeVar("B")


class Field(NamedTuple):
    """Some numbers within each item of a tensor. A plain tensor has one field."""

    offset: int  # in bytes
    type: DType
    shape: tuple[int, ...] = ()


@functools.lru_cache(256)
def fields_of(dtype: np.dtype[Any]) -> tuple[Field, ...]:
    if dtype.fields:
        members = ((member, offset) for member, offset, *_ in dtype.fields.values())
        return tuple(x._replace(offset=at + x.offset) for m, at in members for x in fields_of(m))
    if dtype.subdtype:
        item, shape = dtype.subdtype
        return tuple(x._replace(shape=shape + x.shape) for x in fields_of(item))
    number = scalar_type(dtype)
    assert number
    return (Field(0, number.part, (2,) * number.is_complex),)


@functools.lru_cache(1024)
def field_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], field: Field
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a view of one field, in its own numbers."""
    scale = dtype.itemsize // field.type.itemsize
    inner = (math.prod(field.shape[axis + 1 :]) for axis in range(len(field.shape)))
    return shape + field.shape, (*(stride * scale for stride in strides), *inner)


def new_flat(client: Client, length: int, dtype: DType) -> Tensor[Any]:
    """A quicker `client.empty(length, dtype)`."""
    memory = client._new_memory(length * dtype.itemsize)
    return Tensor(client, memory, memory.address, dtype.dtype, (length,), (1,))


def field_of(tensor: Tensor[Any], field: Field) -> Tensor[Any]:
    layout = field_layout(tensor.dtype, tensor.shape, tensor.strides, field)
    address = tensor._address + field.offset
    return Tensor(tensor.client, tensor._memory, address, field.type.dtype, *layout)


@cube
def _own_index(tensor: Any) -> Any:
    rest, index = ABSOLUTE_POS, tuple[int, ...]()
    for axis in unroll(range(tensor.ndim - 1, 0, -1)):
        rest, along = divmod(rest, tensor.shape[axis])
        index = (along, *index)
    return (rest, *index)


@cube(launch_unchecked=True)
def _add(total: Tensor[A], term: Tensor[B]) -> None:
    index = _own_index(total)
    total[index] += term[index]


@cube(launch_unchecked=True)
def _convert(destination: Tensor[A], source: Tensor[B]) -> None:
    index = _own_index(destination)
    destination[index] = source[index]


@cube(launch_unchecked=True)
def _compare(first: Tensor[I], second: Tensor[I], differ: Array[u32]) -> None:
    index = _own_index(first)
    if first[index] != second[index]:
        differ[0] |= 1


def _launch(kernel: Any, first: Tensor[Any], second: Tensor[Any], *others: Any) -> None:
    if first._layout.contiguous and second._layout.contiguous:
        first, second = first.reshape(-1), second.reshape(-1)
    kernel.forall(first.size, checked=False)(first, second, *others)


def add(total: Tensor[Any], term: Tensor[Any]) -> None:
    """`total += term`. If `total` is broadcast, each of its items gets all its terms."""
    _launch(_add, total, term)


def convert(destination: Tensor[Any], source: Tensor[Any]) -> None:
    if destination.dtype == source.dtype:
        destination.copy_from(source)
    else:
        _launch(_convert, destination, source)


def on_host(tensor: Tensor[Any]) -> NDArray:
    """The items themselves, of a tensor in the host's memory."""
    return host_view(tensor, bytes_at(tensor._first, tensor._last - tensor._first))


def _words(tensor: Tensor[Any]) -> Tensor[Any]:
    word = scalar_type(np.dtype(f"u{min(tensor.dtype.alignment, 4)}"))
    assert word
    return field_of(tensor, Field(0, word, (tensor.dtype.itemsize // word.itemsize,)))


def have_same_bits(first: Tensor[Any], second: Tensor[Any]) -> bool:
    """It waits for the device."""
    first, second = _words(first), _words(second)
    if first.client._has_host_addresses:
        return bool(np.array_equal(on_host(first), on_host(second)))
    _launch(_compare, first, second, differ := first.client.zeros(1, u32))
    return not differ.item()
