"""Sparse matrices in CSR form, beside cuSPARSE; and other loops whose lengths the data decide."""

import functools
import math

import numpy as np

from benchmarks.plain.suite.cases import (
    Buffer,
    Library,
    Problem,
    case,
    covering,
    integers,
    output,
    torch,
    uniform,
)
from cubepy import ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, Array, Tensor, cube, f32, i32

_BAND = 2000  # a row's columns lie this close to the diagonal
_LENGTHS = {
    "even": lambda random, n: random.integers(20, 60, n),
    "short": lambda random, n: random.integers(5, 16, n),
    "skewed": lambda random, n: 4 / (random.random(n) + 1e-4) ** 0.9,
    "mostly short": lambda random, n: random.lognormal(1.5, 1.5, n),  # some rows are empty
}


@functools.cache
def _starts(n, lengths):
    counts = np.minimum(_LENGTHS[lengths](np.random.default_rng(0), n), n).astype(np.int64)
    return np.concatenate([[0], counts.cumsum()])


def _segments(n, lengths):
    """Where each of `n` segments starts, and how many items they have in all."""
    starts = _starts(n, lengths)
    buffer = Buffer((n + 1,), "int32", make=lambda device: torch.tensor(starts, device=device))
    return buffer, int(starts[-1])


def _rows_of(starts):
    return torch.repeat_interleave(starts.diff().long())


def _pattern(n, lengths):
    """The starts of the rows, and their sorted columns."""
    starts, items = _segments(n, lengths)

    def columns(device):
        rows = _rows_of(starts.make(device))
        return (rows * n + (rows + torch.randint_like(rows, _BAND)) % n).sort().values % n

    return starts, Buffer((items,), "int32", make=columns)


def _segment_sums(starts, terms):
    return terms.new_zeros(len(starts) - 1, *terms.shape[1:]).index_add_(0, _rows_of(starts), terms)


def _times(starts, columns, values, x):
    return _segment_sums(starts, values.reshape(-1, *[1] * (x.ndim - 1)) * x[columns.long()])


def _as_matrix(starts, columns, values, x, *_):
    shape = len(starts) - 1, len(x)
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False), x


CUSPARSE = Library("cuSPARSE", lambda matrix, x: matrix @ x, _as_matrix)
ROWS = (1 << 20, 1 << 17, 101)


@cube(launch=True)
def spmv(starts: Array[i32], columns: Array[i32], values: Array[f32], x: Array[f32], y: Array[f32]):
    row, acc = ABSOLUTE_POS, 0.0
    for p in range(starts[row], starts[row + 1]):
        acc += values[p] * x[columns[p]]
    y[row] = acc


@case("csr_skewed", spmv, name="spmv_power_law", ragged=True, n=ROWS, lengths="skewed")
@case("csr", spmv, name="spmv_short", ragged=True, n=(3_000_001, 500_001, 103), lengths="short")
@case("csr", spmv, ragged=True, n=ROWS, lengths="even")
def _(n, lengths):
    starts, columns = _pattern(n, lengths)
    args = starts, columns, uniform(columns.size), uniform(n), output(n)
    return Problem(args, _times, extent=n, library=CUSPARSE)


@cube(launch=True)
def residual(
    starts: Array[i32],
    columns: Array[i32],
    values: Array[f32],
    x: Array[f32],
    b: Array[f32],
    out: Array[f32],
):
    i = ABSOLUTE_POS
    if i < len(b):
        out[i] = b[i] - sum(values[p] * x[columns[p]] for p in range(starts[i], starts[i + 1]))


@case(
    "csr_skewed",
    residual,
    name="residual_skewed",
    ragged=True,
    n=(2_000_003, 300_007, 107),
    lengths="mostly short",
)
@case("csr", residual, ragged=True, n=(900_001, 100_003, 107), lengths="even")
def _(n, lengths):
    starts, columns = _pattern(n, lengths)
    return Problem(
        (starts, columns, uniform(columns.size), uniform(n), uniform(n), output(n)),
        lambda starts, columns, values, x, b: b - _times(starts, columns, values, x),
        library=CUSPARSE,
        **covering(n, 256),
    )


@cube(launch=True)
def page_rank(starts: Array[i32], sources: Array[i32], shares: Array[f32], ranks: Array[f32]):
    page, total = ABSOLUTE_POS, 0.0
    for source in sources[starts[page] : starts[page + 1]]:
        total += shares[source]
    ranks[page] = 0.15 / len(ranks) + 0.85 * total


@case("csr_skewed", page_rank, ragged=True, n=ROWS)
def _(n):
    def with_ones(starts, sources, shares):
        return _as_matrix(starts, sources, shares.new_ones(len(sources)), shares)

    return Problem(
        (*_pattern(n, "skewed"), uniform(n, low=0), output(n)),
        lambda starts, sources, x: 0.15 / n + 0.85 * _segment_sums(starts, x[sources.long()]),
        extent=n,
        library=CUSPARSE._replace(prepare=with_ones),
    )


@cube(launch=True)
def spmm(
    starts: Array[i32], columns: Array[i32], values: Array[f32], x: Tensor[f32], y: Tensor[f32]
):
    row, feature = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    acc, p = 0.0, starts[row]
    while p < starts[row + 1]:
        acc += values[p] * x[columns[p], feature]
        p += 1
    y[row, feature] = acc


@case("csr", spmm, ragged=True, n=(200_000, 15_000, 67), features=(32, 32, 5))
def _(n, features):
    starts, columns = _pattern(n, "even")
    args = starts, columns, uniform(columns.size), uniform(n, features), output(n, features)
    return Problem(
        args, _times, extent=(features, n), library=CUSPARSE, steps=columns.size * features
    )


@cube(launch=True)
def scale_segments(starts: Array[i32], x: Array[f32], scales: Array[f32], out: Array[f32]):
    segment = ABSOLUTE_POS
    for i in range(starts[segment], starts[segment + 1]):
        out[i] = x[i] * scales[segment] + 1.0


@case("ragged", scale_segments, name="scale_segments_skewed", ragged=True, n=ROWS, lengths="skewed")
@case("ragged", scale_segments, ragged=True, n=ROWS, lengths="even")
def _(n, lengths):
    starts, items = _segments(n, lengths)
    args = starts, uniform(items), uniform(n), output(items)
    return Problem(args, lambda starts, x, scales: x * scales[_rows_of(starts)] + 1, extent=n)


@cube(launch=True)
def embedding_bag(starts: Array[i32], words: Array[i32], table: Tensor[f32], out: Tensor[f32]):
    bag = ABSOLUTE_POS
    for d in range(table.shape[1]):
        out[bag, d] = 0.0
    for p in range(starts[bag], starts[bag + 1]):
        for d in range(table.shape[1]):
            out[bag, d] += table[words[p], d]


@case("ragged", embedding_bag, ragged=True, n=(100_000, 20_000, 59), depth=(64, 64, 7))
def _(n, depth):
    starts, items = _segments(n, "mostly short")
    return Problem(
        (starts, integers(items, high=n), uniform(n, depth), output(n, depth)),
        lambda starts, words, table: _segment_sums(starts, table[words.long()]),
        extent=n,
    )


@cube(launch=True)
def matmul_by_rows(a: Tensor[f32], b: Tensor[f32], c: Tensor[f32]):
    i = ABSOLUTE_POS
    for j in range(b.shape[1]):
        c[i, j] = 0.0
    for k in range(a.shape[1]):
        for j in range(b.shape[1]):
            c[i, j] += a[i, k] * b[k, j]


@case("ragged", matmul_by_rows, ragged=True, m=(65536, 1024, 37), n=(128, 256, 21))
def _(m, n):
    args = uniform(m, n), uniform(n, n), output(m, n)
    return Problem(args, lambda a, b: a @ b, extent=m, steps=m * n * n)


@cube(launch=True)
def is_prime(numbers: Array[i32], out: Array[i32]):
    n, divisor, prime = numbers[ABSOLUTE_POS], 2, 1
    while divisor * divisor <= n:
        if n % divisor == 0:
            prime = 0
            break
        divisor += 1
    out[ABSOLUTE_POS] = prime


@case("ragged", is_prime, ragged=True, n=(1 << 22, 1 << 17, 211), below=(1 << 20, 1 << 20, 5000))
def _(n, below):
    def reference(numbers):
        sieve = np.ones(below, np.int32)
        for divisor in range(2, math.isqrt(below) + 1):
            sieve[divisor * divisor :: divisor] = 0
        return torch.tensor(sieve, device=numbers.device)[numbers.long()]

    return Problem((integers(n, low=2, high=below), output(n, dtype="int32")), reference, extent=n)


@cube(launch=True)
def greatest_common_divisor(xs: Array[i32], ys: Array[i32], out: Array[i32]):
    a, b = xs[ABSOLUTE_POS], ys[ABSOLUTE_POS]
    while b != 0:
        a, b = b, a % b
    out[ABSOLUTE_POS] = a


@case("ragged", greatest_common_divisor, ragged=True, n=(1 << 24, 1 << 18, 203))
def _(n):
    args = integers(n, high=1 << 30), integers(n, high=1 << 30), output(n, dtype="int32")
    return Problem(args, lambda xs, ys: xs.gcd(ys), extent=n)


@cube(launch=True)
def binary_search(edges: Array[f32], x: Array[f32], out: Array[i32]):
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) // 2
        if edges[middle] < x[ABSOLUTE_POS]:
            low = middle + 1
        else:
            high = middle
    out[ABSOLUTE_POS] = low


@case("ragged", binary_search, ragged=True, n=(1 << 24, 1 << 18, 203), m=(10_000, 10_000, 37))
def _(n, m):
    edges = Buffer((m,), make=lambda device: torch.randn(m, device=device).sort().values)
    args = edges, uniform(n), output(n, dtype="int32")
    return Problem(args, lambda edges, x: torch.searchsorted(edges, x), extent=n)
