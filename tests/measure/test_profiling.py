import itertools
import json
import re
import runpy
import sys
import threading

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Tensor, cube, f32, tile
from cubepy.measure import profiling
from tests.runtime.kernels import add, add_to
from tests.tools import python, run_tool


def rows(profile):
    return {row.name: row for row in profile.kernels}


def test_the_table_counts_calls_bytes_and_compilations(client):
    @tile.kernel
    def twice(z: tile.Partition[f32], x: Tensor[f32], unused: Tensor[f32]):
        z.store(2 * tile.load_like(x, z))

    counts, x, z = client.zeros(100, np.int32), client.ones(256), client.zeros(256)
    add_to[1, 100](counts, 1)  # compiled, and not counted
    with cubepy.profile() as profile:
        for _ in range(3):
            add_to[1, 100](counts, 1)
        add_to[0, 100](counts, 1)
        twice(z.partition(64), x, x)
        add[1, 256](z, x, x)
    add_to[1, 100](counts, 1)
    found = rows(profile)
    assert {name: (row.calls, row.bytes) for name, row in found.items()} == {
        "add_to": (3, 3 * 2 * 400),
        "twice": (1, 2 * 1024),
        "add": (1, 2 * 1024),
    }
    assert found["add_to"].compile_seconds == 0 < found["twice"].compile_seconds
    assert all(row.seconds > 0 and row.device == client.name for row in found.values())
    assert found["add"].gb_per_second == pytest.approx(2048 / found["add"].seconds / 1e9)
    assert re.search(rf"\nadd_to +{client.name} +3 ", str(profile))
    assert counts.numpy().tolist() == [5] * 100 and z.numpy().tolist() == [2] * 256


def test_the_trace_has_a_track_for_each_stream(client, tmp_path, monkeypatch):
    @cube(launch=True)
    def größe(x: Array[f32]):
        x[ABSOLUTE_POS] += 1

    monkeypatch.setattr(profiling, "_MOST_PENDING", 2)
    x, stream = client.zeros(8), client.stream()
    with cubepy.profile() as profile:
        for _ in range(5):
            größe[1, 8](x)
        größe.configure(2, 4, stream=stream)(x)
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    launches = [e for e in events if e.get("cat") == "kernel"]
    assert [(e["name"], tracks[e["tid"]]) for e in launches] == [
        *[("größe", "default stream")] * 5,
        ("größe", "stream 1"),
    ]
    assert launches[-1]["args"]["count"] == [2, 1, 1]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(launches[:5]))
    compiled = next(e for e in events if e["name"] == "compile größe")
    assert compiled["ts"] + compiled["dur"] / 2 < launches[0]["ts"]


def test_graphs_threads_host_arrays_and_nesting(client):
    x, host = client.zeros(4, np.int32), np.zeros(4, np.int32)
    with cubepy.profile() as outer:
        with client.graph() as graph:
            add_to[1, 4](x, 1)
        with cubepy.profile() as inner:
            graph.replay()
            graph.replay()
        thread = threading.Thread(target=add_to.launch, args=(client, 1, 4, host, 7))
        thread.start()
        thread.join()
    assert {name: row.calls for name, row in rows(inner).items()} == {"(graph)": 2}
    assert (rows(outer)["(graph)"].calls, rows(outer)["add_to"].calls) == (2, 1)
    assert (x.numpy().tolist(), host.tolist()) == ([2] * 4, [7] * 4)


def test_a_fault_is_raised_as_ever_and_ends_the_profile(client):
    x = client.zeros(4, np.int32)
    with pytest.raises(IndexError), cubepy.profile() as profile:
        add_to[1, 5](x, 1)
        client.sync()
    add_to[1, 4](x, 1)
    assert rows(profile)["add_to"].calls == 1


@pytest.mark.only("cpu", "cuda")
def test_a_launch_does_the_same_after_a_profile_as_before(client):
    x, launcher = client.zeros(4, np.int32), add_to[1, 4]

    def calls():
        launcher(x, 1)
        seen = []
        sys.setprofile(lambda frame, event, _: seen.append((event, frame.f_code.co_name)))
        launcher(x, 1)
        sys.setprofile(None)
        return seen

    before = calls()
    with cubepy.profile():
        during = calls()
    assert calls() == before != during
    assert not any("watch" in name for _, name in before)


def test_run_with_profile_reports_even_when_the_script_fails(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, cubepy\nfrom tests.runtime.kernels import add_to\n"
        "add_to[1, 4](cubepy.client().zeros(4, 'i4'), 1)\nos.chdir('..')\nraise SystemExit(3)\n"
    )
    done = python("-m", "cubepy", "run", "--profile", "--device", "cpu", "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "")
    assert re.search(r"GB/s +compile time\nadd_to +cpu:0 +1 ", done.stderr)
    assert '"add_to"' in (tmp_path / "job.trace.json").read_text()


@pytest.mark.parametrize(
    ("folder", "shown"),
    [("cubepy_entry files", "cubepy_entry files"), ('ö"\\\n', "%C3%B6%22%5C%0A")],
)
def test_machine_code_names_the_python_lines(tmp_path, folder, shown):
    (root := tmp_path / folder).mkdir()
    (root / "helper.py").write_text(
        "from cubepy import cube\n@cube\ndef cubed(v):\n    return v * v * v\n"
    )
    (root / "main.py").write_text(
        "from cubepy import ABSOLUTE_POS, Array, cube, f32\n"
        "@cube(launch_unchecked=True)\n"
        "def kernel(x: Array[f32], out: Array[f32]):\n"
        "    v = x[ABSOLUTE_POS]\n"
        "    w = cubed(v)\n"
        "    out[ABSOLUTE_POS] = w\n"
    )
    kernel = runpy.run_path(root / "main.py", runpy.run_path(root / "helper.py"))["kernel"]
    ptx = kernel.compile("ptx", arch="sm_90").binary
    run_tool("ptxas", "-arch=sm_90", "-lineinfo", "-o", cubin := tmp_path / "k.cubin", data=ptx)
    place, found = None, set()
    for line in run_tool("nvdisasm", "-g", "-c", data=cubin.read_bytes()).decode().splitlines():
        if named := re.search(r'//## File "(.*)", line (\d+)', line):
            place = f"{named[1]}:{named[2]}".removeprefix(f"{tmp_path}/{shown}/")
        found |= {(name, place) for name in re.findall(r"\b(LDG|FMUL|STG)\b", line)}
    assert found == {("LDG", "main.py:4"), ("FMUL", "helper.py:4"), ("STG", "main.py:6")}
