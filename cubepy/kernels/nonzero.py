"""`flatnonzero`, by stream compaction.

One launch marks the items that are not zero, with a bit each, and counts them for each tile. A scan
of the counts says where each tile's places go, and a last launch lists them.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from cubepy import (
    ABSOLUTE_POS,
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
from cubepy.kernels.calls import FLOATS, INDEX, Call, is_cpu, reshaped
from cubepy.kernels.lines import tile_items, unchecked
from cubepy.kernels.plans import launch, library_function, scratch, unrepeatable
from cubepy.kernels.scans import scan_lines
from cubepy.kernels.transposition import contiguous
from cubepy.support.arithmetic import ceil_div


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
        call.result((0,), INDEX)
        return call.finish()
    words, _, totals = marks = _marks_of(x)
    client, tiles = x.client, len(totals) - 1
    if is_cpu(client):
        start = _list_by_words.forall(len(words), checked=False)
    else:
        start = unchecked(_list_by_bits, tiles, 256)
    if (result := call.result((totals[-1].item(),), INDEX)).size:
        launch(start, result, _Marks(*marks), len(words) // tiles)
    return call.finish()
