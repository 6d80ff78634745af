"""A cube makes few atomics where its units would have made many."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    atomic_sum,
    histogram,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Tensor,
    atomic_add,
    atomic_max,
    atomic_min,
    cube,
    f32,
    i32,
    i64,
)
from cubepy.ir.schedules import Factors, Schedule
from tests.rewrites import (
    NoSchedule,
    cubes,
    forall,
    launch,
    normal,
    small_numbers,
    traffic,
)


def tabled(schedule):
    return bool(schedule.table)


@pytest.mark.parametrize("n", [1, 8192 + 77])
def test_a_sum_by_atomics(gpu, n):
    x, out = small_numbers(n), gpu.full(1, 5)
    launch(atomic_sum, cubes(n), gpu.array(x), out)
    assert out.numpy()[0] == x.sum() + 5


def test_atomics_in_branches_and_loops_combine(gpu):
    @cube(launch=True)
    def census(x: Array[i32], out: Array[i32], units: int):
        for i in range(ABSOLUTE_POS, len(x), units):
            atomic_max(out, 1, x[i])
            if x[i] > 0:
                atomic_add(out, 0, 1)

    x, out = small_numbers(1000, dtype=np.int32), gpu.zeros(2, np.int32)
    launch(census, (5, 64), gpu.array(x), out, 320)
    assert out.numpy().tolist() == [(x > 0).sum(), x.max()]


def test_an_atomic_that_no_unit_reaches_touches_nothing(gpu):
    @cube(launch=True)
    def count_large(x: Array[i32], out: Array[i32], at: int):
        if x[ABSOLUTE_POS] > 100:
            atomic_add(out, at, 1)

    out = gpu.zeros(1, np.int32)
    launch(count_large, (2, 64), gpu.zeros(128, np.int32), out, 1 << 20, falls_back=True)
    assert out.numpy()[0] == 0


def test_a_cube_makes_one_atomic_for_each_item(interpreter):
    @cube(launch=True)
    def row_totals(x: Tensor[f32], out: Array[f32]):
        atomic_add(out, ABSOLUTE_POS_Y, x[ABSOLUTE_POS_Y, ABSOLUTE_POS_X])

    x, out = abs(small_numbers(8, 512)) + 1, interpreter.zeros(8)
    block = Schedule((Factors(64, 4), Factors(2, 2)), (0, 1))
    with traffic() as counts:
        launch(row_totals, forall(512, 8), interpreter.array(x), out, under=block)
        assert np.array_equal(out.numpy(), x.sum(1))
    assert counts["atomic out"] == 8 * 512 // 256


@cube(launch=True)
def keep_positive(x: Array[f32], kept: Array[i32], out: Array[f32]):
    if ABSOLUTE_POS < len(x) and x[ABSOLUTE_POS] > 0:
        out[atomic_add(kept, 0, 1)] = x[ABSOLUTE_POS]


@pytest.mark.parametrize("checked", [True, False])
def test_a_compaction_gives_each_unit_a_place_of_its_own(gpu, checked):
    x, kept, out = normal(1501), gpu.full(1, 2, i32), gpu.zeros(1501)
    launch(keep_positive, cubes(1501), gpu.array(x), kept, out, checked=checked)
    end = 2 + (x > 0).sum()
    assert kept.numpy()[0] == end
    assert sorted(out.numpy()[2:end]) == sorted(x[x > 0])
    assert not out.numpy()[end:].any()


def test_a_cube_takes_all_its_places_with_one_atomic(interpreter):
    args = interpreter.array(normal(1024)), interpreter.zeros(1, i32), interpreter.zeros(1024)
    with traffic() as counts:
        launch(keep_positive, forall(1024), *args, under=Schedule((Factors(64, 4),), (0,)))
        interpreter.sync()
    assert counts["atomic kept"] == 1024 // 256


def test_a_compaction_that_runs_out_of_room_faults(gpu):
    args = gpu.ones(300), gpu.zeros(1, i32), gpu.zeros(299)
    with pytest.raises(IndexError, match="index 299 "):
        launch(keep_positive, forall(300), *args, falls_back=True)
        gpu.sync()


def test_a_histogram_adds_to_what_was_there(gpu):
    x, counts = small_numbers(8500), gpu.full(12, 5, i32)
    launch(histogram, cubes(8500), gpu.array(x), counts, -6, 6, under=tabled)
    assert counts.numpy().tolist() == [5 + (x == n).sum() for n in range(-6, 6)]


def test_a_table_is_handed_in_once_for_all_rounds(interpreter):
    x, counts = small_numbers(2048), interpreter.zeros(12, i32)
    table = Schedule((Factors(64, 2),), (0,), table=256, rounds=8)
    with traffic() as moved:
        launch(histogram, forall(2048), interpreter.array(x), counts, -6, 6, under=table)
        assert counts.numpy().tolist() == [(x == n).sum() for n in range(-6, 6)]
    assert moved["atomic counts"] == 12 * 2048 // 1024


def test_weights_are_summed_in_cubes_that_run_several_blocks(gpu):
    @cube(launch=True)
    def weighted(labels: Array[i32], weights: Array[f32], sums: Array[f32]):
        atomic_add(sums, labels[ABSOLUTE_POS], weights[ABSOLUTE_POS])

    labels, weights = abs(small_numbers(17000, dtype="i4")), small_numbers(17000, seed=1)
    args = gpu.array(labels), gpu.array(weights), (sums := gpu.zeros(9))
    launch(weighted, (170, 100), *args, under=tabled)
    assert np.array_equal(sums.numpy(), np.bincount(labels, weights))


def test_two_axes_wide_counts_and_strides_past_the_table(gpu):
    @cube(launch=True)
    def survey(image: Tensor[i32], sizes: Tensor[i64], tops: Array[i32]):
        label = image[ABSOLUTE_POS_Y, ABSOLUTE_POS_X]
        atomic_add(sizes, label, 1 << 33)
        atomic_min(tops, label, i32(ABSOLUTE_POS_Y))

    image = np.minimum(
        abs(small_numbers(23, 41, dtype=np.int32)), np.arange(23)[:, None], dtype="i4"
    )
    sizes, tops = gpu.zeros((10, 50), i64), gpu.full(10, 99, i32)
    args = gpu.array(image), sizes[:, 3], tops
    launch(survey, forall(41, 23), *args, under=tabled)
    assert sizes.numpy()[:, 3].tolist() == [int((image == n).sum()) << 33 for n in range(10)]
    assert sizes.numpy().sum() == image.size << 33
    assert tops.numpy().tolist() == [*(np.nonzero(image == n)[0][0] for n in range(9)), 99]


@cube(launch=True)
def count(labels: Array[i32], counts: Array[f32]):
    atomic_add(counts, labels[ABSOLUTE_POS], 0.5)


@pytest.mark.only("cuda", "vulkan", "wgpu")  # the interpreter ends a thread at its first fault
@pytest.mark.parametrize("n", [600, 9000])
def test_a_label_out_of_bounds_faults_and_the_others_count(client, n):
    labels, counts = np.arange(n, dtype=np.int32) % 3, client.zeros(4)
    labels[[1, 4]] = 3
    with pytest.raises(IndexError, match="index 3"):
        args = client.array(labels), counts[:3]
        launch(count, (n // 100, 100), *args, under=tabled, falls_back=True)
        client.sync()
    assert counts.numpy().tolist() == [n / 6, n / 6 - 1, n / 6, 0]


def test_atomics_whose_old_values_are_used_are_not_put_off(gpu):
    @cube(launch=True)
    def ranks(labels: Array[i32], counts: Array[i32]):
        labels[ABSOLUTE_POS] = atomic_add(counts, labels[ABSOLUTE_POS], 1)

    labels, counts = gpu.array(np.arange(640, dtype=np.int32) % 8), gpu.zeros(8, i32)
    with pytest.raises(NoSchedule):
        launch(ranks, (10, 64), labels, counts, under=tabled)
    launch(ranks, (10, 64), labels, counts)
    assert np.sort(labels.numpy().reshape(80, 8), 0).T.tolist() == [[*range(80)]] * 8
