"""Triton's matmul and attention, as peers. Each function gives variants; the best counts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

Variants = list[Callable[[], object]]


@triton.jit
def _matmul(a, b, c, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    place, band = tl.program_id(0), 8 * (N // BN)
    rows = (place // band * 8 + place % 8) * BM + tl.arange(0, BM)[:, None]
    columns = place % band // 8 * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros([BM, BN], tl.float32)
    for start in range(0, N, BK):
        k = start + tl.arange(0, BK)
        acc = tl.dot(tl.load(a + rows * N + k[None, :]), tl.load(b + k[:, None] * N + columns), acc)
    tl.store(c + rows * N + columns, acc.to(tl.bfloat16))


@triton.jit
def _persistent_matmul(
    a, b, c, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    band = 8 * (N // BN)
    for place in tl.range(tl.program_id(0), N // BM * (N // BN), tl.num_programs(0), flatten=True):
        row, column = (place // band * 8 + place % 8) * BM, place % band // 8 * BN
        acc = tl.zeros([BM, BN], tl.float32)
        for k in range(0, N, BK):
            acc = tl.dot(a.load([row, k]), b.load([k, column]), acc)
        c.store([row, column], acc.to(tl.bfloat16))


def matmul(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Variants:
    """Of square matrices: with pointers, and persistent with tensor maps."""
    n, processors = len(a), torch.cuda.get_device_properties(a.device).multi_processor_count
    blocks = zip((a, b, c), ([128, 64], [64, 256], [128, 256]), strict=True)
    maps = [TensorDescriptor.from_tensor(*pair) for pair in blocks]
    starts = (_matmul[(n * n // 128 // 256,)], (a, b, c)), (_persistent_matmul[(processors,)], maps)
    return [
        functools.partial(start, *tensors, n, 128, 256, 64, num_warps=8, num_stages=3)
        for start, tensors in starts
    ]


@triton.jit
def _attend(state, queries, k, v, base, start, stop, scale, limits, BN: tl.constexpr):
    peak, total, acc = state
    for at in range(start, stop, BN):
        scores = tl.dot(queries, k.load([base + at, 0]).T)
        if limits is not None:
            scores = tl.where(at + tl.arange(0, BN)[None, :] <= limits, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        acc = tl.dot(weights.to(tl.bfloat16), v.load([base + at, 0]), acc * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
    return peak, total, acc


@triton.jit
def _attention(
    q, k, v, out, scale, length,
    CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    base, row = tl.program_id(1) * length, (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    queries = q.load([base + row, 0])
    peak, total = tl.full([BM], -float("inf"), tl.float32), tl.zeros([BM], tl.float32)
    state = peak, total, tl.zeros([BM, WIDTH], tl.float32)
    if CAUSAL:
        state = _attend(state, queries, k, v, base, 0, row, scale, None, BN)
        limits = row + tl.arange(0, BM)[:, None]
        state = _attend(state, queries, k, v, base, row, row + BM, scale, limits, BN)
    else:
        state = _attend(state, queries, k, v, base, 0, length, scale, None, BN)
    peak, total, acc = state
    out.store([base + row, 0], (acc / total[:, None]).to(tl.bfloat16))


def attention(tensors: list[torch.Tensor], causal: bool) -> Variants:
    """Of q, k, v and the result, whose length is a multiple of 128."""
    batch, heads, length, width = tensors[0].shape
    scale, variants = math.log2(math.e) / math.sqrt(width), []
    for rows, step, warps, stages in ((128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)):
        blocks = zip(tensors, (rows, step, step, rows), strict=True)
        maps = [TensorDescriptor.from_tensor(x.view(-1, width), [n, width]) for x, n in blocks]
        start, sizes = _attention[(length // rows, batch * heads)], (rows, step, width)
        options = {"num_warps": warps, "num_stages": stages}
        variants.append(functools.partial(start, *maps, scale, length, causal, *sizes, **options))
    return variants
