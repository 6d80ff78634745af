import json

import numpy as np
import pytest

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    F,
    Tensor,
    Vector,
    cube,
    f32,
    i32,
    tile,
)
from tests.tools import ROOT, python

da = pytest.importorskip("dask.array")
map_blocks = cubepy.dask.map_blocks
GRID = np.random.default_rng(0).integers(0, 100, (23, 17)).astype(np.float32)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUBEPY_DEVICE", "cpu")


@cube(launch=True)
def axpy(a: float, x: Array[F], y: Array[F], out: Array[F]):
    out[ABSOLUTE_POS] = a * x[ABSOLUTE_POS] + y[ABSOLUTE_POS]


@cube(launch=True)
def laplace(x: Tensor[F], out: Tensor[F]):
    r, c = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if 0 < r < x.shape[0] - 1 and 0 < c < x.shape[1] - 1:
        out[r, c] = x[r - 1, c] + x[r + 1, c] + x[r, c - 1] + x[r, c + 1] - 4 * x[r, c]


def inner_laplacian(x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def test_blocks_that_are_cut_differently(client):
    x, y = da.from_array(GRID, (10, 17)), da.from_array(GRID.T.copy(), (9, 23)).T
    result = map_blocks(axpy, 2.0, x, y=y, device=client.name)
    assert (result.shape, result.dtype) == (GRID.shape, np.float32)
    assert np.array_equal(result.compute(), 3 * GRID)


@pytest.mark.parametrize(
    "boundary, padding",
    [("periodic", {"mode": "wrap"}), ("nearest", {"mode": "edge"}), (7, {"constant_values": 7})],
)
def test_a_stencil_sees_its_neighbours(boundary, padding):
    result = map_blocks(laplace, da.from_array(GRID, (8, 16)), depth=1, boundary=boundary)
    assert np.array_equal(result.compute(), inner_laplacian(np.pad(GRID, 1, **padding)))


def test_with_no_boundary_a_stencil_gives_what_one_launch_would():
    result = map_blocks(laplace, da.from_array(GRID, (2, 16)), depth=3)  # deeper than a block
    assert np.array_equal(result.compute(), np.pad(inner_laplacian(GRID), 1))


@cube(launch=True)
def places(x: Tensor[F], rows: Tensor[i32], columns: Tensor[f32], at: Vector[int, 2]):
    rows[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = at[0] + ABSOLUTE_POS_Y
    columns[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = at[1] + ABSOLUTE_POS_X


@pytest.mark.parametrize(
    "overlap", [{}, {"depth": {0: (2, 0), 1: 3}}, {"depth": 2, "boundary": "reflect"}]
)
def test_several_results_and_the_blocks_origin(overlap):
    x = da.from_array(GRID, (7, 8))
    rows, columns = map_blocks(places, x, out=("rows", "columns"), origin="at", **overlap)
    assert (rows.dtype, columns.dtype) == (np.int32, np.float32)
    assert np.array_equal(da.compute(rows, columns), np.indices(GRID.shape))


@cube(launch=True)
def matvec(w: Tensor[F], x: Array[F], out: Array[F]):
    for i in range(len(x)):
        out[ABSOLUTE_POS] += w[ABSOLUTE_POS, i] * x[i]


def test_a_result_of_another_shape_and_arguments_that_go_whole():
    for x in (GRID[0], cubepy.client("debug").array(GRID[0]), da.from_array(GRID[0], 5)):
        result = map_blocks(matvec, da.from_array(GRID, (10, 6)), x, drop_axis=1)
        assert np.array_equal(result.compute(), GRID @ GRID[0])


@cube(launch=True)
def double(x: Array[F]):
    if ABSOLUTE_POS < len(x):
        x[ABSOLUTE_POS] *= 2


@tile.kernel
def negate(z: tile.Partition[F], x: Tensor[F]):
    z.store(-tile.load_like(x, z))


def test_in_place_tiles_launchers_and_empty_blocks():
    before = GRID.copy()
    x = da.from_array(before, ((20, 0, 3), 17)).persist()
    by_cubes = lambda shape: double[np.prod(shape) // 8 + 1, 8]  # noqa: E731
    assert np.array_equal(map_blocks(double, x=x, out="x", launcher=by_cubes).compute(), 2 * GRID)
    assert np.array_equal(map_blocks(negate, x, tile=(4, 8)).compute(), -GRID)
    assert np.array_equal(map_blocks(laplace, x, out=x)[0].compute(), GRID[0])
    assert np.array_equal(x.compute(), GRID) and np.array_equal(before, GRID)


def test_the_result_means_what_the_kernel_did_at_the_call():
    gain = 2

    @cube(launch=True)
    def amplify(x: Array[F], out: Array[F]):
        out[ABSOLUTE_POS] = gain * x[ABSOLUTE_POS]

    x = da.from_array(GRID, 12)
    first = map_blocks(amplify, x)
    gain = 5
    assert np.array_equal((first + map_blocks(amplify, x)).compute(), 7 * GRID)


@cube(launch=True)
def lengths(x: Tensor[Vector[f32, 3]], out: Array[f32]):
    out[ABSOLUTE_POS] = cubepy.length(x[ABSOLUTE_POS])


@cube(launch=True)
def swizzle(x: Tensor[Vector[f32, 3]], out: Tensor[Vector[f32, 3]]):
    v = x[ABSOLUTE_POS]
    out[ABSOLUTE_POS] = cubepy.vector(v.z, v.y, v.x)


@cubepy.struct
class Pair:
    first: f32
    second: f32


@cube(launch=True)
def paired(x: Tensor[f32], out: Tensor[Pair]):
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    out[i, j] = Pair(0.0, x[i, j])


def test_structs():
    result = map_blocks(paired, da.from_array(GRID, (20, 5)))
    assert np.array_equal(result.compute()["second"], GRID)


def test_vectors():
    result = map_blocks(swizzle, da.from_array(GRID[:, :3], (10, 3)))
    assert np.array_equal(result.compute(), GRID[:, 2::-1])
    result = map_blocks(lengths, da.from_array(GRID[:, :3], (10, 3)), drop_axis=1)
    assert np.allclose(result.compute(), np.linalg.norm(GRID[:, :3], axis=1))


@cube(launch=True)
def spoil(x: Array[F], out: Array[F]):
    x[ABSOLUTE_POS] = out[ABSOLUTE_POS] = 0


@cube(launch=True)
def styled(x: Tensor[F], y: Tensor[F], style: cubepy.Comptime[str]):
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if style == "rows":
        for column in range(x.shape[1]):
            y[ABSOLUTE_POS][column] = 2 * x[ABSOLUTE_POS, column]
    elif style == "a cube for each row":
        y[cubepy.CUBE_POS, cubepy.UNIT_POS] = 1
    elif style == "sum":
        cubepy.atomic_add(y, (0, 0), x[i, j])
    elif style == "scatter":
        y[i, int(x[i, j])] = 1
    elif style == "sum of rows":
        y[i, 0] += x[i, j]
    else:
        if style == "flat":
            i, j = divmod(ABSOLUTE_POS, x.shape[1])
        elif style == "by hand":
            j = cubepy.CUBE_POS_Y * cubepy.CUBE_DIM_Y + cubepy.UNIT_POS_Y
        if i < x.shape[0] and j < x.shape[1]:
            y.T[j, i] = 2 * x[i, j]


@pytest.mark.parametrize("style", ["x first", "rows", "flat", "by hand"])
def test_the_launch_follows_how_the_kernel_indexes_its_result(style):
    result = map_blocks(styled, da.from_array(GRID, (20, 5)), style=style, device="debug")
    assert np.array_equal(result.compute(), 2 * GRID)


@pytest.mark.parametrize("style", ["a cube for each row", "sum", "scatter", "sum of rows"])
def test_where_that_is_unclear_it_asks(style):
    with pytest.raises(ValueError, match=r"how many units styled needs.*launcher="):
        map_blocks(styled, da.from_array(GRID, 12), style=style).compute()


def test_a_tuned_kernel():
    @cubepy.autotune(configs=[{"dim": 32, "by": 1}, {"dim": 64, "by": 1}])
    @cube(launch=True)
    def add(x: Array[F], out: Array[F], by: cubepy.Comptime[int]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS] + by

    assert np.array_equal(map_blocks(add, da.from_array(GRID, -1)).compute(), GRID + 1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: map_blocks(np.sin, x), "needs a @cube"),
        (lambda x: map_blocks(double, x), "no parameter `out`, only x; name the result"),
        (lambda x: map_blocks(laplace, x, x), "too many arguments: map_blocks passes it out"),
        (lambda x: map_blocks(laplace, GRID), "needs a Dask array"),
        (lambda x: map_blocks(axpy, x, x, x), "`a` of axpy is not an Array"),
        (lambda x: map_blocks(axpy, 1.0, x, x[1:]), "broadcast"),
        (lambda x: map_blocks(axpy, 1.0, x, x[0], depth=1), "one shape"),
        (lambda x: map_blocks(laplace, x, out=GRID), "out= takes"),
        (lambda x: map_blocks(laplace, x, depth=-1), "0 or more"),
        (lambda x: map_blocks(laplace, x, depth=1, boundary="wrap"), "periodic"),
        (lambda x: map_blocks(lengths, x[:, :15].rechunk(4)), "cut through the vectors of `x`"),
        (lambda x: map_blocks(negate, x), "give tile="),
        (lambda x: map_blocks(laplace, x, device="gpu"), "unknown device"),
        (lambda x: map_blocks(spoil, x).compute(), "writes `x` of spoil, which is an input"),
        (lambda x: map_blocks(axpy, 1.0, x, GRID[0]).compute(), r"(?s)axpy.*test_dask\.py"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(cubepy.CubeError, match=message):
        call(da.from_array(GRID, 12))


def test_a_cluster_of_processes_survives_the_loss_of_one(tmp_path):
    pytest.importorskip("distributed")
    script = ROOT / "tests/dask/cluster_script.py"
    done = python(script, cwd=tmp_path, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert 0 < seen["done_at_the_kill"] < seen["blocks"]
    assert seen["is_right"] and "cluster_script.py" in seen["fault"]
    before, after = seen["devices_before"], seen["devices_after"]
    assert sorted(before.values()) == sorted(after.values()) == ["cpu:0", "debug:0"]
    assert len(before.keys() & after.keys()) == 1
