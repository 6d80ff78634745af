"""Held-out kernels that arithmetic bounds: products, all pairs, convolutions and attention.

They were written without sight of the scheduler. Neither it nor its cost model is tuned on them.
"""

import itertools
import math

import numpy as np

from benchmarks.plain.suite.cases import (
    COSTLY,
    Library,
    Problem,
    covering,
    held_out,
    in_chunks,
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
    F,
    Tensor,
    bf16,
    cube,
    f32,
    local,
)


@cube(launch=True)
def orbital_transform(integrals: Tensor[F], orbitals: Tensor[F], out: Tensor[F]):
    """Quantum chemistry: takes one index of three-centre integrals to molecular orbitals."""
    aux, mu, a = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    value = 0.0
    for nu in range(len(orbitals)):
        value = value + orbitals[nu, a] * integrals[aux, mu, nu]
    out[aux, mu, a] = value


@held_out("products", orbital_transform, aux=(920, 60, 5), n=(264, 264, 19), kept=(171, 171, 13))
def _(aux, n, kept):
    def multiply(integrals, orbitals):
        return integrals.reshape(aux * n, n) @ orbitals

    return Problem(
        (uniform(aux, n, n), uniform(n, kept), output(aux, n, kept)),
        multiply,
        extent=(aux, n, kept),
        library=Library("cuBLAS", multiply),
        steps=aux * n * n * kept,
    )


@cube(launch=True)
def scenario_losses(returns: Tensor[f32], holdings: Tensor[f32], margin: Array[f32], loss: Tensor):
    """Finance: what each account loses beyond its margin, in each scenario."""
    scenario, account = divmod(ABSOLUTE_POS, len(holdings))
    profit = np.dot(returns[scenario], holdings[account])
    loss[scenario, account] = max(-profit - margin[account], 0.0)


@held_out("products", scenario_losses, m=(10_000, 1000, 31), n=(1500, 600, 23), k=(750, 500, 21))
def _(m, n, k):
    return Problem(
        (uniform(m, k), uniform(n, k), uniform(n, low=0), output(m, n)),
        lambda returns, holdings, margin: (-(returns @ holdings.T) - margin).clamp(min=0),
        extent=m * n,
        library=Library("cuBLAS", lambda returns, holdings, _: returns @ holdings.T),
        steps=m * n * k,
    )


@cube(launch=True)
def down_projection(h: Tensor[bf16], weight: Tensor[bf16], skip: Tensor[bf16], out: Tensor[bf16]):
    """A transformer's second feed-forward layer, with its residual connection."""
    token, feature = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if token >= out.shape[0] or feature >= out.shape[1]:
        return
    total = 0.0
    for i, activation in enumerate(h[token]):
        total += activation * weight[feature, i]
    out[token, feature] = skip[token, feature] + total


@held_out("products16", down_projection, m=(3000, 500, 27), n=(1280, 640, 22), k=(5120, 1280, 40))
def _(m, n, k):
    inputs = [uniform(*shape, dtype="bfloat16") for shape in ((m, k), (n, k), (m, n))]
    return Problem(
        (*inputs, output(m, n, dtype="bfloat16")),
        lambda h, weight, skip: skip + h @ weight.T,
        library=Library("cuBLAS", lambda h, weight, _: h @ weight.T),
        steps=m * n * k,
        tolerance=1e-2,
        **covering((n, m), (16, 16)),
    )


@cube(launch=True)
def interpolate_rainfall(gauges: Tensor[f32], rain: Array[f32], sites: Tensor[f32], out: Array):
    """Geostatistics: a mean of all the gauges, weighted by their inverse squared distance."""
    x, y = sites[ABSOLUTE_POS]
    weighted = weights = 0.0
    for g in range(len(rain)):
        w = 1.0 / ((gauges[g, 0] - x) ** 2 + (gauges[g, 1] - y) ** 2 + 1e-6)
        weighted += w * rain[g]
        weights += w
    out[ABSOLUTE_POS] = weighted / weights


@held_out("pairs", interpolate_rainfall, n=(400_000, 30_000, 173), m=(3500, 1500, 43))
def _(n, m):
    def reference(gauges, rain, sites):
        def estimate(chunk):
            w = 1 / ((chunk[:, None] - gauges).square().sum(-1) + 1e-6)
            return w @ rain / w.sum(1)

        return in_chunks(estimate, sites, 2 * m)

    args = uniform(m, 2), uniform(m, low=0, high=50), uniform(n, 2), output(n)
    return Problem(args, reference, extent=n, steps=n * m * (6 + COSTLY))


@cube(launch=True)
def bray_curtis(abundance: Tensor[f32], out: Tensor[f32]):
    """Ecology: the dissimilarity of every two samples."""
    i, j = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    differing, total = 0.0, 0.0
    for u, v in zip(abundance[i], abundance[j], strict=True):
        differing += abs(u - v)
        total += u + v
    out[i, j] = differing / total if total > 0 else 0.0


@held_out("pairs", bray_curtis, n=(3100, 600, 33), species=(650, 300, 17))
def _(n, species):
    def reference(abundance):
        differing = in_chunks(
            lambda chunk: (chunk[:, None] - abundance).abs().sum(-1), abundance, n * species
        )
        totals = abundance.sum(1)
        return differing / (totals[:, None] + totals)

    args = uniform(n, species, low=0, high=100), output(n, n)
    return Problem(args, reference, extent=(n, n), steps=n * n * (4 * species + COSTLY))


@cube(launch=True)
def atrous_conv(x: Tensor[f32], w: Tensor[f32], bias: Array[f32], y: Tensor[f32], rate: int):
    """Segmentation: a dilated 3x3 layer that keeps the image's size, and a ReLU."""
    col, row = ABSOLUTE_POS_X, ABSOLUTE_POS_Y
    image, oc = divmod(ABSOLUTE_POS_Z, w.shape[0])
    _, channels, height, width = x.shape
    acc = bias[oc]
    for ky in range(3):
        for kx in range(3):
            r, c = row + (ky - 1) * rate, col + (kx - 1) * rate
            if r < 0 or r >= height or c < 0 or c >= width:
                continue
            for ic in range(channels):
                acc += x[image, ic, r, c] * w[oc, ic, ky, kx]
    y[image, oc, row, col] = max(acc, 0.0)


@held_out("convolution", atrous_conv, n=(8, 1, 2), c=(256, 96, 5), k=(128, 48, 6), side=(65, 65, 9))
def _(n, c, k, side):
    def convolve(x, w, bias=None):
        return torch.conv2d(x, w, bias, padding=2, dilation=2)

    return Problem(
        (uniform(n, c, side, side), uniform(k, c, 3, 3), uniform(k), output(n, k, side, side), 2),
        lambda x, w, bias: convolve(x, w, bias).relu(),
        extent=(side, side, n * k),
        library=Library("cuDNN", convolve, lambda x, w, _: (x, w)),
        steps=n * k * side * side * c * 9,
    )


@cube(launch=True)
def scan_conv3d(scan: Tensor[f32], filters: Tensor[f32], out: Tensor[f32]):
    """Medical imaging: a 3x3x3 layer of a U-Net, with zeros around the volume."""
    channels, depth, height, width = scan.shape
    x = ABSOLUTE_POS % width
    y = ABSOLUTE_POS // width % height
    z = ABSOLUTE_POS // (width * height) % depth
    f = ABSOLUTE_POS // (width * height * depth)
    total = 0.0
    for c in range(channels):
        for dz, dy, dx in itertools.product(range(3), repeat=3):
            zz, yy, xx = z + dz - 1, y + dy - 1, x + dx - 1
            if 0 <= zz < depth and 0 <= yy < height and 0 <= xx < width:
                total += filters[f, c, dz, dy, dx] * scan[c, zz, yy, xx]
    out[f, z, y, x] = total


@held_out("convolution", scan_conv3d, c=(32, 16, 3), k=(32, 16, 4), d=(40, 12, 5), side=(80, 48, 7))
def _(c, k, d, side):
    def convolve(scan, filters):
        return torch.conv3d(scan[None], filters, padding=1)

    return Problem(
        (uniform(c, d, side, side), uniform(k, c, 3, 3, 3), output(k, d, side, side)),
        convolve,
        extent=k * d * side * side,
        library=Library("cuDNN", convolve),
        steps=k * d * side * side * c * 27,
    )


def _attend(q, k, v, bias=0):
    return (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1) @ v


def _torch_attention(*inputs):
    return torch.nn.functional.scaled_dot_product_attention(*inputs)


@cube(launch=True)
def cross_attention(q: Tensor[f32], k: Tensor[f32], v: Tensor[f32], out: Tensor, d: Comptime[int]):
    """Diffusion: each pixel attends to the tokens of a short prompt."""
    pixel, head, image = ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z
    mixed = local(f32, d)
    mixed.fill(0.0)
    top, norm = -math.inf, 0.0
    for token in range(k.shape[2]):
        score = q[image, head, pixel] @ k[image, head, token] / math.sqrt(d)
        new_top = max(top, score)
        keep, weight = math.exp(top - new_top), math.exp(score - new_top)
        norm = norm * keep + weight
        for i in range(d):
            mixed[i] = mixed[i] * keep + weight * v[image, head, token, i]
        top = new_top
    for i in range(d):
        out[image, head, pixel, i] = mixed[i] / norm


@held_out(
    "attention", cross_attention, b=(8, 1, 2), h=(8, 8, 3), n=(4096, 2304, 25), d=(40, 40, 12)
)
def _(b, h, n, d, tokens=77):
    inputs = [uniform(b, h, length, d, low=-2, high=2) for length in (n, tokens, tokens)]
    return Problem(
        (*inputs, output(b, h, n, d), d),
        _attend,
        extent=(n, h, b),
        library=Library("torch attention", _torch_attention),
        steps=2 * b * h * n * tokens * d,
    )


HEAD_WIDTH = 32


@cube(launch=True)
def residue_attention(q: Tensor[F], k: Tensor[F], v: Tensor[F], pair: Tensor[F], out: Tensor[F]):
    """Protein folding: attention along each aligned sequence, with a bias for each pair."""
    _, heads, residues, _ = q.shape
    rest, i = divmod(ABSOLUTE_POS, residues)
    s, h = divmod(rest, heads)
    acc = local(f32, HEAD_WIDTH)
    for c in range(HEAD_WIDTH):
        acc[c] = 0.0
    largest = -1e30
    denominator = 0.0
    for j in range(residues):
        logit = sum(q[s, h, i, c] * k[s, h, j, c] for c in range(HEAD_WIDTH))
        logit = logit * HEAD_WIDTH**-0.5 + pair[h, i, j]
        if logit > largest:
            shrink = math.exp(largest - logit)
            denominator *= shrink
            for c in range(HEAD_WIDTH):
                acc[c] *= shrink
            largest = logit
        p = math.exp(logit - largest)
        denominator += p
        for c in range(HEAD_WIDTH):
            acc[c] += p * v[s, h, j, c]
    for c in range(HEAD_WIDTH):
        out[s, h, i, c] = acc[c] / denominator


# With a multiple of 16 residues, torch need not copy the bias to align its rows.
@held_out("attention", residue_attention, s=(96, 6, 2), h=(8, 8, 3), n=(304, 304, 13))
def _(s, h, n):
    inputs = [uniform(s, h, n, HEAD_WIDTH, low=-2, high=2) for _ in "qkv"]

    def prepare(q, k, v, pair):
        return q, k, v, pair.expand(s, h, n, n)

    return Problem(
        (*inputs, uniform(h, n, n), output(s, h, n, HEAD_WIDTH)),
        _attend,
        extent=s * h * n,
        library=Library("torch attention", _torch_attention, prepare),
        steps=2 * s * h * n * n * HEAD_WIDTH,
    )
