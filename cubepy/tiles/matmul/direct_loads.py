"""Finds the operands of products that come straight from a tensor, at most transposed or reshaped.

Such an operand can be copied into shared memory without passing through any unit's registers.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from cubepy.ir.nodes import Const, Op, Value
from cubepy.ir.tiles import Bit, bits_of


class DirectLoad(NamedTuple):
    load: Op  # of a tensor that nothing writes, padded with zeros
    relabels: list[Op]  # between the load and the product
    bit_map: dict[Bit, Bit]  # from each coordinate bit of the load to that of the operand
    single_use: bool  # nothing but this operand uses the tile

    def loaded_axis(self, axis: int) -> int | None:
        """The axis of the load that became this one of the operand, whole and in order."""
        pairs = [(old, new) for old, new in self.bit_map.items() if new[0] == axis]
        axes = {old[0] for old, _ in pairs}
        whole = len(pairs) == sum(old[0] in axes for old in self.bit_map)
        in_order = all(old[1] == new[1] for old, new in pairs)
        return axes.pop() if len(axes) == 1 and whole and in_order else None


def find_direct_load(operand: Value, uses: Counter[Value]) -> DirectLoad | None:
    relabels, single_use = list[Op](), uses[operand] == 1
    while relabel := operand.made_by("tile_relabel"):
        relabels.insert(0, relabel)
        single_use &= uses[operand := relabel.args[0]] == 1
    load = operand.made_by("tile_load")
    if load is None or not load.buffer.invariant or not _is_zero(load.args[0]):
        return None
    bit_map = {bit: bit for bit in bits_of(load.attrs["shape"])}
    for relabel in relabels:
        moves = dict(relabel.attrs["moves"])
        bit_map = {old: moves.get(new, new) for old, new in bit_map.items()}
    return DirectLoad(load, relabels, bit_map, single_use)


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0 and math.copysign(1, value.value) > 0
