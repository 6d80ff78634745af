"""`transpose`, and the copies that other functions make of tensors with awkward strides."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import ABSOLUTE_POS, Array, Comptime, Tensor, cube, tile, unroll
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import (
    COMPLEX,
    FACTORS,
    Call,
    DType,
    is_contiguous,
    is_cpu,
    reshaped,
    view,
)
from cubepy.kernels.lines import (
    Shape,
    launcher,
    lines_of,
    merged,
    next_power_of_four,
    tiles_in,
)
from cubepy.kernels.plans import assign, launch, library_function, scratch

T = TypeVar("T")


@tile.kernel
def _transpose(out: Tensor[T], x: Tensor[T], tile_shape: Comptime[Shape]) -> None:
    """Swaps the last two axes."""
    rest, row = divmod(tile.index(0), tile.num_tiles(x, -2, tile_shape[-2]))
    rest, column = divmod(rest, tile.num_tiles(x, -1, tile_shape[-1]))
    batch = tuple[int, ...]()
    for axis in unroll(range(x.ndim - 3, -1, -1)):
        rest, along = divmod(rest, tile.num_tiles(x, axis, tile_shape[axis]))
        batch = (along, *batch)
    swapped = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    moved = tile.permute(tile.load(x, (*batch, row, column), tile_shape), swapped)
    tile.store(out, (*batch, column, row), moved)


@functools.lru_cache(1024)
def _plan(shape: Shape, strides: Shape, side: int) -> tuple[Any, ...] | None:
    """The views for the kernel, its tile and its grid; None if a plain copy is coalesced.

    The source's axis of least stride, `close`, is swapped with the last. A tile has `side ** 2`
    items.
    """
    axes = merged(zip(shape, strides, strict=True))
    moving = [n for n, (_, stride) in enumerate(axes) if stride]
    last = len(axes) - 1
    close = min(moving, key=lambda n: abs(axes[n][1]), default=last)
    if close == last or last not in moving:
        return None
    lengths, steps = zip(*axes, strict=True)
    dense = [math.prod(lengths[n + 1 :]) for n in range(len(axes))]
    batch = [n for n in range(last) if n != close]
    source, target = (
        (tuple(lengths[n] for n in order), tuple(by[n] for n in order))
        for order, by in (([*batch, last, close], steps), ([*batch, close, last], dense))
    )
    rows, columns = (next_power_of_four(lengths[n]) for n in (last, close))
    items = side * side
    rows = min(rows, items // min(columns, side))
    columns = min(columns, items // rows)
    tile_shape = (*[1] * len(batch), items // (rows * columns), rows, columns)[-len(axes) :]
    return source, target, tile_shape, math.prod(tiles_in(source[0], tile_shape))


def copy(out: Tensor[Any], x: Tensor[Any]) -> Tensor[Any]:
    """Copies `x` into `out`, which is contiguous, has its shape, and does not overlap it."""
    plan = _plan(x.shape, x.strides, 32 if is_cpu(x.client) else 64) if x.size else None
    if plan is None or x.dtype in COMPLEX:  # tiles hold no complex numbers
        return assign(out, x)
    source, target, tile_shape, instances = plan
    launch(launcher(_transpose, instances), view(out, *target), view(x, *source), tile_shape)
    return out


def contiguous(x: Tensor[Any]) -> Tensor[Any]:
    return x if is_contiguous(x) else copy(scratch(x.client, x.shape, x.dtype), x)


@cube(launch_unchecked=True)
def _convert(out: Array[Any], x: Array[Any]) -> None:
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS].astype(out.dtype)


def converted(x: Tensor[Any], dtype: DType) -> Tensor[Any]:
    """`x` if it has that type, and else a contiguous copy that has."""
    if x.dtype == dtype:
        return x
    out = scratch(x.client, x.shape, dtype)
    launch(_convert.forall(x.size, checked=False), out, contiguous(x))
    return out


def permuted(x: Tensor[Any], axes: Shape) -> Tensor[Any]:
    return view(x, tuple(x.shape[n] for n in axes), tuple(x.strides[n] for n in axes))


def around(x: Tensor[Any], axis: int) -> Tensor[Any]:
    """`x` as (outer, length) or (outer, length, inner). It is copied only if no view will do."""
    pairs = [*zip(x.shape, x.strides, strict=True)]
    outer, inner = merged(pairs[:axis]) or [(1, 0)], merged(pairs[axis + 1 :])
    if len(outer) > 1 or len(inner) > 1:
        return around(contiguous(x), axis)
    return view(x, *zip(*outer, pairs[axis], *inner, strict=True))


def as_lines(x: Tensor[Any], axis: int) -> Tensor[Any]:
    """`x` as rows or columns (see `lines`). It is copied unless contiguous, or rows with gaps."""
    shape = lines_of(x.shape, axis)
    if len(shape) == 2 and not is_contiguous(x) and x.strides[axis] == 1:
        outer = merged(zip(x.shape[:axis], x.strides, strict=False))
        if len(outer) == 1:
            return view(x, shape, (outer[0][1], 1))
    return reshaped(contiguous(x), shape)


@library_function
def transpose(x: Any, axes: Any = None, *, out: Any = None) -> Tensor[Any]:
    """A contiguous copy of `x` with its axes in the order `axes`, or else reversed."""
    call = Call("transpose", out, x=x)
    (x,) = call.inputs
    call.require("x", x.dtype, FACTORS | COMPLEX)
    if axes is None:
        x = x.T
    elif not np.iterable(axes):
        raise call.refuse(f"axes is a sequence of ints, not {axes!r}", ArgumentTypeError)
    elif len(order := call.axes(axes, x.ndim)) != x.ndim:
        raise call.refuse(f"axes must name each of the {x.ndim} axes once, unlike {axes}")
    else:
        x = permuted(x, order)
    copy(call.result(x.shape, x.dtype), x)
    return call.finish()
