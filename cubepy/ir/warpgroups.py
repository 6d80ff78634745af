"""Hopper's TMA copies and its `wgmma` instruction, as data.

The TMA (Tensor Memory Accelerator) copies between tensors and shared memory. A warpgroup is four
planes, which issue one `wgmma` together. Pickles name `TensorMap` by this module's path.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.ir.mma import Instruction
from cubepy.ir.types import DType

GROUP_UNITS = 128  # a warpgroup
GROUP_ROWS = 64  # of its product; each plane has 16 of them
PANEL_WIDTHS = (128, 64, 32)
PANEL_ALIGNMENT = 1024  # the swizzle repeats after so many bytes
MOST_AXES, LONGEST_BOX = 5, 256


class TensorMap(NamedTuple):
    """Describes a tensor to the TMA. The host encodes it for each launch, as a parameter.

    One copy moves one box, which is CUDA's word for a block of the tensor. Outside the tensor a
    load reads zeros. A store writes nothing there, except to fill the 16 bytes in which a row ends.
    """

    position: int  # among the flattened arguments
    type: DType
    axes: tuple[int, ...]  # the tensor's axis of stride 1, then that of the box's rows, the rest
    box: tuple[int, int]  # items along the first two of those; it has one along the rest

    @property
    def width(self) -> int:
        """The bytes in one row of the box."""
        return self.box[0] * self.type.itemsize


class Panels(NamedTuple):
    """A matrix in shared memory, cut into panels of `width` bytes that lie one after another.

    Within a panel the 16-byte pieces are swizzled: the low bits of a piece's number are XORed with
    the bits of its address from bit 7 on.
    """

    rows: int
    width: int  # in bytes
    along_depth: bool  # the rows run along the summed axis

    def place(self, row: Any, byte: Any) -> Any:
        """The offset of a byte of a row, before the swizzle. It takes numbers or arrays."""
        return (byte // self.width * self.rows + row) * self.width + byte % self.width


def swizzle_mask(width: int) -> int:
    """The swizzled address is `address ^ (address >> 3 & mask)`."""
    return width - 16


class Wgmma(NamedTuple):
    """Adds to a matrix of 64 rows the product of two others, in steps along the summed axis.

    Each plane holds its sums, and a left factor that is in registers, in the fragments of `step`.
    """

    step: Instruction
    columns: int
    left: Panels | None
    right: Panels
    steps: int

    def __str__(self) -> str:
        return f"m64n{self.columns}k{self.step.depth}x{self.steps}.{self.step.left_type}"

    @property
    def left_words(self) -> int:
        return 0 if self.left else self.steps * self.step.words(self.step.left)

    def advance(self, panels: Panels, steps: int) -> int:
        """The bytes from a factor's first step to a later one."""
        depth = steps * self.step.depth
        size = self.step.left_type.itemsize
        return int(panels.place(0, depth * size) if panels.along_depth else panels.place(depth, 0))
