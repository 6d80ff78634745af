"""SPIR-V that an earlier release exported runs rightly on Metal's and Direct3D's profiles."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import cubepy
from tests import platforms
from tests.fuzz.harness import plane_width
from tests.platforms import client_as
from tests.released.test_released import check_affine, check_product
from tests.tools import run

pytestmark = pytest.mark.filterwarnings("ignore:.*ends loops")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for name in ("0.1.0", "0.1.0-shaders"):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
            archive.extractall(tmp_path_factory.getbasetemp() / name, filter="data")
    return tmp_path_factory.getbasetemp()


@pytest.fixture
def shaders(folder):
    return cubepy.load(folder / "0.1.0-shaders/aot")


@pytest.fixture(params=["metal", "direct3d"])
def device(request):
    return client_as(request.param)


@pytest.fixture
def modules(monkeypatch):
    return platforms.watch_modules(monkeypatch)


def test_results_prints_and_faults(device, folder, capsys, pytestconfig):
    aot, t = cubepy.load(folder / "0.1.0/aot"), np.int32([[1, 2], [30, 4]])
    check_affine(device, aot.affine)
    aot.report.launch(device, 1, 1, t, -7)
    assert capsys.readouterr().out == f"{30 // -7:3d} of 2\n"
    with pytest.raises(ZeroDivisionError, match=r"app\.py"):
        aot.report.launch(device, 1, 1, t, 0)
    if pytestconfig.getoption("--large"):
        check_product(device, aot.product)


def test_no_component_of_a_vector_is_stored(device, shaders, modules):
    x = np.arange(64, dtype=np.float32)
    _, out = run(device, shaders.fours, x, x, dim=64)
    np.testing.assert_array_equal(out, np.tile(x.reshape(16, 4).sum(1), 4))
    assert "OpTypeVector" in modules[-1] and not platforms.stores_a_component(modules[-1])


def test_nan_is_not_left_to_the_driver_nor_an_atomic_that_it_lacks(device, shaders, monkeypatch):
    platforms.compare_carelessly(monkeypatch)
    x = np.resize(np.float32([1, np.nan, 0, np.inf, -np.inf]), 64)
    _, count = run(device, shaders.count_less, x, np.zeros(1, "f4"), dim=64)
    assert count[0] == (x < x[0]).sum()


def test_expressions_are_shallow_and_planes_take_words(device, shaders, modules):
    total = 5
    for _ in range(150):
        total = (total * 3 ^ 5) % 2**32
    _, out = run(device, shaders.long_sum, np.int32([5]), np.zeros(64, np.int64), dim=64)
    term = int(np.uint32(total).view(np.int32)) << 20
    width = plane_width(device)  # 32 where planes are emulated, and else the driver's
    assert out.tolist() == [(n % width + 1) * term for n in range(64)]
    assert platforms.deepest_expression(modules[-1]) < 64
    assert not platforms.has_planes_of_longs(modules[-1])


def test_a_large_cube_is_tried_on_metal(folder, shaders, monkeypatch):
    x, metal = np.ones(512, np.float32), client_as("metal")
    assert (run(metal, shaders.fours, x, x, dim=512)[1] == 4).all()
    platforms.skip_launches(monkeypatch)
    with pytest.raises(ValueError, match="too many registers for cubes of 512"):
        run(metal, cubepy.load(folder / "0.1.0-shaders/aot").fours, x, x, dim=512)


def test_tensors_that_overlap(device, shaders):
    x = device.array(np.arange(64, dtype=np.float32))
    shaders.fours[1, 64](x, x)
    assert x.tolist() == np.tile(np.arange(64).reshape(16, 4).sum(1), 4).tolist()
