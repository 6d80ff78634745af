"""The microkernel for Vulkan's tensor cores: each plane multiplies cooperative matrices."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cubepy.ir.cooperative import RESULT, CooperativeProduct, product_for
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.layouts import Layout
from cubepy.ir.mma import COLUMNS, ROWS, set_bits
from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Declined
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, in_order
from cubepy.ir.types import u32
from cubepy.mapping.shared_tiles import SharedLayout, SharedTile
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2, round_up
from cubepy.tiles.matmul.microkernel import (
    SUMMED,
    Microkernel,
    RegisterOperand,
    along,
    operand_bits,
)


def cooperative_product_of(product: Op, target: Target) -> CooperativeProduct:
    """The one that suits the product. Raises `Declined` if there is none."""
    left, right, total = (arg.type for arg in product.args)
    if not (how := product_for(target.matrices, left, right, total)):
        raise Declined(f"the device has none for {left} by {right} into {total}", product)
    (rows, depth), columns = product.attrs["left"][-2:], product.attrs["right"][-1]
    if 2 * rows <= how.rows or 2 * columns <= how.columns or 2 * depth <= how.depth:
        shape = f"{how.rows}x{how.columns}x{how.depth}"
        raise Declined(f"the tiles are too small for an instruction of {shape}", product)
    return how


class CooperativeMatrices(Microkernel):
    """With `by_rows`, planes take whole rows, so that a result can be the next left operand."""

    def __init__(self, product: Op, how: CooperativeProduct, unit_bits: int, by_rows: bool) -> None:
        super().__init__(product)
        self.how, self.dtype, self.least_depth = how, how.dtype, how.depth
        result, batch, planes = how.layouts[RESULT], list(self.batch), list[Bit | None]()
        self._lane_bits = len(result.units)
        rows, columns = self.rows[floor_log2(how.rows) :], self.columns[floor_log2(how.columns) :]
        for _ in range(unit_bits - self._lane_bits):
            if batch:
                planes.append(batch.pop())
            elif rows and (by_rows or len(rows) >= len(columns)):
                planes.append(rows.pop())
            else:
                planes.append(columns.pop() if columns else None)
        self.layout = Layout((*result.registers, *columns, *rows, *batch), (*result.units, *planes))
        if not any(bit and bit[0] == COLUMNS for bit in planes):
            fragments = self._fragments(0)
            further = along(operand_bits(product, 0), COLUMNS)[floor_log2(how.depth) :]
            self.left_in_registers = Layout((*fragments.registers, *further), fragments.units)

    def _matrices(self, side: int) -> Layout:
        """Which of an operand's matrices a plane needs at one step, as if each were one element."""
        share, own = self.unit_slice(side), self.how.layouts[RESULT].registers
        registers = tuple(bit for bit in share.registers if bit not in own)
        return Layout(registers, (*[None] * self._lane_bits, *share.units[self._lane_bits :]))

    def _fragments(self, side: int) -> Layout:
        """The same by elements: each run of registers is one matrix."""
        one, matrices = self.how.layouts[side], self._matrices(side)
        units = (*one.units, *matrices.units[self._lane_bits :])
        return Layout((*one.registers, *matrices.registers), units)

    def order(self, side: int, given: Sequence[Bit]) -> list[Bit]:
        """Row by row or column by column, since a matrix is loaded with one stride."""
        inner = ROWS if given[0][0] == ROWS else COLUMNS
        return sorted(in_order(given), key=lambda bit: bit[0] != inner)

    def shared_layout(self, side: int, order: Sequence[Bit], writing: Layout) -> SharedLayout:
        """Lines are padded by one wide access, so that eight in a row reach different banks."""
        line, gap = along(order, order[0][0]), WIDE_ACCESS // self.dtype.itemsize
        pitch = round_up(1 << len(line), gap) | gap
        weights = {bit: 1 << n for n, bit in enumerate(line)}
        weights |= {bit: pitch << n for n, bit in enumerate(order[len(line) :])}
        return SharedLayout(self.dtype, weights, {}, pitch << len(order) - len(line))

    def _words(
        self,
        units: UnitGroup,
        side: int,
        operand: SharedTile | RegisterOperand,
        ones: Collection[Bit],
    ) -> list[Value]:
        """A unit's fragments of an operand, in 32-bit words, at the step that `ones` gives."""
        b, how, layout = units.b, self.how, self._fragments(side)
        if isinstance(operand, RegisterOperand):
            places = [operand.layout.register([*layout.ones(r), *ones]) for r in range(layout.size)]
            return b.words([operand.values[place] for place in places])
        weights, inner = operand.shared_layout.weights, operand.shared_layout.order[0][0]
        if how.shape(side)[inner] * self.dtype.itemsize < WIDE_ACCESS:  # it would not be aligned
            return b.words(operand.read(layout, ones))
        attrs = {"buffer": operand.buffer, "type": self.dtype, "instruction": how, "role": side}
        attrs |= {"stride": weights[ROWS + COLUMNS - inner, 0], "transposed": inner == ROWS}
        corners, types = operand.addresses(self._matrices(side), ones), [u32] * how.values(side)
        return [word for at in corners for word in b.emit("load_matrices", [at], types, **attrs)]

    def multiply(
        self,
        units: UnitGroup,
        left: SharedTile | RegisterOperand,
        right: SharedTile,
        steps: range,
        sums: list[Value],
    ) -> list[Value]:
        how, sums, count = self.how, list(sums), self.how.values(RESULT)
        for step in steps[:: how.depth]:
            words = [
                self._words(units, side, operand, set_bits(SUMMED[side], step))
                for side, operand in enumerate((left, right))
            ]
            for first in range(0, len(sums), count):
                operands = []
                for side in range(2):
                    start = self._matrices(side).register(self.layout.ones(first)) * how.values(
                        side
                    )
                    operands += words[side][start : start + how.values(side)]
                operands += sums[first : first + count]
                types = [how.result_type] * count
                sums[first : first + count] = units.b.emit("mma", operands, types, instruction=how)
        return sums
