"""`grouped_matmul`: each run of rows times its own matrix, as in a mixture of experts.

Tiles of rows start at multiples of their height, whatever the offsets. One that straddles groups is
computed once for each, and stores only that group's rows. Going down the rows, either the tile or
the group changes at each step, so their sum numbers the pairs, and the host can count instances
without reading the offsets.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy import ABSOLUTE_POS, Comptime, Tensor, cube, tile
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import Call, DType, is_aligned, working_type
from cubepy.kernels.lines import launcher
from cubepy.kernels.matmul import as_factors, product_types
from cubepy.kernels.plans import assign, launch, library_function, scratch
from cubepy.kernels.warpgroup_tilings import has_warpgroups, suits_tma
from cubepy.support.arithmetic import ceil_div


@cube
def _rows_of(offsets: Any, group: int, groups: int, count: int) -> tuple[int, int]:
    """Group 0 is the rows before the first run, and `groups + 1` those after the last."""

    def start(n: int) -> int:
        at = n - 1 - (groups + 1 - len(offsets))
        return 0 if at < 0 else count if at >= len(offsets) else int(offsets[at])

    return start(group), start(group + 1)


@cube(launch=True)
def _assign_tiles(
    work: Tensor[Any], offsets: Tensor[Any], groups: int, count: int, height: int
) -> None:
    """For each instance: its tile, its matrix or -1, and the start and the end of its rows."""
    if ABSOLUTE_POS < groups + 2:
        start, end = _rows_of(offsets, ABSOLUTE_POS, groups, count)
        assert start <= end, (
            f"grouped_matmul: offsets must rise from 0 to len(x), but {start} comes before {end}"
        )
    low, high = 0, groups + 1
    while low < high:
        middle = (low + high + 1) // 2
        is_reached = _rows_of(offsets, middle, groups, count)[0] // height + middle <= ABSOLUTE_POS
        low, high = (middle, high) if is_reached else (low, middle - 1)
    (start, end), row = _rows_of(offsets, low, groups, count), ABSOLUTE_POS - low
    matrix = low - 1 if low <= groups else -1
    work[ABSOLUTE_POS] = row, matrix, max(start, row * height), min(end, (row + 1) * height)


@tile.kernel
def _multiply_groups(
    out: Tensor[Any],
    x: Tensor[Any],
    w: Tensor[Any],
    work: Tensor[Any],
    how: Comptime[tuple[int, int, int, DType]],
) -> None:
    rows, columns, step, dtype = how
    j, (i, matrix, start, end) = tile.index(0), [work[tile.index(1), n] for n in range(4)]
    acc = tile.zeros((rows, columns), working_type(dtype))
    for k in range(tile.num_tiles(x, 1, step) if matrix >= 0 and start < end else 0):
        left = tile.load(x, (i, k), (rows, step))
        right = tile.load(w, (matrix, k, j), (1, step, columns)).reshape(step, columns)
        acc = tile.mma(*as_factors(left, right, dtype), acc)
    if end - start == rows:
        tile.store(out, (i, j), acc.astype(out.dtype))
    elif start < end:
        row = i * rows + tile.arange(rows)[:, None]
        place = row, j * columns + tile.arange(columns)
        tile.scatter(out, place, acc.astype(out.dtype), (start <= row) & (row < end))


def _tiling(x: Tensor[Any], w: Tensor[Any], dtype: DType) -> tuple[int, int, int]:
    (groups, k, n), usual = w.shape, ceil_div(len(x), len(w))
    uses_tma = x.dtype == w.dtype and has_warpgroups(x.client, dtype)
    for factor, summed in ((x, -1), (w, -2)):
        uses_tma &= is_aligned(factor) and suits_tma(factor.strides, dtype.itemsize, summed)
    if uses_tma:
        return warpgroup_tilings.matmul_tiling(x.client, dtype, (groups, usual, n), k)[0]
    return tilings.matmul_tiling(x.client, dtype, groups, usual, n, k, False)


@library_function
def grouped_matmul(
    x: Any, w: Any, offsets: Any, *, dtype: Any = None, out: Any = None
) -> Tensor[Any]:
    """`x[offsets[g]:offsets[g + 1]] @ w[g]` for each `g`; `x` is (m, k), and `w` is (groups, k, n).

    `offsets` may leave out a first item of 0. Rows that are in no run give zeros.
    """
    call = Call("grouped_matmul", out, x=x, w=w, offsets=offsets)
    x, w, offsets = call.inputs
    offsets = call.integers("offsets", offsets)
    factors, dtype = product_types(call, ("x", "w"), dtype)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1]:
        raise call.refuse(
            f"x and w must have the shapes (m, k) and (groups, k, n), not {x.shape} and {w.shape}"
        )
    if offsets.shape not in ((len(w) + 1,), (len(w),)):
        raise call.refuse(
            f"offsets must have the shape ({len(w) + 1},), or ({len(w)},) without its first 0, "
            f"not {offsets.shape}"
        )
    result = call.result((len(x), w.shape[2]), dtype)
    if not (result.size and w.size):
        assign(result, False)
        return call.finish()
    rows, columns, step = _tiling(x, w, factors)
    work = scratch(call.client, (ceil_div(len(x), rows) + len(w) + 1, 4), np.int64)
    launch(_assign_tiles.forall(len(work)), work, offsets, len(w), len(x), rows)
    start = launcher(_multiply_groups, (ceil_div(w.shape[2], columns), len(work)))
    launch(start, result, x, w, work, (rows, columns, step, factors))
    return call.finish()
