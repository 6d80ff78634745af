"""64-bit integers on a device that has none, against Python's."""

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, UNIT_POS, Array, Tensor, cube, f32, i32, i64, u64
from tests.platforms import client_as
from tests.tools import run
from tests.web.client import web_client


def operands(dtype):
    rng, top = np.random.default_rng(0), 2**64
    edges = [(2**n + d) % top for n in (0, 15, 16, 31, 32, 33, 47, 48, 63, 64) for d in (-1, 0, 1)]
    pairs = np.reshape(np.meshgrid(*[np.array(edges, np.uint64)] * 2), (2, -1))
    any_size = rng.integers(0, top, (2, 20000), np.uint64) >> rng.integers(0, 64, (2, 20000), "u8")
    # Quotients that are exact, or 1 short, are where an estimate goes wrong.
    divisors = any_size[1] | np.uint64(1)
    near = any_size[0] // divisors * divisors - rng.integers(0, 2, 20000, "u8"), divisors
    a, b = np.concatenate([pairs, any_size, near, -any_size], 1).view(dtype)
    return a, np.where(b == 0, 1, b)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_division(dtype):
    @cube(launch=True)
    def kernel(a: Array[cubepy.I], b: Array[cubepy.I], out: Tensor[cubepy.I]):
        i = ABSOLUTE_POS
        out[0, i], out[1, i] = divmod(a[i], b[i])

    a, b = operands(dtype)
    out = np.zeros((2, len(a)), dtype)
    kernel.forall(len(a), client=client_as("direct3d"))(a, b, out)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, [a // b, a % b])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_conversions_to_f32_and_back(dtype):
    @cube(launch=True)
    def kernel(a: Array[cubepy.I], x: Array[f32], back: Array[cubepy.I]):
        i = ABSOLUTE_POS
        back[i], x[i] = cubepy.I(x[i]), a[i]

    ties = [(2**24 + odd << n) + d for n in range(1, 40) for odd in (1, 3) for d in (-1, 0, 1)]
    a = np.append(operands(dtype)[0], np.array(ties, np.uint64).view(dtype))
    x = a.astype(np.float32) * np.float32(0.3)
    found, back = x.copy(), np.zeros_like(a)
    kernel.forall(len(a), client=client_as("direct3d"))(a, found, back)
    np.testing.assert_array_equal(found, a.astype(np.float32))
    np.testing.assert_array_equal(back, x.astype(dtype))


def test_arguments_loops_tables_and_shared_memory():
    table = np.array([3 << 40, -5, 7 << 33])

    @cube(launch=True)
    def kernel(out: Array[i64], first: int, last: int, bits: u64):
        staged = cubepy.shared(i64, 4)
        staged[UNIT_POS] = 0
        for n in range(first, last):
            if n > first + UNIT_POS:
                break
            staged[UNIT_POS] += n + table[n % 3]
        cubepy.sync_cube()
        out[UNIT_POS] = staged[3 - UNIT_POS] + i64(bits >> 30)

    first, bits = 2**32 - 2, 2**64 - 1
    for last in first - 2**33, first + 2, first + 2**32:
        (out,) = run(client_as("direct3d"), kernel, np.zeros(4, np.int64), first, last, bits, dim=4)
        trips = [range(first, min(last, first + 4 - u)) for u in range(4)]
        assert out.tolist() == [sum(n + table[n % 3] for n in r) + (bits >> 30) for r in trips]


def test_a_fault_reports_all_of_its_index():
    @cube(launch=True)
    def kernel(x: Array[i32], at: int):
        x[at] = 1

    with pytest.raises(IndexError, match=f"index {2**32 + 1} is out of bounds .* length 4"):
        run(client_as("direct3d"), kernel, np.zeros(4, np.int32), 2**32 + 1)


DEVICES = {
    "own planes": lambda: client_as("mobile"),
    "emulated planes": lambda: client_as("direct3d"),
    "WGSL's subgroups": lambda: web_client("chromium", subgroups=True),
}


@pytest.mark.parametrize("device", DEVICES)
def test_plane_operations_take_in_the_units_that_execute_them(device):
    @cube(launch=True)
    def kernel(x: Array[i64], out: Tensor[i64]):
        u, v = UNIT_POS, x[UNIT_POS]
        out[0, u] = cubepy.PLANE_DIM
        if u % 3:
            out[1, u], out[2, u] = cubepy.plane_sum(v), cubepy.plane_exclusive_sum(v)
            out[3, u], out[4, u] = cubepy.plane_min(v), cubepy.plane_max(u64(v))
            out[5, u], out[6, u] = cubepy.plane_inclusive_prod(v), cubepy.plane_ballot(v > 0)

    x = np.random.default_rng(0).integers(-(2**33), 2**33, 64)
    _, out = run(DEVICES[device](), kernel, x, np.zeros((7, 64), np.int64), dim=64)
    for plane in np.arange(64).reshape(-1, out[0, 0]):
        v = x[units := plane[plane % 3 > 0]]
        ballot = sum(1 << int(u - plane[0]) for u in units[v > 0])
        greatest = v.view(np.uint64).max().view(np.int64)
        expected = v.sum(), v.cumsum() - v, v.min(), greatest, v.cumprod(), ballot
        np.testing.assert_array_equal(out[1:, units], np.broadcast_arrays(*expected))
