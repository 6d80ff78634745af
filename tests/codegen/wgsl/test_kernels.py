"""The WGSL back end on the examples, the library and the fuzzer's kernels.

These are a share. `pytest --large tests/test_platforms.py` runs much of the suite this way.
"""

import runpy

import numpy as np
import pytest

import cubepy
from cubepy import UNIT_POS, Array, cube, f32, i32, kernels, shared, sync_cube
from tests.fuzz.test_differential import check
from tests.test_examples import SIZES
from tests.tools import ROOT, run
from tests.web import hosts
from tests.web.client import web_client

BOTH = ["deno", pytest.param("chromium", marks=pytest.mark.large)]
QUICK_EXAMPLES = ("histogram", "prefix_sum", "reduction")


@pytest.mark.parametrize("host", BOTH)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.large] * (n not in QUICK_EXAMPLES)) for n in SIZES]
)
def test_an_example_agrees_with_numpy(host, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](web_client(host), SIZES[name])


@pytest.mark.parametrize("host", BOTH)
def test_the_library(host):
    client, x = web_client(host), np.random.default_rng(0).integers(-99, 99, (3, 100), np.int8)
    np.testing.assert_array_equal(kernels.cumsum(client.array(x), 1).numpy(), x.cumsum(1))
    found = kernels.argsort(client.array(x)).numpy()
    np.testing.assert_array_equal(found, x.argsort(kind="stable"))


@pytest.mark.parametrize("host", BOTH)
def test_random_kernels_match_python(host):
    check("shapes", range(2), web_client(host))
    check("tiles", [9], web_client(host))


def test_chromium_accepts_barriers_that_memory_decides_and_constants_that_overflow():
    """Its compiler is the strictest about both."""

    @cube(launch=True)
    def kernel(x: Array[f32], flags: Array[i32]):
        staged = shared(f32, 8)
        for _ in range(flags[0] + UNIT_POS % 2):
            staged[UNIT_POS] = x[UNIT_POS]
            sync_cube()
            x[UNIT_POS] += staged[UNIT_POS & 6 | 1]
            sync_cube()
        if flags[1] > 0:
            staged[flags[1] * 0 + 9] = 1
        flags[2] = flags[0] << 31 >> 31
        x[8], x[9], x[10] = np.inf, np.nan, -0.0

    x, flags = run(web_client("chromium"), kernel, np.ones(11, "f4"), np.int32([1, 0, 0]), dim=8)
    np.testing.assert_array_equal(x, [2, 4] * 4 + [np.inf, np.nan, 0])
    assert np.signbit(x[10]) and flags[2] == -1


def test_fast_math_takes_the_devices_approximations():
    @cube(launch=True, fast_math=True)
    def kernel(x: Array[f32]):
        v = x[UNIT_POS]
        x[UNIT_POS] = np.exp(v) / np.sqrt(v) + np.log(v) + np.sin(v) * np.cos(v) + cubepy.rsqrt(v)

    compiled, v = kernel.compile("wgsl", cube_dim=4), np.float32([0.5, 1, 2, 3])
    assert all(f"{name}(" in compiled.text for name in ("exp2", "log2", "sin", "inverseSqrt"))
    script = """
        const { Client, requestDevice } = await import("/cubepy/cubepy.mjs");
        const gpu = new Client(await requestDevice()), x = gpu.array(new Float32Array(input.x));
        gpu.add(input).launch(1, 4, { x });
        return [...await x.read()];
    """
    given = {"manifest": compiled.manifest, "code": compiled.text, "x": v.tolist()}
    found = (running := hosts.host("chromium")).run(running.new_folder(), script, given)
    expected = np.exp(v) / np.sqrt(v) + np.log(v) + np.sin(v) * np.cos(v) + v**-0.5
    np.testing.assert_allclose(found, expected, 1e-3)


def test_nesting_past_a_browsers_limit_is_refused_at_its_line(tmp_path):
    arms = "".join(f"    elif x[0] == {n}:\n        x[{n}] = 1\n" for n in range(1, 70))
    head = "from cubepy import *\n@cube(launch=True)\ndef deep(x: Array[i32]):\n"
    (path := tmp_path / "deep.py").write_text(f"{head}    if x[0] == 0:\n        x[0] = 1\n{arms}")
    with pytest.raises(cubepy.CompileError, match=r"(?s)nest 60 deep.*deep\.py"):
        runpy.run_path(str(path))["deep"].compile("wgsl")
