"""`grad`, `jacobian`, `stop_gradient` and hand-written rules."""

import math
import pickle

import numpy as np
import pytest

from cubepy import (
    ABSOLUTE_POS,
    Array,
    CompileError,
    F,
    GradientError,
    Matrix,
    Tape,
    Tensor,
    Vector,
    cube,
    f32,
    grad,
    jacobian,
    length,
    local,
    stop_gradient,
    struct,
    tile,
    vector,
)
from tests.gradients.checking import floats


@cube
def wave(x):
    return math.sin(x) ** 2


@cube
def power(x, n):
    history = local(f32, 8)
    history[0] = 1
    for k in range(n):
        history[k + 1] = history[k] * x
    return history[n]


slope_of_wave = grad(wave)


@cube(launch=True)
def derivatives(x: Array[f32], n: int, out: Tensor[f32]):
    v, row = x[ABSOLUTE_POS], out[ABSOLUTE_POS]
    row[0] = slope_of_wave(v)
    row[1] = grad(grad(wave))(v)
    row[2] = grad(grad(power))(v, n)
    row[3] = grad(lambda a: a * grad(lambda b: a + b)(v))(v)  # the two must not be confused
    row[4] = sum(grad(lambda a, b: a * b * stop_gradient(a), (0, 1))(v, 3.0))


def test_derivatives_nest_and_a_tape_goes_through_them(client):
    x = np.array([0, 0.3, 1.2], "f4")
    with Tape() as tape:
        derivatives.forall(3)(given := client.array(x), 5, out := client.empty((3, 5)))
    expected = [np.sin(2 * x), 2 * np.cos(2 * x), 20 * x**3, x * 0 + 1, 3 * x + x * x]
    np.testing.assert_allclose(out.numpy().T, expected, 1e-5, 1e-6)
    slopes = [tape.gradient(out[:, n], [given], np.ones(3))[0].numpy() for n in range(3)]
    np.testing.assert_allclose(
        slopes, [2 * np.cos(2 * x), -4 * np.sin(2 * x), 60 * x * x], 1e-5, 1e-6
    )


@struct
class Spring:
    rest: f32
    stiffness: f32


@cube
def energy(gap, spring):
    return spring.stiffness * (length(gap) - spring.rest) ** 2 / 2


@cube(launch=True)
def springs(gaps: Array[Vector[f32, 3]], hessians: Array[Matrix[f32, 3, 3]], out: Array[f32]):
    gap, spring = gaps[0], Spring(0.5, 3.0)
    hessians[0] = jacobian(grad(energy))(gap, spring)
    hessians[1] = grad(lambda m: (m @ m).trace())(hessians[0])
    by_spring = grad(energy, 1)(gap, spring)
    out[0], out[1] = by_spring.rest, by_spring.stiffness
    out[2] = jacobian(lambda v: vector(v.x * v.z, v.y))(gap)[0, 2]


def test_vectors_matrices_and_structs(client):
    gap, hessians, out = floats(3), client.empty((2, 3, 3)), client.empty(3)
    springs.forall(1)(client.array(gap), hessians, out)
    size = np.linalg.norm(gap)
    along = np.outer(gap, gap) / size**2
    hessian = 3 * (along + (1 - 0.5 / size) * (np.eye(3) - along))
    np.testing.assert_allclose(hessians, [hessian, 2 * hessian], 1e-5)
    np.testing.assert_allclose(out, [-3 * (size - 0.5), (size - 0.5) ** 2 / 2, gap[0]], 1e-5)


@cube
def rounded(x, steps):
    return math.floor(x * steps) / steps


@rounded.vjp
def straight_through(cotangent, x, steps):
    return cotangent, None


@cube
def root(x):
    guess = x
    while abs(guess * guess - x) > 1e-6 * x:
        guess = (guess + x / guess) / 2
    return guess, vector(x, guess)


@root.vjp
def root_rule(cotangent, x):
    alone, pair = cotangent
    return (alone + pair.y) / (2 * root(x)[0]) + pair.x


@cube(launch=True)
def with_rules(x: Array[F], out: Tensor[F]):
    v, row = x[ABSOLUTE_POS], out[ABSOLUTE_POS]
    row[0] = rounded(v, 4) * v
    row[1] = root(v)[1].y + stop_gradient(v) * v
    row[2] = grad(lambda a: root(a)[0])(v)


def test_rules(client):
    x = floats(4)
    with Tape() as tape:
        with_rules.forall(4)(given := client.array(x), out := client.empty((4, 3)))
    np.testing.assert_allclose(out[:, 2], 0.5 / np.sqrt(x), 1e-5)
    slopes = [tape.gradient(out[:, n], [given], np.ones(4))[0].numpy() for n in range(3)]
    expected = [x + np.floor(4 * x) / 4, 0.5 / np.sqrt(x) + x, -0.25 * x**-1.5]
    np.testing.assert_allclose(slopes, expected, 1e-5)


@tile.kernel
def rule_in_tiles(x: Tensor[f32], out: Tensor[f32]):
    values = tile.load(x, 0, 8)
    tile.store(out, 0, clipped(values) * stop_gradient(values))


@cube
def clipped(x):
    return x


@clipped.vjp
def clip_cotangent(cotangent, x):
    return np.minimum(cotangent, 1)


def test_a_rule_for_tiles(client):
    with Tape() as tape:
        rule_in_tiles[1](x := client.array(floats(8)), out := client.empty(8))
    np.testing.assert_allclose(tape.gradient(out, [x], np.ones(8))[0], np.minimum(floats(8), 1))


@pytest.mark.only("debug")
def test_a_rule_travels_with_its_helper_and_can_come_late(client):
    @cube
    def double(x):
        return 2 * x

    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[0] = double(x[0])

    def slope(launched):
        with Tape() as tape:
            launched.forall(1)(x)
        return tape.gradient(x, [x])[0].item()

    x = client.ones(1)
    assert slope(kernel) == 2
    double.vjp(lambda cotangent, x: 5 * cotangent)
    assert slope(kernel) == slope(pickle.loads(pickle.dumps(kernel))) == 5


@cube
def looks_up(x, table):
    return x * table[0]


@looks_up.vjp
def looks_up_rule(cotangent, x, table):
    return cotangent * table[0], None


@cube(launch=True)
def hidden_input(x: Array[f32], table: Array[f32], out: Array[f32]):
    out[0] = looks_up(x[0], table)


@pytest.mark.only("debug")
def test_a_rule_does_not_hide_what_its_function_loads(client):
    x, table, out = client.full(1, 2), client.full(1, 3), client.empty(1)
    with Tape() as tape:
        hidden_input.forall(1)(x, table, out)
    assert tape.gradient(out, [x])[0].item() == 3
    with pytest.raises(GradientError, match="is not one of its arguments"):
        tape.gradient(out, [table])


@cube
def stores(v, x):
    x[0] = v
    return v


@pytest.mark.only("debug")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: grad(lambda v: vector(v, v))(x[0]), "returns a float"),
        (lambda x: grad(wave)(len(x)), "differentiates by floats"),
        (lambda x: grad(wave, 1)(x[0]), "argnums is 1"),
        (lambda x: grad(stores)(x[0], x), "only its own local arrays"),
        (lambda x: grad(lambda v: math.frexp(v)[0])(x[0]), "through its bits"),
        (lambda x: stop_gradient(x)[0], "the items that you load"),
    ],
)
def test_mistakes(client, use, message):
    helper = cube(use)

    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[0] = helper(x)

    with pytest.raises(CompileError, match=message) as caught:
        kernel.forall(1)(client.ones(1))
    assert caught.value.file == __file__


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda g, x: g * x - g / 4 if x > 0 else 0, 3 * 1.75),
        (lambda g, x: min(g, 1), None),
        (lambda g, x: g + 1, None),
        (lambda g, x: g if g > 0 else 0, None),
    ],
)
def test_a_rule_must_be_linear_where_grad_goes_through_a_loop(client, rule, expected):
    marked = cube(lambda x: x)
    marked.vjp(rule)

    def repeated(x, trips):
        y, total = marked(x), 0.0
        for _ in range(trips):
            total += y
        return total

    @cube(launch=True)
    def slope(x: Array[f32], trips: int):
        x[0] = grad(repeated)(x[0], trips)

    if expected:
        slope.forall(1)(x := client.full(1, 2.0), 3)
        assert x.item() == expected
    else:
        with pytest.raises(GradientError, match="not linear"):
            slope.forall(1)(client.ones(1), 3)
