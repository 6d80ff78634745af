"""The library's bf16 matmul and attention, and a user's fused layer, beside torch and Triton."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cubepy
from benchmarks.library.cases import Case
from benchmarks.timing import Contender, on_gpu
from cubepy import F, Tensor, erf, f32, kernels, tile

# Tokens, outputs and inputs of linear layers, whose weights are stored as (outputs, inputs).
LAYERS = [
    (1, 11008, 4096),
    (16, 12288, 4096),
    (64, 4096, 14336),
    (512, 4096, 4096),
    (2048, 11008, 4096),
    (8192, 4096, 11008),
    (8192, 3072, 768),
    (4096, 768, 3072),
    (1001, 5120, 1384),
    (1024, 50257, 768),
]
_PAST_THE_CACHE = 150 << 20  # bytes of weights that a layer's calls go round


@tile.kernel
def linear_gelu(y: tile.Partition[F], x: Tensor[F], w: Tensor[F], bias: Tensor[F]):
    rows, columns = y.shape
    acc = tile.zeros(y.shape, f32)
    for k in range(tile.num_tiles(x, 1, 64)):
        inputs = tile.load(x, (tile.index(0), k), (rows, 64))
        weights = tile.load(w, (tile.index(1), k), (columns, 64))
        acc += inputs @ weights.T
    acc += tile.load(bias, tile.index(1), columns)
    y.store(0.5 * acc * (1 + erf(acc * 0.5**0.5)))


def _random(*shape: int) -> Any:
    import torch

    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _checked(run: Callable[[], object], result: Any, expected: Any) -> Contender:
    import torch

    result.fill_(torch.nan)
    run()
    error = ((result.float() - expected.float()).norm() / expected.float().norm()).item()
    assert error < 0.01, f"off by {error}"
    return Contender(run, torch.cuda.synchronize)


def _best(variants: Sequence[Callable[[], object]], result: Any, expected: Any) -> Contender:
    contenders = {str(n): _checked(run, result, expected) for n, run in enumerate(variants)}
    times = on_gpu(contenders, rounds=2)
    return contenders[min(times, key=times.__getitem__)]


def _square(n: int) -> Case:
    import torch

    from benchmarks.library import matrices_triton

    a, b, c = (_random(n, n) for _ in range(3))
    left, right, out = map(cubepy.from_dlpack, (a, b, c))
    expected = a.float() @ b.float()
    peers = {
        "cuBLAS": _checked(lambda: torch.mm(a, b, out=c), c, expected),
        "Triton": _best(matrices_triton.matmul(a, b, c), c, expected),
    }
    ours = _checked(lambda: kernels.matmul(left, right, out=out), c, expected)
    targets = {"cuBLAS": 0.9, "Triton": 1.0}
    return Case(f"matmul bf16 {n}^3", ours, peers, targets, 2 * n**3, "TFLOP/s")


def _layer(m: int, n: int, k: int) -> Case:
    import torch

    x, y, first = _random(m, k), _random(m, n), _random(n, k)
    copies = [first.clone().T for _ in range(-(-_PAST_THE_CACHE // first.nbytes))]
    theirs, own = itertools.cycle(copies), itertools.cycle(map(cubepy.from_dlpack, copies))
    inputs, out, expected = (
        cubepy.from_dlpack(x),
        cubepy.from_dlpack(y),
        x.float() @ first.float().T,
    )
    ours = _checked(lambda: kernels.matmul(inputs, next(own), out=out), y, expected)
    peers = {"cuBLAS": _checked(lambda: torch.mm(x, next(theirs), out=y), y, expected)}
    work, group = f"matmul bf16 {m} x {n} x {k}", "matmul bf16, ten layers"
    return Case(work, ours, peers, {"cuBLAS": 0.85}, 2 * m * n * k, "TFLOP/s", group)


def _fused(n: int) -> Case:
    import torch
    from torch.nn.functional import gelu, linear

    y, x, w, bias = tensors = _random(n, n), _random(n, n), _random(n, n) / n**0.5, _random(n)
    out, *rest = map(cubepy.from_dlpack, tensors)
    run = functools.partial(linear_gelu, out.partition((128, 256)), *rest)
    ours = _checked(run, y, gelu(linear(x.float(), w.float(), bias.float())))
    peers = {"torch": Contender(lambda: gelu(linear(x, w, bias)), torch.cuda.synchronize)}
    return Case(f"a user's bias and GELU, {n}^3", ours, peers, {"torch": 1.0}, 2 * n**3, "TFLOP/s")


def _attention(causal: bool) -> Case:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from benchmarks.library import matrices_triton

    tensors = [_random(4, 16, 4096, 128) for _ in range(4)]
    *inputs, out = map(cubepy.from_dlpack, tensors)
    theirs = functools.partial(scaled_dot_product_attention, *tensors[:3], is_causal=causal)
    result, expected = tensors[3], theirs()
    peers = {
        "torch": Contender(theirs, torch.cuda.synchronize),
        "Triton": _best(matrices_triton.attention(tensors, causal), result, expected),
    }
    ours = _checked(lambda: kernels.attention(*inputs, causal=causal, out=out), result, expected)
    work, amount = "attention bf16 4x16x4096x128" + ", causal" * causal, 4 * result.numel() * 4096
    return Case(work, ours, peers, {"torch": 0.75, "Triton": 1.0}, amount >> causal, "TFLOP/s")


def cases() -> Iterator[Case]:
    yield from map(_square, (4096, 8192))
    yield from itertools.starmap(_layer, LAYERS)
    yield _fused(4096)
    yield from map(_attention, (False, True))
