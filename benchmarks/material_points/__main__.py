"""python -m benchmarks.material_points [CLIENT] [--particles N] [--threads N]"""

from __future__ import annotations

import argparse
import importlib
import os
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np

import cubepy
from benchmarks import timing
from benchmarks.launch import installed

EXAMPLE = Path(__file__).parents[2] / "examples" / "material_points.py"
PEERS = {"Warp": ("warp", "in_warp"), "Taichi": ("taichi", "in_taichi"), "CUDA C": ("cupy", "in_c")}
CHECKED_STEPS = 3


class Simulation:
    def __init__(self, start, example, client):
        shape, self.example, self.wait = (example["CELLS"],) * 3, example, client.sync
        grids = client.zeros((*shape, 4), np.float32), client.empty((*shape, 3), np.float32)
        self.state = client.array(start), *grids

    def step(self):
        self.example["step"](*self.state)

    def particles(self):
        return self.state[0].numpy()


def deformed_block(example, n):
    """Particles in no order, each strained by about a tenth, so that the SVD has work to do."""
    random, start = np.random.default_rng(0), np.zeros(n, example["Particle"])
    start["x"], start["v"] = random.uniform(0.2, 0.8, (n, 3)), random.normal(0, 0.1, (n, 3))
    start["strain"] = np.eye(3) + random.normal(0, 0.05, (n, 3, 3))
    return start


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("client", nargs="?")
    parser.add_argument("--particles", type=int)
    parser.add_argument("--threads", type=int, help="on the CPU, where Warp always has one")
    options = parser.parse_args()
    if options.threads:
        os.environ["CUBEPY_THREADS"] = os.environ["TI_CPU_MAX_NUM_THREADS"] = str(options.threads)
    cache = tempfile.TemporaryDirectory()  # empty, so that the first step compiles
    os.environ.update(
        CUBEPY_CACHE_DIR=cache.name, WARP_CACHE_PATH=cache.name, CUPY_CACHE_DIR=cache.name
    )
    client, example = cubepy.client(options.client), runpy.run_path(str(EXAMPLE))
    device = client.name.partition(":")[0]
    n = options.particles or (1 << 20 if client.properties.is_gpu else 1 << 17)
    start = deformed_block(example, n)

    simulations = {"cubepy": Simulation(start, example, client)}
    for name, (package, module) in PEERS.items():
        if installed(package) and device in (("cuda",) if package == "cupy" else ("cuda", "cpu")):
            peer = importlib.import_module(f"{__package__}.{module}")
            simulations[name] = peer.Simulation(start, example, device)
    first, results = {}, {}
    for name, simulation in simulations.items():
        began = time.process_time()
        simulation.step()
        simulation.wait()
        first[name] = time.process_time() - began
        for _ in range(CHECKED_STEPS - 1):
            simulation.step()
        results[name] = simulation.particles()
        for field in ("x", "v", "strain"):
            np.testing.assert_allclose(results[name][field], results["cubepy"][field], atol=2e-3)

    contenders = {name: timing.Contender(s.step, s.wait) for name, s in simulations.items()}
    if client.properties.is_gpu:
        times = timing.on_gpu(contenders)
    else:
        clock = time.process_time if options.threads == 1 else time.perf_counter
        times = {name: timing.briefly_on_cpu(c, 1.5, clock) for name, c in contenders.items()}
    print(f"{n} particles and {example['CELLS']}^3 nodes on {client.properties.name}")
    for name, seconds in times.items():
        print(
            f"  {name:8} {1e3 * seconds:8.3f} ms a step; cubepy's speed is "
            f"{seconds / times['cubepy']:.2f} of it; the first took {first[name]:.1f} s of CPU"
        )


if __name__ == "__main__":
    main()
