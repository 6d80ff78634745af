"""A tensor seen as lines along one axis, and the lines cut into tiles.

Rows have the shape (outer, length), and columns (outer, length, inner). One tile kernel serves
both: the lines run along axis 1, and the last axis is the one that is close in memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from cubepy import Client, Tensor, cube, tile
from cubepy.kernels.calls import is_cpu
from cubepy.support.arithmetic import ceil_div

Shape = tuple[int, ...]

_WIDTHS = {4: 8, 32: 64, 128: 512, 1024: 8191}  # of tiles, and the longest rows that they serve
_MOST_COLUMNS = 128
_FOLDED_BYTES = 4096  # what a cube loads at once
_FEWEST_TRIPS = 8  # that are worth a second launch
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
    """The rows or columns of a contiguous tensor."""
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return (outer, shape[axis]) if inner == 1 else (outer, shape[axis], inner)


def with_length(shape: Shape, length: int) -> Shape:
    return (shape[0], length, *shape[2:])


def rounded_up(n: int, base: int = 2) -> int:
    """To a power of the base. Each tile shape is compiled anew, so there should be few."""
    power = 1
    while power < n:
        power *= base
    return power


def tiles_in(shape: Shape, cut: Shape) -> Shape:
    return tuple(ceil_div(n, size) for n, size in zip(shape, cut, strict=True))


def tile_items(client: Client) -> int:
    """A cube's worth on a GPU. On the CPU, what one plane keeps in its registers."""
    return 128 if is_cpu(client) else 4096


def cut_columns(shape: Shape, along: int, items: int) -> Shape:
    across = min(rounded_up(shape[2], 4), max(items // along, 1))
    return (max(items // (along * across), 1), along, across)


def cut_lines(shape: Shape, items: int) -> Shape:
    """A tile with which to walk along the lines."""
    _, length, *inner = shape
    if inner:
        across = min(rounded_up(inner[0], 4), _MOST_COLUMNS)
        return cut_columns(shape, min(rounded_up(length, 4), items // across), items)
    width = next((width for width, most in _WIDTHS.items() if length <= most), items)
    width = min(width, items)
    return (items // width, width)


class Walk(NamedTuple):
    """Each instance takes `trips` tiles along its lines, which gives a line `parts` parts."""

    cut: Shape
    trips: int
    parts: int
    instances: int


@functools.lru_cache(1024)
def walk(
    client: Client, shape: Shape, cut: Shape | None = None, fewest_trips: int = _FEWEST_TRIPS
) -> Walk:
    cut = cut or cut_lines(shape, tile_items(client))
    counts = tiles_in(shape, cut)
    along, abreast = counts[1], math.prod(counts) // counts[1]
    if is_cpu(client) or abreast >= 1024:
        trips = _MOST_TRIPS
    else:
        trips = min(max(along * abreast // 8192, fewest_trips), _MOST_TRIPS)
    parts = ceil_div(along, trips)
    return Walk(cut, ceil_div(along, parts), parts, abreast * parts)


@cube
def own_place(x: Tensor[Any], cut: Shape, parts: int) -> tuple[int, ...]:
    """This instance's tile across the lines, with its part of them on axis 1."""
    rest, inner = tile.index(0), tuple[int, ...]()
    if x.ndim == 3:
        rest, across = divmod(rest, tile.num_tiles(x, 2, cut[2]))
        inner = (across,)
    return (*divmod(rest, parts), *inner)


@cube
def own_tiles(x: Tensor[Any], cut: Shape, part: int, trips: int) -> range:
    return range(part * trips, min((part + 1) * trips, tile.num_tiles(x, 1, cut[1])))


@cube
def folded(values: Any, across: Any, source: Tensor[Any]) -> Any:
    """Shortens wide rows by a reduction within each unit, which leaves less to carry in a loop."""
    rows, width = values.shape[:2]
    kept = max(_FOLDED_BYTES // source.dtype.itemsize, _FOLDED_BYTES // 2)
    if values.ndim == 3 or width <= kept:
        return values
    return across(values.reshape(rows, -1, kept), 1).astype(values.dtype)


@cube
def along_lines(values: Any, ndim: int) -> Any:
    """A tile of one axis, shaped to broadcast along axis 1."""
    return values[:, None] if ndim == 3 else values


@functools.lru_cache(1024)
def launcher(kernel: Any, instances: int | Shape) -> Any:
    return kernel[instances]
