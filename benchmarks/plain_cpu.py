"""The plain kernels on the CPU beside their peers: `python -m benchmarks.plain_cpu [CASE...]`.

Everyone works on the same NumPy arrays. Results are checked first; then the contenders take turns,
and each one's shortest time counts. Peers that are not installed are left out.
"""

import argparse
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cubepy
from benchmarks import plain_kernels as kernels
from benchmarks.cpu_peers import EPS, HALF_ROOT, PEERS, RATE, SCALE, STEPS, VOLATILITY
from benchmarks.timing import Contender, on_cpu
from examples.reduction import block_sum

SIDE = 4096
ITEMS = SIDE * SIDE
SQUARE = (SIDE, SIDE)
SAMPLE = slice(None, None, 4099)  # of the items, where Python computes the reference

erf = np.vectorize(math.erf)


class Case(NamedTuple):
    inputs: list  # shapes
    outputs: list
    launch: Callable  # (options, *arrays) -> the call to time
    check: Callable  # (*arrays), after one call on zeroed outputs
    like: str = ""  # the case whose peers stand in, where a peer has nothing under this name
    dtype: type = np.float32  # of the outputs


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * 1e-3)


def flat(kernel, units, arguments=lambda *arrays: arrays, dim=64):
    def launch(options, *arrays):
        launcher = kernel.configure(-(-units // dim), dim, **options)
        return functools.partial(launcher, *arguments(*arrays))

    return launch


def forall(kernel, extent, *scalars):
    return lambda options, *arrays: functools.partial(
        kernel.forall(extent, **options), *arrays, *scalars
    )


def check_matvec(w, x, out):
    close(out[::64], w[::64].astype(float) @ x)


def check_softmax(x, out):
    powers = np.exp(x[::64].astype(float))
    close(out[::64] * SIDE, powers / powers.mean(1, keepdims=True))


def check_rms_norm(x, weight, out):
    rows = x[::64].astype(float)
    close(out[::64], rows / np.sqrt((rows * rows).mean(1, keepdims=True) + EPS) * weight)


def check_stencil(u, out):
    u, out = u[-66:], out[-66:]
    total = u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    close(out[1:-1, 1:-1], 0.2 * total)


def check_sum(x, out):
    close(out[0], x.sum(dtype=float), 1e-3)


def check_mandelbrot(out):
    rows, columns = np.indices(out.shape)[:, ::16, ::16]
    c = -2 + 3 * columns / out.shape[1] + 1j * (-1.5 + 3 * rows / out.shape[0])
    z, steps = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(STEPS):
        live = abs(z) <= 2
        z, steps = np.where(live, z * z + c, z), steps + live
    assert (steps == out[::16, ::16]).mean() > 0.99  # rounding decides at the set's edge


def check_black_scholes(*arrays):
    s, k, t, call, put = (array[SAMPLE].astype(float) for array in arrays)
    spread, discounted = VOLATILITY * np.sqrt(t), k * np.exp(-RATE * t)
    d1 = (np.log(s / k) + (RATE + VOLATILITY**2 / 2) * t) / spread
    above, below = ((1 + erf(d * HALF_ROOT)) / 2 for d in (d1, d1 - spread))
    price = s * above - discounted * below
    np.testing.assert_allclose([call, put], [price, price - s + discounted], atol=1e-5)


def with_sizes(*arrays):
    return (*arrays, SIDE, SIDE)


CASES = {
    "mul": Case(
        [ITEMS, ITEMS],
        [ITEMS],
        flat(kernels.dsl_mul, ITEMS, lambda *arrays: (*arrays, ITEMS)),
        lambda x, w, out: close(out[SAMPLE], x[SAMPLE] * w[SAMPLE]),
    ),
    "matvec": Case(
        [SQUARE, SIDE], [SIDE], flat(kernels.dsl_matvec, SIDE, with_sizes), check_matvec
    ),
    "matvec_reassociated": Case(
        [SQUARE, SIDE],
        [SIDE],
        flat(kernels.matvec_reassociated, SIDE, with_sizes),
        check_matvec,
        like="matvec",
    ),
    "saxpy": Case(
        [ITEMS, ITEMS],
        [ITEMS],
        flat(kernels.saxpy, ITEMS, lambda *arrays: (SCALE, *arrays)),
        lambda x, y, out: close(out[SAMPLE], SCALE * x[SAMPLE] + y[SAMPLE]),
    ),
    "gelu": Case(
        [ITEMS],
        [ITEMS],
        flat(kernels.gelu, ITEMS),
        lambda x, out: close(out[SAMPLE], x[SAMPLE] * (1 + erf(x[SAMPLE] * HALF_ROOT)) / 2),
    ),
    "bias_add": Case(
        [SQUARE, SIDE],
        [SQUARE],
        forall(kernels.bias_add, SQUARE),
        lambda x, bias, out: close(out[::64], x[::64] + bias),
    ),
    "softmax": Case([SQUARE], [SQUARE], forall(kernels.softmax, SIDE), check_softmax),
    "rms_norm": Case([SQUARE, SIDE], [SQUARE], forall(kernels.rms_norm, SIDE, EPS), check_rms_norm),
    "stencil": Case([SQUARE], [SQUARE], forall(kernels.stencil, SQUARE), check_stencil),
    "transpose": Case(
        [SQUARE],
        [SQUARE],
        forall(kernels.transpose, SQUARE),
        lambda x, out: close(out[::63], x.T[::63], 0),
    ),
    "sum": Case([ITEMS], [1], flat(kernels.atomic_sum, ITEMS), check_sum),
    "block_sum": Case([ITEMS], [1], flat(block_sum, ITEMS // 16, dim=256), check_sum, like="sum"),
    "mandelbrot": Case(
        [],
        [(1024, 1024)],
        forall(kernels.mandelbrot, (1024, 1024), STEPS),
        check_mandelbrot,
        dtype=np.int32,
    ),
    "black_scholes": Case(
        [ITEMS // 4] * 3,
        [ITEMS // 4] * 2,
        flat(kernels.black_scholes, ITEMS // 4, lambda *arrays: (*arrays, RATE, VOLATILITY)),
        check_black_scholes,
    ),
}


@functools.cache
def random_array(shape, place):
    return np.random.default_rng(place).random(shape, np.float32) + np.float32(0.5)


def measure(name, peers, rounds):
    """Seconds, by contender."""
    case, client = CASES[name], cubepy.client("cpu")
    outputs = [np.zeros(shape, case.dtype) for shape in case.outputs]
    arrays = [random_array(shape, n) for n, shape in enumerate(case.inputs)] + outputs
    calls = {"checked": case.launch({"client": client}, *arrays)}
    if name != "block_sum":  # the example allows no unchecked launch
        calls["unchecked"] = case.launch({"client": client, "checked": False}, *arrays)
    for peer, binders in peers.items():
        if bind := binders.get(name) or binders.get(case.like):
            calls[peer] = bind(*arrays)
    for call in calls.values():
        for output in outputs:
            output.fill(0)
        call()
        case.check(*arrays)
    return on_cpu({name: Contender(call) for name, call in calls.items()}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    peers = {name: PEERS[name]() for name in options.peers if importlib.util.find_spec(name)}
    columns = ["checked", "unchecked", *peers]
    print(cubepy.client("cpu"))
    print(f"| ms | {' | '.join(columns)} | best peer / checked |")
    print("| --- |" + " --: |" * (len(columns) + 1))
    for name in options.cases or CASES:
        best = measure(name, peers, options.rounds)
        cells = [f"{best[c] * 1e3:.2f}" if c in best else "" for c in columns]
        rivals = [best[peer] for peer in peers if peer in best]
        ratio = f"{min(rivals) / best['checked']:.2f}" if rivals else ""
        print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
