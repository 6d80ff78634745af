"""Views, arrays in registers and comptime tables in one statement, with NumPy as the oracle."""

import numpy as np
import pytest

import cubepy
from cubepy import Array, CompileError, Matrix, Vector, cube, f32, i32, u8
from tests.frontend.array_expressions.against_numpy import agrees, launched, whole_numbers

WEIGHTS = "w = np.array([77, -150, 29]); v = small[0, :3].copy(); "
BYTES_AND_INTEGERS = [
    "out[0, :3] = small[0, :3] * w; out[1, :3] = v * w; out[2, :3] = v[0] * w",
    "out[0, :3] = v * w[0]; out[1, :3] = [p * q for p, q in zip(v, w)]",
    "out[0, :5] = v @ w, small[1, :3] @ w, np.vdot(w, v), np.einsum('i,i', v, w), v[0] * w[1]",
    "out[0, :3] = np.cross(v, w); out[1:4, :3] = np.outer(w, v); out[4, :5] = np.convolve(v, w)",
    "out[0, 0] = (v << np.array([0, 8, 16])).sum(); out[1, :3] = v * (2, 3, -4)",
    "out[0, :2] = np.array([v[0], 9]) * 99; out[1, :4] = np.append(v, 1) * 99",
    "out[0, :4] = np.diag(v[:2]).ravel() * 99; out[1, :3] = np.where(v > 99, v, w) * 99",
    "out[0] = small[0, :7] * np.arange(7); out[1, 0] = (small[0] * np.arange(len(small[0])))[5]",
    "out[0, :2] = np.average(small[0], weights=small[1]), math.dist(small[0, :3], small[1, :3])",
]
OF_EITHER_KIND = [
    "m = sq[:3, :3].copy(); out[:3, :3] = m[:, np.argsort(x[:3] + np.arange(3) / 4)]",
    "m = sq[:3, :3].copy(); out[0, :3] = m[m > 0].mean(), np.nanmax(m), np.average(m, None, m * m)",
    "out[0, :3] = np.roll(x[:3] + 1, j - i); out[1:6] = np.roll(a, (1, -j), (0, 1))",
    "b[:] = np.roll(a, j); out[0, 0] = (x > 0) @ (y > 0); out[1, 0] = np.linalg.norm([i, j], 1)",
    "d = np.diag(sq); sq[0, 0] = 99; out[0, :4] = d; x[:4].sort(); out[1] = np.fliplr(a)[0]",
    "out[0] = np.max([x, y], axis=0); out[1, :2] = np.stack([x[0], y[0]])",
    "out[0, :3] = [2 * v for v in x[i:i + 3]]; out[1, 0] = math.dist(x, y)",
    "v = x[:3] * 2; np.clip(v, -3, 3, out=v); out[0, :3] = v; np.clip(x[::-1], y, None, x)",
    "out[0, :3] = [isinstance(v, np.ndarray) for v in (x, x + 1, x[0])]",
]


@pytest.fixture(scope="module")
def debug():
    return cubepy.client("debug")


@pytest.mark.parametrize("body", BYTES_AND_INTEGERS)
def test_an_array_of_comptime_integers_widens_bytes(debug, body):
    agrees(debug, WEIGHTS + body)


@pytest.mark.parametrize("body", OF_EITHER_KIND)
def test_functions_take_views_and_small_arrays_alike(debug, body):
    agrees(debug, body)


def test_a_filter_of_bytes(client):
    weights = "w = np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]]); "
    whole = "out[0, 0] = (small[i:i + 3, j:j + 3] * w).sum(); "
    items = "out[0, 1] = sum(small[i + p, j + q] * w[p, q] for p, q in np.ndindex(3, 3))"
    agrees(client, weights + whole + items)


def test_a_sum_of_vectors_may_skip_terms(debug):
    sums = """
        def others():
            for p in range(len(a)):
                for q in range(p):
                    if q != i:
                        yield Vector[f32, 3](a[p, q : q + 3])
        out[0, :3] = sum(others())
        out[1, :3] = sum(np.array([x[k], y[k], 1]) for k in range(5) if k > i)
        out[2, :3] = np.array([x[0], y[0], 1]) if i > j else 0
    """
    agrees(debug, sums)


def test_the_parts_of_a_complex_view_can_be_assigned(debug):
    z = (whole_numbers(7) + 1j).astype(np.complex64)
    agrees(debug, "z.imag = x; z.real += 1; e = z * 2; e.real = y; z[:] = e", z=z)


def test_points_of_different_lengths_have_no_distance(debug):
    with pytest.raises(ValueError, match="differ in shape"):
        launched(debug, "out[0, 0] = math.dist(x, y[:i])")


def test_an_array_of_vectors_has_their_axis_too(debug):
    def body(
        vs: Array[Vector[f32, 3]],
        ms: Array[Matrix[f32, 3, 3]],
        pixels: Array[Vector[u8, 3]],
        cells: Array[Vector[i32, 3]],
        out: Array[f32],
    ):
        vs[0, 1] = 5
        vs[:, 2] *= 2
        ms[1, 2, 0] += 7
        ms[0] = vs.T @ vs
        out[:9] = vs.ravel()
        out[9:15] = np.diff(vs).ravel()
        out[15:18] = np.flip(vs)[0] + ms[1][:, np.argsort(vs[1] + np.arange(3) / 4)][0]
        out[18] = pixels[0] @ np.array([77, 150, 29]) >> 8
        out[19] = isinstance(vs[0], np.ndarray)
        cells[0] += np.array([1, 0, -1])

    found = [whole_numbers(3, 3), whole_numbers(2, 3, 3), np.array([[200, 100, 7]], np.uint8)]
    found += [whole_numbers(1, 3, dtype=np.int32), np.zeros(20, np.float32)]
    body(*(expected := [x.copy() for x in found]))
    cube(launch=True)(body).forall(1, client=debug)(*found)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_ufuncs_errors_name_only_the_users_lines(debug):
    @cubepy.ufunc
    def add(a, b):
        return a + b

    @cubepy.ufunc
    def positive(a):
        return a if a > 0 else None

    x = debug.ones(3)
    for call, message in (lambda: add(x, None), "cannot be used"), (lambda: positive(x), "number"):
        with pytest.raises(CompileError, match=message) as caught:
            call()
        assert {location.file for location in caught.value.location.chain()} == {__file__}
