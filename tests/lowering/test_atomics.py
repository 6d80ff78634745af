import dataclasses

import ml_dtypes
import numpy as np
import pytest

import cubepy as cp
from cubepy import ABSOLUTE_POS, CUBE_POS, UNIT_POS, Array, Comptime, I, N, cube, i32
from tests.tools import ints, run

INTEGERS = [np.int32, np.uint32, np.int64, np.uint8, np.int16]
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
UNITS, BINS = 192, 5


@cube(launch=True)
def update(x: Array[N], total: Array[N], low: Array[N], high: Array[N]):
    i = ABSOLUTE_POS
    cp.atomic_add(total, i % BINS, x[i])
    cp.atomic_min(low, i % BINS, x[i])
    cp.atomic_max(high, i % BINS, x[i])


def by_bin(x, function):
    return [function(x[n::BINS].astype(np.float64)) for n in range(BINS)]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_add_min_and_max(client, dtype):
    signed = np.dtype(dtype).kind != "u"
    x = (np.random.default_rng(2).integers(0, 7, UNITS) - 3 * signed).astype(dtype)
    start = [np.full(BINS, value, dtype) for value in (0, 100, 0)]
    _, *found = run(client, update, x, *start, count=3, dim=64)
    right = [by_bin(x, function) for function in (np.sum, np.min, np.max)]
    np.testing.assert_array_equal(np.array(found, np.float64), right)


@cube(launch=True)
def tickets(counter: Array[N], out: Array[N], in_shared: Comptime[bool]):
    if in_shared:
        s = cp.shared(N, 2)
        if UNIT_POS == 0:
            s[1] = 0
        cp.sync_cube()
        out[ABSOLUTE_POS] = cp.atomic_add(s, 1, 1) + N(CUBE_POS * 40)
    else:
        out[ABSOLUTE_POS] = cp.atomic_add(counter, 1, 1)


@pytest.mark.parametrize("in_shared", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.uint8, *FLOATS[:3]])
def test_each_unit_gets_a_different_old_value(client, dtype, in_shared):
    counter, out = np.array([7, 0, 9], dtype), np.zeros(120, dtype)
    counter, out = run(client, tickets, counter, out, in_shared, count=3, dim=40)
    assert sorted(out.tolist()) == list(range(120))
    assert counter.tolist() == [7, 0 if in_shared else 120, 9]


@pytest.mark.parametrize("dtype", [np.uint32, np.int64, np.uint8])
def test_bitwise_atomics_leave_their_neighbours(client, dtype):
    @cube(launch=True)
    def kernel(x: Array[I]):
        bit = I(1) << I(UNIT_POS)
        cp.atomic_or(x, 1, bit)
        cp.atomic_and(x, 2, ~bit)
        cp.atomic_xor(x, 3, bit)

    (x,) = run(client, kernel, np.array([77, 64, 127, 85, 99], dtype), dim=5)
    assert x.tolist() == [77, 64 | 31, 127 & ~31, 85 ^ 31, 99]


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.int16])
def test_swap_load_store_and_sub(client, dtype):
    @cube(launch=True)
    def kernel(x: Array[N], out: Array[N]):
        own = cp.local(N, 1)
        own[0] = 5
        out[0] = cp.atomic_swap(x, 0, 8)
        out[1] = cp.atomic_load(x, 0)
        cp.atomic_store(x, 1, 6)
        out[2] = cp.atomic_sub(x, 1, 2)
        out[3] = cp.atomic_add(own, 0, 2) + own[0]

    x, out = run(client, kernel, np.array([3, 1], dtype), np.zeros(4, dtype))
    assert (x.tolist(), out.tolist()) == ([8, 4], [3, 8, 6, 12])


@cube(launch=True)
def exchange(x: Array[i32], out: Array[i32]):
    out[0] = cp.atomic_cas(x, 0, 12, 5)
    out[1] = cp.atomic_cas(x, 1, 12, 5)


@pytest.mark.without("wgpu")
def test_compare_and_swap(client):
    x, out = run(client, exchange, ints(10, 12), ints(0, 0))
    assert (x.tolist(), out.tolist()) == ([10, 5], [10, 12])


@pytest.mark.only("wgpu")
def test_wgpu_refuses_compare_and_swap_at_its_line_but_exports_keep_it(client):
    with pytest.raises(cp.FeatureNotSupported, match=r"atomic_cas\(x, 0, 12, 5\)") as caught:
        run(client, exchange, ints(10, 12), ints(0, 0))
    assert caught.value.api == "atomic_cas"
    assert "OpAtomicCompareExchange" in exchange.compile("spirv").text
    assert "OpAtomicCompareExchange" in update.compile("spirv", {"N": cp.f16}).text


def test_an_atomic_out_of_bounds_touches_nothing(client):
    x = client.zeros(4, i32)

    @cube(launch=True)
    def kernel(x: Array[i32]):
        cp.atomic_add(x, UNIT_POS, 1)

    kernel[1, 4](x[:3])
    with pytest.raises(IndexError, match="index 3 is out of bounds for `x` with length 3"):
        client.sync()
    assert x.numpy()[3] == 0


@pytest.mark.only("wgpu")
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
def test_sums_of_integers_need_no_lock(client, dtype, monkeypatch):
    """A lock could be held for longer than a software driver lets a loop run."""

    @cube(launch=True, optimize=False)
    def kernel(x: Array, out: Array):
        cp.atomic_add(out, ABSOLUTE_POS % 3, x[ABSOLUTE_POS])

    features = client._target.features - {"atomic_i64"}
    monkeypatch.setattr(client, "_target", dataclasses.replace(client._target, features=features))
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 30_000, dtype)
    _, out = run(client, kernel, x, np.zeros(4, dtype), count=300, dim=100)
    assert out.tolist() == [*x.reshape(-1, 3).sum(axis=0, dtype=dtype).tolist(), 0]
    (compiled,) = kernel._dispatcher.specialisations()
    assert "locks" not in [binding.name for binding in compiled.plan.bindings]
