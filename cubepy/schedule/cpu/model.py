"""Predicts how long a schedule takes on a CPU, from the access table. No code is built.

It counts the cycles of one round: arithmetic, loads and stores in the form that the emitter will
give them, cache lines, the latency of what loops carry, and lanes that wait for one another.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from cubepy.analysis.dependence import LOADED, LOOPED, MUTABLE, ends_early
from cubepy.analysis.strides import SCATTERED
from cubepy.ir.nodes import UNBOUNDED, Op, Value
from cubepy.ir.schedules import ALWAYS_EXACT, Schedule
from cubepy.ir.target import Target
from cubepy.schedule.costs.model import Estimate
from cubepy.schedule.costs.options import Options
from cubepy.schedule.costs.table import Access, Loop, Table, Work
from cubepy.schedule.cpu.emit import BORDER, peels_ends
from cubepy.schedule.cpu.fuse import fusable
from cubepy.schedule.cpu.pack import Operand, find_operands
from cubepy.schedule.cpu.runs import LONGEST_RUN, NEAR, SHORTEST_RUN
from cubepy.schedule.cpu.tickets import reservable
from cubepy.schedule.cpu.uneven import allows_blocks, uneven_loops
from cubepy.schedule.rewrites.cubes import reach
from cubepy.support.arithmetic import ceil_div

_CLOCK = 3e9
_LINE, _L1, _L2, _L3 = 64, 32 << 10, 512 << 10, 16 << 20  # bytes
_MEMORY_BYTES = 4  # that one core gets from memory in a cycle

# In cycles.
_VECTOR, _SCALAR, _LATENCY = 0.45, 0.33, 3.5  # an instruction
_LOAD, _STORE, _ADDRESS, _TRIP, _MISPREDICTION = 0.3, 1.0, 1.0, 0.5, 15
_GATHER, _SCATTER, _ATOMIC, _LOCKED = 1.3, 3.0, 9.0, 12  # for each lane
_QUICK_GATHER, _SLOW_GATHER = 0.7, 6.0  # the same, with a mask and a check, in an uneven loop
_CONTENDED = 50  # more for a locked update, for each other core that makes it too
_QUEUED = 8  # times that, where a cube reserves tickets: short cubes would queue for the counter
_TRANSPOSE, _JOIN, _CUBE, _TEST, _DIVISION = 2.0, 14, 40, 2, 20
_NEXT_LINE, _FAR_LINE, _FAR_LINE_IN_L2, _FAR_LINE_IN_MEMORY = 1.5, 9.0, 3.0, 24.0

# How many more trips a plane makes than its average lane, where data decide: in loops whose counts
# come from memory, in searches, which end at a hit, and in loops that run until they converge.
_RAGGED, _SEARCH, _CONVERGING = 3.0, 5.0, 1.3
_IN_BLOCKS = 1.2  # the same, where scalar code takes over from the last few lanes
_LONGEST_BATCH = 12  # of atomics
_OVERLAPPED_TRIPS = 12  # the CPU starts the next round while a loop this short still runs
_CODE = 2500  # cycles' worth of code, which takes a second to compile and must halve the time


class Machine(NamedTuple):
    vector: int  # bytes in a register
    registers: int
    threads: int
    has_quick_gathers: bool

    @classmethod
    def of(cls, target: Target) -> Machine:
        features = target.arch.split()
        vector = 64 if "avx512f" in features else 32 if "avx2" in features else 16
        registers = 32 if vector == 64 or "neon" in features else 16
        # Intel's since Sapphire Rapids. AMD's gathers are slow, and microcode slows older Intel's.
        return cls(vector, registers, target.figures.processors, "avx512fp16" in features)


class LoopFacts(NamedTuple):
    divergence: float  # if its lanes disagree on it
    divisions: int  # of integers, which vectors lack
    is_vectorised: bool  # by LLVM, if it runs in one lane


class Facts:
    """What the model needs of a nest beyond its tables, whatever the schedule."""

    def __init__(self, options: Options, target: Target) -> None:
        self.options, self.machine = options, Machine.of(target)
        tables = dict.fromkeys([options.masked, options.interior])
        self.loops = {x: _facts_of(table, x) for table in tables for x in table.loops.values()}
        self.operands: dict[Op, Operand] = {
            operand.load: operand
            for table in tables
            for operand in find_operands(table.function, table.dependence)
        }
        self.fused = {  # by inner loop, the variable of the outer one whose trips can share it
            inner: table.dependence.trip[outer]
            for table in tables
            for outer, loops in fusable(table.function, table.dependence).items()
            for inner in loops
        }
        self.reserved = {reservable(x.function, x.dependence, target) for x in tables}
        self.uneven = [  # by the axis of the lanes
            {
                loop: walks
                for table in tables
                for loop, walks in uneven_loops(table.function, table.dependence, axis).items()
            }
            for axis in range(len(options.masked.active))
        ]
        self.takes_tickets = any(self.reserved)
        # Cycles for the items that each unit has to itself, if there are too many for the caches.
        active = options.masked.active
        axes = sum(1 << n for n, units in enumerate(active) if units > 1)
        own = [x.size for x in options.masked.body.accesses if axes & ~sum(x.strides) == 0]
        moved = sum(own) * math.prod(active)
        self.compulsory = moved / _MEMORY_BYTES if moved > _L3 else 0
        self.trips = {x.op: x for x in self.loops}

    def with_memory(self, seconds: float) -> float:
        """With the wait for memory that no schedule avoids, which overlaps with the work."""
        return math.hypot(seconds, self.compulsory / _CLOCK / self.machine.threads)

    def depths(self, schedule: Schedule) -> list[float]:
        """For each operand that the schedule would pack, the trips that its panel must hold."""
        packed = [x for x in self.operands.values() if x.is_packed_by(schedule)]
        counts = ([self.trips[loop].most for loop in x.loops] for x in packed)
        return [math.prod(math.inf if n is None else n for n in x) for x in counts]


def _facts_of(table: Table, loop: Loop) -> LoopFacts:
    op, (body,) = loop.op, loop.op.regions
    exits = _conditions(body.yields[0])
    if not table.dependence.of_op(op) & (LOADED | LOOPED):
        divergence = _CONVERGING if exits else 1.0
    elif exits:
        is_search = len(exits) + (op.args[0] is not UNBOUNDED) > 1
        # A loop that carries floats and loads nothing, such as Mandelbrot's, runs to convergence.
        is_iteration = any(x.type.is_float for x in op.results)
        is_iteration &= not any(x.name == "load" for x in body.walk())
        divergence = _SEARCH if is_search and not is_iteration else _CONVERGING
    else:
        divergence = _RAGGED
    divisions = sum(x.name in ("floordiv", "mod") and bool(x.args[1].id) for x in body.walk())
    plain = loop.is_unrolled and not ends_early(op) and not any(x.type.is_float for x in op.results)
    consecutive = all(
        x.op.name != "atomic" and abs(x.strides.get(loop.bit, 0)) <= 1 for x in loop.body.accesses
    )
    return LoopFacts(divergence, divisions, plain and consecutive)


def _conditions(value: Value) -> set[Value]:
    """The comparisons that decide it."""
    found: set[Value] = set()
    pending = [value]
    for part in pending:
        if (op := part.op) and op.name == "if":
            place = op.results.index(part)
            parts = [op.args[0], *(arm.yields[place] for arm in op.regions)]
        else:
            parts = op.args if op and op.name in ("and", "or", "not", "select") else []
        pending += [x for x in parts if x not in pending]
        if part.id and not parts:
            found.add(part)
    return found


def estimate(
    facts: Facts, schedule: Schedule, as_written: bool = False, threads: int = 0
) -> Estimate:
    """`as_written` is for planes along X, in which `speculate` does away with the borders."""
    options, covered = facts.options, reach(schedule)
    table, nest = options.masked, options.nest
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
    start: float = _CUBE * (not as_written) + _DIVISION * max(len(nest.domain.axes) - 3, 0)
    start += sum(part.packing * share for part, share in parts)
    cycles = all_blocks * sum(part.cycles * share for part, share in parts) + all_cubes * start
    if as_written:  # each plane has a test, and those at the edges run with all their checks
        addresses = sum(len(x.offsets) for x in options.interior.body.accesses) * (len(blocks) > 1)
        cycles = (cycles + all_cubes * (_TEST + addresses * _ADDRESS)) * (1 + 2 * at_edges)
    idle = math.prod(table.extents) - math.prod(table.active)  # units that fail the first guards
    cycles += idle * (_TEST / schedule.threads if as_written else 1)
    threads = threads or facts.machine.threads
    # Threads help one another, but the last cube to start still has to finish.
    cycles = max(cycles / threads + cycles / all_cubes * (threads > 1) / 2, cycles / all_cubes)
    code = sum(part.code for part, _ in parts) / _CODE
    cycles *= 1 + code / 4 + code**2 + math.log2(schedule.unroll) / 100
    main = max(parts, key=lambda pair: pair[1])[0]
    return Estimate(cycles / _CLOCK, max(main.spent, key=main.spent.__getitem__))


def _ends_with(units: int, covered: int) -> bool:
    """Whether cubes are likely to end where an axis does. Small sizes are known exactly."""
    return units <= ALWAYS_EXACT and units % covered == 0


class _Round:
    """The cycles of one round of one version of the code, for all its lanes and jammed units."""

    def __init__(
        self, facts: Facts, table: Table, schedule: Schedule, masked: bool, as_written: bool
    ) -> None:
        self.facts, self.table, self.schedule = facts, table, schedule
        self.as_written, self.lanes = as_written, schedule.threads
        self.vectors = max(self.lanes * 4 / facts.machine.vector, 1)
        self.spread = {plan.loop: plan.trips for plan in schedule.spread}
        self.across = 1 << schedule.order[0] if self.lanes > 1 and not self.spread else 0
        self.jammed = [(1 << n, x.units) for n, x in enumerate(schedule.axes) if x.units > 1]
        sizes = enumerate(axis.covers for axis in schedule.axes)
        self.overhang = masked * sum(1 << n for n, size in sizes if not facts.options.fits(n, size))
        self.uneven = facts.uneven[schedule.order[0]] if allows_blocks(schedule) else {}
        self.copies = functools.cache(self._copies)
        self.packing = self.code = 0.0
        self.spent = dict.fromkeys(["arithmetic", "memory", "latency"], 0.0)
        self.cycles = self._work(table.body, (), 1) + 1
        self.cycles += 3 * _VECTOR * self.vectors * bool(self.overhang & self.across)

    def _copies(self, axes: int) -> int:
        return math.prod(units for bit, units in self.jammed if axes & bit)

    def _work(self, work: Work, loops: tuple[Loop, ...], times: float) -> float:
        """For one trip of the innermost of the loops, which makes so many in a round."""
        in_lanes = bool(loops) and loops[-1].number in self.spread
        unroll = self.schedule.unroll if loops and loops[-1].is_unrolled else 1
        arithmetic = size = 0.0
        for axes, count in work.instructions.items():
            cost = _VECTOR * self.vectors if in_lanes or axes & self.across else _SCALAR
            arithmetic += count * self.copies(axes) * cost
            size += count * self.copies(axes) * cost / _VECTOR
        moves = lines = 0.0
        for access in work.accesses:
            own, fetched = self._access(access, loops, in_lanes, unroll)
            if loops and self.facts.fused.get(loops[-1].op, 0) & ~sum(access.strides):
                own, fetched = own / self.schedule.fused, fetched / self.schedule.fused
            moves, lines, size = moves + own, lines + fetched, size + 2 * own
        is_fused = any(x.bit in self.facts.fused.values() for x in loops)
        self.code += size * unroll * (self.schedule.fused if is_fused else 1)
        self.spent["arithmetic"] += arithmetic * times
        self.spent["memory"] += (moves + lines) * times
        inner = sum(self._loop(x, loops, times) * x.share for x in work.loops)
        return arithmetic + moves + lines + inner

    def _loop(self, loop: Loop, outer: tuple[Loop, ...], times: float) -> float:
        facts, trips, fixed = self.facts.loops[loop], loop.trips, 2.0
        if plan := self.spread.get(loop.number):
            whole = loop.multiple % plan.threads == 0
            trips = trips / plan.threads + (not whole)
            fixed += _JOIN * len(loop.op.results) * self.schedule.units * (not outer)
        body = self._work(loop.body, (*outer, loop), times * trips)
        unroll = self.schedule.unroll if loop.is_unrolled else 1
        # Jammed units each find their own addresses, which unrolling shares among several trips.
        addresses = _SCALAR * sum(self.copies(x.axes) for x in loop.body.accesses)
        fused = self.schedule.fused if loop.op in self.facts.fused else 1
        body += (_TRIP + addresses / (unroll if self.jammed else 1)) / fused
        if unroll > 1 and loop.multiple % unroll and loop.op not in self.uneven:
            # The last trips run one by one.
            fixed += min(unroll / 2, trips) * _GATHER * self.lanes * bool(self.across)
        deciders = self.table.dependence.of_op(loop.op)
        if loop.op in self.uneven:
            trips, fixed = trips * _IN_BLOCKS + unroll / 4, fixed + 2 * _MISPREDICTION
        elif deciders & self.across and not (self.as_written and facts.divergence == 1):
            trips *= 1 + (facts.divergence - 1) * min(self.lanes / 16, 1.5) ** 0.5
            body += (2 + len(loop.op.results)) * _VECTOR * self.vectors
        if self.across:
            body += facts.divisions * 12 * self.vectors
        if self.lanes == 1 and facts.is_vectorised and trips >= 8 and self.schedule.units == 1:
            body /= min(self.facts.machine.vector / 8, trips / 8)
        fixed += _MISPREDICTION * bool(deciders & LOADED)
        body += self._spills(loop, bool(plan), fused) / fused
        waits = loop.recurrence * _LATENCY * min(trips / _OVERLAPPED_TRIPS, 1) * loop.is_unrolled
        waits /= fused
        if not any(value.type.is_float for value in loop.op.results):
            waits /= _LATENCY
        self.spent["latency"] += max(waits - body, 0) * trips * times
        return fixed + trips * max(body, waits)

    def _spills(self, loop: Loop, in_lanes: bool, fused: int) -> float:
        """Where jammed units carry more than the registers hold."""
        if not loop.is_unrolled:
            return 0
        axes, held = self.table.dependence.axes, 2.0
        for value in (*loop.op.results, *(x.op.moved[0] for x in loop.body.accesses[:2])):
            wide = in_lanes or axes(value) & self.across
            copies = self.copies(axes(value)) * fused if value in loop.op.results else 0.5
            held += copies * (max(self.vectors * value.type.itemsize / 4, 1) if wide else 1)
        registers, operands = self.facts.machine.registers, 0.0
        if fused > 1:  # what each trip brings to the loop is only loaded again
            brought = loop.live.total() - len(loop.op.results)
            operands = brought * fused * self.vectors * self.schedule.units
        reloads = min(max(held + operands - registers, 0), operands)
        updates = max(loop.recurrence, 1) if self.jammed else 1
        return max(held - registers, 0) * 2 * _STORE * updates + reloads * _LOAD

    def _access(
        self, access: Access, loops: tuple[Loop, ...], in_lanes: bool, unroll: int
    ) -> tuple[float, float]:
        """The cycles for its instructions, and for the cache lines that it brings in."""
        count = len(access.offsets) * self.copies(access.axes) * access.share
        across = loops[-1].bit if in_lanes else self.across
        if access.op.name == "atomic":
            return count * self._atomic(access, across), 0
        if access.buffer.space != "global":
            varies = across in access.strides
            plain = _VECTOR if access.op.name == "load" else _STORE
            return count * (_GATHER * self.lanes if varies else plain * self.vectors), 0
        own = count * self._instructions(access, across, loops, unroll)
        lines = self._lines(access, across, loops)
        operand = self.facts.operands.get(access.op) if self.schedule.staging.depth else None
        if not (operand and operand.is_packed_by(self.schedule)):
            return own, lines
        trips = math.prod(self.facts.trips[loop].trips for loop in operand.loops)
        self.packing += trips * (own + lines + count * _STORE * self.vectors)
        self.code += 2 * own
        held = trips * count * self.lanes * 4
        per_line = 0.2 if held <= _L1 else 0.7 if held <= _L2 / 2 else _NEXT_LINE
        return count * _LOAD * self.vectors, count * per_line * self.lanes * 4 / _LINE

    def _atomic(self, access: Access, across: int) -> float:
        options, threads = self.facts.options, self.facts.machine.threads
        contended = _LOCKED + _CONTENDED * (threads - 1)  # cores that share a counter take turns
        if access.op in self.facts.reserved and not self.as_written and self.schedule.units == 1:
            self.packing += contended * _QUEUED
            return self.vectors * 4 + _MISPREDICTION / 2 if self.lanes > 1 else 2 * _STORE
        if access.op in options.waited_for:
            return _LOCKED * self.lanes if access.strides else contended
        if self.lanes == 1:  # with other threads, it must test that its own copy has the item
            return _ATOMIC if threads > 1 else _STORE
        if across not in access.strides:
            return _VECTOR * self.vectors
        if len(access.offsets) == 1 and self.schedule.units == 1:
            if access.exact.get(across) == 1 and access.size >= 4:  # a row is one update
                return self.vectors * 4 * _STORE
            if not access.masked:
                return self.lanes * 3 * _STORE
        together = min(len(access.offsets), _LONGEST_BATCH)  # they share the loop over the lanes
        return self.lanes * (2 * _STORE + (_ATOMIC - 2 * _STORE) / together)

    def _instructions(
        self, access: Access, across: int, loops: tuple[Loop, ...], unroll: int
    ) -> float:
        loads, stride = access.op.name == "load", access.strides.get(across, 0)
        vectors = max(self.vectors * access.size / 4, 1)
        plain = _LOAD if loads else _STORE
        if not stride or self.lanes == 1:
            return plain
        if loops and (walks := self.uneven.get(loops[-1].op)):
            if access.op in walks:
                return self.vectors * _TRANSPOSE + self.lanes * (plain + 2 * _SCALAR) / unroll
            return self.lanes * (
                _QUICK_GATHER if self.facts.machine.has_quick_gathers else _SLOW_GATHER
            )
        if self.as_written and abs(stride) < 1 / 32:
            return plain
        is_constant = (self.as_written and stride == 1) or access.exact.get(across) == stride
        masked = bool((self.overhang | access.masked) & across)
        if abs(stride) == 1 and is_constant:
            has_masks = access.size >= 4 or self.facts.machine.vector == 64
            return vectors * plain * (1 + masked * (1 if has_masks else 12))
        run = self._run(access, loops, unroll)
        if masked and abs(stride) <= NEAR:  # the mask must be spread out too
            plain += 4 * _VECTOR
        if abs(stride) <= NEAR and is_constant:
            if run >= abs(stride):
                return vectors * (plain + abs(stride) * _VECTOR)
            if loads:
                return vectors * abs(stride) * (plain + 2 * _VECTOR) * (1 + masked)
        elif run >= SHORTEST_RUN and not access.is_scattered:
            run = min(run, self.lanes, LONGEST_RUN)
            return self.vectors * _TRANSPOSE + self.lanes * (plain + _SCALAR * (1 + masked)) / run
        if loads:
            return self.lanes * _GATHER
        # An index from a table is checked, and leads anywhere. Tickets lead to neighbouring items.
        by_table = self.table.dependence.of(access.op.args[0]) & (LOADED | MUTABLE) == LOADED
        compresses = self.facts.machine.vector == 64 and self.lanes == 16 and access.size == 4
        if compresses and self.facts.takes_tickets and not by_table:
            return vectors * 4 * _STORE
        uneven = bool(access.masked & across)  # a loop takes the lanes that are on
        return self.lanes * _SCATTER * (1 + by_table) + _MISPREDICTION * uneven

    def _run(self, access: Access, loops: tuple[Loop, ...], unroll: int) -> int:
        """How many neighbouring items a lane moves one after another."""
        near = sorted({offset for _, offset in access.offsets})
        run = len(near) if near[-1] - near[0] == len(near) - 1 else 1
        for bit, units in self.jammed:
            if access.exact.get(bit) == run and not self.overhang & bit:
                run *= units
        if loops and abs(access.exact.get(loops[-1].bit, 0)) == run:
            rivals = [x for x in loops[-1].body.accesses if x.buffer.may_overlap(access.buffer)]
            alone = access.buffer.invariant or len(rivals) == 1
            steady = not access.masked & loops[-1].bit and not loops[-1].axes & self.across
            if alone and steady and not (ends_early(loops[-1].op) and access.op.name == "store"):
                run *= unroll
        return run

    def _lines(self, access: Access, across: int, loops: tuple[Loop, ...]) -> float:
        """For each trip of the innermost loop, or else each round."""
        schedule, size = self.schedule, access.size
        block = [(across, self.lanes), *self.jammed] if across else self.jammed
        steps = sorted((abs(access.strides.get(bit, 0)) * size, n) for bit, n in block)
        piece, pieces = float(size), 1.0  # the bytes that lie together, and how many such runs
        if len(access.offsets) > 1:
            piece += min(access.halo[0] * size, len(access.offsets) * _LINE)
        for step, n in steps:
            if step <= max(piece, _LINE / 2):
                piece += step * (n - 1)
            else:
                pieces *= n
        if loops:
            bit, times = loops[-1].bit, self.lanes if across == loops[-1].bit else 1
        else:
            order = [schedule.rounds_axis] * (schedule.rounds > 1) + [*schedule.order]
            long = [n for n in order if self.table.active[n] > schedule.axes[n].covers]
            axis = (long or order)[0]
            bit, times = 1 << axis, schedule.axes[axis].covers
        step = abs(access.strides.get(bit, 0)) * size * times
        whole = self.table.items(access.buffer) * size
        if step <= max(piece, _LINE):  # the hardware follows some streams
            # A spread loop prefetches its row only if no units are jammed. On a Xeon that
            # is worth more than jamming, for data that the caches cannot hold.
            needs_prefetch = bool(self.spread) and self.facts.machine.vector == 64 and whole > _L3
            crowded = 2 if pieces > (1 if needs_prefetch else 16) else 1
            return pieces * step / _LINE * _NEXT_LINE * crowded * access.share
        lines = pieces * math.ceil(piece / _LINE) * access.share
        if step >= SCATTERED / 1e3:
            return lines * (whole > _L1) * _FAR_LINE_IN_L2
        touched = lines * _LINE * math.prod(x.trips for x in loops if x.bit in access.strides)
        if loops and touched <= _L1 / 2 and not access.axes >> schedule.rounds_axis & 1:
            return lines * _NEXT_LINE / min(schedule.rounds, 8)
        if not loops and self.facts.compulsory:
            return lines * _FAR_LINE_IN_MEMORY
        return lines * (_FAR_LINE_IN_L2 if loops and touched <= _L2 / 8 else _FAR_LINE)
