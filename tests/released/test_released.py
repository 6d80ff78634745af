"""The exports, tuning files and pickles that an earlier release wrote still work. See app.py."""

import json
import pickle
import runpy
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import cubepy
from cubepy import Vector, bf16, f32, kernels
from cubepy.codegen.manifest import this_platform
from cubepy.tuning import identity, tuner

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:.*ends loops")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture
def portable(saved):
    return pickle.loads((saved / "portable.pickle").read_bytes())


def check_affine(client, affine):
    x = np.float32([1, 2, 3, 4])
    affine.forall(4, client=client)(x, 2.5, (0, 1))
    assert x.tolist() == [3.5, 6, 8.5, 4]


def check_product(client, product):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype("f2")
    c = client.empty((64, 64))
    product(c.partition((64, 64)), client.array(a), client.array(b))
    assert np.array_equal(c.numpy(), a.astype("f8") @ b)


@pytest.mark.without("debug")
@pytest.mark.parametrize("route", ["folder", "pickle"])
def test_exported_kernels_run(client, saved, portable, route, capsys):
    if client.name.startswith("cpu") and this_platform() != "linux x86_64":
        pytest.skip("the CPU's code is for Linux on x86-64")
    aot = cubepy.load(saved / "aot")
    from_folder = [aot.affine, aot.report, aot.product]
    affine, report, product = from_folder if route == "folder" else portable["loaded"][:3]
    assert sum(len(k.manifests) for k in (affine, report, product)) == 42
    check_affine(client, affine)
    check_product(client, product)
    t, extra = np.int32([[1, 2], [30, 4]]), np.zeros(1, "i4")
    report.launch(client, 1, 1, t, 4)
    report.launch(client, 1, 1, t, -7, extra)
    assert capsys.readouterr().out == f"{30 // 4:3d} of 2\n{30 // -7:3d} of 2\n" and extra[0] == -7
    with pytest.raises(ZeroDivisionError, match=r"app\.py"):
        report.launch(client, 1, 1, t, 0)
    if client.name.startswith("cpu"):
        portable["loaded"][3](x := np.ones(3, "f4"), 3.0)
        assert x.tolist() == [3, 3, 1]


def test_tunings_are_used_and_not_made_again(saved, monkeypatch):
    _, *records = map(json.loads, (saved / "tuned.jsonl").read_text().splitlines())
    monkeypatch.chdir(saved)
    monkeypatch.setattr(identity, "device_name", lambda client: records[0]["device"])
    monkeypatch.setattr(tuner, "search", lambda name, *_: pytest.fail(f"{name} was tuned again"))
    app, cpu = runpy.run_path(HERE / "app.py"), cubepy.client("cpu")
    app["mixed"].forall(3)(cpu.ones(3), app["Sign"].MINUS)
    app["doubled"](cpu.ones(4))
    for record in records:
        (tuning,) = app[record["kernel"]].tunings
        expected = [[trial["config"], trial["seconds"]] for trial in record["trials"]]
        assert json.loads(json.dumps(tuning.times)) == expected


def test_pickled_values(portable):
    integers, halves = portable["tensors"]
    assert integers.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert halves.dtype == bf16.dtype and halves.numpy().tolist() == [1.5, 1.5]
    assert portable["partition"].shape == (2,) and portable["partition"].tensor.shape == (4,)
    assert portable["types"] == [f32, bf16, Vector[f32, 2]]
    assert portable["errors"][0].since == "1.0"
    assert isinstance(portable["errors"][1], cubepy.FormatError)
    assert portable["tuning"].config["dim"] in (32, 64)
    assert portable["library"] is kernels.softmax


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickles hold 3.11's bytecode")
@pytest.mark.parametrize("name", ["plain", "cloud"])
def test_pickled_kernels_and_launchers(saved, name, monkeypatch):
    monkeypatch.setattr(tuner.Store, "add", lambda *_: None)  # its file's path is the writer's
    signs = runpy.run_path(HERE / "app.py")["Sign"]  # plain pickle sends a script's class by name
    monkeypatch.setattr(sys.modules["__main__"], "Sign", signs, raising=False)
    found, cpu = pickle.loads((saved / f"{name}.pickle").read_bytes()), cubepy.client("cpu")
    check_affine(cpu, found["kernel"])
    check_product(cpu, found["tile kernel"])
    check_product(cpu, found["tile launcher"])
    for launcher, expected in zip(found["launchers"], ([3, 3, 1], [3, 1, 1]), strict=True):
        launcher(x := cpu.ones(3), 3.0)
        assert x.numpy().tolist() == expected
    mixed, launcher, doubled = found["tuned"]
    doubled(x := cpu.ones(4))
    assert x.numpy().tolist() == [2] * 4
    for launch in (mixed.forall(3), launcher):
        launch(x := cpu.ones(3), found.get("sign", signs.MINUS))
        assert x.numpy().tolist() == [-(20 + 3 + table + 6) for table in (100, 200, 300)]
    if name == "cloud":
        found["method"].forall(2)(x := cpu.ones(2), found["line"])
        assert x.numpy().tolist() == [12, 12]
