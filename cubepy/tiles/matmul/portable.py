"""Lowers matrix products on any target: it picks each one's microkernel, and supplies its operands.

An operand that is loaded straight from a tensor is staged in shared memory (see `operand_plan`).
One that the kernel computes stays in registers if the microkernel can take it there, and otherwise
passes through scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cubepy.analysis.uniformity import varying_values
from cubepy.ir.cooperative import CooperativeProduct
from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.mma import Instruction
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, in_order
from cubepy.mapping.blocking import Blocking
from cubepy.mapping.shared_tiles import SharedLayout, SharedTile, vector_bits
from cubepy.support.arithmetic import ceil_log2, floor_log2
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.core.matmul_interface import LoopHooks, MatmulLowering
from cubepy.tiles.core.varying_bits import VaryingBits, product_bits
from cubepy.tiles.matmul.cooperative import CooperativeMatrices, cooperative_product_of
from cubepy.tiles.matmul.microkernel import (
    SUMMED,
    Microkernel,
    RegisterOperand,
    operand_bits,
    summed_bits,
)
from cubepy.tiles.matmul.operand_plan import OperandPlan
from cubepy.tiles.matmul.register_blocks import RegisterBlocks, VectorBlocks
from cubepy.tiles.matmul.tensor_cores import TensorCores, instruction_of

_NAME = "tensor cores of planes"


class PortableMatmul(MatmulLowering):
    """With `low_memory`, an earlier attempt ran out of shared memory."""

    def __init__(
        self,
        function: Function,
        target: Target,
        products: Sequence[Op],
        low_memory: bool,
        blocking: Blocking | None = None,
    ) -> None:
        self.target = target
        self.notes: list[Note] = []
        self.instructions: dict[Op, Instruction | CooperativeProduct] = {}
        for op in products if target.has_tensor_cores else ():
            find = cooperative_product_of if target.matrices else instruction_of
            try:
                how = self.instructions[op] = find(op, target)
                kind = "cooperative matrices" if target.matrices else "mma.sync"
                self.notes.append(Note(_NAME, True, f"{kind}, {how}", op.location))
            except Declined as declined:
                self.notes.append(declined.note(_NAME))
        self.blocking = blocking or self._blocking(function, products)
        self.unit_bits = self.blocking.unit_bits
        derived = varying_values(function, lambda op: op.name == "tile_mma")
        chained = {op for op in products if op.args[0] in derived}
        self.microkernels = {
            op: self._microkernel(op, bool(chained), op in chained) for op in products
        }
        plan = self.plan = OperandPlan(
            function, target, self.microkernels, self.unit_bits, low_memory
        )
        self.skipped_ops, self.own_ops = plan.skipped_ops, plan.unpipelined.keys()
        self.shared_bytes, self.notes = plan.shared_bytes, [*self.notes, *plan.notes()]
        # Unless it is told, ptxas takes a few registers too many for two such cubes to be resident.
        if self.unit_bits == 8 and max(m.layout.size for m in self.microkernels.values()) <= 64:
            self.resident = 2 * (len(products) == 1 and 2 * self.shared_bytes < target.more_shared)

    def _blocking(self, function: Function, products: Sequence[Op]) -> Blocking:
        """Chooses the units of an instance. All the sizes here are exponents of two."""
        varying_bits, limit = VaryingBits(function), floor_log2(self.target.max_units)
        ops = [op for op in function.walk() if not op.regions]
        most = max(len(varying_bits.domain(op)) for op in ops)
        most = max(most, *(len(operand_bits(op, side)) for op in products for side in range(2)))
        if self.target.has("simd"):
            return Blocking.for_simd(most, limit)
        # The sums stay in registers: up to 128 a unit on tensor cores, and else 64 if they can.
        sums = ceil_log2(sum(1 << len(bits) for bits in set(map(product_bits, products))))
        if self.instructions:
            sums += any(op.result.type.bits > 32 for op in self.instructions)
            wanted = max(min(sums - 3, 7), sums - 7, LANE_BITS)
        else:
            wanted = max(min(sums - 2, 5), min(sums - 4, 7), min(sums - 6, 8), 0)
        moved = [op.args[0].type for op in ops if op.name in ("tile_load", "tile_store")]
        wide = min((vector_bits(item) for item in moved), default=2)
        return Blocking(min(max(wanted, min(most - 5, 7), most - 7), limit), wide)

    def _microkernel(self, product: Op, by_rows: bool, chained: bool) -> Microkernel:
        if self.target.has("simd"):
            return VectorBlocks(product, self.target, self.unit_bits, by_rows)
        if isinstance(how := self.instructions.get(product), CooperativeProduct):
            return CooperativeMatrices(product, how, self.unit_bits, by_rows)
        if how:
            return TensorCores(product, how, self.unit_bits, by_rows, chained)
        return RegisterBlocks(product, self.target, self.unit_bits)

    def result_layout(self, product: Op, blocking: Blocking) -> Layout:
        return self.microkernels[product].layout

    def operand_layout(self, product: Op, side: int, blocking: Blocking) -> Layout | None:
        if side or (product, side) in self.plan.staged:
            return None
        return self.microkernels[product].left_in_registers

    def loop_hooks(self, lowering: TileLowering, loop: Op) -> LoopHooks:
        return self.plan.loop_hooks(lowering, loop)

    def lower(self, lowering: TileLowering, op: Op) -> list[list[Value]]:
        if op.name == "tile_mma":
            return [self._product(lowering, op)]
        self.plan.fetch(lowering, op)
        return [[]]

    def _product(self, lowering: TileLowering, op: Op) -> list[Value]:
        units, microkernel = lowering.units, self.microkernels[op]
        ready: dict[int, SharedTile | RegisterOperand] = {**self.plan.wait_for(lowering, op)}
        if layout := self.operand_layout(op, 0, lowering.assignment.blocking):
            ready[0] = _in_registers(lowering, microkernel, 0, layout)
        waiting = {
            side: _in_registers(lowering, microkernel, side)
            for side in range(2)
            if side not in ready
        }
        sums = lowering.fetch(op.args[2], microkernel.layout)
        for steps, in_scratch in _rounds(lowering, microkernel, waiting):
            self.plan.prefetches.registers_are_free(op)
            left, right = ((ready | in_scratch)[side] for side in range(2))
            assert isinstance(right, SharedTile)
            sums = microkernel.multiply(units, left, right, steps, sums)
        return sums


def _in_registers(
    lowering: TileLowering, microkernel: Microkernel, side: int, layout: Layout | None = None
) -> RegisterOperand:
    """An operand in registers, padded with zeros to a depth that the microkernel can sum."""
    b, product = lowering.b, microkernel.product
    value, bits = product.args[side], operand_bits(product, side)
    if layout is None:
        whole = lowering.assignment.bits(value) == set(bits)
        layout = lowering.layout(value) if whole else lowering.assignment.blocking.layout(bits)
    values = lowering.fetch(value, layout)
    if microkernel.depth % microkernel.least_depth:
        steps = lowering.units.coordinates(layout, SUMMED[side])
        zero, pairs = const(value.type, 0), zip(steps, values, strict=True)
        values = [b.op("select", b.op("lt", step, microkernel.depth), x, zero) for step, x in pairs]
    return RegisterOperand(layout, values)


def _rounds(
    lowering: TileLowering, microkernel: Microkernel, operands: dict[int, RegisterOperand]
) -> Iterator[tuple[range, dict[int, SharedTile]]]:
    """Writes operands to scratch memory, in as few slices of the summed axis as fit there.

    It yields each slice's steps and tiles, which the caller multiplies before the next is written.
    """
    if not operands:
        yield range(microkernel.depth), {}
        return
    units, depth_bits = lowering.units, ceil_log2(microkernel.depth)

    def later(side: int, kept: int) -> list[Bit]:
        return summed_bits(side, range(kept, depth_bits))

    def shared_layout_of(side: int, kept: int) -> SharedLayout:
        layout = operands[side].layout
        bits = [x for x in operand_bits(microkernel.product, side) if x not in later(side, kept)]
        first = next(filter(None, (*layout.registers, *layout.units)), (-1, 0))
        order = microkernel.order(side, sorted(in_order(bits), key=lambda bit: bit[0] != first[0]))
        return microkernel.shared_layout(side, order, layout)

    for kept in range(depth_bits, ceil_log2(microkernel.least_depth) - 1, -1):
        shared_layouts = {side: shared_layout_of(side, kept) for side in operands}
        size = sum(each.size for each in shared_layouts.values())
        if size * microkernel.dtype.itemsize * units.instances <= units.scratch_budget:
            break
    scratch, tiles = units.scratch(microkernel.dtype, size, exact=True), {}
    start = scratch.start
    for side, shared_layout in shared_layouts.items():
        tiles[side] = SharedTile(units, scratch.buffer, shared_layout, start)
        start = units.b.op("add", start, shared_layout.size)
    for number, first in enumerate(range(0, microkernel.depth, 1 << kept)):
        with units.writing_scratch():
            for side, (layout, values) in operands.items():
                found = list(units.registers_in_round(layout, {}, later(side, kept), number))
                own = tuple(bit for bit in layout.registers if bit not in later(side, kept))
                part = [values[r] for r, _, _ in found]
                tiles[side].write(Layout(own, layout.units), part, found[0][2])
        yield range(first, min(first + (1 << kept), microkernel.depth)), tiles
