"""Any schedule that the CPU may choose gives the bits of the kernel as written."""

import os
import random
from unittest import mock

import numpy as np
import pytest

import cubepy
from benchmarks.plain.suite import CASES, Trial
from cubepy.codegen.targets import cpu_target
from cubepy.ir.schedules import AS_WRITTEN
from cubepy.runtime.cpu.client import CpuClient
from tests import schedules

pytest.importorskip("torch")

_IN_ANY_ORDER = ("compaction", "scatter")

# A case for each transform, and what its schedule must have.
TRANSFORMS = {
    "linear_relu": lambda x: x.staging.depth and x.units > 1 and x.rounds > 1,
    "nearest_centre": lambda x: x.staging.depth and x.rounds == 1,
    "conv_flat": lambda x: x.split and x.units > 1 and x.interior,
    "wave_wrapped": lambda x: x.streams and x.interior and x.rounds > 1,
    "to_colour_planes": lambda x: x.split and x.units == 3,
    "suffix_sums": lambda x: x.unroll >= 4,
    "signal_peaks": lambda x: x.spread and x.units > 1,
    "embedding_bag": lambda x: x.threads == 1,
    "keep_alive": lambda x: x.rounds > 1 and x.threads > 1,
    "scatter_max": lambda x: x.threads == 1,
    "matmul_by_rows": lambda x: x.fused == 4 and x.threads == 1,
    "life": lambda x: x.interior and x.streams and x.rounds > 1 and x.threads == 8,
}


def compare(name, picks, reassociate=False):
    case = CASES[name]
    trial = Trial(case.problem("tiny"), cubepy.client("cpu"))
    trial.check(case.kernel(optimize=False))
    expected = [result.copy() for result in trial.results()]
    for pick in picks:
        with schedules.forcing(pick) as forced:
            trial.check(case.kernel(reassociate=reassociate))
        if not reassociate and case.kind not in _IN_ANY_ORDER:
            for found, right in zip(trial.results(), expected, strict=True):
                np.testing.assert_array_equal(found.view("u1"), right.view("u1"), str(forced))
    return forced


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_keeps_the_bits(name):
    def pick(scheduler, sizes):
        if scheduler.target.backend != "cpu":  # the suite compiles some tests for CUDA too
            return AS_WRITTEN
        families = scheduler.cpu_families(sizes, ())
        return schedules.on_cpu(random.Random(0), TRANSFORMS[name], families)

    forced = compare(name, [pick])
    assert any(schedule.axes for schedule in forced)


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_random_schedules_keep_the_bits(name):
    compare(name, [schedules.at_random(random.Random(f"{name} {n}")) for n in range(2)])


@pytest.mark.large
@pytest.mark.parametrize("name", [x for x in CASES if CASES[x].kind in ("rows", "few", "csr")])
def test_lanes_along_the_row_are_right(name):
    compare(name, [schedules.at_random(random.Random(name), lambda x: x.spread)], reassociate=True)


def chosen(name, reassociate=False):
    """The explanation for the case at the size that is timed, on two AVX2 cores. Nothing runs."""
    with mock.patch.dict(os.environ, CUBEPY_THREADS="2"):
        case, client = CASES[name], CpuClient(target=cpu_target("x86-64-v3"))
    problem = case.problem("cpu")
    launcher = problem.launcher(case.kernel(reassociate=reassociate), client=client)
    return str(launcher.explain(*problem.empty_args(client)))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("spmv_power_law", ["one unit at a time"]),
        ("is_prime", ["one unit at a time"]),
        ("first_above", ["yes share uneven loops"]),
        ("matmul_by_rows", ["yes fuse trips"]),
        ("linear_relu", ["yes pack operands", "yes unroll and jam"]),
        ("reverse_axes", ["yes split axes", "neighbouring items"]),
    ],
)
def test_the_model_chooses_what_suits_the_kind(name, words):
    text = chosen(name)
    assert all(word in text for word in words), text
