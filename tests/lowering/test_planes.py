import ml_dtypes
import numpy as np
import pytest

import cubepy as cp
from cubepy import PLANE_DIM, PLANE_POS, UNIT_POS, UNIT_POS_PLANE, Array, N, Tensor, cube, f32, i32
from tests.tools import ints, run


@cube(launch=True)
def measure(out: Array[i32]):
    out[0] = PLANE_DIM


@pytest.fixture
def width(client):
    return int(run(client, measure, ints(0))[0][0])


def in_planes(width, values, taking_part, function):
    """`function` of the values that take part in each plane; -1 for the other units."""
    out = np.full(len(values), -1, values.dtype)
    for start in range(0, len(values), width):
        lanes = start + np.flatnonzero(taking_part[start : start + width])
        if len(lanes):
            out[lanes] = function(values[lanes])
    return out


def exclusive(accumulate, identity):
    return lambda v: np.concatenate([[identity], accumulate(v)[:-1]])


@cube(launch=True)
def collectives(x: Array[N], taking_part: Array[bool], out: Tensor[N]):
    u = UNIT_POS
    v = x[u]
    if taking_part[u]:
        out[0, u] = cp.plane_sum(v)
        out[1, u] = cp.plane_min(v)
        out[2, u] = cp.plane_max(v)
        out[3, u] = cp.plane_inclusive_sum(v)
        out[4, u] = cp.plane_exclusive_sum(v)
        factor = N(2) if u % 11 == 0 else N(1)
        out[5, u] = cp.plane_prod(factor)
        out[6, u] = cp.plane_inclusive_prod(factor)
        out[7, u] = cp.plane_exclusive_prod(factor)


@pytest.mark.parametrize(
    "dtype", [np.int32, np.int64, np.float32, np.float64, np.int8, ml_dtypes.bfloat16]
)
def test_reductions_and_scans_take_in_only_the_units_that_execute_them(client, width, dtype):
    rng, units = np.random.default_rng(1), 100
    x = rng.integers(-3, 4, units).astype(dtype)
    factors = np.where(np.arange(units) % 11 == 0, 2, 1).astype(dtype)
    for part in (np.ones(units, bool), rng.random(units) < 0.6):
        *_, out = run(client, collectives, x, part, np.full((8, units), -1, dtype), dim=units)
        sums = [np.sum, np.min, np.max, np.cumsum, exclusive(np.cumsum, 0)]
        right = [in_planes(width, x.astype(int), part, f) for f in sums]
        products = [np.prod, np.cumprod, exclusive(np.cumprod, 1)]
        right += [in_planes(width, factors.astype(int), part, f) for f in products]
        np.testing.assert_array_equal(out.astype(int), right)


def test_a_cube_smaller_than_a_plane(client):
    @cube(launch=True)
    def kernel(out: Tensor[i32]):
        out[0, UNIT_POS] = cp.plane_min(UNIT_POS + 1)
        out[1, UNIT_POS] = cp.plane_sum(UNIT_POS + 1)
        out[2, UNIT_POS] = cp.plane_shuffle_down(UNIT_POS, 1)

    (out,) = run(client, kernel, np.zeros((3, 4), np.int32), dim=4)
    assert out.tolist() == [[1] * 4, [10] * 4, [1, 2, 3, 3]]


def test_shuffles_positions_and_votes(client, width):
    @cube(launch=True)
    def kernel(out: Tensor[cp.i64]):
        u = UNIT_POS
        out[0, u] = cp.plane_shuffle_up(u * 10 + 1, 2)
        out[1, u] = cp.plane_shuffle_down(u << 33, 3)
        out[2, u] = cp.plane_shuffle_xor(cp.u8(u), 5)
        out[3, u] = cp.plane_broadcast(u, 3)
        out[4, u] = cp.plane_shuffle(u % 3 == 0, UNIT_POS_PLANE * 2)
        out[5, u] = PLANE_POS * PLANE_DIM + UNIT_POS_PLANE
        out[6, u] = cp.plane_all(u != 1) + 2 * cp.plane_any(u == 1)
        out[7, u] = cp.plane_ballot(u % 2 == 1)
        if UNIT_POS_PLANE > 2:
            out[8, u] = cp.plane_elect()
        cp.sync_plane()

    u = np.arange(2 * width)
    lane, first = u % width, u - u % width
    (out,) = run(client, kernel, np.zeros((9, len(u)), np.int64), dim=len(u))
    right = [
        np.where(lane >= 2, u - 2, u) * 10 + 1,
        np.where(lane + 3 < width, u + 3, u) << 33,
        np.where(lane ^ 5 < width, u ^ 5, u),
        first + 3,
        np.where(2 * lane < width, first + 2 * lane, u) % 3 == 0,
        u,
        np.where(first == 0, 2, 1),
        np.full(len(u), int("10" * (width // 2), 2)),
        lane == 3,
    ]
    np.testing.assert_array_equal(out, right)


def test_units_leave_a_loop_one_by_one(client, width):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        total = 0
        for trip in range(UNIT_POS % 5):
            if UNIT_POS % 7 == trip:
                break
            total += cp.plane_sum(1)
        out[UNIT_POS] = total * 100 + cp.plane_sum(1)

    u = np.arange(2 * width)
    trips = np.minimum(u % 5, u % 7).reshape(2, width)
    right = [sum((row > t).sum() for t in range(n)) * 100 + width for row in trips for n in row]
    assert run(client, kernel, np.zeros(len(u), np.int32), dim=len(u))[0].tolist() == right


def test_planes_follow_the_linear_order_in_a_cube_of_three_axes(client, width):
    @cube(launch=True)
    def kernel(out: Tensor[i32]):
        out[cp.UNIT_POS_Z, cp.UNIT_POS_Y, cp.UNIT_POS_X] = cp.plane_inclusive_sum(1)

    (out,) = run(client, kernel, np.zeros((5, 3, 3), np.int32), dim=(3, 3, 5))
    assert np.array_equal(out.ravel(), np.arange(45) % width + 1)


def test_min_and_max_propagate_nan(client):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        v = x[UNIT_POS]
        low, high = cp.plane_min(v), cp.plane_max(v)
        x[UNIT_POS] = low if UNIT_POS % 2 else high

    assert np.isnan(run(client, kernel, np.array([1, np.nan, 3, 4], np.float32), dim=4)[0]).all()
