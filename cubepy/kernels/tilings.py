"""Tile sizes for `matmul` and `attention`. See also `warpgroup_tilings`."""

from __future__ import annotations

import functools
import math

import numpy as np

from cubepy import Client
from cubepy.kernels.calls import BYTE_FLOATS, DType, is_cpu, runs_shaders

Tiling = tuple[int, int, int]  # rows, columns, and the step along the summed axis
Choices = dict[Tiling, float]  # each one's relative speed, when its tiles fill the device

_USUAL_PROCESSORS = 32
_NARROW: Choices = {(32, 32, 32): 0.4, (16, 64, 32): 0.3, (64, 16, 32): 0.3}
_MULTIPLY_ADDS: Choices = {(64, 128, 16): 0.9, (64, 64, 16): 0.83, **_NARROW}
_VULKAN: Choices = {(64, 64, 16): 0.9, **_NARROW}
_COOPERATIVE: Choices = {
    (128, 128, 64): 1,
    (64, 64, 64): 0.73,
    (16, 64, 64): 0.2,
    (64, 16, 64): 0.2,
}
_VECTORS: Choices = {(128, 128, 128): 1, (64, 64, 128): 0.7, (8, 64, 128): 0.3, (64, 16, 128): 0.4}
# The steps of these are in bytes, not items.
_TENSOR_CORES: Choices = {(128, 128, 64): 1, (64, 128, 64): 0.88, (64, 64, 128): 0.7}
_TENSOR_CORES |= {(16, 64, 256): 0.2, (64, 16, 256): 0.2}
_NUMPY_NAMES = {"f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "uint8"}


def processors_of(client: Client) -> int:
    return client.properties.processors or _USUAL_PROCESSORS


def on_tensor_cores(client: Client, dtype: DType, tf32: bool) -> bool:
    if "inline_ptx" not in (device := client.properties).features:
        return device.is_gpu and dtype.name in map(_NUMPY_NAMES.get, device.tensor_core_types)
    return (
        dtype.name in ("float16", "bfloat16", "int8", "uint8")
        or dtype in BYTE_FLOATS
        or (tf32 and dtype == np.float32)
    )


def longest_sum(dtype: DType) -> int:
    """The most products to add one after another, for a result of this type.

    The error of such a sum grows with its length: four million equal f32 terms are 2% off. These
    limits keep it to some 1e-4 of an f32 result, and to about one rounding of a 16-bit one.
    """
    return {"float32": 1 << 14, "float16": 1 << 16, "bfloat16": 1 << 16}.get(dtype.name, 1 << 62)


def _choices(client: Client, dtype: DType, tf32: bool) -> Choices:
    device, wide = client.properties, dtype.itemsize > 4
    if on_tensor_cores(client, dtype, tf32) and runs_shaders(client):
        return _COOPERATIVE
    if on_tensor_cores(client, dtype, tf32):
        return {(m, n, k // dtype.itemsize): speed for (m, n, k), speed in _TENSOR_CORES.items()}
    if is_cpu(client):
        return {(m, n, k >> wide): speed for (m, n, k), speed in _VECTORS.items()}
    if not device.is_gpu:  # an interpreter, or a driver that is slow to compile
        return {(32, 32, 16): 1}
    if "inline_ptx" in device.features:
        deep = "warpgroups" in device.features  # then four stages of 32 fit in shared memory
        return _MULTIPLY_ADDS | ({} if wide else {(128, 256, 32 if deep else 16): 1})
    step = 16 if device.max_shared_bytes >= 40 * 1024 else 8
    return _VULKAN | ({} if wide else {(128, 128, step): 1})


@functools.lru_cache(1024)
def matmul_tiling(
    client: Client, dtype: DType, batch: int, m: int, n: int, k: int, tf32: bool
) -> Tiling:
    """The rows and columns of a tile of the result, and the step along the summed axis."""
    choices = _choices(client, dtype, tf32)
    processors = processors_of(client)

    def duration(tiling: Tiling) -> float:
        rows, columns, _ = tiling
        waves = math.ceil(batch * math.ceil(m / rows) * math.ceil(n / columns) / processors)
        return waves * rows * columns / choices[tiling]

    rows, columns, step = min(choices, key=duration)
    return rows, columns, min(step, 32) if k <= 32 else step


def attention_tiling(
    client: Client, dtype: DType, width: int, queries: int = 0, causal: bool = False
) -> tuple[int, int]:
    """The queries of an instance, and the keys that it takes at a step.

    A caller that can take 128 queries at once says how many a head has.
    """
    if on_tensor_cores(client, dtype, False):
        if not runs_shaders(client):
            return 64, 64 if width <= 128 else 32
        # Vulkan has little shared memory for more cubes, so each cube shares its keys more widely.
        # But with more queries than keys in a step, a causal mask would be applied at every step.
        if queries > 64 and width <= 128:
            return 64 if causal else 128, 64
        return 64, 64 if width <= 64 else 32
    return (64, 64) if is_cpu(client) else (32, 32)
