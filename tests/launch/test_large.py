"""Launches past what some device or driver can count."""

import numpy as np
import pytest

import cubepy as cp
from cubepy import ABSOLUTE_POS, CUBE_COUNT, Array, Tensor, cube, i32, u8
from tests.tools import ints, run


@pytest.mark.without("debug")
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("count", [70001, (1, 70001), (3, 1, 66000)])
def test_more_cubes_than_wgpu_has_along_an_axis(client, count, optimize):
    @cube(launch=True, optimize=optimize)
    def kernel(out: Array[i32], seen: Array[i32]):
        out[ABSOLUTE_POS] += ABSOLUTE_POS
        if ABSOLUTE_POS == 0:
            seen[0] = CUBE_COUNT

    cubes = int(np.prod(count))
    out, seen = client.zeros(32 * cubes, i32), client.zeros(1, i32)
    kernel[count, 32](out, seen)
    assert np.array_equal(out.numpy(), np.arange(32 * cubes))
    assert seen.numpy()[0] == cubes


@pytest.mark.without("debug")
def test_a_long_loop_is_right_or_names_the_drivers_limit(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32], n: int):
        t = 0
        for j in range(n):
            t += x[j & 7]
        out[0] = t

    try:
        _, out = run(client, kernel, np.ones(8, np.int32), ints(0), 200_000)
    except cp.DeviceError as error:
        assert "llvmpipe" in client.properties.name and "65535" in str(error)
    else:
        assert out[0] == 200_000


@pytest.mark.large
@pytest.mark.without("debug")
def test_an_offset_past_31_bits(client):
    @cube(launch=True)
    def kernel(t: Tensor[u8], r: int, c: int):
        t[r, c] = 1

    if client.properties.max_tensor_bytes < 50000**2:
        with pytest.raises(cp.DeviceError, match="2,500,000,000 bytes"):
            client.zeros((50000, 50000), u8)
        return
    t = client.zeros((50000, 50000), u8)
    kernel[1, 1](t, 49999, 7)
    assert t.reshape(-1)[2499950006:2499950009].numpy().tolist() == [0, 1, 0]
