"""What the CPU's cost model needs of a nest beyond its access tables, whatever the schedule."""

from __future__ import annotations

import math
from typing import NamedTuple

from cubepy.analysis.dependence import LOADED, LOOPED, ends_early
from cubepy.ir.nodes import UNBOUNDED, Op, Value
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.schedule.costs.options import Options
from cubepy.schedule.costs.table import Loop, Table
from cubepy.schedule.cpu.fuse import fusable
from cubepy.schedule.cpu.machine import CLOCK, L3, Machine
from cubepy.schedule.cpu.pack import Operand, find_operands
from cubepy.schedule.cpu.tickets import reservable
from cubepy.schedule.cpu.uneven import uneven_loops
from cubepy.schedule.cpu.widen import widenable

_MEMORY_BYTES = 4  # that one core gets from memory in a cycle

# How many more trips a plane makes than its average lane, where data decide: in loops whose counts
# come from memory, in searches, which end at a hit, and in loops that run until they converge.
_RAGGED, _SEARCH, _CONVERGING = 3.0, 5.0, 1.3


class LoopFacts(NamedTuple):
    divergence: float  # if its lanes disagree on it
    divisions: int  # of integers, which vectors lack
    is_vectorised: bool  # by LLVM, if it runs in one lane


class Facts:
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
        self.widened = [  # the loads, by the axis of the lanes
            {
                cast.args[0].op
                for table in tables
                for casts in widenable(table.function, table.dependence, axis).values()
                for cast in casts
            }
            for axis in range(len(options.masked.active))
        ]
        self.takes_tickets = any(self.reserved)
        # Cycles for the items that each unit has to itself, if there are too many for the caches.
        active = options.masked.active
        axes = sum(1 << n for n, units in enumerate(active) if units > 1)
        own = [x.size for x in options.masked.body.accesses if axes & ~sum(x.strides) == 0]
        moved = sum(own) * math.prod(active)
        self.compulsory = moved / _MEMORY_BYTES if moved > L3 else 0
        self.trips = {x.op: x for x in self.loops}

    def with_memory(self, seconds: float) -> float:
        """With the wait for memory that no schedule avoids, which overlaps with the work."""
        return math.hypot(seconds, self.compulsory / CLOCK / self.machine.threads)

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
