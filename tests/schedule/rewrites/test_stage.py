"""A loop's operands pass through shared memory, and no bit changes."""

import numpy as np
import pytest

from benchmarks.plain.kernels import (
    column_sums,
    softmax,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Comptime,
    F,
    Tensor,
    cube,
    f32,
    i32,
)
from cubepy.ir.schedules import TRIPS, Factors, Panel, Schedule, Staging
from tests.rewrites import (
    forall,
    launch,
    normal,
    small_numbers,
    spread,
    staged,
    traffic,
)
from tests.schedule.kernels import product


def test_a_cube_of_a_product_loads_each_item_of_its_panels_once(interpreter):
    a, b, out = small_numbers(32, 20), small_numbers(20, 64), interpreter.empty((32, 64))
    staging = Staging((Panel(0, 0b01, 0, 4), Panel(0, 0b10, TRIPS, 1)), depth=8, buffers=2)
    tiled = Schedule((Factors(8, 4), Factors(4, 4)), (0, 1), staging=staging)
    with traffic() as counts:
        launch(
            product, forall(64, 32), interpreter.array(a), interpreter.array(b), out, under=tiled
        )
        assert np.array_equal(out.numpy(), a @ b)
    assert (counts["load a"], counts["load b"]) == (a.size * 64 // 32, b.size * 32 // 16)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
@pytest.mark.parametrize(("m", "n", "k"), [(37, 53, 29), (64, 32, 48)])
def test_products_in_any_layout(gpu, dtype, m, n, k):
    a, b = small_numbers(k, m, dtype=dtype), small_numbers(k, n, dtype=dtype)
    args = gpu.array(a).T, gpu.array(b)[::-1], (out := gpu.empty((m, n), dtype))
    launch(product, forall(n, m), *args, under=staged, checked=m == 37)
    assert np.array_equal(out.numpy(), a.T @ b[::-1])


@pytest.mark.parametrize("level", range(3))
def test_loads_operands_or_whole_terms_are_staged(gpu, level):
    @cube(launch=True)
    def distances(x: Tensor[f32], y: Tensor[f32], out: Tensor[f32]):
        i, j, total = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, 0.0
        for k in range(x.shape[1]):
            total += abs(min(x[i, k], 0.5) - y[j, k])
        out[i, j] = total

    x, y, out = normal(21, 35), normal(10, 35), gpu.empty((21, 10))
    args = gpu.array(x), gpu.array(y), out
    launch(distances, forall(21, 10), *args, under=lambda s: staged(s) and s.staging.level == level)
    assert np.array_equal(out.numpy(), np.cumsum(abs(x.clip(max=0.5)[:, None] - y), 2)[..., -1])


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 16), (np.float32, 18), (np.int16, 20)])
def test_the_items_that_one_trip_loads_are_shared_out_too(gpu, dtype, depth):
    @cube(launch=True)
    def best_match(queries: Tensor, keys: Tensor, out: Tensor[f32], depth: Comptime[int]):
        i, head, best = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, -1e9
        for j in range(keys.shape[1]):
            score = 0.0
            for d in range(depth):
                score += f32(queries[i, d]) * f32(keys[head, j, d])
            best = max(best, score)
        out[head, i] = best

    queries, keys = small_numbers(45, depth, dtype=dtype), small_numbers(3, 21, depth, dtype=dtype)
    args = gpu.array(queries), gpu.array(keys), (out := gpu.empty((3, 45))), depth
    schedule = launch(best_match, forall(45, 3), *args, under=lambda s: s.staging.runs)
    assert [panel.run for panel in schedule.staging.panels] == [depth]
    assert np.array_equal(out.numpy(), (keys @ queries.T.astype("f4")).max(1))


@pytest.mark.parametrize(("dtype", "shape"), [(np.float32, (3, 37, 45)), (np.int8, (1, 64, 48))])
def test_a_load_that_crosses_the_stores_is_turned_round(gpu, dtype, shape):
    @cube(launch=True)
    def turn(x: Tensor, bias: Array, out: Tensor):
        i, j, n = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
        if i > 0:
            out[n, j, i] = x[n, i, j] + bias[j]

    x, bias = small_numbers(*shape, dtype=dtype), small_numbers(shape[2], dtype=dtype)
    args = gpu.array(x), gpu.array(bias), (out := gpu.zeros(x.mT.shape, dtype))
    launch(turn, forall(*shape[1:], shape[0]), *args, under=lambda s: s.exchanges)
    assert np.array_equal(out.numpy(), (x + bias).mT * (np.arange(shape[1]) > 0))


def test_a_column_in_order_keeps_its_bits(gpu):
    x, out = np.random.default_rng(0).standard_normal((300, 40), np.float32), gpu.empty(40)
    launch(column_sums, (5, 8), gpu.array(x), out, under=staged)
    assert np.array_equal(out.numpy(), np.cumsum(x, 0)[-1])


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.bool_, np.float64])
def test_items_of_any_width_reach_their_unit_through_chosen_rows(gpu, dtype):
    @cube(launch_unchecked=True)
    def last_changes(x: Tensor, rows: Array[i32], shifts: Array[i32], out: Array[i32]):
        j = ABSOLUTE_POS
        if 0 < j < len(out):
            shift, found = shifts[0], -1
            for i in range(len(rows)):
                if x[rows[i], j] != x[shift, j]:
                    found = i
            out[j] = found

    x, rows = small_numbers(9, 35).clip(0, 1).astype(dtype), abs(small_numbers(261, dtype="i4"))
    args = gpu.array(x), gpu.array(rows), gpu.full(1, 2, i32), (out := gpu.full(35, 99, i32))
    launch(last_changes, (1, 64), *args, under=staged, checked=False)
    changes = [[-1, *np.flatnonzero(x[rows, j] != x[2, j])][-1] for j in range(1, 35)]
    assert out.numpy().tolist() == [99, *changes]


def test_a_trip_reads_what_the_one_before_wrote(gpu):
    @cube(launch=True)
    def running_sums(x: Tensor[f32], out: Tensor[f32]):
        for i in range(1, x.shape[0]):
            out[i, ABSOLUTE_POS] = out[i - 1, ABSOLUTE_POS] + x[i, ABSOLUTE_POS]

    x = small_numbers(290, 6)
    launch(running_sums, (1, 6), gpu.array(x), out := gpu.array(x), under=staged)
    assert np.array_equal(out.numpy(), np.cumsum(x, 0))


@pytest.mark.parametrize(
    "by_rows, reassociate", [(False, False), (False, True), (True, False), (True, True)]
)
def test_all_threads_know_a_count_that_a_branch_chose(gpu, by_rows, reassociate):
    @cube(launch_unchecked=True, reassociate=reassociate)
    def sums(x: Tensor[f32], out: Array[f32], marks: Array[f32], n: int, parts: int):
        j, total = ABSOLUTE_POS, 0.0
        if j >= len(out):
            return
        if parts > 1:
            n //= parts
            marks[j] = 1.0
        for i in range(n):
            total += x[j, i] if by_rows else x[i, j]
        out[j] = total

    x, out = small_numbers(300, 11), gpu.empty(11)
    args = gpu.array(x.T.copy() if by_rows else x), out, gpu.empty(11), 580, 2
    launch(sums, (1, 16), *args, under=spread if reassociate else staged, checked=False)
    assert np.array_equal(out.numpy(), x[:290].sum(0))


def test_loaders_know_what_a_branch_worked_out_beside_a_loop_without_tiles(gpu):
    @cube(launch_unchecked=True)
    def shifted_sums(x: Tensor[f32], out: Array[f32], n: int, shift: int):
        j, first, total = ABSOLUTE_POS, 0, 0.0
        if shift > 0:
            for i in range(n):
                if total < 1:
                    total += abs(x[i, j])
            first = shift * j
        for i in range(n):
            total += x[first + i, j]
        out[j] = total

    x, out = small_numbers(300, 5), gpu.empty(5)
    launch(shifted_sums, (1, 5), gpu.array(x), out, 290, 2, under=staged, checked=False)
    sums = [abs(c[c != 0][0]) + c[2 * j : 2 * j + 290].sum() for j, c in enumerate(x.T)]
    assert out.numpy().tolist() == sums


@pytest.mark.parametrize(("dtype", "k"), [(np.float16, 77), (np.float16, 136), (np.uint8, 67)])
def test_narrow_rows_are_read_and_written(gpu, dtype, k):
    @cube(launch=True)
    def halved_and_added(x: Tensor, out: Tensor):
        state = x.dtype(1)
        for j in range(x.shape[1]):
            out[ABSOLUTE_POS, j] = state = state // 2 + x[ABSOLUTE_POS, j]

    x, out = abs(small_numbers(35, k)).astype(dtype), gpu.zeros((35, k), dtype)
    expected, state = np.empty_like(x), dtype(1)
    for j in range(k):
        expected[:, j] = state = state // 2 + x[:, j]
    launch(halved_and_added, forall(35), gpu.array(x), out, under=staged)
    assert np.array_equal(out.numpy(), expected)


@cube(launch=True)
def kahan(x: Tensor[F], out: Array[F]):
    total, lost = 0.0, 0.0
    for value in x[ABSOLUTE_POS]:
        term = value - lost
        following = total + term
        lost = (following - total) - term
        total = following
    out[ABSOLUTE_POS] = total


@pytest.mark.parametrize("columns", [64, 131])
def test_staging_keeps_the_bits(gpu, columns):
    x, out = normal(130, columns) * 1000, gpu.full(130, 99)
    total, lost = np.zeros((2, 130), np.float32)
    for column in x.T:
        term = column - lost
        total, lost = total + term, (total + term - total) - term
    launch(kahan, forall(130), gpu.array(x), out, under=staged)
    assert np.array_equal(out.numpy(), total)


def test_staged_rows_can_be_chosen_by_data_and_written_out(gpu):
    @cube(launch_unchecked=True)
    def running_sums(x: Tensor[f32], which: Array[i32], out: Tensor[f32]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[which[ABSOLUTE_POS], j]
            out[ABSOLUTE_POS, j] = total

    def with_stores(schedule):
        return any(panel.stores for panel in schedule.staging.panels)

    x, which, out = normal(5, 140), np.arange(33, dtype=np.int32) % 5, gpu.zeros((33, 140))
    launch(
        running_sums,
        forall(33),
        gpu.array(x)[::-1],
        gpu.array(which),
        out,
        under=with_stores,
        checked=False,
    )
    assert np.array_equal(out.numpy(), np.cumsum(x[::-1][which], axis=1))


@pytest.mark.parametrize("columns", [100])
def test_softmax_in_order_has_the_bits_of_the_kernel_as_written(gpu, columns):
    x, out, expected = gpu.array(normal(133, columns)), *(gpu.zeros((133, columns)) for _ in "ab")
    launch(cube(launch=True)(softmax._function), (7, 19), x, out, under=staged)
    cube(launch=True, optimize=False)(softmax._function)[7, 19](x, expected)
    assert np.array_equal(out.numpy(), expected.numpy())
    np.testing.assert_allclose(out.numpy().sum(1), 1, rtol=1e-5)


def test_rows_of_a_launch_on_two_axes(gpu):
    @cube(launch=True)
    def batched(w: Tensor[f32], x: Tensor[f32], out: Tensor[f32]):
        row, batch, total = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, 0.0
        if row < w.shape[1] and batch < w.shape[0]:
            for j in range(w.shape[2]):
                total += w[batch, row, j] * x[batch, j]
            out[batch, row] = total

    w, x, out = small_numbers(3, 37, 72), small_numbers(3, 72), gpu.zeros((3, 37))
    launch(batched, ((3, 1), (16, 4)), gpu.array(w), gpu.array(x), out, under=staged)
    assert np.array_equal(out.numpy(), np.einsum("brk,bk->br", w, x))


@pytest.mark.parametrize("seed", range(2))
def test_units_leave_a_staged_loop_at_different_trips(gpu, seed):
    @cube(launch=True)
    def first_large(x: Tensor[f32], lengths: Array[i32], out: Array[i32]):
        found = -1
        for j in range(lengths[ABSOLUTE_POS]):
            if x[ABSOLUTE_POS, j] > 2:
                found = j
                break
        out[ABSOLUTE_POS] = found

    x, lengths, out = normal(45, 70), np.arange(45, dtype=np.int32) * 7 % 71, gpu.empty(45, i32)
    launch(first_large, forall(45), gpu.array(x), gpu.array(lengths), out, under=staged, seed=seed)
    expected = [[*np.flatnonzero(row[:n] > 2), -1][0] for row, n in zip(x, lengths, strict=True)]
    assert out.numpy().tolist() == expected
