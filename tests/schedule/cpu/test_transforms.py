"""The CPU's own transforms, forced on kernels that are at the limits of what each allows."""

import itertools

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Tensor,
    atomic_add,
    cube,
    f16,
    f32,
    i8,
    i32,
    local,
)
from cubepy.ir.schedules import AS_WRITTEN
from cubepy.runtime.cpu.client import CpuClient
from cubepy.schedule.search import finished
from tests import schedules

RANDOM = np.random.default_rng(0)


def launch(function, extent, *args, client=None, **knobs):
    """With these values of the search's knobs, and the lanes along X."""

    def pick(scheduler, sizes):
        if scheduler.target.backend != "cpu":  # the suite compiles some tests for CUDA too
            return AS_WRITTEN
        family = scheduler.cpu_families(sizes, ())[0]
        defaults = {name: values[0] for name, values in family.values().items()}
        return finished(family.facts.options, family.schedule(defaults | knobs))

    with schedules.forcing(pick) as forced:
        cube(launch=True)(function).forall(extent, client=client or cubepy.client("cpu"))(*args)
    assert any(schedule.axes for schedule in forced)


def in_python(function, units, *args):
    for unit in range(units):
        type(function)(function.__code__, {"ABSOLUTE_POS": unit})(*args)


def scales_after_a_sum(x: Tensor[i32], out: Tensor[i32]):
    i, scale = ABSOLUTE_POS, x[0, 0]
    for k in range(x.shape[0]):
        total = x[k, 0]
        for j in range(x.shape[1]):
            total += x[k, j] * i
        scale = (scale + total) & 7
        for j in range(x.shape[1]):
            out[i, j] = (out[i, j] * scale + x[k, j]) & 1023


def sum_needs_the_last_trips(x: Tensor[i32], out: Tensor[i32]):
    i, scale = ABSOLUTE_POS, x[0, 0]
    for k in range(x.shape[0]):
        total = x[k, 0]
        for j in range(x.shape[1]):
            total += x[k, j] * scale + i
        scale = total & 7
    out[i, 0] = scale


def sum_reads_what_is_updated(x: Tensor[i32], out: Tensor[i32]):
    i = ABSOLUTE_POS
    for k in range(x.shape[0]):
        total = x[k, 0]
        for j in range(x.shape[1]):
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] = (total + x[k, j]) & 1023


def reads_the_next_item(x: Tensor[i32], out: Tensor[i32]):
    i = ABSOLUTE_POS
    for k in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = (out[i, j + 1] * 3 + x[k, j]) & 1023


def slides_along(x: Tensor[i32], out: Tensor[i32]):
    i = ABSOLUTE_POS
    for k in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j + k] = (out[i, j + k] * 3 + x[k, j]) & 1023


@pytest.mark.parametrize(
    "function",
    [
        scales_after_a_sum,
        sum_needs_the_last_trips,
        sum_reads_what_is_updated,
        reads_the_next_item,
        slides_along,
    ],
)
def test_trips_are_fused_only_where_order_allows(function):
    x, out = (RANDOM.integers(0, 9, shape, np.int32) for shape in [(11, 19), (5, 30)])
    expected = out.copy()
    in_python(function, 5, x, expected)
    launch(function, 5, x, out, lanes=1, fused=4)
    np.testing.assert_array_equal(out, expected)


def test_fused_trips_share_a_local_array_and_a_panel():
    def attend(q: Tensor[i32], k: Tensor[i32], out: Tensor[i32]):
        i, acc = ABSOLUTE_POS, local(i32, 20)
        acc.fill(1)
        for j in range(k.shape[0]):
            score = i32(0)
            for d in range(20):
                score += q[i, d] * k[j, d]
            for d in range(20):
                acc[d] = acc[d] * score + k[j, d]
        for d in range(20):
            out[i, d] = acc[d]

    q, k = (RANDOM.integers(0, 9, (n, 20), np.int32) for n in (21, 7))
    out, expected = np.zeros_like(q), np.ones_like(q)
    for key in k:
        expected = expected * (q @ key)[:, None] + key
    launch(attend, 21, q, k, out, block=(0, 1, True), fused=2)
    np.testing.assert_array_equal(out, expected)


def test_shared_operands_are_widened_in_tiles():
    def product(a: Tensor[f16], b: Tensor[f16], c: Tensor[f32]):
        i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
        c[i, j] = sum(f32(a[i, k]) * f32(b[k, j]) for k in range(a.shape[1]))

    a, b = (RANDOM.integers(-9, 9, shape).astype(np.float16) for shape in [(11, 531), (531, 21)])
    c = np.zeros((11, 21), np.float32)
    launch(product, (21, 11), a, b, c, block=(1, 3, True), unroll=2)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


def test_jammed_windows_share_their_rows_in_a_loop_unrolled_whole():
    def blur(x: Tensor[i32], w: Tensor[i32], out: Tensor[i32]):
        i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0
        for r in range(7):
            for c in range(w.shape[1]):
                total += x[i + r, j + c] * w[r, c]
        out[i, j] = total + sum(x[i + r, j] for r in range(15) if r < 7)

    x, w = (RANDOM.integers(-9, 9, shape, np.int32) for shape in [(17, 40), (7, 3)])
    out = np.zeros((11, 38), np.int32)
    launch(blur, (38, 11), x, w, out, block=(1, 4, False), streams=True, interior=True, unroll=8)
    windows = np.lib.stride_tricks.sliding_window_view(x, (7, 3))
    np.testing.assert_array_equal(out, (windows * w).sum((2, 3)) + windows[..., 0].sum(2))


def test_operands_are_packed_for_units_that_may_fail_a_check():
    def dots(rows: Array[i32], x: Tensor[i32], w: Tensor[i32], out: Array[i32]):
        row, total = rows[ABSOLUTE_POS], 0
        for j in range(w.shape[0]):
            total ^= sum(x[row, k] * w[j, k] for k in range(x.shape[1]))
        out[ABSOLUTE_POS] = total

    x, w = (RANDOM.integers(-9, 9, shape, np.int32) for shape in [(9, 20), (5, 20)])
    rows, out = RANDOM.integers(0, 9, 37, np.int32), np.zeros(37, np.int32)
    launch(dots, 37, rows, x, w, out, block=(0, 1, True))
    np.testing.assert_array_equal(out, np.bitwise_xor.reduce(x[rows] @ w.T, axis=1))
    rows[20] = 100_000_000
    with pytest.raises(IndexError, match="100000000"):
        launch(dots, 37, rows, x, w, out, block=(0, 1, True))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_while_along_a_ragged_row_is_counted(dtype):
    def row_sums(starts: Array, x: Array[i32], out: Array[i32]):
        p, total = starts[ABSOLUTE_POS], 0
        while p < starts[ABSOLUTE_POS + 1]:
            total += x[p] * i32(p)
            p += 1
        out[ABSOLUTE_POS] = total + 1000 * p

    starts, x = RANDOM.integers(0, 50, 41, dtype), RANDOM.integers(0, 9, 50, np.int32)
    out, expected = np.zeros((2, 40), np.int32)
    launch(row_sums, 40, starts, x, out, unroll=8)
    for row, (first, end) in enumerate(itertools.pairwise(starts)):
        expected[row] = x[first:end] @ np.arange(first, end) + 1000 * max(first, end)
    np.testing.assert_array_equal(out, expected)
    starts[7] = 51
    with pytest.raises(IndexError, match="50"):
        launch(row_sums, 40, starts, x, out, unroll=8)


@pytest.mark.parametrize("reach", [1, 11])
def test_the_ends_of_a_row_run_once_each(reach):
    def window(x: Array[i32], out: Array[i32], reach: i32):
        i = ABSOLUTE_POS
        out[i] += x[max(i - reach, 0)] + x[min(i + reach, len(x) - 1)]

    for n in (3, 8, 32, 33, 66, 101):
        x, out, at = RANDOM.integers(1, 99, n, np.int32), np.zeros(n, np.int32), np.arange(n)
        launch(window, n, x, out, reach, lanes=8, rounds=4, interior=True)
        expected = x[np.maximum(at - reach, 0)] + x[np.minimum(at + reach, n - 1)]
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("unroll", [4, 16])
def test_rows_of_bytes_are_transposed_as_words(unroll):
    def weighted(x: Tensor[i8], out: Array[i32]):
        out[ABSOLUTE_POS] = sum(i32(x[ABSOLUTE_POS, j]) * i32(j) for j in range(x.shape[1]))

    x, out = RANDOM.integers(-128, 128, (37, 53), np.int8), np.zeros(37, np.int32)
    launch(weighted, 37, x, out, unroll=unroll)
    np.testing.assert_array_equal(out, x @ np.arange(53))


@pytest.mark.parametrize("lanes", [16, 64])
def test_tickets_name_each_place_once(lanes):
    """Some lanes take a ticket and then store nothing to `odd`."""

    def keep(x: Array[i32], pairs: Array[i32], odd: Array[i32], count: Array[i32]):
        if x[ABSOLUTE_POS] > 0:
            slot = atomic_add(count, 0, 1)
            pairs[2 * slot], pairs[2 * slot + 1] = ABSOLUTE_POS, x[ABSOLUTE_POS]
            if x[ABSOLUTE_POS] & 1:
                odd[slot] = 1

    x = RANDOM.integers(-9, 9, 1003, np.int32)
    pairs, odd, count = (np.zeros(n, np.int32) for n in (2006, 1003, 1))
    launch(keep, 1003, x, pairs, odd, count, lanes=lanes, rounds=4)
    places, items = pairs[: 2 * count[0]].reshape(-1, 2).T
    np.testing.assert_array_equal(np.sort(places), np.flatnonzero(x > 0))
    np.testing.assert_array_equal(items, x[places])
    np.testing.assert_array_equal(odd, pairs[1::2] & 1)
    assert not pairs[2 * count[0] :].any()


@pytest.mark.parametrize("threads", [1, 3])
def test_lanes_scatter_rows_and_single_items(threads, monkeypatch):
    def scatter(index: Array[i32], rows: Tensor[f32], table: Tensor[f32], counts: Array[i32]):
        i, d = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
        table[index[i], d] += rows[i, d]
        counts[i32(rows[i, d])] += 1

    monkeypatch.setenv("CUBEPY_THREADS", str(threads))
    index = RANDOM.integers(0, 3000, 20_000, np.int32)
    rows = RANDOM.integers(0, 9, (20_000, 37)).astype(np.float32)
    table, counts = np.zeros((3000, 37), np.float32), np.zeros(9, np.int32)
    expected = table.copy()
    np.add.at(expected, index, rows)
    launch(scatter, (37, 20_000), index, rows, table, counts, client=CpuClient())
    np.testing.assert_array_equal(table, expected)
    np.testing.assert_array_equal(counts, np.bincount(rows.astype(int).ravel()))


def ragged(starts: Array[i32], columns: Array[i32], x: Array[i32], out: Array[i32]):
    total = x[0]
    for p in range(starts[ABSOLUTE_POS], starts[ABSOLUTE_POS + 1]):
        total = (total * 3 + x[columns[p]] + ABSOLUTE_POS) & 0xFFFF
    out[ABSOLUTE_POS] = total


def ragged_search(starts: Array[i32], columns: Array[i32], x: Array[i32], out: Array[i32]):
    total, found = 0, -1
    for p in range(starts[ABSOLUTE_POS], starts[ABSOLUTE_POS + 1]):
        total += columns[p]
        if total > x[ABSOLUTE_POS] * 9:
            found = p
            break
    out[ABSOLUTE_POS] = found + total


def ragged_arguments(rows):
    lengths = np.where(RANDOM.random(rows) < 0.2, 90, 25) * RANDOM.random(rows)
    starts = np.concatenate([[0], lengths.astype(int).cumsum()]).astype(np.int32)
    columns, x = (RANDOM.integers(0, rows, n, np.int32) for n in (starts[-1], rows))
    return starts, columns, x, np.zeros(rows, np.int32)


@pytest.mark.parametrize("function", [ragged, ragged_search])
def test_uneven_loops_keep_each_units_order(function):
    *inputs, out = ragged_arguments(101)
    expected = out.copy()
    in_python(function, 101, *(x.tolist() for x in inputs), expected)
    with schedules.without_fallback():
        launch(function, 101, *inputs, out, unroll=8)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("place", [0, -1])
def test_a_fault_in_an_uneven_loop_is_reported(place):
    """The longest row's first trip is in a block, and its last is in scalar code."""
    starts, columns, x, out = ragged_arguments(32)
    row = np.diff(starts).argmax()
    columns[starts[row] : starts[row + 1]][place] = 777
    with pytest.raises(IndexError, match="777"):
        launch(ragged, 32, starts, columns, x, out, unroll=8)
