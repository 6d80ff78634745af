"""What the GPU clients have in common: they copy tensors, and check drivers, with kernels.

Those kernels are written with `@cube` and launched like any other, so this is the one module of
the runtime that imports from above it. That makes no circle: the code that launches kernels knows
only `Client`, and `devices` loads a GPU's client by name when it is first asked for.
"""

from __future__ import annotations

import abc
from typing import Any

from cubepy import device_kernels
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor


class GpuClient(Client):
    _has_host_addresses = False
    _is_tried = True  # cubepy's tests have run on this driver

    def _check_driver(self) -> None:
        if not self._is_tried:
            from cubepy import driver_checks

            driver_checks.check_once(self)

    def _count_up(self, tensor: Tensor[Any]) -> None:
        device_kernels.count_up(tensor)

    def _copy(self, destination: Tensor[Any], source: Tensor[Any]) -> None:
        if source._first < destination._last and destination._first < source._last:
            source = self.empty(source.shape, source.dtype).copy_from(source)
        flat = destination._layout.contiguous and source._layout.contiguous
        if not (flat and self._copy_bytes(destination, source)):
            device_kernels.copy(destination, source)

    @abc.abstractmethod
    def _copy_bytes(self, destination: Tensor[Any], source: Tensor[Any]) -> bool:
        """Submits a copy between contiguous tensors, or returns False if that takes a kernel."""
