"""f64 and 64-bit integers on devices that lack them, against NumPy's bits."""

import math

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Tensor, bitcast, cube, f32, f64, i32, i64, u32, u64, unroll
from tests.frontend.core.test_precision import wgpu_without

pytestmark = pytest.mark.only("wgpu")
LACKING = [("f64",), ("f64", "i64", "atomic_i64")]


def on_words(client, function, a, b, width):
    """`function` takes and gives u64s, which travel as pairs of u32."""
    compiled = cube(function)

    @cube(launch=True)
    def kernel(x: Tensor[u32], out: Tensor[u32]):
        i = ABSOLUTE_POS
        results = compiled(*[u64(x[i, k]) | u64(x[i, k + 1]) << 32 for k in (0, 2)])
        for k in unroll(range(width)):
            out[i, 2 * k], out[i, 2 * k + 1] = results[k], u64(results[k]) >> 32

    out = np.zeros((len(a), 2 * width), np.uint32)
    kernel.forall(len(a), client=client)(np.stack([a, b], 1).view(np.uint32), out)
    return out.view(np.uint64).T


def operands():
    rng = np.random.default_rng(0)
    edges = [0.0, 5e-324, 2.2250738585072014e-308, 1e-45, 1e-38, 0.5, 1 - 2**-53, 1, 1.5, 2.5, 3]
    edges += [
        2.0**31,
        2.0**52 - 0.5,
        2.0**53,
        2.0**63,
        3.4028235677973366e38,
        1.7976931348623157e308,
    ]
    edges = np.array([sign * x for x in (*edges, math.inf, math.nan) for sign in (1, -1)])
    bits = rng.integers(0, 2**64, (2, 6000), np.uint64).view(np.float64)
    moderate = rng.standard_normal((2, 6000)) * 10.0 ** rng.integers(-3, 12, (2, 6000))
    close = moderate[0], -moderate[0] * (1 + rng.integers(-4, 4, 6000) * 2.0**-52)
    whole = rng.integers(1, 2**26, (2, 6000)) * 1.0
    exact = whole[0] * whole[1], whole[1]
    pairs = [np.reshape(np.meshgrid(edges, edges), (2, -1)), bits, moderate, close, exact]
    return np.concatenate([*pairs, whole**2, moderate * [[1e-310], [1]]], 1)


@pytest.mark.parametrize("lacking", LACKING, ids=["f64", "both"])
def test_f64_arithmetic_is_rounded_as_ieee_says(client, lacking):
    def in_numpy(a, b):
        rounded = np.floor(a), np.ceil(a), np.trunc(a), np.rint(a)
        converted = f64(a == b), f64(f32(a))
        return a + b, a - b, a * b, a / b, np.sqrt(a), -a, abs(a), *rounded, *converted

    compiled = cube(in_numpy)

    def on_bits(p, q):
        a, b = bitcast(f64, p), bitcast(f64, q)
        floats = *compiled(a, b), f64(p), f64(i64(p)), f64(i32(p))
        return *[bitcast(u64, x) for x in floats], a < b, a <= b, i64(a)

    a, b = operands()
    found = on_words(wgpu_without(*lacking), on_bits, a.view(np.uint64), b.view(np.uint64), 19)
    with np.errstate(all="ignore"):
        right = [*in_numpy(a, b), *(a.view(u64).astype(t).astype(f64) for t in (u64, i64, i32))]
    for n, (ours, numpys) in enumerate(zip(found, right, strict=False)):
        same = (ours == numpys.view(np.uint64)) | np.isnan(ours.view(np.float64)) & np.isnan(numpys)
        assert same.all(), (n, a[~same][:3], b[~same][:3])
    assert (found[16:18] == [a < b, a <= b]).all()
    inside = abs(a) < 2.0**63
    assert (found[18].view(np.int64)[inside] == a[inside].astype(np.int64)).all()


def test_64_bit_integers_as_pairs_of_words(client):
    def operators(p, q):
        a, b, count = p.astype(i64), q.astype(i64), q & 63
        signed = a >> count.astype(i64), abs(a), np.minimum(a, b), a // (b | 1), a % (b | 1), a < b
        unsigned = (
            p + q,
            p - q,
            p * q,
            -p,
            ~p,
            p << count,
            p >> count,
            np.maximum(p, q),
            p <= q,
            p == q,
        )
        return *signed, *unsigned, a.astype(f32).view(u32), p.astype(f32).view(u32)

    rng = np.random.default_rng(1)
    p, q = rng.integers(0, 2**64, (2, 4000), u64) >> rng.choice(u64([0, 0, 31, 32, 50]), (2, 4000))
    q[:500] = p[:500] ^ (q[:500] & 2**32 + 1)
    found = on_words(wgpu_without(*LACKING[1]), operators, p, q, 18)
    np.testing.assert_array_equal(found, [x.astype(u64) for x in operators(p, q)])


def test_arguments_and_positions_reach_a_device_with_neither(client):
    @cube(launch=True)
    def kernel(out: Tensor[i32], start: float, n: int):
        out[ABSOLUTE_POS] = int(start + ABSOLUTE_POS * 0.7) + int((n + ABSOLUTE_POS) / 1e3) % 10**6

    out, start, n = np.zeros(64, np.int32), 1.7e9 + 0.25, 1700000123990
    kernel.forall(64, client=wgpu_without(*LACKING[1]))(out, start, n)
    assert out.tolist() == [int(start + i * 0.7) + int((n + i) / 1e3) % 10**6 for i in range(64)]
