"""Reads tensors of any clients together."""

from __future__ import annotations

from typing import Any

from cubepy.errors import ArgumentTypeError, CubeError
from cubepy.runtime.client import Client
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.operations import Operation
from cubepy.runtime.tensor import Tensor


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
        return _read(self._tensors)

    async def execute_async(self) -> list[NDArray]:
        """The same, but the event loop goes on meanwhile."""
        return await Operation[list[NDArray]](lambda _, *all_: _read(all_), self._tensors.copy())

    def __len__(self) -> int:
        return len(self._tensors)


def _read(tensors: list[Tensor[Any]] | tuple[Tensor[Any], ...]) -> list[NDArray]:
    places: dict[Client, list[int]] = {}
    for n, tensor in enumerate(tensors):
        places.setdefault(tensor.client, []).append(n)
    arrays: list[Any] = [None] * len(tensors)
    for client, numbers in places.items():
        try:
            found = client.read(*[tensors[n] for n in numbers])
        except CubeError as error:
            listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
            which = f"tensor{'s' * (len(numbers) > 1)} {listed} of the transaction"
            error.args = (f"{error}\nwhile reading {which}, on {client.name}", *error.args[1:])
            raise
        for n, array in zip(numbers, found, strict=True):
            arrays[n] = array
    return arrays
