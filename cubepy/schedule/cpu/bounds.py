"""`SymbolicBounds` over one cube, which also finds the divisions that its units agree on."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.analysis.bounds import ROOM, Bound, SymbolicBounds
from cubepy.analysis.intervals import unwrapped, whole
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.types import i64

_SHORT_SPREAD = 1024


class Quotient(NamedTuple):
    """The one quotient of all the units' dividends, if `needs` holds."""

    value: Value
    multiple: Value  # of the divisor
    needs: Value


class CubeBounds(SymbolicBounds):
    def __init__(self, b: Builder, function: Function) -> None:
        super().__init__(b, function.grid, function.body.ops, {})
        self.quotients: dict[Op, Quotient] = {}

    def _moves(self, op: Op) -> bool:
        in_cube = op.name == "position" and op.attrs["kind"] in ("unit", "absolute")
        return in_cube or op.name == "register"

    def _position(self, op: Op) -> Bound | None:
        b, axis, grid = self.b, op.attrs.get("axis"), self.grid
        size = grid.units if axis is None else grid.dim[axis]
        first: Value = const(i64, 0)
        if op.name == "register" or (op.attrs["kind"], axis) == ("absolute", None):
            return None
        if op.attrs["kind"] == "absolute":
            first = b.op("mul", b.position(grid, "cube", axis), size)
        limits = unwrapped(op, [], grid) or whole(i64)
        return Bound(first, b.op("add", first, size - 1), limits, spread=size - 1)

    def _divided(self, op: Op, name: str, x: Bound, y: Bound) -> Bound:
        b, spread = self.b, x.spread
        if spread is None or not _seldom_crosses(spread + 1, integer(y.low)):
            return super()._divided(op, name, x, y)
        x, y = self._within(x, (-ROOM, ROOM)), self._within(y, (1, ROOM))
        whole_part = super()._divided(op, "floordiv", x._replace(high=x.low), y)
        multiple = b.op("mul", whole_part.low, y.low)
        first, last = (b.op("sub", end, multiple) for end in (x.low, x.high))
        needs = b.op("and", whole_part.needs, b.op("lt", last, y.low))
        self.quotients[op] = Quotient(whole_part.low, multiple, needs)
        if name == "floordiv":
            return whole_part._replace(needs=needs, spread=0)
        return Bound(first, last, (0, y.limits[1] - 1), needs, spread)


def _seldom_crosses(length: int, divisor: int | None) -> bool:
    """Whether few runs of this length hold a multiple of the divisor after their start."""
    if divisor is None:
        return length <= _SHORT_SPREAD
    return divisor > 0 and (divisor >= 4 * length or divisor % length == 0)
