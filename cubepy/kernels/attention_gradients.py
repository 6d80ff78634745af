"""Attention's backward pass, in two launches that keep the scores on the chip.

With weights `p = softmax(scores)`, the scores' gradient is `p * (d_out @ v.T - delta)`, where
`delta` is each row's `sum(d_out * out)`. The first kernel takes a block of queries through the
keys, with an online softmax, and so finds each row's normaliser along with `dq`. The second takes a
block of keys through the queries, for `dk` and `dv`. Both compute the scores, and neither needs an
atomic.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Comptime, F, Tensor, cube, exp, exp2, i32, log, log2, tile, unroll
from cubepy.kernels import tilings
from cubepy.kernels.attention import checked_scale, checked_visibility
from cubepy.kernels.calls import Call, runs_shaders, working_type
from cubepy.kernels.dense_attention import uses_tma
from cubepy.kernels.lines import launcher
from cubepy.kernels.plans import launch, library_function, scratch, zeroed
from cubepy.kernels.transposition import contiguous
from cubepy.kernels.visibility import Visibility, keys_seen, length_of, with_mask
from cubepy.support.arithmetic import ceil_div, round_up

_WIDEST = 128
_ON_WARPGROUPS = (128, 128), (128, 64)  # the rows and the step of each kernel


class _Sizes(NamedTuple):
    rows: int  # queries, or keys, for an instance
    step: int  # of the others at a time
    width: int
    value_width: int
    hides_keys: bool  # some key of some block is not seen, by its place


@cube
def _keys_and_values(k: Any, v: Any, visible: Any, item: int, head: int, length: int) -> Any:
    if visible.lengths is None:
        return k[item, head], v[item, head]
    return k[item, head, :length], v[item, head, :length]


@cube
def _base(visible: Any) -> tuple[Any, Any, float]:
    """An exponential, its logarithm, and the factor that takes a natural exponent to its base.

    Base 2 saves a multiplication for each score, but a mask's floats could overflow in it.
    """
    if visible.mask is not None:
        return exp, log, 1.0
    return exp2, log2, math.log2(math.e)


@cube
def _hidden(scores: Any, visible: Any, query: int, key: int, length: int) -> Any:
    """The scores of a block of queries and one of keys, with -inf where a key is not seen."""
    (queries, keys), (low, high) = scores.shape, keys_seen(visible, query, length)

    def in_block(place: int) -> Any:
        return i32(min(max(place - key, -queries), keys))

    if high < key + keys or (visible.window is not None and low + queries > key):
        place = tile.arange(keys, i32)
        later = tile.arange(queries, i32)[:, None] if visible.causal else 0
        is_seen = place < np.minimum(in_block(high) + later, in_block(length))
        if visible.window is not None:
            is_seen = is_seen & (in_block(low) + later <= place)
        scores = tile.where(is_seen, scores, -math.inf)
    return scores


@tile.kernel(fast_math=True)
def _query_gradients(
    dq: Tensor[F],
    statistics: Tensor[Any],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    out: Tensor[F],
    d_out: Tensor[F],
    visible: Visibility,
    scale: float,
    sizes: Comptime[_Sizes],
) -> None:
    """`statistics` gets the log of each query's normaliser, in two terms, and its delta."""
    (rows, step, width, value_width, _), dtype = sizes, working_type(q.dtype)
    row, head, item = tile.count(0) - 1 - tile.index(0), tile.index(1), tile.index(2)
    length, (power, logarithm, factor) = length_of(visible, item, k.shape[2]), _base(visible)
    keys, values = _keys_and_values(k, v, visible, item, head // (q.shape[1] // k.shape[1]), length)
    queries = tile.load(q[item, head], (row, 0), (rows, width))
    seeds = tile.load(d_out[item, head], (row, 0), (rows, value_width))
    delta = tile.load(out[item, head], (row, 0), seeds.shape).astype(dtype) * seeds.astype(dtype)
    delta = delta.sum(axis=1, keepdims=True)
    start = max(keys_seen(visible, row * rows, length)[0], 0)
    end = keys_seen(visible, min((row + 1) * rows, visible.queries) - 1, length)[1]
    peak, total = tile.full((rows, 1), -math.inf, dtype), tile.zeros((rows, 1), dtype)
    acc, zeros = tile.zeros((rows, width), dtype), tile.zeros((rows, step), dtype)
    for block in range(start // step, (end + step - 1) // step):
        some_keys = tile.load(keys, (block, 0), (step, width))
        scores = tile.mma(queries, some_keys.T, zeros)
        d_weights = tile.mma(seeds, tile.load(values, (block, 0), (step, value_width)).T, zeros)
        scores *= scale * factor
        if visible.mask is not None:
            scores = with_mask(
                scores, tile.load(visible.mask[item, head], (row, block), scores.shape)
            )
        if sizes.hides_keys:
            scores = _hidden(scores, visible, row * rows, block * step, length)
        higher = tile.maximum(peak, scores.max(axis=1, keepdims=True))
        shift = tile.where(higher == -math.inf, 0, higher)
        weights, rescale = power(scores - shift), power(peak - shift)
        peak, total = higher, total * rescale + weights.sum(axis=1, keepdims=True)
        acc = tile.mma((weights * (d_weights - delta)).astype(F), some_keys, acc * rescale)
    is_empty = total == 0
    # A mask may add numbers so large that the logarithm would be lost in their sum.
    peak = peak + logarithm(total) if visible.mask is None else peak
    tile.store(dq[item, head], (row, 0), (acc * tile.where(is_empty, 0, scale / total)).astype(F))
    for n, numbers in enumerate(
        [tile.where(is_empty, 0, peak), tile.where(is_empty, 0, logarithm(total)), delta]
    ):
        tile.store(statistics[n, item, head], row, numbers.reshape(rows))


@cube
def _queries_that_see(visible: Any, first: int, last: int, length: int) -> tuple[int, int]:
    """The start and the end of those that may see any of the keys from `first` to `last`."""
    start, end = 0, visible.queries
    if visible.causal:
        offset = length - visible.queries if visible.causal == "end" else 0
        start = max(first - offset, 0)
        if visible.window is not None:
            end = min(last - offset + visible.window, end)
    return start, end if first < length else 0


@tile.kernel(fast_math=True)
def _key_gradients(
    dk: Tensor[F],
    dv: Tensor[F],
    statistics: Tensor[Any],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    d_out: Tensor[F],
    visible: Visibility,
    scale: float,
    sizes: Comptime[_Sizes],
) -> None:
    """Its scores are transposed, with a row for each key. Queries past the end have zero seeds."""
    (rows, step, width, value_width, _), dtype = sizes, working_type(q.dtype)
    row, key_head, item = tile.index(0), tile.index(1), tile.index(2)
    group = q.shape[1] // k.shape[1]
    length, (power, _, factor) = length_of(visible, item, k.shape[2]), _base(visible)
    keys, values = _keys_and_values(k, v, visible, item, key_head, length)
    keys = tile.load(keys, (row, 0), (rows, width))
    values = tile.load(values, (row, 0), (rows, value_width))
    start, end = _queries_that_see(visible, row * rows, (row + 1) * rows - 1, length)
    first, zeros = start // step, tile.zeros((rows, step), dtype)
    d_keys, d_values = tile.zeros(keys.shape, dtype), tile.zeros(values.shape, dtype)
    for head in range(key_head * group, (key_head + 1) * group):
        for block in range(first, (end + step - 1) // step):
            queries = tile.load(q[item, head], (block, 0), (step, width))
            seeds = tile.load(d_out[item, head], (block, 0), (step, value_width))
            scores, d_weights = tile.mma(keys, queries.T, zeros), tile.mma(values, seeds.T, zeros)
            scores *= scale * factor
            if visible.mask is not None:
                mask = tile.load(visible.mask[item, head], (block, row), (step, rows))
                scores = with_mask(scores, mask.T)
            if sizes.hides_keys:
                scores = _hidden(scores.T, visible, block * step, row * rows, length).T
            for n in unroll(range(1 + (visible.mask is not None))):
                scores = scores - tile.load(statistics[n, item, head], block, step)
            weights = power(scores)
            d_values = tile.mma(weights.astype(F), seeds, d_values)
            delta = tile.load(statistics[2, item, head], block, step)
            d_keys = tile.mma((weights * (d_weights - delta)).astype(F), queries, d_keys)
    tile.store(dk[item, key_head], (row, 0), (d_keys * scale).astype(F))
    tile.store(dv[item, key_head], (row, 0), d_values.astype(F))


def is_fused(q: Any, v: Any, pages: Any = None) -> bool:
    """Whether `attention_backward` takes these: not pages, nor heads that are wider than a tile."""
    return pages is None and max(q.shape[3], v.shape[3]) <= _WIDEST


@library_function
def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    result: Any,
    seed: Any,
    *,
    causal: Any = False,
    scale: float | None = None,
    mask: Any = None,
    lengths: Any = None,
    window: int | None = None,
) -> tuple[Tensor[Any], ...]:
    """The gradients of `q`, `k` and `v`, from what `attention` gave and its gradient, `seed`."""
    given = {"mask": mask, "lengths": lengths, "pages": None, "result": result, "seed": seed}
    call = Call("attention", None, q=q, k=k, v=v, **given)
    visible, scale = checked_visibility(call, causal, window), checked_scale(call, scale)
    (q, k, v, *_, result, seed), client = call.inputs, call.client
    if not (result.size and v.size):
        return tuple(zeroed(client, x.shape, x.dtype) for x in (q, k, v))
    (batch, heads, length, _), seed = q.shape, contiguous(seed)
    dq, dk, dv = (scratch(client, x.shape, x.dtype) for x in (q, k, v))
    statistics = scratch(client, (3, batch, heads, round_up(length, 4)), working_type(q.dtype))
    with_tma = uses_tma(q, k, v, seed)
    widths = [round_up(x.shape[3] or 1, 16) for x in (q, v)]
    rows, step = tilings.attention_tiling(client, q.dtype, 2 * max(widths))
    if runs_shaders(client) or q.dtype.itemsize > 4:  # shared memory may be as little as 16 KiB
        rows, step = (rows, step) if max(widths) * q.dtype.itemsize <= 128 else (16, 16)
    tiles = _ON_WARPGROUPS if with_tma else [(rows, step)] * 2
    hides = bool(visible.causal or k.shape[2] % tiles[0][1]) or visible.hides_more_than_causal
    first, second = (_Sizes(*shape, widths[0], widths[1], hides) for shape in tiles)
    start = launcher(_query_gradients, (ceil_div(length, first.rows), heads, batch))
    launch(start, dq, statistics, q, k, v, result, seed, visible, scale, first)
    start = launcher(_key_gradients, (ceil_div(k.shape[2], second.rows), k.shape[1], batch))
    launch(start, dk, dv, statistics, q, k, v, seed, visible, scale, second)
    call.wait_if_needed()
    return dq, dk, dv
