"""The layouts of the products that warpgroups do. Any others go to a `ProductEngine`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.ir.mma.matrices import COLUMNS, ROWS, Fragment
from cubepy.ir.nodes import (
    Op,
    Value,
)
from cubepy.ir.tiles import Shape, bits_of
from cubepy.ir.warpgroups import GROUP_UNITS
from cubepy.mapping.layouts import Layout, Style
from cubepy.tiles.engine import Engine, LoopWatcher
from cubepy.tiles.hopper.streams import Plan
from cubepy.tiles.lower import Lowering
from cubepy.tiles.matmul.product import ProductEngine


class GroupEngine(Engine):
    resident = 1

    def __init__(self, plan: Plan, products: Sequence[Op]) -> None:
        self.style = Style((plan.groups * GROUP_UNITS).bit_length() - 1, 3)
        others, target = Engine(), dataclasses.replace(plan.target, more_shared=0)
        if rest := [op for op in products if op not in plan.products]:
            others = ProductEngine(plan.function, target, rest, False, self.style)
        self.plan, self.others = plan, others
        self.absorbed, self.owned = {*plan.absorbed, *others.absorbed}, others.owned

    def _stacked(self, fragment: Fragment, shape: Shape) -> Layout:
        """The planes' fragments one below another. A unit's further rows are its last registers."""
        planes = [(ROWS, 4 + n) for n in range(1 + self.plan.groups)]
        rest = [
            b for b in bits_of(shape) if b not in (*fragment.registers, *fragment.lanes, *planes)
        ]
        return Layout((*fragment.registers, *rest), (*fragment.lanes, *planes))

    def result_layout(self, product: Op, style: Style) -> Layout:
        if not (own := self.plan.products.get(product)):
            return self.others.result_layout(product, style)
        shape = product.attrs["left"][ROWS], product.attrs["right"][COLUMNS]
        return self._stacked(own.step.result, shape)

    def operand_layout(self, product: Op, side: int, style: Style) -> Layout | None:
        if not (own := self.plan.products.get(product)):
            return self.others.operand_layout(product, side, style)
        return None if side or own.left else self._stacked(own.step.left, product.attrs["left"])

    def lower(self, lowering: Lowering, op: Op) -> list[list[Value]]:
        return self.others.lower(lowering, op)

    def watch(self, lowering: Lowering, loop: Op) -> LoopWatcher:
        return self.others.watch(lowering, loop)
