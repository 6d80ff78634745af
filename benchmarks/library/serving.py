"""What serving and training a network need: decoding, quantised layers, convolutions, gradients."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import torch
from torch.nn import functional

import cubepy
from benchmarks.library.cases import Case
from benchmarks.library.checking import PAST_THE_CACHE, compared, in_turn, random
from benchmarks.timing import Contender
from cubepy import from_dlpack, kernels
from cubepy.kernels.attention_gradients import attention_backward

FORMATS = "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"
OUTPUTS, INPUTS = 14336, 4096
# Some of ResNet-50's layers: channels in and out, the image's side, the filter's, and the stride.
LAYERS = [
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (64, 256, 56, 1, 1),
    (128, 128, 56, 3, 2),
    (128, 128, 28, 3, 1),
    (512, 128, 28, 1, 1),
    (256, 256, 14, 3, 1),
    (512, 1024, 28, 1, 2),
    (512, 512, 7, 3, 1),
    (512, 2048, 7, 1, 1),
]


def paged_attention(batch: int, keys: int, queries: int = 1, page: int = 16) -> Case:
    q, (k, v) = random(batch, 32, queries, 128), (random(batch, 8, keys, 128) for _ in range(2))
    order = torch.randperm(batch * keys // page, device="cuda")
    pools = [x.new_empty(len(order), 8, page, 128) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[order] = x.view(batch, 8, -1, page, 128).transpose(1, 2).reshape(pool.shape)
    pages, lengths = (
        from_dlpack(order.int().view(batch, -1)),
        cubepy.client("cuda").full(batch, keys, cubepy.i32),
    )
    ours = functools.partial(
        kernels.attention, *map(from_dlpack, (q, *pools)), pages=pages, lengths=lengths
    )
    theirs = functools.partial(functional.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    if queries > 1:
        work = f"prefill attention, paged, {batch} x {queries} queries x {keys} keys"
        return compared(work, ours, ("torch", theirs, 0), 4 * q.numel() * keys, "TFLOP/s")
    work = f"decoding attention, paged, {batch} x {keys} keys"
    return compared(work, ours, ("torch", theirs, 0.95), k.nbytes + v.nbytes)


def backward(causal: bool) -> Case:
    *inputs, seed = [random(4, 16, 4096, 128) for _ in range(4)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    result = functional.scaled_dot_product_attention(*leaves, is_causal=causal)
    theirs = functools.partial(torch.autograd.grad, result, leaves, seed, retain_graph=True)
    tensors = map(from_dlpack, (*inputs, result.detach(), seed))
    ours = functools.partial(attention_backward, *tensors, causal=causal)
    work, amount = (
        "attention's backward, bf16 4x16x4096x128" + ", causal" * causal,
        10 * seed.numel() * 4096,
    )
    return compared(work, ours, ("torch", theirs, 0.8), amount >> causal, "TFLOP/s")


@functools.lru_cache(1)
def _weights(format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Random bytes, with small scales, and the weights that they stand for."""
    items, size = kernels.block_formats.FORMATS[format][:2]
    data = torch.randint(256, (OUTPUTS, INPUTS // items, size), device="cuda", dtype=torch.uint8)
    for at in {"Q4_K": (1, 3), "Q5_K": (1, 3), "Q6_K": (209,)}.get(format, (1,)):
        data[..., at] = 0x10
    w = kernels.Quantized(from_dlpack(data), format, (OUTPUTS, INPUTS))
    return data, torch.from_dlpack(kernels.dequantize(w, dtype=cubepy.f16))


@functools.cache
def _bytes_in_a_second() -> float:
    x = random(1 << 28, dtype=torch.float32)
    return x.nbytes / cubepy.bench(x.sum, client="cuda", cold=False, seconds=0.02).min


def quantised(format: str, rows: int, device: str = "cuda") -> Case:
    """With one row, the yardstick is the time that reading its bytes takes.

    Those calls are replayed from a graph, since the host takes as long for one as the device does.
    """
    (data, w), x, client = (
        _weights(format),
        random(rows, INPUTS, dtype=torch.float16),
        cubepy.client(device),
    )
    copies = [data.clone() for _ in range(-(-PAST_THE_CACHE // data.nbytes))]
    packed = [kernels.Quantized(from_dlpack(copy), format, w.shape).to(client) for copy in copies]
    ours = in_turn(functools.partial(kernels.linear, from_dlpack(x).to(client)), packed)
    work = f"{format} linear, {rows} x {OUTPUTS} x {INPUTS}" + f", {device}" * (device != "cuda")
    if rows > 1:
        theirs = in_turn(functools.partial(functional.linear, x), [w, w.clone()])
        peer = "cuBLAS in f16", theirs, 1.5 if rows <= 16 else 0.7
        return compared(work, ours, peer, 2 * rows * w.numel(), "TFLOP/s")
    case = compared(
        work,
        ours,
        ("roofline", None, 0.7 if device == "cuda" else 0.6),
        data.nbytes,
        device=device,
        expected=x @ w.T,
    )
    with client.graph() as graph:
        for _ in range(calls := 4 * len(copies)):
            ours()
    return case._replace(
        work=f"{work}: {calls} in a graph",
        ours=Contender(graph.replay, client.sync),
        peers={},
        amount=calls * data.nbytes,
        roofline=calls * data.nbytes / _bytes_in_a_second(),
    )


def convolution(channels: int, outputs: int, side: int, taps: int, stride: int) -> Case:
    x, w = (
        random(*shape).contiguous(memory_format=torch.channels_last)
        for shape in [(128, channels, side, side), (outputs, channels, taps, taps)]
    )
    options = {"stride": stride, "padding": taps // 2}
    ours = functools.partial(kernels.conv2d, from_dlpack(x), from_dlpack(w), **options)
    peer = "cuDNN", functools.partial(functional.conv2d, x, w, **options), 0.75
    work = f"conv2d bf16 128x{channels}x{side}x{side} to {outputs}, {taps}x{taps}, stride {stride}"
    amount = 2 * len(x) * w.numel() * (side // stride) ** 2
    return compared(work, ours, peer, amount, "TFLOP/s", group="conv2d bf16, ResNet-50's layers")


def byte_weights(rows: int) -> Case:
    x, w = random(rows, INPUTS, dtype=torch.float16), (20 * random(OUTPUTS, INPUTS)).to(torch.int8)
    ours = in_turn(
        functools.partial(kernels.linear, from_dlpack(x)),
        [from_dlpack(w.clone()) for _ in range(3)],
    )
    theirs = in_turn(functools.partial(functional.linear, x), [w.half(), w.half()])
    work, amount = f"linear, f16 by i8, {rows} x {OUTPUTS} x {INPUTS}", 2 * rows * w.numel()
    return compared(work, ours, ("cuBLAS in f16", theirs, 0), amount, "TFLOP/s")


def fp8(n: int = 8192) -> Case:
    a, b = (random(n, n).to(torch.float8_e4m3fn) for _ in range(2))
    one = torch.ones((), device="cuda")
    ours = functools.partial(kernels.matmul, from_dlpack(a), from_dlpack(b).T, dtype=cubepy.bf16)
    theirs = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return compared(f"matmul fp8 {n}^3", ours, ("torch", theirs, 0.85), 2 * n**3, "TFLOP/s")


def layer_cases() -> Iterator[Case]:
    yield from itertools.starmap(paged_attention, [(1, 32768), (32, 4096), (2, 2048, 2048)])
    yield from map(backward, (False, True))
    yield from map(byte_weights, (64, 512))
    yield from itertools.starmap(convolution, LAYERS)


def cases() -> Iterator[Case]:
    for format in FORMATS:
        yield from (quantised(format, rows) for rows in (1, 16, 512))
        yield quantised(format, 1, "vulkan")
    yield fp8()
