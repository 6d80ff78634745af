"""Finds the products' operands that come straight from tensors, and so can skip the registers."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.tiles import Bit, bits_of


class Source(NamedTuple):
    load: Op  # of a tensor that nothing writes, padded with zeros
    relabels: list[Op]  # between the load and the product
    names: dict[Bit, Bit]  # for each bit of the load's coordinates, the operand's
    private: bool  # nothing but this operand uses the tile

    def axis_behind(self, axis: int) -> int | None:
        """The axis of the load that became this one of the operand, whole and in order."""
        pairs = [(old, new) for old, new in self.names.items() if new[0] == axis]
        axes = {old[0] for old, _ in pairs}
        whole = len(pairs) == sum(old[0] in axes for old in self.names)
        in_order = all(old[1] == new[1] for old, new in pairs)
        return axes.pop() if len(axes) == 1 and whole and in_order else None


def find_source(operand: Value, uses: Counter[Value]) -> Source | None:
    relabels, private = list[Op](), uses[operand] == 1
    while relabel := operand.made_by("tile_relabel"):
        relabels.insert(0, relabel)
        private &= uses[operand := relabel.args[0]] == 1
    load = operand.made_by("tile_load")
    if load is None or not load.buffer.invariant or not _is_zero(load.args[0]):
        return None
    names = {bit: bit for bit in bits_of(load.attrs["shape"])}
    for relabel in relabels:
        moves = dict(relabel.attrs["moves"])
        names = {old: moves.get(new, new) for old, new in names.items()}
    return Source(load, relabels, names, private)


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0 and math.copysign(1, value.value) > 0
