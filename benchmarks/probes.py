"""The probe kernels, as written and unchecked with dim 64, beside the peers of each device."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import cubepy
from benchmarks import timing
from benchmarks.timing import Contender
from probes.elementwise import dsl_mul
from probes.matvec import dsl_matvec

TARGETS = {"cuda": 0.97, "wgpu": 0.90, "cpu": 0.95}  # for dsl_mul: speed over the best peer's


class Row(NamedTuple):
    client: str
    work: str
    nbytes: int
    seconds: dict[str, float]
    target: float | None = None

    def __str__(self) -> str:
        rates = {name: self.nbytes / seconds / 1e9 for name, seconds in self.seconds.items()}
        ours = rates.pop("cubepy")
        peers = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
        cells = [self.client, self.work, f"{ours:.1f}", peers, f"{ours / max(rates.values()):.2f}"]
        return f"| {' | '.join(cells)} | {f'{self.target:.2f}' if self.target else '-'} |"


@functools.cache
def _numba_kernels() -> dict[str, Callable[..., None]]:
    if importlib.util.find_spec("numba") is None:
        return {}
    import numba

    def multiply(x, w, out):
        for i in numba.prange(out.size):
            out[i] = x[i] * w[i]

    def matvec(w, x, out):
        for row in numba.prange(out.size):
            total = np.float32(0)
            for i in range(x.size):
                total += w[row, i] * x[i]
            out[row] = total

    return {f.__name__: numba.njit(parallel=True)(f) for f in (multiply, matvec)}


def _torch_on_gpu() -> Any:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _peers(client: cubepy.Client, work: str, *arrays: np.ndarray) -> dict[str, Contender]:
    if client.properties.is_gpu and (torch := _torch_on_gpu()):
        x, y, z = (torch.from_numpy(array).cuda() for array in arrays)
        function = {"multiply": torch.mul, "matvec": torch.mv}[work]
        return {"torch": Contender(lambda: function(x, y, out=z), torch.cuda.synchronize)}
    functions = {"NumPy": {"multiply": np.multiply, "matvec": np.matmul}[work]}
    if kernels := _numba_kernels():
        functions["Numba"] = kernels[work]
    return {name: Contender(functools.partial(f, *arrays)) for name, f in functions.items()}


def measure(client: cubepy.Client) -> Iterator[Row]:
    on_gpu, kind = client.properties.is_gpu, client.name.partition(":")[0]
    most = client.properties.max_tensor_bytes // 4
    # On wgpu, the largest size that it binds.
    n = min(1 << (24 if not on_gpu else 29 if kind == "wgpu" else 28), most) // 64 * 64
    side = min(16384 if on_gpu else 4096, int(n**0.5))
    data = np.random.default_rng(0).random(n, np.float32)
    time = timing.on_gpu if on_gpu else timing.on_cpu

    a, b = data, data[::-1].copy()
    x, w, out = client.array(a), client.array(b), client.zeros(n)
    multiply = dsl_mul.configure(n // 64, 64, checked=False)
    ours = Contender(functools.partial(multiply, x, w, out, n), client.sync)
    ours.run()
    if not np.array_equal(out.numpy(), right := a * b):
        sys.exit(f"dsl_mul is wrong on {client.name}")
    seconds = time({"cubepy": ours} | _peers(client, "multiply", a, b, right))
    target = TARGETS.get(kind) if on_gpu or kind == "cpu" else None
    yield Row(client.name, f"dsl_mul, {n:,} f32", 12 * n, seconds, target)

    a, b = data[: side * side].reshape(side, side), data[:side].copy()
    w, x, out = x[: side * side], client.array(b), client.zeros(side)
    matvec = dsl_matvec.configure(-(-side // 64), 64, checked=False)
    ours = Contender(functools.partial(matvec, w, x, out, side, side), client.sync)
    ours.run()
    if not np.allclose(out.numpy(), right := a @ b, rtol=1e-4):
        sys.exit(f"dsl_matvec is wrong on {client.name}")
    seconds = time({"cubepy": ours} | _peers(client, "matvec", a, b, right))
    yield Row(client.name, f"dsl_matvec, {side}x{side}", 4 * side * side, seconds)


def main(names: list[str]) -> None:
    """On the clients named, or else on the CPU and every GPU client."""
    clients = list(map(cubepy.client, names))
    for name in () if names else TARGETS:
        try:
            client = cubepy.client(name)
        except cubepy.DeviceError:
            continue
        clients += [client] * (name == "cpu" or client.properties.is_gpu)
    for client in clients:
        print(f"{client.name}: {client.properties.name}")
    print("\n| client | kernel | GB/s | peers, GB/s | over the best peer | target |")
    print("| --- | --- | --: | --- | --: | --: |")
    for client in clients:
        for row in measure(client):
            print(row, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
