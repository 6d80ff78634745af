"""Hopper's TMA copies and its `wgmma` instruction, as data.

The TMA (Tensor Memory Accelerator) copies between tensors and shared memory. A warpgroup is four
planes, which issue one `wgmma` together. Pickles name `TensorMap` by this module's path.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cubepy.ir.expressions import Expression, evaluate, slots_in
from cubepy.ir.facts import SMALL_TENSOR, Slot
from cubepy.ir.mma import Instruction
from cubepy.ir.types import DType

GROUP_UNITS = 128  # a warpgroup
GROUP_ROWS = 64  # of its product; each plane has 16 of them
PANEL_WIDTHS = (128, 64, 32)
PANEL_ALIGNMENT = 1024  # the swizzle repeats after so many bytes
MOST_AXES, LONGEST_BOX = 5, 256
SLIDE = 1 << 28  # see `SlidingView`


class View(NamedTuple):
    """A strided view of a tensor's memory, which the numbers of a launch decide. All count items.

    The kernel tests that the view is not empty and is within the tensor, before it uses it.
    """

    offset: Expression
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]

    @property
    def slots(self) -> list[Slot]:
        parts = (self.offset, *self.shape, *self.strides)
        return [*dict.fromkeys(slot for part in parts for slot in slots_in(part))]

    def in_launch(
        self, number: Callable[[Slot], int]
    ) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """A number that fails the kernel's test gives way to one that the driver accepts."""

        def valid(expression: Expression, least: int) -> int:
            value = evaluate(expression, number)
            return value if least <= value <= SMALL_TENSOR else least

        shape, strides = (valid(x, 1) for x in self.shape), (valid(x, 0) for x in self.strides)
        return valid(self.offset, 0), tuple(shape), tuple(strides)


class SlidingView(NamedTuple):
    """Lets the TMA copy a tile of a view whose bounds only the kernel knows, with zeros beyond.

    It describes a matrix that one more coordinate slides along memory, in steps of 16 bytes. The
    kernel slides it until it ends where the part of the tile within the bounds ends, and starts the
    copy at the corner of that part. So the rest of the copy is out of the map's bounds.

    The matrix then often starts before the tensor. The map's own address cannot, since the TMA
    accesses it for what is out of bounds. So a fourth coordinate, always `SLIDE`, makes the address
    wrap around 64 bits, which takes it back by `SLIDE` rows and `SLIDE` steps.
    """

    pitch: Expression  # items from one row to the next
    length: int  # of a row
    piece: int  # items in 16 bytes

    @property
    def slots(self) -> list[Slot]:
        return [*dict.fromkeys(slots_in(self.pitch))]

    def in_launch(
        self, number: Callable[[Slot], int]
    ) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        pitch = evaluate(self.pitch, number)
        back = -(pitch + self.piece) % (2**64 // 16 // SLIDE * self.piece)
        shape = SLIDE + 1, SMALL_TENSOR, SLIDE + 1, self.length
        return 0, shape, (back, self.piece, pitch, 1)


class TensorMap(NamedTuple):
    """Describes a tensor to the TMA. The host encodes it for each launch, as a parameter.

    One copy moves one box, which is CUDA's word for a block of the tensor. Outside the tensor a
    load reads zeros. A store writes nothing there, except to fill the 16 bytes in which a row ends.
    """

    position: int  # among the flattened arguments
    type: DType
    axes: tuple[int, ...]  # the tensor's axis of stride 1, then that of the box's rows, the rest
    box: tuple[int, int]  # items along the first two of those; it has one along the rest
    view: View | SlidingView | None = None  # in place of the tensor's own shape and strides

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
