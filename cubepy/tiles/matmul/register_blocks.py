"""Microkernels made of multiply-adds, for where there are no tensor cores.

Each unit keeps a block of the result in registers, and adds one outer product to it at each step.
So it uses each operand that it loads several times.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from cubepy.ir.layouts import Layout
from cubepy.ir.mma import set_bits
from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit
from cubepy.ir.types import i64
from cubepy.mapping.shared_tiles import SharedLayout, SharedTile, padded_layout, vector_bits
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2
from cubepy.tiles.matmul.microkernel import (
    SUMMED,
    Microkernel,
    RegisterOperand,
    along,
    with_replicas,
)


class RegisterBlocks(Microkernel):
    """For a GPU: each unit's block is as near to square as it can be."""

    unrolled = 1024  # multiply-adds in the body of the loop over the summed axis

    def __init__(self, product: Op, target: Target, unit_bits: int) -> None:
        super().__init__(product)
        self.dtype, self.target = product.result.type, target
        self.layout = self._layout(unit_bits)
        self.block_bits = len(self.layout.registers)  # of the sums that one loop carries

    def _layout(self, unit_bits: int) -> Layout:
        rows, columns, wide = list(self.rows), list(self.columns), vector_bits(self.dtype)
        spare = len(rows + columns + self.batch) - unit_bits
        # As square as can be, in runs of one wide access.
        tall = min(max(spare // 2, spare - len(columns), 0), len(rows))
        broad = min(max(spare - tall, 0), len(columns))
        registers = []
        for bits, count in ((columns, broad), (rows, tall)):
            own = bits[: min(count, wide)] + bits[len(bits) - max(count - wide, 0) :]
            registers += own
            bits[:] = [bit for bit in bits if bit not in own]
        # Where neighbouring lanes read the same items, shared memory serves twice as many at once.
        lanes = [*rows[:1], *columns[:3], *rows[1:2]]
        units = list(dict.fromkeys([*lanes, *columns, *rows, *self.batch]))
        return with_replicas(registers + units[unit_bits:], units[:unit_bits], unit_bits)

    def order(self, side: int, given: Sequence[Bit]) -> list[Bit]:
        """The summed axis goes outside, so that a block's operands at each step are contiguous."""
        return sorted(given, key=lambda bit: (bit[0] != SUMMED[1 - side], -bit[0], bit[1]))

    def shared_layout(self, side: int, order: Sequence[Bit], writing: Layout) -> SharedLayout:
        accesses = [] if self.target.has("simd") else [self.unit_slice(side), writing]
        return padded_layout(self.dtype, order, accesses)

    def multiply(
        self,
        units: UnitGroup,
        left: SharedTile | RegisterOperand,
        right: SharedTile,
        steps: range,
        sums: list[Value],
    ) -> list[Value]:
        assert isinstance(left, SharedTile)
        size, found = 1 << self.block_bits, []
        most = max(self.unrolled // size, 1)
        unroll = math.gcd(len(steps), most, 32)
        for first in range(0, self.layout.size, size):
            trip = functools.partial(self._trip, (left, right), steps.start, unroll, first)
            trips = const(i64, len(steps) // unroll)
            found += units.b.loop(trips, sums[first : first + size], trip)
        return found

    def _trip(
        self,
        tiles: Sequence[SharedTile],
        start: int,
        unroll: int,
        first: int,
        number: Value,
        sums: list[Value],
    ) -> list[Value]:
        """Emits `unroll` steps, for the block of sums that starts at register `first`."""
        b, block, operands = tiles[0].units.b, self.layout.registers[: self.block_bits], []
        for side, tile in enumerate(tiles):
            share, summed = (
                self.unit_slice(side),
                sorted(along(tile.shared_layout.order, SUMMED[side])),
            )
            layout = Layout(tuple(bit for bit in share.registers if bit in block), share.units)
            corner = self.layout.ones(first).intersection(share.registers)
            picks = [layout.register(self.layout.ones(r)) for r in range(len(sums))]
            moved = tile.moved(summed[floor_log2(unroll) :], number)
            operands.append((moved, layout, corner, picks))
        for step in range(start, start + unroll):
            factors = []
            for side, (tile, layout, corner, picks) in enumerate(operands):
                items = tile.read(layout, [*corner, *set_bits(SUMMED[side], step)])
                factors.append([items[pick] for pick in picks])
            triples = zip(*factors, sums, strict=True)
            if self.dtype.is_float:
                sums = [b.op("fma", x, y, total) for x, y, total in triples]
            else:
                sums = [b.op("add", b.op("mul", x, y), total) for x, y, total in triples]
        return [TRUE, *sums]


class VectorBlocks(RegisterBlocks):
    """For a CPU: lanes take columns, and each loop sums a block that fits the vector registers."""

    unrolled = 16

    def __init__(self, product: Op, target: Target, unit_bits: int, by_rows: bool) -> None:
        """With `by_rows`, a plane takes whole rows if it can, and so reduces them by itself."""
        self._by_rows = by_rows
        super().__init__(product, target, unit_bits)
        self.block_bits = min(self.block_bits, self._most_block_bits)

    @property
    def _most_block_bits(self) -> int:
        """log2 of the number of sums for each lane that fit in the vector registers."""
        vectors = 4 if "avx512f" in self.target.arch.split() else 2
        return vectors - (self.dtype.itemsize > 4)

    def _layout(self, unit_bits: int) -> Layout:
        rows, columns = self.rows, self.columns
        assert self.target.plane
        lanes = (columns + rows + self.batch)[: min(floor_log2(self.target.plane), unit_bits)]
        rows, columns, batch = (
            [bit for bit in bits if bit not in lanes] for bits in (rows, columns, self.batch)
        )
        # Planes run one after another. Rows come first, so that a panel of columns stays cached.
        broad = len(columns) if self._by_rows else max(self._most_block_bits - 2, 0)
        rest = [*rows[:2], *columns[:broad], *rows[2:]]
        rest += [bit for bit in columns + batch if bit not in rest]
        spare = max(len(lanes + rest) - unit_bits, 0)
        return with_replicas(rest[:spare], lanes + rest[spare:], unit_bits)

    def order(self, side: int, given: Sequence[Bit]) -> list[Bit]:
        """Packs panels that the loop reads in order. An operand that is broadcast needs none."""
        share = self.unit_slice(side)
        if not (lanes := [bit for bit in share.units[:4] if bit]):
            return list(given)
        block = [x for x in share.registers if x in self.layout.registers[: self.block_bits]]
        return list(dict.fromkeys([*lanes, *block, *sorted(along(given, SUMMED[side])), *given]))
