"""A unit for each row of a matrix; and a few units, each with a long nest of loops."""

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
    Array,
    Comptime,
    Tensor,
    cube,
    f16,
    f32,
    i8,
    i32,
    u8,
)

MATRIX = {"rows": (32768, 4096, 37), "n": (2048, 2048, 53)}
ODD_MATRIX = {"rows": (50_001, 10_001, 41), "n": (1001, 1001, 47)}
QUANTISED = {"rows": (28672, 4096, 19), "blocks": (256, 128, 3)}
LONG_SUM = 2e-3  # the tolerance for some 10^5 numbers, added in order in f32


@cube(launch=True)
def suffix_sums(x: Tensor[f32], out: Tensor[f32]):
    row, total = ABSOLUTE_POS, 0.0
    for j in range(x.shape[1] - 1, -1, -1):
        total += x[row, j]
        out[row, j] = total


@case("rows", suffix_sums, **MATRIX)
def _(rows, n):
    args = uniform(rows, n), output(rows, n)
    return Problem(args, lambda x: x.flip(1).cumsum(1).flip(1), extent=rows)


@cube(launch=True)
def horner(coefficients: Array[f32], at: Array[f32], out: Array[f32], n: int):
    row = ABSOLUTE_POS
    if row < len(out):
        value = 0.0
        for j in reversed(range(n)):
            value = value * at[row] + coefficients[row * n + j]
        out[row] = value


@case("rows", horner, **ODD_MATRIX)
def _(rows, n):
    return Problem(
        (uniform(rows, n), uniform(rows, low=0.99), output(rows), n),
        lambda c, at: (c * at[:, None] ** torch.arange(n, device=c.device)).sum(1),
        **covering(rows, 128),
    )


@cube(launch=True)
def image_energy(x: Tensor[f32], out: Array[f32]):
    n, total = ABSOLUTE_POS, 0.0
    for i in range(x.shape[1]):
        for j in range(x.shape[2]):
            total += x[n, i, j] ** 2
    out[n] = total


@case("rows", image_energy, images=(70_000, 14_000, 43), side=(28, 28, 7))
def _(images, side):
    args = uniform(images, side, side), output(images)
    return Problem(args, lambda x: x.square().sum((1, 2)), extent=images)


@cube(launch=True)
def layer_norm(x: Tensor[f32], gain: Array[f32], bias: Array[f32], out: Tensor[f32]):
    row, n = ABSOLUTE_POS, x.shape[1]
    mean = sum(x[row, j] for j in range(n)) / n
    variance = sum((x[row, j] - mean) ** 2 for j in range(n)) / n
    scale = 1 / math.sqrt(variance + 1e-5)
    for j in range(n):
        out[row, j] = (x[row, j] - mean) * scale * gain[j] + bias[j]


@case("rows", layer_norm, rows=(65536, 8192, 37), n=(768, 768, 53))
def _(rows, n):
    return Problem(
        (uniform(rows, n), uniform(n), uniform(n), output(rows, n)),
        lambda x, gain, bias: torch.layer_norm(x, (n,), gain, bias),
        extent=rows,
    )


@cube(launch=True)
def cross_entropy(logits: Tensor[f32], labels: Array[i32], loss: Array[f32]):
    row = logits[ABSOLUTE_POS]
    top = row.max()
    total = 0.0
    for v in row:
        total += math.exp(v - top)
    loss[ABSOLUTE_POS] = top + math.log(total) - row[labels[ABSOLUTE_POS]]


@case("rows", cross_entropy, rows=(8192, 1024, 29), n=(10_007, 10_007, 61))
def _(rows, n):
    return Problem(
        (uniform(rows, n, low=-4, high=4), integers(rows, high=n), output(rows)),
        lambda x, labels: x.logsumexp(1) - x.gather(1, labels.long()[:, None])[:, 0],
        extent=rows,
        steps=rows * n * (3 + COSTLY),
    )


@cube(launch=True)
def kl_divergence(p: Array[f32], q: Array[f32], out: Array[f32], n: Comptime[int]):
    start = ABSOLUTE_POS * n
    out[ABSOLUTE_POS] = sum(p[i] * math.log(p[i] / q[i]) for i in range(start, start + n))


@case("rows", kl_divergence, rows=(16384, 2048, 31), n=(3000, 3000, 45))
def _(rows, n):
    return Problem(
        (uniform(rows, n, low=0.01), uniform(rows, n, low=0.01), output(rows), n),
        lambda p, q: (p * (p / q).log()).sum(1),
        extent=rows,
        steps=rows * n * (1 + 2 * COSTLY),
    )


@cube(launch=True)
def cosine_similarity(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    batch, token = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    dot, aa, bb = 0.0, 0.0, 0.0
    for u, v in zip(a[batch, token], b[batch, token]):  # noqa: B905
        dot += u * v
        aa += u * u
        bb += v * v
    out[batch, token] = dot / math.sqrt(aa * bb)


@case("rows", cosine_similarity, b=(64, 16, 5), t=(1500, 1000, 9), n=(384, 384, 27))
def _(b, t, n):
    args = uniform(b, t, n), uniform(b, t, n), output(b, t)
    return Problem(args, lambda a, b: torch.cosine_similarity(a, b, 2), extent=(b, t))


@cube(launch=True)
def row_argmax(x: Tensor[f32], out: Array[i32]):
    row, best = ABSOLUTE_POS, 0
    top = x[row, 0]
    for j in range(1, x.shape[1]):
        if x[row, j] > top:
            best, top = j, x[row, j]
    out[row] = best


@case("rows", row_argmax, **ODD_MATRIX)
def _(rows, n):
    args = uniform(rows, n), output(rows, dtype="int32")
    return Problem(args, lambda x: x.argmax(1), extent=rows)


@cube(launch=True)
def matvec_q8(weights: Tensor[i8], scales: Tensor[f16], x: Array[f32], out: Array[f32]):
    row, acc = ABSOLUTE_POS, 0.0
    for block in range(scales.shape[1]):
        partial = 0.0
        for j in range(32):
            partial += f32(weights[row, block * 32 + j]) * x[block * 32 + j]
        acc += f32(scales[row, block]) * partial
    out[row] = acc


@case("rows", matvec_q8, **QUANTISED)
def _(rows, blocks):
    def reference(weights, scales, x):
        return ((weights * x).reshape(rows, blocks, 32).sum(2) * scales).sum(1)

    weights = integers(rows, 32 * blocks, low=-127, high=128, dtype="int8")
    args = weights, uniform(rows, blocks, dtype="float16"), uniform(32 * blocks), output(rows)
    return Problem(args, reference, extent=rows, steps=2 * weights.size)


@cube(launch=True)
def matvec_q4(packed: Array[u8], scales: Array[f32], x: Array[f32], out: Array[f32]):
    row, blocks = ABSOLUTE_POS, len(x) // 32
    if row >= len(out):
        return
    acc = 0.0
    for block in range(blocks):
        scale = scales[row * blocks + block]
        for j in range(16):
            byte = i32(packed[(row * blocks + block) * 16 + j])
            acc += scale * f32((byte & 15) - 8) * x[block * 32 + j]
            acc += scale * f32((byte >> 4) - 8) * x[block * 32 + j + 16]
    out[row] = acc


@case("rows", matvec_q4, **QUANTISED)
def _(rows, blocks):
    def reference(packed, scales, x):
        weights = torch.cat([packed & 15, packed >> 4], 2).char() - 8
        return ((weights * x.reshape(blocks, 32)).sum(2) * scales).sum(1)

    packed = integers(rows, blocks, 16, high=256, dtype="uint8")
    args = packed, uniform(rows, blocks), uniform(32 * blocks), output(rows)
    # Each weight is unpacked, converted, scaled and multiplied.
    return Problem(args, reference, steps=4 * 2 * packed.size, **covering(rows, 64))


def _first(hits):
    """Where each row is first true, or its length."""
    return torch.where(hits.any(1), hits.byte().argmax(1), hits.shape[1])


@cube(launch=True)
def first_above(x: Tensor[f32], out: Array[i32], limit: f32):
    row, found = ABSOLUTE_POS, x.shape[1]
    for j in range(x.shape[1]):
        if x[row, j] > limit:
            found = j
            break
    out[row] = found


@case("rows", first_above, ragged=True, rows=(65536, 8192, 37), n=(2048, 2048, 53))
def _(rows, n):
    limit = 1 - 2.0 ** (2 - n.bit_length())  # a row has one item above it, on average
    return Problem(
        (uniform(rows, n), output(rows, dtype="int32"), limit),
        lambda x: _first(x > limit),
        extent=rows,
        nbytes=lambda found: 4 * (found + 2).sum(),
    )


@cube(launch=True)
def sample_from_weights(weights: Array[f32], draws: Array[f32], out: Array[i32], n: int):
    row = ABSOLUTE_POS
    total, j = 0.0, 0
    while j < n:
        total += weights[row * n + j]
        if total > draws[row]:
            break
        j += 1
    out[row] = j


@case("rows", sample_from_weights, ragged=True, rows=(100_000, 16_000, 41), n=(1000, 1000, 47))
def _(rows, n):
    draws = uniform(rows, low=0, high=n / 2)
    return Problem(
        (uniform(rows, n, low=0), draws, output(rows, dtype="int32"), n),
        lambda weights, draws: _first(weights.cumsum(1) > draws[:, None]),
        extent=rows,
        nbytes=lambda found: 4 * (found + 3).sum(),
        outliers=2e-3,
    )


@cube(launch=True)
def channel_means(x: Tensor[f32], means: Array[f32]):
    c, total = ABSOLUTE_POS, 0.0
    for n in range(x.shape[0]):
        for i in range(x.shape[2]):
            for j in range(x.shape[3]):
                total += x[n, c, i, j]
    means[c] = total / (x.shape[0] * x.shape[2] * x.shape[3])


@case("few", channel_means, n=(64, 16, 3), c=(256, 256, 5), side=(56, 56, 9))
def _(n, c, side):
    args = uniform(n, c, side, side), output(c)
    return Problem(args, lambda x: x.mean((0, 2, 3)), extent=c, tolerance=LONG_SUM)


@cube(launch=True)
def channel_moments(x: Array[f32], means: Array[f32], variances: Array[f32], pixels: int):
    c, channels = ABSOLUTE_POS, len(means)
    if c < channels:
        total, squares = 0.0, 0.0
        for p in range(pixels):
            v = x[p * channels + c]
            total += v
            squares += v * v
        means[c] = total / pixels
        variances[c] = squares / pixels - (total / pixels) ** 2


@case("few", channel_moments, pixels=(500_003, 125_003, 211), c=(96, 96, 5))
def _(pixels, c):
    return Problem(
        (uniform(pixels, c), output(c), output(c), pixels),
        lambda x: (x.mean(0), x.var(0, correction=0)),
        tolerance=LONG_SUM,
        **covering(c, 32),
    )


@cube(launch=True)
def squared_errors(a: Tensor[f32], b: Tensor[f32], out: Tensor[f32]):
    n, c = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[n, c] = sum(
        (a[n, c, i, j] - b[n, c, i, j]) ** 2 for i in range(a.shape[2]) for j in range(a.shape[3])
    )


@case("few", squared_errors, n=(40, 10, 2), h=(480, 480, 11), w=(641, 641, 13))
def _(n, h, w):
    return Problem(
        (uniform(n, 3, h, w), uniform(n, 3, h, w), output(n, 3)),
        lambda a, b: (a - b).square().sum((2, 3)),
        extent=(3, n),
        tolerance=LONG_SUM,
    )


@cube(launch=True)
def signal_peaks(signals: Tensor[f32], peaks: Array[f32]):
    peak = 0.0
    for sample in signals[ABSOLUTE_POS]:
        peak = max(peak, abs(sample))
    peaks[ABSOLUTE_POS] = peak


@case("few", signal_peaks, signals=(48, 12, 3), n=(1_000_001, 1_000_001, 307))
def _(signals, n):
    args = uniform(signals, n), output(signals)
    return Problem(args, lambda x: x.abs().amax(1), extent=signals, tolerance=0)


@cube(launch=True)
def bias_gradient(upstream: Array[f32], out: Array[f32], batch: int, length: Comptime[int]):
    c, total = ABSOLUTE_POS, 0.0
    for i in range(batch * length):
        n, t = divmod(i, length)
        total += upstream[(n * len(out) + c) * length + t]
    out[c] = total


@case("few", bias_gradient, batch=(100, 25, 5), c=(500, 500, 7), length=(1000, 1000, 19))
def _(batch, c, length):
    args = uniform(batch, c, length), output(c), batch, length
    return Problem(args, lambda x: x.sum((0, 2)), extent=c, tolerance=LONG_SUM)
