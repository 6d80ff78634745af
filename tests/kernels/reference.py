"""Data for the library's tests, and how near a result must be to NumPy's in f64."""

import ml_dtypes
import numpy as np
import pytest

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("f2"), BF16, np.dtype("f4"), np.dtype("f8")]
TYPES = [*map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]), *FLOATS]
F32 = np.dtype("f4")

# Each shape of tile and each type is a compilation. These tests always run on `debug` and `cuda`.
thorough = pytest.mark.usefixtures("thorough")
exhaustive = pytest.mark.usefixtures("exhaustive")  # and these always on `cuda`


def numbers(shape, dtype=F32, seed=0):
    """Normal floats, or integers over the whole range of their type."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype in FLOATS:
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return random.integers(low, high, shape, dtype, endpoint=True)


def exact(x):
    return x.astype(np.float64) if x.dtype in FLOATS else x


def assert_same(tensor, expected):
    found, expected = tensor.numpy(), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(exact(found), exact(expected))


def assert_near(tensor, expected, dtype, size, roundings=8):
    """One rounding to `dtype`, after so many of numbers of this `size` in 32 bits or more.

    For a sum, the size is that of its terms without their signs. Their errors mostly cancel, so
    8 roundings are ample for the lengths tested, and far less than one missing term.
    """
    found, dtype = tensor.numpy(), np.dtype(dtype)
    assert (found.shape, found.dtype) == (np.shape(expected), dtype)
    if dtype not in FLOATS:
        return np.testing.assert_array_equal(found, expected)
    result, working = ml_dtypes.finfo(dtype), np.finfo(dtype if dtype.itemsize > 4 else F32)
    bound = float(result.eps) / 2 * np.abs(expected) + float(result.tiny)
    bound = bound + roundings * float(working.eps) / 2 * size
    found, finite = exact(found), np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], np.asarray(expected)[~finite])
    with np.errstate(invalid="ignore"):
        worst = np.max(np.abs(found - expected) / bound, where=finite, initial=0)
    assert worst <= 1


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, :, ::-1],
    "with gaps": lambda x: x[:, 1:, 1:],
    "one plane": lambda x: x[:, 2],
    "stepped": lambda x: x[None, 1, ::2, ::3],
}


def attention_weights(q, k, causal=False, scale=None, mask=None, lengths=None, window=None):
    """The softmax of the scores. A query that sees no key has none."""
    k, (m, n) = k.repeat(q.shape[1] // k.shape[1], 1), (q.shape[2], k.shape[2])
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    lengths = np.reshape(n if lengths is None else lengths, (-1, 1, 1, 1))
    own = np.arange(m)[:, None] + (lengths - m) * (causal == "end") if causal else lengths - 1
    key = np.arange(n)
    is_seen = (key < lengths) & (key <= own) & (key > own - (window or m + n))
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = np.where(is_seen, np.exp(scores), 0)
    return weights / np.maximum(weights.sum(3, keepdims=True), 1e-300)


def usually_on(*names):
    """Runs a test on these clients and `cuda`, and with --large on all."""

    def mark(test):
        test.usual_clients = names
        return exhaustive(test)

    return mark
