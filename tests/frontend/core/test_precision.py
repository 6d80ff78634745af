"""Where a `float` keeps 64 bits, and where a 16-bit float keeps 32."""

import functools
import math
from unittest import mock

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Tensor, bf16, cube, f16, f32, f64, i32, i64, tile, u32
from cubepy.cli import main
from cubepy.compiler import driver
from cubepy.runtime.wgpu import adapters
from cubepy.runtime.wgpu.client import WgpuClient
from cubepy.transforms import scalars
from tests.frontend.tools import agrees, define, lowered, on_rows
from tests.tools import run

T0 = 1.7e9


@functools.cache
def wgpu_without(*features):
    """The real adapter, opened without some of its features."""
    kept = {theirs: ours for theirs, ours in adapters.FEATURES.items() if ours not in features}
    with mock.patch.dict(adapters.FEATURES, kept, clear=True):
        return WgpuClient(0)


@pytest.fixture
def every(client):
    """The client, and for wgpu also a device that has no f64."""
    return [client, wgpu_without("f64")] if client.name.startswith("wgpu") else [client]


def through_floats(n):
    scaled = n * 0.001
    chosen = scaled if n % 2 else n / 3 + 0.25
    return (
        *(int(n / 1000), math.ceil(n / 4), round(n / 7), math.floor(-scaled), math.trunc(chosen)),
        *(int(math.sqrt(n)), int(math.log2(n)), int(n**0.5), int(float(n)), int(n * 0.7 + 0.5)),
        *(int(np.floor(n / 10)), int(n // 2.5), int(n % 1000.0), int(min(n / 2, 1e15))),
        *(int(math.modf(n / 8)[1]), math.frexp(n)[1]),
        *(n > 16777216.5, n == 16777216.0, n <= 1.7e12, n >= 16777217.0, n != 2.5),
    )


def test_integers_pass_through_floats_as_in_python(every):
    rows = [1700000123456, 2**24 + 1, 16793603, 16777215, 2**25 - 1, 5, 45, 1000, 2**40 + 3]
    for client in every:
        agrees(client, through_floats, rows, i64, oracle=lambda n: through_floats(int(n)))


def test_they_do_in_vectors_helpers_and_casts(client):
    @cube
    def cell(n, size: float):
        if n < 0:
            return -1.0
        return n / size

    def spelt(n):
        pair = cubepy.vector(n, n + 1) / 1000
        return i32(cell(n, 1000.0)), u32(pair.y), (n / 1000).astype(i64), int(f64(n / 1000))

    found = on_rows(client, spelt, np.array([[1700000123999]]), 4, i64)
    assert found.tolist() == [[1700000123, 1700000124, 1700000123, 1700000123]]


def test_they_do_at_compile_time(client):
    size = np.int32(2**30 + 3)
    assert on_rows(client, lambda n: [int(size / 3)], np.zeros((1, 1), i64), 1, i64) == size // 3


def test_they_do_in_tiles(every):
    @tile.kernel
    def kernel(x: Tensor[i64], out: Tensor[i64], step: float):
        seconds = tile.load(x, (0,), (6,)) / 1000
        grid = seconds[:, None] + (tile.arange(4) * step)[None, :]
        tile.store(out, (0, 0), np.floor(grid[1:]).astype(i64))

    x = 1700000123456 + np.arange(6) * 777
    for client in every:
        out = np.zeros((5, 4), np.int64)
        kernel.configure(1, client=client)(x, out, 0.3)
        assert out.tolist() == np.floor(x[1:, None] / 1000 + np.arange(4) * 0.3).tolist()


@cube(launch=True)
def elapsed(out: Array[f32], t: float, t0: float, n: int):
    span = t - t0
    out[0], out[1], out[2] = span, span / n + 1e-3, t > t0
    out[3] = math.sin(t) if n > 2 else math.sqrt(span)
    out[4] = (span / (n - 3) if n != 3 else t) - t0
    out[5] = int(t + ABSOLUTE_POS) % 1000 + t % 7


def elapsed_in_python(t, t0, n):
    span = t - t0
    trig = math.sin(t) if n > 2 else math.sqrt(span) if span >= 0 else math.nan
    right = span, span / n + 1e-3, t > t0, trig, (span / (n - 3) if n != 3 else t) - t0
    return np.float32([*right, np.float32(int(t) % 1000) + np.float32(t % 7)])


ARGUMENTS = [(T0 + 30, T0, 3)] * 2 + [(np.float64(T0), int(T0) + 1, 2), (T0 + 0.5, T0, 2**40)]


@pytest.mark.parametrize("where", ["host", "device"])
def test_scalar_arguments_keep_64_bits(every, where, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    monkeypatch.setattr(scalars, "MOST_OPERATIONS", 0 if where == "device" else 100)
    kernel = cube(launch=True)(elapsed._function)
    for client in every[: 1 if where == "device" else 2]:
        for arguments in ARGUMENTS:
            (out,) = run(client, kernel, np.zeros(6, np.float32), *arguments)
            np.testing.assert_array_equal(out, elapsed_in_python(*arguments))


@pytest.mark.parametrize(
    "item, dtype, t0", [(i64, "i8", 1.7e12), (int, "i8", 1.7e12), (i32, "i4", T0), (u32, "u4", T0)]
)
def test_a_timestamp_meets_a_float_in_64_bits(every, item, dtype, t0):
    @cube(launch=True)
    def since(times: Array[item], origin: float, out: Tensor[f32]):
        t = times[ABSOLUTE_POS]
        results = t - origin, -origin + t, t - t0, f32(t > origin), f32(origin == t)
        for n, result in enumerate(results):
            out[n, ABSOLUTE_POS] = result

    times = (t0 + np.array([0, 1, 2, 30, 123456])).astype(dtype)
    origin = t0 + 1
    right = [times - origin, times - origin, times - t0, times > origin, times == origin]
    for client in every:
        out = np.zeros((5, 5), "f4")
        since.forall(5, client=client)(times, origin, out)
        assert out.tolist() == np.array(right).tolist()


def test_the_host_gives_what_the_device_would_where_python_raises(client):
    @cube(launch=True)
    def kernel(out: Array[f32], a: float, b: float, n: i32):
        out[0], out[1], out[2], out[3] = a / b, math.log(b), a * 1e-290, i32(a * 2)
        out[4], out[5] = (n + n) * 0.5, a * 2

    with np.errstate(over="ignore"), mock.patch("warnings.warn_explicit"):
        (out,) = run(client, kernel, np.zeros(6, np.float32), 1e300, 0.0, 2**30)
    assert out.tolist() == [math.inf, -math.inf, 1e10, 2**31, -(2**30), math.inf]


def test_a_float_that_is_used_as_it_is_must_fit_in_f32(client):
    @cube(launch=True)
    def kernel(out: Array[f32], a: float):
        out[0], out[1] = a, a * 1e-290

    with pytest.raises(ValueError, match="does not fit in f32"):
        run(client, kernel, np.zeros(2, np.float32), 1e300)


def test_loops_and_comparisons_stay_in_f32():
    kernel = define("""
        @cube(launch=True)
        def mandelbrot(out: Array[i32], left: float, right: float, n: int):
            c = left + ABSOLUTE_POS * ((right - left) / n)
            z, steps = 0.0, 0
            while z * z < 4 and steps < 100 and ABSOLUTE_POS * 0.1 < right:
                z, steps = z * z + c, steps + 1
            out[ABSOLUTE_POS] = steps + int(z)
        """)["mandelbrot"]
    launcher = kernel.forall(8, client=cubepy.client("cpu"))
    request = launcher._dispatcher.request(launcher, [launcher._client.zeros(8, i32), 0.0, 1.0, 8])
    launched = driver.lower(request[1])[0]
    assert not any(value.type is f64 for op in launched.walk() for value in op.results)
    (loop,) = (op for op in lowered(kernel).walk() if op.name == "loop")
    assert not any(value.type is f64 for op in loop.walk() for value in op.results)


@pytest.mark.parametrize("target", ["spirv", "ptx", "cpu"])
def test_a_manifest_gives_each_floats_width(target):
    @cube(launch=True)
    def kernel(x: Array[f32], scale: float, t: float, t0: float, unused: float):
        x[0] = x[0] * -scale + (t - t0) + t

    manifest = kernel.compile(target).manifest
    passed = manifest.get("parameters") or manifest["bindings"][1]["fields"]
    for entries in (manifest["signature"], passed):
        types = [entry["type"] for entry in entries if entry["kind"] == "scalar"]
        assert types == ["f32", "f64", "f64", "f32"]


@pytest.mark.without("debug")
def test_an_export_keeps_64_bits_on_the_device(client, tmp_path):
    source = tmp_path / "clock.py"
    source.write_text(
        "from cubepy import *\n"
        "@cube(launch=True)\n"
        "def since(out: Array[f32], t: float, t0: float):\n"
        "    out[0], out[1] = t - t0, t\n"
    )
    target = client._target.backend
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(source), "--target", target, "-o", str(tmp_path / "out")])
    out = client.zeros(2, f32)
    cubepy.load(tmp_path / "out").since.forall(1)(out, T0 + 30, T0)
    assert out.numpy().tolist() == [30, np.float32(T0 + 30)]


def test_float_power_is_in_f64(client):
    def powers(a, b):
        return [np.float_power(a, b) - np.floor(np.float_power(a, b)), np.float_power(a, 40) / 1e60]

    if "f64" not in client.properties.types:
        pytest.skip("emulated, it is some 100,000 instructions, which exhaust SwiftShader")
    agrees(client, powers, [(1234.5, 2.5), (30.0, 7.25)], f32, rtol=1e-4)


def test_a_product_of_tiles_is_not_rounded_until_it_must_be(client):
    dtype = bf16 if client.name.startswith(("vulkan", "wgpu")) else f16

    @tile.kernel
    def kernel(x: Tensor[dtype], out: Tensor[f32], halve: bool):
        q = tile.load(x, (0, 0), (16, 128))
        scores = q @ q.T
        assert scores.dtype == dtype
        tile.store(out, (0, 0), scores.astype(f32))
        if halve:
            scores = scores * 0.5
        tile.store(out, (1, 0), f32(scores.T - scores.max(axis=1, keepdims=True) + scores))
        tile.store(out, (2, 0), scores.astype(dtype).astype(f32))

    out = np.zeros((48, 16), np.float32)
    kernel.configure(1, client=client)(np.full((16, 128), 30, dtype), out, True)
    assert [*np.unique(out[:16]), *np.unique(out[16:32])] == [115200, 57600]
    assert np.unique(out[32:]).tolist() == [float(dtype(57600))]


@pytest.mark.parametrize(
    "items",
    [
        np.full(6, 1_700_000_000_000_000_000),
        np.array([-(2**63), -(2**63), 5, -1, -(2**62), 7]),
        np.array([2**63 - 1, -(2**63), -1, -1, -2, -1]),
        np.full(6, 2**64 - 1, np.uint64),
        np.arange(6) * 1000 + 1_700_000_000_000_000_000,
        np.arange(6, dtype=np.int32) + 2_000_000_000,
    ],
)
def test_the_mean_and_variance_of_integers(client, items):
    @tile.kernel
    def kernel(x: Tensor, out: Tensor[f32]):
        t = tile.load(x, (0,), (6,))
        out[0], out[1], out[2] = t.mean(), x.mean(), t.std()

    out = np.zeros(3, np.float32)
    kernel.configure(1, client=client)(items, out)
    exact = items.tolist()
    mean, spread = sum(exact) / 6, np.std([float(n - min(exact)) for n in exact])
    np.testing.assert_allclose(out, [mean, mean, spread], rtol=1e-6)


def test_16_bit_floats_beside_long_integers_and_in_math(client):
    def mixed(h, n):
        h, n = f16(h), i32(n)
        return h * 0.001 * n, (h * 100) / n, h * 2000 < n, math.exp(h), math.hypot(h * 5e3, h * 5e3)

    found = on_rows(client, mixed, np.array([[12, 70000]]), 5, f32)
    right = [840, 1200 / 70000, True, math.exp(12), math.hypot(6e4, 6e4)]
    np.testing.assert_allclose(found[0], right, rtol=1e-3)


def test_an_int_beside_an_unsigned_type_is_not_wrapped_where_that_shows(client):
    def mixed(n, k):
        n, k = int(n), u32(k)
        return n % k, n // k, max(k, min(n, 9)), min(k, abs(n))

    rows = [(-1, 10), (2**40 + 3, 7), (-(2**33), 2**32 - 1)]
    exact = [[n % k, n // k, max(k, min(n, 9)), min(k, abs(n))] for n, k in rows]
    assert on_rows(client, mixed, np.array(rows), 4, i64).tolist() == exact


@pytest.mark.parametrize("text", ["u32(7) % (n << 32)", "min(u32(7), n)", "n // u64(3)", "10 ** n"])
def test_an_integer_result_that_its_type_cannot_hold_is_a_fault(client, text):
    kernel = define(
        f"@cube(launch=True)\ndef kernel(out: Array[f32], n: int):\n    out[0] = {text}"
    )
    with pytest.raises(ValueError, match=r"does not fit|negative power"):
        run(client, kernel["kernel"], np.zeros(1, np.float32), -2)


def test_agrees_sees_the_sign_of_zero():
    with pytest.raises(AssertionError, match="sign of 0"):
        agrees(cubepy.client("debug"), lambda x: [x], [0.0], f32, oracle=lambda x: [-x])
