"""Stores a product's tile through the copy engine. Each plane sends its own rows, and goes on."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.tiles import is_padded
from cubepy.ir.types import i64, u8
from cubepy.ir.warpgroups import PANEL_ALIGNMENT, PANEL_WIDTHS
from cubepy.mapping.layouts import LANE_BITS, Layout
from cubepy.tiles.hopper.streams import Plan
from cubepy.tiles.hopper.tma_regions import Box, find_box
from cubepy.tiles.shared_tiles import SharedTile
from cubepy.tiles.units import Units

_PLANE_ROWS = 16
_PANEL_BYTES = _PLANE_ROWS * PANEL_WIDTHS[0]
_PANELS = 2  # for each plane: it fills one while the other is read


def staging_buffer(planes: int) -> Buffer:
    size = planes * _PANELS * _PANEL_BYTES
    return Buffer("outgoing", "shared", u8, size, alignment=PANEL_ALIGNMENT, written=True)


def box_for_store(plan: Plan, store: Op, layout: Layout) -> Box | None:
    """If the tile lies as a product's does, and nothing has to wait for the store."""
    if not (box := find_box(store, _PLANE_ROWS)) or None in layout.units or box.map.box[0] < 8:
        return None
    down = box.outer
    lanes = (box.inner, 1), (box.inner, 2), (down, 0), (down, 1), (down, 2)
    planes = [bit for bit in layout.units[LANE_BITS:] if bit and bit[0] == down and bit[1] > 3]
    if layout.units != (*lanes, *planes) or is_padded(box.shape[0]):
        return None
    ops = [op for op in plan.function.walk() if "buffer" in op.attrs]
    others = [op for op in ops if op is not store and op.buffer.may_overlap(store.buffer)]
    read_before = all("load" in op.name and ops.index(op) < ops.index(store) for op in others)
    return box if not others or (read_before and not repeats(plan, store)) else None


def repeats(plan: Plan, store: Op) -> bool:
    return any(outer.name == "loop" for outer in plan.around(store))


class BoxStores:
    def __init__(self, units: Units, staging: Buffer, plane: Value, leader: Value) -> None:
        self.units, self.b, self.staging, self.leader = units, units.b, staging, leader
        self.plane = plane

    def store(
        self,
        op: Op,
        box: Box,
        corner: Sequence[Value],
        tile: tuple[Layout, Sequence[Value]],
        in_order: bool,
    ) -> None:
        """With `in_order`, it may write where its last store did."""
        b, (layout, values), along = self.b, tile, box.map.box[0]
        arrangement = box.arrangement(_PLANE_ROWS, along)
        within, first_row = layout.within(arrangement.weights), corner[1]
        within = within._replace(units=layout.units)  # each plane has its own panels
        for n, bit in enumerate(filter(None, layout.units[LANE_BITS:])):
            has_bit = b.op("and", b.op("shr", self.plane, n), 1)
            first_row = b.op("add", first_row, b.op("shl", has_bit, bit[1]))
        panels: dict[tuple[int, int], list[Value]] = {}
        for register, value in enumerate(values):
            beyond = layout.ones(register).difference(arrangement.weights)
            top, left = (
                sum(1 << n for a, n in beyond if a == axis) for axis in (box.outer, box.inner)
            )
            if left < box.shape[1]:
                panels.setdefault((top, left), []).append(value)
        for n, ((top, left), held) in enumerate(panels.items()):
            slot = b.op("add", b.op("mul", self.plane, _PANELS), n % _PANELS)
            if n == 0 or n >= _PANELS:
                b.emit("wait_boxes", pending=min(n, _PANELS - 1), written=in_order and not n)
                b.emit("barrier", scope="plane")
            start = b.cast(b.op("mul", slot, _PANEL_BYTES // box.map.type.itemsize), i64)
            SharedTile(self.units, self.staging, arrangement, start).write(within, held)
            b.emit("fence_boxes")
            b.emit("barrier", scope="plane")
            moved = b.op("add", corner[0], left), b.op("add", first_row, top), *corner[2:]
            attrs = {"buffer": op.buffer, "source": self.staging, "map": box.map}
            b.emit("store_box", [b.op("mul", slot, _PANEL_BYTES), self.leader, *moved], **attrs)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.emit("wait_boxes", pending=0, written=False)
