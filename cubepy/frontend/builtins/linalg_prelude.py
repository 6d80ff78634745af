"""The decompositions of small matrices, written as kernel code.

Each takes a matrix of 32- or 64-bit floats, which `linalg` has checked. Up to 4x4 the steps are
unrolled. A larger matrix takes a loop, whose body works on all of it under masks. So no size needs
local memory, which some drivers are very slow to compile.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType, signed
from cubepy.lang.gradients import stop_gradient
from cubepy.lang.intrinsics import bitcast, unroll
from cubepy.lang.maths import rsqrt, select

_LARGEST_UNROLLED = 4
_MOST_SWEEPS = 30  # Jacobi's method takes about 4 for 3x3, and 8 for 12x12


def _format(dtype: DType) -> tuple[Any, int, int]:
    """A float type's integer of the same width, its bits of fraction, and its exponent's bias."""
    info = np.finfo(dtype.dtype)
    return signed(dtype.part.bits), int(info.nmant), int(info.maxexp) - 1


def _epsilon(dtype: DType) -> float:
    return float(np.finfo(dtype.dtype).eps)


def _negligible(dtype: DType) -> float:
    """A number far below the rounding error of 1, such as 2^-50 for f32.

    Its square is so far above the subnormals that flushing one changes no sum that includes it.
    """
    _, fraction, bias = _format(dtype)
    return 2.0 ** (fraction // 2 + 2 - bias // 2)


@as_kernel_code
def _is_small(a: Any) -> Any:
    return max(a.shape) <= _LARGEST_UNROLLED


@as_kernel_code
def _identity(a: Any, size: Any) -> Any:
    return np.array([[a.dtype(i == j) for j in range(size)] for i in range(size)])


@as_kernel_code
def _size(x: Any) -> Any:
    """`abs(x)`, or for a complex number something near it that costs less."""
    return np.maximum(abs(x.real), abs(x.imag)) if x.dtype.is_complex else abs(x)


@as_kernel_code
def _exponent(x: Any) -> Any:
    """That of the power of two at or below `abs(x)`, kept to where its reciprocal is normal."""
    bits, fraction, bias = _format(x.dtype)
    return min(max((bitcast(bits, stop_gradient(_size(x))) >> fraction) - bias, 1 - bias), bias - 1)


@as_kernel_code
def _power_of_two(dtype: Any, exponent: Any) -> Any:
    _, fraction, bias = _format(dtype)
    return bitcast(dtype.part, (exponent + bias) << fraction)


@as_kernel_code
def _scales(values: Any) -> Any:
    """The power of two that brings the largest value near 1, and its reciprocal."""
    exponent = _exponent(max(abs(values).flat))
    return _power_of_two(values.dtype, -exponent), _power_of_two(values.dtype, exponent)


@as_kernel_code
def _swap_rows(condition: Any, rows: Any, i: Any, j: Any) -> None:
    rows[i], rows[j] = select(condition, rows[j], rows[i]), select(condition, rows[i], rows[j])


# Gaussian elimination


@as_kernel_code
def _headroom(a: Any) -> Any:
    """The exponent of a factor that keeps elimination from either end of the floats' range."""
    bits, fraction, bias = _format(a.dtype)
    largest, edge = max(_size(a).flat), 2.0 ** (bias - fraction)
    return select(largest > edge, bits(-fraction), select(largest < 1 / edge, bits(fraction), 0))


@as_kernel_code
def _eliminate(a: Any, b: Any) -> Any:
    """Makes `a` upper triangular with partial pivoting, and does the same to the rows of `b`.

    Returns whether it swapped rows an odd number of times. What is below the diagonal is stale.
    """
    n, is_odd, places = len(a), False, np.arange(len(a))
    for k in unroll(range(n - 1)) if _is_small(a) else range(n - 1):
        if _is_small(a):
            for i in unroll(range(k + 1, n)):
                is_larger = _size(a[i, k]) > _size(a[k, k])
                _swap_rows(is_larger, a, k, i)
                _swap_rows(is_larger, b, k, i)
                is_odd = is_odd != is_larger
        else:
            best = np.where(places < k, -1, _size(a[:, k])).argmax()
            for rows in (a, b):
                rows[best], rows[k] = rows[k].copy(), rows[best].copy()
            is_odd = is_odd != (best != k)
        factors = a[:, k] / select(a[k, k] == 0, 1, a[k, k])
        for rows in (a, b):
            rows[...] = np.where(places[:, None] > k, rows - np.outer(factors, rows[k]), rows)
    return is_odd


@as_kernel_code
def _determinant(a: Any) -> Any:
    """As a fraction and an exponent, so that no partial product overflows."""
    shift = _headroom(a)
    rows = a * _power_of_two(a.dtype, shift)
    is_odd = _eliminate(rows, rows[:, :1].copy())
    fraction, exponent = select(is_odd, a.dtype(-1), 1), -len(a) * shift
    for pivot in rows.diagonal():
        own = _exponent(pivot)
        fraction *= pivot * _power_of_two(a.dtype, -own)
        exponent += own
    return fraction, exponent


@as_kernel_code
def det(a: Any) -> Any:
    fraction, exponent = _determinant(a)
    most = 2 * (_format(a.dtype)[2] - 1)
    exponent = min(max(exponent, -most), most)
    half = exponent >> 1
    return fraction * _power_of_two(a.dtype, half) * _power_of_two(a.dtype, exponent - half)


@as_kernel_code
def slogdet(a: Any) -> Any:
    fraction, exponent = _determinant(a)
    return np.sign(fraction), np.log(abs(fraction)) + exponent * a.dtype(math.log(2))


@as_kernel_code
def solve(a: Any, b: Any) -> Any:
    """`b` is a matrix."""
    n, scale = len(a), _power_of_two(a.dtype, _headroom(a))
    upper, x, places = a * scale, b * scale, np.arange(n)[:, None]
    _eliminate(upper, x)
    for k in unroll(range(n - 1, -1, -1)) if _is_small(a) else range(n - 1, -1, -1):
        row = x[k] / upper[k, k] if b.shape[1] == 1 else x[k] * (1 / upper[k, k])
        x = np.where(places < k, x - np.outer(upper[:, k], row), np.where(places == k, row, x))
    return x


@as_kernel_code
def cholesky(a: Any) -> Any:
    lower, places = a.copy(), np.arange(len(a))
    for k in unroll(range(len(a))) if _is_small(a) else range(len(a)):
        root = np.sqrt(lower[k, k])
        column = np.where(places > k, lower[:, k] / root, root)
        rest = np.where(places > k, lower - np.outer(column, column), lower)
        lower = np.tril(np.where(places == k, column[:, None], rest))
    return lower


# Householder reflections


@as_kernel_code
def _reflect(a: Any, columns: Any, basis: Any) -> None:
    """Makes a matrix upper triangular, with LAPACK's signs, and applies the same to a basis.

    Both are given by their columns, which are scaled to be near 1. What is below the diagonal is
    stale.
    """
    (count, length), places = columns.shape, np.arange(columns.shape[1])
    steps = range(min(count, length - 1))
    for k in unroll(steps) if _is_small(a) else steps:
        first = k if _is_small(a) else 0  # the axes before `k` are left out, or else masked
        head, below = columns[k, k], np.where(places > k, columns[k], 0)
        tail = below[first + 1 :] @ below[first + 1 :]
        is_done = tail < _negligible(a.dtype) ** 2
        norm = np.copysign(np.sqrt(select(is_done, 1, head * head + tail)), head)
        normal = np.where(places == k, head + norm, below)[first:]
        weight = select(is_done, 0, 1 / (norm * (head + norm)))
        basis[:, first:] -= np.outer(basis[:, first:] @ normal * weight, normal)
        reflected = columns[:, first:] - np.outer(columns[:, first:] @ normal * weight, normal)
        columns[:, first:] = np.where(np.arange(count)[:, None] > k, reflected, columns[:, first:])
        columns[k, k] = select(is_done, head, -norm)


@as_kernel_code
def qr(a: Any) -> Any:
    """The complete form."""
    scales = [_scales(column) for column in a.T]
    columns, q = (a * np.array([down for down, _ in scales])).T.copy(), _identity(a, len(a))
    _reflect(a, columns, q)
    return q, np.triu(columns.T * np.array([up for _, up in scales]))


# Jacobi rotations


@as_kernel_code
def _rotation(first: Any, second: Any, coupling: Any) -> Any:
    """The cosine and sine that diagonalise `[[first, coupling], [coupling, second]]`."""
    gap, twice = second - first, 2 * coupling
    adjacent = abs(gap) + np.sqrt(gap * gap + twice * twice) + _negligible(gap.dtype)
    scale = rsqrt(adjacent * adjacent + twice * twice)
    return adjacent * scale, select(gap < 0, -twice, twice) * scale


@as_kernel_code
def _rotate_rows(rows: Any, p: Any, q: Any, c: Any, s: Any) -> None:
    rows[p], rows[q] = c * rows[p] - s * rows[q], s * rows[p] + c * rows[q]


@as_kernel_code
def _is_coupled(a: Any, first: Any, second: Any, coupling: Any) -> Any:
    """Whether a rotation would change more than rounding does."""
    epsilon = _epsilon(a.dtype)
    return coupling * coupling > max(a.shape) * epsilon**2 * abs(first * second) + epsilon**4


def _tournament(n: int) -> tuple[int, tuple[int, ...]]:
    """How many rounds it takes for all pairs to meet, and how the rows move after each.

    In a round the first row meets the last, the second the last but one, and so on.
    """
    return (n, (n - 1, *range(n - 1))) if n % 2 else (n - 1, (0, n - 1, *range(1, n - 1)))


@as_kernel_code
def _diagonalise(a: Any, m: Any, vectors: Any, is_two_sided: Any) -> None:
    """Rotates pairs of rows of `m` and `vectors`, until those of `m` are orthogonal.

    If it is two-sided then `m` is symmetric, its columns turn too, and it ends diagonal.
    """
    n = len(m)

    def block(p: Any, q: Any) -> Any:
        if is_two_sided:
            return m[p, p], m[q, q], m[p, q]
        return m[p] @ m[p], m[q] @ m[q], m[p] @ m[q]

    def rotate(p: Any, q: Any) -> None:
        first, second, coupling = block(p, q)
        if is_two_sided:  # or it would shrink to a subnormal, on which some CPUs are very slow
            coupling = select(abs(coupling) < _epsilon(a.dtype) ** 2, 0, coupling)
        c, s = _rotation(first, second, coupling)
        _rotate_rows(m, p, q, c, s)
        _rotate_rows(vectors, p, q, c, s)
        if is_two_sided:
            moved = s / c * coupling
            m[p, p], m[q, q], m[p, q], m[q, p] = first - moved, second + moved, 0, 0
            m[:, p], m[:, q] = m[p].copy(), m[q].copy()

    for _ in range(_MOST_SWEEPS):
        is_coupled = False
        if _is_small(a):
            pairs = [(p, q) for p in range(n) for q in range(p + 1, n)]
            for p, q in pairs:
                is_coupled |= _is_coupled(a, *block(p, q))
            if not is_coupled:
                break
            for p, q in pairs:
                rotate(p, q)
        else:
            rounds, order = _tournament(n)
            for _ in range(rounds):
                for p in unroll(range(n // 2)):
                    is_coupled |= _is_coupled(a, *block(p, n - 1 - p))
                    rotate(p, n - 1 - p)
                m[...] = m[np.array(order)][:, np.array(order) if is_two_sided else slice(None)]
                vectors[...] = vectors[np.array(order)]
            if not is_coupled:
                break


@as_kernel_code
def _drift(rows: Any) -> Any:
    """The factors that bring rows back to length 1, after the roundings of their rotations."""
    return np.array([1.5 - 0.5 * (row @ row) for row in rows])


@as_kernel_code
def _sort_rows(a: Any, keys: Any, *matrices: Any) -> None:
    """Into the rising order of `keys`, by swapping neighbours at even and odd places in turn."""
    n = len(keys)
    for _ in (0,) if _is_small(a) else range((n + 1) // 2):
        for turn in unroll(range(n if _is_small(a) else 2)):
            for k in unroll(range(turn % 2, n - 1, 2)):
                is_wrong = keys[k + 1] < keys[k]
                for rows in (keys, *matrices):
                    _swap_rows(is_wrong, rows, k, k + 1)


@as_kernel_code
def eigh(a: Any) -> Any:
    """`a` is symmetric."""
    down, up = _scales(a)
    m, vectors = a * down, _identity(a, len(a))
    _diagonalise(a, m, vectors, True)
    values = m.diagonal() * up
    _sort_rows(a, values, vectors)
    return values, vectors.T * _drift(vectors)


@as_kernel_code
def svd(a: Any) -> Any:
    """The full form, of a matrix that is no wider than it is tall.

    Rotations make the columns orthogonal (one-sided Jacobi). Reflections then give `u`, which is so
    orthogonal even where columns are zero.
    """
    down, up = _scales(a)
    columns, vh, u = a.T * down, _identity(a, a.shape[1]), _identity(a, len(a))
    _diagonalise(a, columns, vh, False)
    _sort_rows(a, np.array([-(column @ column) for column in columns]), columns, vh)
    _reflect(a, columns, u)
    drift, diagonal = _drift(vh), columns.diagonal()
    values = abs(diagonal) * drift * up
    for k in unroll(range(1, len(values))):  # rounding may have disturbed the order of a tie
        values[k] = min(values[k], values[k - 1])
    return u, values, vh * np.copysign(drift, diagonal)[:, None]


@as_kernel_code
def polar(a: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    stretch = vh.T * s @ vh
    return u @ vh, np.where(np.tri(len(stretch), dtype=bool), stretch, stretch.T)


@as_kernel_code
def reciprocals(s: Any, tolerance: Any) -> Any:
    """Of falling singular values, with zeros for those that are too small."""
    is_kept = s > tolerance * s[0]
    return np.where(is_kept, 1 / np.where(is_kept, s, 1), 0)


@as_kernel_code
def pinv(a: Any, tolerance: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return vh.T * reciprocals(s, tolerance) @ u.T
