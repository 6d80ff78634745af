import numpy as np

from cubepy import (
    ABSOLUTE_POS,
    CUBE_DIM,
    CUBE_POS,
    UNIT_POS,
    Array,
    cube,
    f32,
    i32,
    shared,
    sync_cube,
)
from tests.tools import run


def test_units_trade_values_through_shared_memory(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        s = shared(i32, 4)
        s[UNIT_POS] = ABSOLUTE_POS
        sync_cube()
        out[ABSOLUTE_POS] = s[3 - UNIT_POS]

    (out,) = run(client, kernel, np.zeros(2000, np.int32), count=500, dim=4)
    assert np.array_equal(out, np.arange(2000) ^ 3)


def test_units_that_returned_count_as_arrived(client):
    @cube(launch=True)
    def kernel(out: Array[i32], n: int):
        s = shared(i32, 64)
        if n <= ABSOLUTE_POS:
            return
        s[UNIT_POS] = ABSOLUTE_POS
        sync_cube()
        out[ABSOLUTE_POS] = s[0]

    (out,) = run(client, kernel, np.full(70, -1, np.int32), 70, count=2, dim=64)
    assert out.tolist() == [0] * 64 + [64] * 6


def test_a_reduction_with_barriers_in_a_loop(client):
    @cube(launch=True)
    def kernel(x: Array[f32], out: Array[f32]):
        s = shared(f32, CUBE_DIM)
        s[UNIT_POS] = x[ABSOLUTE_POS] if len(x) > ABSOLUTE_POS else 0.0
        sync_cube()
        step = CUBE_DIM // 2
        while step > 0:
            if step > UNIT_POS:
                s[UNIT_POS] += s[UNIT_POS + step]
            sync_cube()
            step //= 2
        if UNIT_POS == 0:
            out[CUBE_POS] = s[0]

    x = np.arange(300, dtype=np.float32)
    _, out = run(client, kernel, x, np.zeros(3, np.float32), count=3, dim=128)
    assert out.tolist() == [x[:128].sum(), x[128:256].sum(), x[256:].sum()]


def test_a_loop_with_a_barrier_goes_on_while_any_unit_is_in_it(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        s = shared(i32, 40)
        total = 0
        for trip in range(100):
            if trip > UNIT_POS:
                out[UNIT_POS] = total
                return
            s[UNIT_POS] = trip * UNIT_POS
            sync_cube()
            total += s[39]
            sync_cube()

    (out,) = run(client, kernel, np.zeros(40, np.int32), dim=40)
    assert out.tolist() == [39 * u * (u + 1) // 2 for u in range(40)]


def test_a_barrier_orders_global_memory_within_the_cube(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        for _ in range(5):
            taken = x[(UNIT_POS + 77) % 256]
            sync_cube()
            x[UNIT_POS] = taken
            sync_cube()

    (x,) = run(client, kernel, np.arange(256, dtype=np.int32), dim=256)
    assert np.array_equal(x, np.roll(np.arange(256), -5 * 77))
