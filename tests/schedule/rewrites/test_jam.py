"""Unroll-and-jam: a thread runs a block of units side by side."""

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    Array,
    N,
    Tensor,
    cube,
    f32,
    i32,
)
from cubepy.ir.schedules import Factors, Schedule
from tests.rewrites import (
    cubes,
    forall,
    jammed,
    launch,
    normal,
    small_numbers,
    traffic,
)
from tests.schedule.kernels import product


@cube(launch_unchecked=True)
def twice(x: Array[N], out: Array[N]):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + x[ABSOLUTE_POS]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("start", [0, 1])
def test_every_width_on_aligned_and_misaligned_views(gpu, dtype, start):
    x = np.abs(small_numbers(2200)).astype(dtype)
    out, expected = gpu.zeros(2200, dtype), np.zeros_like(x)
    launch(twice, forall(2151), gpu.array(x)[start:], out[start:], under=jammed, checked=False)
    expected[start : start + 2151] = 2 * x[start : start + 2151]
    assert np.array_equal(out.numpy(), expected)


def test_a_unit_sees_its_own_store_through_another_argument(gpu):
    @cube(launch=True)
    def relay(a: Array[f32], b: Array[f32]):
        i = ABSOLUTE_POS
        first = b[i]
        a[i] = first + 1
        a[i] = b[i] * 2 + first

    x = small_numbers(640)
    both = gpu.array(x)
    launch(relay, (10, 64), both, both, under=jammed)
    assert np.array_equal(both.numpy(), (x + 1) * 2 + x)


def test_patterns_data_and_short_loops_inside_a_block(gpu):
    @cube(launch=True)
    def smooth(x: Array[f32], out: Array[f32]):
        i, total = ABSOLUTE_POS, 0.0
        if i >= len(x):
            return
        for d in range(-2, 3):
            if 0 <= i + d < len(x):
                total += x[i + d]
        if i % 3 == 0 or total > 0:
            out[i] = total

    x, out = small_numbers(1500), gpu.full(1500, 99)
    launch(smooth, cubes(1500), gpu.array(x), out, under=jammed)
    total = np.convolve(x, np.ones(5), "same")
    assert np.array_equal(
        out.numpy(), np.where((np.arange(1500) % 3 == 0) | (total > 0), total, 99)
    )


def test_a_block_of_a_product_shares_its_loads(interpreter):
    a, b, out = small_numbers(32, 20), small_numbers(20, 64), interpreter.empty((32, 64))
    block = Schedule((Factors(8, 4), Factors(4, 2, 2)), (0, 1))
    with traffic() as counts:
        launch(
            product, forall(64, 32), interpreter.array(a), interpreter.array(b), out, under=block
        )
        assert np.array_equal(out.numpy(), a @ b)
    assert counts == {
        "load a": 32 * 64 * 20 // 4,
        "load b": 32 * 64 * 20 // 4,
        "store out": 32 * 64,
    }


def test_neighbours_share_the_items_of_a_window(interpreter):
    @cube(launch=True)
    def three(x: Array[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + x[ABSOLUTE_POS + 1] + x[ABSOLUTE_POS + 2]

    x, out = normal(514), interpreter.empty(512)
    with traffic() as counts:
        launch(
            three, forall(512), interpreter.array(x), out, under=Schedule((Factors(32, 8),), (0,))
        )
        assert np.array_equal(out.numpy(), x[:-2] + x[1:-1] + x[2:])
    assert counts["load x"] == 512 // 8 * 10


@pytest.mark.parametrize("seed", range(2))
def test_units_that_disagree_on_a_loop_each_make_their_own_trips(gpu, seed):
    @cube(launch=True)
    def collatz(out: Array[i32]):
        n, steps = ABSOLUTE_POS + 1, 0
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps += 1
        out[ABSOLUTE_POS] = steps

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    launch(collatz, forall(26), out := gpu.empty(26, i32), under=jammed, seed=seed)
    assert out.numpy().tolist() == [steps(n) for n in range(1, 27)]


@pytest.mark.parametrize("trips", [0, 3, 8, 21])
def test_unrolled_trips_keep_their_order_and_stop_at_a_break(gpu, trips):
    @cube(launch=True)
    def until_large(x: Tensor[f32], out: Array[f32], trips: int):
        total = 0.0
        for j in range(trips):
            if x[j, ABSOLUTE_POS] > 1.5:
                break
            total += x[j, ABSOLUTE_POS]
        out[ABSOLUTE_POS] = total

    x, out = normal(21, 50), gpu.empty(50)
    unrolled = Schedule((Factors(32, 2),), (0,), interior=False, masked=True, unroll=4)
    launch(until_large, forall(50), gpu.array(x), out, trips, under=unrolled)
    terms = np.where(np.cumsum(x > 1.5, 0) == 0, x, 0)[:trips]
    assert np.array_equal(out.numpy(), np.cumsum([np.zeros(50, "f4"), *terms], 0)[-1])
