"""`HashGrid`: finds the points near a place, from within a kernel.

Space is cut into cells a little wider than the radius, so a point's neighbours lie in the cells
around its own. A cell's bucket is a linear function of its coordinates, modulo the table's size,
and the points are kept sorted by bucket. Cells that are adjacent along the first axis have adjacent
buckets, so a search in three dimensions reads nine runs of points.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    Array,
    Comptime,
    Tensor,
    cube,
    dot,
    f64,
    i32,
    i64,
    struct,
    u32,
    unroll,
    vector,
)
from cubepy.kernels.calls import FLOATS, Call, reshaped, working_type
from cubepy.kernels.plans import launch, scratch, zeroed
from cubepy.kernels.scans import scan_lines
from cubepy.kernels.sorting import argsort
from cubepy.support.arithmetic import next_power_of_two
from cubepy.support.untraced import untraced

_MOST_POINTS = 1 << 30
_FEWEST_BUCKETS = 64
_MARGIN = 1 + 2**-10  # of a cell over the radius, for the rounding of distances and of cells
# Multiples of these fractions stay far from whole numbers and from each other (Roberts's R2
# sequence), so cells that share a bucket are far apart, and lines and sheets of cells spread
# evenly.
_FRACTIONS = 0.7548776662466927, 0.5698402909980532


@functools.cache
def _steps(size: int) -> tuple[int, int]:
    """The buckets from a cell to the next along the second and third axes.

    The 27 cells around any one get different buckets, so that no point is found twice.
    """
    second, third = (int(size * fraction) | 1 for fraction in _FRACTIONS)
    cells = [*itertools.product(range(3), repeat=3)]
    while len({(x + second * y + third * z) % size for x, y, z in cells}) < len(cells):
        second, third = (second + 2) % size, (third + 6) % size
    return second, third


@cube
def _bucket(point: Any, dimensions: int, cells_in_one: float, steps: Any) -> Any:
    """Before the modulo. Cells are found in 64 bits, so they stay exact far from the origin."""
    cells = [math.floor(f64(point[axis]) * f64(cells_in_one)) for axis in range(dimensions)]
    return sum(
        (cell & _MOST_POINTS - 1) * step for cell, step in zip(cells, (1, *steps), strict=False)
    )


@cube(launch_unchecked=True)
def _find_buckets(
    out: Array[u32],
    points: Tensor[Any],
    dimensions: Comptime[int],
    cells_in_one: float,
    steps: tuple[int, int],
    size: int,
) -> None:
    out[ABSOLUTE_POS] = _bucket(points[ABSOLUTE_POS], dimensions, cells_in_one, steps) & size - 1


@cube(launch_unchecked=True)
def _gather(
    out: Array[Any], points: Tensor[Any], order: Array[i64], dimensions: Comptime[int]
) -> None:
    for axis in unroll(range(dimensions)):
        out[ABSOLUTE_POS * dimensions + axis] = points[order[ABSOLUTE_POS], axis]


@cube(launch_unchecked=True)
def _count(counts: Array[i32], buckets: Array[u32], size: int) -> None:
    """The table goes on for two buckets past its end, which repeat the first two."""
    bucket = int(buckets[ABSOLUTE_POS])
    counts[bucket + 1] += 1
    if bucket < 2:
        counts[bucket + size + 1] += 1


@struct
class HashGrid:
    """An index of `points`, of (count, 1 to 3 coordinates), for kernels to search with `near`.

    It keeps a copy of the points as they are now. Make a new grid when they have moved.
    """

    _points: Array[Any]  # flat, in order of bucket
    _order: Array[i64]  # the number that each had
    _starts: Array[i32]  # of each bucket's points
    _steps: tuple[int, int]
    _cells_in_one: float
    _radius: float
    _dimensions: Comptime[int]

    def __init__(self, points: Any, radius: float) -> None:
        _build(self, points, radius)

    @property
    def radius(self) -> float:
        """The greatest distance at which `near` finds a point."""
        return self._radius

    @property
    def order(self) -> Any:
        """The points' numbers, with neighbours together. Searches are quickest in this order."""
        return self._order

    @cube
    def near(self, p: Any) -> Iterator[int]:
        """In a kernel: the number of each point within the radius of `p`, or at it, once.

        `p` is a vector, a tuple or a row of a tensor. The order is the same on every client.
        """
        assert len(p) == self._dimensions, f"this grid's points have {self._dimensions} coordinates"
        dtype, dimensions, count = self._points.dtype, self._dimensions, i32(len(self._order))
        p = vector(*[dtype.type(p[axis]) for axis in range(dimensions)])
        second, third = (self._steps[n] if dimensions > n + 1 else 0 for n in range(2))
        corner = _bucket(p, dimensions, self._cells_in_one, self._steps) - 1 - second - third
        points = self._points.vectorized(dimensions)
        for run in range(3 ** (dimensions - 1)):
            bucket = corner + run % 3 * second + run // 3 * third & len(self._starts) - 4
            at, end = self._starts[bucket], self._starts[bucket + 3]
            while at < end:
                own = at - count if at >= count else at
                gaps, at = points[own] - p, at + 1
                if dot(gaps, gaps) <= self._radius * self._radius:
                    yield int(self._order[own])


@untraced
def _build(grid: Any, points: Any, radius: Any) -> None:
    call = Call("HashGrid", None, points=points)
    (points,), client = call.inputs, call.client
    call.require("points", points.dtype, FLOATS)
    if points.ndim != 2 or not 1 <= points.shape[1] <= 3 or len(points) >= _MOST_POINTS:
        raise call.refuse(
            f"points must have the shape (count, 1 to 3), with a count under 2**30, "
            f"not {points.shape}"
        )
    dtype, (count, dimensions) = working_type(points.dtype), points.shape
    least, most = (math.sqrt(limit) for limit in (np.finfo(dtype).tiny, np.finfo(dtype).max))
    if not 2 * least <= (radius := call.number("radius", radius)) <= most / 2:
        raise call.refuse(f"radius must be from {2 * least:.1e} to {most / 2:.1e}, not {radius}")
    size = max(next_power_of_two(count), _FEWEST_BUCKETS)
    grid._radius, grid._dimensions = radius, dimensions
    grid._steps, grid._cells_in_one = _steps(size), 1 / (radius * _MARGIN)
    buckets = scratch(client, count, u32)
    arguments = dimensions, grid._cells_in_one, grid._steps, size
    launch(_find_buckets.forall(count, checked=False), buckets, points, *arguments)
    grid._order, grid._points = argsort(buckets), scratch(client, points.size, dtype)
    launch(_gather.forall(count, checked=False), grid._points, points, grid._order, dimensions)
    grid._starts = zeroed(client, size + 3, i32)
    launch(_count.forall(count, checked=False), grid._starts, buckets, size)
    scan_lines(*[reshaped(grid._starts, (1, size + 3))] * 2)
    call.wait_if_needed()
