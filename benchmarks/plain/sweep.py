"""Does any rewrite make a kernel slower than `optimize=False`, at any size?"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import cubepy
from benchmarks.plain import kernels
from examples import histogram, matmul, nbody, prefix_sum, reduction
from probes.elementwise import dsl_mul

POWERS = (8, 14, 20, 26)
SLACK, SLACK_SECONDS = 1.05, 2e-6
_BATCH_SECONDS = 0.001
_MOST_CALLS = 40
_BLOCKER_CALLS = 4
_ROUNDS = 3

Launch = tuple[str, Any, Any, tuple[Any, ...]]  # name, kernel, (count, dim) or an extent, arguments


def _launches(n: int, x: Any, y: Any, out: Any) -> Iterator[Launch]:
    """On `n` items, which is a square number."""
    side, flat = math.isqrt(n), (n // 64, 64)
    x, y, out = x[:n], y[:n], out[:n]
    yield "dsl_mul", dsl_mul, flat, (x, y, out, n)
    yield "saxpy", kernels.saxpy, flat, (2.5, x, y, out)
    yield "gelu", kernels.gelu, flat, (x, out)
    yield "atomic_sum", kernels.atomic_sum, flat, (x, out)
    yield "black_scholes", kernels.black_scholes, flat, (x, y, x, out, x.client.empty(n), 0.02, 0.3)
    for kernel in (kernels.dsl_matvec, kernels.matvec_reassociated):
        yield kernel.__name__, kernel, (-(-side // 64), 64), (x, y, out, side, side)
    yield "plain histogram", kernels.histogram, flat, (x, x.client.zeros(256, "i4"), 0.5, 1.5)
    for kernel in (kernels.column_sums, kernels.column_sums_reassociated):
        yield kernel.__name__, kernel, [side], (x.reshape(side, side), out)
    for kernel in (kernels.flat_stencil, kernels.flat_transpose):
        yield kernel.__name__, kernel, flat, (x, out, side, side)
    halves = x.client.zeros(n, "f2"), x.client.zeros(side, "f2"), x.client.empty(side, "f2")
    yield "dsl_matvec, odd f16", kernels.dsl_matvec, [side], (*halves, side - 1, side)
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


def _seconds(stream: Any, blocker: Callable[[], object], call: Any, calls: int) -> float:
    """For one call. They queue up behind the blocker, which hides the host's share of the time."""
    with stream:
        for _ in range(_BLOCKER_CALLS):
            blocker()
        start = stream.record()
        for _ in range(calls):
            call()
        return float(start.elapsed(stream.record())) / calls


def prepared(client: cubepy.Client, powers: Sequence[int] = POWERS) -> Iterator[Callable]:
    most = 1 << max(powers)
    x, y = (client.array(np.random.default_rng(n).random(most, np.float32) + 0.5) for n in (0, 1))
    out = client.zeros(most)
    blocker = functools.partial(kernels.saxpy.forall(most), 1.0, x, y, client.empty(most))
    seconds = functools.partial(_seconds, client.stream(), blocker)

    def least(call: Callable[[], object]) -> float:
        calls = min(int(_BATCH_SECONDS / (once := seconds(call, 1))), _MOST_CALLS)
        return min(seconds(call, calls) for _ in range(_ROUNDS)) if calls else once

    def measure(name: str, power: int, rewritten: Any, written: Any) -> dict[str, Any]:
        times = {"seconds": least(rewritten), "as_written": least(written)}
        return {"kernel": name, "items": f"2^{power}", **times}

    blocker()
    for power in powers:
        for name, kernel, geometry, args in _launches(1 << power, x, y, out):
            calls = []
            for each in (kernel, _as_written(kernel)):
                whole = isinstance(geometry, list)
                launcher = each.forall(tuple(geometry)) if whole else each[geometry]
                calls.append(functools.partial(launcher, *args))
                calls[-1]()
            yield functools.partial(measure, name, power, *calls)
    client.sync()


def is_slower(row: dict[str, Any]) -> bool:
    return bool(row["seconds"] > SLACK * row["as_written"] + SLACK_SECONDS)
