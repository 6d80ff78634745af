"""Finds the box of units that do any work, and makes axes of the parts of a flat position.

    if p < total:                       for i < ceil(total / n), j < n:
        i, j = divmod(p, n)     ->          assume i * n + j < total
        out[i, j] = ...                     out[i, j] = ...

An assumption is a `check` with {assumed}. A cube in which one may fail runs its units as written.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import MOST_AXES
from cubepy.analysis.expressions import build, clamped, expression_of
from cubepy.analysis.polynomials import Monomial, Polynomials, spell
from cubepy.analysis.ranges import comparison_of, decided_with
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, ceil_quotient, term
from cubepy.ir.facts import LARGE, SMALL_GRID, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from cubepy.ir.ops import Effect, effects
from cubepy.ir.rewriter import ConditionFolder, Rewriter
from cubepy.ir.types import i64, u64
from cubepy.support.arithmetic import is_power_of_two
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

    def is_tiled_by(self, size: int) -> bool:
        return self.multiple % size == 0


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
    function = _absorb_guards(units, axes)
    return Domain(tuple(axes)), function


def split_axes(domain: Domain, function: Function) -> tuple[Domain, Function] | None:
    """None if the kernel divides no position by a number that all units share."""
    axes, divisions = list(domain.axes), list[Division]()
    while function.grid.small and len(axes) < MOST_AXES and (found := _divisions(function)):
        inner, outer = found[0].axis, len(axes)
        splitter = _Splitter(function, [x for x in found if x.axis == inner], axes[inner], outer)
        function, old, divisor = remove_dead_code(splitter.run()), axes[inner], splitter.divisor
        extent = term("min", old.extent, divisor)
        axes[inner] = Axis(f"{old.name}%", extent, 0, extent)
        counts = (ceil_quotient(total, divisor) for total in (old.extent, old.high))
        axes.append(Axis(f"{old.name}/", next(counts), 0, next(counts)))
        divisions.append(Division(inner, outer, divisor))
        function = _absorb_guards(function, axes)
    return (Domain(tuple(axes), tuple(divisions)), function) if divisions else None


def outer_guard(function: Function) -> tuple[Op, bool] | None:
    """The branch that holds all of the function's effects in one arm, and which arm that is."""
    acting = [op for op in function.body.ops if _acts(op)]
    if len(acting) != 1 or acting[0].name != "if":
        return None
    then, otherwise = (any(map(_acts, arm.ops)) for arm in acting[0].regions)
    return (acting[0], then) if then != otherwise else None


def _acts(op: Op) -> bool:
    """The scheduler tests for the whole cube those checks that are the same for all units."""
    if op.name == "check":
        compared = op.args[0].op
        same = compared and all(expression_of(arg) is not None for arg in compared.args)
        return not (op.attrs.get("assumed") or (same and compared and compared.args))
    return bool(effects(op) & (Effect.WRITES | Effect.REPORTS))


def _absorb_guards(function: Function, axes: list[Axis]) -> Function:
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
        for high, last in last_items:
            assume(
                folder.b,
                folder.b.op("le", build(folder.b, high), build(folder.b, term("add", last, 1))),
            )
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
        shifted, limit = _shifted_position(moving, grid), expression_of(fixed)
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
    for moving, fixed in ((left, right), (right, left)):
        shifted, limit = _shifted_position(moving, grid), expression_of(fixed)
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


def _shifted_position(value: Value, grid: Grid) -> tuple[int, int] | None:
    """The axis and the constant, if the value is a position plus a constant and cannot wrap."""
    op, dtype = value.op, value.type
    if op is None or not dtype.is_integer or dtype.bits < (32 if grid.small else 64):
        return None
    if op.name == "position":
        return op.attrs["axis"], 0
    added = 0 if op.name == "cast" else integer(op.args[1]) if op.name == "add" else None
    if added is None or not (inner := _shifted_position(op.args[0], grid)):
        return None
    shift = inner[1] + added
    return (inner[0], shift) if -_NEAR * dtype.is_signed <= shift < _NEAR else None


class _Divides(NamedTuple):
    """An operation that gives the quotient or remainder of a position."""

    op: Op
    axis: int
    divisor: Expression
    multiple: int  # of the divisor
    coefficient: int  # the divisor, as a constant times these factors
    factors: Monomial


def _divisions(function: Function) -> list[_Divides]:
    """From the least divisor, which the others may be multiples of."""
    found, polynomials = [], Polynomials(32)
    for op in function.walk():
        if op.name not in ("floordiv", "mod", "shr", "and"):
            continue
        shifted, by = _shifted_position(op.args[0], function.grid), op.args[1]
        if shifted is None or shifted[1]:
            continue
        if (number := integer(by)) is not None:
            if op.name == "and" and not is_power_of_two(number + 1):
                continue
            number = {"shr": 1 << number % by.type.bits, "and": number + 1}.get(op.name, number)
            if 1 < number < SMALL_GRID:
                found.append(_Divides(op, shifted[0], number, 1, number, ()))
        elif op.name in ("floordiv", "mod") and (expression := expression_of(by)) is not None:
            terms = [*polynomials.of(by).items()]
            factors, scale = terms[0] if len(terms) == 1 and terms[0][1] > 0 else ((by,), 1)
            found.append(
                _Divides(op, shifted[0], expression, Affine().multiple(by), scale, factors)
            )
    return sorted(found, key=lambda x: (len(x.factors), x.coefficient))


class _Splitter(Rewriter):
    def __init__(self, function: Function, found: list[_Divides], old: Axis, outer: int) -> None:
        super().__init__(function)
        self.first, self.old, self.outer_axis = found[0], old, outer
        self.divisions = {division.op: division for division in found}
        # Any divisor gives each unit one place. The code below assumes that it is the kernel's.
        self.divisor = clamped(self.first.divisor, self.first.multiple, SMALL_GRID, function.grid)
        self.polynomials = Polynomials(32)

    def body(self) -> list[Value]:
        b = self.b
        self.inner, self.outer = position(b, self.first.axis), position(b, self.outer_axis)
        self.size = build(b, self.divisor)
        assume(b, b.op("eq", self.size, build(b, self.first.divisor)))
        self.whole = b.op("add", b.op("mul", self.outer, self.size), self.inner)
        assume(b, b.op("lt", self.whole, build(b, self.old.high)))
        if self.old.low != 0:
            assume(b, b.op("le", build(b, self.old.low), self.whole))
        return super().body()

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.name == "position" and op.attrs["axis"] == self.first.axis:
            return [self.whole]
        if op.name == "sub" and self._is_remainder(op):
            return [b.cast(self.inner, op.result.type)]
        if op not in self.divisions or (ratio := self._ratio(self.divisions[op])) is None:
            return self.copy(op)
        if op.name in ("floordiv", "shr"):
            found = self.outer if integer(ratio) == 1 else b.op("floordiv", self.outer, ratio)
        else:
            rows = b.op("mod", self.outer, ratio)
            found = b.op("add", b.op("mul", rows, self.size), self.inner)
        return [b.cast(found, op.result.type)]

    def _is_remainder(self, op: Op) -> bool:
        """`p - p // n * n`"""
        grid, product = self.function.grid, op.args[1].made_by("mul")
        if _shifted_position(op.args[0], grid) != (self.first.axis, 0) or not product:
            return False
        for quotient, size in (product.args, product.args[::-1]):
            while (cast := quotient.made_by("cast")) and quotient.type.bits >= 32:
                quotient = cast.args[0]
            division = self.divisions.get(quotient.op) if quotient.op else None
            if division and division.op.name in ("floordiv", "shr") and size.type.is_integer:
                spelt = {division.factors: division.coefficient} == self.polynomials.of(size)
                if spelt and division.divisor == self.first.divisor:
                    assume(self.b, self.b.op("eq", self.b.cast(self.get(size), i64), self.size))
                    return expression_of(size) is not None
        return False

    def _ratio(self, division: _Divides) -> Value | None:
        """The operation's divisor over the axis's, if that is a whole number."""
        b, first = self.b, self.first
        factors = Counter(division.factors)
        factors.subtract(first.factors)
        if division.coefficient % first.coefficient or min(factors.values(), default=0) < 0:
            return None
        others = tuple(map(self.get, factors.elements()))
        ratio = spell(b, {others: division.coefficient // first.coefficient}, i64)
        assume(b, b.op("and", b.op("le", 1, ratio), b.op("le", ratio, SMALL_GRID)))
        assume(b, b.op("eq", b.op("mul", ratio, self.size), build(b, division.divisor)))
        return ratio
