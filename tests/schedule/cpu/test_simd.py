"""The CPU's transforms apply where they should, and change no result."""

import random

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Comptime,
    N,
    Tensor,
    atomic_add,
    atomic_max,
    cube,
    f32,
    i32,
)
from cubepy.analysis.uniformity import varying_values
from cubepy.codegen.cpu.prefetch import bytes_ahead
from cubepy.compiler.driver import optimized
from cubepy.transforms.narrow import narrow_integers
from tests import schedules
from tests.lowered import lowered, named

pytestmark = pytest.mark.only("cpu")


def numbers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def forcing(wanted, sized=False):
    """One such schedule, for launches of any size unless it is `sized`."""

    def pick(scheduler, sizes):
        families = scheduler.cpu_families(sizes if sized else {}, ())
        return schedules.on_cpu(random.Random(0), wanted, families)

    return schedules.forcing(pick)


def report(client, kernel, count, dim, *args):
    args = [client.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    return str(kernel.explain(count, dim, *args))


@cube(launch=True)
def flat_grid(x: Array[i32], bias: Array[i32], out: Array[i32], width: int, shift: int):
    if (i := ABSOLUTE_POS) < len(out):
        row, column = divmod(i + shift, width)
        left, right = x[max(i - 1, 0)], x[i + 1 if i < len(x) - 1 else 0]
        out[i] = bias[column] + 7 * left - right + x[abs(row) % 64] + bias[(i + shift) % 256 // 300]


@pytest.mark.parametrize("width", [1, 3, 16, 50, 333])
def test_remainders_and_clamps_hold_at_their_edges(client, width):
    x, bias, i = numbers(1001), numbers(width), np.arange(1001)
    for shift in (0, 5, -70, 2**40, -(2**62)):
        flat_grid.launch(client, 17, 60, x, bias, out := np.zeros_like(x), width, shift)
        row, column = divmod(i + shift, width)
        near = 7 * x[np.maximum(i - 1, 0)] - np.roll(x, -1)
        np.testing.assert_array_equal(out, bias[column] + near + x[abs(row) % 64] + bias[0])


@cube(launch=True)
def stride_over_grid(x: Array[i32], out: Array[i32], first: int):
    for i in range(first + ABSOLUTE_POS, len(x), cubepy.CUBE_COUNT * cubepy.CUBE_DIM):
        out[i] += x[i]


def test_a_cube_that_strides_over_the_grid_counts_its_trips_once(client):
    for n, first in [(1, 0), (640, 0), (1000, 0), (3001, 37), (100, 500)]:
        x, out = numbers(n), np.zeros(n, np.int32)
        stride_over_grid.launch(client, 5, 64, x, out, first)
        np.testing.assert_array_equal(out, x * (np.arange(n) >= first))
    arguments = [client.array(x), client.array(out), 0]
    _, request = stride_over_grid._dispatcher.request(stride_over_grid[5, 64], arguments)
    function = optimized(request)
    as_written, usual = (op for op in function.walk() if op.name == "loop")
    differing = varying_values(function)
    assert as_written.args[0] in differing and usual.args[0] not in differing


@cube(launch=True)
def window(x: Array[i32], out: Array[i32], scale: int, offset: int, taps: int):
    total = 0
    for k in range(taps):
        total += x[ABSOLUTE_POS * scale + offset - k]
    out[ABSOLUTE_POS] = total


@pytest.mark.parametrize(
    ("scale", "offset", "taps"),
    [
        (1, 2, 4),
        (1, 137, 1),
        (-1, 62, 1),
        (4, 0, 1),
        (2**62, 0, 1),
        (2**32, 0, 2),
        (1, 2**63 - 9, 1),
    ],
)
def test_checks_made_ahead_miss_no_fault(client, scale, offset, taps):
    x, out = numbers(200), np.zeros(64, np.int32)
    with pytest.raises(IndexError, match="`x`"):
        window.launch(client, 1, 64, x, out, scale, offset, taps)
    window.launch(client, 1, 64, x, out, -3, 199, 11)
    assert out.tolist() == [sum(x[199 - 3 * i - k] for k in range(11)) for i in range(64)]
    window.launch(client, 1, 64, x, out, scale, offset, 0)
    assert not out.any()


@cube(launch=True)
def running(x: Tensor[N], out: Tensor[N], first: int):
    if (row := ABSOLUTE_POS) < x.shape[0] and row % 11 != 4:
        total = N(0)
        for j in range(first, x.shape[1]):
            total += x[row, j]
            out[row, j] += total


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@forcing(lambda x: x.unroll == 8)
def test_rows_in_blocks_keep_their_order(client, dtype):
    for columns, first in [(5, 0), (17, 1), (77, 3), (9, 12)]:
        x = (numbers(53, columns) / 7).astype(dtype)
        out, expected = np.ones_like(x), np.ones_like(x)
        running.launch(client, 2, 32, x, out, first)
        on = np.arange(53) % 11 != 4
        expected[on, first:] += x[on, first:].cumsum(1, dtype)
        np.testing.assert_array_equal(out, expected)
    assert "8 neighbouring items of `x`" in report(client, running, 2, 32, x, out, 0)


@cube(launch=True, reassociate=True)
def centre(x: Tensor[f32], out: Tensor[f32], sums: Array[f32], columns: int):
    if (row := ABSOLUTE_POS) < x.shape[0]:
        least, large = 50.0, 0
        for j in range(columns):
            least = min(least, x[row, j])
            sums[row] += x[row, j]
            if x[row, j] > 30:
                large += 1
        for j in range(columns):
            out[row, j] = x[row, j] - least + large


@forcing(lambda x: x.spread)
def test_few_rows_and_many_give_the_same(client):
    for rows, columns in [(1, 1000), (3, 0), (256, 17), (257, 33), (1100, 95), (16 * 1024 + 5, 2)]:
        x, sums = numbers(rows, columns + 1, dtype=np.float32), np.ones(rows, np.float32)
        out, used = np.zeros_like(x), x[:, :-1]
        centre.launch(client, -(-rows // 8), 8, x, out, sums, columns)
        shift = (used > 30).sum(1) - used.min(1, initial=50)
        np.testing.assert_array_equal(out[:, :-1], used + shift[:, None])
        np.testing.assert_array_equal(sums, 1 + used.sum(1))
        assert not out[:, -1].any()
    assert "threads share the trips" in report(client, centre, 1, 8, x, out, sums, 2)
    with pytest.raises(IndexError, match="axis 1 of `x`"):
        centre.launch(client, 1, 8, x, out, sums, 4)


@cube(launch=True)
def row_dots(x: Tensor[i32], weights: Array[i32], out: Array[i32], rows: int):
    if (row := ABSOLUTE_POS) < rows:
        total, top = 3, 0
        for j in range(x.shape[1]):
            total += x[row, j] * weights[j]
            top = max(top, x[row, j] - j)
        out[row] = total + top


@forcing(lambda x: x.spread and x.units == 4)
def test_long_rows_run_four_at_once_whatever_their_number(client):
    for rows, units, columns in [(257, 257, 32), (1030, 1088, 47), (300, 5000, 64), (9, 4100, 33)]:
        x, weights = numbers(rows, columns), numbers(columns)
        out = np.zeros(rows + 1, np.int32)
        row_dots.launch(client, units, 1, x, weights, out, rows)
        assert out.tolist() == [*(x @ weights + 3 + (x - np.arange(columns)).max(1)), 0]
    assert "4 units side by side" in report(client, row_dots, 5, 64, x, weights, out, 9)


def test_a_fault_in_one_long_row_spares_the_others(client):
    x, weights, out = numbers(2999, 40), numbers(40), client.zeros(3000, np.int32)
    with pytest.raises(IndexError, match="2999"):
        row_dots.launch(client, 3000, 1, client.array(x), client.array(weights), out, 3000)
        client.sync()
    assert out.numpy().tolist() == [*(x @ weights + 3 + (x - np.arange(40)).max(1)), 0]


@cube(launch=True)
def pixels(x: Tensor[i32], gains: Array[i32], flat: Array[i32], width: int, by_y: Comptime[bool]):
    row, channel = (ABSOLUTE_POS_X, ABSOLUTE_POS_Y)[:: 1 if by_y else -1]
    above = x[row - 1, channel] if row > 0 else 0
    flat[row * width + channel] = x[row, channel] * gains[channel] - above + row


@pytest.mark.parametrize(("width", "by_y"), [(3, False), (3, True), (4, False), (21, False)])
@schedules.forcing(schedules.the_models_best)
def test_launches_that_are_narrow_or_ragged_along_their_rows(client, width, by_y):
    rows, gains = 1403, numbers(width)
    launcher = pixels.forall((rows, width) if by_y else (width, rows), client=client)
    for spare in (0, 1):
        x, flat = numbers(rows, width + spare), np.zeros((rows, width), np.int32)
        launcher(x, gains, flat, width, by_y)
        above = np.pad(x, ((1, 0), (0, 0)))[:-1, :width]
        np.testing.assert_array_equal(flat, x[:, :width] * gains - above + np.c_[:rows])
    with pytest.raises(IndexError, match="`gains`"):
        launcher(x, gains[:-1], flat, width, by_y)


@cube(launch=True)
def carry_along(x: Tensor[i32], out: Tensor[i32]):
    for j in range(x.shape[1]):
        out[ABSOLUTE_POS, j] = x[ABSOLUTE_POS, j] + 1


@cube(launch=True)
def recurrence(x: Tensor[i32]):
    for j in range(1, x.shape[1]):
        x[ABSOLUTE_POS, j] += x[ABSOLUTE_POS, j - 1]


@forcing(lambda x: x.unroll == 8)
def test_a_row_sees_what_it_has_just_written(client):
    x = numbers(32, 50)
    expected = x.cumsum(1)
    recurrence.launch(client, 1, 32, x)
    np.testing.assert_array_equal(x, expected)
    both = client.array(x)
    carry_along.launch(client, 1, 32, both[:, :-1], both[:, 1:])
    np.testing.assert_array_equal(both.numpy(), x[:, :1] + np.arange(50))


@cube(launch=True)
def short_rows(x: Array[f32], out: Array[f32], k: Comptime[int]):
    for j in range(k):
        out[ABSOLUTE_POS * k + j] = x[ABSOLUTE_POS * k + j] * j


@pytest.mark.parametrize("k", [3, 5, 8, 19])
def test_rows_shorter_than_a_plane(client, k):
    x = numbers(40, k, dtype=np.float32)
    short_rows.launch(client, 1, 40, x, out := np.zeros_like(x), k)
    np.testing.assert_array_equal(out, x * np.arange(k))


@cube(launch_unchecked=True)
def rows_chosen_by_a_loop(x: Tensor[i32], out: Array[i32], passes: int):
    row, total = ABSOLUTE_POS, 0
    for n in range(passes):
        for j in range(x.shape[1]):
            total += x[row, j] * (n + 1)
    chosen = total % x.shape[0]
    for n in range(passes):
        for j in range(x.shape[1]):
            total += x[chosen, j] + n
    out[row] = total


@forcing(lambda x: x.staging.depth, sized=True)
def test_packing_leaves_alone_what_needs_the_result_of_a_loop(client):
    x, out = numbers(37, 21), np.zeros(37, np.int32)
    launcher = rows_chosen_by_a_loop.forall(37, client=client, checked=False)
    launcher(x, out, 3)
    first = 6 * x.sum(1)
    np.testing.assert_array_equal(out, first + 3 * x[first % 37].sum(1) + 3 * 21)
    assert "yes pack operands" in str(launcher.explain(x, out, 3))


@cube(launch=True)
def swap_axes(x: Tensor[N], out: Tensor[N]):
    i, j, k = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    out[i, k, j] += x[j, i, k]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@schedules.forcing(schedules.the_models_best)
def test_transpositions_run_each_unit_once(client, dtype):
    for shape in [(70, 3, 130), (2, 2, 2), (16, 5, 64)]:
        x = numbers(*shape, dtype=dtype)
        out = np.ones_like(x.transpose(1, 2, 0), order="C")
        swap_axes.forall((shape[1], shape[0], shape[2]), client=client)(x, out)
        np.testing.assert_array_equal(out, x.transpose(1, 2, 0) + 1)
    x, out = np.zeros((256, 5, 256), dtype), np.zeros((5, 256, 256), dtype)
    assert "neighbouring items" in report(client, swap_axes, (5, 64, 32), (1, 4, 8), x, out)


@cube(launch=True)
def totals(x: Array[i32], sums: Array[i32], top: Array[f32], seen: Array[i32]):
    if (i := ABSOLUTE_POS) < len(x) and x[i] % 3:
        atomic_add(sums, cubepy.CUBE_POS // 7 % len(sums), x[i])
        atomic_max(top, 0, -f32(x[i]))
        seen[i] = atomic_add(seen, len(x), 1)


@cube(launch=True)
def scatter_add(places: Array[i32], terms: Array[N], sums: Array[N], least: Array[N]):
    atomic_add(sums, places[ABSOLUTE_POS], terms[ABSOLUTE_POS])
    cubepy.atomic_min(least, places[ABSOLUTE_POS], terms[ABSOLUTE_POS])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
def test_a_thread_owes_each_item_its_own_total(client, dtype):
    terms = numbers(150_001, dtype=dtype)
    for bins in (7, 20_000):
        places = np.random.default_rng(bins).integers(0, bins, terms.size, np.int32)
        found = np.full((2, bins), 50, dtype)
        sums, least = found.copy()
        np.add.at(sums, places, terms)
        np.minimum.at(least, places, terms)
        scatter_add.forall(terms.size, client=client)(places, terms, *found)
        np.testing.assert_array_equal(found, [sums, least])


@cube(launch=True)
def too_many_rows(x: Tensor[i32], out: Array[i32], rows: int):
    if (row := ABSOLUTE_POS) <= rows:
        for j in range(x.shape[1]):
            out[j] = x[row, j]


def test_a_guard_one_too_wide_is_still_caught(client):
    x, out = numbers(21, 40), np.zeros(40, np.int32)
    for rows in (-(2**63), -1, 0):
        too_many_rows.launch(client, 1, 64, x, out, rows)
        np.testing.assert_array_equal(out, x[0] * (rows == 0))
    for rows in (21, 2**63 - 1):
        with pytest.raises(IndexError, match="21"):
            too_many_rows.launch(client, 1, 22, x, out, rows)


@cube(launch=True)
def locked_count(lock: Array[i32], count: Array[i32]):
    while cubepy.atomic_cas(lock, 0, 0, 1) != 0:
        pass
    cubepy.atomic_store(count, 0, cubepy.atomic_load(count, 0) + ABSOLUTE_POS)
    cubepy.atomic_store(lock, 0, 0)


@pytest.mark.timeout(60, method="thread")
def test_units_can_share_a_lock(client):
    lock, count = np.zeros(1, np.int32), np.zeros(1, np.int32)
    locked_count.launch(client, 3, 50, lock, count)
    assert count[0] == sum(range(150))


def test_combined_atomics_lose_no_term(client):
    x = numbers(200_001)
    sums, top, seen = np.ones(5, np.int32), np.float32([-1e9]), np.zeros(x.size + 1, np.int32)
    totals.launch(client, 3126, 64, x, sums, top, seen)
    on = x % 3 != 0
    np.testing.assert_array_equal(sums - 1, np.bincount(np.arange(x.size) // 448 % 5, x * on))
    assert top[0] == -x[on].min()
    np.testing.assert_array_equal(np.sort(seen[:-1][on]), np.arange(on.sum()))
    text = report(client, totals, 3126, 64, x, sums, top, seen)
    assert "one update for each thread" in text and "the old value is used" in text


@pytest.mark.parametrize(
    ("rows", "streams"), [("i - 1, i, i + 1", 1), ("2 * i, 2 * i + 1, 2 * i + 2", 2)]
)
def test_of_a_stencils_taps_only_the_foremost_prefetch(client, rows, streams):
    taps = [f"t[{row}, n + {column}]" for row in rows.split(", ") for column in (0, 1)]
    function = narrow_integers(lowered(f"x[i] = {' + '.join(taps)}", checked=False))
    ahead = bytes_ahead(function)
    assert ahead[named(function, "load")[-1]] and sum(map(bool, ahead.values())) == streams + 1
