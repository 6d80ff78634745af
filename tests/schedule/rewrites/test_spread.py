"""A unit's threads share the trips of loops whose order cannot matter."""

import math
import operator

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    column_sums,
    column_sums_reassociated,
    matvec_reassociated,
    rms_norm,
    softmax,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Tensor,
    cube,
    f32,
    i32,
)
from cubepy.ir.schedules import Factors, Schedule, SpreadLoop
from tests.rewrites import (
    NoSchedule,
    forall,
    launch,
    normal,
    refusal,
    small_numbers,
    spread,
    traffic,
)


@pytest.mark.parametrize(("rows", "columns"), [(531, 37), (4099, 1)])
def test_lanes_share_a_column_that_may_be_reordered(gpu, rows, columns):
    x, out = small_numbers(rows, columns), gpu.full(columns + 1, 99)
    launch(column_sums_reassociated, (columns, 1), gpu.array(x), out, under=spread)
    assert out.numpy().tolist() == [*x.sum(0), 99]


def in_parts(parts, lanes=16, **more):
    loop = SpreadLoop(0, Factors(lanes, 2, 2))
    fields = {"interior": False, "masked": True, "lanes": lanes, "spread": (loop,), **more}
    return Schedule((Factors(64 // lanes, 2),), (0,), parts=parts, **fields)


@cube(launch=True, reassociate=True)
def summaries(x: Tensor[f32], rows: Array[i32], totals: Array[f32], counts: Array[int]):
    column, total, count = ABSOLUTE_POS, 0.5, 2**40
    for row in rows:
        total += x[row, column]
        count += x[row, column] > 0
    totals[column] += total
    counts[column] = count


@pytest.mark.parametrize(
    ("trips", "columns", "schedule"),
    [(1531, 11, in_parts(4)), (700, 1, in_parts(8, 4, lanes_first=False)), (9, 3, in_parts(2, 64))],
)
def test_cubes_share_the_loop_of_a_few_units(gpu, trips, columns, schedule):
    x, rows = small_numbers(50, columns), np.arange(trips, dtype=np.int32) * 7 % 50
    totals, counts = gpu.full(columns, 1), gpu.empty(columns, np.int64)
    args = gpu.array(x), gpu.array(rows), totals, counts
    for _ in range(2):  # the first launch must leave the counters clear
        launch(summaries, forall(columns), *args, under=schedule)
    assert totals.numpy().tolist() == [*2 * x[rows].sum(0) + 2]
    assert counts.numpy().tolist() == [*(x[rows] > 0).sum(0) + 2**40]


@pytest.mark.parametrize("place", [0, 699])
def test_a_fault_in_any_cubes_part_is_raised(gpu, place):
    rows = np.zeros(700, np.int32)
    rows[place] = 77
    args = gpu.zeros((50, 3)), gpu.array(rows), gpu.zeros(3), gpu.empty(3, np.int64)
    with pytest.raises(IndexError, match="index 77 "):
        launch(summaries, forall(3), *args, under=in_parts(4), falls_back=True)
        gpu.sync()


@pytest.mark.parametrize(
    ("better", "dtype"),
    [(operator.lt, np.float32), (operator.ge, np.float32), (operator.gt, np.int8)],
)
def test_lanes_share_a_search_for_the_best_trip(gpu, better, dtype):
    def search(row, start):
        best, place = start, -1
        for j in range(len(row)):
            if better(row[j], best):
                best, place = row[j], j
        return best, place

    @cube(launch=True)
    def searches(x: Tensor, starts: Array, bests: Array, places: Array[i32]):
        i = ABSOLUTE_POS
        bests[i], places[i] = search(x[i], starts[i])

    x, starts = small_numbers(6, 301, dtype=dtype), np.array([0, 0, 0, 1, -9, 9], dtype)
    if dtype == np.float32:
        x[1], x[2, ::2], x[3] = np.nan, np.nan, np.where(x[3] > 0, 0.0, -0.0)
    bests, places = gpu.empty(6, dtype), gpu.empty(6, i32)
    launch(searches, forall(6), gpu.array(x), gpu.array(starts), bests, places, under=spread)
    right = [*zip(*map(search, x, starts), strict=True)]
    assert bests.numpy().tobytes() == np.array(right[0], dtype).tobytes()
    assert places.numpy().tolist() == [*right[1]]


def test_one_units_long_loop_is_spread(gpu):
    @cube(launch=True)
    def count(x: Array[f32], out: Array[i32]):
        out[0] = sum(v > 0 for v in x)

    x, out = small_numbers(1000), gpu.empty(1, i32)
    launch(count, forall(1), gpu.array(x), out, under=spread)
    assert out.numpy()[0] == (x > 0).sum()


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
    launch(near_the_top, (1, 64), gpu.array(x), counts, 270, under=spread)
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
    launch(below_the_top, (1, 11), gpu.array(x), out, pitch, under=spread, falls_back=not pitch)
    assert np.array_equal(out.numpy(), (x.max(0) - x).ravel()[-out.size :])


@pytest.mark.parametrize("k", [40, 517, 1092])
def test_matvec(gpu, k):
    w, x, out = small_numbers(37, k), small_numbers(k), gpu.full(40, 99)
    args = gpu.array(w), gpu.array(x), out, k, 37
    launch(matvec_reassociated, (1, 64), *args, under=spread, checked=k != 517)
    assert out.numpy().tolist() == [*w @ x, 99, 99, 99]


def test_lanes_load_each_item_once_and_one_stores(interpreter):
    x, out = small_numbers(300, 6), interpreter.empty(6)
    lanes = Schedule((Factors(2),), (0,), lanes=64, spread=(SpreadLoop(0, Factors(64, 1, 2)),))
    with traffic() as counts:
        launch(column_sums_reassociated, forall(6), interpreter.array(x), out, under=lanes)
        assert np.array_equal(out.numpy(), x.sum(0))
    assert (counts["load x"], counts["store out"]) == (x.size, 6)


@pytest.mark.parametrize("rows, columns", [(70, 20), (2, 4500)])
def test_softmax_and_rms_norm_at_run_time_sizes(gpu, rows, columns):
    x, weight, out = normal(rows, columns), normal(columns), gpu.zeros((rows, columns))
    launch(softmax, (rows, 1), gpu.array(x), out, under=spread)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out.numpy(), powers / powers.sum(1, keepdims=True), rtol=1e-5)
    launch(rms_norm, (rows, 1), gpu.array(x), gpu.array(weight), out, 0.5, under=spread)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integers_spread_unasked_and_start_values_count_once(gpu, dtype):
    @cube(launch=True)
    def statistics(x: Tensor, out: Tensor[i32]):
        row = ABSOLUTE_POS
        total, least, positive, any_zero = 1000, 3, 7, False
        for value in x[row]:
            total -= value
            if value < least:
                least = value
            if value > 0:
                positive += 1
            any_zero = any_zero or value == 0
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = total, least, positive, any_zero

    padded = small_numbers(6, 1104, dtype=dtype)
    padded[0], x = 5, padded[:, :1101]
    out = gpu.zeros((6, 4), np.int32)
    launch(statistics, (2, 3), gpu.array(padded)[:, :1101], out, under=spread)
    columns = [1000 - x.sum(1), np.minimum(x.min(1), 3), 7 + (x > 0).sum(1), (x == 0).any(1)]
    assert np.array_equal(out.numpy(), np.stack(columns, 1))


@cube(launch=True)
def by_while(x: Array[i32], out: Array[i32], k: int):
    j, total = 1, 0
    while j < k:
        total += x[ABSOLUTE_POS * k + j]
        j += 1
    out[ABSOLUTE_POS] = total + j


@cube(launch=True)
def by_start_and_stop(x: Array[i32], out: Array[i32], k: int):
    total = k
    for j in range(ABSOLUTE_POS * k + 1, (ABSOLUTE_POS + 1) * k + 1):
        total += x[j - 1]
    out[ABSOLUTE_POS] = total - x[ABSOLUTE_POS * k]


@cube(launch=True)
def by_running_index(x: Array[i32], out: Array[i32], k: int):
    at, total = ABSOLUTE_POS * k + 1, 0
    for _ in range(k - 1):
        total += x[at]
        at += 1
    out[ABSOLUTE_POS] = total + at - ABSOLUTE_POS * k


@pytest.mark.parametrize("kernel", [by_while, by_start_and_stop, by_running_index])
def test_other_spellings_of_a_row_loop(gpu, kernel):
    for k in (90, 17):
        x, out = small_numbers(7, k, dtype=np.int32), gpu.zeros(7, np.int32)
        launch(kernel, (1, 7), gpu.array(x), out, k, under=spread)
        assert np.array_equal(out.numpy(), x[:, 1:].sum(1) + k)


def test_a_sum_kept_in_memory(gpu):
    @cube(launch=True, reassociate=True)
    def add_rows(x: Array[f32], out: Array[f32], k: int):
        for j in range(k):
            out[ABSOLUTE_POS] += x[ABSOLUTE_POS * k + j]

    x, out = small_numbers(12, 700), gpu.full(12, 3)
    launch(add_rows, (1, 12), gpu.array(x), out, 700, under=spread)
    assert np.array_equal(out.numpy(), x.sum(1) + 3)


def test_a_later_loop_reads_what_an_earlier_one_stored(gpu):
    @cube(launch=True, reassociate=True)
    def normalise(x: Tensor[f32], out: Tensor[f32]):
        row, total = ABSOLUTE_POS, 0.0
        for j in range(x.shape[1]):
            out[row, j] = abs(x[row, j])
            total += out[row, j]
        for j in range(x.shape[1]):
            out[row, j] -= total

    for columns in (19, 602, 4099):  # views whose rows are aligned, and end within a piece
        padded, out = small_numbers(4, 4100), gpu.zeros((4, 4100))
        launch(normalise, (1, 4), gpu.array(padded)[:, :columns], out, under=spread)
        x = abs(padded[:, :columns])
        assert np.array_equal(out.numpy()[:, :columns], x - x.sum(1, keepdims=True))
        assert not out.numpy()[:, columns:].any()


@pytest.mark.parametrize("seed", range(2))
def test_nested_loops_that_continue_one_sum_share_the_lanes(gpu, seed):
    @cube(launch=True, reassociate=True)
    def channel_sums(x: Tensor[f32], out: Array[f32]):
        total = 1.0
        for n in range(x.shape[0]):
            for i in range(x.shape[2]):
                for j in range(x.shape[3]):
                    total += x[n, ABSOLUTE_POS, i, j]
        out[ABSOLUTE_POS] = total

    x, out = small_numbers(17, 3, 18, 19), gpu.empty(3)
    launch(channel_sums, forall(3), gpu.array(x), out, under=lambda s: len(s.spread) > 1, seed=seed)
    assert np.array_equal(out.numpy(), 1 + x.sum((0, 2, 3)))


@cube(launch=True, reassociate=True)
def records(x: Tensor[f32], out: Tensor[f32]):
    top, count = -math.inf, 0
    for j in range(x.shape[1]):
        if x[ABSOLUTE_POS, j] > top:
            top, count = x[ABSOLUTE_POS, j], count + 1
    out[ABSOLUTE_POS, 0] = count


@cube(launch=True, reassociate=True)
def decay(x: Tensor[f32], out: Tensor[f32]):
    level = 0.0
    for j in range(x.shape[1]):
        level = x[ABSOLUTE_POS, j] - level
    out[ABSOLUTE_POS, 0] = level


@cube(launch=True, reassociate=True)
def scan_in_memory(x: Tensor[f32], out: Tensor[f32]):
    for j in range(1, x.shape[1]):
        out[ABSOLUTE_POS, j] = out[ABSOLUTE_POS, j - 1] + x[ABSOLUTE_POS, j]


@cube(launch=True, reassociate=True)
def capped(x: Tensor[f32], out: Tensor[f32]):
    total = 0.0
    for j in range(x.shape[1]):
        if total < 20:
            total += x[ABSOLUTE_POS, j]
    out[ABSOLUTE_POS, 0] = total


@cube(launch=True, reassociate=True)
def scaled_by_its_output(x: Tensor[f32], out: Tensor[f32]):
    scale, total = out[ABSOLUTE_POS, 0] + 2, 0.0
    for j in range(x.shape[1]):
        total += scale * x[ABSOLUTE_POS, j]
    out[ABSOLUTE_POS, 0] = total


def _capped(row):
    total = 0
    for value in row:
        total += value * (total < 20)
    return total


@pytest.mark.parametrize(
    "kernel, column, expected",
    [
        (records, 0, lambda x: [len(set(row)) for row in np.maximum.accumulate(x, 1)]),
        (decay, 0, lambda x: x[:, 1::2].sum(1) - x[:, ::2].sum(1)),
        (scan_in_memory, -1, lambda x: x[:, 1:].sum(1)),
        (capped, 0, lambda x: list(map(_capped, x))),
        (scaled_by_its_output, 0, lambda x: 2 * x.sum(1)),
    ],
)
def test_loops_whose_order_matters_are_not_spread(gpu, kernel, column, expected):
    x, out = small_numbers(5, 152), gpu.zeros((5, 152))
    assert refusal(kernel, (1, 5), gpu.array(x), out, rewrite="spread loops")[1]
    launch(kernel, (1, 5), gpu.array(x), out)
    assert np.array_equal(out.numpy()[:, column], expected(x))


def test_floats_keep_their_order_unless_the_kernel_says_otherwise(gpu):
    args = gpu.empty((256, 64)), gpu.empty(64)
    assert refusal(column_sums, (1, 64), *args, rewrite="spread loops") == (
        "floats keep their order here unless reassociate=True",
        "total += x[row, ABSOLUTE_POS]",
    )
    with pytest.raises(NoSchedule):
        launch(column_sums, (1, 64), *args, under=spread)


@cube(launch=True)
def slice_sums(x: Array[i32], out: Array[i32], k: int, first: int):
    if (row := ABSOLUTE_POS + first) < len(out) + first:
        total = 0
        for item in x[row * k : (row + 1) * k]:
            total += item
        out[ABSOLUTE_POS] = total


@pytest.mark.parametrize("first", [0, -2])
def test_rows_that_are_slices_clamp_as_python_does(gpu, first):
    x, out = small_numbers(9 * 40 + 13, dtype=np.int32), gpu.full(12, 99, np.int32)
    launch(slice_sums, (1, 64), gpu.array(x), out, 40, first, under=spread, falls_back=True)
    rows = range(first, first + 12)
    assert out.numpy().tolist() == [x[row * 40 : (row + 1) * 40].sum() for row in rows]


@pytest.mark.parametrize(("shape", "rows_axis"), [((2, 3, 5, 70), 0), ((2, 50, 3, 17), 1)])
def test_rows_are_shared_out_over_three_axes(gpu, shape, rows_axis):
    @cube(launch=True)
    def greatest(x: Tensor[f32], out: Tensor[f32]):
        at = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
        i, j, k = ABSOLUTE_POS_Z, at[1 - rows_axis], at[rows_axis]
        out[i, j, k] += max(x[i, j, k])

    x, out = normal(*shape), gpu.ones(shape[:3])
    extent = (*shape[2:0:-1][:: 1 - 2 * rows_axis], 2)
    launch(greatest, forall(*extent), gpu.array(x), out, under=spread)
    assert np.array_equal(out.numpy(), 1 + x.max(3))
