"""Stores a product's result with the TMA.

Each plane writes its own 16 rows to shared memory, a panel at a time, starts the copy to the
tensor, and goes on without waiting for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.nodes import Buffer, Op, Value
from cubepy.ir.tiles import is_padded
from cubepy.ir.types import i64, u8
from cubepy.ir.warpgroups import PANEL_ALIGNMENT, PANEL_WIDTHS
from cubepy.mapping.shared_tiles import SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.hopper.plan import WarpgroupPlan
from cubepy.tiles.hopper.tma_regions import TmaRegion, find_tma_region

_PLANE_ROWS = 16
_PANEL_BYTES = _PLANE_ROWS * PANEL_WIDTHS[0]
_PANELS = 2  # for each plane: it fills one while the other is read


def staging_buffer(planes: int) -> Buffer:
    size = planes * _PANELS * _PANEL_BYTES
    return Buffer("outgoing", "shared", u8, size, alignment=PANEL_ALIGNMENT, written=True)


def region_for_store(plan: WarpgroupPlan, store: Op, layout: Layout) -> TmaRegion | None:
    """None unless the tile has an accumulator's layout, and no later access depends on it."""
    if (
        not (region := find_tma_region(store, _PLANE_ROWS))
        or None in layout.units
        or region.map.box[0] < 8
    ):
        return None
    down = region.outer
    lanes = (region.inner, 1), (region.inner, 2), (down, 0), (down, 1), (down, 2)
    planes = [bit for bit in layout.units[LANE_BITS:] if bit and bit[0] == down and bit[1] > 3]
    if layout.units != (*lanes, *planes) or is_padded(region.shape[0]):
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
        b, (layout, values), along = self.b, tile, region.map.box[0]
        shared_layout = region.shared_layout(_PLANE_ROWS, along)
        within, first_row = layout.within(shared_layout.weights), coordinates[1]
        within = within._replace(units=layout.units)  # each plane has its own panels
        for n, bit in enumerate(filter(None, layout.units[LANE_BITS:])):
            has_bit = b.op("and", b.op("shr", self.plane, n), 1)
            first_row = b.op("add", first_row, b.op("shl", has_bit, bit[1]))
        panels: dict[tuple[int, int], list[Value]] = {}
        for register, value in enumerate(values):
            beyond = layout.ones(register).difference(shared_layout.weights)
            top, left = (
                sum(1 << n for a, n in beyond if a == axis) for axis in (region.outer, region.inner)
            )
            if left < region.shape[1]:
                panels.setdefault((top, left), []).append(value)
        for n, ((top, left), held) in enumerate(panels.items()):
            slot = b.op("add", b.op("mul", self.plane, _PANELS), n % _PANELS)
            if n == 0 or n >= _PANELS:
                b.emit("wait_tma_stores", pending=min(n, _PANELS - 1), written=in_order and not n)
                b.emit("barrier", scope="plane")
            start = b.cast(b.op("mul", slot, _PANEL_BYTES // region.map.type.itemsize), i64)
            SharedTile(self.units, self.staging, shared_layout, start).write(within, held)
            b.emit("fence_async_proxy")
            b.emit("barrier", scope="plane")
            moved = b.op("add", coordinates[0], left), b.op("add", first_row, top), *coordinates[2:]
            attrs = {"buffer": op.buffer, "source": self.staging, "map": region.map}
            b.emit("tma_store", [b.op("mul", slot, _PANEL_BYTES), self.leader, *moved], **attrs)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.emit("wait_tma_stores", pending=0, written=False)
