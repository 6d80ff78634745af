import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

from cubepy import __version__, load
from tests.tools import ROOT, assemble_ptx, python, run_tool, validate_spirv

SCALE = """\
from cubepy import ABSOLUTE_POS, Array, Comptime, F, Tensor, cube

@cube(launch=True)
def scale(x: Array[F], by: F, n: Comptime[int]):
    if ABSOLUTE_POS < n:
        x[ABSOLUTE_POS] *= by
"""


def cubepy(*args, **options):
    return python("-m", "cubepy", *args, **options)


def ok(*args, **options):
    done = cubepy(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def scale(tmp_path):
    (path := tmp_path / "scale.py").write_text(SCALE)
    return path


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spv")
    for probe in ("elementwise", "matvec"):
        ok("dump-spirv", f"probes/{probe}.py", "-o", folder, CUBEPY_DEVICE="cpu")
    return folder


@pytest.mark.parametrize("name", ["dsl_mul", "dsl_matvec", "dsl_matvec-2"])
def test_a_probe_has_three_storage_buffers_and_nothing_else(dumped, name):
    validate_spirv(binary := (dumped / f"{name}.spv").read_bytes())
    text = run_tool("spirv-dis", data=binary).decode()
    assert re.findall(r"Binding (\d+)", text) == ["0", "1", "2"]
    storage = re.findall(r"OpVariable \S+ (\w+)", text)
    assert [kind for kind in storage if kind not in ("Input", "Function")] == ["StorageBuffer"] * 3
    assert text.count("NonWritable") == 2
    assert not re.search(r"OpType(Int|Float) 64", text)
    manifest = json.loads((dumped / f"{name}.json").read_text())
    assert [binding["access"] for binding in manifest["bindings"]] == ["read", "read", "read_write"]


def test_a_foreign_host_runs_the_dumps(dumped):
    script = "import runpy, sys; sys.modules['cubepy'] = None; sys.argv[:1] = []; "
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    done = python("-c", script, "probes/foreign_host.py", dumped)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": right") == 2


def test_with_no_options_it_dumps_what_the_file_launches():
    done = cubepy("dump-spirv", "probes/matvec.py", CUBEPY_DEVICE="cpu")
    text = done.stdout.encode()
    validate_spirv(run_tool("spirv-as", "--target-env", "vulkan1.1", "-o", "-", data=text))
    assert "left out dsl_matvec-2" in done.stderr
    assert "[probe]" in done.stderr and "[probe]" not in done.stdout


def test_the_text_assembles_to_a_valid_module(scale):
    text = ok("dump-spirv", scale, "-D", "n=100", "-D", "F=f16", "--cube-dim", "8,4")
    assert "LocalSize 8 4 1" in text
    validate_spirv(run_tool("spirv-as", "--target-env", "vulkan1.1", "-o", "-", data=text.encode()))


def test_ptx_takes_pointers_then_scalars_then_the_status(scale, tmp_path):
    ok("dump-ptx", scale, "scale", "-Dn=2**10", "--arch", "sm_90", "-o", tmp_path / "k.ptx")
    assemble_ptx(text := (tmp_path / "k.ptx").read_bytes())
    assert b".entry scale(" in text and b".target sm_90" in text
    manifest = json.loads((tmp_path / "k.json").read_text())
    assert [p["kind"] for p in manifest["parameters"]] == ["array", "scalar", "length", "status"]
    assert manifest["comptime"] == {"n": 1024}


def test_rewrite_shows_wide_accesses(scale):
    arguments = ("dump-ir", scale, "-D", "n=16777216", "--unchecked")
    assert "aligned" not in ok(*arguments)
    assert "aligned" in ok(*arguments, "--rewrite")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (SCALE, (), "-D n=VALUE"),
        (SCALE, ("-D", "n=1", "-D", "m=2"), "-D m"),
        (SCALE, ("-D", "n=1", "-D", "F=i32"), "a float type"),
        (SCALE, ("other", "-D", "n=1"), "its kernels are: scale"),
        (SCALE, ("-D", "n=1", "--cube-dim", "5000"), "over the limit"),
        (SCALE + "        del x[0]\n", ("-D", "n=1"), "kernel.py:7"),
        (SCALE + "1 / 0\n", (), "kernel.py:7"),
        ("def broken(:\n", (), "not valid Python"),
        (None, (), "no such file"),
    ],
)
def test_a_mistake_exits_with_1_and_no_traceback(tmp_path, source, arguments, message):
    if source:
        (tmp_path / "kernel.py").write_text(source)
    done = cubepy("dump-spirv", tmp_path / "kernel.py", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_wrong_usage_exits_with_2(scale):
    assert cubepy("dump-spirv", scale, "-D", "n").returncode == 2


MAIN = """
if __name__ == "__main__":
    import numpy
    scale[2, 64](x := numpy.ones(100, "f4"), 3)
    print(x.sum())
"""
WITH_N = "from {} import N  # größe\n" + SCALE.replace("[int]", "[int] = N") + MAIN
SAVED = {
    "a BOM": ("marked.py", b"\xef\xbb\xbf" + WITH_N.format("sizes").encode()),
    "Latin-1, tabs and CRLF": (
        "größe mal.py",
        ("# coding: latin-1\n" + WITH_N.format("sizes").replace("by", "µ"))
        .replace("    ", "\t")
        .replace("\n", "\r\n")
        .encode("latin-1"),
    ),
    "a package": (
        "größe/inner/scale.py",
        ("import sibling\n" + WITH_N.format("..sizes")).replace("by", "値").encode(),
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(tmp_path, scale, how):
    name, data = SAVED[how]
    (file := (root := tmp_path / "my files") / name).parent.mkdir(parents=True)
    file.write_bytes(data)
    for folder in file.relative_to(root).parents[:-1]:
        (root / folder / "__init__.py").touch()
    (root / name.partition("/")[0] if "/" in name else root).joinpath("sizes.py").write_text(
        "N = 100"
    )
    if "/" in name:
        file.with_name("sibling.py").touch()
        file.with_name("llvmlite.py").write_text("1 / 0")  # a package's module hides no other
    assert ok("run", file, "--device", "cpu") == "300.0\n"
    ok("export", file, "-o", root / "aot", "--no-rewrite")
    assemble_ptx((root / "aot" / "scale.sm_75.ptx").read_bytes())
    for client in ("cpu", "wgpu"):
        load(root / "aot").scale.launch(client, 2, 64, x := np.ones(100, "f4"), 3)
        assert x.sum() == 300
    clean = runpy.run_path(scale)["scale"].compile("spirv", {"n": 100}).text
    assert unnamed(ok("dump-spirv", file)) == unnamed(clean)


def unnamed(spirv):
    return [line for line in spirv.splitlines() if "Name" not in line]


def test_the_version_and_completion(scale):
    assert ok("--version") == f"cubepy, version {__version__}\n"
    script = ok("completion", "bash").replace("$1)", f"{sys.executable} -m cubepy)")
    typed = {"ex": "explain export", f"dump-ptx {scale} s": "scale", "run --device c": "cuda cpu"}
    for line, expected in typed.items():
        script += f"""
            COMP_WORDS=(cubepy {line}); COMP_CWORD={len(line.split())}; COMPREPLY=()
            _cubepy_completion; echo "${{COMPREPLY[*]}}"; echo {expected} >&2"""
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == done.stderr != ""


def test_devices_says_why_one_is_missing():
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], "/nowhere.json")
    found = {
        d["name"]: d for d in json.loads(ok("devices", "--json", CUDA_VISIBLE_DEVICES="", **hidden))
    }
    assert "driver" in found["cuda"]["problem"] and "no adapter" in found["wgpu"]["problem"]
    assert found["cpu:0"]["default"]


@pytest.mark.parametrize("probe", ["elementwise", "matvec"])
def test_a_copy_of_a_probe_runs(client, tmp_path, probe):
    copy = shutil.copy(ROOT / "probes" / f"{probe}.py", tmp_path)
    output = ok("run", copy, "--device", client.name, cwd=tmp_path)
    assert f"on {client.name}" in output and "DIFFERS" not in output
    assert probe != "matvec" or "[probe] dsl_matvec out[0]=64 (expect 64)" in output


def test_a_probe_with_a_wrong_result_exits_with_1(tmp_path):
    source = (ROOT / "probes" / "elementwise.py").read_text()
    (tmp_path / "wrong.py").write_text(source.replace("] * w[", "] + w["))
    assert cubepy("run", tmp_path / "wrong.py", "--device", "cpu").returncode == 1


def test_importing_cubepy_loads_no_back_end():
    done = python("-c", "import cubepy, sys; print(*{name.split('.')[0] for name in sys.modules})")
    assert "cubepy" in done.stdout.split()
    assert not {"llvmlite", "wgpu", "cuda", "click"} & set(done.stdout.split())


def test_explain_names_each_kernel_that_the_file_launches():
    output = ok("explain", "probes/elementwise.py", "--device", "wgpu")
    assert "dsl_mul (dim (64, 1, 1), n=256, F=f32)" in output and "n=100003" in output


def test_the_cache_can_be_seen_and_cleared(tmp_path):
    where = {"CUBEPY_CACHE_DIR": str(tmp_path)}
    ok("run", "probes/elementwise.py", "--device", "cpu", **where)
    assert "entries: 0" not in ok("cache", "info", **where)
    ok("cache", "clear", **where)
    assert "entries: 0" in ok("cache", "info", **where)


def test_a_dump_replaces_no_other_file(scale, tmp_path):
    (own := tmp_path / "scale.json").write_text('{"mine": 1}')
    for output, message in [(tmp_path, "not a manifest"), (tmp_path / "a.ptx", "end it with .spv")]:
        done = cubepy("dump-spirv", scale, "-Dn=1", "-o", output)
        assert done.returncode == 1 and message in done.stderr
    assert own.read_text() == '{"mine": 1}' and not (tmp_path / "scale.spv").exists()
    assert "store" in ok("dump-ir", scale, "-Dn=1", "-o", "-", cwd=tmp_path)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("scale[1, 2](cubepy.client().ones(1), 2, 2)\nexit(0)", "nothing read its results"),
        ("raise ValueError('outer') from KeyError('inner')", "caused by KeyError: 'inner'"),
    ],
)
def test_run_fails_with_its_script(scale, ending, message):
    scale.write_text(f"{SCALE}import cubepy\n{ending}")
    done = cubepy("run", scale, "--device", "cpu")
    assert done.returncode == 1 and done.stderr.count(message) == 1
