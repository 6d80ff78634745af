"""NumPy's functions of small arrays that are made of others, written as kernel code."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code


@as_kernel_code
def _along(function: Any, a: Any, axis: Any) -> Any:
    """Applies a function of a vector, which gives as many numbers, along one axis."""
    if axis is None or a.ndim == 1:
        assert axis in (None, 0, -1), "a vector has only the axis 0"
        return np.array(function(a.ravel()))
    lines = a.swapaxes(axis, -1)
    found = np.array([function(line) for line in lines.reshape(-1, lines.shape[-1])])
    return found.reshape(lines.shape).swapaxes(axis, -1).copy()


@as_kernel_code
def _sorted(line: Any) -> Any:
    return sorted(line, key=lambda x: (x != x, x))  # NaN comes last


@as_kernel_code
def _order(line: Any) -> Any:
    return sorted(range(len(line)), key=lambda n: (line[n] != line[n], line[n]))


@as_kernel_code
def _running(combine: Any, first: Any, line: Any) -> Any:
    totals = [first]
    for x in list(line)[1:]:
        totals.append(combine(totals[-1], x))
    return totals


def sort(a: Any, axis: Any = -1) -> Any:
    return _along(_sorted, a, axis)


def sort_in_place(a: Any, axis: Any = -1) -> None:
    a[...] = _along(_sorted, a, axis)


def argsort(a: Any, axis: Any = -1) -> Any:
    return _along(_order, a, axis)


def cumsum(a: Any, axis: Any = None) -> Any:
    return _along(lambda line: _running(operator.add, line[:1].sum(), line), a, axis)


def cumprod(a: Any, axis: Any = None) -> Any:
    return _along(lambda line: _running(operator.mul, line[:1].prod(), line), a, axis)


def median(a: Any, axis: Any = None) -> Any:
    lines = np.moveaxis(np.sort(a, axis), axis or 0, 0)
    middle = lines[(len(lines) - 1) // 2 : len(lines) // 2 + 1].mean(0)
    return np.where(np.isnan(lines[-1]), lines[-1], middle)


def take(a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        return a.ravel()[np.array(indices)]
    return a[(*[slice(None)] * (axis % a.ndim), np.array(indices))]


def trace(a: Any, offset: int = 0) -> Any:
    return a.diagonal(offset).sum(-1)


def fill_diagonal(a: Any, val: Any) -> None:
    steps = list(range(min(a.shape)))
    a[(steps,) * a.ndim] = val


METHODS: list[Callable[..., Any]] = [argsort, cumsum, cumprod, take, trace]
FUNCTIONS: list[Callable[..., Any]] = [*METHODS, sort, median, fill_diagonal]
