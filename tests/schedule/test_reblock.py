import dataclasses

import numpy as np
import pytest

import cubepy
from benchmarks.plain.kernels import (
    atomic_sum,
    bias_add,
    dsl_matvec,
    matvec_reassociated,
    stencil,
    transpose,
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
    N,
    Tensor,
    atomic_add,
    atomic_max,
    cube,
    f32,
    i32,
    i64,
    sync_cube,
)
from cubepy.codegen.targets import spirv_target
from cubepy.compiler.driver import compile_kernel
from probes.elementwise import dsl_mul
from tests.rewrites import cubes, launch, refusal, small_numbers

REBLOCK, COMBINE = ["re-block"], ["re-block", "combine atomics"]


@cube(launch_unchecked=True)
def twice(x: Array[N], out: Array[N]):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + x[ABSOLUTE_POS]


@pytest.mark.parametrize("checked", [True, False])
def test_the_guard_and_the_extent_both_bound_the_tail(gpu, checked):
    x = small_numbers(1030)
    for count, n in ((17, 1027), (8, 1027)):
        out = gpu.full(1030, 99)
        args = gpu.array(x), gpu.array(x), out, n
        launch(dsl_mul, (count, 63), *args, fires=REBLOCK, checked=checked)
        done = min(count * 63, n)
        assert out.numpy().tolist() == [*(x * x)[:done], *[99] * (1030 - done)]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("start", [0, 1])
def test_every_width_on_aligned_and_misaligned_views(gpu, dtype, start):
    x = np.abs(small_numbers(2200)).astype(dtype)
    out, expected = gpu.zeros(2200, dtype), np.zeros_like(x)
    twice.forall(2151, checked=False)(gpu.array(x)[start:], out[start:])
    expected[start : start + 2151] = 2 * x[start : start + 2151]
    assert np.array_equal(out.numpy(), expected)


def test_aligned_accesses_become_wide():
    text = dsl_mul.compile("ptx", {"n": 4096}, rewrite=True).text
    assert text.count("ld.global.nc.v4") == 2
    assert text.count("st.global.v4") == 1
    ranks = {"x.ndim": 2, "out.ndim": 2}
    text = transpose.compile("ptx", ranks, cube_dim=(16, 16), rewrite=True).text
    assert text.count("ld.global.nc.v4") == text.count("st.global.v4") == 4


def test_a_unit_sees_its_own_store_through_another_argument(gpu):
    @cube(launch=True)
    def relay(a: Array[f32], b: Array[f32]):
        i = ABSOLUTE_POS
        first = b[i]
        a[i] = first + 1
        a[i] = b[i] * 2 + first

    x = small_numbers(640)
    both = gpu.array(x)
    launch(relay, (10, 64), both, both, fires=REBLOCK)
    assert np.array_equal(both.numpy(), (x + 1) * 2 + x)


def test_a_fault_stops_only_its_own_unit(gpu):
    @cube(launch=True)
    def shift(x: Array[f32], out: Array[f32]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS - 1]

    if gpu.name.startswith("debug"):
        pytest.skip("the interpreter stops at the first fault")
    x, out = small_numbers(640), gpu.full(640, 99)
    with pytest.raises(IndexError, match="-1"):
        launch(shift, (10, 64), gpu.array(x), out, fires=REBLOCK)
        gpu.sync()
    assert out.numpy().tolist() == [99, *x[:-1]]


def test_an_index_that_wraps_is_still_checked(gpu):
    @cube(launch=True)
    def strided(x: Array[f32], out: Array[f32], step: int):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS * step]

    step = pow(511, -1, 2**64) * 2 % 2**64  # the indexes of units 0 and 511 are 0 and 2
    step -= (step >> 63) << 64
    with pytest.raises(IndexError):
        launch(strided, (8, 64), gpu.zeros(8), gpu.zeros(512), step, fires=REBLOCK)
        gpu.sync()


def test_positions_are_the_users(gpu):
    @cube(launch=True)
    def positions(out: Array[i64]):
        out[ABSOLUTE_POS] = UNIT_POS + 100 * CUBE_POS + 100_000 * CUBE_COUNT

    out = gpu.zeros(30 * 35, np.int64)
    launch(positions, ((10, 3), (5, 7)), out, fires=REBLOCK)
    y, x = np.indices((21, 50))
    expected = x % 5 + y % 7 * 5 + 100 * (x // 5 + y // 7 * 10) + 3_000_000
    assert np.array_equal(out.numpy(), expected.ravel())


@pytest.mark.parametrize("width", [12, 6, 7])
def test_flat_broadcasts(gpu, width):
    @cube(launch=True)
    def outer_sum(a: Array[f32], b: Array[f32], out: Array[f32], width: Comptime[int]):
        if (i := ABSOLUTE_POS) < len(out):
            out[i] = a[i // width] + b[i % width]

    a, b, out = small_numbers(99), small_numbers(width), gpu.zeros(99 * width)
    launch(outer_sum, cubes(99 * width), gpu.array(a), gpu.array(b), out, width, fires=REBLOCK)
    assert np.array_equal(out.numpy(), (a[:, None] + b).ravel())


def test_patterns_data_and_short_loops_inside_a_block(gpu):
    @cube(launch=True)
    def smooth(x: Array[f32], out: Array[f32]):
        i, total = ABSOLUTE_POS, 0.0
        if i >= len(x):
            return
        for d in range(-2, 3):
            if 0 <= i + d < len(x):
                total += x[i + d]
        if i % 3 == 0 or total > 0:
            out[i] = total

    x, out = small_numbers(1500), gpu.full(1500, 99)
    launch(smooth, cubes(1500), gpu.array(x), out, fires=REBLOCK)
    total = np.convolve(x, np.ones(5), "same")
    assert np.array_equal(
        out.numpy(), np.where((np.arange(1500) % 3 == 0) | (total > 0), total, 99)
    )


@pytest.mark.parametrize(
    "rows, columns", [(68, 300), (19, 263), (1100, 4), (140, 33), (210, 20), (3, 1400)]
)
def test_two_axes(gpu, rows, columns):
    x, bias = small_numbers(rows, columns), small_numbers(columns)
    out = gpu.zeros((rows, columns))
    bias_add.forall((columns, rows))(gpu.array(x), gpu.array(bias), out)
    assert np.array_equal(out.numpy(), x + bias)

    expected = x + bias
    sums = x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    expected[1:-1, 1:-1] = np.float32(0.2) * sums
    if columns > 64:
        launch(stencil, ((-(-columns // 16), 5), (16, 16)), gpu.array(x), out, fires=REBLOCK)
    else:
        stencil.forall((columns, rows))(gpu.array(x), out)
    assert np.array_equal(out.numpy(), expected)

    out = gpu.zeros((columns, rows))
    transpose.forall((columns, rows), checked=False)(gpu.array(x), out)
    assert np.array_equal(out.numpy(), x.T)


def test_cubes_fit_a_narrow_launch(gpu):
    x, out = gpu.zeros((2048, 4)), gpu.zeros((2048, 4))
    _, request = bias_add._dispatcher.request(bias_add.forall((4, 2048)), [x, x[0], out])
    assert compile_kernel(request).program.plan.grid.covers == (4, 256, 1)
    x, out = gpu.zeros((128, 32)), gpu.zeros((128, 32))
    assert "too short" in refusal(stencil, ((1, 16), (32, 8)), x, out, rewrite="re-block")[0]


def test_clamped_and_wrapped_neighbours(gpu):
    @cube(launch=True)
    def edges(x: Tensor[f32], out: Tensor[f32]):
        i, j, (rows, columns) = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, x.shape
        clamped = x[max(i - 1, 0), min(max(j + 2, 0), columns - 1)]
        out[i, j] = clamped + 2 * x[(i + 1) % rows, (j - 1) % columns] + x[i, j - 1 if j > 0 else 0]

    x, out = small_numbers(20, 388), gpu.zeros((20, 388))
    edges.forall((388, 20))(gpu.array(x), out)
    padded = np.pad(x, 2, "edge")
    expected = padded[1:-3, 4:] + 2 * np.roll(x, (-1, 1), (0, 1)) + padded[2:-2, 1:-3]
    assert np.array_equal(out.numpy(), expected)


def test_three_axes_with_the_contiguous_one_last(gpu):
    @cube(launch=True)
    def negate(x: Tensor[F], out: Tensor[F]):
        i, j, k = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
        out[i, j, k] = -x[i, j, k]

    x, out = small_numbers(6, 3, 40), gpu.zeros((6, 3, 40))
    launch(negate, ((3, 3, 5), (2, 1, 8)), gpu.array(x), out, fires=REBLOCK)
    assert np.array_equal(out.numpy(), -x)


@pytest.mark.parametrize("n", [1, 8192 + 77])
def test_a_sum_by_atomics(gpu, n):
    x, out = small_numbers(n), gpu.full(1, 5)
    launch(atomic_sum, cubes(n), gpu.array(x), out, fires=COMBINE)
    assert out.numpy()[0] == x.sum() + 5


def test_atomics_in_branches_and_loops_combine(gpu):
    @cube(launch=True)
    def census(x: Array[i32], out: Array[i32], units: int):
        for i in range(ABSOLUTE_POS, len(x), units):
            atomic_max(out, 1, x[i])
            if x[i] > 0:
                atomic_add(out, 0, 1)

    x, out = small_numbers(1000, dtype=np.int32), gpu.zeros(2, np.int32)
    launch(census, (5, 64), gpu.array(x), out, 320, fires=COMBINE)
    assert out.numpy().tolist() == [(x > 0).sum(), x.max()]


def test_an_atomic_that_no_unit_reaches_touches_nothing(gpu):
    @cube(launch=True)
    def count_large(x: Array[i32], out: Array[i32], at: int):
        if x[ABSOLUTE_POS] > 100:
            atomic_add(out, at, 1)

    out = gpu.zeros(1, np.int32)
    launch(count_large, (2, 64), gpu.zeros(128, np.int32), out, 1 << 20, fires=COMBINE)
    assert out.numpy()[0] == 0


def test_refusals_name_their_line(gpu):
    @cube(launch=True)
    def tickets(counter: Array[i32], out: Array[i32]):
        out[ABSOLUTE_POS] = atomic_add(counter, 0, 1)

    @cube(launch=True)
    def waits(out: Array[i32]):
        out[ABSOLUTE_POS] = 1
        sync_cube()

    counter, out = gpu.zeros(1, np.int32), gpu.zeros(640, np.int32)
    reason, line = refusal(tickets, (10, 64), counter, out, rewrite="combine atomics")
    assert "in progress" in reason
    assert "atomic_add(counter" in line
    launch(tickets, (10, 64), counter, out, fires=REBLOCK)
    assert sorted(out.numpy()) == list(range(640))
    assert refusal(waits, (10, 64), out, rewrite="re-block")[1] == "sync_cube()"
    assert "sync_cube()" in str(waits.explain(10, 64, out))


@pytest.mark.parametrize("kernel", [dsl_mul, dsl_matvec, matvec_reassociated])
def test_rewrites_need_no_more_of_a_device_than_the_kernel_does(kernel):
    client, x = cubepy.client("cpu"), cubepy.client("cpu").zeros(4)
    args = [x, x, client.zeros(4), *[4096] * (1 if kernel is dsl_mul else 2)]
    _, request = kernel._dispatcher.request(kernel.configure(64, 64, checked=False), args)
    modest = spirv_target([], max_units=256, shared_bytes=16384)
    plan = compile_kernel(dataclasses.replace(request, target=modest)).program.plan
    assert plan.shared_bytes <= 16384
