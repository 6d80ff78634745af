"""Guesses which conditions only matter at the border of a grid, so that its inside can drop them.

Clamps and wraps count too: inside, `x[min(i + 1, n - 1)]` and `x[(i + 1) % n]` are `x[i + 1]`.
A wrong guess only costs time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import Dependence
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.schedule.nests.units import global_accesses

_FEW_UNITS = 1024


def expose_clamps(function: Function) -> Function:
    """Spells the clamps and wraps in indexes as selects, which have a condition to guess."""
    exposer = _Exposer(function)
    return exposer.run() if any(map(exposer.is_clamp, function.walk())) else function


class _Exposer(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.borders = Borders(function)

    def is_clamp(self, op: Op) -> bool:
        if op.name not in ("min", "max", "mod") or op.result not in self.borders.indexes:
            return False
        first, second = map(self.borders.axes, op.args)
        if op.name != "mod":
            return bool(first) != bool(second)
        # `i % n` finds a column, and `(i + 1) % n` a neighbour.
        form = self.borders.affine.of(op.args[0])
        moving = [(term, factor) for term, factor in form.terms if self.borders.axes(term)]
        follows = len(moving) == 1 and moving[0][0].made_by("position") and moving[0][1] == 1
        return not second and bool(follows) and (len(form.terms) > 1 or form.constant != 0)

    def visit(self, op: Op) -> Sequence[Value]:
        if not self.is_clamp(op):
            return self.copy(op)
        b, (x, bound) = self.b, self.args(op)
        if op.name == "mod":
            # `(i + n - 1) % n` is usually `i - 1`.
            added = self.borders.affine.of(op.args[1]).terms
            wraps_once = bool(added) and added <= self.borders.affine.of(op.args[0]).terms
            wraps_once = wraps_once and x.type.is_signed
            usual = b.op("sub", x, bound) if wraps_once else x
            inside = b.all([b.op("le", 0, x), b.op("le", 0, usual), b.op("lt", usual, bound)])
            return [b.op("select", inside, usual, *self.copy(op))]
        if self.borders.axes(op.args[1]):
            x, bound = bound, x
        inside = b.op("le", x, bound) if op.name == "min" else b.op("le", bound, x)
        return [b.op("select", inside, x, bound)]


class Borders:
    """Guesses which way a branch or select goes for the units away from the borders.

    It makes a guess for a bound such as `0 < i`, and none for a pattern such as `i % 2 == 0`.
    """

    def __init__(self, function: Function) -> None:
        self.dependence = Dependence(function)
        self._guess_select = functools.cache(self._guess_select)  # type: ignore[method-assign]
        self.total = _accesses(function.body)
        self.affine = Affine(32)
        self.indexes: set[Value] = set()  # and the integers that they are made from
        pending = [op.args[0] for op in global_accesses(function.body.ops)]
        while pending:
            if (value := pending.pop()).type.is_integer and value not in self.indexes:
                self.indexes.add(value)
                pending += value.op.args if value.op and is_pure(value.op) else ()

    def guess(self, op: Op) -> bool | None:
        return self._guess_branch(op) if op.name == "if" else self._guess_select(op)

    def _guess_select(self, op: Op) -> bool | None:
        """For a select in an index: the condition that picks the side which grows with position."""
        condition, *sides = op.args
        if op.result not in self.indexes or not self.axes(condition):
            return None
        follows = [bool(self.axes(side)) and self._is_monotonic(side) for side in sides]
        if follows[0] == follows[1] or self._comparisons(condition, follows[0]) is None:
            return None
        return follows[0]

    def _guess_branch(self, op: Op) -> bool | None:
        then, otherwise = map(_accesses, op.regions)
        if not self.axes(op.args[0]):
            return None
        for truth in (then >= otherwise, then < otherwise):
            taken, skipped = (then, otherwise) if truth else (otherwise, then)
            comparisons = self._comparisons(op.args[0], truth)
            if comparisons is None:
                continue
            # A diagonal splits the grid, and `i < 3` beside other work picks out a few units.
            if skipped and any(self.axes(test.result) > 1 for test, _ in comparisons):
                return None
            if 2 * taken > self.total or not any(_few(*pair) for pair in comparisons):
                return truth
        return None

    def axes(self, value: Value) -> int:
        """How many axes the value depends on."""
        return self.dependence.axes(value).bit_count()

    def _comparisons(self, condition: Value, truth: bool) -> list[tuple[Op, bool]] | None:
        found, pending = [], [(condition, truth)]
        for condition, truth in pending:
            if not self.axes(condition):
                continue
            if (op := condition.op) is None or len(pending) > 64:
                return None
            if op.name in ("not", "and", "or"):
                pending += [(arg, truth != (op.name == "not")) for arg in op.args]
            elif op.name in ("lt", "le", "ne" if truth else "eq"):
                if not all(map(self._is_monotonic, op.args)):
                    return None
                found.append((op, truth))
            else:
                return None
        return found

    def _is_monotonic(self, value: Value, depth: int = 0) -> bool:
        for term, _ in self.affine.of(value).terms:
            if self.axes(term) and not term.made_by("position"):
                op = term.op
                if op and op.name == "select" and self._guess_select(op) is not None:
                    continue
                if op is None or op.name not in ("mul", "floordiv", "shr", "cast") or depth > 4:
                    return False
                if not all(self._is_monotonic(arg, depth + 1) for arg in op.args):
                    return False
        return True


def _accesses(region: Region) -> int:
    return sum("buffer" in op.attrs for op in region.walk())


def _few(comparison: Op, truth: bool) -> bool:
    """Whether it holds only below a small constant, and so for few units."""
    limit = integer(comparison.args[truth])
    return comparison.name in ("lt", "le") and limit is not None and limit < _FEW_UNITS
