import math
import operator

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    Array,
    Comptime,
    bf16,
    bitcast,
    count_ones,
    cube,
    f16,
    f32,
    f64,
    fmin,
    i8,
    i16,
    i32,
    i64,
    leading_zeros,
    mul_hi,
    reverse_bits,
    saturating_add,
    saturating_sub,
    trailing_zeros,
    u8,
    u16,
    u32,
    u64,
)
from tests.frontend.tools import agrees, define, lowered, on_rows
from tests.tools import floats, ints, run

INTEGERS = [i8, i16, i32, i64, u8, u16, u32, u64]
NAN, INF = math.nan, math.inf


def edges(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    some = [low, low + 1, high, high - 1, high // 3, 0, 1, 2, 7, 100]
    return some + [-1, -4, -11, -100] * (low < 0)


def integer_operators(a, b):
    divisor = b or b + 1
    count = b & 127
    return (
        *(a + b, a - b, a * b, -a, ~a, abs(a), a & b, a | b, a ^ b, min(a, b), max(a, b)),
        *(*divmod(a, divisor), a // 7, a % 7, a // 8, a % 8, a**3, a ** (b & 7)),
        *(a << count, a >> count, a << b, a >> b, a << 3, a >> 3, a >> 100),
        *(a < b, a <= b, a == b, a != b, a > b, a >= b, not a, a and b, a or b),
    )


@pytest.mark.parametrize("dtype", [i8, u16, i32, u32, i64, u64], ids=str)
def test_integer_operators_mean_what_numpys_do(client, dtype):
    rows = [(a, b) for a in edges(dtype) for b in edges(dtype)]
    agrees(client, integer_operators, rows, dtype, result=dtype)


def test_division_floors_at_run_time_and_by_constants(client):
    @cube(launch=True)
    def kernel(a: Array[i32], b: Array[i32], by: Comptime[tuple]):
        i = ABSOLUTE_POS
        if i < len(by):
            a[i], b[i] = a[i] // b[i], a[i] % b[i]
        for k, divisor in enumerate(by):
            if i == len(by) + k:
                a[i], b[i] = a[i] // divisor, a[i] % divisor

    by = (4, -4, -4, 4, 7, 9, 10, -1)
    a = ints(-11, 11, -11, -12, -2, -100, -2000000001, -(2**31))
    quotients, remainders = run(client, kernel, np.tile(a, 2), ints(*by, *by), by, dim=16)
    assert quotients.tolist() == [-3, -3, 2, -3, -1, -12, -200000001, -(2**31)] * 2
    assert remainders.tolist() == [1, -1, -3, 0, 5, 8, 9, 0] * 2


def test_shifts_by_the_width_or_more(client):
    @cube(launch=True)
    def kernel(a: Array[u32], b: Array[i32], n: Array[i32]):
        i = ABSOLUTE_POS
        a[i] >>= n[i]
        b[i] >>= n[i]

    a = np.full(3, 0xF0000010, np.uint32)
    a, b, _ = run(client, kernel, a, ints(-100, -100, -100), ints(3, 32, -1), dim=3)
    assert (a.tolist(), b.tolist()) == ([503316482, 0, 0], [-13, -1, -1])


def test_an_int_has_64_bits(client):
    @cube(launch=True)
    def kernel(out: Array[i32], n: int):
        out[0] = n * n % 1000003
        out[1] = (ABSOLUTE_POS + 70000) ** 2 // 1000
        out[2] = (len(out) << 40) >> 39
        out[3] = out[4] * n // n

    assert run(client, kernel, ints(0, 0, 0, 0, 2**30), 100000)[0].tolist()[:4] == [
        *(970003, 4900000, 10, 2**30)
    ]


def test_a_name_takes_the_type_of_each_assignment(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32], half: Array[f32]):
        v = x[0]
        out[0] = v
        v = v * 0.5
        half[0] = v

    _, out, half = run(client, kernel, ints(16777217), ints(0), floats(0))
    assert (out[0], half[0]) == (16777217, 8388608)


@pytest.mark.large
@pytest.mark.without("vulkan", "wgpu", "debug")
def test_an_offset_past_31_bits(client):
    @cube(launch=True)
    def kernel(t: cubepy.Tensor[u8], r: i32, c: i32):
        t[r, c] = 1

    t = client.zeros((50000, 50000), u8)
    kernel[1, 1](t, 49999, 7)
    assert t.reshape(-1)[2499950000:2499950010].numpy().tolist() == [0] * 7 + [1, 0, 0]


def test_literals_keep_their_precision(client):
    @cube(launch=True)
    def kernel(x: Array[f64], out: Array[f64]):
        c = 0.1
        out[0] = x[0] * c
        out[1] = f64(1.0 + 1e-10)
        out[2] = c if x[0] > 0 else 0.2
        out[3] = (ABSOLUTE_POS + 1) / 3

    out = run(client, kernel, np.ones(1), np.zeros(4))[1]
    assert out.tolist() == [0.1, 1.0000000001, 0.1, 1 / 3]


def test_nothing_widens_to_f64_or_is_reordered(client):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[1] = (x[0] + 1.0) - x[0]
        x[2 + ABSOLUTE_POS] = x[0] * np.sqrt(0.25) + ABSOLUTE_POS / 3

    assert run(client, kernel, floats(16777216, 9, 9))[0].tolist() == [16777216, 0, 8388608]
    assert not any(value.type is f64 for op in lowered(kernel).walk() for value in op.results)


def test_min_and_max_propagate_nan(client):
    def extremes(a, b):
        return min(a, b), min(b, a), max(a, b), max(b, a), max((1, a, b)), fmin(a, b), fmin(b, a)

    found = on_rows(client, extremes, floats(2.5, NAN).reshape(1, 2), 7, f32)
    np.testing.assert_array_equal(found[0], [NAN] * 5 + [2.5] * 2)


def test_rounding(client):
    def rounded(v):
        return np.rint(v), np.floor(v), np.ceil(v), np.trunc(v), np.sign(v), *np.modf(v)

    agrees(client, rounded, [4.5, 5.5, -6.5, 0.49999997, 8388609, 1e30, -0.25, INF, NAN], f32)

    def whole(v):
        return round(v), math.floor(v), math.ceil(v), math.trunc(float(v)), int(v)

    agrees(client, whole, [4.5, 5.5, -6.5, -0.25, 2.0**40], f32, result=i64)


def test_powers_of_floats(client):
    rows = floats(2, 3, -3, 2, 2, -1, 81, 0.5).reshape(4, 2)
    assert on_rows(client, lambda a, b: [a**b], rows, 1, f32).ravel().tolist() == [8, 9, 0.5, 9]


def test_powers_with_a_short_form(client):
    def powers(v):
        return v**0.5, v**-0.5, v**1.5, v**-1.5, 2**v, v**-1, v**0, v**2, v**3

    def numpys(v):
        return [np.power(v, [e, e], dtype=f64)[0] for e in (0.5, -0.5, 1.5, -1.5)] + [
            *powers(v)[4:]
        ]

    values = [0.0, -0.0, 0.3, 81, -2, INF, -INF, NAN]
    agrees(client, powers, values, f32, rtol=5e-7, oracle=numpys)


def test_an_integer_to_a_negative_power_truncates(client):
    rows = ints(2, -1, 1, -5, -1, -3, -1, -2).reshape(4, 2)
    assert on_rows(client, lambda a, b: [a**b], rows, 1, i32).ravel().tolist() == [0, 1, -1, 1]


def float_operators(a, b):
    return (
        *(a + b, a - b, a * b, -a, abs(a), a // b, a % b, a / 4),
        *(a < b, a <= b, a == b, a != b, a > b, a >= b, not a, a or b, not a < b),
    )


@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64], ids=str)
def test_float_operators_mean_what_numpys_do(client, dtype):
    values = [0.0, -0.0, 1.5, -2.25, 7.0, 100.0, INF, -INF, NAN]
    agrees(client, float_operators, [(a, b) for a in values for b in values], dtype)


@pytest.mark.parametrize("source", [f16, f32, f64], ids=str)
def test_a_cast_to_an_integer_truncates_and_saturates(client, source):
    def casts(v):
        return i8(v), u8(v), i16(v), u16(v), i32(v), u32(v), i64(v), u64(v) >> 1, bool(v)

    def saturated(v):
        whole = 0 if v != v else int(max(min(float(v), 1e30), -1e30))
        found = [min(max(whole, t.min), t.max) for t in (i8, u8, i16, u16, i32, u32, i64, u64)]
        return *found[:-1], found[-1] >> 1, bool(v)

    with np.errstate(over="ignore"):
        rows = np.array([-1.9, 3e9, NAN, 0.99, 300.5, -4e4, 2.0**31, 2.0**63, 1e20, -INF], source)
    agrees(client, casts, rows, source, result=i64, oracle=saturated)


def test_casts_and_stores_between_integers_wrap(client):
    def casts(v):
        return i8(v), u8(v), i16(v), u16(v), i32(v), u32(v), u64(v), u32(i8(v)), i64(f32(i16(v)))

    def wrapped(v):
        narrow = [v.astype(t) for t in (i8, u8, i16, u16, i32, u32, u64)]
        return *narrow, narrow[0].astype(u32), narrow[2]

    agrees(client, casts, [*edges(i64), 2**32 + 200, 40000], i64, oracle=wrapped)


def test_signed_and_unsigned_compare_exactly(client):
    def compared(a, b):
        return [
            relation(s(a), u(b))
            for s, u in ((i32, u32), (i64, u64), (i8, u64))
            for relation in (operator.lt, operator.eq, operator.ge)
        ] + [u8(b) < 300, u32(b) > -1, i8(a) == 255]

    def exactly(a, b):
        return [
            relation(int(a.astype(s)), int(b.astype(u)))
            for s, u in ((i32, u32), (i64, u64), (i8, u64))
            for relation in (operator.lt, operator.eq, operator.ge)
        ] + [True, True, False]

    agrees(client, compared, [(-1, -1), (5, 5), (-5, 5), (5, -5), (6, 5)], i64, oracle=exactly)


@pytest.mark.parametrize("dtype", [i8, u16, i32, u32, i64, u64], ids=str)
def test_bit_operations(client, dtype):
    def bits(a, b):
        counts = count_ones(a), leading_zeros(a), trailing_zeros(a), reverse_bits(a)
        return *counts, mul_hi(a, b), saturating_add(a, b), saturating_sub(a, b)

    def by_text(a, b):
        a, b, width = int(a), int(b), dtype.bits
        text = format(a % 2**width, f"0{width}b")
        zeros = width - len(text.lstrip("0")), width - len(text.rstrip("0"))
        held = [min(max(v, dtype.min), dtype.max) for v in (a + b, a - b)]
        return text.count("1"), *zeros, int(text[::-1], 2), a * b >> width, *held

    values = edges(dtype) + [0x10000] * (dtype.bits > 16)
    rows = [(a, b) for a in values for b in values]
    agrees(client, bits, rows, dtype, result=dtype, oracle=by_text)


def test_bitcast(client):
    def views(v):
        return (
            bitcast(i32, v),
            bitcast(u32, -v),
            bitcast(u16, f16(v)),
            bitcast(f32, bitcast(u32, v)) == v,
        )

    def numpys(v):
        return v.view(i32), (-v).view(u32), v.astype(f16).view(u16), True

    agrees(client, views, [1.0, -2.5, 0.1, INF], f32, result=i64, oracle=numpys)


# `n` is an `int`, `x` a `float` and `c` a bool; the others are named for their types.
PROMOTIONS = {
    "i8": ["a_i8 + 1", "a_i8 * a_i8", "-a_i8", "a_i8 >> 1", "a_i8 ** 2"],
    "i32": ["a_i32 + np.arange(2)[1]"],
    "i16": ["a_i8 + a_i16", "a_u8 + a_i16", "a_i8 + np.int16(1)", "a_i8 if c else a_i16"],
    "u32": ["a_u32 + n", "a_u8 + a_u32", "a_u32 + True", "a_u32 if c else 0", "a_u32 & 0xFFFFFFFF"],
    "i64": ["a_u32 + a_i64", "a_i64 + n"],
    "u64": ["a_u64 + n", "a_u64 + a_u8", "a_u64 + 2**63"],
    "int": ["n + a_i32", "n + a_u8", "c + c", "-c", "1 if c else 2", "a_i8 if c else 0"]
    + ["math.floor(a_f16)", "round(a_f32)", "int(a_u8)", "len(out)", "ABSOLUTE_POS"]
    + ["a_i8 + np.arange(2)[1]", "(a_i32 * np.arange(2))[1]"],
    "f16": ["a_f16 * 0.1", "a_f16 + x", "a_f16 + a_i64", "a_f16 / n", "math.sqrt(a_f16)"]
    + ["a_f16 if c else 0", "np.floor(a_f16)", "floor(a_f16)", "min(a_f16, 1)"],
    "f32": ["a_f16 + a_f32", "a_f16 + a_bf16", "a_f32 + a_u64", "a_f16 * np.float32(2)"],
    "f64": ["f64(a_f32) + a_f32", "f64(1) * x"],
    "float": ["n / 2", "a_i8 / a_i8", "a_i32 * 0.5", "x + n", "0.5 if c else 1", "math.sqrt(n)"]
    + ["float(a_f16)"],
    "bool": ["c & c", "c ^ True", "not n", "a_i8 < a_u64", "bool(x)", "min(c, c)", "~c"],
}


@pytest.mark.parametrize("right", PROMOTIONS)
def test_promotion(right):
    def is_named(expression):
        sized = ", ".join(f"a_{t}: {t}" for t in [*INTEGERS, f16, bf16, f32])
        kernel = define(f"""
            @cube(launch=True)
            def kernel(out: Array[f32], n: int, x: float, c: bool, {sized}):
                ({expression}).unknown
            """)["kernel"]
        with pytest.raises(cubepy.CompileError, match=" has no attribute `unknown`") as caught:
            lowered(kernel)
        return caught.value.message.split()[0]

    assert {e: is_named(e) for e in PROMOTIONS[right]} == dict.fromkeys(PROMOTIONS[right], right)


def test_sized_comptime_numbers_keep_their_types_and_stay_comptime(client):
    small, last, tenth = np.int8(100), np.int32(-1), np.float16(0.1)

    @cube(launch=True)
    def kernel(out: Array[f32]):
        out[0] = small + small
        out[1] = tenth * tenth
        out[2] = len(cubepy.local(f32, small // 50))
        out[last - 1] = (5, 6, 7)[last]
        out[last] = math.comb(small - 95, 2) if small > last else 0

    right = [-56, tenth * tenth, 2, 7, 10]
    assert run(client, kernel, np.zeros(5, np.float32))[0].tolist() == right


def test_a_type_is_found_among_keys_however_they_spell_it(client):
    sizes, halves = {np.dtype("f4"): 4, np.int32: 5}, {np.dtype("f4"), np.float16}

    @cube(launch=True)
    def looks_up(x: Array[f32], out: Array[i32]):
        out[0] = x.dtype in halves and x.dtype in sizes and x.dtype in sizes.keys()
        out[1] = out.dtype in halves or f64 in sizes
        out[2] = sizes[x.dtype]
        out[3] = sizes.get(out.dtype, 0) + sizes.get(f64, 10)
        out[4] = i32({np.float32: x[0]}[x.dtype])

    _, out = run(client, looks_up, floats(7), np.zeros(5, np.int32))
    assert out.tolist() == [1, 0, 4, 15, 7]
