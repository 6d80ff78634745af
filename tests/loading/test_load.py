import json
import pickle
import re
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cubepy
from cubepy import FeatureNotSupported, FormatError, LaunchError
from cubepy.codegen.manifest import SUFFIXES, checksum, this_platform
from cubepy.loading.matching import Match
from tests.tools import assemble_ptx, python, validate_spirv

HERE = Path(__file__).parent
pytestmark = [pytest.mark.without("debug"), pytest.mark.filterwarnings("ignore:.*ends loops")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    source = Path(shutil.copy(HERE / "kernels.py", root))
    done = python(
        *("-m", "cubepy", "export", source, "-o", root / "aot", "--arch", "sm_75"),
        *("--arch", "sm_90", "--spec", "n=100, F=f16", "--spec", "n=4099", "-Dc.shape=(64, 64)"),
        *("-Dt.ndim=2", "-Da.ndim=2", "-Db.ndim=2", "-Db.transposed=true"),
    )
    assert done.returncode == 0, done.stderr
    source.unlink()
    return root / "aot"


@pytest.fixture(scope="module")
def aot(folder):
    return cubepy.load(folder)


def test_all_that_is_written_is_valid(folder, aot):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(python("-m", "cubepy", "schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    manifests = [manifest for name in aot for manifest in aot[name].manifests]
    assert sorted(aot) == ["größe", "matmul", "scale", "weigh"]
    assert len(manifests) == len([*folder.glob("*.json")]) == 2 * 24 + 2 * 16 + 8
    for manifest in [*manifests, *cubepy.load(HERE / "version1").scale.manifests]:
        validator.validate(manifest)
    assert not validator.is_valid(manifests[0] | {"cube_dim": [64]})
    assert any("tensor_map" in str(manifest) for manifest in aot.matmul.manifests)
    for path in folder.glob("*.spv"):
        validate_spirv(path.read_bytes())
    for path in folder.glob("*.rewritten.sm_90.ptx"):
        assemble_ptx(path.read_bytes())


def test_values_and_types_pick_the_specialisation(client, aot):
    data = np.arange(4200, dtype="f4") % 64
    x, out = client.array(data), client.zeros(4200)
    aot.scale[65, 64](x, out, 3, n=4099)
    assert np.array_equal(out.numpy(), np.where(np.arange(4200) < 4099, data * 3, 0))
    aot["scale"].launch_unchecked(client, 65, 64, x, out)
    assert np.array_equal(out.numpy()[:4099], data[:4099] * 2)
    halves = data[:100].astype("f2")
    pickle.loads(pickle.dumps(aot.scale)).launch(client, 2, 64, halves, halves, by=0.5)
    assert np.array_equal(halves, data[:100] / 2)


def test_what_a_rewrite_cannot_take_runs_as_written(client, aot):
    data = np.arange(9000, dtype="f4")
    x, step = client.array(data), 4160 if client.name.startswith(("vulkan", "wgpu")) else 4099
    aot.scale[65, 64](x, x)
    aot.scale[(13, 5), 64](x[:4099], x[step:], 1)
    data[:4099] *= 2
    data[step : step + 4099] = data[:4099]
    assert np.array_equal(x.numpy(), data)


@pytest.mark.only("cpu")
def test_a_launch_gets_the_rewritten_module_where_it_may(client, aot):
    modules = aot.matmul._instances._dispatcher.modules
    c, a, b = client.zeros((64, 64)), client.zeros((64, 64), "f2"), client.zeros((64, 72), "f2")

    def chosen(right):
        match = Match(
            client, aot.matmul._launcher([c.partition((64, 64))]), [c, (64, 64), a, right], 0
        )
        return "rewritten" in match.best("matmul", modules).path.name

    views = [b[:, :64].T, b[:, :64], b[:, 1:65].T, b[:, :63].T, b[::-1, :64].T]
    assert list(map(chosen, views)) == [True, False, False, False, False]


def test_faults_and_output_name_the_source(client, aot, capsys):
    t, unused = client.array(np.arange(6, dtype="i4").reshape(3, 2)).T, client.zeros(0, "u1")
    aot.größe[1, 64](unused, t, -2)
    client.sync()
    assert capsys.readouterr().out == " -1 of 3\n"
    aot.größe[1, 64](unused, t, 0)
    with pytest.raises(ZeroDivisionError, match="in kernel größe"):
        client.sync()
    with pytest.raises(IndexError, match=r"index 4098 .* length 4098") as caught:
        aot.scale.launch(client, 65, 64, np.ones(4098, "f4"), np.ones(4099, "f4"))
    assert re.search(r"(?s)kernels.py:\d+, in scale\n.*return x\[i\] \* by", str(caught.value))


def test_structs_are_anything_with_their_fields(client, aot):
    bodies = np.zeros(5, np.dtype([("place", "f4", 2), ("mass", "f4")], align=True))
    bodies["mass"], forces, total = np.arange(5), np.zeros((5, 2), "f4"), np.zeros(1)
    launcher = aot.weigh.configure(1, 64, client=client)
    launcher(SimpleNamespace(bodies=bodies, pull=(1, -2)), forces, total)
    assert np.array_equal(forces, np.outer(range(5), (1, -2))) and total[0] == 10
    with pytest.raises(TypeError, match="must have the attribute `pull`"):
        launcher(SimpleNamespace(bodies=bodies), forces, total)
    with pytest.raises(ValueError, match="holds vectors of 2"):
        launcher(SimpleNamespace(bodies=bodies, pull=(1, 2)), np.zeros(5, "f4"), total)


@pytest.mark.parametrize("shape", [(128, 192, 64), (65, 37, 3)])
def test_a_tile_kernel(client, aot, shape):
    m, k, n = shape
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, size).astype("f2") for size in ((m, k), (k, n)))
    c = client.zeros((m, n))
    for right in (client.array(b.T).T, client.array(b)):  # only the first was foreseen
        aot.matmul(c.copy_from(0).partition((64, 64)), client.array(a), right)
        assert np.array_equal(c.numpy(), a.astype("f8") @ b)
    with pytest.raises(ValueError, match=r"not exported for c.shape=\[8, 8\]"):
        aot.matmul(c.partition((8, 8)), client.array(a), client.array(b))


@pytest.mark.parametrize(
    ("launch", "kind", "message"),
    [
        (lambda k, x: k[1, 64](x, x, n=7), ValueError, "not exported for n=7, but for"),
        (lambda k, x: k[1, 64](x, np.zeros(4, "f8")), TypeError, "`out` with items of f64"),
        (lambda k, x: k[1, 64](x), TypeError, "missing 1 required"),
        (lambda k, x: k[1, 64](x, x, "2"), TypeError, "`by` of scale must be a number"),
        (lambda k, x: k[1, 32](x, x), ValueError, "export it with --cube-dim 32"),
        (lambda k, x: k[1, 64](x[::2], x), ValueError, "`x` must be contiguous"),
        (lambda k, x: k[2**25, 64](x, x), ValueError, "over its limit of 1073741824 units"),
        (lambda k, x: k[1, 64](x, np.frombuffer(bytes(8), "f4")), ValueError, "read-only"),
    ],
)
def test_a_launch_that_was_not_exported_is_refused(client, aot, launch, kind, message):
    with pytest.raises(kind, match=message) as caught:
        launch(aot.scale, client.zeros(8))
    assert isinstance(caught.value, LaunchError)


def test_forall_needs_no_option_of_the_export(client, aot):
    x, out = client.ones(4200), client.zeros(4200)
    aot.scale.forall(70)(x, out, 3)
    assert out.tolist() == [3] * 70 + [0] * 4130


@pytest.mark.only("wgpu")
def test_what_wgpu_cannot_do_with_an_export(client, aot):
    x = client.zeros(4200)
    with pytest.raises(ValueError, match="pass a copy"):
        aot.scale[1, 64](x[1:], x)
    with pytest.raises(ValueError, match="over the device's limit"):
        aot.scale[70_000, 64](x, x)


def test_names_and_devices_that_it_lacks(aot):
    assert not hasattr(aot, "other") and "scale" in aot
    with pytest.raises(KeyError, match="it has: größe, matmul"):
        aot["other"]
    with pytest.raises(LaunchError, match="explain the kernel in its source"):
        aot.scale.explain(1, 64)
    with pytest.raises(FeatureNotSupported, match="interprets a kernel's source"):
        aot.scale.launch("debug", 1, 64, np.zeros(1, "f4"), np.zeros(1, "f4"))


def test_an_export_of_version_1_always_opens(client, capsys):
    scale = cubepy.load(HERE / "version1").scale
    if client.name.startswith("cpu") and this_platform() != "linux x86_64":
        pytest.skip("its CPU code is for Linux on x86-64")
    x = np.arange(6, dtype="f4").reshape(3, 2)
    scale.forall(3, client=client)(x, 1.5)
    assert x.tolist() == [[0, 1.5], [2, 4.5], [4, 7.5]] and capsys.readouterr().out == "by 1.5\n"
    with pytest.raises(IndexError, match="index 3"):
        scale.forall(4, client=client)(x, 1)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(HERE / "version1", tmp_path / "my kernels"))


def edit(path, resealed=False, **changes):
    manifest = json.loads(path.read_text()) | changes
    if resealed:
        code = path.with_suffix(SUFFIXES[manifest["target"]])
        manifest["checksum"] = checksum(manifest, code.read_bytes())
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: edit(d / "scale.json", format_version=2), "format version 2, but this cubepy"),
        (lambda d: edit(d / "scale.json", format_version=0), "version 1: export it again"),
        (lambda d: edit(d / "scale.json", cube_dim=[1, 1, 1]), "checksum is wrong"),
        (lambda d: edit(d / "scale.json", target=None), "is damaged"),
        (lambda d: edit(d / "scale.json", True, cost="1; import os"), "is damaged"),
        (lambda d: (d / "scale.json").write_text('{"format_v'), "not JSON"),
        (lambda d: (d / "scale.spv").write_bytes(struct.pack("I", 0x07230203)), "checksum"),
        (lambda d: (d / "scale.spv").unlink(), "cannot read .*scale.spv"),
        (lambda d: [path.unlink() for path in d.iterdir()], "holds no manifest"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(FormatError, match=message):
        cubepy.load(copy)


def test_other_files_and_other_line_ends_do_no_harm(copy):
    for name in ("settings.json", "._scale.json", "._scale.spv"):
        (copy / name).write_text("[1,")
    for path in [*copy.glob("*.json"), *copy.glob("*.ptx")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(cubepy.load(copy).scale.manifests) == 3


def test_a_device_that_lacks_what_a_module_needs_refuses_it(client, copy):
    edit(copy / "scale.json", True, features=["clusters"])
    edit(copy / "scale.sm_75.json", True, arch="sm_121a")
    edit(copy / "scale.x86-64-v2.json", True, features=["sse99"])
    with pytest.raises(FeatureNotSupported, match=r"clusters|sm_121a|sse99|code is for"):
        cubepy.load(copy).scale.forall(1, client=client)(np.zeros((1, 2), "f4"), 1)
