import gc

import numpy as np
import pytest

import cubepy
from cubepy import Array, Conditional, cube, i32
from tests.runtime.kernels import add_to, copy


@cube(launch=True)
def count_to(counter: Array[i32], limit: i32, more: Conditional):
    counter[0] += 1
    more.set(counter[0] < limit)


@cube(launch=True)
def is_odd(x: Array[i32], answer: Conditional):
    answer.set(x[0] % 2)


def test_nothing_runs_until_each_replay(client):
    x, total = client.zeros(2, i32), client.zeros(2, i32)
    with client.graph() as g:
        add_to[1, 2](x, 3)
        scratch = client.zeros(2, i32)
        add_to[1, 2](scratch, 1)
        total[1:].copy_from(scratch[:1])
        total[:1].copy_from([9])
        del scratch
    gc.collect()
    assert x.numpy().tolist() == [0, 0]
    g.replay()
    total.copy_from(0)
    with client.stream():
        g.replay()
    assert [a.tolist() for a in client.read(x, total)] == [[6, 6], [9, 1]]


def test_a_loop_runs_until_a_kernel_clears_its_handle(client):
    counter = client.zeros(1, i32)
    with client.graph() as g:
        more = g.conditional_handle()
        with g.while_(more):
            count_to[1, 1](counter, 7, more)
    g.replay()
    assert counter.item() == 7
    g.replay()  # the handle starts again from its default
    assert counter.item() == 8


def test_branches_nest_in_loops_and_share_handles(client):
    counter, odd, never = (client.zeros(1, i32) for _ in range(3))
    with client.graph() as g:
        more, taken, off = (g.conditional_handle(default) for default in (1, 0, 0))
        with g.if_(off):
            add_to[1, 1](never, 1)
        with g.while_(more):
            count_to[1, 1](counter, 5, more)
            is_odd[1, 1](counter, taken)
            with g.if_(taken):
                add_to[1, 1](odd, 1)
        with g.if_(taken):
            add_to[1, 1](odd, 100)
        with g.if_(taken):
            pass
    g.replay()
    assert [a.item() for a in client.read(counter, odd, never)] == [5, 103, 0]


def test_a_fault_ends_a_loop_and_is_raised(client):
    empty, x = client.zeros(0, i32), client.zeros(1, i32)
    with client.graph() as g:
        more = g.conditional_handle()
        with g.while_(more):
            count_to[1, 1](empty, 7, more)
        add_to[1, 1](x, 1)
    for _ in range(2):
        g.replay()
        with pytest.raises(IndexError, match="count_to"):
            x.numpy()


def test_what_a_graph_cannot_hold(client):
    x = client.zeros(1, i32)
    with client.graph() as other:
        strange = other.conditional_handle()
    with client.graph() as g:
        for words, attempt in [
            ("a read", x.numpy),
            ("a wait", client.sync),
            ("on the host", lambda: copy[1, 1](np.zeros(1, np.int32), x)),
            ("another graph", client.graph().__enter__),
            ("another graph", other.replay),
            ("another graph", g.if_(strange).__enter__),
            ("to the end", g.replay),
        ]:
            with pytest.raises(cubepy.LaunchError, match=words):
                attempt()
        with (
            pytest.raises(cubepy.LaunchError, match="cannot end"),
            g.while_(g.conditional_handle()),
        ):
            add_to[1, 1](x, 1)
    g.replay()
    assert x.item() == 0
    with pytest.raises(cubepy.LaunchError, match="inside"):
        g.conditional_handle()


def test_an_error_ends_the_recording(client):
    x = client.zeros(1, i32)
    with pytest.raises(KeyError), client.graph() as g:
        add_to[1, 1](x, 1)
        raise KeyError
    add_to[1, 1](x, 2)
    assert x.item() == 2
    with pytest.raises(cubepy.LaunchError):
        g.replay()
