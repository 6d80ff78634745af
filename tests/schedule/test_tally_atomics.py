import numpy as np
import pytest

from benchmarks.plain.kernels import histogram
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Tensor,
    atomic_add,
    atomic_min,
    cube,
    f32,
    i32,
    i64,
)
from cubepy.launch import variants
from tests.rewrites import cubes, launch, refusal, small_numbers

TALLY = "tally atomics"


@pytest.fixture(autouse=True)
def _small_launches_tally(monkeypatch):
    monkeypatch.setattr(variants, "UNITS_FOR_AN_ITEM", 1)


def test_a_histogram_adds_to_what_was_there(gpu):
    x, counts = small_numbers(8500), gpu.full(12, 5, i32)
    launch(histogram, cubes(8500), gpu.array(x), counts, -6, 6, fires=[TALLY])
    assert counts.numpy().tolist() == [5 + (x == n).sum() for n in range(-6, 6)]


def test_weights_are_summed_in_cubes_that_run_several_blocks(gpu, monkeypatch):
    @cube(launch=True)
    def weighted(labels: Array[i32], weights: Array[f32], sums: Array[f32]):
        atomic_add(sums, labels[ABSOLUTE_POS], weights[ABSOLUTE_POS])

    monkeypatch.setattr(variants, "FEWEST_LONG_CUBES", 2)
    labels, weights = abs(small_numbers(17000, dtype="i4")), small_numbers(17000, seed=1)
    args = gpu.array(labels), gpu.array(weights), (sums := gpu.zeros(9))
    launch(weighted, (170, 100), *args, fires=[TALLY])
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
    assert survey.forall((41, 23)).explain(*args).fired == (TALLY,)
    survey.forall((41, 23))(*args)
    assert sizes.numpy()[:, 3].tolist() == [int((image == n).sum()) << 33 for n in range(10)]
    assert sizes.numpy().sum() == image.size << 33
    assert tops.numpy().tolist() == [*(np.nonzero(image == n)[0][0] for n in range(9)), 99]


@cube(launch=True)
def count(labels: Array[i32], counts: Array[f32]):
    atomic_add(counts, labels[ABSOLUTE_POS], 0.5)


@pytest.mark.only("cuda", "wgpu")  # the interpreter ends a thread at its first fault
@pytest.mark.parametrize("n", [600, 9000])
def test_a_label_out_of_bounds_faults_and_the_others_count(client, n):
    labels, counts = np.arange(n, dtype=np.int32) % 3, client.zeros(4)
    labels[[1, 4]] = 3
    with pytest.raises(IndexError, match="index 3"):
        launch(count, (n // 100, 100), client.array(labels), counts[:3], fires=[TALLY])
        client.sync()
    assert counts.numpy().tolist() == [n / 6, n / 6 - 1, n / 6, 0]


def test_what_cannot_be_tallied_says_why(gpu):
    @cube(launch=True)
    def ranks(labels: Array[i32], counts: Array[i32]):
        labels[ABSOLUTE_POS] = atomic_add(counts, labels[ABSOLUTE_POS], 1)

    for kernel, out, why in [
        (ranks, gpu.empty(8, i32), "could see the updates"),
        (count, gpu.empty(4097), "this launch has 4097"),
    ]:
        assert why in refusal(kernel, (200, 64), gpu.empty(12800, i32), out, rewrite=TALLY)[0]
