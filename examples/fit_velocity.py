"""Finds the velocity at which to throw a ball, so that it bounces and comes to a target.

The gradient goes through 200 launches that change their tensors in place. With matplotlib
installed, `python fit_velocity.py loss.png` also plots the loss.
"""

import sys

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Vector, cube, f32, length, vector

vec2 = Vector[f32, 2]
STEPS, DT, GRAVITY, DRAG, GROUND = 200, 0.01, 9.8, 0.05, 400.0


@cube(launch=True)
def advance(places: Array[vec2], velocities: Array[vec2]):
    p, v = places[ABSOLUTE_POS], velocities[ABSOLUTE_POS]
    lift = GROUND * max(-p.y, 0)  # the ground is a stiff spring
    v = v + DT * (vector(0.0, lift - GRAVITY) - DRAG * length(v) * v)
    places[ABSOLUTE_POS], velocities[ABSOLUTE_POS] = p + DT * v, v


@cube(launch=True)
def miss(places: Array[vec2], target: vec2, loss: Array[f32]):
    loss[0] += length(places[ABSOLUTE_POS] - target) ** 2


def fit(client, target, rounds=30):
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


def plot(losses, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5, 3), layout="constrained").subplots()
    axes.semilogy(losses)
    axes.set(xlabel="round", ylabel="squared distance from the target")
    axes.figure.savefig(path)


def main(client=None, path=None):
    velocity, losses = fit(client or cubepy.client(), (7.0, 1.0))
    print(f"throw at {velocity.round(2)}: the loss fell from {losses[0]:.3g} to {losses[-1]:.3g}")
    assert losses[-1] < 1e-3
    if path:
        plot(losses, path)


if __name__ == "__main__":
    main(path=sys.argv[1] if sys.argv[1:] else None)
