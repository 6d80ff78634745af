"""Finds the coordinate bits that each value of a tile kernel varies with.

    x = tile_load ..., shape=(4, 8)      2 bits of the row and 3 of the column
    s = tile_reduce x, axes=(-1,)        2 bits of the row
    n = param                            none: it is a scalar

This takes the place of shapes, which the IR's values do not have.
"""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.analysis.uses import operands_within
from cubepy.ir.nodes import Function, Op, Value, deciders, merged_values
from cubepy.ir.tiles import Bit, bits_of

Bits = frozenset[Bit]
_NONE: Bits = frozenset()


def external_operands(op: Op) -> list[Value]:
    """The values from outside the operation that it reads."""
    if not op.regions:
        return op.args
    own = {
        v
        for inner in op.walk()
        for part in (inner.results, *(r.params for r in inner.regions))
        for v in part
    }
    return [value for value in dict.fromkeys(operands_within(op)) if value not in own]


def product_bits(product: Op) -> Bits:
    """The coordinate bits of a `tile_mma`'s result."""
    left, right = product.attrs["left"], product.attrs["right"]
    return frozenset(bits_of((*left[:-1], 1)) + bits_of((*right[:-2], 1, right[-1])))


class VaryingBits:
    def __init__(self, function: Function) -> None:
        self._bits: dict[Value, Bits] = {}
        self._growing = True
        while self._growing:
            self._growing = False
            for op in function.walk():
                self._find_bits(op)

    def bits(self, *values: Value) -> Bits:
        return _NONE.union(*(self._bits.get(value, _NONE) for value in values))

    def is_uniform_control_flow(self, op: Op) -> bool:
        """Whether it is an `if` or `loop` that goes the same way for the whole instance.

        One whose condition is a tile is instead an elementwise operation, like any other.
        """
        return bool(op.regions) and not self.bits(*deciders(op))

    def domain(self, op: Op) -> Bits:
        """The coordinate bits of the elements that the operation works on."""
        if op.name == "tile_mma":
            return product_bits(op)
        if "shape" in op.attrs:
            return frozenset(bits_of(op.attrs["shape"]))
        return self.bits(*external_operands(op))

    def _grow(self, values: Iterable[Value], bits: Bits) -> None:
        for value in values:
            if not bits <= self.bits(value):
                self._bits[value], self._growing = bits | self.bits(value), True

    def _find_bits(self, op: Op) -> None:
        for merged, sources in merged_values(op):
            self._grow([merged], self.bits(*sources))
        if op.name == "tile_iota":
            self._grow(op.results, frozenset(bits_of((op.attrs["size"], *[1] * ~op.attrs["axis"]))))
        elif op.name == "tile_relabel":
            moves = dict(op.attrs["moves"])
            self._grow(op.results, frozenset(moves.get(bit, bit) for bit in self.bits(*op.args)))
        elif op.name == "tile_take":
            self._grow(op.results, self.bits(*op.args[1:]))
        elif op.name == "tile_reduce":
            self._grow(
                op.results, frozenset(b for b in self.domain(op) if b[0] not in op.attrs["axes"])
            )
        elif not self.is_uniform_control_flow(op):
            self._grow(op.results, self.domain(op))
