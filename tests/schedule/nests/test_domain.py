"""Guards become the bounds of axes, and divisions of a position become axes."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    flat_stencil,
    flat_transpose,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    CUBE_COUNT,
    CUBE_POS,
    UNIT_POS,
    Array,
    Comptime,
    F,
    Tensor,
    cube,
    f32,
    i32,
    i64,
)
from cubepy.ir.schedules import Factors, Schedule
from probes.elementwise import dsl_mul
from tests.rewrites import (
    cubes,
    forall,
    jammed,
    launch,
    normal,
    small_numbers,
)


@pytest.mark.parametrize("checked", [True, False])
def test_the_guard_and_the_extent_both_bound_the_tail(gpu, checked):
    x = small_numbers(1030)
    for count, n in ((17, 1027), (8, 1027)):
        out = gpu.full(1030, 99)
        args = gpu.array(x), gpu.array(x), out, n
        launch(dsl_mul, (count, 63), *args, under=jammed, checked=checked)
        done = min(count * 63, n)
        assert out.numpy().tolist() == [*(x * x)[:done], *[99] * (1030 - done)]


def test_positions_are_the_users(gpu):
    @cube(launch=True)
    def positions(out: Array[i64]):
        out[ABSOLUTE_POS] = UNIT_POS + 100 * CUBE_POS + 100_000 * CUBE_COUNT

    out = gpu.zeros(30 * 35, np.int64)
    launch(positions, ((10, 3), (5, 7)), out, under=jammed)
    y, x = np.indices((21, 50))
    expected = x % 5 + y % 7 * 5 + 100 * (x // 5 + y // 7 * 10) + 3_000_000
    assert np.array_equal(out.numpy(), expected.ravel())


def test_three_axes_with_the_contiguous_one_last(gpu):
    @cube(launch=True)
    def negate(x: Tensor[F], out: Tensor[F]):
        i, j, k = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
        out[i, j, k] = -x[i, j, k]

    x, out = small_numbers(6, 3, 40), gpu.zeros((6, 3, 40))
    launch(negate, ((3, 3, 5), (2, 1, 8)), gpu.array(x), out, under=jammed)
    assert np.array_equal(out.numpy(), -x)


@pytest.mark.parametrize("guard", range(7))
def test_guards_of_every_form_keep_the_same_units(gpu, guard):
    forms = [
        lambda i, low, high: low <= i < high,
        lambda i, low, high: not (i - 2 <= low or i + 3 > high),
        lambda i, low, high: i == low,
        lambda i, low, high: i != 0 and high >= i,
        lambda i, low, high: i < high and i < 2 * low + 100,
        lambda i, low, high: i < low or i >= high,
        lambda i, low, high: i != low - 1 and i < high,
    ]

    @cube(launch=True)
    def mark(out: Array[i32], low: int, high: int):
        i = ABSOLUTE_POS
        if guard == 0:
            passes = low <= i < high
        elif guard == 1:
            passes = not (i - 2 <= low or i + 3 > high)
        elif guard == 2:
            passes = i == low
        elif guard == 3:
            passes = i != 0 and high >= i
        elif guard == 4:
            passes = i < high and i < 2 * low + 100
        elif guard == 5:
            passes = i < low or i >= high
        else:
            passes = i != low - 1 and i < high
        if passes:
            out[i] += 1

    for low, high in [(3, 190), (-5, 2**40), (70, 20)]:
        out = gpu.zeros(256, i32)
        launch(mark, (4, 64), out, low, high, falls_back=guard == 6)
        assert out.numpy().tolist() == [int(forms[guard](i, low, high)) for i in range(256)]


def split(schedule):
    return schedule.split


@pytest.mark.parametrize("width", [12, 6, 7])
def test_flat_broadcasts(gpu, width):
    @cube(launch=True)
    def outer_sum(a: Array[f32], b: Array[f32], out: Array[f32], width: Comptime[int]):
        if (i := ABSOLUTE_POS) < len(out):
            out[i] = a[i // width] + b[i % width]

    a, b, out = small_numbers(99), small_numbers(width), gpu.zeros(99 * width)
    launch(outer_sum, cubes(99 * width), gpu.array(a), gpu.array(b), out, width, under=split)
    assert np.array_equal(out.numpy(), (a[:, None] + b).ravel())


@pytest.mark.parametrize(("h", "w"), [(19, 397), (20, 400)])
def test_a_stencil_stops_in_the_last_partial_row(gpu, h, w):
    u, out, done = small_numbers(h, w), gpu.full(h * w, 99), (h - 3) * w + 205
    args = gpu.array(u.ravel()), out, h, w
    launch(flat_stencil, forall(done), *args, under=split, falls_back=True)
    expected = np.full((h, w), 99, np.float32)
    sums = u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    expected[1:-1, 1:-1] = np.float32(0.2) * sums
    expected.ravel()[done:] = 99
    assert np.array_equal(out.numpy(), expected.ravel())


@cube(launch=True)
def clamped(x: Tensor[F], out: Tensor[F]):
    w = x.shape[1]
    r = ABSOLUTE_POS // w
    c = ABSOLUTE_POS - w * r
    if r < x.shape[0]:
        out[r, c] = x[r, min(c + 1, w - 1)] + CUBE_COUNT


def test_a_shape_divides_and_the_count_stays_as_written(gpu):
    x, out = small_numbers(11, 301), gpu.zeros((11, 301))
    launch(clamped, (52, 64), gpu.array(x), out, under=split, falls_back=True)
    assert np.array_equal(out.numpy(), x[:, np.minimum(np.arange(301) + 1, 300)] + 52)


@cube(launch=True)
def turned(x: Array[F], out: Array[F], h: Comptime[int], w: Comptime[int]):
    i = i32(ABSOLUTE_POS)
    out[i % w * h + i // w] = x[i]


@pytest.mark.parametrize(("h", "w"), [(132, 64), (33, 45)])
def test_a_comptime_divisor(gpu, h, w):
    x, out = small_numbers(h, w), gpu.zeros(h * w)
    launch(turned, forall(h * w), gpu.array(x.ravel()), out, h, w, under=split)
    assert np.array_equal(out.numpy(), x.T.ravel())


@pytest.mark.parametrize("seed", range(2))
def test_several_divisions_permute(gpu, seed):
    @cube(launch=True)
    def channels_last(x: Array[f32], out: Array[f32], c: int, h: int, w: int):
        if (p := ABSOLUTE_POS) < len(out):
            rest, k = divmod(p, c)
            rest, j = divmod(rest, w)
            n, i = divmod(rest, h)
            out[p] = x[((n * c + k) * h + i) * w + j]

    x, out = normal(2, 5, 6, 9), gpu.zeros(540)
    args = gpu.array(x.ravel()), out, 5, 6, 9
    launch(channels_last, cubes(540), *args, under=split, seed=seed)
    assert np.array_equal(out.numpy(), x.transpose(0, 2, 3, 1).ravel())


@cube(launch=True)
def marked(out: Array[i32], w: int):
    if ABSOLUTE_POS % w != 0:
        out[ABSOLUTE_POS] = ABSOLUTE_POS // w


SPLIT = Schedule((Factors(16, 2), Factors(4)), (0, 1), split=True, interior=False, masked=True)


@pytest.mark.parametrize("w", [-50, 1, 50, 2**32 + 50])
def test_any_divisor_gives_what_python_gives(gpu, w):
    out = gpu.full(500, 99, np.int32)
    launch(marked, forall(500), out, w, under=SPLIT, falls_back=w != 50)
    assert out.numpy().tolist() == [i // w if i % w else 99 for i in range(500)]


@pytest.mark.parametrize(
    ("size", "w", "fault"), [(500, 0, ZeroDivisionError), (499, 50, IndexError)]
)
def test_faults_stay(gpu, size, w, fault):
    with pytest.raises(fault):
        launch(marked, forall(500), gpu.zeros(size, np.int32), w, under=SPLIT, falls_back=True)
        gpu.sync()


def test_a_graph_replays_the_split_kernel(gpu):
    x, out = gpu.zeros(40 * 48), gpu.zeros(40 * 48)
    with gpu.graph() as graph:
        launch(flat_transpose, forall(40 * 48), x, out, 40, 48, under=SPLIT)
    x.copy_from(numbers := small_numbers(40 * 48))
    graph.replay()
    assert np.array_equal(out.numpy(), numbers.reshape(40, 48).T.ravel())


@pytest.mark.parametrize("w", [7, 16])
@pytest.mark.parametrize("known", [False, True])
def test_a_remainder_that_is_spelt_out_is_known_to_be_in_bounds(gpu, w, known):
    @cube(launch=True)
    def repeated(x: Array[f32], out: Array[f32]):
        n = w if known else len(x)
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS - ABSOLUTE_POS // n * n]

    x, out = normal(w), gpu.empty(500)
    launch(repeated, forall(500), gpu.array(x), out, under=lambda schedule: not schedule.split)
    assert np.array_equal(out.numpy(), np.resize(x, 500))


@pytest.mark.only("cuda", "vulkan", "wgpu")
@pytest.mark.parametrize("flat", [False, True])
def test_more_cubes_along_an_axis_than_the_device_allows(client, flat):
    @cube(launch=True)
    def number(out: Tensor[i32]):
        i, j = divmod(ABSOLUTE_POS, out.shape[1]) if flat else (ABSOLUTE_POS_Y, ABSOLUTE_POS_X)
        out[i, j] += i32(i + j)

    rows, out = 70_001, client.zeros((70_001, 3), i32)
    axes = (Factors(32), Factors(1))
    one_row = Schedule(axes, (0, 1), split=flat, interior=False, masked=True, folded=True)
    launch(number, forall(3 * rows) if flat else forall(3, rows), out, under=one_row)
    assert np.array_equal(out.numpy(), np.arange(rows)[:, None] + np.arange(3))


@pytest.mark.parametrize("masked", [False, True])
def test_an_axis_that_the_launch_skips_has_one_unit(gpu, masked):
    @cube(launch=True)
    def double(x: Tensor[i32]):
        x[ABSOLUTE_POS_Z, ABSOLUTE_POS_X] = 2 * x[ABSOLUTE_POS_Z, ABSOLUTE_POS_X]

    block = Schedule((Factors(32), Factors(1, 4), Factors(2)), (0, 1, 2), masked=masked)
    launch(double, (4, (8, 1, 2)), x := gpu.ones((2, 32), i32), under=block, falls_back=not masked)
    assert x.numpy().tolist() == [[2] * 32] * 2
