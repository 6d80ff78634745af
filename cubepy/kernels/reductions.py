"""`sum`, `max` and `argmax`.

Long lines are reduced in parts, and then the parts are. There are no atomics, so the same call
gives the same bits each time.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import Client, Comptime, Tensor, i32, i64, tile
from cubepy.kernels.calls import FLOATS, Call, DType, as_dtype, is_cpu, reshaped, view, working_type
from cubepy.kernels.lines import (
    LinePlan,
    Shape,
    along_lines,
    instance_index,
    launcher,
    merged,
    partly_reduced,
    plan_lines,
    tiles_of_part,
    with_length,
)
from cubepy.kernels.transposition import contiguous, permuted
from cubepy.support.untraced import untraced

T = TypeVar("T")
R = TypeVar("R")
P = TypeVar("P")

_LONG = 1 << 22
_WIDEST_BYTES = 1 << 16
_NOWHERE = 2**31 - 1
_INDEX = np.dtype(np.int64)


def _operations(kind: str) -> tuple[Any, Any]:
    """How to combine two tiles, and how to reduce an axis of one."""
    return {
        "sum": (np.add, tile.sum),
        "max": (tile.maximum, tile.max),
        "min": (tile.minimum, tile.min),
    }[kind]


def _identity(kind: str, spelling: Any) -> Any:
    dtype = as_dtype(spelling)
    if kind == "sum":
        return False
    if dtype in FLOATS:
        return -math.inf if kind == "max" else math.inf
    if dtype.kind == "b":
        return kind == "min"
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


@tile.kernel
def _reduce(
    out: Tensor[R], x: Tensor[T], kind: Comptime[str], tile_shape: Comptime[Shape], trips: int
) -> None:
    (combine, across), identity, dtype = (
        _operations(kind),
        _identity(kind, x.dtype),
        working_type(out.dtype),
    )
    outer, part, *inner = instance_index(x, tile_shape, out.shape[1])
    found = partly_reduced(tile.full(tile_shape, identity, dtype), across, x)
    for along in tiles_of_part(x, tile_shape, part, trips):
        values = tile.load(x, (outer, along, *inner), tile_shape, identity).astype(dtype)
        found = combine(found, partly_reduced(values, across, x))
    tile.store(out, (outer, part, *inner), across(found, 1, keepdims=True).astype(out.dtype))


@tile.kernel
def _find_greatest(
    places: Tensor[i64],
    tops: Tensor[R],
    x: Tensor[T],
    origins: Tensor[P],
    is_of_parts: Comptime[bool],
    tile_shape: Comptime[Shape],
    trips: int,
) -> None:
    """Finds the greatest item of each part, and its index in the line.

    With `is_of_parts`, `x` is the `tops` of an earlier launch, and `origins` is its `places`.
    """
    outer, part, *inner = instance_index(x, tile_shape, places.shape[1])
    lowest = _identity("max", x.dtype)
    best, when = tile.full(tile_shape, lowest, tops.dtype), tile.zeros(tile_shape, i32)
    for along in tiles_of_part(x, tile_shape, part, trips):
        values = tile.load(x, (outer, along, *inner), tile_shape, lowest).astype(tops.dtype)
        better = ~(values <= best) & (best == best)  # the first NaN wins
        best = tile.where(better, values, best)
        when = tile.where(better, i32(along - part * trips), when)
    top = tile.max(best, 1, keepdims=True)
    within = when * tile_shape[1] + along_lines(tile.arange(tile_shape[1], i32), x.ndim)
    first = tile.min(tile.where((best == top) | (best != best), within, _NOWHERE), 1, keepdims=True)
    place = first.astype(int) + part * trips * tile_shape[1]
    if is_of_parts:
        rows = outer * tile_shape[0] + tile.arange(tile_shape[0]).reshape(
            (tile_shape[0], *[1] * (x.ndim - 1))
        )
        columns = [across * tile_shape[2] + tile.arange(tile_shape[2]) for across in inner]
        place = tile.gather(origins, (rows, place, *columns))
    tile.store(places, (outer, part, *inner), place)
    tile.store(tops, (outer, part, *inner), top)


def reduce_parts(lines: Tensor[Any], kind: str, dtype: DType, plan: LinePlan) -> Tensor[Any]:
    """One result for each part of each line, wide enough to be combined into `dtype`."""
    parts = lines.client.empty(with_length(lines.shape, plan.parts), working_type(dtype))
    launcher(_reduce, plan.instances)(parts, lines, kind, plan.tile_shape, plan.trips)
    return parts


def _plan(lines: Tensor[Any], dtype: DType) -> LinePlan:
    if lines.ndim == 2 and lines.shape[1] >= _LONG and not is_cpu(lines.client):
        return _plan_long_rows(lines.client, lines.shape, dtype)
    return plan_lines(lines.client, lines.shape)


@functools.lru_cache(1024)
def _plan_long_rows(client: Client, shape: Shape, dtype: DType) -> LinePlan:
    """Such rows need two launches anyway, and are a little faster with few trips of wide tiles."""
    return plan_lines(
        client, shape, (1, _WIDEST_BYTES // working_type(dtype).itemsize), fewest_trips=1
    )


def reduce_lines(out: Tensor[Any], lines: Tensor[Any], kind: str) -> None:
    while (plan := _plan(lines, out.dtype)).parts > 1:
        lines = reduce_parts(lines, kind, out.dtype, plan)
    out = reshaped(out, with_length(lines.shape, 1))
    launcher(_reduce, plan.instances)(out, lines, kind, plan.tile_shape, plan.trips)


@functools.lru_cache(1024)
def _lines(shape: Shape, strides: Shape, axes: Shape, in_order: bool) -> tuple[Shape, Shape] | None:
    """The shape and strides of a view with these axes as its lines, or None if it takes a copy.

    Unless `in_order`, the items of a line may come in any order.
    """
    along = [(shape[axis], strides[axis]) for axis in axes]
    along = merged(along if in_order else sorted(along, key=lambda pair: -abs(pair[1])))
    kept = merged((shape[n], strides[n]) for n in range(len(shape)) if n not in axes)
    if len(along) > 1 or len(kept) > 2:
        return None
    line = along[0] if along else (1, 1)
    if kept and 0 < abs(kept[-1][1]) < abs(line[1]):
        found = [*[(1, 0), *kept][-2:-1], line, kept[-1]]
    elif len(kept) < 2:
        found = [*(kept or [(1, 0)]), line]
    else:
        return None
    lengths, steps = zip(*found, strict=True)
    return lengths, steps


def lines_along(x: Tensor[Any], axes: Shape, in_order: bool = False) -> Tensor[Any]:
    """`x` as rows or columns, where a line has all the items along `axes`. It copies if it must."""
    if found := _lines(x.shape, x.strides, axes, in_order):
        return view(x, *found)
    length = math.prod(x.shape[axis] for axis in axes)
    kept = [n for n in range(x.ndim) if n not in axes]
    return reshaped(contiguous(permuted(x, (*kept, *axes))), (x.size // length, length))


@functools.lru_cache(1024)
def _reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(
        1 if n in axes else size for n, size in enumerate(shape) if keepdims or n not in axes
    )


def _axes(call: Call, axis: Any, several: bool) -> Shape:
    (x,) = call.inputs
    call.require("x", x.dtype)
    if axis is None:
        return tuple(range(x.ndim))
    if several and isinstance(axis, tuple):
        return call.axes(axis, x.ndim)
    # NumPy lets a single number have an axis 0.
    return (call.axis(axis, x.ndim or 1),)[: x.ndim]


def _require_items(call: Call, x: Tensor[Any], axes: Shape) -> None:
    if not x.size and not all(x.shape[axis] for axis in axes):
        raise call.refuse(f"there is no greatest of no items: x has the shape {x.shape}")


def type_of_sums(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else np.dtype(np.uint64 if dtype.kind == "u" else np.int64)


@untraced
def sum(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The sum along an axis, several, or all. Integers give 64 bits, as in NumPy."""
    call = Call("sum", out, x=x)
    (x,), axes = call.inputs, _axes(call, axis, several=True)
    shape = _reduced_shape(x.shape, axes, call.flag("keepdims", keepdims))
    result = call.result(shape, type_of_sums(x.dtype))
    if x.size:
        reduce_lines(result, lines_along(x, axes), "sum")
    else:
        result.copy_from(0)
    return call.finish()


@untraced
def max(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The greatest item along an axis, several, or all; NaN if there is one."""
    call = Call("max", out, x=x)
    (x,), axes = call.inputs, _axes(call, axis, several=True)
    _require_items(call, x, axes)
    shape = _reduced_shape(x.shape, axes, call.flag("keepdims", keepdims))
    result = call.result(shape, x.dtype)
    if x.size:
        reduce_lines(result, lines_along(x, axes), "max")
    return call.finish()


@untraced
def argmax(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The place of the first greatest item, or of the first NaN. With no axis, in `x` seen flat."""
    call = Call("argmax", out, x=x)
    (x,), axes = call.inputs, _axes(call, axis, several=False)
    _require_items(call, x, axes)
    shape = _reduced_shape(x.shape, axes, call.flag("keepdims", keepdims))
    result = call.result(shape, _INDEX)
    if x.size:
        _argmax(result, lines_along(x, axes, in_order=True))
    return call.finish()


def _argmax(out: Tensor[Any], lines: Tensor[Any]) -> None:
    client, origins = lines.client, lines
    while True:
        tile_shape, trips, parts, instances = plan_lines(client, lines.shape)
        shape = with_length(lines.shape, parts)
        places = client.empty(shape, _INDEX) if parts > 1 else reshaped(out, shape)
        tops = client.empty(shape, working_type(lines.dtype))
        launcher(_find_greatest, instances)(
            places, tops, lines, origins, origins is not lines, tile_shape, trips
        )
        if parts == 1:
            return
        lines, origins = tops, places
