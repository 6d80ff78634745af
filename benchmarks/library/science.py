"""FFTs, sparse products and selections, beside cuFFT, cuSPARSE and torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from benchmarks.library.cases import Case
from benchmarks.library.checking import compared, random
from cubepy import from_dlpack, kernels


def fft(*lengths: int) -> Case:
    """A batch of 2^24 items in all."""
    x = random((1 << 24) // math.prod(lengths), *lengths, dtype=torch.complex64)
    axes = tuple(range(1, x.ndim))
    ours = functools.partial(kernels.fftn, from_dlpack(x), axes=axes)
    peer = "cuFFT", functools.partial(torch.fft.fftn, x, dim=axes), 0.85 if len(x) > 1 else 0.6
    work = f"fft c64, {len(x)} of {' x '.join(map(str, lengths))}"
    return compared(work, ours, peer, 2 * x.nbytes, error=1e-5)


def sparse(is_skewed: bool, rows: int = 1 << 21) -> Case:
    """Skewed rows have lengths from a power law. The columns are within 4,096 of the row."""
    lengths = torch.full((rows,), 16, device="cuda")
    if is_skewed:
        lengths = (2 / torch.rand(rows, device="cuda") ** 0.9).clamp(max=1e6).long()
    indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    own = torch.arange(rows, device="cuda").repeat_interleave(lengths)
    indices = ((own + torch.randint_like(own, 4096)) % rows).int()
    data, x = (random(n, dtype=torch.float32) for n in (len(indices), rows))
    matrix = torch.sparse_csr_tensor(indptr, indices, data, (rows, rows))
    ours = functools.partial(kernels.csr_matvec, *map(from_dlpack, (indptr, indices, data, x)))
    work = f"csr_matvec f32, 2^21 {'skewed' if is_skewed else 'even'} rows"
    peer = "cuSPARSE", functools.partial(torch.mv, matrix, x), 0.95
    return compared(work, ours, peer, 2 * data.nbytes + 3 * x.nbytes, error=1e-4)


def topk(rows: int, length: int, k: int) -> Case:
    x = random(rows, length, dtype=torch.float32)
    tensor, work = from_dlpack(x), f"topk f32, {k} of {rows} x {length}"
    peer = "torch", lambda: torch.topk(x, k).values, 1.0
    return compared(work, lambda: kernels.topk(tensor, k)[0], peer, x.nbytes, error=0)


def flatnonzero(size: int = 1 << 26) -> Case:
    x = random(size, dtype=torch.float32).clamp(min=0)
    ours, peer = (
        functools.partial(kernels.flatnonzero, from_dlpack(x)),
        ("torch", lambda: x.nonzero()[:, 0], 1.0),
    )
    return compared("flatnonzero f32 2^26, half set", ours, peer, 2 * x.nbytes, error=0)


def cases() -> Iterator[Case]:
    yield from (fft(1 << n) for n in (8, 10, 12, 13, 14, 24))
    yield fft(4096, 4096)
    yield from map(sparse, (False, True))
    yield from (topk(64, 128_256, 50), topk(1, 1 << 26, 1000), topk(16384, 256, 8))
    yield flatnonzero()
