"""The library's gradients, against torch's for the same functions."""

import itertools
import math

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Tape, Tensor, cube, f32, kernels
from tests.gradients.checking import floats, weights

torch = pytest.importorskip("torch")
functional = torch.nn.functional

ROWS, COLUMNS = np.array([0, 2, 2, 5], "i4"), np.array([0, 3, 1, 1, 2], "i4")
PAGES, LENGTHS = np.array([[2, 0], [1, 1]], "i4"), np.array([5, 3], "i4")


@cube
def squash(x):
    return math.tanh(x / 4)


def sparse_product(data, x):
    terms = data * x[COLUMNS]
    return torch.stack([terms[a:b].sum() for a, b in itertools.pairwise(ROWS)])


def paged(q, k, v):
    k, v = (x[PAGES].transpose(1, 2).flatten(2, 3) for x in (k, v))
    last = torch.tensor(LENGTHS)[:, None, None, None] - 2 + torch.arange(2)[:, None]
    seen = (torch.arange(6) <= last) & (torch.arange(6) > last - 3)
    return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def case(function, peer, *shapes, large=True):
    marks = [pytest.mark.large] * large
    return pytest.param(function, peer, shapes, marks=marks, id=function.__code__.co_names[1])


CASES = [
    case(lambda x: kernels.sum(x, (0, 2)), lambda x: x.sum((0, 2)), (2, 3, 4), large=False),
    case(lambda x: kernels.max(x, 0), lambda x: x.amax(0), (3, 4)),
    case(lambda x: kernels.min(x), lambda x: x.min(), (3, 4)),
    case(lambda x: kernels.cumsum(x, -2), lambda x: x.cumsum(-2), (3, 4)),
    case(lambda x: kernels.cumsum(x), lambda x: x.flatten().cumsum(0), (3, 4)),
    case(lambda x: kernels.transpose(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0), (2, 3, 4)),
    case(lambda a, b: kernels.matmul(a, b), torch.matmul, (2, 3, 4), (4, 5), large=False),
    case(lambda a, b: kernels.matmul(a, b), torch.matmul, (4,), (2, 4, 5)),
    case(lambda a, b: kernels.matmul(a, b), torch.matmul, (2, 1, 3, 4), (3, 4, 2)),
    case(lambda a: kernels.matmul(a, a), lambda a: a @ a, (3, 3)),
    case(lambda a, x: kernels.matvec(a, x), torch.matmul, (2, 3, 4), (4,)),
    case(lambda x: kernels.softmax(x, 0, out=x), lambda x: x.softmax(0), (3, 4)),
    case(
        lambda x, w, b: kernels.layer_norm(x, w, b),
        lambda x, w, b: functional.layer_norm(x, (5,), w, b),
        *((2, 3, 5), (5,), (5,)),
        large=False,
    ),
    case(lambda x: kernels.rms_norm(x), lambda x: functional.rms_norm(x, (5,), eps=1e-6), (3, 5)),
    case(lambda x: kernels.sort(x, 0, descending=True), lambda x: x.sort(0, True)[0], (5, 2)),
    case(lambda x: kernels.topk(x, 2)[0], lambda x: x.topk(2)[0], (2, 5)),
    case(
        lambda x: kernels.take(x, [[0, -1], [0, 1]], 1),
        lambda x: x[
            :,
            [[0, -1], [0, 1]],
        ],
        (2, 3),
    ),
    case(lambda d, x: kernels.csr_matvec(ROWS, COLUMNS, d, x), sparse_product, (5,), (4,)),
    case(
        lambda x, w: kernels.grouped_matmul(x, w, ROWS),
        lambda x, w: torch.cat([x[:2] @ w[0], x[2:5] @ w[2], x[5:] @ w[0] * 0]),
        *((6, 3), (3, 3, 2)),
    ),
    case(
        lambda x, w, b: kernels.conv2d(x, w, b, stride=(2, 1), padding=1, dilation=2, groups=2),
        lambda x, w, b: functional.conv2d(x, w, b, (2, 1), 1, 2, 2),
        *((2, 4, 7, 6), (6, 2, 3, 2), (6,)),
    ),
    case(
        lambda x, w: kernels.conv2d(x, w, stride=3, padding=(4, 0)),
        lambda x, w: functional.conv2d(x, w, None, 3, (4, 0)),
        *((9, 7, 8), (8, 9, 2, 3)),
    ),
    case(lambda x, w, b: kernels.linear(x, w, b), functional.linear, (3, 4), (5, 4), (5,)),
    case(
        lambda q, k, v: kernels.attention(q, k, v, causal=True),
        lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        *((2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 6)),
    ),
    case(
        lambda x, w, b, r, s: kernels.linear(x, w, b, activation=squash, residual=r, scale=s),
        lambda x, w, b, r, s: ((x @ w.T * s + b) / 4).tanh() + r,
        *((2, 3, 4), (5, 4), (5,), (3, 5), (5,)),
    ),
    case(
        lambda q, k, v, m: kernels.attention(q, k, v, mask=m),
        functional.scaled_dot_product_attention,
        *((2, 2, 3, 16), (2, 2, 5, 16), (2, 2, 5, 16), (3, 5)),
    ),
    case(
        lambda q, k, v: kernels.attention(
            q, k, v, causal="end", lengths=LENGTHS, pages=PAGES, window=3
        ),
        paged,
        *((2, 4, 2, 16), (3, 2, 3, 16), (3, 2, 3, 16)),
    ),
    case(
        lambda x: kernels.irfft(kernels.fft(x, 6, 0, "ortho"), 7),
        lambda x: torch.fft.irfft(torch.fft.fft(x, 6, 0, "ortho"), 7),
        (5, 3),
    ),
    case(
        lambda x: kernels.irfft(kernels.ifftn(kernels.rfft(x, 6))),
        lambda x: torch.fft.irfft(torch.fft.ifftn(torch.fft.rfft(x, 6))),
        (3, 8),
    ),
    case(
        lambda x: kernels.irfft(kernels.fftn(x, (4, 2), (1, 1)), 4),
        lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.fft(x, 2), 4), 4),
        (2, 4),
    ),
]


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize(("function", "peer", "shapes"), CASES)
def test_against_torch(client, function, peer, shapes):
    arrays = [floats(*shape, seed=n) for n, shape in enumerate(shapes)]
    tensors = list(map(client.array, arrays))
    with Tape() as tape:
        result = function(*tensors)
    found = tape.gradient(result, tensors, weights(result.shape))
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(peer(*leaves), leaves, torch.tensor(weights(result.shape)))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, 1e-3, 1e-4)


@pytest.mark.large
@pytest.mark.only("cpu", "cuda")
def test_a_16_bit_layer_with_quantised_weights(client):
    x, w = client.array(floats(2, 32), "f2"), kernels.quantize(client.array(floats(3, 32)), "Q8_0")
    with Tape() as tape:
        y = kernels.linear(x, w, activation=squash)
    (found,) = tape.gradient(y, [x], np.ones(y.shape, "f2"))
    matrix = kernels.dequantize(w).numpy()
    slopes = (1 - np.tanh(x.numpy() @ matrix.T / 4) ** 2) / 4
    np.testing.assert_allclose(found.numpy(), slopes @ matrix, atol=5e-3)


@pytest.mark.large
@pytest.mark.only("debug")
def test_weights_that_do_not_fit_the_type_of_x(client):
    x = client.array([2**-10], "f2")
    with Tape() as tape:
        y = kernels.linear(x, client.array([[2**20]], "f4"))
    assert tape.gradient(y, [x], np.array([2**-10], "f2"))[0].tolist() == [2**10]


@pytest.mark.only("debug")
def test_an_activation_is_differentiated_as_it_was_when_called(client):
    x, w, on_host = client.array([1, -2], "f4"), np.eye(2, dtype="f4"), np.empty(2, "f4")

    def sloped(value):
        return value * slope

    with Tape() as tape:
        slope = 2
        kernels.linear(x, w, activation=sloped, residual=x, out=x)
        slope = 5
        kernels.linear(x, w, activation=sloped, out=on_host)
    assert on_host.tolist() == [15, -30]
    assert tape.gradient(on_host, [x], np.ones(2, "f4"))[0].tolist() == [15, 15]


@pytest.mark.only("cpu")
@pytest.mark.large
def test_autograd_follows_a_layer_into_its_residual(client):
    x = torch.tensor([0.5, -2], requires_grad=True)
    total = x * 1
    kernels.linear(x, torch.eye(2), activation=squash, residual=total, out=total).sum().backward()
    np.testing.assert_allclose(x.grad, 1 + (1 - np.tanh([0.5 / 4, -2 / 4]) ** 2) / 4, 1e-6)


@pytest.mark.only("debug", "cuda")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms_of_huge_tiny_and_constant_rows(client, name):
    rows = floats(5, 12) * [[1e25], [1e-30], [0], [0.1], [0]] + [[0], [0], [12345.6], [1e6], [0]]
    x, seed = client.array(rows, "f4"), weights(rows.shape)
    with Tape() as tape:
        y = getattr(kernels, name)(x, eps=1e-5)
    found = tape.gradient(y, [x], seed)[0].numpy()
    leaf = torch.tensor(x.numpy(), dtype=torch.float64, requires_grad=True)
    getattr(functional, name)(leaf, (12,), eps=1e-5).backward(torch.tensor(seed))
    sizes = abs(leaf.grad.numpy()).max(1, keepdims=True)
    np.testing.assert_allclose(found / sizes, leaf.grad.numpy() / sizes, atol=2e-6)


@pytest.mark.large
@pytest.mark.only("debug")
def test_attention_and_sparse_products_of_nothing(client):
    q, v, mask = client.ones((1, 1, 1, 0)), client.ones((1, 1, 1, 2)), client.zeros(1)
    with Tape() as tape:
        kernels.attention(q, q, v, mask=mask, window=10**30, out=(y := client.empty(v.shape)))
        z = kernels.attention(v, v, v, pages=[[]])
        sums = kernels.csr_matvec([0, 0], [], q.reshape(0), mask)
    for target, source, slope in (y, v, 1), (y, mask, 0), (z, v, 0), (sums, mask, 0):
        found = tape.gradient(target, [source, mask], np.ones(target.shape, "f4"))[0]
        assert (found.numpy() == slope).all()


@cube(launch=True)
def squared_distances(out: Tensor[f32], points: Tensor[f32], grid: kernels.HashGrid):
    i = ABSOLUTE_POS
    out[i] = sum((points[i, 0] - points[j, 0]) ** 2 for j in grid.near(points[i]))


@pytest.mark.large
@pytest.mark.only("cpu", "cuda")
def test_a_sum_over_neighbours(client):
    points, out = client.array([[0], [1], [2.5], [9]], "f4"), client.empty(4)
    with Tape() as tape:
        squared_distances.forall(4)(out, points, kernels.HashGrid(points, 2))
    assert tape.gradient(out, [points], np.ones(4, "f4"))[0].tolist() == [[-4], [-2], [6], [0]]


def test_every_function_has_a_rule():
    """The kernels of the others are differentiated, and give constants."""
    from cubepy.kernels.gradients import RULES

    functions = {name for name in kernels.__all__ if hasattr(getattr(kernels, name), "__code__")}
    assert functions - RULES.keys() == {"quantize", "random_normal", "random_uniform"}


@pytest.mark.without("debug")
def test_arrays_on_the_host(client):
    x, out = floats(3, 4), np.empty(3, "f4")
    with Tape() as tape:
        kernels.matvec(x, client.ones(4), out=out)
    np.testing.assert_allclose(tape.gradient(out[1:2], [x])[0], [[0] * 4, [1] * 4, [0] * 4])


@pytest.mark.only("cpu")
def test_taking_an_empty_list(client):
    x = client.ones(3)
    with Tape() as tape:
        taken = kernels.take(x, [])
    assert tape.gradient(taken, [x], np.ones(0, "f4"))[0].tolist() == [0, 0, 0]
