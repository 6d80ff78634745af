"""`HashGrid`, against a search of all pairs."""

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Tensor, cube, i32
from cubepy.errors import CubeError
from cubepy.kernels import HashGrid, hash_grid
from tests.kernels.reference import exhaustive, numbers, usually_on


@cube(launch=True)
def mark(times: Tensor[i32], grid: HashGrid, places: Tensor):
    for j in grid.near(places[ABSOLUTE_POS]):
        times[ABSOLUTE_POS, j] += 1


def check(client, points, radius, places=None):
    places = points if places is None else places
    times = client.zeros((len(places), len(points)), i32)
    mark.forall(len(places))(times, HashGrid(client.array(points), radius), client.array(places))
    with np.errstate(invalid="ignore"):
        expected = np.linalg.norm(places[:, None].astype(float) - points, axis=2) <= radius
    np.testing.assert_array_equal(times.numpy(), expected)
    return expected


@usually_on("cpu")
def test_each_neighbour_is_found_once(client):
    points = numbers((150, 3))
    points[:4] = [np.nan, 0, 0], [0, np.inf, 0], [1e30, -1e30, 0], [1e30, -1e30, 0.25]
    assert check(client, points, 0.75).sum() > 900


@exhaustive
@pytest.mark.parametrize(("dimensions", "dtype"), [(1, "f4"), (2, "f8"), (3, "f2")])
def test_points_at_the_very_radius_count(client, dimensions, dtype):
    check(client, (numbers((70, dimensions)) * 4).round().astype(dtype), 3)


@exhaustive
def test_far_from_the_origin_and_with_few_points(client):
    check(client, (numbers((99, 3)) * 2 + 3e6).astype("f4"), 0.8)
    for count in (0, 1):
        check(client, numbers((count, 3)), 5, numbers((4, 3), seed=1))


def test_every_size_of_table_has_steps():
    assert all(0 < step < 1 << n for n in range(6, 31) for step in hash_grid._steps(1 << n))


@pytest.mark.parametrize(
    ("points", "radius", "message"),
    [
        (np.ones(3), 1, r"not \(3,\)"),
        (np.ones((2, 4)), 1, "1 to 3"),
        (np.ones((2, 2)), 0, "radius must be from"),
    ],
)
def test_mistakes(points, radius, message):
    with pytest.raises(ValueError, match=message):
        HashGrid(points, radius)


@pytest.mark.only("cpu")
def test_a_place_needs_as_many_coordinates_as_the_points(client):
    with pytest.raises(AssertionError, match="points have 3 coordinates"):
        mark.forall(1)(
            client.zeros((1, 1), i32), HashGrid(client.ones((1, 3)), 1), client.ones((1, 2))
        )
        client.sync()


@pytest.mark.only("cpu")
def test_a_search_on_the_host_says_that_it_needs_a_kernel(client):
    with pytest.raises(CubeError, match="only a kernel can call it"):
        next(HashGrid(client.ones((1, 2)), 1).near((0.0, 0.0)))
