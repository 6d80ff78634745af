"""Attention in one pass over the keys, with a running softmax. The scores never reach memory."""

from __future__ import annotations

import math
from typing import Any

from cubepy import Comptime, F, Tensor, cube, exp2, f32, f64, tile
from cubepy.kernels.calls import FLOATS, Call, name_of
from cubepy.kernels.tilings import attention_tiling


@cube
def _attend(state, queries, k, v, where, block, scale, limits):
    """Takes in one block of keys. Each query sees those before its limit, or all of them."""
    peak, total, acc = state
    step, masked = where[2], limits is not None
    keys = tile.load(k, (*where[:2], block, 0), (1, 1, step, queries.shape[1]))
    scores = tile.mma(queries, keys.reshape(step, -1).T, tile.zeros((1, 1), acc.dtype)) * scale
    if masked:
        scores = tile.where(block * step + tile.arange(step) < limits, scores, -math.inf)
    higher = tile.maximum(peak, scores.max(axis=1, keepdims=True))
    weights, fade = exp2(scores - higher), exp2(peak - higher)
    values = tile.load(v, (*where[:2], block, 0), (1, 1, step, acc.shape[1]))
    acc = tile.mma(weights.astype(v.dtype), values.reshape(step, -1), acc * fade)
    return higher, total * fade + weights.sum(axis=1, keepdims=True), acc


@tile.kernel(fast_math=True)
def _attention(
    out: Tensor[F],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    scale: float,
    causal: Comptime[bool],
    sizes: Comptime[tuple[int, int, int, int]],
):
    rows, step, width, value_width = sizes
    wide = f64 if q.dtype is f64 else f32
    row, head, batch = tile.count(0) - 1 - tile.index(0), tile.index(1), tile.index(2)
    queries = tile.load(q, (batch, head, row, 0), (1, 1, rows, width)).reshape(rows, width)
    state = (
        tile.full((rows, 1), -math.inf, wide),
        tile.zeros((rows, 1), wide),
        tile.zeros((rows, value_width), wide),
    )
    limits = seen_by_all = seen = k.shape[2]
    if causal:
        limits = tile.minimum(row * rows + tile.arange(rows)[:, None] + 1, seen)
        seen_by_all, seen = min(row * rows + 1, seen), min((row + 1) * rows, seen)
    for block in range(seen_by_all // step):
        state = _attend(state, queries, k, v, (batch, head, step), block, scale, None)
    for block in range(seen_by_all // step, (seen + step - 1) // step):
        state = _attend(state, queries, k, v, (batch, head, step), block, scale, limits)
    _, total, acc = state
    tile.store(out, (batch, head, row, 0), (acc / total).astype(out.dtype))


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
        raise call.refuse(f"q, k and v must have one type, not {types}")
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])
    ):
        raise call.refuse(f"shapes {q.shape}, {k.shape} and {v.shape} do not match")
    batch, heads, length, width = q.shape
    result = call.result((batch, heads, length, v.shape[3]), q.dtype)
    if result.size:
        rows, step = attention_tiling(call.client, q.dtype, length, max(width, v.shape[3]))
        scale = (max(width, 1) ** -0.5 if scale is None else scale) * math.log2(math.e)
        sizes = rows, step, max(width, 1), v.shape[3]
        _attention[-(-length // rows), heads, batch](result, q, k, v, scale, bool(causal), sizes)
    return call.finish()
