"""`np.sort` and `np.argsort` of tiles, against NumPy's."""

import numpy as np
import pytest

from cubepy import Comptime, Tensor, tile

SPECIAL = np.array([0.0, np.nan, -0.0, np.inf, 2, -np.inf, -np.nan, 1, -1, 0, 1])


@tile.kernel
def sort_both(
    values: Tensor, places: Tensor, x: Tensor, shape: Comptime[tuple], axis: Comptime[object]
):
    whole = tile.load(x, (0, 0), shape)
    tile.store(values, (0, 0), np.sort(whole, axis).reshape(shape))
    tile.store(places, (0, 0), np.argsort(whole, axis).reshape(shape))


def check(client, shape, dtype, axis):
    items = SPECIAL if dtype[0] == "f" else np.arange(-5, 6)
    x = np.random.default_rng(0).choice(items, shape).astype(dtype)
    values, places = client.empty(shape, x.dtype), client.empty(shape, np.int64)
    sort_both[1](values, places, client.array(x), shape, axis)
    assert values.numpy().tobytes() == np.sort(x, axis, stable=True).tobytes()
    assert places.numpy().tobytes() == np.argsort(x, axis, stable=True).tobytes()


@pytest.mark.only("debug", "cuda")
def test_ties_and_nan_keep_their_order(client):
    check(client, (3, 13), "f4", -1)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [((64, 2), "u1", 0), ((4, 4), "f8", None), ((3, 1), "f2", 1), ((2, 8), "?", 1)],
)
def test_any_axis_and_type(client, shape, dtype, axis):
    check(client, shape, dtype, axis)
