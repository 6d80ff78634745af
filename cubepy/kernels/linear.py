"""`linear`: a network's layer, with its bias, activation and residual in the product's kernel."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from cubepy import Tensor
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import (
    FACTORS,
    FLOAT_FACTORS,
    Call,
    DType,
    broadcast,
    is_taped,
    reshaped,
    view,
    working_type,
)
from cubepy.kernels.epilogues import Epilogue, finish
from cubepy.kernels.lines import merged
from cubepy.kernels.matmul import multiply_matrices
from cubepy.kernels.plans import library_function
from cubepy.kernels.quantization import Quantized
from cubepy.kernels.quantized_products import multiply_quantized
from cubepy.kernels.transposition import contiguous, converted

_F32 = np.dtype(np.float32)


def _as_rows(x: Tensor[Any]) -> Tensor[Any]:
    """`x` with its leading axes as one. It is copied only if its strides do not allow a view."""
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    axes = merged(zip(x.shape[:-1], x.strides, strict=False)) or [(1, 0)]
    if len(axes) > 1:
        return reshaped(contiguous(x), shape)
    return view(x, shape, (axes[0][1], x.strides[-1]))


def _type_of_factors(x: DType, w: DType) -> DType:
    """Weights of 8 bits take the type of `x`. Two different float types give at least `f32`."""
    if x == w or (w.itemsize == 1 and x.itemsize > 1):
        return x
    return np.dtype(np.float64) if 8 in (x.itemsize, w.itemsize) else _F32


@library_function
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: Any = None,
    residual: Any = None,
    scale: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Tensor[Any]:
    """`activation(x @ w.T * scale + bias) + residual`, for `x` of (..., k) and `w` of (n, k).

    `w` may be `Quantized`, or hold 8-bit numbers. `scale` is a number, or has one for each output.
    `activation` is a `@cube` function of one number. The result has the type `dtype`, or else that
    of `x`; for 8-bit floats, `f32`.
    """
    is_number, packed = isinstance(scale, numbers.Number), w if isinstance(w, Quantized) else None
    given = {"x": x, "w": packed.data if packed else w, "scale": None if is_number else scale}
    arguments, call = (x, w, bias), Call("linear", out, residual=residual, bias=bias, **given)
    residual, bias, x, w, scales = call.inputs
    for name, tensor in zip(("residual", "bias", *given), call.inputs, strict=True):
        if tensor is not None:
            call.require(name, tensor.dtype, FLOAT_FACTORS if name == "x" else FACTORS)
    w_shape = packed.shape if packed else w.shape
    if len(w_shape) != 2 or x.shape[-1:] != w_shape[1:]:
        raise call.refuse(
            f"x and w must have the shapes (..., k) and (n, k), not {x.shape} and {w_shape}"
        )
    if not (activation is None or callable(activation)):
        why = f"activation must be a @cube function of one number, not {activation!r:.60}"
        raise call.refuse(why, ArgumentTypeError)
    shape = (*x.shape[:-1], w_shape[0])
    scales, bias, residual = (
        None if tensor is None else broadcast(call, name, tensor, wanted)
        for name, tensor, wanted in [
            ("scale", scales, shape[-1:]),
            ("bias", bias, shape[-1:]),
            ("residual", residual, shape),
        ]
    )
    factor = call.number("scale", scale) if is_number else None
    wide = x.dtype if x.dtype.itemsize > 1 else _F32
    result = call.result(
        shape, wide if dtype is None else call.dtype(dtype, FLOAT_FACTORS), in_place=True
    )
    if result.size:
        residual = None if residual is None else _as_rows(residual)
        epilogue = Epilogue(factor, scales, bias, activation, residual)
        rows, x = _as_rows(result), _as_rows(x)
        factors = wide if packed else _type_of_factors(x.dtype, w.dtype)
        if activation is not None and is_taped():
            # A tape differentiates a launch as it was compiled. A rule for the whole call would
            # see the activation's globals and closure as they are in the backward pass.
            sums = linear(*arguments, scale=scale, dtype=working_type(factors))
            finish(rows, _as_rows(sums)[None], Epilogue(activation=activation, residual=residual))
        elif packed and x.size:
            multiply_quantized(rows, converted(x, wide), w, packed.format, epilogue)
        else:
            w = view(w, w_shape, (0, 0)) if packed else w
            multiply_matrices(rows, x, w.T, factors, epilogue)
    return call.finish()
