"""Everyday kernels beside the vendor's library or the roofline. It needs torch."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cubepy
from benchmarks.plain.suite import CASES, HELD_OUT, KINDS, SIZES, Case, measure, select, summary
from benchmarks.plain.suite.worker import Worker, WorkerLost, spread

VERSION = 1
_DRIVER_CACHES = ("CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
_THREAD_COUNTS = ("CUBEPY_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.plain.suite", description=__doc__)
    add = parser.add_argument
    add("client", nargs="?", help="cuda, vulkan, wgpu or cpu; by default, cubepy's own choice")
    add("--only", nargs="+", default=[], metavar="WORD", help="kernels with a word in their name")
    add("--kind", nargs="+", default=[], choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    add("--held-out", action="store_true", help="the kernels that nothing is tuned on, instead")
    add("--modes", nargs="+", choices=measure.MODES, help="by default, written and reassociated")
    add("--size", choices=SIZES, help="by default, full on a GPU and cpu on the CPU")
    add("--one-core", action="store_true", help="compare with the same loop in Numba")
    add("--json", type=Path, metavar="PATH", help="write the results there, after each kernel")
    add("--explain", action="store_true", help="add each launch's explanation to those results")
    add("--jobs", type=int, help="processes that compile; by default, 3 for every 4 cores")
    add("--seconds", type=float, default=0.03, help="about how long each timing takes")
    add("--timeout", type=float, default=60, help="seconds after which a kernel has failed")
    return parser


def _run(options: argparse.Namespace, cases: list[Case], cache: str) -> dict[str, Any]:
    is_gpu = not options.client.startswith("cpu")
    size = options.size or ("full" if is_gpu else "cpu")
    modes = options.modes or ["written", "reassociated"][: 1 if options.one_core else 2]
    settings = measure.Settings(
        options.client, size, options.one_core, options.explain, options.seconds, cache
    )
    # The workers inherit these.
    os.environ.update(dict.fromkeys(_DRIVER_CACHES, cache), CUBEPY_CACHE="1")
    os.environ.update(dict.fromkeys(_THREAD_COUNTS if options.one_core else (), "1"))

    def workers(count: int, prepare: Any) -> list[Worker]:
        return [Worker(options.timeout, prepare, settings) for _ in range(max(count, 1))]

    start, launches = time.perf_counter(), [(case.name, mode) for case in cases for mode in modes]
    jobs = min(options.jobs or cubepy.client("cpu").properties.processors * 3 // 4, len(launches))
    # Timings on one core can run side by side, as long as they leave each other memory bandwidth.
    timers = workers(jobs // 3 if options.one_core else 1, measure.start_timer)
    compilers = workers(jobs, measure.start_compiler)
    results = spread(compilers, measure.compile_case, [(settings, *each) for each in launches])
    compiled = dict(zip(launches, results, strict=True))
    device = timers[0].call(measure.device_name, settings)
    print(f"compiled in {time.perf_counter() - start:.0f} s\n{summary.heading(modes)}", flush=True)

    run = {"version": VERSION, "client": options.client, "device": device, "size": size}
    run |= {"one_core": options.one_core, "held_out": options.held_out, "means": {}, "rows": []}
    tasks = [
        (settings, case.name, [mode for mode in modes if "error" not in compiled[case.name, mode]])
        for case in cases
    ]
    for case, timed in zip(cases, spread(timers, measure.time_case, tasks), strict=True):
        row = {"name": case.name, "kind": case.kind, "is_ragged": case.is_ragged}
        lost = timed if "error" in timed else {}
        row |= {mode: timed.get(mode, lost) | compiled[case.name, mode] for mode in modes}
        run["rows"].append(row)
        run["means"] = {mode: summary.means(run["rows"], mode, is_gpu) for mode in modes}
        print(summary.line(row, modes), flush=True)
        if options.json:
            options.json.write_text(json.dumps(run, indent=1) + "\n")
    print(f"\n{summary.text(run)}\ntook {time.perf_counter() - start:.0f} s", flush=True)
    return run


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    options.client = options.client or ("cpu" if options.one_core else cubepy.client().name)
    if options.one_core and not options.client.startswith("cpu"):
        parser.error("--one-core is for the cpu client")
    kinds = options.kind
    if not (kinds or options.only or options.one_core):
        kinds = [name for name, kind in KINDS.items() if kind.weight]
    if not (cases := select(options.only, kinds, HELD_OUT if options.held_out else CASES)):
        parser.error("no kernel has such a name and kind")
    with tempfile.TemporaryDirectory() as cache:
        try:
            return int(bool(summary.failures(_run(options, cases, cache))))
        except WorkerLost as error:
            sys.exit(f"A worker could not start. {error}")


if __name__ == "__main__":
    sys.exit(main())
