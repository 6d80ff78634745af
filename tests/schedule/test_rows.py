import math

import numpy as np
import pytest

from benchmarks.plain.kernels import dsl_matvec, matvec_reassociated, rms_norm, softmax
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    F,
    Tensor,
    cube,
    f32,
    i32,
)
from tests.rewrites import launch, refusal, small_numbers

SPREAD, STAGE = ["spread rows"], ["stage rows"]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("k", [40, 517, 1092])
@pytest.mark.parametrize("kernel, fires", [(dsl_matvec, STAGE), (matvec_reassociated, SPREAD)])
def test_matvec(gpu, kernel, fires, k):
    w, x, out = small_numbers(37, k), small_numbers(k), gpu.full(40, 99)
    launch(kernel, (1, 64), gpu.array(w), gpu.array(x), out, k, 37, fires=fires, checked=k != 517)
    assert out.numpy().tolist() == [*w @ x, 99, 99, 99]


@pytest.mark.parametrize(("dtype", "k"), [(np.float16, 77), (np.float16, 136), (np.uint8, 67)])
def test_narrow_rows_are_staged_where_threads_can_share_words(gpu, dtype, k):
    @cube(launch=True)
    def halved_and_added(x: Tensor, out: Tensor):
        state = x.dtype(1)
        for j in range(x.shape[1]):
            out[ABSOLUTE_POS, j] = state = state // 2 + x[ABSOLUTE_POS, j]

    x, out = abs(small_numbers(35, k)).astype(dtype), gpu.zeros((35, k), dtype)
    launcher, expected, state = halved_and_added.forall(35), np.empty_like(x), dtype(1)
    for j in range(k):
        expected[:, j] = state = state // 2 + x[:, j]
    launcher(gpu.array(x), out)
    assert np.array_equal(out.numpy(), expected)
    staged = "stage rows" in launcher.explain(gpu.array(x), out).fired
    assert staged == (k == 136 or not gpu.name.startswith("wgpu"))


@cube(launch=True)
def kahan(x: Tensor[F], out: Array[F]):
    total, lost = 0.0, 0.0
    for value in x[ABSOLUTE_POS]:
        term = value - lost
        following = total + term
        lost = (following - total) - term
        total = following
    out[ABSOLUTE_POS] = total


@pytest.mark.parametrize("columns", [0, 3, 64, 131, 200])
def test_staging_keeps_the_bits(gpu, columns):
    x, out = normal(130, columns) * 1000, gpu.full(130, 99)
    total, lost = np.zeros((2, 130), np.float32)
    for column in x.T:
        term = column - lost
        total, lost = total + term, (total + term - total) - term
    kahan.forall(130)(gpu.array(x), out)
    assert np.array_equal(out.numpy(), total)
    assert kahan.explain(2, 65, gpu.zeros((130, 64)), out).fired == ("stage rows",)


def test_staged_rows_can_be_chosen_by_data_and_written_out(gpu):
    @cube(launch_unchecked=True)
    def running_sums(x: Tensor[f32], which: Array[i32], out: Tensor[f32]):
        total = 0.0
        for j in range(x.shape[1]):
            total += x[which[ABSOLUTE_POS], j]
            out[ABSOLUTE_POS, j] = total

    x, which, out = normal(5, 140), np.arange(33, dtype=np.int32) % 5, gpu.zeros((33, 140))
    running_sums.forall(33, checked=False)(gpu.array(x)[::-1], gpu.array(which), out)
    assert np.array_equal(out.numpy(), np.cumsum(x[::-1][which], axis=1))


@pytest.mark.parametrize("rows, columns", [(300, 5), (70, 20), (9, 333), (3, 4096), (2, 4500)])
def test_softmax_and_rms_norm_at_run_time_sizes(gpu, rows, columns):
    x, weight, out = normal(rows, columns), normal(columns), gpu.zeros((rows, columns))
    launch(softmax, (rows, 1), gpu.array(x), out, fires=SPREAD)
    powers = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(out.numpy(), powers / powers.sum(1, keepdims=True), rtol=1e-5)
    launch(rms_norm, (rows, 1), gpu.array(x), gpu.array(weight), out, 0.5, fires=SPREAD)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_integers_spread_unasked_and_start_values_count_once(gpu, dtype):
    @cube(launch=True)
    def statistics(x: Tensor, out: Tensor[i32]):
        row = ABSOLUTE_POS
        total, least, positive, any_zero = 1000, 3, 7, False
        for value in x[row]:
            total -= value
            if value < least:
                least = value
            if value > 0:
                positive += 1
            any_zero = any_zero or value == 0
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = total, least, positive, any_zero

    padded = small_numbers(6, 1104, dtype=dtype)
    padded[0], x = 5, padded[:, :1101]
    out = gpu.zeros((6, 4), np.int32)
    launch(statistics, (2, 3), gpu.array(padded)[:, :1101], out, fires=SPREAD)
    columns = [1000 - x.sum(1), np.minimum(x.min(1), 3), 7 + (x > 0).sum(1), (x == 0).any(1)]
    assert np.array_equal(out.numpy(), np.stack(columns, 1))


@cube(launch=True)
def by_while(x: Array[i32], out: Array[i32], k: int):
    j, total = 1, 0
    while j < k:
        total += x[ABSOLUTE_POS * k + j]
        j += 1
    out[ABSOLUTE_POS] = total + j


@cube(launch=True)
def by_start_and_stop(x: Array[i32], out: Array[i32], k: int):
    total = k
    for j in range(ABSOLUTE_POS * k + 1, (ABSOLUTE_POS + 1) * k + 1):
        total += x[j - 1]
    out[ABSOLUTE_POS] = total - x[ABSOLUTE_POS * k]


@cube(launch=True)
def by_running_index(x: Array[i32], out: Array[i32], k: int):
    at, total = ABSOLUTE_POS * k + 1, 0
    for _ in range(k - 1):
        total += x[at]
        at += 1
    out[ABSOLUTE_POS] = total + at - ABSOLUTE_POS * k


@pytest.mark.parametrize("kernel", [by_while, by_start_and_stop, by_running_index])
def test_other_spellings_of_a_row_loop(gpu, kernel):
    for k in (90, 1):
        x, out = small_numbers(7, k, dtype=np.int32), gpu.zeros(7, np.int32)
        launch(kernel, (1, 7), gpu.array(x), out, k, fires=SPREAD)
        assert np.array_equal(out.numpy(), x[:, 1:].sum(1) + k)


def test_rows_chosen_by_data_are_checked_ahead(gpu):
    @cube(launch=True)
    def embed(table: Tensor[f32], tokens: Array[i32], out: Tensor[f32]):
        if ABSOLUTE_POS < len(tokens) and tokens[ABSOLUTE_POS] != -1:
            for j in range(table.shape[1]):
                out[ABSOLUTE_POS, j] = table[tokens[ABSOLUTE_POS], j]

    table, out = small_numbers(5, 200), gpu.zeros((4, 200))
    launch(embed, (1, 64), gpu.array(table), gpu.array(np.int32([4, -1, 0, 4])), out, fires=SPREAD)
    assert np.array_equal(out.numpy(), table[[4, 0, 0, 4]] * [[1], [0], [1], [1]])
    with pytest.raises(IndexError, match="index 5 "):
        embed[1, 64](gpu.array(table), gpu.array(np.int32([4, 5, 0, 4])), out)
        gpu.sync()


def test_a_sum_kept_in_memory(gpu):
    @cube(launch=True, reassociate=True)
    def add_rows(x: Array[f32], out: Array[f32], k: int):
        for j in range(k):
            out[ABSOLUTE_POS] += x[ABSOLUTE_POS * k + j]

    x, out = small_numbers(12, 700), gpu.full(12, 3)
    launch(add_rows, (1, 12), gpu.array(x), out, 700, fires=SPREAD)
    assert np.array_equal(out.numpy(), x.sum(1) + 3)


def test_a_later_loop_reads_what_an_earlier_one_stored(gpu):
    @cube(launch=True, reassociate=True)
    def normalise(x: Tensor[f32], out: Tensor[f32]):
        row, total = ABSOLUTE_POS, 0.0
        for j in range(x.shape[1]):
            out[row, j] = abs(x[row, j])
            total += out[row, j]
        for j in range(x.shape[1]):
            out[row, j] -= total

    for columns in (19, 602, 4099):  # views whose rows are aligned, and end within a piece
        padded, out = small_numbers(4, 4100), gpu.zeros((4, 4100))
        launch(normalise, (1, 4), gpu.array(padded)[:, :columns], out, fires=SPREAD)
        x = abs(padded[:, :columns])
        assert np.array_equal(out.numpy()[:, :columns], x - x.sum(1, keepdims=True))
        assert not out.numpy()[:, columns:].any()


@pytest.mark.parametrize("kernel, fires", [(dsl_matvec, STAGE), (matvec_reassociated, SPREAD)])
def test_a_row_that_faults_leaves_the_others_right(gpu, kernel, fires):
    w, x, out = small_numbers(10, 128), small_numbers(128), gpu.full(10, 99)
    with pytest.raises(IndexError, match="1275"):
        short = gpu.array(w.ravel()[:1275])
        launch(kernel, (1, 64), short, gpu.array(x), out, 128, 10, fires=fires)
        gpu.sync()
    assert out.numpy().tolist() == [*(w @ x)[:9], 99]


@cube(launch=True, reassociate=True)
def argmax(x: Tensor[f32], out: Tensor[f32]):
    top, at = -math.inf, 0
    for j in range(x.shape[1]):
        if x[ABSOLUTE_POS, j] > top:
            top, at = x[ABSOLUTE_POS, j], j
    out[ABSOLUTE_POS, 0] = at


@cube(launch=True, reassociate=True)
def decay(x: Tensor[f32], out: Tensor[f32]):
    level = 0.0
    for j in range(x.shape[1]):
        level = x[ABSOLUTE_POS, j] - level
    out[ABSOLUTE_POS, 0] = level


@cube(launch=True, reassociate=True)
def scan_in_memory(x: Tensor[f32], out: Tensor[f32]):
    for j in range(1, x.shape[1]):
        out[ABSOLUTE_POS, j] = out[ABSOLUTE_POS, j - 1] + x[ABSOLUTE_POS, j]


@cube(launch=True, reassociate=True)
def capped(x: Tensor[f32], out: Tensor[f32]):
    total = 0.0
    for j in range(x.shape[1]):
        if total < 20:
            total += x[ABSOLUTE_POS, j]
    out[ABSOLUTE_POS, 0] = total


@cube(launch=True, reassociate=True)
def scaled_by_its_output(x: Tensor[f32], out: Tensor[f32]):
    scale, total = out[ABSOLUTE_POS, 0] + 2, 0.0
    for j in range(x.shape[1]):
        total += scale * x[ABSOLUTE_POS, j]
    out[ABSOLUTE_POS, 0] = total


def _capped(row):
    total = 0
    for value in row:
        total += value * (total < 20)
    return total


@pytest.mark.parametrize(
    "kernel, column, expected",
    [
        (argmax, 0, lambda x: x.argmax(1)),
        (decay, 0, lambda x: x[:, 1::2].sum(1) - x[:, ::2].sum(1)),
        (scan_in_memory, -1, lambda x: x[:, 1:].sum(1)),
        (capped, 0, lambda x: list(map(_capped, x))),
        (scaled_by_its_output, 0, lambda x: 2 * x.sum(1)),
    ],
)
def test_loops_whose_order_matters_are_not_spread(gpu, kernel, column, expected):
    x, out = small_numbers(5, 152), gpu.zeros((5, 152))
    assert refusal(kernel, (1, 5), gpu.array(x), out, rewrite="spread rows")[1]
    kernel[1, 5](gpu.array(x), out)
    assert np.array_equal(out.numpy()[:, column], expected(x))


def test_coalesced_loops_are_left_alone_but_checked_ahead(gpu):
    @cube(launch=True, reassociate=True)
    def matmul(a: Array[f32], b: Array[f32], out: Array[f32], n: int, k: int):
        total = 0.0
        for j in range(k):
            total += a[ABSOLUTE_POS // n * k + j] * b[j * n + ABSOLUTE_POS % n]
        out[ABSOLUTE_POS] = total

    a, b, out = small_numbers(4, 40), small_numbers(40, 16), gpu.zeros((4, 16))
    launch(matmul, (1, 64), gpu.array(a), gpu.array(b), out, 16, 40, fires=["hoist checks"])
    assert np.array_equal(out.numpy(), a @ b)
    with pytest.raises(IndexError, match="639"):
        matmul[1, 64](gpu.array(a), gpu.array(b.ravel()[:639]), out, 16, 40)
        gpu.sync()


@pytest.mark.parametrize("columns", [100, 67])
def test_softmax_in_order_has_the_bits_of_the_kernel_as_written(gpu, columns):
    x, results = gpu.array(normal(133, columns)), []
    for optimize in (True, False):
        kernel, out = cube(launch=True, optimize=optimize)(softmax._function), gpu.zeros(x.shape)
        launch(kernel, (7, 19), x, out, fires=STAGE * optimize)
        results.append(out.numpy())
    assert np.array_equal(*results)
    np.testing.assert_allclose(results[0].sum(1), 1, rtol=1e-5)


@cube(launch=True)
def slice_sums(x: Array[i32], out: Array[i32], k: int, first: int):
    if (row := ABSOLUTE_POS + first) < len(out) + first:
        total = 0
        for item in x[row * k : (row + 1) * k]:
            total += item
        out[ABSOLUTE_POS] = total


@pytest.mark.parametrize("first", [0, -2])
def test_rows_that_are_slices_clamp_as_python_does(gpu, first):
    x, out = small_numbers(9 * 40 + 13, dtype=np.int32), gpu.full(12, 99, np.int32)
    launch(slice_sums, (1, 64), gpu.array(x), out, 40, first, fires=SPREAD)
    rows = range(first, first + 12)
    assert out.numpy().tolist() == [x[row * 40 : (row + 1) * 40].sum() for row in rows]


@pytest.mark.without("debug")
@pytest.mark.parametrize(("shape", "rows_axis"), [((2, 3, 5, 70), 0), ((2, 50, 3, 17), 1)])
def test_rows_are_shared_out_over_three_axes(client, shape, rows_axis):
    @cube(launch=True)
    def greatest(x: Tensor[f32], out: Tensor[f32]):
        at = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
        i, j, k = ABSOLUTE_POS_Z, at[1 - rows_axis], at[rows_axis]
        out[i, j, k] += max(x[i, j, k])

    x, out = normal(*shape), client.ones(shape[:3])
    extent = (*shape[2:0:-1][:: 1 - 2 * rows_axis], 2)
    launcher, args = greatest.forall(extent), (client.array(x), out)
    assert {"spread rows", "lanes along the row"} & set(launcher.explain(*args).fired)
    launcher(*args)
    assert np.array_equal(out.numpy(), 1 + x.max(3))


def test_rows_of_a_launch_on_two_axes(gpu):
    @cube(launch=True)
    def batched(w: Tensor[f32], x: Tensor[f32], out: Tensor[f32]):
        row, batch, total = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, 0.0
        if row < w.shape[1] and batch < w.shape[0]:
            for j in range(w.shape[2]):
                total += w[batch, row, j] * x[batch, j]
            out[batch, row] = total

    w, x, out = small_numbers(3, 37, 72), small_numbers(3, 72), gpu.zeros((3, 37))
    launch(batched, ((3, 1), (16, 4)), gpu.array(w), gpu.array(x), out, fires=STAGE)
    assert np.array_equal(out.numpy(), np.einsum("brk,bk->br", w, x))
