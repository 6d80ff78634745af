"""The matrix product."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy import Comptime, Tensor, f32, f64, i32, tile
from cubepy.kernels.calls import Call, view
from cubepy.kernels.tilings import matmul_tiling


@tile.kernel
def _matmul(
    c: tile.Partition[Any],
    a: Tensor[Any],
    b: Tensor[Any],
    step: Comptime[int],
    summed_as: Comptime[Any],
    tf32: Comptime[bool],
):
    *ones, rows, columns = c.shape
    *batch, i, j = [tile.index(axis) for axis in range(c.ndim)]
    acc = tile.zeros(c.shape, summed_as)
    for k in range(tile.num_tiles(a, -1, step)):
        left = tile.load(a, (*batch, i, k), (*ones, rows, step))
        right = tile.load(b, (*batch, k, j), (*ones, step, columns))
        acc = tile.mma(left, right, acc, tf32=tf32)
    c.store(acc.astype(c.dtype))


def _summed_as(dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "biu":
        return dtype.type if dtype.itemsize >= 4 else i32
    return f64 if dtype.itemsize == 8 else f32


def _spread(x: Tensor[Any], batch: tuple[int, ...]) -> Tensor[Any]:
    """With these axes before the last two, as NumPy would broadcast it."""
    own = [stride * (size > 1) for size, stride in zip(x.shape[:-2], x.strides, strict=False)]
    strides = (*[0] * (len(batch) - len(own)), *own, *x.strides[-2:])
    return view(x, (*batch, *x.shape[-2:]), strides)


def matmul(a: Any, b: Any, *, tf32: bool = False, out: Any = None) -> Tensor[Any]:
    """`a @ b`, as in NumPy. Products of 16-bit floats are summed in f32.

    With `tf32`, a GPU may cut f32 factors to 10 bits of fraction, to use its tensor cores.
    """
    call = Call("matmul", out, a=a, b=b)
    a, b = call.inputs
    call.require("a", a.dtype)
    call.require("b", b.dtype)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise call.refuse(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise call.refuse(f"shapes {a.shape} and {b.shape} cannot be broadcast together") from None
    dtype = np.result_type(a.dtype, b.dtype)
    c = call.result((*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1)), dtype)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if c.size:
        m, k, n = *a.shape[-2:], b.shape[-1]
        rows, columns, step = matmul_tiling(call.client, dtype, c.size // (m * n), m, n, k, tf32)
        tiles = c.reshape(*batch, m, n).partition((*[1] * len(batch), rows, columns))
        _matmul(tiles, _spread(a, batch), _spread(b, batch), step, _summed_as(dtype), bool(tf32))
    return call.finish()
