"""Compares a tape's gradients with those of dual numbers."""

import numpy as np
import pytest

from cubepy.runtime.devices import KINDS
from tests.fuzz import duals

# See `conftest.py`: a test that names its clients runs on them without --large.
everywhere = pytest.mark.only(*KINDS)


def floats(*shape, seed=0, low=0.5, high=1.5, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(dtype)


def weights(shape):
    return floats(*shape, seed=99, dtype=np.float64)


def check(client, program, *arrays, reference=None, tolerance=2e-4):
    """`program(forall, *arrays)` returns its target. Every array of floats is a source.

    `reference` is the same in NumPy, for kernels whose units cannot run one after another.
    """
    value, found = duals.taped(program, arrays, client, weights)
    oracle = program if reference is None else lambda _, *given: reference(*given)
    expected_value, expected = duals.reference(oracle, arrays, weights(value.shape))
    np.testing.assert_allclose(value, expected_value, tolerance, tolerance)
    assert any(x.any() for x in expected)
    for n, (a, b) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(a, b, tolerance, tolerance * np.abs(b).max(), err_msg=f"#{n}")


def check_kernel(client, kernel, extent, *arrays, **options):
    """For one launch, whose target is its last array of floats."""

    def program(forall, *given):
        forall(kernel, extent)(*given)
        return [x for x, array in zip(given, arrays, strict=True) if duals.is_float(array)][-1]

    check(client, program, *arrays, **options)
