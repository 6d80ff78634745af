"""Reverse mode through each part of the language, within one launch."""

import math

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    F,
    Tape,
    Tensor,
    Vector,
    atomic_add,
    atomic_max,
    atomic_swap,
    bf16,
    c64,
    cube,
    f32,
    i32,
    local,
    struct,
)
from tests.gradients.checking import check, check_kernel, floats


@cube(launch=True)
def known_hard_cases(x: Array[F], n: int, out: Array[F]):
    product = 1.0
    for i in range(n):
        product = product * x[i]
    total = 0.0
    for i in range(n):
        total += x[i]
    again, k = 1.0, 0
    while k < n:
        again *= x[k]
        k += 1
    squares = 0.0
    for i in range(n):
        if i == 2:
            break
        squares += x[i] * x[i]
    root = math.sqrt(x[0] - 2)
    out[0], out[1], out[2], out[3] = product, total * total, again, squares
    out[4] = x[0]
    out[4] *= x[1]
    out[5] = root if x[0] > 2 else x[1]


def test_the_cases_that_other_systems_get_wrong(client):
    x, out = client.array([2, 3, 4], f32), client.empty(6)
    with Tape() as tape:
        known_hard_cases.forall(1)(x, 3, out)
    found = [tape.gradient(out[n], [x])[0].tolist() for n in range(6)]
    assert found == [[12, 8, 6], [18, 18, 18], [12, 8, 6], [4, 6, 0], [3, 2, 0], [0, 1, 0]]


@cube(launch=True)
def every_function(x: Array[F], y: Array[F], out: Tensor[F]):
    a, b = x[ABSOLUTE_POS], y[ABSOLUTE_POS]
    found = (
        *(a + b, a - b, a * b, a / b, -a, a**b, a**3, 2**a, b % a, math.fmod(-b, a), abs(a - 0.5)),
        *(math.sqrt(a), math.cbrt(-a), math.exp(a), math.exp2(a), math.expm1(a), math.log(a)),
        *(math.log2(a), math.log10(a), math.log1p(a), math.sin(a), math.cos(a), math.tan(a)),
        *(math.asin(a), math.acos(a), math.atan(a), math.sinh(a), math.cosh(a), math.tanh(a)),
        *(math.asinh(a), math.acosh(b), math.atanh(a), math.erf(a), math.erfc(a), math.gamma(b)),
        *(math.lgamma(a), math.lgamma(a - 3), math.atan2(a, -b), math.hypot(a, b), min(a, b - 1)),
        *(max(a, b - 1), math.copysign(a, 1.5 - b), math.floor(3 * b) * a, int(b * 2) * b),
    )
    for n, value in enumerate(found):
        out[ABSOLUTE_POS, n] = value


@pytest.mark.only("debug", "cuda")
def test_the_slope_of_every_function(client):
    x, y = floats(7, low=0.2, high=0.8, dtype="f8"), floats(7, low=1.1, high=2, dtype="f8")
    check_kernel(client, every_function, 7, x, y, np.zeros((7, 44)), tolerance=1e-8)


@cube(launch=True)
def recurrence(x: Array[F], counts: Array[i32], out: Array[F]):
    a, b = x[ABSOLUTE_POS], x[0]
    for t in range(counts[ABSOLUTE_POS]):
        a, b = a + 0.01 * math.sin(b), b - 0.01 * a * x[t % len(x)]
    out[ABSOLUTE_POS] = a * b


def test_loops_on_either_side_of_each_checkpoint(client):
    counts = np.array(
        [0, -3, 1, 31, 32, 33, 64, 65, 200 if client.name == "debug:0" else 1100], "i4"
    )
    check_kernel(client, recurrence, 9, floats(9), counts, floats(9), tolerance=2e-3)


@cube(launch=True)
def long_decay(x: Array[F], n: int, out: Array[F]):
    y = x[0]
    for _ in range(n):
        y = y - x[1] * y * y
    out[0] = y


@pytest.mark.only("cpu", "cuda")
def test_a_long_loop_takes_no_memory(client):
    x, out, n = client.array([1.5, 1e-4]), client.empty(1, "f8"), 100_000
    before = client.memory_usage().used
    with Tape() as tape:
        long_decay.forall(1)(x, n, out)
    assert client.memory_usage().used == before
    y, by_start, by_rate = 1.5, 1.0, 0.0
    for _ in range(n):
        slope = 1 - 2e-4 * y
        y, by_start, by_rate = y - 1e-4 * y * y, by_start * slope, by_rate * slope - y * y
    np.testing.assert_allclose(tape.gradient(out, [x])[0], [by_start, by_rate], 1e-9)


@cube
def first_above(x, start, limit):
    for j in range(start, len(x)):
        if x[j] * x[start] > limit:
            return x[j] * limit
    return limit * limit


@cube(launch=True)
def control_flow(x: Array[F], out: Array[F]):
    i = ABSOLUTE_POS
    if i == 3:
        return
    v, total = x[i], 0.0
    while v < 40:
        v *= 1 + x[(i + 1) % len(x)]
        if v > 30:
            break
        for j in range(i):
            if j == 1:
                continue
            total = total * 0.5 + v * x[j]
    else:
        total += 1
    top = x[0]
    for j in range(1, i):
        top = max(top, x[j])
    out[i] = total + first_above(x, i, x[2]) * top + v


def test_branches_and_nested_loops_with_every_way_out(client):
    check_kernel(client, control_flow, 8, floats(8), floats(8, seed=1))


@cube(launch=True)
def own_arrays(x: Tensor[F], steps: int, out: Array[F]):
    i, row = ABSOLUTE_POS, local(F, 5)
    for j in range(5):
        row[j] = x[i, j]
    for t in range(steps):
        row[t % 5] = math.sin(row[(t + 2) % 5]) * row[(t + i) % 5]
    for j in range(1, 5):  # an insertion sort, whose trips depend on the data
        k = j
        while k > 0 and row[k - 1] > row[k]:
            row[k - 1], row[k] = row[k], row[k - 1]
            k -= 1
    out[i] = row[1] * row[4]


def test_local_arrays(client):
    check_kernel(client, own_arrays, 4, floats(4, 5), 7, floats(4))


@cube(launch=True)
def scatter(x: Array[F], places: Array[i32], top: Array[F], out: Array[F]):
    i = ABSOLUTE_POS
    v = x[places[i]] * x[i]
    atomic_add(out, places[i] % 3, v)
    out[3] -= v * v
    atomic_max(top, i % 2, v)


@cube(launch=True)
def scale(factors: Array[F], x: Array[F]):
    x[ABSOLUTE_POS] *= factors[ABSOLUTE_POS % len(factors)]


def test_gathers_and_atomics(client):
    def program(forall, x, places, top, out):
        forall(scatter, 40)(x, places, top, out)
        forall(scale, 4)(top, out)
        return out

    places = np.random.default_rng(0).integers(0, 9, 40, "i4")
    check(client, program, floats(40), places, np.array([0, 9], "f4"), floats(4))


@cube(launch=True)
def in_place(a: Tensor[F]):
    i = ABSOLUTE_POS
    for j in range(1, a.shape[1]):
        a[i, j] = a[i, j] * a[i, j - 1]
        a[i, 0] += math.cos(a[i, j])
    if i % 2:
        a[i, 1] = 3
    atomic_swap(a, (i, 2), a[i, 3] * 2)


def test_a_tensor_that_a_kernel_reads_back(client):
    check_kernel(client, in_place, 3, floats(3, 5))


@cube(launch=True)
def compact(x: Array[F], count: Array[i32], places: Array[i32], kept: Array[F]):
    if x[ABSOLUTE_POS] > 1:
        slot = atomic_add(count, 0, 1)
        kept[slot], places[slot] = x[ABSOLUTE_POS] ** 2, ABSOLUTE_POS


def test_the_order_that_an_atomic_gave_is_kept(client):
    x, seed = floats(600), floats(600, seed=1)
    given, kept, places = client.array(x), client.zeros(600), client.zeros(600, i32)
    with Tape() as tape:
        compact.forall(600)(given, client.zeros(1, i32), places, kept)
    taken, expected = places.numpy()[: (x > 1).sum()], np.zeros(600)
    expected[taken] = 2 * x[taken] * seed[: len(taken)]
    np.testing.assert_allclose(tape.gradient(kept, [given], seed)[0], expected, 1e-6)


@cube(launch=True)
def same_store(x: Array[F], out: Array[F]):
    out[0] = x[0] * x[1]


@pytest.mark.without("debug")
def test_a_value_that_every_unit_stores_counts_once(client):
    check_kernel(client, same_store, 70, floats(2), floats(1))


@cube(launch=True)
def stencil(u: Tensor[F], out: Tensor[F]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = u[i, j] * (u[i - 1, j] + u[i + 1, j]) - u[i, j - 1] / u[i, j + 1]


def test_a_stencil_on_views_of_one_tensor(client):
    def program(forall, both):
        forall(stencil, (6, 5))(both[0, ::-1], both[1].T)
        return both

    check(client, program, floats(2, 6, 6))


@cube(launch=True)
def kinks(x: Array[F], out: Array[F]):
    out[0] = max(x[0], x[1])
    out[1] = abs(x[2]) + min(x[0], 1)
    top = -math.inf
    for j in range(len(x)):
        top = max(top, x[j])
    out[2] = top
    out[3] = cubepy.length(cubepy.vector(x[2], x[2] * 2))
    out[4] = math.sqrt(max(x[2] - 1, 0)) + x[2] ** x[0]
    out[5] = cubepy.clamp(x[0], 0, 1) + np.clip(x[2], 0, 1)


def test_ties_and_kinks_follow_torch(client):
    x, out = client.array([1, 1, 0, 1], f32), client.empty(6)
    with Tape() as tape:
        kinks.forall(1)(x, out)
    found = [tape.gradient(out[n], [x])[0].numpy() for n in range(6)]
    expected = [[0.5, 0.5, 0, 0], [0.5, 0, 0, 0], [1 / 3, 1 / 3, 0, 1 / 3], [0] * 4]
    np.testing.assert_allclose(found, [*expected, [0, 0, 1, 0], [1, 0, 1, 0]])


@cube(launch=True)
def unusable(x: Array[F], w: Array[F], out: Array[F]):
    out[ABSOLUTE_POS] = math.log(x[ABSOLUTE_POS]) * w[0]


@cube(launch=True)
def sum_of_finite(x: Array[F], out: Array[F]):
    if math.isfinite(x[ABSOLUTE_POS]):
        out[0] += x[ABSOLUTE_POS]


def test_what_a_later_launch_discards_spoils_nothing(client):
    x, w = client.array([0, -1, np.nan, 2], f32), client.array([3], f32)
    with Tape() as tape:
        unusable.forall(4)(x, w, logs := client.empty(4))
        sum_of_finite.forall(4)(logs, total := client.zeros(1))
    dx, dw = tape.gradient(total, [x, w])
    np.testing.assert_allclose([*dx.numpy(), dw.item()], [0, 0, 0, 1.5, math.log(2)], 1e-6)


@struct
class Body:
    place: Vector[f32, 3]
    kind: i32
    mass: f32


@cube(launch=True)
def spin(bodies: Array[Body], axis: Array[Vector[f32, 3]]):
    body = bodies[ABSOLUTE_POS]
    body.place = cubepy.cross(body.place, axis[0]) * body.mass * body.kind


def test_structs_and_vectors(client):
    bodies, seed = np.zeros(5, Body), np.zeros(5, Body)
    bodies["place"], bodies["mass"], bodies["kind"], axis = floats(5, 3), floats(5), 2, floats(1, 3)
    seed["place"], seed["mass"] = floats(5, 3, seed=1), 1
    given, turn = client.array(bodies), client.array(axis)
    with Tape() as tape:
        spin.forall(5)(given, turn)
    found, d_axis = (x.numpy() for x in tape.gradient(given, [given, turn], seed))
    scaled = seed["place"] * bodies["mass"][:, None] * 2
    np.testing.assert_allclose(found["place"], np.cross(axis, scaled), atol=1e-5)
    by_mass = 1 + 2 * (np.cross(bodies["place"], axis) * seed["place"]).sum(1)
    np.testing.assert_allclose(found["mass"], by_mass, atol=1e-5)
    np.testing.assert_allclose(d_axis[0], np.cross(scaled, bodies["place"]).sum(0), atol=1e-5)
    assert not found["kind"].any()


@cube(launch=True)
def complex_power(z: Array[c64], out: Array[f32]):
    w = z[ABSOLUTE_POS]
    out[0] += (w * w * w).real + abs(w)


def test_complex_numbers_follow_torch(client):
    z = (floats(5) + 1j * floats(5, seed=1)).astype("c8")
    with Tape() as tape:
        complex_power.forall(5)(given := client.array(z), out := client.zeros(1))
    expected = np.conj(3 * z * z) + z / abs(z)
    np.testing.assert_allclose(tape.gradient(out, [given])[0], expected, 1e-5)


@cube(launch=True)
def spread(x: Array[F], out: Array[F]):
    out[ABSOLUTE_POS] = x[0] * x[1]


@pytest.mark.parametrize("dtype", [np.float16, bf16])
def test_narrow_gradients_are_added_up_in_f32(client, dtype):
    x, out = client.array([1, 2], dtype), client.empty(4096, dtype)
    with Tape() as tape:
        spread.forall(4096)(x, out)
    (found,) = tape.gradient(out, [x], np.ones(4096))
    assert found.dtype == x.dtype and found.tolist() == [8192, 4096]
