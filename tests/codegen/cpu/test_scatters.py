"""Scatters on the CPU, which threads apply in batches, with no atomic instruction for an item."""

import os
import re

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, Tensor, atomic_max, cube, f32, f64, i32
from cubepy.compiler import driver
from cubepy.runtime.cpu.client import CpuClient

UNITS = 400_000


@pytest.fixture(scope="module", params=[1, 4])
def threaded(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBEPY_THREADS", str(request.param))
        return CpuClient()


@cube(launch=True)
def scatter(index: Array[i32], sums: Tensor[f32], again: Tensor[f32], tops: Array[i32]):
    at = index[ABSOLUTE_POS]
    sums[at] += 1.0
    again[at] += 2.0
    sums[0] += 1.0
    atomic_max(tops, at, ABSOLUTE_POS)


@pytest.mark.parametrize("bins", [50, 6000, 100_000])
def test_no_update_is_lost(threaded, bins):
    """The two tensors of sums overlap, and every other unit names one of a few items."""
    index = np.random.default_rng(bins).integers(0, bins, UNITS).astype(np.int32)
    index[::2] %= 3
    sums, tops = np.zeros(bins, np.float32), np.zeros(bins, np.int32)
    scatter.forall(UNITS, client=threaded)(index, sums, sums[::-1], tops)
    counts, greatest = np.bincount(index, minlength=bins), np.zeros(bins, np.int32)
    np.maximum.at(greatest, index, np.arange(UNITS, dtype=np.int32))
    assert np.array_equal(sums, counts + 2 * counts[::-1] + UNITS * (np.arange(bins) == 0))
    assert np.array_equal(tops, greatest)


@pytest.mark.parametrize("step", [1, -2])
def test_a_tensor_may_be_wider_than_a_threads_copy_and_have_gaps(threaded, step):
    @cube(launch=True)
    def count(index: Array[i32], counts: Tensor[f64]):
        counts[index[ABSOLUTE_POS]] += 1

    index = np.random.default_rng(0).normal(2e6, 3e5, UNITS).astype(np.int32)
    memory = np.full(4_000_000 * abs(step), -0.0)
    count.forall(UNITS, client=threaded)(index, memory[::step])
    expected = np.bincount(index, minlength=4_000_000)
    assert np.array_equal(memory[::step], expected)
    assert np.signbit(memory).sum() == memory.size - np.count_nonzero(expected)


def test_the_only_atomic_instruction_takes_a_lock(threaded):
    launcher = scatter.forall(UNITS)
    tensors = [threaded.zeros(8, dtype) for dtype in (i32, f32, f32, i32)]
    request = launcher._dispatcher.request(launcher, tensors)[1]
    text = driver.compile_kernel(request).program.describe()
    assert set(re.findall(r"atomicrmw \w+|cmpxchg", text)) == {"atomicrmw xchg"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_a_held_lock(threaded):
    test_no_update_is_lost(threaded, 50)
    locks = threaded._default.buffers["locks"]
    locks.copy_from(np.ones(locks.size, np.uint32))
    if not (child := os.fork()):
        os._exit(int(locks.numpy().any()))
    locks.copy_from(np.zeros(locks.size, np.uint32))
    assert os.waitpid(child, 0)[1] == 0
