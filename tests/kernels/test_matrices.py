"""`matmul` and `attention`."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import kernels
from cubepy.codegen.targets import ptx_target
from cubepy.compiler import driver
from cubepy.kernels import tilings, warpgroup_tilings
from cubepy.runtime.debug.client import rewriting_client
from tests.kernels.reference import (
    BF16,
    F32,
    FLOATS,
    TYPES,
    assert_near,
    assert_same,
    exact,
    numbers,
    thorough,
)


def check_matmul(client, a, b, left=lambda x: x, right=lambda x: x, roundings=8, **options):
    """`left` and `right` make views, on the device and on the host alike."""
    found = kernels.matmul(left(client.array(a)), right(client.array(b)), **options)
    a, b, dtype = left(a), right(b), np.promote_types(a.dtype, b.dtype)
    if dtype in FLOATS:
        a, b = a.astype(float), b.astype(float)
    assert_near(found, a @ b, dtype, np.abs(exact(a)) @ np.abs(exact(b)), roundings)


def test_matmul_of_odd_matrices(client):
    check_matmul(client, numbers((70, 45)), numbers((45, 67), seed=1))


@thorough
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_matmul_of_each_type(client, dtype):
    a, b = numbers((33, 48), dtype), numbers((48, 32), dtype, 1)
    check_matmul(client, a & (numbers(a.shape) > 1) if dtype.kind == "b" else a, b)


@thorough
@pytest.mark.parametrize("types", [("i1", "u1"), ("i4", "f4"), ("f2", "f4"), ("?", "i2")], ids=str)
def test_matmul_promotes_as_numpy_does(client, types):
    check_matmul(client, numbers((5, 9), types[0]), numbers((9, 4), types[1], 1))


@thorough
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 3, 7), (7,)),
        ((1, 1), (1, 1)),
        ((3, 1), (1, 4)),
        ((2, 3, 5, 7), (7, 4)),
        ((6, 1, 7), (7, 4)),
        ((5, 7), (2, 3, 7, 4)),
        ((2, 3, 5, 7), (2, 3, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((2, 3, 5, 7), (2, 1, 7, 4)),
        ((0, 7), (7, 4)),
        ((3, 0), (0, 4)),
        ((0, 3, 7), (1, 7, 4)),
    ],
    ids=str,
)
def test_matmul_shapes(client, a, b):
    check_matmul(client, numbers(a), numbers(b, seed=1))


@thorough
def test_matmul_of_views(client):
    check_matmul(client, numbers((45, 70), BF16), numbers((45, 67), BF16, 1), lambda x: x.T)
    a, b = numbers((2, 24, 24), BF16), numbers((2, 24, 24), BF16, 1)
    check_matmul(client, a, b, lambda x: x[::-1, 1:, ::-1], lambda x: x[1].T)
    check_matmul(client, a, b, lambda x: x[:, ::2, 3:], lambda x: x[:, 3:, :21])


def test_matmul_into_one_of_its_factors(client):
    a = np.arange(9, dtype=F32).reshape(3, 3)
    x = client.array(a)
    kernels.matmul(x, x, out=x)
    assert_same(x, a @ a)


@thorough
def test_tf32_is_used_only_on_request(client):
    a, b = numbers((64, 64)), numbers((64, 64), seed=1)
    check_matmul(client, a, b, right=lambda x: x.T)
    check_matmul(client, a, b, right=lambda x: x.T, roundings=4 << 13, tf32=True)


def test_matmul_on_warpgroups(hopper):
    check_matmul(hopper, numbers((2, 70, 72), BF16), numbers((2, 72, 40), BF16, 1))
    check_matmul(hopper, numbers(64, BF16), numbers((64, 72), BF16, 1))
    check_matmul(hopper, numbers((72, 64), BF16), numbers(64, BF16, 1))
    check_matmul(hopper, numbers((5, 64), "f2"), numbers((100, 64), "f2", 1), right=lambda x: x.T)


def test_matmul_splits_a_long_sum(hopper, monkeypatch):
    monkeypatch.setattr(warpgroup_tilings, "_LAUNCH_COST", 0)
    assert warpgroup_tilings.matmul_tiling(hopper, BF16, (40, 48), 520)[1] > 1
    for rows in (8, 40):
        check_matmul(hopper, numbers((rows, 520), BF16), numbers((520, 48), BF16, 1))


@pytest.mark.parametrize("dtype", [BF16, "i1"], ids=str)
def test_matmul_copies_factors_that_cannot_be_streamed(hopper, monkeypatch, dtype):
    monkeypatch.setitem(kernels.matmul.__globals__, "_WORTH_A_COPY", (1, 1))
    a, b = numbers((37, 67), dtype), numbers((2, 37, 19), dtype, 1)
    check_matmul(hopper, a, b, lambda x: x.T)


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (2304, 2304, 320, BF16),
        (1001, 515, 1027, BF16),
        (17, 4096, 1000, "f2"),
        (16, 64, 40000, BF16),
        (64, 64, 40000, F32),
        (1100, 1200, 333, "i1"),
    ],
    ids=str,
)
def test_large_matmuls(client, m, n, k, dtype):
    a, b = numbers((m, k), dtype), numbers((k, n), dtype, 1)
    if a.dtype in FLOATS:
        check_matmul(client, a, b, roundings=32)
    else:  # NumPy multiplies integers slowly
        expected = (a.astype(float) @ b.astype(float)).astype(np.int64).astype(dtype)
        assert_same(kernels.matmul(client.array(a), client.array(b)), expected)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (
            numbers((2, 3)),
            numbers((4, 2)),
            ValueError,
            r"\(2, 3\) and \(4, 2\) cannot be multiplied",
        ),
        (numbers(()), numbers((4,)), ValueError, "cannot be multiplied"),
        (numbers((2, 2, 3)), numbers((5, 3, 2)), ValueError, "do not broadcast"),
    ],
)
def test_matmul_refuses(a, b, error, message):
    with pytest.raises(error, match=message) as caught:
        kernels.matmul(a, b)
    assert isinstance(caught.value, cubepy.LaunchError)


def check_attention(client, sizes, dtype=F32, causal=False, scale=None, arrange=lambda x: x):
    *heads, m, n, width, value_width = sizes
    shapes = (m, width), (n, width), (n, value_width)
    arrays = [numbers((*heads, *shape), dtype, seed) for seed, shape in enumerate(shapes)]
    tensors = [arrange(client.array(x)) for x in arrays]
    found = kernels.attention(*tensors, causal=causal, scale=scale)
    q, k, v = (exact(arrange(x)) for x in arrays)
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale
    scores = np.where(np.tri(*scores.shape[2:], dtype=bool) | (not causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    weights /= weights.sum(3, keepdims=True)
    # A weight is rounded to the type, and is as far off in proportion as its score is in all.
    working = np.finfo("f8" if dtype == "f8" else "f4").eps
    score_size = (np.abs(q) @ np.abs(k).mT * abs(scale)).max(initial=1)
    roundings = float(ml_dtypes.finfo(dtype).eps) / working + 8 * score_size + 8
    assert_near(found, weights @ v, dtype, weights @ np.abs(v), roundings)


def test_attention(client):
    check_attention(client, (2, 2, 70, 70, 16, 16), causal=True)


def test_a_nan_in_attention_reaches_just_the_queries_that_see_it(client):
    dtype = "f2" if client.properties.tensor_core_types else "f4"
    q, k, v = (numbers((2, 2, 70, 16), dtype, seed) for seed in range(3))
    q[0, 0, 3, 5] = k[0, 1, 40, 0] = k[1, 0, :, 2] = np.nan
    expected = np.zeros(q.shape, bool)
    expected[0, 0, 3] = expected[0, 1, 40:] = expected[1, 0] = True
    found = kernels.attention(*map(client.array, (q, k, v)), causal=True).numpy()
    np.testing.assert_array_equal(np.isnan(found), expected)


@thorough
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_attention_of_each_type(client, dtype):
    check_attention(client, (1, 2, 33, 75, 16, 16), dtype)


@thorough
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1),
        (1, 2, 1, 90, 7, 13),
        (1, 1, 90, 5, 7, 13),
        (1, 1, 3, 9, 140, 130),
        (1, 1, 3, 4, 0, 5),
        (1, 1, 3, 0, 4, 5),
        (0, 2, 3, 4, 4, 5),
    ],
    ids=str,
)
def test_attention_shapes(client, sizes, causal):
    check_attention(client, sizes, causal=causal)


@thorough
@pytest.mark.parametrize("scale", [0, -0.5, 50, 1e12])
def test_attention_scales(client, scale):
    check_attention(client, (2, 2, 70, 70, 16, 16), causal=True, scale=scale)


@thorough
def test_attention_of_views(client):
    check_attention(client, (2, 2, 40, 40, 17, 17), arrange=lambda x: x[::-1, :, ::2, 1:])


@pytest.mark.parametrize(
    ("sizes", "causal"),
    [
        ((1, 2, 200, 200, 32, 32), True),
        ((1, 1, 9, 300, 40, 24), False),
        ((1, 1, 200, 150, 136, 8), True),
    ],
    ids=str,
)
def test_attention_on_warpgroups(hopper, sizes, causal):
    check_attention(hopper, sizes, BF16, causal)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [64, 80, 128, 256, 320])
def test_large_attention(client, width, causal):
    check_attention(client, (2, 12, 700, 700, width, width), BF16, causal)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_the_products_assemble_for(arch, monkeypatch):
    """The suite hands all PTX to `ptxas`."""
    target, interpret, texts = ptx_target(arch), driver.Compilation._for_interpreter, []

    def compile_too(compilation, choice):
        real = driver.compile_kernel(dataclasses.replace(compilation.request, target=target))
        texts.append(real.program.describe())
        return interpret(compilation, choice)

    client = rewriting_client(ptx_target(arch, processors=5))
    x = client.ones((1, 1, 64, 16), "f2")
    monkeypatch.setattr(driver.Compilation, "_for_interpreter", compile_too)
    assert (kernels.matmul(x[0, 0], x[0, 0].T).numpy() == 16).all()
    assert (kernels.attention(x, x, x).numpy() == 1).all()
    assert [("wgmma" if arch == "sm_90" else "mma.sync") in text for text in texts] == [True] * 2


def test_attention_refuses():
    x = numbers((1, 2, 3, 4))
    for arguments, options, error, message in [
        ((x, x, x[0]), {}, ValueError, r"not \(1, 2, 3, 4\), \(1, 2, 3, 4\) and \(2, 3, 4\)"),
        ((x[:, :1], x, x), {}, ValueError, "1 heads must be a multiple of k's 2"),
        ((x, x, x.astype("f2")), {}, TypeError, "one type"),
        ([x.astype("i4")] * 3, {}, TypeError, "not i32"),
        ((x, x, x), {"scale": "1"}, TypeError, "scale must be a number"),
    ]:
        with pytest.raises(error, match=message):
            kernels.attention(*arguments, **options)


@pytest.mark.only("cpu", "cuda")
def test_long_sums_of_equal_terms_stay_accurate(client):
    length, tenth = 1 << 20, float(np.float32(0.1))
    product = kernels.matmul(client.full((2, length), 0.1), client.ones((length, 2)))
    np.testing.assert_allclose(product.numpy(), tenth * length, 2e-4)
    q, k = client.zeros((1, 1, 1, 4)), client.zeros((1, 1, length, 4))
    np.testing.assert_allclose(kernels.attention(q, k, client.full(k.shape, 0.1)), tenth, 2e-4)


@thorough
def test_attention_that_sets_its_sum_aside(client, monkeypatch):
    monkeypatch.setattr(tilings, "longest_sum", lambda dtype: 64)
    q, k, v = numbers((1, 1, 33, 8)), *numbers((2, 1, 1, 300, 8), seed=1)
    k[0, 0, 0] = 3 * q[0, 0, 0]  # the greatest score comes last, and rescales what was set aside
    weights = np.exp(q.astype("f8") @ k.mT / 8**0.5)
    found = kernels.attention(*map(client.array, (q, k, v))).numpy()
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)


@pytest.mark.only("wgpu")
def test_an_outer_product_with_one_row_needs_little_shared_memory(client):
    a, b = numbers((1, 1), "f8"), numbers((1, 30), "f8")
    assert_same(kernels.matmul(client.array(a), client.array(b)), a @ b)
