"""Adjoints of linear accesses: gathers in the place of atomics, and few passes over a row."""

import math

import numpy as np
import pytest

from benchmarks import gradients as benchmark
from benchmarks.plain import kernels as plain
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Array, F, Tensor, cube
from cubepy.gradients.dispatch import Recordable
from tests.fuzz import gradients as fuzzer
from tests.gradients.checking import check_kernel, floats

pytestmark = pytest.mark.only("debug", "cuda")


@pytest.fixture
def launched(monkeypatch):
    """The names of the operations of each derived kernel that runs."""
    found, plain_launch = [], Recordable.launch

    def launch(self, derived, *args):
        found.append([op.name for op in derived.function.walk()])
        plain_launch(self, derived, *args)

    monkeypatch.setattr(Recordable, "launch", launch)
    return found


@cube(launch=True)
def strided_window(x: Tensor[F], w: Tensor[F], out: Tensor[F]):
    i, j, total = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for r in range(w.shape[0]):
        for s in range(w.shape[1]):
            total += x[2 * i + r, j + s] * w[r, s]
    out[i, j] = math.tanh(total / 4)


@cube(launch=True)
def flat_product(a: Array[F], b: Array[F], n: int, inner: int, out: Array[F]):
    (i, j), total = divmod(ABSOLUTE_POS, n), 0.0
    for k in range(inner):
        total += a[i * inner + k] * b[k * n + j]
    out[ABSOLUTE_POS] = total


@cube(launch=True)
def all_pairs(x: Array[F], out: Array[F]):
    i, total = ABSOLUTE_POS, 0.0
    for j in range(len(out)):
        total += math.hypot(x[2 * i] - x[2 * j], x[2 * i + 1] * x[2 * j + 1])
    out[i] = total


@pytest.mark.parametrize(
    ("kernel", "extent", "arguments"),
    [
        (plain.stencil, (6, 5), [floats(5, 6), floats(5, 6)]),
        (plain.flat_stencil, 30, [floats(30), floats(30), 5, 6]),
        (benchmark.matmul, (5, 3), [floats(3, 4), floats(4, 5), floats(3, 5)]),
        (flat_product, 15, [floats(12), floats(20), 5, 4, floats(15)]),
        (strided_window, (4, 3), [floats(8, 5), floats(3, 2), floats(3, 4)]),
        (all_pairs, 5, [floats(10), floats(5)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_no_atomics(client, launched, kernel, extent, arguments):
    check_kernel(client, kernel, extent, *arguments)
    assert launched and not any("atomic" in ops for ops in launched)


@pytest.mark.parametrize(
    ("kernel", "arguments", "loops"),
    [
        (plain.softmax, [floats(3, 5), floats(3, 5)], [3]),
        (benchmark.layer_norm, [floats(3, 5), floats(5), floats(5), floats(3, 5)], [3, 1]),
        (benchmark.cross_entropy, [floats(3, 5), np.array([4, 0, 2]), floats(3)], [3]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_few_passes_over_a_row(client, launched, kernel, arguments, loops):
    check_kernel(client, kernel, 3, *arguments)
    assert [ops.count("loop") for ops in launched] == loops
    assert not any("atomic" in ops for ops in launched)


def test_random_kernels(client):
    outcomes = [fuzzer.trial(seed, client.name) for seed in range(40, 45)]
    assert [details for _, details in outcomes if details] == []
    assert sum(outcome == "right" for outcome, _ in outcomes) >= 4
