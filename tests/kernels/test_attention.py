"""Attention with grouped heads, masks, windows, lengths and pages, against NumPy in f64."""

import ml_dtypes
import numpy as np
import pytest

from cubepy import kernels
from cubepy.kernels.attention_gradients import attention_backward
from tests.kernels.reference import (
    BF16,
    assert_near,
    attention_weights,
    exact,
    exhaustive,
    numbers,
    usually_on,
)


def paged(x, page, order, lengths):
    """A pool with NaN in every place that no item uses."""
    batch, heads, _, width = x.shape
    pool = np.full((order.size + 1, heads, page, width), np.nan, x.dtype)
    pool[order] = x.reshape(batch, heads, -1, page, width).swapaxes(1, 2)
    return pool, np.where(np.arange(order.shape[1]) * page < lengths[:, None], order, -1)


def check(client, sizes, dtype="f4", page=0, **options):
    batch, heads, key_heads, m, n, width = sizes
    q = numbers((batch, m, heads, width), dtype).swapaxes(1, 2)
    k, v = (numbers((batch, key_heads, n, width), dtype, seed) for seed in (1, 2))
    weights = attention_weights(exact(q), exact(k), **options)
    values = exact(v).repeat(heads // key_heads, 1)
    lengths = np.array(options.get("lengths", [n] * batch))
    for item, length in enumerate(lengths):
        k[item, :, length:] = v[item, :, length:] = np.nan
    if page:
        order = np.random.default_rng(0).permutation(batch * n // page).reshape(batch, -1)
        (k, _), (v, options["pages"]) = (paged(x, page, order, lengths) for x in (k, v))
    q = client.array(q.swapaxes(1, 2)).transpose(0, 2, 1, 3)
    found = kernels.attention(q, client.array(k), client.array(v), **options)
    roundings = float(ml_dtypes.finfo(dtype).eps) / np.finfo("f8" if dtype == "f8" else "f4").eps
    assert_near(found, weights @ values, dtype, weights @ abs(values), roundings + 100)


@usually_on("cpu", "debug")
def test_decoding_from_pages(client):
    check(client, (2, 4, 2, 1, 48, 8), page=16, lengths=[35, 0])


MASK = numbers((2, 4, 40, 70)) > 0
MASK[0, 1, 3] = False
CASES = {
    "groups": ((2, 6, 2, 40, 70, 8), {"causal": True}),
    "end": ((1, 2, 1, 70, 101, 8), {"causal": "end"}),
    "end, with more queries than keys": ((1, 2, 1, 70, 9, 8), {"causal": "end"}),
    "end and lengths": ((3, 4, 2, 3, 70, 8), {"causal": "end", "lengths": [70, 2, 33]}),
    "window": ((1, 1, 1, 100, 90, 8), {"causal": True, "window": 5}),
    "window of one query": ((2, 1, 1, 1, 90, 8), {"window": 40, "lengths": [90, 7]}),
    "boolean mask": ((2, 4, 2, 40, 70, 8), {"mask": MASK}),
    "padding mask": ((2, 4, 2, 2, 70, 8), {"mask": MASK[:, :1, :1], "scale": -2}),
    "mask of few queries": ((2, 4, 2, 2, 70, 8), {"mask": MASK[0, 0, :2]}),
    "added mask": ((2, 4, 4, 40, 70, 8), {"mask": np.where(MASK, numbers(70), -np.inf)}),
    "odd pages": (
        (2, 2, 1, 5, 120, 8),
        {"page": 40, "causal": "end", "window": 50, "lengths": [119, 41]},
    ),
    "short pages, masked": ((2, 4, 1, 40, 70, 8), {"page": 7, "mask": MASK}),
    "wide heads": ((1, 2, 1, 1, 20, 150), {"lengths": [17]}),
    "shared keys": ((2, 1, 1, 2, 1100, 8), {"lengths": [1099, 0], "causal": "end"}),
    "f64": ((1, 2, 1, 2, 20, 8), {"dtype": "f8", "lengths": [17]}),
    "f16": ((1, 2, 1, 1, 20, 8), {"dtype": "f2", "lengths": [17]}),
}


@usually_on("debug")
def test_the_backward_pass(client):
    check_gradients(client, (1, 2, 1, 5, 40, 8), causal="end")


@exhaustive
@pytest.mark.parametrize("name", CASES)
def test_options(client, name):
    check(client, CASES[name][0], **CASES[name][1])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 4, 2, 1, 272, 32), {"page": 16, "lengths": [260]}),
        pytest.param((1, 2, 1, 70, 200, 32), {"causal": "end"}, marks=pytest.mark.large),
        pytest.param((2, 4, 2, 40, 70, 32), {"mask": MASK}, marks=pytest.mark.large),
    ],
)
def test_on_tensor_cores(hopper, sizes, options):
    check(hopper, sizes, BF16, **options)


PREFILLS = [
    ((2, 2, 1, 130, 210, 40), {"page": 7, "causal": "end", "window": 50, "lengths": [209, 0]}),
    ((2, 2, 1, 40, 400, 32), {"page": 200, "lengths": [333, 3]}),
    ((2, 4, 2, 40, 70, 32), {"page": 10, "mask": MASK}),
    ((2, 2, 2, 70, 150, 32), {"causal": "end", "lengths": [149, 20]}),
]


@pytest.mark.large
@pytest.mark.parametrize(("sizes", "options"), PREFILLS)
def test_prefill_on_warpgroups(hopper, sizes, options):
    check(hopper, sizes, BF16, **options)


@pytest.mark.only("cuda")
@pytest.mark.parametrize(("sizes", "options"), PREFILLS)
def test_prefill_in_16_bits(client, sizes, options):
    check(client, sizes, "f2", **options)


@pytest.mark.only("cuda")
def test_a_prefill_checks_the_pages_that_it_reads(client):
    q, pool = client.ones((1, 1, 40, 32), "f2"), client.ones((3, 1, 16, 32), "f2")
    found = kernels.attention(q, pool, pool, pages=[[2, 0, 9]], lengths=[32])
    assert (found.numpy() == 1).all()
    for page in (3, -1):
        with pytest.raises(IndexError, match=f"index {page}"):
            kernels.attention(q, pool, pool, pages=[[2, 0, page]], lengths=[33]).numpy()


@pytest.mark.only("cuda")
@pytest.mark.parametrize("m", [1, 3, 300])
def test_a_real_models_sizes(client, m):
    check(client, (2, 16, 4, m, 2048, 128), BF16, 16, causal="end", lengths=[2041, 777])


@pytest.mark.only("cpu")
def test_a_mask_of_the_least_float_is_added_like_any_other(client):
    q, k, v = (client.array(numbers((1, 1, n, 8), seed=n)) for n in (1, 600, 600))
    found = kernels.attention(q, k, v, mask=np.full(600, np.finfo("f4").min))
    np.testing.assert_allclose(found.numpy()[0, 0, 0], v.numpy()[0, 0].mean(0), atol=1e-6)


def check_gradients(client, sizes, dtype="f4", **options):
    batch, heads, key_heads, m, n, width = sizes
    q, seed = numbers((2, batch, heads, m, width), dtype)
    k, v = numbers((2, batch, key_heads, n, width), dtype, 1)
    p, group = attention_weights(exact(q), exact(k), **options), heads // key_heads
    keys, values = (exact(x).repeat(group, 1) for x in (k, v))
    d_weights = exact(seed) @ values.mT
    d_scores = p * (d_weights - (p * d_weights).sum(3, keepdims=True))
    d_scores *= options.get("scale", width**-0.5)
    shared = [
        x.reshape(batch, -1, group, n, width).sum(2)
        for x in (d_scores.mT @ exact(q), p.mT @ exact(seed))
    ]
    for item, length in enumerate(options.get("lengths", [])):
        k[item, :, length:] = v[item, :, length:] = np.nan
    tensors = map(client.array, (q, k, v, (p @ values).astype(dtype), seed))
    for found, expected in zip(
        attention_backward(*tensors, **options), [d_scores @ keys, *shared], strict=True
    ):
        bound = (
            8
            * float(ml_dtypes.finfo(dtype).eps)
            * abs(expected).max()
            * (4 if dtype == "f4" else 0.25)
        )
        np.testing.assert_allclose(exact(found.numpy()), expected, atol=bound)


@exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "groups",
        "end, with more queries than keys",
        "end and lengths",
        "window",
        "window of one query",
        "added mask",
    ],
)
def test_gradients(client, name):
    check_gradients(client, CASES[name][0], **CASES[name][1])


WINDOW_AND_LENGTHS = {"causal": "end", "window": 140, "lengths": [299, 131]}


@pytest.mark.large
@pytest.mark.parametrize("options", [{"causal": True}, WINDOW_AND_LENGTHS])
def test_gradients_on_warpgroups(hopper, options):
    check_gradients(hopper, (2, 2, 1, 150, 300, 32), BF16, **options)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("options", [{}, {"causal": True}, WINDOW_AND_LENGTHS])
def test_gradients_of_a_real_models_sizes(client, options):
    check_gradients(client, (2, 4, 2, 701, 700, 128), BF16, **options)


X = np.ones((1, 2, 3, 4), "f4")


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": [4]}, AssertionError, "a length is 4, but there are 3 keys"),
        ({"lengths": [-1]}, AssertionError, "a length is -1"),
        ({"pages": [[0, 1]]}, IndexError, "index 1"),
        ({"lengths": [1, 2]}, ValueError, r"lengths must have the shape \(1,\), not \(2,\)"),
        ({"lengths": [1.0]}, TypeError, "lengths must have one of the types"),
        ({"pages": [0]}, ValueError, r"pages must have the shape \(1, pages\)"),
        ({"mask": [1, 0, 1]}, TypeError, "mask must have one of the types bool"),
        ({"mask": [True] * 2}, ValueError, r"does not broadcast to \(1, 2, 3, 3\)"),
        ({"causal": "start"}, ValueError, 'True, False or "end"'),
        ({"window": 2}, ValueError, "it needs causal"),
        ({"window": 0, "causal": True}, ValueError, "window must be 1 or more"),
    ],
)
def test_mistakes(client, options, error, message):
    with pytest.raises(error, match=message):
        kernels.attention(*[client.array(X)] * 3, **options).numpy()


def test_lengths_and_pages_are_checked_although_there_are_no_keys(client):
    q, pool = client.ones((1, 1, 1, 8)), client.ones((0, 1, 4, 8))
    assert not kernels.attention(q, pool, pool, pages=[[3]], lengths=[0]).numpy().any()
    with pytest.raises(IndexError, match="index 3"):
        kernels.attention(q, pool, pool, pages=[[3]], lengths=[2]).numpy()
