"""The functions of `math`, NumPy, `operator` and Python itself that the frontend spells out."""

import functools
import math
import operator

import numpy as np
import pytest

from cubepy import f16, f32, f64, i32, i64, u8, u32
from tests.frontend.tools import agrees

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("dtype", [f16, f32, f64], ids=str)
def test_taking_floats_apart(client, dtype):
    def parts(x, y):
        return (
            *np.frexp(x),
            np.ldexp(x, int(min(max(np.nan_to_num(y), -5000), 5000))),
            np.nextafter(x, y),
        )

    def numpys(x, y):
        power = int(min(max(np.nan_to_num(y), -5000), 5000))
        return *np.frexp(x), np.ldexp(x, power), np.nextafter(x, y)

    info = np.finfo(dtype)
    values = [0.0, 1.0, -3.75, 0.1, info.max, info.smallest_normal, INF, NAN]
    powers = [0.0, 3.0, -2.0, 12.0, -info.maxexp, 2 * info.maxexp - 4, INF]
    rows = [(x, y) for x in values for y in powers]
    if client.name.startswith(("vulkan", "wgpu")):  # Vulkan may flush subnormal results
        with np.errstate(all="ignore"):
            scaled = [abs(numpys(*np.array(row, dtype))[2]) for row in rows]
        rows = [row for row, v in zip(rows, scaled, strict=True) if not 0 < v < info.tiny]
    else:
        rows += [(3 * info.smallest_subnormal, y) for y in powers]
    agrees(client, parts, rows, dtype, oracle=numpys)


def test_exact_functions_of_two_floats(client):
    def exact(a, b):
        close = math.isclose(a, b, rel_tol=0.25), math.isclose(a, b), np.isclose(a, b, atol=0.5)
        tests = math.isnan(a), math.isinf(a), math.isfinite(a), np.signbit(a) and a == a
        picked = np.where(a > b, a, b), np.clip(a, -1, 2), np.maximum(a, b), np.fmax(a, b)
        return *close, *tests, *picked, np.heaviside(a, b), np.nan_to_num(a, nan=7, posinf=8)

    values = [0.0, -2.5, 1.0, 1.25, 3.0, INF, -INF, NAN]
    agrees(client, exact, [(a, b) for a in values for b in values], f32)


def test_remainders(client):
    def remainders(a, b):
        return math.remainder(a, b), math.fmod(a, b), math.copysign(a, b), round(a / 4, 1)

    rows = [(a, b) for a in (0.0, 1.0, 3.0, 5.0, -7.0, 6.5, 1e6) for b in (2.0, -4.0, 0.75)]
    agrees(client, remainders, rows, f32, rtol=2e-7)


def test_functions_made_of_others(client):
    def made(a, b):
        logs = np.logaddexp(a, b), np.logaddexp2(a, b), math.log(abs(a) + 2, 3), np.sinc(a / 400)
        return *logs, math.dist((a, b), (1, 2)), math.hypot(a, b, 2), math.degrees(a)

    agrees(client, made, [(0, 0), (1, 2), (-3.5, 4), (200, 199), (-200, -300)], f32, rtol=2e-6)


@pytest.mark.parametrize("dtype", [u8, i32, i64], ids=str)
def test_number_theory(client, dtype):
    def theory(a, b):
        many = math.gcd(a, b, 12), math.lcm(a % 100, b % 100, 4), math.isqrt(abs(int(a)))
        return np.gcd(a, b), np.lcm(a, b), *many, np.bitwise_count(a), np.fmod(a, 7)

    values = [0, 1, 12, 18, 35, 255, dtype.max] + [-12, -35] * dtype.is_signed
    agrees(client, theory, [(a, b) for a in values for b in values if a * b < 2**63], dtype)


def test_pow_with_a_modulus(client):
    def powers(base, power, modulus):
        return pow(int(base), int(power), int(modulus)), pow(int(base), 10, 7)

    moduli = (1, 7, -7, 2**32, 2**61 - 1, -(2**63))
    rows = [(b, p, m) for b in (0, 2, -3, 2**62 + 1) for p in (0, 1, 10, 1001) for m in moduli]
    agrees(client, powers, rows, i64)


def test_zip_of_a_tuple_and_something_of_a_run_time_length(client):
    def zipped(n):
        total = 0
        for k, (j, c) in enumerate(zip(range(n), (4, 5, 6), strict=False)):
            if c == n + 1:
                continue
            total = total * 10 + j * c + k
        else:
            total += 1000
        pairs = sum(j * c for j, c in zip(range(n), [7, n], strict=False))
        return total, pairs, max(map(operator.mul, range(n + 1), (3, -1, 2)))

    agrees(client, zipped, [0, 1, 2, 3, 4, 9])


def test_reductions_of_sequences_and_generators(client):
    def reduced(a, b):
        n, items = int(a) % 6, (a, b, 3)
        return (
            *(sum(items), sum(items, 10), math.prod(items), min(items), max(a, b, 4)),
            *(any([a > 5, b > 5]), all(v > 0 for v in items), a in (1, 7), b not in range(1, 9, 2)),
            *(sum(j * b for j in range(n)), sum((j for j in range(n) if j % 2), 100)),
            *(math.prod(j + 1 for j in range(n)), max(j * (4 - j) - 9 for j in range(n + 1))),
            *(min(b - j for j in range(n + 1)), any(j == b for j in range(n)), b in range(n)),
            *(sum(j * k for j in range(n) for k in range(j)), all(j < 3 for j in range(n))),
            *(
                functools.reduce(operator.xor, items),
                functools.reduce(lambda s, j: s * 2 + j, range(n), 1),
            ),
            *(
                max(range(n + 1), key=lambda j: j * b % 5),
                min(items, key=abs),
                sum(map(abs, items)),
            ),
            *(int(b).bit_count(), int(b).bit_length(), type(a)(3), np.clip(a, 2, None)),
            *(pow(a, 2), operator.neg(a), operator.le(a, b), (a, b) < (b, a), (a, 1) == (b, 1)),
        )

    agrees(client, reduced, [(0, 0), (1, 2), (7, 3), (5, -4), (4, 4), (3, 9)])


def test_astype_and_isinstance(client):
    def asked(a):
        kinds = isinstance(a, np.integer), isinstance(a, int), isinstance(int(a), int)
        return a.astype(np.uint8), *kinds, isinstance((a, a), tuple), isinstance(a, float | list)

    agrees(client, asked, [1, 300], u32)
