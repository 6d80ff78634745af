"""Convolution layers, beside cuDNN, and attention, beside torch's, both in f32."""

import math

from benchmarks.plain.suite.cases import Library, Problem, case, covering, output, torch, uniform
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
    local,
)


def convolution(args, steps, convolve, reference=None, **geometry):
    library = Library("cuDNN", convolve)
    return Problem(args, reference or convolve, library=library, steps=steps, **geometry)


@cube(launch=True)
def conv3x3(x: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    n, k = divmod(ABSOLUTE_POS_Z, w.shape[0])
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = 0.0
    for c in range(x.shape[1]):
        for r in range(3):
            for s in range(3):
                i, j = row + r - 1, column + s - 1
                if 0 <= i < x.shape[2] and 0 <= j < x.shape[3]:
                    acc += x[n, c, i, j] * w[k, c, r, s]
    out[n, k, row, column] = acc


@case("convolution", conv3x3, n=(32, 2, 2), c=(128, 64, 5), k=(128, 64, 7), side=(56, 56, 9))
def _(n, c, k, side):
    return convolution(
        (uniform(n, c, side, side), uniform(k, c, 3, 3), output(n, k, side, side)),
        n * k * side * side * c * 9,
        lambda x, w: torch.conv2d(x, w, padding=1),
        extent=(side, side, n * k),
    )


@cube(launch=True)
def conv_flat(
    x: Array[f32],
    w: Array[f32],
    bias: Array[f32],
    out: Array[f32],
    channels: int,
    height: int,
    width: int,
    size: int,
):
    if ABSOLUTE_POS >= len(out):
        return
    rest, column = divmod(ABSOLUTE_POS, width)
    rest, row = divmod(rest, height)
    n, k = divmod(rest, len(bias))
    acc = bias[k]
    for c in range(channels):
        for r in range(size):
            for s in range(size):
                i, j = row + r - size // 2, column + s - size // 2
                if i < 0 or i >= height or j < 0 or j >= width:
                    continue
                pixel = x[((n * channels + c) * height + i) * width + j]
                acc += pixel * w[((k * channels + c) * size + r) * size + s]
    out[ABSOLUTE_POS] = max(acc, 0.0)


@case("convolution", conv_flat, n=(64, 4, 2), c=(48, 24, 3), k=(128, 64, 5), h=(27, 27, 7), size=5)
def _(n, c, k, h, size):
    w = h + 4
    inputs = uniform(n, c, h, w), uniform(k, c, size, size), uniform(k)
    return convolution(
        (*inputs, output(n, k, h, w), c, h, w, size),
        n * k * h * w * c * size * size,
        lambda x, w, _: torch.conv2d(x, w, padding=size // 2),
        lambda x, w, bias: torch.conv2d(x, w, bias, padding=size // 2).relu(),
        **covering(n * k * h * w, 256),
    )


@cube(launch=True)
def conv_channels_last(x: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    k, column = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    n, row = divmod(ABSOLUTE_POS_Z, out.shape[1])
    acc = 0.0
    for r in range(w.shape[0]):
        for s in range(w.shape[1]):
            i, j = row + r - 1, column + s - 1
            if 0 <= i < x.shape[1] and 0 <= j < x.shape[2]:
                for c in range(x.shape[3]):
                    acc += x[n, i, j, c] * w[r, s, c, k]
    out[n, row, column, k] = acc


@case("convolution", conv_channels_last, n=(64, 4, 2), c=(128, 96, 5), side=(28, 28, 7))
def _(n, c, side):
    def for_torch(x, w):
        filters = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return x.permute(0, 3, 1, 2), filters

    def convolve(x, w):
        return torch.conv2d(x, w, padding=1)

    return Problem(
        (uniform(n, side, side, c), uniform(3, 3, c, c), output(n, side, side, c)),
        lambda x, w: convolve(*for_torch(x, w)).permute(0, 2, 3, 1),
        extent=(c, side, n * side),
        library=Library("cuDNN", convolve, for_torch),
        steps=n * side * side * c * c * 9,
    )


@cube(launch=True)
def conv_strided(
    x: Tensor[f32],
    w: Tensor[f32],
    out: Tensor[f32],
    size: Comptime[int],
    stride: Comptime[int],
    padding: Comptime[int],
):
    n, k = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y
    row, column = divmod(ABSOLUTE_POS_X, out.shape[3])
    top, left = row * stride - padding, column * stride - padding
    out[n, k, row, column] = sum(
        x[n, c, top + r, left + s] * w[k, c, r, s]
        for c in range(x.shape[1])
        for r in range(size)
        for s in range(size)
        if 0 <= top + r < x.shape[2] and 0 <= left + s < x.shape[3]
    )


@case("convolution", conv_strided, n=(48, 2, 2), k=(64, 64, 5), side=(224, 224, 13))
def _(n, k, side):
    half = (side + 1) // 2
    return convolution(
        (uniform(n, 3, side, side), uniform(k, 3, 7, 7), output(n, k, half, half), 7, 2, 3),
        n * k * half * half * 3 * 49,
        lambda x, w: torch.conv2d(x, w, stride=2, padding=3),
        extent=(half * half, k, n),
    )


@cube(launch=True)
def conv1d_causal(x: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    n, k, t = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    acc = 0.0
    for c in range(w.shape[1]):
        for tap in range(w.shape[2]):
            at = t + tap - (w.shape[2] - 1)
            acc += w[k, c, tap] * (x[n, c, at] if at >= 0 else 0.0)
    out[n, k, t] = acc


@case("convolution", conv1d_causal, n=(16, 4, 3), c=(192, 96, 5), length=(3001, 1001, 23))
def _(n, c, length):
    return convolution(
        (uniform(n, c, length), uniform(c, c, 5), output(n, c, length)),
        n * c * length * c * 5,
        lambda x, w: torch.conv1d(x, w, padding=4)[..., :length],
        extent=(n, c, length),
    )


@cube(launch=True)
def conv_depthwise(x: Tensor[f32], w: Tensor[f32], out: Tensor[f32]):
    n, c = divmod(ABSOLUTE_POS_Z, x.shape[1])
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = 0.0
    for i in range(max(row - 1, 0), min(row + 2, x.shape[2])):
        for j in range(max(column - 1, 0), min(column + 2, x.shape[3])):
            acc += x[n, c, i, j] * w[c, i - row + 1, j - column + 1]
    out[n, c, row, column] = acc


@case("convolution", conv_depthwise, n=(32, 8, 2), c=(96, 96, 5), side=(112, 112, 11))
def _(n, c, side):
    return convolution(
        (uniform(n, c, side, side), uniform(c, 3, 3), output(n, c, side, side)),
        n * c * side * side * 9,
        lambda x, w: torch.conv2d(x, w[:, None], padding=1, groups=c),
        extent=(side, side, n * c),
    )


def attention_of(shape, extras=(), causal=False, tokens_axis=2, **geometry):
    """`shape` is (batch, heads, tokens, depth), or has the tokens before the heads."""

    def heads_first(x):
        return x.transpose(tokens_axis, 2)

    def reference(*inputs):
        q, k, v = map(heads_first, inputs)
        scores = q @ k.mT / math.sqrt(shape[-1])
        if causal:
            scores += torch.full_like(scores[0, 0], -math.inf).triu(1)
        return heads_first(scores.softmax(-1) @ v)

    def library(*inputs):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*map(heads_first, inputs), is_causal=causal)

    return Problem(
        (*(uniform(*shape, low=-2, high=2) for _ in "qkv"), output(*shape), *extras),
        reference,
        library=Library("torch attention", library),
        steps=math.prod(shape) * shape[tokens_axis] * (1 if causal else 2),
        **geometry,
    )


@cube(launch=True)
def attention(
    q: Tensor[f32], k: Tensor[f32], v: Tensor[f32], out: Tensor[f32], depth: Comptime[int]
):
    b, h, i = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc = local(f32, depth)
    for d in range(depth):
        acc[d] = 0.0
    top, total = -math.inf, 0.0
    for j in range(k.shape[2]):
        score = 0.0
        for d in range(depth):
            score += q[b, h, i, d] * k[b, h, j, d]
        score *= 1 / math.sqrt(depth)
        new_top = max(top, score)
        fade, weight = math.exp(top - new_top), math.exp(score - new_top)
        total = total * fade + weight
        for d in range(depth):
            acc[d] = acc[d] * fade + weight * v[b, h, j, d]
        top = new_top
    for d in range(depth):
        out[b, h, i, d] = acc[d] / total


@case(
    "attention",
    attention,
    name="attention_odd",
    b=(16, 1, 2),
    h=(12, 12, 3),
    n=(577, 577, 19),
    depth=(40, 40, 5),
)
@case("attention", attention, b=(8, 1, 2), h=(16, 8, 3), n=(1024, 512, 21), depth=(64, 64, 8))
def _(b, h, n, depth):
    return attention_of((b, h, n, depth), (depth,), extent=(n, h, b))


@cube(launch=True)
def attention_causal_flat(
    q: Array[f32], k: Array[f32], v: Array[f32], out: Array[f32], n: int, depth: Comptime[int]
):
    row = ABSOLUTE_POS
    if row >= len(out) // depth:
        return
    head, i = divmod(row, n)
    acc = local(f32, depth)
    acc.fill(0.0)
    top, total = -math.inf, 0.0
    for j in range(i + 1):
        key = (head * n + j) * depth
        score = sum(q[row * depth + d] * k[key + d] for d in range(depth)) / math.sqrt(depth)
        if score > top:
            fade = math.exp(top - score)
            total *= fade
            for d in range(depth):
                acc[d] *= fade
            top = score
        weight = math.exp(score - top)
        total += weight
        for d in range(depth):
            acc[d] += weight * v[key + d]
    for d in range(depth):
        out[row * depth + d] = acc[d] / total


@case(
    "attention",
    attention_causal_flat,
    b=(8, 1, 2),
    h=(16, 8, 3),
    n=(1024, 512, 21),
    depth=(64, 64, 6),
)
def _(b, h, n, depth):
    return attention_of((b, h, n, depth), (n, depth), causal=True, **covering(b * h * n, 128))


@cube(launch=True)
def attention_tokens_first(
    q: Tensor[f32],
    k: Tensor[f32],
    v: Tensor[f32],
    out: Tensor[f32],
    scale: f32,
    depth: Comptime[int],
):
    h, i, b = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    query, acc = local(f32, depth), local(f32, depth)
    for d in range(depth):
        query[d] = q[b, i, h, d] * scale
        acc[d] = 0.0
    top, total = -math.inf, 0.0
    for j in range(k.shape[1]):
        score = query @ k[b, j, h]
        new_top = max(top, score)
        fade, weight = math.exp(top - new_top), math.exp(score - new_top)
        for d in range(depth):
            acc[d] = fade * acc[d] + weight * v[b, j, h, d]
        top, total = new_top, fade * total + weight
    for d in range(depth):
        out[b, i, h, d] = acc[d] / total


@case(
    "attention",
    attention_tokens_first,
    b=(16, 2, 2),
    h=(12, 8, 3),
    n=(1000, 500, 17),
    depth=(32, 32, 7),
)
def _(b, h, n, depth):
    extras = 1 / math.sqrt(depth), depth
    return attention_of((b, n, h, depth), extras, tokens_axis=1, extent=(h, n, b))
