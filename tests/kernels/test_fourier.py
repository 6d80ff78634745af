"""The FFTs, against NumPy's in double precision."""

import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import exhaustive, numbers, usually_on


def signal(shape, dtype="c8"):
    return (numbers(shape, "f8") + 1j * numbers(shape, "f8", 1)).astype(dtype)


def check(client, name, x, *arguments, view=lambda x: x, **options):
    found = getattr(kernels, name)(view(client.array(x)), *arguments, **options).numpy()
    in_numpy, x = getattr(np.fft, name), view(x)
    expected = in_numpy(x.astype(np.promote_types(x.dtype, "f8")), *arguments, **options)
    assert (found.shape, found.dtype) == (expected.shape, in_numpy(x, *arguments, **options).dtype)
    assert np.linalg.norm(found - expected) <= 6 * np.finfo(found.dtype).eps * np.linalg.norm(
        expected
    )


@usually_on("cpu", "debug", "wgpu")
def test_fft(client):
    check(client, "fft", signal((9, 24)))


@exhaustive
@pytest.mark.parametrize("n", [1, 2, 13, 17, 77, 360, 512, 20_480])
def test_any_length(client, n):
    check(client, "ifft", signal((3 if n < 1000 else 1, n)))


@exhaustive
@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("fft", signal((2, 19), "c16"), {"n": 30, "norm": "ortho"}),
        ("fft", numbers((1100, 3), "i1"), {"n": 1080, "axis": 0}),
        ("ifft", signal((4, 30)), {"n": 23, "norm": "forward", "view": lambda x: x[::-1, ::2]}),
        ("rfft", numbers((3, 20)), {}),
        ("rfft", numbers((19, 2), "f8"), {"axis": 0}),
        ("irfft", signal((3, 11)), {}),
        ("irfft", signal((3, 11)), {"n": 19}),
        ("irfft", signal((3, 4)), {"n": 15}),
        ("fftn", signal((3, 4, 5)), {"view": lambda x: x.T}),
        ("ifftn", numbers((3, 4, 5)), {"s": (6, -1), "axes": (2, 0)}),
        ("fft", signal((0, 4)), {}),
    ],
    ids=lambda x: x.dtype.name if isinstance(x, np.ndarray) else None,
)
def test_options(client, name, x, options):
    check(client, name, x, **options)


@pytest.mark.large
@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize(
    "shape", [(5, 8192), (3, 16_384), (1 << 21,), (100_003,), (1024, 600)], ids=str
)
def test_long_transforms(client, shape):
    check(client, "fftn", signal(shape))


@pytest.mark.only("cpu", "cuda")
def test_a_nan_stays_in_its_sequence_and_tables_are_ready_outside_a_graph(client):
    x = np.ones((9, 6), "c8")
    x[4, 1] = np.nan
    x = client.array(x)
    with client.graph():
        kernels.fft(x)
    found = kernels.fft(x).numpy()
    assert np.isnan(found[4]).all()
    np.testing.assert_allclose(np.delete(found, 4, 0), [[6, 0, 0, 0, 0, 0]] * 8, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.fft(np.ones((2, 0))), ValueError, "no transform of 0 items"),
        (lambda: kernels.irfft([1j]), ValueError, "no transform of 0 items"),
        (lambda: kernels.fft([1], 0), ValueError, "n must be 1 or more"),
        (lambda: kernels.fft([1], norm="none"), ValueError, "norm must be"),
        (lambda: kernels.fft(1.0), np.exceptions.AxisError, "out of bounds"),
        (lambda: kernels.rfft([1j]), TypeError, "not c128"),
        (lambda: kernels.fftn([1], (1, 2), (0,)), ValueError, "equally long"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
