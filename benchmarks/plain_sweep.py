"""Does any rewrite make a kernel slower than `optimize=False`, at any size?"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import cubepy
from benchmarks import plain_kernels as kernels
from examples import histogram, matmul, nbody, prefix_sum, reduction

POWERS = (8, 14, 20, 26)
SLACK, SLACK_SECONDS = 1.05, 2e-6
_BATCH_SECONDS = 0.004
_MOST_CALLS = 100
_BLOCKER_CALLS = 12

Launch = tuple[str, Any, Any, tuple[Any, ...]]  # name, kernel, (count, dim) or an extent, arguments


def _launches(n: int, x: Any, y: Any, out: Any) -> Iterator[Launch]:
    """On `n` items, which is a square number."""
    side, flat = math.isqrt(n), (n // 64, 64)
    x, y, out = x[:n], y[:n], out[:n]
    yield "dsl_mul", kernels.dsl_mul, flat, (x, y, out, n)
    yield "saxpy", kernels.saxpy, flat, (2.5, x, y, out)
    yield "gelu", kernels.gelu, flat, (x, out)
    yield "atomic_sum", kernels.atomic_sum, flat, (x, out)
    yield "black_scholes", kernels.black_scholes, flat, (x, y, x, out, x.client.empty(n), 0.02, 0.3)
    for kernel in (kernels.dsl_matvec, kernels.matvec_reassociated):
        yield kernel.__name__, kernel, (-(-side // 64), 64), (x, y, out, side, side)
    for columns in dict.fromkeys([side, 4, 32]):
        rows, suffix = n // columns, "" if columns == side else f", rows of {columns}"
        a, b = x.reshape(rows, columns), out.reshape(rows, columns)
        yield "softmax" + suffix, kernels.softmax, [rows], (a, b)
        yield "rms_norm" + suffix, kernels.rms_norm, [rows], (a, y, b, 1e-6)
        yield "bias_add" + suffix, kernels.bias_add, [columns, rows], (a, y, b)
        yield "stencil" + suffix, kernels.stencil, [columns, rows], (a, b)
        yield (
            "transpose" + suffix,
            kernels.transpose,
            [columns, rows],
            (a, out.reshape(columns, rows)),
        )
    yield "mandelbrot", kernels.mandelbrot, [side, side], (x.client.empty((side, side), "i4"), 64)
    yield from _examples(n, x, y, out)


def _examples(n: int, x: Any, y: Any, out: Any) -> Iterator[Launch]:
    client, side, cubes = x.client, math.isqrt(n), -(-n // 4096)
    yield "block_sum", reduction.block_sum, (cubes, 256), (x, out)
    counts = client.zeros(histogram.BINS, np.uint32)
    yield "histogram", histogram.histogram, (cubes, 128), (client.zeros(n, np.uint8), counts)
    totals, sums = client.zeros(n), client.zeros(n // prefix_sum.BLOCK)
    yield "scan_blocks", prefix_sum.scan_blocks, (sums.size, prefix_sum.BLOCK), (totals, sums)
    yield "add_earlier_blocks", prefix_sum.add_earlier_blocks, [n], (totals, sums)
    factors = x[: 16 * side].reshape(side, 16), y[: 16 * side].reshape(16, side)
    tiles = (side // matmul.TILE,) * 2, (matmul.TILE,) * 2
    yield "matmul", matmul.matmul, tiles, (*factors, out.reshape(side, side))
    bodies = np.zeros(side, nbody.Body)  # so `n` pairs
    yield "nbody", nbody.step, [side], (client.array(bodies), client.array(bodies), 0.01)


@functools.cache
def _as_written(kernel: Any) -> Any:
    reassociate = kernel._options.reassociate
    return cubepy.cube(launch=True, optimize=False, reassociate=reassociate)(kernel._function)


def _seconds(client: cubepy.Client, *batches: tuple[Callable[[], object], int]) -> float:
    client.sync()
    start = time.perf_counter()
    for call, times in batches:
        for _ in range(times):
            call()
    client.sync()
    return time.perf_counter() - start


def sweep(client: cubepy.Client, powers: Sequence[int] = POWERS) -> Iterator[dict[str, Any]]:
    """Calls queue up behind some long ones, so that the host's share of their time is hidden."""
    most = 1 << max(powers)
    x, y = (client.array(np.random.default_rng(n).random(most, np.float32) + 0.5) for n in (0, 1))
    out = client.zeros(most)
    block = functools.partial(kernels.saxpy.forall(most), 1.0, x, y, out), _BLOCKER_CALLS
    blocked = min(_seconds(client, block) for _ in range(5))

    def time_of(kernel: Any, geometry: Any, args: tuple[Any, ...]) -> float:
        launcher = (
            kernel.forall(tuple(geometry)) if isinstance(geometry, list) else kernel[geometry]
        )
        call = functools.partial(launcher, *args)
        call()
        if (once := _seconds(client, (call, 1))) > _BATCH_SECONDS:
            return once
        calls = min(math.ceil(_BATCH_SECONDS / once), _MOST_CALLS)
        return (min(_seconds(client, block, (call, calls)) for _ in range(3)) - blocked) / calls

    for power in powers:
        for name, kernel, geometry, args in _launches(1 << power, x, y, out):
            rewritten, written = (time_of(k, geometry, args) for k in (kernel, _as_written(kernel)))
            yield {
                "kernel": name,
                "items": f"2^{power}",
                "seconds": rewritten,
                "as_written": written,
            }


def is_slower(row: dict[str, Any]) -> bool:
    return bool(row["seconds"] > SLACK * row["as_written"] + SLACK_SECONDS)
