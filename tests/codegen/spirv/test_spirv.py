import numpy as np
import pytest

from cubepy import UNIT_POS, Array, cube, i32, i64
from tests.tools import ints, run


def test_a_sign_extended_value_compares_as_the_number_that_it_is(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i64], by: int):
        v = i64(x[0])
        out[0], out[1], out[2] = v // by, min(v, 1 << 40), v < -(1 << 40)
        out[3], out[4] = abs(v), max(v, -(1 << 35))

    for v in (-7, 7, -(2**31)):
        _, out = run(client, kernel, ints(v), np.zeros(5, np.int64), 3)
        assert out.tolist() == [v // 3, v, 0, abs(v), v]


def test_a_sign_extended_value_is_scaled_by_two_to_the_31(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i64]):
        v = i64(x[0])
        out[0], out[1], out[2] = v << 31, v * 2**31, (v << 30) + (v << 30)
        out[3], out[4] = len(x) << 31, v * -(2**31)

    for v in (-7, 7):
        _, out = run(client, kernel, ints(v), np.zeros(5, np.int64))
        assert out.tolist() == [v << 31] * 3 + [1 << 31, -v << 31]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_load_sees_the_store_of_the_trip_before(client, optimize, in_place):
    @cube(launch_unchecked=True, optimize=optimize)
    def scan(x: Array[i32], source: Array[i32], out: Array[i32], n: int):
        for j in range(UNIT_POS * n + 1, UNIT_POS * n + n):
            out[j] = (out if in_place else source)[j - 1] + x[j]

    x, out = np.arange(5 * 152, dtype=np.int32).reshape(5, 152), client.zeros((5, 152), i32)
    source = client.zeros(1, i32) if in_place else out
    scan.launch_unchecked(client, 1, 5, client.array(x), source, out, 152)
    np.testing.assert_array_equal(out.numpy()[:, 1:], x[:, 1:].cumsum(1))


def test_only_tensors_that_are_read_after_a_write_are_coherent():
    @cube(launch_unchecked=True)
    def update(x: Array[i32]):
        x[UNIT_POS] += 1

    @cube(launch_unchecked=True)
    def repeat(x: Array[i32], n: int):
        for j in range(n):
            x[j + 1] += x[j]

    assert "Coherent" not in update.compile("spirv").text
    assert "Coherent" in repeat.compile("spirv").text
