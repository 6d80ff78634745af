"""Exact float operations and conversions, on edge values, against NumPy and Python."""

import itertools
import math
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest

from benchmarks.accuracy import edges
from cubepy import ABSOLUTE_POS, Array, F, Tensor, cube, f32, f64, fmin, i32, i64, u64, unroll
from tests.fuzz.harness import flushes_subnormals
from tests.tools import floats, ints, run

G = TypeVar("G")
HALVES = [np.float16, ml_dtypes.bfloat16]
INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64)
BINARY = (np.minimum, np.maximum, np.fmin, np.fmax, np.copysign, np.add, np.subtract, np.multiply)
UNARY = (np.floor, np.ceil, np.trunc, np.rint, np.negative, np.abs)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@cube(launch=True)
def convert(x: Array[F], out: Array[G]):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS]


def converted(client, x, dtype):
    out = client.empty(len(x), dtype)
    convert.forall(len(x))(client.array(x), out)
    return out.numpy()


def assert_same(found, right, message=""):
    """Bit for bit, but that any NaN is as good as another."""
    bits = f"u{found.itemsize}"
    wrong = (found.view(bits) != right.view(bits)) & ~(np.isnan(found) & np.isnan(right))
    assert not wrong.any(), f"{message}: {found[wrong][:5]}, not {right[wrong][:5]}"


def every(dtype):
    return np.arange(1 << 16).astype(np.uint16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_float_widens_exactly(client, dtype):
    assert_same(converted(client, every(dtype), np.float32), every(dtype).astype(np.float32))


@pytest.mark.parametrize("wide", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_rounds_once_at_every_boundary(client, dtype, wide):
    """Each 16-bit float, the tie above it, and the wide floats on both sides of that tie."""
    finite = np.flatnonzero(np.isinf(every(dtype)))[0]
    low = every(dtype)[:finite].astype(np.float64)
    tie = (low + np.append(np.diff(low), low[-1] - low[-2]) / 2).astype(wide)
    x = np.concatenate([low.astype(wide), np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)])
    n = np.arange(finite)
    right = np.concatenate([n, n, n + n % 2, n + 1]).astype(np.uint16).view(dtype)
    far = np.array([np.finfo(wide).smallest_subnormal, np.finfo(wide).max, np.inf, np.nan], wide)
    x, right = np.append(x, far), np.append(right, np.array([0, np.inf, np.inf, np.nan], dtype))
    assert_same(converted(client, np.append(x, -x), dtype), np.append(right, -right))


@pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64])
def test_floats_saturate_into_integers(client, dtype):
    @cube(launch=True)
    def saturate(x: Array[F], out: Tensor[i64], widest: Array[u64]):
        i = ABSOLUTE_POS
        for n in unroll(range(len(INTEGERS))):
            out[i, n] = INTEGERS[n](x[i])
        widest[i] = u64(x[i])

    def in_python(x, to):
        info = np.iinfo(to)
        return 0 if math.isnan(x) else int(max(info.min, min(x, info.max)))

    limits = 2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64])
    sizes = [0, 0.9, 1.9, 3e9, 1e30, np.inf, np.nan, *limits, *limits - 0.5, *limits + 1]
    sizes = np.array([*sizes, *limits * (1 - 2.0**-24), *limits * (1 - 2.0**-53)]).astype(dtype)
    x = np.append(sizes, -sizes)
    outs = np.zeros((len(x), len(INTEGERS)), np.int64), np.zeros(len(x), np.uint64)
    _, out, widest = run(client, saturate, x, *outs, dim=len(x))
    for v, found, last in zip(x, out.tolist(), widest.tolist(), strict=True):
        assert [*found, last] == [in_python(float(v), to) for to in (*INTEGERS, np.uint64)], v


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exact_operations_agree_with_numpy(client, dtype):
    @cube(launch=True)
    def exact(x: Array[F], y: Array[F], out: Tensor[F]):
        i = ABSOLUTE_POS
        for n in unroll(range(len(BINARY))):
            out[n, i] = BINARY[n](x[i], y[i])
        for n in unroll(range(len(UNARY))):
            out[len(BINARY) + n, i] = UNARY[n](x[i])

    numbers = edges(dtype)
    if "strict_floats" not in client.properties.features and dtype is np.float32:
        numbers = numbers[~((numbers != 0) & (abs(numbers) < 1e-30))]  # Vulkan may flush them
    elif dtype is np.float64 and flushes_subnormals(client, dtype):
        numbers = numbers[~((numbers != 0) & (abs(numbers) < 1e-290))]
    x, y = np.array(list(itertools.product(numbers, repeat=2)), dtype).T.copy()
    out = np.zeros((len(BINARY + UNARY), len(x)), dtype)
    *_, out = run(client, exact, x, y, out, count=len(numbers), dim=len(numbers))
    for function, found in zip(BINARY + UNARY, out, strict=True):
        right = function(*(x, y)[: function.nin])
        if function in BINARY[:4]:  # of two zeros, either will do
            found, right = found + 0, right + 0
        known = ~np.isnan(y) if function is np.copysign and dtype is np.float16 else slice(None)
        assert_same(found[known], right[known], function.__name__)


def test_nan_rounding_and_saturation(client):
    @cube(launch=True)
    def cases(x: Array[f32], n: Array[i32], halves: Array[f32]):
        a, b = x[0], x[1]
        n[0], n[1], n[2] = i32(x[2]), i32(x[3]), i32(b)
        x[0], x[1], x[2] = min(a, b), min(b, a), fmin(a, b)
        for i in range(len(halves)):
            halves[i] = np.rint(halves[i])

    halves = floats(4.5, 5.5, -6.5, 0.49999997, 8388609, 1e30)
    x, n, halves = run(client, cases, floats(2.5, np.nan, -1.9, 3e9), ints(9, 9, 9), halves)
    np.testing.assert_array_equal(x[:3], [np.nan, np.nan, 2.5])
    assert n.tolist() == [-1, 2147483647, 0]
    np.testing.assert_array_equal(halves, floats(4, 6, -6, 0, 8388609, 1e30))


def test_integers_round_once_into_floats(client):
    @cube(launch=True)
    def widen(signed: Array[i64], plain: Array[u64], single: Array[f32], double: Array[f64]):
        i = ABSOLUTE_POS
        single[2 * i], single[2 * i + 1] = signed[i], plain[i]
        double[2 * i], double[2 * i + 1] = signed[i], plain[i]

    numbers = [0, 2**24 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**63, 2**63 + 2**39 + 1, 2**64 - 1]
    plain = np.array(numbers, np.uint64)
    signed = plain.view(np.int64)
    *_, single, double = run(client, widen, signed, plain, np.zeros(14, "f4"), np.zeros(14), dim=7)
    for found in (single, double):
        assert_same(found[::2].copy(), signed.astype(found.dtype))
        assert_same(found[1::2].copy(), plain.astype(found.dtype))


@pytest.mark.only("vulkan", "wgpu")
def test_an_extreme_is_one_of_its_operands_even_if_that_is_a_zero(client):
    """Only between 0.0 and -0.0 is the choice open."""

    @cube(launch=True)
    def kernel(x: Tensor[np.float32], out: Tensor[np.float32]):
        a, b = x[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = np.array([min(a, b), max(a, b), min(a, 1.0), max(a, -1.0)])

    x = np.float32(list(itertools.product([0.0, -0.0, 1, -1], repeat=2)))
    _, out = run(client, kernel, x, np.zeros((16, 4), np.float32), dim=16)
    right = np.float32([[min(a, b), max(a, b), min(a, 1), max(a, -1)] for a, b in x])
    is_open = np.outer((x == 0).all(1) & (np.signbit(x).sum(1) == 1), [True, True, False, False])
    assert (out == right).all() and ((np.signbit(out) == np.signbit(right)) | is_open).all()


def test_a_chain_of_minima_and_maxima_keeps_each_nan(client):
    def chains(a, b, c):
        inner = np.minimum(a, b)  # which is used twice
        clamped = np.minimum(np.maximum(a, -1.0), 6.0)
        mixed = np.maximum(np.minimum(np.maximum(a, b), c), -math.inf)
        return np.maximum(inner, c), inner, clamped, mixed, np.minimum(np.sqrt(a), np.sqrt(b))

    @cube(launch=True)
    def kernel(x: Tensor[np.float32], out: Tensor[np.float32]):
        a, b, c = x[ABSOLUTE_POS]
        for n, value in unroll(enumerate(chains(a, b, c))):
            out[n, ABSOLUTE_POS] = value

    numbers = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 4, 3e38, -3e38]
    x = np.float32(list(itertools.product(numbers, repeat=3)))
    _, out = run(client, kernel, x, np.zeros((5, len(x)), np.float32), count=8, dim=64)
    np.testing.assert_array_equal(out, chains(*x.T))
