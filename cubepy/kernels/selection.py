"""`take`, `flatnonzero` and `topk`: the functions that pick out some of a tensor's items."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Array,
    Comptime,
    Tensor,
    bitcast,
    count_ones,
    cube,
    i32,
    i64,
    tile,
    trailing_zeros,
    u32,
)
from cubepy.errors import ArgumentIndexError, ArgumentTypeError
from cubepy.kernels.calls import COMPLEX, FACTORS, FLOATS, Call, is_cpu, reshaped, view
from cubepy.kernels.lines import launcher, rounded_up, tile_items, unchecked
from cubepy.kernels.plans import launch, library_function, scratch, unrepeatable
from cubepy.kernels.scans import scan_lines
from cubepy.kernels.sorting import argsort, key_of, sort
from cubepy.kernels.transposition import around, as_lines, contiguous, permuted
from cubepy.support.arithmetic import ceil_div

_INDEX = np.dtype(np.int64)
_SORTED_WHOLE = 4096  # on a GPU, one cube sorts a row of this length


@cube
def _from_start(index: Any, length: int) -> Any:
    """An index that is out of bounds stays as it is, for the launch's check to name."""
    if index.dtype.kind == "u":
        return index
    return index + length if -length <= index < 0 else index


@cube(launch=True)
def _take(out: Tensor[Any], x: Tensor[Any], indices: Array[Any]) -> None:
    outer, n, inner = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[outer, n, inner] = x[outer, _from_start(indices[n], x.shape[1]), inner]


@cube(launch=True)
def _take_last(out: Tensor[Any], x: Tensor[Any], indices: Array[Any]) -> None:
    outer, n = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[outer, n] = x[outer, _from_start(indices[n], x.shape[1])]


@library_function
def take(x: Any, indices: Any, axis: int | None = None, *, out: Any = None) -> Tensor[Any]:
    """The items at `indices` along an axis, or of `x` seen flat. Negative ones count from the end.

    An index out of bounds is an `IndexError` at the next wait for the device.
    """
    call = Call("take", out, x=x, indices=indices)
    x, indices = call.inputs
    call.require("x", x.dtype, FACTORS | COMPLEX)
    indices = call.integers("indices", indices)
    if axis is None or not x.ndim:
        x = reshaped(contiguous(x), (x.size,))
    axis = call.axis(0 if axis is None else axis, x.ndim)
    result = call.result((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if result.size and not x.size:
        raise call.refuse(f"axis {axis} of {x.shape} has no items to take", ArgumentIndexError)
    if result.size:
        x, indices = around(x, axis), contiguous(indices)
        shape = (len(x), indices.size, *x.shape[2:])
        kernel = _take if x.ndim == 3 else _take_last
        launch(kernel.forall(shape[::-1]), reshaped(result, shape), x, indices)
    return call.finish()


@cube
def _is_nonzero(values: Any) -> Any:
    """Floats are tested by their bits, since a device may take subnormal numbers for zero."""
    if np.dtype(values.dtype) not in FLOATS:
        return values != 0
    size = values.dtype.itemsize
    return bitcast(np.dtype(f"u{size}"), values) & (1 << 8 * size - 1) - 1 != 0


class _Marks(NamedTuple):
    words: Array[u32]  # one for each 32 items, with a bit for each that is not zero
    ends: Array[i32]  # how many bits of its tile are set, up to the end of each word
    totals: Array[i64]  # how many are set before each tile, and then in all


@tile.kernel(launch_unchecked=True)
def _mark(marks: _Marks, x: Tensor[Any], height: Comptime[int]) -> None:
    """It leaves each tile's own count in `totals`."""
    number = tile.index(0)
    bits = _is_nonzero(tile.load(x, number, 32 * height)).reshape(height, 32)
    words = tile.reduce(bits.astype(u32) << tile.arange(32, u32), 1, operator.or_, 0)
    counts = count_ones(words).astype(i32)
    tile.store(marks.words, number, words)
    tile.store(marks.ends, number, tile.cumsum(counts).astype(i32))
    marks.totals[number + 1] = counts.sum()
    if number == 0:
        marks.totals[0] = 0


@cube(launch_unchecked=True, optimize=False)
def _list_by_bits(out: Array[i64], marks: _Marks, height: Comptime[int]) -> None:
    """A cube takes a tile, and neighbouring units take neighbouring bits."""
    (own, bit), rest = divmod(i32(UNIT_POS), 32), out[marks.totals[CUBE_POS] :]
    numbers = [CUBE_POS * height + own + n for n in range(0, height, CUBE_DIM // 32)]
    found = [(marks.words[n] >> u32(bit), marks.ends[n]) for n in numbers]
    for n, (from_here, end) in zip(numbers, found, strict=True):
        if from_here & 1:
            rest[end - i32(count_ones(from_here))] = 32 * n + bit


@cube(launch_unchecked=True)
def _list_by_words(out: Array[i64], marks: _Marks, height: Comptime[int]) -> None:
    """For the CPU, where a store under a mask costs as much as one that is made."""
    word = marks.words[ABSOLUTE_POS]
    end = marks.totals[ABSOLUTE_POS // height] + marks.ends[ABSOLUTE_POS]
    for at in range(end - count_ones(word), end):
        out[at] = 32 * ABSOLUTE_POS + trailing_zeros(word)
        word &= word - 1


@library_function
def _marks_of(x: Tensor[Any]) -> tuple[Any, ...]:
    client, height = x.client, tile_items(x.client) // 32
    tiles = ceil_div(x.size, 32 * height)
    words, ends = (scratch(client, tiles * height, dtype) for dtype in (u32, i32))
    totals = scratch(client, tiles + 1, i64)
    marks = _Marks._make([words, ends, totals])
    launch(_mark.configure(tiles, checked=False), marks, reshaped(contiguous(x), (x.size,)), height)
    scan_lines(*[reshaped(totals, (1, tiles + 1))] * 2)
    return marks


@library_function
def flatnonzero(x: Any, *, out: Any = None) -> Tensor[Any]:
    """The places of the items that are not zero, in `x` seen flat. It waits to learn how many."""
    call = Call("flatnonzero", out, x=x)
    (x,) = call.inputs
    call.require("x", x.dtype)
    unrepeatable()
    if not x.size:
        call.result((0,), _INDEX)
        return call.finish()
    words, _, totals = marks = _marks_of(x)
    client, tiles = x.client, len(totals) - 1
    if is_cpu(client):
        start = _list_by_words.forall(len(words), checked=False)
    else:
        start = unchecked(_list_by_bits, tiles, 256)
    if (result := call.result((totals[-1].item(),), _INDEX)).size:
        launch(start, result, _Marks(*marks), len(words) // tiles)
    return call.finish()


@tile.kernel
def _greatest_of_chunks(out: Tensor[Any], x: Tensor[Any], shape: Comptime[tuple[int, int]]) -> None:
    row, group = divmod(tile.index(0), tile.num_tiles(out, 1, shape[0]))
    size = math.prod(shape)
    keys = key_of(tile.load(x[row], group, size))
    keys = tile.where(tile.arange(size, i32) < i32(min(x.shape[1] - group * size, size)), keys, 0)
    tile.store(out[row], group, keys.reshape(shape).max(1).astype(out.dtype))


@cube(launch_unchecked=True)
def _keys_of_chunks(out: Tensor[Any], x: Tensor[Any], chunks: Tensor[i64]) -> None:
    """Past the end of a row the keys are 0. No key is less, and ties go to the earlier."""
    row, n, within = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    at = chunks[row, n] * out.shape[2] + within
    out[row, n, within] = key_of(x[row, at]) if at < x.shape[1] else 0


@cube(launch_unchecked=True)
def _places_in_rows(out: Tensor[i64], found: Tensor[i64], chunks: Tensor[i64], width: int) -> None:
    row, n = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    chunk, within = divmod(found[row, n], width)
    out[row, n] = chunks[row, chunk] * width + within


@cube(launch_unchecked=True)
def _fetch(values: Tensor[Any], places: Tensor[i64], x: Tensor[Any], found: Tensor[i64]) -> None:
    """The results are (outer, k, inner). `x` and `found` have a row for each outer and inner."""
    row, n = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    outer, inner = divmod(row, values.shape[2])
    values[outer, n, inner], places[outer, n, inner] = x[row, found[row, n]], found[row, n]


def _greatest_places(x: Tensor[Any], k: int) -> Tensor[Any]:
    """The places of the `k` greatest items in each row, in order.

    Cut a row into chunks: those items lie in the `k` chunks whose greatest items are the greatest.
    So a long row is read once, and leaves two problems of about `sqrt(length * k)` items.
    """
    client, (rows, length) = x.client, x.shape
    width = min(rounded_up(math.isqrt(length // k) // 2 + 1), 1024)
    if width < 4 or length <= (64 if is_cpu(client) else _SORTED_WHOLE):
        return view(argsort(x, descending=True), (rows, k), (length, 1))
    count, key_type = ceil_div(length, width), np.dtype(f"u{x.dtype.itemsize}")
    tops, keys = (scratch(client, shape, key_type) for shape in [(rows, count), (rows, k, width)])
    shape = max((256 if is_cpu(client) else 4096) // width, 1), width
    launch(launcher(_greatest_of_chunks, rows * ceil_div(count, shape[0])), tops, x, shape)
    chunks = sort(_greatest_places(tops, k))  # in order of place, so that ties stay in order
    launch(_keys_of_chunks.forall((width, k, rows), checked=False), keys, x, chunks)
    found = _greatest_places(reshaped(keys, (rows, k * width)), k)
    places = scratch(client, (rows, k), _INDEX)
    launch(_places_in_rows.forall((k, rows), checked=False), places, found, chunks, width)
    return places


@library_function
def topk(x: Any, k: int, axis: int = -1, *, out: Any = None) -> tuple[Tensor[Any], Tensor[Any]]:
    """The `k` greatest items along an axis, and their places. `out` is a pair too.

    The greatest comes first, NaN is greater than any number, and equal items keep their order.
    """
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise ArgumentTypeError("topk: out must be a pair: the values and the places")
    outs = out or (None, None)
    client = next((part.client for part in outs if isinstance(part, Tensor)), None)
    first = Call("topk", None, client, x=x)
    (x,) = first.inputs
    calls = [Call("topk", part, x=x) for part in outs]
    first.require("x", x.dtype)
    axis, k = first.axis(axis, x.ndim), first.integer("k", k)
    if k > x.shape[axis]:
        raise first.refuse(f"k is {k}, but axis {axis} of {x.shape} has fewer items")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values, places = (
        calls[0].result((*before, k, *after), x.dtype),
        calls[1].result((*before, k, *after), _INDEX),
    )
    if values.size:
        rows = as_lines(permuted(x, (*range(axis), *range(axis + 1, x.ndim), axis)), x.ndim - 1)
        shape = math.prod(before), k, math.prod(after)
        results = reshaped(values, shape), reshaped(places, shape)
        launch(
            _fetch.forall((k, len(rows)), checked=False), *results, rows, _greatest_places(rows, k)
        )
    first.wait_if_needed()
    return calls[0].finish(), calls[1].finish()
