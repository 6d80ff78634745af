"""Autograd learns of each torch tensor that cubepy writes, as it does from in-place operators."""

import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, cube, kernels, tile

torch = pytest.importorskip("torch")


@cube(launch=True)
def double(source: Array[F], out: Array[F]):
    out[ABSOLUTE_POS] = 2 * source[ABSOLUTE_POS]


@tile.kernel
def double_tiles(source: cubepy.Tensor[F], out: cubepy.Partition[F]):
    out.store(2 * tile.load_like(source, out))


@pytest.fixture
def x(client):
    return torch.full((4,), 3.0, device="cuda" if client.name.startswith("cuda") else "cpu")


def by_a_kept_view(client, source, x):
    view = cubepy.from_dlpack(x)
    double.forall(4)(source, view)
    return lambda: double.forall(4)(source, view)


def by_a_graph(client, source, x):
    views = cubepy.from_dlpack(source), cubepy.from_dlpack(x)
    with client.graph() as graph:
        double.forall(4)(*views)
    return graph.replay


def by_an_operator(client, source, x):
    @cubepy.torch.custom_op("cubepy_versions::writes_a_global")
    def writes_a_global(given: torch.Tensor) -> torch.Tensor:
        double.forall(4)(given, x)
        return given.clone()

    return lambda: writes_a_global(source)


ANYWHERE = {
    "launch": lambda client, source, x: lambda: double.forall(4, client=client)(source, x),
    "slice": lambda client, source, x: lambda: double.forall(2, client=client)(source, x[2:]),
    "lazy": lambda client, source, x: double.forall(4, client=client).defer(source, x).sync,
}
SHARED = {
    "library": lambda client, source, x: lambda: kernels.softmax(source, out=x),
    "copy": lambda client, source, x: lambda: cubepy.from_dlpack(x).copy_from(source),
    "fill": lambda client, source, x: lambda: cubepy.from_dlpack(x)[1:].copy_from(0),
    "tiles": lambda client, source, x: (
        lambda: double_tiles(source, cubepy.from_dlpack(x).partition(4))
    ),
    "kept view": by_a_kept_view,
    "graph": by_a_graph,
    "operator": by_an_operator,
}


def check(client, x, prepare):
    source, w = x.clone(), torch.ones_like(x, requires_grad=True)
    write = prepare(client, source, x)
    needs_x, needs_source = (w * x).sum(), (w * source).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs_x.backward()
    needs_source.backward()
    assert w.grad.tolist() == [3] * 4


@pytest.mark.parametrize("how", ANYWHERE)
def test_a_launch_changes_the_version_of_what_it_writes_and_no_other(client, x, how):
    check(client, x, ANYWHERE[how])


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize("how", SHARED)
def test_so_does_every_other_write(client, x, how, monkeypatch):
    monkeypatch.setenv("CUBEPY_DEVICE", client.name)
    check(client, x, SHARED[how])


def test_a_gradient_through_an_overwritten_value_is_that_of_the_new_one(client, x):
    w = x.requires_grad_()
    y = w + 1
    before = y.sum()
    double.forall(4, client=client)(y, y)
    assert y.tolist() == [8] * 4
    before.backward()
    assert w.grad.tolist() == [1] * 4
    y.sum().backward()
    assert w.grad.tolist() == [3] * 4


def test_parameters_and_inference_tensors_can_be_written(client, x):
    w, launch = torch.nn.Parameter(x), double.forall(2, client=client)
    launch(w, w), launch(w[2:], w[2:])
    (w * w).sum().backward()
    assert w.grad.tolist() == [12] * 4
    with torch.inference_mode():
        y = x.clone()
        launch(y, y)
    assert y.tolist() == [12, 12, 6, 6]
