"""Gradients across launches and copies: what is saved, what is refused, and checkpoints."""

import copy
import math
import threading

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    Array,
    F,
    GradientError,
    LaunchError,
    Tape,
    Tensor,
    atomic_add,
    atomic_cas,
    bitcast,
    cube,
    f32,
    kernels,
    stop_gradient,
    u32,
)
from tests.gradients.checking import check, everywhere, floats


@cube(launch=True)
def square(x: Tensor[F], out: Tensor[F]):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * x[ABSOLUTE_POS]


@cube(launch=True)
def forces(x: Array[F], stiffness: Array[F], f: Array[F]):
    i = ABSOLUTE_POS
    f[i] = stiffness[0] * math.sin(x[(i + 1) % len(x)] - x[i])


@cube(launch=True)
def advance(x: Array[F], v: Array[F], f: Array[F]):
    i = ABSOLUTE_POS
    v[i] += 0.1 * f[i]
    x[i] += 0.1 * v[i]


def test_squarings_through_two_reused_buffers(client):
    a, b = client.array([2], f32), client.empty(1)
    with Tape() as tape:
        for _ in range(2):
            square.forall(1)(a, b)
            square.forall(1)(b, a)
    for _ in range(2):
        assert tape.gradient(a, [a])[0].item() == 524288
        assert (a.item(), b.item()) == (65536, 256)


def simulation(forall, x, v, stiffness, f):
    for _ in range(6):
        forall(forces, 5)(x, stiffness, f)
        forall(advance, 5)(x, v, f)
    return x


@everywhere
def test_a_simulation_in_place(client):
    check(client, simulation, floats(5), floats(5, seed=1), floats(1), floats(5, seed=2))


def test_copies_and_fills_of_views(client):
    def program(forall, x, y):
        y[1:3] = x[0]  # broadcast
        forall(square, 4)(y[2], x[1])
        x[:, 1] = 7
        y[0, 1:] = y[0, :-1].copy() if isinstance(y, np.ndarray) else y[0, :-1]
        forall(square, 3)(y[:, 2], x[2, 1:])
        y[1] = x[2, ::-1]
        y[2] = x[1]
        return y

    check(client, program, floats(3, 4), floats(3, 4, seed=1))


def test_conversions_and_moves_between_clients(client):
    x = client.array(floats(4))
    with Tape() as tape:
        wide = cubepy.client("cpu").array(x, "f8")
        square.forall(4)(wide, squared := cubepy.client("cpu").empty(4, "f8"))
        out = client.empty(4).copy_from(squared).to("debug")
    np.testing.assert_allclose(tape.gradient(out, [x], np.ones(4))[0], 2 * floats(4), 1e-6)


def test_a_source_that_is_made_in_the_block(client):
    with Tape() as tape:
        square.forall(1)(x := client.array([3], f32), out := client.empty(1))
        advance.forall(1)(out, v := client.zeros(1), x)
    np.testing.assert_allclose([g.item() for g in tape.gradient(out, [x, v])], [6.01, 0.1], 1e-6)
    assert tape.gradient(out, [client.ones(2)])[0].tolist() == [0, 0]


@everywhere
def test_numpy_arrays(client):
    x, middle, out = floats(4), np.empty(4, "f4"), np.empty(4, "f4")
    with Tape() as tape:
        square.forall(4, client=client)(x, middle)
        square.forall(4, client=client)(np.broadcast_to(middle[1], 4), out)
        square.forall(4, client=client)(np.broadcast_to(middle[2:3], 4), out)
    x[:], middle[:] = 0, 0
    expected = [0, 0, 16 * floats(4)[2] ** 3, 0]
    np.testing.assert_allclose(tape.gradient(out, [x], np.ones(4))[0], expected, 1e-5)


def test_later_changes_to_what_was_saved_do_not_count(client):
    for change in (
        lambda x: x.copy_from(5),
        lambda x: square.forall(1)(client.full(1, 5), x),
        lambda x: np.from_dlpack(x).fill(5) if client.name == "cpu:0" else x.copy_from(5),
    ):
        x, out = client.array([3], f32), client.empty(1)
        with Tape() as tape:
            square.forall(1)(x, out)
        change(x)
        assert tape.gradient(out, [x])[0].item() == 6


def by_numpy(client, middle):
    np.from_dlpack(middle)[0] *= 2


def by_a_thread(client, middle):
    thread = threading.Thread(target=lambda: square.forall(1)(middle, middle))
    thread.start()
    thread.join()


def by_a_threads_copy(client, middle):
    copies = []
    thread = threading.Thread(target=lambda: copies.append(client.array(middle)))
    thread.start()
    thread.join()
    middle.copy_from(copies[0])


def by_a_graph(client, middle):
    with client.graph() as graph:
        square.forall(1)(middle, middle)
    graph.replay()


def by_another_type(client, middle):
    middle.view("u4").copy_from(1 << 30)


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    "change", [by_numpy, by_a_thread, by_a_threads_copy, by_a_graph, by_another_type]
)
def test_a_change_that_the_tape_cannot_follow_is_refused(client, change):
    x, y, middle, out, other = (client.full(1, 3) for _ in range(5))
    with Tape() as tape:
        square.forall(1)(x, middle)
        change(client, middle)
        square.forall(1)(middle, out)
        square.forall(1)(y, other)
    with pytest.raises(GradientError, match=r"cannot see|another thread|graph|bits") as caught:
        tape.gradient(out, [x])
    assert caught.value.file == __file__
    assert [g.item() for g in tape.gradient(other, [x, y])] == [0, 6]


@cube(launch=True)
def without_derivatives(x: Array[f32], words: Array[u32], out: Array[f32]):
    out[0] = bitcast(f32, bitcast(u32, x[0]) + 1)
    words[0] = bitcast(u32, x[0])


@cube(launch=True)
def from_words(words: Array[u32], out: Array[f32]):
    out[0] = bitcast(f32, words[0])


@cube(launch=True)
def old_value(x: Array[f32], out: Array[f32]):
    out[0] = atomic_add(x, 0, 1.0)


@cube(launch=True)
def compare_and_swap(x: Array[f32], out: Array[f32]):
    atomic_cas(out, 0, 0.0, x[0])


@cube(launch=True)
def harmless_bits(x: Array[f32], out: Array[f32]):
    noise = f32(stop_gradient(bitcast(u32, x[0])) & 0xFF) + 2
    out[0] = x[0] * noise if np.signbit(x[0]) else 0.0


@pytest.mark.only("debug", "cuda")
def test_what_has_no_derivative_is_refused_at_its_line_if_a_gradient_reaches_it(client):
    x, words = client.array([-3], f32), client.zeros(1, u32)
    a, b, c, d, e = (client.zeros(1) for _ in range(5))
    with Tape() as tape:
        harmless_bits.forall(1)(x, e)
        without_derivatives.forall(1)(x, words, a)
        from_words.forall(1)(words, b)
        compare_and_swap.forall(1)(x, c)
        old_value.forall(1)(x, d)
    lines = {a: "bitcast(u32", b: "bitcast(f32, words", c: "atomic_cas(", d: "atomic_add("}
    for target, line in lines.items():
        with pytest.raises(GradientError, match="no derivative") as caught:
            tape.gradient(target, [x])
        assert line in caught.value.location.text
    assert tape.gradient(e, [x])[0].item() == 2


@pytest.mark.only("cpu")
def test_a_second_derivative_across_tapes_is_refused(client):
    x, out = client.array([3], f32), client.empty(1)
    with Tape() as outer:
        with Tape() as inner:
            square.forall(1)(x, out)
        (slope,) = inner.gradient(out, [x])
    assert slope.item() == outer.gradient(out, [x])[0].item() == 6
    with pytest.raises(GradientError, match="cannot differentiate a gradient"):
        outer.gradient(slope, [x])


@pytest.mark.only("cpu")
def test_mistakes(client):
    x, out = client.ones(2), client.empty(2)
    with Tape() as tape:
        square.forall(2)(x, out)
    for call, message in [
        (lambda: tape.gradient(out, [x]), "needs a seed"),
        (lambda: tape.gradient(out, [x], np.ones(3)), "target's shape"),
        (lambda: tape.gradient(out[0], x), "must be a list"),
        (lambda: tape.gradient(out[0], [1.5]), "keep the number in a tensor"),
        (lambda: tape.gradient(out[0], [client.arange(2)]), "only floats"),
        (lambda: tape.checkpoint(print), "inside the tape's own"),
        (lambda: Tape().gradient(out[0], [x]), "recorded nothing"),
        (tape.__enter__, "one block"),
    ]:
        with pytest.raises(LaunchError, match=message):
            call()


def test_a_tape_and_its_gradient_in_a_graph(client):
    x, out = client.array([3], f32), client.empty(1)
    with client.graph() as graph:
        with Tape() as tape:
            square.forall(1)(x, out)
            square.forall(1)(out, out)
        (slope,) = tape.gradient(out, [x])
    for value in (3, 2):
        x.copy_from(value)
        graph.replay()
        assert slope.item() == 4 * value**3


def run_steps(client, steps, size, each=None):
    """The gradients, and the most bytes that were in use, in units of one tensor."""
    x, v, f = (client.array(floats(size, seed=n)) for n in range(3))
    stiffness, before, peak = client.ones(1), client.memory_usage().used, [0]

    def some(count):
        for _ in range(count):
            forces.forall(size)(x, stiffness, f)
            advance.forall(size)(x, v, f)
        peak.append(client.memory_usage().used)

    with Tape() as tape:
        for _ in range(steps // (each or steps)):
            tape.checkpoint(some, each) if each else some(steps)
    last = [t.numpy() for t in (x, v, f)]
    found = [g.numpy() for g in tape.gradient(x[0], [v, stiffness])]
    assert all((t.numpy() == old).all() for t, old in zip((x, v, f), last, strict=True))
    return found, (max(peak) - before) / x.nbytes


@pytest.mark.only("cpu", "cuda")
def test_checkpoints_give_the_same_gradient_in_less_memory(client):
    plain, plain_bytes = run_steps(client, 100, 1024)
    found, found_bytes = run_steps(client, 100, 1024, each=10)
    for a, b in zip(found, plain, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-6)
    assert plain_bytes <= 101  # of `x` alone: nothing reads the old `v` or `f`
    assert found_bytes <= 10 * 3 + 10 + 10  # the checkpoints, one segment, and the backward pass


@pytest.mark.only("cpu")
def test_checkpoints_nest_and_return_new_tensors(client):
    def step(x):
        square.forall(1)(x, out := client.empty(1))
        return out

    x = client.array([1.1], f32)
    with Tape() as tape:
        out = tape.checkpoint(lambda a: tape.checkpoint(step, step(a)), step(x))
    np.testing.assert_allclose(tape.gradient(out, [x])[0], 8 * 1.1**7, 1e-5)


@pytest.mark.only("cpu")
def test_a_checkpoint_that_does_something_else_the_second_time_is_refused(client):
    noise, x, f = np.random.default_rng(0), client.array(floats(3)), client.empty(3)
    with Tape() as tape:
        tape.checkpoint(lambda: forces.forall(3)(x, noise.random(1, "f4"), f))
    with pytest.raises(GradientError, match="did not do the same"):
        tape.gradient(f[0], [x])


@pytest.mark.only("cpu")
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("change", ["swap", "replace", "next row"])
def test_a_checkpoint_that_finds_other_tensors_the_second_time_is_refused(
    client, change, is_nested
):
    rows = client.full((4, 4), 1.1)
    x = rows[0] if change == "next row" else client.full(4, 1.1)
    state = [x, *([rows[1], rows[2], rows[3]] if change == "next row" else [client.empty(4)])]

    def step():
        square.forall(4)(*state[:2])
        first = state.pop(0)
        state.append(client.empty(4) if change == "replace" else first)

    with Tape() as tape:
        for _ in range(3):
            tape.checkpoint(*[tape.checkpoint] * is_nested, step)
    with pytest.raises(GradientError, match="did not do the same"):
        tape.gradient(state[0][0], [x])


@pytest.mark.only("cpu")
def test_a_target_from_outside_the_block_and_a_source_from_within_are_refused(client):
    x, out = client.array([3], f32), client.empty(1)
    with Tape() as tape:
        square.forall(1)(x, between := client.empty(1))
        square.forall(1)(between, out)
    for late in (client.array(out), out.numpy()):
        with pytest.raises(GradientError, match="has used the target"):
            tape.gradient(late, [x])
    with pytest.raises(GradientError, match="source 1 is computed here") as caught:
        tape.gradient(out, [x, between])
    assert "between :=" in caught.value.location.text


@pytest.mark.only("debug")
def test_an_array_that_is_passed_by_value_is_refused_as_a_source(client):
    @cube(launch=True)
    def fall(x: Array[f32], dt: f32, gravity: cubepy.Vector[f32, 2]):
        x[0] += dt * gravity[1]

    x, dt, gravity = client.zeros(1), np.array(2, "f4"), np.ones(2, "f4")
    with Tape() as tape:
        fall.forall(1)(x, dt, gravity)
        fall.forall(1)(x, dt, on_device := client.ones(2))
    assert tape.gradient(x, [on_device])[0].tolist() == [0, 2]
    for source in (dt, gravity):
        with pytest.raises(GradientError, match="no launch has taken as a tensor"):
            tape.gradient(x, [source])


@pytest.mark.only("debug")
def test_a_checkpoint_puts_back_what_a_call_with_no_gradient_reads(client):
    x, keys = client.array([2, 3], f32), client.array([0, 1], f32)
    with Tape() as tape:
        out = tape.checkpoint(lambda: kernels.take(copy.deepcopy(x), kernels.argmax(keys)))
        keys.copy_from([1, 0])
    assert tape.gradient(out, [x])[0].tolist() == [0, 1]
    with Tape(), pytest.raises(GradientError, match="into a list"):
        kernels.sum([x, x])


@cube(launch=True)
def at_a_tie(x: Array[f32], out: Array[f32]):
    out[0] = np.logaddexp(x[0], x[1]) + np.logaddexp2(x[0], x[1])
    out[0] += math.modf(x[2])[0] + math.remainder(x[3], 2) + np.sinc(x[3])


def test_a_smooth_function_has_no_kink_where_its_code_has(client):
    x, out = client.array([1, 1, 0, 0], f32), client.zeros(1)
    with Tape() as tape:
        at_a_tie.forall(1)(x, out)
    np.testing.assert_allclose(tape.gradient(out, [x])[0].numpy(), 1, rtol=1e-5)
