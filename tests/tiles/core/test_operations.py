"""Each tile operation against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import cubepy as cp
from cubepy import Comptime, F, N, Tensor, f32, i32, i64, tile

RNG = np.random.default_rng(3)
TYPES = [
    np.int8,
    np.uint16,
    np.int32,
    np.int64,
    np.float16,
    ml_dtypes.bfloat16,
    np.float32,
    np.float64,
]


def small(shape, dtype=np.float32):
    return RNG.integers(0, 5, shape).astype(dtype)


@tile.kernel
def add(z: tile.Partition[N], x: Tensor[N], y: Tensor[N]):
    z.store(tile.load_like(x, z) + tile.load_like(y, z))


@pytest.mark.parametrize(
    ("shape", "cut", "dtype"),
    [
        *(
            ((1003,), (n,), t)
            for n, t in zip([2, 7, 64, 1024, 100, 1, 512, 33], TYPES, strict=True)
        ),
        ((37, 50), (8, 12), np.float32),
        ((3, 4, 5, 6), (2, 1, 3, 4), np.int32),
        ((0, 5), (4, 4), np.float32),
    ],
)
def test_ragged_edges_are_padded_and_clipped(client, shape, cut, dtype):
    x, y = small(shape, dtype), small(shape, dtype)
    around = client.full([n + 2 for n in shape], 9, dtype)
    inside = (slice(1, -1),) * len(shape)
    add(around[inside].partition(cut), client.array(x), client.array(y.T.copy()).T)
    right = np.full(around.shape, 9, dtype)
    right[inside] = x + y
    np.testing.assert_array_equal(around.numpy(), right)


def apply(client, function, *arrays, result):
    """Runs a function of whole tiles in one instance."""

    @tile.kernel
    def kernel(x: Tensor, y: Tensor, out: Tensor, shapes: Comptime[tuple]):
        operands = [tile.load(t, (0,) * t.ndim, shape) for t, shape in zip((x, y), shapes)]  # noqa: B905
        tile.store(out, (0,) * out.ndim, compiled(*operands))

    compiled = cp.cube(function)
    out = np.full(np.shape(result) or 1, 77, np.asarray(result).dtype)
    shapes = tuple(array.shape for array in arrays)
    kernel.configure(1, client=client)(arrays[0], arrays[-1], out, shapes)
    return out.reshape(np.shape(result))


def check(client, function, right, *arrays, rtol=0):
    found = apply(client, function, *arrays, result=right)
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(right, float), rtol)


def test_operators_and_maths_broadcast(client):
    def function(x, y):
        ramp = tile.arange(5, f32)[:, None]
        return tile.where(x > y, cp.exp(-x) * ramp, abs(y - 2) ** 2 // 3) + (x == 1).astype(f32)

    x, y = small((5, 1)), small((3, 1, 6))
    right = np.where(
        x > y, np.exp(-x) * np.arange(5, dtype="f4")[:, None], abs(y - 2) ** 2 // 3
    ) + (x == 1)
    check(client, function, right, x, y, rtol=1e-6)


SHAPINGS = {
    "T": (lambda x: x.T, lambda x: x.T, (33, 64)),
    "permute": (lambda x: tile.permute(x, (1, 2, 0)), lambda x: x.transpose(1, 2, 0), (3, 8, 5)),
    "reshape": (lambda x: x.T.reshape(4, -1), lambda x: x.T.reshape(4, -1), (16, 8)),
    "odd reshape": (lambda x: x.reshape((10, 3)), lambda x: x.reshape(10, 3), (5, 6)),
    "broadcast": (
        lambda x: tile.broadcast_to(x, (4, 8)).reshape(32),
        lambda x: np.tile(x, 4),
        (8,),
    ),
    "extract": (lambda x: tile.extract(x, (2, 1), (2, 5)), lambda x: x[4:6, 5:], (6, 10)),
    "slices": (lambda x: x[1:, ::-2] + x[2, 3], lambda x: x[1:, ::-2] + x[2, 3], (6, 10)),
    "concatenate": (
        lambda x: tile.concatenate((x, tile.full((3, 2), 7.0), x * 2), axis=1),
        lambda x: np.concatenate([x, np.full((3, 2), 7, "f4"), x * 2], 1),
        (3, 5),
    ),
    "own transpose": (lambda x: x - x.T, lambda x: x - x.T, (32, 32)),
}


@pytest.mark.parametrize("name", SHAPINGS)
def test_changes_of_shape(client, name):
    function, numpys, shape = SHAPINGS[name]
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    check(client, function, numpys(x), x)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((1000,), 0, np.float32),
        ((6, 70), 0, np.int8),
        ((33, 20), 1, np.float16),
        ((3, 5, 7), None, np.int64),
    ],
)
def test_reductions_and_cumsum(client, shape, axis, dtype):
    def reductions(x):
        odd = tile.prod(1 + (x == 4) * (tile.arange(shape[-1]) < 4), axis)
        extremes = tile.max(x, axis) * 10 + x.min(axis)
        return tile.sum(x, axis) + odd + extremes

    def places(x):
        return tile.argmax(x, axis, keepdims=True) * 1000 + tile.argmin(x, axis, keepdims=True)

    x = small(shape, dtype)
    x.flat[0] = 0
    odd = np.prod(1 + (x == 4) * (np.arange(shape[-1]) < 4), axis)
    right = x.sum(axis) + odd + (x.max(axis) * 10 + x.min(axis))
    check(client, reductions, np.float64(right), x, rtol=2e-3 * (dtype == np.float16))
    right = x.argmax(axis, keepdims=True) * 1000 + x.argmin(axis, keepdims=True)
    check(client, places, right, x)
    check(client, lambda x: tile.cumsum(x, axis), np.cumsum(x, axis), x)


def test_nan_wins_as_in_numpy(client):
    x = small((4, 9))
    x[1, 5] = x[1, 7] = np.nan
    check(client, lambda x: x.max(1) + x.argmin(1), np.float32(x.max(1) + x.argmin(1)), x)
    check(client, lambda x: x.argmax(1), x.argmax(1), x)


def test_a_function_need_not_combine_its_identity_with_itself(client):
    @cp.cube
    def welford(mean, squares, n, later_mean, later_squares, m):
        step = later_mean - mean
        return mean + step * m / (n + m), squares + later_squares + step**2 * n * m / (n + m), n + m

    @cp.cube
    def running_softmax(top, total, later_top, later_total):
        peak = max(top, later_top)
        return peak, total * cp.exp(top - peak) + later_total * cp.exp(later_top - peak)

    def function(x):
        _, squares, n = tile.reduce((x, 0.0, 1.0), 0, welford, (0, 0, 0))
        top, total = tile.scan((x, 1.0), 0, running_softmax, (-math.inf, 0))
        return top + cp.log(total) + squares / n

    x = small(5)
    check(client, function, np.logaddexp.accumulate(x) + x.var(), x, rtol=1e-5)


def test_a_commutative_function_is_reduced_in_any_order(client):
    def extremes(x):
        return tile.reduce(x, 1, cp.fmax, -math.inf) - tile.reduce(x, 1, cp.fmin, math.inf)

    x = RNG.permutation(760).reshape(19, 40).astype(np.float32)
    x[RNG.random(x.shape) < 0.5] = np.nan
    check(client, extremes, np.nanmax(x, 1) - np.nanmin(x, 1), x)


@pytest.mark.parametrize("axis", [0, 1])
def test_reduce_and_scan_keep_the_order_of_a_function_that_needs_it(client, axis):
    @cp.cube
    def compose(a, b, c, d):
        return a * c, b * c + d

    def recurrence(a, b):
        last = tile.reduce((a, b), axis, compose, (1, 0), keepdims=True)[1]
        return tile.scan((a, b), axis, compose, (1, 0))[1] * 3 + last

    a, b = small((19, 40), np.int32), small((19, 40), np.int32)
    steps, state = [], 0
    for factor, term in zip(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0), strict=True):
        steps.append(state := state * factor + term)
    check(client, recurrence, np.stack(steps, axis) * 3 + np.expand_dims(state, axis), a, b)


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((32, 16), (16, 64), np.float32),
        ((5, 7), (7, 3), np.int32),
        ((2, 4, 6), (6,), np.float16),
        ((9,), (3, 9, 2), np.float64),
    ],
)
def test_matrix_products(client, left, right, dtype):
    a, b = small(left, dtype), small(right, dtype)
    check(client, lambda a, b: a @ b, a @ b, a, b)


@pytest.mark.without("cpu")
def test_tiles_larger_than_shared_memory_go_in_rounds(client, pytestconfig):
    if client.name.startswith("wgpu") and not pytestconfig.getoption("--large"):
        pytest.skip("lavapipe takes half a minute to compile it: run with --large")
    a, b = small((64, 100)), small((100, 64))
    check(client, lambda a, b: a @ b, a @ b, a, b)
    a = RNG.standard_normal((128, 128), np.float32)
    check(client, lambda a: a.T, a.T, a)
    a = small((3, 33), np.int8)
    check(client, lambda a: (a > 3) @ (a.T > 3), (a > 3) @ (a.T > 3), a)


def test_a_matmul_in_a_loop(client):
    @tile.kernel
    def matmul(c: tile.Partition[f32], a: Tensor[F], b: Tensor[F]):
        rows, columns = c.shape
        acc = tile.zeros(c.shape, f32)
        for k in range(tile.num_tiles(a, 1, 16)):
            left = tile.load(a, (tile.index(0), k), (rows, 16))
            acc = tile.mma(left, tile.load(b, (k, tile.index(1)), (16, columns)), acc)
        c.store(acc - tile.max(acc, 1, keepdims=True) * 0 + 1)

    a, b = small((70, 45), np.float16), small((45, 50), np.float16)
    c = client.zeros((70, 50))
    matmul(c.partition((32, 32)), client.array(a), client.array(b))
    np.testing.assert_array_equal(c.numpy(), a.astype("f8") @ b + 1)


def test_a_softmax_over_rows_longer_than_a_tile(client):
    @tile.kernel
    def softmax(x: Tensor[f32], out: Tensor[f32]):
        row, parts = tile.index(0), tile.num_tiles(x, 1, 32)
        top, total = tile.full((4, 1), -math.inf), tile.zeros((4, 1))
        for part in range(parts):
            v = tile.load(x, (row, part), (4, 32), padding=-1e30)
            higher = max(top, v.max(1, keepdims=True))
            total = total * cp.exp(top - higher) + cp.exp(v - higher).sum(1, keepdims=True)
            top = higher
        for part in range(parts):
            tile.store(out, (row, part), cp.exp(tile.load(x, (row, part), (4, 32)) - top) / total)

    x = RNG.standard_normal((10, 100), np.float32)
    out = np.zeros_like(x)
    softmax.configure(3, client=client)(x, out)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)


def test_gather_scatter_and_atomic_add(client):
    @tile.kernel
    def kernel(
        picks: Tensor[i32],
        table: Tensor[f32],
        out: Tensor[f32],
        counts: Tensor[i32],
        tickets: Tensor[i32],
    ):
        at = tile.load(picks, tile.index(0), 6, padding=-1)
        here = tile.index(0) * 6 + tile.arange(6)
        rows = tile.gather(table, (at[:, None], tile.arange(3)), padding=-1)
        tile.scatter(out, (here[:, None], 2 - tile.arange(3)), rows)
        tile.atomic_add(counts, at, 1, mask=at != 2)
        tile.store(tickets, tile.index(0), cp.atomic_add(counts, 2, 1))

    picks, table = np.int32(RNG.integers(-1, 6, 20)), small((5, 3))
    out, counts, tickets = np.zeros((20, 3), "f4"), np.zeros(5, "i4"), np.zeros(4, "i4")
    kernel.configure(4, client=client)(picks, table, out, counts, tickets)
    inside = (picks >= 0) & (picks < 5)
    np.testing.assert_array_equal(out, np.where(inside[:, None], table[picks % 5, ::-1], -1))
    right = np.bincount(picks[inside], minlength=5)
    right[2] = 4
    assert (counts.tolist(), sorted(tickets)) == (right.tolist(), [0, 1, 2, 3])


def test_instances_that_share_a_cube_take_their_own_branches(client):
    @tile.kernel
    def kernel(x: Tensor[i64], visits: Tensor[i32]):
        where = tile.index(0), tile.index(1)
        visits[where] += tile.count(0) * 100 + tile.count(1)
        v = tile.load(x, where, (4, 4))
        if tile.index(0) % 3 == 1:
            return
        while tile.sum(v) < 100:
            v = v.T * 2 + 1
        tile.store(x, where, v)

    x, visits = small((20, 8), np.int64), np.zeros((5, 2), np.int32)
    right = x.copy()
    for i, j in np.ndindex(5, 2):
        block = right[4 * i : 4 * i + 4, 4 * j : 4 * j + 4]
        while i % 3 != 1 and block.sum() < 100:
            block[...] = block.T * 2 + 1
    kernel.configure((5, 2), client=client)(x, visits)
    np.testing.assert_array_equal(x, right)
    assert (visits == 502).all()


def test_an_instance_sees_its_own_stores(client):
    @tile.kernel
    def kernel(x: Tensor[f32]):
        tile.store(x, 0, tile.arange(1024, f32))
        tile.store(x, 1, tile.gather(x, 1023 - tile.arange(1024)) + x[700])

    x = np.zeros(2048, np.float32)
    kernel.configure(1, client=client)(x)
    np.testing.assert_array_equal(x[1024:], 1723 - np.arange(1024))


def test_print_shows_a_tile_once(client, capsys):
    @tile.kernel
    def kernel():
        print(tile.arange(6).reshape(2, 3), tile.arange(100, f32))

    kernel.configure(1, client=client)()
    client.sync()
    assert (
        capsys.readouterr().out
        == "[[0, 1, 2],\n [3, 4, 5]] [0.0, 1.0, 2.0, ..., 97.0, 98.0, 99.0]\n"
    )


@pytest.mark.only("cpu")
def test_a_partition_may_not_overlap_a_numpy_array(client):
    x = np.zeros(7, np.float32)
    with pytest.raises(cp.LaunchError, match="overlaps argument 2"):
        add(cp.from_dlpack(x).partition(2), x[::-1], x.copy())
