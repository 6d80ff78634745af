"""The derivatives of the decompositions, in closed form, so that no iteration is differentiated."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.builtins import linalg_prelude as routines
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.lang.gradients import stop_gradient


@as_kernel_code
def _divided(top: Any, bottom: Any) -> Any:
    """Zero where the divisor is: there the factors are not unique, and have no derivative."""
    return np.where(bottom == 0, 0, top / np.where(bottom == 0, 1, bottom))


@as_kernel_code
def _over_gaps(turns: Any, values: Any, size: Any) -> Any:
    """Divides by the gaps between the values.

    Turns that cancel but for rounding, beside terms of this size, count as none. So it is for
    `u @ vh`, and a small gap would magnify that error.
    """
    is_rounding = abs(turns) <= 8 * np.finfo(turns.dtype).eps * size
    return _divided(
        turns - stop_gradient(np.where(is_rounding, turns, 0)), values - values[:, None]
    )


@as_kernel_code
def _unknown(values: Any, of_values: Any, size: Any) -> Any:
    """NaN, as in torch, where equal values have unequal cotangents and the vectors have some too.

    So it is for `u * f(s) @ vh`, whose derivative there cannot be found from the cotangents.
    """
    least = 1e-3 * (abs(of_values).max() + size / abs(values).max())
    is_unknown = (values == values[:, None]) & (abs(of_values - of_values[:, None]) > least)
    return np.where(is_unknown & (size > 0), values.dtype(np.nan), 0)


@routines.svd.vjp
@as_kernel_code
def _svd(cotangents: Any, a: Any) -> Any:
    (u, s, vh), (of_u, of_s, of_vh), n = routines.svd(a), cotangents, a.shape[1]
    left, right = u.T @ of_u, vh @ of_vh.T
    size = abs(left).max() + abs(right).max()
    left, right = left - left.T, right - right.T
    together = _over_gaps(left[:n, :n] + right, s, size) + _unknown(s, of_s, size)
    inner = np.diag(of_s) + (together + _divided(left[:n, :n] - right, s + s[:, None])) / 2
    if len(a) > n:
        inner = np.vstack((inner, _divided(left[n:, :n], s)))
    return (u @ inner @ vh,)


@routines.eigh.vjp
@as_kernel_code
def _eigh(cotangents: Any, a: Any) -> Any:
    (values, vectors), (of_values, of_vectors) = routines.eigh(a), cotangents
    turns = vectors.T @ of_vectors
    size = abs(turns).max()
    inner = _over_gaps(turns - turns.T, values, size) / 2 + _unknown(values, of_values, size)
    return (vectors @ (np.diag(of_values) + inner) @ vectors.T,)


@routines.qr.vjp
@as_kernel_code
def _qr(cotangents: Any, a: Any) -> Any:
    """It holds too where a column is already zero below the diagonal, and is not reflected."""
    (q, r), of_q, inner = routines.qr(a), cotangents[0], np.triu(cotangents[1])
    turns, steps = q.T @ of_q - inner @ r.T, min(len(a) - 1, a.shape[1])
    if steps:
        below = np.tril(turns - turns.T, -1)[:, :steps]
        inner[:, :steps] += routines.solve(r[:steps, :steps].copy(), below.T.copy()).T
    return (q @ inner,)


@routines.pinv.vjp
@as_kernel_code
def _pinv(cotangent: Any, a: Any, tolerance: Any) -> Any:
    """It divides only by gaps between a value that is kept and one that is dropped."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    f, turns = routines.reciprocals(s, tolerance), u.T @ cotangent.T @ vh.T
    both = np.outer(f, f)
    slopes = np.where(both != 0, -both, _divided(f - f[:, None], s - s[:, None]))
    inner = slopes * (turns + turns.T) + _divided(f + f[:, None], s + s[:, None]) * (
        turns - turns.T
    )
    found = u @ inner @ vh / 2
    if a.shape[0] > a.shape[1]:
        found = found + (cotangent.T @ vh.T - u @ turns) * (f * f) @ vh
    elif a.shape[0] < a.shape[1]:
        found = found + u * (f * f) @ (u.T @ cotangent.T - turns @ vh)
    return found, None


@routines.polar.vjp
@as_kernel_code
def _polar(cotangents: Any, a: Any) -> Any:
    """It has no gaps in it, so it holds where singular values repeat."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    of_rotation, of_stretch = cotangents[0], cotangents[1] + cotangents[1].T
    turns = u.T @ of_rotation @ vh.T
    inner = _divided(turns - turns.T + s[:, None] * (vh @ of_stretch @ vh.T), s + s[:, None])
    found = u @ inner @ vh
    if a.shape[0] > a.shape[1]:
        found = found + _divided(of_rotation @ vh.T - u @ turns, s) @ vh
    elif a.shape[0] < a.shape[1]:
        across = _divided(u.T @ of_rotation, s[:, None]) + vh @ of_stretch
        found = found + u @ (across - across @ vh.T @ vh)
    return (found,)


@routines.det.vjp
@as_kernel_code
def _det(cotangent: Any, a: Any) -> Any:
    """The matrix of cofactors, which a singular matrix has too."""
    n = len(a)
    if n == 1:
        cofactors = np.ones_like(a)
    elif n == 2:
        cofactors = np.array([[a[1, 1], -a[1, 0]], [-a[0, 1], a[0, 0]]])
    elif n == 3:
        cofactors = np.array([np.cross(a[k - 2], a[k - 1]) for k in (0, 1, 2)])
    elif a.dtype.is_complex:  # `svd` is only for real ones; if it is singular, this is not finite
        cofactors = routines.det(a) * np.linalg.inv(a).T
    else:
        u, s, vh = routines.svd(a)
        others = np.where(np.eye(n, dtype=bool), 1, s).prod(1)
        cofactors = np.sign(routines.det(u @ vh)) * (u * others @ vh)
    return (cotangent * np.conj(cofactors),)
