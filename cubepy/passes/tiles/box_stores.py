"""Stores a product's tile through the copy engine. Each plane sends its own rows, and goes on."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import TRUE, Buffer, Op, Value
from cubepy.ir.types import i32, u8
from cubepy.ir.warpgroups import PANEL_ALIGNMENT, PANEL_WIDTHS, swizzle_mask
from cubepy.passes.tiles.boxes import Box, find_box
from cubepy.passes.tiles.layouts import Layout
from cubepy.passes.tiles.streams import Plan
from cubepy.passes.tiles.units import Units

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
    bits = [*layout.registers, *filter(None, layout.units)]
    down = next(axis for axis, _ in bits if axis != box.inner)
    lanes = (box.inner, 1), (box.inner, 2), (down, 0), (down, 1), (down, 2)
    planes = [bit for bit in layout.units[5:] if bit and bit[0] == down and bit[1] > 3]
    if layout.units != (*lanes, *planes) or box.shape[0] & (box.shape[0] - 1):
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
        b, (layout, values), size = self.b, tile, box.map.type.itemsize
        width, (along, _), down = box.map.width, box.map.box, layout.units[2]
        assert down is not None
        rows, columns = ({(a, n): 1 << n for n in range(16)} for a in (down[0], box.inner))
        in_panel = {bit: step * width for bit, step in rows.items() if step < _PLANE_ROWS}
        in_panel |= {bit: step * size for bit, step in columns.items()}
        own = b.cast(self.units.own_part(layout, in_panel), i32)
        own = b.op("xor", own, b.op("and", b.op("shr", own, 3), swizzle_mask(width)))
        first_row = corner[1]
        for n, bit in enumerate(layout.units[5:]):
            has_bit = b.op("and", b.op("shr", self.plane, n), 1)
            first_row = b.op("add", first_row, b.op("mul", has_bit, rows[bit or down]))
        places = zip(*(self.units.register_parts(layout, w) for w in (rows, columns)), strict=True)
        held = dict(zip(places, values, strict=True))
        panels: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for row, column in sorted(held):
            if column % 2 == 0 and column < box.shape[1]:
                start = row - row % _PLANE_ROWS, column - column % along
                panels.setdefault(start, []).append((row, column))
        for n, ((top, left), pairs) in enumerate(panels.items()):
            slot = b.op("add", b.op("mul", self.plane, _PANELS), n % _PANELS)
            panel = b.op("mul", slot, _PANEL_BYTES)
            if n == 0 or n >= _PANELS:
                b.emit("wait_boxes", pending=min(n, _PANELS - 1), written=in_order and not n)
                b.emit("barrier", scope="plane")
            for row, column in pairs:
                piece = b.op("shr", b.op("xor", own, (column - left) * size), size.bit_length() - 1)
                first = b.op("mul", slot, _PANEL_BYTES // size)
                at = b.op("add", b.op("add", first, piece), (row - top) * along)
                pair = held[row, column], held[row, column + 1]
                b.emit("store", [at, TRUE, *pair], buffer=self.staging, aligned=True)
            b.emit("fence_boxes")
            b.emit("barrier", scope="plane")
            moved = b.op("add", corner[0], left), b.op("add", first_row, top), *corner[2:]
            attrs = {"buffer": op.buffer, "source": self.staging, "map": box.map}
            b.emit("store_box", [panel, self.leader, *moved], **attrs)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.emit("wait_boxes", pending=0, written=False)
