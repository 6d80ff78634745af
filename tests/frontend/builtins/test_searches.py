"""Look-ups by a run-time key, against Python and NumPy."""

import bisect
import collections
import math

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32, i64
from tests.frontend.tools import agrees

SMALL, DENSE = {1: 10, 4: 40, -2: 7, "other": 0}, {k: k * k for k in range(-5, 30)}
SPARSE, PAIRS = {k**3: k for k in range(12, -3, -1)}, {(0, 1): 5, (4, 0): 6}
COUNTS, EDGES = collections.Counter([1, 1, 8]), [-1, 0, 0, 1, 4, 4, 4, 8, 20, 27]
KEYS = [-2, -1, 0, 1, 2, 4, 8, 26, 27]
STEPS = {0: abs, 1: lambda v: v + 1}
POINTS, VALUES = np.array([-1.0, 0.5, 0.5, 2, 8]), np.array([3.0, 1, 2, np.inf, 5])


def in_dicts(k):
    own = {0: k + 1, 1: 2 * k}
    found = SMALL.get(k, -1), SPARSE.get(k, -9), PAIRS.get((k, 0), 1), DENSE.get(k * 9) is None
    tests = k in SMALL, k in SPARSE, k not in own, k in {1, 8}
    picked = own[k % 2], own[k > 1], (3, k)[k > 0], [5, 6][k == 4], STEPS[k % 2](k)
    return *found, *tests, *picked, DENSE[k], COUNTS[k], own.get(k, 3)


def in_sequences(k):
    places = bisect.bisect_left(EDGES, k), bisect.bisect(EDGES, k), bisect.bisect([], k)
    keyed = bisect.bisect_left((1, k + 9, 99), 20, 1, key=lambda v: 2 * v)
    flat = np.ravel_multi_index((k, 1), (3, 4), mode="wrap")
    axes = *np.unravel_index(k + 3, (4, 2, 5)), *np.unravel_index(k + 3, (7, 6), order="F")
    return *places, keyed, np.searchsorted(EDGES, k, "right"), flat, *axes, np.polyval([2, 0, 1], k)


def counting(k):
    n = abs(k)
    counts = math.factorial(min(n, 20)), math.comb(n, 3), math.comb(66, n + 6), math.perm(n, 4)
    return *counts, round(25 * k, -1), round(k * 1250, -(n % 4)), round(k, 2)


@pytest.mark.parametrize("function", [in_dicts, in_sequences, counting])
def test_integers(interpreter, function):
    agrees(interpreter, function, KEYS, np.int64, oracle=lambda k: function(int(k)))


@pytest.mark.large
@pytest.mark.parametrize("function", [in_dicts, in_sequences, counting])
def test_integers_on_every_client(client, function):
    agrees(client, function, KEYS, np.int64, oracle=lambda k: function(int(k)))


def test_floats(interpreter):
    def function(x):
        curves = np.interp(x, POINTS, VALUES), np.interp(x, (0, 4), [1, x], left=-7, right=9)
        places = np.searchsorted(POINTS, x), np.searchsorted((1.0, np.nan), x, side="right")
        places += np.digitize(x, POINTS[::-1]), np.digitize(x, [0, 1, 2], right=True)
        return *curves, *places, np.polyval(POINTS, x), math.dist((x, 1), (2, 5))

    rows = [-3, -1, 0.25, 0.5, 1, 2, 3, 8, 9, np.nan]
    agrees(interpreter, function, rows, np.float64, rtol=1e-14)


def test_round_is_pythons_for_a_float_and_numpys_for_an_item(interpreter):
    @cube(launch=True)
    def kernel(x: float, digits: int, items: Array, out: Array):
        out[0], out[1], out[2] = round(x, digits), round(x, 2), round(items[0], digits)

    for x, digits in [(2.675, 2), (0.125, 2), (-0.285, 2), (1250.0, -2), (0.45, 1), (1e300, 5)]:
        kernel.launch(interpreter, 1, 1, x, digits, items := np.array([x]), out := np.zeros(3))
        assert out.tolist() == [round(x, digits), round(x, 2), round(items[0], digits)]


def test_searches_in_tensors(client):
    @cube(launch=True)
    def kernel(x: Array[f32], xp: Array[f32], fp: Array[f32], out: Tensor[f32]):
        v = x[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = np.searchsorted(xp, v), bisect.bisect(xp, v), np.interp(v, xp, fp)

    rng = np.random.default_rng(0)
    x, (xp, fp) = rng.random(40, np.float32) * 1.2 - 0.1, np.sort(rng.random((2, 17), np.float32))
    x[:3] = xp[[0, 5, 16]]
    kernel.launch(client, 1, 40, x, xp, fp, out := np.zeros((40, 3), np.float32))
    right = np.searchsorted(xp, x), np.searchsorted(xp, x, "right"), np.interp(x, xp, fp)
    np.testing.assert_allclose(out.T, right, rtol=1e-5)


def test_a_count_that_is_invalid_or_too_large_faults(interpreter):
    @cube(launch=True)
    def kernel(n: int, k: int, out: Array[i64]):
        out[0] = math.comb(n, k) + math.factorial(k)

    for n, k, error in [(-1, 0, ValueError), (30, 21, OverflowError), (2**33, 2, OverflowError)]:
        with pytest.raises(error):
            kernel.launch(interpreter, 1, 1, n, k, np.zeros(1, np.int64))
