"""Ufuncs beside `torch.compile`, and array expressions beside the same loops written out.

    python -m benchmarks.arrays [ufuncs] [expressions] [--client NAME] [--small] [--only WORD...]

Each figure is cubepy's speed over the other's. Every result is checked before it is timed.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cubepy
from benchmarks import timing
from benchmarks.timing import Contender
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Array, Tensor, cube, f32, i32


@cubepy.ufunc
def swish(x, beta):
    return x / (1 + math.exp(-beta * x))


@cubepy.ufunc
def affine(x, scale, shift):
    return max(x * scale + shift, 0)


def ufunc_cases(torch: Any, n: int, device: str) -> Iterator[tuple[str, Any, Any, tuple[Any, ...]]]:
    def normal(*shape: int) -> Any:
        return torch.randn(shape, device=device)

    def their_swish(x: Any, beta: Any) -> Any:
        return x / (1 + torch.exp(-beta * x))

    def their_affine(x: Any, scale: Any, shift: Any) -> Any:
        return torch.relu(x * scale + shift)

    x, images = normal(n, n), (n // 64, 64, n // 64, 64)
    yield "contiguous", swish, their_swish, (x, 1.5)
    yield "row and column", affine, their_affine, (x, normal(n), normal(n, 1))
    yield "one side transposed", affine, their_affine, (x, normal(n, n).T, 0.5)
    yield "channels", affine, their_affine, (x.view(images), normal(64, 1, 1), normal(64, 1, 1))
    yield "every other column", swish, their_swish, (x[:, ::2], 1.5)
    yield "last axis of 3", affine, their_affine, (normal(n * n // 3, 3), normal(3), normal(3))
    yield "bf16", swish, their_swish, (x.bfloat16(), normal(n).bfloat16())


def ufuncs(client: cubepy.Client, small: bool, only: list[str]) -> None:
    import torch

    is_gpu = client.name.startswith("cuda")
    wait = torch.cuda.synchronize if is_gpu else client.sync
    cases = ufunc_cases(
        torch, 128 if small else 8192 if is_gpu else 2048, "cuda" if is_gpu else "cpu"
    )
    for name, ours, theirs, args in cases:
        if only and not any(word in name for word in only):
            continue
        torch.compiler.reset()
        compiled = torch.compile(theirs, dynamic=False)
        torch.testing.assert_close(
            ours(*args), compiled(*args), rtol=0.1 if "bf" in name else 1e-5, atol=1e-5
        )
        runs = {"cubepy": ours, "torch.compile": compiled}
        report(
            name,
            client,
            {who: Contender(functools.partial(f, *args), wait) for who, f in runs.items()},
        )


@cube(launch=True)
def distances(p: Tensor[f32], q: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[i, j] = np.linalg.norm(p[i] - q[j])


@cube(launch=True)
def distances_by_loop(p: Tensor[f32], q: Tensor[f32], out: Tensor[f32]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for k in range(p.shape[1]):
        total += (p[i, k] - q[j, k]) ** 2
    out[i, j] = math.sqrt(total)


@cube(launch=True)
def product(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[i, j] = a[i] @ b[:, j]


@cube(launch=True)
def product_by_loop(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    out[i, j] = total


@cube(launch=True)
def softmax(x: Tensor[f32], out: Tensor[f32]):
    e = np.exp(x[ABSOLUTE_POS] - x[ABSOLUTE_POS].max())
    out[ABSOLUTE_POS] = e / e.sum()


@cube(launch=True)
def softmax_by_loop(x: Tensor[f32], out: Tensor[f32]):
    i, top, total = ABSOLUTE_POS, -math.inf, 0.0
    for k in range(x.shape[1]):
        top = max(top, x[i, k])
    for k in range(x.shape[1]):
        total += math.exp(x[i, k] - top)
    for k in range(x.shape[1]):
        out[i, k] = math.exp(x[i, k] - top) / total


@cube(launch=True)
def rows(x: Tensor[f32], y: Tensor[f32], out: Tensor[f32]):
    out[ABSOLUTE_POS] = np.where(x[ABSOLUTE_POS] > 0, 2 * x[ABSOLUTE_POS], y[0])


@cube(launch=True)
def rows_by_loop(x: Tensor[f32], y: Tensor[f32], out: Tensor[f32]):
    i = ABSOLUTE_POS
    for k in range(out.shape[1]):
        out[i, k] = cubepy.select(x[i, k] > 0, 2 * x[i, k], y[0, k])


@cube(launch=True)
def box(image: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[i, j] = image[i : i + 3, j : j + 3].sum()


@cube(launch=True)
def box_by_loop(image: Tensor[f32], out: Tensor[f32]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for y in range(3):
        for x in range(3):
            total += image[i + y, j + x]
    out[i, j] = total


@cube(launch=True)
def filtered(image: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[i, j] = (image[i : i + w.shape[0], j : j + w.shape[1]] * w).sum()


@cube(launch=True)
def filtered_by_loop(image: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for y in range(w.shape[0]):
        for x in range(w.shape[1]):
            total += image[i + y, j + x] * w[y, x]
    out[i, j] = total


@cube(launch=True)
def sparse(ends: Array[i32], col: Array[i32], v: Array[f32], x: Array[f32], out: Array[f32]):
    a, b = ends[ABSOLUTE_POS], ends[ABSOLUTE_POS + 1]
    out[ABSOLUTE_POS] = x[col[a:b]] @ v[a:b]


@cube(launch=True)
def sparse_by_loop(
    ends: Array[i32], col: Array[i32], v: Array[f32], x: Array[f32], out: Array[f32]
):
    total = 0.0
    for k in range(ends[ABSOLUTE_POS], ends[ABSOLUTE_POS + 1]):
        total += x[col[k]] * v[k]
    out[ABSOLUTE_POS] = total


def expression_cases(client: cubepy.Client, n: int) -> Iterator[tuple[Any, Any, Any, list[Any]]]:
    """A kernel, its twin with loops, the extent, and the arguments. The last is the result."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return client.array(random.standard_normal(shape, np.float32))

    half, square, out = n // 2, normal(n, n), client.empty((n, n))
    pair = [normal(half, 128), normal(half, 128), out[:half, :half]]
    yield distances, distances_by_loop, (half, half), pair
    yield product, product_by_loop, (half, half), [pair[0], square[:128, :half], pair[2]]
    tall = [x.reshape(-1, 128) for x in (square, out)]
    yield softmax, softmax_by_loop, len(tall[0]), tall
    yield rows, rows_by_loop, len(tall[0]), [tall[0], pair[0], tall[1]]
    yield box, box_by_loop, (n - 4, n - 4), [square, out[:-4, :-4]]
    yield filtered, filtered_by_loop, (n - 4, n - 4), [square, normal(5, 5), out[:-4, :-4]]
    count = n * n // 32
    ends = np.cumsum([0, *random.integers(5, 28, count)], dtype=np.int32)
    columns = client.array(random.integers(0, count, ends[-1], np.int32))
    vectors = [normal(ends[-1]), normal(count), client.empty(count)]
    yield sparse, sparse_by_loop, count, [client.array(ends), columns, *vectors]


def expressions(client: cubepy.Client, small: bool, only: list[str]) -> None:
    n = 256 if small else 4096 if client.properties.is_gpu else 1024
    for ours, theirs, extent, args in expression_cases(client, n):
        if only and ours.__name__ not in only:
            continue
        runs, results = {}, []
        for who, kernel in {"expression": ours, "loop": theirs}.items():
            runs[who] = Contender(functools.partial(kernel.forall(extent), *args), client.sync)
            args[-1].fill(math.nan)
            runs[who].finish()
            results.append(args[-1].numpy())
        np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-4, equal_nan=False)
        report(ours.__name__, client, runs)


def report(name: str, client: cubepy.Client, runs: dict[str, Contender]) -> None:
    seconds = (timing.on_gpu if client.properties.is_gpu else timing.on_cpu)(runs, 3)
    ours, theirs = seconds.values()
    times = ", ".join(f"{who} {1e6 * each:.0f} us" for who, each in seconds.items())
    print(f"{name:20} {theirs / ours:5.2f}   {times}", flush=True)


def main() -> None:
    parts: dict[str, Callable[..., None]] = {"ufuncs": ufuncs, "expressions": expressions}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arrays")
    parser.add_argument("parts", nargs="*", metavar="ufuncs | expressions")
    parser.add_argument("--client")
    parser.add_argument("--small", action="store_true", help="sizes that only show that it runs")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="some of the cases")
    options = parser.parse_args()
    client = cubepy.client(options.client)
    for name in options.parts or parts:
        print(f"{name}, on {client.properties.name}")
        parts[name](client, options.small, options.only)


if __name__ == "__main__":
    main()
