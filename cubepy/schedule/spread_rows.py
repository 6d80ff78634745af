"""Spreads each unit's row over a group of threads, where the order of the trips cannot matter.

    acc = 0                                 acc = 0
    for j in range(n):              ->      for j in range(lane, n, size): acc += x[row, j]
        acc += x[row, j]                    acc = the group's values of acc, joined
    out[row] = acc                          if lane == 0: out[row] = acc

The group grows with the row, from one thread to a whole cube, and its size is chosen at run time
where the row's length is. Each lane takes wide pieces. Several loops over a row that fits in the
group's registers are unrolled, so that they share their loads and what they compute from them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import SHORTEST_ROW, THREADS, WIDE_ACCESS, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from cubepy.ir.notes import Declined, Note
from cubepy.ir.target import Target
from cubepy.ir.types import f64, i64
from cubepy.mapping.groups import Groups
from cubepy.schedule.blocks import work
from cubepy.schedule.row_lanes import Lane, Sharing, run_trips
from cubepy.schedule.rows import Rows
from cubepy.schedule.units import Unit
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import all_units, unflattened

NAME = "spread rows"
ITEMS = 16  # that a lane has in registers at once
CUBES = 3072  # if they may be idle: enough to balance, and few enough to start in microseconds
RESIDENT = 4  # cubes on a multiprocessor, so that some load while others compute
_MOST_CUBES = 65535
_LIGHT_WORK = 80
_MOST_LOOPS = 6
_PLANE = 32


def spread_rows(rows: Rows, target: Target, notes: list[Note]) -> Function:
    rows.check_own_rows()
    if len(rows.loops) > _MOST_LOOPS:
        raise Declined(f"the kernel has more than {_MOST_LOOPS} row loops")
    spreader = _Spreader(Sharing(rows), target)
    size = integer(spreader.size)
    share = f"{size} threads share" if size else f"up to {THREADS} threads, by its length, share"
    notes += [Note(NAME, True, f"{share} each row", loop.location) for loop in rows.loops]
    return spreader.run()


def _is_light(loop: Op) -> bool:
    """Whether its trips can make do with few registers."""
    doubles = any(value.type is f64 for op in loop.walk() for value in op.results)
    return work(loop.regions[0]) <= _LIGHT_WORK and len(loop.results) <= 4 and not doubles


class _Spreader:
    def __init__(self, sharing: Sharing, target: Target) -> None:
        self.sharing = sharing
        self.rows = rows = sharing.rows
        self.b = b = Builder()
        self.keeps = len(rows.loops) > 1
        self.width = self._width()
        counts = [rows.everywhere(b, loop.args[0]) for loop in rows.loops]
        self.counts = [b.cast(count, i64) for count in counts if count]
        self.longest = functools.reduce(functools.partial(b.op, "max"), self.counts)
        self.shift = self._shift()
        self.size = b.op("shl", const(i64, 1), self.shift)
        size = integer(self.size)
        self.grid = Grid(
            (THREADS, 1, 1),
            1,
            rows.function.grid.small,
            covers=(THREADS // (size or THREADS), 1, 1),
            cube_limit=_MOST_CUBES if size else CUBES,
            flat=not rows.function.grid.linear,
            resident=RESIDENT if all(map(_is_light, rows.loops)) else 0,
        )
        self.thread = b.position(self.grid, "unit", 0)
        self.lane = b.op("and", self.thread, b.op("sub", self.size, 1))
        self.groups = Groups(b, target, self.thread, self.size)

    def _width(self) -> int:
        rows = self.rows
        walks = [(loop, op) for loop, steps in rows.loops.items() for op in rows.walks(loop, steps)]
        width = WIDE_ACCESS // max(op.moved[0].type.itemsize for _, op in walks)
        while width > 1 and 2 * sum(rows.is_aligned(*walk, width) for walk in walks) <= len(walks):
            width //= 2
        return width

    def _shift(self) -> Value:
        """The logarithm of the group's size."""
        b = self.b
        chosen: Value = const(i64, 0)
        for n in range(THREADS.bit_length() - 1):
            each = ITEMS if self.keeps or 1 << n != _PLANE else 2 * ITEMS  # to save a barrier
            chosen = b.op("select", b.op("lt", each << n, self.longest), const(i64, n + 1), chosen)
        for count in self.counts:  # what is left after the last whole piece gets a lane an item
            ragged = b.op("ne", b.op("mod", count, self.width), 0)
            least = b.op("select", ragged, const(i64, self.width.bit_length() - 1), 0)
            chosen = b.op("max", chosen, least)
        return chosen

    def run(self) -> Function:
        b, function = self.b, self.rows.function
        extent = all_units(b, function.grid)
        cube, cubes = (b.position(self.grid, kind, 0) for kind in ("cube", "count"))
        rows_shift = b.op("sub", THREADS.bit_length() - 1, self.shift)
        batches = b.op("add", b.op("shr", b.op("sub", extent, 1), rows_shift), 1)

        def batch(trip: Value, _: list[Value]) -> list[Value]:
            first = b.op("shl", b.op("add", cube, b.op("mul", trip, cubes)), rows_shift)
            first = b.op("min", b.op("max", first, 0), extent)  # for range analysis alone
            self._row(b.op("add", first, b.op("shr", self.thread, self.shift)))
            return [TRUE]

        left = b.op("max", b.op("sub", batches, cube), 0)
        b.loop(b.ceil_div(left, cubes), [], batch, units=True)
        return remove_dead_code(dataclasses.replace(function, body=b.region, grid=self.grid))

    def _row(self, row: Value) -> None:
        b = self.b
        long = b.op("le", SHORTEST_ROW, self.longest)
        active = self.rows.test(b, absolute := unflattened(b, self.rows.function.grid, row))
        fits = b.op("le", self.longest, THREADS * ITEMS) if self.keeps else FALSE
        kept, streamed = (_RowLane(self, absolute, active, keeps) for keeps in (True, False))
        b.if_(long, lambda: b.if_(fits, kept.run_here, streamed.run_here))
        left = b.op("not", b.op("and", long, active))
        short, as_written = (Unit(f, b, absolute) for f in (self.rows.clean, self.rows.function))
        b.if_(
            b.op("and", left, b.op("eq", self.lane, 0)),
            lambda: b.if_(FALSE if long is TRUE else active, short.run_here, as_written.run_here),
        )


class _RowLane(Lane):
    def __init__(
        self, plan: _Spreader, absolute: Sequence[Value], mask: Value, keeps: bool
    ) -> None:
        super().__init__(plan.sharing, plan.b, absolute, mask, plan.lane)
        self.plan, self.keeps = plan, keeps

    def spread(self, loop: Op) -> list[Value]:
        b, plan, kinds = self.b, self.plan, self.sharing.kinds[loop]
        count = b.op("max", b.cast(self.get(loop.args[0]), i64), 0)
        pieces = b.op("floordiv", count, plan.width)
        partial = self.starts(loop)
        at_once = max(ITEMS // plan.width, 1)

        def block(trip: Value, carried: list[Value]) -> list[Value]:
            start = b.op("mul", trip, b.op("mul", plan.size, at_once))
            return [TRUE, *self._pieces(loop, start, at_once, pieces, carried)]

        rounds = b.op("add", b.op("shr", b.op("sub", pieces, 1), plan.shift), 1)
        blocks = const(i64, 1) if self.keeps else b.ceil_div(b.op("max", rounds, 0), at_once)
        whole = b.loop(blocks, partial, block)
        last = b.op("add", b.op("mul", pieces, plan.width), plan.lane)
        partial = b.if_(
            b.op("ne", b.op("mod", count, plan.width), 0),
            lambda: run_trips(self, loop, [(b.op("lt", last, count), [last])], whole),
            lambda: whole,
        )
        return [plan.groups.join(*pair) for pair in zip(kinds, partial, strict=True)]

    def _pieces(
        self, loop: Op, start: Value, number: int, pieces: Value, carried: list[Value]
    ) -> list[Value]:
        b, plan, runs = self.b, self.plan, []
        for n in range(number):
            piece = b.op("add", b.op("add", start, plan.lane), b.op("mul", plan.size, n))
            first = b.op("mul", piece, plan.width)
            trips = [b.op("add", first, offset) for offset in range(plan.width)]
            runs.append((b.op("lt", piece, pieces), trips))
        return run_trips(self, loop, runs, carried)
