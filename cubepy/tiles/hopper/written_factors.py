"""Passes a right factor that the consumers compute through shared memory, where `wgmma` needs it.

    w = dequantise(bytes)             write w to the next buffer; barrier
    acc = mma x, w, acc         ->    start acc += x @ that buffer

The buffers are used in turn, so the next factor is computed while the last product runs. One
barrier is enough: a unit that has passed it knows that every product from `count - 1` turns ago is
over, and so may overwrite that one's buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS
from cubepy.ir.nodes import Op, Value
from cubepy.ir.warpgroups import PANEL_ALIGNMENT, Panels
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import ceil_log2, round_up
from cubepy.tiles.hopper.panels import PanelTile
from cubepy.tiles.hopper.ring_buffers import RingBuffer, RingBuffers


@dataclass(eq=False)
class WrittenFactor:
    product: Op
    # It is written just before this: the product, or the outermost loop or branch around that in
    # which the factor does not change.
    reader: Op
    ring: RingBuffer = field(init=False)

    def __post_init__(self) -> None:
        size = round_up(self._tile(ROWS).bytes, PANEL_ALIGNMENT)
        self.ring = RingBuffer(size, is_written=True)

    def _tile(self, inner: int) -> PanelTile:
        shape, outer = self.product.attrs["right"], ROWS + COLUMNS - inner
        rows, length = (1 << ceil_log2(shape[axis]) for axis in (outer, inner))
        return PanelTile(self.product.args[1].type, inner, outer, rows, length)

    def write(
        self, units: UnitGroup, rings: RingBuffers, layout: Layout, values: Sequence[Value]
    ) -> tuple[Value, Panels]:
        """Gives the factor's address and panels. They lie along a unit's runs, if they can."""
        tile = self._tile(COLUMNS)
        if not (tile.type.bits == 16 and tile.width and (COLUMNS, 0) in layout.registers):
            tile = self._tile(ROWS)
        stage = rings.advance(self.ring).number
        rings.shared_tile(units, self.ring, stage, tile).write(layout, values)
        units.b.emit("fence_async_proxy")
        units.barrier()
        return rings.address(self.ring, stage), Panels(tile.rows, tile.width, tile.inner == ROWS)
