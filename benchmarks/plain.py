"""Plain kernels beside their peers: `python -m benchmarks.plain [CLIENT...] [--sweep] [--save]`.

On an NVIDIA GPU the peers need torch and CuPy. Each result is checked before it is timed. `--save`
updates benchmarks/results.json, from which `benchmarks.plain_report` makes the table and chart.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cubepy
from benchmarks import plain_report, plain_sweep, timing
from benchmarks.timing import Contender
from cubepy import ABSOLUTE_POS, Array, cube

GPU_CLIENTS = ("cuda", "wgpu")

# Each case of `plain_cpu`: its row in the table, its peer if not the best one, and its target.
CPU_ROWS = {
    "matvec": ("matvec 4096x4096, as written", "numba", 2.0),
    "matvec_reassociated": ("matvec 4096x4096, reassociated", "numpy", 0.9),
    "saxpy": ("saxpy", None, 1.0),
    "gelu": ("GELU f32", None, 1.0),
    "bias_add": ("bias add", None, 1.0),
    "softmax": ("softmax", None, 1.0),
    "rms_norm": ("RMS norm", None, 1.0),
    "stencil": ("5-point stencil", None, 1.0),
    "transpose": ("transpose", None, 1.0),
    "sum": ("sum by atomic_add", "numpy", 1.0),
    "block_sum": ("sum through shared memory", "numba", 1 / 3),
    "mandelbrot": ("Mandelbrot", None, 2.0),
    "black_scholes": ("Black-Scholes", None, 2.0),
}


@cube(launch=True)
def clear(x: Array):
    x[ABSOLUTE_POS] = 0


def on_gpu(client: cubepy.Client, kind: str, rounds: int) -> Iterator[dict[str, Any]]:
    import torch

    from benchmarks import plain_cases

    theirs = plain_cases.Arrays.of_torch()
    ours = theirs.on(client)
    for case in plain_cases.cases(theirs):
        contenders = {"peer": Contender(case.peer, torch.cuda.synchronize)}
        for mode in ("checked", "unchecked"):
            launcher, output = case.launcher(case.kernel, mode == "checked"), case.output(ours)
            contenders[mode] = Contender(functools.partial(launcher, *case.args(ours)), client.sync)
            clear.forall(output.size)(output)
            contenders[mode].run()
            if not plain_cases.agrees(case, output, (case.expected or case.peer)()):
                sys.exit(f"{case.name} is wrong on {client.name}, {mode}")
        yield {
            "kernel": case.name,
            "peer": case.peer_name,
            "target": case.targets[GPU_CLIENTS.index(kind)],
            "bytes": case.nbytes,
            "seconds": timing.on_gpu(contenders, rounds),
        }


def on_cpu(rounds: int) -> Iterator[dict[str, Any]]:
    from benchmarks import plain_cpu

    peers = {n: make() for n, make in plain_cpu.PEERS.items() if importlib.util.find_spec(n)}
    for case, (name, peer, target) in CPU_ROWS.items():
        seconds = plain_cpu.measure(case, peers, rounds)
        rivals = {n: seconds.pop(n) for n in peers if n in seconds}
        if rivals and (peer := peer or min(rivals, key=rivals.__getitem__)) in rivals:
            seconds["peer"] = rivals[peer]
            yield {
                "kernel": name,
                "peer": peer,
                "target": target,
                "seconds": seconds,
                "all": rivals,
            }


def _present() -> list[str]:
    """The CPU, and the GPU clients if their peers are installed."""
    if all(map(importlib.util.find_spec, ("torch", "cupy"))):
        import torch

        if torch.cuda.is_available():
            return [*GPU_CLIENTS, "cpu"]
    return ["cpu"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help="cuda, wgpu or cpu")
    parser.add_argument("--sweep", action="store_true", help="compare with optimize=False instead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", nargs="?", type=Path, const=plain_report.RESULTS, metavar="PATH")
    options = parser.parse_args(argv)
    if unknown := set(options.clients) - {*GPU_CLIENTS, "cpu"}:
        parser.error(f"no such client: {', '.join(unknown)}")
    for kind in options.clients or _present():
        client = cubepy.client(kind)
        if options.sweep:
            found = {"sweep": list(plain_sweep.sweep(client))}
            print(plain_report.sweep_text(kind, found["sweep"]), flush=True)
        else:
            rows = on_cpu(options.rounds) if kind == "cpu" else on_gpu(client, kind, options.rounds)
            cores = f", {os.cpu_count()} cores" * (kind == "cpu")
            found = {"device": client.properties.name + cores, "note": "", "rows": list(rows)}
            print(plain_report.table(kind, found), flush=True)
        if options.save:
            results = plain_report.load(options.save)
            results["clients"].setdefault(kind, {}).update(found)
            options.save.write_text(plain_report.dumps(results))


if __name__ == "__main__":
    main()
