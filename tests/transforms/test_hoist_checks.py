import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, UNIT_POS, Array, cube, f32, i8, i32, shared, sync_cube
from cubepy.ir.schedules import AS_WRITTEN
from tests.rewrites import refusal, small_numbers
from tests.schedules import forcing


@pytest.fixture(autouse=True)
def _in_the_cubes_written():
    with forcing(lambda scheduler, sizes: AS_WRITTEN):
        yield


def launch(kernel, geometry, *args):
    assert "hoist checks" in kernel[geometry].explain(*args).fired
    kernel[geometry](*args)


@cube(launch=True)
def walk(x: Array[f32], out: Array[f32], first: int, step: int, trips: int):
    total = 0.0
    for j in range(trips):
        total += x[first + j * step]
    out[ABSOLUTE_POS] = total


@pytest.mark.parametrize("first, step, trips", [(0, 1, 20), (19, -1, 20), (1, 6, 4), (99, 1, 0)])
def test_walks_that_stay_inside(gpu, first, step, trips):
    x, out = small_numbers(20), gpu.zeros(1)
    launch(walk, (1, 1), gpu.array(x), out, first, step, trips)
    assert out.numpy()[0] == sum(x[first + j * step] for j in range(trips))


@pytest.mark.parametrize(
    "first, step, trips, blamed",
    [(0, 1, 21, 20), (19, -1, 21, -1), (-1, 1, 5, -1), (0, 2**62, 5, 2**62)],
)
def test_the_first_index_outside_is_blamed(gpu, first, step, trips, blamed):
    with pytest.raises(IndexError, match=f"index {blamed} "):
        walk[1, 1](gpu.zeros(20), gpu.zeros(1), first, step, trips)
        gpu.sync()


def test_a_narrow_index_that_wraps_midway_is_caught(gpu):
    @cube(launch=True)
    def wrapping(x: Array[f32], trips: int):
        for j in range(trips):
            x[i8(j)] = 1

    with pytest.raises(IndexError, match="-128"):
        wrapping[1, 1](gpu.zeros(300), 258)
        gpu.sync()


def test_a_loop_that_breaks_before_its_end_does_not_fault(gpu):
    @cube(launch=True)
    def length(text: Array[i32], out: Array[i32], most: int):
        for j in range(most):
            if text[j] == 0:
                out[0] = j
                break

    out = gpu.zeros(1, np.int32)
    launch(length, (1, 1), gpu.array(np.int32([5, 6, 7, 0])), out, 100)
    assert out.numpy()[0] == 3


def test_loops_beside_barriers_are_hoisted_and_gathers_are_explained(gpu):
    @cube(launch=True)
    def mirrored(x: Array[f32], which: Array[i32], out: Array[f32], trips: int):
        sums, total = shared(f32, 8), 0.0
        for j in range(trips):
            total += x[which[j * 8 + UNIT_POS]]
        sums[UNIT_POS] = total
        sync_cube()
        out[UNIT_POS] = sums[7 - UNIT_POS]

    x, which, out = small_numbers(7), np.arange(40, dtype=np.int32) % 7, gpu.zeros(8)
    args = gpu.array(x), gpu.array(which), out, 5
    launch(mirrored, (1, 8), *args)
    assert np.array_equal(out.numpy(), x[which].reshape(5, 8).sum(0)[::-1])
    assert "x[which[" in refusal(mirrored, (1, 8), *args, rewrite="hoist checks")[1]
