"""The check of an untried driver, and `cubepy check`. A faulty emitter stands for a bad driver."""

import numpy as np
import pytest
from click.testing import CliRunner

import cubepy
from cubepy import driver_checks
from cubepy.cli import checking, conformance, main
from cubepy.codegen.spirv import planes
from cubepy.runtime import devices
from cubepy.runtime.wgpu import client as wgpu_client
from tests.platforms import open_as


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """Opens the device as if for the first time in a process. Its driver is new to cubepy."""
    monkeypatch.setenv("CUBEPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(wgpu_client, "open_device", lambda _: open_as("metal"))

    def opened():
        monkeypatch.setattr(devices, "_clients", {})
        return cubepy.client("wgpu")

    return opened


def only(monkeypatch, name):
    monkeypatch.setattr(driver_checks, "BEHAVIOURS", {name: driver_checks.BEHAVIOURS[name]})


def test_a_sound_driver_passes_quietly_and_is_checked_once(untried, monkeypatch, capsys):
    outcomes, examine = [], driver_checks.examine
    monkeypatch.setattr(
        driver_checks, "examine", lambda c: outcomes.append(examine(c)) or outcomes[0]
    )
    with cubepy.profile() as recorded:
        assert untried()._target == untried()._target == open_as("metal")._target
    assert outcomes == [dict.fromkeys(driver_checks.BEHAVIOURS, "passed")]
    assert not capsys.readouterr().err and not any(kernel.calls for kernel in recorded.kernels)


def test_a_fault_is_worked_around_and_remembered(untried, monkeypatch, capsys):
    only(monkeypatch, "planes")

    def stays(self, op):
        self.values[op.result] = self.get(op.args[0])

    monkeypatch.setattr(planes.Planes, "_plane_shuffle", stays)
    assert "planes" not in untried().properties.features
    assert "fails the check of planes, which is worked around" in capsys.readouterr().err
    monkeypatch.setattr(driver_checks, "examine", None)
    conformance.CASES["plane operations, i32"](untried())
    assert not capsys.readouterr().err


def test_a_driver_that_ends_long_loops_is_found_out(untried, monkeypatch):
    """lavapipe really does, and here cubepy is not told that it is lavapipe."""
    if not open_as("metal")._target.loop_limit:
        pytest.skip("needs lavapipe")
    only(monkeypatch, "long loops")
    monkeypatch.setattr(wgpu_client, "open_device", lambda _: open_as("metal", device="other"))
    assert untried()._target.loop_limit == 65535


def test_a_fault_with_no_cure_refuses_the_device(untried, monkeypatch):
    only(monkeypatch, "neighbouring stores")
    monkeypatch.setattr(planes.Planes, "_store", lambda self, op: None)
    for _ in range(2):
        with pytest.raises(cubepy.DeviceError, match=r"neighbouring stores: `cubepy check wgpu:0`"):
            untried()
        monkeypatch.setattr(driver_checks, "examine", None)


def test_the_report_names_what_failed_and_what_was_skipped(untried, monkeypatch):
    def wrong(client):
        conformance._same("ones", client.array(np.ones(3, np.int32)), [1, 2, 1])

    only(monkeypatch, "loops")
    cases = {name: conformance.CASES[name] for name in ("maths functions, f64", "faults and print")}
    monkeypatch.setattr(checking, "CASES", cases | {"wrong": wrong})
    done = CliRunner().invoke(main, ["check", "wgpu"])
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.exit_code == 1 and lines[3].startswith("driver: Metal")
    assert lines[-6:-2] == [
        "passed driver: loops",
        "skipped maths functions, f64: the device lacks f64",
        "passed faults and print",
        "FAILED wrong: ones: 1 of 3 items differ; at [1] it is 1, and should be 2",
    ]
    assert "unknown device" in CliRunner().invoke(main, ["check", "gpu"]).stderr


@pytest.mark.large
def test_every_client_passes_the_whole_check(client):
    done = CliRunner().invoke(main, ["check", client.name])
    assert done.exit_code == 0 and "worked around" not in done.stdout, done.stdout
