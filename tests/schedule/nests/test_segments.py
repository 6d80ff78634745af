"""Rows that lie end to end, as those of a CSR matrix do."""

import itertools

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    Array,
    cube,
    f32,
    i32,
)
from tests.rewrites import (
    forall,
    jammed,
    launch,
    normal,
    small_numbers,
    staged,
    traffic,
)


@cube(launch=True)
def row_sums(starts: Array[i32], columns: Array[i32], x: Array[f32], out: Array[f32]):
    row, total = ABSOLUTE_POS, 0.0
    for p in range(starts[row], starts[row + 1]):
        total += x[columns[p]]
    out[row] = total


def end_to_end(schedule):
    return schedule.staging.segments


def matrix(lengths):
    starts = np.cumsum([3, *lengths], dtype=np.int32)
    return starts, np.arange(starts[-1], dtype=np.int32) * 7 % 50, normal(50)


def in_order(starts, columns, x):
    return [sum(x[columns[a:b]], np.float32(0)) for a, b in itertools.pairwise(starts)]


@pytest.mark.parametrize("under", [end_to_end, staged, jammed])
@pytest.mark.parametrize("lengths", [[0] * 8 + [1], [5, 0, 0, 300, 1] * 15])
def test_uneven_rows_keep_their_bits(gpu, under, lengths):
    arrays, out = matrix(lengths), gpu.full(len(lengths), 99)
    launch(row_sums, forall(len(lengths)), *map(gpu.array, arrays), out, under=under, seed=1)
    assert out.numpy().tolist() == in_order(*arrays)


@pytest.mark.parametrize("seed", range(2))
def test_terms_whose_order_is_free_are_joined_in_chunks(gpu, seed):
    @cube(launch=True, reassociate=True)
    def summaries(starts: Array[i32], x: Array[f32], totals: Array[f32], tops: Array[f32]):
        row, total, top = ABSOLUTE_POS, 1.0, -5.0
        for p in range(starts[row], starts[row + 1]):
            if x[p] != 3:
                total -= x[p] * x[p]
            top = max(top, x[p])
        totals[row], tops[row] = total, top

    def chunked(schedule):
        return end_to_end(schedule) and schedule.staging.level > 0

    starts = matrix([7, 0, 8, 9, 1100, 16, 1, 15, 17, 24] * 4)[0]
    x, totals, tops = small_numbers(starts[-1]), gpu.empty(40), gpu.empty(40)
    args = gpu.array(starts), gpu.array(x), totals, tops
    with traffic() as counts:
        launch(summaries, forall(40), *args, under=chunked, seed=seed)
        found = totals.numpy().tolist(), tops.numpy().tolist()
    rows = [x[a:b] for a, b in itertools.pairwise(starts)]
    assert found[0] == [1 - np.square(row[row != 3]).sum() for row in rows]
    assert found[1] == [row.max(initial=-5) for row in rows]
    assert counts["load chunks"] or not counts  # only the interpreter counts


def test_a_total_may_be_kept_in_the_output(gpu):
    @cube(launch=True)
    def in_place(starts: Array[i32], columns: Array[i32], x: Array[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = 0
        for p in range(starts[ABSOLUTE_POS], starts[ABSOLUTE_POS + 1]):
            out[ABSOLUTE_POS] += x[columns[p]]

    arrays, out = matrix([5, 0, 90, 1] * 10), gpu.full(40, 99)
    launch(in_place, forall(40), *map(gpu.array, arrays), out, under=end_to_end)
    assert out.numpy().tolist() == in_order(*arrays)


def test_each_item_is_loaded_once(interpreter):
    arrays, out = matrix([5, 0, 90, 1] * 20), interpreter.empty(80)
    with traffic() as counts:
        launch(row_sums, forall(80), *map(interpreter.array, arrays), out, under=end_to_end)
        interpreter.sync()
    assert counts["load columns"] == counts["load x"] == 96 * 20


def test_a_row_that_ends_before_it_starts_is_empty(gpu):
    (starts, columns, x), out = matrix([9] * 70), gpu.full(70, 99)
    starts[[20, 41]] = 5, 600
    args = *map(gpu.array, (starts, columns, x)), out

    def fits_any_device(schedule):
        return end_to_end(schedule) and schedule.staging.depth <= 1024

    launch(row_sums, forall(70), *args, under=fits_any_device, falls_back=True)
    assert out.numpy().tolist() == in_order(starts, columns, x)


@pytest.mark.parametrize("wrong", ["starts", "columns"])
def test_an_index_out_of_bounds_faults(gpu, wrong):
    starts, columns, x = matrix([9] * 70)
    {"starts": starts, "columns": columns}[wrong][-1] = 634
    args = *map(gpu.array, (starts, columns, x)), gpu.empty(70)
    with pytest.raises(IndexError, match="index 633 " if wrong == "starts" else "index 634 "):
        launch(row_sums, forall(70), *args, under=end_to_end, falls_back=True)
        gpu.sync()
