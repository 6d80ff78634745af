"""Attention in one pass over the keys, with a running softmax. The scores never reach memory."""

from __future__ import annotations

import math
from typing import Any

from cubepy import Comptime, F, Tensor, cube, exp2, f32, f64, tile
from cubepy.kernels.calls import FLOATS, Call, name_of
from cubepy.kernels.tilings import attention_tiling


@cube
def _block(tensor, head, number, rows, width):
    return tile.load(tensor, (*head, number, 0), (1, 1, rows, width)).reshape(rows, width)


@cube
def _softmax_step(scores, scale, peak, total):
    """The weights of some more keys; what the earlier ones fade by; the new peak and total."""
    higher = tile.maximum(peak, scores.max(axis=1, keepdims=True) * scale)
    weights, fade = exp2(scores * scale - higher), exp2(peak - higher)
    return weights, fade, higher, total * fade + weights.sum(axis=1, keepdims=True)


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
    row, head = tile.count(0) - 1 - tile.index(0), (tile.index(2), tile.index(1))
    queries, zero = _block(q, head, row, rows, width), tile.zeros((1, 1), wide)
    limits = seen = k.shape[2]
    if causal:
        limits = tile.minimum(row * rows + tile.arange(rows)[:, None] + 1, seen)
        seen = min((row + 1) * rows, seen)
    last = (seen - 1) // step
    scores = tile.mma(queries, _block(k, head, last, step, width).T, zero)
    scores = tile.where(tile.arange(step) < limits - last * step, scores, -math.inf)
    weights, _, peak, total = _softmax_step(scores, scale, wide(-math.inf), wide(0))
    weights, acc = weights.astype(v.dtype), tile.zeros((rows, value_width), wide)
    # One block's softmax runs beside the product of the block before with its values.
    for n in range(last):
        scores = tile.mma(queries, _block(k, head, last - n - 1, step, width).T, zero)
        acc = tile.mma(weights, _block(v, head, last - n, step, value_width), acc)
        fresh, fade, peak, total = _softmax_step(scores, scale, peak, total)
        acc, weights = acc * fade, fresh.astype(v.dtype)
    acc = tile.mma(weights, _block(v, head, 0, step, value_width), acc)
    tile.store(out, (*head, row, 0), (acc * (1 / total)).astype(out.dtype))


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
