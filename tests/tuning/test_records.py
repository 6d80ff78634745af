"""A kernel that is decorated afresh knows only what is stored, as in a new process."""

import functools
import itertools
import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import cubepy
from cubepy import FormatError
from cubepy.tuning import identity, records
from tests.file_failures import FAILURES, fail_at
from tests.tools import ROOT, python

SOURCE = """\
from cubepy import ABSOLUTE_POS, Array, autotune, cube, f32

GAIN = 2

@cube
def scaled(v):
    return v * GAIN

@autotune([{"dim": 32}, {"dim": 64}], key="x")
@cube(launch=True)
def scale(x: Array[f32]):
    x[ABSOLUTE_POS] = scaled(x[ABSOLUTE_POS])
"""
STORED = Path(__file__).with_name("version1.jsonl")


@pytest.fixture
def launch(tmp_path):
    def launch(source=SOURCE, size=3, client="cpu", name="kernel.py"):
        (tmp_path / name).write_text(source)
        kernel = runpy.run_path(tmp_path / name)["scale"]
        kernel.forall(size, client=client)(x := np.ones(size, "f4"))
        assert x[0] > 1
        return kernel.tunings[0]

    return launch


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path / "cache"))


def test_a_winner_is_read_back_on_its_own_device_only(client, launch, file, searches):
    other = "debug" if client.name.startswith("cpu") else "cpu"
    assert launch(client=client) == launch(client=client) and len(searches) == 1
    launch(client=other)
    launch(client=client)
    header, *lines = map(json.loads, file.read_text().splitlines())
    assert header == {"format": "cubepy tuning", "format_version": 1}
    assert len(searches) == len({record["device"] for record in lines}) == 2


def test_with_no_file_the_cache_keeps_it(launch, searches):
    assert launch() == launch() and len(searches) == 1
    cubepy.cache.clear()
    launch()
    assert len(searches) == 2


@pytest.mark.parametrize(
    ("old", "new", "tunes_again"),
    [
        ("x[ABSOLUTE_POS])", "x[ABSOLUTE_POS]) + 1", True),
        ("v * GAIN", "v + GAIN", True),
        ("GAIN = 2", "GAIN = 3", True),
        ("launch=True", "launch=True, fast_math=True", True),
        ("64}]", '64}, {"dim": 128}]', True),
        ('{"dim": 32}, {"dim": 64}', '{"dim": 64}, {"dim": 32}', False),
        ("    return v * GAIN", '    """Scales."""\n\n    return v*GAIN  # by two', False),
    ],
)
def test_only_a_change_that_matters_tunes_again(launch, file, searches, old, new, tunes_again):
    launch()
    launch(SOURCE.replace(old, new), name="moved.py")
    launch()
    assert len(searches) == 1 + tunes_again


def test_a_winner_that_is_no_longer_a_config_is_not_used(launch, file):
    winner = launch().config["dim"]
    assert launch(SOURCE.replace(f": {winner}", ": 16")).config["dim"] != winner


def test_a_read_only_file_is_used_and_the_cache_takes_the_rest(launch, file, searches):
    launch()
    file.chmod(0o444)
    shipped = file.read_bytes()
    for size in (3, 5, 5):
        launch(size=size)
    assert len(searches) == 2 and file.read_bytes() == shipped


@pytest.mark.parametrize(
    "line", [b'{"kernel": "sca', b"\xff\x00", b"[" * 100_000, b'{"kernel": "scale", "trials": []}']
)
def test_a_damaged_line_costs_only_itself(launch, file, searches, line):
    launch()
    file.write_bytes(file.read_bytes() + line)
    launch(size=5)
    with pytest.warns(RuntimeWarning, match="damaged at line 3"):
        launch()
        launch(size=5)
    assert len(searches) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "cubepy tuning", "format_version": 2}\n{}\n', "version 2, but this cubepy"),
        ("my notes\n", "not a tuning file"),
    ],
)
def test_another_kind_of_file_is_refused_and_left_alone(launch, file, text, message):
    file.write_text(text)
    with pytest.raises(FormatError, match=message):
        launch()
    assert file.read_text() == text


def test_a_folder_is_refused(launch, file):
    file.mkdir()
    with pytest.raises(FormatError, match="cannot read the tuning file"):
        launch()


def test_processes_that_tune_at_once_lose_nothing(launch, file, searches, tmp_path):
    (script := tmp_path / "worker.py").write_text(
        SOURCE + "import sys, numpy\nfor n in range(int(sys.argv[1]), 13, 3):\n"
        "    scale.forall(n, client='cpu')(numpy.ones(n, 'f4'))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    workers = [subprocess.Popen([sys.executable, script, n], env=environment) for n in "123"]
    assert [worker.wait() for worker in workers] == [0] * 3
    for size in range(1, 13):
        launch(size=size)
    assert not searches


def test_a_file_of_version_1_always_opens(launch, tmp_path, searches, monkeypatch):
    monkeypatch.setattr(identity, "device_name", lambda client: "cpu x86_64, 2 cores")
    source = SOURCE.replace('key="x"', f'key="x", file={shutil.copy(STORED, tmp_path)!r}')
    tuning = launch(source)
    assert tuning.times == [({"dim": 64}, 2.5e-06), ({"dim": 32}, 3e-06)] and not searches


HEADER = b'{"format": "cubepy tuning", "format_version": 1}\n'


@pytest.mark.parametrize("left", [HEADER[:1], HEADER[:30], HEADER[:-1], b"\n"])
def test_a_header_that_a_killed_writer_left_unfinished_is_completed(launch, file, searches, left):
    file.write_bytes(left)
    with warnings.catch_warnings(action="error"):
        assert launch() == launch() and len(searches) == 1
    assert file.read_bytes().lstrip().startswith(HEADER)


def record(n):
    subject = records.Subject("kernel", "device", {"n": n})
    return records.Record(subject, "digest", (records.Trial({"dim": 32}, 1e-6),))


def stored(n):
    return records.Store(None, record(n).subject, "text").find()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_disk_that_fills_at_any_byte_leaves_the_file_as_it_was(file, earlier):
    file.write_bytes(before := (HEADER + record(0).line()) * earlier)
    whole = (before or HEADER) + record(1).line()
    script = f"""
import resource, sys
from cubepy.tuning.records import _append
for size in range({len(before)}, {len(whole) + 1}):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    try:
        _append(sys.argv[1], {record(1).line()!r})
    except OSError:
        print(open(sys.argv[1], "rb").read() == {before!r})
"""
    done = python("-B", "-c", script, file)
    assert done.stdout.split() == ["True"] * (len(whole) - len(before)), done.stderr
    assert file.read_bytes() == whole and stored(1) == [record(1)]


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_at_any_file_operation_leaves_the_old_file_or_the_new(file, earlier, failure):
    outcomes = set()
    for step in itertools.count():
        file.unlink(missing_ok=True)
        if earlier:
            file.write_bytes(HEADER + record(0).line())
        store = records.Store(None, record(1).subject, "text")
        with warnings.catch_warnings(action="ignore"):
            failed = fail_at(step, failure, functools.partial(store.add, record(1)))
        with warnings.catch_warnings(action="error"):
            assert stored(0) == [record(0)] * earlier and stored(1) in ([], [record(1)])
            outcomes.add(bool(stored(1)))
            records.Store(None, record(2).subject, "text").add(record(2))
            assert stored(2) == [record(2)]
        if not failed:
            break
    assert outcomes == {False, True} and step > 4
