"""Keeps memory busy where a few units each walk down a long column, side by side.

    for i in range(n):                  for i in range(lane, n, lanes), many trips at a time:
        acc += x[i, column]     ->          acc += x[i, column]
                                        acc = the lanes' values of acc, joined

Where the order of the trips matters there is one lane, which only loads far ahead. Many units need
neither, and only the host knows how many there are, so `launch.variants` asks for these kernels.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid, Hint, Slot
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const
from cubepy.ir.types import DType, i64
from cubepy.passes.blocks import work
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.groups import THREADS, joined_as, share_memory
from cubepy.passes.notes import FETCH_COLUMNS, SPREAD_COLUMNS, Declined, Note
from cubepy.passes.row_lanes import Lane, Sharing, run_trips
from cubepy.passes.rows import SHORTEST_ROW, Rows, check_waits_for_memory
from cubepy.passes.steps import Steps
from cubepy.passes.units import Unit, global_accesses

_PLANE = 32  # a lone lane's cube, so that few units reach many multiprocessors
_LOADS_OF_A_LANE, _LOADS_ALONE = 16, 64  # on their way at once
_MOST_UNROLLED = 1000  # operations


class Columns(Rows):
    """Finds the loops in which units move on together, each next to its neighbour."""

    LINE = "column"

    def walks(self, loop: Op, steps: Steps) -> list[Op]:
        return [
            op
            for op in global_accesses([loop])
            if op.name == "load" and op.buffer.invariant and steps.of(op) != 0
            if 0 < abs(self.across.of(op) or 0) < SHORTEST_ROW or self.side_by_side(op)
        ]

    def check_accesses(self, loop: Op) -> None:
        check_waits_for_memory(loop)


def column_hint(units: Function, notes: list[Note]) -> Hint | None:
    """Takes what `independent_units` gives. The hint's greatest number is near the trips'."""
    try:
        columns = Columns(units) if units.grid.linear else None
    except Declined:
        return None  # the row rewrites have given the reason
    if columns is None or not (sizes := [n for x in columns.loops for n in _sizes(x.args[0])]):
        return None
    try:
        Sharing(columns)
    except Declined as declined:
        notes.append(declined.note(SPREAD_COLUMNS))
        return Hint(FETCH_COLUMNS, tuple(dict.fromkeys(sizes)))
    return Hint(SPREAD_COLUMNS, tuple(dict.fromkeys(sizes)))


def _sizes(count: Value) -> list[Slot | int]:
    """The count if it is constant, else the arguments' integers that it is made of."""
    if (constant := integer(count)) is not None:
        return [constant]
    values, found = [count], []
    for value in values:
        if op := value.op:
            values += [arg for arg in op.args if arg not in values]
            if op.name == "param" and op.attrs["slot"].is_integer_of_argument:
                found.append(op.attrs["slot"])
    return found


def walk_columns(units: Function, lanes: int, notes: list[Note]) -> Function:
    """For a kernel that has a hint, and a launch of few units."""
    columns, b = Columns(units), Builder()
    threads = THREADS if lanes > 1 else _PLANE
    across = threads // lanes
    grid = Grid((threads, 1, 1), 1, covers=(across, 1, 1))
    thread, cube = (b.position(grid, kind, 0) for kind in ("unit", "cube"))
    column = b.op("add", b.op("mul", cube, across), b.op("mod", thread, across))
    absolute, lane = [column, const(i64, 0), const(i64, 0)], b.op("floordiv", thread, across)
    active = columns.test(b, absolute)
    if lanes > 1:
        _ColumnLane(Sharing(columns), b, absolute, active, thread, lanes).run_here()
        name, reason = SPREAD_COLUMNS, f"{lanes} threads share each column"
    else:
        b.if_(active, _Fetcher(columns, b, absolute).run_here)
        name, reason = FETCH_COLUMNS, "each unit loads many trips ahead, and keeps their order"
    left = b.op("and", b.op("not", active), b.op("eq", lane, 0))
    b.if_(left, Unit(units, b, absolute).run_here)
    notes += [Note(name, True, reason, loop.location) for loop in columns.loops]
    return remove_dead_code(dataclasses.replace(units, body=b.region, grid=grid))


def _walk(
    unit: Unit, loop: Op, lane: Value, lanes: int, loads: int, carried: list[Value]
) -> list[Value]:
    """One lane's trips, in blocks that need no masks, and then those that are left."""
    b, (body,) = unit.b, loop.regions
    fetched = sum(op.name == "load" for op in body.ops) or 1
    most = max(min(loads // fetched, _MOST_UNROLLED // work(body)), 4)
    at_once = 1 << most.bit_length() - 1
    count = b.op("max", b.cast(unit.get(loop.args[0]), i64), 0)
    own = b.op(
        "add",
        b.op("floordiv", count, lanes),
        b.cast(b.op("lt", lane, b.op("mod", count, lanes)), i64),
    )

    def block(start: Value, size: int, number: Value, values: list[Value]) -> list[Value]:
        first = b.op("add", b.op("mul", b.op("add", start, b.op("mul", number, size)), lanes), lane)
        trips = [b.op("add", first, n * lanes) for n in range(size)]
        return [TRUE, *run_trips(unit, loop, [(TRUE, trips)], values, in_order=lanes == 1)]

    blocks, rest = b.op("floordiv", own, at_once), b.op("mod", own, at_once)
    carried = b.loop(blocks, carried, functools.partial(block, const(i64, 0), at_once))
    return b.loop(rest, carried, functools.partial(block, b.op("sub", own, rest), 1))


class _Fetcher(Unit):
    def __init__(self, columns: Columns, b: Builder, absolute: Sequence[Value]) -> None:
        super().__init__(columns.clean, b, absolute)
        self.loops = columns.loops

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return super().visit(op)
        return _walk(self, op, const(i64, 0), 1, _LOADS_ALONE, self.args(op)[1:])


class _ColumnLane(Lane):
    """Neighbouring threads have neighbouring columns, so a unit's lanes lie `across` apart."""

    def __init__(
        self,
        sharing: Sharing,
        b: Builder,
        absolute: Sequence[Value],
        mask: Value,
        thread: Value,
        lanes: int,
    ) -> None:
        self.thread, self.lanes, self.across = thread, lanes, THREADS // lanes
        super().__init__(sharing, b, absolute, mask, b.op("floordiv", thread, self.across))
        self.memory: dict[DType, Buffer] = {}

    def spread(self, loop: Op) -> list[Value]:
        starts = self.starts(loop)
        walk = functools.partial(_walk, self.fork(TRUE), loop, self.lane, self.lanes)
        partial = self.b.if_(self.mask, lambda: walk(_LOADS_OF_A_LANE, starts), lambda: starts)
        return [self._join(*pair) for pair in zip(self.sharing.kinds[loop], partial, strict=True)]

    def _join(self, kind: str, value: Value) -> Value:
        """Halves the lanes again and again. All of them get the first one's result."""
        b, dtype = self.b, value.type
        wide = joined_as(dtype)
        fresh = Buffer("partials", "shared", wide, THREADS, alignment=wide.itemsize, written=True)
        memory, value = self.memory.setdefault(wide, fresh), b.cast(value, wide)
        share_memory(b)  # the last join may still be reading
        b.store(memory, self.thread, value)
        for half in reversed(range(self.lanes.bit_length() - 1)):
            share_memory(b)
            takes, apart = b.op("lt", self.lane, 1 << half), self.across << half
            other = b.load(memory, wide, b.op("add", self.thread, apart), takes)
            b.store(memory, self.thread, value := b.op(kind, value, other), takes)
        share_memory(b)
        return b.cast(b.load(memory, wide, b.op("mod", self.thread, self.across)), dtype)
