"""The producer, which runs ahead of the warpgroups and starts the copies of their tiles.

It is one unit if the TMA makes all the copies, and a whole warpgroup if some tiles are gathered.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import UNBOUNDED, Op, Value, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.core.row_gathers import IndexTiles, index_tiles_of
from cubepy.tiles.hopper.plan import StagedLoad, WarpgroupPlan, producer_can_run
from cubepy.tiles.hopper.ring_buffers import RingBuffers
from cubepy.tiles.hopper.tma_regions import TmaRegion
from cubepy.transforms.positions import logical_position


class Producer(Rewriter):
    """Copies the kernel's control flow and scalar code, and starts a copy for each planned load.

    It drops all tile arithmetic but the indexes of gathers. Scalar code that no load needs is left
    for dead code removal. `leader` is true for the unit that gives the TMA its orders.
    """

    def __init__(
        self,
        plan: WarpgroupPlan,
        rings: RingBuffers,
        units: UnitGroup,
        leader: Value,
        index: Sequence[Value],
    ) -> None:
        super().__init__(plan.function, rings.b)
        self.plan, self.rings, self.leader, self.index = plan, rings, leader, index
        # A fault ends a `while`, so the producer must see the same faults as the consumers.
        self.keeps_checks = any(op.args[0] is UNBOUNDED for op in plan.control_flow())
        self.indexes = IndexTiles(units, plan.varying_bits, self.get)
        # Each tile of indexes is computed where the kernel has it, which may be outside the loop.
        self.layouts: dict[Value, list[Layout]] = defaultdict(list)
        for gather in plan.gathers():
            for wanted in index_tiles_of(gather, units.unit_bits):
                for value, layout in self.indexes.needed_for(*wanted):
                    self.layouts[value].append(layout)

    def visit(self, op: Op) -> Sequence[Value]:
        for value in op.results:
            for layout in self.layouts.get(value, ()):
                self.indexes.get(value, layout)
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.index)]
        if staged := self.plan.staged.get(op):
            self._start(staged)
        elif "orders_launches" in op.attrs or (op.name == "check" and self.keeps_checks):
            return self.copy(op)
        elif producer_can_run(op) and (op.regions or not self.plan.varying_bits.bits(*op.results)):
            return self.copy(op)
        return [undefined(result.type) for result in op.results]

    def _start(self, staged: StagedLoad) -> None:
        if isinstance(region := staged.copy, TmaRegion):
            corner = region.coordinates(self.b, self.get)
            self.b.if_(self.leader, lambda: self.rings.fill(staged.ring, region, corner))
        else:
            self.rings.gather(staged.ring, region, staged.tile, self.indexes)
