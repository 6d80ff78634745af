"""Dispatches the probe kernels' SPIR-V with wgpu alone: it never imports cubepy.

    cubepy dump-spirv probes/elementwise.py -o spv
    cubepy dump-spirv probes/matvec.py -o spv
    python probes/foreign_host.py spv

With no folder it runs those two commands first. It exits with 1 if a result is wrong.
"""

import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import wgpu


def dispatch(device, module: Path, inputs: list[np.ndarray], units: int) -> np.ndarray:
    """Binds two inputs and an output at 0, 1 and 2, as the manifest says, and gives the output."""
    manifest = json.loads(module.with_suffix(".json").read_text())
    usage = "STORAGE|COPY_SRC"
    buffers = [device.create_buffer_with_data(data=data, usage=usage) for data in inputs]
    buffers.append(device.create_buffer(size=4 * units, usage=usage))
    stage = {
        "module": device.create_shader_module(code=module.read_bytes()),
        "entry_point": manifest["entry_point"],
    }
    pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
    entries = [
        {"binding": binding["binding"], "resource": {"buffer": buffer}}
        for binding, buffer in zip(manifest["bindings"], buffers, strict=True)
    ]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    encoder = device.create_command_encoder()
    work = encoder.begin_compute_pass()
    work.set_pipeline(pipeline)
    work.set_bind_group(0, group)
    work.dispatch_workgroups(-(-units // manifest["cube_dim"][0]))
    work.end()
    device.queue.submit([encoder.finish()])
    return np.frombuffer(device.queue.read_buffer(buffers[2]), np.float32)


def check(folder: Path) -> bool:
    logging.getLogger("wgpu").setLevel(logging.ERROR)  # it warns of each decoration that it drops
    adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    device = adapter.request_device_sync()
    print(f"[foreign host] on {adapter.info['device']}")
    rng = np.random.default_rng(0)

    def comptime(name: str) -> dict[str, int]:
        return json.loads((folder / f"{name}.json").read_text())["comptime"]

    n = comptime("dsl_mul")["n"]
    x, w = rng.standard_normal((2, n), np.float32)
    products = np.array_equal(dispatch(device, folder / "dsl_mul.spv", [x, w], n), x * w)
    print(f"[foreign host] dsl_mul on {n} items: {'right' if products else 'WRONG'}")

    rows, k = (comptime("dsl_matvec")[name] for name in ("rows", "k"))
    w, x = rng.standard_normal((rows, k), np.float32), rng.standard_normal(k, np.float32)
    found = dispatch(device, folder / "dsl_matvec.spv", [w, x], rows)
    sums = np.allclose(found, w.astype(np.float64) @ x, rtol=1e-4, atol=1e-4)
    print(f"[foreign host] dsl_matvec on {rows}x{k}: {'right' if sums else 'WRONG'}")
    return products and sums


def main() -> int:
    if len(sys.argv) > 1:
        return 0 if check(Path(sys.argv[1])) else 1
    with tempfile.TemporaryDirectory() as folder:
        for probe in ("elementwise.py", "matvec.py"):
            source = Path(__file__).with_name(probe)
            command = [sys.executable, "-m", "cubepy", "dump-spirv", source, "-o", folder]
            subprocess.run(command, check=True, capture_output=True)
        return 0 if check(Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
