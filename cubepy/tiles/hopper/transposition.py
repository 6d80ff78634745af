"""Transposes products whose right factor is computed, such as dequantised weights.

    acc = mma x, w, acc    ->    acc = transpose(mma transpose(w), transpose(x), transpose(acc))

`wgmma` takes a left factor straight from registers. The warpgroups then share nothing that they
compute, so one multiplies while the other computes. The transposes only rename coordinate bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.ir.mma import COLUMNS, ROWS
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.tiles import Shape, bits_of
from cubepy.tiles.hopper.plan import WarpgroupPlan
from cubepy.tiles.hopper.written_factors import WrittenFactor


def with_computed_factors_left(plan: WarpgroupPlan) -> Function:
    """The plan's function, transposed if every product of it gains by that."""
    products = [op for op in plan.function.walk() if op.name == "tile_mma"]
    for op in products:
        product = plan.products.get(op)
        if not (product and product.left and isinstance(product.right, WrittenFactor)):
            return plan.function
        if product.right.reader is not op:  # it is written only once, before a loop
            return plan.function
    swapped = _Transposer(plan.function).run()
    return plan.function if WarpgroupPlan(swapped, plan.target).declined else swapped


class _Transposer(Rewriter):
    def _transposed(self, value: Value, shape: Shape) -> Value:
        moves = tuple(((axis, n), (ROWS + COLUMNS - axis, n)) for axis, n in bits_of(shape[-2:]))
        return self.b.op("tile_relabel", value, moves=moves) if value.id else value

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "tile_mma":
            return self.copy(op)
        (rows, depth), columns = op.attrs["left"][-2:], op.attrs["right"][COLUMNS]
        shapes = (rows, depth), (depth, columns), (rows, columns)
        left, right, start = map(self._transposed, self.args(op), shapes)
        attrs: dict[str, Any] = op.attrs | {"left": (columns, depth), "right": (depth, rows)}
        return [
            self._transposed(self.b.op("tile_mma", right, left, start, **attrs), (columns, rows))
        ]
