"""Stores a product's result with the TMA.

Each plane writes its own 16 rows to shared memory, a panel at a time, starts the copy to the
tensor, and goes on without waiting for it. Of a transposed result it has 16 columns instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.tiles import is_padded
from cubepy.ir.types import i64, u8
from cubepy.ir.warpgroups import GROUP_ROWS, LONGEST_BOX, PANEL_ALIGNMENT, PANEL_WIDTHS
from cubepy.mapping.shared_tiles import SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.hopper.plan import WarpgroupPlan
from cubepy.tiles.hopper.tma_regions import TmaRegion, find_tma_region

_PLANE_ROWS = 16
_PANEL_BYTES = _PLANE_ROWS * PANEL_WIDTHS[0]
_PLANE_BYTES = 2 * _PANEL_BYTES  # a plane fills one panel while the others are read


def staging_buffer(planes: int) -> Buffer:
    size = planes * _PLANE_BYTES
    return Buffer("outgoing", "shared", u8, size, alignment=PANEL_ALIGNMENT, written=True)


def region_for_store(plan: WarpgroupPlan, store: Op, layout: Layout) -> TmaRegion | None:
    """None unless the tile has an accumulator's layout, and no later access depends on it."""
    whole, units = find_tma_region(store, plan.target), layout.units
    if not whole or None in units or is_padded((tile := whole.tile).rows):
        return None
    down = units[LANE_BITS - 1][0]  # type: ignore[index]
    across = tile.inner + tile.outer - down
    lanes = (across, 1), (across, 2), (down, 0), (down, 1), (down, 2)
    planes = [bit for bit in units[LANE_BITS:] if bit and bit[0] == down and bit[1] > 3]
    most = LONGEST_BOX, _PLANE_ROWS
    if down == tile.inner:
        most = _PLANE_ROWS, _PANEL_BYTES // _PLANE_ROWS // tile.type.itemsize
        # Few rows are stored sooner by the units themselves.
        if tile.rows < GROUP_ROWS or tile.type.itemsize == 1 or is_padded(tile.length):
            return None
    region = find_tma_region(store, plan.target, most)
    if not region or min(region.map.box) < 8 or units != (*lanes, *planes):
        return None
    ops = [op for op in plan.function.walk() if "buffer" in op.attrs]
    others = [op for op in ops if op is not store and op.buffer.may_overlap(store.buffer)]
    read_before = all("load" in op.name and ops.index(op) < ops.index(store) for op in others)
    return region if not others or (read_before and not is_in_loop(plan, store)) else None


def is_in_loop(plan: WarpgroupPlan, store: Op) -> bool:
    return any(outer.name == "loop" for outer in plan.enclosing(store))


class TmaStores:
    def __init__(self, units: UnitGroup, staging: Buffer, plane: Value, leader: Value) -> None:
        self.units, self.b, self.staging, self.leader = units, units.b, staging, leader
        self.plane = plane

    def store(
        self,
        op: Op,
        region: TmaRegion,
        coordinates: Sequence[Value],
        tile: tuple[Layout, Sequence[Value]],
        in_order: bool,
    ) -> None:
        """With `in_order` it first waits for earlier stores, which may be to the same addresses."""
        b, (layout, values), (along, down) = self.b, tile, region.map.box
        shared_layout = region.tile._replace(rows=down, length=along).shared_layout()
        # Each plane has its own panels.
        within, corner = (
            layout.within(shared_layout.weights)._replace(units=layout.units),
            [*coordinates],
        )
        for n, (axis, bit) in enumerate(filter(None, layout.units[LANE_BITS:])):
            has_bit, side = b.op("and", b.op("shr", self.plane, n), 1), axis == region.tile.outer
            corner[side] = b.op("add", corner[side], b.op("shl", has_bit, bit))
        panels: dict[tuple[int, int], list[Value]] = {}
        for register, value in enumerate(values):
            beyond = layout.ones(register).difference(shared_layout.weights)
            top, left = (
                sum(1 << n for a, n in beyond if a == axis)
                for axis in (region.tile.outer, region.tile.inner)
            )
            if left < region.tile.length:
                panels.setdefault((top, left), []).append(value)
        size = down * region.map.width
        slots = _PLANE_BYTES // size
        for n, ((top, left), held) in enumerate(panels.items()):
            slot = b.op("add", b.op("mul", self.plane, slots), n % slots)
            if n == 0 or n >= slots:
                b.emit("wait_tma_stores", pending=min(n, slots - 1), written=in_order and not n)
                b.emit("barrier", scope="plane")
            start = b.cast(b.op("mul", slot, size // region.map.type.itemsize), i64)
            SharedTile(self.units, self.staging, shared_layout, start).write(within, held)
            b.emit("fence_async_proxy")
            b.emit("barrier", scope="plane")
            moved = b.op("add", corner[0], left), b.op("add", corner[1], top), *corner[2:]
            attrs = {"buffer": op.buffer, "source": self.staging, "map": region.map}
            b.emit("tma_store", [b.op("mul", slot, size), self.leader, *moved], **attrs)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.emit("wait_tma_stores", pending=0, written=False)
