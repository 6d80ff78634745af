import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import (
    FLOATS,
    TYPES,
    VIEWS,
    assert_near,
    assert_same,
    exact,
    exhaustive,
    numbers,
    thorough,
)


def check_sums(name, tensor, x, *args):
    function = getattr(np, name)
    dtype = x.dtype if x.dtype in FLOATS else function(x).dtype
    size = function(np.abs(exact(x)), *args)
    assert_near(getattr(kernels, name)(tensor, *args), function(exact(x), *args), dtype, size)


def check_all(tensor, x, axis, keepdims=False):
    check_sums("cumsum", tensor, x, axis)
    total, size = (np.sum(v, axis, keepdims=keepdims) for v in (exact(x), np.abs(exact(x))))
    dtype = x.dtype if x.dtype in FLOATS else total.dtype
    assert_near(kernels.sum(tensor, axis, keepdims), total, dtype, size)
    greatest = exact(x).max(axis, keepdims=keepdims).astype(x.dtype)
    assert_same(kernels.max(tensor, axis, keepdims), greatest)
    assert_same(kernels.argmax(tensor, axis, keepdims), exact(x).argmax(axis, keepdims=keepdims))


def test_a_long_row_agrees_with_numpy(client):
    x = numbers(40_001)
    check_all(client.array(x), x, None)


@thorough
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((1,), 0),
        ((1100, 3), -1),
        ((37, 300), 1),
        ((3, 40_001), 1),
        ((2, 700, 33), 1),
        ((3, 1500), 0),
    ],
    ids=str,
)
def test_any_shape_and_axis(client, shape, axis):
    x = numbers(shape)
    check_all(client.array(x), x, axis, keepdims=len(shape) > 2)


@thorough
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_gives_numpys_type_and_wraps_as_it_does(client, dtype):
    x = numbers((3, 100), dtype)
    check_all(client.array(x), x, 1)


@thorough
@pytest.mark.parametrize("dtype", ["i4", "f2", "f8"])
def test_long_rows_of_other_widths(client, dtype):
    x = numbers((2, 35_000), dtype)
    check_all(client.array(x), x, 1)


@thorough
@pytest.mark.parametrize("view", VIEWS)
def test_views(client, view):
    x = numbers((5, 6, 7))
    for axis in (None, 0, -1):
        check_all(VIEWS[view](client.array(x)), VIEWS[view](x), axis)


@thorough
@pytest.mark.parametrize("axes", [(), (0, 2), (-1, 1), (0, 1, 2)], ids=str)
def test_several_axes(client, axes):
    x = numbers((5, 6, 7))
    check_sums("sum", client.array(x), x, axes)
    assert_same(kernels.max(client.array(x), axes, True), x.max(axes, keepdims=True))


@pytest.mark.parametrize(
    "changes",
    [
        {39_000: 9, 5000: 9, 5001: 9, 9097: 9},
        {3: np.inf, 30_000: np.nan, 30_256: np.nan, 39_000: np.nan},
        {7: np.inf, 20_000: -np.inf},
    ],
    ids=["ties", "NaN", "infinities"],
)
def test_ties_and_nan_follow_numpy(client, changes):
    x = numbers(40_001)
    x[list(changes)] = list(changes.values())
    with np.errstate(invalid="ignore"):
        check_all(client.array(x), x, None)


def test_padding_never_wins(client):
    x = client.full(40_001, -np.inf)
    assert (kernels.max(x).item(), kernels.argmax(x).item()) == (-np.inf, 0)


def test_sixteen_bit_floats_are_summed_in_f32(client):
    assert kernels.sum(client.ones(5000, np.float16)).item() == 5000


def test_empty_tensors(client):
    x = np.zeros((0, 3), np.int32)
    for axis in (None, 0, 1):
        check_sums("sum", client.array(x), x, axis)
        check_sums("cumsum", client.array(x), x, axis)
    for name in ("max", "argmax"):
        assert_same(getattr(kernels, name)(client.array(x), 1), getattr(x, name)(1))
        with pytest.raises(ValueError, match=rf"{name}: there is no greatest .* \(0, 3\)"):
            getattr(kernels, name)(client.array(x), 0)


@pytest.mark.parametrize("dtype", ["f4", pytest.param("i4", marks=pytest.mark.large)])
@pytest.mark.without("debug")
def test_running_sums_of_many_blocks_are_right_and_repeatable(client, dtype):
    x = numbers((1 << 24) + 5 if client.properties.is_gpu else 1_100_001, dtype)
    tensor = client.array(x)
    check_sums("cumsum", tensor, x, None)
    assert_same(kernels.cumsum(tensor), kernels.cumsum(tensor).numpy())


@pytest.mark.large
@pytest.mark.without("debug")
@pytest.mark.parametrize("dtype", ["i1", "f2", "f4", "f8"])
def test_millions_of_items(client, dtype):
    x = numbers((1 << 22) + 4099, dtype)
    check_all(client.array(x), x, None)


def check_matvec(a_tensor, x_tensor, a, x):
    dtype = np.result_type(a, x)
    wide = [v.astype(np.float64 if dtype in FLOATS else dtype) for v in (a, x[..., None])]
    expected, size = np.matmul(*wide)[..., 0], np.matmul(*map(np.abs, wide))[..., 0]
    assert_near(kernels.matvec(a_tensor, x_tensor), expected, dtype, size)


def test_matvec(client):
    a, x = numbers((37, 301)), numbers(301, seed=1)
    check_matvec(client.array(a), client.array(x), a, x)


@thorough
@pytest.mark.parametrize(
    ("a", "x"),
    [
        ((1, 1), (1,)),
        ((3, 33_001), (33_001,)),
        ((2, 5, 9001), (2, 9001)),
        ((2, 1, 5, 70), (3, 70)),
        ((4, 5, 70), (70,)),
        ((5, 70), (4, 70)),
        ((0, 3), (3,)),
        ((3, 0), (0,)),
    ],
    ids=str,
)
def test_matvec_of_any_shape(client, a, x):
    a, x = numbers(a), numbers(x, seed=1)
    check_matvec(client.array(a), client.array(x), a, x)


@thorough
@pytest.mark.parametrize("k", [30, 1001])
def test_matvec_of_views(client, k):
    a, x = numbers((k, 70)), numbers(2 * k, seed=1)
    check_matvec(client.array(a).T, client.array(x)[::-2], a.T, x[::-2])


@thorough
@pytest.mark.parametrize(
    "types",
    [*((t, t) for t in [*FLOATS, "?", "i1", "u4", "i8"]), ("i1", "f4"), ("u1", "i1")],
    ids=str,
)
def test_matvec_of_other_types(client, types):
    a, x = numbers((5, 70), types[0]), numbers(70, types[1], seed=1)
    a[2] = 0
    check_matvec(client.array(a), client.array(x), a, x)


@exhaustive
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_min_and_argmin(client, axis):
    x = numbers((3, 700)).round(1)
    x[1, [5, 90]], x[2] = np.nan, np.inf
    for given in (x, numbers((3, 700), "u1")):
        assert_same(kernels.min(client.array(given), axis), given.min(axis))
        assert_same(kernels.argmin(client.array(given), axis), given.argmin(axis))


@exhaustive
@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("i4", "i1"),
        ("?", "i4"),
        ("f2", "f4"),
        ("f4", "i4"),
        ("f4", "f2"),
        ("i1", "?"),
        ("i2", "f8"),
    ],
)
def test_sums_cast_each_item_to_dtype(client, given, dtype):
    x = (numbers((2, 40_001 if client.name.startswith(("cpu", "cuda")) else 301)) * 3).astype(given)
    terms = exact(x.astype(dtype))
    size = abs(terms.astype("f8")).sum(1)
    assert_near(
        kernels.sum(client.array(x), 1, dtype=dtype), terms.sum(1, terms.dtype), dtype, size
    )
    found = kernels.cumsum(client.array(x), 1, dtype=dtype)
    assert_near(found, terms.cumsum(1, terms.dtype), dtype, size[:, None])
