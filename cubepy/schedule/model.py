"""The cost model: predicts a schedule's time from the access table, without building any code.

The time is the launch's cost plus a smooth maximum of five bounds: the device's memory, its L2
cache, each multiprocessor's L1 cache and issue slots, and the latency that too few threads leave
unhidden. All are in clock cycles.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cubepy.analysis.dependence import ends_early
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.schedules import TRIPS, Factors, Panel, Schedule
from cubepy.ir.target import Target
from cubepy.schedule.cubes import reach
from cubepy.schedule.options import Options, Staged
from cubepy.schedule.panels import Layout
from cubepy.schedule.table import Access, Loop, Table, Work
from cubepy.schedule.traffic import LINE, PLANE, SECTOR, Requests, footprint, reached, requests
from cubepy.support.arithmetic import ceil_div


@dataclass
class Costs:
    """How GPUs behave, beyond what `Target` says. `benchmarks.plain.calibrate` fits these."""

    launch: float = 3500
    smoothness: float = 3.0  # the exponent of the maximum
    memory_share: float = 0.93  # of the nominal bandwidth
    segment: float = 12  # bytes that each contiguous piece of memory costs beyond its own
    second_pass: float = 0.5  # of the L2 cache, that can hold a row until a later loop
    l2_bytes: float = 40  # for each multiprocessor and cycle
    l2_store: float = 1.0  # a sector that is stored, over one that is loaded
    partial_store: float = 3.0  # and one that is stored to again
    refetch: float = 0.1  # of the sectors that a cube asks for again, those that L1 has lost
    line: float = 1.0  # cycles of L1 for each line that a plane touches
    word: float = 1.0  # and for each word that a thread gets, if that is more
    shared_word: float = 0.5
    scattered_banks: float = 2.5  # cycles for a plane to read anywhere in shared memory
    issue: float = 0.27  # cycles for one instruction of a plane
    address: float = 0.7  # instructions to find a global address
    masked: float = 0.7  # and to mask an access
    trip: float = 4  # for a loop's own counting
    prologue: float = 40
    barrier: float = 8
    shuffle: float = 4
    memory_latency: float = 650
    l2_latency: float = 280
    l1_latency: float = 35
    barrier_latency: float = 50
    dependent: float = 4.5  # cycles between an instruction and one that needs it
    alone: float = 1.6  # cycles for an instruction, in a plane that has its scheduler to itself
    cube_start: float = 40  # cycles of a multiprocessor
    cube_latency: float = 600
    registers: float = 22  # of any thread
    load_registers: float = 1.0  # for each word on its way
    most_in_flight: float = 48  # words
    atomic: float = 0.03  # cycles of the whole device, for each sector
    contended: float = 4  # cycles of one item
    shared_atomic: float = 3
    uneven: float = (
        0.3  # how much longer ragged rows take, each time that a plane has twice as many
    )
    edge: float = 6  # instructions for each of a thread's units, in the version with masks
    tail: float = 0.2  # of a cube's time, during which the device fills and drains
    few_cubes: float = (
        0.03  # what is lost with one cube on a multiprocessor, whose phases never overlap
    )
    stored_segment: float = 12
    serial: float = (
        2  # instructions of a unit that runs as written, over those of one in normal form
    )
    slowest: float = 0.3  # of the slowest cube's time, that the launch waits for
    spill: float = 1.0  # the loss for each share of the registers past four fifths
    kept_registers: float = 1.0  # for each item of a row that stays between loops
    staged_registers: float = 1.0  # for each word of a panel that is on its way
    skew: float = 30  # a ragged row that is so many times the usual length must be expected
    gathered: float = 0.5  # of the lines and sectors that a gather could touch, those that it does
    again: float = 0.15  # of a second pass that hits the L2 cache, what it costs as memory time
    code: float = 6e-5  # the share of time that each copied operation adds, for compiling and fetch


COSTS = Costs()
MOST_OPERATIONS = 6000  # after unrolling and jamming: more take too long to compile
_MOST_REGISTERS, _REGISTERS, _CUBES = 255, 1 << 16, 32  # of a multiprocessor


class Estimate(NamedTuple):
    seconds: float
    bound: str  # what takes the longest
    resident: int = 0  # cubes on a multiprocessor
    registers: int = 0


def estimate(
    options: Options, schedule: Schedule, target: Target, as_written: bool = False
) -> Estimate | None:
    """None if the schedule would not fit on the device."""
    versions = [(options.interior, False)] * schedule.interior + [
        (options.masked, True)
    ] * schedule.masked
    walks = [_Walk(options, table, schedule, masked, target) for table, masked in versions]
    if as_written:  # it keeps its checks, and its compiler unrolls its loops a little
        walks = [
            _Walk(options, options.masked, schedule._replace(unroll=4), True, target, as_written)
        ]
    first, costs, device = walks[0], COSTS, target.figures
    registers = costs.registers + max(walk.registers for walk in walks)
    shared = max(walk.shared for walk in walks)
    too_large = sum(x.operations for x in walks) > MOST_OPERATIONS and not as_written
    if shared > target.shared_bytes or too_large:
        return None
    most_registers = min(_MOST_REGISTERS, _REGISTERS // schedule.threads)
    if registers > most_registers and not as_written:
        return None
    registers = min(registers, most_registers)
    planes = ceil_div(schedule.threads, PLANE)
    limits = (_REGISTERS / registers / PLANE / planes, device.threads / PLANE / planes, _CUBES)
    resident = max(int(min(*limits, target.most_shared / (shared + 1024))), 1)

    cubes, inner = 1, 1.0
    for n, (units, covered) in enumerate(zip(first.table.active, reach(schedule), strict=True)):
        count = ceil_div(units, covered)
        edges = 2 if options.borders >> n & 1 else int(covered > 1 and not options.fits(n, covered))
        cubes, inner = cubes * count, inner * max(count - edges, 0) / count
    shares = [inner, 1 - inner] if schedule.interior else [1.0]
    if len(walks) < len(shares):  # the edges run one unit at a time
        walks.append(_Serial(options, schedule, target))

    def mean(name: str) -> float:
        return float(sum(share * getattr(x, name) for share, x in zip(shares, walks, strict=True)))

    turns = ceil_div(cubes, device.processors)
    latency = mean("latency") + costs.cube_latency
    slowest = max(x.latency for share, x in zip(shares, walks, strict=True) if share)
    memory = first.memory_bytes(min(cubes, resident * device.processors))
    bounds = {
        "memory": memory / (device.memory_bytes * costs.memory_share),
        "the L2 cache": mean("l2") * max(cubes / device.processors, turns / 3) / costs.l2_bytes,
        "the L1 cache": mean("l1") * planes * turns,
        "instructions": (mean("issue") * planes * costs.issue + costs.cube_start) * turns,
        "latency": max(
            latency * (turns / resident + 0.5 * (turns > resident)),
            latency,
            slowest * costs.slowest,
            first.longest_row,
        ),
        "atomics": mean("atomics") * cubes,
    }
    bound = max(bounds, key=bounds.__getitem__)
    power = costs.smoothness
    cycles = (
        sum((x / bounds[bound]) ** power for x in bounds.values()) ** (1 / power) * bounds[bound]
    )
    cycles *= (
        1 + costs.tail * min(resident * device.processors / cubes, 1) + costs.few_cubes / resident
    )
    cycles *= 1 + costs.spill * max(registers / most_registers - 0.8, 0)
    cycles *= 1 + costs.code * sum(x.operations for x in walks)
    return Estimate((cycles + costs.launch) / device.clock, bound, resident, round(registers))


class _Walk:
    """Adds up what one version of the code costs: for a thread, or where noted a plane or cube."""

    def __init__(
        self,
        options: Options,
        table: Table,
        schedule: Schedule,
        masked: bool,
        target: Target,
        as_written: bool = False,
    ) -> None:
        self.as_written = as_written
        self.options, self.table, self.schedule, self.masked = options, table, schedule, masked
        self.target = target
        self.issue, self.l1, self.l2, self.atomics = COSTS.prologue, 0.0, 0.0, 0.0
        self.registers, self.shared, self.operations = 0.0, 0, 0
        self.longest_row = 0.0  # the latency of a unit whose ragged loop is very long
        self.streams: list[tuple[Access, float, float, float]] = []
        self.spread = {plan.loop: plan for plan in schedule.spread}
        self.factors = {1 << n: axis for n, axis in enumerate(schedule.axes)}
        self.covered: dict[int, float] = {
            1 << n: min(axis.covers, table.active[n]) for n, axis in enumerate(schedule.axes)
        }
        self.copies = [1]
        for axis in schedule.axes:
            self.copies += [n * axis.units for n in self.copies]
        self.planes = ceil_div(schedule.threads, PLANE)
        self.issue += COSTS.edge * masked * sum(axis.units for axis in schedule.axes)
        whole = [plan.trips.units for plan in schedule.spread if plan.whole]
        kept = max(whole) * schedule.units * COSTS.kept_registers if len(whole) > 1 else 0
        self.latency = self._work(table.body, schedule.rounds, 1, kept) * schedule.rounds
        self.l2 *= schedule.rounds
        if schedule.table:
            self.shared += schedule.table * 4 * options.tables
            self.issue += 10 * options.tables * schedule.table / schedule.threads
            self.atomics += options.tables * schedule.table / 8 * COSTS.atomic * 4
            self.latency += 2 * COSTS.barrier_latency

    def _copies(self, axes: int) -> int:
        return self.copies[axes & len(self.copies) - 1]

    def _plane(self) -> tuple[tuple[int, int], ...]:
        """How many of a plane's threads lie along each variable."""
        schedule, left, found = self.schedule, PLANE, []
        lanes = [(v, f.threads) for v, f in reversed(self.factors.items()) if v > 255]
        lanes.append((0, schedule.lanes // math.prod(n for _, n in lanes)))
        axes = [(1 << n, schedule.axes[n].threads) for n in schedule.order]
        for variable, threads in lanes + axes if schedule.lanes_first else axes + lanes:
            if (count := min(threads, left)) > 1:
                found.append((variable, count))
                left //= count
        return tuple(found)

    def _work(self, work: Work, times: float, trips: int, live: float, chain: float = 0) -> float:
        """For blocks of so many trips, run so many times. Gives the latency of one block."""
        costs, plane = COSTS, self._plane()
        issue: float = sum(n * self._copies(axes) for axes, n in work.instructions.items()) * trips
        operations = issue if issue < work.operations * trips * self.copies[-1] else issue / 4
        wait = words = 0.0
        for access in work.accesses:
            made = requests(access, self.factors, plane, self._widest(access))
            repeated = self._copies(access.axes & ~sum(access.strides))
            count = made.instructions * repeated
            operations += 3 * count * made.items
            issue += self._access(access, made, count * access.share, times)
            if access.op.name == "load":
                words += count * max(made.items * access.size / 4, 1)
                wait = max(wait, self._wait(access, made, count * times))
            elif access.op.name == "atomic" and access.op in self.options.waited_for:
                wait += costs.memory_latency
        self.operations += round(operations)
        in_flight = min(words, costs.most_in_flight)
        self.registers = max(self.registers, live + in_flight * costs.load_registers)
        self.issue += issue * times
        latency = wait * math.sqrt(max(words / costs.most_in_flight, 1))
        latency += max(issue * costs.alone, chain * trips * costs.dependent)
        for loop in work.loops:
            apart = self._copies(loop.axes)  # such units take the loop one after another
            latency += (
                self._loop(loop, times * trips * loop.share, live) * trips * apart * loop.share
            )
        return latency

    def _widest(self, access: Access) -> int:
        """Neighbours can share an access only if they share its mask."""
        slides = self.masked and access.axes & self.schedule.sliding and access.op.is_steady_load
        widest = 1 if self.as_written or slides else WIDE_ACCESS
        for variable in access.exact:
            if variable <= 255 and self.masked and self.factors[variable].width > 1:
                axis = variable.bit_length() - 1
                if not self.options.fits(axis, self.factors[variable].covers):
                    widest = math.gcd(widest, self.table.edge_multiples[axis])
        for loop in self.table.loops.values():
            if loop.bit in access.exact and loop.number in self.spread:
                plan = self.spread[loop.number]
                widest = min(widest, loop.multiple if plan.whole else widest)
        return widest

    def _access(self, access: Access, made: Requests, count: float, times: float) -> float:
        """Adds its traffic, and gives its instructions in one block."""
        costs, schedule, op = COSTS, self.schedule, access.op
        words = max(made.items * access.size / 4, 1)
        masks = bool(access.masked) + bool(self.masked and access.axes & schedule.sliding)
        masks += self.masked and op.name != "load"
        issue = count * (1 + costs.address + costs.masked * masks)
        if op.buffer.space != "global":
            self.l1 += count * times * max(words, made.lines * (op.buffer.space == "constant"))
            return issue
        if op.name == "atomic":
            return issue + self._atomic(access, made, count, times)
        touched = costs.gathered if access.is_scattered else 1
        self.l1 += count * times * max(made.lines * touched * costs.line, words * costs.word)
        asked = count * times / schedule.rounds * self.planes * made.sectors * touched
        self._stream(access, asked)
        return issue

    def _stream(self, access: Access, asked: float) -> None:
        """Adds what a cube moves through L2, given the sectors that its planes ask for."""
        costs, size = COSTS, access.size
        whole = self.table.items(access.buffer) * size / SECTOR
        aligned = SECTOR if access.multiple * size >= WIDE_ACCESS else size
        own = min(reached(access, self.covered).pieces(SECTOR, aligned), whole, asked)
        if access.op.name == "load":
            lost = min(whole * SECTOR / 1e5, 1) if access.is_scattered else costs.refetch
            self.l2 += (own + (asked - own) * lost) * SECTOR
        else:
            self.l2 += (own * costs.l2_store + (asked - own) * costs.partial_store) * SECTOR
        at_once = self.covered | {v: f.covers for v, f in self.factors.items() if v > 255}
        everywhere = self.covered | {1 << n: units for n, units in enumerate(self.table.active)}
        total = min(reached(access, everywhere).pieces(SECTOR, SECTOR), whole) * SECTOR
        self.streams.append((access, total, own * SECTOR, reached(access, at_once).length))

    def _wait(self, access: Access, made: Requests, count: float) -> float:
        costs = COSTS
        if access.buffer.space != "global":
            return costs.l1_latency
        _, total, own, _ = self.streams[-1]
        cubes = math.prod(
            n / x.covers for n, x in zip(self.table.active, self.schedule.axes, strict=True)
        )
        from_memory = min(total / (own * max(cubes, 1)) * 2, 1)
        missed = min(own / SECTOR / max(count * self.planes * made.sectors / 32, 1), 1)
        far = costs.l2_latency + (costs.memory_latency - costs.l2_latency) * from_memory
        return costs.l1_latency + far * missed + costs.memory_latency * max(access.hops - 1, 0)

    def _atomic(self, access: Access, made: Requests, count: float, times: float) -> float:
        costs, schedule, op = COSTS, self.schedule, access.op
        shared = 0 if self.as_written else self.options.combined.get(op, 0)
        if schedule.table and op in self.options.tabulable:
            self.l1 += count * times * costs.shared_atomic
            return 3 * count
        if op in self.options.counters and not self.as_written:
            self.issue += 3 * costs.barrier * times
            self.atomics += times * costs.contended
            return 5 * self.copies[-1]
        threads = math.prod(x.threads for n, x in enumerate(schedule.axes) if shared >> n & 1)
        count = count / self._copies(shared)
        self.issue += count * times * costs.shuffle * math.log2(threads)
        made_by_cube = (
            count * times * schedule.threads / threads / schedule.lanes ** (not self._in_spread())
        )
        sectors = max(made_by_cube * made.sectors / PLANE, count * times)
        everywhere = self.covered | {1 << n: units for n, units in enumerate(self.table.active)}
        found = reached(access, everywhere)
        items = min(found.segments * found.length / access.size, self.table.items(access.buffer))
        self.atomics += max(sectors * costs.atomic, made_by_cube * costs.contended / items)
        self.l1 += count * times * made.lines * costs.line
        self._stream(access, sectors / schedule.rounds)
        return self.copies[-1] if shared else 0

    def _in_spread(self) -> bool:
        return any(v > 255 and factor.threads > 1 for v, factor in self.factors.items())

    def _loop(self, loop: Loop, times: float, live: float) -> float:
        """Gives its latency."""
        costs, schedule, plan = COSTS, self.schedule, self.spread.get(loop.number)
        staged = self.options.staged(schedule.staging, loop) if self.masked else None
        unrolled = schedule.unroll if loop.is_unrolled else 1
        factors = plan.trips if plan else Factors(1, unrolled)
        live += sum(n * self._copies(axes & ~loop.axes) for axes, n in loop.live.items())
        trips = loop.trips
        if loop.by_data or ends_early(loop.op):  # a plane waits for its slowest unit
            units = math.prod(n for v, n in self._plane() if v & loop.axes & 255)
            trips *= 1 + costs.uneven * math.log2(units) * loop.by_data
        joins = bool(plan) and not self._in_spread()
        self.factors[loop.bit], self.covered[loop.bit] = factors, loop.trips
        if staged:
            latency = self._staged(loop, staged, trips, times, live)
        else:
            blocks = trips / factors.covers
            if plan and (plan.whole or blocks < 1):
                blocks = (
                    1
                    if plan.whole
                    else max(ceil_div(round(trips), 2 * factors.threads * factors.width), 1)
                )
                if not plan.whole:
                    factors = self.factors[loop.bit] = factors._replace(
                        repeats=min(factors.repeats, 2)
                    )
            elif loop.multiple % factors.covers:  # the last trips go a few at a time
                blocks += min(factors.repeats / 4 if plan else unrolled / 2 - 0.5, blocks * 2)
            known = self.operations
            latency = self._work(loop.body, times * blocks, factors.units, live, loop.recurrence)
            self.operations += (self.operations - known) * (self._copies(loop.axes) - 1)
            self.issue += costs.trip * times * blocks * self._copies(loop.axes)
            if loop.by_data:
                self.longest_row = latency * loop.trips * costs.skew / factors.covers
            latency = (latency + costs.trip * costs.alone) * blocks
        del self.factors[loop.bit], self.covered[loop.bit]
        if joins and loop.op.results:
            values = sum(self._copies(self.table.dependence.axes(x)) for x in loop.op.results)
            far = schedule.lanes > (
                PLANE if schedule.lanes_first else PLANE * schedule.lanes / schedule.threads
            )
            steps = math.log2(schedule.lanes)
            self.issue += times * (values * steps * costs.shuffle + far * 2 * costs.barrier)
            self.l1 += times * values * steps
            self.shared += far * values * schedule.threads * 4
            latency += steps * costs.l1_latency + far * 2 * costs.barrier_latency
        return latency

    def _staged(self, loop: Loop, staged: Staged, trips: float, times: float, live: float) -> float:
        costs, schedule, staging = COSTS, self.schedule, self.schedule.staging
        tiles = max(trips / staging.depth, 1) if not loop.by_data else trips / staging.depth + 0.5
        if staging.segments:
            rows = math.prod(x.covers for n, x in enumerate(schedule.axes) if loop.axes >> n & 1)
            tiles = rows * loop.trips / staging.depth + 0.5
        buffers = 1 if staged.stores else staging.buffers
        issue = wait = held = 0.0
        taken, shared, reading = 0.0, 0, 0.0
        for panel in (panel for panel in staging.panels if panel.loop == loop.number):
            work, sizes = staged.producers[panel.axes, panel.stores]
            own_issue, own_wait, words = self._produce(loop, panel, work, sizes, times * tiles)
            issue, wait, held = (
                issue + own_issue,
                max(wait, own_wait),
                held + words * costs.staged_registers,
            )
            for size, values in sizes.items():
                layout = Layout.of(schedule, panel.axes, size)
                shared += layout.items * size * values * buffers
                along = next(iter(layout.sizes))
                run = schedule.unroll if along == TRIPS else schedule.axes[along].width
                width = 1 if staging.segments else min(run, WIDE_ACCESS // size)
                count = values * self._copies(panel.axes) * schedule.unroll / width
                distinct: float = (
                    math.prod(n for v, n in self._plane() if v & panel.axes) * width * size
                )
                distinct = LINE * costs.scattered_banks if staging.segments else distinct
                taken += count
                reading += count * max(
                    distinct / LINE, max(width * size / 4, 1) * costs.shared_word, 1
                )
                held += min(count * max(width * size / 4, 1), 16)
        self.shared = max(self.shared, shared)
        # Lanes that only help skip the loop, where they have planes of their own.
        helpers = not schedule.spread and not schedule.lanes_first
        consuming = max(1 / schedule.lanes, 1 / self.planes) if helpers else 1.0
        blocks = trips / schedule.unroll
        consumer = self._work(
            staged.consumer,
            times * blocks * consuming,
            schedule.unroll,
            live + held,
            loop.recurrence,
        )
        self.operations += round(self.operations * 0.3)
        barriers = 3 - buffers + 2 * ends_early(loop.op)
        self.issue += times * (
            tiles * (issue + barriers * costs.barrier)
            + blocks * consuming * (taken + costs.trip / 2)
        )
        self.l1 += times * blocks * consuming * reading
        in_tile = (
            min(trips, staging.depth) / schedule.unroll if staging.segments else blocks / tiles
        )
        consumer = (consumer + taken * costs.alone + costs.l1_latency) * in_tile
        producer = issue * costs.alone
        overlapped = max(consumer, producer) if helpers and buffers == 2 else consumer + producer
        tile = max(overlapped, wait + producer / 2) + barriers * costs.barrier_latency
        if loop.by_data:
            full = consumer / in_tile * staging.depth / schedule.unroll
            self.longest_row = (tile - consumer + full) * loop.trips * costs.skew / staging.depth
        return tile * tiles + wait * (1 + loop.by_data)

    def _produce(
        self, loop: Loop, panel: Panel, work: Work, sizes: Mapping[int, int], tiles: float
    ) -> tuple[float, float, float]:
        """For one tile of a panel: a thread's instructions, its wait, and the words it holds."""
        schedule = self.schedule
        counts = {loop.bit: schedule.staging.depth}
        counts |= {1 << n: schedule.axes[n].covers for n in schedule.order if panel.axes >> n & 1}
        along = loop.bit if panel.along == TRIPS else 1 << panel.along
        width, total = min(panel.width, counts[along]), math.prod(counts.values())
        runs = ceil_div(total, schedule.threads * width)
        busy = min(total / (schedule.threads * width), 1)
        busy = max(busy, 1 / self.planes)
        factors, plane, left = {}, [], PLANE
        for variable in sorted(counts, key=lambda v: v != along):
            own = width if variable == along else 1
            threads = max(min(counts[variable] // own, left), 1)
            factors[variable], left = Factors(threads, own), left // threads
            plane.append((variable, threads))
        issue: float = sum(work.instructions.values()) * runs * width
        self.operations += round(runs * width * (2 * work.operations + 8))
        wait, words = 0.0, 2.0 * runs * bool(loop.by_data and panel.axes) + runs * bool(panel.axes)
        outer = self.factors
        self.factors = outer | {loop.bit: Factors(1, schedule.staging.depth)}
        for access in work.accesses:
            edge = self.table.edge_multiples[panel.along] if along <= 255 else loop.multiple
            made = requests(access, factors, plane, math.gcd(edge, WIDE_ACCESS))
            count = made.instructions * runs
            issue += self._access(access, made, count * busy, tiles) / busy
            if access.op.name == "load":
                words += count * max(made.items * access.size / 4, 1)
                wait = max(wait, self._wait(access, made, count * tiles))
        self.factors = outer
        for size, values in sizes.items():
            layout = Layout.of(schedule, panel.axes, size)
            wide = min(width, WIDE_ACCESS // size) if next(iter(layout.sizes)) == panel.along else 1
            issue += values * runs * width / wide
            walks = [(size * wide, PLANE)]
            turned = 1 if next(iter(layout.sizes)) == panel.along else 2
            self.l1 += (
                tiles
                * busy
                * values
                * runs
                * width
                / wide
                * turned
                * max(footprint(walks, size).length / LINE, 1)
            )
        return issue * busy, wait, words

    def memory_bytes(self, resident_cubes: int) -> float:
        """A tensor that several loops walk is read again, unless registers or L2 still hold it."""
        costs, totals = COSTS, Counter[tuple[object, str]]()
        held = sum(own for _, _, own, _ in self.streams) * resident_cubes
        kept = all(plan.whole for plan in self.schedule.spread) and self.schedule.spread
        lost = (
            0 if kept else min(held / (self.target.figures.cache_bytes * costs.second_pass), 1) ** 2
        )
        lost = max(lost, 0 if kept else costs.again)
        for access, total, _, segment in self.streams:
            key = access.buffer, access.op.name
            total *= (
                1
                + (costs.segment if access.op.name == "load" else costs.stored_segment)
                / max(segment, SECTOR)
            ) * (1 + (access.op.name == "atomic"))
            totals[key] = max(totals[key], total) + min(totals[key], total) * lost  # type: ignore[assignment]
        return sum(totals.values())


class _Serial(_Walk):
    """Cubes that run their units one by one, as written."""

    def __init__(self, options: Options, schedule: Schedule, target: Target) -> None:
        one = tuple(
            axis._replace(repeats=1) if n == schedule.order[0] else Factors(axis.threads)
            for n, axis in enumerate(schedule.axes)
        )
        plain = Schedule(tuple(Factors(axis.threads) for axis in one), schedule.order)
        super().__init__(options, options.masked, plain, True, target)
        units = schedule.units * schedule.rounds
        self.issue *= COSTS.serial * units
        self.l1 *= units * one[schedule.order[0]].width
        self.l2 *= units
        self.latency *= units
        self.atomics = options.atomics * units * schedule.threads * COSTS.atomic
