"""Barriers that count, the memory fence, and the atomics that ignore NaN."""

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT,
    CUBE_POS,
    UNIT_POS,
    Array,
    N,
    Tensor,
    atomic_add,
    atomic_fmax,
    atomic_fmin,
    cube,
    i32,
    memory_fence,
    shared,
    sync_cube,
    sync_cube_and,
    sync_cube_count,
    sync_cube_or,
)
from tests.tools import ints, run


def test_barriers_that_count(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Tensor[i32]):
        if UNIT_POS < 3:
            return
        v = x[ABSOLUTE_POS]
        out[ABSOLUTE_POS, 0] = sync_cube_count(v % 2)
        out[ABSOLUTE_POS, 1] = sync_cube_and(v > 0) + 2 * sync_cube_or(v == 7)
        while sync_cube_or(v > 0):
            v >>= 1
            out[ABSOLUTE_POS, 2] += 1

    x = np.random.default_rng(0).integers([[0], [1], [8]], [[4], [9], [99]], (3, 70), np.int32)
    x[:, :3] = 0, 7, 999
    out = run(client, kernel, x, np.zeros((210, 3), np.int32), count=3, dim=70)[1].reshape(3, 70, 3)
    for row, found in zip(x[:, 3:], out[:, 3:], strict=True):
        flags = (row > 0).all() + 2 * (row == 7).any()
        assert (found == [(row % 2).sum(), flags, int(row.max()).bit_length()]).all()


def test_a_barrier_that_counts_orders_memory(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[UNIT_POS] = UNIT_POS
        count = sync_cube_count(UNIT_POS < 5)
        x[64 + UNIT_POS] = x[63 - UNIT_POS] + count

    assert list(run(client, kernel, np.zeros(128, np.int32), dim=64)[0][64:]) == [*range(68, 4, -1)]


def test_the_last_cube_sums_what_the_others_wrote(client):
    @cube(launch=True)
    def kernel(parts: Array[i32], tickets: Array[i32], total: Array[i32]):
        is_last = shared(bool, 1)
        if UNIT_POS == 0:
            parts[CUBE_POS] = CUBE_POS + 1
            memory_fence()
            is_last[0] = atomic_add(tickets, 0, 1) == CUBE_COUNT - 1
            memory_fence()
        sync_cube()
        if is_last[0] and UNIT_POS == 1:
            total[0] = sum(parts)

    found = run(client, kernel, np.zeros(300, np.int32), ints(0), ints(0), count=300, dim=8)
    assert found[2] == 300 * 301 // 2


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", "i4"])
def test_atomic_min_and_max_that_ignore_nan(client, dtype):
    @cube(launch=True)
    def kernel(x: Array[N], least: Array[N], most: Array[N], old: Array[N]):
        i = ABSOLUTE_POS
        atomic_fmin(least, i % 4, x[i])
        atomic_fmax(most, i % 4, x[i])
        old[128 + i] = atomic_fmax(old, i, x[127 - i])

    x, start = np.random.default_rng(0).normal(0, 50, (32, 4)), np.array([np.nan, 1, np.nan, 2])
    x[::3], x[:, 2:] = np.nan, np.nan
    x, start = (
        y.astype(dtype) if "f" in dtype else np.nan_to_num(y).astype(dtype) for y in (x, start)
    )
    flat = x.ravel()
    _, least, most, old = run(client, kernel, x, start, start, np.tile(flat, 2), count=2, dim=64)
    np.testing.assert_array_equal(least, np.fmin.reduce([start, *x]))
    np.testing.assert_array_equal(most, np.fmax.reduce([start, *x]))
    np.testing.assert_array_equal(old, [*np.fmax(flat, flat[::-1]), *flat])
