"""The producer: the one unit that runs ahead of the warpgroups, and starts their TMA loads."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import UNBOUNDED, Op, Value, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.tiles.hopper.plan import WarpgroupPlan, producer_can_run
from cubepy.tiles.hopper.ring_buffers import RingBuffers
from cubepy.transforms.positions import logical_position


class Producer(Rewriter):
    """Copies the kernel's control flow and scalar code, with a TMA load for each planned load.

    It drops all tile arithmetic. Scalar code that no load needs is left for dead code removal.
    """

    def __init__(self, plan: WarpgroupPlan, rings: RingBuffers, index: Sequence[Value]) -> None:
        super().__init__(plan.function, rings.b)
        self.plan, self.rings, self.index = plan, rings, index
        # A fault ends a `while`, so the producer must see the same faults as the consumers.
        self.keeps_checks = any(op.args[0] is UNBOUNDED for op in plan.control_flow())

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.index)]
        if tma_load := self.plan.tma_loads.get(op):
            self.rings.fill(
                tma_load.ring,
                op.buffer,
                tma_load.region,
                tma_load.region.coordinates(self.b, self.get),
            )
        elif producer_can_run(op) or (op.name == "check" and self.keeps_checks):
            return self.copy(op)
        return [undefined(result.type) for result in op.results]
