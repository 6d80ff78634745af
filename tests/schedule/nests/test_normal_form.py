"""Short loops are unrolled, local arrays move to registers, and windows get even trips."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    rms_norm,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Comptime,
    Tensor,
    cube,
    f32,
    local,
)
from tests.rewrites import (
    any_schedule,
    cubes,
    forall,
    jammed,
    launch,
    normal,
    small_numbers,
    staged,
    traffic,
)


def specialised(schedule):
    return any(size.least == size.most for _, size in schedule.assumed)


@cube(launch=True)
def running_sums(x: Array[f32], out: Array[f32], k: int):
    total = 0.0
    for j in range(k):
        total += x[ABSOLUTE_POS * k + j]
        out[ABSOLUTE_POS * k + j] = total


@pytest.mark.parametrize("k", [1, 3, 16])
def test_rows_of_a_length_that_the_kernel_is_compiled_for(gpu, k):
    x, out = normal(320, k), gpu.empty(320 * k)
    launch(running_sums, cubes(320), gpu.array(x), out, k, under=specialised)
    assert np.array_equal(out.numpy(), np.cumsum(x, 1).ravel())


def test_a_shape_is_a_length_too(gpu):
    x, weight, out = small_numbers(300, 8), small_numbers(8), gpu.empty((300, 8))
    launch(rms_norm, (3, 100), gpu.array(x), gpu.array(weight), out, 0.5, under=specialised)
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-6)


def test_a_row_that_ends_out_of_bounds_faults_where_it_would(gpu):
    x, out = small_numbers(320, 4), gpu.zeros(1280)
    with pytest.raises(IndexError, match="1278"):
        launch(
            running_sums, cubes(320), gpu.array(x), out[:-2], 4, under=specialised, falls_back=True
        )
        gpu.sync()
    if not gpu.name.startswith("debug"):  # the interpreter ends a thread at its first fault
        assert out.numpy().tolist() == [*np.cumsum(x, 1).ravel()[:-2], 0, 0]


@cube(launch=True)
def weighted_rows(w: Tensor[f32], v: Tensor[f32], out: Tensor[f32], chosen: Comptime[bool]):
    sums = local(f32, 4)
    for d in range(4):
        sums[d] = 0.0
    for j in range(w.shape[1]):
        for d in range(4):
            sums[(d + j) % 4 if chosen else d] += w[ABSOLUTE_POS, j] * v[j, d]
    for d in range(4):
        out[ABSOLUTE_POS, d] = sums[d]


@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize("under", [any_schedule, staged])
def test_each_unit_has_its_own_local_array(gpu, chosen, under):
    w, v, out = small_numbers(45, 30), small_numbers(30, 4), gpu.empty((45, 4))
    launch(weighted_rows, forall(45), gpu.array(w), gpu.array(v), out, chosen, under=under)
    assert np.array_equal(out.numpy(), w @ [np.roll(row, j * chosen) for j, row in enumerate(v)])


def test_a_local_array_with_constant_indexes_takes_no_memory(interpreter):
    args = interpreter.ones((45, 30)), interpreter.ones((30, 4)), interpreter.empty((45, 4))
    with traffic() as counts:
        launch(weighted_rows, forall(45), *args, False, under=jammed)
        interpreter.sync()
    assert counts.keys() == {"load w", "load v", "store out"}


def test_a_sum_in_memory_is_stored_once(interpreter):
    @cube(launch=True)
    def add_rows(x: Tensor[f32], out: Array[f32]):
        for j in range(x.shape[1]):
            out[ABSOLUTE_POS] += x[ABSOLUTE_POS, j]

    x, out = normal(64, 30), interpreter.zeros(64)
    with traffic() as counts:
        launch(add_rows, forall(64), interpreter.array(x), out, under=jammed)
        assert np.array_equal(out.numpy(), np.cumsum(x, 1)[:, -1])
    assert counts["load out"] == counts["store out"] == 64


@pytest.mark.parametrize("radius", [-1, 0, 3, 40, 300, 10**15])
def test_a_window_that_is_clipped_at_the_ends(gpu, radius):
    @cube(launch=True)
    def box(x: Array[f32], out: Array[f32], radius: int):
        i, total = ABSOLUTE_POS, 0.0
        for j in range(max(i - radius, 0), min(i + radius + 1, len(x))):
            total += x[j]
        out[i] = total

    x, out = normal(150), gpu.empty(150)
    launch(box, forall(150), gpu.array(x), out, radius, under=jammed, falls_back=radius > 300)
    windows = [x[max(i - radius, 0) : max(i + radius + 1, 0)] for i in range(150)]
    assert out.numpy().tolist() == [sum(window, np.float32(0)) for window in windows]


@pytest.mark.parametrize("under", [jammed, staged])
def test_a_triangle_of_a_product(gpu, under):
    @cube(launch=True)
    def lower_gram(x: Tensor[f32], out: Tensor[f32]):
        i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
        if j <= i:
            for k in range(x.shape[1]):
                total += x[i, k] * x[j, k]
            out[i, j] = total

    x, out = small_numbers(70, 19), gpu.zeros((70, 70))
    launch(lower_gram, forall(70, 70), gpu.array(x), out, under=under)
    assert np.array_equal(out.numpy(), np.tril(x @ x.T))
