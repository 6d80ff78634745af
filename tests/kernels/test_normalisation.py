import ml_dtypes
import numpy as np
import pytest

from cubepy import kernels
from cubepy.kernels import normalisation
from tests.kernels.reference import BF16, FLOATS, VIEWS, assert_near, exact, numbers, thorough

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check_softmax(tensor, x, axis=-1):
    shifted = exact(x) - exact(x).max(axis, keepdims=True)
    expected = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    # The rounding of the shift is magnified by its size, and `exp` may be 4 ulp off.
    size = expected * (1 + np.abs(np.nan_to_num(shifted, neginf=0)) / 8)
    assert_near(kernels.softmax(tensor, axis), expected, x.dtype, size, roundings=16)


def check_norms(tensor, x, weight=None, bias=None):
    wide = exact(x)
    scale, shift = 1 if weight is None else exact(weight), 0 if bias is None else exact(bias)
    spread = np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    expected = (wide - wide.mean(-1, keepdims=True)) / spread * scale + shift
    size = (np.abs(wide) + np.abs(wide).mean(-1, keepdims=True)) / spread * abs(scale) + abs(shift)
    assert_near(kernels.layer_norm(tensor, weight, bias), expected, x.dtype, size, roundings=12)
    expected = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 0.25) * scale
    found = kernels.rms_norm(tensor, weight, 0.25)
    assert_near(found, expected, x.dtype, np.abs(expected), roundings=12)


def test_rows_agree_with_numpy(client):
    x = numbers((7, 100))
    check_softmax(client.array(x), x)
    check_norms(client.array(x), x, *numbers((2, 100), seed=1))


@thorough
@pytest.mark.parametrize(
    "shape", [(1,), (300, 3), (2, 3, 1025), (2, 5120), (2, 4100), (2, 33_001)], ids=str
)
def test_any_shape(client, shape):
    x = numbers(shape) + np.linspace(0, 5, shape[-1], dtype=np.float32)
    check_softmax(client.array(x), x)
    check_norms(client.array(x), x, *numbers((2, shape[-1]), seed=1))


@thorough
@pytest.mark.parametrize(("shape", "axis"), [((3, 30, 70), 1), ((4100, 3), 0)], ids=str)
def test_softmax_of_columns(client, shape, axis):
    x = numbers(shape)
    check_softmax(client.array(x), x, axis)


@thorough
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_float_type_with_no_weights(client, dtype):
    x = (numbers((7, 100)) * 300).astype(dtype)  # whose squares overflow f16
    check_softmax(client.array(x), x)
    check_norms(client.array(x), x)


@thorough
def test_weights_may_have_another_type_and_come_alone(client):
    x = numbers((7, 100), BF16)
    check_norms(client.array(x), x, weight=numbers(100, seed=1))
    check_norms(client.array(x), x, bias=numbers(100, seed=1))


@thorough
@pytest.mark.parametrize("view", VIEWS)
def test_views(client, view):
    x = numbers((8, 7, 8))
    check_softmax(VIEWS[view](client.array(x)), VIEWS[view](x))
    check_norms(VIEWS[view](client.array(x)), VIEWS[view](x))


def check_hard_rows(client, width):
    x = numbers((7, width))
    x[0] += 1e4
    x[1, : width * 3 // 4], x[2] = -np.inf, -np.inf
    x[3, -1], x[4, 5], x[5] = np.nan, np.inf, -3e38
    check_softmax(client.array(x), x)
    x[5] = 7
    check_norms(client.array(x), x, *numbers((2, width), seed=1))


def test_large_masked_and_constant_rows(client):
    check_hard_rows(client, 100)


@thorough
def test_large_masked_and_constant_rows_longer_than_a_tile(client):
    check_hard_rows(client, 33_001)


def extreme_rows(dtype, width):
    """Huge, tiny, constant and nearly constant rows, and rows whose parts differ in size."""
    limits, normal = ml_dtypes.finfo(dtype), numbers(width, "f8")
    most, least, step = float(limits.max), float(limits.tiny), float(limits.eps)
    sizes = [most / 8, most**0.5, most**0.45, 12345.6, 1, least**0.5, least / step * 8]
    rows = [np.full(width, value) for value in (most, -most, 0, *sizes)]
    rows += [size * normal for size in sizes]
    rows += [size * (1 + step * np.round(normal)) for size in sizes]
    rows += [size * (1 + step * (np.arange(width) == 0)) for size in sizes]
    rows += [normal + 15, normal + 1000, np.sign(normal) * most]
    rows += [np.where(np.arange(width) == at, most / 2, normal) for at in (0, width - 1)]
    rows += [np.where(np.arange(width) < width // 2, size, normal * sizes[-1]) for size in sizes]
    return np.array(rows).astype(dtype)


def exact_norm(x, eps, subtracts_mean):
    """NumPy in f64, on rows that are scaled and shifted exactly so that it suffices for f64 too."""
    wide = exact(x)
    _, exponent = np.frexp(np.maximum(np.abs(wide).max(-1, keepdims=True), eps**0.5))
    wide = np.ldexp(wide, -exponent)
    if subtracts_mean:
        wide = wide - np.sort(wide)[:, [wide.shape[1] // 2]]
        wide = wide - wide.mean(-1, keepdims=True)
    scaled_eps = eps and np.maximum(np.ldexp(eps, -2 * exponent), 1e-300)
    return wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + scaled_eps)


def check_extreme_rows(client, dtype, width, epsilons=(1e-5, 0.0, 1e-60)):
    x = extreme_rows(dtype, width)
    if "strict_floats" not in client.properties.features:  # subnormal f32 may count as zero
        x[abs(exact(x)) < np.finfo("f8" if dtype == "f8" else "f4").tiny] = 0
    for function, subtracts_mean in ((kernels.layer_norm, True), (kernels.rms_norm, False)):
        for eps in epsilons:
            expected = exact_norm(x, eps, subtracts_mean)
            # The error is relative to the item or, after a subtraction, to the row's deviation.
            size = np.abs(expected) + np.sqrt((expected**2).mean(-1, keepdims=True)) + 1e-15
            found = function(client.array(x), eps=eps)
            assert_near(found, expected, dtype, size, roundings=32)


def test_norms_of_extreme_rows(client):
    check_extreme_rows(client, np.dtype("f4"), 100)


@thorough
@pytest.mark.parametrize(
    ("dtype", "width"), [("f2", 100), (BF16, 1024), ("f8", 100), ("f4", 4096)], ids=str
)
def test_norms_of_extreme_rows_of_other_types_and_widths(client, dtype, width):
    check_extreme_rows(client, np.dtype(dtype), width)


@thorough
@pytest.mark.parametrize(("dtype", "width"), [("f4", 33_001), ("f8", 16_500)])
def test_norms_of_extreme_rows_longer_than_a_tile(client, dtype, width, monkeypatch):
    if client.name.startswith("debug"):  # it would take minutes over such rows
        monkeypatch.setattr(normalisation, "_plan", lambda _, s, __: ((1, 32), 4, 4 * s[0]))
        width = 100
    check_extreme_rows(client, np.dtype(dtype), width)


@thorough
def test_norms_of_constant_rows_are_exact(client):
    x = np.repeat(np.float32([[0.1], [12345.6], [1e6 + 0.1], [3e17], [-4e25]]), 768, axis=1)
    assert not kernels.layer_norm(client.array(x)).numpy().any()
    np.testing.assert_allclose(kernels.rms_norm(client.array(x)).numpy(), np.sign(x), 1e-4)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_empty_tensors(client, shape):
    for function in (kernels.softmax, kernels.layer_norm, kernels.rms_norm):
        assert function(client.empty(shape)).shape == shape
