"""Tiling for the functions that work along one axis: reductions, scans, softmax and the norms.

A "line" is the run of items along that axis. Any tensor is viewed as rows, of the shape (outer,
length), or as columns, of the shape (outer, length, inner). One tile kernel serves both: the lines
run along axis 1, and the last axis has the smallest stride.

An instance of the kernel loops over tiles along its lines. If there are too few lines to fill the
device, each is split into "parts" for several instances, whose results a later launch combines.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from cubepy import Client, Tensor, cube, tile
from cubepy.kernels.calls import is_cpu
from cubepy.support.arithmetic import ceil_div, ceil_log2, round_up

Shape = tuple[int, ...]

_WIDTHS = {4: 8, 32: 64, 128: 512, 1024: 8191}  # a tile's width: the longest row that it serves
_MOST_COLUMNS = 128
_CARRIED_BYTES = 4096  # what a cube loads with one instruction
_FEWEST_TRIPS = 8  # a shorter loop does not repay the launch that combines the parts
_MOST_TRIPS = 128  # bounds the rounding error of a running sum


def merged(axes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest (length, stride) pairs that walk the same items in the same order."""
    found: list[tuple[int, int]] = []
    for length, stride in axes:
        if found and found[-1][1] == length * stride:
            found[-1] = (found[-1][0] * length, stride)
        elif length != 1:
            found.append((length, stride))
    return found


@functools.lru_cache(1024)
def lines_of(shape: Shape, axis: int) -> Shape:
    """The shape of a contiguous tensor as rows or as columns."""
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return (outer, shape[axis]) if inner == 1 else (outer, shape[axis], inner)


def with_length(shape: Shape, length: int) -> Shape:
    return (shape[0], length, *shape[2:])


def next_power_of_four(n: int) -> int:
    """For the side of a tile. Each shape of tile is compiled anew, so there should be few."""
    return 1 << round_up(ceil_log2(n), 2)


def tiles_in(shape: Shape, tile_shape: Shape) -> Shape:
    """The number of tiles along each axis."""
    return tuple(ceil_div(n, size) for n, size in zip(shape, tile_shape, strict=True))


def tile_items(client: Client) -> int:
    """The items in a tile: what a cube's registers hold on a GPU, and a plane's on the CPU."""
    return 128 if is_cpu(client) else 4096


def tile_for_columns(shape: Shape, along: int, items: int) -> Shape:
    """A tile of about `items` items, of which `along` lie along each column."""
    across = min(next_power_of_four(shape[2]), max(items // along, 1))
    return (max(items // (along * across), 1), along, across)


def tile_for_lines(shape: Shape, items: int) -> Shape:
    """A tile of about `items` items, for a loop along the lines."""
    _, length, *inner = shape
    if inner:
        across = min(next_power_of_four(inner[0]), _MOST_COLUMNS)
        return tile_for_columns(shape, min(next_power_of_four(length), items // across), items)
    width = next((width for width, most in _WIDTHS.items() if length <= most), items)
    width = min(width, items)
    return (items // width, width)


class LinePlan(NamedTuple):
    """Each instance loops over `trips` tiles, and `parts` instances together cover a line."""

    tile_shape: Shape
    trips: int
    parts: int
    instances: int


@functools.lru_cache(1024)
def plan_lines(
    client: Client, shape: Shape, tile_shape: Shape | None = None, fewest_trips: int = _FEWEST_TRIPS
) -> LinePlan:
    tile_shape = tile_shape or tile_for_lines(shape, tile_items(client))
    counts = tiles_in(shape, tile_shape)
    along, across_lines = counts[1], math.prod(counts) // counts[1]
    if is_cpu(client) or across_lines >= 1024:
        trips = _MOST_TRIPS
    else:
        trips = min(max(along * across_lines // 8192, fewest_trips), _MOST_TRIPS)
    parts = ceil_div(along, trips)
    return LinePlan(tile_shape, ceil_div(along, parts), parts, across_lines * parts)


@cube
def instance_index(x: Tensor[Any], tile_shape: Shape, parts: int) -> tuple[int, ...]:
    """This instance's (outer, part) or (outer, part, inner); outer and inner count tiles."""
    rest, inner = tile.index(0), tuple[int, ...]()
    if x.ndim == 3:
        rest, across = divmod(rest, tile.num_tiles(x, 2, tile_shape[2]))
        inner = (across,)
    return (*divmod(rest, parts), *inner)


@cube
def tiles_of_part(x: Tensor[Any], tile_shape: Shape, part: int, trips: int) -> range:
    """The indexes, along the lines, of the tiles in this part."""
    return range(part * trips, min((part + 1) * trips, tile.num_tiles(x, 1, tile_shape[1])))


@cube
def partly_reduced(values: Any, reduce: Any, source: Tensor[Any]) -> Any:
    """Reduces a wide tile to a narrower one within each unit, so a loop carries fewer registers."""
    rows, width = values.shape[:2]
    kept = max(_CARRIED_BYTES // source.dtype.itemsize, _CARRIED_BYTES // 2)
    if values.ndim == 3 or width <= kept:
        return values
    return reduce(values.reshape(rows, -1, kept), 1).astype(values.dtype)


@cube
def along_lines(values: Any, ndim: int) -> Any:
    """A tile of one axis, shaped to broadcast along axis 1."""
    return values[:, None] if ndim == 3 else values


@functools.lru_cache(1024)
def launcher(kernel: Any, instances: int | Shape) -> Any:
    """`kernel[instances]`, cached to save the host's time."""
    return kernel[instances]


def unchecked(kernel: Any, count: int | Shape, dim: int | Shape) -> Any:
    """An unchecked launcher of `count` cubes of `dim` units."""
    return kernel.configure(count, dim, checked=False)
