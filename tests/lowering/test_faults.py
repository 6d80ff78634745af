import contextlib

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


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("most, item", [(2**62, 5), (5, 2**62)])
def test_a_unit_that_failed_an_assert_makes_no_trips(client, optimize, most, item):
    @cube(launch=True, optimize=optimize)
    def churn(trips: Array[int], most: int, out: Array[int]):
        state = 1
        if ABSOLUTE_POS < len(out):
            assert max(trips[ABSOLUTE_POS], most) < 100, "too many"
        for _ in range(most):
            for _ in range(trips[ABSOLUTE_POS]):
                state = (state * state + 1) % 1009
        out[ABSOLUTE_POS] = state

    with pytest.raises(AssertionError, match="too many"):
        churn.forall(40, client=client)(np.array([5] * 39 + [item]), most, np.zeros(40, np.int64))


@pytest.mark.parametrize("units, error", [(3, AssertionError), (2, None), (9, AssertionError)])
def test_a_unit_that_faulted_leaves_a_while_loop_with_no_checks_in_it(client, units, error):
    @cube(launch=True)
    def collatz(starts: Array[i32], steps: Array[i32]):
        n, count = starts[ABSOLUTE_POS], 0
        assert n > 0
        while n != 1:
            n, count = 3 * n + 1 if n & 1 else n >> 1, count + 1
        steps[ABSOLUTE_POS] = count

    starts, steps = np.array([6, 1] + [0] * 7, np.int32), np.zeros(9, np.int32)
    with pytest.raises(error) if error else contextlib.nullcontext():
        collatz.forall(units, client=client)(starts, steps)
    assert error or steps[:2].tolist() == [8, 0]


def test_a_unit_that_read_past_the_end_leaves_a_while_loop(client):
    @cube(launch=True)
    def halvings(x: Array[i32], out: Array[i32]):
        n, count = x[ABSOLUTE_POS], 0
        while n != 1:
            n, count = n >> 1, count + 1
        out[ABSOLUTE_POS] = count

    with pytest.raises(IndexError):
        halvings.forall(5, client=client)(np.full(4, 8, np.int32), np.zeros(5, np.int32))
