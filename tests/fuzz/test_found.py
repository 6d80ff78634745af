"""Faults that the fuzzer has found, each cut down to its cause."""

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    UNIT_POS,
    Array,
    Comptime,
    Tensor,
    atomic_add,
    cube,
    f32,
    i32,
    i64,
    mul_hi,
    plane_sum,
    saturating_sub,
    shared,
    sync_cube,
    sync_plane,
    tile,
    u8,
    unroll,
)
from tests.tools import floats, ints, run


def test_a_unit_that_leaves_a_loop_first_keeps_what_it_loaded(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        v, w = i32(0), ABSOLUTE_POS
        while w > 0:
            w //= 2
            if ABSOLUTE_POS <= 2:
                v += x[ABSOLUTE_POS]
                break
        x[ABSOLUTE_POS] = v

    assert run(client, kernel, ints(*range(10, 18)), dim=8)[0].tolist() == [0, 11, 12] + [0] * 5


def test_a_widened_integer_compares_with_a_constant(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        zero = saturating_sub(UNIT_POS, UNIT_POS)  # only the driver folds this
        x[UNIT_POS] = zero < x[UNIT_POS]

    assert run(client, kernel, ints(-2, -1, 0, 2), dim=4)[0].tolist() == [0, 0, 0, 1]


def test_infinity_less_itself_is_nan(client):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        v = x[UNIT_POS] + 1.0
        x[UNIT_POS] = v - v

    found = run(client, kernel, floats(np.inf, 2, np.nan), dim=3)[0]
    np.testing.assert_array_equal(found, [np.nan, 0, np.nan])


def test_loops_end_in_a_plane_that_is_not_full(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        s = shared(i32, 5)
        for b in range(UNIT_POS, 5, CUBE_DIM):
            s[b] = b
        sync_cube()
        out[UNIT_POS] = s[UNIT_POS % 5]

    assert run(client, kernel, ints(*[9] * 6), dim=(2, 1, 3))[0].tolist() == [0, 1, 2, 3, 4, 0]


def test_planes_in_a_cube_of_several_dimensions(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[UNIT_POS] = plane_sum(UNIT_POS)

    assert run(client, kernel, ints(0, 0, 0, 0), dim=(2, 1, 2))[0].tolist() == [6] * 4


def test_planes_may_pass_different_numbers_of_their_own_barriers(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        for _ in range(x[UNIT_POS]):
            sync_plane()
            x[UNIT_POS] += 10

    for trips in (np.arange(64) // 16, 3 - np.arange(64) // 16):
        assert run(client, kernel, ints(*trips), dim=64)[0].tolist() == list(11 * trips)


def test_a_planes_barrier_orders_its_shared_memory(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        s = shared(i32, 4)
        s[UNIT_POS] = UNIT_POS + 1
        for step in (1, 2):
            sync_plane()
            other = s[UNIT_POS ^ step]
            sync_plane()
            s[UNIT_POS] += other
        out[UNIT_POS] = s[UNIT_POS]

    assert run(client, kernel, ints(0, 0, 0, 0), dim=4)[0].tolist() == [10] * 4


def test_small_tiles_are_not_refused_because_many_instances_share_a_cube(client):
    @tile.kernel
    def kernel(out: Tensor[u8], x: Tensor[u8]):
        product = (tile.load(x, (0, 0), (16, 16)) @ tile.load(x, (0, 1), (16, 7))).astype(u8)
        tile.scatter(out, tile.arange(112).reshape((16, 7)), product, mask=product != 0)

    x, out = np.arange(256).astype(np.uint8).reshape(16, 16), client.zeros(112, u8)
    kernel[1](out, client.array(x).T)
    np.testing.assert_array_equal(out.numpy(), (x.T @ x.T[:, 7:14]).ravel())


def test_units_that_returned_follow_the_others_through_nested_loops_of_barriers(client):
    @cube(launch=True)
    def kernel(n: int, out: Array[i32]):
        while n > 0:
            n //= 2
            for _ in range(3):
                sync_cube()
                out[UNIT_POS] += 1
                if UNIT_POS != 9:
                    return
        out[UNIT_POS] += 100

    assert run(client, kernel, 3, ints(*[0] * 37), dim=37)[0].tolist() == [1] * 9 + [106] + [1] * 27


def test_a_cube_of_one_unit_adds_floats_in_shared_memory(client):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        total = shared(f32, 1)
        total[0] = x[ABSOLUTE_POS]
        atomic_add(total, 0, 2.0)
        x[ABSOLUTE_POS] = total[0]

    assert run(client, kernel, floats(1, 2, 3), count=3)[0].tolist() == [3, 4, 5]


@pytest.mark.parametrize("spread", [0, 1])
def test_combined_atomics_reach_the_items_before_a_reversed_views_first(client, spread):
    @cube(launch=True)
    def count(out: Tensor[i32], first: int, spread: Comptime[int]):
        atomic_add(out, first + spread * (ABSOLUTE_POS % 3), 1)

    out = client.zeros(5, i32)
    count.forall(90)(out[::-1], 1, spread)
    assert out.numpy().tolist() == ([0, 30, 30, 30, 0] if spread else [0, 0, 0, 90, 0])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_the_least_integer_is_its_own_negation(client, dtype):
    @cube(launch=True)
    def widened(x: Array, out: Array[i64]):
        out[0], out[1], out[2], out[3] = -x[0], abs(x[0]), -x[0] < x[1], (x[1] - x[0]) >> 1
        out[4], out[5] = abs(x[0]) < 0, mul_hi(abs(x[0]), x[1] + 3)

    x = np.array([np.iinfo(dtype).min, 0], dtype)
    _, out = run(client, widened, x, np.zeros(6, np.int64))
    assert out.tolist() == [(-x)[0], abs(x)[0], (-x)[0] < 0, (-x)[0] >> 1, True, -2]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_size_of_the_least_integer_is_negative_in_any_unit(client, dtype):
    @cube(launch=True)
    def remainders(x: Array):
        x[ABSOLUTE_POS] = abs(x[ABSOLUTE_POS]) % 5

    x = np.array([np.iinfo(dtype).min, -7, 8], dtype)
    assert np.array_equal(run(client, remainders, x, dim=3)[0], abs(x) % 5)


@pytest.mark.parametrize("n", [256, -3, 0x1234_5678_9ABC])
def test_an_argument_shifted_by_31_in_both_arms_of_a_branch(client, n):
    @cube(launch=True)
    def shifted(n: i64, out: Array[i64]):
        if UNIT_POS < 3:
            out[UNIT_POS] = (n << 31) ^ 5
        else:
            atomic_add(out, UNIT_POS, n << 31)

    (out,) = run(client, shifted, n, np.zeros(4, np.int64), dim=4)
    assert out.tolist() == [*[(np.int64(n) << 31) ^ 5] * 3, np.int64(n) << 31]


def test_a_difference_of_many_terms(client):
    @cube(launch=True)
    def kernel(x: Array[i64]):
        total = x[0]
        for n in unroll(range(1, 40)):
            total -= x[n]
        x[0] = total

    assert run(client, kernel, np.arange(40))[0][0] == -780
