"""Floats mean what they say, even on drivers that would rather simplify them."""

import functools
import importlib.util
import itertools
import random

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    CUBE_COUNT_X,
    UNIT_POS,
    Array,
    Comptime,
    F,
    Tensor,
    atomic_add,
    cube,
    f32,
    local,
    select,
    u32,
)
from cubepy.ir.evaluators import fma
from tests.tools import floats, run

IDENTITIES = """
    (x + 1.0) - x; (x + y) - x; (x + y) - y; x - (x + y); (x - y) + y; (x + 0.1) + 0.3; (x + y) + z
    x + (y + z) - y; (x + 12582912.0) - 12582912.0; x - x; x + -x; (x + y) - (x + y); x / x
    x + 0.0; 0.0 - x; x - -0.0; x * 0.0; 0.0 / x; x * inf; x + inf; inf - x; x + nan; -(x - y); -x
    (x * 0.1) * 0.3; (x * y) * z; (x * y) / y; (x / y) * y; (x / y) / z; x / 3.0; x / (y / z)
    1.0 / (1.0 / x); x / z + y / z; x * y + x * z; x * 0.1 + x; x * 0.1 + x * 0.3; (x + 0.1) * 0.3
    x + z * (y - x); x * (1.0 - z) + y * z; x * y - x * y; (x * 0.1) * 0.3 + y; -(x * y + z)
    (x * y + z) - z; (x * y + z) + 0.1; x * y + (z + 0.1); (x + y) * z - x * z; x * -1.0 + (x + y)
    x * 0.1 + (x * 0.3 + y); (x * y + 0.1) * 0.3 + z; x * 2.0 + (y - x); x * y + 0.0
    sqrt(x) * sqrt(x); sqrt(x * x); 1.0 / sqrt(x); x / sqrt(x); sqrt(x) * sqrt(y); x - floor(x)
    (x + y) * 0.3; (x * y + z) * 0.3; (x + y) * 0.3 + z; x * x + y * y <= 4.0; x + 0.1 < 0.3
    not x * x + y * y <= 4.0; x - y < 1.0; x * x + y * y >= -1.0; abs(x) >= -1.0; x * y + z * 0.1
    -abs(x) <= 1.0; not abs(x) < -1.0; abs(x) > -1.0; abs(x) + 1.0 >= 0.5; sqrt(x) >= -1.0
    abs(sqrt(x)); abs(x * x); abs(x * y); abs(x - y); abs(x) * abs(x); -abs(x) * y; -(x * y)
    x != x; x == x; x <= x; x < y; not x < y; not x <= y; x != y; not x != y; x + y != x + y
    x - y == 0.0; x - y < 0.0; x + y < x; x + 1.0 > x; x * x >= 0.0; abs(x) >= 0.0; abs(x) < inf
    x == inf; x < nan; x != nan; x * y + z < z; sqrt(x) >= 0.0; (x < y) | (x >= y); x * 0.1 < 0.3
    (x < y) & (x < z); (x < y) | (x < z); (x < 1.0) | (y < 1.0); (x == 0.0) & (y == 0.0)
    where(x < y, x, y); where(x > y, x, y); where(x <= y, y, x); where(x < 0.0, 0.0, x)
    where(x > 1.0, 1.0, x); where(x < 0.0, -x, x); where(x == 0.0, 0.0, x); where(x == y, x, y)
    where(x < y, x, y) - x; where(x < y, 1.0, 0.0) * z; where(x < y, 0.0, y) + z
    where(x < y, nan, z); (x + y) / (x + y); x + y == x + y; (x + y) + -(x + y)
    where(x < 0.0, 0.0, where(x > 1.0, 1.0, x)); where(z < 1.0, x + y, z) - x
    minimum(x, y) + 0.0; maximum(x, 1.0); minimum(maximum(x, 0.5), 1.0); fmin(x, y) + 0.0
    -(x - y) * z * (x - y); (x * 2.0) * y + z; (x * y) * (x * y); x * x - y * y + z; -(x * y) * z
    fmax(x, 1.0); x - maximum(x, y) + 0.0; isnan(x * y); isinf(x + y); isfinite(x / y)
"""
EXPRESSIONS = [text.strip() for line in IDENTITIES.strip().splitlines() for text in line.split(";")]
NAMES = "sqrt, floor, where, minimum, maximum, fmin, fmax, isnan, isinf, isfinite, inf, nan"
NUMBERS = [0.0, -0.0, 1.0, -1.0, 0.1, -0.7, 3.3, 1e-9, -1e-9, 2.0**24, 2.0**53, -3e38, 3e38]
NUMBERS += [np.inf, -np.inf, np.nan]


class Fusing:
    """Which products fuse, in turn. It also notes where a subnormal turns up, which may flush."""

    def __init__(self, choices):
        self.choices, self.subnormal = itertools.cycle(choices or [False]), False

    def __next__(self):
        return next(self.choices)


class Number:
    """NumPy's arithmetic, where each sum that has a product in it may fuse, as `fusing` says."""

    def __init__(self, value, fusing, factors=None):
        self.value, self.fusing, self.factors = value, fusing, factors
        if value.dtype == np.float32:
            fusing.subnormal |= (value != 0) & (abs(value) < 2.0**-126)

    def _lifted(self, other):
        if isinstance(other, Number):
            return other
        return Number(np.full(self.value.shape, other, self.value.dtype), self.fusing)

    def __array_ufunc__(self, ufunc, _, *operands):
        return Number(ufunc(*(self._lifted(x).value for x in operands)), self.fusing)

    def __add__(self, other):
        for product, term in itertools.permutations([self, self._lifted(other)]):
            if product.factors and next(self.fusing):
                return Number(fma(*product.factors, term.value), self.fusing)
        return np.add(self, other)

    def __mul__(self, other):
        factors = self.value, self._lifted(other).value
        return Number(np.multiply(*factors), self.fusing, factors)

    def __neg__(self):
        factors = self.factors and (-self.factors[0], self.factors[1])
        return Number(-self.value, self.fusing, factors)

    def __sub__(self, other):
        return self + -self._lifted(other)

    def __rsub__(self, other):
        return -self + other

    def __rtruediv__(self, other):
        return np.divide(other, self)

    __radd__, __rmul__ = __add__, __mul__


for _name, _ufunc in {
    "truediv": np.divide,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "or": np.logical_or,
    "and": np.logical_and,
}.items():
    setattr(Number, f"__{_name}__", functools.partialmethod(lambda x, f, *y: f(x, *y), _ufunc))


def allowed_results(text, operands):
    def where(condition, a, b):
        x = scope["x"]
        return Number(np.where(condition.value, x._lifted(a).value, x._lifted(b).value), x.fusing)

    negated = text.startswith("not ")
    for choices in itertools.product([False, True], repeat=min(text.count("*"), 4)):
        fusing = Fusing(choices)
        scope = vars(np) | {
            name: Number(x, fusing) for name, x in zip("xyz", operands, strict=True)
        }
        value = eval(text.removeprefix("not "), scope | {"where": where}).value
        yield (~value if negated else value).astype(operands[0].dtype), fusing.subnormal


def kernel_of(expressions, folder):
    """Each expression has its own loads, so that the driver sees it alone."""
    lines = [f"from numpy import {NAMES}", "from cubepy import ABSOLUTE_POS, F, Tensor, cube"]
    lines += [
        "@cube(launch=True)",
        "def each(a: Tensor[F], b: Tensor[F], c: Tensor[F], out: Tensor[F]):",
    ]
    for n, text in enumerate(expressions):
        place = f"[{n}, ABSOLUTE_POS]"
        lines += [f"    x, y, z = a{place}, b{place}, c{place}", f"    out{place} = {text}"]
    path = folder / f"expressions_{abs(hash(tuple(expressions)))}.py"
    path.write_text("\n".join(lines).replace("launch=", "launch_unchecked=") + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.each


@np.errstate(all="ignore")
def mismatches(client, expressions, dtype, folder, count=1024):
    wrong = []
    rng = np.random.default_rng(1)
    operands = rng.choice(NUMBERS, (3, count)).astype(dtype)
    operands[:, : count // 4] = rng.normal(size=(3, count // 4))
    inputs = [np.tile(x, (len(expressions), 1)) for x in operands]
    out = np.empty_like(inputs[0])
    kernel_of(expressions, folder).launch_unchecked(client, count // 64, 64, *inputs, out)
    for text, found in zip(expressions, out, strict=True):
        right = np.zeros(count, bool)
        for allowed, subnormal in allowed_results(text, operands):
            right |= subnormal
            right |= (found == allowed) & (np.signbit(found) == np.signbit(allowed))
            right |= np.isnan(found) & np.isnan(allowed)
        for n in np.flatnonzero(~right)[:1]:
            wrong.append(f"{text} at {operands[:, n].tolist()} gave {found[n]}, not {allowed[n]}")
    return wrong


def random_expression(rng, depth):
    if not depth:
        return rng.choice("xxyz")
    a, b, c = (random_expression(rng, rng.randrange(depth)) for _ in range(3))
    if rng.random() < 0.3:
        b = rng.choice(["0.0", "1.0", "-1.0", "2.0", "0.1", "0.3", "inf"])
    forms = ["({a} + {b})", "({a} - {b})", "({b} - {a})", "({a} * {b})"] * 3
    forms += ["({a} / {b})", "({b} / {a})", "(-{a})", "abs({a})", "sqrt({a})"]
    forms += ["where({a} < {b}, {a}, {c})", "where({a} == {b}, {b}, {c})", "({a} * {b} + {c})"]
    return rng.choice(forms).format(a=a, b=b, c=c)


@pytest.mark.only("cuda", "vulkan", "wgpu")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_identities_that_floats_lack_are_not_applied(client, dtype, tmp_path):
    count, chosen = (1024, EXPRESSIONS) if dtype is np.float32 else (256, EXPRESSIONS[::4])
    for start in range(0, len(chosen), 24):  # lavapipe is slow to compile a long kernel
        assert not mismatches(client, chosen[start : start + 24], dtype, tmp_path, count)


@pytest.mark.only("vulkan", "wgpu")
def test_random_expressions_keep_every_bit(client, tmp_path):
    rng = random.Random(0)
    expressions = [random_expression(rng, 3) for _ in range(30)]
    assert not mismatches(client, expressions, np.float32, tmp_path)


@pytest.mark.parametrize("count", [4, 1000])
def test_a_kahan_sum_keeps_its_correction(client, count):
    @cube(launch=True)
    def kahan(x: Array[F], out: Array[F], n: Comptime[int]):
        total, lost = 0.0, 0.0
        for i in range(n):
            term = x[i] - lost
            grown = total + term
            lost = (grown - total) - term
            total = grown
        out[0] = total

    x = floats(2**24, *[1] * count)
    assert run(client, kahan, x, floats(0), count + 1)[1][0] == 2**24 + count


def test_a_short_loop_sums_in_order(client):
    @cube(launch=True)
    def sums(x: Array[f32], out: Array[f32]):
        total, zeros, weighted = x[0], 0.0, 0.0
        for i in range(8):
            total += 1.0
            zeros += x[1]
            weighted += x[2] * i
        out[0], out[1], out[2] = total, 1.0 / zeros, weighted

    _, out = run(client, sums, floats(2**24, -0.0, np.inf), floats(0, 0, 0))
    np.testing.assert_array_equal(out, [2**24, np.inf, np.nan])


def test_memory_hides_nothing_from_a_driver(client):
    @cube(launch=True)
    def through_memory(x: Array[f32]):
        first = x[0]
        spare = local(f32, 2)
        spare[0], spare[1] = first + 1.0, 0.0
        x[2] = first + 1.0
        x[3] = x[2] - first
        x[4] = spare[0] - first
        x[5] = x[1] * spare[1]
        x[6] = x[1] - x[1]

    (x,) = run(client, through_memory, floats(2**24, np.inf, 9, 9, 9, 9, 9))
    np.testing.assert_array_equal(x[3:], [0, 0, np.nan, np.nan])


def test_casts_there_and_back_round(client):
    @cube(launch=True)
    def casts(x: Array[np.float64], n: Array[np.int32]):
        x[0] = np.float64(f32(x[0]))
        x[1] = np.float32(np.float16(f32(x[1])))
        x[2] = 1.0 / np.float64(np.int32(x[2]))
        n[0] = np.int32(f32(n[0]))

    x, n = run(client, casts, np.array([0.1, 0.1, -0.5]), np.array([2**24 + 1], np.int32))
    assert [*x, *n] == [float(np.float32(0.1)), float(np.float16(0.1)), np.inf, 2**24]


def test_plain_arithmetic_has_no_fence():
    @cube(launch_unchecked=True)
    def plain(x: Array[F], y: Array[F], out: Array[F]):
        i = UNIT_POS
        out[i] = (x[i] * 0.3 + y[i]) * x[i]

    assert "NumWorkgroups" not in plain.compile("spirv").text


@pytest.mark.only("vulkan", "wgpu")
def test_halves_that_are_stored_in_pairs_round_to_the_nearest(client):
    @cube(launch=True)
    def halve(x: Array[f32], out: Array[np.float16]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS]

    ties = 1 + np.arange(4096) / 2048
    x = np.float32([*ties, *(-ties * 2.0**-20), *(ties * 30000), *NUMBERS * 64])
    out = np.zeros(x.size, np.float16)
    halve.forall(x.size, client=client)(x, out)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, x.astype(np.float16))


def test_fences_hold_where_a_rewrite_hides_a_count_too(client):
    @cube(launch=True)
    def kernel(x: Array[f32], total: Array[f32], n: int):
        v = x[ABSOLUTE_POS]
        for _ in range(n):
            x[ABSOLUTE_POS] = (v + 1.0) - v
        atomic_add(total, 0, 1.0)

    x, total = run(client, kernel, floats(*[2**24] * 24), floats(0), 2, count=3, dim=8)
    assert not x.any() and total[0] == 24


@pytest.mark.only("vulkan", "wgpu")
def test_each_trip_of_an_unrolled_loop_has_its_own_sum(client):
    @cube(launch=True, optimize=False)
    def largest(x: Tensor[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = max(x[ABSOLUTE_POS])

    @cube(launch=True, optimize=False)
    def largest_bits(x: Tensor[u32], out: Array[u32], extra: u32, way: Comptime[int]):
        top, zero = x[ABSOLUTE_POS, 0], (extra >> 31, extra // 641, u32(CUBE_COUNT_X) >> 20)[way]
        for j in range(1, x.shape[1]):
            top = select(top + zero > x[ABSOLUTE_POS, j], top, x[ABSOLUTE_POS, j])
        out[ABSOLUTE_POS] = top

    x = np.random.default_rng(0).random((1024, 64), np.float32)
    largest.launch(client, 4, 256, x, out := np.zeros(1024, np.float32))
    np.testing.assert_array_equal(out, x.max(1))
    for way in range(3):
        out = np.zeros(1024, np.uint32)
        largest_bits.launch(client, 4, 256, x.view(np.uint32), out, 5, way)
        np.testing.assert_array_equal(out.view(np.float32), x.max(1))
