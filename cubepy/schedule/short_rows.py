"""Compiles a row loop for one short length, which only the launch knows.

for j in range(n):                  a, b, c, d = x[row, 0], x[row, 1], x[row, 2], x[row, 3]
    acc += x[row, j]        ->      acc = acc + a + b + c + d

Several loops then share their loads, and `merge_accesses` makes them wide.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import THREADS, Hint, Length, Slot
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import SHORT_ROWS, Note, Offer
from cubepy.ir.rewriter import Rewriter
from cubepy.schedule.rows import Rows, argument_behind
from cubepy.schedule.units import Unit
from cubepy.transforms.counted_loops import unroll_short_loops
from cubepy.transforms.dead_code import remove_dead_code


def offer_to_unroll(rows: Rows, notes: list[Note]) -> Offer | None:
    """If one integer of an argument is the length of every row."""
    slot, *others = {argument_behind(loop.args[0]) for loop in rows.loops}
    if slot is None or others or not rows.function.grid.linear:
        return None

    def unroll(length: Length) -> Function:
        clean = unroll_short_loops(remove_dead_code(_Fixer(rows.clean, slot, length.items).run()))
        b, grid = Builder(), rows.cubes(THREADS)
        absolute = [b.position(grid, "absolute", axis) for axis in range(3)]
        fast, as_written = (Unit(function, b, absolute) for function in (clean, rows.function))
        b.if_(rows.test(b, absolute), fast.run_here, as_written.run_here)
        reason = f"the kernel is compiled for rows of {length.items}"
        notes.extend(Note(SHORT_ROWS, True, reason, loop.location) for loop in rows.loops)
        return remove_dead_code(dataclasses.replace(rows.function, body=b.region, grid=grid))

    return Offer(Hint(SHORT_ROWS, (slot,)), unroll)


class _Fixer(Rewriter):
    def __init__(self, function: Function, slot: Slot, number: int) -> None:
        super().__init__(function)
        self.slot, self.number = slot, number

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "param" and op.attrs["slot"]._replace(multiple=1) == self.slot:
            return [const(op.result.type, self.number)]
        return self.copy(op)
