"""`topk`. A short row is sorted. In a long one, only the chunks with the greatest items are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Comptime,
    Tensor,
    cube,
    i32,
    i64,
    tile,
)
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import INDEX, Call, is_cpu, reshaped, view
from cubepy.kernels.lines import launcher
from cubepy.kernels.plans import launch, library_function, scratch
from cubepy.kernels.sorting import argsort, key_of, sort
from cubepy.kernels.transposition import as_lines, permuted
from cubepy.support.arithmetic import ceil_div, next_power_of_two

_SORTED_WHOLE = 4096  # on a GPU, one cube sorts a row of this length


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
    width = min(next_power_of_two(math.isqrt(length // k) // 2 + 1), 1024)
    if width < 4 or length <= (64 if is_cpu(client) else _SORTED_WHOLE):
        return view(argsort(x, descending=True), (rows, k), (length, 1))
    count, key_type = ceil_div(length, width), np.dtype(f"u{x.dtype.itemsize}")
    tops, keys = (scratch(client, shape, key_type) for shape in [(rows, count), (rows, k, width)])
    shape = max((256 if is_cpu(client) else 4096) // width, 1), width
    launch(launcher(_greatest_of_chunks, rows * ceil_div(count, shape[0])), tops, x, shape)
    chunks = sort(_greatest_places(tops, k))  # in order of place, so that ties stay in order
    launch(_keys_of_chunks.forall((width, k, rows), checked=False), keys, x, chunks)
    found = _greatest_places(reshaped(keys, (rows, k * width)), k)
    places = scratch(client, (rows, k), INDEX)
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
    call = Call("topk", None, client, x=x)
    (x,) = call.inputs
    of_values, of_places = (Call("topk", part, x=x) for part in outs)  # a `Call` has one `out`
    call.require("x", x.dtype)
    axis, k = call.axis(axis, x.ndim), call.integer("k", k)
    if k > x.shape[axis]:
        raise call.refuse(f"k is {k}, but axis {axis} of {x.shape} has fewer items")
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values = of_values.result((*before, k, *after), x.dtype)
    places = of_places.result(values.shape, INDEX)
    if values.size:
        rows = as_lines(permuted(x, (*range(axis), *range(axis + 1, x.ndim), axis)), x.ndim - 1)
        shape = math.prod(before), k, math.prod(after)
        results = reshaped(values, shape), reshaped(places, shape)
        launch(
            _fetch.forall((k, len(rows)), checked=False), *results, rows, _greatest_places(rows, k)
        )
    call.wait_if_needed()
    return of_values.finish(), of_places.finish()
