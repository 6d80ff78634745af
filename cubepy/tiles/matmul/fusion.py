"""Gives each way of writing a matrix product one form. Like `fma`, it only leaves out roundings.

p = tile_mma (cast a to f32), (cast b to f32), 0
r = add acc, p                                      ->    r = tile_mma a, b, acc
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Const, Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.tiles.core.varying_bits import VaryingBits
from cubepy.transforms.dead_code import remove_dead_code


def fuse_products(function: Function) -> Function:
    if not any(op.name == "tile_mma" for op in function.walk()):
        return function
    return remove_dead_code(_Fuser(function).run())


class _Fuser(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.uses, self.variation = count_uses(function), VaryingBits(function)
        self.home = {op: region for region in function.regions() for op in region.ops}

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "tile_mma":
            return [self._product(op, op.args[2])]
        for side in (1, 0) if op.name == "add" else ():
            product, start = self._bare_product(op.args[side]), op.args[1 - side]
            if (
                product
                and self.home[product] is self.home[op]
                and self.variation.bits(start) <= self.variation.domain(product)
            ):
                return [self._product(product, start)]
        return self.copy(op)

    def _bare_product(self, value: Value) -> Op | None:
        """The product that adds to zero, and that is this value, perhaps rounded, and no other."""
        dtype = value.type
        while self.uses[value] == 1 and (op := value.op):
            if op.name == "tile_mma":
                start = op.args[2]
                is_bare = isinstance(start, Const) and start.value == 0
                return op if is_bare and value.type is dtype else None
            if op.name != "cast" or not value.type.is_float:
                break
            value = op.args[0]
        return None

    def _product(self, op: Op, start: Value) -> Value:
        factors = [self.get(arg) for arg in op.args[:2]]
        left, right = map(self._before_widening, factors)
        if left.type is right.type and left.type.is_float == op.result.type.is_float:
            factors = [left, right]
        return self.b.op("tile_mma", *factors, self.get(start), type=op.result.type, **op.attrs)

    def _before_widening(self, value: Value) -> Value:
        if relabel := value.made_by("tile_relabel"):
            return self.b.copy(relabel, [self._before_widening(relabel.args[0])])[0]
        if (cast := value.made_by("cast")) and cast.args[0].type.bits < value.type.bits:
            narrow = cast.args[0]
            # Tensor cores sum 8-bit floats in fewer bits, so a kernel may widen them on purpose.
            is_factor = narrow.type.kind != "b" and not narrow.type.is_fp8
            if is_factor and np.can_cast(narrow.type.dtype, value.type.dtype):
                return narrow
        return value
