"""Gradients through shared memory, barriers, plane operations and tiles."""

import math

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    CUBE_POS,
    PLANE_DIM,
    UNIT_POS,
    Array,
    F,
    Tensor,
    cube,
    f32,
    i32,
    plane_exclusive_sum,
    plane_inclusive_prod,
    plane_max,
    plane_prod,
    plane_shuffle,
    plane_shuffle_down,
    plane_shuffle_xor,
    plane_sum,
    shared,
    sync_cube,
    tile,
)
from tests.gradients.checking import check, floats


@cube(launch=True)
def tree_product(x: Array[F], out: Array[F]):
    part = shared(F, 16)
    part[UNIT_POS] = x[ABSOLUTE_POS] if ABSOLUTE_POS < len(x) else 1
    sync_cube()
    step = 8
    while step > 0:
        if UNIT_POS < step:
            part[UNIT_POS] *= part[UNIT_POS + step]
        sync_cube()
        step //= 2
    if UNIT_POS == 0:
        out[CUBE_POS] = part[0]


def test_a_reduction_in_shared_memory(client):
    def program(_, x, out):
        tree_product[2, 16](x, out)
        return out

    check(
        client,
        program,
        floats(27),
        floats(2),
        reference=lambda x, _: [x[:16].prod(), x[16:].prod()],
    )


@cube(launch=True)
def relax(x: Array[F], steps: int):
    now = shared(F, 256)
    for _ in range(steps):
        now[UNIT_POS] = x[UNIT_POS]
        sync_cube()
        x[UNIT_POS] = math.sin(now[(UNIT_POS + 1) % len(x)]) * now[0]
        sync_cube()


@pytest.mark.without("debug")
def test_barriers_in_a_loop_of_a_launch_that_does_not_fill_its_cube(client):
    def program(forall, x):
        forall(relax, 5)(x, 3)
        return x

    def reference(x):
        for _ in range(3):
            x = np.sin(np.roll(x, -1)) * x[0]
        return x

    check(client, program, floats(5), reference=reference)


@cube(launch=True)
def in_planes(x: Array[f32], width: Array[i32], out: Tensor[f32]):
    i, v = UNIT_POS, x[UNIT_POS]
    width[0] = PLANE_DIM
    out[0, i] = plane_sum(v * v) + plane_max(v) + plane_prod(v)
    out[1, i] = plane_exclusive_sum(v) + plane_inclusive_prod(v)
    out[2, i] = plane_shuffle_xor(v, 1) * plane_shuffle_down(v, 1) + plane_shuffle(v, 1)
    for _ in range(i):
        v = v * plane_sum(v) / 4
    out[3, i] = v


def test_plane_operations(client):
    def program(_, x, out):
        in_planes[1, 4](x, width := client.zeros(1, i32), out)
        assert width.item() >= 4
        return out

    def reference(x, _):
        rows = [
            [(x * x).sum() + x.max() + x.prod()] * 4,
            np.cumsum(x) - x + np.cumprod(x),
            x[[1, 0, 3, 2]] * x[[1, 2, 3, 3]] + x[1],
        ]
        for first in range(1, 4):
            x[first:] = x[first:] * x[first:].sum() / 4
        return [*map(list, rows), list(x)]

    check(client, program, floats(4), floats(4, 4), reference=reference)


@tile.kernel
def tile_softmax(x: Tensor[f32], out: Tensor[f32]):
    values = tile.load(x, (tile.index(0), 0), (2, 16), -math.inf)
    terms = tile.exp(values - tile.max(values, 1, keepdims=True))
    tile.store(out, (tile.index(0), 0), tile.cumsum(terms, 1) / tile.sum(terms, 1, keepdims=True))


def test_a_tile_kernel_with_reductions(client):
    def program(_, x, out):
        tile_softmax[2](x, out)
        return out

    def reference(x, _):
        return np.cumsum(np.exp(x), 1) / np.exp(x).sum(1, keepdims=True)

    check(client, program, floats(3, 11), floats(3, 11), reference=reference)


@tile.kernel
def tile_product(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    i, j, total = tile.index(0), tile.index(1), tile.zeros((16, 16), f32)
    for k in range(tile.num_tiles(a, 1, 8)):
        total += tile.load(a, (i, k), (16, 8)) @ tile.load(b, (k, j), (8, 16))
    tile.store(out, (i, j), tile.tanh(total / 8))


def test_a_tile_kernel_with_products(client):
    def program(_, a, b, out):
        tile_product[2, 1](a, b, out)
        return out

    arrays = floats(18, 10), floats(10, 5), floats(18, 5)
    check(client, program, *arrays, reference=lambda a, b, _: np.tanh(a @ b / 8))
