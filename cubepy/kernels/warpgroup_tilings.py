"""Tile sizes for `matmul` and `attention` on Hopper, and which tensors its TMA can load."""

from __future__ import annotations

import functools
import itertools
import math

from cubepy import Client
from cubepy.kernels.calls import DType, name_of
from cubepy.kernels.lines import Shape
from cubepy.kernels.tilings import Tiling, processors_of
from cubepy.support.arithmetic import ceil_div, next_power_of_two

_ROWS = 128, 64
_COLUMNS = 256, 192, 128, 96, 64, 32, 16
_FINER = (160,)  # these gain only where copying the right factor sets the pace
_TALL = 256, 160  # it fills the registers, and leaves room for few stages: for one wave of 16 bits
_STEP_BYTES = 128
_LEAST_PART = 1024  # of the summed axis
# Costs on an H100. The unit, some 16 ps, is the time to advance one item of the result by one step.
_READ_COST = 24  # for the tensor cores to read one row of a factor's tile
_COPY_COST = 66  # to bring that row into shared memory, which overlaps the products
_GATHER_COST = 140  # the same, if the row is gathered
_LAUNCH_COST = 400_000  # of the kernel that adds the parts
_BYTES_READ = 45  # from the device's memory, in one unit of time


@functools.cache
def has_warpgroups(client: Client, dtype: DType, tf32: bool = False) -> bool:
    name = name_of(dtype)
    is_taken = name in ("f16", "bf16", "i8", "u8", "f8e4m3", "f8e5m2") or (tf32 and name == "f32")
    return is_taken and "warpgroups" in client.properties.features


@functools.lru_cache(1024)
def suits_tma(strides: Shape, size: int, summed: int) -> bool:
    """Whether TMA can load a factor with these strides, items of `size` bytes and summed axis."""
    pitches = list(strides)
    unit = summed if strides[summed] == 1 or size != 2 else -3 - summed
    return pitches.pop(unit) == 1 and all(n >= 0 and n * size % 16 == 0 for n in pitches)


def matmul_tiling(
    client: Client,
    dtype: DType,
    shape: Shape,
    k: int,
    may_split: bool = True,
    straddle: tuple[bool, bool] = (False, False),
) -> tuple[Tiling, int]:
    """The tile and the number of split-K parts that a cost model expects to be the fastest.

    For each factor, `straddle` says whether its rows straddle the cache's sectors of 32 bytes,
    which makes them twice as slow to copy.
    """
    (*lengths, m, n), processors = shape, processors_of(client)
    steps, choices = ceil_div(k * dtype.itemsize, _STEP_BYTES), {}
    reading = math.prod(lengths) * (m + n) * k * dtype.itemsize // _BYTES_READ
    for rows, columns in [*itertools.product(_ROWS, _COLUMNS + _FINER * straddle[1]), _TALL]:
        tiles = math.prod(lengths) * ceil_div(m, rows) * ceil_div(n, columns)
        is_one_wave = processors // 2 < tiles <= processors
        if (rows, columns) == _TALL and not (is_one_wave and may_split and dtype.itemsize == 2):
            continue
        copying = _COPY_COST * (rows * (1 + straddle[0]) + columns * (1 + straddle[1]))
        each = max(rows * columns + _READ_COST * (rows + columns), copying)
        if tiles > processors and rows + columns < 256:  # small tiles lose speed over many waves
            each += each // 6
        tiling = rows, columns, _STEP_BYTES * (1 + (rows + columns <= 128)) // dtype.itemsize
        for parts in {1, max(min(processors // tiles, steps) * may_split, 1)}:
            work = ceil_div(tiles, processors) * ceil_div(steps, parts) * each
            adding = (_LAUNCH_COST + parts * math.prod(shape) // 4) * (parts > 1)
            choices[tiling, parts] = max(work, reading) + adding, work
    return min(choices, key=choices.__getitem__)


def converting_tiling(client: Client, shape: Shape, k: int) -> tuple[Tiling, int]:
    """As `matmul_tiling`, where the right factor is converted to the left one's 16 bits.

    That is the main cost, and each tile of rows pays it again.
    """
    *lengths, m, n = shape
    rows = min(max(next_power_of_two(m), _ROWS[-1]), _TALL[0])
    tiles, step = (
        math.prod(lengths) * ceil_div(m, rows) * ceil_div(n, 128),
        64 if rows > 128 else 128,
    )
    return (rows, 128, step), max(min(processors_of(client) // tiles, k // _LEAST_PART), 1)


def convolution_tiling(client: Client, shape: Shape) -> tuple[int, int]:
    """The rows and columns of a tile, for a result of (groups, pixels, outputs)."""
    (groups, pixels, outputs), processors = shape, processors_of(client)

    def cost(tile: tuple[int, int]) -> int:
        rows, columns = tile
        waves = ceil_div(groups * ceil_div(pixels, rows) * ceil_div(outputs, columns), processors)
        products = rows * columns + _READ_COST * (rows + columns)
        each = max(products, _GATHER_COST * rows + _COPY_COST * columns)
        return waves * (each if rows > 64 else each * 3 // 2)  # one warpgroup overlaps nothing

    tiles = itertools.product((256, 128, 64), (256, 128, 64, 32, 16))
    return min((tile for tile in tiles if math.prod(tile) <= 128 * 256), key=cost)


def attention_tiling(client: Client, heads: int, length: int, width: int) -> tuple[int, int]:
    """The queries of an instance, and the keys that it takes at a step."""
    fills_device = length > 64 and 2 * heads * ceil_div(length, 128) > processors_of(client)
    return 128 if fills_device else 64, 128 if width <= 128 else 64
