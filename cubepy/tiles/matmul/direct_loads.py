"""Finds the operands of products that come straight from a tensor, at most transposed or reshaped.

Such an operand can be copied into shared memory without passing through any unit's registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.tiles import Bit, Shape, bits_of
from cubepy.tiles.core.row_gathers import RowGather, find_row_gather, is_zero
from cubepy.tiles.core.varying_bits import VaryingBits


class DirectLoad(NamedTuple):
    load: Op  # of a tensor that nothing writes, padded with zeros
    relabels: list[Op]  # between the load and the product, after a gather's `select`
    bit_map: dict[Bit, Bit]  # from each coordinate bit of the load to that of the operand
    single_use: bool  # nothing but this operand uses the tile
    gather: RowGather | None = None

    @property
    def shape(self) -> Shape:
        return self.gather.shape if self.gather else self.load.attrs["shape"]

    def loaded_axis(self, axis: int) -> int | None:
        """The axis of the load that became this one of the operand, whole and in order."""
        pairs = [(old, new) for old, new in self.bit_map.items() if new[0] == axis]
        axes = {old[0] for old, _ in pairs}
        whole = len(pairs) == sum(old[0] in axes for old in self.bit_map)
        in_order = all(old[1] == new[1] for old, new in pairs)
        return axes.pop() if len(axes) == 1 and whole and in_order else None


def find_direct_load(
    operand: Value, uses: Counter[Value], varying_bits: VaryingBits | None = None
) -> DirectLoad | None:
    """With `varying_bits`, it also finds gathers of rows."""
    relabels, single_use = list[Op](), uses[operand] == 1
    while relabel := operand.made_by("tile_relabel"):
        relabels.insert(0, relabel)
        single_use &= uses[operand := relabel.args[0]] == 1
    load, padded, gather = operand.made_by("tile_load"), operand.made_by("select"), None
    if load and load.buffer.invariant and is_zero(load.args[0]):
        bits = bits_of(load.attrs["shape"])
    elif padded and varying_bits and (gather := find_row_gather(padded, varying_bits)):
        load, bits = gather.load, gather.bits
        single_use &= uses[load.result] == 1
    else:
        return None
    bit_map = {bit: bit for bit in bits}
    for relabel in relabels:
        moves = dict(relabel.attrs["moves"])
        bit_map = {old: moves.get(new, new) for old, new in bit_map.items()}
    return DirectLoad(
        load, [padded, *relabels] if padded else relabels, bit_map, single_use, gather
    )


def unneeded_ops(
    function: Function, uses: Counter[Value], varying_bits: VaryingBits, operands: Iterable[Value]
) -> set[Op]:
    """The operations on tiles that no unit need run, if these operands come from elsewhere."""
    left, found = uses - Counter(operands), set[Op]()
    for op in reversed([*function.walk()]):
        only_reads = is_pure(op) or (op.name in ("load", "tile_load") and op.buffer.invariant)
        is_unused = not any(left[value] for value in op.results)
        if only_reads and is_unused and op.name != "tile_mma" and varying_bits.bits(*op.results):
            found.add(op)
            left.subtract(op.args)
    return found
