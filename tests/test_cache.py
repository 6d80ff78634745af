import concurrent.futures
import os
import shutil
import signal
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import cubepy
from cubepy import Array, Comptime, cache, cube, f32, i32, struct, u8
from cubepy.compiler import driver, pipeline
from tests.tools import ROOT, floats, ints, python, run

PROGRAM = """
import sys
import numpy as np
import lib
from cubepy import Array, Comptime, cube, i32

GAIN = int(sys.argv[1])

@cube(launch=True)
def kernel(out: Array[i32], n: Comptime[int]):
    g = lib.f
    out[0] = g(9) * GAIN + n

def launch(n):
    kernel[1, 1](out := np.zeros(1, np.int32), n)
    return int(out[0])

if __name__ == "__main__":
    print(launch(0), "compiled" if "cubepy.compiler.pipeline" in sys.modules else "cached")
"""
LIBRARY = "from cubepy import cube\n@cube\ndef f(v):\n    return v * 2\n"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUBEPY_CACHE", raising=False)
    monkeypatch.delenv("CUBEPY_CACHE_LIMIT", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "lib.py").write_text(LIBRARY)

    def start(gain=1, code="", device="cpu", **environment):
        script = (
            ["-c", "from program import *\n" + textwrap.dedent(code)] if code else ["program.py"]
        )
        environment |= {"CUBEPY_DEVICE": device, "PYTHONDONTWRITEBYTECODE": "1"}
        done = python(*script, gain, cwd=tmp_path, **environment)
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        return done.stdout.strip()

    return start


@pytest.fixture
def builds(monkeypatch, client):
    """The kernels that went through the passes for the client, and so did not come from disk."""
    names, build = [], pipeline.Passes.build

    def counting(passes, choice, notes):
        names.extend([passes.function.name] * (passes.target is client._target))
        return build(passes, choice, notes)

    monkeypatch.setattr(pipeline.Passes, "build", counting)
    return names


def test_a_new_process_uses_the_cache_until_a_global_or_helper_changes(program, tmp_path):
    assert [program(), program(), program(5)] == ["18 compiled", "18 cached", "90 compiled"]
    (tmp_path / "lib.py").write_text(LIBRARY.replace("v * 2", "v - 2"))
    assert program() == "7 compiled"


@pytest.mark.only("cuda", "vulkan", "wgpu")
def test_a_warm_gpu_client_loads_no_compiler(client, program):
    code = """
    slow = ("llvmlite", "cubepy.compiler.pipeline", "cubepy.stdlib", "ml_dtypes")
    print(launch(0), [name for name in slow if name in sys.modules])
    """
    assert "cubepy.compiler.pipeline" in program(code=code, device=client.name)
    assert program(code=code, device=client.name) == "18 []"


def test_the_library_imports_ml_dtypes_only_for_its_types(program):
    code = """
    from cubepy import kernels
    print(kernels.sum(np.ones(3, np.float32)).numpy(), "ml_dtypes" in sys.modules)
    """
    assert program(code=code) == "3.0 False"


def test_a_change_to_cubepy_itself_is_a_miss(program, tmp_path):
    shutil.copytree(ROOT / "cubepy", tmp_path / "cubepy")  # the script's folder comes first
    assert program() == "18 compiled"
    with open(tmp_path / "cubepy/transforms/fuse.py", "a") as file:
        file.write("# changed\n")
    assert program() == "18 compiled"


def test_code_from_a_file_that_changed_after_the_digest_is_not_kept(program, tmp_path, directory):
    shutil.copytree(ROOT / "cubepy", tmp_path / "cubepy")
    code = """
    import os, cubepy.cache
    assert cubepy.cache._is_on() and "cubepy.transforms.fuse" not in sys.modules
    os.utime("cubepy/transforms/fuse.py")
    launch(0)
    """
    program(code=code)
    assert not [*directory.glob("*.entry")]


@pytest.mark.without("debug")
def test_a_cached_kernel_still_prints_faults_and_explains(client, builds, capsys):
    def kernel(x: Array[f32], n: int):
        print(f"größe {x[0]:.1f} {n}")
        x[n] = 2.0

    outcomes = []
    for launched in (cube(launch=True)(kernel), cube(launch=True)(kernel)):
        assert run(client, launched, floats(1.5, 0), 1)[0].tolist() == [1.5, 2]
        with pytest.raises(
            IndexError, match=r"(?s)index 7 .*test_cache.py.*x\[n\] = 2.0"
        ) as caught:
            run(client, launched, floats(1.5, 0), 7)
        outcomes.append((str(caught.value), str(launched.explain(1, 1, client.zeros(2), 1))))
        assert capsys.readouterr().out == "größe 1.5 1\ngröße 1.5 7\n"
    assert outcomes[0] == outcomes[1]
    before = len(builds)
    run(client, cube(launch=True)(kernel), floats(1.5, 0), 1)
    assert before and len(builds) == before


@pytest.mark.only("cpu")
def test_kernels_whose_printed_ir_is_alike_are_told_apart(client):
    @cube(launch=True)
    def sign(out: Array[f32], value: Comptime[float]):
        out[0] = value

    signs = [np.signbit(run(client, sign, floats(0), v)[0][0]) for v in (np.nan, -np.nan)]
    assert signs == [False, True]

    def with_layout(middle):
        @struct
        class Item:
            first: u8
            second: middle

        @cube(launch=True)
        def kernel(items: Array[Item], out: Array[i32]):
            out[0] = items[1].first

        items = np.zeros(2, np.dtype([("first", "u1"), ("second", middle)], align=True))
        items["first"] = 3, 4
        return run(client, kernel, items, ints(0))[1][0]

    assert [with_layout(u8), with_layout(i32)] == [4, 4]


@pytest.mark.only("cpu")
def test_a_fault_names_the_line_of_its_own_kernel(client):
    def first():
        def kernel(x: Array[i32]):
            x[9] = 1

        return kernel

    def second():
        def kernel(x: Array[i32]):
            x[9] = 1

        return kernel

    for function in (first(), second()):
        with pytest.raises(IndexError, match=f":{function.__code__.co_firstlineno + 1},"):
            run(client, cube(launch=True)(function), ints(0))


@pytest.mark.only("cpu")
def test_options_and_facts_are_in_the_key(client, builds):
    def kernel(x: Array[f32]):
        x[0] += 1

    x = client.zeros(8)
    for _ in range(2):
        for option in ("optimize", "reassociate", "fast_math"):
            cube(launch=True, **{option: option != "optimize"})(kernel)[1, 1](x)
        plain = cube(launch_unchecked=True)(kernel)
        plain[1, 1](x)
        plain[1, 1](x[1:])
        plain.launch_unchecked(client, 1, 1, x)
    assert x.numpy()[:2].tolist() == [10, 2] and builds == ["kernel"] * 6


def test_threads_and_processes_share_a_cold_cache(program):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    print(*ThreadPoolExecutor(8).map(launch, range(8)))
    """
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: program(code=code), range(4)))
    assert outputs == ["18 19 20 21 22 23 24 25"] * 4
    assert program() == "18 cached"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_compilation_can_compile():
    started = threading.Event()

    def compile_slowly():
        with driver._compiling():
            started.set()
            time.sleep(0.2)

    (thread := threading.Thread(target=compile_slowly)).start()
    started.wait()
    if (child := os.fork()) == 0:
        os._exit(0 if driver._lock.acquire(timeout=5) else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_kill_in_mid_write_leaves_no_entry_and_is_cleaned_up(program, directory, monkeypatch):
    code = """
    import os, signal
    def die(partial, _):
        os.truncate(partial, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace = die
    launch(0)
    """
    program(code=code)
    (partial,) = directory.glob("*.partial")
    assert cache.info().entries == 0 and program() == "18 compiled"
    os.utime(partial, (0, 0))
    monkeypatch.setenv("CUBEPY_CACHE_LIMIT", "1K")
    cache._put("key", b"data")
    assert not partial.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!", lambda b: bytes(len(b))]
    + [lambda b: b.replace(b"cache 1", b"cache 2")],
)
def test_a_corrupt_entry_is_made_again(directory, damage):
    cache._put("key", b"data")
    (entry,) = directory.glob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache._cached("key", lambda: b"new") == b"new"
    assert cache._get("key") == b"new"


def test_an_entry_under_another_name_is_ignored(directory):
    cache._put("key", b"data")
    (entry,) = directory.glob("*.entry")
    entry.rename(directory / f"{cache._name('other')}.entry")
    assert cache._get("other") is None


def test_a_directory_that_cannot_be_written(directory, monkeypatch, tmp_path):
    def refuse(*args, **kwargs):
        raise PermissionError

    cache._put("key", b"data")
    directory.chmod(0o500)
    with monkeypatch.context() as patch:  # permissions do not bind root
        patch.setattr(os, "replace", refuse)
        patch.setattr(os, "utime", refuse)
        assert [cache._cached(key, lambda: b"new") for key in ("key", "other")] == [b"data", b"new"]
    assert cache.info().entries == 1 and not list(directory.glob("*.partial"))
    directory.chmod(0o700)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache._cached("key", lambda: b"new") == b"new" and cache.info().entries == 0
    cache.clear()


def test_the_size_limit_drops_what_was_used_least_recently(monkeypatch, directory):
    monkeypatch.setenv("CUBEPY_CACHE_LIMIT", "20K")
    for n in range(40):
        cache._put(str(n), bytes(1500))
        os.utime(directory / f"{cache._name(str(n))}.entry", (n, n))
        assert cache._get("0") and cache.info().bytes <= 20 << 10
    assert cache._get("39") and not cache._get("1") and cache.info().entries >= 8
    cache._put("huge", bytes(30_000))
    assert cache._get("0") and not cache._get("huge")


def test_info_and_clear_leave_other_files_alone(directory):
    cache._put("key", b"data")
    (directory / "notes.entry").write_text("mine")
    found = cache.info()
    assert (found.directory, found.entries, found.limit) == (str(directory), 1, 512 << 20)
    assert found.bytes == next(directory.glob("?" * 64 + ".entry")).stat().st_size
    cache.clear()
    assert os.listdir(directory) == ["notes.entry"]


def test_settings(directory, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    assert cache._cached("key", lambda: b"data") == b"data" and not directory.exists()
    monkeypatch.delenv("CUBEPY_CACHE")
    monkeypatch.setenv("CUBEPY_CACHE_LIMIT", "1.5 GiB")
    assert cache.info().limit == 3 << 29
    monkeypatch.setenv("CUBEPY_CACHE_LIMIT", "plenty")
    with pytest.raises(cubepy.CubeError, match="CUBEPY_CACHE_LIMIT"):
        cache.info()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows is asked for the folder")
def test_the_default_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("CUBEPY_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.info().directory == str(tmp_path / "cubepy")
    monkeypatch.setenv("HOME", str(tmp_path))
    usual = tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "cubepy"
    for unusable in ("", "relative"):
        monkeypatch.setenv("XDG_CACHE_HOME", unusable)
        assert cache.info().directory == str(usual)
