"""Predicts how long a schedule takes on a CPU, from the access table. No code is built.

It counts the cycles of one round: arithmetic, loads and stores, cache lines, the latency of what
loops carry, and lanes that wait for one another.
"""

from __future__ import annotations

import math

from cubepy.analysis.dependence import LOADED
from cubepy.ir.folding import integer
from cubepy.ir.schedules import ALWAYS_EXACT, Schedule
from cubepy.schedule.costs.model import Estimate
from cubepy.schedule.costs.table import Loop, Table, Work
from cubepy.schedule.cpu.emit import BORDER, peels_ends, unrolled_by
from cubepy.schedule.cpu.facts import Facts
from cubepy.schedule.cpu.machine import CLOCK
from cubepy.schedule.cpu.moves import Moves
from cubepy.schedule.cpu.runs import NEAR
from cubepy.schedule.rewrites.cubes import reach
from cubepy.support.arithmetic import ceil_div

_ADDRESS, _TEST, _DIVISION = 1.0, 2, 20  # cycles
_CLUSTERED = 4  # trips of an unrolled loop whose vector loads LLVM makes together
_POINTERS = 9  # that registers can hold
_IN_BLOCKS = 1.2  # times the average lane's trips, where scalar code takes over from the last lanes
_OVERLAPPED_TRIPS = 12  # the CPU starts the next round while a loop this short still runs
_CODE = 2500  # cycles' worth of code, which takes a second to compile and must halve the time


def estimate(
    facts: Facts, schedule: Schedule, as_written: bool = False, threads: int = 0
) -> Estimate:
    """`as_written` is for planes along X, in which `speculate` does away with the borders."""
    options, covered = facts.options, reach(schedule)
    table, nest, costs = options.masked, options.nest, facts.machine.costs
    blocks = [ceil_div(n, axis.covers) for n, axis in zip(table.active, schedule.axes, strict=True)]
    cubes = [ceil_div(n, size) for n, size in zip(table.active, covered, strict=True)]
    inside = float(schedule.interior)
    for n, axis in enumerate(schedule.axes):
        if n == schedule.rounds_axis and peels_ends(nest, schedule):
            inside *= max(1 - (2 * ceil_div(BORDER, axis.covers) + 0.5) / blocks[n], 0)
        elif options.borders >> n & 1:
            inside *= max(1 - 2 / cubes[n], 0)
        elif not options.fits(n, axis.covers) and not _ends_with(table.active[n], axis.covers):
            inside *= 1 - 1 / blocks[n]
    at_edges, inside = 1 - inside, inside if schedule.masked else 1.0
    parts = [(_Round(facts, options.interior, schedule, False, as_written), inside)]
    parts = parts * schedule.interior
    if schedule.masked:
        parts.append((_Round(facts, table, schedule, True, as_written), 1 - inside))
    all_blocks, all_cubes = math.prod(blocks), math.prod(cubes)
    start: float = costs.cube * (not as_written) + _DIVISION * max(len(nest.domain.axes) - 3, 0)
    start += sum(part.packing * share for part, share in parts)
    cycles = all_blocks * sum(part.cycles * share for part, share in parts) + all_cubes * start
    if as_written:  # each plane has a test, and those at the edges run with all their checks
        addresses = sum(len(x.offsets) for x in options.interior.body.accesses) * (len(blocks) > 1)
        cycles = (cycles + all_cubes * (_TEST + addresses * _ADDRESS)) * (1 + 2 * at_edges)
        cycles *= costs.as_written
    idle = math.prod(table.extents) - math.prod(table.active)  # units that fail the first guards
    cycles += idle * (_TEST / schedule.threads if as_written else 1)
    threads = threads or facts.machine.threads
    # Threads help one another, but the last cube to start still has to finish.
    cycles = max(
        cycles / threads + cycles / all_cubes * (threads > 1) * costs.tail, cycles / all_cubes
    )
    code = sum(part.code for part, _ in parts) / _CODE
    cycles *= 1 + code / 4 + code**2 + math.log2(schedule.unroll) / 100
    main = max(parts, key=lambda pair: pair[1])[0]
    return Estimate(cycles / CLOCK, max(main.spent, key=main.spent.__getitem__))


def _ends_with(units: int, covered: int) -> bool:
    """Whether cubes are likely to end where an axis does. Small sizes are known exactly."""
    return units <= ALWAYS_EXACT and units % covered == 0


class _Round(Moves):
    def __init__(
        self, facts: Facts, table: Table, schedule: Schedule, masked: bool, as_written: bool
    ) -> None:
        super().__init__(facts, table, schedule, masked, as_written)
        self.spent = dict.fromkeys(["arithmetic", "memory", "latency"], 0.0)
        self.cycles = self._work(table.body, (), 1) + self.costs.round
        self.cycles += 3 * self.costs.vector * self.vectors * bool(self.overhang & self.across)

    def _unroll(self, loop: Loop) -> int:
        return unrolled_by(loop.op, self.schedule) if loop.is_unrolled else 1

    def _work(self, work: Work, loops: tuple[Loop, ...], times: float) -> float:
        """For one trip of the innermost of the loops, which makes so many in a round."""
        in_lanes = bool(loops) and loops[-1].number in self.spread
        unroll = self._unroll(loops[-1]) if loops else 1
        arithmetic = size = 0.0
        for axes, count in work.instructions.items():
            cost = (
                self.costs.vector * self.vectors
                if in_lanes or axes & self.across
                else self.costs.scalar
            )
            arithmetic += count * self.copies(axes) * cost
            size += count * self.copies(axes) * cost / self.costs.vector
        moves = lines = 0.0
        for access in work.accesses:
            own, fetched = self.access(access, loops, in_lanes, unroll)
            if loops and self.facts.fused.get(loops[-1].op, 0) & ~sum(access.strides):
                own, fetched = own / self.schedule.fused, fetched / self.schedule.fused
            moves, lines, size = moves + own, lines + fetched, size + 2 * own
        is_fused = any(x.bit in self.facts.fused.values() for x in loops)
        self.code += size * unroll * (self.schedule.fused if is_fused else 1)
        self.spent["arithmetic"] += arithmetic * times
        self.spent["memory"] += (moves + lines) * times
        inner = sum(self._loop(x, loops, times) * x.share for x in work.loops)
        lesser, greater = sorted([arithmetic, moves + lines])
        return greater + lesser * self.costs.overlap + inner

    def _loop(self, loop: Loop, outer: tuple[Loop, ...], times: float) -> float:
        costs, trips, fixed = self.costs, loop.trips, self.costs.loop
        if plan := self.spread.get(loop.number):
            trips = trips / plan.threads + (loop.multiple % plan.threads != 0)
            fixed += costs.join * len(loop.op.results) * self.schedule.units * (not outer)
        unroll = self._unroll(loop)
        fused = self.schedule.fused if loop.op in self.facts.fused else 1
        body = self._work(loop.body, (*outer, loop), times * trips)
        body += self._overhead(loop, unroll) / fused
        deciders, facts = self.table.dependence.of_op(loop.op), self.facts.loops[loop]
        fixed += costs.misprediction * bool(deciders & LOADED)
        if loop.op in self.uneven:
            trips, fixed = trips * _IN_BLOCKS + unroll / 4, fixed + 2 * costs.misprediction
        else:
            fixed += self._last_trips(loop, unroll, trips, body)
            if deciders & self.across and not (self.as_written and facts.divergence == 1):
                trips *= 1 + (facts.divergence - 1) * min(self.lanes / 16, 1.5) ** 0.5
                body += (2 + len(loop.op.results)) * costs.vector * self.vectors
        body += facts.divisions * 12 * self.vectors * bool(self.across)
        if self.lanes == 1 and facts.is_vectorised and trips >= 8 and self.schedule.units == 1:
            body /= min(self.facts.machine.vector / 8, trips / 8)
        body += self._spills(loop, bool(plan), fused) / fused
        waits = self._latency(loop, trips) / fused
        self.spent["latency"] += max(waits - body, 0) * trips * times
        return fixed + trips * max(body, waits)

    def _overhead(self, loop: Loop, unroll: int) -> float:
        """The cycles of one trip's counter and addresses, and of pointers that spill."""
        costs = self.costs
        own = sum(self.copies(x.axes) for x in loop.body.accesses if not self.is_widened(x))
        spilled = max(own - _POINTERS, 0) * costs.spilled_pointer
        each = sum(self.copies(x.axes) for x in loop.body.accesses) * costs.address
        return (costs.trip + each) / (unroll if self.jammed else 1) + spilled

    def _last_trips(self, loop: Loop, unroll: int, trips: float, body: float) -> float:
        """Those that an unrolled loop runs one by one, with gathers in place of blocks of rows."""
        if not (self.across and loop.multiple % unroll) or loop.most == unroll:
            return 0
        far = [x for x in loop.body.accesses if abs(x.strides.get(self.across, 0)) > NEAR]
        rows = sum(x.buffer.space == "global" and not self.is_packed(x) for x in far)
        left = loop.most % unroll if integer(loop.op.args[0]) and loop.most else unroll / 2
        return min(left, trips) * (
            body * self.costs.last_trip + rows * self.costs.gather * self.lanes
        )

    def _latency(self, loop: Loop, trips: float) -> float:
        """Of one trip's carried values."""
        has_floats = any(value.type.is_float for value in loop.op.results)
        waits = loop.recurrence * (self.costs.latency if has_floats else 1) * loop.is_unrolled
        return waits * min(trips / _OVERLAPPED_TRIPS, 1)

    def _spills(self, loop: Loop, in_lanes: bool, fused: int) -> float:
        """Where jammed units carry more than the registers hold."""
        if not loop.is_unrolled:
            return 0
        axes, held = self.table.dependence.axes, 2.0
        for value in (*loop.op.results, *(x.op.moved[0] for x in loop.body.accesses[:2])):
            wide = in_lanes or axes(value) & self.across
            copies = self.copies(axes(value)) * fused if value in loop.op.results else 0.5
            held += copies * (max(self.vectors * value.type.itemsize / 4, 1) if wide else 1)
        if self.jammed and self._unroll(loop) >= _CLUSTERED:
            walks = (x for x in loop.body.accesses if loop.bit in x.strides and not x.halo[0])
            rows = sum(x.strides.get(self.across) == 1 and not self.is_packed(x) for x in walks)
            held += rows * (_CLUSTERED - 1) * self.vectors
        registers, operands = self.facts.machine.registers, 0.0
        if fused > 1:  # what each trip brings to the loop is only loaded again
            brought = loop.live.total() - len(loop.op.results)
            operands = brought * fused * self.vectors * self.schedule.units
        reloads = min(max(held + operands - registers, 0), operands)
        updates = max(loop.recurrence, 1) if self.jammed else 1
        return max(held - registers, 0) * self.costs.spill * updates + reloads * self.costs.load
