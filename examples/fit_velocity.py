"""Finds the velocity at which to throw a ball, so that it bounces and comes to a target.

The gradient goes through 200 launches that change their tensors in place. With matplotlib
installed, `python fit_velocity.py loss.png` also plots the loss.
"""

import sys
from typing import Any, TypeAlias

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Client, Vector, cube, f32, length, vector

vec2: TypeAlias = Vector[f32, 2]
STEPS, DT, GRAVITY, DRAG, GROUND = 200, 0.01, 9.8, 0.05, 400.0


@cube(launch=True)
def advance(places: Array[vec2], velocities: Array[vec2]) -> None:
    p, v = places[ABSOLUTE_POS], velocities[ABSOLUTE_POS]
    lift = GROUND * max(-p.y, 0)  # the ground is a stiff spring
    v = v + DT * (vector(0.0, lift - GRAVITY) - DRAG * length(v) * v)
    places[ABSOLUTE_POS], velocities[ABSOLUTE_POS] = p + DT * v, v


@cube(launch=True)
def miss(places: Array[vec2], target: vec2, loss: Array[f32]) -> None:
    loss[0] += length(places[ABSOLUTE_POS] - target) ** 2


def fit(client: Client, target: tuple[float, float], rounds: int) -> tuple[Any, list[float]]:
    """The starting velocity, and the loss in each round of gradient descent."""
    start, losses = np.array([[2.0, 4.0]], "f4"), []
    for _ in range(rounds):
        places, velocities = client.array([[0.0, 1.0]], f32), client.array(start)
        with cubepy.Tape() as tape:
            for _ in range(STEPS):
                advance.forall(1)(places, velocities)
            miss.forall(1)(places, target, loss := client.zeros(1))
        (slope,) = tape.gradient(loss, [velocities])  # by what they held when the block began
        start -= 0.15 * slope.numpy()
        losses.append(loss.item())
    return start[0], losses


def plot(losses: list[float], path: str) -> None:
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses)
    axes.set(xlabel="round", ylabel="squared distance from the target")
    figure.savefig(path)


def main(client: Client, rounds: int = 30, path: str | None = None) -> None:
    velocity, losses = fit(client, (7.0, 1.0), rounds)
    print(f"throw at {velocity.round(2)}: the loss fell from {losses[0]:.3g} to {losses[-1]:.3g}")
    assert losses[-1] < losses[0] * 0.7 ** (rounds - 1)
    if path:
        plot(losses, path)


if __name__ == "__main__":
    main(cubepy.client(), path=sys.argv[1] if sys.argv[1:] else None)
