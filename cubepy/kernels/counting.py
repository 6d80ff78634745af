"""`histogram`, with exactly NumPy's counts.

A multiplication in f32 estimates each item's bin, to within a known margin. If more than one bin
lies within that margin, a binary search compares the item with NumPy's own edges, which the host
has converted to the item's type. On vulkan and wgpu, floats are compared as integers, since a
device may flush subnormal ones to zero.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Array,
    Comptime,
    Tensor,
    atomic_add,
    bitcast,
    cube,
    f32,
    i32,
    i64,
    select,
    shared,
    sync_cube,
    u32,
)
from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.kernels.calls import (
    FLOATS,
    Call,
    DType,
    is_cpu,
    name_of,
    reshaped,
    runs_shaders,
    working_type,
)
from cubepy.kernels.lines import unchecked
from cubepy.kernels.reductions import lines_along, reduce_lines
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div
from cubepy.support.untraced import untraced

T = TypeVar("T")
E = TypeVar("E")
Edges = np.ndarray[Any, Any]

_EACH = 16  # items that a unit loads at once
_MOST_BINS = 1 << 28


class _Bins(NamedTuple):
    """An item's bin is within `margin` of `(item - origin) * scale`, unless `scale` is 0."""

    length: int
    edges: Edges  # the least item of each bin that can have any, then the greatest of the last
    origin: float = 0.0
    scale: float = 0.0
    margin: float = 0.0


def _ranks(floats: Edges) -> Edges:
    """Integers in the same order. The zeros are equal, and NaN is beyond the infinities."""
    bits = floats.view(f"i{floats.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


@cube
def _rank(value: Any, dtype: Any) -> Any:
    """`_ranks` for one value, in a kernel."""
    bits = bitcast(dtype, value)
    return select(bits < 0, np.iinfo(dtype).min - bits, bits)


@cube
def _count_item(counts: Any, item: Any, edges: Any, limits: Any, estimator: Any) -> None:
    number, (origin, scale, margin) = item.astype(working_type(item.dtype)), estimator
    value = number if number.dtype == edges.dtype else _rank(number, edges.dtype)
    if (limits[0] <= value) & (value <= limits[1]):
        estimate, last = (f32(number) - origin) * scale, i32(len(edges) - 2)
        low, high = max(i32(estimate - margin), 0), min(i32(estimate + margin), last)
        if scale == 0:
            low, high = i32(0), last
        while low < high:
            middle = (low + high + 1) >> 1
            low, high = (middle, high) if edges[middle] <= value else (low, middle - 1)
        atomic_add(counts, high, 1)


@cube(launch_unchecked=True)
def _count(
    out: Array[i64],
    x: Array[T],
    edges: Array[E],
    shared_bins: Comptime[int],
    run: Comptime[int],
    trips: int,
    origin: f32,
    scale: f32,
    margin: f32,
) -> None:
    """Each cube takes `trips` blocks of items, of which a unit loads `run` neighbours at a time.

    It counts in shared memory, and adds its counts to `out` at the end. If the bins do not fit
    there, `shared_bins` is 0, and it counts in `out` directly.
    """
    counts = shared(u32, shared_bins) if shared_bins else out
    if shared_bins:
        for n in range(UNIT_POS, len(out), CUBE_DIM):
            counts[n] = 0
        sync_cube()
    bins = (edges, (edges[0], edges[len(edges) - 1]), (origin, scale, margin))
    size = CUBE_DIM * _EACH
    first = CUBE_POS * trips
    for block in range(first, min(first + trips, len(x) // size)):
        start = block * size + UNIT_POS * run
        for item in [x[start + n // run * run * CUBE_DIM + n % run] for n in range(_EACH)]:
            _count_item(counts, item, *bins)
    if CUBE_POS == 0:
        for at in range(len(x) // size * size + UNIT_POS, len(x), CUBE_DIM):
            _count_item(counts, x[at], *bins)
    if shared_bins:
        sync_cube()
        for n in range(UNIT_POS, len(out), CUBE_DIM):
            if counts[n]:
                atomic_add(out, n, i64(counts[n]))


@cube(launch_unchecked=True)
def _clear(counts: Array[i64]) -> None:
    counts[ABSOLUTE_POS] = 0


def _float_thresholds(edges: Edges, dtype: DType) -> Edges:
    """The edges in the items' type: each is rounded up, except the last, which is rounded down."""
    rounded = edges.astype(dtype)
    last = np.arange(len(edges)) == len(edges) - 1
    went_wrong_way = np.where(last, rounded > edges, rounded < edges)
    towards = np.where(last, -np.inf, np.inf).astype(dtype)
    return np.where(went_wrong_way, np.nextafter(rounded, towards), rounded)


def _least_integer_from(edge: int | float) -> int:
    """The least integer that is `>= edge` for NumPy, which compares it with a float as an f64."""
    if isinstance(edge, int) or abs(edge) < 2**53:
        return math.ceil(edge)
    edge = min(max(edge, -(2.0**65)), 2.0**65)  # finite, and still beyond every item
    halfway = (int(math.nextafter(edge, -math.inf)) + int(edge)) // 2
    return halfway + (float(halfway) < edge)


def _integer_thresholds(edges: Edges, dtype: DType, ends: tuple[Any, ...]) -> Edges:
    """The least item of each bin that can have any, and then the greatest item of the last.

    `ends` is the range of equal bins. NumPy compares items with those as they were given, so an
    integer end is exact even where its edge, an f64, is not.
    """
    *starts, end = edges.astype(np.result_type(edges, dtype)).tolist()
    if ends and ends[0] != ends[1]:
        starts[0], end = (int(e) if isinstance(e, int | np.integer) else float(e) for e in ends)
    least = max(_least_integer_from(starts[0]), np.iinfo(dtype).min)
    greatest = min(-_least_integer_from(-end), np.iinfo(dtype).max)
    if least > greatest:
        return np.empty(0, dtype)
    firsts = (max(_least_integer_from(start), least) for start in starts)
    return np.array([*(first for first in firsts if first <= greatest), greatest], dtype)


def _bins(edges: Edges, dtype: DType, ends: tuple[Any, ...] = ()) -> _Bins:
    count, dtype = len(edges) - 1, working_type(dtype)
    with np.errstate(all="ignore"):
        if dtype in FLOATS:
            found = _Bins(count, _float_thresholds(edges, dtype))
        else:
            found = _Bins(count, _integer_thresholds(edges, dtype, ends))
        rough = edges.astype(np.float32)
        scale = np.float32(count) / (rough[-1] - rough[0])
        error = np.abs((rough - rough[0]) * scale - np.arange(count + 1)).max()
        if dtype.kind in "iu":  # an item may round to the f32 on the other side of its edge's
            error += np.spacing(np.abs(rough).max()) * scale
    # A device may round differently, and take subnormal numbers for zero.
    margin = float(error) + count * 2.0**-20 + float(scale) * 2.0**-124
    if not (margin < count and scale > 2.0**-120):
        return found
    return found._replace(origin=float(rough[0]), scale=float(scale), margin=margin)


def _numpy_type(dtype: DType) -> DType:
    return dtype if dtype.kind in "iuf" else working_type(dtype)


@functools.lru_cache(32, typed=True)
def _even_bins(dtype: DType, count: int, low: Any, high: Any) -> _Bins:
    edges = np.histogram_bin_edges(np.empty(0, _numpy_type(dtype)), count, (low, high))
    return _bins(edges, dtype, (low, high))


def _span(x: Tensor[Any]) -> Any:
    """The least and the greatest item. It waits for the device."""
    if not x.size:
        return 0, 1
    ends = [x.client.empty((), x.dtype) for _ in range(2)]
    for end, kind in zip(ends, ("min", "max"), strict=True):
        reduce_lines(end, lines_along(x, tuple(range(x.ndim))), kind)
    return [end.astype(_numpy_type(x.dtype))[()] for end in x.client.read(*ends)]


def _as_number(end: Any) -> Any:
    """Unwraps an array with no axes, such as `max` gives."""
    return np.asarray(end)[()] if hasattr(end, "shape") else end


def _checked_bins(call: Call, x: Tensor[Any], bins: Any, span: Any) -> _Bins:
    try:
        if bins.__class__ is not int and np.ndim(bins) == 1:
            edges = np.histogram_bin_edges([], bins)
            if len(edges) < 2 or edges.dtype.kind not in "iuf" or np.isnan(edges).any():
                raise ValueError("the edges must be two or more numbers")
            return _bins(edges, x.dtype)
        if not hasattr(bins, "__index__"):
            raise TypeError("bins must be an int, or a sequence of edges")
        if not 0 < operator.index(bins) <= _MOST_BINS:
            raise ValueError(f"there must be 1 to {_MOST_BINS:,} bins")
        low, high = _span(x) if span is None else map(_as_number, span)
        return _even_bins(x.dtype, operator.index(bins), low, high)
    except (TypeError, ValueError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
        why = f"cannot count {name_of(x.dtype)} with bins={bins!r} and range={span!r}: {error}"
        raise call.refuse(why, kind) from None


@untraced
def histogram(x: Any, bins: Any, range: Any = None, *, out: Any = None) -> Tensor[Any]:
    """How many items lie in each of `bins` equal bins over `range`, or between the edges `bins`.

    The last bin includes its upper edge. With no range, it waits to find that of the items.
    """
    call = Call("histogram", out, x=x)
    (x,), client = call.inputs, call.client
    call.require("x", x.dtype)
    count, edges, *estimator = _checked_bins(call, x, bins, range)
    if range is None and np.ndim(bins) == 0 and edges.dtype in FLOATS and runs_shaders(client):
        # Every item counts, even a subnormal one that the device took for 0 in finding the range.
        edges = np.concatenate([[-np.inf], edges[1:-1], [np.inf]], dtype=edges.dtype)
    result = call.result((count,), np.dtype(np.int64))
    _clear.forall(count, checked=False)(result)
    if x.size and edges.size:
        units, run = (16, 1) if is_cpu(client) else (256, min(16 // x.dtype.itemsize, _EACH))
        sizes = (1024, client.properties.max_shared_bytes // 4 - 64)
        shared_bins = next((size for size in sizes if count <= size), 0)
        blocks = max(x.size // (units * _EACH), 1)
        # Enough cubes to fill the device, but each counts far more items than it has bins to add.
        trips = min(max(blocks // 4096, 16 * min(count, shared_bins) // (units * _EACH), 1), 64)
        flat = reshaped(contiguous(x), (x.size,))
        by_ranks = edges.dtype in FLOATS and runs_shaders(client)
        thresholds = client.array(_ranks(edges) if by_ranks else edges)
        start = unchecked(_count, ceil_div(blocks, trips), units)
        start(result, flat, thresholds, shared_bins, run, trips, *estimator)
    return call.finish()
