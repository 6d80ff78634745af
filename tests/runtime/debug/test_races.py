"""The race detector against a comparison of every pair of accesses, on random schedules."""

import itertools

import numpy as np
import pytest

from cubepy import (
    CUBE_POS,
    UNIT_POS,
    Array,
    CubeError,
    Tensor,
    atomic_add,
    cube,
    i32,
    sync_cube,
    sync_plane,
)
from cubepy.runtime.debug import interpreter

READ, WRITE, ATOMIC = 1, 2, 3
CUBE_BARRIER, PLANE_BARRIER = 1, 2
STEPS, CUBES, UNITS = 6, 3, 34


def scheduled(kinds: Tensor[i32], barriers: Array[i32], x: Array[i32], out: Tensor[i32]):
    for step in range(len(barriers)):
        kind = kinds[step, CUBE_POS, UNIT_POS]
        if kind == READ:
            out[CUBE_POS, UNIT_POS] = x[0]
        elif kind == WRITE:
            x[0] = 100 * (1 + (step * CUBES + CUBE_POS) * UNITS + UNIT_POS)
        elif kind == ATOMIC:
            atomic_add(x, 0, 1)
        if barriers[step] == CUBE_BARRIER:
            sync_cube()
        elif barriers[step] == PLANE_BARRIER:
            sync_plane()


def has_race(kinds, barriers):
    for first, second in itertools.combinations(np.argwhere(kinds).tolist(), 2):
        if first[1:] == second[1:] or kinds[*first] == kinds[*second] != WRITE:
            continue
        between = barriers[first[0] : second[0]]
        same_plane = first[2] // 32 == second[2] // 32
        ordered = CUBE_BARRIER in between or (PLANE_BARRIER in between and same_plane)
        if first[1] != second[1] or not ordered:
            return True
    return False


@pytest.mark.only("debug")
@pytest.mark.parametrize("cubes_at_once", [1, CUBES])
def test_it_finds_exactly_the_schedules_that_race(client, monkeypatch, cubes_at_once):
    monkeypatch.setattr(interpreter, "_BATCH_UNITS", cubes_at_once * UNITS)
    kernel, random, racy = cube(launch=True)(scheduled), np.random.default_rng(1), 0
    for _ in range(SCHEDULES := 400):
        kinds = np.zeros((STEPS, CUBES, UNITS), np.int32)
        for _ in range(random.integers(2, 7)):
            at = random.integers(STEPS), random.choice(CUBES, p=[0.05, 0.9, 0.05])
            kinds[*at, random.choice([0, 1, 2, 32, 33])] = random.choice(
                [READ] * 3 + [WRITE, ATOMIC]
            )
        barriers = random.integers(3, size=STEPS, dtype=np.int32)
        x, out = np.zeros(1, np.int32), np.zeros((CUBES, UNITS), np.int32)
        try:
            kernel.launch(client, CUBES, UNITS, kinds, barriers, x, out)
            found = False
        except CubeError as error:
            found = "data race" in str(error)
        accesses = [(*at, kinds[*at].item()) for at in np.argwhere(kinds).tolist()]
        assert found == has_race(kinds, barriers), (accesses, barriers)
        racy += found
    assert 0.2 < racy / SCHEDULES < 0.8


@pytest.mark.only("debug")
def test_reads_within_a_plane_do_not_hide_an_earlier_one_from_outside(client):
    kinds = np.zeros((4, 1, UNITS), np.int32)
    kinds[range(4), 0, [32, 0, 1, 2]] = READ, READ, READ, WRITE
    barriers, out = np.full(4, PLANE_BARRIER, np.int32), np.zeros((1, UNITS), np.int32)
    with pytest.raises(CubeError, match="unit 32 of cube 0 reads"):
        cube(launch=True)(scheduled).launch(client, 1, UNITS, kinds, barriers, out[0, :1] + 0, out)
