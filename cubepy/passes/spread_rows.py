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
from cubepy.ir.facts import WIDE_ACCESS, Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import f64, i64
from cubepy.passes.blocks import work
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.groups import THREADS, Groups
from cubepy.passes.notes import Declined, Note
from cubepy.passes.reductions import accumulators, identity
from cubepy.passes.rows import SHORTEST_ROW, Rows
from cubepy.passes.steps import depending_on
from cubepy.passes.units import Unit
from cubepy.passes.uses import operands_within

NAME = "spread rows"
ITEMS = 16  # that a lane has in registers at once
CUBES = 3072  # if they may be idle: enough to balance, and few enough to start in microseconds
RESIDENT = 4  # cubes on a multiprocessor, so that some load while others compute
_MOST_CUBES = 65535
_LIGHT_WORK = 80
_MOST_LOOPS = 6
_PLANE = 32


def spread_rows(rows: Rows, target: Target, notes: list[Note]) -> Function:
    if not rows.function.grid.linear:
        raise Declined("the launch has more than one axis")
    if len(rows.loops) > _MOST_LOOPS:
        raise Declined(f"the kernel has more than {_MOST_LOOPS} row loops")
    kinds = {loop: accumulators(loop, rows.function.reassociate) for loop in rows.loops}
    _check_nesting(rows, rows.clean.body)
    rows.check_writes()
    spreader = _Spreader(rows, kinds, _first_lane_only(rows), target)
    size = integer(spreader.size)
    share = f"{size} threads share" if size else f"up to {THREADS} threads, by its length, share"
    notes += [Note(NAME, True, f"{share} each row", loop.location) for loop in rows.loops]
    return spreader.run()


def _is_light(loop: Op) -> bool:
    """Whether its trips can make do with few registers."""
    doubles = any(value.type is f64 for op in loop.walk() for value in op.results)
    return work(loop.regions[0]) <= _LIGHT_WORK and len(loop.results) <= 4 and not doubles


def _holds_row_loop(rows: Rows, op: Op) -> bool:
    return any(inner in rows.loops for inner in op.walk())


def _check_nesting(rows: Rows, region: Region) -> None:
    """All of a cube's threads must come to a row loop together."""
    for op in region.ops:
        if op not in rows.loops and _holds_row_loop(rows, op):
            ends_early = op.name == "loop" and op.regions[0].yields[0] is not TRUE
            if ends_early or rows.everywhere(Builder(), op.args[0]) is None:
                raise Declined("units differ here in whether they reach a row loop", op)
            for inner in op.regions:
                _check_nesting(rows, inner)


def _first_lane_only(rows: Rows) -> set[Op]:
    """The accesses outside the row loops that one lane makes for its group.

    What it reads there may start a sum, or be written back, but the other lanes do not have it.
    """
    outside = [op for op in rows.clean.walk() if op not in rows.owner]
    accesses = [op for op in rows.changing_accesses() if op not in rows.owner]
    private = depending_on(outside, [value for op in accesses for value in op.results])
    for op in rows.clean.walk():
        needed = op.args[:1] if op.regions or op.name == "check" else []
        if op.name == "loop":
            needed.append(op.regions[0].yields[0])
        if op in rows.owner and op not in rows.loops:
            needed = operands_within(op)
        if not private.isdisjoint(op.args if op.name == "check" else needed):
            raise Declined("this needs an item that the kernel may also write", op)
    return {*accesses, *(op for op in outside if op.name == "load" and op.result in private)}


class _Spreader:
    def __init__(
        self, rows: Rows, kinds: dict[Op, list[str]], first_lane_only: set[Op], target: Target
    ) -> None:
        self.rows, self.kinds, self.first_lane_only = rows, kinds, first_lane_only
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
        extent = b.launch_param(function.grid, "extent")
        cube, cubes = (b.position(self.grid, kind, 0) for kind in ("cube", "count"))
        rows_shift = b.op("sub", THREADS.bit_length() - 1, self.shift)
        batches = b.op("add", b.op("shr", b.op("sub", extent, 1), rows_shift), 1)

        def batch(trip: Value, _: list[Value]) -> list[Value]:
            first = b.op("shl", b.op("add", cube, b.op("mul", trip, cubes)), rows_shift)
            first = b.op("min", b.op("max", first, 0), extent)  # for range analysis alone
            self._row(b.op("add", first, b.op("shr", self.thread, self.shift)))
            return [TRUE]

        b.loop(_parts(b, b.op("sub", batches, cube), cubes), [], batch, units=True)
        return remove_dead_code(dataclasses.replace(function, body=b.region, grid=self.grid))

    def _row(self, row: Value) -> None:
        b, zero = self.b, const(i64, 0)
        long = b.op("le", SHORTEST_ROW, self.longest)
        active = self.rows.test(b, absolute := [row, zero, zero])
        fits = b.op("le", self.longest, THREADS * ITEMS) if self.keeps else FALSE
        kept, streamed = (_Lane(self, absolute, active, keeps) for keeps in (True, False))
        b.if_(long, lambda: b.if_(fits, kept.run_here, streamed.run_here))
        left = b.op("not", b.op("and", long, active))
        short, as_written = (Unit(f, b, absolute) for f in (self.rows.clean, self.rows.function))
        b.if_(
            b.op("and", left, b.op("eq", self.lane, 0)),
            lambda: b.if_(FALSE if long is TRUE else active, short.run_here, as_written.run_here),
        )


def _parts(b: Builder, total: Value, size: Value) -> Value:
    return b.op("floordiv", b.op("add", b.op("max", total, 0), b.op("sub", size, 1)), size)


class _Lane(Unit):
    """One thread's share of a unit. Every thread of the cube runs it, masked if it has no row."""

    def __init__(
        self, plan: _Spreader, absolute: Sequence[Value], mask: Value, keeps: bool
    ) -> None:
        super().__init__(plan.rows.clean, plan.b, absolute, mask)
        self.plan, self.keeps = plan, keeps

    def visit(self, op: Op) -> Sequence[Value]:
        b, plan = self.b, self.plan
        if op in plan.rows.loops:
            return self._spread(op)
        if op in plan.first_lane_only:
            index, own, *rest = self.args(op)
            return b.copy(op, [index, b.all([own, self.mask, b.op("eq", plan.lane, 0)]), *rest])
        return self.copy(op) if _holds_row_loop(plan.rows, op) else super().visit(op)

    def _spread(self, loop: Op) -> list[Value]:
        b, plan, (count, *initial) = self.b, self.plan, self.args(loop)
        kinds, first = plan.kinds[loop], b.op("eq", plan.lane, 0)
        count = b.op("max", b.cast(count, i64), 0)
        pieces = b.op("floordiv", count, plan.width)
        partial = [
            b.op("select", first, value, identity(kind, value.type))
            for kind, value in zip(kinds, initial, strict=True)
        ]
        at_once = max(ITEMS // plan.width, 1)

        def block(trip: Value, carried: list[Value]) -> list[Value]:
            start = b.op("mul", trip, b.op("mul", plan.size, at_once))
            return [TRUE, *self._pieces(loop, start, at_once, pieces, carried)]

        rounds = b.op("add", b.op("shr", b.op("sub", pieces, 1), plan.shift), 1)
        blocks = const(i64, 1) if self.keeps else _parts(b, rounds, const(i64, at_once))
        whole = b.loop(blocks, partial, block)
        last = b.op("add", b.op("mul", pieces, plan.width), plan.lane)
        partial = b.if_(
            b.op("ne", b.op("mod", count, plan.width), 0),
            lambda: self._trips(loop, [(b.op("lt", last, count), [last])], whole),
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
        return self._trips(loop, runs, carried)

    def _trips(
        self, loop: Op, runs: Sequence[tuple[Value, list[Value]]], carried: list[Value]
    ) -> list[Value]:
        """Runs the body for runs of trips, each where its mask is true. The loads go first."""
        b, (body,) = self.b, loop.regions
        early, late = _loads_first(body)
        copies = []
        for inside, trips in runs:
            copies.append([self.fork(b.op("and", self.mask, inside)) for _ in trips])
            for copy, trip in zip(copies[-1], trips, strict=True):
                copy.values[body.params[0]] = b.cast(trip, body.params[0].type)
                copy.ops(early)
        for (inside, _), run in zip(runs, copies, strict=True):
            before = carried
            for copy in run:
                copy.values.update(zip(body.params[1:], carried, strict=True))
                copy.ops(late)
                carried = [copy.get(value) for value in body.yields[1:]]
            carried = [b.op("select", inside, *pair) for pair in zip(carried, before, strict=True)]
        return carried


def _loads_first(body: Region) -> tuple[list[Op], list[Op]]:
    """The loads that can start before any trip's work, with their indexes; and the rest."""
    early: list[Op] = []
    late: list[Op] = []
    waiting, written = set(body.params[1:]), False
    for op in body.ops:
        loads = op.name == "load" and (op.buffer.invariant or not written)
        indexes = is_pure(op) and not op.result.type.is_float
        if (loads or indexes) and waiting.isdisjoint(op.args):
            early.append(op)
        else:
            late.append(op)
            waiting.update(op.results)
            written |= not is_pure(op)
    return early, late
