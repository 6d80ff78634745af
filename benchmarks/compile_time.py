"""How compile time grows with a kernel's size, and how soon a kernel past a limit is refused.

    python -m benchmarks.compile_time [--size 100] [--targets spirv ptx] [SHAPE...]

Times are CPU seconds, the best of a few runs, with no cache. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import linecache
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from cubepy import CompileError
from cubepy.compiler import Options, driver
from cubepy.launch.export import export_request, export_target

MOST_GROWTH = 15  # for ten times the statements
MOST_PROBE_SECONDS = 0.030
MOST_REFUSAL_SECONDS = 2.0

_HEAD = """\
from cubepy import *
@cube
def branching(v, depth):
    return v if depth == 0 else branching(v + 1, depth - 1) * branching(v - 1, depth - 1)
@cube
def endless(v):
    return endless(v + 1) if v else v
@cube(launch=True)
def kernel(x: Array[f32], n: Array[i32]):
    i = ABSOLUTE_POS
    a, k = x[i], n[i]
"""


def _nest(n: int) -> list[str]:
    return [
        f"for p in range(k + {n}):",
        "    for q in range(p):",
        "        for r in range(q):",
        "            a += x[r]",
    ]


# Each gives the lines for one more step of a kernel's size.
SHAPES: dict[str, Callable[[int], list[str]]] = {
    "straight": lambda n: [f"a = a * {n}.5 + x[i + {n}]"],
    "ifs": lambda n: [f"if n[{n}] > k:", f"    x[i] = a = a * {n}.5"],
    "returns": lambda n: [f"if n[{n}] > k: return", f"x[i] = a = a * {n}.5"],
    "variables": lambda n: [f"v{n} = a * {n}.5", f"if k > {n}: v{n} = x[{n}]", f"a += v{n}"],
    "loops": _nest,
}

PAST_A_LIMIT = {
    "unrolled copies": ["for p in unroll(range(10**6)): a += p"],
    "nested unrolling": ["for p in unroll(range(999)):", "    for q in unroll(range(99)): a += q"],
    "unrolled size": ["for p in unroll(range(16000)): a += x[p] * x[i - p] / x[i + p] - x[2 * p]"],
    "call depth": ["a = endless(k)"],
    "calls": ["a = branching(a, 30)"],
    "nesting": ["if k == 0: a = x[0]", *(f"elif k == {n}: a = x[{n}]" for n in range(1, 300))],
    "shared memory": ["s = shared(f32, 1 << 20)", "s[k] = a", "a = s[i]"],
    "size, late": ["for p in unroll(range(9000)):", "    if p > 8000: a += branching(a, 4)"],
}

_numbers = itertools.count()


def define(source: str) -> Any:
    """A new kernel each time, and a new constant in it, so that no cache can answer."""
    number = next(_numbers)
    source = source.replace("UNIQUE", str(number))
    file = f"<benchmark {number}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": "kernels"}
    exec(compile(source, file, "exec"), names)
    return names["kernel"]


def with_body(lines: list[str]) -> str:
    return _HEAD + "".join(f"    {line}\n" for line in [*lines, "x[i] = a + UNIQUE"])


def seconds(source: str, target: str, runs: int, rewrite: bool = True, **values: Any) -> float:
    """The target `frontend` stops at the first IR."""
    best = float("inf")
    for _ in range(runs):
        kernel, start = define(source), time.process_time()
        if target == "frontend":
            ptx = export_target("ptx", None)
            driver.lower(export_request(kernel, Options(), ptx, values, 64, True, True))
        else:
            kernel.compile(target, values, rewrite=rewrite)
        best = min(best, time.process_time() - start)
    return best


def growth(shapes: list[str], targets: list[str], size: int) -> bool:
    met = True
    for shape, target in itertools.product(shapes, targets):
        small, large = (
            seconds(
                with_body([line for n in range(count) for line in SHAPES[shape](n)]), target, runs
            )
            for count, runs in ((size, 3), (10 * size, 1))
        )
        met &= large <= MOST_GROWTH * small
        print(
            f"{shape:10} {target:9} {small:7.3f} s {large:7.3f} s {large / small:5.1f}x", flush=True
        )
    return met


def probes() -> bool:
    head = "from cubepy import *\n@cube(launch_unchecked=True)\n"
    sources = {
        "multiply": """\
def kernel(x: Array[F], w: Array[F], out: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n + UNIQUE * 4:
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * w[ABSOLUTE_POS]
""",
        "matvec": """\
def kernel(w: Array[F], x: Array[F], out: Array[F], n: Comptime[int]):
    row = ABSOLUTE_POS
    if row < n + UNIQUE * 4:
        acc = 0.0
        for i in range(n):
            acc += w[row * n + i] * x[i]
        out[row] = acc
""",
    }
    met = True
    for (name, source), target in itertools.product(sources.items(), ("spirv", "ptx")):
        plain, rewritten = (seconds(head + source, target, 5, r, n=4096) for r in (False, True))
        met &= plain < MOST_PROBE_SECONDS
        times = f"{plain * 1000:6.1f} ms as written {rewritten * 1000:6.1f} ms rewritten"
        print(f"{name:10} {target:9} {times}", flush=True)
    return met


def refusals() -> bool:
    met = True
    for name, lines in PAST_A_LIMIT.items():
        kernel, start = define(with_body(lines)), time.process_time()
        try:
            kernel.compile("spirv")
        except CompileError as error:
            took = time.process_time() - start
            met &= took < MOST_REFUSAL_SECONDS
            print(f"{name:20} {took:6.3f} s  {error.message}", flush=True)
        else:
            met = False
            print(f"{name:20} was not refused")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description="How compile time grows with a kernel's size.")
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(SHAPES)}; then nothing else runs")
    parser.add_argument("--size", type=int, default=100, help="steps in the smaller kernel")
    parser.add_argument("--targets", nargs="+", default=["frontend", "spirv", "ptx", "cpu"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["CUBEPY_CACHE_DIR"]:
        met = [] if options.shapes else [probes(), refusals()]
        met.append(growth(options.shapes or list(SHAPES), options.targets, options.size))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
