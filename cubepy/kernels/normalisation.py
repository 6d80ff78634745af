"""`softmax`, `layer_norm` and `rms_norm`.

Each works out a few statistics of a line, and rescales the line by them. A line that fits in one
tile is read once. A longer one takes three launches, and is read twice: the first finds each tile's
statistics, the second merges those of a line, and the third rescales.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

import numpy as np

from cubepy import ABSOLUTE_POS, Client, Comptime, F, Tensor, cube, exp, rsqrt, tile
from cubepy.kernels.calls import FLOATS, Call, DType, reshaped, working_type
from cubepy.kernels.lines import (
    Shape,
    instance_index,
    launcher,
    tile_for_columns,
    tile_for_lines,
    tile_items,
    tiles_in,
    with_length,
)
from cubepy.kernels.moments import Moments, reciprocal, row_moments, scaled_variance
from cubepy.kernels.plans import launch, library_function, scratch
from cubepy.kernels.transposition import as_lines
from cubepy.support.arithmetic import next_power_of_two

W = TypeVar("W")
B = TypeVar("B")
S = TypeVar("S")
E = TypeVar("E")

_MOST_BYTES = 1 << 17  # of a tile that holds whole lines
_FINER_FROM = 4096  # wider tiles come in eighths of a power of two, to save registers
_SHORT = 1024  # such a row has registers to spare, to load its weight and bias along with it
_FEWEST_COLUMNS = 8  # of a tile of whole columns, so that loads use whole 32-byte sectors


@cube
def _loaded(x: Tensor[Any], place: Shape, tile_shape: Shape, padding: Any = 0) -> Any:
    return tile.load(x, place, tile_shape, padding).astype(working_type(x.dtype))


@cube
def _exponentials(values: Any) -> tuple[Any, Any, Any]:
    """Each line's greatest value, the sum of `exp(value - greatest)`, and the terms of that sum."""
    peak = tile.max(values, 1, keepdims=True)
    # A tile of nothing but -inf must add 0 to the sum of its line, and not NaN.
    terms = exp(values - tile.where(peak == -math.inf, 0, peak))
    return peak, tile.sum(terms, 1, keepdims=True), terms


@tile.kernel
def _softmax_of_tiles(
    peaks: Tensor[S], sums: Tensor[S], x: Tensor[F], tile_shape: Comptime[Shape]
) -> None:
    place = instance_index(x, tile_shape, peaks.shape[1])
    peak, total, _ = _exponentials(_loaded(x, place, tile_shape, -math.inf))
    tile.store(peaks, place, peak)
    tile.store(sums, place, total)


@cube(launch_unchecked=True, reassociate=True)
def _merge_softmax(
    line_peaks: Tensor[F], line_sums: Tensor[F], tile_peaks: Tensor[F], tile_sums: Tensor[F]
) -> None:
    """One unit for each line."""
    ndim = tile_peaks.ndim
    outer, inner = divmod(ABSOLUTE_POS, tile_peaks.shape[2]) if ndim == 3 else (ABSOLUTE_POS, 0)
    line = (outer, slice(None), inner)[:ndim]
    peaks, sums = tile_peaks[line], tile_sums[line]
    peak, total = peaks.max(), F(0)
    for n in range(len(peaks)):
        total += sums[n] * exp(peaks[n] - peak)
    line_peaks[line][0], line_sums[line][0] = peak, total


@tile.kernel
def _softmax(
    out: Tensor[F],
    x: Tensor[F],
    peaks: Tensor[S] | None,
    sums: Tensor[S] | None,
    tile_shape: Comptime[Shape],
) -> None:
    """A line of several tiles has its peak and its sum from earlier launches."""
    parts = 1 if peaks is None else tile.num_tiles(x, 1, tile_shape[1])
    place = instance_index(x, tile_shape, parts)
    values = _loaded(x, place, tile_shape, -math.inf)
    if peaks is not None and sums is not None:
        line, one_each = (place[0], 0, *place[2:]), with_length(tile_shape, 1)
        total = tile.load(sums, line, one_each)
        terms = exp(values - tile.load(peaks, line, one_each))
    else:
        _, total, terms = _exponentials(values)
    tile.store(out, place, (terms * (1 / total)).astype(F))


@tile.kernel
def _moments_of_tiles(
    out: Tensor[S],
    x: Tensor[F],
    root_eps: S,
    subtracts_mean: Comptime[bool],
    tile_shape: Comptime[Shape],
) -> None:
    """`out` has the shape (fields of `Moments`, rows, tiles in a row)."""
    place = instance_index(x, tile_shape, out.shape[2])
    count = min(x.shape[1] - place[1] * tile_shape[1], tile_shape[1])
    moments, _ = row_moments(_loaded(x, place, tile_shape), count, subtracts_mean, root_eps)
    for n, field in enumerate(moments):
        tile.store(out[n], place, field)


@cube(launch_unchecked=True, reassociate=True)
def _merge_moments(
    of_rows: Tensor[F], of_tiles: Tensor[F], width: Comptime[int], length: int
) -> None:
    """One unit for each row. It brings the moments of the row's tiles to their largest unit."""
    units, origins, means, squares = [of_tiles[n, ABSOLUTE_POS] for n in range(4)]
    unit = units.max()

    def ratio(n: int) -> Any:
        return units[n] * reciprocal(unit)

    def count(n: int) -> Any:
        return F(min(length - n * width, width))

    origin, mean, total = origins[0] * ratio(0), F(0), F(0)

    def tile_mean(n: int) -> Any:
        return origins[n] * ratio(n) - origin + means[n] * ratio(n)

    for n in range(len(units)):
        mean += tile_mean(n) * count(n)
    mean /= F(length)
    for n in range(len(units)):
        total += squares[n] * ratio(n) ** 2 + count(n) * (tile_mean(n) - mean) ** 2
    for n, field in enumerate(Moments(unit, origin, mean, total)):
        of_rows[n, ABSOLUTE_POS, 0] = field


@tile.kernel
def _normalise(
    out: Tensor[F],
    x: Tensor[F],
    weight: Tensor[W] | None,
    bias: Tensor[B] | None,
    of_rows: Tensor[S] | None,
    root_eps: E,
    subtracts_mean: Comptime[bool],
    fills_tile: Comptime[bool],
    tile_shape: Comptime[Shape],
) -> None:
    """A row of several tiles has its moments in `of_rows`. One that `fills_tile` needs no mask."""
    parts = 1 if of_rows is None else tile.num_tiles(x, 1, tile_shape[1])
    place = instance_index(x, tile_shape, parts)
    values, length = _loaded(x, place, tile_shape), tile_shape[1] if fills_tile else x.shape[1]

    def row_of(tensor: Any) -> Any:
        return None if tensor is None else tile.load(tensor, place[1], tile_shape[1])

    if is_short := tile_shape[1] <= _SHORT:
        factors, terms = row_of(weight), row_of(bias)
    if of_rows is not None:
        fields = [tile.load(of_rows[n], (place[0], 0), (tile_shape[0], 1)) for n in range(4)]
        moments = Moments(*fields)
        deviations = values * reciprocal(moments.unit) - moments.origin - moments.mean
    else:
        moments, deviations = row_moments(values, length, subtracts_mean, root_eps)
    result = deviations * rsqrt(scaled_variance(moments, length, root_eps))
    if weight is not None:
        result *= (factors if is_short else row_of(weight)).astype(values.dtype)
    if bias is not None:
        result += (terms if is_short else row_of(bias)).astype(values.dtype)
    tile.store(out, place, result.astype(F))


@functools.lru_cache(1024)
def _plan(client: Client, shape: Shape, dtype: DType) -> tuple[Shape, int, int]:
    """The tile's shape, the number of tiles along a line, and the number in all."""
    items, width = tile_items(client), next_power_of_two(shape[1])
    if len(shape) == 2:
        if width > _FINER_FROM:
            width -= (width - shape[1]) // (width // 8) * (width // 8)
        tile_shape: Shape = (max(items // 4 // width, 1), width)
    else:
        tile_shape = tile_for_columns(shape, width, max(items, width * _FEWEST_COLUMNS))
    if math.prod(tile_shape) * working_type(dtype).itemsize > _MOST_BYTES:
        tile_shape = tile_for_lines(shape, items)
    counts = tiles_in(shape, tile_shape)
    return tile_shape, counts[1], math.prod(counts)


@functools.lru_cache(256)
def _root_of(eps: float, dtype: DType) -> Any:
    """`sqrt(eps)` in the type that the kernels compute in, or None if it is too large for that.

    The root scales as the items do, and fits the type where `eps` itself may not.
    """
    limits = np.finfo(working := working_type(dtype))
    root = max(math.sqrt(eps), float(limits.tiny)) if eps else 0.0
    return working.type(root) if root <= float(limits.max) else None


def _run_norm(call: Call, eps: Any, subtracts_mean: bool) -> Tensor[Any]:
    x, weight, bias = call.inputs
    call.require("x", x.dtype, FLOATS)
    axis = call.axis(-1, x.ndim)
    for name, given in (("weight", weight), ("bias", bias)):
        if given is not None:
            call.require(name, given.dtype, FLOATS)
            if given.shape != x.shape[-1:]:
                raise call.refuse(f"{name} must have the shape {x.shape[-1:]}, not {given.shape}")
    if (eps := call.number("eps", eps)) < 0:
        raise call.refuse(f"eps must be 0 or more, not {eps}")
    if (root_eps := _root_of(eps, x.dtype)) is None:
        raise call.refuse(f"the square root of eps must fit an f32, unlike that of {eps}")
    result = call.result(x.shape, x.dtype, in_place=True)
    if not x.size:
        return call.finish()
    x, of_rows = as_lines(x, axis), None
    (rows, length), (tile_shape, parts, instances) = x.shape, _plan(call.client, x.shape, x.dtype)
    if parts > 1:
        of_tiles = scratch(x.client, (len(Moments._fields), rows, parts), root_eps.dtype)
        of_rows = scratch(x.client, (len(Moments._fields), rows, 1), root_eps.dtype)
        start = launcher(_moments_of_tiles, instances)
        launch(start, of_tiles, x, root_eps, subtracts_mean, tile_shape)
        launch(_merge_moments.forall(rows, checked=False), of_rows, of_tiles, tile_shape[1], length)
    tensors = reshaped(result, x.shape), x, weight, bias, of_rows
    start, fills_tile = launcher(_normalise, instances), subtracts_mean and length == tile_shape[1]
    launch(start, *tensors, root_eps, subtracts_mean, fills_tile, tile_shape)
    return call.finish()


def _softmax_of_lines(out: Tensor[Any], x: Tensor[Any]) -> None:
    def peaks_and_sums(length: int) -> list[Any]:
        shape = with_length(x.shape, length)
        return [scratch(x.client, shape, working_type(x.dtype)) for _ in range(2)]

    tile_shape, parts, instances = _plan(x.client, x.shape, x.dtype)
    of_lines: list[Any] = [None, None]
    if parts > 1:
        of_tiles, of_lines = peaks_and_sums(parts), peaks_and_sums(1)
        launch(launcher(_softmax_of_tiles, instances), *of_tiles, x, tile_shape)
        launch(_merge_softmax.forall(of_lines[0].size, checked=False), *of_lines, *of_tiles)
    launch(launcher(_softmax, instances), out, x, *of_lines, tile_shape)


@library_function
def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Tensor[Any]:
    """`exp(x) / sum(exp(x))` along an axis, with no overflow."""
    call = Call("softmax", out, x=x)
    (x,) = call.inputs
    call.require("x", x.dtype, FLOATS)
    axis = call.axis(axis, x.ndim)
    result = call.result(x.shape, x.dtype, in_place=True)
    if x.size:
        lines = as_lines(x, axis)
        _softmax_of_lines(reshaped(result, lines.shape), lines)
    return call.finish()


@library_function
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Tensor[Any]:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    return _run_norm(Call("layer_norm", out, x=x, weight=weight, bias=bias), eps, True)


@library_function
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Tensor[Any]:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis."""
    return _run_norm(Call("rms_norm", out, x=x, weight=weight, bias=None), eps, False)
