"""Reorders a product's instances into bands of rows, so that neighbours share tiles in the cache.

Each number is when that instance runs, here with bands of two rows:

    0  1  2  3          0  2  4  6
    4  5  6  7    ->    1  3  5  7
    8  9 10 11          8  9 10 11

This is also known as grouped ordering, or rasterisation. It applies where one operand depends only
on the instance's row, and the other on its column.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from cubepy.analysis.uniformity import varying_values
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64, u32
from cubepy.tiles.core.lowering import instances_along
from cubepy.transforms.dead_code import remove_dead_code

_BANDS = 8, 16  # rows in a band: 16 if the operand that depends on the row is the smaller


def order_instances(function: Function) -> Function:
    products = [op for op in function.walk() if op.name == "tile_mma"]
    if not products or not function.grid.small:
        return function
    along = [[op for op in function.walk() if _is_index(op, axis)] for axis in (0, 1)]
    if function.grid.rank > 1:
        band = _band(function, products, along[0], along[1])
        return remove_dead_code(_Banded(function, band, None).run()) if band else function
    positions = {op.result for op in along[0]}
    for op in function.walk():
        if op.name == "mod" and op.args[0] in positions and _is_launch_constant(op.args[1]):
            rows = [o for o in function.walk() if o.name == "floordiv" and o.args == op.args]
            if band := _band(function, products, [op], rows):
                return remove_dead_code(_Banded(function, band, op.args[1]).run())
    return function


def _is_index(op: Op, axis: int) -> bool:
    return op.name == "position" and op.attrs == {"kind": "absolute", "axis": axis}


def _is_launch_constant(value: Value) -> bool:
    """Whether it is the same for all instances, and can be worked out before anything else."""
    seen, pending = {value}, [value]
    while pending:
        if (value := pending.pop()).id:
            op = value.op
            if op is None or not is_pure(op) or op.attrs.get("kind", "count") != "count":
                return False
            pending += set(op.args) - seen
            seen.update(op.args)
    return True


def _band(
    function: Function, products: Sequence[Op], column: Collection[Op], row: Collection[Op]
) -> int:
    """The rows in a band, or 0. `column` and `row` are the operations that give those indexes."""
    by_column, by_row = (varying_values(function, ops.__contains__) for ops in (column, row))
    for op in products:
        sizes = [math.prod(op.attrs[side]) for side in ("left", "right")]
        for side in (0, 1):
            of_row, of_column = op.args[side], op.args[1 - side]
            crosses = of_column in by_column and of_row in by_row and of_row not in by_column
            # On a 1-D grid the row's number includes the batch, which both operands depend on.
            if crosses and (function.grid.rank == 1 or of_column not in by_row):
                return _BANDS[sizes[side] < sizes[1 - side]]
    return 0


class _Banded(Rewriter):
    def __init__(self, function: Function, band: int, columns: Value | None) -> None:
        """`columns` is what the kernel divides a 1-D grid's index by. It is None for a 2-D grid."""
        super().__init__(function)
        self.band, self.columns = band, columns

    def _hoisted(self, value: Value) -> Value:
        if (op := value.op) is None:
            return value
        if value not in self.values:
            self.values[value] = self.b.copy(op, [*map(self._hoisted, op.args)])[0]
        return self.values[value]

    def body(self) -> list[Value]:
        b, grid = self.b, self.function.grid
        x, y, width, height = (
            b.position(grid, kind, axis) for kind in ("absolute", "count") for axis in (0, 1)
        )
        if grid.cubes:
            width, height = (instances_along(b, grid, axis) for axis in (0, 1))
        if self.columns is None:
            self.index = self._in_bands(b.op("add", b.op("mul", y, width), x), width, height)
            return super().body()
        columns = b.op("min", b.op("max", self._hoisted(self.columns), 1), width)
        rows = b.op("floordiv", width, columns)
        column, row = self._in_bands(x, columns, rows)
        moved = b.op("min", b.op("add", b.op("mul", row, columns), column), grid.most_units)
        self.index = [b.op("select", b.op("lt", x, b.op("mul", rows, columns)), moved, x)]
        return super().body()

    def _in_bands(self, *numbers: Value) -> list[Value]:
        """From an instance's turn and the grid's columns and rows, gives its column and row."""
        b = self.b
        place, columns, rows = (b.cast(number, u32) for number in numbers)
        first = b.op("and", b.op("floordiv", place, columns), -self.band)
        within = b.op("sub", place, b.op("mul", first, columns))
        height = b.op("max", b.op("min", b.op("sub", rows, first), self.band), 1)
        found = b.op("floordiv", within, height), b.op("add", first, b.op("mod", within, height))
        return [b.cast(b.op("min", n, self.function.grid.most_units), i64) for n in found]

    def visit(self, op: Op) -> Sequence[Value]:
        for axis, index in enumerate(self.index):
            if _is_index(op, axis):
                return [index]
        return self.copy(op)
