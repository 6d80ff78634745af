"""The maths library against more precise arithmetic. benchmarks/accuracy.py takes more samples."""

import math

import ml_dtypes
import numpy as np
import pytest

from benchmarks import accuracy
from cubepy import ABSOLUTE_POS, Array, F, cube
from cubepy.codegen.cpu import emitter as cpu
from cubepy.codegen.targets import spirv_target
from cubepy.compiler import pipeline
from cubepy.ir.ops import OPS
from cubepy.ir.types import f32
from tests.fuzz.harness import flushes_subnormals
from tests.tools import floats, run

CASES = accuracy.CASES
BOUNDS = dict.fromkeys(CASES, accuracy.BOUND) | {"div": 0.5, "sqrt": 0.5}
BOUNDS |= {name: 0 for name, case in CASES.items() if case.exact}


def evaluated(client, name, *operands):
    return accuracy.evaluate(client, name, operands)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_functions_keep_their_bound_over_the_whole_range(client, name, dtype, pytestconfig):
    on_lavapipe = client.name.startswith(("vulkan", "wgpu")) and not client.properties.is_gpu
    if on_lavapipe and "gamma" in name and not pytestconfig.getoption("--large"):
        pytest.skip("slow to compile: run with --large")
    if name in ("div", "sqrt") and dtype is np.float64 and flushes_subnormals(client, dtype):
        pytest.skip("the device takes subnormal f64 operands for zero")
    samples = 1_000 if client.name.startswith("debug") else 20_000
    error, operands, found = accuracy.worst_error(client, name, dtype, samples)
    assert error <= BOUNDS[name] + 0.001, f"{name}{operands} gave {found}"


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "erf", "pow"])
def test_fast_math_is_good_to_five_digits(client, name):
    error, operands, found = accuracy.worst_error(client, name, np.float32, 2_000, fast=True)
    assert error < 1e-5, f"{name}{operands} gave {found}"


def test_fast_math_keeps_the_limits_and_the_signs_of_powers(client):
    def fast(name, *operands):
        return accuracy.evaluate(client, name, operands, fast=True)

    x = floats(-np.inf, -200, 200, np.inf, np.nan)
    np.testing.assert_array_equal(fast("exp", x), [0, 0, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(fast("tanh", x), [-1, -1, 1, 1, np.nan])
    np.testing.assert_array_equal(fast("log", floats(0, -1, np.inf)), [-np.inf, np.nan, np.inf])
    powers = fast("pow", floats(-2, -2, -2, 0, 0, 1), floats(5, 6, 0.5, 0, 2, np.inf))
    np.testing.assert_allclose(powers, [-32, 64, np.nan, 1, 0, 1], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_that_a_float_can_hold_are_exact(client, dtype):
    digits = np.finfo(dtype).nmant + 1
    cases = [(2, 3, 8), (-3, 2, 9), (2, -1, 0.5), (81, 0.5, 9)]
    cases += [(x, n, x**n) for x in range(-60, 300) for n in range(54) if abs(x) ** n < 2**digits]
    cases += [(x * x, 0.5, x) for x in range(1, 4096, 3)] + [(x**4, 0.75, x**3) for x in range(64)]
    cases += [(2, n, 2.0**n) for n in range(-149, 128)]
    x, y, powers = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(evaluated(client, "pow", x, y), powers)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_numbers_give_round_results(client, dtype):
    n = np.arange(-149, 128).astype(dtype)
    twos, counts = np.ldexp(dtype(1), n.astype(int)), np.arange(11).astype(dtype)
    assert (evaluated(client, "exp2", n) == twos).all()
    assert (evaluated(client, "log2", twos) == n).all()
    assert (evaluated(client, "log10", (10 ** np.arange(11)).astype(dtype)) == counts).all()
    assert (evaluated(client, "cbrt", n * n * n) == n).all()
    assert (evaluated(client, "hypot", 3 * n, 4 * n) == 5 * abs(n)).all()
    assert list(evaluated(client, "gamma", counts + 1)) == [math.factorial(k) for k in range(11)]
    for name in ("exp", "cos", "cosh", "erfc"):
        assert evaluated(client, name, np.zeros(1, dtype)) == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_go_through_f32(client, dtype):
    x = np.arange(0, 1 << 16, 7).astype(np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        right = np.tanh(x.astype(np.float64))
        found = evaluated(client, "tanh", x).astype(np.float64)
    info = ml_dtypes.finfo(dtype)
    np.testing.assert_allclose(found, right, float(info.eps) * 0.51, float(info.smallest_subnormal))


def _divisors():
    """Of every exponent, and many whose reciprocals overflow or are subnormal."""
    rng = np.random.default_rng(0)
    ranges = [(0, 255 << 23), (0, 2 << 23), (251 << 23, 255 << 23)]
    bits = np.concatenate([rng.integers(*ends, 2_000, np.uint32) for ends in ranges])
    return np.concatenate([accuracy.edges(np.float32), bits.view("f4"), -bits.view("f4")])


def _assert_reciprocals(found, x):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, 1 / x)
    assert (np.signbit(found) == np.signbit(x))[x == x].all()


@pytest.mark.without("debug")
def test_a_reciprocal_rounds_once(client):
    @cube(launch_unchecked=True)
    def invert(x: Array[f32]):
        x[ABSOLUTE_POS] = 1 / x[ABSOLUTE_POS]

    invert.forall(len(x := _divisors()), checked=False)(found := client.array(x))
    _assert_reciprocals(found.numpy(), x)


def _evaluated(region, values):
    """Runs a routine without loops on arrays. It takes both arms of each branch."""

    def get(x):
        return values[x] if x.id else x.type(x.value)

    for op in region.ops:
        args, info = [*map(get, op.args)], OPS[op.name]
        if op.name == "if":
            arms = zip(*(_evaluated(arm, values) for arm in op.regions), strict=True)
            values.update(zip(op.results, (np.where(*args, *arm) for arm in arms), strict=True))
        else:
            values[op.result] = info.evaluate(*[op.result.type] * info.is_told_result, *args)
    return [*map(get, region.yields)]


@pytest.mark.parametrize("name", ["div", "reciprocal"])
def test_the_division_that_only_vulkan_gpus_run_rounds_once(name):
    body, x = (
        pipeline._routine(name, (f32, f32), f32, spirv_target(["fma"]), False).body,
        _divisors(),
    )
    with np.errstate(all="ignore"):
        (found,) = _evaluated(body, dict(zip(body.params, [np.ones_like(x), x], strict=True)))
    _assert_reciprocals(found, x)


@pytest.mark.parametrize("name", ["rsqrt", "exp"])
def test_routines_that_only_vulkan_gpus_run_keep_subnormals(name):
    body = pipeline._routine(name, (f32,), f32, spirv_target(["fma"]), False).body
    x = np.float32(
        [0, 1e-45, 3e-42, 1.17e-38, 1.18e-38, 2, 87, 88, 95, 103.5, 3e38, np.inf, np.nan]
    )
    x = np.append(x, -x)
    with np.errstate(all="ignore"):
        (found,) = _evaluated(body, {body.params[0]: x})
        right = np.float32(np.exp(x, dtype="f8") if name == "exp" else 1 / np.sqrt(x, dtype="f8"))
    np.testing.assert_allclose(found, right, rtol=3e-7, atol=2e-45 * (name == "exp"))


def test_a_routine_works_where_lanes_diverge(client):
    @cube(launch=True)
    def mixed(x: Array[F]):
        v = x[ABSOLUTE_POS]
        for _ in range(ABSOLUTE_POS % 3):
            if v > 1:
                v = math.sin(v) + 2.0**30 % v
        x[ABSOLUTE_POS] = v

    x = np.array([1e30, 1e300, 0.5, 7, 1e22, 2.0**40] * 8)
    right = x.tolist()
    for i, v in enumerate(right):
        for _ in range(i % 3):
            v = math.sin(v) + 2.0**30 % v if v > 1 else v
        right[i] = v
    np.testing.assert_allclose(run(client, mixed, x, dim=48)[0], right, rtol=1e-9)


@pytest.mark.only("cpu")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_needs_no_instruction(client, dtype, monkeypatch, tmp_path):
    is_legal, lacking = cpu.is_legal, ("floor", "ceil", "trunc", "rint")
    monkeypatch.setattr(cpu, "is_legal", lambda t, op: op.name not in lacking and is_legal(t, op))
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))

    @cube(launch=True)
    def rounded(x: Array[F], out: Array[F]):
        i, v = 4 * ABSOLUTE_POS, x[ABSOLUTE_POS]
        out[i], out[i + 1], out[i + 2] = np.floor(v), np.ceil(v), np.trunc(v)
        out[i + 3] = np.rint(v)

    x = accuracy.edges(dtype)
    _, out = run(client, rounded, x, np.repeat(x, 4), dim=len(x))
    right = np.stack([np.floor(x), np.ceil(x), np.trunc(x), np.rint(x)], 1).ravel()
    np.testing.assert_array_equal(out, right)
    assert (np.signbit(out) == np.signbit(right))[~np.isnan(right)].all()


@pytest.mark.parametrize("features", [["fma"], []])
def test_f32_routines_need_no_64_bit_types_on_vulkan(features):
    target = spirv_target(features)
    assert not target.has("i64") and not target.has("f64")
    for name, case in CASES.items():
        routine = pipeline._routine(name, (f32,) * case.arity, f32, target, False)
        wide = [op.name for op in routine.walk() for x in op.results if x.type.bits == 64]
        assert not wide, name
