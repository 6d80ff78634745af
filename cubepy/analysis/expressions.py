"""Converts between IR values and `Expression`s, and finds the range of an expression."""

from __future__ import annotations

from cubepy.analysis.intervals import Interval, binary, fits, of_slot, whole
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import OPERATIONS, Expression, Term, term
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Value, const
from cubepy.ir.schedules import Sizes
from cubepy.ir.types import DType, i64

_MOST_DEPTH = 8


def expression_of(value: Value, depth: int = _MOST_DEPTH) -> Expression | None:
    """None unless the launch's integers alone decide the value."""
    if not value.type.is_integer:
        return None
    if (op := value.op) is None or not depth:
        return integer(value)
    if op.name == "param":
        slot: Slot = op.attrs["slot"]
        return slot if slot.is_size else None
    name, last = op.name, integer(op.args[-1]) if op.args else None
    operands: list[Expression | None]
    if name in ("shl", "shr") and last in range(30):
        name = "mul" if name == "shl" else "floordiv"
        operands = [expression_of(op.args[0], depth - 1), 1 << (last or 0)]
    elif name in OPERATIONS:
        operands = [expression_of(arg, depth - 1) for arg in op.args]
    else:
        return None
    args = tuple(operand for operand in operands if operand is not None)
    return Term(name, value.type, args) if len(args) == len(operands) else None


def build(b: Builder, expression: Expression, dtype: DType = i64) -> Value:
    if isinstance(expression, int):
        return const(dtype, expression)
    if isinstance(expression, Slot):
        return b.cast(b.param(expression), dtype)
    args = [build(b, arg, expression.type) for arg in expression.args]
    return b.cast(args[0] if expression.name == "cast" else b.op(expression.name, *args), dtype)


def interval(expression: Expression, grid: Grid, sizes: Sizes) -> Interval:
    if isinstance(expression, int):
        return expression, expression
    if isinstance(expression, Slot):
        size = sizes.get(expression.number)
        return size[:2] if size else of_slot(expression, grid) or whole(expression.type)
    first, *others = (interval(arg, grid, sizes) for arg in expression.args)
    if not all(fits(operand, expression.type) for operand in (first, *others)):
        return whole(expression.type)
    found = binary(expression.name, first, others[0], expression.type) if others else first
    return found if found and fits(found, expression.type) else whole(expression.type)


def clamped(expression: Expression, least: int, most: int, grid: Grid) -> Expression:
    low, high = interval(expression, grid, {})
    expression = term("max", expression, least) if low < least else expression
    return term("min", expression, most) if high > most else expression
