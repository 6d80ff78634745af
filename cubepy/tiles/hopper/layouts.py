"""Gives `wgmma` products their layouts, and passes any other products to `PortableMatmul`."""

from __future__ import annotations

import dataclasses

from cubepy.analysis.uniformity import varying_values
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS
from cubepy.ir.nodes import Op, Value
from cubepy.ir.tiles import Shape, bits_of
from cubepy.ir.warpgroups import GROUP_UNITS
from cubepy.mapping.blocking import Blocking
from cubepy.support.arithmetic import floor_log2
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.core.matmul_interface import LoopHooks, MatmulLowering
from cubepy.tiles.hopper.plan import WarpgroupPlan
from cubepy.tiles.matmul.portable import PortableMatmul
from cubepy.tiles.matmul.prefetches import Prefetches
from cubepy.tiles.matmul.software_pipelining import CombinedHooks


class WarpgroupLayouts(MatmulLowering):
    resident = 1

    def __init__(self, plan: WarpgroupPlan) -> None:
        self.blocking = Blocking(floor_log2(plan.groups * GROUP_UNITS), 3)
        others, target = MatmulLowering(), dataclasses.replace(plan.target, more_shared=0)
        if rest := [op for op in plan.all_products if op not in plan.products]:
            others = PortableMatmul(plan.function, target, rest, False, self.blocking)
        self.plan, self.others = plan, others
        self.skipped_ops, self.own_ops = {*plan.skipped_ops, *others.skipped_ops}, others.own_ops
        # Products that follow others, as in attention, have no registers to spare.
        derived = varying_values(plan.function, lambda op: op.name == "tile_mma")
        first = [op for op in plan.products if derived.isdisjoint(op.args[:2])]
        taken = {*self.skipped_ops, *self.own_ops, *plan.staged}
        self.prefetches = Prefetches(plan.function, first, taken, self.blocking.unit_bits)
        self.skipped_ops |= self.prefetches.loads

    def _stacked(self, fragment: Layout, shape: Shape) -> Layout:
        """Each plane takes 16 rows, one plane below another. Further rows go to more registers."""
        planes = [(ROWS, 4 + n) for n in range(1 + self.plan.groups)]
        rest = [
            b for b in bits_of(shape) if b not in (*fragment.registers, *fragment.lanes, *planes)
        ]
        return Layout((*fragment.registers, *rest), (*fragment.lanes, *planes))

    def result_layout(self, product: Op, blocking: Blocking) -> Layout:
        if not (own := self.plan.products.get(product)):
            return self.others.result_layout(product, blocking)
        shape = product.attrs["left"][ROWS], product.attrs["right"][COLUMNS]
        return self._stacked(own.step.result, shape)

    def operand_layout(self, product: Op, side: int, blocking: Blocking) -> Layout | None:
        if not (own := self.plan.products.get(product)):
            return self.others.operand_layout(product, side, blocking)
        return None if side or own.left else self._stacked(own.step.left, product.attrs["left"])

    def lower(self, lowering: TileLowering, op: Op) -> list[list[Value]]:
        return self.others.lower(lowering, op)

    def loop_hooks(self, lowering: TileLowering, loop: Op) -> LoopHooks:
        hooks = self.others.loop_hooks(lowering, loop)
        return CombinedHooks([hooks, *self.prefetches.loop_hooks(lowering, loop)])
