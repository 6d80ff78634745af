"""`Transaction`: reads several tensors to the host, with one wait for each device."""

from __future__ import annotations

from typing import Any

from cubepy.errors import ArgumentTypeError
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.operations import Operation
from cubepy.runtime.tensor import Tensor
from cubepy.runtime.waiting import read_together


class Transaction:
    """Tensors to read with one wait for each device. They are read as they are at `execute`."""

    def __init__(self) -> None:
        self._tensors: list[Tensor[Any]] = []

    def register(self, tensor: Tensor[Any]) -> Transaction:
        """Adds a tensor to be read, and gives the transaction."""
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(
                f"tensor {len(self._tensors)} of the transaction is a {type(tensor).__name__}, "
                "not a cubepy tensor"
            )
        self._tensors.append(tensor)
        return self

    def execute(self) -> list[NDArray]:
        """NumPy arrays, in the order of `register`."""
        return read_together(self._tensors)

    async def execute_async(self) -> list[NDArray]:
        """The same, but the event loop goes on meanwhile."""
        return await Operation[list[NDArray]](
            lambda _, *all_: read_together(all_), self._tensors.copy()
        )

    def __len__(self) -> int:
        return len(self._tensors)
