"""`softmax`, `layer_norm` and `rms_norm`.

Each sums a line up in two numbers, its centre and its spread, and then rescales it. A line that
fits a tile is read once. A longer one is read twice: its tiles are summed up apart, and merged.
"""

from __future__ import annotations

import functools
import math
from typing import Any, TypeVar

from cubepy import (
    ABSOLUTE_POS,
    Client,
    Comptime,
    F,
    Tensor,
    cube,
    exp,
    rsqrt,
    tile,
)
from cubepy.kernels.calls import FLOATS, Call, DType, reshaped, working_type
from cubepy.kernels.lines import (
    Shape,
    along_lines,
    cut_columns,
    cut_lines,
    launcher,
    own_place,
    rounded_up,
    tile_items,
    tiles_in,
    with_length,
)
from cubepy.kernels.transposition import as_lines
from cubepy.support.untraced import untraced

W = TypeVar("W")
B = TypeVar("B")
S = TypeVar("S")

_MOST_BYTES = 1 << 17  # of a tile that holds whole lines
_FINER_FROM = 4096  # wider tiles come in eighths of a power of two, to save registers
_FEWEST_COLUMNS = 8  # of such a tile, to use memory's sectors in full


@cube
def _summed_up(kind: str, values: Any, count: int) -> tuple[Any, Any, Any]:
    """The centre and spread of the first `count` values of each line, and the values centred."""
    if kind == "rms_norm":
        return 0, tile.sum(values * values, 1, keepdims=True), values
    if kind == "softmax":
        centre = tile.max(values, 1, keepdims=True)
        # A tile of nothing but -inf must not spoil the rest of its line.
        centred = exp(values - tile.where(centre == -math.inf, 0, centre))
        return centre, tile.sum(centred, 1, keepdims=True), centred
    centre = tile.sum(values, 1, keepdims=True) / count
    inside = along_lines(tile.arange(values.shape[1]) < count, values.ndim)
    centred = tile.where(inside, values - centre, 0)
    return centre, tile.sum(centred * centred, 1, keepdims=True), centred


@cube
def _loaded(kind: str, x: Tensor[Any], place: Shape, cut: Shape) -> Any:
    padding = -math.inf if kind == "softmax" else 0
    return tile.load(x, place, cut, padding).astype(working_type(x.dtype))


@tile.kernel
def _sum_up_tiles(
    centres: Tensor[S], spreads: Tensor[S], x: Tensor[F], kind: Comptime[str], cut: Comptime[Shape]
) -> None:
    place = own_place(x, cut, centres.shape[1])
    count = min(x.shape[1] - place[1] * cut[1], cut[1])
    centre, spread, _ = _summed_up(kind, _loaded(kind, x, place, cut), count)
    tile.store(centres, place, tile.broadcast_to(centre, spread.shape))
    tile.store(spreads, place, spread)


@cube(launch_unchecked=True, reassociate=True)
def _merge_tiles(
    centre_of_line: Tensor[F],
    spread_of_line: Tensor[F],
    centres: Tensor[F],
    spreads: Tensor[F],
    kind: Comptime[str],
    width: Comptime[int],
    length: int,
) -> None:
    outer, inner = (
        divmod(ABSOLUTE_POS, centres.shape[2]) if centres.ndim == 3 else (ABSOLUTE_POS, 0)
    )
    line = (outer, slice(None), inner)[: centres.ndim]
    own_centres, own_spreads = centres[line], spreads[line]
    centre, spread = F(0), F(0)
    if kind == "softmax":
        centre = own_centres.max()
        for n in range(len(own_centres)):
            spread += own_spreads[n] * exp(own_centres[n] - centre)
    else:
        for n in range(len(own_centres)):
            centre += own_centres[n] * (F(min(length - n * width, width)) / F(length))
        for n in range(len(own_centres)):
            spread += (
                own_spreads[n] + min(length - n * width, width) * (own_centres[n] - centre) ** 2
            )
    centre_of_line[line][0], spread_of_line[line][0] = centre, spread


@tile.kernel
def _normalise(
    out: Tensor[F],
    x: Tensor[F],
    weight: Tensor[W],
    bias: Tensor[B],
    centres: Tensor[S],
    spreads: Tensor[S],
    form: Comptime[tuple[str, bool, bool, bool, bool]],
    cut: Comptime[Shape],
    eps: float,
) -> None:
    kind, is_summed_up, fills_tile, has_weight, has_bias = form
    place = own_place(x, cut, tile.num_tiles(x, 1, cut[1]) if is_summed_up else 1)
    values, length = _loaded(kind, x, place, cut), cut[1] if fills_tile else x.shape[1]
    if is_summed_up:
        line, one_each = (place[0], 0, *place[2:]), with_length(cut, 1)
        spread, centred = (
            tile.load(spreads, line, one_each),
            values - tile.load(centres, line, one_each),
        )
        centred = exp(centred) if kind == "softmax" else centred
    else:
        _, spread, centred = _summed_up(kind, values, length)
    result = centred * (1 / spread if kind == "softmax" else rsqrt(spread / length + eps))
    if has_weight:
        result *= tile.load(weight, place[1], cut[1]).astype(values.dtype)
    if has_bias:
        result += tile.load(bias, place[1], cut[1]).astype(values.dtype)
    tile.store(out, place, result.astype(F))


@functools.lru_cache(1024)
def _plan(client: Client, shape: Shape, dtype: DType) -> tuple[Shape, int, int]:
    """The tile, how many lie along a line, and how many there are."""
    items, width = tile_items(client), rounded_up(shape[1])
    if len(shape) == 2:
        if width > _FINER_FROM:
            width -= (width - shape[1]) // (width // 8) * (width // 8)
        cut: Shape = (max(items // 4 // width, 1), width)
    else:
        cut = cut_columns(shape, width, max(items, width * _FEWEST_COLUMNS))
    if math.prod(cut) * working_type(dtype).itemsize > _MOST_BYTES:
        cut = cut_lines(shape, items)
    counts = tiles_in(shape, cut)
    return cut, counts[1], math.prod(counts)


def _run(call: Call, axis: Any, eps: Any = 0.0) -> Tensor[Any]:
    x, weight, bias = call.inputs + [None] * (3 - len(call.inputs))
    call.require("x", x.dtype, FLOATS)
    axis, kind = call.axis(axis, x.ndim), call.function
    for name, given in (("weight", weight), ("bias", bias)):
        if given is not None:
            call.require(name, given.dtype, FLOATS)
            if given.shape != x.shape[-1:]:
                raise call.refuse(f"{name} must have the shape {x.shape[-1:]}, not {given.shape}")
    if (eps := call.number("eps", eps)) < 0:
        raise call.refuse(f"eps must be 0 or more, not {eps}")
    result = call.result(x.shape, x.dtype, in_place=True)
    if not x.size:
        return call.finish()
    centres = spreads = x = as_lines(x, axis)  # `x` stands in for whatever is not read
    cut, parts, instances = _plan(call.client, x.shape, x.dtype)
    if parts > 1:
        centres, spreads = _sum_up_lines(x, kind, cut, parts, instances)
    fills_tile = kind == "layer_norm" and x.shape[1] == cut[1]  # then it needs no mask
    launcher(_normalise, instances)(
        reshaped(result, x.shape),
        x,
        x if weight is None else weight,
        x if bias is None else bias,
        centres,
        spreads,
        (kind, parts > 1, fills_tile, weight is not None, bias is not None),
        cut,
        eps,
    )
    return call.finish()


def _sum_up_lines(
    x: Tensor[Any], kind: str, cut: Shape, parts: int, instances: int
) -> list[Tensor[Any]]:
    of_tiles, of_lines = (
        [x.client.empty(with_length(x.shape, n), working_type(x.dtype)) for _ in range(2)]
        for n in (parts, 1)
    )
    launcher(_sum_up_tiles, instances)(*of_tiles, x, kind, cut)
    _merge_tiles.forall(of_lines[0].size, checked=False)(
        *of_lines, *of_tiles, kind, cut[1], x.shape[1]
    )
    return of_lines


@untraced
def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Tensor[Any]:
    """`exp(x) / sum(exp(x))` along an axis, with no overflow."""
    return _run(Call("softmax", out, x=x), axis)


@untraced
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Tensor[Any]:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""
    return _run(Call("layer_norm", out, x=x, weight=weight, bias=bias), -1, eps)


@untraced
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Tensor[Any]:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis."""
    return _run(Call("rms_norm", out, x=x, weight=weight), -1, eps)
