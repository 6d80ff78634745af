import numpy as np
import pytest

from cubepy import UNIT_POS, Array, cube, f32, i32, shared, sync_cube, unroll


def test_a_store_through_another_name_stays_between_two_loads(gpu):
    @cube(launch=True)
    def interleave(a: Array[i32], b: Array[i32], out: Array[i32]):
        first, again = a[0], a[1]
        b[1] = 50
        out[0], out[1], out[2], out[3] = first, a[1], again, a[3]

    both, out = gpu.arange(4), gpu.zeros(4, np.int32)
    interleave[1, 1](both, both, out)
    assert out.numpy().tolist() == [0, 50, 1, 3]


def test_a_load_sees_the_stores_before_it_and_the_last_store_wins(gpu):
    @cube(launch_unchecked=True)
    def overwrite(x: Array[i32], at: int):
        x[0], x[1] = 7, 8
        x[2] = x[at]
        x[3], x[0] = 1, 9

    x = gpu.zeros(4, np.int32)
    overwrite.launch_unchecked(gpu, 1, 1, x, 1)
    assert x.numpy().tolist() == [9, 8, 8, 1]


def test_nothing_moves_across_a_barrier(gpu):
    @cube(launch=True)
    def swap(out: Array[f32]):
        pairs = shared(f32, 4)
        pairs[2 * UNIT_POS] = UNIT_POS + 1
        sync_cube()
        pairs[2 * UNIT_POS + 1] = pairs[2 - 2 * UNIT_POS]
        sync_cube()
        for n in unroll(range(2)):
            out[2 * UNIT_POS + n] = pairs[2 * UNIT_POS + n]

    out = gpu.zeros(4)
    swap[1, 2](out)
    assert out.numpy().tolist() == [1, 2, 2, 1]


def test_stores_before_a_fault_happen_and_those_after_it_do_not(gpu):
    @cube(launch=True)
    def fill(x: Array[i32], limit: int):
        if len(x) >= 4:
            for n in unroll(range(4)):
                assert n < limit
                x[n] = 1

    x = gpu.zeros(4, np.int32)
    with pytest.raises(AssertionError):
        fill[1, 1](x, 3)
        gpu.sync()
    assert x.numpy().tolist() == [1, 1, 1, 0]
