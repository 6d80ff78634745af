"""Tile kernels beside the same algorithms in Triton. It needs an NVIDIA GPU, torch and Triton."""

from __future__ import annotations

import functools
import math
import os
import sys
import tempfile
import time
from typing import NamedTuple

# Both compile from cold.
os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
os.environ["CUBEPY_CACHE_DIR"] = tempfile.mkdtemp()
os.environ["CUDA_CACHE_DISABLE"] = "1"
os.environ["__GL_SHADER_DISK_CACHE"] = "0"  # the Vulkan driver's

import torch

import cubepy
from benchmarks import triton_peers
from benchmarks.tile_kernels import add, cumsum, layer_norm, softmax, transpose
from benchmarks.timing import Contender, on_gpu

ROWS, WIDTH, SIDE = 65536, 4096, 16384
WARPS = (4, 8)
TARGETS = {"cuda": 0.97, "vulkan": 0.87, "wgpu": 0.80}


class Row(NamedTuple):
    """Contenders that are compiled and checked, by client or by Triton's warps."""

    kernel: str
    moved: int  # bytes
    contenders: dict[str, Contender]
    compiling: dict[str, float]


def _first_call(contender: Contender) -> float:
    start = time.perf_counter()
    contender.run()
    contender.wait()
    return time.perf_counter() - start


def _check(what: str, found, expected: torch.Tensor) -> None:
    """Compares both ends of the result."""
    expected = expected.reshape(-1)
    for end in (slice(1 << 22), slice(-(1 << 22), None)):
        part = found[end] if isinstance(found, torch.Tensor) else torch.tensor(found[end].numpy())
        scale = float(expected[end].abs().mean())
        if not torch.allclose(part.cuda(), expected[end], rtol=1e-3, atol=1e-4 * scale):
            sys.exit(f"{what} is wrong")


def prepare(names: list[str]) -> tuple[list[Row], dict[str, dict[int, Contender]]]:
    """The rows beside Triton, and for each client `add` by the size of its tiles."""
    n = ROWS * WIDTH
    x, y, z = (torch.randn(n, device="cuda") for _ in range(3))
    data = {name: [cubepy.from_dlpack(t).to(name) for t in (z, x, y)] for name in names}
    rows, square, w, b = (ROWS, WIDTH), (SIDE, SIDE), y[:WIDTH], y[WIDTH : 2 * WIDTH]
    matrix, by_rows = x.view(rows), (rows, (1, WIDTH), (ROWS,))
    cases = {
        # Our shape and tile; Triton's grid and further arguments; the right result.
        add: ((n,), (1024,), (n // 1024,), (y, n, 1024), lambda: x + y),
        softmax: (*by_rows, (WIDTH, WIDTH), lambda: matrix.softmax(1)),
        layer_norm: (
            *by_rows,
            (w, b, WIDTH, WIDTH),
            lambda: torch.layer_norm(matrix, [WIDTH], w, b),
        ),
        transpose: (
            square,
            (64, 64),
            (SIDE // 64,) * 2,
            (SIDE, 64),
            lambda: x.view(square).T.contiguous(),
        ),
        cumsum: (*by_rows, (WIDTH, WIDTH), lambda: matrix.cumsum(1)),
    }
    # Neither side's start-up counts as compiling.
    triton_peers.cumsum[(1,)](z, x, 16, 16)
    for out, a, _ in data.values():
        cumsum(out[:16].reshape(1, 16).partition((1, 16)), a.reshape(rows))
        out.client.sync()

    found = []
    for kernel, (shape, cut, grid, more, right) in cases.items():
        row, expected = Row(kernel.__name__, (12 if kernel is add else 8) * n, {}, {}), right()
        for name, (out, a, other) in data.items():
            ours = {add: [other], layer_norm: [other[:WIDTH], other[WIDTH : 2 * WIDTH]]}.get(
                kernel, []
            )
            run = functools.partial(
                kernel, out.reshape(shape).partition(cut), a.reshape(shape), *ours
            )
            row.contenders[name] = Contender(run, out.client.sync)
        for warps in WARPS:
            theirs = getattr(triton_peers, row.kernel)[grid]
            run = functools.partial(theirs, z, x, *more, num_warps=warps)
            row.contenders[f"{warps} warps"] = Contender(run, torch.cuda.synchronize)
        # Triton's first call also builds a launcher in C, which its second finds in the cache.
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
        for name, contender in row.contenders.items():
            z.fill_(math.nan)
            torch.cuda.synchronize()
            row.compiling[name] = _first_call(contender)
            _check(f"{row.kernel} on {name}", data[name][0] if name in data else z, expected)
        found.append(row)

    sizes: dict[str, dict[int, Contender]] = {name: {} for name in names}
    for name, tensors in data.items():
        out, a, other = (tensor[: 1 << 26] for tensor in tensors)
        for size in (2, 256, 1024, 4096):
            run = functools.partial(add, out.partition(size), a, other)
            sizes[name][size] = Contender(run, out.client.sync)
            out.copy_from(math.nan)
            run()
            _check(f"add in tiles of {size} on {name}", out, x[: 1 << 26] + y[: 1 << 26])
    return found, sizes


def report(rows: list[Row], sizes: dict[str, dict[int, Contender]]) -> None:
    names, theirs = list(sizes), [f"{warps} warps" for warps in WARPS]
    print(f"{torch.cuda.get_device_name()}; speed over Triton's best of {' and '.join(theirs)}\n")
    titles = ["kernel", "Triton, GB/s", *(f"{name} (target {TARGETS[name]})" for name in names)]
    print(f"| {' | '.join(titles)} | compile, ms: {', '.join(names)}, Triton's first, its second |")
    print("| --- |" + " --: |" * len(titles))
    for row in rows:
        seconds = on_gpu(row.contenders, rounds=3)
        best = min(seconds[name] for name in theirs)
        compiling = [*map(row.compiling.get, names), *map(row.compiling.get, theirs)]
        cells = [row.kernel, f"{row.moved / best / 1e9:.0f}"]
        cells += [f"{best / seconds[name]:.2f}" for name in names]
        cells.append(", ".join(f"{1e3 * t:.0f}" for t in compiling))
        print(f"| {' | '.join(cells)} |", flush=True)
    for name, contenders in sizes.items():
        seconds = on_gpu(contenders, rounds=3)
        share = min(seconds.values()) / seconds[2]
        print(f"{name}: add in tiles of 2 has {share:.2f} of its best speed (target 0.8)")


if __name__ == "__main__":
    report(*prepare(sys.argv[1:] or list(TARGETS)))
