"""Counts what one version of a nest's code uses under a schedule: instructions, traffic, registers.

It walks the access table, and builds no code. `model` turns the counts into a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from cubepy.analysis.dependence import AXES, MUTABLE, ends_early
from cubepy.ir.facts import SECTOR, WIDE_ACCESS
from cubepy.ir.schedules import Factors, Schedule
from cubepy.schedule.costs.options import Options
from cubepy.schedule.costs.table import Access, Loop, Table, Work
from cubepy.schedule.costs.traffic import (
    PLANE,
    Plane,
    Requests,
    reached,
    requests,
)
from cubepy.support.arithmetic import ceil_div

# Costs in instructions.
_PROLOGUE, TRIP, BARRIER, _SHUFFLE = 40, 3, 8, 3
_TICKET = 14  # for a unit's vote and rank
_MASK = 0.8  # to mask an access
_EDGE = 6  # for each of a thread's units, in the version with masks
EXIT = 3  # for a trip that may be the last

# Costs in cycles.
_MEMORY_LATENCY, _L2_LATENCY, L1_LATENCY, BARRIER_LATENCY = 620, 380, 25, 65
_COUNTING_LATENCY = 4000  # for a cube's prefix sum, its atomic, and the stores that wait for it
_DEPENDENT = 4.5  # between an instruction and one that needs its result
ALONE = 1.6  # between any two instructions of one plane
_LINE = 0.8  # of the L1 cache, for each line that a plane touches
_WORD = 1.1  # and for each word that a thread gets, if that is more
_SHARED_ATOMIC = 3
_ATOMIC_LOOP = 60  # operations, for an atomic that the device has no instruction for
_ATOMIC = 0.034  # of the whole device, for each sector
_CONTENDED = 3.5  # between two atomics on one item

# Fractions and factors.
_REFETCHED = 0.06  # of the sectors that a cube asks for again, those that L1 has lost
_KEPT_IN_L1 = 0.15  # of a small tensor, what a cube loads: earlier cubes left the rest in L1
_GATHERED = 0.4  # of the lines that a gather could touch, those that it does
_UNEVEN = 0.3  # added to ragged rows' length, each time that a plane has twice as many
_SECOND_PASS = 0.55  # of the L2 cache, that can hold rows until a later loop
_READ_AGAIN = 0.15  # of its time from memory, what a second pass takes from the L2 cache

_MOST_IN_FLIGHT = 44  # words that a thread loads at once
_SMALL_TENSOR = 128 << 10  # bytes


class _Stream(NamedTuple):
    """The bytes that an access moves."""

    access: Access
    of_launch: float
    of_cube: float
    contiguous: float  # in one step of a cube


class Moved(NamedTuple):
    """Between the device's memory and its L2 cache, in a launch."""

    bytes: float
    loaded_segments: float
    stored_segments: float


class Usage:
    """The counts for one version of the code. They are for one thread, except where noted."""

    # The counts that the model averages over the cubes, where those run different versions.
    AVERAGED = (
        *("instructions", "addresses", "crowded", "l1", "l1_shared", "l1_gathered", "atomics"),
        *("loaded", "loaded_again", "stored", "stored_again", "stored_lines", "latency"),
    )

    def __init__(
        self,
        options: Options,
        table: Table,
        schedule: Schedule,
        masked: bool,
        as_written: bool = False,
    ) -> None:
        self.options, self.table, self.schedule = options, table, schedule
        self.masked, self.as_written = masked, as_written
        self.spread = {plan.loop: plan for plan in schedule.spread}
        self.factors: dict[int, Factors] = {}
        self.covered: dict[int, float] = {}  # by a cube
        self.launched: dict[int, float] = {}
        self.all_trips: dict[int, float] = {}  # of the loops around here, in all parts
        self.copies = [1]  # for each set of axes, how many of a thread's units differ along it
        edges, cubes = 0, 1.0
        for n, axis in enumerate(schedule.axes):
            units, covers, active = axis.units, axis.covers, table.active[n]
            self.factors[1 << n], self.launched[1 << n] = axis, active
            self.covered[1 << n] = min(covers, active)
            self.copies += self.copies if units == 1 else [x * units for x in self.copies]
            edges, cubes = edges + units, cubes * (active / covers)
        self.cubes = max(schedule.parts * cubes, 1)
        self.planes = ceil_div(schedule.threads, PLANE)

        self.instructions: float = _PROLOGUE + _EDGE * masked * edges
        self.addresses = 0.0  # in global memory
        self.crowded = 0.0  # issue slots that go unused while few of a cube's planes have work
        self.l1 = self.l1_shared = 0.0  # a plane's cycles, for global and for shared memory
        self.l1_gathered = 0.0  # and for addresses that data choose
        self.loaded = self.stored = 0.0  # a cube's sectors, through L2
        self.loaded_again = self.stored_again = 0.0
        self.stored_lines = 0.0  # a cube's
        self.atomics = 0.0  # cycles of the whole device, for a cube
        self.longest_row = 0.0  # the latency of a ragged loop of the usual length, alone
        self.registers, self.shared, self.operations = 0.0, 0, 0
        self.copied = 0  # operations that unrolling and jamming make, without their addresses
        self.has_barriers = bool(schedule.table or schedule.staging.panels)
        self.streams: list[_Stream] = []

        whole = [plan.trips.units for plan in schedule.spread if plan.whole]
        kept = max(whole) * schedule.units if len(whole) > 1 else 0
        self.latency = self._work(table.body, schedule.rounds, 1, kept) * schedule.rounds
        if items := schedule.table * options.tables:
            self.shared += items * 4
            self.instructions += 10 * items / schedule.threads
            self.atomics += items / 2 * _ATOMIC
            self.latency += 2 * BARRIER_LATENCY

    def _copies(self, axes: int) -> int:
        return self.copies[axes & len(self.copies) - 1]

    @functools.cached_property
    def _overhanging(self) -> int:
        """The axes along which a cube may reach past the domain's end."""
        axes = enumerate(self.schedule.axes)
        return sum(1 << n for n, axis in axes if not self.options.fits(n, axis.covers))

    def _plane(self) -> Plane:
        schedule, left, found = self.schedule, PLANE, []
        lanes = []
        if schedule.lanes > 1 or self.spread:
            lanes = [(v, f.threads) for v, f in reversed(self.factors.items()) if v > AXES]
            lanes.append((0, schedule.lanes // math.prod([n for _, n in lanes])))
        axes = [(1 << n, schedule.axes[n].threads) for n in schedule.order]
        for variable, threads in lanes + axes if schedule.lanes_first else axes + lanes:
            if threads > 1 and (count := min(threads, left)) > 1:
                found.append((variable, count))
                left //= count
        return tuple(found)

    def _work(self, work: Work, times: float, trips: int, live: float, chain: float = 0) -> float:
        """Counts `work`, done `times` over in blocks of `trips`. Gives the latency of one block.

        `live` is the registers in use around it, and `chain` the instructions of a trip that wait
        for the trip before.
        """
        plane = self._plane() if work.accesses else ()
        issue: float = 0
        for axes, n in work.instructions.items():
            issue += n * self._copies(axes)
        issue *= trips
        operations = issue if issue < work.operations * trips * self.copies[-1] else issue / 4
        for axes, n in work.copied.items():
            # Each unit has its own mask for what the kernel may write: see `guard_edges`.
            axes |= self._overhanging if self.masked and axes & MUTABLE else 0
            self.copied += n * trips * self._copies(axes)
        wait = words = 0.0
        for access in work.accesses:
            made = requests(access, self._factors_of(access), plane, self._widest(access))
            count = made.instructions * self._copies(access.axes & ~sum(access.strides))
            operations += (_ATOMIC_LOOP if self._is_loop(access) else 3) * count * made.items
            issue += self._access(access, made, count * access.share, times)
            if access.op.name == "load":
                words += count * words_in(made.items, access.size)
                wait = max(wait, self._wait(access, made, count * times))
            elif access.op.name == "atomic" and access.op in self.options.waited_for:
                is_counted = access.op in self.options.counters and not self.as_written
                wait += _COUNTING_LATENCY if is_counted else _MEMORY_LATENCY
        self.operations += round(operations)
        self.registers = max(self.registers, live + min(words, _MOST_IN_FLIGHT))
        self.instructions += issue * times
        latency = wait * math.sqrt(max(words / _MOST_IN_FLIGHT, 1))
        latency += max(issue * ALONE, chain * trips * _DEPENDENT)
        for loop in work.loops:
            entered = trips * loop.share
            apart = self._copies(loop.axes)  # such units take the loop one after another
            latency += self._loop(loop, times * entered, live) * entered * apart
        return latency

    def _factors_of(self, access: Access) -> Mapping[int, Factors]:
        """Neighbouring threads get neighbouring tickets, wherever their units lie."""
        if not (self.options.counters and self.table.dependence.of(access.op.args[0]) & MUTABLE):
            return self.factors
        return {
            v: Factors(x.threads, 1, x.units) if v <= AXES else x for v, x in self.factors.items()
        }

    def _widest(self, access: Access) -> int:
        """Neighbours can share an access only if they share its mask."""
        slides = self.masked and access.axes & self.schedule.sliding and access.op.is_steady_load
        widest = 1 if self.as_written or slides else WIDE_ACCESS
        for variable in access.exact:
            if variable <= AXES and self.masked and self.factors[variable].width > 1:
                axis = variable.bit_length() - 1
                if not self.options.fits(axis, self.factors[variable].covers):
                    widest = math.gcd(widest, self.table.edge_multiples[axis])
        for loop in self.table.loops.values() if self.spread else ():
            plan = self.spread.get(loop.number)
            if plan and plan.whole and loop.bit in access.exact:
                widest = min(widest, loop.multiple)
        return widest

    def _access(self, access: Access, made: Requests, count: float, times: float) -> float:
        """Adds its traffic, and gives its instructions."""
        op, words = access.op, words_in(made.items, access.size)
        masks = bool(access.masked) + bool(self.masked and access.axes & self.schedule.sliding)
        masks += self.masked and op.name != "load"
        issue = count * (1 + _MASK * masks)
        if access.buffer.space != "global":
            lines = made.lines * (access.buffer.space == "constant")
            self.l1_shared += count * times * max(words, lines)
            return issue
        self.addresses += count * times
        if op.name == "atomic":
            return issue + self._atomic(access, made, count, times)
        touched = _GATHERED if access.is_scattered else 1
        cycles = count * times * max(made.lines * touched * _LINE, words * _WORD)
        if access.is_scattered:
            self.l1_gathered += cycles
        else:
            self.l1 += cycles
        if op.name == "store":
            self.stored_lines += count * times * self.planes * made.lines
        self._stream(access, count * times * self.planes * made.sectors * touched)
        return issue

    def _stream(self, access: Access, asked: float) -> None:
        """Adds what a cube moves through L2, given the sectors that its planes ask for."""
        size, rounds = access.size, self.schedule.rounds
        whole = access.items * size / SECTOR
        aligned = SECTOR if access.multiple * size >= WIDE_ACCESS else size
        own = min(reached(access, self.covered).pieces(SECTOR, aligned), whole, asked / rounds)
        again = asked - own * rounds
        if access.op.name == "load":
            lost = min(whole * SECTOR / 1e5, 1) if access.is_scattered else _REFETCHED
            self.loaded += own * rounds * (_KEPT_IN_L1 if whole * SECTOR <= _SMALL_TENSOR else 1)
            self.loaded_again += again * lost
        else:
            self.stored += own * rounds
            self.stored_again += again
        at_once = self.covered.copy()
        for variable in access.strides:
            if variable > AXES and variable in self.factors:
                at_once[variable] = self.factors[variable].covers
        total = min(reached(access, self._everywhere()).pieces(SECTOR, SECTOR), whole)
        contiguous = reached(access, at_once).length
        self.streams.append(_Stream(access, total * SECTOR, own * SECTOR, contiguous))

    def _everywhere(self) -> dict[int, float]:
        return {**self.covered, **self.all_trips, **self.launched}

    def _wait(self, access: Access, made: Requests, count: float) -> float:
        """The latency of the load that was added last."""
        if access.buffer.space != "global":
            return L1_LATENCY
        stream = self.streams[-1]
        from_memory = min(2 * stream.of_launch / max(stream.of_cube * self.cubes, 1), 1)
        asked = count * self.planes * made.sectors / PLANE
        missed = min(stream.of_cube / SECTOR / max(asked, 1), 1)
        far = _L2_LATENCY + (_MEMORY_LATENCY - _L2_LATENCY) * from_memory
        return L1_LATENCY + far * missed + _MEMORY_LATENCY * max(access.hops - 1, 0)

    def _is_loop(self, access: Access) -> bool:
        """Whether it is an atomic on floats that a shader must build from a loop."""
        op, target = access.op, self.options.target
        if op.name != "atomic" or not op.result.type.is_float or target.has("pointers"):
            return False
        in_table = bool(self.schedule.table) and op in self.options.privatisable
        return in_table or not target.has("atomic_f32")

    def _atomic(self, access: Access, made: Requests, count: float, times: float) -> float:
        schedule, op = self.schedule, access.op
        if schedule.table and op in self.options.privatisable:
            self.l1_shared += count * times * _SHARED_ATOMIC
            return 3 * count
        if op in self.options.counters and not self.as_written:
            self.has_barriers = True
            self.instructions += 3 * BARRIER * times
            self.atomics += times * _CONTENDED
            # Units' items, masks and ranks wait for the tickets, as do the planes' counts.
            self.registers = max(
                self.registers, (3 + 2 * self.masked) * self.copies[-1] + self.planes
            )
            return _TICKET * self.copies[-1]
        combined = 0 if self.as_written else self.options.combined.get(op, 0)
        threads = math.prod(x.threads for n, x in enumerate(schedule.axes) if combined >> n & 1)
        count *= times / self._copies(combined)
        self.instructions += count * _SHUFFLE * math.log2(threads)
        of_cube = count * schedule.threads / threads / (1 if self._in_spread() else schedule.lanes)
        sectors = max(of_cube * made.sectors / PLANE, count)
        found = reached(access, self._everywhere())
        items = min(found.segments * found.length / access.size, access.items)
        self.atomics += max(sectors * _ATOMIC, of_cube * _CONTENDED / items)
        self.l1 += count * made.lines * _LINE
        self._stream(access, sectors)
        return self.copies[-1] if combined else 0

    def _in_spread(self) -> bool:
        return any(v > AXES and factor.threads > 1 for v, factor in self.factors.items())

    def _loop(self, loop: Loop, times: float, live: float) -> float:
        """Counts a loop that is entered `times` over. Gives the latency of one entry."""
        schedule, plan = self.schedule, self.spread.get(loop.number)
        live += sum(n * self._copies(axes & ~loop.axes) for axes, n in loop.live.items())
        trips = loop.trips
        if loop.by_data:  # a plane waits for its slowest unit
            units = math.prod(n for v, n in self._plane() if v & loop.axes & AXES)
            trips *= 1 + _UNEVEN * math.log2(units)
        joins = plan and loop.op.results and not self._in_spread()
        unrolled = Factors(1, schedule.unroll if loop.is_unrolled else 1)
        self.factors[loop.bit] = plan.trips if plan else unrolled
        self.covered[loop.bit] = self.all_trips[loop.bit] = loop.trips
        if joins and plan and schedule.parts > 1:
            share = ceil_div(ceil_div(round(trips), schedule.parts), plan.trips.covers)
            trips = self.covered[loop.bit] = min(share * plan.trips.covers, trips)
        latency = self._in_blocks(loop, trips, times, live)
        del self.factors[loop.bit], self.covered[loop.bit], self.all_trips[loop.bit]
        return latency + (self._join(loop, times) if joins else 0)

    def _in_blocks(self, loop: Loop, trips: float, times: float, live: float) -> float:
        """A loop that is unrolled, spread over lanes, or neither."""
        plan, factors = self.spread.get(loop.number), self.factors[loop.bit]
        blocks = trips / factors.covers
        if plan and plan.whole:
            blocks = 1
        elif plan and blocks < 1:  # only the remainder's loop runs
            blocks = max(ceil_div(round(trips), 2 * factors.threads * factors.width), 1)
            factors = self.factors[loop.bit] = factors._replace(repeats=min(factors.repeats, 2))
        elif loop.multiple % factors.covers:  # the last trips go a few at a time
            blocks += min(factors.repeats / 4 if plan else (factors.width - 1) / 2, blocks * 2)
        known, apart = self.operations, self._copies(loop.axes)
        latency = self._work(loop.body, times * blocks, factors.units, live, recurrence(loop))
        self.operations += (self.operations - known) * (apart - 1)
        self.instructions += (
            (TRIP + EXIT * ends_early(loop.op) * factors.units) * times * blocks * apart
        )
        if loop.by_data:
            self.longest_row = latency * loop.trips / factors.covers
        return (latency + TRIP * ALONE) * blocks

    def _join(self, loop: Loop, times: float) -> float:
        """Combining the lanes' partial results. Gives its latency."""
        schedule, steps = self.schedule, math.log2(self.schedule.lanes)
        values = sum(self._copies(self.table.dependence.axes(x)) for x in loop.op.results)
        across_planes = (schedule.lanes if schedule.lanes_first else schedule.threads) > PLANE
        self.instructions += times * (values * steps * _SHUFFLE + across_planes * 2 * BARRIER)
        self.l1_shared += times * values * steps
        self.has_barriers |= across_planes
        self.shared += across_planes * values * schedule.threads * 4
        latency = steps * L1_LATENCY + across_planes * 2 * BARRIER_LATENCY
        if schedule.parts == 1:
            return latency
        # Two atomics and their joins, and then the last cube reads the parts and joins again.
        return 4 * latency + (2 + ceil_div(schedule.parts, schedule.lanes)) * _MEMORY_LATENCY

    def moved(self, resident_cubes: int, cache_bytes: int) -> Moved:
        """A tensor that several loops walk is read again, unless registers or L2 still hold it."""
        held = sum(stream.of_cube for stream in self.streams) * resident_cubes
        lost = max(min(held / (cache_bytes * _SECOND_PASS), 1) ** 2, _READ_AGAIN)
        if self.spread and all(plan.whole for plan in self.spread.values()):
            lost = 0
        seen = set()
        total, segments = 0.0, [0.0, 0.0]
        for access, size, _, contiguous in sorted(self.streams, key=lambda x: -x.of_launch):
            key = access.buffer, access.op.name
            size *= (1 + (access.op.name == "atomic")) * (lost if key in seen else 1)
            seen.add(key)
            total += size
            segments[access.op.name != "load"] += size / max(contiguous, SECTOR)
        return Moved(total, *segments)


class OneByOne(Usage):
    """Cubes at an edge that run their units one after another, as written."""

    def __init__(self, options: Options, schedule: Schedule) -> None:
        plain = Schedule(tuple(Factors(axis.threads) for axis in schedule.axes), schedule.order)
        super().__init__(options, options.masked, plain, True)
        units = schedule.units * schedule.rounds
        self.instructions *= 2 * units  # they keep their checks
        self.addresses *= units
        self.l1 *= units * schedule.axes[schedule.order[0]].width
        self.loaded *= units
        self.stored *= units
        # Its loops are not unrolled, so each trip waits for its own loads.
        loads = sum(len(x.offsets) * n for x, n in self.table.body.all_accesses())
        has_loops = any(op.name == "loop" for op in options.nest.units.walk())
        self.latency = units * max(self.latency, has_loops * loads * _L2_LATENCY / 2)
        self.atomics = options.atomics * units * schedule.threads * _ATOMIC


def words_in(items: float, size: int) -> float:
    return max(items * size / 4, 1)


def recurrence(loop: Loop) -> float:
    """Instructions of a trip that wait for the trip before."""
    return loop.recurrence + 3 * EXIT * ends_early(loop.op)
