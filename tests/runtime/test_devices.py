"""Which client is the default, and what is said when a GPU cannot be used."""

import pytest

import cubepy
from cubepy.runtime import devices
from cubepy.runtime.cuda import driver
from cubepy.runtime.vulkan import client as vulkan
from cubepy.runtime.wgpu import adapters


class Driver:
    """Stands for a libcuda whose `cuInit` fails."""

    def __init__(self, code):
        self.cuInit = lambda _: code
        self.cuGetErrorName = lambda *_: 0


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with no GPU, whose device files would be in the folder that this gives."""
    monkeypatch.setattr(devices, "_clients", {"cpu:0": cubepy.client("cpu")})
    monkeypatch.setattr(driver, "_LIBRARY", "libcuda-that-is-absent.so")
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    monkeypatch.setattr(driver, "_started", driver._started.__wrapped__)
    monkeypatch.setattr(driver, "_DEVICE_FILES", str(tmp_path / "nvidia*"))
    monkeypatch.setattr(adapters, "_DEVICE_FILES", str(tmp_path / "render*"))
    monkeypatch.setattr(adapters, "adapters", list)
    monkeypatch.setattr(vulkan, "adapters", list)
    monkeypatch.delenv("CUBEPY_DEVICE", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def said(capsys):
    assert cubepy.client().name == cubepy.client().name == "cpu:0"
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) <= 1
    return "".join(lines)


def test_no_gpu_needs_no_explanation(machine, capsys):
    assert not said(capsys)


@pytest.mark.parametrize(("code", "text"), [(803, "differ in version"), (999, "nvidia-smi")])
def test_a_driver_that_does_not_start(machine, monkeypatch, capsys, code, text):
    monkeypatch.setattr(driver, "library", lambda: Driver(code))
    line = said(capsys)
    assert line.startswith("cubepy: using cpu, since cuda failed to open") and text in line


@pytest.mark.parametrize("hidden", [False, True])
def test_a_driver_that_sees_no_gpu_though_there_is_one(machine, monkeypatch, capsys, hidden):
    (machine / "nvidia0").touch()
    monkeypatch.setattr(driver, "library", lambda: Driver(100))
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ("it sees no GPU" in said(capsys)) != hidden


@pytest.mark.parametrize(("file", "text"), [("nvidia0", "no NVIDIA"), ("render0", "Vulkan")])
def test_a_gpu_with_no_driver(machine, capsys, file, text):
    (machine / file).touch()
    assert text in said(capsys)


def test_a_gpu_that_is_counted_and_then_fails_to_open(machine, monkeypatch, capsys):
    def open_device(index):
        raise RuntimeError("the device\nis busy")

    wgpu = devices._module("wgpu")
    monkeypatch.setattr(wgpu, "hardware_count", lambda: 1)
    monkeypatch.setattr(wgpu, "device_count", lambda: 1)
    monkeypatch.setattr(wgpu, "open_device", open_device)
    assert said(capsys).endswith("wgpu failed to open: the device is busy")
