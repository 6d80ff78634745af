"""The decompositions of small matrices, written as kernel code.

Each takes a matrix of 32- or 64-bit floats, which `linalg` has checked. Up to 4x4 the loops unroll
and all stays in registers; the same code runs as loops over local memory for a larger one.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import DType, signed
from cubepy.lang.gradients import stop_gradient
from cubepy.lang.intrinsics import bitcast, local, unroll, vector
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
    """Beside 1 this is nothing, and yet its square is a normal number."""
    return 2.0 ** (2 - _format(dtype)[2] // 2)


@as_kernel_code
def _steps(a: Any, *bounds: Any) -> Any:
    """A range, which unrolls if the matrix `a` is small."""
    return unroll(range(*bounds)) if max(a.shape) <= _LARGEST_UNROLLED else range(*bounds)


@as_kernel_code
def _scratch(a: Any, values: Any) -> Any:
    """A copy of `values` that the `_steps` of `a` can index."""
    if max(a.shape) <= _LARGEST_UNROLLED:
        return np.array(values, a.dtype)
    copy = local(a.dtype, values.shape)
    copy[...] = values
    return copy


@as_kernel_code
def _loaded(scratch: Any) -> Any:
    """A copy in registers."""
    return np.array([*scratch])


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
def _mix_rows(rows: Any, i: Any, j: Any, mix: Any) -> None:
    """Replaces two rows with `mix` of them. In memory a loop does it, to keep the code short."""
    if isinstance(rows, np.ndarray):
        rows[i], rows[j] = mix(vector(*rows[i]), vector(*rows[j]))
    else:
        for k in range(rows.shape[1]):
            rows[i, k], rows[j, k] = mix(rows[i, k], rows[j, k])


@as_kernel_code
def _dot(rows: Any, i: Any, j: Any) -> Any:
    if isinstance(rows, np.ndarray):
        return rows[i] @ rows[j]
    return sum((rows[i, k] * rows[j, k] for k in range(rows.shape[1])), rows.dtype(0))


@as_kernel_code
def _swap_rows(condition: Any, rows: Any, i: Any, j: Any) -> None:
    if isinstance(rows, np.ndarray):
        _mix_rows(rows, i, j, lambda x, y: (select(condition, y, x), select(condition, x, y)))
    elif condition:
        _mix_rows(rows, i, j, lambda x, y: (y, x))


# Gaussian elimination


@as_kernel_code
def _headroom(a: Any) -> Any:
    """The exponent of a factor that keeps elimination from either end of the floats' range."""
    bits, fraction, bias = _format(a.dtype)
    largest, edge = max(_size(a).flat), 2.0 ** (bias - fraction)
    return select(largest > edge, bits(-fraction), select(largest < 1 / edge, bits(fraction), 0))


@as_kernel_code
def _eliminate(a: Any, rows: Any) -> Any:
    """Makes the square at the left of `rows` upper triangular, with partial pivoting.

    Returns whether it swapped rows an odd number of times. What is below the diagonal is stale.
    """
    n, is_odd = len(a), False
    for k in _steps(a, n - 1):
        for i in _steps(a, k + 1, n):
            is_larger = _size(rows[i, k]) > _size(rows[k, k])
            _swap_rows(is_larger, rows, k, i)
            is_odd = is_odd != is_larger
        pivot = select(rows[k, k] == 0, 1, rows[k, k])
        for i in _steps(a, k + 1, n):
            factor = rows[i, k] / pivot
            for j in _steps(a, k + 1, rows.shape[1]):
                rows[i, j] -= factor * rows[k, j]
    return is_odd


@as_kernel_code
def _determinant(a: Any) -> Any:
    """As a fraction and an exponent, so that no partial product overflows."""
    shift = _headroom(a)
    rows = _scratch(a, a * _power_of_two(a.dtype, shift))
    fraction, exponent = select(_eliminate(a, rows), a.dtype(-1), 1), -len(a) * shift
    for k in _steps(a, len(a)):
        own = _exponent(rows[k, k])
        fraction *= rows[k, k] * _power_of_two(a.dtype, -own)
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
def real_det(a: Any) -> Any:
    """The same, with a rule for its derivative."""
    return det(a)


@as_kernel_code
def slogdet(a: Any) -> Any:
    fraction, exponent = _determinant(a)
    return np.sign(fraction), np.log(abs(fraction)) + exponent * a.dtype(math.log(2))


@as_kernel_code
def solve(a: Any, b: Any) -> Any:
    """`b` is a matrix."""
    n, scale = len(a), _power_of_two(a.dtype, _headroom(a))
    left, right = a * scale, b * scale
    if n <= _LARGEST_UNROLLED:
        rows = np.hstack((left, right))
    else:  # side by side, they may be more than registers hold
        rows = local(a.dtype, (n, n + b.shape[1]))
        rows[:, :n], rows[:, n:] = left, right
    _eliminate(a, rows)
    for k in _steps(a, n - 1, -1, -1):
        reciprocal = 1 / rows[k, k]
        for column in _steps(a, n, rows.shape[1]):
            x = rows[k, column]
            for j in _steps(a, k + 1, n):
                x -= rows[k, j] * rows[j, column]
            rows[k, column] = x / rows[k, k] if b.shape[1] == 1 else x * reciprocal
    return _loaded(rows[:, n:])


@as_kernel_code
def cholesky(a: Any) -> Any:
    lower = _scratch(a, a)
    for i in _steps(a, len(a)):
        for j in _steps(a, i + 1):
            rest = lower[i, j]
            for k in _steps(a, j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return np.tril(_loaded(lower))


# Householder reflections


@as_kernel_code
def _reflect(a: Any, columns: Any, basis: Any) -> None:
    """Makes a matrix upper triangular, with LAPACK's signs, and applies the same to a basis.

    Both are given by their columns, which are scaled to be near 1. What is below the diagonal is
    stale.
    """
    count, length = columns.shape
    for k in _steps(a, min(count, length - 1)):
        head, tail = columns[k, k], a.dtype(0)
        for i in _steps(a, k + 1, length):
            tail += columns[k, i] * columns[k, i]
        is_done = tail < _negligible(a.dtype) ** 2 / _epsilon(a.dtype)
        norm = np.copysign(np.sqrt(select(is_done, 1, head * head + tail)), head)
        lead = head + norm
        weight = select(is_done, 0, 1 / (norm * lead))
        for rows, first in ((columns, k + 1), (basis, 0)):
            for j in _steps(a, first, len(rows)):
                along = lead * rows[j, k]
                for i in _steps(a, k + 1, length):
                    along += columns[k, i] * rows[j, i]
                along *= weight
                rows[j, k] -= along * lead
                for i in _steps(a, k + 1, length):
                    rows[j, i] -= along * columns[k, i]
        columns[k, k] = select(is_done, head, -norm)


@as_kernel_code
def qr(a: Any) -> Any:
    """The complete form."""
    scales = [_scales(column) for column in a.T]
    columns = _scratch(a, (a * vector(*[down for down, _ in scales])).T)
    q = _scratch(a, np.eye(len(a)))
    _reflect(a, columns, q)
    return _loaded(q), np.triu(_loaded(columns).T * vector(*[up for _, up in scales]))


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
    _mix_rows(rows, p, q, lambda x, y: (c * x - s * y, s * x + c * y))


@as_kernel_code
def _is_coupled(a: Any, first: Any, second: Any, coupling: Any) -> Any:
    """Whether a rotation would change more than rounding does."""
    epsilon = _epsilon(a.dtype)
    return coupling * coupling > max(a.shape) * epsilon**2 * abs(first * second) + epsilon**4


@as_kernel_code
def _drift(rows: Any, k: Any) -> Any:
    """The factor that brings a row back to length 1, after the roundings of its rotations."""
    return 1.5 - 0.5 * _dot(rows, k, k)


@as_kernel_code
def _sort_rows(a: Any, keys: Any, *matrices: Any) -> None:
    """Into the rising order of `keys`, which has one column."""
    for end in _steps(a, len(keys) - 1, 0, -1):
        for k in _steps(a, end):
            is_wrong = keys[k + 1, 0] < keys[k, 0]
            for rows in (keys, *matrices):
                _swap_rows(is_wrong, rows, k, k + 1)


@as_kernel_code
def eigh(a: Any) -> Any:
    """`a` is symmetric."""
    n, (down, up) = len(a), _scales(a)
    m, vectors = _scratch(a, a * down), _scratch(a, np.eye(n))
    for _ in range(_MOST_SWEEPS):
        is_coupled = False
        for p in _steps(a, n - 1):
            for q in _steps(a, p + 1, n):
                is_coupled |= _is_coupled(a, m[p, p], m[q, q], m[p, q])
        if not is_coupled:
            break
        for p in _steps(a, n - 1):
            for q in _steps(a, p + 1, n):
                c, s = _rotation(m[p, p], m[q, q], m[p, q])
                moved = s / c * m[p, q]
                first, second = m[p, p] - moved, m[q, q] + moved
                _rotate_rows(m, p, q, c, s)
                _rotate_rows(vectors, p, q, c, s)
                m[p, p], m[q, q], m[p, q], m[q, p] = first, second, 0, 0
                for k in _steps(a, n):
                    m[k, p], m[k, q] = m[p, k], m[q, k]
    values = _scratch(a, np.zeros((n, 1)))
    for k in _steps(a, n):
        values[k, 0], drift = m[k, k] * up, _drift(vectors, k)
        for j in _steps(a, n):
            vectors[k, j] *= drift
    _sort_rows(a, values, vectors)
    return _loaded(values[:, 0]), _loaded(vectors).T.copy()


@as_kernel_code
def svd(a: Any) -> Any:
    """The full form, of a matrix that is no wider than it is tall.

    Rotations make the columns orthogonal (one-sided Jacobi). Reflections then give `u`, which is so
    orthogonal even where columns are zero.
    """
    n, (down, up) = a.shape[1], _scales(a)
    columns, vh = _scratch(a, (a * down).T), _scratch(a, np.eye(n))

    def products(p: Any, q: Any) -> Any:
        return _dot(columns, p, p), _dot(columns, q, q), _dot(columns, p, q)

    for _ in range(_MOST_SWEEPS):
        is_coupled = False
        for p in _steps(a, n - 1):
            for q in _steps(a, p + 1, n):
                is_coupled |= _is_coupled(a, *products(p, q))
        if not is_coupled:
            break
        for p in _steps(a, n - 1):
            for q in _steps(a, p + 1, n):
                c, s = _rotation(*products(p, q))
                _rotate_rows(columns, p, q, c, s)
                _rotate_rows(vh, p, q, c, s)
    values = _scratch(a, np.zeros((n, 1)))
    for k in _steps(a, n):
        values[k, 0] = -_dot(columns, k, k)
    _sort_rows(a, values, columns, vh)
    u = _scratch(a, np.eye(len(a)))
    _reflect(a, columns, u)
    previous = a.dtype(math.inf)
    for k in _steps(a, n):
        drift = _drift(vh, k)
        # Rounding may have disturbed the order of a tie.
        values[k, 0] = previous = min(abs(columns[k, k]) * drift * up, previous)
        for j in _steps(a, n):
            vh[k, j] *= np.copysign(drift, columns[k, k])
    return _loaded(u), _loaded(values[:, 0]), _loaded(vh)


@as_kernel_code
def polar(a: Any) -> Any:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    stretch = vh.T * s @ vh
    return u @ vh, np.where(np.tri(len(stretch), dtype=bool), stretch, stretch.T)
