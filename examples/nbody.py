"""One step of bodies that attract one another, with a struct of vectors as a tensor's item."""

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Vector, cube, dot, f32, sqrt, struct

SOFTENING = 0.01  # keeps the pull of a near body finite, and that of a body on itself zero


@struct
class Body:
    position: Vector[f32, 3]
    velocity: Vector[f32, 3]
    mass: f32

    def pull_at(self, point: Vector[f32, 3]) -> Vector[f32, 3]:
        offset = self.position - point
        return offset * (self.mass / sqrt(dot(offset, offset) + SOFTENING) ** 3)


@cube(launch=True)
def step(before: Array[Body], after: Array[Body], dt: f32) -> None:
    body = before[ABSOLUTE_POS]
    acceleration = Vector[f32, 3](0.0)
    for other in before:
        acceleration += other.pull_at(body.position)
    velocity = body.velocity + acceleration * dt
    after[ABSOLUTE_POS] = Body(body.position + velocity * dt, velocity, body.mass)


def main(client: cubepy.Client, n: int = 1000) -> None:
    random, dt = np.random.default_rng(0), 0.01
    bodies = np.zeros(n, Body)
    bodies["position"], bodies["velocity"] = random.normal(size=(2, n, 3))
    bodies["mass"] = random.random(n)
    after = client.empty(n, bodies.dtype)
    step.forall(n)(client.array(bodies), after, dt)

    position = bodies["position"].astype(np.float64)
    offsets = position[None] - position[:, None]
    pulls = bodies["mass"] * ((offsets**2).sum(axis=2) + SOFTENING) ** -1.5
    velocity = bodies["velocity"] + (offsets * pulls[..., None]).sum(axis=1) * dt
    np.testing.assert_allclose(after.numpy()["velocity"], velocity, atol=1e-4)
    np.testing.assert_allclose(after.numpy()["position"], position + velocity * dt, atol=1e-5)
    print(f"moved {n} bodies; the first is at {after.numpy()['position'][0]}")


if __name__ == "__main__":
    main(cubepy.client())
