import numpy as np
import pytest

from benchmarks.plain.kernels import rms_norm
from cubepy import ABSOLUTE_POS, Array, cube, f32
from cubepy.launch import variants
from tests.rewrites import cubes, launch, refusal, small_numbers

SHORT = "unroll short rows"


@pytest.fixture(autouse=True)
def _small_launches_unroll(monkeypatch):
    monkeypatch.setattr(variants, "FEWEST_SHORT_ROWS", 256)


@cube(launch=True)
def running_sums(x: Array[f32], out: Array[f32], k: int):
    total = 0.0
    for j in range(k):
        total += x[ABSOLUTE_POS * k + j]
        out[ABSOLUTE_POS * k + j] = total


def test_each_length_gets_its_own_kernel(gpu):
    for k, rewrite in [(3, SHORT), (4, SHORT), (16, "stage rows"), (3, SHORT)]:
        x, out = np.random.default_rng(k).standard_normal((320, k), np.float32), gpu.empty(320 * k)
        launch(running_sums, cubes(320), gpu.array(x), out, k, fires=[rewrite])
        assert np.array_equal(out.numpy(), np.cumsum(x, 1).ravel())


def test_a_shape_is_a_length_too(gpu):
    x, weight, out = small_numbers(300, 8), small_numbers(8), gpu.empty((300, 8))
    launch(rms_norm, (3, 100), gpu.array(x), gpu.array(weight), out, 0.5, fires=[SHORT])
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-6)


def test_a_row_that_ends_out_of_bounds_faults_where_it_would(gpu):
    x, out = small_numbers(320, 4), gpu.zeros(1280)
    with pytest.raises(IndexError, match="1278"):
        launch(running_sums, cubes(320), gpu.array(x), out[:-2], 4, fires=[SHORT])
        gpu.sync()
    assert out.numpy().tolist() == [*np.cumsum(x, 1).ravel()[:-2], 0, 0]


@pytest.mark.parametrize(("rows", "k"), [(192, 4), (256, 0), (256, -4), (256, 16)])
def test_few_rows_and_other_lengths_are_left_alone(gpu, rows, k):
    reason, _ = refusal(running_sums, cubes(rows), gpu.empty(9), gpu.empty(9), k, rewrite=SHORT)
    assert f"has {rows}, of {k}" in reason
