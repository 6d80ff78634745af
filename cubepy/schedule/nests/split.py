"""Makes axes of the parts of a flat position.

    if p < total:                       for i < ceil(total / n), j < n:
        i, j = divmod(p, n)     ->          assume i * n + j < total
        out[i, j] = ...                     out[i, j] = ...

An assumption is a `check` with {assumed}. A cube in which one may fail runs its units as written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import MOST_AXES
from cubepy.analysis.expressions import build, clamped, expression_of
from cubepy.analysis.polynomials import Monomial, Polynomials, spell
from cubepy.ir.expressions import Expression, ceil_quotient, term
from cubepy.ir.facts import SMALL_GRID, WIDE_ACCESS
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.schedule.nests.domain import (
    Axis,
    Division,
    Domain,
    absorb_guards,
    position,
    shifted_position,
)
from cubepy.support.arithmetic import is_power_of_two
from cubepy.transforms.counted_loops import assume
from cubepy.transforms.dead_code import remove_dead_code

_LONG_ROW = 1 << 12


def split_axes(domain: Domain, function: Function) -> tuple[Domain, Function] | None:
    """None if the kernel divides no position by a number that all units share."""
    axes, divisions = list(domain.axes), list[Division]()
    while function.grid.small and len(axes) < MOST_AXES and (found := _divisions(function)):
        inner, outer = found[0].axis, len(axes)
        splitter = _Splitter(function, [x for x in found if x.axis == inner], axes[inner], outer)
        function, old, divisor = remove_dead_code(splitter.run()), axes[inner], splitter.divisor
        extent = _row_length(old.extent, divisor)
        axes[inner] = Axis(f"{old.name}%", extent, 0, extent)
        counts = (ceil_quotient(total, divisor) for total in (old.extent, old.high))
        axes.append(Axis(f"{old.name}/", next(counts), 0, next(counts)))
        divisions.append(Division(inner, outer, divisor))
        function = absorb_guards(function, axes)
    return (Domain(tuple(axes), tuple(divisions)), function) if divisions else None


def _row_length(units: Expression, divisor: Expression) -> Expression:
    """The divisor, unless it is far more than the units. Wide accesses need to know its factors."""
    if isinstance(divisor, int) and divisor <= _LONG_ROW:
        return divisor
    return term("min", term("mul", ceil_quotient(units, WIDE_ACCESS), WIDE_ACCESS), divisor)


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
        shifted, by = shifted_position(op.args[0], function.grid), op.args[1]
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
        if shifted_position(op.args[0], grid) != (self.first.axis, 0) or not product:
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
