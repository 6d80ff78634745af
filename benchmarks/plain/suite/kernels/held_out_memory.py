"""Held-out kernels that mostly move data: windows, permutations, rows, sparse rows and scatters.

They were written without sight of the scheduler. Neither it nor its cost model is tuned on them.
"""

import functools
import math

import numpy as np

from benchmarks.plain.suite.cases import (
    COSTLY,
    Buffer,
    Library,
    Problem,
    counter,
    covering,
    held_out,
    integers,
    output,
    torch,
    uniform,
)
from benchmarks.plain.suite.kernels.scatter import compaction
from benchmarks.plain.suite.kernels.sparse import CUSPARSE
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    F,
    Tensor,
    atomic_add,
    cube,
    f32,
    i16,
    i32,
    u8,
)

SECOND_DERIVATIVE = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)


@cube(launch=True)
def seismic_step(p: Tensor[F], before: Tensor[F], speed: Tensor[F], after: Tensor[F], dt: float):
    """Geophysics: a step of the acoustic wave equation, of eighth order, inside a halo of 4."""
    x, y, z = ABSOLUTE_POS_X + 4, ABSOLUTE_POS_Y + 4, ABSOLUTE_POS_Z + 4
    laplacian = 3 * SECOND_DERIVATIVE[0] * p[z, y, x]
    for r in range(1, 5):
        along_x = p[z, y, x - r] + p[z, y, x + r]
        along_y = p[z, y - r, x] + p[z, y + r, x]
        along_z = p[z - r, y, x] + p[z + r, y, x]
        laplacian += SECOND_DERIVATIVE[r] * (along_x + along_y + along_z)
    after[z, y, x] = 2 * p[z, y, x] - before[z, y, x] + (speed[z, y, x] * dt) ** 2 * laplacian


@held_out("windows", seismic_step, d=(218, 108, 11), h=(409, 209, 13), w=(509, 309, 21))
def _(d, h, w, dt=0.1):
    def reference(p, before, speed):
        laplacian = 3 * SECOND_DERIVATIVE[0] * p
        for r in range(1, 5):
            for axis in range(3):
                laplacian += SECOND_DERIVATIVE[r] * (p.roll(r, axis) + p.roll(-r, axis))
        after = 2 * p - before + (speed * dt) ** 2 * laplacian
        return torch.nn.functional.pad(after[4:-4, 4:-4, 4:-4], (4,) * 6)

    speed, inside = uniform(d, h, w, low=1.5, high=4.5), (d - 8) * (h - 8) * (w - 8)
    return Problem(
        (uniform(d, h, w), uniform(d, h, w), speed, output(d, h, w, fill=0), dt),
        reference,
        extent=(w - 8, h - 8, d - 8),
        steps=29 * inside,
        nbytes=lambda _: 4 * (d * h * w + 3 * inside),
    )


@cube(launch=True)
def erode(image: Tensor[u8], out: Tensor[u8], radius: int):
    """Microscopy: the darkest pixel in a square, which the image's edges cut short."""
    row, col = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    height, width = image.shape
    if row < height and col < width:
        darkest = 255
        for r in range(max(row - radius, 0), min(row + radius + 1, height)):
            for c in range(max(col - radius, 0), min(col + radius + 1, width)):
                darkest = min(darkest, image[r, c])
        out[row, col] = darkest


@held_out("windows", erode, h=(6388, 2048, 19), w=(9576, 2448, 35))
def _(h, w, radius=2):
    def reference(image):
        return -torch.max_pool2d(-image[None].float(), 2 * radius + 1, 1, radius).int()

    args = integers(h, w, high=256, dtype="uint8"), output(h, w, dtype="uint8"), radius
    steps = h * w * (2 * radius + 1) ** 2
    return Problem(args, reference, steps=steps, **covering((w, h), (16, 16)))


@cube(launch=True)
def corner_turn(samples: Array[f32], out: Array[f32], times: int, antennas: int, channels: int):
    """Radio astronomy: swaps the axes of time and channel in an array of complex samples."""
    i = ABSOLUTE_POS
    channel = i % channels
    antenna = (i // channels) % antennas
    time = i // (channels * antennas)
    j = (channel * antennas + antenna) * times + time
    out[2 * j] = samples[2 * i]
    out[2 * j + 1] = samples[2 * i + 1]


@held_out("permutations", corner_turn, t=(1000, 400, 11), a=(62, 62, 5), c=(512, 256, 14))
def _(t, a, c):
    args = uniform(t, a, c, 2), output(c, a, t, 2), t, a, c
    return Problem(args, lambda samples: samples.transpose(0, 2), extent=t * a * c, tolerance=0)


@cube(launch=True)
def unpack_mosaic(mosaic: Tensor[i16], volumes: Tensor[i16], across: int):
    """Functional MRI: a scanner stores each volume's slices as the tiles of one image."""
    _, slices, rows, cols = volumes.shape
    rest, x = divmod(ABSOLUTE_POS, cols)
    rest, y = divmod(rest, rows)
    t, z = divmod(rest, slices)
    tile_row, tile_col = divmod(z, across)
    volumes[t, z, y, x] = mosaic[t, tile_row * rows + y, tile_col * cols + x]


@held_out("permutations", unpack_mosaic, t=(200, 50, 3), across=(8, 8, 3), h=(104, 104, 7))
def _(t, across, h, w=90):
    volumes = output(t, across * across, h, w, dtype="int16")
    return Problem(
        (integers(t, across * h, across * w, high=4096, dtype="int16"), volumes, across),
        lambda mosaic: mosaic.reshape(t, across, h, across, w).transpose(2, 3),
        extent=volumes.size,
    )


@cube(launch=True)
def max_drawdown(returns: Tensor[f32], worst: Array[f32]):
    """Finance: each simulated path's largest fall from a peak, as a share of that peak."""
    wealth = peak = 1.0
    drawdown = 0.0
    for daily in returns[ABSOLUTE_POS]:
        wealth *= 1 + daily
        if wealth > peak:
            peak = wealth
        drawdown = max(drawdown, 1 - wealth / peak)
    worst[ABSOLUTE_POS] = drawdown


@held_out("rows", max_drawdown, paths=(100_000, 15_000, 45), days=(756, 756, 37))
def _(paths, days):
    def reference(returns):
        wealth = (1 + returns).cumprod(1)
        return (1 - wealth / wealth.cummax(1).values.clamp(min=1)).amax(1)

    args = uniform(paths, days, low=-0.03, high=0.03), output(paths)
    return Problem(args, reference, extent=paths, steps=paths * days * (5 + COSTLY))


@cube(launch=True)
def spectral_shape(spectrum: Tensor[f32], hz: Array[f32], centroid: Array, bandwidth: Array):
    """Audio: the centre of each frame's spectrum, and its spread about that centre."""
    frame = spectrum[ABSOLUTE_POS]
    energy = frame.sum()
    centre = sum(hz[k] * frame[k] for k in range(len(hz))) / energy
    spread = sum(frame[k] * (hz[k] - centre) ** 2 for k in range(len(hz)))
    centroid[ABSOLUTE_POS] = centre
    bandwidth[ABSOLUTE_POS] = math.sqrt(spread / energy)


@held_out("rows", spectral_shape, frames=(77_500, 10_000, 39), bins=(1025, 1025, 33))
def _(frames, bins):
    def reference(spectrum, hz):
        shares = spectrum / spectrum.sum(1, keepdim=True)
        centre = shares @ hz
        return centre, (shares * (hz - centre[:, None]) ** 2).sum(1).sqrt()

    hz = Buffer((bins,), make=lambda device: torch.linspace(0, 11025, bins, device=device))
    args = uniform(frames, bins, low=0), hz, output(frames), output(frames)
    return Problem(args, reference, extent=frames, steps=5 * frames * bins)


@cube(launch=True)
def global_mean(anomaly: Tensor[f32], area: Array[f32], series: Array[f32]):
    """Climate: each month's temperature anomaly, averaged over the globe by area."""
    month = ABSOLUTE_POS
    _, latitudes, longitudes = anomaly.shape
    total = 0.0
    for lat in range(latitudes):
        zonal = 0.0
        for lon in range(longitudes):
            zonal += anomaly[month, lat, lon]
        total += area[lat] * zonal / longitudes
    series[month] = total / area.sum()


@held_out("few", global_mean, months=(240, 48, 5), lat=(361, 361, 13), lon=(720, 720, 24))
def _(months, lat, lon):
    return Problem(
        (uniform(months, lat, lon, low=-2, high=3), uniform(lat, low=0), output(months)),
        lambda anomaly, area: anomaly.mean(2) @ area / area.sum(),
        extent=months,
    )


def _indexes(array):
    return Buffer(array.shape, "int32", make=lambda device: torch.tensor(array, device=device))


def _row_sums(starts, terms):
    rows = torch.repeat_interleave(starts.diff().long())
    return terms.new_zeros(len(starts) - 1).index_add_(0, rows, terms)


@cube(launch=True)
def jacobi_sweep(
    indptr: Array[i32],
    indices: Array[i32],
    data: Array[f32],
    x: Array[f32],
    b: Array[f32],
    x_new: Array[f32],
):
    """Finite elements: one sweep of Jacobi's method, which finds the diagonal on its way."""
    row = ABSOLUTE_POS
    remainder, diagonal = b[row], 1.0
    for at in range(indptr[row], indptr[row + 1]):
        col = indices[at]
        if col == row:
            diagonal = data[at]
        else:
            remainder -= data[at] * x[col]
    x_new[row] = remainder / diagonal


@held_out("csr", jacobi_sweep, side=(105, 55, 5))
def _(side):
    """A cube of hexahedra, where a node is coupled to itself and up to 26 others."""
    n, items = side**3, (3 * side - 2) ** 3

    def neighbours(device):
        line = torch.arange(side, device=device)
        offsets = torch.cartesian_prod(*[torch.arange(-1, 2, device=device)] * 3)
        at = torch.cartesian_prod(line, line, line)[:, None] + offsets
        is_inside = ((at >= 0) & (at < side)).all(-1)
        return (at[..., 0] * side + at[..., 1]) * side + at[..., 2], is_inside

    def starts(device):
        return torch.nn.functional.pad(neighbours(device)[1].sum(1).cumsum(0), (1, 0))

    def reference(indptr, indices, data, x, b):
        is_diagonal = indices == torch.repeat_interleave(indptr.diff().long())
        others = _row_sums(indptr, data * x[indices.long()] * ~is_diagonal)
        return (b - others) / data[is_diagonal]

    matrix = (
        Buffer((n + 1,), "int32", make=starts),
        Buffer((items,), "int32", make=lambda device: torch.masked_select(*neighbours(device))),
        uniform(items, low=0.5, high=1.5),
    )
    args = *matrix, uniform(n), uniform(n), output(n)
    return Problem(args, reference, extent=n, library=CUSPARSE)


@cube(launch=True)
def spam_probability(
    starts: Array[i32],
    words: Array[i32],
    tfidf: Array[f32],
    weights: Array[f32],
    out: Array[f32],
    intercept: float,
):
    """Text: logistic regression on bags of words, for messages of very different lengths."""
    message = ABSOLUTE_POS
    first, last = starts[message], starts[message + 1]
    score = intercept
    for word, value in zip(words[first:last], tfidf[first:last], strict=True):
        score += weights[word] * value
    out[message] = 1 / (1 + math.exp(-score))


@functools.cache
def _message_starts(n, vocabulary):
    lengths = np.minimum(np.random.default_rng(0).lognormal(3.3, 1.3, n), vocabulary // 4)
    return np.concatenate([[0], lengths.astype(np.int64).cumsum()])


@held_out(
    "csr_skewed",
    spam_probability,
    ragged=True,
    n=(400_000, 60_000, 83),
    vocabulary=(50_000, 50_000, 601),
)
def _(n, vocabulary, intercept=-0.5):
    starts = _message_starts(n, vocabulary)
    items = int(starts[-1])

    def words(device):
        """Sorted and distinct in a message: each is drawn from its own part of the vocabulary."""
        edges = torch.tensor(starts, device=device)
        message = torch.repeat_interleave(edges.diff())
        width = vocabulary // edges.diff()[message]
        place = torch.arange(items, device=device) - edges[message]
        return place * width + torch.randint_like(place, 1 << 30) % width

    def reference(starts, words, tfidf, weights):
        return (intercept + _row_sums(starts, tfidf * weights[words.long()])).sigmoid()

    matrix = _indexes(starts), Buffer((items,), "int32", make=words), uniform(items, low=0)
    args = *matrix, uniform(vocabulary, low=-0.5, high=0.5), output(n), intercept
    return Problem(args, reference, extent=n, library=CUSPARSE)


@cube(launch=True)
def select_muons(pt: Array[f32], eta: Array[f32], chosen: Array[i32], count: Array[i32]):
    """Particle physics: the indexes of the tracks that pass two cuts."""
    track = ABSOLUTE_POS
    if track >= len(pt):
        return
    if pt[track] > 25.0 and abs(eta[track]) < 2.5:
        slot = atomic_add(count, 0, 1)
        chosen[slot] = track


@held_out("compaction", select_muons, n=(35_000_000, 6_000_000, 709))
def _(n):
    def passing(pt, eta):
        return ((pt > 25) & (eta.abs() < 2.5)).nonzero()[:, 0]

    tracks = uniform(n, low=0, high=32), uniform(n, low=-4, high=4)
    return compaction((*tracks, output(n, dtype="int32"), counter()), passing, **covering(n, 256))


@cube(launch=True)
def sky_map(row: Array[i32], col: Array[i32], energy: Array[f32], sky: Tensor[f32]):
    """X-ray astronomy: adds each photon's energy to the pixel that it came from."""
    photon = ABSOLUTE_POS
    sky[row[photon], col[photon]] += energy[photon]


@held_out("scatter", sky_map, n=(25_000_000, 4_000_000, 907), h=(600, 600, 7), w=(800, 800, 11))
def _(n, h, w):
    def prepare(row, col, energy):
        return energy.new_zeros(h * w), row * w + col, energy

    def add(sky, pixel, energy):
        return sky.index_add_(0, pixel, energy)

    photons = integers(n, high=h), integers(n, high=w), uniform(n, low=0.2, high=12)
    return Problem(
        (*photons, output(h, w, fill=0)),
        lambda *inputs: add(*prepare(*inputs)),
        extent=n,
        library=Library("torch.index_add", add, prepare),
    )
