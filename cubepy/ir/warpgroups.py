"""Hopper's copy engine and the matrix instruction of four planes together, as data."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.ir.mma.matrices import Instruction
from cubepy.ir.types import DType

GROUP_UNITS = 128  # a warpgroup
GROUP_ROWS = 64  # of its product; each plane has 16 of them
PANEL_WIDTHS = (128, 64, 32)
PANEL_ALIGNMENT = 1024  # the swizzle repeats after so many bytes
MOST_AXES, LONGEST_BOX = 5, 256


class TensorMap(NamedTuple):
    """Tells the copy engine of a tensor. The host makes one for each launch, as a parameter.

    A copy moves one box, whose rows make a panel. Beyond the tensor it reads zeros, and writes
    nothing but the rest of the 16 bytes in which a row ends.
    """

    position: int  # among the flattened arguments
    type: DType
    axes: tuple[int, ...]  # all the tensor's: that of stride 1, that of the box's rows, the rest
    box: tuple[int, int]  # items along the first two of those; it has one along the rest

    @property
    def width(self) -> int:
        return self.box[0] * self.type.itemsize


class Panels(NamedTuple):
    """A matrix in shared memory. Its rows are cut to a width, and lie panel after panel.

    In a panel the 16-byte pieces are swizzled: the low bits of a piece's number are XORed with
    those of its address from bit 7 on.
    """

    rows: int
    width: int  # in bytes
    along_depth: bool  # the rows run along the summed axis

    def place(self, row: Any, byte: Any) -> Any:
        """Before the swizzle; of numbers, or arrays of them."""
        return (byte // self.width * self.rows + row) * self.width + byte % self.width


def swizzle_mask(width: int) -> int:
    """An address is XORed with these bits of its eighth."""
    return width - 16


class GroupProduct(NamedTuple):
    """Adds to a matrix of 64 rows the product of two others, in steps along the summed axis.

    Each plane holds its sums, and a left factor that is in registers, as for `step`.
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
