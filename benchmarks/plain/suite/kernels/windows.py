"""Filters and stencils: each output item reads a window of its neighbours."""

import itertools
import math

from benchmarks.plain.suite.cases import (
    COSTLY,
    Problem,
    case,
    covering,
    integers,
    output,
    torch,
    uniform,
)
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Comptime,
    Tensor,
    cube,
    f32,
    i32,
    u8,
)

IMAGE = {"h": (6144, 3072, 23), "w": (8192, 4096, 37)}
ODD_IMAGE = {"h": (6001, 3001, 29), "w": (7003, 4003, 35)}
BYTE_IMAGE = {"h": (8192, 4096, 23), "w": (12288, 6144, 41)}
VOLUME = {"d": (320, 192, 7), "h": (384, 256, 9), "w": (384, 256, 19)}
UNTOUCHED = 7  # what borders that a kernel leaves alone start as


def _shifted(x, *window):
    """A view of `x` for each place in the window, with the last axis fastest."""
    kept = [n - size + 1 for n, size in zip(x.shape, window, strict=True)]
    return [
        x[tuple(slice(at, at + n) for at, n in zip(place, kept, strict=True))]
        for place in itertools.product(*map(range, window))
    ]


def _correlated(x, weights):
    views = _shifted(x, *weights.shape)
    total = torch.zeros_like(views[0])
    for view, weight in zip(views, weights.flatten().tolist(), strict=True):
        total.add_(view, alpha=weight)
    return total


def _clamped(x, radius):
    """With the edges of the first two axes repeated."""
    for axis in (0, 1):
        n = x.shape[axis]
        x = x.index_select(axis, torch.arange(-radius, n + radius, device=x.device).clamp(0, n - 1))
    return x


def _bordered(x):
    return torch.nn.functional.pad(x, (1, 1) * x.ndim, value=UNTOUCHED)


@cube(launch=True)
def filter2d(image: Tensor[f32], weights: Tensor[f32], out: Tensor[f32]):
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = 0.0
    for i in range(weights.shape[0]):
        for j in range(weights.shape[1]):
            acc += weights[i, j] * image[row + i, column + j]
    out[row, column] = acc


@case("windows", filter2d, name="filter2d_7x7", size=7, **IMAGE)
@case("windows", filter2d, name="filter2d_3x3", size=3, **IMAGE)
def _(h, w, size):
    args = uniform(h + size - 1, w + size - 1), uniform(size, size), output(h, w)
    return Problem(args, _correlated, extent=(w, h), steps=h * w * size * size)


@cube(launch=True)
def blur_clamped(image: Tensor[f32], weights: Tensor[f32], out: Tensor[f32], radius: int):
    row, column = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    height, width = image.shape
    if row < height and column < width:
        acc = 0.0
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                y = min(max(row + dy, 0), height - 1)
                x = min(max(column + dx, 0), width - 1)
                acc += image[y, x] * weights[dy + radius, dx + radius]
        out[row, column] = acc


@case("windows", blur_clamped, **ODD_IMAGE)
def _(h, w):
    return Problem(
        (uniform(h, w), uniform(5, 5), output(h, w), 2),
        lambda image, weights: _correlated(_clamped(image, 2), weights),
        steps=25 * h * w,
        **covering((h, w), (16, 16)),
    )


@cube(launch=True)
def fir(signal: Array[f32], taps: Array[f32], out: Array[f32]):
    i = ABSOLUTE_POS
    out[i] = sum(taps[t] * signal[i + t] for t in range(len(taps)))


@case("windows", fir, n=(40_000_003, 8_000_003, 333), taps=(31, 31, 9))
def _(n, taps):
    args = uniform(n + taps - 1), uniform(taps), output(n)
    return Problem(args, _correlated, extent=n, steps=n * taps)


@cube(launch=True)
def heat3d(u: Tensor[f32], out: Tensor[f32], rate: f32):
    i, j, k = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1 and 0 < k < u.shape[2] - 1:
        around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
        around += u[i, j, k - 1] + u[i, j, k + 1]
        out[i, j, k] = u[i, j, k] + rate * (around - 6 * u[i, j, k])


@case("windows", heat3d, **VOLUME)
def _(d, h, w):
    def reference(u):
        views = _shifted(u, 3, 3, 3)
        around = sum(views[at] for at in (4, 10, 12, 14, 16, 22))
        return _bordered(views[13] + 0.125 * (around - 6 * views[13]))

    args = uniform(d, h, w), output(d, h, w, fill=UNTOUCHED), 0.125
    return Problem(args, reference, extent=(d, h, w))


@cube(launch=True)
def filter3d_flat(u: Array[f32], weights: Array[f32], out: Array[f32], nz: int, ny: int, nx: int):
    rest, x = divmod(ABSOLUTE_POS, nx)
    z, y = divmod(rest, ny)
    if x == 0 or y == 0 or z == 0 or x == nx - 1 or y == ny - 1 or z == nz - 1:
        return
    acc = 0.0
    for a in range(3):
        for b in range(3):
            for c in range(3):
                at = ((z + a - 1) * ny + y + b - 1) * nx + x + c - 1
                acc += weights[9 * a + 3 * b + c] * u[at]
    out[ABSOLUTE_POS] = acc


@case("windows", filter3d_flat, d=(301, 151, 7), h=(350, 250, 9), w=(399, 255, 19))
def _(d, h, w):
    return Problem(
        (uniform(d, h, w), uniform(3, 3, 3), output(d, h, w, fill=UNTOUCHED), d, h, w),
        lambda u, weights: _bordered(_correlated(u, weights)),
        extent=d * h * w,
        steps=27 * d * h * w,
    )


@cube(launch=True)
def wave_wrapped(u: Array[f32], before: Array[f32], out: Array[f32], n: Comptime[int]):
    i, j = ABSOLUTE_POS // n, ABSOLUTE_POS % n
    around = u[(i + 1) % n * n + j] + u[(i - 1) % n * n + j]
    around += u[i * n + (j + 1) % n] + u[i * n + (j - 1) % n]
    here = u[i * n + j]
    out[i * n + j] = 2 * here - before[i * n + j] + 0.25 * (around - 4 * here)


@case("windows", wave_wrapped, n=(6000, 3000, 27))
def _(n):
    def reference(u, before):
        around = sum(u.roll(by, axis) for by in (-1, 1) for axis in (0, 1))
        return 2 * u - before + 0.25 * (around - 4 * u)

    return Problem((uniform(n, n), uniform(n, n), output(n, n), n), reference, extent=n * n)


@cube(launch=True)
def hotspot(heat: Tensor[f32], power: Tensor[f32], out: Tensor[f32], rate: f32, ambient: f32):
    r, c = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    rows, columns = heat.shape
    if r >= rows or c >= columns:
        return
    here = heat[r, c]
    north = heat[r - 1, c] if r > 0 else here
    south = heat[r + 1, c] if r < rows - 1 else here
    west = heat[r, c - 1] if c > 0 else here
    east = heat[r, c + 1] if c < columns - 1 else here
    flow = north + south + west + east - 4 * here
    out[r, c] = here + rate * (power[r, c] + flow + 0.1 * (ambient - here))


@case("windows", hotspot, **ODD_IMAGE)
def _(h, w):
    def reference(heat, power):
        flow = sum(_shifted(_clamped(heat, 1), 3, 3)[1::2]) - 4 * heat
        return heat + 0.2 * (power + flow + 0.1 * (0.5 - heat))

    args = uniform(h, w), uniform(h, w), output(h, w), 0.2, 0.5
    return Problem(args, reference, **covering((w, h), (16, 16)))


@cube(launch=True)
def life(cells: Tensor[u8], out: Tensor[u8]):
    y, x = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    height, width = cells.shape
    neighbours = 0
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            if dy != 0 or dx != 0:
                neighbours += cells[(y + dy) % height, (x + dx) % width]
    out[y, x] = 1 if neighbours == 3 or (neighbours == 2 and cells[y, x] == 1) else 0


@case("windows", life, **BYTE_IMAGE)
def _(h, w):
    def reference(cells):
        around = sum(cells.roll(by, (0, 1)) for by in itertools.product((-1, 0, 1), repeat=2))
        return (around == 3) | ((around == 4) & (cells == 1))

    args = integers(h, w, high=2, dtype="uint8"), output(h, w, dtype="uint8")
    return Problem(args, reference, extent=(w, h), steps=11 * h * w)


@cube(launch=True)
def sobel(image: Array[u8], edges: Array[u8], height: int, width: int):
    x, y = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    if 1 <= x < width - 1 and 1 <= y < height - 1:
        at = y * width + x
        gx, gy = 0, 0
        for d in range(-1, 2):
            weight = 2 if d == 0 else 1
            gx += weight * (i32(image[at + d * width + 1]) - i32(image[at + d * width - 1]))
            gy += weight * (i32(image[at + width + d]) - i32(image[at - width + d]))
        edges[at] = min(abs(gx) + abs(gy), 255)


@case("windows", sobel, **BYTE_IMAGE)
def _(h, w):
    def reference(image):
        across = torch.tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
        gx, gy = (_correlated(image.short(), weights) for weights in (across, across.T))
        return _bordered((gx.abs() + gy.abs()).clamp(max=255))

    image = integers(h, w, high=100, dtype="uint8")
    args = image, output(h, w, dtype="uint8", fill=UNTOUCHED), h, w
    return Problem(args, reference, steps=14 * h * w, **covering((w, h), (32, 8)))


@cube(launch=True)
def box_blur_rgb(image: Tensor[u8], out: Tensor[u8], radius: Comptime[int]):
    x, y = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    for channel in range(3):
        total = 0
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                row = min(max(y + dy, 0), image.shape[0] - 1)
                column = min(max(x + dx, 0), image.shape[1] - 1)
                total += image[row, column, channel]
        out[y, x, channel] = total // (2 * radius + 1) ** 2


@case("windows", box_blur_rgb, h=(4320, 2160, 19), w=(7680, 3840, 27))
def _(h, w):
    return Problem(
        (integers(h, w, 3, high=256, dtype="uint8"), output(h, w, 3, dtype="uint8"), 1),
        lambda image: sum(_shifted(_clamped(image.short(), 1), 3, 3, 1)) // 9,
        extent=(w, h),
        steps=3 * 10 * h * w,
    )


@cube(launch=True)
def max_pool(x: Tensor[f32], out: Tensor[f32], size: int, stride: int):
    plane, row, column = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[plane, row, column] = max(
        x[plane, row * stride + i, column * stride + j] for i in range(size) for j in range(size)
    )


@case("windows", max_pool, planes=(6144, 1536, 5), side=(55, 55, 7))
def _(planes, side):
    return Problem(
        (uniform(planes, 2 * side + 1, 2 * side + 1), output(planes, side, side), 3, 2),
        lambda x: x.unfold(1, 3, 2).unfold(2, 3, 2).amax((3, 4)),
        extent=(side, side, planes),
    )


@cube(launch=True)
def bilateral(image: Tensor[f32], out: Tensor[f32], radius: int, sharpness: f32):
    y, x = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    centre = image[y + radius, x + radius]
    total, weights = 0.0, 0.0
    for i in range(2 * radius + 1):
        for j in range(2 * radius + 1):
            pixel = image[y + i, x + j]
            weight = math.exp(-sharpness * (pixel - centre) ** 2)
            total += weight * pixel
            weights += weight
    out[y, x] = total / weights


@case("windows", bilateral, h=(3000, 1000, 17), w=(4000, 1500, 29))
def _(h, w):
    def reference(image):
        views, total, weights = _shifted(image, 5, 5), 0, 0
        for pixel in views:
            weight = (-2 * (pixel - views[12]) ** 2).exp()
            total, weights = total + weight * pixel, weights + weight
        return total / weights

    args = uniform(h + 4, w + 4), output(h, w), 2, 2.0
    return Problem(args, reference, extent=(w, h), steps=h * w * (25 * (5 + COSTLY) + COSTLY))
