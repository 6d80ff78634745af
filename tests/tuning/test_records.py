"""A kernel that is decorated afresh knows only what is stored, as in a new process."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubepy
from cubepy import FormatError
from cubepy.tuning import identity
from tests.tools import ROOT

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
    header, *records = map(json.loads, file.read_text().splitlines())
    assert header == {"format": "cubepy tuning", "format_version": 1}
    assert len(searches) == len({record["device"] for record in records}) == 2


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
