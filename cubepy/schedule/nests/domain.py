"""Finds the box of units that do any work: guards on a position become the bounds of its axis.

if 0 < i < n - 1:       ->      for 1 <= i < min(extent, n - 1):
    out[i] = ...                    out[i] = ...
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.expressions import build, clamped, expression_of
from cubepy.analysis.ranges import comparison_of, decided_with
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, term
from cubepy.ir.facts import LARGE, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from cubepy.ir.ops import Effect, effects
from cubepy.ir.rewriter import ConditionFolder
from cubepy.ir.types import i64, u64
from cubepy.transforms.counted_loops import assume
from cubepy.transforms.dead_code import remove_dead_code

_NEAR = 1 << 19  # a position plus so much cannot wrap in 32 bits


class Axis(NamedTuple):
    name: str
    extent: Expression  # the units that the launch has along it
    low: Expression  # those from `low` up to `high` do any work
    high: Expression

    @property
    def multiple(self) -> int:
        """Runs of so many units from 0 on lie wholly inside the bounds, or wholly outside."""
        b, affine = Builder(), Affine(32)
        ends = (self.low, self.high)
        return math.gcd(*(x if isinstance(x, int) else affine.multiple(build(b, x)) for x in ends))


class Division(NamedTuple):
    """An axis became `outer * divisor + inner`. The inner part kept its number."""

    inner: int
    outer: int
    divisor: Expression


class Domain(NamedTuple):
    axes: tuple[Axis, ...]
    divisions: tuple[Division, ...] = ()

    def as_launched(self, b: Builder, position: Sequence[Value]) -> tuple[Value, list[Value]]:
        """Whether a position on these axes is one of the user's units, and which one."""
        exists: Value = TRUE
        found = list(position)
        for inner, outer, expression in reversed(self.divisions):
            divisor = build(b, expression)
            exists = b.op("and", exists, b.op("lt", found[inner], divisor))
            found[inner] = b.op("add", b.op("mul", found[outer], divisor), found[inner])
        own = found[: len(found) - len(self.divisions)]
        return exists, own + [const(i64, 0)] * (3 - len(own))


def position(b: Builder, axis: int, kind: str = "absolute") -> Value:
    """Of a unit along one of a domain's axes. An `offset` is from the first of its cube."""
    return b.op("position", kind=kind, axis=axis)


def find_domain(units: Function, extents: Sequence[Expression]) -> tuple[Domain, Function]:
    """Takes what `independent_units` gives. The result is the code of a unit within the domain."""
    axes = [Axis(name, extent, 0, extent) for name, extent in zip("XYZ", extents, strict=False)]
    function = absorb_guards(units, axes)
    return Domain(tuple(axes)), function


def outer_guard(function: Function) -> tuple[Op, bool] | None:
    """The branch that holds all of the function's effects in one arm, and which arm that is."""
    acting = [op for op in function.body.ops if _acts(op)]
    if len(acting) != 1 or acting[0].name != "if":
        return None
    then, otherwise = (any(map(_acts, arm.ops)) for arm in acting[0].regions)
    return (acting[0], then) if then != otherwise else None


def _acts(op: Op) -> bool:
    """Whether it has an effect. A check that is the same for all units is left to a cube's test."""
    if op.name == "check":
        operands = op.args[0].op.args if op.args[0].op else []
        is_uniform = bool(operands) and None not in map(expression_of, operands)
        return not (op.attrs.get("assumed") or is_uniform)
    return bool(effects(op) & (Effect.WRITES | Effect.REPORTS))


def absorb_guards(function: Function, axes: list[Axis]) -> Function:
    """Moves guards such as `i < n` out of the code and into `axes`."""
    while guard := outer_guard(function):
        parts = decided_with(guard[0].args[0], guard[1])
        tests = {part: found for part in parts if (found := comparison_of(*part))}
        decided, last_items = {}, list[tuple[Expression, Expression]]()
        for (part, truth), test in sorted(tests.items(), key=lambda item: item[1][0] == "ne"):
            if test[0] == "ne":
                absorbed = _drop_end(axes, function.grid, test[1:], last_items)
            else:
                absorbed = _narrow(axes, function.grid, *test)
            if absorbed:
                decided[part] = TRUE if truth else FALSE
        if not decided:
            break
        folder = ConditionFolder(function, decided)
        b = folder.b
        for high, last in last_items:
            assume(b, b.op("le", build(b, high), build(b, term("add", last, 1))))
        function = remove_dead_code(folder.run())
    return function


def _drop_end(
    axes: list[Axis],
    grid: Grid,
    sides: tuple[Value, Value],
    last_items: list[tuple[Expression, Expression]],
) -> bool:
    """`i != 0`, and `i != n - 1` on the assumption that the axis ends at `n`."""
    for moving, fixed in (sides, sides[::-1]):
        shifted, limit = shifted_position(moving, grid), expression_of(fixed)
        if not shifted or shifted[1] or limit is None or fixed.type is u64:
            continue
        axis = axes[shifted[0]]
        if limit == axis.low == 0:
            return _narrow(axes, grid, "lt", fixed, moving)
        is_last = (add := fixed.made_by("add")) and integer(add.args[1]) == -1
        if is_last or (isinstance(limit, int) and axis.high == limit + 1):
            last_items.append((axis.high, clamped(limit, -2 * LARGE, 2 * LARGE, grid)))
            return _narrow(axes, grid, "lt", moving, fixed)
    return False


def _narrow(axes: list[Axis], grid: Grid, name: str, left: Value, right: Value) -> bool:
    """Whether `left < right`, or `le` or `eq`, bounds an axis. If so, the axis is changed."""
    for moving, fixed in ((left, right), (right, left)):
        shifted, limit = shifted_position(moving, grid), expression_of(fixed)
        if shifted is None or limit is None or fixed.type is u64:
            continue
        number, shift = shifted
        limit, axis = clamped(limit, -2 * LARGE, 2 * LARGE, grid), axes[number]
        if name == "eq" or moving is left:
            high = term("min", axis.high, term("add", limit, (name != "lt") - shift))
            axis = axis._replace(high=clamped(high, 0, LARGE, grid))
        if name == "eq" or moving is right:
            low = term("max", axis.low, term("add", limit, (name == "lt") - shift))
            axis = axis._replace(low=clamped(low, 0, grid.most_units, grid))
        axes[number] = axis
        return True
    return False


def shifted_position(value: Value, grid: Grid) -> tuple[int, int] | None:
    """The axis and the constant, if the value is a position plus a constant and cannot wrap."""
    op, dtype = value.op, value.type
    if op is None or not dtype.is_integer or dtype.bits < (32 if grid.small else 64):
        return None
    if op.name == "position":
        return op.attrs["axis"], 0
    added = 0 if op.name == "cast" else integer(op.args[1]) if op.name == "add" else None
    if added is None or not (inner := shifted_position(op.args[0], grid)):
        return None
    shift = inner[1] + added
    return (inner[0], shift) if -_NEAR * dtype.is_signed <= shift < _NEAR else None
