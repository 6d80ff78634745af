"""The vulkan client's tensor cores beside torch, and a sum over a tensor too large to bind.

    python -m benchmarks.vulkan [--tiny]

It needs torch, and 12 GB on a GPU that torch can use. `--tiny` only checks that it runs, anywhere.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
import torch

import cubepy
from benchmarks.timing import Contender, on_gpu
from cubepy import kernels

_DTYPES = {torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
_LONG_BATCH = 0.4  # seconds, in which the clock settles under the card's power limit


def compare(
    title: str,
    ours: Callable[..., cubepy.Tensor],
    peer: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    operations: int,
    target: float,
) -> None:
    client = cubepy.client("vulkan")
    tensors = [client.array(x.float().cpu().numpy().astype(_DTYPES[x.dtype])) for x in inputs]
    out, expected = ours(*tensors), peer(*inputs).float().cpu().numpy()
    error = np.linalg.norm(out.numpy().astype("f4") - expected) / np.linalg.norm(expected)
    assert error < 0.01, f"{title} is off by {error}"
    wait = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    contenders = {
        "vulkan": Contender(functools.partial(ours, *tensors, out=out), client.sync),
        "torch": Contender(functools.partial(peer, *inputs), wait),
    }
    own, other = (operations / seconds / 1e12 for seconds in on_gpu(contenders).values())
    steady = on_gpu(contenders, 2, _LONG_BATCH if inputs[0].is_cuda else 0)
    print(
        f"{title:32} {own:6.1f} TFLOP/s, torch {other:6.1f}: {own / other:.2f} (target {target}); "
        f"in long batches {steady['torch'] / steady['vulkan']:.2f}"
    )


def large_sum(size: int) -> None:
    client = cubepy.client("vulkan")
    x = client.ones(size // 4, np.int32)
    x[-1:].copy_from(5)
    assert kernels.sum(x).item() == x.size + 4
    (seconds,) = on_gpu({"sum": Contender(lambda: kernels.sum(x), client.sync)}).values()
    print(f"{f'sum of {size / 2**30:.3g} GiB':32} {size / seconds / 1e9:6.1f} GB/s")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true")
    is_tiny = parser.parse_args(arguments).tiny
    n, heads, device = (32, 1, "cpu") if is_tiny else (4096, 16, "cuda")
    for dtype in _DTYPES:
        factors = [torch.randn(n, n, dtype=dtype, device=device) for _ in range(2)]
        compare(f"matmul, {dtype}", kernels.matmul, torch.matmul, factors, 2 * n**3, 0.5)
    for width in (16,) if is_tiny else (128, 64):
        qkv = [torch.randn(2, heads, n, width, device=device).half() for _ in range(3)]
        peer, operations = (
            torch.nn.functional.scaled_dot_product_attention,
            8 * heads * n * n * width,
        )
        compare(f"attention, width {width}", kernels.attention, peer, qkv, operations, 0.45)
    large_sum(1 << 16 if is_tiny else 10 << 30)


if __name__ == "__main__":
    main()
