"""`linear`, `grouped_matmul` and `matmul(dtype=)`, against NumPy in f64."""

import math

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import cube, kernels
from tests.kernels.reference import BF16, assert_near, exact, exhaustive, numbers, usually_on

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@cube
def silu(x):
    return x / (1 + math.exp(-x))


@cube
def leaky(x):
    if x < 0:
        return x / 4
    return x


@cube
def with_local_array(x):
    """Tile kernels have none."""
    options = cubepy.local(x.dtype, 2)
    options[0], options[1] = x / 4, x
    return options[int(x > 0)]


IN_NUMPY = {
    None: lambda x: x,
    silu: lambda x: x / (1 + np.exp(-x)),
    leaky: lambda x: np.maximum(x, x / 4),
    with_local_array: lambda x: np.maximum(x, x / 4),
}


def check_linear(client, shape, n, dtype="f4", activation=silu, w_type=None, by_columns=False):
    x, w = numbers(shape, dtype), numbers((n, shape[-1]), w_type or dtype, 1)
    bias, residual = numbers(n, dtype, 2), numbers((*shape[:-1], n), dtype, 3)
    scale = abs(numbers(n, seed=4)) / 100 if w_type else 0.25
    weights = client.array(w.T).T if by_columns else client.array(w)
    options = {"activation": activation, "residual": client.array(residual), "scale": scale}
    found = kernels.linear(client.array(x), weights, client.array(bias), **options)
    x, w, bias, residual = (t.astype(float) for t in (x, w, bias, residual))
    expected = IN_NUMPY[activation](x @ w.T * scale + bias) + residual
    assert_near(found, expected, dtype, abs(x) @ abs(w.T) * scale + abs(bias) + abs(residual), 16)


@usually_on("debug")
def test_linear(client):
    check_linear(client, (2, 9, 35), 37)


@exhaustive
@pytest.mark.parametrize(
    ("shape", "n", "options"),
    [
        ((35,), 70, {}),
        ((1, 35), 70, {"by_columns": True, "dtype": "f2"}),
        ((1, 70_000), 3, {}),
        ((1, 9000), 3, {"by_columns": True}),
        ((5, 9), 1, {"dtype": "f8"}),
        ((3, 17_000), 2, {}),
        ((3, 0), 4, {}),
        ((0, 3), 4, {}),
        ((9, 35), 37, {"activation": leaky}),
        ((1, 35), 37, {"activation": leaky}),
        ((9, 35), 37, {"activation": with_local_array}),
        ((1, 35), 37, {"activation": with_local_array}),
        ((9, 35), 37, {"dtype": BF16, "w_type": "i1"}),
        ((70, 80), 136, {"dtype": BF16, "w_type": "i1"}),
    ],
    ids=str,
)
def test_each_way_to_a_layer(client, shape, n, options):
    check_linear(client, shape, n, **options)


@pytest.mark.parametrize("rows", [3, pytest.param(70, marks=pytest.mark.large)])
def test_linear_on_warpgroups(hopper, rows):
    check_linear(hopper, (rows, 64), 72, BF16)


@pytest.mark.large
@pytest.mark.parametrize(("shape", "by_columns"), [((140, 72), False), ((33, 2112), True)])
def test_8_bit_weights_on_warpgroups(hopper, shape, by_columns):
    check_linear(hopper, shape, 48, BF16, w_type="i1", by_columns=by_columns)


@pytest.mark.only("debug")
def test_a_layer_adds_to_its_residual_in_place_and_sees_changed_globals(client):
    slope = 2

    @cube
    def sloped(x):
        return slope * x

    x, w, total = client.ones((1, 3)), client.ones((2, 3)), client.zeros((1, 2))
    for slope in (2, 2, 2, 5):  # noqa: B007
        kernels.linear(x, w, activation=sloped, residual=total, out=total)
    assert total.tolist() == [[33, 33]]


@exhaustive
@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    ("given", "dtype"), [("i1", "i4"), ("u1", "f4"), ("f2", "f4"), ("f4", "f8")]
)
def test_matmul_gives_the_type_asked_for(client, rows, given, dtype):
    a, b = numbers((rows, 70), given), numbers((70, 21), given, 1)
    found = kernels.matmul(client.array(a), client.array(b), dtype=np.dtype(dtype))
    a, b = a.astype(float), b.astype(float)
    assert_near(found, a @ b, dtype, abs(a) @ abs(b))


@exhaustive
@pytest.mark.parametrize("rows", [1, 19])
def test_8_bit_floats(client, rows):
    x, w = numbers((rows, 70)).astype(E4M3), numbers((21, 70), seed=1).astype(E5M2)
    expected, size = (f(x.astype(float)) @ f(w.astype(float)).T for f in (np.array, abs))
    left, right = client.array(x), client.array(w)
    assert_near(kernels.matmul(left, right.T, dtype=cubepy.f32), expected, "f4", size, 2000)
    assert_near(kernels.linear(left, right, scale=0.5), expected / 2, "f4", size, 2000)
    assert_near(kernels.linear(client.array(x.astype("f2")), right), expected, "f2", size)
    assert kernels.matmul(left, left.T).dtype == E4M3


def check_groups(client, offsets, rows, dtype="f4", k=24, n=40, first=0):
    x, w = numbers((rows, k), dtype), numbers((len(offsets) - 1, k, n), dtype, 1)
    expected, size = np.zeros((2, rows, n))
    for matrix, start, end in zip(exact(w), offsets, offsets[1:], strict=False):
        expected[start:end] = exact(x[start:end]) @ matrix
        size[start:end] = abs(exact(x[start:end])) @ abs(matrix)
    out = client.full((rows, n), np.nan, x.dtype)
    kernels.grouped_matmul(client.array(x), client.array(w), offsets[first:], out=out)
    assert_near(out, expected, dtype, size)


@usually_on("debug")
def test_grouped_matmul(client):
    check_groups(client, [3, 3, 4, 140, 140, 150], 155)


@exhaustive
@pytest.mark.parametrize(("offsets", "rows"), [([0, 64, 128], 128), ([0, 0], 0), ([0, 0, 0], 5)])
def test_offsets_may_be_the_ends_of_the_runs(client, offsets, rows):
    check_groups(client, offsets, rows, first=1)


@pytest.mark.large
def test_grouped_matmul_on_warpgroups(hopper):
    check_groups(hopper, [0, 5, 140, 150], 150, BF16, 64, 64)


X = np.ones((2, 3), "f4")


@pytest.mark.only("debug")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: kernels.linear(x, x.T), ValueError, r"not \(2, 3\) and \(3, 2\)"),
        (lambda x: kernels.linear(x, x, x[0]), ValueError, r"bias has the shape \(3,\)"),
        (lambda x: kernels.linear(x, x, residual=x), ValueError, "residual has the shape"),
        (lambda x: kernels.linear(x, x, activation="relu"), TypeError, "a @cube function"),
        (lambda x: kernels.linear(x, x, activation=divmod), cubepy.CompileError, "divmod"),
        (
            lambda x: kernels.linear(x, x, activation=lambda v: v - v.max()),
            cubepy.CompileError,
            "f32 has no attribute `max`",
        ),
        (lambda x: kernels.linear([1, 2, 3], x), TypeError, "x must have one of the types"),
        (
            lambda x: kernels.matmul(x, x.T, dtype=cubepy.i32),
            TypeError,
            "f32 cannot have the type i32",
        ),
        (lambda x: kernels.grouped_matmul(x, x.T[None], [0, 1, 2]), ValueError, r"shape \(2,\)"),
        (lambda x: kernels.grouped_matmul(x, x.T[None], [2, 1]), AssertionError, "must rise"),
        (
            lambda x: kernels.grouped_matmul(x, x.T[None], [0, 3]),
            AssertionError,
            "3 comes before 2",
        ),
        (
            lambda x: kernels.grouped_matmul(x, x.T[None], [-1, 2]),
            AssertionError,
            "0 comes before -1",
        ),
    ],
)
def test_mistakes(client, call, error, message):
    with pytest.raises(error, match=message):
        call(client.array(X)).numpy()


@pytest.mark.only("cuda", "vulkan", "wgpu")
@exhaustive
@pytest.mark.parametrize(("length", "dtype"), [(136, "f2"), (512, "f4"), (3080, "f2")])
def test_a_vector_times_a_small_matrix(client, length, dtype):
    check_linear(client, (1, length), 7, dtype)
