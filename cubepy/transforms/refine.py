"""Uses the ranges: decides comparisons, and drops corrections for signs that cannot occur.

i = position absolute                  i = position absolute
ok = le 0, i                  ->       q = floordiv u64(i), 3
q = floordiv i, 3
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from cubepy.analysis.affine import Affine
from cubepy.analysis.intervals import fits
from cubepy.analysis.polynomials import Polynomial, spell
from cubepy.analysis.ranges import Ranges
from cubepy.analysis.relations import Relations
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Region, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64, unsigned
from cubepy.transforms.dead_code import remove_dead_code


def refine(function: Function) -> Function:
    return remove_dead_code(_Refiner(function).run())


class _Refiner(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.ranges = Ranges(function)
        self.relations = Relations(self.ranges)
        self.affine = Affine()
        self.owners = {
            region: (op, arm) for op in function.walk() for arm, region in enumerate(op.regions)
        }

    def region(self, region: Region, params: Sequence[Value] = ()) -> list[Value]:
        owner = self.owners.get(region)
        with self.relations.inside(*owner) if owner else nullcontext():
            return super().region(region, params)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "loop" and self.ranges.of(op.regions[0].yields[0]) == (0, 0):
            return self._at_most_once(op)
        if op.name == "loop" and op.args[0] is UNBOUNDED:
            return self._counting_back(op)
        if not is_pure(op) or op.result.type.is_float:
            return self.copy(op)
        low, high = self.ranges.of(op.result)
        if low == high:
            return [const(op.result.type, low)]
        self.relations.define(op)
        simpler = self._simpler(op)
        return [simpler] if simpler else self.copy(op)

    def _at_most_once(self, loop: Op) -> Sequence[Value]:
        count, *initial = self.args(loop)
        return self.b.if_(
            self.b.op("lt", 0, count),
            lambda: self.region(loop.regions[0], [const(count.type, 0), *initial])[1:],
            lambda: initial,
        )

    def _counting_back(self, loop: Op) -> Sequence[Value]:
        """A `while` keeps its counter's last value but one. That is the last, less a step."""
        (body,), results = loop.regions, list(self.copy(loop))
        slots = {param: n for n, param in enumerate(body.params[1:])}
        for n, yielded in enumerate(body.yields[1:]):
            if (slot := slots.get(yielded)) is not None:
                step = body.yields[1 + slot].made_by("add")
                if step and step.args[0] is yielded and integer(step.args[1]):
                    results[n] = self.b.op("sub", results[slot], step.args[1])
        return results

    def _simpler(self, op: Op) -> Value | None:
        bounds, dtype = self.ranges.operands[op], op.result.type
        match op.name:
            case "min" | "max" if bounds[0][1] <= bounds[1][0] or bounds[1][1] <= bounds[0][0]:
                return self.get(op.args[(bounds[0][1] <= bounds[1][0]) == (op.name == "max")])
            case "abs" if bounds[0][0] >= 0:
                return self.get(op.args[0])
            case "mod" if bounds[0][0] >= 0 and bounds[0][1] < bounds[1][0]:
                return self.get(op.args[0])
            case "floordiv" | "mod" if dtype.is_signed and min(bounds[0][0], bounds[1][0]) >= 0:
                narrow = all(fits(bound, unsigned(32)) for bound in bounds) and dtype.bits > 32
                plain = unsigned(32 if narrow else dtype.bits)
                return self.b.cast(
                    self.b.op(op.name, *(self.b.cast(x, plain) for x in self.args(op))), dtype
                )
            case "lt" | "le" if op.args[0].type.is_integer and self.relations.proves(op):
                return TRUE
            case "add" | "sub":
                return self._cancelled(op) or self._absolute_position(op.result)
        return None

    def _cancelled(self, op: Op) -> Value | None:
        """`(i + j) - i` as `j`."""
        if not (op.args[0].id and op.args[1].id) or op.result.type is not i64:
            return None
        left, right = self.affine.of(op.args[0]).terms, self.affine.of(op.args[1]).terms
        form = self.affine.of(op.result)
        if len(form.terms) == len(left) + len(right):
            return None
        terms_before, terms_after = ({term for term, _ in x} for x in (left | right, form.terms))
        if not terms_after < terms_before:  # a sum of too many terms counts as one new term
            return None
        terms: Polynomial = {(self.get(term),): factor for term, factor in form.terms}
        if len(terms) < len(form.terms) or not all(term.id for (term,) in terms):
            return None
        return spell(self.b, terms | {(): form.constant}, i64)

    def _absolute_position(self, value: Value) -> Value | None:
        """`CUBE_POS * CUBE_DIM + UNIT_POS` as the one position that it is."""
        form, grid = self.affine.of(value), self.function.grid
        if len(form.terms) != 2:
            return None
        found = {
            (op.attrs["kind"], op.attrs["axis"]): factor
            for term, factor in form.terms
            if (op := term.made_by("position"))
        }
        for axis in range(3) if found else ():
            if (factor := found.get(("unit", axis))) and found.get(
                ("cube", axis)
            ) == factor * grid.dim[axis]:
                scaled = self.b.op("mul", self.b.position(grid, "absolute", axis), factor)
                return self.b.cast(self.b.op("add", scaled, form.constant), value.type)
        return None
