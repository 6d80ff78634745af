"""How a tile lies in shared memory for `wgmma`, whoever puts it there."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.ir.types import DType
from cubepy.ir.warpgroups import PANEL_WIDTHS, swizzle_mask
from cubepy.mapping.shared_tiles import SharedLayout
from cubepy.mapping.unit_groups import dense_weights
from cubepy.support.arithmetic import ceil_log2, floor_log2


class PanelTile(NamedTuple):
    """A tile with two axes longer than 1, cut into swizzled panels: see `ir.warpgroups.Panels`."""

    type: DType
    inner: int  # the axis along which neighbours are stored together, from the end
    outer: int  # and that of its rows
    rows: int
    length: int  # of a row

    @property
    def width(self) -> int:
        """The bytes in a row of one panel, or 0 if no panels make up such a tile."""
        return next((n for n in PANEL_WIDTHS if self.length * self.type.itemsize % n == 0), 0)

    @property
    def bytes(self) -> int:
        return self.rows * self.length * self.type.itemsize

    def shared_layout(self) -> SharedLayout:
        """Both lengths must be powers of two."""
        columns, down = (
            [(axis, n) for n in range(ceil_log2(size))]
            for axis, size in ((self.inner, self.length), (self.outer, self.rows))
        )
        in_panel = floor_log2(self.width // self.type.itemsize)
        weights, size = dense_weights([*columns[:in_panel], *down, *columns[in_panel:]])
        mask = swizzle_mask(self.width) // self.type.itemsize
        swizzle = {bit: flips for bit, weight in weights.items() if (flips := weight >> 3 & mask)}
        return SharedLayout(self.type, weights, swizzle, size)
