"""Shows whether a change to the compiler changes the code that it generates. It needs no GPU.

    python scripts/snapshot_code.py write DIR      # before the change
    python scripts/snapshot_code.py compare DIR    # after it: prints the differences

It compiles the benchmarks' kernels and the library as real launches would, for an H100 (PTX),
Vulkan (SPIR-V) and the CPU (LLVM IR), and runs none of them. File paths and line numbers are left
out of the code. To snapshot another checkout's compiler, put that checkout on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cubepy
from cubepy import bf16, f16, f32, f64, i8, i32, i64, kernels
from cubepy.codegen.abi import Program
from cubepy.codegen.targets import cpu_target, ptx_target, spirv_target
from cubepy.ir.target import Target
from cubepy.runtime.cpu.client import CpuClient

Case = tuple[str, Callable[[], object]]  # a name, and a function that launches kernels

_WGPU_FEATURES = ["f64", "i64", "planes", "atomic_f32", "atomic_i64", "coherent", "push_constants"]
# The name of each client that is imitated, and its target.
DEVICES: dict[str, tuple[str, Callable[[], Target]]] = {
    "ptx": ("cuda:0", lambda: ptx_target("sm_90", ["host_memory"], processors=132)),
    "spirv": ("wgpu:0", lambda: spirv_target([*_WGPU_FEATURES, "fma"], least_plane=32)),
    "cpu": ("cpu:0", cpu_target),
}
# Debug information in PTX, SPIR-V assembly and LLVM IR.
_SOURCE_LINES = re.compile(r"^\s*(\.(loc|file)\s|Op(No)?Line\b|%\w+ = OpString\b).*\n", re.M)


class CompilingClient(CpuClient):
    """Compiles each launch for `target` and keeps the code, but runs nothing."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        is_gpu = target.backend != "cpu"
        processors = (target.processors or None) if is_gpu else 16
        self.properties = dataclasses.replace(self.properties, is_gpu=is_gpu, processors=processors)
        self.programs: list[Program] = []

    def _load(self, program: Program) -> Callable[..., None]:
        self.programs.append(program)
        return lambda *arguments: None


def plain_cases(client: cubepy.Client) -> Iterator[Case]:
    from benchmarks.plain import kernels as plain

    n = 2048
    x, y, z, u, v = (client.empty(n * n) for _ in range(5))
    a, b, row, short = x.reshape(n, n), y.reshape(n, n), z[:n], (n * n // 4, 4)
    counts = client.empty((n, n), i32)
    launches: list[tuple[str, Any, tuple[Any, ...]]] = [
        ("dsl_matvec", n, (x, row, u[:n], n, n)),
        ("matvec_reassociated", n, (x, row, u[:n], n, n)),
        ("saxpy", n * n, (2.0, x, y, z)),
        ("gelu", n * n, (x, y)),
        ("bias_add", (n, n), (a, row, b)),
        ("softmax", n, (a, b)),
        ("softmax", short[0], (x.reshape(short), y.reshape(short))),
        ("rms_norm", n, (a, row, b, 1e-6)),
        ("stencil", (n, n), (a, b)),
        ("transpose", (n, n), (a, b)),
        ("flat_stencil", n * n, (x, y, n, n)),
        ("flat_transpose", n * n, (x, y, n, n)),
        ("atomic_sum", n * n, (x, row)),
        ("column_sums", n, (a, row)),
        ("column_sums_reassociated", n, (a, row)),
        ("histogram", n * n, (x, counts[0, :256], 0.0, 1.0)),
        ("mandelbrot", (n, n), (counts, 100)),
        ("black_scholes", n * n, (x, y, z, u, v, 0.02, 0.3)),
    ]
    for name, extent, arguments in launches:
        for suffix, checked in (("", False), ("-checked", True)):
            launcher = getattr(plain, name).forall(extent, checked=checked)
            yield f"plain-{name}{suffix}", partial(launcher, *arguments)


def tile_cases(client: cubepy.Client) -> Iterator[Case]:
    from benchmarks import tile_kernels as tiles

    n = 4096
    x, y, z = (client.empty((n, n)) for _ in range(3))
    rows = z.partition((1, n))
    yield "tile-add", partial(tiles.add, rows, x, y)
    yield "tile-softmax", partial(tiles.softmax, rows, x)
    yield "tile-layer_norm", partial(tiles.layer_norm, rows, x, y[0], y[1])
    yield "tile-transpose", partial(tiles.transpose, z.partition((64, 64)), x)
    yield "tile-cumsum", partial(tiles.cumsum, rows, x)


def library_cases(client: cubepy.Client) -> Iterator[Case]:
    x, vector = client.empty((1024, 1024)), client.empty(1024)
    for name in ("sum", "max", "argmax", "cumsum", "softmax", "layer_norm", "rms_norm"):
        yield f"library-{name}", partial(getattr(kernels, name), x)
    yield "library-sum-columns", partial(kernels.sum, client.empty((1024, 1024), i64), 0)
    yield "library-transpose", partial(kernels.transpose, x)
    yield "library-matvec", partial(kernels.matvec, x, vector)
    yield "library-histogram", partial(kernels.histogram, x, 256, (0.0, 1.0))
    yield "library-sort", partial(kernels.sort, x, None)
    yield "library-argsort", partial(kernels.argsort, x)
    for generate in (kernels.random_uniform, kernels.random_normal):
        yield f"library-{generate.__name__}", partial(generate, 4096, seed=1, client=client)
    for dtype in (f32, f64, bf16, i8):
        a = client.empty((1024, 1024), dtype)
        yield f"library-matmul-{dtype}", partial(kernels.matmul, a, a)
    ragged = client.empty((100, 100), f16)
    yield "library-matmul-ragged", partial(kernels.matmul, ragged, ragged.T)
    yield "library-matmul-tf32", partial(kernels.matmul, x, x, tf32=True)
    for dtype in (f32, f16):
        q = client.empty((2, 8, 1024, 64), dtype)
        yield f"library-attention-{dtype}", partial(kernels.attention, q, q, q, causal=True)


def generated(targets: list[str], pattern: str) -> Iterator[tuple[str, str]]:
    """A file name and the code, for each program that the matching cases compile."""
    for backend in targets:
        device, target = DEVICES[backend]
        client, seen = CompilingClient(device, target()), Counter[str]()
        for name, launch in (*plain_cases(client), *tile_cases(client), *library_cases(client)):
            if re.search(pattern, name):
                launch()
            while client.programs:
                seen[name] += 1
                code = _SOURCE_LINES.sub("", client.programs.pop(0).describe())
                yield f"{name}.{seen[name]}.{backend}", code


def compare(folder: Path, found: dict[str, str], targets: list[str], pattern: str) -> int:
    """Prints the differences from the snapshot in `folder`. Returns how many programs differ."""
    saved = {
        path.name: path.read_text()
        for backend in targets
        for path in folder.glob(f"*.{backend}")
        if re.search(pattern, path.name.partition(".")[0])
    }
    changed = sorted(name for name in saved | found if saved.get(name) != found.get(name))
    for name in changed:
        before, after = (side.get(name, "").splitlines(keepends=True) for side in (saved, found))
        sys.stdout.writelines(difflib.unified_diff(before, after, str(folder / name), name))
    print(f"{len(changed)} of {len(saved | found)} programs differ", *changed, sep="\n  ")
    return len(changed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["write", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    options = parser.parse_args()
    os.environ["CUBEPY_CACHE"] = "0"
    sys.path.insert(0, str(Path(__file__).parents[1]))  # the benchmarks are this checkout's
    if not (found := dict(generated(options.targets, options.only))):
        parser.error(f"no case matches {options.only!r}")
    if options.action == "compare":
        return int(compare(options.folder, found, options.targets, options.only) > 0)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, code in found.items():
        (options.folder / name).write_text(code)
    print(f"wrote {len(found)} programs from {Path(cubepy.__file__).parent} to {options.folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
