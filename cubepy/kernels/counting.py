"""`histogram`, with exactly NumPy's counts.

Arithmetic guesses each item's bin. Only where rounding leaves a doubt is the item compared with
NumPy's own edges, which the host has brought to the item's type. On wgpu floats are compared as
integers, since a device may take subnormal ones for zero.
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
    is_wgpu,
    name_of,
    reshaped,
    working_type,
)
from cubepy.kernels.reductions import lines_along, reduce_lines
from cubepy.kernels.transposition import contiguous
from cubepy.support.untraced import untraced

T = TypeVar("T")
E = TypeVar("E")
Edges = np.ndarray[Any, Any]

_EACH = 16  # items that a unit loads at once
_MOST_BINS = 1 << 28


class _Bins(NamedTuple):
    """An item's bin is within `doubt` of `(item - origin) * scale`."""

    length: int
    edges: Edges  # the least item of each bin that can have any, then the greatest of the last
    origin: float = 0.0
    scale: float = 0.0
    doubt: float = 0.0


def _ranks(floats: Edges) -> Edges:
    """Integers in the same order. The zeros are equal, and NaN is beyond the infinities."""
    bits = floats.view(f"i{floats.itemsize}")
    return np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)


@cube
def _rank(value: Any, dtype: Any) -> Any:
    """As `_ranks` gives it."""
    bits = bitcast(dtype, value)
    return select(bits < 0, np.iinfo(dtype).min - bits, bits)


@cube
def _tally(counts: Any, item: Any, edges: Any, limits: Any, guessing: Any) -> None:
    number, (origin, scale, doubt) = item.astype(working_type(item.dtype)), guessing
    value = number if number.dtype == edges.dtype else _rank(number, edges.dtype)
    if (limits[0] <= value) & (value <= limits[1]):
        guess, last = (f32(number) - origin) * scale, i32(len(edges) - 2)
        low, high = max(i32(guess - doubt), 0), min(i32(guess + doubt), last)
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
    room: Comptime[int],
    run: Comptime[int],
    trips: int,
    origin: f32,
    scale: f32,
    doubt: f32,
) -> None:
    """A cube counts in shared memory, if it has `room` for the bins."""
    counts = shared(u32, room) if room else out
    if room:
        for n in range(UNIT_POS, len(out), CUBE_DIM):
            counts[n] = 0
        sync_cube()
    bins = (edges, (edges[0], edges[len(edges) - 1]), (origin, scale, doubt))
    size = CUBE_DIM * _EACH
    first = CUBE_POS * trips
    for block in range(first, min(first + trips, len(x) // size)):
        start = block * size + UNIT_POS * run
        for item in [x[start + n // run * run * CUBE_DIM + n % run] for n in range(_EACH)]:
            _tally(counts, item, *bins)
    if CUBE_POS == 0:
        for at in range(len(x) // size * size + UNIT_POS, len(x), CUBE_DIM):
            _tally(counts, x[at], *bins)
    if room:
        sync_cube()
        for n in range(UNIT_POS, len(out), CUBE_DIM):
            if counts[n]:
                atomic_add(out, n, i64(counts[n]))


@cube(launch_unchecked=True)
def _clear(counts: Array[i64]) -> None:
    counts[ABSOLUTE_POS] = 0


def _as_items(edges: Edges, dtype: DType) -> Edges:
    """Items of this type compare with the result as they do with the edges."""
    if dtype in FLOATS:
        items = edges.astype(dtype)
        last = np.arange(len(edges)) == len(edges) - 1
        astray = np.where(last, items > edges, items < edges)
        return np.where(
            astray, np.nextafter(items, np.where(last, -np.inf, np.inf).astype(dtype)), items
        )
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    *starts, end = edges.tolist()
    if end < low or starts[0] > high:
        return np.empty(0, dtype)
    starts = [math.ceil(max(start, low)) for start in starts if start <= high]
    return np.array([*starts, math.floor(min(end, high))], dtype)


def _bins(edges: Edges, dtype: DType) -> _Bins:
    count = len(edges) - 1
    with np.errstate(all="ignore"):
        found = _Bins(count, _as_items(edges, working_type(dtype)))
        rough = edges.astype(np.float32)
        scale = np.float32(count) / (rough[-1] - rough[0])
        error = np.abs((rough - rough[0]) * scale - np.arange(count + 1)).max()
    # A device may round differently, and take subnormal numbers for zero.
    doubt = float(error) + count * 2.0**-20 + float(scale) * 2.0**-124
    if not (doubt < count and scale > 2.0**-120):
        return found
    return found._replace(origin=float(rough[0]), scale=float(scale), doubt=doubt)


def _numpy_type(dtype: DType) -> DType:
    return dtype if dtype.kind in "iuf" else working_type(dtype)


@functools.lru_cache(32, typed=True)
def _even_bins(dtype: DType, count: int, low: Any, high: Any) -> _Bins:
    edges = np.histogram_bin_edges(np.empty(0, _numpy_type(dtype)), count, (low, high))
    return _bins(edges, dtype)


def _span(x: Tensor[Any]) -> Any:
    if not x.size:
        return 0, 1
    ends = [x.client.empty((), x.dtype) for _ in range(2)]
    for end, kind in zip(ends, ("min", "max"), strict=True):
        reduce_lines(end, lines_along(x, tuple(range(x.ndim))), kind)
    return [end.astype(_numpy_type(x.dtype))[()] for end in x.client.read(*ends)]


def _as_number(end: Any) -> Any:
    """An array of no axes, such as `max` gives, stands for its item."""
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
    count, edges, *guessing = _checked_bins(call, x, bins, range)
    result = call.result((count,), np.dtype(np.int64))
    _clear.forall(count, checked=False)(result)
    if x.size and edges.size:
        units, run = (16, 1) if is_cpu(client) else (256, min(16 // x.dtype.itemsize, _EACH))
        sizes = (1024, client.properties.max_shared_bytes // 4 - 64)
        room = next((size for size in sizes if count <= size), 0)
        blocks = max(x.size // (units * _EACH), 1)
        # Enough cubes to fill the device, each with more to count than to hand in.
        trips = min(max(blocks // 4096, 16 * min(count, room) // (units * _EACH), 1), 64)
        flat = reshaped(contiguous(x), (x.size,))
        _count.launch_unchecked(
            client,
            -(-blocks // trips),
            units,
            result,
            flat,
            client.array(_ranks(edges) if edges.dtype in FLOATS and is_wgpu(client) else edges),
            room,
            run,
            trips,
            *guessing,
        )
    return call.finish()
