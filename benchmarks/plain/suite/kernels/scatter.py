"""Kernels whose data decide where they write: compaction, beside a copy, and scatters."""

from benchmarks.plain.suite.cases import (
    Buffer,
    Library,
    Problem,
    case,
    counter,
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
    Tensor,
    atomic_add,
    atomic_max,
    cube,
    f32,
    i32,
    u8,
)

ITEMS = (1 << 26, 1 << 23, 1031)
SCATTERED = (1 << 24, 1 << 22, 1031)


def compaction(args, kept, **geometry):
    """The outputs are the kept items or rows, in any order, and their count."""
    *inputs, items, _ = (arg for arg in args if isinstance(arg, Buffer))

    def reference(*inputs):
        right = kept(*inputs)
        return right, torch.tensor([len(right)], device=right.device)

    def in_order(found, count):
        found = found[: int(count)]
        if found.ndim == 1:
            return found.sort().values, count
        for column in range(found.shape[1]):
            found = found[found[:, column].argsort(stable=True)]
        return found, count

    def nbytes(right, count):
        return sum(x.nbytes for x in inputs) + len(right) * items.nbytes // items.shape[0]

    return Problem(args, reference, nbytes=nbytes, tolerance=0, canonical=in_order, **geometry)


@cube(launch=True)
def keep_positive(x: Array[f32], kept: Array[f32], count: Array[i32]):
    if x[ABSOLUTE_POS] > 0:
        kept[atomic_add(count, 0, 1)] = x[ABSOLUTE_POS]


@case("compaction", keep_positive, n=ITEMS)
def _(n):
    return compaction((uniform(n), output(n), counter()), lambda x: x[x > 0], extent=n)


@cube(launch=True)
def find_rare(x: Array[i32], places: Array[i32], count: Array[i32], wanted: i32):
    i = ABSOLUTE_POS
    if i < len(x) and x[i] == wanted:
        slot = atomic_add(count, 0, 1)
        if slot < len(places):
            places[slot] = i


@case("compaction", find_rare, n=(60_000_001, 8_000_001, 1031))
def _(n):
    args = integers(n, high=50), output(n // 10, dtype="int32"), counter(), 7
    return compaction(args, lambda x: (x == 7).nonzero()[:, 0], **covering(n, 256))


@cube(launch=True)
def bright_pixels(image: Tensor[f32], places: Tensor[i32], count: Array[i32], threshold: f32):
    y, x = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    if image[y, x] > threshold:
        slot = atomic_add(count, 0, 1)
        places[slot, 0] = y
        places[slot, 1] = x


@case("compaction", bright_pixels, h=(6000, 2000, 23), w=(8001, 4001, 37))
def _(h, w):
    args = uniform(h, w), output(h * w // 4, 2, dtype="int32"), counter(), 0.75
    return compaction(args, lambda image: (image > 0.75).nonzero(), extent=(w, h))


@cube(launch=True)
def keep_alive(particles: Tensor[f32], alive: Array[u8], out: Tensor[f32], count: Array[i32]):
    i = ABSOLUTE_POS
    if alive[i] == 0:
        return
    slot = atomic_add(count, 0, 1)
    for k in range(particles.shape[1]):
        out[slot, k] = particles[i, k]


@case("compaction", keep_alive, n=(10_000_019, 2_000_003, 307))
def _(n):
    args = uniform(n, 4), integers(n, high=4, dtype="uint8"), output(n, 4), counter()
    return compaction(args, lambda particles, alive: particles[alive != 0], extent=n)


def _index_add(bins):
    """torch's scatter, on an output that is made once."""

    def prepare(index, values):
        return values.new_zeros(bins, *values.shape[1:]), index, values

    def add(out, index, values):
        return out.index_add_(0, index, values)

    return {
        "reference": lambda index, values: add(*prepare(index, values)),
        "library": Library("torch.index_add", add, prepare),
    }


@cube(launch=True)
def scatter_add(index: Array[i32], values: Array[f32], out: Array[f32]):
    atomic_add(out, index[ABSOLUTE_POS], values[ABSOLUTE_POS])


@case("scatter", scatter_add, name="scatter_add_few_bins", n=SCATTERED, bins=(1000, 1000, 7))
@case("scatter", scatter_add, n=SCATTERED, bins=(1 << 20, 1 << 18, 101))
def _(n, bins):
    args = integers(n, high=bins), uniform(n), output(bins, fill=0)
    return Problem(args, extent=n, **_index_add(bins))


@cube(launch=True)
def scatter_rows(index: Array[i32], rows: Tensor[f32], table: Tensor[f32]):
    i, d = divmod(ABSOLUTE_POS, rows.shape[1])
    if i < len(index):
        atomic_add(table[index[i]], d, rows[i, d])


@case("scatter", scatter_rows, n=(400_000, 60_000, 101), bins=(50_000, 10_000, 13), d=(96, 96, 7))
def _(n, bins, d):
    args = integers(n, high=bins), uniform(n, d), output(bins, d, fill=0)
    return Problem(args, **_index_add(bins), **covering(n * d, 256))


@cube(launch=True)
def scatter_max(index: Array[i32], values: Array[i32], out: Array[i32]):
    i = ABSOLUTE_POS
    if i < len(index):
        atomic_max(out, index[i], values[i])


@case("scatter", scatter_max, n=SCATTERED, bins=(100_003, 100_003, 101))
def _(n, bins):
    def prepare(index, values):
        return values.new_zeros(bins), index.long(), values

    def greatest(out, index, values):
        return out.scatter_reduce_(0, index, values, "amax")

    return Problem(
        (integers(n, high=bins), integers(n, high=1 << 30), output(bins, dtype="int32", fill=0)),
        lambda index, values: greatest(*prepare(index, values)),
        library=Library("torch.scatter_reduce", greatest, prepare),
        **covering(n, 256),
    )


@cube(launch=True)
def unsort(order: Array[i32], values: Array[f32], out: Array[f32]):
    out[order[ABSOLUTE_POS]] = values[ABSOLUTE_POS]


@case("scatter", unsort, n=SCATTERED)
def _(n):
    def prepare(order, values):
        return torch.empty_like(values), order.long(), values

    order = Buffer((n,), "int32", make=lambda device: torch.randperm(n, device=device))
    return Problem(
        (order, uniform(n), output(n)),
        lambda order, values: values[order.argsort()],
        extent=n,
        library=Library("torch.scatter", lambda out, at, x: out.scatter_(0, at, x), prepare),
        tolerance=0,
    )
