"""Tile kernels beside the same algorithms in Triton. It needs an NVIDIA GPU, torch and Triton."""

from __future__ import annotations

import functools
import math
import os
import sys
import tempfile
import time

# Both compile from cold.
os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
os.environ["CUBEPY_CACHE_DIR"] = tempfile.mkdtemp()
os.environ["CUDA_CACHE_DISABLE"] = "1"

import torch
import triton
import triton.language as tl

import cubepy
from benchmarks.timing import Contender, on_gpu
from cubepy import Tensor, exp, f32, rsqrt, tile

ROWS, WIDTH, SIDE = 65536, 4096, 16384
TARGETS = {"cuda": 0.97, "wgpu": 0.80}


@tile.kernel
def add(z: tile.Partition[f32], x: Tensor[f32], y: Tensor[f32]):
    z.store(tile.load_like(x, z) + tile.load_like(y, z))


@tile.kernel
def softmax(z: tile.Partition[f32], x: Tensor[f32]):
    v = tile.load_like(x, z, padding=-math.inf)
    e = exp(v - tile.max(v, 1, keepdims=True))
    z.store(e * (1 / tile.sum(e, 1, keepdims=True)))


@tile.kernel
def layer_norm(z: tile.Partition[f32], x: Tensor[f32], weight: Tensor[f32], bias: Tensor[f32]):
    n = z.shape[1]
    v = tile.load_like(x, z)
    centred = v - tile.sum(v, 1, keepdims=True) / n
    scale = rsqrt(tile.sum(centred * centred, 1, keepdims=True) / n + 1e-5)
    z.store(centred * scale * tile.load(weight, 0, n) + tile.load(bias, 0, n))


@tile.kernel
def transpose(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(tile.load(x, (tile.index(1), tile.index(0)), z.shape[::-1]).T)


@tile.kernel
def cumsum(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(tile.cumsum(tile.load_like(x, z), 1))


@triton.jit
def their_add(z, x, y, n, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def their_softmax(z, x, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    v = tl.load(x + start + column, column < n, -float("inf"))
    e = tl.exp(v - tl.max(v))
    tl.store(z + start + column, e * (1 / tl.sum(e)), column < n)


@triton.jit
def their_layer_norm(z, x, weight, bias, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    inside = column < n
    v = tl.load(x + start + column, inside, 0.0)
    centred = v - tl.sum(v) / N
    scale = tl.rsqrt(tl.sum(centred * centred) / N + 1e-5)
    result = centred * scale * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    tl.store(z + start + column, result, inside)


@triton.jit
def their_transpose(z, x, n, N: tl.constexpr):
    rows = tl.program_id(1) * N + tl.arange(0, N)
    columns = tl.program_id(0) * N + tl.arange(0, N)
    v = tl.load(
        x + columns[:, None] * n + rows[None, :], (columns[:, None] < n) & (rows[None, :] < n)
    )
    inside = (rows[:, None] < n) & (columns[None, :] < n)
    tl.store(z + rows[:, None] * n + columns[None, :], tl.trans(v), inside)


@triton.jit
def their_cumsum(z, x, n, N: tl.constexpr):
    column, start = tl.arange(0, N), tl.program_id(0) * n
    v = tl.load(x + start + column, column < n, 0.0)
    tl.store(z + start + column, tl.cumsum(v, 0), column < n)


def _first_call(run, wait) -> float:
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def main(names: list[str]) -> None:
    n = ROWS * WIDTH
    x, y, z = (torch.randn(n, device="cuda") for _ in range(3))
    on_host = [tensor.cpu().numpy() for tensor in (x, y)]
    clients = {name: cubepy.client(name) for name in names}
    data = {name: [c.empty(n), *map(c.array, on_host)] for name, c in clients.items()}
    rows, square, w, b = (ROWS, WIDTH), (SIDE, SIDE), y[:WIDTH], y[WIDTH : 2 * WIDTH]
    X = x.view(rows)
    cases = [
        # Ours, with its shape and tile; Triton's, with its grid and arguments; the right result.
        (add, (n,), (1024,), their_add, (n // 1024,), (z, x, y, n, 1024), lambda: x + y),
        (
            softmax,
            rows,
            (1, WIDTH),
            their_softmax,
            (ROWS,),
            (z, x, WIDTH, WIDTH),
            lambda: X.softmax(1),
        ),
        (
            layer_norm,
            rows,
            (1, WIDTH),
            their_layer_norm,
            (ROWS,),
            (z, x, w, b, WIDTH, WIDTH),
            lambda: torch.nn.functional.layer_norm(X, (WIDTH,), w, b),
        ),
        (
            transpose,
            square,
            (64, 64),
            their_transpose,
            (SIDE // 64,) * 2,
            (z, x, SIDE, 64),
            lambda: x.view(square).T,
        ),
        (
            cumsum,
            rows,
            (1, WIDTH),
            their_cumsum,
            (ROWS,),
            (z, x, WIDTH, WIDTH),
            lambda: X.cumsum(1),
        ),
    ]
    # Neither side's start-up counts as compiling.
    their_add[(1,)](z, x, y, 16, 16)
    for out, a, other in data.values():
        add(out[:16].partition(16), a, other)

    print(f"{torch.cuda.get_device_name()}; speed over Triton's best of 4 and 8 warps\n")
    print(
        "| kernel | Triton, GB/s | " + " | ".join(f"{c} (target {TARGETS[c]})" for c in names),
        end="",
    )
    print(
        " | compile, ms: "
        + ", ".join([*names, "Triton"])
        + " |\n| --- |"
        + " --: |" * (2 + len(names))
    )
    for kernel, shape, cut, theirs, grid, args, right in cases:
        contenders, compiling, expected = {}, [], right().reshape(-1)
        close = functools.partial(
            torch.allclose,
            other=expected,
            rtol=1e-3,
            atol=1e-3 if kernel is cumsum else 1e-6 if kernel is softmax else 1e-4,
        )
        for name, (out, a, other) in data.items():
            more = {add: [other], layer_norm: [other[:WIDTH], other[WIDTH : 2 * WIDTH]]}.get(
                kernel, []
            )
            run = functools.partial(
                kernel, out.reshape(shape).partition(cut), a.reshape(shape), *more
            )
            compiling.append(_first_call(run, clients[name].sync))
            ends = (slice(1 << 24), slice(-(1 << 24), None))
            if not all(
                close(torch.from_numpy(out[s].numpy()).cuda(), other=expected[s]) for s in ends
            ):
                sys.exit(f"{kernel.__name__} is wrong on {name}")
            contenders[name] = Contender(run, clients[name].sync)
        for warps in (4, 8):
            run = functools.partial(theirs[grid], *args, num_warps=warps)
            compiling.append(_first_call(run, torch.cuda.synchronize))
            assert close(z)
            contenders[f"{warps} warps"] = Contender(run, torch.cuda.synchronize)
        seconds = on_gpu(contenders, rounds=3)
        best = min(seconds["4 warps"], seconds["8 warps"])
        cells = [kernel.__name__, f"{(12 if kernel is add else 8) * n / best / 1e9:.0f}"]
        cells += [f"{best / seconds[name]:.2f}" for name in names]
        cells.append(", ".join(f"{1e3 * t:.0f}" for t in [*compiling[:-2], min(compiling[-2:])]))
        print(f"| {' | '.join(cells)} |", flush=True)

    for name, tensors in data.items():
        out, a, other = (tensor[: 1 << 26] for tensor in tensors)
        sizes = {
            str(size): Contender(
                functools.partial(add, out.partition(size), a, other), clients[name].sync
            )
            for size in (2, 256, 1024, 4096)
        }
        seconds = on_gpu(sizes, rounds=3)
        print(
            f"{name}: add in tiles of 2 has {min(seconds.values()) / seconds['2']:.2f} "
            "of its best speed (target 0.8)"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(TARGETS))
