"""Finds column loops: those in which a few units each walk a long column, side by side.

Many units keep memory busy as they are, and only the host knows how many there are. So the rewrites
of these loops are offered, and `launch.variants` asks for them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from cubepy.analysis.steps import Steps
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SHORTEST_ROW, THREADS, Grid, Hint, Lanes, Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.notes import Declined
from cubepy.ir.types import i64
from cubepy.schedule.rows import CountedLoops, Rows, argument_behind, check_waits_for_memory
from cubepy.schedule.units import Unit, global_accesses
from cubepy.transforms.dead_code import remove_dead_code


class Columns(Rows):
    """The loops in which units move on together, each next to its neighbour."""

    LINE = "column"

    def __init__(self, counted: CountedLoops) -> None:
        super().__init__(counted)
        self._pitches = {
            op: pitch
            for loop, steps in self.loops.items()
            for op in global_accesses([loop])
            if op.name == "store" and (pitch := steps.pitch(op))
            if self.everywhere(Builder(), pitch)
        }

    def walks(self, loop: Op, steps: Steps) -> list[Op]:
        return [
            op
            for op in global_accesses([loop])
            if op.is_steady_load and steps.of(op) != 0
            if 0 < abs(self.across.of(op) or 0) < SHORTEST_ROW or self.side_by_side(op)
        ]

    def check_accesses(self, loop: Op) -> None:
        check_waits_for_memory(loop)

    def moves_on(self, loop: Op, access: Op) -> bool:
        return access in self._pitches or super().moves_on(loop, access)

    def test(self, b: Builder, absolute: Sequence[Value]) -> Value:
        pitches = filter(None, (self.everywhere(b, pitch) for pitch in self._pitches.values()))
        return b.all([super().test(b, absolute), *(b.op("ne", pitch, 0) for pitch in pitches)])

    def hint(self, rewrite: str) -> Hint:
        """Its numbers are pairs, and the greatest of their quotients is near the trips."""
        sizes = dict.fromkeys(size for loop in self.loops for size in _sizes(loop.args[0]))
        if not sizes:
            raise Declined("no argument says how long the columns are", next(iter(self.loops)))
        return Hint(rewrite, tuple(number for size in sizes for number in size))


def _sizes(count: Value) -> list[tuple[Slot | int, Slot | int]]:
    """The arguments' integers that the count is made of, each with what it is divided by."""
    if (constant := integer(count)) is not None:
        return [(constant, 1)]
    pending: list[tuple[Value, Slot | int]] = [(count, 1)]
    found: list[tuple[Slot | int, Slot | int]] = []
    for value, divisor in pending:
        if (op := value.op) is None:
            continue
        if slot := argument_behind(value):
            found.append((slot, divisor))
        elif by := _divisor(op):
            pending.append((op.args[0], by))
        else:
            args = op.args[op.name == "select" :]
            pending += [(arg, divisor) for arg in args if (arg, divisor) not in pending]
    return found


def _divisor(op: Op) -> Slot | int | None:
    if op.name == "shr":
        return 1 << (integer(op.args[1]) or 0) % op.result.type.bits
    return integer(op.args[1]) or argument_behind(op.args[1]) if op.name == "floordiv" else None


class ColumnCube:
    """Neighbouring threads have neighbouring columns, so a unit's lanes lie `across` apart."""

    def __init__(self, columns: Columns, lanes: Lanes) -> None:
        self.columns, self.lanes, self.across = columns, lanes.number, lanes.across
        self.b = b = Builder()
        self.threads = self.lanes * self.across
        # Left to itself, the driver saves registers by having fewer loads on their way.
        resident = 1 if self.threads > 2 * THREADS else 2
        self.grid = Grid((self.threads, 1, 1), 1, covers=(self.across, 1, 1), resident=resident)
        self.thread, cube = (b.position(self.grid, kind, 0) for kind in ("unit", "cube"))
        self.lane, self.place = (b.op(x, self.thread, self.across) for x in ("floordiv", "mod"))
        column = b.op("add", b.op("mul", cube, self.across), self.place)
        self.absolute = [column, const(i64, 0), const(i64, 0)]
        self.active = columns.test(b, self.absolute)

    def run(self, active_units: Callable[[], None], shared_bytes: int) -> Function:
        """Units that are not active run as written, in their first lane."""
        b, units = self.b, self.columns.function
        active_units()
        left = b.op("and", b.op("not", self.active), b.op("eq", self.lane, 0))
        b.if_(left, Unit(units, b, self.absolute).run_here)
        function = remove_dead_code(dataclasses.replace(units, body=b.region, grid=self.grid))
        if function.bytes_in("shared") > shared_bytes:
            raise Declined(
                "it needs more shared memory than there is", next(iter(self.columns.loops))
            )
        return function
