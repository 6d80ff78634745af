"""`take`, `flatnonzero`, `topk` and descending sorts, against NumPy."""

import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import BF16, assert_same, exact, exhaustive, numbers, usually_on

SPECIAL = np.array([0.0, np.nan, -0.0, np.inf, 1e-45, -np.inf, -np.nan, 1, -1e-45, 0, 1], "f4")


def descending_order(x, axis=-1):
    """Stable, with NaN first."""
    backwards = np.argsort(np.flip(exact(x), axis), axis, stable=True)
    return x.shape[axis] - 1 - np.flip(backwards, axis)


@usually_on("cpu", "debug")
def test_take(client):
    x, indices = numbers((4, 9, 5)), np.array([[8, -9, 0], [3, 3, -1]])
    assert_same(kernels.take(client.array(x), indices, 1), np.take(x, indices, 1))


@exhaustive
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("indices", [[], 2, np.array([3, 0, 3], "u1"), np.array([[-4], [1]], "i1")])
def test_take_along_each_axis_of_a_view(client, axis, indices):
    x = numbers((5, 4, 200), "i2")
    assert_same(kernels.take(client.array(x).T[::-1], indices, axis), x.T[::-1].take(indices, axis))


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_take_refuses_an_index_out_of_bounds(client, index):
    with pytest.raises(IndexError, match=str(index)):
        kernels.take(client.ones(5), [0, index]).numpy()


@usually_on("cpu", "debug")
def test_flatnonzero(client):
    x = np.where(numbers(9001) > 1, np.resize(SPECIAL, 9001), np.float32(0))
    x[4096:8192] = 0
    assert_same(kernels.flatnonzero(client.array(x)), np.flatnonzero(x))


@exhaustive
@pytest.mark.parametrize(
    "x",
    [
        np.ones(()),
        np.zeros((3, 0)),
        np.zeros(7, "i8"),
        numbers((70, 61), "?").T,
        SPECIAL.astype(BF16),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_flatnonzero_of_any_shape(client, x):
    assert_same(kernels.flatnonzero(client.array(x)), np.flatnonzero(exact(x)))


def check_topk(client, x, k, axis=-1):
    values, places = kernels.topk(client.array(x), k, axis)
    expected = descending_order(x, axis).take(range(k), axis)
    assert_same(places, expected)
    assert_same(values, np.take_along_axis(x, expected, axis))


@usually_on("debug")
def test_topk_of_special_values(client):
    check_topk(client, SPECIAL, 9)


@exhaustive
@pytest.mark.parametrize(
    ("shape", "dtype", "k", "axis"),
    [
        ((2, 4501), "i1", 50, 1),
        ((4099, 2), "f2", 3, 0),
        ((3, 0), "f4", 0, 1),
        ((0, 3), "f4", 2, 1),
        ((2, 5, 3), "u8", 5, 1),
        ((4200,), "?", 1, 0),
    ],
    ids=str,
)
def test_topk_keeps_ties_in_order(client, shape, dtype, k, axis):
    check_topk(client, numbers(shape, dtype), k, axis)


@exhaustive
@pytest.mark.only("cpu", "cuda")
def test_topk_of_a_long_row(client):
    x = numbers(300_007)
    x[[5, 77_777, -1]] = np.nan, -np.nan, np.inf
    for row in (x, np.sort(x), np.full_like(x, -np.inf)):
        check_topk(client, row, 100)


@pytest.mark.only("debug")
def test_topk_fills_out_and_runs_where_that_is(client):
    out = np.empty(2, "f4"), client.zeros(4, np.int64)[::2]
    assert kernels.topk(np.array([1, 3, 2], "f4"), 2, out=out)[1] is out[1]
    assert (out[0].tolist(), out[1].tolist()) == ([3, 2], [1, 2])


@exhaustive
@pytest.mark.parametrize("length", [11, 300, 4400])
def test_descending_sorts_are_stable(client, length):
    x = np.resize(SPECIAL, (2, length)).astype("f2")
    order = descending_order(x)
    assert_same(kernels.argsort(client.array(x), descending=True), order)
    assert_same(kernels.sort(client.array(x), descending=True), np.take_along_axis(x, order, 1))
