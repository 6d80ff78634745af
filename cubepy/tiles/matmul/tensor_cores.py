"""The microkernel for tensor cores: each plane computes its part of the tile with `mma`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.mma import COLUMNS, Instruction, plane_instruction, set_bits
from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Declined
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit
from cubepy.ir.types import DType, u32
from cubepy.mapping.shared_tiles import SharedLayout, SharedTile, swizzled_layout, vector_bits
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.matmul.microkernel import (
    SUMMED,
    Microkernel,
    RegisterOperand,
    along,
    operand_bits,
    summed_bits,
)


def instruction_of(product: Op, target: Target) -> Instruction:
    """The instruction that suits the product. Raises `Declined` if there is none."""
    left, right, total = (arg.type for arg in product.args)
    instruction = plane_instruction(target, left, right, product.attrs["tf32"])
    if instruction is None or instruction.result_type is not total:
        asks = " without tf32=True" * (plane_instruction(target, left, right, True) != instruction)
        raise Declined(f"the device has none for {left} by {right} into {total}{asks}", product)
    (rows, depth), columns = product.attrs["left"][-2:], product.attrs["right"][-1]
    if rows <= 8 or columns <= 4 or 2 * depth <= instruction.depth:
        raise Declined(
            f"the tiles are too small for an instruction of 16x8x{instruction.depth}", product
        )
    return instruction


class TensorCores(Microkernel):
    """With `by_rows`, planes take whole rows, so that a result can be the next left operand.

    `chained` says that this product's left operand comes from such a result.
    """

    def __init__(
        self, product: Op, instruction: Instruction, unit_bits: int, by_rows: bool, chained: bool
    ) -> None:
        super().__init__(product)
        self.instruction, self.dtype, self.least_depth = (
            instruction,
            instruction.left_type,
            instruction.depth,
        )
        rows, columns, planes = self.rows[4:], self.columns[3:], list[Bit | None]()
        batch = list(self.batch)
        for _ in range(unit_bits - LANE_BITS):
            if batch:
                planes.append(batch.pop())
            elif rows and (by_rows or len(rows) + 1 >= len(columns)):
                planes.append(rows.pop(0))
            else:
                planes.append(columns.pop() if columns else None)
        registers = (*instruction.result.registers, *columns, *rows, *batch)
        self.layout = Layout(registers, (*instruction.result.lanes, *planes))
        self._summed = instruction.chained_order if chained else sorted(instruction.chained_order)
        if not any(bit and bit[0] == COLUMNS for bit in planes):
            fragments = self._fragments(0)
            further = along(operand_bits(product, 0), COLUMNS)[len(self._summed) :]
            self.left_in_registers = Layout((*fragments.registers, *further), fragments.units)

    def operand_type(self, side: int) -> DType:
        return self.instruction.right_type if side else self.instruction.left_type

    def _fragments(self, side: int) -> Layout:
        """A plane's operands for one step: each run of registers is one instruction's."""
        fragment, share = (
            self.instruction.right if side else self.instruction.left,
            self.unit_slice(side),
        )
        moves = dict(
            zip(
                summed_bits(side, range(len(self._summed))),
                summed_bits(side, self._summed),
                strict=True,
            )
        )
        further = [bit for bit in share.registers if bit in self.layout.registers[2:]]
        return Layout(
            (*fragment.registers, *further), (*fragment.lanes, *share.units[LANE_BITS:])
        ).renamed(moves)

    def _ldmatrix_layout(self, side: int, order: Sequence[Bit]) -> tuple[Layout, bool] | None:
        """How `load_matrices` reads an operand in this order, or None if it cannot.

        Gives the layout of the rows whose addresses the lanes pass, and whether it transposes.
        """
        (registers, units), packed = self._fragments(side), self.instruction.packed
        across, down = (*registers[:packed], *units[:2]), units[2:LANE_BITS]
        inner = tuple(order[: vector_bits(self.dtype)])
        if inner != across and (inner != down or packed != 1):
            return None
        words = registers[packed:]
        lanes = (*(down if inner == across else across), *words[:2], None, None)[:LANE_BITS]
        return Layout(words[2:], (*lanes, *units[LANE_BITS:])), inner != across

    def shared_layout(self, side: int, order: Sequence[Bit], writing: Layout) -> SharedLayout:
        reading = self._fragments(side)
        if found := self._ldmatrix_layout(side, order):
            reading = Layout(tuple(order[: vector_bits(self.dtype)]), found[0].units)
        return swizzled_layout(self.operand_type(side), order, reading)

    def _words(
        self,
        units: UnitGroup,
        side: int,
        operand: SharedTile | RegisterOperand,
        ones: Collection[Bit],
    ) -> list[Value]:
        """A unit's fragments of an operand, in 32-bit words, at the step that `ones` gives."""
        b, layout, count = units.b, self._fragments(side), 1 << self.instruction.packed
        if isinstance(operand, RegisterOperand):
            places = [operand.layout.register([*layout.ones(r), *ones]) for r in range(layout.size)]
            items = [operand.values[place] for place in places]
        elif found := self._ldmatrix_layout(side, operand.shared_layout.order):
            types = [u32] * (layout.size // count // found[0].size)
            attrs = {"buffer": operand.buffer, "type": self.dtype, "transposed": found[1]}
            rows = operand.addresses(found[0], ones)
            return [word for row in rows for word in b.emit("load_matrices", [row], types, **attrs)]
        else:
            items = operand.read(layout, ones)
        return b.words(items)

    def multiply(
        self,
        units: UnitGroup,
        left: SharedTile | RegisterOperand,
        right: SharedTile,
        steps: range,
        sums: list[Value],
    ) -> list[Value]:
        instruction, sums = self.instruction, list(sums)
        count, sizes = (
            1 << len(instruction.result.registers),
            (instruction.words(instruction.left), instruction.words(instruction.right)),
        )
        for step in steps[:: instruction.depth]:
            words = [
                self._words(units, side, operand, set_bits(SUMMED[side], step))
                for side, operand in enumerate((left, right))
            ]
            for first in range(0, len(sums), count):
                factors = []
                for side, size in enumerate(sizes):
                    ones = [bit for bit in self.layout.ones(first) if bit[0] != SUMMED[side]]
                    start = self._fragments(side).register(ones) >> instruction.packed
                    factors += words[side][start : start + size]
                own = slice(first, first + count)
                sums[own] = instruction.emit(units.b, factors, sums[own])
        return sums
