"""Rings of stages in shared memory, which one unit fills and the rest of the cube empties.

Both sides count their way round a ring. Each stage has two barriers: `full` opens when its tile
has arrived, and `empty` when every plane has finished with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, Buffer, Value, const
from cubepy.ir.types import i32, u8, u64
from cubepy.ir.warpgroups import PANEL_ALIGNMENT
from cubepy.tiles.hopper.tma_regions import Box

_DEEPEST = 8
_BARRIER_BYTES = 2 * u64.itemsize  # of each stage


@dataclass(eq=False)
class Ring:
    stage_bytes: int
    depth: int = 1
    in_loop: bool = False
    start: int = 0  # in the buffer of stages
    first_barrier: int = 0


class Stage(NamedTuple):
    number: Value
    lap: Value  # its parity


def deepen(rings: Sequence[Ring], room: int, several_instances: bool) -> bool:
    """Deals out shared memory, first to the rings that loops go round. False if it is short."""
    room -= sum(ring.depth * (ring.stage_bytes + _BARRIER_BYTES) for ring in rings)
    # Once a loop has four stages, it gains more from having the next instance's tiles ready.
    for in_loop, most in ((True, 4), (False, 1 + several_instances), (True, _DEEPEST)):
        for depth in range(1, most):
            for ring in rings:
                cost = ring.stage_bytes + _BARRIER_BYTES
                if ring.in_loop == in_loop and ring.depth == depth and cost <= room:
                    ring.depth, room = depth + 1, room - cost
    return room >= 0


class Rings:
    def __init__(self, b: Builder, rings: Iterable[Ring], planes: int) -> None:
        """`planes` take the tiles."""
        self.b, self.planes, self.numbers = b, planes, {ring: n for n, ring in enumerate(rings)}
        size = barriers = 0
        for ring in self.numbers:
            ring.start, size = size, size + ring.depth * ring.stage_bytes
            ring.first_barrier, barriers = barriers, barriers + 2 * ring.depth
        self.stages = Buffer("stages", "shared", u8, size, alignment=PANEL_ALIGNMENT, written=True)
        self.barriers = Buffer("barriers", "shared", u64, barriers, alignment=8, written=True)
        # For each ring, the next stage and the parity of the lap.
        self.places = Buffer(
            "places", "local", i32, 2 * len(self.numbers), written=True, keeps_step=True
        )

    def set_up(self) -> None:
        b = self.b

        def make_barriers() -> None:
            for ring in self.numbers:
                for n in range(2 * ring.depth):
                    at, arrivals = const(i32, ring.first_barrier + n), n % 2 * self.planes or 1
                    b.emit("mbarrier_init", [at], buffer=self.barriers, arrivals=arrivals)
            b.emit("fence_boxes")

        for n in range(2 * len(self.numbers)):
            b.store(self.places, const(i32, n), const(i32, 0))
        b.if_(b.op("eq", b.op("register", kind="unit", axis=0), 0), make_barriers)
        b.emit("barrier", scope="cube")

    def _place(self, ring: Ring, part: int) -> Value:
        return const(i32, 2 * self.numbers[ring] + part)

    def _barrier(self, ring: Ring, stage: Value, empty: bool) -> Value:
        return self.b.op("add", self.b.op("mul", stage, 2), ring.first_barrier + empty)

    def _advance(self, ring: Ring) -> Stage:
        b = self.b
        stage, lap = (b.load(self.places, i32, self._place(ring, part)) for part in (0, 1))
        wraps = b.op("eq", stage, ring.depth - 1)
        b.store(self.places, self._place(ring, 0), b.op("select", wraps, 0, b.op("add", stage, 1)))
        b.store(self.places, self._place(ring, 1), b.op("xor", lap, b.cast(wraps, i32)))
        return Stage(stage, lap)

    def address(self, ring: Ring, stage: Value) -> Value:
        return self.b.op("add", self.b.op("mul", stage, ring.stage_bytes), ring.start)

    def fill(self, ring: Ring, source: Buffer, box: Box, corner: Sequence[Value]) -> None:
        b, (stage, lap) = self.b, self._advance(ring)
        # A new barrier has just ended a lap of odd parity, so the first lap does not wait.
        empty, full = self._barrier(ring, stage, True), self._barrier(ring, stage, False)
        b.emit("mbarrier_wait", [empty, b.op("xor", lap, 1)], buffer=self.barriers)
        b.emit("mbarrier_arrive", [full, TRUE], buffer=self.barriers, bytes=box.bytes)
        (rows, length), (along, down), size = box.shape, box.map.box, box.map.type.itemsize
        attrs = {"buffer": self.stages, "source": source, "barriers": self.barriers, "map": box.map}
        for column in range(0, length, along):
            for row in range(0, rows, down):
                to = b.op("add", self.address(ring, stage), (column * rows + row * along) * size)
                moved = b.op("add", corner[0], column), b.op("add", corner[1], row)
                b.emit("load_box", [to, full, *moved, *corner[2:]], **attrs)

    def take(self, ring: Ring) -> Stage:
        self.await_tile(ring, stage := self._advance(ring))
        return stage

    def await_tile(self, ring: Ring, stage: Stage) -> None:
        full = self._barrier(ring, stage.number, False)
        self.b.emit("mbarrier_wait", [full, stage.lap], buffer=self.barriers)

    def taken_earlier(self, ring: Ring, takes: int) -> Value:
        """The stage of the last tile taken (1), or of the one before (2)."""
        b = self.b
        stage = b.op("sub", b.load(self.places, i32, self._place(ring, 0)), takes)
        return b.op("select", b.op("lt", stage, 0), b.op("add", stage, ring.depth), stage)

    def release(self, ring: Ring, stage: Value, mask: Value) -> None:
        """The mask picks one unit of each plane, or none."""
        args = [self._barrier(ring, stage, True), mask]
        self.b.emit("mbarrier_arrive", args, buffer=self.barriers, bytes=0)
