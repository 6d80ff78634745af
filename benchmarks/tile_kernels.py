"""The tile kernels that `benchmarks.tiles` times beside Triton."""

import math

from cubepy import Tensor, exp, f32, rsqrt, tile


@tile.kernel
def add(z: tile.Partition[f32], x: Tensor[f32], y: Tensor[f32]):
    z.store(tile.load_like(x, z) + tile.load_like(y, z))


@tile.kernel
def softmax(z: tile.Partition[f32], x: Tensor[f32]):
    v = tile.load_like(x, z, padding=-math.inf)
    e = exp(v - tile.max(v, 1, keepdims=True))
    z.store(e * (1 / tile.sum(e, 1, keepdims=True)))


@tile.kernel
def layer_norm(z: tile.Partition[f32], x: Tensor[f32], weight: Tensor[f32], bias: Tensor[f32]):
    n = z.shape[1]
    v = tile.load_like(x, z)
    centred = v - tile.sum(v, 1, keepdims=True) / n
    scale = rsqrt(tile.sum(centred * centred, 1, keepdims=True) / n + 1e-5)
    z.store(centred * scale * tile.load(weight, 0, n) + tile.load(bias, 0, n))


@tile.kernel
def transpose(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(tile.load(x, (tile.index(1), tile.index(0)), z.shape[::-1]).T)


@tile.kernel
def cumsum(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(tile.cumsum(tile.load_like(x, z), 1))
