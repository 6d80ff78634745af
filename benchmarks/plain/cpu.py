"""The rows of the CPU table. Everyone works on the same NumPy arrays.

Peers that are not installed are left out.
"""

import functools
import importlib.util
import math
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cubepy
from benchmarks.plain import kernels
from benchmarks.plain.cpu_peers import EPS, HALF_ROOT, PEERS, RATE, SCALE, STEPS, VOLATILITY
from benchmarks.timing import Contender, on_cpu
from cubepy.runtime.cpu.pool import core_count
from examples.reduction import block_sum

SIDE = 4096
ITEMS = SIDE * SIDE
SQUARE = (SIDE, SIDE)
SAMPLE = slice(None, None, 4099)  # of the items, where Python computes the reference

erf = np.vectorize(math.erf)


class Case(NamedTuple):
    title: str
    inputs: list  # shapes
    outputs: list
    launch: Callable  # (options, *arrays) -> the call to time
    check: Callable  # (*arrays), after one call on zeroed outputs
    like: str = ""  # the case whose peers stand in, where a peer has nothing under this name
    dtype: type = np.float32  # of all the arrays
    peer: str = ""  # if not the best of the compilers
    target: float = 1.0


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


def check_gelu(x, out, tolerance=1e-4):
    x = x[SAMPLE].astype(float)
    close(out[SAMPLE], x * (1 + erf(x * HALF_ROOT)) / 2, tolerance)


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
    "matvec": Case(
        "matvec 4096x4096, as written",
        [SQUARE, SIDE],
        [SIDE],
        flat(kernels.dsl_matvec, SIDE, with_sizes),
        check_matvec,
        peer="numba",
        target=2.0,
    ),
    "matvec_reassociated": Case(
        "matvec 4096x4096, reassociated",
        [SQUARE, SIDE],
        [SIDE],
        flat(kernels.matvec_reassociated, SIDE, with_sizes),
        check_matvec,
        like="matvec",
        peer="numpy",
        target=0.9,
    ),
    "saxpy": Case(
        "saxpy, 2^24",
        [ITEMS, ITEMS],
        [ITEMS],
        flat(kernels.saxpy, ITEMS, lambda *arrays: (SCALE, *arrays)),
        lambda x, y, out: close(out[SAMPLE], SCALE * x[SAMPLE] + y[SAMPLE]),
    ),
    "gelu": Case(
        "GELU f32, 2^24",
        [ITEMS],
        [ITEMS],
        flat(kernels.gelu, ITEMS),
        check_gelu,
    ),
    "gelu_f16": Case(
        "GELU f16, 2^24",
        [ITEMS],
        [ITEMS],
        flat(kernels.gelu, ITEMS),
        lambda x, out: check_gelu(x, out, 2e-3),
        dtype=np.float16,
    ),
    "bias_add": Case(
        "bias add, 4096x4096",
        [SQUARE, SIDE],
        [SQUARE],
        forall(kernels.bias_add, SQUARE),
        lambda x, bias, out: close(out[::64], x[::64] + bias),
    ),
    "softmax": Case(
        "softmax, 4096x4096", [SQUARE], [SQUARE], forall(kernels.softmax, SIDE), check_softmax
    ),
    "rms_norm": Case(
        "RMS norm, 4096x4096",
        [SQUARE, SIDE],
        [SQUARE],
        forall(kernels.rms_norm, SIDE, EPS),
        check_rms_norm,
    ),
    "stencil": Case(
        "5-point stencil, 4096x4096",
        [SQUARE],
        [SQUARE],
        forall(kernels.stencil, SQUARE),
        check_stencil,
    ),
    "transpose": Case(
        "transpose, 4096x4096",
        [SQUARE],
        [SQUARE],
        forall(kernels.transpose, SQUARE),
        lambda x, out: close(out[::63], x.T[::63], 0),
    ),
    "sum": Case(
        "sum by atomic_add, 2^24",
        [ITEMS],
        [1],
        flat(kernels.atomic_sum, ITEMS),
        check_sum,
        peer="numpy",
    ),
    "block_sum": Case(
        "sum through shared memory, 2^24",
        [ITEMS],
        [1],
        flat(block_sum, ITEMS // 16, dim=256),
        check_sum,
        like="sum",
        peer="numba",
        target=1 / 3,
    ),
    "mandelbrot": Case(
        "Mandelbrot, 1024x1024",
        [],
        [(1024, 1024)],
        forall(kernels.mandelbrot, (1024, 1024), STEPS),
        check_mandelbrot,
        dtype=np.int32,
        target=2.0,
    ),
    "black_scholes": Case(
        "Black-Scholes, 2^22",
        [ITEMS // 4] * 3,
        [ITEMS // 4] * 2,
        flat(kernels.black_scholes, ITEMS // 4, lambda *arrays: (*arrays, RATE, VOLATILITY)),
        check_black_scholes,
        target=2.0,
    ),
}


@functools.cache
def _array(shape, dtype, place):
    """Cases share their arrays. Inputs lie in 0.5 to 1.5."""
    return (np.random.default_rng(abs(place)).random(shape, np.float32) + 0.5).astype(dtype)


def _calls(name, case, peers):
    """By contender. Each has been checked."""
    client = cubepy.client("cpu")
    outputs = [_array(shape, case.dtype, -1 - n) for n, shape in enumerate(case.outputs)]
    arrays = [_array(shape, case.dtype, n) for n, shape in enumerate(case.inputs)] + outputs
    calls = {"checked": case.launch({"client": client}, *arrays)}
    if name != "block_sum":  # the example allows no unchecked launch
        calls["unchecked"] = case.launch({"client": client, "checked": False}, *arrays)
    for peer, binders in peers.items():
        bind = binders.get(name) or binders.get(case.like)
        if bind and case.peer in ("", peer):
            calls[peer] = bind(*arrays)
    for call in calls.values():
        for output in outputs:
            output.fill(0)
        call()
        case.check(*arrays)
    return calls


def _on_one_core(calls, rounds):
    """By the process's own clock, which leaves out whatever else shares the core."""
    best = dict.fromkeys(calls, math.inf)
    turns = list(calls.items()) * rounds
    random.Random(0).shuffle(turns)  # a call's time depends on what ran before it
    for name, call in turns:
        start = time.process_time()
        call()
        best[name] = min(best[name], time.process_time() - start)
    return best


def _measure(case, calls, rounds):
    if core_count() == 1:
        seconds = _on_one_core(calls, rounds)
    else:
        seconds = on_cpu({name: Contender(call) for name, call in calls.items()}, rounds)
    rivals = {peer: seconds.pop(peer) for peer in PEERS if peer in seconds}
    peer = min(rivals, key=rivals.get)
    seconds["peer"] = rivals[peer]
    return {
        "kernel": case.title,
        "peer": peer,
        "target": case.target,
        "seconds": seconds,
        "peers": rivals,
    }


def prepared(_, wanted, rounds):
    peers = {name: make() for name, make in PEERS.items() if importlib.util.find_spec(name)}
    for name, case in CASES.items():
        if wanted(case.title) and not peers.keys().isdisjoint(calls := _calls(name, case, peers)):
            yield functools.partial(_measure, case, calls, rounds)
