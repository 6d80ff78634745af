"""What all functions of the library have in common: their inputs, `out=` and their errors."""

import numpy as np
import pytest

import cubepy
from cubepy import LaunchError, kernels
from tests.kernels.reference import assert_same, numbers, thorough

SQUARE = numbers((40, 40))
CALLS = {
    "transpose": kernels.transpose,
    "sum": lambda x, **out: kernels.sum(x, 1, **out),
    "max": lambda x, **out: kernels.max(x, 1, **out),
    "min": lambda x, **out: kernels.min(x, 0, **out),
    "argmin": lambda x, **out: kernels.argmin(x, 0, **out),
    "take": lambda x, **out: kernels.take(x, kernels.argmax(x, 1), 0, **out),
    "argmax": lambda x, **out: kernels.argmax(x, 1, **out),
    "cumsum": lambda x, **out: kernels.cumsum(x, 1, **out),
    "matvec": lambda x, **out: kernels.matvec(x, x[0], **out),
    "sort": kernels.sort,
    "argsort": kernels.argsort,
    "histogram": lambda x, **out: kernels.histogram(x, 5, (-1, 1), **out),
    "softmax": kernels.softmax,
    "layer_norm": lambda x, **out: kernels.layer_norm(x, x[0], x[1], **out),
    "rms_norm": kernels.rms_norm,
    "random_uniform": lambda x, **out: kernels.random_uniform(x.shape, 1, client=x.client, **out),
    "random_normal": lambda x, **out: kernels.random_normal(x.shape, 1, client=x.client, **out),
}


@thorough
@pytest.mark.parametrize("name", CALLS)
def test_out_may_be_dense_strided_on_the_host_or_the_input(client, name):
    call, x = CALLS[name], client.array(SQUARE)
    expected = call(x).numpy()
    dense = client.full(expected.shape, 77, expected.dtype)
    assert call(x, out=dense) is dense
    assert_same(dense, expected)

    wide = np.full((*expected.shape, 2), 77, expected.dtype)
    on_device = client.array(wide)
    call(x, out=on_device[..., 1])
    assert_same(call(x, out=wide[..., 1]), expected)
    assert_same(on_device, np.stack([np.full_like(expected, 77), expected], -1))
    assert_same(on_device, wide)

    if expected.dtype == SQUARE.dtype:
        assert_same(call(x, out=x if expected.ndim == 2 else x[0]), expected)


@thorough
def test_out_may_overlap_the_input_by_half(client):
    x = client.array(numbers(60_000))
    expected = kernels.cumsum(x[:40_001]).numpy()
    assert_same(kernels.cumsum(x[:40_001], out=x[-40_001:]), expected)
    x = client.array(numbers(40_001))
    expected = kernels.cumsum(x).numpy()
    assert_same(kernels.cumsum(x, out=x), expected)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_host_arrays_go_to_the_default_client_and_are_left_alone(client, monkeypatch):
    monkeypatch.setenv("CUBEPY_DEVICE", client.name)
    x = numbers((70, 131))
    for given in (x, x.astype(">f4"), Foreign(x), np.broadcast_to(x, x.shape)):
        found = kernels.transpose(given)
        assert found.client is client
        assert_same(found, numbers((70, 131)).T)
    out = np.zeros((131, 70), np.float32)
    kernels.transpose(x, out=Foreign(out))
    np.testing.assert_array_equal(out, x.T)
    assert_same(kernels.transpose([1, 2]), np.array([1, 2]))


@pytest.mark.only("cuda")
@pytest.mark.parametrize("on_its_own_stream", [False, True])
def test_torch_tensors_stay_in_order_with_torchs_stream(client, on_its_own_stream):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream() if on_its_own_stream else None):
        x = torch.zeros(4096, 4096, device="cuda")
        for _ in range(50):
            x += 1
        out = torch.empty(4096, device="cuda")
        kernels.sum(x, 1, out=out)
        assert (out == 50 * 4096).all()
        assert torch.from_dlpack(kernels.max(x + 1)).item() == 51
        kept = kernels.max(x, 1, out=torch.empty(4096, device="cuda"))
        others = [torch.zeros(4096, device="cuda") for _ in range(9)]
        assert kept.data_ptr not in [other.data_ptr() for other in others]
        assert (kept.numpy() == 50).all()


def test_a_graph_can_record_calls(client, thorough):
    x, data = client.zeros(40_001), numbers(40_001)
    with client.graph() as graph:
        sums = kernels.cumsum(x)
        counts = kernels.histogram(x, 4, (-1, 1))
    for scale in (1, 2):
        x.copy_from(data * scale)
        graph.replay()
        assert_same(sums, kernels.cumsum(x).numpy())
        assert_same(counts, np.histogram(data * scale, 4, (-1, 1))[0])


@pytest.mark.only("debug")
def test_a_graph_refuses_host_arrays_that_a_replay_would_not_see(client):
    x, on_host = client.array([5, 6, 7], "f4"), np.zeros(3, "f4")
    with client.graph() as graph:
        with pytest.raises(cubepy.LaunchError, match="softmax: x, an array on the host,"):
            kernels.softmax(on_host, out=x)
        with pytest.raises(cubepy.LaunchError, match="softmax: out, an array on the host,"):
            kernels.softmax(x, out=on_host)
        with cubepy.Tape(), pytest.raises(cubepy.LaunchError, match="take: indices, an array"):
            kernels.take(x, np.array([0]))
        taken = kernels.take(x, [2, 0])
    graph.replay()
    assert taken.tolist() == [7, 5]


@pytest.mark.only("debug")
def test_an_empty_list_may_stand_for_integers(client):
    q = client.ones((1, 1, 1, 2))
    assert kernels.attention(q, q, q, pages=[[]]).tolist() == [[[[0, 0]]]]
    assert kernels.attention(q[:0], q[:0], q[:0], lengths=[]).shape == (0, 1, 1, 2)
    assert kernels.grouped_matmul(q[0, 0], client.ones((0, 2, 1)), []).tolist() == [[0]]


X = np.ones((2, 3), np.float32)
Q = X[None, None]
MISTAKES = [
    (lambda: kernels.sum(X, 2), np.exceptions.AxisError, "sum: axis 2 is out of bounds"),
    (lambda: kernels.sum(X, (0, -2)), ValueError, "repeats an axis"),
    (lambda: kernels.argmax(X, (0, 1)), TypeError, r"an axis is an int, not \(0, 1\)"),
    (lambda: kernels.sum(X, dtype="text"), TypeError, "sum: dtype: "),
    (lambda: kernels.min(X[:0]), ValueError, "no least of no items"),
    (lambda: kernels.sort(X, descending="yes"), TypeError, "descending must be True or False"),
    (lambda: kernels.take(X, [0.5]), TypeError, "indices must have one of the types i8"),
    (lambda: kernels.take(X[:0], [0]), IndexError, "no items to take"),
    (lambda: kernels.fftn(X, (0, 2)), ValueError, "each of s must be 1 or more"),
    (lambda: kernels.fftn(X, axes=iter([0])), TypeError, "axes is a sequence of ints"),
    (lambda: kernels.matmul(X, kernels.Quantized(bytes(34), "Q8_0", 32)), TypeError, "b: only deq"),
    (lambda: kernels.topk(X, 4), ValueError, r"k is 4, but axis 1 of \(2, 3\)"),
    (lambda: kernels.topk(X, -1), ValueError, "k must be 0 or more"),
    (lambda: kernels.topk(X, 1.0), TypeError, "k must be an int"),
    (lambda: kernels.topk(X, 1, out=X), TypeError, "out must be a pair"),
    (lambda: kernels.csr_matvec([0, 1], [0], X, [1]), ValueError, "data must have one axis"),
    (lambda: kernels.csr_matvec([0, 1], [0], X[0], [1]), ValueError, "but data has 3"),
    (lambda: kernels.csr_matvec([0.0], [0], [1], [1]), TypeError, "indptr must have one of"),
    (lambda: kernels.sum(X, True), TypeError, "an axis is an int, not True"),
    (lambda: kernels.sum(X, 0, np.float64), TypeError, "keepdims must be True or False"),
    (lambda: kernels.matmul(X, X.T, tf32="no"), TypeError, "tf32 must be True or False"),
    (lambda: kernels.attention(Q, Q, Q, causal=X > 0), TypeError, "causal must be True or"),
    (lambda: kernels.attention(Q, Q, Q, scale=np.nan), ValueError, "scale must be a finite"),
    (lambda: kernels.attention(Q, Q, Q, scale=1e-50), ValueError, "unlike 1e-50"),
    (lambda: kernels.attention(Q, Q, Q, scale=-1e308), ValueError, r"1e-37 to 1e\+37"),
    (lambda: kernels.rms_norm(X, eps=10**400), ValueError, "eps must be a finite"),
    (lambda: kernels.sort(X, out=np.ndarray((2, 3), "f4", X, 0, (0, 4))), ValueError, "broadcast"),
    (lambda: kernels.histogram(X, "auto"), TypeError, "an int, or a sequence of edges"),
    (lambda: kernels.sort(np.float32(1)), np.exceptions.AxisError, "tensor of 0 axes"),
    (lambda: kernels.sum("text"), TypeError, "sum: x: expected a tensor"),
    (lambda: kernels.sum(None), TypeError, "sum: x: expected a tensor"),
    (lambda: kernels.sum(X.astype(complex)), TypeError, "not c128"),
    (lambda: kernels.sum(np.zeros(2, "f4,f4")), TypeError, "x must have one of the types"),
    (lambda: kernels.sum(np.ma.array(X)), TypeError, "masked"),
    (lambda: kernels.sum(X, out=X), ValueError, r"out must have the shape \(\), not \(2, 3\)"),
    (lambda: kernels.argsort(X, out=X), TypeError, "out must have the type i64, not f32"),
    (lambda: kernels.sort(X, out=[0]), TypeError, "sort: out: expected a tensor"),
    (lambda: kernels.sort(X, out=np.broadcast_to(X, (2, 3))), ValueError, "read-only"),
    (lambda: kernels.transpose(X, (0,)), ValueError, "each of the 2 axes once"),
    (lambda: kernels.transpose(X, 1.5), TypeError, "a sequence of ints"),
    (lambda: kernels.softmax([1, 2]), TypeError, "f16, bf16, f32, f64, not i64"),
    (lambda: kernels.layer_norm(X, X), ValueError, r"weight must have the shape \(3,\)"),
    (lambda: kernels.rms_norm(X, eps=-1), ValueError, "eps must be 0 or more"),
    (lambda: kernels.rms_norm(X, eps="1"), TypeError, "eps must be a number"),
    (lambda: kernels.matvec(X, X[:, 0]), ValueError, r"not \(2, 3\) and \(2,\)"),
    (lambda: kernels.matvec([X, X], [X[0]] * 3), ValueError, "do not broadcast"),
    (lambda: kernels.histogram(X, 0, (0, 1)), ValueError, "1 to 268,435,456 bins"),
    (lambda: kernels.histogram(X, 2.5, (0, 1)), TypeError, "bins=2.5"),
    (lambda: kernels.histogram(X, 3, (1, 0)), ValueError, r"range=\(1, 0\)"),
    (lambda: kernels.histogram(X, 3, (0, np.inf)), ValueError, "not finite"),
    (lambda: kernels.histogram(X, [1, 0]), ValueError, "must increase"),
    (lambda: kernels.random_uniform(3, 1, np.int32), TypeError, "not i32"),
    (lambda: kernels.random_uniform(3, 0.5), TypeError, "the seed must be an int"),
    (lambda: kernels.random_uniform(3, 2**64), ValueError, "must fit 64 bits"),
    (lambda: kernels.random_uniform(-3, 1), ValueError, "negative"),
    (
        lambda: kernels.rms_norm(cubepy.client("cpu").ones(3), cubepy.client("debug").ones(3)),
        ValueError,
        "weight is on debug:0, but the call is on cpu:0",
    ),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, LaunchError)
