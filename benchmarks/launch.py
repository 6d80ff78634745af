"""What the host pays: for a launch, for reading many tensors, and to reach a first result.

    python -m benchmarks.launch [--clients cuda,vulkan,wgpu,cpu] [--only launch,read,start]

Peers that are not installed are left out.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, cube

N = 256
CALLS = 500  # few enough that no device's queue fills

Call = Callable[[], object]


@cube(launch_unchecked=True)
def dsl_mul(x: Array[F], w: Array[F], out: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n:
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * w[ABSOLUTE_POS]


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def microseconds(calls: Mapping[str, Call], wait: Call, repeats: int = CALLS) -> dict[str, float]:
    """For one call on the host: the least over interleaved rounds."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(9):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats * 1e6)
    wait()
    return best


def report(title: str, times: Mapping[str, float], *targets: tuple[str, str, float]) -> None:
    """Each target is ours, the peer, and the greatest ratio between them that meets it."""
    print(title)
    for name, figure in times.items():
        print(f"  {name:44} {figure:9.2f}")
    for ours, peer, most in targets:
        if ours in times and peer in times:
            ratio = times[ours] / times[peer]
            verdict = "met" if ratio <= most else "MISSED"
            print(f"  {ours} / {peer}: {ratio:.2f}, target at most {most:.2f}: {verdict}")


def checked(call: Call, read: Callable[[], np.ndarray]) -> Call:
    call()
    assert np.array_equal(read(), np.full(N, 6, np.float32))
    return call


def ours_on(client: cubepy.Client) -> Call:
    x, w, out = client.full(N, 2), client.full(N, 3), client.zeros(N)
    return checked(lambda: dsl_mul[4, 64](x, w, out, N), out.numpy)


def launch_on_cuda(client: cubepy.Client) -> None:
    calls = {"cubepy": ours_on(client)}
    if installed("torch"):
        import torch

        def on_torch(launch: Callable[..., Call]) -> Call:
            x, w, out = (torch.full((N,), value, device="cuda") for value in (2.0, 3.0, 0.0))
            return checked(launch(x, w, out), lambda: out.cpu().numpy())

        calls["cubepy, torch tensors"] = on_torch(
            lambda x, w, out: lambda: dsl_mul[4, 64](x, w, out, N)
        )
        calls["torch.mul"] = on_torch(lambda x, w, out: lambda: torch.mul(x, w, out=out))
        if installed("triton"):
            from benchmarks.launch_triton import multiply

            calls["Triton"] = on_torch(lambda x, w, out: lambda: multiply[(4,)](x, w, out, N, 64))
    report(
        f"a warm launch on {client.name}, us",
        microseconds(calls, client.sync),
        ("cubepy", "torch.mul", 1),
        ("cubepy", "Triton", 0.5),
        ("cubepy, torch tensors", "Triton", 1),
    )


def launch_on_cpu(client: cubepy.Client) -> None:
    def on_numpy(launch: Callable[..., Call]) -> Call:
        x, w, out = (np.full(N, value, np.float32) for value in (2, 3, 0))
        return checked(launch(x, w, out), lambda: out)

    calls = {"cubepy": ours_on(client)}
    calls["cubepy, NumPy arrays"] = on_numpy(
        lambda x, w, out: lambda: dsl_mul.launch(client, 4, 64, x, w, out, N)
    )
    if installed("numba"):
        import numba

        @numba.njit(parallel=True)
        def multiply(x, w, out, n):
            for i in numba.prange(n):
                out[i] = x[i] * w[i]

        calls["Numba, parallel"] = on_numpy(lambda x, w, out: lambda: multiply(x, w, out, N))
    if installed("warp"):
        from benchmarks.launch_warp import launcher

        calls["Warp"] = on_numpy(launcher)
    report(
        f"a warm launch on {client.name}, us",
        microseconds(calls, client.sync),
        ("cubepy", "Numba, parallel", 1),
        ("cubepy, NumPy arrays", "Warp", 0.5),
    )


WGSL = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> w: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) at: vec3<u32>) { out[at.x] = x[at.x] * w[at.x]; }
"""


def launch_on_wgpu(client: cubepy.Client) -> None:
    import wgpu

    adapters = wgpu.gpu.enumerate_adapters_sync()
    device = next(a for a in adapters if a.info["device"] == client.properties.name)
    device = device.request_device_sync()
    buffers = [
        device.create_buffer_with_data(data=np.full(N, v, np.float32), usage="STORAGE|COPY_SRC")
        for v in (2, 3, 0)
    ]
    stage = {"module": device.create_shader_module(code=WGSL), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    group = device.create_bind_group(
        layout=pipeline.get_bind_group_layout(0),
        entries=[{"binding": n, "resource": {"buffer": b}} for n, b in enumerate(buffers)],
    )

    def encode_and_submit() -> None:
        encoder = device.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        work.dispatch_workgroups(4)
        work.end()
        device.queue.submit([encoder.finish()])

    def read() -> np.ndarray:
        return np.frombuffer(device.queue.read_buffer(buffers[2]), np.float32)

    calls = {"cubepy": ours_on(client), "encode and submit": checked(encode_and_submit, read)}
    report(
        f"a warm launch on {client.name}, with its share of a submission, us",
        microseconds(calls, lambda: (client.sync(), read()), 520),
        ("cubepy", "encode and submit", 0.5),
    )


def launch_on_vulkan(client: cubepy.Client) -> None:
    peer = cubepy.client("wgpu")
    calls = {"cubepy": ours_on(client), "cubepy through wgpu": ours_on(peer)}
    report(
        f"a warm launch on {client.name}, with its share of a submission, us",
        microseconds(calls, lambda: (client.sync(), peer.sync()), 520),
        ("cubepy", "cubepy through wgpu", 1),
    )


def read_many(client: cubepy.Client) -> None:
    tensors = [client.full(16, n) for n in range(100)]
    assert all((array == n).all() for n, array in enumerate(client.read(*tensors)))
    calls = {
        "at once": lambda: client.read(*tensors),
        "one by one": lambda: [tensor.numpy() for tensor in tensors],
    }
    targets = [] if client.name.startswith("cpu") else [("at once", "one by one", 0.2)]
    title = f"reading 100 small tensors on {client.name}, us"
    report(title, microseconds(calls, client.sync, 2), *targets)


OURS_FIRST = """
import sys
import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, cube

@cube(launch=True)
def dsl_mul(x: Array[F], w: Array[F], out: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n:
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * w[ABSOLUTE_POS]

client = cubepy.client()
x, w, out = client.full(256, 2), client.full(256, 3), client.zeros(256)
dsl_mul[4, 64](x, w, out, 256)
assert (out.numpy() == 6).all()
print("LLVM loaded" if "llvmlite" in sys.modules else "no LLVM", flush=True)
"""
TRITON_FIRST = """
import torch
from benchmarks.launch_triton import multiply

x, w, out = (torch.full((256,), value, device="cuda") for value in (2.0, 3.0, 0.0))
multiply[(4,)](x, w, out, 256, 64)
assert (out.cpu() == 6).all()
print("cold", flush=True)
"""


def first_result(client: cubepy.Client) -> None:
    def run(program: str, folder: str) -> tuple[str, float]:
        (script := Path(folder, "first.py")).write_text(program)
        caches = ("CUBEPY_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {name: str(Path(folder, name)) for name in caches}
        environment |= {"CUBEPY_DEVICE": client.name, "PYTHONPATH": os.pathsep.join(paths)}
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            note, seconds = process.stdout.readline().strip(), time.perf_counter() - start
        assert process.returncode == 0
        return note, seconds

    times = {}
    with tempfile.TemporaryDirectory() as folder:
        times["cubepy, cold"] = run(OURS_FIRST, folder)[1]
        note, seconds = run(OURS_FIRST, folder)
        times[f"cubepy, warm ({note})"] = seconds
    if client.name.startswith("cuda") and installed("triton"):
        with tempfile.TemporaryDirectory() as folder:
            times["Triton, cold"] = run(TRITON_FIRST, folder)[1]
    title = f"from a new process to the first result on {client.name}, s"
    report(title, times, ("cubepy, cold", "Triton, cold", 1 / 3))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", default="cuda,vulkan,wgpu,cpu")
    parser.add_argument("--only", default="launch,read,start")
    options = parser.parse_args(arguments)
    for name in options.clients.split(","):
        try:
            client = cubepy.client(name)
        except cubepy.DeviceError as error:
            print(f"{name}: skipped: {error}")
            continue
        on_gpus = {"cuda": launch_on_cuda, "vulkan": launch_on_vulkan, "wgpu": launch_on_wgpu}
        launch = on_gpus.get(name.partition(":")[0], launch_on_cpu)
        parts = {"launch": launch, "read": read_many, "start": first_result}
        for part in options.only.split(","):
            parts[part](client)


if __name__ == "__main__":
    main()
