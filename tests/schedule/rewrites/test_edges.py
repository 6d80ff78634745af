"""Cubes at the edge of the domain run the fast code, and touch nothing beyond it."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    bias_add,
    stencil,
    transpose,
)
from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Tensor,
    cube,
    f32,
    i32,
)
from tests.rewrites import (
    forall,
    jammed,
    launch,
    small_numbers,
)
from tests.schedule.kernels import product


@pytest.mark.parametrize("rows, columns", [(68, 300), (19, 263), (1100, 4), (3, 1400)])
def test_two_axes(gpu, rows, columns):
    x, bias = small_numbers(rows, columns), small_numbers(columns)
    out = gpu.zeros((rows, columns))
    launch(bias_add, forall(columns, rows), gpu.array(x), gpu.array(bias), out)
    assert np.array_equal(out.numpy(), x + bias)

    expected = x + bias
    sums = x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    expected[1:-1, 1:-1] = np.float32(0.2) * sums
    launch(stencil, ((-(-columns // 16), -(-rows // 16)), (16, 16)), gpu.array(x), out)
    assert np.array_equal(out.numpy(), expected)

    out = gpu.zeros((columns, rows))
    launch(transpose, forall(columns, rows), gpu.array(x), out, checked=False)
    assert np.array_equal(out.numpy(), x.T)


def test_clamped_and_wrapped_neighbours(gpu):
    @cube(launch=True)
    def edges(x: Tensor[f32], out: Tensor[f32]):
        i, j, (rows, columns) = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, x.shape
        clamped = x[max(i - 1, 0), min(max(j + 2, 0), columns - 1)]
        out[i, j] = clamped + 2 * x[(i + 1) % rows, (j - 1) % columns] + x[i, j - 1 if j > 0 else 0]

    x, out = small_numbers(20, 388), gpu.zeros((20, 388))
    launch(edges, forall(388, 20), gpu.array(x), out)
    padded = np.pad(x, 2, "edge")
    expected = padded[1:-3, 4:] + 2 * np.roll(x, (-1, 1), (0, 1)) + padded[2:-2, 1:-3]
    assert np.array_equal(out.numpy(), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 2, 1), (37, 53, 9), (12, 20, 0)])
def test_a_product_of_odd_sizes_stays_within_its_views(gpu, m, n, k):
    a, b, out = small_numbers(m, k), small_numbers(k, n), gpu.full((m + 2, n + 2), 99)
    args = gpu.array(a)[::-1], gpu.array(b), out[1:-1, 1:-1]
    launch(product, forall(n, m), *args, under=jammed, checked=False)
    assert np.array_equal(out.numpy(), np.pad(a[::-1] @ b, 1, constant_values=99))


@pytest.mark.parametrize("seed", range(2))
def test_an_update_in_place_is_made_once(gpu, seed):
    @cube(launch=True)
    def bump(x: Tensor[i32]):
        if 2 <= ABSOLUTE_POS_X < x.shape[1] and ABSOLUTE_POS_Y < x.shape[0]:
            x[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = x[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] * 2 + 1

    launch(bump, ((3, 2), (16, 16)), x := gpu.ones((19, 43), i32), under=jammed, seed=seed)
    assert x.numpy().tolist() == [[1, 1] + [3] * 41] * 19


@pytest.mark.parametrize("seed", range(2))
def test_a_padded_convolution_with_a_window_sized_at_run_time(gpu, seed):
    @cube(launch=True)
    def convolve(x: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
        i, f, total = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, 0.0
        for k in range(w.shape[1]):
            if 0 <= (at := i + k - w.shape[1] // 2) < x.shape[0]:
                total += x[at] * w[f, k]
        out[f, i] = total

    x, w, out = small_numbers(301), small_numbers(3, 7), gpu.empty((3, 301))
    args = gpu.array(x), gpu.array(w), out
    launch(convolve, forall(301, 3), *args, under=jammed, checked=seed > 0, seed=seed)
    assert np.array_equal(out.numpy(), [np.correlate(x, row, "same") for row in w])
