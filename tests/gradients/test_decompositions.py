"""Gradients through `svd` and `eigh` where their values repeat, or nearly do."""

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Array, F, GradientError, Matrix, Tape, Vector, cube, grad, local
from tests.gradients.checking import weights

large = pytest.mark.large


def hencky_stress(a):
    u, s, vh = np.linalg.svd(a)
    strain = np.log(s)
    return u * ((2 * strain + 2 * strain.sum()) / s) @ vh


def hencky_energy(a):
    strain = np.log(np.linalg.svdvals(a))
    return strain @ strain + strain.sum() ** 2


def exponential(a):
    values, vectors = np.linalg.eigh(a + a.T)
    return vectors @ np.diag(np.exp(values)) @ vectors.T


def odd_polynomial(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return u * (s + s**3) @ vh


def in_pieces(a):
    u, s, vh = np.linalg.svd(a)
    return u * (np.clip(s, 0.975, 1.0075) * np.where(s > 0.5, 2.0, 3.0) + np.floor(s + 0.45)) @ vh


def in_a_loop_and_a_branch(a):
    for _ in range(2 + int(a[0, 0] > 9)):
        u, s, vh = np.linalg.svd(a)
        if a[0, 0] > -9:
            a = u * np.sqrt(s) @ vh
    return a


def differences(function, a, step):
    def along(h):
        return 8 * (function(a + h) - function(a - h)) - function(a + 2 * h) + function(a - 2 * h)

    steps = step * np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([along(h) for h in steps], a.shape) / (12 * step)


def near_ties(shape, dtype, has_zeros):
    normal, eye = np.random.default_rng(0).normal, np.eye(*shape)
    found = [np.linalg.qr(normal(size=shape))[0], np.linalg.qr(normal(size=shape))[0] * 1.2]
    found += [eye + gap * normal(size=shape) for gap in (0, 1e-12, 1e-7, 1e-5, 1e-3, 1e-2, 0.2)]
    found += [0 * eye, 1e-9 * normal(size=shape), np.ones(shape) / 3] * has_zeros
    return np.array(found, dtype)


def taped(client, function, matrices):
    item = Matrix[F, *matrices.shape[1:]]

    @cube(launch=True)
    def each(x: Array[item], out: Array[item]):
        out[ABSOLUTE_POS] = function(x[ABSOLUTE_POS].copy())

    x, out = client.array(matrices), client.empty(matrices.shape, matrices.dtype)
    with Tape() as tape:
        each.forall(len(x))(x, out)
    return tape.gradient(out, [x], np.broadcast_to(weights(x.shape[1:]), x.shape))[0].numpy()


def check(found, function, matrices, step=1e-3):
    tolerance = 2e-3 if matrices.dtype == np.float32 else 1e-7
    for ours, a in zip(found, matrices.astype(np.float64), strict=True):
        right = differences(lambda x: (function(x) * weights(x.shape)).sum(), a, step)
        np.testing.assert_allclose(ours, right, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (hencky_stress, (2, 2), "f4"),
        (exponential, (2, 2), "f4"),
        pytest.param(hencky_stress, (3, 3), "f4", marks=large),
        pytest.param(exponential, (3, 3), "f8", marks=large),
        pytest.param(odd_polynomial, (4, 2), "f4", marks=large),
        pytest.param(odd_polynomial, (3, 3), "f8", marks=large),
        pytest.param(in_pieces, (2, 2), "f4", marks=large),
        pytest.param(in_a_loop_and_a_branch, (2, 2), "f4", marks=large),
    ],
)
def test_a_function_of_a_matrix_at_repeated_values(client, function, shape, dtype):
    if dtype == "f8" and "f64" not in client.properties.types:
        pytest.skip("needs f64")
    matrices = near_ties(shape, dtype, has_zeros=function in (exponential, odd_polynomial))
    step = 1e-6 if function is in_pieces else 1e-3
    check(taped(client, function, matrices), function, matrices, step)


def test_the_second_derivative_of_a_function_of_the_values(client):
    matrices = near_ties((2, 2), "f4", has_zeros=False)
    check(taped(client, lambda a: grad(hencky_energy)(a), matrices), hencky_stress, matrices)


@large
def test_the_second_derivative_of_a_function_of_a_matrix(client):
    def energy(a):
        return (exponential(a) ** 2 * np.array([[1, 2], [3, 5]])).sum()

    matrices = near_ties((2, 2), "f4", has_zeros=True)[:5]
    found = taped(client, lambda a: grad(energy)(a), matrices)
    check(found, lambda a: differences(energy, a, 1e-3), matrices)


def through_an_array(a):
    u, s, vh = np.linalg.svd(a)
    spare = local(a.dtype, 3)
    for k in range(2 + int(a[0, 0] > 9)):
        spare[k] = s[k] ** 2
    return u * np.array([spare[int(a[0, 0] > 9)], spare[1]]) @ vh


def through_the_matrix(a):
    u, _, vh = np.linalg.svd(a)
    return u * (u.T @ a @ vh.T).diagonal() ** 2 @ vh


def of_a_vector(a):
    return np.linalg.eigh(a)[1]


@pytest.mark.parametrize(
    "function",
    [of_a_vector, *(pytest.param(x, marks=large) for x in (through_an_array, through_the_matrix))],
)
def test_what_cannot_be_found_at_a_tie_is_refused(client, function):
    with pytest.raises(GradientError, match="values of this decomposition repeat"):
        taped(client, function, np.eye(2, dtype="f4")[None])


@large
def test_factors_that_are_stored_are_refused_only_at_a_tie(client):
    square, pair = Array[Matrix[F, 2, 2]], Array[Vector[F, 2]]

    @cube(launch_unchecked=True)
    def split(x: square, u: square, s: pair, vh: square):
        u[0], s[0], vh[0] = np.linalg.svd(x[0])

    @cube(launch=True)
    def join(u: square, s: pair, vh: square, out: square):
        out[0] = u[0] * (s[0] + s[0] ** 3) @ vh[0]

    def gradient(matrices):
        x, u, vh, out = (client.array(matrices) for _ in range(4))
        with Tape() as tape:
            split.forall(1, checked=False)(x, u, s := client.empty((1, 2)), vh)
            join.forall(1)(u, s, vh, out)
        return tape.gradient(out, [x], weights((2, 2))[None])[0].numpy()

    matrices = np.array([[[1, 0.1], [0, 0.9]]], "f4")
    check(gradient(matrices), odd_polynomial, matrices)
    with pytest.raises(GradientError, match="without storing the factors"):
        gradient(np.eye(2, dtype="f4")[None])


@large
@pytest.mark.parametrize("basis", [np.linalg.svd, lambda a: np.linalg.qr(a, "complete")])
def test_a_choice_among_the_columns_that_complete_a_basis_is_refused(client, basis):
    matrices = np.array([[[1], [2], [4]]], "f4")

    def projected(a):
        others = basis(a)[0][:, 1:]
        return others @ others[:1].T

    check(taped(client, projected, matrices), projected, matrices)
    with pytest.raises(GradientError, match="complete this basis"):
        taped(client, lambda a: basis(a)[0][:, 2:], matrices)
