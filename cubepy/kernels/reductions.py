"""`sum`, `min`, `max`, `argmin` and `argmax`.

Long lines are reduced in parts, and then the parts are. There are no atomics, so the same call
gives the same bits each time.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import Client, Comptime, Tensor, i32, i64, tile
from cubepy.kernels.calls import (
    FLOATS,
    INDEX,
    Call,
    DType,
    as_dtype,
    is_cpu,
    reshaped,
    view,
    working_type,
)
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
from cubepy.kernels.plans import assign, launch, library_function, scratch
from cubepy.kernels.transposition import contiguous, converted, permuted

T = TypeVar("T")
R = TypeVar("R")
P = TypeVar("P")

_LONG = 1 << 22
_WIDEST_BYTES = 1 << 16
_NOWHERE = 2**31 - 1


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
    combine, across = _operations(kind)
    identity, dtype = _identity(kind, x.dtype), working_type(out.dtype)
    outer, part, *inner = instance_index(x, tile_shape, out.shape[1])
    found = partly_reduced(tile.full(tile_shape, identity, dtype), across, x)
    for along in tiles_of_part(x, tile_shape, part, trips):
        values = tile.load(x, (outer, along, *inner), tile_shape, identity).astype(dtype)
        found = combine(found, partly_reduced(values, across, x))
    tile.store(out, (outer, part, *inner), across(found, 1, keepdims=True).astype(out.dtype))


@tile.kernel
def _find_extreme(
    places: Tensor[i64],
    tops: Tensor[R],
    x: Tensor[T],
    origins: Tensor[P] | None,
    kind: Comptime[str],
    tile_shape: Comptime[Shape],
    trips: int,
) -> None:
    """Finds the greatest or least item of each part, and its index in the line.

    If `x` is the `tops` of an earlier launch, `origins` is that launch's `places`.
    """
    outer, part, *inner = instance_index(x, tile_shape, places.shape[1])
    worst = _identity(kind, x.dtype)
    best, when = tile.full(tile_shape, worst, tops.dtype), tile.zeros(tile_shape, i32)
    for along in tiles_of_part(x, tile_shape, part, trips):
        values = tile.load(x, (outer, along, *inner), tile_shape, worst).astype(tops.dtype)
        is_no_better = values <= best if kind == "max" else values >= best
        better = ~is_no_better & (best == best)  # the first NaN wins
        best = tile.where(better, values, best)
        when = tile.where(better, i32(along - part * trips), when)
    top = _operations(kind)[1](best, 1, keepdims=True)
    within = when * tile_shape[1] + along_lines(tile.arange(tile_shape[1], i32), x.ndim)
    first = tile.min(tile.where((best == top) | (best != best), within, _NOWHERE), 1, keepdims=True)
    place = first.astype(int) + part * trips * tile_shape[1]
    if origins is not None:
        down = tile.arange(tile_shape[0]).reshape((tile_shape[0], *[1] * (x.ndim - 1)))
        rows = outer * tile_shape[0] + down
        columns = [across * tile_shape[2] + tile.arange(tile_shape[2]) for across in inner]
        place = tile.gather(origins, (rows, place, *columns))
    tile.store(places, (outer, part, *inner), place)
    tile.store(tops, (outer, part, *inner), top)


def reduce_parts(lines: Tensor[Any], kind: str, dtype: DType, plan: LinePlan) -> Tensor[Any]:
    """One result for each part of each line, wide enough to be combined into `dtype`."""
    parts = scratch(lines.client, with_length(lines.shape, plan.parts), working_type(dtype))
    launch(launcher(_reduce, plan.instances), parts, lines, kind, plan.tile_shape, plan.trips)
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
    launch(launcher(_reduce, plan.instances), out, lines, kind, plan.tile_shape, plan.trips)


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


def terms_of_sum(call: Call, dtype: Any) -> tuple[Tensor[Any], DType]:
    """The items to add, and the type of their sum. As in NumPy, each is first cast to `dtype`."""
    (x,) = call.inputs
    call.require("x", x.dtype)
    if dtype is None:
        wide = np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
        return x, wide if x.dtype.kind in "biu" else x.dtype
    dtype = call.dtype(dtype)
    # The kernels cast to the working type. For narrow integers that wraps to the same sum.
    is_rounded = dtype.kind not in "iu" and working_type(dtype) != dtype
    return converted(x, dtype) if is_rounded else x, dtype


@library_function
def sum(
    x: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None
) -> Tensor[Any]:
    """The sum along an axis, several, or all. With no `dtype`, integers give 64 bits."""
    call = Call("sum", out, x=x)
    axes, (x, dtype) = _axes(call, axis, several=True), terms_of_sum(call, dtype)
    result = call.result(_reduced_shape(x.shape, axes, call.flag("keepdims", keepdims)), dtype)
    if x.size:
        reduce_lines(result, lines_along(x, axes), "max" if dtype.kind == "b" else "sum")
    else:
        assign(result, False)
    return call.finish()


def _extreme(call: Call, kind: str, axis: Any, keepdims: Any, gives_places: bool) -> Tensor[Any]:
    (x,), axes = call.inputs, _axes(call, axis, several=not gives_places)
    if not x.size and not all(x.shape[axis] for axis in axes):
        word = "greatest" if kind == "max" else "least"
        raise call.refuse(f"there is no {word} of no items: x has the shape {x.shape}")
    shape = _reduced_shape(x.shape, axes, call.flag("keepdims", keepdims))
    result = call.result(shape, INDEX if gives_places else x.dtype)
    if x.size and gives_places:
        _find_places(result, lines_along(x, axes, in_order=True), kind)
    elif x.size:
        reduce_lines(result, lines_along(x, axes), kind)
    return call.finish()


@library_function
def max(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The greatest item along an axis, several, or all; NaN if there is one."""
    return _extreme(Call("max", out, x=x), "max", axis, keepdims, gives_places=False)


@library_function
def min(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The least item along an axis, several, or all; NaN if there is one."""
    return _extreme(Call("min", out, x=x), "min", axis, keepdims, gives_places=False)


@library_function
def argmax(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The place of the first greatest item, or of the first NaN. With no axis, in `x` seen flat."""
    return _extreme(Call("argmax", out, x=x), "max", axis, keepdims, gives_places=True)


@library_function
def argmin(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor[Any]:
    """The place of the first least item, or of the first NaN. With no axis, in `x` seen flat."""
    return _extreme(Call("argmin", out, x=x), "min", axis, keepdims, gives_places=True)


def _find_places(out: Tensor[Any], lines: Tensor[Any], kind: str) -> None:
    client, origins = lines.client, None
    while True:
        tile_shape, trips, parts, instances = plan_lines(client, lines.shape)
        shape = with_length(lines.shape, parts)
        places = scratch(client, shape, INDEX) if parts > 1 else reshaped(out, shape)
        tops = scratch(client, shape, working_type(lines.dtype))
        start = launcher(_find_extreme, instances)
        launch(start, places, tops, lines, origins, kind, tile_shape, trips)
        if parts == 1:
            return
        lines, origins = tops, places
