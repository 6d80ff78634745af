"""A block of jelly drops and bounces, by the material point method. Writes material_points.pgm."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Matrix, Tensor, Vector, cube, f32, struct

CELLS, DT, GRAVITY = 64, 2e-4, np.array([0, -9.8, 0])
MU, LAMBDA = 400.0, 400.0  # Lamé's parameters, for a density of 1


@struct
class Particle:
    x: Vector[f32, 3]
    v: Vector[f32, 3]
    strain: Matrix[f32, 3, 3]  # the deformation gradient
    flow: Matrix[f32, 3, 3]  # the velocity's gradient


def nodes_near(x: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The 27 nodes around a point: each one's index, weight and offset."""
    first = (x * CELLS - 0.5).astype(np.int32)
    at = x * CELLS - first
    w = np.array([0.5 * (1.5 - at) ** 2, 0.75 - (at - 1) ** 2, 0.5 * (at - 0.5) ** 2])
    for i, j, k in np.ndindex(3, 3, 3):
        step = np.array([i, j, k])
        yield tuple(first + step), w[i, 0] * w[j, 1] * w[k, 2], (step - at) / CELLS


def affine_momentum(strain: Any, flow: Any) -> Any:
    u, s, vh = np.linalg.svd(strain)
    volume = s.prod()
    stress = 2 * MU * (strain - u @ vh) @ strain.T + LAMBDA * volume * (volume - 1) * np.eye(3)
    return flow - 4 * DT * CELLS**2 * stress


@cube(launch=True)
def to_grid(particles: Array[Particle], grid: Tensor[Vector[f32, 4]]) -> None:
    p = particles[ABSOLUTE_POS]
    p.strain = p.strain + DT * p.flow @ p.strain
    affine = affine_momentum(p.strain, p.flow)
    for node, weight, offset in nodes_near(p.x):
        grid[node] += weight * np.append(p.v + affine @ offset, 1)  # momentum and mass


@cube(launch=True)
def push(grid: Array[Vector[f32, 4]], velocities: Array[Vector[f32, 3]]) -> None:
    n = ABSOLUTE_POS
    node, total = np.array([n // CELLS**2, n // CELLS % CELLS, n % CELLS]), grid[n]
    v = total[:3] / max(total[3], 1e-20) + DT * GRAVITY
    velocities[n] = np.where((node < 3) & (v < 0) | (node > CELLS - 4) & (v > 0), 0, v)  # walls
    grid[n] = 0


@cube(launch=True)
def to_particles(particles: Array[Particle], velocities: Tensor[Vector[f32, 3]]) -> None:
    p, v, flow = particles[ABSOLUTE_POS], np.zeros(3), np.zeros((3, 3))
    for node, weight, offset in nodes_near(p.x):
        v += weight * velocities[node]
        flow += np.outer(weight * velocities[node], offset)
    p.x, p.v, p.flow = p.x + DT * v, v, 4 * CELLS**2 * flow


def step(particles: Tensor[Any], grid: Tensor[Any], velocities: Tensor[Any]) -> None:
    to_grid.forall(len(particles))(particles, grid)
    push.forall(CELLS**3)(grid, velocities)
    to_particles.forall(len(particles))(particles, velocities)


def main(client: cubepy.Client, n: int = 30_000) -> None:
    start, shape = np.zeros(n, Particle), (CELLS,) * 3
    start["x"] = np.random.default_rng(0).uniform([0.35, 0.05, 0.35], [0.6, 0.3, 0.6], (n, 3))
    start["v"], start["strain"] = np.cross([0, 0, 9], start["x"] - 0.3) - [0, 4, 0], np.eye(3)
    state = client.array(start), client.zeros((*shape, 4), f32), client.empty((*shape, 3), f32)
    for _ in range(2 + n // 150):
        step(*state)

    before, totals = state[0].numpy()[:200].copy(), np.zeros((*shape, 4))  # a step of some in NumPy
    step(some := client.array(before), *state[1:])
    for x, v, strain, flow in before:
        affine = affine_momentum(strain + DT * flow @ strain, flow)
        for node, weight, offset in nodes_near(x):
            totals[node] += weight * np.append(v + affine @ offset, 1)
    moved, nodes = totals[..., :3] / (totals[..., 3:] + 1e-30) + DT * GRAVITY, np.indices(shape).T
    moved[(nodes < 3).swapaxes(0, 2) & (moved < 0)] = 0
    right = [sum(weight * moved[node] for node, weight, _ in nodes_near(x)) for x in before["x"]]
    np.testing.assert_allclose(some.numpy()["v"], right, atol=1e-3)

    x = state[0].numpy()["x"]
    image = np.histogram2d(-x[:, 1], x[:, 0], 256, [(-0.6, 0), (0.2, 0.8)])[0].clip(0, 5) * 51
    Path("material_points.pgm").write_bytes(b"P5 256 256 255\n" + image.astype("u1").tobytes())


if __name__ == "__main__":
    main(cubepy.client())
