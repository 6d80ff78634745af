"""The gradients of `conv2d`, from the library's own products."""

from __future__ import annotations

from typing import Any

from cubepy import Tensor
from cubepy.kernels.calls import working_type
from cubepy.kernels.convolution import conv2d
from cubepy.kernels.convolution_geometry import Axis
from cubepy.kernels.matmul import matmul
from cubepy.kernels.transposition import contiguous


def _padded_length(axis: Axis) -> int:
    """Of the input, from the start of its padding to the last item that it has or a tap reads."""
    return max(axis.padding + axis.size, _span(axis) + (axis.taps - 1) * axis.dilation)


def _span(axis: Axis) -> int:
    return (axis.results - 1) * axis.stride + 1


def _inside(axis: Axis) -> slice:
    return slice(axis.padding, axis.padding + axis.size)


def _under(axis: Axis, tap: int) -> slice:
    """The items of the padded input that a tap reads."""
    return slice(tap * axis.dilation, tap * axis.dilation + _span(axis), axis.stride)


def input_gradient(
    seeds: Tensor[Any], x: Tensor[Any], w: Tensor[Any], axes: list[Axis], groups: int
) -> Tensor[Any]:
    """The seeds, spread out by the stride, are convolved with the filter turned round."""
    if not x.size:
        return x.client.zeros(x.shape, x.dtype)
    lengths = [_padded_length(axis) + (axis.taps - 1) * axis.dilation for axis in axes]
    spread = x.client.zeros((len(x), *lengths, len(w)), x.dtype).transpose(0, 3, 1, 2)
    spread[:, :, *(_under(axis, axis.taps - 1) for axis in axes)] = seeds
    turned = w.reshape(groups, len(w) // groups, *w.shape[1:]).transpose(0, 2, 1, 3, 4)
    turned = turned[..., ::-1, ::-1].reshape(x.shape[1], len(w) // groups, *w.shape[2:])
    padded = conv2d(spread, turned, dilation=tuple(axis.dilation for axis in axes), groups=groups)
    found: Tensor[Any] = padded[:, :, *map(_inside, axes)]
    return found


def filter_gradient(
    seeds: Tensor[Any], x: Tensor[Any], w: Tensor[Any], axes: list[Axis], groups: int
) -> Tensor[Any]:
    """For each tap, a product that sums over the pixels of all images. It has 32 bits or more."""
    down, across = axes
    (outputs, channels, *taps), dtype = w.shape, working_type(w.dtype)
    padded = x.client.zeros((len(x), *map(_padded_length, axes), x.shape[1]), x.dtype)
    padded[:, *map(_inside, axes)] = x.transpose(0, 2, 3, 1)
    pixels = len(x) * down.results * across.results
    found = x.client.empty((*taps, outputs, channels), dtype)
    left = contiguous(seeds.transpose(0, 2, 3, 1)).reshape(pixels, groups, outputs // groups)
    for r in range(down.taps):
        for s in range(across.taps):
            right = padded[:, _under(down, r), _under(across, s)].reshape(pixels, groups, channels)
            out = found[r, s].reshape(groups, outputs // groups, channels)
            matmul(left.transpose(1, 2, 0), right.transpose(1, 0, 2), dtype=dtype, out=out)
    return found.transpose(2, 3, 0, 1)
