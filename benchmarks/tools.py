"""What `bench`, `profile`, `@autotune` and `load` cost, on the default client or those named."""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile

import numpy as np

import cubepy
from benchmarks.launch import N, dsl_mul, installed, microseconds
from cubepy import Tensor, bf16, f32, tile
from probes import matvec


@tile.kernel
def matmul(c: tile.Partition[bf16], a: Tensor[bf16], b: Tensor[bf16]):
    (rows, columns), acc = c.shape, tile.zeros(c.shape, f32)
    for k in range(tile.num_tiles(a, 1, 64)):
        left = tile.load(a, (tile.index(0), k), (rows, 64))
        acc = tile.mma(left, tile.load(b, (k, tile.index(1)), (64, columns)), acc)
    c.store(acc.astype(bf16))


def exported(client: cubepy.Client, file: str, *options: str) -> cubepy.Export:
    target = client._target
    arch = ["--arch", target.arch] if target.backend == "ptx" else []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cubepy", "export", file, *options, "-o", folder, *arch]
        subprocess.run([*command, "--checked", "--target", target.backend], check=True)
        return cubepy.load(folder)


def overheads(client: cubepy.Client) -> None:
    tensors = [client.ones(N) for _ in range(3)]
    tuned = cubepy.autotune([{"dim": 64}, {"dim": 128}])(dsl_mul)
    launchers = {"a plain launch": dsl_mul.forall(N), "a tuned launch": tuned.forall(N)}
    calls = {name: functools.partial(each, *tensors, N) for name, each in launchers.items()}
    for call in calls.values():
        call()
    plain, times = calls["a plain launch"], microseconds(calls, client.sync)
    with cubepy.profile() as profile:
        times |= microseconds({"a profiled launch": plain}, client.sync, 100)
    for name, figure in times.items():
        print(f"  {name}, on the host: {figure:.1f} us")
    (row,) = profile.kernels
    print(f"  {N} items, by profile: {1e6 * row.seconds / row.calls:.1f} us")
    print(f"  {N} items, by bench: {cubepy.bench(plain)}")
    print(f"  {N} items, by bench with cold=False: {cubepy.bench(plain, cold=False)}")
    if client.name.startswith("cuda") and installed("triton"):
        from triton.testing import do_bench

        milliseconds = do_bench(plain, return_mode="median")
        print(f"  {N} items, by Triton's do_bench: {1e3 * milliseconds:.1f} us")


def compare(title: str, launchers: dict, args: tuple, result: Tensor, expected: float) -> None:
    for name, launcher in launchers.items():
        result.copy_from(0)
        launcher(*args)
        if not np.all(result.numpy() == expected):
            sys.exit(f"{title} is wrong, {name}")
        print(f"  {title}, {name}: {cubepy.bench(functools.partial(launcher, *args))}")


def exports(client: cubepy.Client) -> None:
    n = 8192 if client.properties.is_gpu else 2048
    loaded = exported(client, matvec.__file__, f"-Dk={n}", f"-Drows={n}")
    kernels = {"from source": matvec.dsl_matvec, "loaded": loaded.dsl_matvec}
    launchers = {name: kernel[n // 64, 64] for name, kernel in kernels.items()}
    out = client.empty(n)
    compare(f"matvec {n}x{n}", launchers, (client.ones(n * n), client.ones(n), out, n, n), out, n)
    if client.name.startswith("cuda"):
        loaded = exported(client, __file__, "--spec", "c.shape=(128,256) a.ndim=2 b.ndim=2")
        a, b, c = (client.ones((4096, 4096), bf16) for _ in range(3))
        launchers = {"from source": matmul, "loaded": loaded.matmul}
        compare("matmul bf16 4096^3", launchers, (c.partition((128, 256)), a, b), c, 4096)


def main(names: list[str]) -> None:
    for client in map(cubepy.client, names or [None]):
        print(f"{client.name} ({client.properties.name})")
        overheads(client)
        exports(client)


if __name__ == "__main__":
    main(sys.argv[1:])
