"""`np.linalg` in kernels, against NumPy in f64, on ordinary matrices and on awkward ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cubepy
from cubepy import ABSOLUTE_POS, F, Matrix, Tensor, cube, f16, f32, f64, polar
from tests.frontend.tools import lowered


def kernel_for(function, shape):
    """A kernel that stores the numbers of `function`'s results in a row for each matrix."""
    compiled, item = cube(function), Matrix[F, *shape]

    @cube(launch=True)
    def each(matrices: Tensor[item], out: Tensor[F]):
        at = 0
        for result in compiled(matrices[ABSOLUTE_POS]):
            for x in np.array([result]).flat:
                out[ABSOLUTE_POS, at] = x
                at += 1

    return each


def run(client, function, matrices):
    """The results of `function` for each matrix, stacked, in f64."""
    example = function(np.eye(*matrices.shape[1:]))
    sizes = [np.size(part) for part in example]
    out = np.zeros((len(matrices), sum(sizes)), matrices.dtype)
    kernel_for(function, matrices.shape[1:]).forall(len(matrices), client=client)(matrices, out)
    parts = np.split(out.astype(f64), np.cumsum(sizes)[:-1], axis=1)
    return [part.reshape(-1, *np.shape(like)) for part, like in zip(parts, example, strict=True)]


def awkward(shape, dtype, count=6):
    """Random matrices; singular, repeated and graded ones; and all of them tiny and huge."""
    rng, (m, n), rank = np.random.default_rng(sum(shape)), shape, min(shape)
    found = [np.zeros(shape), np.eye(m, n), -np.eye(m, n)[::-1], np.ones(shape)]
    found += [np.eye(m, n, 1), np.arange(m * n).reshape(shape) / (m * n)]
    for _ in range(count):
        u, v = (np.linalg.qr(rng.normal(size=(k, k)))[0][:, :rank] for k in shape)
        spectra = [np.ones(rank), 1 + 1e-4 * rng.random(rank), np.logspace(0, -12, rank)]
        spectra += [np.arange(rank) % 2, np.arange(rank) == 0]
        found += [u * spectrum @ v.T for spectrum in spectra]
        found += [rng.normal(size=shape) / 4, rng.normal(size=shape) * np.logspace(-1, -25, n)]
    limit = np.finfo(dtype)
    scales = [1, limit.tiny / limit.eps * 8, limit.max / 8 / max(shape)]
    return np.array([matrix * float(scale) for scale in scales for matrix in found], dtype)


def relative(matrices):
    """The matrices in f64 with a largest item of 1, what they were divided by, and a tolerance."""
    scale = np.abs(matrices).max((1, 2), keepdims=True).astype(f64)
    scale[scale == 0] = 1
    return matrices / scale, scale, 8 * max(matrices.shape[1:]) * np.finfo(matrices.dtype).eps


def assert_orthonormal(columns, tolerance):
    gram = columns.mT @ columns
    assert_allclose(gram, np.broadcast_to(np.eye(gram.shape[1]), gram.shape), 0, tolerance)


def check_svd(client, matrices):
    def decompose(a):
        return np.linalg.svd(a)

    (u, s, vh), (a, scale, tolerance) = run(client, decompose, matrices), relative(matrices)
    s, rank = s / scale[:, 0], s.shape[1]
    assert (s >= 0).all() and (np.diff(s) <= 0).all()
    assert_allclose(s, np.linalg.svd(a, compute_uv=False), tolerance, tolerance)
    assert_allclose(u[..., :rank] * s[:, None] @ vh[:, :rank], a, 0, tolerance)
    assert_orthonormal(u, tolerance)
    assert_orthonormal(vh, tolerance)


def check_eigh(client, matrices):
    def decompose(a):
        return np.linalg.eigh(a)

    (values, vectors) = run(client, decompose, matrices)
    a, scale, tolerance = relative(np.tril(matrices) + np.tril(matrices, -1).mT)
    values = values / scale[:, 0]
    assert (np.diff(values) >= 0).all()
    assert_allclose(values, np.linalg.eigvalsh(a), tolerance, tolerance)
    assert_allclose(vectors * values[:, None] @ vectors.mT, a, 0, tolerance)
    assert_orthonormal(vectors, tolerance)


def check_qr(client, matrices):
    def decompose(a):
        return np.linalg.qr(a)

    (q, r), (a, scale, tolerance) = run(client, decompose, matrices), relative(matrices)
    assert (r == np.triu(r)).all()
    assert_allclose(q @ (r / scale), a, 0, tolerance)
    assert_orthonormal(q, tolerance)
    regular = np.abs(a).min((1, 2)) > 1e-4  # where no sign hangs on a rounding
    regular &= np.linalg.svd(a, compute_uv=False)[:, -1] > 1e-2
    assert_allclose((r / scale)[regular], np.linalg.qr(a[regular], "r"), 0, 100 * tolerance)


def check_elimination(client, matrices):
    def eliminate(a):
        return np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.inv(a), np.linalg.solve(a, a[0])

    det, sign, log, inverse, x = run(client, eliminate, matrices)
    a, scale, tolerance = relative(matrices)
    assert not np.isnan([det, sign, log]).any()
    spectrum = np.linalg.svd(a, compute_uv=False)
    regular = spectrum[:, -1] > spectrum[:, 0] / 100
    wide, a, tolerance = matrices[regular].astype(f64), a[regular], 100 * tolerance
    with np.errstate(over="ignore"):
        right = np.linalg.det(wide).astype(matrices.dtype)
    assert_allclose(det[regular], right, 1e-11 + tolerance, np.finfo(matrices.dtype).tiny)
    assert_allclose([sign[regular], log[regular]], np.linalg.slogdet(wide), tolerance, tolerance)
    is_normal = scale[regular, 0, 0] < 1e30  # the inverse of a huge one is subnormal
    assert_allclose(
        (inverse * scale)[regular][is_normal], np.linalg.inv(a[is_normal]), 0, tolerance
    )
    assert_allclose(x[regular], np.linalg.solve(a, a[:, 0, :, None])[..., 0], 0, tolerance)


def check_cholesky(client, matrices):
    def factor(a):
        return np.linalg.cholesky(a), np.linalg.cholesky(a.T, upper=True)

    a, scale, tolerance = relative(matrices)
    definite = ((a @ a.mT / len(a[0]) + np.eye(len(a[0]))) * scale).astype(matrices.dtype)
    lower, upper = run(client, factor, np.tril(definite))
    right = np.linalg.cholesky(definite / scale)
    assert_allclose([lower, upper.mT] / np.sqrt(scale), [right, right], 0, tolerance)


OF_SQUARE = [check_svd, check_eigh, check_qr, check_elimination, check_cholesky]


def test_the_svd_on_each_client(client):
    check_svd(client, awkward((3, 3), f32))


@pytest.mark.parametrize("check", OF_SQUARE)
@pytest.mark.parametrize(("size", "dtype"), [(1, f32), (3, f32), (5, f64)])
def test_square_matrices(check, size, dtype):
    check(cubepy.client("debug"), awkward((size, size), dtype, 2))


@pytest.mark.large
@pytest.mark.parametrize("check", OF_SQUARE)
@pytest.mark.parametrize(("size", "dtype"), [(2, f64), (3, f32), (4, f32), (6, f32), (12, f32)])
def test_more_sizes_on_each_client(client, check, size, dtype):
    check(client, awkward((size, size), dtype))


@pytest.mark.parametrize("check", [check_svd, check_qr])
@pytest.mark.parametrize("shape", [(3, 2), (2, 5)])
def test_rectangles(check, shape):
    check(cubepy.client("debug"), awkward(shape, f32, 2))


def test_options_and_derived_functions():
    def derived(a):
        square, linalg = a[:2], np.linalg
        return (
            *polar(a),
            *polar(square, "left"),
            linalg.pinv(a),
            linalg.svdvals(a),
            abs(linalg.svd(a, full_matrices=False).U),
            linalg.eigvalsh(square, "U"),
            *linalg.qr(a, "complete"),
            linalg.solve(square, a.T),
            linalg.matrix_power(square, -2),
        )

    matrices = np.random.default_rng(1).normal(size=(20, 3, 2))
    found = run(cubepy.client("debug"), derived, matrices)
    for n, matrix in enumerate(matrices):
        for ours, right in zip(found, derived(matrix), strict=True):
            assert_allclose(ours[n], right, 1e-9, 1e-12)
        assert_allclose(found[0][n] @ found[1][n], matrix, 1e-9)
        assert_allclose(found[3][n] @ found[2][n], matrix[:2], 1e-9)


def test_a_determinant_does_not_overflow_on_the_way():
    def determinant(a):
        return (np.linalg.det(a),)

    diagonals = [[1e30, 1e30, 1e-30], [1e-30, 1e-30, 1e30], [1e30, 1e30, 0], [1e30, -1e30, 1]]
    (found,) = run(cubepy.client("debug"), determinant, np.array([*map(np.diag, diagonals)], f32))
    assert_allclose(found, [1e30, 1e-30, 0, -np.inf], 1e-6)


def test_halves_and_integers_are_worked_on_as_f32():
    def inverses(a):
        return np.linalg.inv(a), np.linalg.inv(a.astype(int))

    matrices = np.array([[[300, 1], [2, 400]]], f16)
    for found in run(cubepy.client("debug"), inverses, matrices):
        assert_allclose(found, np.linalg.inv(matrices.astype(f64)), 1e-3, 1e-7)


def test_4x4_stays_in_registers():
    kernel = kernel_for(lambda a: (*np.linalg.svd(a), np.linalg.inv(a)), (4, 4))
    assert not lowered(kernel, **{"matrices.ndim": 3, "out.ndim": 2}).buffers_in("local")


def test_complex_elimination():
    def eliminate(a):
        z, linalg = a + 1j * a.T[::-1], np.linalg
        found = linalg.det(z), linalg.inv(z), linalg.solve(z, a[0])
        return [x.real for x in found] + [x.imag for x in found]

    matrices = np.random.default_rng(2).normal(size=(5, 3, 3))
    found = run(cubepy.client("debug"), eliminate, matrices)
    for n, matrix in enumerate(matrices):
        for ours, right in zip(found, eliminate(matrix), strict=True):
            assert_allclose(ours[n], right, 1e-9, 1e-12)


def weighted(*arrays):
    return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in arrays)


def of_svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return weighted(u * u, s, vh * vh, u @ vh)


def of_eigh(a):
    values, vectors = np.linalg.eigh(a)
    return weighted(values, vectors * vectors)


def of_polar(a):
    return weighted(*polar(a))


def of_rotation(a):
    u, s, vh = np.linalg.svd(a)
    return weighted(u @ vh) + s.prod()


def of_pinv(a):
    return weighted(np.linalg.pinv(a))


def of_qr(a):
    q, r = np.linalg.qr(a)
    return weighted(q @ r, r * r)


def of_det(a):
    return np.linalg.det(a)


def of_complex_det(a):
    return (np.linalg.det(a * (1 + 2j) + 1j * a * a) * (2 - 1j)).real


def of_complex_solve(a):
    z = a * (1 + 2j) + 1j * a * a
    return (weighted(np.linalg.solve(z, z[0] ** 2)) * (2 - 1j)).real


def of_the_rest(a):
    linalg = np.linalg
    return weighted(linalg.inv(a), *linalg.qr(a), linalg.cholesky(a @ a.T)) + linalg.slogdet(a)[1]


def random_matrix(*shape):
    return np.random.default_rng(3).normal(size=shape)


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (of_svd, random_matrix(3, 2)),
        (of_eigh, random_matrix(2, 2)),
        (of_polar, random_matrix(2, 3)),
        (of_polar, random_matrix(3, 2)),
        (of_polar, np.eye(2)),
        (of_rotation, np.linalg.qr(random_matrix(2, 2))[0]),
        pytest.param(of_rotation, np.linalg.qr(random_matrix(3, 3))[0], marks=pytest.mark.large),
        (of_pinv, np.eye(2, 3)),
        (of_pinv, random_matrix(3, 2)),
        (of_qr, np.eye(3, 2)),
        (of_det, random_matrix(3, 3) * [0, 1, 1]),
        (of_complex_det, random_matrix(3, 3) * [0, 1, 1]),
        pytest.param(of_complex_det, random_matrix(4, 4), marks=pytest.mark.large),
        (of_the_rest, random_matrix(2, 2)),
        (of_complex_solve, random_matrix(2, 2)),
        pytest.param(of_det, random_matrix(5, 5) * [1, 0, 1, 1, 1], marks=pytest.mark.large),
        pytest.param(of_the_rest, random_matrix(5, 5), marks=pytest.mark.large),
    ],
)
def test_gradients_match_differences(function, matrix):
    kernel = kernel_for(lambda a: (cubepy.grad(function)(a),), matrix.shape)
    out, steps = np.zeros((1, matrix.size)), 1e-6 * np.eye(matrix.size).reshape(-1, *matrix.shape)
    kernel.forall(1, client="debug")(matrix[None].copy(), out)
    right = [(function(matrix + step) - function(matrix - step)) / 2e-6 for step in steps]
    assert_allclose(out[0], right, 1e-5, 1e-7)
