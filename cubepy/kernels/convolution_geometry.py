"""What the kernels of `conv2d` share: the geometry of an axis, and the filter as matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z, F, Tensor, cube
from cubepy.kernels.calls import is_aligned, is_contiguous, view
from cubepy.kernels.plans import launch, scratch
from cubepy.kernels.transposition import permuted
from cubepy.support.arithmetic import round_up

CHANNELS_LAST = 0, 2, 3, 1
FEW_CHANNELS = 16  # with fewer, the taps in a row of the filter are taken together


class Axis(NamedTuple):
    """The geometry along the height or the width."""

    size: int  # of the input
    results: int
    taps: int
    stride: int
    padding: int  # before the input
    dilation: int

    @property
    def is_pointwise(self) -> bool:
        """Whether each result comes from the input at its own place alone."""
        return (self.results, self.taps, self.stride, self.padding) == (self.size, 1, 1, 0)


def geometry_of(axes: list[Axis]) -> tuple[Axis, ...]:
    """Without the sizes, so that a new size of image compiles nothing."""
    return tuple(axis._replace(size=0, results=0) for axis in axes)


def bias_by_groups(bias: Tensor[Any] | None, groups: int) -> Tensor[Any] | None:
    """As (groups, outputs)."""
    if bias is None:
        return None
    outputs, step = len(bias) // groups, bias.strides[0]
    return view(bias, (groups, outputs), (outputs * step, step))


@cube(launch_unchecked=True)
def _pack_filter(out: Tensor[F], w: Tensor[F]) -> None:
    """`out` is (outputs, rows, columns, channels)."""
    r, s = divmod(ABSOLUTE_POS_Y, w.shape[3])
    out[ABSOLUTE_POS_Z, r, s, ABSOLUTE_POS_X] = w[ABSOLUTE_POS_Z, ABSOLUTE_POS_X, r, s]


def filter_by_taps(w: Tensor[Any], groups: int, folded_taps: int) -> Tensor[Any]:
    """As (groups, taps, outputs, channels), with aligned rows."""
    outputs, channels, height, width = w.shape
    taps, length = height * width // folded_taps, channels * folded_taps
    pitch, packed = round_up(length, 16 // w.dtype.itemsize), permuted(w, CHANNELS_LAST)
    if not (pitch == length and is_contiguous(packed) and is_aligned(w)):
        packed = scratch(w.client, (outputs, taps, pitch), w.dtype)
        steps = (pitch, channels) if folded_taps > 1 else (width * pitch, pitch)
        target = view(packed, (outputs, height, width, channels), (taps * pitch, *steps, 1))
        launch(_pack_filter.forall((channels, height * width, outputs), checked=False), target, w)
    each = outputs // groups
    return view(packed, (groups, taps, each, length), (each * taps * pitch, pitch, taps * pitch, 1))
