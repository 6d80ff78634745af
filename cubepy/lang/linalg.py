"""The linear algebra that NumPy lacks. Kernels compile it; elsewhere NumPy computes it."""

from __future__ import annotations

from typing import Any

import numpy as np


def polar(a: Any, side: str = "right") -> tuple[Any, Any]:
    """`(u, p)` with `a == u @ p`, where `u` is orthogonal and `p` is positive semidefinite.

    With `side="left"`, `a == p @ u`. As in SciPy, `u` is a reflection if `det(a)` is negative.
    """
    if side not in ("left", "right"):
        raise ValueError("side must be 'left' or 'right'")
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    axes = vh if side == "right" else u.conj().mT
    return u @ vh, axes.conj().mT * s[..., None, :] @ axes
