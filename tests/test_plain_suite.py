"""The benchmark suite's kernels are right at their tiny sizes, and its checks can fail."""

import json
import os
import random

import numpy as np
import pytest

import cubepy
from benchmarks.plain.suite import (
    ALL_CASES,
    CASES,
    HELD_OUT,
    KINDS,
    SIZES,
    Trial,
    WrongResult,
    select,
    summary,
)
from benchmarks.plain.suite.__main__ import main
from benchmarks.plain.suite.worker import Worker, spread
from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Tensor, cube, f32

pytest.importorskip("torch")

_random = random.Random(0)
QUICK = [_random.choice(select(kinds=[kind])).name for kind in KINDS]


def tiny(name, client):
    return Trial(ALL_CASES[name].problem("tiny"), client)


@pytest.mark.parametrize("name", QUICK)
def test_a_kernel_of_each_kind_is_right(name):
    tiny(name, cubepy.client("cpu")).check(CASES[name].kernel())


@pytest.mark.large
@pytest.mark.parametrize("reassociate", [False, True])
@pytest.mark.parametrize("name", ALL_CASES)
def test_every_kernel_is_right(client, name, reassociate):
    tiny(name, client).check(ALL_CASES[name].kernel(reassociate=reassociate))


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_the_same_loop_in_numba_is_right(name):
    pytest.importorskip("numba")
    from benchmarks.plain.suite.numba_loop import checked_loop

    checked_loop(CASES[name], tiny(name, cubepy.client("cpu")))


def test_every_size_has_an_argument_for_each_parameter():
    for case in ALL_CASES.values():
        for size in SIZES:
            assert len(case.problem(size).args) == case.function.__code__.co_argcount


@cube(launch=True)
def spoilt(a: Tensor[f32], b: Tensor[f32], c: Tensor[f32], fault: cubepy.Comptime[str]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    is_last = i == c.shape[0] - 1 and j == c.shape[1] - 1
    terms = a.shape[1] - (1 if is_last and fault == "a term short" else 0)
    if not (is_last and fault == "unwritten"):
        c[i, j] = sum(a[i, k] * b[k, j] for k in range(terms))


@pytest.mark.parametrize("fault", ["a term short", "unwritten"])
def test_one_wrong_item_is_found(fault):
    trial = tiny("matmul", cubepy.client("cpu"))
    trial.args.append("none")
    trial.check(spoilt)
    trial.args[-1] = fault
    with pytest.raises(WrongResult, match=r"^1 of"):
        trial.check(spoilt)


def test_means_cap_each_kernel_and_weigh_the_kinds():
    speeds = [("products", 4), ("products", 0.25), ("csr", 0.5), ("csr_skewed", 0.5), ("few", 0.01)]
    rows = [{"kind": kind, "written": {"speed": speed}} for kind, speed in speeds]
    found = summary.means(rows, "written", is_gpu=True)
    assert (found["products"], found["few"], found["overall"]) == pytest.approx((0.5, 0.01, 0.5))
    on_cpu = summary.means(rows, "written", is_gpu=False)["overall"]
    assert on_cpu == pytest.approx(np.cbrt(0.5 * 0.5 * 0.01))


def test_held_out_kernels_are_chosen_only_on_request():
    assert not HELD_OUT.keys() & {case.name for case in select()}
    chosen = select(group=HELD_OUT)
    assert len(chosen) == 20
    assert {case.kind for case in chosen} == {name for name, kind in KINDS.items() if kind.weight}


@pytest.mark.parametrize(("held_out", "target"), [(False, "0.65"), (True, "0.55")])
def test_held_out_kernels_have_their_own_target(held_out, target):
    run = {"client": "cuda", "device": "a GPU", "one_core": False, "held_out": held_out, "rows": []}
    text = summary.text(run | {"means": {"written": {"overall": 0.5}}})
    assert text.split()[-4:] == ["overall", "|", "0.500", target]


def test_a_worker_that_dies_is_replaced():
    worker = Worker(60, int)
    assert worker.call(os._exit, 3) == {"error": "the process ended with code 3"}
    assert list(spread([worker], abs, [(-1,), (-2,)])) == [1, 2]


@pytest.mark.large
def test_a_run_writes_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path = tmp_path / "results.json"
    assert main(["cpu", "--size", "tiny", "--only", "fir", "gemm", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert {"fir", "gemm"} <= {row["name"] for row in rows}
    assert all(row["reassociated"]["speed"] > 0 for row in rows)
