"""The sizes of tile that the products use, by device, type and shape."""

from __future__ import annotations

from typing import Any

import numpy as np


def matmul_tiling(
    client: Any, dtype: np.dtype[Any], batch: int, m: int, n: int, k: int, tf32: bool
) -> tuple[int, int, int]:
    """The rows and columns of a tile of the result, and the step along the summed axis."""
    return 64, 64, 16


def attention_tiling(client: Any, dtype: np.dtype[Any], length: int, width: int) -> tuple[int, int]:
    """The queries of an instance, and the keys that it takes at a step."""
    return 32, 32
