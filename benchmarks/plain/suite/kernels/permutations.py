"""Kernels that only move items. The yardstick is a copy."""

from benchmarks.plain.suite.cases import Problem, case, covering, integers, output, torch, uniform
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Comptime,
    F,
    Tensor,
    cube,
    f32,
    u8,
)


@cube(launch=True)
def to_channels_last(x: Array[F], out: Array[F], channels: int, height: int, width: int):
    rest, c = divmod(ABSOLUTE_POS, channels)
    rest, w = divmod(rest, width)
    n, h = divmod(rest, height)
    out[ABSOLUTE_POS] = x[((n * channels + c) * height + h) * width + w]


@case(
    "permutations", to_channels_last, n=(64, 16, 2), c=(256, 256, 7), h=(56, 56, 5), w=(56, 56, 9)
)
def _(n, c, h, w):
    args = uniform(n, c, h, w), output(n, h, w, c), c, h, w
    return Problem(args, lambda x: x.permute(0, 2, 3, 1), extent=n * c * h * w, tolerance=0)


@cube(launch=True)
def to_channels_first(x: Array[F], out: Array[F], channels: int, height: int, width: int):
    i = ABSOLUTE_POS
    if i < len(x):
        c = i % channels
        w = i // channels % width
        h = i // (channels * width) % height
        n = i // (channels * width * height)
        out[((n * channels + c) * height + h) * width + w] = x[i]


@case(
    "permutations", to_channels_first, n=(50, 12, 2), c=(97, 97, 7), h=(101, 101, 5), w=(99, 99, 9)
)
def _(n, c, h, w):
    args = uniform(n, h, w, c), output(n, c, h, w), c, h, w
    geometry = covering(n * c * h * w, 256)
    return Problem(args, lambda x: x.permute(0, 3, 1, 2), tolerance=0, **geometry)


@cube(launch=True)
def split_heads(
    x: Array[F], out: Array[F], tokens: int, heads: Comptime[int], depth: Comptime[int]
):
    rest, d = divmod(ABSOLUTE_POS, depth)
    rest, t = divmod(rest, tokens)
    b, h = divmod(rest, heads)
    out[ABSOLUTE_POS] = x[((b * tokens + t) * heads + h) * depth + d]


@case("permutations", split_heads, b=(64, 16, 2), t=(2000, 2000, 11), h=(12, 12, 3), d=(64, 64, 6))
def _(b, t, h, d):
    args = uniform(b, t, h, d, dtype="float16"), output(b, h, t, d, dtype="float16"), t, h, d
    return Problem(args, lambda x: x.transpose(1, 2), extent=b * t * h * d, tolerance=0)


@cube(launch=True)
def reverse_axes(x: Tensor[f32], out: Tensor[f32]):
    rest, k = divmod(ABSOLUTE_POS, x.shape[2])
    i, j = divmod(rest, x.shape[1])
    out[k, j, i] = x[i, j, k]


@case("permutations", reverse_axes, a=(384, 256, 7), b=(300, 200, 5), c=(416, 240, 11))
def _(a, b, c):
    args = uniform(a, b, c), output(c, b, a)
    return Problem(args, lambda x: x.permute(2, 1, 0), extent=a * b * c, tolerance=0)


@cube(launch=True)
def batched_transpose(x: Tensor[f32], out: Tensor[f32]):
    b, i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    out[b, j, i] = x[b, i, j]


@case("permutations", batched_transpose, b=(600, 150, 3), m=(250, 250, 13), n=(333, 333, 9))
def _(b, m, n):
    args = uniform(b, m, n), output(b, n, m)
    return Problem(args, lambda x: x.mT, extent=(b, m, n), tolerance=0)


@cube(launch=True)
def pixel_shuffle(x: Tensor[f32], out: Tensor[f32], factor: int):
    rest, column = divmod(ABSOLUTE_POS, out.shape[2])
    c, row = divmod(rest, out.shape[1])
    i, down = divmod(row, factor)
    j, right = divmod(column, factor)
    out[c, row, column] = x[(c * factor + down) * factor + right, i, j]


@case("permutations", pixel_shuffle, c=(24, 6, 3), h=(540, 540, 5), w=(960, 960, 7))
def _(c, h, w):
    args = uniform(4 * c, h, w), output(c, 2 * h, 2 * w), 2
    return Problem(args, lambda x: torch.pixel_shuffle(x, 2), extent=4 * c * h * w, tolerance=0)


@cube(launch=True)
def to_patches(images: Tensor[f32], out: Array[f32], patch: Comptime[int]):
    rest, j = divmod(ABSOLUTE_POS, patch)
    rest, i = divmod(rest, patch)
    rest, c = divmod(rest, images.shape[1])
    rest, column = divmod(rest, images.shape[3] // patch)
    n, row = divmod(rest, images.shape[2] // patch)
    out[ABSOLUTE_POS] = images[n, c, row * patch + i, column * patch + j]


@case("permutations", to_patches, n=(320, 80, 2), across=(14, 14, 3), patch=(16, 16, 5))
def _(n, across, patch):
    images = uniform(n, 3, across * patch, across * patch)
    return Problem(
        (images, output(images.size), patch),
        lambda x: x.reshape(n, 3, across, patch, across, patch).permute(0, 2, 4, 1, 3, 5),
        extent=images.size,
        tolerance=0,
    )


@cube(launch=True)
def to_colour_planes(image: Array[u8], planes: Array[u8], height: int, width: int):
    pixel, channel = divmod(ABSOLUTE_POS, 3)
    y, x = divmod(pixel, width)
    planes[(channel * height + y) * width + x] = image[ABSOLUTE_POS]


@case("permutations", to_colour_planes, h=(6000, 3000, 13), w=(8000, 4000, 21))
def _(h, w):
    args = integers(h, w, 3, high=256, dtype="uint8"), output(3, h, w, dtype="uint8"), h, w
    return Problem(args, lambda image: image.permute(2, 0, 1), extent=3 * h * w)
