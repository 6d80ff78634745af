"""Every item of one set meets every item of another. The yardstick is an f32 product's rate."""

import math

from benchmarks.plain.suite.cases import (
    COSTLY,
    Problem,
    case,
    covering,
    in_chunks,
    integers,
    output,
    torch,
    uniform,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Comptime,
    Tensor,
    cube,
    f32,
    i32,
    rsqrt,
)

SOFTENING = 0.01


def _squared_distances(p, q):
    return (p * p).sum(1)[:, None] + (q * q).sum(1) - 2 * p @ q.T


@cube(launch=True)
def distances(p: Tensor[f32], q: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    total = 0.0
    for k in range(p.shape[1]):
        gap = p[i, k] - q[j, k]
        total += gap * gap
    out[i, j] = math.sqrt(total)


@case("pairs", distances, m=(4096, 768, 37), n=(4096, 768, 45), depth=(512, 256, 19))
def _(m, n, depth):
    return Problem(
        (uniform(m, depth), uniform(n, depth), output(m, n)),
        lambda p, q: _squared_distances(p, q).sqrt(),
        extent=(n, m),
        steps=m * n * (2 * depth + COSTLY),
    )


@cube(launch=True)
def manhattan(p: Array[f32], q: Array[f32], out: Array[f32], n: int, depth: Comptime[int]):
    i, j = divmod(ABSOLUTE_POS, n)
    out[ABSOLUTE_POS] = sum(abs(p[i * depth + k] - q[j * depth + k]) for k in range(depth))


@case("pairs", manhattan, m=(5000, 1000, 37), n=(6001, 1201, 45), depth=(100, 100, 7))
def _(m, n, depth):
    return Problem(
        (uniform(m, depth), uniform(n, depth), output(m, n), n, depth),
        lambda p, q: in_chunks(lambda rows: (rows[:, None] - q).abs().sum(2), p, n * depth),
        extent=m * n,
        steps=2 * m * n * depth,
    )


@cube(launch=True)
def min_plus(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if i < out.shape[0] and j < out.shape[1]:
        best = math.inf
        for k in range(a.shape[1]):
            best = min(best, a[i, k] + b[k, j])
        out[i, j] = best


@case("pairs", min_plus, n=(4096, 768, 41), depth=(256, 256, 23))
def _(n, depth):
    return Problem(
        (uniform(n, depth), uniform(depth, n), output(n, n)),
        lambda a, b: in_chunks(lambda rows: (rows[..., None] + b).amin(1), a, n * depth),
        steps=2 * n * n * depth,
        **covering((n, n), (16, 16)),
    )


@cube(launch=True)
def shortest_paths_step(lengths: Array[i32], out: Array[i32], n: int):
    i, j = ABSOLUTE_POS // n, ABSOLUTE_POS % n
    out[i * n + j] = min(lengths[i * n + k] + lengths[k * n + j] for k in range(n))


@case("pairs", shortest_paths_step, n=(2000, 500, 29))
def _(n):
    return Problem(
        (integers(n, n, high=100_000), output(n, n, dtype="int32"), n),
        lambda d: in_chunks(lambda rows: (rows[..., None] + d).amin(1), d, n * n),
        extent=n * n,
        steps=2 * n**3,
    )


@cube(launch=True)
def nearest_centre(points: Tensor[f32], centres: Tensor[f32], labels: Array[i32]):
    i = ABSOLUTE_POS
    best, least = 0, math.inf
    for c in range(centres.shape[0]):
        distance = 0.0
        for d in range(points.shape[1]):
            distance += (points[i, d] - centres[c, d]) ** 2
        if distance < least:
            best, least = c, distance
    labels[i] = best


@case("pairs", nearest_centre, n=(500_000, 40_000, 301), k=(256, 100, 11), depth=(34, 34, 5))
def _(n, k, depth):
    return Problem(
        (uniform(n, depth), uniform(k, depth), output(n, dtype="int32")),
        lambda p, c: in_chunks(lambda rows: _squared_distances(rows, c).argmin(1), p, k),
        extent=n,
        steps=n * k * (2 * depth + 3),
        outliers=1e-4,
    )


@cube(launch=True)
def nearest_distance(queries: Array[f32], cloud: Array[f32], out: Array[f32]):
    i = ABSOLUTE_POS
    if i < len(out):
        x, y, z = queries[3 * i], queries[3 * i + 1], queries[3 * i + 2]
        out[i] = min(
            (x - cloud[3 * j]) ** 2 + (y - cloud[3 * j + 1]) ** 2 + (z - cloud[3 * j + 2]) ** 2
            for j in range(len(cloud) // 3)
        )


@case("pairs", nearest_distance, n=(300_000, 30_000, 203), m=(5000, 2000, 77))
def _(n, m):
    return Problem(
        (uniform(n, 3), uniform(m, 3), output(n)),
        lambda p, q: in_chunks(lambda rows: _squared_distances(rows, q).amin(1), p, m),
        steps=7 * n * m,
        **covering(n, 128),
    )


@cube(launch=True)
def forces(position: Tensor[f32], mass: Array[f32], acceleration: Tensor[f32]):
    i = ABSOLUTE_POS
    ax, ay, az = 0.0, 0.0, 0.0
    for j in range(len(mass)):
        dx = position[j, 0] - position[i, 0]
        dy = position[j, 1] - position[i, 1]
        dz = position[j, 2] - position[i, 2]
        inverse = rsqrt(SOFTENING + dx * dx + dy * dy + dz * dz)
        pull = mass[j] * inverse * inverse * inverse
        ax += pull * dx
        ay += pull * dy
        az += pull * dz
    acceleration[i, 0] = ax
    acceleration[i, 1] = ay
    acceleration[i, 2] = az


@case("pairs", forces, n=(65536, 6000, 131))
def _(n):
    def reference(position, mass):
        def of_rows(rows):
            pull = _squared_distances(rows, position).add_(SOFTENING).rsqrt_().pow_(3).mul_(mass)
            return pull @ position - pull.sum(1, keepdim=True) * rows

        return in_chunks(of_rows, position, n)

    args = uniform(n, 3), uniform(n, low=0), output(n, 3)
    return Problem(args, reference, extent=n, steps=13 * n * n)


@cube(launch=True)
def coulomb_potential(atoms: Tensor[f32], grid: Tensor[f32], spacing: f32):
    x, y = spacing * ABSOLUTE_POS_X, spacing * ABSOLUTE_POS_Y
    energy = 0.0
    for atom in atoms:
        dx, dy, dz = x - atom[0], y - atom[1], atom[2]
        energy += atom[3] / math.sqrt(dx * dx + dy * dy + dz * dz)
    grid[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = energy


@case("pairs", coulomb_potential, side=(720, 200, 19), n=(2000, 1000, 53))
def _(side, n):
    def reference(atoms):
        along = torch.arange(side, dtype=atoms.dtype, device=atoms.device) / side
        across = (along[:, None] - atoms[:, 0]) ** 2 + atoms[:, 2] ** 2

        def of_rows(y):
            return (across + (y[:, None, None] - atoms[:, 1]) ** 2).rsqrt() @ atoms[:, 3]

        return in_chunks(of_rows, along, side * n)

    # Neighbours on the grid can share the gaps, which leaves two sums for each pair.
    args = uniform(n, 4, low=0.1), output(side, side), 1 / side
    return Problem(args, reference, extent=(side, side), steps=side * side * n * (3 + 2 * COSTLY))


@cube(launch=True)
def kernel_density(samples: Array[f32], at: Array[f32], density: Array[f32], width: f32):
    scale = -0.5 / (width * width)
    total = 0.0
    for sample in samples:
        total += math.exp(scale * (at[ABSOLUTE_POS] - sample) ** 2)
    density[ABSOLUTE_POS] = total / (len(samples) * width * math.sqrt(2 * math.pi))


@case("pairs", kernel_density, n=(262144, 16384, 157), m=(4001, 2001, 61))
def _(n, m):
    def reference(samples, at):
        bumps = in_chunks(lambda x: (-8 * (x[:, None] - samples) ** 2).exp().mean(1), at, m)
        return bumps / (0.25 * math.sqrt(2 * math.pi))

    args = uniform(m), uniform(n), output(n), 0.25
    return Problem(args, reference, extent=n, steps=n * m * (4 + COSTLY))
