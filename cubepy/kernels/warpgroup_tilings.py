"""What the products ask of tiles and tensors where the device has Hopper's warpgroups."""

from __future__ import annotations

import itertools
from typing import Any

from cubepy import Client, Tensor
from cubepy.kernels.calls import DType, name_of
from cubepy.kernels.tilings import Tiling, processors_of

_ROWS = 128, 64
_COLUMNS = 256, 192, 128, 96, 64, 32, 16
_STEP_BYTES = 128
_LOAD_COST = 24  # of one row of a tile, in sums of the result


def has_warpgroups(client: Client, dtype: DType, tf32: bool = False) -> bool:
    name = name_of(dtype)
    is_taken = name in ("f16", "bf16", "i8", "u8") or (tf32 and name == "f32")
    return is_taken and "warpgroups" in client.properties.features


def can_stream(x: Tensor[Any], summed: int) -> bool:
    """Whether the copy engine can feed these matrices to a product along that axis."""
    size, strides = x.dtype.itemsize, list(x.strides)
    unit = summed if strides[summed] == 1 or size != 2 else -3 - summed
    if strides.pop(unit) != 1:
        return False
    return x.data_ptr % 16 == 0 and all(step >= 0 and step * size % 16 == 0 for step in strides)


def matmul_tiling(client: Client, dtype: DType, batch: int, m: int, n: int) -> Tiling:
    """The tile with which the last multiprocessor finishes soonest."""

    def duration(tile: tuple[int, int]) -> int:
        rows, columns = tile
        waves = -(-batch * -(-m // rows) * -(-n // columns) // processors_of(client))
        return waves * (rows * columns + _LOAD_COST * (rows + columns))

    rows, columns = min(itertools.product(_ROWS, _COLUMNS), key=duration)
    return rows, columns, _STEP_BYTES * (1 + (rows + columns <= 128)) // dtype.itemsize


def attention_tiling(client: Client, heads: int, length: int, width: int) -> tuple[int, int]:
    fills_device = length > 64 and 2 * heads * -(-length // 128) > processors_of(client)
    return 128 if fills_device else 64, 128 if width <= 128 else 64
