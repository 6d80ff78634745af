"""The unit that runs ahead of the warpgroups, and fills their rings."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.ir.nodes import (
    UNBOUNDED,
    Op,
    Value,
    undefined,
)
from cubepy.ir.rewriter import Rewriter
from cubepy.tiles.hopper.rings import Rings
from cubepy.tiles.hopper.streams import Plan, is_known_ahead
from cubepy.transforms.positions import logical_position


class Filler(Rewriter):
    """The kernel less its tiles. Whatever does not lead to a copy is left dead."""

    def __init__(self, plan: Plan, rings: Rings, index: Sequence[Value]) -> None:
        super().__init__(plan.function, rings.b)
        self.plan, self.rings, self.index = plan, rings, index
        self.keeps_checks = any(op.args[0] is UNBOUNDED for op in plan.steering())

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.index)]
        if stream := self.plan.streams.get(op):
            self.rings.fill(stream.ring, op.buffer, stream.box, stream.box.corner(self.b, self.get))
        elif is_known_ahead(op) or (op.name == "check" and self.keeps_checks):
            return self.copy(op)
        return [undefined(result.type) for result in op.results]
