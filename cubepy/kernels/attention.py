"""FlashAttention: one pass over the keys with an online softmax, so scores never reach memory."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cubepy import Client, Comptime, F, Tensor, cube, exp2, tile
from cubepy.errors import ArgumentTypeError
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.kernels.calls import FLOATS, Call, DType, is_aligned, name_of, working_type
from cubepy.kernels.lines import Shape
from cubepy.kernels.plans import assign, launch, library_function
from cubepy.kernels.warpgroup_tilings import has_warpgroups, suits_tma
from cubepy.support.arithmetic import ceil_div, round_up

_WIDEST = 256  # a tile's width, for 16-bit items
_BLOCKS_IN_A_SUM = 128  # of keys; where there are many, the sum so far is then set aside
_MOST_SCALE = 1e37  # between this and its inverse, the kernel's scales are normal f32 numbers


class _Sizes(NamedTuple):
    rows: int  # queries for an instance
    step: int  # keys at a time
    width: int
    value_width: int
    in_pieces: bool  # a query is wider than `width`, so its scores are summed over several tiles
    causal: bool
    sign: int  # of the scale
    is_long: bool  # there are too many keys for one running sum to be accurate


@cube
def _block(tensor: Any, head: Any, index: Any, rows: int, width: int) -> Any:
    return tile.load(tensor, (*head, *index), (1, 1, rows, width)).reshape(rows, width)


@cube
def _scores(q: Any, queries: Any, k: Any, head: Any, row: int, block: int, sizes: Any) -> Any:
    scores = tile.zeros((sizes.rows, sizes.step), working_type(q.dtype))
    scores = tile.mma(queries, _block(k, head, (block, 0), sizes.step, sizes.width).T, scores)
    if sizes.in_pieces:
        for piece in range(1, tile.num_tiles(q, 3, sizes.width)):
            more = _block(q, head, (row, piece), sizes.rows, sizes.width)
            keys = _block(k, head, (block, piece), sizes.step, sizes.width)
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
    row_max = tile.maximum(row_max, scores.max(axis=1, keepdims=True))
    scale = tile.where(abs(row_max) * scales[0] < 1 / limits.eps, *scales)
    new_offset = tile.maximum(row_max * scale, limits.min)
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
    how: Comptime[tuple[Any, ...]],
) -> None:
    """One instance for each block of queries. Both orders are reversed.

    The last queries see the most keys under a causal mask, so they start first. The last block of
    keys is the one that needs a mask, so it is taken before the loop.
    """
    sizes, dtype, scales = _Sizes(*how), working_type(q.dtype), (scale, power_of_two)
    rows, step, width, value_width, _, causal, *_ = sizes
    row, head = tile.count(0) - 1 - tile.index(0), (tile.index(2), tile.index(1))
    queries, seen = _block(q, head, (row, 0), rows, width), k.shape[2]
    limits: Any = seen
    if causal:
        limits = tile.minimum(row * rows + tile.arange(rows)[:, None] + 1, seen)
        seen = min((row + 1) * rows, seen)
    last = (seen - 1) // step
    lowest = tile.full((rows, 1), -math.inf, dtype)
    state = lowest, lowest, tile.zeros((rows, 1), dtype)
    scores = _scores(q, queries, k, head, row, last, sizes)
    weights, _, state = _softmax_step(scores, scales, limits - last * step, state)
    weights, acc = weights.astype(F), tile.zeros((rows, value_width), dtype)
    earlier = acc
    # The softmax of one block runs beside the product of the block before with its values.
    for n in range(last):
        block = last - n - 1
        scores = _scores(q, queries, k, head, row, block, sizes)
        acc = tile.mma(weights, _block(v, head, (block + 1, 0), step, value_width), acc)
        visible = limits - block * step if causal and step % rows else None
        next_weights, rescale, state = _softmax_step(scores, scales, visible, state)
        acc, weights = acc * rescale, next_weights.astype(F)
        if sizes.is_long:
            earlier = earlier * rescale
            if n % _BLOCKS_IN_A_SUM == 0:
                earlier, acc = earlier + acc, tile.zeros(acc.shape, dtype)
    acc = tile.mma(weights, _block(v, head, (0, 0), step, value_width), acc)
    acc = acc + earlier if sizes.is_long else acc
    tile.store(out, (*head, row, 0), (acc * (1 / state[2])).astype(F))


@functools.lru_cache(1024)
def _launch(
    client: Client, dtype: DType, shape: Shape, value_width: int, uses_tma: bool
) -> tuple[Any, tuple[int, ...]]:
    """The launcher, and the first five fields of `_Sizes`."""
    batch, heads, length, width = shape
    widest = min(2 * _WIDEST // dtype.itemsize, _WIDEST) // (1 if uses_tma else 2)
    widths = [min(round_up(n, 16 if n <= 128 else 64), widest) for n in (width or 1, value_width)]
    if uses_tma:
        rows, step = warpgroup_tilings.attention_tiling(client, batch * heads, length, max(widths))
    else:
        rows, step = tilings.attention_tiling(client, dtype, max(widths))
    return _attention[ceil_div(length, rows), heads, batch], (rows, step, *widths, width > widest)


def _checked_scale(call: Call, given: Any) -> float:
    if (scale := call.number("scale", given)) and not 1 / _MOST_SCALE <= abs(scale) <= _MOST_SCALE:
        raise call.refuse(
            f"scale must be 0, or have a size from {1 / _MOST_SCALE:g} to {_MOST_SCALE:g}, "
            f"unlike {scale:g}"
        )
    return scale


@library_function
def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None
) -> Tensor[Any]:
    """`softmax(q @ k.mT * scale) @ v`, for tensors of (batch, heads, length, width).

    `scale` is `1 / sqrt(width)` unless given. With `causal`, query `i` sees the keys up to `i`.
    """
    call = Call("attention", out, q=q, k=k, v=v)
    q, k, v = call.inputs
    call.require("q", q.dtype, FLOATS)
    if not q.dtype == k.dtype == v.dtype:
        types = ", ".join(name_of(x.dtype) for x in (q, k, v))
        raise call.refuse(f"q, k and v must have one type, not {types}", ArgumentTypeError)
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])
    ):
        raise call.refuse(
            "q, k and v must have the shapes (batch, heads, m, d), (batch, heads, n, d) and "
            f"(batch, heads, n, e), not {q.shape}, {k.shape} and {v.shape}"
        )
    causal = call.flag("causal", causal)
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else _checked_scale(call, scale)
    result, value_width = call.result((*q.shape[:3], v.shape[3]), q.dtype), v.shape[3]
    if not (result.size and v.size):
        assign(result, False)
        return call.finish()
    uses_tma = has_warpgroups(call.client, q.dtype) and all(
        is_aligned(x) and suits_tma(x.strides, x.dtype.itemsize, -1) for x in (q, k, v)
    )
    start, sizes = _launch(call.client, q.dtype, q.shape, value_width, uses_tma)
    size, sign = abs(scale) * math.log2(math.e) or 1.0, -1 if scale < 0 else int(scale != 0)
    # Tensor cores round their sum once for 16 keys, and have no registers for a second sum.
    is_long = k.shape[2] > tilings.longest_sum(q.dtype)
    is_long = is_long and not tilings.on_tensor_cores(call.client, q.dtype, False)
    arguments = size, 2 * 2.0 ** (math.frexp(size)[1] - 1), (*sizes, causal, sign, is_long)
    if value_width <= (most := sizes[3]):
        launch(start, result, q, k, v, *arguments)
    else:
        for first in range(0, value_width, most):
            launch(
                start,
                result[..., first : first + most],
                q,
                k,
                v[..., first : first + most],
                *arguments,
            )
    return call.finish()
