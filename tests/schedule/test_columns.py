import math

import numpy as np
import pytest

from benchmarks.plain.kernels import column_sums, column_sums_reassociated
from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32, i32
from tests.rewrites import launch, refusal, small_numbers

SPREAD, FETCH = ["spread columns"], ["fetch columns"]


@pytest.mark.parametrize(("rows", "columns"), [(531, 37), (4099, 1)])
def test_lanes_share_a_column_that_may_be_reordered(gpu, rows, columns):
    x, out = small_numbers(rows, columns), gpu.full(columns + 1, 99)
    launch(column_sums_reassociated, (columns, 1), gpu.array(x), out, fires=SPREAD)
    assert out.numpy().tolist() == [*x.sum(0), 99]


def test_a_column_in_order_keeps_its_bits(gpu):
    x, out = np.random.default_rng(0).standard_normal((300, 40), np.float32), gpu.empty(40)
    launch(column_sums, (5, 8), gpu.array(x), out, fires=FETCH)
    assert np.array_equal(out.numpy(), np.cumsum(x, 0)[-1])


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.bool_, np.float64])
def test_items_of_any_width_reach_their_unit_through_chosen_rows(gpu, dtype):
    @cube(launch_unchecked=True)
    def last_changes(x: Tensor, rows: Array[i32], shifts: Array[i32], out: Array[i32]):
        j = ABSOLUTE_POS
        if 0 < j < len(out):
            shift, found = shifts[0], -1
            for i in range(len(rows)):
                if x[rows[i], j] != x[shift, j]:
                    found = i
            out[j] = found

    x, rows = small_numbers(9, 35).clip(0, 1).astype(dtype), abs(small_numbers(261, dtype="i4"))
    args = gpu.array(x), gpu.array(rows), gpu.full(1, 2, i32), (out := gpu.full(35, 99, i32))
    launch(last_changes, (1, 64), *args, fires=FETCH, checked=False)
    changes = [[-1, *np.flatnonzero(x[rows, j] != x[2, j])][-1] for j in range(1, 35)]
    assert out.numpy().tolist() == [99, *changes]


def test_a_start_counts_once_and_a_second_loop_sees_the_first_ones_result(gpu):
    @cube(launch=True)
    def near_the_top(x: Array[f32], counts: Array[i32], rows: int):
        j, top = ABSOLUTE_POS, -math.inf
        if j >= len(counts):
            return
        for i in range(rows):
            top = max(top, x[i * len(counts) + j])
        for i in range(1, rows):
            counts[j] += i32(x[i * len(counts) + j] >= top - 1)

    x, counts = small_numbers(270, 11) + np.arange(11, dtype=np.float32), gpu.full(11, 1000, i32)
    launch(near_the_top, (1, 64), gpu.array(x), counts, 270, fires=SPREAD)
    assert counts.numpy().tolist() == [*(x[1:] >= x.max(0) - 1).sum(0) + 1000]


@pytest.mark.parametrize("pitch", [11, 0])
def test_lanes_store_down_a_column_unless_all_trips_have_one_item(gpu, pitch):
    @cube(launch=True)
    def below_the_top(x: Tensor[f32], out: Array[f32], pitch: int):
        j, top = ABSOLUTE_POS, -math.inf
        for i in range(x.shape[0]):
            top = max(top, x[i, j])
        for i in range(x.shape[0]):
            out[i * pitch + j] = top - x[i, j]

    x, out = small_numbers(270, 11), gpu.empty(270 * pitch or 11)
    launch(below_the_top, (1, 11), gpu.array(x), out, pitch, fires=SPREAD)
    assert np.array_equal(out.numpy(), (x.max(0) - x).ravel()[-out.size :])


def test_a_trip_reads_what_the_one_before_wrote(gpu):
    @cube(launch=True)
    def running_sums(x: Tensor[f32], out: Tensor[f32]):
        for i in range(1, x.shape[0]):
            out[i, ABSOLUTE_POS] = out[i - 1, ABSOLUTE_POS] + x[i, ABSOLUTE_POS]

    x = small_numbers(290, 6)
    launch(running_sums, (1, 6), gpu.array(x), out := gpu.array(x), fires=FETCH)
    assert np.array_equal(out.numpy(), np.cumsum(x, 0))


@pytest.mark.parametrize(
    ("by_rows", "reassociate", "rewrite"),
    [
        (False, False, "fetch columns"),
        (False, True, "spread columns"),
        (True, False, "stage rows"),
        (True, True, "spread rows"),
    ],
)
def test_all_threads_know_a_count_that_a_branch_chose(gpu, by_rows, reassociate, rewrite):
    @cube(launch_unchecked=True, reassociate=reassociate)
    def sums(x: Tensor[f32], out: Array[f32], marks: Array[f32], n: int, parts: int):
        j, total = ABSOLUTE_POS, 0.0
        if j >= len(out):
            return
        if parts > 1:
            n //= parts
            marks[j] = 1.0
        for i in range(n):
            total += x[j, i] if by_rows else x[i, j]
        out[j] = total

    x, out = small_numbers(300, 11), gpu.empty(11)
    args = gpu.array(x.T.copy() if by_rows else x), out, gpu.empty(11), 580, 2
    launch(sums, (1, 16), *args, fires=[rewrite], checked=False)
    assert np.array_equal(out.numpy(), x[:290].sum(0))


def test_loaders_know_what_a_branch_worked_out_beside_a_loop_without_tiles(gpu):
    @cube(launch_unchecked=True)
    def shifted_sums(x: Tensor[f32], out: Array[f32], n: int, shift: int):
        j, first, total = ABSOLUTE_POS, 0, 0.0
        if shift > 0:
            for i in range(n):
                if total < 1:
                    total += abs(x[i, j])
            first = shift * j
        for i in range(n):
            total += x[first + i, j]
        out[j] = total

    x, out = small_numbers(300, 5), gpu.empty(5)
    launch(shifted_sums, (1, 5), gpu.array(x), out, 290, 2, fires=FETCH, checked=False)
    sums = [abs(c[c != 0][0]) + c[2 * j : 2 * j + 290].sum() for j, c in enumerate(x.T)]
    assert out.numpy().tolist() == sums


@pytest.mark.parametrize("kernel", [column_sums, column_sums_reassociated])
def test_a_unit_past_the_last_column_faults_and_the_others_finish(gpu, kernel):
    x, out = small_numbers(531, 37), gpu.zeros(38)
    with pytest.raises(IndexError, match="37"):
        kernel[38, 1](gpu.array(x), out)
        gpu.sync()
    assert out.numpy().tolist() == [*x.sum(0), 0]


@pytest.mark.parametrize(("rows", "columns"), [(255, 64), (256, 65600)])
def test_short_columns_and_many_are_left_alone(gpu, rows, columns):
    args = gpu.empty((rows, columns)), gpu.empty(columns)
    reason, _ = refusal(column_sums, (columns // 64, 64), *args, rewrite=FETCH[0])
    assert f"has {columns}, of about {rows}" in reason
    assert refusal(column_sums, (1, 64), *args, rewrite=SPREAD[0]) == (
        "floats keep their order here unless reassociate=True",
        "total += x[row, ABSOLUTE_POS]",
    )


def test_a_count_that_is_a_quotient_is_not_taken_for_its_dividend(gpu):
    @cube(launch=True)
    def flat_sums(x: Array[f32], out: Array[f32]):
        total = 0.0
        for i in range(len(x) // len(out)):
            total += x[i * len(out) + ABSOLUTE_POS]
        out[ABSOLUTE_POS] = total

    reason, _ = refusal(flat_sums, (8, 64), gpu.empty(1024), gpu.empty(512), rewrite=FETCH[0])
    assert "of about 2" in reason
    x, out = small_numbers(256, 3), gpu.empty(3)
    launch(flat_sums, (1, 3), gpu.array(x), out, fires=FETCH)
    assert np.array_equal(out.numpy(), x.sum(0))
