"""Integer operations on the edge values of every type, against Python's own integers."""

import itertools
import operator

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, I, Tensor, cube, i32, u32, unroll
from tests.tools import ints, run

TYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
BINARY = (operator.floordiv, operator.mod, operator.pow, operator.lshift, operator.rshift)
BINARY += (cubepy.mul_hi, cubepy.saturating_add, cubepy.saturating_sub, min, max)
UNARY = (cubepy.count_ones, cubepy.leading_zeros, cubepy.trailing_zeros, cubepy.reverse_bits, abs)


@cube(launch_unchecked=True)
def everything(x: Array[I], y: Array[I], out: Tensor[I]):
    i = ABSOLUTE_POS
    a, b = x[i], y[i]
    out[i, 0], out[i, 1], out[i, 2], out[i, 3], out[i, 4] = a // b, a % b, a**b, a << b, a >> b
    for n in unroll(range(5, len(BINARY))):
        out[i, n] = BINARY[n](a, b)
    for n in unroll(range(len(UNARY))):
        out[i, len(BINARY) + n] = UNARY[n](a)


def in_python(a, b, info):
    bits = info.bits
    digits = format(a % 2**bits, f"0{bits}b")
    power = pow(a, abs(b), 2**bits) if b >= 0 or abs(a) == 1 else 0
    count = b if 0 <= b < bits else bits
    results = [a // b if b else 0, a % b if b else 0, power, a << count, a >> count, a * b >> bits]
    results += [max(info.min, min(total, info.max)) for total in (a + b, a - b)]
    results += [min(a, b), max(a, b), digits.count("1"), bits - len(digits.lstrip("0"))]
    results += [bits - len(digits.rstrip("0")), int(digits[::-1], 2), abs(a)]
    return [(result - info.min) % 2**bits + info.min for result in results]


@pytest.mark.parametrize("dtype", TYPES)
def test_operations_agree_with_python(client, dtype):
    info = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, 11, 100, info.bits - 1, info.bits, 1 << info.bits // 2]
    numbers += [info.max // 3, info.max // 2 + 1, info.max - 1, info.max]
    numbers += [-n for n in numbers[1:]] + [info.min] if info.min else []
    divisors = numbers[client is cubepy.client("debug") :]  # which reports division by zero
    pairs = list(itertools.product(numbers, divisors))
    x, y = np.array(pairs, dtype).T.copy()
    out = np.zeros((len(pairs), len(BINARY + UNARY)), dtype)
    everything.launch_unchecked(client, len(numbers), len(divisors), x, y, out)
    for pair, found in zip(pairs, out.tolist(), strict=True):
        assert found == in_python(*pair, info), pair


def test_division_floors_at_run_time_and_by_constants(client):
    @cube(launch=True)
    def divide(x: Array[i32], y: Array[i32], out: Tensor[i32]):
        i = ABSOLUTE_POS
        a = x[i]
        out[i, 0], out[i, 1] = a // y[i], a % y[i]
        for n in unroll(range(len(divisors))):
            out[i, 2 * n + 2], out[i, 2 * n + 3] = a // divisors[n], a % divisors[n]

    divisors = (4, -4, 7, 10, -1)
    a = ints(-11, 11, -11, -12, -2, -100, -2000000001, -(2**31))
    b = ints(4, -4, -4, 4, 7, 9, 10, -1)
    *_, out = run(client, divide, a, b, np.zeros((8, 12), np.int32), dim=8)
    assert out[:, 0].tolist() == [-3, -3, 2, -3, -1, -12, -200000001, -(2**31)]
    assert out[:, 1].tolist() == [1, -1, -3, 0, 5, 8, 9, 0]
    right = [[part for d in divisors for part in divmod(int(n), d)] for n in a]
    np.testing.assert_array_equal(out[:, 2:], np.array(right).astype(np.int32))


def test_shifts_and_high_products(client):
    @cube(launch=True)
    def bits(u: Array[u32], s: Array[i32]):
        u[0], u[1] = u[0] >> u[2], u[0] >> u[3]
        s[0], s[1] = s[0] >> s[2], s[0] >> s[3]
        u[4], u[5] = cubepy.mul_hi(u[4], u[5]), cubepy.mul_hi(u[4], u[4])

    u = np.array([0xF0000010, 0, 3, 32, 0xFFFFFFFF, 0x10000], np.uint32)
    u, s = run(client, bits, u, ints(-100, 0, 3, 32))
    assert [*u[:2], *s[:2], *u[4:]] == [503316482, 0, -13, -1, 0xFFFF, 0xFFFFFFFE]
