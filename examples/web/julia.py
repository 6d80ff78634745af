"""A kernel for a web page. In this folder:

    cubepy export julia.py -o aot --target wgsl --cube-dim 16,16 -D image.ndim=2
    python -m http.server --bind 127.0.0.1

Then open http://127.0.0.1:8000 in a browser with WebGPU. `index.html` launches it, and draws.
"""

import math

from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Tensor, cube, f32, u32

STEPS = 200


@cube
def colour(steps: int) -> int:
    """Red, green, blue and opacity, from the lowest byte up, as a canvas holds them."""
    shade = math.sqrt(f32(steps) / STEPS) if steps < STEPS else 0.0
    red, green, blue = shade, shade * shade, 4 * shade * (1 - shade)
    return int(255 * red) | int(255 * green) << 8 | int(255 * blue) << 16 | 255 << 24


@cube(launch=True)
def julia(image: Tensor[u32], real: f32, imag: f32) -> None:
    """Colours each point z by how soon `z = z * z + c` takes it away."""
    rows, columns = image.shape
    x = f32(2 * ABSOLUTE_POS_X - columns) * 1.2 / f32(rows)
    y = f32(2 * ABSOLUTE_POS_Y - rows) * 1.2 / f32(rows)
    steps = 0
    while steps < STEPS and x * x + y * y < 4:
        x, y = x * x - y * y + real, 2 * x * y + imag
        steps += 1
    image[ABSOLUTE_POS_Y, ABSOLUTE_POS_X] = colour(steps)
