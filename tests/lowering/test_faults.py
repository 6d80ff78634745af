import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, UNIT_POS, Array, cube, i32, i64, shared, sync_cube
from tests.tools import ints, run


def test_a_unit_that_faults_has_no_further_effect(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        assert x[0] > 0, "positive"
        out[0] = 1

    out = client.zeros(1, i32)
    kernel[1, 1](client.zeros(1, i32), out)
    with pytest.raises(AssertionError, match="positive"):
        client.sync()
    assert out.numpy()[0] == 0


@pytest.mark.parametrize("with_barrier", [False, True])
def test_a_search_that_runs_off_the_end_stops(client, with_barrier):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        j = 0
        while x[j] != 5:
            j += 1
            if with_barrier:
                sync_cube()

    with pytest.raises(IndexError, match="index 3 is out of bounds for `x` with length 3"):
        run(client, kernel, ints(1, 2, 3), dim=40)


def test_a_fault_before_a_barrier_hangs_nobody(client):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        s = shared(i32, 64)
        s[UNIT_POS] = x[ABSOLUTE_POS]
        sync_cube()
        x[ABSOLUTE_POS] = s[0]

    with pytest.raises(IndexError, match="index 127 is out of bounds"):
        run(client, kernel, np.zeros(127, np.int32), count=2, dim=64)


@pytest.mark.parametrize("index", [2**32, -(2**32), 2**62, -1])
def test_an_index_is_checked_and_reported_in_full(client, index):
    @cube(launch=True)
    def kernel(x: Array[i32], at: Array[i64]):
        x[at[0]] = 1

    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        run(client, kernel, ints(0), np.array([index]))
