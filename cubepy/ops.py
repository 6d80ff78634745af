"""Makes lazy operations. Nothing runs until one is awaited, synced or scheduled.

Those that make tensors take the arguments of the client's methods of the same names.
"""

from __future__ import annotations

from typing import Any

from cubepy.ir.types import f32, i32
from cubepy.runtime.operations import Operation, value
from cubepy.runtime.tensor import Tensor

__all__ = ["Operation", "arange", "array", "empty", "full", "ones", "value", "zeros", "zip"]


def _made_by(method: str, *arguments: Any) -> Operation[Tensor[Any]]:
    return Operation(lambda client, *values: getattr(client(), method)(*values), arguments)


def empty(shape: Any, dtype: Any = f32) -> Operation[Tensor[Any]]:
    """A lazy `client.empty`."""
    return _made_by("empty", shape, dtype)


def zeros(shape: Any, dtype: Any = f32) -> Operation[Tensor[Any]]:
    """A lazy `client.zeros`."""
    return _made_by("zeros", shape, dtype)


def ones(shape: Any, dtype: Any = f32) -> Operation[Tensor[Any]]:
    """A lazy `client.ones`."""
    return _made_by("ones", shape, dtype)


def full(shape: Any, value: Any, dtype: Any = f32) -> Operation[Tensor[Any]]:
    """A lazy `client.full`."""
    return _made_by("full", shape, value, dtype)


def arange(n: Any, dtype: Any = i32) -> Operation[Tensor[Any]]:
    """A lazy `client.arange`."""
    return _made_by("arange", n, dtype)


def array(data: Any, dtype: Any = None) -> Operation[Tensor[Any]]:
    """`data` is read when the operation runs."""
    return _made_by("array", data, dtype)


def zip(*items: Any) -> Operation[tuple[Any, ...]]:
    """A tuple of the items, with each operation among them replaced by its result."""
    return Operation(lambda _, *values: values, items)
