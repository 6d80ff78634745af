"""A fault is the same under every schedule, and stops only its own unit."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    column_sums,
    column_sums_reassociated,
    dsl_matvec,
    matvec_reassociated,
)
from cubepy import (
    ABSOLUTE_POS,
    Array,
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
    spread,
    staged,
)


def test_a_fault_stops_only_its_own_unit(gpu):
    @cube(launch=True)
    def shift(x: Array[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS - 1]

    if gpu.name.startswith("debug"):
        pytest.skip("the interpreter stops at the first fault")
    x, out = small_numbers(640), gpu.full(640, 99)
    with pytest.raises(IndexError, match="-1"):
        launch(shift, (10, 64), gpu.array(x), out, under=jammed, falls_back=True)
        gpu.sync()
    assert out.numpy().tolist() == [99, *x[:-1]]


def test_an_index_that_wraps_is_still_checked(gpu):
    @cube(launch=True)
    def strided(x: Array[f32], out: Array[f32], step: int):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS * step]

    step = pow(511, -1, 2**64) * 2 % 2**64  # the indexes of units 0 and 511 are 0 and 2
    step -= (step >> 63) << 64
    with pytest.raises(IndexError):
        launch(strided, (8, 64), gpu.zeros(8), gpu.zeros(512), step, under=jammed, falls_back=True)
        gpu.sync()


@pytest.mark.parametrize(
    "kernel, under", [(column_sums, staged), (column_sums_reassociated, spread)]
)
def test_a_unit_past_the_last_column_faults_and_the_others_finish(gpu, kernel, under):
    x, out = small_numbers(531, 37), gpu.zeros(38)
    with pytest.raises(IndexError, match="37"):
        launch(kernel, (38, 1), gpu.array(x), out, under=under, falls_back=True)
        gpu.sync()
    assert out.numpy().tolist() == [*x.sum(0), 0]


@pytest.mark.parametrize("kernel, under", [(dsl_matvec, staged), (matvec_reassociated, spread)])
def test_a_row_that_faults_leaves_the_others_right(gpu, kernel, under):
    w, x, out = small_numbers(10, 128), small_numbers(128), gpu.full(10, 99)
    with pytest.raises(IndexError, match="1275"):
        short = gpu.array(w.ravel()[:1275])
        launch(kernel, (1, 64), short, gpu.array(x), out, 128, 10, under=under, falls_back=True)
        gpu.sync()
    if not gpu.name.startswith("debug"):  # the interpreter ends a thread at its first fault
        assert out.numpy().tolist() == [*(w @ x)[:9], 99]


def test_rows_chosen_by_data_are_checked_ahead(gpu):
    @cube(launch=True)
    def embed(table: Tensor[f32], tokens: Array[i32], out: Tensor[f32]):
        if ABSOLUTE_POS < len(tokens) and tokens[ABSOLUTE_POS] != -1:
            for j in range(table.shape[1]):
                out[ABSOLUTE_POS, j] = table[tokens[ABSOLUTE_POS], j]

    table, out = small_numbers(5, 200), gpu.zeros((4, 200))
    launch(embed, (1, 64), gpu.array(table), gpu.array(np.int32([4, -1, 0, 4])), out, under=spread)
    assert np.array_equal(out.numpy(), table[[4, 0, 0, 4]] * [[1], [0], [1], [1]])
    with pytest.raises(IndexError, match="index 5 "):
        args = gpu.array(table), gpu.array(np.int32([4, 5, 0, 4])), out
        launch(embed, (1, 64), *args, under=spread, falls_back=True)
        gpu.sync()


def test_a_flat_product_faults_at_its_last_item(gpu):
    @cube(launch=True, reassociate=True)
    def matmul(a: Array[f32], b: Array[f32], out: Array[f32], n: int, k: int):
        total = 0.0
        for j in range(k):
            total += a[ABSOLUTE_POS // n * k + j] * b[j * n + ABSOLUTE_POS % n]
        out[ABSOLUTE_POS] = total

    a, b, out = small_numbers(4, 40), small_numbers(40, 16), gpu.zeros((4, 16))
    launch(matmul, (1, 64), gpu.array(a), gpu.array(b), out, 16, 40)
    assert np.array_equal(out.numpy(), a @ b)
    with pytest.raises(IndexError, match="639"):
        args = gpu.array(a), gpu.array(b.ravel()[:639]), out, 16, 40
        launch(matmul, (1, 64), *args, falls_back=True)
        gpu.sync()


@pytest.mark.only("cuda", "vulkan", "wgpu")  # the interpreter ends a thread at its first fault
@pytest.mark.parametrize("seed", range(2))
def test_a_unit_that_starts_again_repeats_no_write(client, seed):
    @cube(launch=True)
    def gather_twice(x: Array[i32], at: Tensor[i32], first: Array[i32], second: Array[i32]):
        first[ABSOLUTE_POS] += x[at[0, ABSOLUTE_POS]]
        second[ABSOLUTE_POS] += x[at[1, ABSOLUTE_POS]]

    at = np.arange(400, dtype=np.int32).reshape(2, 200) % 7
    at[0, 10] = at[1, 150] = 7
    first, second = client.zeros(200, i32), client.zeros(200, i32)
    args = client.array(np.arange(7, dtype=np.int32) + 1), client.array(at), first, second
    with pytest.raises(IndexError, match="index 7 "):
        launch(gather_twice, forall(200), *args, under=jammed, falls_back=True, seed=seed)
        client.sync()
    expected = (at + 1) % 8
    expected[1, 10] = 0
    assert np.array_equal([first.numpy(), second.numpy()], expected)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("checked", [True, False])
def test_a_slice_past_the_end_loads_nothing_beyond_it(gpu, nested, checked):
    @cube(launch=True)
    def sums(x: Array[i32], ends: Tensor[i32], out: Array[i32], parts: int):
        total = 0
        for part in range(parts if nested else 1):
            for item in x[ends[ABSOLUTE_POS, part] : ends[ABSOLUTE_POS, part + 1]]:
                total += item
        out[ABSOLUTE_POS] = total

    x, out = small_numbers(20, dtype=np.int32), gpu.empty(40, i32)
    ends = 3 * small_numbers(40, 3, dtype=np.int32)
    args = gpu.array(x), gpu.array(ends), out, 2
    launch(sums, forall(40), *args, checked=checked, falls_back=True)
    assert out.numpy().tolist() == [x[a:b].sum() + nested * x[b:c].sum() for a, b, c in ends]


def test_a_failed_assert_keeps_a_unit_out_of_an_endless_loop(gpu):
    @cube(launch=True)
    def churn(trips: Array[int], out: Array[int]):
        state = 1
        assert trips[ABSOLUTE_POS] < 100
        for _ in range(trips[ABSOLUTE_POS]):
            state = state * 3 + 1
        out[ABSOLUTE_POS] = state

    args = gpu.array(np.array([5] * 39 + [2**62])), gpu.empty(40, np.int64)
    with pytest.raises(AssertionError, match="trips"):
        launch(churn, forall(40), *args, under=jammed, falls_back=True)
        gpu.sync()
