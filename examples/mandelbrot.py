"""The Mandelbrot set, saved as mandelbrot.png."""

import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import cubepy
from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Tensor, cube, f32, u8

STEPS = 100
_shade = np.sqrt(np.arange(STEPS + 1) % STEPS / STEPS)  # black for points that never escape
PALETTE = (255 * _shade[:, None] ** [2.0, 1.2, 0.6]).astype(np.uint8)


@cube
def steps_to_escape(real: f32, imaginary: f32) -> int:
    x = y = 0.0
    for step in range(STEPS):
        if x * x + y * y > 4.0:
            return step
        x, y = x * x - y * y + real, 2.0 * x * y + imaginary
    return STEPS


@cube(launch=True)
def draw(image: Tensor[u8], left: f32, top: f32, pitch: f32) -> None:
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    steps = steps_to_escape(left + column * pitch, top - row * pitch)
    for channel, level in enumerate(PALETTE[steps]):  # a NumPy array is a constant table
        image[row, column, channel] = level


def png(image: NDArray[np.uint8]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = image.shape[1].to_bytes(4) + image.shape[0].to_bytes(4) + bytes([8, 2, 0, 0, 0])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def main(client: cubepy.Client, n: int = 600) -> None:
    height, width, left, top, pitch = n, n * 4 // 3, -2.25, 1.2, 2.4 / n
    image = client.empty((height, width, 3), np.uint8)
    draw.forall((width, height))(image, left, top, pitch)

    c = left + np.arange(width) * pitch + 1j * (top - np.arange(height)[:, None] * pitch)
    z, steps = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(STEPS):
        inside = abs(z) <= 2
        z[inside], steps = z[inside] ** 2 + c[inside], steps + inside
    # On the set's edge the last bit of a float decides, and NumPy computed in f64.
    assert (image.numpy() == PALETTE[steps]).all(axis=2).mean() > 0.99
    Path("mandelbrot.png").write_bytes(png(image.numpy()))
    print(f"wrote mandelbrot.png, {width} by {height}")


if __name__ == "__main__":
    main(cubepy.client())
