"""`conv2d`, as a sum of matrix products, one for each tap of the filter.

The input is first copied, with its padding and with channels last, into a matrix with a row for
each pixel. With strides there is one such matrix for each *phase*: the pixels whose coordinates
leave the same remainders. A tap then reads one phase's matrix, shifted by a fixed number of rows,
so tiles load as in any product. Results are also computed for the padding's pixels, and are
dropped. `gathered_convolution` needs no such copy.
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
from cubepy.errors import ArgumentTypeError
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import (
    FLOATS,
    Call,
    is_aligned,
    is_contiguous,
    name_of,
    reshaped,
    retyped,
    view,
    working_type,
)
from cubepy.kernels.convolution_geometry import (
    CHANNELS_LAST,
    FEW_CHANNELS,
    Axis,
    filter_by_taps,
    geometry_of,
)
from cubepy.kernels.epilogues import Epilogue
from cubepy.kernels.gathered_convolution import by_gathers, suits_gathers
from cubepy.kernels.lines import rounded_up
from cubepy.kernels.matmul import matmul, multiply_matrices
from cubepy.kernels.plans import launch, library_function, scratch
from cubepy.kernels.transposition import permuted
from cubepy.kernels.warpgroup_tilings import has_warpgroups
from cubepy.support.arithmetic import ceil_div, round_up

_FEW_OUTPUTS = 8  # in a group; with fewer, matrix products would be mostly padding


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
def _directly(
    out: Tensor[F],
    x: Tensor[F],
    w: Tensor[F],
    bias: Tensor[Any] | None,
    axes: Comptime[tuple[Axis, Axis]],
    channels_last: Comptime[bool],
) -> None:
    """A unit for each result."""
    down, across = axes
    if channels_last:
        (image, row), column, o = (
            divmod(ABSOLUTE_POS_Z, out.shape[2]),
            ABSOLUTE_POS_Y,
            ABSOLUTE_POS_X,
        )
    else:
        (image, o), row, column = (
            divmod(ABSOLUTE_POS_Z, out.shape[1]),
            ABSOLUTE_POS_Y,
            ABSOLUTE_POS_X,
        )
    dtype, first = working_type(x.dtype), o * x.shape[1] // max(len(w) * w.shape[1], 1) * w.shape[1]
    total = dtype.type(0)
    for c in range(w.shape[1]):
        for r in range(down.taps):
            for s in range(across.taps):
                i = row * down.stride + r * down.dilation - down.padding
                j = column * across.stride + s * across.dilation - across.padding
                if 0 <= i < x.shape[2] and 0 <= j < x.shape[3]:
                    total += x[image, first + c, i, j].astype(dtype) * w[o, c, r, s].astype(dtype)
    out[image, o, row, column] = total if bias is None else total + bias[o].astype(dtype)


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
def _multiply(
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
    """`x` is (groups * phases, shifts down, shifts across, pixels, channels).

    `w` is (groups, taps, outputs, channels), and `out` is (groups, images, rows, columns, outputs).
    `index` is a type that can count the pixels.
    """
    (rows, columns, step), (down, across) = tiling, axes
    j, i, group = tile.index(0), tile.index(1), tile.index(2)
    phases = [_packing(axis).phases for axis in axes]
    acc = tile.zeros((rows, columns), working_type(x.dtype))
    for n in range(w.shape[1] * steps):  # with a constant count, ptxas runs the products in turn
        tap, k = divmod(n, steps)
        rows_on, row_phase = divmod(tap // across.taps * down.dilation, down.stride)
        columns_on, column_phase = divmod(tap % across.taps * across.dilation, across.stride)
        phase = (group * phases[0] + row_phase) * phases[1] + column_phase
        left = tile.load(x, (phase, rows_on, columns_on, i, k), (1, 1, 1, rows, step))
        right = tile.load(w, (group, tap, j, k), (1, 1, columns, step))
        acc = tile.mma(left.reshape(rows, step), right.reshape(columns, step).T, acc)
    if bias is not None:
        acc += tile.load(bias[group], j, columns).astype(acc.dtype)
    rest, column = divmod(index(i * rows) + tile.arange(rows, index)[:, None], index(pitches[1]))
    place = (*divmod(rest, index(pitches[0])), column, j * columns + tile.arange(columns))
    tile.scatter(out[group], place, acc.astype(F))


def _in_words(x: Tensor[Any], axis: int, each: int) -> Tensor[Any]:
    """A view in which `each` neighbours along the axis are one 64-bit item, for a quicker copy."""
    shape = tuple(n // each if at == axis else n for at, n in enumerate(x.shape))
    strides = tuple(n if at == axis else n // each for at, n in enumerate(x.strides))
    return retyped(x, np.dtype(np.uint64), shape, strides)


def _by_products(
    out: Tensor[Any], x: Tensor[Any], w: Tensor[Any], bias: Tensor[Any] | None, axes: list[Axis]
) -> None:
    client, dtype, channels, groups = x.client, x.dtype, w.shape[1], x.shape[1] // w.shape[1]
    folded_taps = axes[1].taps if channels < FEW_CHANNELS else 1
    unfolded, axes = axes, [axes[0], axes[1]._replace(taps=axes[1].taps // folded_taps)]
    (down, across), length = map(_packing, axes), channels * folded_taps
    pitch, rows = round_up(length, 16 // dtype.itemsize), len(x) * down.pitch + down.shift + 1
    shape = groups, down.phases, across.phases, rows, across.pitch
    packed = scratch(client, (*shape, pitch), dtype)
    target, source, each = packed, x, 8 // dtype.itemsize
    if (
        is_aligned(x)
        and x.strides[1] == 1
        and not any(n % each for n in (channels, x.strides[0], *x.strides[2:]))
    ):
        target, source = _in_words(packed, 5, each), _in_words(x, 1, each)
    else:
        each = 1
    start = _pack_input.forall(
        (length // each, across.pitch, packed.size // pitch // across.pitch), checked=False
    )
    launch(start, target, source, geometry_of(unfolded), folded_taps, channels // each, down.pitch)

    pixels, row_step = len(x) * down.pitch * across.pitch, across.pitch * pitch
    shifted = view(
        packed,
        (groups * down.phases * across.phases, down.shift + 1, across.shift + 1, pixels, length),
        (rows * row_step, row_step, pitch, pitch, 1),
    )
    w, outputs = filter_by_taps(w, groups, folded_taps), len(w) // groups
    if has_warpgroups(client, dtype):
        sides, total = (groups, pixels, outputs), w.shape[1] * round_up(length, 64)
        tiling = warpgroup_tilings.matmul_tiling(client, dtype, sides, total, may_split=False)[0]
    else:
        tiling = tilings.matmul_tiling(client, dtype, groups, pixels, outputs, length, False)
    tiling = (*tiling[:2], min(tiling[2], max(rounded_up(length), 16)))
    image, channel, *steps = out.strides
    out = view(
        out, (groups, len(x), *out.shape[2:], outputs), (outputs * channel, image, *steps, channel)
    )
    if bias is not None:
        bias = view(bias, (groups, outputs), (outputs * bias.strides[0], bias.strides[0]))
    products = _multiply.configure(
        (ceil_div(outputs, tiling[1]), ceil_div(pixels, tiling[0]), groups), checked=False
    )
    how = geometry_of(axes), tiling, ceil_div(length, tiling[2]), u32 if pixels < 2**31 else u64
    launch(products, out, shifted, w, bias, (down.pitch, across.pitch), *how)


def _convolve(
    out: Tensor[Any],
    x: Tensor[Any],
    w: Tensor[Any],
    bias: Tensor[Any] | None,
    axes: list[Axis],
    groups: int,
) -> None:
    images, outputs, height, width = out.shape
    channels_last = not is_contiguous(out)
    if outputs // groups < _FEW_OUTPUTS or not w.size or not x.size:
        extent = (
            (outputs, width, images * height)
            if channels_last
            else (width, height, images * outputs)
        )
        return launch(
            _directly.forall(extent, checked=False),
            out,
            x,
            w,
            bias,
            geometry_of(axes),
            channels_last,
        )
    if groups == 1 and all(axis[1:5] == (axis.size, 1, 1, 0) for axis in axes):
        matrix, (left, c) = w[:, :, 0, 0], (permuted(t, CHANNELS_LAST) for t in (x, out))
        if is_contiguous(left) and is_contiguous(c):
            left, c = (reshaped(t, (images * height * width, t.shape[3])) for t in (left, c))
            return multiply_matrices(c, left, matrix.T, x.dtype, Epilogue(bias=bias))
        if bias is None and is_contiguous(x) and is_contiguous(out):
            right, c = (reshaped(t, (*t.shape[:2], height * width)) for t in (x, out))
            matmul(matrix, right, out=c)
            return None
    multiply = by_gathers if suits_gathers(out, x, w, axes) else _by_products
    return multiply(out, x, w, bias, axes)


def _pair(call: Call, name: str, given: Any, least: int) -> list[int]:
    both = [*given] if isinstance(given, tuple | list) else [given]
    if len(both) not in (1, 2):
        raise call.refuse(f"{name} must be an int or a pair of them, not {given!r:.60}")
    return [call.integer(name, n, least) for n in (both[0], both[-1])]


def axes_of(
    call: Call, x: Tensor[Any], w: Tensor[Any], stride: Any, padding: Any, dilation: Any
) -> list[Axis]:
    strides, dilations = _pair(call, "stride", stride, 1), _pair(call, "dilation", dilation, 1)
    reaches = [(taps - 1) * step for taps, step in zip(w.shape[2:], dilations, strict=True)]
    if not isinstance(padding, str):
        totals = [2 * n for n in _pair(call, "padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and strides == [1, 1]):
        totals = [n * (padding == "same") for n in reaches]
    else:
        raise call.refuse(
            f'padding may be "valid", or "same" with a stride of 1, unlike {padding!r:.60}'
        )
    axes = []
    for n, size in enumerate(x.shape[2:]):
        if not 0 <= reaches[n] < size + totals[n]:
            raise call.refuse(
                f"a filter of {w.shape[2:]}, dilated by {dilation}, does not fit an input "
                f"of {x.shape[2:]}, padded by {padding}"
            )
        results = (size + totals[n] - reaches[n] - 1) // strides[n] + 1
        axes.append(Axis(size, results, w.shape[2 + n], strides[n], totals[n] // 2, dilations[n]))
    return axes


@library_function
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    out: Any = None,
) -> Tensor[Any]:
    """As torch's, for `x` of (images, c, height, width) and `w` of (outputs, c / groups, r, s).

    If the channels of `x` are last in memory, so are the result's.
    """
    call = Call("conv2d", out, x=x, w=w, bias=bias)
    (x, w, bias), groups = call.inputs, call.integer("groups", groups, 1)
    call.require("x", x.dtype, FLOATS)
    if x.dtype != w.dtype:
        why = f"x and w must have one type, not {name_of(x.dtype)} and {name_of(w.dtype)}"
        raise call.refuse(why, ArgumentTypeError)
    if x.ndim not in (3, 4) or w.ndim != 4 or x.shape[-3] != w.shape[1] * groups or len(w) % groups:
        raise call.refuse(
            f"x and w must have the shapes (images, {groups} * c, height, width) and "
            f"({groups} * o, c, r, s), not {x.shape} and {w.shape}"
        )
    if bias is not None:
        call.require("bias", bias.dtype, FLOATS)
        if bias.shape != w.shape[:1]:
            raise call.refuse(f"bias must have the shape {w.shape[:1]}, not {bias.shape}")
    images = x if x.ndim == 4 else x[None]
    axes = axes_of(call, images, w, stride, padding, dilation)
    shape = (*x.shape[:-3], len(w), axes[0].results, axes[1].results)
    channels_last = x.ndim == 4 and x.strides[1] == 1 and not is_contiguous(x)
    result = call.result(shape, x.dtype, order=CHANNELS_LAST if channels_last else None)
    if result.size:
        _convolve(result if x.ndim == 4 else result[None], images, w, bias, axes, groups)
    return call.finish()
