"""The versions of kernels that overlap in a graph."""

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, atomic_load, cube, i32
from cubepy.runtime.cuda.overlap import overlapping_ptx
from tests.tools import assemble_ptx


@cube(launch=True)
def mirror(out: Array[i32], x: Array[i32]):
    out[ABSOLUTE_POS] = x[len(x) - 1 - ABSOLUTE_POS] + x[0] % 3


@cube(launch=True)
def spin(flag: Array[i32]):
    while not atomic_load(flag, 0):
        pass


def test_it_waits_first_and_takes_no_memory_for_constant():
    usual = mirror.compile("ptx", arch="sm_90", rewrite=True).text
    text = overlapping_ptx(usual.encode()).decode()
    assert "global.nc" in usual and "global.nc" not in text
    assert text.index("griddepcontrol.wait") < text.index("ld.global")
    assemble_ptx(text.encode())


def test_kernels_that_may_wait_and_older_devices_have_none():
    for kernel, arch in ((spin, "sm_90"), (mirror, "sm_80")):
        assert overlapping_ptx(kernel.compile("ptx", arch=arch).text.encode()) is None


@pytest.mark.only("cuda")
@pytest.mark.parametrize("size", [100, 300_000])
def test_each_kernel_sees_all_of_the_one_before(client, size):
    expected = np.arange(1, size + 1, dtype=np.int32)
    a, b = client.array(expected), client.empty(size, i32)
    with client.graph() as graph:
        for n in range(50):
            mirror.forall(size)(b, a)
            if n % 7 == 0:
                a.copy_from(b)
            a, b = b, a
    for _ in range(4):
        graph.replay()
    for _ in range(200):
        expected = expected[::-1] + expected[0] % 3
    np.testing.assert_array_equal(a.numpy(), expected)
