"""Plain kernels beside their peers: `python -m benchmarks.plain [CLIENT...] [--sweep] [--save]`.

On an NVIDIA GPU the peers need torch and CuPy. Everything is compiled and checked before anything
is timed. `--save` updates benchmarks/plain/results.json, from which `benchmarks.plain.report`
makes the tables and the chart. The larger suite is `python -m benchmarks.plain.suite`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cubepy
from benchmarks.plain import report, sweep

GPU_CLIENTS = ("cuda", "wgpu")

Measure = Callable[[], dict[str, Any]]  # times one row of a table


def _present() -> list[str]:
    """The CPU, and the GPU clients if their peers are installed."""
    if all(map(importlib.util.find_spec, ("torch", "cupy"))):
        import torch

        if torch.cuda.is_available():
            return [*GPU_CLIENTS, "cpu"]
    return ["cpu"]


def _prepared(kind: str, options: argparse.Namespace) -> list[Measure]:
    if options.sweep:
        return list(sweep.prepared(cubepy.client(kind)))
    cases = importlib.import_module(f"benchmarks.plain.{'cpu' if kind == 'cpu' else 'gpu'}")
    wanted = functools.partial(_is_wanted, words=options.only)
    return list(cases.prepared(kind, wanted, options.rounds))


def _is_wanted(name: str, words: list[str]) -> bool:
    return not words or any(word.lower() in name.lower() for word in words)


def main(argv: list[str] | None = None, quiet: Any = contextlib.nullcontext) -> None:
    """All timing happens inside `with quiet():`, for callers that share the machine."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help="cuda, wgpu or cpu")
    parser.add_argument("--sweep", action="store_true", help="compare with optimize=False instead")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="rows with a word")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", nargs="?", type=Path, const=report.RESULTS, metavar="PATH")
    options = parser.parse_args(argv)
    if unknown := set(options.clients) - {*GPU_CLIENTS, "cpu"}:
        parser.error(f"no such client: {', '.join(unknown)}")
    if options.only and (options.save or options.sweep):
        parser.error("--only goes with neither --save nor --sweep")
    prepared = {kind: _prepared(kind, options) for kind in options.clients or _present()}
    part = "sweep" if options.sweep else "rows"
    with quiet():
        for kind, measures in prepared.items():
            device = cubepy.client(kind).properties.name
            run = {"client": kind, "device": device, part: [row() for row in measures]}
            print(report.section(run), flush=True)
            if options.save:
                report.save(run, options.save)


if __name__ == "__main__":
    main()
