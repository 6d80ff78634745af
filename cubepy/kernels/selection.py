"""`take`: the items at given indexes."""

from __future__ import annotations

from typing import Any

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Tensor,
    cube,
)
from cubepy.errors import ArgumentIndexError
from cubepy.kernels.calls import COMPLEX, FACTORS, Call, reshaped
from cubepy.kernels.plans import launch, library_function
from cubepy.kernels.transposition import around, contiguous


@cube
def _from_start(index: Any, length: int) -> Any:
    """An index that is out of bounds stays as it is, for the launch's check to name."""
    if index.dtype.kind == "u":
        return index
    return index + length if -length <= index < 0 else index


@cube(launch=True)
def _take(out: Tensor[Any], x: Tensor[Any], indices: Array[Any]) -> None:
    outer, n, inner = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[outer, n, inner] = x[outer, _from_start(indices[n], x.shape[1]), inner]


@cube(launch=True)
def _take_last(out: Tensor[Any], x: Tensor[Any], indices: Array[Any]) -> None:
    outer, n = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    out[outer, n] = x[outer, _from_start(indices[n], x.shape[1])]


@library_function
def take(x: Any, indices: Any, axis: int | None = None, *, out: Any = None) -> Tensor[Any]:
    """The items at `indices` along an axis, or of `x` seen flat. Negative ones count from the end.

    An index out of bounds is an `IndexError` at the next wait for the device.
    """
    call = Call("take", out, x=x, indices=indices)
    x, indices = call.inputs
    call.require("x", x.dtype, FACTORS | COMPLEX)
    indices = call.integers("indices", indices)
    if axis is None or not x.ndim:
        x = reshaped(contiguous(x), (x.size,))
    axis = call.axis(0 if axis is None else axis, x.ndim)
    result = call.result((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if result.size and not x.size:
        raise call.refuse(f"axis {axis} of {x.shape} has no items to take", ArgumentIndexError)
    if result.size:
        x, indices = around(x, axis), contiguous(indices)
        shape = (len(x), indices.size, *x.shape[2:])
        kernel = _take if x.ndim == 3 else _take_last
        launch(kernel.forall(shape[::-1]), reshaped(result, shape), x, indices)
    return call.finish()
