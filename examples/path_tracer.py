"""A path tracer for matte, metal, glass and glowing spheres, saved as path_tracer.png.

Only the kernel has a decorator. The rest is plain Python and NumPy, so the host runs the same
functions, in 64 bits, to check some of the pixels.
"""

import enum
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import cubepy
from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Tensor, cube, f32

Vec = NDArray[np.float64]
BOUNCES, GLASS_INDEX = 8, 1.5


class Finish(enum.Enum):
    MATTE, METAL, GLASS, LAMP = range(4)


@dataclass(frozen=True)
class Sphere:
    centre: Vec
    radius: float
    colour: Vec
    finish: Finish

    def distance(self, origin: Vec, direction: Vec) -> float | None:
        """How far along the ray it is first met, if at all."""
        offset = self.centre - origin
        along = offset @ direction
        squared = self.radius**2 - np.sum((offset - along * direction) ** 2)
        if squared > 0:
            for t in along - math.sqrt(squared), along + math.sqrt(squared):
                if t > 1e-3:
                    return float(t)
        return None


EYE, HORIZON, ZENITH = np.array([0, 0.9, 4.5]), np.array([0.9, 0.8, 0.7]), np.array([0.1, 0.3, 0.7])
SCENE = (
    Sphere(np.array([0.0, -100, 0]), 100.0, np.array([0.6, 0.6, 0.5]), Finish.MATTE),
    Sphere(np.array([-1.5, 0.69, 0]), 0.7, np.array([0.8, 0.2, 0.1]), Finish.MATTE),
    Sphere(np.array([0.0, 0.7, 0.6]), 0.7, np.array([0.95, 1, 1]), Finish.GLASS),
    Sphere(np.array([1.5, 0.69, 0]), 0.7, np.array([0.9, 0.7, 0.4]), Finish.METAL),
    Sphere(np.array([-5.0, 8, 4]), 4.0, np.array([4.0, 3.6, 3]), Finish.LAMP),
)


class Random:
    """A 32-bit permuted congruential generator."""

    def __init__(self, seed: int) -> None:
        self.state = seed
        self.state = int(self.uniform() * 2**24) + seed

    def uniform(self) -> float:
        self.state = (self.state * 747796405 + 2891336453) & 0xFFFFFFFF
        word = ((self.state >> (self.state >> 28) + 4 ^ self.state) * 277803737) & 0xFFFFFFFF
        return ((word >> 22 ^ word) >> 8) / 2**24

    def direction(self) -> Vec:
        z, angle = 2 * self.uniform() - 1, math.tau * self.uniform()
        across = math.sqrt(1 - z * z)
        return np.array([across * math.cos(angle), across * math.sin(angle), z])


def unit(v: Vec) -> Vec:
    return v / np.linalg.norm(v)


def hits(origin: Vec, direction: Vec) -> Iterator[tuple[float, Sphere]]:
    for sphere in SCENE:
        if (t := sphere.distance(origin, direction)) is not None:
            yield t, sphere


def scattered(finish: Finish, direction: Vec, normal: Vec, random: Random) -> Vec:
    cosine = float(direction @ normal)
    mirrored = direction - 2 * cosine * normal
    match finish:
        case Finish.METAL:
            return unit(mirrored + 0.05 * random.direction())
        case Finish.GLASS:
            ratio = GLASS_INDEX if cosine > 0 else 1 / GLASS_INDEX
            squared = 1 - ratio**2 * (1 - cosine**2)
            if squared < 0 or random.uniform() < 0.04 + 0.96 * (1 - abs(cosine)) ** 5:
                return mirrored
            bend = math.copysign(math.sqrt(squared), cosine) - ratio * cosine
            return unit(ratio * direction + bend * normal)
    return unit(normal + 0.999 * random.direction())


def radiance(origin: Vec, direction: Vec, random: Random) -> Vec:
    weight = np.ones(3)
    for _ in range(BOUNCES):
        nearest = min(hits(origin, direction), key=lambda hit: hit[0], default=None)
        if nearest is None:
            sky: Vec = HORIZON + (ZENITH - HORIZON) * math.sqrt(abs(direction[1]))
            return weight * sky
        t, sphere = nearest
        weight = weight * sphere.colour
        if sphere.finish is Finish.LAMP:
            return weight
        origin = origin + t * direction
        direction = scattered(sphere.finish, direction, unit(origin - sphere.centre), random)
    return np.zeros(3)


def pixel(row: int, column: int, height: int, width: int, samples: int) -> Vec:
    total = np.zeros(3)
    for sample in range(samples):
        random = Random((row * width + column) * samples + sample)
        x, y = column + random.uniform() - width / 2, height / 2 - row - random.uniform()
        total += radiance(EYE, unit(np.array([x / height, y / height, -1.2])), random)
    return total / samples


@cube(launch=True)
def render(image: Tensor[f32], samples: int) -> None:
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    image[row, column] = pixel(row, column, image.shape[0], image.shape[1], samples)


def png(image: NDArray[np.uint8]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = image.shape[1].to_bytes(4) + image.shape[0].to_bytes(4) + bytes([8, 2, 0, 0, 0])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def main(client: cubepy.Client, n: int = 360) -> None:
    height, width, samples = n, n * 3 // 2, max(n // 4, 1)
    image = client.empty((height, width, 3), np.float32)
    render.forall((width, height))(image, samples)
    light = image.numpy()

    places = np.random.default_rng(0).integers((height, width), size=(60, 2)).tolist()
    right = [pixel(row, column, height, width, samples) for row, column in places]
    agree = np.isclose([light[row, column] for row, column in places], right, rtol=2e-3).all(axis=1)
    assert agree.mean() > 0.9  # a ray that grazes a sphere may go another way in 32 bits
    Path("path_tracer.png").write_bytes(png((255 * light.clip(0, 1) ** 0.45).astype(np.uint8)))
    print(f"wrote path_tracer.png, {width} by {height}; {agree.sum()} of 60 pixels match NumPy")


if __name__ == "__main__":
    main(cubepy.client())
