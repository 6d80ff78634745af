"""NumPy's methods and functions for tiles, written as kernel code that the frontend inlines."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.frontend.array_expressions.prelude import accumulator, long_sum
from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import BOOL, u64, unsigned
from cubepy.lang import tiles
from cubepy.lang.intrinsics import bitcast


def _changed(shape: tuple[int, ...], function: Any, *args: Any) -> Any:
    """The shape that NumPy's function would give."""
    return function(np.broadcast_to(0, shape), *args).shape


def _without(shape: tuple[int, ...], axis: Any) -> Any:
    return _changed(shape, np.sum, axis)


@as_kernel_code
def _rounded(result: Any, dtype: Any) -> Any:
    return result.astype(dtype.computed) if dtype.is_float else result


@as_kernel_code
def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    sums = (x if x.dtype.is_complex else x.astype(accumulator(x.dtype))).sum(axis, keepdims=True)
    if x.dtype.is_integer and x.dtype.bits == 64:
        sums = long_sum(sums, (x >> 32).sum(axis, keepdims=True))
    means = sums / (x.size // sums.size)
    return _rounded(means if keepdims else tiles.reshape(means, _without(x.shape, axis)), x.dtype)


@as_kernel_code
def _variance(x: Any, axis: Any, ddof: Any, keepdims: bool) -> Any:
    wide = x if x.dtype.is_complex else x.astype(accumulator(x.dtype))
    if x.dtype.kind in "biu":  # exact distances from the least, which a `float` holds far better
        wide = (wide - wide.min(axis, keepdims=True)).astype(u64).astype(float)
    offsets = wide - mean(wide, axis, True)
    squares = (offsets * offsets.conj()).real.sum(axis, keepdims=True)
    return (squares / max(x.size // squares.size - ddof, 0)).sum(axis, keepdims=keepdims)


def var(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return _rounded(_variance(x, axis, ddof, keepdims), x.dtype)


def std(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return _rounded(np.sqrt(_variance(x, axis, ddof, keepdims)), x.dtype)


def any_true(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return (x != 0).max(axis, keepdims=keepdims)


def all_true(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return (x != 0).min(axis, keepdims=keepdims)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    return np.clip(x, min, max)


def ravel(x: Any) -> Any:
    return x.reshape(-1)


def transpose(x: Any, axes: Any = None, *more: Any) -> Any:
    return x.T if axes is None else x.permute(axes, *more)


def swapaxes(x: Any, axis1: int, axis2: int) -> Any:
    return x.permute(_changed(tuple(range(x.ndim)), np.swapaxes, axis1, axis2))


def squeeze(x: Any, axis: Any = None) -> Any:
    return x.reshape(_changed(x.shape, np.squeeze, axis))


@as_kernel_code
def view(x: Any, dtype: Any) -> Any:
    """The first element has the lowest bits, as in memory."""
    if x.dtype.is_complex:
        parts = tiles.where(tiles.arange(2) == 0, x.real[..., None], x.imag[..., None])
        return _view_of_reals(parts.reshape(*x.shape[:-1], -1), dtype)
    return _view_of_reals(x, dtype)


@as_kernel_code
def _view_of_reals(x: Any, dtype: Any) -> Any:
    rows, old, new = x.shape[:-1], unsigned(8 * x.dtype.itemsize), unsigned(8 * dtype.part.itemsize)
    bits = x.astype(old) if x.dtype is BOOL else bitcast(old, x)
    if old.bits > new.bits:
        shifts = tiles.arange(old.bits // new.bits, old) * new.bits
        bits = (bits[..., None] >> shifts).astype(new).reshape(*rows, -1)
    elif old.bits < new.bits:
        shifts = tiles.arange(new.bits // old.bits, new) * old.bits
        bits = _joined(bits.reshape(*rows, -1, len(shifts)).astype(new) << shifts)
    if dtype.is_complex:
        pairs, is_real = bits.reshape(*rows, -1, 2), tiles.arange(2) == 0
        real, imag = _joined(pairs * is_real), _joined(pairs * ~is_real)
        return complex(bitcast(dtype.part, real), bitcast(dtype.part, imag))
    return bits != 0 if dtype is BOOL else bitcast(dtype, bits)


@as_kernel_code
def _joined(bits: Any) -> Any:
    return tiles.reduce(bits, -1, operator.or_, 0)


def expand_dims(x: Any, axis: Any) -> Any:
    return x.reshape(_changed(x.shape, np.expand_dims, axis))


@as_kernel_code
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    return tiles.full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@as_kernel_code
def _diagonal(x: Any) -> Any:
    rows, columns = (x.shape * 2)[-2:]
    return tiles.arange(columns) - tiles.arange(rows).reshape(rows, 1)


def tril(x: Any, k: Any = 0) -> Any:
    return tiles.where(_diagonal(x) <= k, x, x.dtype(0))


def triu(x: Any, k: Any = 0) -> Any:
    return tiles.where(_diagonal(x) >= k, x, x.dtype(0))


METHODS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (mean, var, std, clip, ravel, transpose, swapaxes, squeeze)},
    **{"any": any_true, "all": all_true},
}
FUNCTIONS: list[Callable[..., Any]] = [expand_dims, tril, triu]
