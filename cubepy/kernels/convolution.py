"""`conv2d`: its arguments, and the choice of a method.

With few outputs, a unit computes each result. A 1 x 1 filter is a plain matrix product. The rest
goes to `gathered_convolution` if it suits Hopper's gathers, and else to `shifted_convolution`.
"""

from __future__ import annotations

from typing import Any

from cubepy import (
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Comptime,
    F,
    Tensor,
    cube,
)
from cubepy.errors import ArgumentTypeError
from cubepy.kernels.calls import (
    FLOATS,
    Call,
    is_contiguous,
    name_of,
    reshaped,
    working_type,
)
from cubepy.kernels.convolution_geometry import (
    CHANNELS_LAST,
    Axis,
    geometry_of,
)
from cubepy.kernels.epilogues import Epilogue
from cubepy.kernels.gathered_convolution import by_gathers, suits_gathers
from cubepy.kernels.matmul import matmul, multiply_matrices
from cubepy.kernels.plans import launch, library_function
from cubepy.kernels.shifted_convolution import by_shifts
from cubepy.kernels.transposition import permuted

_FEW_OUTPUTS = 8  # in a group; with fewer, matrix products would be mostly padding


@cube(launch_unchecked=True)
def _convolve_directly(
    out: Tensor[F],
    x: Tensor[F],
    w: Tensor[F],
    bias: Tensor[Any] | None,
    axes: Comptime[tuple[Axis, Axis]],
    channels_last: Comptime[bool],
) -> None:
    """A unit for each result. Neighbouring units take neighbours in memory."""
    down, across = axes
    if channels_last:
        image, row = divmod(ABSOLUTE_POS_Z, out.shape[2])
        column, output = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    else:
        image, output = divmod(ABSOLUTE_POS_Z, out.shape[1])
        row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    group = output * x.shape[1] // max(len(w) * w.shape[1], 1)
    dtype, first_channel = working_type(x.dtype), group * w.shape[1]
    total = dtype.type(0)
    for c in range(w.shape[1]):
        for r in range(down.taps):
            for s in range(across.taps):
                i = row * down.stride + r * down.dilation - down.padding
                j = column * across.stride + s * across.dilation - across.padding
                if 0 <= i < x.shape[2] and 0 <= j < x.shape[3]:
                    pixel = x[image, first_channel + c, i, j]
                    total += pixel.astype(dtype) * w[output, c, r, s].astype(dtype)
    out[image, output, row, column] = total if bias is None else total + bias[output].astype(dtype)


def _convolve(
    out: Tensor[Any],
    x: Tensor[Any],
    w: Tensor[Any],
    bias: Tensor[Any] | None,
    axes: list[Axis],
    groups: int,
) -> None:
    images, outputs, height, width = out.shape
    channels_last = not is_contiguous(out)
    if outputs // groups < _FEW_OUTPUTS or not w.size or not x.size:
        if channels_last:
            extent = outputs, width, images * height
        else:
            extent = width, height, images * outputs
        start = _convolve_directly.forall(extent, checked=False)
        return launch(start, out, x, w, bias, geometry_of(axes), channels_last)
    if groups == 1 and all(axis.is_pointwise for axis in axes):
        matrix, (left, c) = w[:, :, 0, 0], (permuted(t, CHANNELS_LAST) for t in (x, out))
        if is_contiguous(left) and is_contiguous(c):
            left, c = (reshaped(t, (images * height * width, t.shape[3])) for t in (left, c))
            return multiply_matrices(c, left, matrix.T, x.dtype, Epilogue(bias=bias))
        if bias is None and is_contiguous(x) and is_contiguous(out):
            right, c = (reshaped(t, (*t.shape[:2], height * width)) for t in (x, out))
            matmul(matrix, right, out=c)
            return None
    multiply = by_gathers if suits_gathers(out, x, w, axes) else by_shifts
    return multiply(out, x, w, bias, axes)


def _pair(call: Call, name: str, given: Any, least: int) -> list[int]:
    both = [*given] if isinstance(given, tuple | list) else [given]
    if len(both) not in (1, 2):
        raise call.refuse(f"{name} must be an int or a pair of them, not {given!r:.60}")
    return [call.integer(name, n, least) for n in (both[0], both[-1])]


def axes_of(
    call: Call, x: Tensor[Any], w: Tensor[Any], stride: Any, padding: Any, dilation: Any
) -> list[Axis]:
    strides, dilations = _pair(call, "stride", stride, 1), _pair(call, "dilation", dilation, 1)
    reaches = [(taps - 1) * step for taps, step in zip(w.shape[2:], dilations, strict=True)]
    if not isinstance(padding, str):
        totals = [2 * n for n in _pair(call, "padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and strides == [1, 1]):
        totals = [n * (padding == "same") for n in reaches]
    else:
        raise call.refuse(
            f'padding may be "valid", or "same" with a stride of 1, unlike {padding!r:.60}'
        )
    axes = []
    for n, size in enumerate(x.shape[2:]):
        if not 0 <= reaches[n] < size + totals[n]:
            raise call.refuse(
                f"a filter of {w.shape[2:]}, dilated by {dilation}, does not fit an input "
                f"of {x.shape[2:]}, padded by {padding}"
            )
        results = (size + totals[n] - reaches[n] - 1) // strides[n] + 1
        axes.append(Axis(size, results, w.shape[2 + n], strides[n], totals[n] // 2, dilations[n]))
    return axes


@library_function
def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    out: Any = None,
) -> Tensor[Any]:
    """As torch's, for `x` of (images, c, height, width) and `w` of (outputs, c / groups, r, s).

    If the channels of `x` are last in memory, so are the result's.
    """
    call = Call("conv2d", out, x=x, w=w, bias=bias)
    (x, w, bias), groups = call.inputs, call.integer("groups", groups, 1)
    call.require("x", x.dtype, FLOATS)
    if x.dtype != w.dtype:
        why = f"x and w must have one type, not {name_of(x.dtype)} and {name_of(w.dtype)}"
        raise call.refuse(why, ArgumentTypeError)
    if x.ndim not in (3, 4) or w.ndim != 4 or x.shape[-3] != w.shape[1] * groups or len(w) % groups:
        raise call.refuse(
            f"x and w must have the shapes (images, {groups} * c, height, width) and "
            f"({groups} * o, c, r, s), not {x.shape} and {w.shape}"
        )
    if bias is not None:
        call.require("bias", bias.dtype, FLOATS)
        if bias.shape != w.shape[:1]:
            raise call.refuse(f"bias must have the shape {w.shape[:1]}, not {bias.shape}")
    images = x if x.ndim == 4 else x[None]
    axes = axes_of(call, images, w, stride, padding, dilation)
    shape = (*x.shape[:-3], len(w), axes[0].results, axes[1].results)
    channels_last = x.ndim == 4 and x.strides[1] == 1 and not is_contiguous(x)
    result = call.result(shape, x.dtype, order=CHANNELS_LAST if channels_last else None)
    if result.size:
        _convolve(result if x.ndim == 4 else result[None], images, w, bias, axes, groups)
    return call.finish()
