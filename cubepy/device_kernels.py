"""The kernels with which GPU clients copy tensors and compute `arange`, and that of `astype`.

The runtime calls them. They are ordinary `@cube` kernels, so they lie outside the runtime.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.ir.types import DType, scalar_type
from cubepy.kernel import cube
from cubepy.lang.intrinsics import unroll
from cubepy.lang.positions import ABSOLUTE_POS
from cubepy.lang.types import Array, Comptime, I, N
from cubepy.runtime.tensor import Tensor
from cubepy.ufuncs import ufunc


@cube(launch_unchecked=True)
def _copy(destination: Tensor[I], source: Tensor[I]) -> None:
    rest, index = ABSOLUTE_POS, tuple[int, ...]()
    for axis in unroll(range(destination.ndim - 1, 0, -1)):
        rest, along = divmod(rest, destination.shape[axis])
        index = (along, *index)
    destination[rest, *index] = source[rest, *index]


@cube(launch_unchecked=True)
def _count_up(destination: Array[N]) -> None:
    destination[ABSOLUTE_POS] = ABSOLUTE_POS


@ufunc
def astype(x: Any, dtype: Comptime[DType]) -> Any:
    return dtype(x if dtype.kind in "bc" else x.real)


def converted(source: Tensor[Any], dtype: np.dtype[Any]) -> Tensor[Any]:
    result: Tensor[Any] = astype(source, scalar_type(dtype))
    return result


def count_up(destination: Tensor[Any]) -> None:
    """Fills it with 0, 1, 2, and so on."""
    _count_up.forall(destination.size, checked=False)(destination)


def copy(destination: Tensor[Any], source: Tensor[Any]) -> None:
    """Copies between tensors of one shape and dtype that do not overlap.

    It copies words of up to 4 bytes, so any dtype will do. Axes that are contiguous with each other
    in both tensors are merged first.
    """
    pair = (destination, source)
    word = math.gcd(4, destination.dtype.itemsize, *(tensor._address for tensor in pair))
    words = destination.dtype.itemsize // word
    axes = [(words, 1, 1)]  # innermost first: length, and stride in each tensor
    for length, *strides in zip(
        *(part[::-1] for part in (source.shape, destination.strides, source.strides)), strict=True
    ):
        inner, *steps = axes[-1]
        strides = [stride * words for stride in strides]
        if inner == 1:
            axes[-1] = (length, strides[0], strides[1])
        elif length == 1 or strides == [inner * step for step in steps]:
            axes[-1] = (inner * length, steps[0], steps[1])
        else:
            axes.append((length, strides[0], strides[1]))
    shape, *strides_of = zip(*axes[::-1], strict=True)
    as_words = [
        Tensor[Any](t.client, t._memory, t._address, np.dtype(f"u{word}"), shape, strides)
        for t, strides in zip(pair, strides_of, strict=True)
    ]
    _copy.forall(math.prod(shape), checked=False)(*as_words)
