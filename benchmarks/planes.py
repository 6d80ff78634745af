"""How much of its speed the library keeps where the size of a plane is not known in advance.

    python -m benchmarks.planes [--tiny] [--rounds N]

Through wgpu, that is so on AMD, Intel and Apple. This opens a device whose size is known twice, and
hides the size from one client. `--tiny` only checks that it runs, anywhere.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import cubepy
from benchmarks.timing import Contender, on_gpu
from cubepy import kernels
from cubepy.runtime.wgpu.adapters import LEAST_PLANE
from cubepy.runtime.wgpu.client import WgpuClient

TARGET = 0.8


def _attention(x: cubepy.Tensor) -> Any:
    part = x.reshape(-1)[: x.size // 64].reshape(1, 4, -1, min(x.shape[1] // 16, 64))
    return kernels.attention(part, part, part)


# Each takes a square matrix.
CALLS: dict[str, Callable[[cubepy.Tensor], Any]] = {
    "sum": kernels.sum,
    "sum of rows": lambda x: kernels.sum(x, axis=1),
    "argmax": lambda x: kernels.argmax(x, axis=1),
    "cumsum": lambda x: kernels.cumsum(x.reshape(-1)),
    "softmax": kernels.softmax,
    "layer_norm": kernels.layer_norm,
    "matvec": lambda x: kernels.matvec(x, x[0]),
    "histogram": lambda x: kernels.histogram(x, 256, (0.0, 1.0)),
    "sort": lambda x: kernels.sort(x.reshape(-1)),
    "sort of rows": kernels.sort,
    "argsort": lambda x: kernels.argsort(x.reshape(-1)),
    "topk": lambda x: kernels.topk(x, 8)[0],
    "attention": _attention,
}


def with_unknown_planes() -> cubepy.Client:
    client = WgpuClient(0)
    features = client._target.features - {"least_planes"}
    client._target = dataclasses.replace(client._target, features=features, least_plane=LEAST_PLANE)
    client.properties = dataclasses.replace(client.properties, plane_size=None)
    return client


def contenders(name: str, matrices: dict[str, cubepy.Tensor]) -> dict[str, Contender]:
    """Compiles the call for each client, and checks that they agree."""
    first, second = (CALLS[name](x).numpy().reshape(-1)[-(1 << 16) :] for x in matrices.values())
    np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-4, err_msg=name)
    return {
        kind: Contender(functools.partial(CALLS[name], x), x.client.sync)
        for kind, x in matrices.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    side, known = 64 if options.tiny else 8192, cubepy.client("wgpu")
    print(f"{known.properties.name}, planes of {known.properties.plane_size}, {side}x{side} f32")
    items = np.random.default_rng(0).random((side, side), np.float32)
    matrices = {"known": known.array(items), "unknown": with_unknown_planes().array(items)}
    for name in CALLS:
        usual, hidden = on_gpu(contenders(name, matrices), options.rounds).values()
        kept = f"keeps {usual / hidden:.2f} (target {TARGET})"
        print(f"{name:14} {usual * 1e6:8.0f} us, unknown {hidden * 1e6:8.0f} us: {kept}")


if __name__ == "__main__":
    main()
