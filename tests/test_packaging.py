"""What a user installs: it must be whole, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

import cubepy
from tests.tools import ROOT, has_cuda, python


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The sdist, unpacked. The wheel is built from it, as pip would."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    with tarfile.open(*folder.glob("*.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"cubepy-{cubepy.__version__}"


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", source.parent, cwd=source)
    (found,) = source.parent.glob("*-py3-none-any.whl")
    return found


def test_the_wheel_has_the_whole_package_and_nothing_else(wheel):
    files = [path for path in (ROOT / "cubepy").rglob("*") if path.is_file()]
    wanted = {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert "cubepy/py.typed" in wanted


def try_out(interpreter, command, folder, **environment):
    shutil.copytree(ROOT / "probes", folder := folder / "a user's földer")
    environment["CUBEPY_CACHE_DIR"] = str(folder / "cache")
    where = run(interpreter, "-c", "import cubepy; print(cubepy)", cwd=folder, **environment)
    assert folder.parent.name in where
    assert cubepy.__version__ in run(*command, "--version", cwd=folder, **environment)
    assert "expect" in run(*command, "run", "matvec.py", cwd=folder, **environment)
    dump = run(*command, "dump-spirv", "elementwise.py", "-Dn=8", cwd=folder, **environment)
    assert "OpFMul" in dump
    return folder


def test_the_wheel_runs_outside_the_checkout(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    try_out(sys.executable, [sys.executable, "-m", "cubepy"], tmp_path, PYTHONPATH=str(site))


@pytest.mark.large
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_pip_installs_it_into_a_clean_environment(origin, wheel, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    tools = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    wanted = wheel if origin == "wheel" else f"git+{ROOT.as_uri()}"
    run(tools / "python", "-m", "pip", "install", "--quiet", wanted, cwd=tmp_path)
    folder = try_out(tools / "python", [tools / "cubepy"], tmp_path)
    for probe in ("elementwise", "matvec", "async_add", "transaction", "foreign_host"):
        run(tools / "python", f"{probe}.py", cwd=folder)


def test_devices_says_how_to_get_what_is_missing():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "CUBEPY_DEVICE": ""}
    hidden |= dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], os.devnull)
    found = json.loads(python("-m", "cubepy", "devices", "--json", **hidden).stdout)
    found = {device["name"]: device for device in found}
    cure = "CUDA_VISIBLE_DEVICES" if has_cuda() else "NVIDIA"
    assert cure in found["cuda"]["problem"]
    if sys.platform == "linux":
        assert "apt install libvulkan1" in found["wgpu"]["problem"]
        assert found["cpu:0"]["default"]


def test_it_runs_with_no_gpu_packages_no_fork_and_an_ascii_locale(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.modules['wgpu'] = sys.modules['cuda'] = None\n"
        "for name in 'sched_getaffinity sysconf geteuid getuid pread fork'.split():\n"
        "    vars(os).pop(name, None)\n"
    )
    (tmp_path / "kernel.py").write_text(
        "import numpy, cubepy\n"
        "@cubepy.cube(launch=True)\n"
        "def größe(x: cubepy.Array[cubepy.f32]):\n"
        "    x[cubepy.ABSOLUTE_POS] += 1  # λ\n"
        "größe.forall(1 << 21)(x := numpy.zeros(1 << 21, 'f4'))\n"
        "print(int(x.sum()), cubepy.client().name)\n",
        "utf-8",
    )
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "CUBEPY_DEVICE": ""}
    plain["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(tmp_path)])
    strict = ["-X", "warn_default_encoding", "-W", "error::EncodingWarning"]
    printed = run(sys.executable, *strict, "kernel.py", cwd=tmp_path, **plain)
    assert printed.split() == [str(1 << 21), "cpu:0"]
    for dump in ("dump-ir", "dump-ptx", "dump-spirv"):
        assert run(
            sys.executable, *strict, "-m", "cubepy", dump, "kernel.py", cwd=tmp_path, **plain
        )
