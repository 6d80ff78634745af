"""`conv2d` on Hopper, for channels that are last in memory: an implicit matrix product.

Each row of the left factor is the channels of the pixel that one tap reads for one result. The rows
are gathered straight from the input, and those in the padding come out as zeros.
"""

from __future__ import annotations

import math
from typing import Any

from cubepy import Comptime, F, Tensor, f32, i32, tile, u32
from cubepy.kernels import warpgroup_tilings
from cubepy.kernels.calls import is_aligned, is_contiguous, view
from cubepy.kernels.convolution_geometry import (
    CHANNELS_LAST,
    FEW_CHANNELS,
    Axis,
    bias_by_groups,
    filter_by_taps,
    geometry_of,
)
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.transposition import permuted
from cubepy.kernels.warpgroup_tilings import has_warpgroups, suits_tma
from cubepy.support.arithmetic import ceil_div, next_power_of_two, round_up

_PIECE = 8  # items in 16 bytes
_MOST_ITEMS = 2 * 10**9  # of the padded input, since the kernel counts in 32 bits
_PADDING_TILE = 4, 256


@tile.kernel(launch_unchecked=True)
def _multiply_gathered(
    out: Tensor[F],
    x: Tensor[F],
    w: Tensor[F],
    bias: Tensor[Any] | None,
    results: tuple[int, int],
    axes: Comptime[tuple[Axis, Axis]],
    tiling: Comptime[tuple[int, int, int]],
    steps: Comptime[int],
) -> None:
    """An instance takes a tile of pixels and of outputs, and each tap in `steps` steps.

    `x` is (groups, images, height, width, channels), `w` is (groups, taps, outputs, channels), and
    `out` is (groups, pixels, outputs). An image has `results` pixels, down and across.
    """
    (pixels, outputs, channels), (down, across) = tiling, axes
    output_tile, pixel_tile, group = tile.index(0), tile.index(1), tile.index(2)
    pixel = u32(pixel_tile * pixels) + tile.arange(pixels, u32)[:, None]
    rest, column = divmod(pixel, u32(results[1]))
    image, row = divmod(rest, u32(results[0]))
    top = row.astype(i32) * down.stride - down.padding
    left = column.astype(i32) * across.stride - across.padding
    acc = tile.zeros((pixels, outputs), f32)
    for n in range(w.shape[1] * steps):
        tap, step = divmod(n, steps)
        r, s = divmod(tap, across.taps)
        place = image.astype(i32), top + r * down.dilation, left + s * across.dilation
        inputs = tile.gather(x[group], (*place, step * channels + tile.arange(channels)))
        weights = tile.load(w[group, tap], (output_tile, step), (outputs, channels))
        acc = tile.mma(inputs, weights.T, acc)
    if bias is not None:
        acc += tile.load(bias[group], output_tile, outputs).astype(f32)
    tile.store(out[group], (pixel_tile, output_tile), acc.astype(F))


@tile.kernel(launch_unchecked=True)
def _pad_pixels(out: Tensor[F], x: Tensor[F], padding: int, channels: Comptime[int]) -> None:
    """`out` is (images, height, columns * channels), with `padding` columns of zeros first."""
    rows, length = _PADDING_TILE
    image, i = divmod(tile.index(0), tile.num_tiles(x, 2, rows))
    row = i * rows + tile.arange(rows)[:, None]
    for j in range(tile.num_tiles(out, 2, length)):
        column, channel = divmod(j * length + tile.arange(length), channels)
        tile.store(out[image], (i, j), tile.gather(x[image], (channel, row, column - padding)))


def _padded(x: Tensor[Any], columns: int, channels: int, padding: int) -> Tensor[Any]:
    images, _, height, _ = x.shape
    out = scratch(x.client, (images, height, round_up(columns * channels, _PIECE)), x.dtype)
    start = _pad_pixels.configure(images * ceil_div(height, _PADDING_TILE[0]), checked=False)
    launch(start, out, x, padding, channels)
    return out


def _folded(x: Tensor[Any], w: Tensor[Any], across: Axis) -> tuple[Tensor[Any], Tensor[Any]]:
    """For few channels: makes one tap of each row of the filter, whose pixels are neighbours.

    Zero channels are added, so that each result's run of pixels starts at a multiple of 16 bytes.
    """
    channels = round_up(x.shape[1], _PIECE // math.gcd(_PIECE, across.stride))
    columns, length = (across.results - 1) * across.stride + across.taps, across.taps * channels
    x, w = _padded(x, columns, channels, across.padding), _padded(w, across.taps, channels, 0)
    return (
        view(
            x,
            (1, *x.shape[:2], across.results, length),
            (0, *x.strides[:2], across.stride * channels, 1),
        ),
        view(w, (1, w.shape[1], len(w), length), (0, w.strides[1], w.strides[0], 1)),
    )


def _folds(x: Tensor[Any], w: Tensor[Any], across: Axis) -> bool:
    return x.shape[1] == w.shape[1] < FEW_CHANNELS and across.dilation == 1


def suits_gathers(out: Tensor[Any], x: Tensor[Any], w: Tensor[Any], axes: list[Axis]) -> bool:
    if not (x.dtype.itemsize == 2 and has_warpgroups(x.client, x.dtype)):
        return False
    padded = math.prod(axis.size + 2 * axis.padding + axis.stride for axis in axes)
    is_small = len(x) * padded * max(x.shape[1], FEW_CHANNELS) < _MOST_ITEMS
    has_rows = is_aligned(x) and suits_tma(permuted(x, CHANNELS_LAST).strides, 2, -1)
    has_rows = has_rows and x.strides[1] == 1 and w.shape[1] % _PIECE == 0
    return (
        is_small
        and is_contiguous(permuted(out, CHANNELS_LAST))
        and (has_rows or _folds(x, w, axes[1]))
    )


def by_gathers(
    out: Tensor[Any], x: Tensor[Any], w: Tensor[Any], bias: Tensor[Any] | None, axes: list[Axis]
) -> None:
    (down, across), channels, groups = axes, w.shape[1], x.shape[1] // w.shape[1]
    pixels, outputs = len(x) * down.results * across.results, len(w) // groups
    if _folds(x, w, across):
        x, w = _folded(x, w, across)
        across = across._replace(taps=1, stride=1, padding=0)
    else:
        x = permuted(x, CHANNELS_LAST)
        x = view(x, (groups, *x.shape[:3], channels), (channels, *x.strides))
        w = filter_by_taps(w, groups, 1)
    out = view(out, (groups, pixels, outputs), (outputs, groups * outputs, 1))
    bias = bias_by_groups(bias, groups)
    step = min(max(next_power_of_two(w.shape[3]), 16), 64)
    steps = ceil_div(w.shape[3], step)
    rows, columns = warpgroup_tilings.convolution_tiling(x.client, out.shape)
    start = _multiply_gathered.configure(
        (ceil_div(outputs, columns), ceil_div(pixels, rows), groups), checked=False
    )
    how = geometry_of([down, across]), (rows, columns, step), steps
    launch(start, out, x, w, bias, (down.results, across.results), *how)
