"""Attention for many queries that each see a run of keys from the first: training and prefill.

It is FlashAttention: one pass over the keys with an online softmax, so scores never reach memory.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Comptime, F, Tensor, cube, exp2, fmax, tile
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import is_aligned, working_type
from cubepy.kernels.lines import launcher
from cubepy.kernels.plans import launch
from cubepy.kernels.warpgroup_tilings import has_warpgroups, suits_tma
from cubepy.support.arithmetic import ceil_div, round_up

_WIDEST = 256  # a tile's width, for 16-bit items
_BLOCKS_IN_A_SUM = 128  # of keys; where there are many, the sum so far is then set aside


class _Sizes(NamedTuple):
    rows: int  # queries for an instance
    step: int  # keys at a time
    width: int
    value_width: int
    in_pieces: bool  # a query is wider than `width`, so its scores are summed over several tiles
    causal: bool
    masks_all: bool  # the causal mask may cut through more than the last block of keys
    sign: int  # of the scale
    is_long: bool  # there are too many keys for one running sum to be accurate


@cube
def _block(tensor: Any, head: Any, index: Any, rows: int, width: int) -> Any:
    return tile.load(tensor, (*head, *index), (1, 1, rows, width)).reshape(rows, width)


@cube
def _scores(q: Any, queries: Any, k: Any, heads: Any, row: int, block: int, sizes: Any) -> Any:
    head, key_head = heads
    scores = tile.zeros((sizes.rows, sizes.step), working_type(q.dtype))
    scores = tile.mma(queries, _block(k, key_head, (block, 0), sizes.step, sizes.width).T, scores)
    if sizes.in_pieces:
        for piece in range(1, tile.num_tiles(q, 3, sizes.width)):
            more = _block(q, head, (row, piece), sizes.rows, sizes.width)
            keys = _block(k, key_head, (block, piece), sizes.step, sizes.width)
            scores = tile.mma(more, keys.T, scores)
    return scores if sizes.sign == 1 else scores * sizes.sign


@cube
def _softmax_step(scores: Any, scales: Any, visible: Any, state: Any) -> Any:
    """One step of the online softmax: the weights, a factor for earlier sums, and the new state.

    The state is each row's greatest score, that score scaled, and the sum of the weights.
    `scores * scale - new_offset` is one `fma`, so the offset's rounding error stays in the
    exponent. For huge scores that error could overflow `exp2`, so they are scaled by a power of
    two, which is exact. Such scores are too coarse for the scale to change which keys count.
    """
    (row_max, offset, total), limits = state, np.finfo(scores.dtype)
    if visible is not None:
        scores = tile.where(tile.arange(scores.shape[1]) < visible, scores, -math.inf)
    # A NaN reaches the result through its weight, so the cheaper maximum that skips it will do.
    row_max = fmax(row_max, tile.reduce(scores, 1, fmax, -math.inf, keepdims=True))
    scale = tile.where(abs(row_max) * scales[0] < 1 / limits.eps, *scales)
    new_offset = fmax(row_max * scale, limits.min)
    weights, rescale = exp2(scores * scale - new_offset), exp2(offset - new_offset)
    return (
        weights,
        rescale,
        (row_max, new_offset, total * rescale + weights.sum(axis=1, keepdims=True)),
    )


@tile.kernel(fast_math=True)
def _attention(
    out: Tensor[F],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    scale: float,
    power_of_two: float,
    offset: int,
    group: int,
    how: Comptime[tuple[Any, ...]],
) -> None:
    """One instance for each block of queries. Both orders are reversed.

    The last queries see the most keys under a causal mask, so they start first. The last block of
    keys is the one that needs a mask, so it is taken before the loop.
    """
    sizes, dtype, scales = _Sizes(*how), working_type(q.dtype), (scale, power_of_two)
    rows, step, width, value_width, _, causal, *_ = sizes
    row, head = tile.count(0) - 1 - tile.index(0), (tile.index(2), tile.index(1))
    key_head = head[0], head[1] // group
    queries, seen = _block(q, head, (row, 0), rows, width), k.shape[2]
    limits: Any = seen
    if causal:
        limits = tile.minimum(row * rows + tile.arange(rows)[:, None] + 1 + offset, seen)
        seen = min((row + 1) * rows + offset, seen)
    last = (seen - 1) // step
    lowest = tile.full((rows, 1), -math.inf, dtype)
    state = lowest, lowest, tile.zeros((rows, 1), dtype)
    scores = _scores(q, queries, k, (head, key_head), row, last, sizes)
    weights, _, state = _softmax_step(scores, scales, limits - last * step, state)
    weights, acc = weights.astype(F), tile.zeros((rows, value_width), dtype)
    earlier = acc
    # The softmax of one block runs beside the product of the block before with its values.
    for n in range(last):
        block = last - n - 1
        scores = _scores(q, queries, k, (head, key_head), row, block, sizes)
        acc = tile.mma(weights, _block(v, key_head, (block + 1, 0), step, value_width), acc)
        visible = limits - block * step if sizes.masks_all else None
        next_weights, rescale, state = _softmax_step(scores, scales, visible, state)
        acc, weights = acc * rescale, next_weights.astype(F)
        if sizes.is_long:
            earlier = earlier * rescale
            if n % _BLOCKS_IN_A_SUM == 0:
                earlier, acc = earlier + acc, tile.zeros(acc.shape, dtype)
    acc = tile.mma(weights, _block(v, key_head, (0, 0), step, value_width), acc)
    acc = acc + earlier if sizes.is_long else acc
    tile.store(out, (*head, row, 0), (acc * (1 / state[2])).astype(F))


def uses_tma(*tensors: Tensor[Any]) -> bool:
    return has_warpgroups(tensors[0].client, tensors[0].dtype) and all(
        is_aligned(x) and suits_tma(x.strides, x.dtype.itemsize, -1) for x in tensors
    )


def tile_widths(q: Tensor[Any], v: Tensor[Any], with_tma: bool) -> list[int]:
    """The widths of a tile of queries and of one of values. Wider ones are taken in pieces."""
    widest = min(2 * _WIDEST // q.dtype.itemsize, _WIDEST) // (1 if with_tma else 2)
    return [min(round_up(n, 16 if n <= 128 else 64), widest) for n in (q.shape[3] or 1, v.shape[3])]


def attend_densely(
    out: Tensor[Any],
    q: Tensor[Any],
    k: Tensor[Any],
    v: Tensor[Any],
    scale: float,
    offset: int | None,
) -> None:
    """Query `i` sees the keys up to `i + offset`, which is 0 or more; or all, if that is None."""
    client, (batch, heads, length, _) = q.client, q.shape
    widths = tile_widths(q, v, with_tma := uses_tma(q, k, v))
    if with_tma:
        rows, step = warpgroup_tilings.attention_tiling(client, batch * heads, length, max(widths))
    else:
        causal = offset is not None
        rows, step = tilings.attention_tiling(client, q.dtype, max(widths), length, causal)
    size, sign = abs(scale) * math.log2(math.e) or 1.0, -1 if scale < 0 else int(scale != 0)
    # Tensor cores round their sum once for 16 keys, and have no registers for a second sum.
    is_long = k.shape[2] > tilings.longest_sum(q.dtype)
    is_long = is_long and not tilings.on_tensor_cores(client, q.dtype, False)
    masks_all = offset is not None and bool(step % rows or offset % rows)
    how = rows, step, *widths, q.shape[3] > widths[0], offset is not None, masks_all, sign, is_long
    scales = size, 2 * 2.0 ** (math.frexp(size)[1] - 1)
    start = launcher(_attention, (ceil_div(length, rows), heads, batch))
    for piece, values in value_pieces(out, v, widths[1]):
        launch(start, piece, q, k, values, *scales, offset or 0, heads // k.shape[1], how)


def value_pieces(out: Tensor[Any], v: Tensor[Any], width: int) -> list[tuple[Any, Any]]:
    if v.shape[-1] <= width:
        return [(out, v)]
    return [(out[..., n : n + width], v[..., n : n + width]) for n in range(0, v.shape[-1], width)]
