"""A call whose shapes have been seen before replays its launches, and gives the same results."""

import gc
import weakref

import numpy as np
import pytest

from cubepy import kernels
from cubepy.kernels import calls
from cubepy.runtime import watching
from tests.kernels.reference import assert_same, numbers


class Names(watching.Watcher):
    def __init__(self):
        self.seen = []

    def asked(self, launched):
        self.seen.append(launched.name)


def launches_of(call):
    with watching.watch(names := Names()):
        result = call()
    return result, names.seen


CALLS = {
    "sum in parts": (lambda x: kernels.sum(x), np.sum),
    "argmin of a view": (lambda x: kernels.argmin(x[1:, ::-2]), lambda x: x[1:, ::-2].argmin()),
    "cumsum": (kernels.cumsum, np.cumsum),
    "sort": (lambda x: kernels.sort(x, None), lambda x: np.sort(x, None)),
    "topk": (lambda x: kernels.topk(x.reshape(-1), 3)[0], lambda x: np.sort(x, None)[:-4:-1]),
    "no terms": (lambda x: kernels.sum(x[:, :0], 1), lambda x: x[:, :0].sum(1)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_makes_the_same_launches_on_new_tensors(client, name, monkeypatch, request):
    if (client.name, name) not in [("cpu:0", "sum in parts"), ("wgpu:0", "argmin of a view")]:
        request.getfixturevalue("exhaustive")
    ours, theirs = CALLS[name]
    shape = (3, 1501) if client.name == "debug:0" else (7, 5003)
    arrays = [numbers(shape, "i2", seed) for seed in range(3)]
    tensors = [*map(client.array, arrays)]
    first, launches = launches_of(lambda: ours(tensors[0]))
    monkeypatch.setattr(calls.Call, "__init__", lambda *_, **__: pytest.fail("not replayed"))
    later = [launches_of(lambda x=x: ours(x)) for x in tensors[1:]]
    assert [seen for _, seen in later] == [launches] * 2
    for found, x in zip([first, *(found for found, _ in later)], arrays, strict=True):
        assert_same(found, theirs(x))


@pytest.mark.only("debug")
def test_a_plan_is_not_used_when_the_arguments_overlap_differently(client):
    data = numbers(48, "i8") >> 8
    for source, target in [(0, 16), (0, 16), (0, 0), (0, 8), (8, 0), (0, 0), (0, 32), (2, 4)]:
        x, expected = client.array(data), data.copy()
        expected[target:][:16] = data[source:][:16].cumsum()
        out = x[target:][:16]
        assert kernels.cumsum(x[source:][:16], out=out) is out
        assert_same(x, expected)


@pytest.mark.only("debug")
def test_views_of_one_tensor_are_told_apart(client):
    data = numbers((4, 6, 6), "i4") >> 20
    x = client.array(data)
    for a, b in [(0, 0), (0, 1), (0, 1), (2, 1), (3, 3), (1, 3)]:
        assert_same(kernels.matvec(x[:, a], x[0, b]), data[:, a] @ data[0, b])


@pytest.mark.only("debug")
def test_options_that_are_only_equal_do_not_share_a_plan(client):
    x = client.ones((2, 3))
    kernels.sum(x, 1), kernels.sum(x, (1,))
    for axis in (True, 1.0, (True,)):
        with pytest.raises(TypeError, match="an axis is an int"):
            kernels.sum(x, axis)


@pytest.mark.only("debug")
def test_a_plan_keeps_no_tensor_alive(client):
    x = client.ones((5, 11))
    results = [kernels.sum(x, 1) for _ in range(3)]
    assert len({result._address for result in results}) == 3
    memories = [weakref.ref(t._memory) for t in (x, *results)]
    del x, results
    gc.collect()
    assert [memory() for memory in memories] == [None] * 4
