"""What cubepy does for the platforms that it cannot be run on here. See `tests/platforms.py`."""

import re
import types
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    UNIT_POS,
    Array,
    Tensor,
    cube,
    f32,
    f64,
    i32,
    kernels,
    shared,
    sync_cube,
    unroll,
)
from cubepy.cli import checking, main
from cubepy.cli.conformance import CASES
from cubepy.runtime.debug import interpreter
from cubepy.runtime.wgpu import adapters, native
from tests.platforms import (
    PROFILES,
    client_as,
    compare_carelessly,
    deepest_expression,
    has_planes_of_longs,
    interpreter_with_planes,
    open_as,
    skip_launches,
    stores_a_component,
    watch_modules,
)
from tests.rewrites import forall, launch, small_numbers
from tests.tools import python, run

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
needs_chromium = pytest.mark.skipif(not SWIFTSHADER.exists(), reason="needs Debian's Chromium")


@pytest.fixture
def modules(monkeypatch):
    return watch_modules(monkeypatch)


@cube(launch=True)
def mixed_widths(x: Array[f32], out: Array[f32]):
    staged = shared(f32, 64)
    staged[UNIT_POS] = x[UNIT_POS]
    sync_cube()
    first = UNIT_POS % 16 * 4
    out[UNIT_POS] = staged[first] + staged[first + 1] + staged[first + 2] + staged[first + 3]


def test_only_a_native_driver_stores_to_a_component_of_a_vector(modules):
    x = np.arange(64, dtype=np.float32)
    for client in client_as("metal"), open_as("unknown planes", adapter_type="DiscreteGPU"):
        _, out = run(client, mixed_widths, x, x, dim=64)
        np.testing.assert_array_equal(out, np.tile(x.reshape(16, 4).sum(1), 4))
    assert [stores_a_component(text) for text in modules] == [False, True]
    assert not stores_a_component(mixed_widths.compile("spirv", rewrite=True).text)


def test_comparisons_with_nan_do_not_rely_on_the_driver(monkeypatch):

    def kernel(x: Array[f32], out: Array[i32]):
        out[UNIT_POS] = x[UNIT_POS] < x[0]

    compare_carelessly(monkeypatch)
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    x, kernel = np.float32([1, np.nan, 0, np.inf, -np.inf]), cube(launch=True)(kernel)
    for profile, is_right in ("metal", True), ("unknown planes", False):
        _, out = run(client_as(profile), kernel, x, np.zeros(5, np.int32), dim=5)
        assert np.array_equal(out, x < x[0]) == is_right


def test_metal_gets_shallow_expressions_and_planes_of_words(modules):
    @cube(launch=True)
    def kernel(x: Tensor[i32], out: Array[cubepy.i64]):
        total = i32(0)
        for n in unroll(range(169)):
            total += x[n // 13, n % 13]
        out[UNIT_POS] = cubepy.plane_inclusive_sum(int(total) << 20) + cubepy.plane_max(out[0])

    x = np.arange(169, dtype=np.int32).reshape(13, 13)
    _, out = run(client_as("metal"), kernel, x, np.zeros(4, np.int64), dim=4)
    assert out.tolist() == [n * int(x.sum()) << 20 for n in (1, 2, 3, 4)]
    assert deepest_expression(modules[0]) < 64 and not has_planes_of_longs(modules[0])


def test_a_cube_that_metal_would_skip_is_an_error(monkeypatch):
    def kernel(x: Array[f32]):
        x[UNIT_POS] += 1

    x, client = np.zeros(512, np.float32), client_as("metal")
    assert (run(client, cube(launch=True, optimize=False)(kernel), x, dim=512)[0] == 1).all()

    skip_launches(monkeypatch)
    with pytest.raises(ValueError, match="too many registers for cubes of 512"):
        run(client, cube(launch=True, optimize=False)(kernel), x, dim=512)


@pytest.mark.parametrize("is_cured", [True, False])
def test_timestamps_that_read_zero_are_not_trusted(monkeypatch, is_cured):
    client, stamp, read = (
        open_as("metal"),
        native.Device.timestamp,
        type(client_as("metal")._clock)._ticks,
    )
    lost = set()

    def losing(self, queries, index, filler):
        (lost.discard if filler and is_cured else lost.add)((queries, index))
        stamp(self, queries, index, filler)

    monkeypatch.setattr(native.Device, "timestamp", losing)
    monkeypatch.setattr(
        client._clock, "_ticks", lambda m: read(client._clock, m) * (m.query not in lost)
    )
    x = client.zeros(64, f32)
    assert cubepy.bench(lambda: mixed_widths[1, 64](x, x), seconds=0, cold=False).median > 0
    assert client._clock._uses_timestamps == is_cured


def test_float64_is_refused_with_both_cures():
    @cube(launch=True)
    def kernel(x: Array[f64]):
        x[ABSOLUTE_POS] = 1

    with pytest.raises(cubepy.FeatureNotSupported, match=r'(?s)`x`.*float32.*"cpu".*x\[ABSOLUTE'):
        run(client_as("metal"), kernel, np.zeros(1))


def test_an_export_serves_a_device_with_no_64_bit_integers(tmp_path):
    source = Path(__file__).parent / "codegen/wgsl/kernels.py"
    arguments = ["export", str(source), "gather", "-o", str(tmp_path), "--target", "spirv"]
    assert CliRunner().invoke(main, [*arguments, "-D", "x.ndim=2"]).exit_code == 0
    x = np.arange(128).reshape(2, 64) << 40
    out, _ = run(client_as("direct3d"), cubepy.load(tmp_path).gather, x[0], x, 1, dim=64)
    np.testing.assert_array_equal(out, x[1] + 1)


def test_a_gpu_with_two_drivers_is_listed_once():
    def adapter(name, kind, backend, model, driver="nv"):
        info = {"adapter_type": kind, "backend_type": backend, "vendor": driver}
        return types.SimpleNamespace(name=name, info=info | {"vendor_id": 1, "device_id": model})

    found = [
        adapter("warp", "CPU", "D3D12", 0),
        *(adapter(f"a{n} d3d", "DiscreteGPU", "D3D12", 1) for n in (0, 1)),
        adapter("b d3d", "IntegratedGPU", "D3D12", 2),
        *(adapter(f"a{n}", "DiscreteGPU", "Vulkan", 1) for n in (0, 1)),
        adapter("a0 again", "DiscreteGPU", "Vulkan", 1, "nvk"),
    ]
    assert [a.name for a in adapters.in_order_of_choice(found)] == ["a0", "a1", "b d3d", "warp"]


@pytest.mark.parametrize(
    ("size", "known"), [(4, True), (64, True), (8, False), (32, False), (64, False)]
)
def test_the_library_suits_planes_of_any_size(size, known):
    x = np.random.default_rng(size).integers(0, 256, (2, 300), np.uint8)
    with interpreter_with_planes(size, known) as client:
        found = kernels.argsort(client.array(x)).numpy()
        np.testing.assert_array_equal(found, x.argsort(kind="stable"))
        np.testing.assert_array_equal(kernels.cumsum(client.array(x), 1).numpy(), x.cumsum(1))


@pytest.mark.parametrize("size", [8, 64])
def test_a_shared_loop_suits_planes_that_are_wider_than_is_known(size):
    @cube(launch=True)
    def row_sums(out: Array[i32], x: Tensor[i32]):
        total = i32(0)
        for j in range(x.shape[1]):
            total += x[ABSOLUTE_POS, j]
        out[ABSOLUTE_POS] = total

    x = small_numbers(5, 200, dtype=np.int32)
    with interpreter_with_planes(size, known=False) as client:
        out = client.zeros(5, i32)
        launch(row_sums, forall(5), out, client.array(x), under=lambda found: found.lanes >= 32)
        np.testing.assert_array_equal(out.numpy(), x.sum(1))


def test_planes_that_turn_out_wide_are_used():
    """In place of shared memory, whose barriers are what would slow a reduction."""

    def barriers(size, known):
        with interpreter_with_planes(size, known) as client, pytest.MonkeyPatch.context() as patch:
            passed, plain = [], interpreter._Run._barrier
            patch.setattr(interpreter._Run, "_barrier", lambda *a: passed.append(plain(*a)))
            x = client.array(np.ones((1, 1024), np.float32))
            assert kernels.sum(x, axis=1).numpy().tolist() == [1024]
        return len(passed)

    assert barriers(32, known=False) == barriers(32, known=True) < barriers(4, known=False)


SUITE = """lowering/test_barriers.py lowering/test_faults.py lowering/test_planes.py kernels
test_examples.py fuzz/test_differential.py::test_random_kernels_match_python"""


@pytest.mark.large
@needs_chromium
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("name", ["swiftshader", "deno", "chromium"])
def test_the_suites_kernels(name):
    paths = [f"tests/{path}" for path in SUITE.split()]
    options = ["--as", name] * (name != "swiftshader")
    driver = {"VK_ICD_FILENAMES": str(SWIFTSHADER)} if name == "swiftshader" else {}
    arguments = "-m", "pytest", "-q", "-k", "wgpu", *options, *paths
    done = python(*arguments, CUBEPY_TEST_CLIENTS="wgpu", **driver)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.large
@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_passes_the_conformance_cases(profile):
    outcomes = {name: checking._outcome(case, client_as(profile)) for name, case in CASES.items()}
    assert not {name: why for name, (outcome, why) in outcomes.items() if outcome == "FAILED"}


@needs_chromium
def test_swiftshader_runs_the_library_and_needs_its_workaround():
    """It has planes of 4, and no 64-bit type. Opened as an untried driver, its fault is found."""
    script = """if True:
        import dataclasses, cubepy, numpy as np
        from cubepy import driver_checks, kernels
        client, x = cubepy.client("wgpu"), np.arange(300, dtype=np.int32) << 22
        print(client.properties.name, kernels.sum(client.array(x)).numpy() == x.sum(dtype=np.int64))
        words = np.uint32([3 * 2**30 + 129, 3 * 2**30 + 383, 2**31 - 1, 7])
        assert client.array(words).astype(np.float32).tolist() == words.astype(np.float32).tolist()
        unwary = client._target.features - {"exits_at_top"}
        client._target = dataclasses.replace(client._target, features=unwary)
        driver_checks.BEHAVIOURS = {"loops": driver_checks.BEHAVIOURS["loops"]}
        print(driver_checks.examine(client))
    """
    done = python("-c", script, VK_ICD_FILENAMES=str(SWIFTSHADER))
    assert re.fullmatch(r"SwiftShader.* True\n{'loops': 'worked around'}\n", done.stdout), done
