"""What the worker processes do: compile a case, or check it and time it beside its yardstick."""

from __future__ import annotations

import functools
import os
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cubepy
from benchmarks import timing
from benchmarks.plain.suite import ALL_CASES, Case, Trial, WrongResult
from benchmarks.plain.suite.cases import torch
from benchmarks.plain.suite.trial import to_numpy, torch_device
from benchmarks.timing import Contender
from cubepy import ABSOLUTE_POS, Array, cube, f32

MODES = {"written": {}, "reassociated": {"reassociate": True}, "unoptimized": {"optimize": False}}
_PRODUCT_SIDES = {"full": 4096, "cpu": 2048, "tiny": 64}


class Settings(NamedTuple):
    client: str
    size: str
    one_core: bool
    explain: bool
    seconds: float  # for each timing
    cache: str  # a directory that starts empty

    def use_cache_of(self, name: str) -> None:
        """Each case has its own, so that no first call finds what a similar case compiled."""
        os.environ["CUBEPY_CACHE_DIR"] = str(Path(self.cache, name))


class Yardstick(NamedTuple):
    name: str
    seconds: float


@cube(launch=True)
def _warm_up(x: Array[f32]):
    x[ABSOLUTE_POS] = sum(f32(i) for i in range(len(x)))


def start_compiler(settings: Settings) -> None:
    """Opens the device and loads the compiler, which a process does only once."""
    settings.use_cache_of(f"process-{os.getpid()}")
    client = cubepy.client(settings.client)
    _warm_up.forall(256)(client.empty(256))
    client.sync()


def compile_case(settings: Settings, name: str, mode: str) -> dict[str, Any]:
    """Fills the caches. A launch that a graph records is compiled and loaded, but does not run."""
    settings.use_cache_of(name)
    client, case = cubepy.client(settings.client), ALL_CASES[name]
    problem = case.problem(settings.size)
    args, launcher = problem.empty_args(client), problem.launcher(case.kernel(**MODES[mode]))
    try:
        with client.graph():
            start = time.perf_counter()
            launcher(*args)
            found = {"first_call": time.perf_counter() - start}
        return found | ({"explain": str(launcher.explain(*args))} if settings.explain else {})
    except (cubepy.CompileError, cubepy.FeatureNotSupported) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        del args
        client.empty_cache()


def start_timer(settings: Settings) -> None:
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    start_compiler(settings)
    x = torch.rand(8, 8, 8, 8, device=torch_device(cubepy.client(settings.client)))
    torch.conv2d(x @ x, x).sum().item()  # loads the libraries while the others compile
    torch.backends.cudnn.enabled = False  # or it would search for each reference's algorithm


def device_name(settings: Settings) -> str:
    return cubepy.client(settings.client).properties.name


def _seconds(settings: Settings, contender: Contender) -> float:
    if settings.client.startswith("cpu"):
        clock = time.process_time if settings.one_core else time.perf_counter
        return timing.briefly_on_cpu(contender, settings.seconds, clock)
    return timing.briefly_on_gpu(contender, settings.seconds)


def _torch_seconds(settings: Settings, device: str, function: Any, *args: Any) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    contender = Contender(functools.partial(function, *args), wait)
    contender.finish()  # cuDNN picks its algorithm
    return _seconds(settings, contender)


@functools.cache
def _seconds_per_step(settings: Settings, device: str) -> float:
    """For one multiply-add of a large f32 product, by cuBLAS or by NumPy's BLAS."""
    side = _PRODUCT_SIDES[settings.size]
    a, b = (torch.rand(side, side, device=device) for _ in range(2))
    args = (np.matmul, a.numpy(), b.numpy()) if device == "cpu" else (torch.matmul, a, b)
    # Many figures rest on it, and one of a CPU's products takes longer than most timings do.
    longer = settings._replace(seconds=settings.seconds * (50 if device == "cpu" else 5))
    return _torch_seconds(longer, device, *args) / side**3


def _product_rate(settings: Settings, trial: Trial) -> Yardstick:
    return Yardstick("f32 rate", trial.problem.steps * _seconds_per_step(settings, trial.device))


def _roofline(settings: Settings, trial: Trial) -> Yardstick:
    source = torch.rand(max(trial.nbytes // 8, 1), device=trial.device)
    copy = _torch_seconds(settings, trial.device, torch.empty_like(source).copy_, source)
    return max(Yardstick("copy", copy), _product_rate(settings, trial), key=lambda y: y.seconds)


def _library(settings: Settings, trial: Trial) -> Yardstick:
    name, call, prepare = trial.problem.library
    torch.backends.cudnn.enabled = True
    seconds = _torch_seconds(settings, trial.device, call, *prepare(*trial.inputs))
    torch.backends.cudnn.enabled = False
    return Yardstick(name, seconds)


def _numba(settings: Settings, case: Case, trial: Trial) -> Yardstick:
    from benchmarks.plain.suite.numba_loop import checked_loop

    return Yardstick("Numba", _seconds(settings, Contender(checked_loop(case, trial))))


def _yardstick(settings: Settings, case: Case, trial: Trial) -> Yardstick:
    """For the kernel as written."""
    library = trial.problem.library
    if settings.one_core:
        return _numba(settings, case, trial)
    if case.kind == "products16":
        return _product_rate(settings, trial)
    if not settings.client.startswith("cpu"):
        return _library(settings, trial) if library else _roofline(settings, trial)
    if case.kind == "products":
        arrays = map(to_numpy, trial.inputs)
        return Yardstick("BLAS", _torch_seconds(settings, "cpu", library.call, *arrays))
    return _roofline(settings, trial)


def time_case(settings: Settings, name: str, modes: list[str]) -> dict[str, Any]:
    """By mode. An error that may have harmed the device is raised, so the process is replaced."""
    settings.use_cache_of(name)
    client, case = cubepy.client(settings.client), ALL_CASES[name]
    trial = Trial(case.problem(settings.size), client)
    usual, found = _yardstick(settings, case, trial), {}
    for mode in modes:
        try:
            run = trial.check(case.kernel(**MODES[mode]))
        except (WrongResult, IndexError, ZeroDivisionError) as error:
            found[mode] = {"error": f"{type(error).__name__}: {error}"}
            continue
        seconds, yardstick = _seconds(settings, Contender(run, client.sync)), usual
        on_cores = "f16" in client.properties.tensor_core_types
        if (case.kind, mode) == ("products16", "reassociated") and on_cores:
            yardstick = _library(settings, trial)._replace(name="tensor cores")
        found[mode] = {
            "seconds": seconds,
            "yardstick": yardstick.name,
            "yardstick_seconds": yardstick.seconds,
            "speed": yardstick.seconds / seconds,
        }
    return found
