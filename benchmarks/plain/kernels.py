"""Kernels as a beginner would write them: one unit for each item or row, and no tuning."""

import math

from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    Array,
    Comptime,
    F,
    Tensor,
    atomic_add,
    cube,
    f32,
    i32,
)
from probes.matvec import dsl_matvec


@cube(launch_unchecked=True, reassociate=True)
def matvec_reassociated(
    w: Array[F], x: Array[F], out: Array[F], k: Comptime[int], rows: Comptime[int]
):
    dsl_matvec(w, x, out, k, rows)


@cube(launch_unchecked=True)
def saxpy(a: f32, x: Array[F], y: Array[F], out: Array[F]):
    i = ABSOLUTE_POS
    if i < len(out):
        out[i] = a * x[i] + y[i]


@cube(launch_unchecked=True)
def gelu(x: Array[F], out: Array[F]):
    i = ABSOLUTE_POS
    if i < len(out):
        v = f32(x[i])
        out[i] = 0.5 * v * (1 + math.erf(v * math.sqrt(0.5)))


@cube(launch_unchecked=True)
def bias_add(x: Tensor[F], bias: Array[F], out: Tensor[F]):
    """For `forall((columns, rows))`."""
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[row, column] = x[row, column] + bias[column]


@cube(launch_unchecked=True, reassociate=True)
def softmax(x: Tensor[F], out: Tensor[F]):
    """For `forall(rows)`."""
    row, columns = ABSOLUTE_POS, x.shape[1]
    top = -math.inf
    for j in range(columns):
        top = max(top, x[row, j])
    total = 0.0
    for j in range(columns):
        total += math.exp(x[row, j] - top)
    for j in range(columns):
        out[row, j] = math.exp(x[row, j] - top) / total


@cube(launch_unchecked=True, reassociate=True)
def rms_norm(x: Tensor[F], weight: Array[F], out: Tensor[F], eps: f32):
    """For `forall(rows)`."""
    row, columns = ABSOLUTE_POS, x.shape[1]
    squares = 0.0
    for j in range(columns):
        squares += x[row, j] * x[row, j]
    scale = 1 / math.sqrt(squares / columns + eps)
    for j in range(columns):
        out[row, j] = x[row, j] * scale * weight[j]


@cube(launch_unchecked=True)
def stencil(u: Tensor[F], out: Tensor[F]):
    """For `forall((columns, rows))`. The border of `out` stays as it is."""
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = 0.2 * (u[i, j] + u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@cube(launch_unchecked=True)
def transpose(x: Tensor[F], out: Tensor[F]):
    """For `forall((columns, rows))` of `x`."""
    i, j = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[j, i] = x[i, j]


@cube(launch_unchecked=True)
def flat_stencil(u: Array[F], out: Array[F], h: int, w: int):
    i = ABSOLUTE_POS
    r, c = i // w, i % w
    if 0 < r < h - 1 and 0 < c < w - 1:
        out[i] = 0.2 * (u[i] + u[i - w] + u[i + w] + u[i - 1] + u[i + 1])


@cube(launch_unchecked=True)
def flat_transpose(x: Array[F], out: Array[F], h: int, w: int):
    i = ABSOLUTE_POS
    if i < h * w:
        r, c = divmod(i, w)
        out[c * h + r] = x[i]


@cube(launch_unchecked=True)
def atomic_sum(x: Array[F], out: Array[F]):
    if ABSOLUTE_POS < len(x):
        atomic_add(out, 0, x[ABSOLUTE_POS])


@cube(launch_unchecked=True)
def column_sums(x: Tensor[F], out: Array[F]):
    """For `forall(columns)`."""
    total = 0.0
    for row in range(x.shape[0]):
        total += x[row, ABSOLUTE_POS]
    out[ABSOLUTE_POS] = total


@cube(launch_unchecked=True, reassociate=True)
def column_sums_reassociated(x: Tensor[F], out: Array[F]):
    column_sums(x, out)


@cube(launch_unchecked=True)
def histogram(x: Array[F], counts: Array[i32], low: f32, high: f32):
    i = ABSOLUTE_POS
    if i < len(x) and low <= x[i] < high:
        place = (x[i] - low) * (len(counts) / (high - low))
        atomic_add(counts, min(int(place), len(counts) - 1), 1)


@cube(launch_unchecked=True)
def mandelbrot(out: Tensor[i32], most: i32):
    """For `forall((columns, rows))`."""
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    re = -2.0 + 3.0 * column / out.shape[1]
    im = -1.5 + 3.0 * row / out.shape[0]
    x, y, steps = 0.0, 0.0, 0
    while steps < most and x * x + y * y <= 4.0:
        x, y = x * x - y * y + re, 2.0 * x * y + im
        steps += 1
    out[row, column] = steps


@cube
def normal_cdf(x):
    return 0.5 * (1 + math.erf(x * math.sqrt(0.5)))


@cube(launch_unchecked=True)
def black_scholes(
    spot: Array[F],
    strike: Array[F],
    years: Array[F],
    call: Array[F],
    put: Array[F],
    rate: f32,
    volatility: f32,
):
    i = ABSOLUTE_POS
    if i < len(spot):
        s, k, t = spot[i], strike[i], years[i]
        spread = volatility * math.sqrt(t)
        d1 = (math.log(s / k) + (rate + 0.5 * volatility * volatility) * t) / spread
        discounted = k * math.exp(-rate * t)
        price = s * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
        call[i] = price
        put[i] = price - s + discounted
