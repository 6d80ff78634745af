"""`@autotune` with no configs. The interpreter runs the schedules of a GPU."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, autotune, cube, f32, tile
from cubepy.codegen.targets import ptx_target
from cubepy.ir.target import Figures
from cubepy.runtime.debug.client import rewriting_client
from cubepy.schedule.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("file")


@pytest.fixture(scope="module")
def gpu():
    """It has so little bandwidth that small launches are worth scheduling."""
    figures = Figures(processors=1, memory_bytes=0.05)
    return rewriting_client(dataclasses.replace(ptx_target("sm_80"), figures=figures))


@cube(launch=True)
def add_rows(x: Array[f32], out: Array[f32], n: int):
    out[ABSOLUTE_POS] += sum(x[ABSOLUTE_POS * n + k] for k in range(n))


def run(tuned, client, n=4):
    x = np.arange(128 * 6, dtype="f4")
    out = client.ones(128)
    tuned.forall(128)(client.array(x), out, n)
    np.testing.assert_array_equal(out.numpy(), 1 + x[: 128 * n].reshape(128, n).sum(1))


def test_the_best_few_are_timed_and_the_winner_is_kept_for_its_sizes(gpu, searches, file):
    tuned = autotune(add_rows)
    run(tuned, gpu)
    [tuning] = tuned.tunings
    assert sorted(config["(schedule)"] for config, _ in tuning.times) == [*range(6)]
    launch = gpu.ones(768), gpu.ones(128), 4
    assert "schedule" in str(tuned.forall(128).explain(*launch))
    run(pickle.loads(pickle.dumps(tuned)), gpu)
    assert len(searches) == 1
    run(tuned, gpu, n=5)  # only a run-time number differs
    keys = [json.loads(line)["key"]["(sizes)"] for line in file.read_text().splitlines()[1:]]
    assert len(searches) == 2 and keys == ["128, 4", "128, 5"]


def test_a_rank_that_now_names_another_schedule_is_tuned_again(gpu, searches, monkeypatch):
    ranked = Scheduler.ranked
    monkeypatch.setattr(Scheduler, "ranked", lambda *args: ranked(*args)[:2])
    run(first := autotune()(add_rows), gpu)
    assert len(first.tunings[0].times) == 2
    monkeypatch.setattr(Scheduler, "ranked", lambda *args: ranked(*args)[1::-1])
    run(autotune()(add_rows), gpu)
    assert len(searches) == 2


def test_any_client_takes_it(client):
    @autotune(key=[])
    @cube(launch=True)
    def shift(x: Array[f32], schedule: f32):
        x[ABSOLUTE_POS] += schedule

    x = np.arange(3, dtype="f4")
    shift.forall(3, client=client)(x, 2.0)
    assert x.tolist() == [2, 3, 4]
    assert {"(schedule)": 0} in [config for config, _ in shift.tunings[0].times]


def test_a_tile_kernel_needs_configs():
    @tile.kernel
    def fill(z: tile.Partition[f32]):
        z.store(tile.zeros(z.shape, f32))

    with pytest.raises(cubepy.errors.ArgumentTypeError, match="fill needs its configs"):
        autotune(fill)
