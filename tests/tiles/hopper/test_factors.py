"""Factors that are slices, gathers of rows, or computed. Their sums are exact in any order."""

from typing import Any

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from cubepy import Comptime, Tensor, f32, i32, tile
from tests.tiles.hopper.test_warpgroups import by_columns, check, product, whole


def large(*case):
    return pytest.param(*case, marks=pytest.mark.large)


def explained(kernel, *args):
    return str(kernel.explain(*args))


@tile.kernel
def of_slices(c: Tensor[f32], a: Tensor[Any], b: Tensor[Any], bounds: Tensor[i32]):
    """Each instance multiplies its own run of rows, over its own run of the summed axis."""
    top, bottom, start, end = [bounds[tile.index(0), n] for n in range(4)]
    left, right = a[top:bottom, 8 * start : 8 * end], b[16 * start : 16 * end : 2]
    for i in range(tile.num_tiles(left, 0, 64)):
        acc = tile.zeros((64, 32), f32)
        for k in range(-1, 3):
            acc += tile.load(left, (i, k), (64, 32)) @ tile.load(right, (k, 0), (32, 32))
        tile.store(c[top:bottom], (i, 0), acc)


def test_slices_with_bounds_from_memory(hopper):
    bounds = np.array([[0, 1, 0, 1], [3, 3, 0, 9], [5, 76, 2, 9], [80, 90, 4, 4], [93, 999, 7, 99]])
    a, b = np.full((120, 96), np.nan, bfloat16), whole(192, 24)
    b[1::2], expected = np.nan, np.full((120, 24), 77.0)
    for top, bottom, start, end in bounds:
        place = np.s_[top:bottom, 8 * start : 8 * end]
        a[place] = whole(*a[place].shape)
        expected[top:bottom] = product(a[place], b[16 * start : 16 * end : 2])
    c = hopper.full((120, 24), 77)
    args = c, *map(hopper.array, (a, b, bounds.astype(np.int32)))
    assert {"warpgroups", "bulk store"} <= set(of_slices[5].explain(*args).fired)
    of_slices[5](*args)
    np.testing.assert_array_equal(c.numpy(), expected)


@pytest.mark.only("cuda")
def test_a_short_slice_at_the_start_of_an_allocation_of_its_own(client):
    """The rest of its tile would lie far before the allocation."""
    a, c = client.ones((2, 1 << 24), bfloat16), client.zeros((2, 32))
    of_slices[1](c, a, client.ones((32, 32), bfloat16), client.array([[0, 1, 0, 1]], i32))
    assert c.numpy().tolist() == [[8] * 32, [0] * 32]


def test_a_slice_whose_rows_may_start_anywhere_is_left_to_planes(hopper):
    @tile.kernel
    def shifted(c: tile.Partition[f32], a: Tensor[Any], b: Tensor[Any], start: int):
        c.store(tile.load(a, (0, 0), (64, 16)) @ tile.load(b[:, start:], (0, 0), (16, 16)))

    a, b, c = whole(64, 16), whole(16, 24), hopper.empty((64, 16)).partition((64, 16))
    args = hopper.array(a), hopper.array(b), 3
    assert "any bounds along that axis" in explained(shifted, c, *args)
    check(shifted, c, product(a, b[:, 3:19]), *args, fired=())


@tile.kernel
def of_gathers(
    c: tile.Partition[f32],
    a: Tensor[Any],
    b: Tensor[Any],
    rows: Tensor[i32],
    steps: Tensor[i32],
    step: Comptime[int],
):
    chosen = tile.load(rows, tile.index(0), c.shape[0], -1)[:, None]
    acc = tile.zeros(c.shape, f32)
    for k in range(tile.num_tiles(a, 1, step)):
        along = k * step + tile.arange(step)
        left = tile.gather(a, (chosen, along), mask=chosen != 5)
        right = tile.gather(b, (tile.gather(steps, along, -1)[:, None], tile.arange(c.shape[1])))
        acc = tile.mma(left, right, acc)
    c.store(acc)


@pytest.mark.parametrize(
    ("sizes", "width", "sign"),
    [
        large((128, 64, 64), 64, "(gathered) and a ring"),
        ((64, 24, 16), 21, "(gathered) and a ring"),
        ((16, 32, 32), 29, "copied in the background"),
    ],
)
def test_gathers_of_rows(hopper, sizes, width, sign):
    a, b = whole(40, 160), whole(30, 64)
    a[:, 155:], a[5], b[:, width:] = np.nan, np.nan, np.nan
    rows, steps = np.arange(150, dtype=np.int32) * 7 % 44 - 2, np.arange(155, dtype=np.int32) % 33
    left = np.where(((rows >= 0) & (rows < 40) & (rows != 5))[:, None], a[rows % 40, :155], 0)
    expected = product(left, np.where(steps[:, None] < 30, b[steps % 30, :width], 0))
    c = hopper.empty((150, width)).partition(sizes[:2])
    factors = hopper.array(a)[:, :155], hopper.array(b)[:, :width]
    args = c, *factors, hopper.array(rows), hopper.array(steps), sizes[2]
    assert sign in explained(of_gathers, *args)
    of_gathers(*args)
    np.testing.assert_array_equal(c.tensor.numpy(), expected)


@pytest.mark.large
def test_a_gather_of_pages_before_a_loop(hopper):
    @tile.kernel
    def paged(c: Tensor[f32], pool: Tensor[Any], pages: Tensor[i32], x: Tensor[Any], trips: int):
        place = tile.arange(32)[:, None]
        rows = tile.gather(pool, (tile.gather(pages, place // 8), place % 8, tile.arange(32)))
        for n in range(trips):
            tile.store(c, (0, n), tile.mma(rows, tile.load(x, (0, n), (32, 32)), f32(0)))

    pool, x, pages = whole(5, 8, 32), whole(32, 64), np.array([4, 0, 2], np.int32)
    for trips in (0, 2):
        c = hopper.zeros((24, 64))
        paged[1](c, *map(hopper.array, (pool, pages, x)), trips)
        expected = product(pool[pages].reshape(24, 32), x) * bool(trips)
        np.testing.assert_array_equal(c.numpy(), expected)


@tile.kernel
def dequantising(
    c: tile.Partition[Any], x: Tensor[Any], w: Tensor[Any], scales: Tensor[f32], step: Comptime[int]
):
    (rows, columns), acc = c.shape, tile.zeros(c.shape, f32)
    for k in range(tile.num_tiles(x, 1, step)):
        weights = tile.load(w, (tile.index(1), k), (columns, step)).astype(f32)
        weights *= tile.load(scales, (tile.index(1), k), (columns, 1))
        acc += tile.load(x, (tile.index(0), k), (rows, step)) @ weights.astype(x.dtype).T
    c.store(acc)


@pytest.mark.parametrize(
    ("dtype", "order", "sizes", "way"),
    [
        large(bfloat16, "C", (256, 128, 32), "from registers and a ring"),
        (bfloat16, "C", (128, 64, 64), "from registers and a ring"),
        (bfloat16, "C", (128, 32, 32), "through shared memory"),
        large(np.float16, "F", (64, 24, 48), "through shared memory"),
        large(float8_e4m3fn, "C", (64, 32, 64), "through shared memory"),
        large(float8_e4m3fn, "F", (64, 64, 64), "from registers and a ring"),
    ],
)
def test_a_right_factor_that_is_computed_in_each_trip(hopper, dtype, order, sizes, way):
    x, w = whole(130, 208, dtype=dtype), whole(72, 208, dtype=np.int8)
    scales = whole(72, -(-208 // sizes[2]), dtype=np.float32)
    expected = product(x, (w * scales.repeat(sizes[2], 1)[:, :208]).T)
    weights = hopper.array(w) if order == "C" else by_columns(hopper, w)
    c = hopper.empty((130, 72), np.float16 if sizes[0] > 128 else f32).partition(sizes[:2])
    args = hopper.array(x), weights, hopper.array(scales), sizes[2]
    assert way in explained(dequantising, c, *args)
    check(dequantising, c, expected, *args)


@pytest.mark.large
def test_right_factors_from_before_a_loop_and_from_a_product(hopper):
    @tile.kernel
    def powers(c: tile.Partition[f32], a: Tensor[Any], m: Tensor[Any]):
        fixed = -tile.load(m, (0, 0), (64, 64))
        acc, power = tile.zeros(c.shape, f32), fixed
        for k in range(3):
            left = tile.load(a, (0, k), (64, 64))
            acc = tile.mma(left, power, tile.mma(left, fixed, acc))
            power = tile.mma(-fixed, power, f32(0)).astype(m.dtype)
        c.store(acc)

    a, m = whole(64, 192), np.roll(np.diag(whole(64)), 1, 0)
    power = [np.linalg.matrix_power(m.astype(float), n) for n in (1, 2, 3)]
    expected = -product(a, np.vstack([each + power[0] for each in power]))
    c = hopper.empty((64, 64)).partition((64, 64))
    check(powers, c, expected, hopper.array(a), hopper.array(m))
