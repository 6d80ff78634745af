"""`t[i] += v` loses no update, and stays a load and a store where the item is one unit's own."""

import operator

import ml_dtypes
import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    CUBE_POS,
    UNIT_POS,
    Array,
    CompileError,
    Comptime,
    Tensor,
    Vector,
    cube,
    f16,
    f32,
    f64,
    i32,
    i64,
    plane_sum,
    struct,
    sync_cube,
    tile,
    u8,
    vector,
)
from tests.tools import python, run

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")
RANDOM = np.random.default_rng(15)
UNITS = 1000


def is_atomic(launcher, *args):
    return "contended update" in launcher.explain(*args).fired


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("checked", [True, False])
def test_a_total_loses_nothing(client, optimize, checked):
    @cube(launch_unchecked=True, optimize=optimize)
    def kernel(x: Array[i32], out: Array[i32]):
        out[0] += x[ABSOLUTE_POS]

    x, out = np.arange(UNITS, dtype=np.int32), np.array([5], np.int32)
    launcher = kernel.forall(UNITS, client=client, checked=checked)
    launcher(x, out)
    assert out[0] == 5 + x.sum()
    assert "so it is an atomic" in str(launcher.explain(x, out))


@cube(launch=True)
def scatter(index: Array[i32], x: Array, out: Tensor, symbols: Comptime[str]):
    i = ABSOLUTE_POS
    if "+" in symbols:
        out[0, index[i]] += x[i]
        out[1, index[i]] -= x[i]
    if "&" in symbols:
        out[2, index[i]] &= x[i]
        out[3, index[i]] |= x[i]
        out[4, index[i]] ^= x[i]


@pytest.mark.parametrize(
    "dtype", "int8 uint8 int16 int32 uint32 int64 bool float16 bfloat16 float32 float64".split()
)
def test_every_operator_on_every_type(client, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    is_float = dtype.kind not in "iub"
    index = RANDOM.integers(0, 7, 300).astype(np.int32)
    x = RANDOM.integers(0, 4 if is_float else 2 if dtype.kind == "b" else 128, 300).astype(dtype)
    out = RANDOM.integers(0, 2 if dtype.kind == "b" else 100, (5, 7)).astype(dtype)
    symbols = "+" if is_float else "&" if dtype.kind == "b" else "+&"
    expected = out.copy()
    functions = [np.add, np.subtract, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
    for row, function in enumerate(functions):
        if "++&&&"[row] in symbols:
            function.at(expected[row], index, x)
    scatter.forall(300, client=client)(index, x, out, symbols)
    assert np.array_equal(out, expected)


@struct
class Cell:
    mass: f32
    push: Vector[f32, 3]
    visits: i32
    flags: u8
    total: i64
    mean: f64


def test_rows_vectors_and_fields(client):
    @cube(launch=True)
    def kernel(rows: Tensor[f32], vectors: Array[Vector[f32, 3]], cells: Array[Cell]):
        i, k = ABSOLUTE_POS, ABSOLUTE_POS % 2
        v = vector(1.0, 2.0, f32(i))
        rows[k] += v
        rows[2:] -= 1
        row = rows[k]
        row[0] += 1
        vectors[k] += v
        vectors[2].y += 1
        vectors[2][i % 3] -= 2
        vectors[3][1:] += (1, 3)
        cells[k].mass += 0.5
        cells[k].push -= v
        cell = cells[k]
        cell.visits += 1
        cell.visits += 2
        cell.total -= 3 << 30
        cell.mean += 0.25
        cell.flags |= u8(1 << i % 8)

    rows, vectors = np.zeros((4, 3), np.float32), np.zeros((4, 3), np.float32)
    cells = np.zeros(2, Cell.dtype)
    kernel.forall(120, client=client)(rows, vectors, cells)
    sums = np.array([[60, 120, sum(range(k, 120, 2))] for k in (0, 1)])
    assert np.array_equal(rows, [*(sums + [60, 0, 0]), [-120] * 3, [-120] * 3])
    assert np.array_equal(vectors, [*sums, [-80, 40, -80], [0, 120, 360]])
    assert np.array_equal(cells["push"], -sums) and cells["mass"].tolist() == [30, 30]
    assert cells["visits"].tolist() == [180, 180] and cells["flags"].tolist() == [0x55, 0xAA]
    assert cells["total"].tolist() == [-180 << 30] * 2 and cells["mean"].tolist() == [15, 15]


@struct
class Pair:
    re: f32
    im: f32

    def __add__(self, other):
        return Pair(self.re + other.re, self.im + other.im)

    def __isub__(self, other):
        self.re -= other.re
        return self

    def __or__(self, other):
        return Pair(max(self.re, other.re), self.im)


@struct
class Grid:
    items: Array[i32]
    pitch: int

    def __getitem__(self, at):
        return self.items[at[0] * self.pitch + at[1]]

    def __setitem__(self, at, value):
        self.items[at[0] * self.pitch + at[1]] = value


def test_the_operators_of_structs(client):
    @cube(launch=True)
    def kernel(pairs: Array[Pair], grid: Grid):
        pairs[0] += Pair(1.0, 2.0)
        pairs[1] -= Pair(1.0, 2.0)
        grid[1, ABSOLUTE_POS % 2] += 3

    @cube(launch=True)
    def greatest(pairs: Array[Pair], step: Comptime[int]):
        pairs[ABSOLUTE_POS * step] |= Pair(7.0, 0.0)

    pairs, items = np.zeros(2, Pair.dtype), np.zeros(4, np.int32)
    kernel.forall(100, client=client)(pairs, Grid(items, 2))
    assert pairs.tolist() == [(100, 200), (-100, 0)] and items.tolist() == [0, 0, 150, 150]
    greatest.forall(2, client=client)(pairs, 1)
    assert pairs.tolist() == [(100, 200), (7, 0)]
    with pytest.raises(CompileError, match="no atomic does what the struct's operator does"):
        greatest.forall(2, client=client)(pairs, 0)


def test_each_launch_gets_the_form_that_its_numbers_need(client):
    @cube(launch=True)
    def kernel(out: Array[i32], pitch: int):
        out[ABSOLUTE_POS_Y * pitch + ABSOLUTE_POS_X] += 1

    for width, pitch in [(40, 40), (40, 3), (40, 50), (41, 40), (40, 0), (40, np.int16(40))]:
        launcher, out = kernel.forall((width, 20), client=client), np.zeros(1000, np.int32)
        launcher(out, pitch)
        y, x = np.indices((20, width))
        assert np.array_equal(out, np.bincount((y * pitch + x).ravel(), minlength=1000))
        assert is_atomic(launcher, out, pitch) == (width > pitch)


def test_one_unit_and_then_many(client):
    @cube(launch=True)
    def kernel(out: Array[i32]):
        out[0] += 1

    out = client.zeros(1, i32)
    for count in (1, 500, 1, 300):
        kernel[count, 1](out)
        kernel.forall(count)(out)
        assert (
            is_atomic(kernel[count, 1], out) == is_atomic(kernel.forall(count), out) == (count > 1)
        )
    assert out.numpy()[0] == 2 * 802


def test_tensors_that_overlap_themselves_or_each_other(client):
    @cube(launch=True)
    def one(t: Tensor[i32]):
        t[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] += 1

    @cube(launch=True)
    def two(a: Tensor[i32], b: Tensor[i32]):
        a[ABSOLUTE_POS] += 1
        b[ABSOLUTE_POS] += 10

    for strides, overlaps in [((50, 2), False), ((1, 30), False), ((0, 2), True), ((3, 2), True)]:
        items = np.zeros(1000, np.int32)
        t = np.lib.stride_tricks.as_strided(items, (20, 20), [4 * step for step in strides])
        one.forall((20, 20), client=client)(t)
        places = np.tensordot(strides, np.indices((20, 20)), 1).ravel()
        if client.name.startswith(("cpu", "debug")) or not overlaps:  # others get a packed copy
            assert np.array_equal(items, np.bincount(places, minlength=1000))
            assert is_atomic(one.forall((20, 20), client=client), t) == overlaps
    for first, second, collide in [
        (np.s_[:200], np.s_[200:], False),
        (np.s_[::2], np.s_[1::2], False),
        (np.s_[:200], np.s_[:200], False),
        (np.s_[:200], np.s_[4:204], True),
    ]:
        items, expected = client.zeros(400, i32), np.zeros(400)
        two.forall(200)(items[first], items[second])
        expected[first] += 1
        expected[second] += 10
        assert np.array_equal(items.numpy(), expected)
        assert is_atomic(two.forall(200), items[first], items[second]) == collide


@pytest.mark.parametrize("optimize", [True, False])
def test_a_private_update_compiles_as_the_assignment_does(client, optimize):
    def kernel_of(augmented):
        @cube(launch=True, optimize=optimize)
        def kernel(a: Tensor[f32], b: Tensor[f32], c: Array[f32]):
            i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
            for k in range(a.shape[1]):
                if augmented:
                    c[i * b.shape[1] + j] += a[i, k] * b[k, j]
                else:
                    c[i * b.shape[1] + j] = c[i * b.shape[1] + j] + a[i, k] * b[k, j]

        return kernel.forall((9, 7), client=client)

    a, b, c = (RANDOM.standard_normal(shape, np.float32) for shape in [(7, 11), (11, 9), 63])
    results = [c.copy(), c.copy()]
    for augmented, result in enumerate(results):
        kernel_of(augmented)(a, b, result)
    assert results[0].tobytes() == results[1].tobytes()
    assert np.allclose(results[1], c + (a @ b).ravel(), atol=1e-5)
    assert "so it is a plain load and store" in str(kernel_of(True).explain(a, b, c))


@pytest.mark.parametrize(("item", "term"), [(f16, f32), (f32, f64), (f32, f32)])
def test_an_atomic_update_rounds_once_and_keeps_subnormals(client, item, term):
    if client.name.startswith(("vulkan", "wgpu")) and item is term:
        pytest.skip("the device may take subnormals for zero")

    @cube(launch=True)
    def kernel(index: Array[i32], x: Array[term], out: Array[item]):
        out[index[ABSOLUTE_POS]] -= x[ABSOLUTE_POS]

    index = RANDOM.permutation(500).astype(np.int32)
    scale = 1 if item is not term else 2.0 ** RANDOM.integers(-149, -90, (2, 500))
    x, out = RANDOM.standard_normal((2, 500)) * scale
    x, out = x.astype(term.dtype), out.astype(item.dtype)
    x[:20] = 0
    expected = out.copy()
    expected[index] = out[index] - x
    kernel.forall(500, client=client)(index, x, out)
    assert out.tobytes() == expected.tobytes()


def test_a_unit_sees_its_own_atomic_updates(client):
    @cube(launch=True)
    def kernel(index: Array[i32], out: Array[f32], seen: Array[f32]):
        at = index[ABSOLUTE_POS]
        out[at] = 1.0
        out[at] += at
        seen[at] = out[at]
        out[at] *= 2

    index, zeros = RANDOM.permutation(128).astype(np.int32), np.zeros(128, np.float32)
    _, out, seen = run(client, kernel, index, zeros, zeros, count=2, dim=64)
    assert np.array_equal(seen, np.arange(1, 129)) and np.array_equal(out, 2 * seen)


def test_units_that_barriers_keep_apart_keep_their_order(client):
    @cube(launch=True)
    def kernel(x: Array[f32], out: Array[f32]):
        for turn in range(16):
            if UNIT_POS == turn:
                out[CUBE_POS] += x[ABSOLUTE_POS]
            sync_cube()

    x, zeros = RANDOM.standard_normal(48, np.float32), np.zeros(3, np.float32)
    _, out = run(client, kernel, x, zeros, count=3, dim=16)
    assert np.array_equal(out, x.reshape(3, 16).cumsum(axis=1)[:, -1])
    assert not is_atomic(kernel.configure(3, 16, client=client), x, zeros)


def test_the_instances_of_a_tile_kernel(client):
    @tile.kernel
    def kernel(x: Array[i32], sums: Array[i32]):
        part = tile.load(x, tile.index(0), 16).sum()
        sums[0] += part
        sums[1 + tile.index(0)] += part

    x, sums = np.arange(640, dtype=np.int32), np.zeros(41, np.int32)
    kernel.configure(1, client=client)(x, sums.copy())
    kernel.configure(40, client=client)(x, sums)
    assert sums.tolist() == [x.sum(), *x.reshape(40, 16).sum(axis=1)]


EXPORTED = """
from typing import TypeVar
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, Array, Tensor, cube, i32
T = TypeVar("T")

@cube(launch=True)
def outer(out: Array[T], x: Array[T], length: i32, pitch: i32):
    for j in range(length):
        out[ABSOLUTE_POS_X * pitch + j] += x[ABSOLUTE_POS_X] * x[j]

@cube(launch=True)
def both(a: Tensor[i32], b: Array[i32]):
    a[ABSOLUTE_POS] += 1
    b[ABSOLUTE_POS] += 1
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    (root / "source.py").write_text(EXPORTED)
    types = [f"--spec=T={name}" for name in ("f32", "f16", "i32")] + ["-Da.ndim=1"]
    done = python("-m", "cubepy", "export", root / "source.py", "-o", root / "aot", *types)
    assert done.returncode == 0, done.stderr
    return cubepy.load(root / "aot")


@pytest.mark.without("debug")
@pytest.mark.filterwarnings("ignore:.*ends loops")
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_an_export_tests_its_premises_itself(client, exported, dtype):
    assert "atomic_cas" not in str(exported.outer.manifests)
    x = (np.arange(128) % 3).astype(dtype)
    for rows, pitch in [(1, 4), (1, 1), (3, 4)]:
        out, expected = np.zeros(512, dtype), np.zeros(512, dtype)
        exported.outer.configure((2, rows), 64, client=client)(out, x, 4, pitch)
        np.add.at(expected, np.arange(128)[:, None] * pitch + range(4), rows * np.outer(x, x[:4]))
        assert np.array_equal(out, expected)


@pytest.mark.only("cpu")
def test_an_export_refuses_the_overlaps_that_it_assumes_away(client, exported):
    launcher, x = exported.both.configure(1, 64, client=client), np.zeros(256, np.int32)
    launcher(x[:128:2], x[128:192])
    assert x.sum() == 128
    for a, named in [
        (x[1:65], "`a` and `b`"),
        (np.lib.stride_tricks.as_strided(x[99:], [64], [0]), "`a` with"),
    ]:
        with pytest.raises(ValueError, match=named):
            launcher(a, x[:64])
    assert x.sum() == 128


def test_an_export_of_a_private_update_has_no_atomic():
    @cube(launch=True)
    def kernel(a: Tensor[f32], b: Array[f32], n: int):
        a[ABSOLUTE_POS] += 1.0
        for j in range(n):
            b[ABSOLUTE_POS * n + j] += 1.0

    assert "OpAtomicFAdd" not in kernel.compile("spirv", {"a.ndim": 1}).text
    assert "atom.global.add" not in kernel.compile("ptx", {"a.ndim": 1}).text


@cube(launch=True)
def one_item(x: Array[i32], top: Array[i32], how: Comptime):
    top[0] = how(top[0], x[ABSOLUTE_POS])


@pytest.mark.parametrize(
    ("how", "atomic"),
    [
        (max, "max"),
        (min, "min"),
        (operator.add, "add"),
        (cube(lambda old, new: new if new > old else old), "max"),
        (cube(lambda old, new: old if old < new else new), "min"),
        (cube(lambda old, new: new), "store"),
    ],
)
def test_a_store_by_every_unit_to_one_item_is_refused(client, how, atomic):
    x, top = np.arange(3, 11, dtype=np.int32), np.array([1], np.int32)
    for several in (one_item.forall(8, client=client), one_item.configure(2, 1, client=client)):
        one_item.forall(1, client=client)(x, top, how)
        one_item.configure(1, 1, client=client)(x, top, how)
        with pytest.raises(CompileError, match=rf"(?s)top\[0\] = how.*atomic_{atomic}\(top"):
            several(x, top, how)


def test_such_a_store_is_refused_in_a_loop_that_all_units_share(client):
    @cube(launch=True)
    def kernel(x: Tensor[i32], tops: Array[i32]):
        for j in range(len(tops)):
            tops[j] = max(tops[j], x[ABSOLUTE_POS, j])

    with pytest.raises(CompileError, match="atomic_max"):
        run(client, kernel, np.ones((2, 3), np.int32), np.zeros(3, np.int32), dim=2)


def test_stores_that_are_guarded_or_agree_stay_legal(client):
    @cube(launch=True)
    def kernel(x: Array[i32], out: Array[i32]):
        if x[ABSOLUTE_POS] == 2:
            out[0] = ABSOLUTE_POS
        out[1] = len(x)
        out[2] = x[CUBE_POS + 1]
        out[3] = plane_sum(x[UNIT_POS])

    _, out = run(client, kernel, np.arange(4, dtype=np.int32), np.zeros(4, np.int32), dim=4)
    assert out.tolist() == [2, 4, 1, 6]


def test_the_rewrites_for_a_gpu_take_the_atomics(gpu):
    @cube(launch=True)
    def kernel(x: Array[i32], total: Array[f32], counts: Array[i32]):
        total[0] += x[ABSOLUTE_POS] * 0.5
        counts[x[ABSOLUTE_POS]] += 1

    x = RANDOM.integers(0, 9, 5000).astype(np.int32)
    total, counts = np.zeros(1, np.float32), np.zeros(9, np.int32)
    kernel.forall(len(x), client=gpu)(x, total, counts)
    assert total[0] == x.sum() / 2 and np.array_equal(counts, np.bincount(x))
