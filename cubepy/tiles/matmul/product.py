"""The engine that every target has. It picks each product's method, and hands it the operands.

An operand that comes straight from a tensor has a `Feed`. Any other stays in registers if the
method can take it there, and else passes through scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cubepy.analysis.uniformity import varying_values
from cubepy.ir.mma.matrices import Instruction
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, in_order
from cubepy.mapping.layouts import LANE_BITS, Layout, Style
from cubepy.tiles.engine import Engine, LoopWatcher
from cubepy.tiles.matmul.methods import SUMMED, Held, Method, operand_bits, summed_bits
from cubepy.tiles.matmul.register_blocks import RegisterBlocks, VectorBlocks
from cubepy.tiles.matmul.supply import Supply
from cubepy.tiles.matmul.tensor_cores import TensorCores, instruction_of
from cubepy.tiles.shared_tiles import Arrangement, SharedTile, wide_bits
from cubepy.tiles.variation import Variation, product_bits

if TYPE_CHECKING:
    from cubepy.tiles.lower import Lowering

_NAME = "tensor cores of planes"


class ProductEngine(Engine):
    """For these products. With `frugal`, an earlier attempt ran out of shared memory."""

    def __init__(
        self,
        function: Function,
        target: Target,
        products: Sequence[Op],
        frugal: bool,
        style: Style | None = None,
    ) -> None:
        self.target = target
        self.notes: list[Note] = []
        self.instructions: dict[Op, Instruction] = {}
        for op in products if target.has("mma") else ():
            try:
                how = self.instructions[op] = instruction_of(op, target)
                self.notes.append(Note(_NAME, True, f"mma.sync, {how}", op.location))
            except Declined as declined:
                self.notes.append(declined.note(_NAME))
        self.style = style or self._style(function, products)
        self.unit_bits = self.style.unit_bits
        derived = varying_values(function, lambda op: op.name == "tile_mma")
        chained = {op for op in products if op.args[0] in derived}
        self.methods = {op: self._method(op, bool(chained), op in chained) for op in products}
        supply = self.supply = Supply(function, target, self.methods, self.unit_bits, frugal)
        self.absorbed, self.owned = supply.absorbed, supply.in_place.keys()
        self.shared_bytes, self.notes = supply.shared_bytes, [*self.notes, *supply.notes()]
        # Left alone, the driver takes a few registers too many for two such cubes.
        if self.unit_bits == 8 and max(m.layout.size for m in self.methods.values()) <= 64:
            self.resident = 2 * (len(products) == 1 and 2 * self.shared_bytes < target.more_shared)

    def _style(self, function: Function, products: Sequence[Op]) -> Style:
        variation, limit = Variation(function), self.target.max_units.bit_length() - 1
        ops = [op for op in function.walk() if not op.regions]
        most = max(len(variation.domain(op)) for op in ops)
        most = max(most, *(len(operand_bits(op, side)) for op in products for side in range(2)))
        if self.target.has("simd"):
            return Style(min(max(most - 4, min(most, 4)), limit), 0)
        # The sums stay in registers: up to 128 a unit on tensor cores, and else 64 if they can.
        sums = (sum(1 << len(bits) for bits in set(map(product_bits, products))) - 1).bit_length()
        if self.instructions:
            sums += any(op.result.type.bits > 32 for op in self.instructions)
            wanted = max(min(sums - 3, 7), sums - 7, LANE_BITS)
        else:
            wanted = max(min(sums - 2, 5), min(sums - 4, 7), min(sums - 6, 8), 0)
        moved = [op.args[0].type for op in ops if op.name in ("tile_load", "tile_store")]
        wide = min((wide_bits(item) for item in moved), default=2)
        return Style(min(max(wanted, min(most - 5, 7), most - 7), limit), wide)

    def _method(self, product: Op, by_rows: bool, chained: bool) -> Method:
        if self.target.has("simd"):
            return VectorBlocks(product, self.target, self.unit_bits, by_rows)
        if how := self.instructions.get(product):
            return TensorCores(product, how, self.unit_bits, by_rows, chained)
        return RegisterBlocks(product, self.target, self.unit_bits)

    def result_layout(self, product: Op, style: Style) -> Layout:
        return self.methods[product].layout

    def operand_layout(self, product: Op, side: int, style: Style) -> Layout | None:
        return None if side or (product, side) in self.supply.feeds else self.methods[product].held

    def watch(self, lowering: Lowering, loop: Op) -> LoopWatcher:
        return self.supply.watch(lowering, loop)

    def lower(self, lowering: Lowering, op: Op) -> list[list[Value]]:
        if op.name == "tile_mma":
            return [self._product(lowering, op)]
        self.supply.fetch(lowering, op)
        return [[]]

    def _product(self, lowering: Lowering, op: Op) -> list[Value]:
        units, method = lowering.units, self.methods[op]
        ready: dict[int, SharedTile | Held] = {**self.supply.arrived(units, op)}
        if layout := self.operand_layout(op, 0, lowering.facts.style):
            ready[0] = _held(lowering, method, 0, layout)
        waiting = {side: _held(lowering, method, side) for side in range(2) if side not in ready}
        sums = lowering.fetch(op.args[2], method.layout)
        for steps, staged in _rounds(lowering, method, waiting):
            self.supply.registers_are_free(op)
            left, right = ((ready | staged)[side] for side in range(2))
            assert isinstance(right, SharedTile)
            sums = method.multiply(units, left, right, steps, sums)
        return sums


def _held(lowering: Lowering, method: Method, side: int, layout: Layout | None = None) -> Held:
    """An operand in registers, with zeros past its end where the method reads there."""
    b, value, bits = lowering.b, method.product.args[side], operand_bits(method.product, side)
    if layout is None:
        whole = lowering.facts.bits(value) == set(bits)
        layout = lowering.layout(value) if whole else lowering.facts.style.blocked(bits)
    values = lowering.fetch(value, layout)
    if method.depth % method.least_depth:
        steps = lowering.units.coordinates(layout, SUMMED[side])
        zero, pairs = const(value.type, 0), zip(steps, values, strict=True)
        values = [b.op("select", b.op("lt", step, method.depth), x, zero) for step, x in pairs]
    return Held(layout, values)


def _rounds(
    lowering: Lowering, method: Method, operands: dict[int, Held]
) -> Iterator[tuple[range, dict[int, SharedTile]]]:
    """Passes operands through scratch memory, as many steps at a time as fit."""
    if not operands:
        yield range(method.depth), {}
        return
    units, depth_bits = lowering.units, (method.depth - 1).bit_length()

    def later(side: int, kept: int) -> list[Bit]:
        return summed_bits(side, range(kept, depth_bits))

    def arranged(side: int, kept: int) -> Arrangement:
        layout = operands[side].layout
        bits = [x for x in operand_bits(method.product, side) if x not in later(side, kept)]
        first = next(filter(None, (*layout.registers, *layout.units)), (-1, 0))
        order = method.order(side, sorted(in_order(bits), key=lambda bit: bit[0] != first[0]))
        return method.arrange(side, order, layout)

    for kept in range(depth_bits, (method.least_depth - 1).bit_length() - 1, -1):
        arrangements = {side: arranged(side, kept) for side in operands}
        size = sum(each.size for each in arrangements.values())
        if size * method.dtype.itemsize * units.instances <= units.budget:
            break
    scratch, tiles = units.scratch(method.dtype, size), {}
    start = scratch.start
    for side, arrangement in arrangements.items():
        tiles[side] = SharedTile(units, scratch.buffer, arrangement, start)
        start = units.b.op("add", start, arrangement.size)
    for number, first in enumerate(range(0, method.depth, 1 << kept)):
        with units.publishing():
            for side, (layout, values) in operands.items():
                found = list(units.in_round(layout, {}, later(side, kept), number))
                own = tuple(bit for bit in layout.registers if bit not in later(side, kept))
                part = [values[r] for r, _, _ in found]
                tiles[side].write(Layout(own, layout.units), part, found[0][2])
        yield range(first, min(first + (1 << kept), method.depth)), tiles
