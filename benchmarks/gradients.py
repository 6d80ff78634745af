"""Times gradients: `python -m benchmarks.gradients TABLE [CLIENT] [--size N] [--only NAME...]`.

- `plain`: the backward pass over the forward launch, for `plain/kernels.py`.
- `torch`: derived backward passes beside torch's own.
- `peers`: forward and backward together, beside Warp's and Taichi's, on the CPU.
- `memory`: what a long loop and a long tape take, with checkpoints and without.

Times are of whole calls of `tape.gradient`, from the host, and include making the results.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cubepy
from benchmarks.plain import kernels as plain
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Array, F, Tape, Tensor, cube, i64

_BUDGET = 0.05  # seconds for each batch of calls


def seconds(call: Callable[[], object], wait: Callable[[], object]) -> float:
    """The best of three batches."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    batch(2)
    count = max(min(int(_BUDGET / batch(1)), 50), 1)
    return min(batch(count) for _ in range(3))


def random(client: Any, *shape: int) -> Tensor[Any]:
    """From 0.5 to 1.5."""
    items = cubepy.kernels.random_uniform(shape, seed=sum(shape), client=client)
    _shift.forall(items.size)(items)
    return items


@cube(launch=True)
def _shift(x: Array[F]):
    x[ABSOLUTE_POS] += 0.5


def backward_of(launch: Callable[[], object], target: Any, sources: list[Any]) -> Callable[[], Any]:
    with Tape() as tape:
        launch()
    seed = random(target.client, *target.shape)
    return functools.partial(tape.gradient, target, sources, seed)


@cube(launch=True)
def matmul(a: Tensor[F], b: Tensor[F], out: Tensor[F]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    out[i, j] = total


def plain_cases(client: Any, size: int) -> dict[str, Callable[[], tuple[Any, ...]]]:
    """Each gives a kernel, its extent, its arguments and its target. All inputs are sources."""
    h, w = size // (width := min(4096, math.isqrt(size))), width
    new, empty, side = functools.partial(random, client), client.empty, round(size**0.4 / 64) * 64

    def prices() -> tuple[Any, ...]:
        out = empty((2, size // 2))
        inputs = [new(size // 2) for _ in range(3)]
        return plain.black_scholes, size // 2, (*inputs, *out, 0.02, 0.3), out

    def on_rows(kernel: Any, extent: Any, shape: tuple[int, ...], *others: Any) -> tuple[Any, ...]:
        return kernel, extent, (new(h, w), *others, out := empty(shape)), out

    def flat(kernel: Any) -> tuple[Any, ...]:
        return kernel, h * w, (new(h * w), out := empty(h * w), h, w), out

    return {
        "matvec": lambda: (
            plain.matvec_reassociated,
            h,
            (new(h * w), new(w), y := empty(h), w, h),
            y,
        ),
        "saxpy": lambda: (plain.saxpy, size, (2.0, new(size), new(size), y := empty(size)), y),
        "gelu": lambda: (plain.gelu, size, (new(size), y := empty(size)), y),
        "bias_add": lambda: on_rows(plain.bias_add, (w, h), (h, w), new(w)),
        "softmax": lambda: on_rows(plain.softmax, h, (h, w)),
        "rms_norm": lambda: (plain.rms_norm, h, (new(h, w), new(w), y := empty((h, w)), 1e-6), y),
        "stencil": lambda: on_rows(plain.stencil, (w, h), (h, w)),
        "transpose": lambda: on_rows(plain.transpose, (w, h), (w, h)),
        "flat_stencil": lambda: flat(plain.flat_stencil),
        "flat_transpose": lambda: flat(plain.flat_transpose),
        "atomic_sum": lambda: (plain.atomic_sum, size, (new(size), y := client.zeros(1)), y),
        "column_sums": lambda: on_rows(plain.column_sums, w, (w,)),
        "column_sums_reassociated": lambda: on_rows(plain.column_sums_reassociated, w, (w,)),
        "black_scholes": prices,
        "matmul": lambda: (
            *(matmul, (side, side)),
            *((new(side, side), new(side, side), y := empty((side, side))), y),
        ),
    }


def plain_table(client: Any, size: int, only: list[str]) -> Iterator[str]:
    yield "| kernel | forward, µs | backward, µs | ratio |\n| --- | --: | --: | --: |"
    ratios = []
    for name, make in plain_cases(client, size).items():
        if only and name not in only:
            continue
        kernel, extent, args, target = make()
        launch = functools.partial(kernel.forall(extent), *args)
        sources = [x for x in args if isinstance(x, Tensor) and x._memory is not target._memory]
        times = [seconds(x, client.sync) for x in (launch, backward_of(launch, target, sources))]
        ratios.append(times[1] / times[0])
        yield f"| {name} | {times[0] * 1e6:.0f} | {times[1] * 1e6:.0f} | {ratios[-1]:.2f} |"
    yield f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |"


@cube(launch=True, reassociate=True)
def layer_norm(x: Tensor[F], weight: Array[F], bias: Array[F], out: Tensor[F]):
    row, n = ABSOLUTE_POS, x.shape[1]
    mean, squares = 0.0, 0.0
    for j in range(n):
        mean += x[row, j]
    mean /= n
    for j in range(n):
        squares += (x[row, j] - mean) ** 2
    scale = 1 / math.sqrt(squares / n + 1e-5)
    for j in range(n):
        out[row, j] = (x[row, j] - mean) * scale * weight[j] + bias[j]


@cube(launch=True, reassociate=True)
def cross_entropy(x: Tensor[F], labels: Array[i64], out: Array[F]):
    row, top, total = ABSOLUTE_POS, -math.inf, 0.0
    for j in range(x.shape[1]):
        top = max(top, x[row, j])
    for j in range(x.shape[1]):
        total += math.exp(x[row, j] - top)
    out[row] = math.log(total) + top - x[row, labels[row]]


@cube(launch=True, reassociate=True)
def swiglu(gate: Array[F], up: Array[F], out: Array[F]):
    g = gate[ABSOLUTE_POS]
    out[ABSOLUTE_POS] = g / (1 + math.exp(-g)) * up[ABSOLUTE_POS]


def torch_table(client: Any, size: int, only: list[str]) -> Iterator[str]:
    import torch
    from torch.nn import functional

    h, w = size // (width := min(4096, math.isqrt(size))), width
    labels = client.array(np.arange(h) * 7 % w)
    cases: dict[str, tuple[Any, ...]] = {
        "softmax": (plain.softmax, h, [(h, w)], lambda x: x.softmax(1)),
        "layer_norm": (
            *(layer_norm, h, [(h, w), (w,), (w,)]),
            lambda x, *others: functional.layer_norm(x, (w,), *others),
        ),
        "cross_entropy": (
            *(cross_entropy, h, [(h, w)]),
            lambda x: functional.cross_entropy(x, torch.from_dlpack(labels), reduction="none"),
        ),
        "swiglu": (swiglu, h * w, [(h * w,)] * 2, lambda gate, up: functional.silu(gate) * up),
    }
    wait = torch.cuda.synchronize if client.properties.is_gpu else lambda: None
    yield "| kernel | derived, µs | torch's, µs | speed over torch's |\n| --- | --: | --: | --: |"
    for name, (kernel, extent, shapes, peer) in cases.items():
        if only and name not in only:
            continue
        sources = [random(client, *shape) for shape in shapes]
        leaves = [torch.from_dlpack(client.array(x)).requires_grad_() for x in sources]
        out = client.empty((result := peer(*leaves)).shape)
        args = [*sources, *[labels] * (kernel is cross_entropy), out]
        derived = backward_of(functools.partial(kernel.forall(extent), *args), out, sources)
        seed = torch.from_dlpack(client.array(derived.args[2]))  # type: ignore[attr-defined]
        own = functools.partial(torch.autograd.grad, result, leaves, seed, retain_graph=True)
        for found, expected in zip(derived(), own(), strict=True):
            tolerance = 1e-2 * float(expected.abs().max())
            torch.testing.assert_close(torch.from_dlpack(found), expected, rtol=0, atol=tolerance)
        ours, theirs = seconds(derived, client.sync), seconds(own, wait)
        yield f"| {name} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {theirs / ours:.2f} |"


def peers_table(client: Any, size: int, only: list[str]) -> Iterator[str]:
    from benchmarks import gradient_peers

    return gradient_peers.table(seconds, size, only)


@cube(launch=True)
def _long_loop(x: Array[F], trips: int, out: Array[F]):
    y = x[ABSOLUTE_POS]
    for _ in range(trips):
        y -= 1e-5 * y * y
    out[ABSOLUTE_POS] = y


@cube(launch=True)
def _step(x: Array[F]):
    x[ABSOLUTE_POS] += 1e-3 * math.sin(x[ABSOLUTE_POS])


def memory_table(client: Any, size: int, only: list[str]) -> Iterator[str]:
    """The pool keeps every block that it has handed out, so its size afterwards is the peak."""
    x, out = random(client, 1 << 14), client.empty(1 << 14)
    seed = client.ones(x.shape)

    def steps(count: int) -> None:
        for _ in range(count):
            _step.forall(len(x))(x)

    def measured(what: str, program: Callable[[Tape], object], target: Any) -> str:
        client.empty_cache()
        before = client.memory_usage().used
        with Tape() as tape:
            program(tape)
        tape.gradient(target, [x], seed)
        return f"| {what} | {(sum(client.memory_usage()) - before) / x.nbytes:.0f} |"

    yield "| program | peak, in tensors of the state's size |\n| --- | --: |"
    loop = functools.partial(_long_loop.forall(64), x, 100_000, out)
    yield measured("a loop of 100,000 trips", lambda _: loop(), out)
    yield measured("1,000 launches in place", lambda _: steps(1000), x)
    for root in (10, 32, 100):

        def program(tape: Tape, root: int = root) -> None:
            for _ in range(root):
                tape.checkpoint(steps, root)

        yield measured(f"{root * root:,} launches, in {root} checkpoints", program, x)


def main() -> None:
    tables = {
        "plain": plain_table,
        "torch": torch_table,
        "peers": peers_table,
        "memory": memory_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("client", nargs="?")
    parser.add_argument("--size", type=int, help="items in the largest tensor")
    parser.add_argument("--only", nargs="*", default=[])
    options = parser.parse_args()
    client = cubepy.client(options.client)
    size = options.size or 1 << (28 if client.properties.is_gpu else 22)
    for line in tables[options.table](client, size, options.only):
        print(line, flush=True)


if __name__ == "__main__":
    main()
