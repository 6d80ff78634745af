"""`np.linalg`'s functions with their options and results, as kernel code on `linalg_prelude`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cubepy.frontend.builtins import linalg_prelude as routines
from cubepy.frontend.operations.decorators import as_kernel_code


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class QRResult(NamedTuple):
    Q: Any
    R: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def det(a: Any) -> Any:
    return routines.det(a)


def slogdet(a: Any) -> Any:
    return SlogdetResult(*routines.slogdet(a))


def inv(a: Any) -> Any:
    return routines.solve(a, np.eye(len(a)).astype(a.dtype))


def solve(a: Any, b: Any) -> Any:
    return routines.solve(a, b.reshape(len(a), -1)).reshape(b.shape).copy()


def cholesky(a: Any, *, upper: bool = False) -> Any:
    return routines.cholesky(a.T).T.copy() if upper else routines.cholesky(a)


def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError("in a kernel, the mode of qr() is 'reduced', 'complete' or 'r'")
    (q, r), rank = routines.qr(a), len(a) if mode == "complete" else min(a.shape)
    return r[:rank].copy() if mode == "r" else QRResult(q[:, :rank].copy(), r[:rank].copy())


def eigh(a: Any, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO must be 'L' or 'U'")
    is_read = np.tri(len(a), dtype=bool)
    symmetric = np.where(is_read if UPLO.upper() == "L" else is_read.T, a, a.T)
    return EighResult(*routines.eigh(symmetric))


def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return np.linalg.eigh(a, UPLO)[0]


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if a.shape[0] >= a.shape[1]:
        u, s, vh = routines.svd(a)
    else:
        v, s, uh = routines.svd(a.T)
        u, vh = uh.T.copy(), v.T.copy()
    if not full_matrices:
        u, vh = u[:, : len(s)].copy(), vh[: len(s)].copy()
    return SVDResult(u, s, vh) if compute_uv else s


def svdvals(a: Any) -> Any:
    return np.linalg.svd(a, compute_uv=False)


def pinv(a: Any, rcond: Any = None, *, rtol: Any = None) -> Any:
    # NumPy's default of 1e-15 suits f64, in which it works on an f32 matrix too.
    default = 1e-15 if a.dtype.bits == 64 else max(a.shape) * 2.0**-23
    return routines.pinv(a, rcond if rcond is not None else rtol if rtol is not None else default)


def matrix_rank(A: Any, tol: Any = None) -> Any:
    s = np.linalg.svdvals(A)
    return (s > (s[0] * (max(A.shape) * np.finfo(A.dtype).eps) if tol is None else tol)).sum()


def cond(x: Any, p: Any = None) -> Any:
    if p in (None, 2, -2):
        s = np.linalg.svdvals(x)
        ratio = s[-1] / s[0] if p == -2 else s[0] / s[-1]
    else:
        ratio = np.linalg.norm(x, p) * np.linalg.norm(np.linalg.inv(x), p)
    return np.where(np.isnan(ratio) & ~np.isnan(x).any(), np.inf, ratio)


def polar(a: Any, side: str = "right") -> Any:
    if side not in ("left", "right"):
        raise ValueError("side must be 'left' or 'right'")
    if side == "right":
        return routines.polar(a)
    u, p = routines.polar(a.T)
    return u.T.copy(), p


@as_kernel_code
def matrix_power(a: Any, n: int) -> Any:
    if n < 0:
        return matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a if n else np.eye(len(a)).astype(a.dtype)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


OF_SQUARE: list[Callable[..., Any]] = [det, slogdet, inv, cholesky, eigh, eigvalsh]
OF_ANY_SHAPE: list[Callable[..., Any]] = [qr, svd, svdvals, pinv, matrix_rank, cond, polar]
OF_COMPLEX: list[Callable[..., Any]] = [det, inv, solve]
WITH_TOLERANCE: list[Callable[..., Any]] = [pinv, matrix_rank]  # which need not be comptime
