"""`transpose`, `sort`, `argsort` and `histogram`, whose results are exact."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from cubepy import kernels
from cubepy.codegen.targets import ptx_target
from cubepy.ir.ops import OPS
from cubepy.kernels import counting
from cubepy.runtime.debug.client import rewriting_client
from tests.kernels.reference import (
    BF16,
    FLOATS,
    TYPES,
    VIEWS,
    assert_same,
    exact,
    numbers,
    thorough,
)


def test_transpose_gives_a_contiguous_copy(client):
    x = numbers((70, 131))
    found = kernels.transpose(client.array(x))
    assert found.strides == (70, 1)
    assert_same(found, x.T)


@thorough
@pytest.mark.parametrize("axes", list(itertools.permutations([0, 1, -1])), ids=str)
def test_transpose_in_every_order(client, axes):
    x = numbers((5, 6, 7))
    assert_same(kernels.transpose(client.array(x), axes), x.transpose(axes))


@thorough
@pytest.mark.parametrize(
    "shape", [(), (3,), (0, 3), (3, 1500), (1500, 3), (2, 3, 4, 5, 3)], ids=str
)
def test_transpose_of_any_shape(client, shape):
    x = numbers(shape)
    assert_same(kernels.transpose(client.array(x)), x.T)


@thorough
@pytest.mark.parametrize("dtype", ["?", "i1", BF16, "u8"], ids=str)
def test_transpose_of_other_types(client, dtype):
    x = numbers((21, 67), dtype)
    assert_same(kernels.transpose(client.array(x)), x.T)


def with_ties(shape, dtype):
    x = numbers(shape, dtype)
    flat, random = x.reshape(-1), np.random.default_rng(1)
    special = flat[:5]
    if x.dtype in FLOATS:
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1e-40]).astype(
            dtype
        )
    elif x.dtype.kind != "b":
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    flat[random.integers(0, x.size, x.size // 3)] = random.choice(special, x.size // 3)
    return x


def check_sorts(tensor, x, axis=-1):
    places = np.argsort(exact(x), axis, stable=True)
    assert_same(kernels.argsort(tensor, axis), places)
    found, expected = kernels.sort(tensor, axis), np.take_along_axis(x, places, axis)
    assert_same(found, expected)
    zeros = expected == 0
    assert found.numpy()[zeros].tobytes() == expected[zeros].tobytes()


@pytest.mark.parametrize(("length", "dtype"), [(50, "f4"), (4500, "i1")])
def test_sorts_are_stable_with_nan_last(client, length, dtype):
    x = with_ties((2, length), dtype)
    check_sorts(client.array(x), x)


@thorough
@pytest.mark.parametrize("shape", [(1,), (9, 64), (3, 65), (2, 1000), (4096,), (2, 4500)], ids=str)
def test_sorts_of_any_length(client, shape):
    x = with_ties(shape, np.float32)
    check_sorts(client.array(x), x)


@thorough
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_sorts_of_every_type(client, dtype):
    x = with_ties((3, 50), dtype)
    check_sorts(client.array(x), x)


@pytest.mark.large
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("length", [700, 9001])
def test_longer_sorts_of_every_type(client, dtype, length):
    x = with_ties((2, length), dtype)
    check_sorts(client.array(x), x)


@pytest.mark.large
@pytest.mark.without("debug")
def test_a_sort_of_millions(client):
    x = with_ties(3_000_001, np.float32)
    check_sorts(client.array(x), x)


@thorough
@pytest.mark.parametrize("view", VIEWS)
def test_views(client, view):
    whole = with_ties((3, 4, 5), np.float32)
    tensor, x = VIEWS[view](client.array(whole)), VIEWS[view](whole)
    assert_same(kernels.transpose(tensor), x.T)
    for axis in (None, 0, 1, -1):
        check_sorts(tensor, x, axis)
    check_histogram(tensor, x, 9, (-1, 1))


def test_sorts_of_nothing(client):
    for shape in ((0,), (0, 5), (5, 0)):
        check_sorts(client.empty(shape), np.empty(shape, np.float32))


def check_histogram(tensor, x, *args):
    x = x.astype(np.float32) if x.dtype == BF16 else x.astype(np.uint8) if x.dtype == bool else x
    assert_same(kernels.histogram(tensor, *args), np.histogram(x, *args)[0])


@pytest.mark.parametrize(
    ("bins", "span"),
    [(1, (0, 1)), (100, (-1.7, 2.3)), (1000, (0.1, 0.1001)), (7, (-1e38, 1e38)), (3, (1, 1))],
    ids=str,
)
def test_histogram_counts_as_numpy_at_and_beside_each_edge(client, bins, span):
    x = numbers(9001)
    edges = np.histogram_bin_edges(x, bins, span)
    beside = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([x, edges, *beside, [np.nan, np.inf, -np.inf]], dtype=np.float32)
    check_histogram(client.array(x), x, bins, span)


@pytest.fixture
def flushing(monkeypatch):
    """An interpreter that passes for wgpu, and compares subnormal floats as zero."""

    def flushed(compare, *operands):
        return compare(*(np.where(abs(np.float64(x)) < 2.0**-126, 0, x) for x in operands))

    for name in ("lt", "le"):
        evaluate = functools.partial(flushed, OPS[name].evaluate)
        monkeypatch.setitem(OPS, name, dataclasses.replace(OPS[name], evaluate=evaluate))
    monkeypatch.setattr(counting, "runs_shaders", lambda client: True)
    return rewriting_client(ptx_target("sm_80"))


@pytest.mark.parametrize("dtype", ["f4", BF16], ids=str)
def test_histogram_tells_subnormal_items_from_zero_where_the_device_cannot(flushing, dtype):
    x = np.float32([-1, -1e-39, -1e-39, -0.0, 0, 1e-39, 2e-39, 1, np.nan, -np.nan]).astype(dtype)
    for bins, span in ((2, (-1, 1)), (2, (0, 1)), (2, (-1, 0)), ([-1, 1e-50, 1.5e-39, 1], None)):
        check_histogram(flushing.array(x), x, bins, span)


def test_histogram_counts_a_subnormal_item_that_the_range_missed(flushing, monkeypatch):
    monkeypatch.setattr(counting, "_span", lambda x: np.float32([0, 1]))
    x = np.float32([-1e-40, 0.3, 0.7, 1])
    check_histogram(flushing.array(x), x, 2)


def test_the_range_of_a_histogram_may_be_of_arrays(client):
    x = numbers(9001)
    found = kernels.histogram(client.array(x), 5, (np.array(x.min()), client.array(x.max())))
    assert_same(found, np.histogram(x, 5)[0])


@thorough
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", *FLOATS], ids=str)
def test_histogram_of_other_types(client, dtype):
    x = (np.abs(numbers(5001)) * 40).astype(dtype)
    for bins, span in ((10, (0, 100)), (7, (-300.5, 300)), (4, (-9, -1)), (4, (1e3, 2e3))):
        check_histogram(client.array(x), x, bins, span)


def test_histogram_of_timestamps(client):
    t = np.array([1700000000000000200, 1700000500000000000, 1700001000000000100])
    assert kernels.histogram(client.array(t), 3).numpy().tolist() == [1, 1, 1]


@thorough
@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_histogram_of_integers_that_no_f64_holds(client, dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    spans = [(limits.min, limits.max), (limits.max - 10**6, limits.max), (2**53 - 40, 2**53 + 99)]
    spans += [(limits.min + 1, limits.min + 10**13), (2**60 + 2**36, 2**60 + 2**36 + 7 * 2**38)]
    for low, high in spans:
        edges = np.linspace(float(low), float(high), 8)
        steps = {sign * 2**n + by for n in range(12) for sign in (-1, 1) for by in (-1, 0, 1)}
        near = [int(edge) + step for edge in (*edges, low, high) for step in steps]
        x = np.array([item for item in near if limits.min <= item <= limits.max], dtype)
        x = np.concatenate([x, random.integers(low, high, 500, dtype)])
        whole = tuple(np.array([low, high], dtype))
        for span in (whole, (float(low), float(high)), (whole[0], float(high))):
            check_histogram(client.array(x), x, 7, span)
        for given in (edges, np.array([low, (low + high) // 2, high], dtype), [-np.inf, 1e30]):
            check_histogram(client.array(x), x, given)
        inside = x[(x > low) & (x < high)]
        check_histogram(client.array(inside), inside, 7)


@thorough
@pytest.mark.parametrize("bins", [3000, 70_000])
def test_histogram_of_many_bins(client, bins):
    x = numbers(9001)
    check_histogram(client.array(x), x, bins, (-2, 2))


@thorough
def test_histogram_finds_its_range_or_takes_edges(client):
    x = numbers(5001)
    check_histogram(client.array(x), x, 17)
    x[:3] = 0.1, 0.7, np.inf
    for edges in ([-1, 0.1, 0.1, 0.2, 0.7], [-np.inf, 0, np.inf], np.arange(-3, 3)):
        check_histogram(client.array(x), x, edges)


def test_histogram_of_nothing(client):
    assert_same(kernels.histogram(client.empty(0), 3, (0, 1)), np.zeros(3, np.int64))
