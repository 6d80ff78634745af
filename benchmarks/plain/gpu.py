"""The rows of the GPU table: a plain kernel, its launch, its peer and its targets. Needs torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import cubepy
from benchmarks import timing
from benchmarks.plain import kernels
from benchmarks.timing import Contender
from cubepy import ABSOLUTE_POS, Array, cube

ITEMS = 1 << 28
DIM = 64
MOST_STEPS, RATE, VOLATILITY = 256, 0.02, 0.3
_WINDOWS, _WINDOW = 16, 1 << 15

# The same programs in CUDA C, with cubes of 256 threads.
_CUDA_C = r"""
extern "C" __global__ void mandelbrot(int* out, int rows, int columns, int most) {
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= rows || column >= columns) return;
    float re = -2.0f + 3.0f * column / columns, im = -1.5f + 3.0f * row / rows, x = 0, y = 0;
    int steps = 0;
    while (steps < most && x * x + y * y <= 4.0f) {
        float next = x * x - y * y + re;
        y = 2.0f * x * y + im;
        x = next;
        steps++;
    }
    out[row * columns + column] = steps;
}

__device__ float normal_cdf(float x) { return 0.5f * (1 + erff(x * 0.70710678f)); }

extern "C" __global__ void black_scholes(const float* spot, const float* strike, const float* years,
                                         float* call, float* put, float rate, float vol, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float s = spot[i], k = strike[i], t = years[i], spread = vol * sqrtf(t);
    float d1 = (logf(s / k) + (rate + 0.5f * vol * vol) * t) / spread;
    float discounted = k * expf(-rate * t);
    float price = s * normal_cdf(d1) - discounted * normal_cdf(d1 - spread);
    call[i] = price;
    put[i] = price - s + discounted;
}
"""


class Case(NamedTuple):
    name: str
    kernel: Any
    extent: tuple[int, ...]  # `forall` runs those with two axes; the others get cubes of DIM
    args: Callable[[Any], tuple[Any, ...]]  # from the `Arrays` of a client
    output: Callable[[Any], Any]  # from those, or torch's
    peer_name: str
    peer: Callable[[], object]
    nbytes: int
    targets: tuple[float, float]  # on CUDA and on wgpu
    expected: Callable[[], torch.Tensor] | None = None  # if it is not what the peer gives
    tolerance: float = 1e-4
    outliers: float = 0.0  # the share of items that may differ

    def launcher(self, kernel: Any, checked: bool) -> Any:
        if len(self.extent) > 1:
            return kernel.forall(self.extent, checked=checked)
        return kernel.configure(-(-self.extent[0] // DIM), DIM, checked=checked)


class Arrays(NamedTuple):
    """Flat arrays that the cases take views of: inputs in 0.5 to 1.5, and outputs."""

    x: Any
    y: Any
    out: Any
    second_out: Any
    halves: Any
    halves_out: Any
    integers_out: Any

    @classmethod
    @functools.cache
    def of_torch(cls) -> Arrays:
        torch.manual_seed(0)
        x, y = (torch.rand(ITEMS, device="cuda") + 0.5 for _ in range(2))
        halves = (4 * (x - 1)).half()
        zeros = functools.partial(torch.zeros, device="cuda")
        integers = zeros(ITEMS // 16, dtype=torch.int32)
        return cls(
            x, y, zeros(ITEMS), zeros(ITEMS // 4), halves, torch.zeros_like(halves), integers
        )

    def on(self, client: cubepy.Client) -> Arrays:
        """CUDA works on torch's own memory."""
        if client.name.startswith("cuda"):
            return Arrays(*map(cubepy.from_dlpack, self))

        def copy(name: str, array: torch.Tensor) -> cubepy.Tensor:
            if name.endswith("out"):
                return client.zeros(len(array), array[:1].cpu().numpy().dtype)
            return client.array(array.cpu().numpy())

        return Arrays(*map(copy, self._fields, self))


@cube(launch=True)
def clear(x: Array):
    x[ABSOLUTE_POS] = 0


def _windows(size: int) -> list[slice]:
    """They spread from the first item to the last, and are quick to read on any client."""
    length = min(_WINDOW, size)
    starts = sorted(set(np.linspace(0, size - length, _WINDOWS).astype(int).tolist()))
    return [slice(start, start + length) for start in starts]


def expected_windows(case: Case) -> np.ndarray:
    expected = (case.expected or case.peer)().reshape(-1)
    return torch.cat([expected[window] for window in _windows(len(expected))]).cpu().numpy()


def agrees(case: Case, call: Callable[[], object], output: Any, right: np.ndarray) -> bool:
    clear.forall(output.size)(output)
    call()
    found = np.concatenate(output.client.read(*(output[w] for w in _windows(output.size))))
    close = np.isclose(found, right, rtol=case.tolerance, atol=case.tolerance * abs(right).mean())
    return bool(close.mean() >= 1 - case.outliers)


def prepared(kind: str, wanted: Callable[[str], bool], rounds: int) -> Iterator[Callable]:
    client, theirs = cubepy.client(kind), Arrays.of_torch()
    ours = theirs.on(client)

    def measure(case: Case, contenders: dict[str, Contender]) -> dict[str, Any]:
        return {
            "kernel": case.name,
            "peer": case.peer_name,
            "target": case.targets[kind == "wgpu"],
            "bytes": case.nbytes,
            "seconds": timing.on_gpu(contenders, rounds),
        }

    for case in (case for case in cases(theirs) if wanted(case.name)):
        contenders = {"peer": Contender(case.peer, torch.cuda.synchronize)}
        right = expected_windows(case)
        for mode in ("checked", "unchecked"):
            launcher = case.launcher(case.kernel, mode == "checked")
            contenders[mode] = Contender(functools.partial(launcher, *case.args(ours)), client.sync)
            if not agrees(case, contenders[mode].run, case.output(ours), right):
                sys.exit(f"{case.name} is wrong on {client.name}, {mode}")
        yield functools.partial(measure, case, contenders)


def _matrix(array: Any, rows: int, columns: int) -> Any:
    return array[: rows * columns].reshape(rows, columns)


def cases(t: Arrays) -> Iterator[Case]:
    """`t` holds torch's arrays."""
    for rows, k in ((16384, 16384), (262144, 1024)):
        yield _matvec(t, "as written", kernels.dsl_matvec, rows, k, (0.90, 0.70))
    for rows, k in ((16384, 16384), (262144, 1024), (4096, 4096), (1024, 65536)):
        yield _matvec(t, "reassociated", kernels.matvec_reassociated, rows, k, (0.97, 0.85))
    yield from _elementwise(t)
    yield from _row_kernels(t)
    yield from _neighbours(t)
    yield Case(
        "sum by atomic_add, 2^28",
        kernels.atomic_sum,
        (ITEMS,),
        lambda a: (a.x, a.out[:1]),
        lambda a: a.out[:1],
        "torch.sum",
        lambda: torch.sum(t.x, 0, keepdim=True, out=t.out[:1]),
        4 * ITEMS,
        (0.85, 0.70),
    )
    yield from _arithmetic(t)
    yield from _few_outputs(t)


def _matvec(t: Arrays, how: str, kernel: Any, rows: int, k: int, targets: Any) -> Case:
    w, x, out = _matrix(t.x, rows, k), t.y[:k], t.out[:rows]
    return Case(
        f"matvec {rows}x{k}, {how}",
        kernel,
        (rows,),
        lambda a: (a.x[: rows * k], a.y[:k], a.out[:rows], k, rows),
        lambda a: a.out[:rows],
        "torch.mv",
        lambda: torch.mv(w, x, out=out),
        4 * rows * k,
        targets,
    )


def _gelu(t: Arrays, dtype: str, args: Any, targets: Any, tolerance: float) -> Case:
    x, out = args(t)
    return Case(
        f"GELU {dtype}, 2^28",
        kernels.gelu,
        (ITEMS,),
        args,
        lambda a: args(a)[1],
        "torch gelu",
        lambda: torch.ops.aten.gelu.out(x, out=out),
        2 * x.nbytes,
        targets,
        tolerance=tolerance,
    )


def _elementwise(t: Arrays) -> Iterator[Case]:
    targets = 0.97, 0.90
    yield Case(
        "saxpy, 2^28",
        kernels.saxpy,
        (ITEMS,),
        lambda a: (2.5, a.x, a.y, a.out),
        lambda a: a.out,
        "torch.add",
        lambda: torch.add(t.y, t.x, alpha=2.5, out=t.out),
        12 * ITEMS,
        targets,
    )
    yield _gelu(t, "f32", lambda a: (a.x, a.out), targets, 1e-4)
    yield _gelu(t, "f16", lambda a: (a.halves, a.halves_out), targets, 2e-3)
    shape = 32768, 8192
    x, bias, out = _matrix(t.x, *shape), t.y[: shape[1]], _matrix(t.out, *shape)
    yield Case(
        "bias add, 32768x8192",
        kernels.bias_add,
        shape[::-1],
        lambda a: (_matrix(a.x, *shape), a.y[: shape[1]], _matrix(a.out, *shape)),
        lambda a: a.out,
        "torch.add",
        lambda: torch.add(x, bias, out=out),
        8 * ITEMS,
        targets,
    )


def _softmax(t: Arrays, rows: int, columns: int) -> Case:
    x = _matrix(t.x, rows, columns)
    return Case(
        f"softmax, {rows}x{columns}",
        kernels.softmax,
        (rows,),
        lambda a: (_matrix(a.x, rows, columns), _matrix(a.out, rows, columns)),
        lambda a: a.out,
        "torch.softmax",
        lambda: torch.softmax(x, 1),
        8 * ITEMS,
        (1.0, 0.75),
    )


def _row_kernels(t: Arrays) -> Iterator[Case]:
    rows, columns = shape = 65536, 4096
    x, weight = _matrix(t.x, *shape), t.y[:columns]
    yield _softmax(t, rows, columns)
    yield _softmax(t, ITEMS // 8, 8)
    yield Case(
        "RMS norm, 65536x4096",
        kernels.rms_norm,
        (rows,),
        lambda a: (_matrix(a.x, *shape), a.y[:columns], _matrix(a.out, *shape), 1e-6),
        lambda a: a.out,
        "torch.rms_norm",
        lambda: torch.rms_norm(x, (columns,), weight, 1e-6),
        8 * ITEMS,
        (1.0, 0.75),
    )


def _few_outputs(t: Arrays) -> Iterator[Case]:
    _, columns = shape = 65536, 4096
    for how, kernel, targets in (
        ("as written", kernels.column_sums, (0.7, 0.6)),
        ("reassociated", kernels.column_sums_reassociated, (0.85, 0.7)),
    ):
        yield Case(
            f"column sums 65536x4096, {how}",
            kernel,
            (columns,),
            lambda a: (_matrix(a.x, *shape), a.out[:columns]),
            lambda a: a.out[:columns],
            "torch.sum",
            lambda: torch.sum(_matrix(t.x, *shape), 0, out=t.out[:columns]),
            4 * ITEMS,
            targets,
        )
    yield Case(
        "histogram by atomic_add, 2^28",
        kernels.histogram,
        (ITEMS,),
        lambda a: (a.x, a.integers_out[:256], 0.5, 1.5),
        lambda a: a.integers_out[:256],
        "torch.histc",
        lambda: torch.histc(t.x, 256, 0.5, 1.5),
        4 * ITEMS,
        (1.0, 0.8),
    )


def _neighbours(t: Arrays) -> Iterator[Case]:
    shape = 16384, 16384
    u = _matrix(t.x, *shape)

    def smoothed() -> torch.Tensor:
        sums = u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return torch.nn.functional.pad(0.2 * sums, (1, 1, 1, 1))

    def matrices(a: Arrays) -> tuple[Any, ...]:
        return _matrix(a.x, *shape), _matrix(a.out, *shape)

    def flat(a: Arrays) -> tuple[Any, ...]:
        return a.x, a.out, *shape

    for name, kernel, extent, args, expected in (
        ("5-point stencil", kernels.stencil, shape, matrices, smoothed),
        ("transpose", kernels.transpose, shape, matrices, lambda: u.T),
        ("flat 5-point stencil", kernels.flat_stencil, (ITEMS,), flat, smoothed),
        ("flat transpose", kernels.flat_transpose, (ITEMS,), flat, lambda: u.T),
    ):
        yield Case(
            f"{name}, 16384x16384",
            kernel,
            extent,
            args,
            lambda a: a.out,
            "a device copy",
            lambda: t.out.copy_(t.x),
            8 * ITEMS,
            (0.85, 0.70),
            expected,
        )


def _arithmetic(t: Arrays) -> Iterator[Case]:
    import cupy

    module, side, n = cupy.RawModule(code=_CUDA_C), 4096, ITEMS // 4

    def in_cuda_c(name: str, count: Any, dim: Any, args: Any, out: Any) -> Callable[[], Any]:
        def passed(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor):
                return np.uint64(arg.data_ptr())
            return np.int32(arg) if isinstance(arg, int) else np.float32(arg)

        function, values = module.get_function(name), tuple(map(passed, args))
        return lambda: function(count, dim, values) or out

    steps = t.integers_out
    yield Case(
        "Mandelbrot, 4096x4096",
        kernels.mandelbrot,
        (side, side),
        lambda a: (_matrix(a.integers_out, side, side), MOST_STEPS),
        lambda a: a.integers_out,
        "CUDA C",
        in_cuda_c(
            "mandelbrot", (side // 32, side // 8), (32, 8), (steps, side, side, MOST_STEPS), steps
        ),
        4 * side * side,
        (1.0, 0.80),
        outliers=0.01,  # near the set's edge, one rounding changes the count
    )

    def options(a: Arrays) -> tuple[Any, ...]:
        return a.x[:n], a.y[:n], a.x[n : 2 * n], a.out[:n], a.second_out, RATE, VOLATILITY

    yield Case(
        "Black-Scholes, 2^26",
        kernels.black_scholes,
        (n,),
        options,
        lambda a: a.out[:n],
        "CUDA C",
        in_cuda_c("black_scholes", (n // 256,), (256,), (*options(t), n), t.out[:n]),
        20 * n,
        (1.0, 0.80),
    )
