"""The f32 matmul without tf32: through CUDA and wgpu beside cuBLAS, and on the CPU beside NumPy."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

import cubepy
from benchmarks.library.cases import Case
from benchmarks.timing import Contender

_GPU_TARGETS = {"cuda": 0.85, "wgpu": 0.60}
_CHECKED_ROWS = 64


def _factors(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2, size, size), np.float32)


def _case(device: str, factors: np.ndarray, peer: dict[str, Contender], target: float) -> Case:
    client, size = cubepy.client(device), factors.shape[-1]
    a, b = map(client.array, factors)
    out, rows = client.full((size, size), np.nan), slice(0, size, size // _CHECKED_ROWS + 1)
    ours = Contender(lambda: cubepy.kernels.matmul(a, b, out=out), client.sync)
    ours.run()
    found, expected = out.numpy(), factors[0, rows].astype(np.float64) @ factors[1]
    error = np.linalg.norm(found[rows] - expected) / np.linalg.norm(expected)
    if np.isnan(found).any() or error > 1e-5:  # tf32 would give 3e-4
        sys.exit(f"matmul on {device} is wrong")
    work = f"matmul, f32 {size}^3, {device}"
    return Case(work, ours, peer, dict.fromkeys(peer, target), 2 * size**3, "TFLOP/s")


def gpu_cases(size: int = 4096) -> Iterator[Case]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    factors = _factors(size)
    a, b = torch.from_numpy(factors).cuda()
    out = torch.empty_like(a)
    peer = {"cuBLAS": Contender(lambda: torch.matmul(a, b, out=out), torch.cuda.synchronize)}
    for device, target in _GPU_TARGETS.items():
        yield _case(device, factors, peer, target)


def cpu_cases(size: int = 1024) -> Iterator[Case]:
    """To be timed with `timing.on_cpu`."""
    factors = _factors(size)
    out = np.empty_like(factors[0])
    yield _case("cpu", factors, {"NumPy": Contender(lambda: np.matmul(*factors, out=out))}, 0.6)
