"""Ring buffers in shared memory, which the producer fills and the consumers empty.

Each stage of a ring holds one tile, and has two `mbarrier`s. `full` completes when the TMA has
written the tile, and `empty` when every consumer plane has released it:

    producer:   wait empty; start the TMA load, which signals full
    consumers:  wait full; read the tile; arrive at empty

A gather of rows is copied by all the producer's units instead, and `full` counts their copies.
Every unit keeps its own cursor for each ring: the next stage, and a phase bit that flips each time
round. So the two sides stay in step through any loops and branches that both of them take.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Buffer, Value, const
from cubepy.ir.types import i32, i64, u8, u64
from cubepy.ir.warpgroups import PANEL_ALIGNMENT
from cubepy.mapping.shared_tiles import SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.core.row_gathers import IndexTiles, RowGather, copy_rows
from cubepy.tiles.hopper.panels import PanelTile
from cubepy.tiles.hopper.tma_regions import TmaRegion

_MOST_STAGES = 8
_BARRIER_BYTES = 2 * u64.itemsize  # of each stage


@dataclass(eq=False)
class RingBuffer:
    stage_bytes: int
    depth: int = 1
    in_loop: bool = False
    fillers: int = 1  # the units whose copies fill a stage
    is_written: bool = False  # by the consumers, who need no mbarriers and no further stages
    start: int = 0  # in the buffer of stages
    first_barrier: int = 0


class Stage(NamedTuple):
    number: Value
    phase: Value  # 0 or 1, as `mbarrier_wait` takes it


def choose_depths(rings: Sequence[RingBuffer], room: int, several_instances: bool) -> bool:
    """Shares `room` bytes among the rings, first those used in loops. False if it is too few."""
    room -= sum(ring.depth * (ring.stage_bytes + _BARRIER_BYTES) for ring in rings)
    # Once a loop has four stages, it gains more from having the next instance's tiles ready.
    for in_loop, most in ((True, 4), (False, 1 + several_instances), (True, _MOST_STAGES)):
        for depth in range(1, most):
            for ring in rings:
                cost = ring.stage_bytes + _BARRIER_BYTES
                is_next = ring.in_loop == in_loop and ring.depth == depth and not ring.is_written
                if is_next and cost <= room:
                    ring.depth, room = depth + 1, room - cost
    return room >= 0


class RingBuffers:
    def __init__(self, b: Builder, rings: Iterable[RingBuffer], planes: int) -> None:
        """`planes` is the number of consumer planes."""
        self.b, self.planes, self.numbers = b, planes, {ring: n for n, ring in enumerate(rings)}
        size = barriers = 0
        for ring in self.numbers:
            ring.start, size = size, size + ring.depth * ring.stage_bytes
            ring.first_barrier, barriers = barriers, barriers + 2 * ring.depth
        self.stages = Buffer("stages", "shared", u8, size, alignment=PANEL_ALIGNMENT, written=True)
        self.barriers = Buffer("barriers", "shared", u64, barriers, alignment=8, written=True)
        # For each ring, the next stage and its phase.
        self.cursors = Buffer(
            "places", "local", i32, 2 * len(self.numbers), written=True, keeps_step=True
        )

    def set_up(self) -> None:
        b = self.b

        def make_barriers() -> None:
            for ring in self.numbers:
                for n in range(2 * ring.depth):
                    at, arrivals = (
                        const(i32, ring.first_barrier + n),
                        n % 2 * self.planes or ring.fillers,
                    )
                    b.emit("mbarrier_init", [at], buffer=self.barriers, arrivals=arrivals)
            b.emit("fence_async_proxy")

        for n in range(2 * len(self.numbers)):
            b.store(self.cursors, const(i32, n), const(i32, 0))
        b.if_(b.op("eq", b.op("register", kind="unit", axis=0), 0), make_barriers)
        b.emit("barrier", scope="cube")

    def _cursor(self, ring: RingBuffer, part: int) -> Value:
        return const(i32, 2 * self.numbers[ring] + part)

    def _barrier(self, ring: RingBuffer, stage: Value, empty: bool) -> Value:
        return self.b.op("add", self.b.op("mul", stage, 2), ring.first_barrier + empty)

    def advance(self, ring: RingBuffer) -> Stage:
        b = self.b
        stage, phase = (b.load(self.cursors, i32, self._cursor(ring, part)) for part in (0, 1))
        wraps = b.op("eq", stage, ring.depth - 1)
        b.store(
            self.cursors, self._cursor(ring, 0), b.op("select", wraps, 0, b.op("add", stage, 1))
        )
        b.store(self.cursors, self._cursor(ring, 1), b.op("xor", phase, b.cast(wraps, i32)))
        return Stage(stage, phase)

    def address(self, ring: RingBuffer, stage: Value) -> Value:
        return self.b.op("add", self.b.op("mul", stage, ring.stage_bytes), ring.start)

    def shared_tile(
        self, units: UnitGroup, ring: RingBuffer, stage: Value, tile: PanelTile
    ) -> SharedTile:
        b, pieces = self.b, self.b.op("shr", self.address(ring, stage), 4)
        start = b.op("mul", b.cast(pieces, i64), 16 // tile.type.itemsize)
        return SharedTile(units, self.stages, tile.shared_layout(), start)

    def _next_empty(self, ring: RingBuffer) -> Value:
        stage, phase = self.advance(ring)
        # A new barrier counts as having completed phase 1, so the first time round does not wait.
        args = [self._barrier(ring, stage, True), self.b.op("xor", phase, 1)]
        self.b.emit("mbarrier_wait", args, buffer=self.barriers)
        return stage

    def gather(
        self, ring: RingBuffer, rows: RowGather, tile: PanelTile, indexes: IndexTiles
    ) -> None:
        """For all the producer's units: as `fill`, for a gather of rows."""
        stage = self._next_empty(ring)
        copy_rows(rows, indexes, self.shared_tile(indexes.units, ring, stage, tile), to_stage=True)
        self.b.emit(
            "arrive_after_copies", [self._barrier(ring, stage, False)], buffer=self.barriers
        )

    def fill(self, ring: RingBuffer, region: TmaRegion, coordinates: Sequence[Value]) -> None:
        """For the producer: waits for the next stage to be empty, and starts the loads into it."""
        b, stage, tile = self.b, self._next_empty(ring), region.tile
        full = self._barrier(ring, stage, False)
        b.emit("mbarrier_arrive", [full, TRUE], buffer=self.barriers, bytes=tile.bytes)
        rows, length, (along, down), size = (
            tile.rows,
            tile.length,
            region.map.box,
            tile.type.itemsize,
        )
        attrs = {
            "buffer": self.stages,
            "source": region.access.buffer,
            "barriers": self.barriers,
            "map": region.map,
        }
        for column in range(0, length, along):
            for row in range(0, rows, down):
                to = b.op("add", self.address(ring, stage), (column * rows + row * along) * size)
                moved = b.op("add", coordinates[0], column), b.op("add", coordinates[1], row)
                b.emit("tma_load", [to, full, *moved, *coordinates[2:]], **attrs)

    def acquire(self, ring: RingBuffer) -> Stage:
        """For a consumer: waits for the next stage to be full."""
        self.wait_until_full(ring, stage := self.advance(ring))
        if ring.fillers > 1:  # `wgmma` must see what the units' copies wrote
            self.b.emit("fence_async_proxy")
        return stage

    def wait_until_full(self, ring: RingBuffer, stage: Stage) -> None:
        full = self._barrier(ring, stage.number, False)
        self.b.emit("mbarrier_wait", [full, stage.phase], buffer=self.barriers)

    def acquired_earlier(self, ring: RingBuffer, takes: int) -> Value:
        """The stage that was acquired last (`takes` is 1), or the one before (2)."""
        b = self.b
        stage = b.op("sub", b.load(self.cursors, i32, self._cursor(ring, 0)), takes)
        return b.op("select", b.op("lt", stage, 0), b.op("add", stage, ring.depth), stage)

    def release(self, ring: RingBuffer, stage: Value, mask: Value) -> None:
        """Lets the producer refill a stage. The mask picks one unit of each plane, or none."""
        args = [self._barrier(ring, stage, True), mask]
        self.b.emit("mbarrier_arrive", args, buffer=self.barriers, bytes=0)
