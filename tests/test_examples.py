"""Each example checks its own result against NumPy."""

import re
import runpy
import zlib

import pytest

from tests.tools import ROOT, python

# Small, and no multiple of a cube.
SIZES = {
    "fit_velocity": 2,
    "histogram": 5001,
    "mandelbrot": 30,
    "material_points": 50,
    "matmul": 18,
    "nbody": 37,
    "path_tracer": 10,
    "prefix_sum": 1001,
    "reduction": 5001,
    "transformer": 11,
}


def test_every_example_is_run():
    """`generate` has tests of its own, among the library's."""
    assert sorted(path.stem for path in (ROOT / "examples").glob("*.py")) == sorted(
        [*SIZES, "generate", "train_through_kernel"]
    )


@pytest.mark.parametrize("name", SIZES)
def test_an_example_agrees_with_numpy(client, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](client, SIZES[name])


def test_a_model_learns_through_a_kernel():
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples" / "train_through_kernel.py"))["main"](150)


def test_the_picture_is_a_png(tmp_path):
    done = python(ROOT / "examples" / "mandelbrot.py", cwd=tmp_path, CUBEPY_DEVICE="cpu")
    assert done.returncode == 0, done.stderr
    data = (tmp_path / "mandelbrot.png").read_bytes()
    assert data[:16] == b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
    assert (int.from_bytes(data[16:20]), int.from_bytes(data[20:24])) == (800, 600)
    assert len(zlib.decompress(data[41:-16])) == 600 * (1 + 800 * 3)


def test_mypy_passes_the_examples_and_sees_a_kernels_types(tmp_path):
    pytest.importorskip("mypy")
    (mistaken := tmp_path / "mistaken.py").write_text(
        "from cubepy import Array, cube, f32, struct\n"
        "@struct\n"
        "class Body:\n"
        "    mass: f32\n"
        "@cube(launch=True)\n"
        "def kernel(bodies: Array[Body], x: Array[f32]) -> None:\n"
        "    x[0] = bodies[0].weight\n"
        "    x[x[0]] = 1\n"
        "kernel.lanch\n"
        "from cubepy import c64, f8e4m3\n"
        "@cube(launch=True)\n"
        "def turn(z: Array[c64], x: Array[f8e4m3]) -> None:\n"
        "    z[0] = c64(x[0], 1) * z[1].conjugate() + z[2].imag\n"
    )
    done = python("-m", "mypy", "examples", mistaken)  # strictly, with the cache of `make lint`
    errors = re.findall(r"(\w+)\.py:(\d+): error", done.stdout)
    assert errors == [("mistaken", line) for line in "789"], done.stdout + done.stderr
