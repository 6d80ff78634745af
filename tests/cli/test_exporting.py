import json
import subprocess
from fractions import Fraction

import numpy as np
import pytest

import cubepy
from tests.tools import ROOT, python

FILE = """\
import numpy as np
from cubepy import ABSOLUTE_POS, Array, Comptime, autotune, cube, f32, inline_ptx

def make(amount):
    @cube(launch=True)
    def shift(x: Array[f32]):
        x[ABSOLUTE_POS] += amount
    return shift

up, down = make(1), make(-1)

@autotune([{"dim": 8}, {"dim": 5000}])
@cube(launch=True)
def tuned(x: Array[f32]):
    x[ABSOLUTE_POS] *= 2

@cube(launch_unchecked=True)
def fill(x: Array[f32], a: Comptime[int], b: Comptime[int]):
    x[0] = 10 * a + b

@cube(launch=True)
def only_cuda(x: Array[f32]):
    inline_ptx("nanosleep.u32 1;")

if __name__ == "__main__":
    tuned.forall(3)(np.ones(3, "f4"))
"""


@pytest.fixture
def export(tmp_path):
    def export(*options, status=0):
        arguments = ("-m", "cubepy", "export", "file.py", "-o", "aot", "--no-rewrite", *options)
        done = python(*arguments, cwd=tmp_path, CUBEPY_DEVICE="cpu")
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    (tmp_path / "file.py").write_text(FILE)
    return export


def launched(kernel, *args, **kwargs):
    kernel(x := np.ones(3, "f4"), *args, **kwargs)
    return x.tolist()


def test_a_list_of_values_and_an_export_that_replaces_it(export, tmp_path):
    told = export("-Da=1", "-Da=2", "-Db=3", "-Db=4", "--cube-dim", "1", "--checked")
    assert "left out only_cuda for spirv" in told and "fill-4: a=2, b=4" in told
    aot = cubepy.load(tmp_path / "aot")
    fill = aot.fill.configure(1, 1, client="cpu")
    assert [launched(fill, a, b)[0] for a in (1, 2) for b in (3, 4)] == [13, 14, 23, 24]
    with pytest.raises(TypeError, match="several values of `b`"):
        launched(fill, a=1)
    found = [launched(aot[name].configure(3, 1, client="cpu")) for name in ("up", "down")]
    assert found == [[2] * 3, [0] * 3]

    (tmp_path / "aot" / "notes.txt").touch()
    assert "removed" in export("fill", "--spec", "a=5 b=6", "--target", "cpu", "--unchecked")
    aot = cubepy.load(tmp_path / "aot")
    assert [m["comptime"] for m in aot.fill.manifests] == [{"a": 5, "b": 6}]
    assert "up" in aot and (tmp_path / "aot" / "notes.txt").exists()
    with pytest.raises(ValueError, match="it has no checks: use launch_unchecked"):
        launched(aot.fill.configure(1, 64, client="cpu"))
    with pytest.raises(cubepy.FeatureNotSupported, match="export it with --target spirv"):
        launched(aot.fill.configure(1, 64, client="wgpu"))


def test_what_the_file_launches_is_the_tuned_winner(export, tmp_path):
    export("tuned", "--launched", "--target", "spirv")
    manifest = json.loads((tmp_path / "aot" / "tuned.json").read_text())
    assert (manifest["cube_dim"], manifest["forall"]) == ([8, 1, 1], True)
    assert len([*(tmp_path / "aot").iterdir()]) == 2
    tuned = cubepy.load(tmp_path / "aot").tuned
    assert launched(tuned.forall(2, client="wgpu")) == [2, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("only_cuda", "--target", "spirv"), "inline_ptx"),
        (("fill", "-Da=1"), "-D b=VALUE"),
        (("up", "--arch", "pentium"), "unknown CPU"),
        (("up", "--arch", "sm_90", "--target", "cpu"), "--target leaves out"),
    ],
)
def test_a_mistake_writes_nothing(export, tmp_path, options, message):
    assert message in export(*options, status=1)
    assert not (tmp_path / "aot").exists()


def test_a_c_program_dispatches_the_matvec_through_vulkan(tmp_path):
    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    flags = ("-std=c99", "-Wall", "-Wextra", "-Werror")
    built = run("cc", *flags, ROOT / "examples" / "vulkan_matvec.c", "-o", "host", "-lvulkan")
    assert built.returncode == 0, built.stderr
    source = (ROOT / "probes" / "matvec.py").read_text()
    for name, text, status in (("right", source, 0), ("wrong", source.replace("+=", "-="), 1)):
        (tmp_path / f"{name}.py").write_text(text)
        options = ("-o", name, "-Drows=1000", "-Dk=77", "--target", "spirv", "--no-rewrite")
        python("-m", "cubepy", "export", f"{name}.py", *options, cwd=tmp_path)
        done = run("./host", f"{name}/dsl_matvec.spv", f"{name}/dsl_matvec.json")
        assert (done.returncode, "matvec 1000x77 on" in done.stdout) == (status, True), done.stderr


OPTIONAL = """\
from fractions import Fraction
import numpy as np
from cubepy import Array, Comptime, Vector, cube, f32

@cube(launch=True)
def mix(x: Array[f32], bias: Array[f32] | None = None, v: Vector[f32, 2] = (1.0, 2.0)):
    x[0] = v.x + v.y + (0 if bias is None else bias[0])

@cube(launch=True)
def put(x: Array[f32], c: Comptime = Fraction(1, 2), f: Comptime = lambda v: 4 * v):
    x[0] = f(float(c))

if __name__ == "__main__":
    x = np.ones(3, "f4")
    mix[1, 1](x), mix[1, 1](x, x), put[1, 1](x)
"""


def test_optional_arguments_defaults_and_values_that_have_no_name(export, tmp_path):
    (tmp_path / "file.py").write_text(OPTIONAL)
    export("--launched", "--target", "cpu")
    aot = cubepy.load(tmp_path / "aot")
    mix, put = (aot[name].configure(1, 1, client="cpu") for name in ("mix", "put"))
    assert launched(mix)[0] == 3 and launched(mix, None, (3, 4))[0] == 7
    assert launched(mix, np.full(1, 10, "f4"))[0] == 13
    assert launched(put)[0] == launched(put, Fraction(1, 2), "<lambda>")[0] == 2
    with pytest.raises(ValueError, match=r"not exported for c=.Fraction\(1, 3\)"):
        launched(put, Fraction(1, 3))
    with pytest.raises(ValueError, match="cannot tell whether"):
        launched(put, f=lambda v: v)


LONG_LOOP = """\
from cubepy import Array, cube, i32

@cube(launch_unchecked=True)
def count(x: Array[i32], trips: i32):
    for n in range(trips):
        x[0] += x[1]
"""


@pytest.mark.only("wgpu")
@pytest.mark.filterwarnings("error")
def test_a_loop_that_the_driver_ends_early_is_a_fault(export, tmp_path, client):
    (tmp_path / "file.py").write_text(LONG_LOOP)
    export("--target", "spirv", "--cube-dim", "1")
    count = cubepy.load(tmp_path / "aot").count
    assert len({len(m["bindings"]) - m["checked"] for m in count.manifests}) == 1
    for launch in (count.launch, count.launch_unchecked):
        launch(client, 1, 1, x := np.int32([0, 1]), 1000)
        assert x[0] == 1000
        if client._target.loop_limit:
            with pytest.raises(cubepy.DeviceError, match="the driver ends loops"):
                launch(client, 1, 1, x, 100_000)
