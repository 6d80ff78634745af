"""Sparse products, FFTs and neighbours on the CPU, beside SciPy and, if it is installed, Warp.

The peers use one thread, so run this with `CUBEPY_THREADS=1`.
"""

import functools
import importlib.util
from collections.abc import Iterator

import numpy as np
import scipy.fft
import scipy.sparse

import cubepy
from benchmarks.library.cases import Case
from benchmarks.timing import Contender
from cubepy import ABSOLUTE_POS, Array, Vector, cube, f32, i32, kernels

_cpu = cubepy.client("cpu")


def sparse(is_skewed: bool, rows: int = 200_000) -> Case:
    random = np.random.default_rng(0)
    lengths = np.minimum(random.zipf(1.8, rows), 50_000) if is_skewed else np.full(rows, 20)
    indptr = np.cumsum([0, *lengths]).astype(np.int32)
    arrays = random.random(indptr[-1], "f4"), random.integers(0, rows, indptr[-1], "i4"), indptr
    matrix, x = scipy.sparse.csr_array(arrays, (rows, rows)), random.random(rows, "f4")
    ours = functools.partial(kernels.csr_matvec, *map(_cpu.array, (*arrays[::-1], x)))
    np.testing.assert_allclose(ours().numpy(), matrix @ x, 1e-4)
    work = f"csr_matvec f32, 200,000 {'skewed' if is_skewed else 'even'} rows, one thread"
    peers = {"SciPy": Contender(lambda: matrix @ x)}
    return Case(work, Contender(ours), peers, {"SciPy": 1.0}, 2 * matrix.data.nbytes)


def fft(length: int) -> Case:
    x = np.random.default_rng(0).standard_normal(((1 << 20) // length, 2 * length), "f4").view("c8")
    ours, theirs = (
        functools.partial(kernels.fft, _cpu.array(x)),
        functools.partial(scipy.fft.fft, x),
    )
    np.testing.assert_allclose(ours().numpy(), theirs(), atol=1e-5 * length**0.5)
    work = f"fft c64, {len(x)} of {length}, one thread"
    return Case(work, Contender(ours), {"SciPy": Contender(theirs)}, {"SciPy": 0.7}, 2 * x.nbytes)


@cube(launch=True)
def count_near(
    counts: Array[i32], points: Array[Vector[f32, 3]], grid: kernels.HashGrid, in_order: bool
):
    i = grid.order[ABSOLUTE_POS] if in_order else ABSOLUTE_POS
    counts[i] = sum(1 for _ in grid.near(points[i]))


def neighbours(in_order: bool, count: int = 1_000_000, radius: float = 0.0125) -> Case:
    """Each builds its grid, and counts every point's neighbours, perhaps in the grid's order."""
    import warp as wp

    wp.init()

    @wp.kernel
    def in_warp(
        counts: wp.array(dtype=int),
        points: wp.array(dtype=wp.vec3),
        grid: wp.uint64,
        r: float,
        in_order: bool,
    ):
        i = wp.tid()
        if in_order:
            i = wp.hash_grid_point_id(grid, i)
        total = int(0)  # noqa: RUF046, UP018
        for j in wp.hash_grid_query(grid, points[i], r):
            if wp.length_sq(points[j] - points[i]) <= r * r:
                total += 1
        counts[i] = total

    points = np.random.default_rng(0).random((count, 3), "f4")
    own, counts = _cpu.array(points), _cpu.empty(count, i32)
    grid, their_points = wp.HashGrid(128, 128, 128, "cpu"), wp.array(points, wp.vec3, device="cpu")
    their_counts = wp.zeros(count, int, "cpu")

    def theirs() -> None:
        grid.build(their_points, radius)
        wp.launch(
            in_warp, count, [their_counts, their_points, grid.id, radius, in_order], device="cpu"
        )

    def ours() -> None:
        count_near.forall(count)(counts, own, kernels.HashGrid(own, radius), in_order)

    ours(), theirs()
    assert (counts.numpy() != their_counts.numpy()).mean() < 1e-4  # roundings at the very radius
    work = f"HashGrid, 10^6 points, in {'its' if in_order else 'random'} order, one thread"
    peers = {"Warp": Contender(theirs)}
    return Case(work, Contender(ours), peers, {"Warp": 1.0}, points.nbytes)


def cases() -> Iterator[Case]:
    yield from map(sparse, (False, True))
    yield from map(fft, (256, 4096, 1000, 1 << 20))
    if importlib.util.find_spec("warp"):
        yield from map(neighbours, (False, True))
