"""`conv2d` on any device, as a sum of matrix products, one for each tap of the filter.

The input is first copied, with its padding and with channels last, into a matrix with a row for
each pixel. With strides there is one such matrix for each *phase*: the pixels whose coordinates
leave the same remainders. A tap then reads one phase's matrix, shifted by a fixed number of rows,
so tiles load as in any product. Results are also computed for the padding's pixels, and are
dropped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Comptime,
    F,
    N,
    Tensor,
    cube,
    tile,
    u32,
    u64,
)
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import (
    is_aligned,
    retyped,
    view,
    working_type,
)
from cubepy.kernels.convolution_geometry import (
    FEW_CHANNELS,
    Axis,
    bias_by_groups,
    filter_by_taps,
    geometry_of,
)
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.warpgroup_tilings import has_warpgroups
from cubepy.support.arithmetic import ceil_div, next_power_of_two, round_up


class _Packing(NamedTuple):
    """How an axis lies in the packed input."""

    phases: int
    pitch: int  # pixels from one row, or image, to the next
    shift: int  # of the last tap


def _packing(axis: Axis) -> _Packing:
    """The padding before one row also serves as that after the row before, as far as it can."""
    reach = (axis.taps - 1) * axis.dilation
    apart = axis.results + (shift := reach // axis.stride)
    filled = ceil_div(axis.size + axis.padding, axis.stride)
    shared = max(axis.results, filled, apart - axis.padding // axis.stride)
    return _Packing(min(axis.stride, reach + 1), min(apart, shared), shift)


@cube(launch_unchecked=True)
def _pack_input(
    out: Tensor[N],
    x: Tensor[N],
    axes: Comptime[tuple[Axis, Axis]],
    folded_taps: Comptime[int],
    channels: Comptime[int],
    pitch: int,
) -> None:
    """`out` is (groups, phases down, phases across, rows, columns, channels).

    With few channels, each pixel gets those of all the `folded_taps` taps in a row of the filter.
    """
    (down, across), (rest, row), column = axes, divmod(ABSOLUTE_POS_Z, out.shape[3]), ABSOLUTE_POS_Y
    rest, column_phase = divmod(rest, out.shape[2])
    (group, row_phase), (image, i) = divmod(rest, out.shape[1]), divmod(row, pitch)
    tap, c = divmod(ABSOLUTE_POS_X, channels) if folded_taps > 1 else (0, ABSOLUTE_POS_X)
    i = i * down.stride + row_phase - down.padding
    j = column * across.stride + column_phase + tap * across.dilation - across.padding
    value = N(0)
    if image < len(x) and 0 <= i < x.shape[2] and 0 <= j < x.shape[3]:
        value = x[image, group * channels + c, i, j]
    out[group, row_phase, column_phase, row, column, ABSOLUTE_POS_X] = value


@tile.kernel(launch_unchecked=True)
def _multiply_shifted(
    out: Tensor[F],
    x: Tensor[F],
    w: Tensor[F],
    bias: Tensor[Any] | None,
    pitches: tuple[int, int],
    axes: Comptime[tuple[Axis, Axis]],
    tiling: Comptime[tuple[int, int, int]],
    steps: Comptime[int],
    index: Comptime[Any],
) -> None:
    """An instance takes a tile of pixels and of outputs, and each tap in `steps` steps.

    `x` is (groups * phases, shifts down, shifts across, pixels, channels), `w` is (groups, taps,
    outputs, channels), and `out` is (groups, images, rows, columns, outputs). `index` is a type
    that can count the pixels.
    """
    (pixels, outputs, channels), (down, across) = tiling, axes
    output_tile, pixel_tile, group = tile.index(0), tile.index(1), tile.index(2)
    phases = [_packing(axis).phases for axis in axes]
    acc = tile.zeros((pixels, outputs), working_type(x.dtype))
    for n in range(w.shape[1] * steps):  # with a constant count, ptxas runs the products in turn
        tap, step = divmod(n, steps)
        rows_on, row_phase = divmod(tap // across.taps * down.dilation, down.stride)
        columns_on, column_phase = divmod(tap % across.taps * across.dilation, across.stride)
        phase = (group * phases[0] + row_phase) * phases[1] + column_phase
        place = phase, rows_on, columns_on, pixel_tile, step
        inputs = tile.load(x, place, (1, 1, 1, pixels, channels))
        weights = tile.load(w, (group, tap, output_tile, step), (1, 1, outputs, channels))
        acc = tile.mma(inputs.reshape(pixels, channels), weights.reshape(outputs, channels).T, acc)
    if bias is not None:
        acc += tile.load(bias[group], output_tile, outputs).astype(acc.dtype)
    # The padding's pixels fall outside `out`, so the scatter drops them.
    pixel = index(pixel_tile * pixels) + tile.arange(pixels, index)[:, None]
    rest, column = divmod(pixel, index(pitches[1]))
    image, row = divmod(rest, index(pitches[0]))
    output = output_tile * outputs + tile.arange(outputs)
    tile.scatter(out[group], (image, row, column, output), acc.astype(F))


def _in_words(x: Tensor[Any], axis: int, each: int) -> Tensor[Any]:
    """A view in which `each` neighbours along the axis are one 64-bit item, for a quicker copy."""
    shape = tuple(n // each if at == axis else n for at, n in enumerate(x.shape))
    strides = tuple(n if at == axis else n // each for at, n in enumerate(x.strides))
    return retyped(x, np.dtype(np.uint64), shape, strides)


def _packed(
    x: Tensor[Any], axes: list[Axis], packings: list[_Packing], channels: int, folded_taps: int
) -> Tensor[Any]:
    """A copy of `x`, as `_multiply_shifted` takes it. `channels` are those of a group."""
    (down, across), groups, length = packings, x.shape[1] // channels, channels * folded_taps
    pitch, rows = round_up(length, 16 // x.dtype.itemsize), len(x) * down.pitch + down.shift + 1
    matrices = groups * down.phases * across.phases
    shape = groups, down.phases, across.phases, rows, across.pitch, pitch
    packed, in_word = scratch(x.client, shape, x.dtype), 8 // x.dtype.itemsize
    fills_words = not any(n % in_word for n in (channels, x.strides[0], *x.strides[2:]))
    if is_aligned(x) and x.strides[1] == 1 and fills_words:
        target, source = _in_words(packed, 5, in_word), _in_words(x, 1, in_word)
    else:
        target, source, in_word = packed, x, 1
    start = _pack_input.forall((length // in_word, across.pitch, matrices * rows), checked=False)
    launch(start, target, source, geometry_of(axes), folded_taps, channels // in_word, down.pitch)
    pixels, row_step = len(x) * down.pitch * across.pitch, across.pitch * pitch
    return view(
        packed,
        (matrices, down.shift + 1, across.shift + 1, pixels, length),
        (rows * row_step, row_step, pitch, pitch, 1),
    )


def _tiling(w: Tensor[Any], pixels: int) -> tuple[int, int, int]:
    """The pixels, outputs and channels of a tile, for a filter from `filter_by_taps`."""
    client, dtype, (groups, taps, outputs, channels) = w.client, w.dtype, w.shape
    if has_warpgroups(client, dtype):
        sides, summed = (groups, pixels, outputs), taps * round_up(channels, 64)
        tiling = warpgroup_tilings.matmul_tiling(client, dtype, sides, summed, may_split=False)[0]
    else:
        tiling = tilings.matmul_tiling(client, dtype, groups, pixels, outputs, channels, False)
    return tiling[0], tiling[1], min(tiling[2], max(next_power_of_two(channels), 16))


def by_shifts(
    out: Tensor[Any], x: Tensor[Any], w: Tensor[Any], bias: Tensor[Any] | None, axes: list[Axis]
) -> None:
    channels, groups = w.shape[1], x.shape[1] // w.shape[1]
    folded_taps = axes[1].taps if channels < FEW_CHANNELS else 1
    folded_axes = [axes[0], axes[1]._replace(taps=axes[1].taps // folded_taps)]
    down, across = packings = [*map(_packing, folded_axes)]
    x, w = _packed(x, axes, packings, channels, folded_taps), filter_by_taps(w, groups, folded_taps)
    pixels, outputs = x.shape[3], w.shape[2]
    tiling, (image_step, output_step, *pixel_steps) = _tiling(w, pixels), out.strides
    out = view(
        out,
        (groups, len(out), *out.shape[2:], outputs),
        (outputs * output_step, image_step, *pixel_steps, output_step),
    )
    instances = ceil_div(outputs, tiling[1]), ceil_div(pixels, tiling[0]), groups
    steps, index = ceil_div(w.shape[3], tiling[2]), u32 if pixels < 2**31 else u64
    launch(
        _multiply_shifted.configure(instances, checked=False),
        *(out, x, w, bias_by_groups(bias, groups), (down.pitch, across.pitch)),
        *(geometry_of(folded_axes), tiling, steps, index),
    )
