"""The derivatives of the decompositions, in closed form, so that no iteration is differentiated."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.frontend.builtins import linalg_prelude as routines
from cubepy.frontend.core import numbers
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Scalar
from cubepy.frontend.operations.calls import builtin
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.frontend.operations.differentiation import map_leaves, with_run_time_floats
from cubepy.lang.gradients import stop_gradient
from cubepy.lang.intrinsics import kernel_only
from cubepy.lang.maths import select

_TIED = (
    "the values of this decomposition repeat, so its vectors have no derivative. A function "
    "that does not depend on which vectors are chosen, such as `u * f(s) @ vh`, has one: compute "
    "it here, without storing the factors in between"
)
_FREE_COLUMNS = (
    "the target depends on which columns complete this basis, and that choice has no derivative"
)
# In units of rounding: the least gap that is worth dividing by, and the most error of a sum.
_LEAST_GAP, _MOST_ERROR = 128, 1024


@kernel_only
def _slope(array: Any, kind: str) -> Any:
    """Its derivative as the decomposition's values move apart: see `autodiff/limits.py`."""


@kernel_only
def _unless(is_refused: Any, reason: str, array: Any) -> Any:
    """The array, or a `GradientError` from the launch."""


@builtin(_slope, always=True)
def _lower_slope(ctx: Context, array: Any, kind: str) -> Any:
    def slope(x: Scalar) -> Scalar:
        return Scalar(ctx.b.op("tie_slope", x.value, kind=kind))

    return map_leaves(ctx, slope, with_run_time_floats(ctx, array))


@builtin(_unless, always=True)
def _lower_unless(ctx: Context, is_refused: Any, reason: str, array: Any) -> Any:
    def refusable(x: Scalar) -> Scalar:
        flag = numbers.convert(ctx, numbers.number(ctx, is_refused), x.value.type)
        return Scalar(ctx.b.op("refusable", x.value, flag, reason=reason))

    return map_leaves(ctx, refusable, with_run_time_floats(ctx, array))


@as_kernel_code
def _divided(top: Any, bottom: Any) -> Any:
    """Zero where the divisor is: there the factors are not unique, and have no derivative."""
    return np.where(bottom == 0, 0, top / np.where(bottom == 0, 1, bottom))


@as_kernel_code
def _sizes(terms: Any, values: Any) -> Any:
    """Of the values, of the terms, and of the terms' slopes, second slopes and probes."""
    slopes = _slope(terms, "first")
    arrays = terms, slopes, _slope(slopes, "second"), _slope(terms, "probe")
    return stop_gradient((_slope(values, "first")[-1], *[abs(x).max() for x in arrays]))


@as_kernel_code
def _quotient(top: Any, gap: Any, sizes: Any) -> Any:
    """`top / gap`, or its limit where both are so small that rounding would spoil it."""
    (scale, size, steepness, curvature, probed), eps = sizes, np.finfo(top.dtype).eps
    slope, step = _slope(top, "first"), _slope(gap, "first")
    # L'Hôpital's rule, to second order, so that the limit has the right derivative too.
    bend = _slope(slope, "second") - _slope(step, "second") * slope / step
    limit = (slope - gap * bend / (2 * step)) / step

    distance, rounding = abs(gap) / scale, eps * (size + steepness)
    is_straight = (gap == 0) | (distance * curvature <= 0.05 * (size + steepness))
    is_tied = (distance <= _LEAST_GAP * eps) & is_straight
    change, near = distance * steepness, eps ** (1 / 3)
    is_near = (distance <= near) | ((change > 0) & (change <= near * size))
    agrees = abs(top - gap * limit) <= 16 * rounding  # it may not, if a kink lies in the gap

    error = _MOST_ERROR * (rounding + eps * probed)
    turns_freely = (abs(top) <= error) & (abs(_slope(top, "probe")) <= error)
    is_lost = (gap == 0) | (abs(top) <= _LEAST_GAP * eps * size)
    is_refused = is_tied & (not turns_freely) & is_lost & (size > 0)
    takes_limit = select(is_tied, turns_freely, is_near & is_straight & agrees)
    # A top that is all rounding, as for `u @ vh`, counts as 0, since a small gap would magnify it.
    plain = _divided(top - stop_gradient(select(abs(top) <= 8 * eps * size, top, 0)), gap)
    return _unless(is_refused, _TIED, select(takes_limit, limit, plain))


@as_kernel_code
def _quotients(tops: Any, gaps: Any, sizes: Any) -> Any:
    """Above the diagonal, with zeros elsewhere."""
    found = np.zeros_like(tops)
    for i, j in np.ndindex(tops.shape):
        if i < j:
            found[i, j] = _quotient(tops[i, j], gaps[i, j], sizes)
    return found


@as_kernel_code
def _unless_turned(turns: Any, size: Any, found: Any) -> Any:
    """`turns` are the cotangents of rotations among the columns that only complete a basis."""
    is_turned = abs(turns).max() > _MOST_ERROR * np.finfo(turns.dtype).eps * size
    return _unless(is_turned, _FREE_COLUMNS, found)


routines.svd._values_at, routines.eigh._values_at = 1, 0


@routines.svd.vjp
@as_kernel_code
def _svd(given: Any, a: Any) -> Any:
    ((of_u, of_s, of_vh), (u, s, vh)), n = given, a.shape[1]
    left, right = u.T @ of_u, vh @ of_vh.T
    sizes = _sizes(np.append(left, right), s)
    left, right = left - left.T, right - right.T
    together = _quotients(left[:n, :n] + right, s - s[:, None], sizes)
    opposed = _quotients(left[:n, :n] - right, s + s[:, None], sizes)
    inner = np.diag(of_s) + (together + together.T + opposed - opposed.T) / 2
    if len(a) > n:
        below = [[_quotient(row[j], s[j], sizes) for j in range(n)] for row in left[n:]]
        inner = np.vstack((inner, np.array(below)))
    if len(a) > n + 1:
        inner = _unless_turned(left[n:, n:], sizes[1], inner)
    return (u @ inner @ vh,)


@routines.eigh.vjp
@as_kernel_code
def _eigh(given: Any, a: Any) -> Any:
    (of_values, of_vectors), (values, vectors) = given
    turns = vectors.T @ of_vectors
    inner = _quotients(turns - turns.T, values - values[:, None], _sizes(turns, values)) / 2
    return (vectors @ (np.diag(of_values) + inner + inner.T) @ vectors.T,)


@routines.qr.vjp
@as_kernel_code
def _qr(cotangents: Any, a: Any) -> Any:
    """It holds too where a column is already zero below the diagonal, and is not reflected."""
    (q, r), of_q, inner = routines.qr(a), cotangents[0], np.triu(cotangents[1])
    turns, steps = q.T @ of_q - inner @ r.T, min(len(a) - 1, a.shape[1])
    if steps:
        below = np.tril(turns - turns.T, -1)[:, :steps]
        inner[:, :steps] += routines.solve(r[:steps, :steps].copy(), below.T.copy()).T
    if len(a) > steps + 1:
        inner = _unless_turned((turns - turns.T)[steps:, steps:], abs(turns).max(), inner)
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


@routines.solve.vjp
@as_kernel_code
def _solve(cotangent: Any, a: Any, b: Any) -> Any:
    of_b = routines.solve(np.conj(a.T), cotangent)
    return -of_b @ np.conj(routines.solve(a, b).T), of_b


@routines.cholesky.vjp
@as_kernel_code
def _cholesky(cotangent: Any, a: Any) -> Any:
    """For the lower triangle, which is all that it reads."""
    lower, halves = routines.cholesky(a), np.tri(len(a)) - np.eye(len(a)) / 2
    inverse = np.linalg.inv(lower)
    found = inverse.T @ (lower.T @ cotangent * halves.astype(a.dtype)) @ inverse
    return ((found + found.T) * halves.astype(a.dtype),)


@routines.slogdet.vjp
@as_kernel_code
def _slogdet(cotangents: Any, a: Any) -> Any:
    return (cotangents[1] * np.linalg.inv(a).T,)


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
