"""`np.sort` and `np.argsort` of tiles: a bitonic network, written as kernel code.

At each step an element is compared with the one whose place differs in one bit. It gets that one by
a reduction over the pair, for which the compiler picks registers, shuffles or shared memory.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from cubepy.frontend.operations.decorators import as_kernel_code
from cubepy.ir.types import BOOL, i32, u8, unsigned
from cubepy.lang import tiles
from cubepy.lang.intrinsics import bitcast


def _steps(size: int) -> tuple[tuple[int, int], ...]:
    """The length of the runs that are being merged, and the distance within each pair."""
    return tuple((2 << n, 1 << m) for n in range(size.bit_length() - 1) for m in range(n, -1, -1))


def _axis(axis: int, ndim: int) -> int:
    return int(np.lib.array_utils.normalize_axis_index(axis, ndim))


@as_kernel_code
def _partners(x: Any, distance: int) -> Any:
    pairs = bitcast(unsigned(x.dtype.bits), x).reshape(*x.shape[:-1], -1, 2, distance)
    others = pairs ^ tiles.reduce(pairs, -2, operator.xor, 0, keepdims=True)
    return bitcast(x.dtype, others.reshape(x.shape))


@as_kernel_code
def _comes_first(a: Any, a_place: Any, b: Any, b_place: Any, length: int) -> Any:
    """NaN comes after every number, and padding after that. Ties keep their order."""
    is_tie = (a == b) | (a != a) & (b != b) | (a_place >= length) | (b_place >= length)
    return tiles.where(is_tie, a_place < b_place, (a < b) | (b != b))


@as_kernel_code
def _sorted_with_places(given: Any, axis: Any) -> Any:
    """With the axis last."""
    x = given.ravel() if axis is None else given.swapaxes(_axis(axis, given.ndim), -1)
    x, length = x.astype(u8) if x.dtype is BOOL else x, x.shape[-1]
    if (size := 1 << (length - 1).bit_length()) > length:
        x = tiles.concatenate([x, tiles.zeros((*x.shape[:-1], size - length), x.dtype)], -1)
    shape, own = x.shape, tiles.arange(size, i32)
    places = tiles.broadcast_to(own, shape)
    for run, distance in _steps(size):
        other, other_places = _partners(x, distance), _partners(places, distance)
        wants_first = (own & distance == 0) == (own & run == 0)
        stays = _comes_first(x, places, other, other_places, length) == wants_first
        x, places = tiles.where(stays, x, other), tiles.where(stays, places, other_places)
    return x[..., :length].astype(given.dtype), places[..., :length].astype(int)


def sort(x: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    found = _sorted_with_places(x, axis)[0]
    return found if axis is None else found.swapaxes(axis, -1)


def argsort(x: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    found = _sorted_with_places(x, axis)[1]
    return found if axis is None else found.swapaxes(axis, -1)
