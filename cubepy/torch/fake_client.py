"""A client with no memory, which stands in for a real one while torch traces for shapes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cubepy.errors import LaunchError
from cubepy.ir.types import f32, i32
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.memory import Block, Memory
from cubepy.runtime.operator_context import concrete
from cubepy.runtime.tensor import Tensor

_APART = 1 << 44  # between made-up addresses, so that no two allocations seem to overlap
_numbers = itertools.count()


class NoData(LaunchError):
    """The items of a fake tensor were asked for."""

    def __init__(self, *_: object) -> None:
        super().__init__("this tensor was made while an operator was traced, and has no items")


class FakeTensor(Tensor[Any]):
    """A subclass, so that launches miss the fast path, and are skipped while torch traces."""

    __slots__ = ()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NoData

    numpy = __dlpack__ = _refuse


class FakeClient(Client):
    """It has the properties of the real client. Copies do nothing, and reads raise `NoData`."""

    _survives_fork = True

    def __init__(self, real: Client) -> None:
        super().__init__("traced:0", real._target, "", False, real.properties.max_tensor_bytes)
        self.properties, self._attributes = real.properties, real._attributes  # type: ignore[misc]

    def fake_tensor(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> FakeTensor:
        memory = self._new_memory(0)
        return FakeTensor(self, memory, memory.address, dtype, shape, strides)

    def empty(self, shape: Any, dtype: Any = f32) -> Tensor[Any]:
        plain = super().empty(tuple(map(concrete, shape if np.iterable(shape) else [shape])), dtype)
        return self.fake_tensor(plain.dtype, plain.shape, plain.strides)

    def arange(self, n: int, dtype: Any = i32) -> Tensor[Any]:
        return self.empty(n, dtype)

    def read(self, *tensors: Tensor[Any]) -> list[NDArray]:
        raise NoData

    def _new_memory(self, size: int) -> Memory:
        return Memory(None, (next(_numbers) % 4096 + 1) * _APART, size)

    def _new_block(self, size: int) -> Block:
        raise NoData

    def _launch_code(self, *_: object) -> NoReturn:
        raise NoData

    def _download(self, tensors: Sequence[Tensor[Any]]) -> list[NDArray]:
        return self.read(*tensors) if tensors else []

    def _do_nothing(self, *_: object, **__: object) -> None:
        return

    _upload = _clear = _copy_into = _do_nothing


fake_client = functools.cache(FakeClient)
