import numpy as np

from cubepy import Array, cube, i32, i64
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
