"""Turns a flat kernel that finds its row and column by division into the 2-D one.

    i = position                        r, c = position Y, position X
    r, c = i // w, i % w        ->      if c < w:
                                            i = r * w + c

Only the host knows `w`. So the flat kernel is compiled with a hint, and `launch.variants` asks
for this one when a launch has rows enough, and long enough.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.analysis.steps import Steps
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import SMALL_GRID, Hint, Slot, Split
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import SPLIT_POSITION, Declined, Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.schedule.borders import Borders, expose_clamps
from cubepy.schedule.units import global_accesses
from cubepy.transforms.counted_loops import unroll_short_loops
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.refine import refine

_ANY_ROWS = Split(dim=(32, 8, 1))


def split_hint(units: Function, notes: list[Note]) -> Hint | None:
    """The divisor and other pitches, if splitting pays. Takes what `independent_units` gives."""
    divisions = [op for op in units.walk() if _divisor(op)]
    if not divisions or not units.grid.linear or not units.grid.small:
        return None
    try:
        if len(set(map(_divisor, divisions))) > 1:
            raise Declined("the position has more than one divisor", divisions[-1])
        splitter = _Splitter(unroll_short_loops(units), _ANY_ROWS)
        if op := next(
            (op for op in splitter.function.walk() if op.name in ("loop", "atomic")), None
        ):
            raise Declined("it is only for units without long loops or atomics", op)
        if not _pays(splitter):
            raise Declined("rows would not help: no border or index needs them", divisions[0])
    except Declined as declined:
        if set(map(_divisor, divisions)) != {units.grid.units}:  # that is how `UNIT_POS` is found
            notes.append(declined.note(SPLIT_POSITION))
        return None
    return Hint(SPLIT_POSITION, splitter.pitches)


def split_position(units: Function, split: Split, notes: list[Note]) -> Function:
    """For a kernel that has a hint, and a launch whose divisor is from 1 to its extent."""
    division = next(op for op in units.walk() if _divisor(op))
    reason = "the units run as a grid of rows and columns"
    notes.append(Note(SPLIT_POSITION, True, reason, division.location))
    return refine(_Splitter(unroll_short_loops(units), split).run())


def _pays(splitter: _Splitter) -> bool:
    """Whether an index becomes consecutive along an axis, or a test of the column a border."""
    flat = splitter.function
    if not splitter.pitches:
        return False
    steps, split = Steps.along_axis(flat, 0), splitter.run()
    x, y = (Steps.along_axis(split, axis) for axis in range(2))
    consecutive = [
        op
        for op in global_accesses(split.body.ops)
        if op.args[0] in x.moving & y.moving and {x.of(op), y.of(op)} & {1, -1}
    ]
    if len(consecutive) > sum(steps.of(op) in (1, -1) for op in global_accesses(flat.body.ops)):
        return True
    split = expose_clamps(split)
    borders, ops = Borders(split), list(split.walk())
    columns = borders.moving[0] - borders.moving[1]
    tests = [
        op.result for op in ops if op.name in ("lt", "le", "eq", "ne") and op.result in columns
    ]
    of_column = depending_on(ops, tests[1:])  # the first is the splitter's own
    return any(
        op.name in ("if", "select") and op.args[0] in of_column and borders.guess(op) is not None
        for op in ops
    )


def _uncast(value: Value) -> Value:
    """Casts among integers of 32 bits or more keep a position, a row, a column or a divisor."""
    while (op := value.made_by("cast")) and all(
        x.type.is_integer and x.type.bits >= 32 for x in (value, *op.args)
    ):
        value = op.args[0]
    return value


def _launch_wide(value: Value) -> Slot | int | None:
    """A constant, or an integer that the host reads off an argument."""
    if op := _uncast(value).made_by("param"):
        slot: Slot = op.attrs["slot"]
        return slot if slot.is_integer_of_argument else None
    return integer(value)


def _divisor(op: Op) -> Slot | int | None:
    """If the operation gives the position's quotient or remainder."""
    if op.name not in ("floordiv", "mod", "shr", "and"):
        return None
    if not _uncast(op.args[0]).made_by("position"):
        return None
    by = _launch_wide(op.args[1])
    if not isinstance(by, int):
        return by if op.name in ("floordiv", "mod") else None
    if op.name == "shr":
        return 1 << by if 0 < by < 30 else None
    if op.name == "and":
        return by + 1 if 0 < by < SMALL_GRID and not by & by + 1 else None
    return by if 0 < by < SMALL_GRID else None


class _Splitter(Rewriter):
    def __init__(self, function: Function, split: Split) -> None:
        super().__init__(function)
        ops, self.split = list(function.walk()), split
        moving = Steps.along_axis(function, 0).moving
        products = [op for op in ops if op.name == "mul" and op.result in moving]
        factors = [_launch_wide(arg) for op in products for arg in op.args]
        found = [by for op in ops if (by := _divisor(op))][:1]
        slots = [factor for factor in factors if isinstance(factor, Slot)]
        self.pitches = tuple(dict.fromkeys(found + slots)) if found else ()

    def run(self) -> Function:
        self.grid = dataclasses.replace(
            self.function.grid, dim=self.split.dim, rank=2, folded=self.split.folded
        )
        return remove_dead_code(dataclasses.replace(super().run(), grid=self.grid))

    def body(self) -> list[Value]:
        b, by = self.b, self.pitches[0]
        self.column, self.row = (b.position(self.grid, "absolute", axis) for axis in range(2))
        self.width: Value
        if isinstance(by, int):
            self.width = const(i64, by)
        else:  # the mask changes nothing, but shows the range
            self.width = b.op("and", b.cast(self._pitch(by), i64), SMALL_GRID - 1)
        self.position = b.op("add", b.op("mul", self.row, self.width), self.column)
        return b.if_(b.op("lt", self.column, self.width), super().body)

    def _pitch(self, slot: Slot) -> Value:
        return self.b.param(slot._replace(multiple=max(slot.multiple, self.split.multiple)))

    def visit(self, op: Op) -> Sequence[Value]:
        if len(op.results) == 1 and (known := self._known(op.result)):
            return [self.b.cast(known, op.result.type)]
        if op.name == "param" and op.attrs["slot"] in self.pitches:
            return [self._pitch(op.attrs["slot"])]
        return self.copy(op)

    def _known(self, value: Value) -> Value | None:
        """The position, the width, the row or the column, if the value is one of them."""
        if _launch_wide(value) == self.pitches[0]:
            return self.width
        if (op := _uncast(value).op) is None:
            return None
        if op.name == "position":
            return self.position
        if _divisor(op) == self.pitches[0]:
            return self.row if op.name in ("floordiv", "shr") else self.column
        if op.name == "sub" and (product := _uncast(op.args[1]).made_by("mul")):
            whole = _uncast(op.args[0]).made_by("position")
            if whole and set(map(self._known, product.args)) == {self.row, self.width}:
                return self.column
        return None
