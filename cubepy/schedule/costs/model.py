"""The cost model: predicts a schedule's time on a GPU, without building any code.

The time is the launch's cost plus a smooth maximum of six bounds: the device's memory, its L2
cache, each multiprocessor's L1 cache and issue slots, the latency that too few threads leave
unhidden, and atomics. Each bound is a weighted sum of counts from `usage`, in clock cycles.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.schedule.costs.options import Options
from cubepy.schedule.costs.staged_usage import StagedUsage
from cubepy.schedule.costs.traffic import PLANE
from cubepy.schedule.costs.usage import OneByOne, Usage
from cubepy.schedule.rewrites.cubes import reach
from cubepy.support.arithmetic import ceil_div

LAUNCH_CYCLES = 3500
MOST_OPERATIONS = 4500  # after unrolling and jamming: more take too long to compile
_LEAST_REGISTERS, _MOST_REGISTERS = 22, 255  # of a thread
_REGISTERS, _CUBES = 1 << 16, 32  # of a multiprocessor
_MOST_SHARED = 100 << 10  # bytes of a cube: the L1 cache gets what cubes leave
_RESERVED_SHARED = 1024  # bytes, for each cube


class Terms(NamedTuple):
    """What a schedule's time depends on. Counts are for the busiest multiprocessor."""

    memory: float  # cycles at the nominal bandwidth
    loaded_segments: float  # contiguous pieces of memory, divided by that bandwidth
    stored_segments: float
    requests: float  # planes' loads and stores, divided by that bandwidth
    repeats: float  # `memory` again for each doubling of the runs or rows that a thread takes
    loaded_sectors: float  # through the L2 cache
    loaded_again: float  # that the L1 cache may have lost
    stored_sectors: float
    stored_again: float  # sectors that are stored a part at a time
    stored_lines: float
    l1: float
    l1_gathered: float
    l1_shared: float
    instructions: float  # of whole planes
    addresses: float
    crowded: float  # issue slots that go unused while few of a cube's planes have work
    cubes: float
    latency: float  # of all the waves of cubes
    waves: float
    slowest_cube: float
    longest_row: float  # a ragged row of the usual length; its weight stands for the skew
    atomics: float
    # These parts of the bounds overlap with nothing.
    exposed_atomics: float
    exposed_latency: float
    exposed_l1: float
    # These add a share to the whole time.
    tail: float  # the device fills and drains
    few_cubes: float  # whose phases do not overlap
    waiting: float  # at barriers, with few other cubes to run
    large_cubes: float
    slow_edges: float  # edge cubes that run unit by unit: their share of all cubes' latency
    spills: float
    operations: float  # (IR operations / 1000) ** 2: long code is slow to compile and to fetch
    masked_operations: float
    units: float  # of a thread
    staged: float
    ragged: float  # 1 if the cube stages ragged rows end to end
    smoothness: float = 1  # its weight is the exponent of the maximum


# Fitted to timings on an H100, by `python -m benchmarks.plain.calibrate`.
WEIGHTS = Terms(
    memory=1,
    loaded_segments=13,
    stored_segments=33,
    requests=0.96,
    repeats=0.1,
    loaded_sectors=0.62,
    loaded_again=0.46,
    stored_sectors=0.6,
    stored_again=3.2,
    stored_lines=1.2,
    l1=0.54,
    l1_gathered=0.3,
    l1_shared=0.98,
    instructions=0.2,
    addresses=1.4,
    crowded=0.09,
    cubes=34,
    latency=0.83,
    waves=1100,
    slowest_cube=0.3,
    longest_row=120,
    atomics=0.65,
    exposed_atomics=0.39,
    exposed_latency=0.046,
    exposed_l1=0.059,
    tail=0.28,
    few_cubes=0.028,
    waiting=0.04,
    large_cubes=0.011,
    slow_edges=0.25,
    spills=0.2,
    operations=0.01,
    masked_operations=0.092,
    units=0.0026,
    staged=0.0092,
    ragged=0.27,
    smoothness=2.8,
)


class Estimate(NamedTuple):
    seconds: float
    bound: str  # what takes the longest
    registers: int = 0


def estimate(
    options: Options, schedule: Schedule, target: Target, as_written: bool = False
) -> Estimate | None:
    """None if the schedule would not fit on the device."""
    if not (found := terms_of(options, schedule, target, as_written)):
        return None
    cycles, bounds = weigh(found[0], WEIGHTS)
    return Estimate(cycles / target.figures.clock, max(bounds, key=bounds.__getitem__), found[1])


def weigh(terms: Terms, weights: Terms) -> tuple[float, dict[str, float]]:
    """The cycles, and each bound. It only does arithmetic, so calibration can pass arrays."""
    x = Terms._make(map(operator.mul, terms, weights))
    stored = x.stored_sectors + x.stored_again + x.stored_lines
    bounds = {
        "memory": x.memory + x.loaded_segments + x.stored_segments + x.requests + x.repeats,
        "the L2 cache": x.loaded_sectors + x.loaded_again + stored,
        "the L1 cache": x.l1 + x.l1_gathered + x.l1_shared,
        "instructions": x.instructions + x.addresses + x.crowded + x.cubes,
        "latency": x.latency + x.waves + x.slowest_cube + x.longest_row,
        "atomics": x.atomics,
    }
    power = x.smoothness
    cycles = sum([bound**power for bound in bounds.values()]) ** (1 / power)
    cycles += x.exposed_atomics + x.exposed_latency + x.exposed_l1
    lost = x.tail + x.few_cubes + x.waiting + x.large_cubes + x.slow_edges + x.spills
    lost += x.operations + x.masked_operations + x.units + x.staged + x.ragged
    return cycles * (1 + lost) + LAUNCH_CYCLES, bounds


def terms_of(
    options: Options, schedule: Schedule, target: Target, as_written: bool = False
) -> tuple[Terms, int] | None:
    """The terms, and a thread's registers. None if the schedule would not fit on the device."""
    versions, device = _versions(options, schedule, as_written), target.figures
    registers = _LEAST_REGISTERS + max(x.registers for x in versions)
    cube_threads, units = schedule.threads, schedule.units
    most_registers = min(_MOST_REGISTERS, _REGISTERS // cube_threads)
    shared, operations = max(x.shared for x in versions), sum(x.operations for x in versions)
    copies = units * schedule.unroll > 1 or len(versions) > 1
    most_operations = MOST_OPERATIONS * device.compiled_share
    # One unit may need more registers than there are. It then spills less than it would as written.
    may_spill = not copies and most_registers == _MOST_REGISTERS
    too_large = registers > most_registers * (1 + may_spill)
    # `operations` is fitted, and can be far too low. The exact count bounds what it lets through.
    too_large |= copies and max(operations, sum(x.copied for x in versions)) > most_operations
    if shared > min(target.most_shared, _MOST_SHARED) or (too_large and not as_written):
        return None
    spills = max(registers / most_registers - 0.8, 0)
    registers, planes = min(registers, most_registers), ceil_div(cube_threads, PLANE)
    threads = min(_REGISTERS / registers, device.threads)
    by_shared = device.shared_bytes / (shared + _RESERVED_SHARED)
    resident = max(int(min(threads / PLANE / planes, by_shared, _CUBES)), 1)

    cubes, interior = _cubes(options, schedule, versions[0].table.active)
    shares = [interior, 1 - interior] if schedule.interior else [1.0]
    masked_operations = sum(x.operations for x in versions if x.masked)
    if len(versions) < len(shares):
        versions.append(OneByOne(options, schedule))
    run = [(share, x) for share, x in zip(shares, versions, strict=True) if share]
    mean = _mean(run)

    turns = ceil_div(cubes, device.processors)  # cubes that the busiest multiprocessor runs
    waves = turns / resident + 0.5 if turns > resident else 1
    through_l2 = max(cubes / device.processors, turns / 3)  # one multiprocessor may take more
    moved = versions[0].moved(min(cubes, resident * device.processors), device.cache_bytes)
    repeats = units if schedule.spread else math.prod(x.repeats for x in schedule.axes)
    repeats = 1 if options.counters else repeats  # tickets keep a thread's stores together
    slow_edges = sum(share * x.latency for share, x in run if isinstance(x, OneByOne))
    terms = Terms(
        memory=moved.bytes / device.memory_bytes,
        loaded_segments=moved.loaded_segments / device.memory_bytes,
        stored_segments=moved.stored_segments / device.memory_bytes,
        requests=mean.addresses * planes * cubes / device.memory_bytes,
        loaded_sectors=mean.loaded * through_l2,
        loaded_again=mean.loaded_again * through_l2,
        stored_sectors=mean.stored * through_l2,
        stored_again=mean.stored_again * through_l2,
        stored_lines=mean.stored_lines * through_l2,
        l1=mean.l1 * planes * turns,
        l1_gathered=mean.l1_gathered * planes * turns,
        l1_shared=mean.l1_shared * planes * turns,
        instructions=mean.instructions * planes * turns,
        addresses=mean.addresses * planes * turns,
        crowded=mean.crowded * planes * turns,
        cubes=turns,
        latency=mean.latency * waves,
        waves=waves,
        slowest_cube=max(x.latency for _, x in run),
        longest_row=versions[0].longest_row,
        atomics=mean.atomics * cubes,
        exposed_atomics=mean.atomics * cubes,
        exposed_latency=mean.latency * waves,
        exposed_l1=(mean.l1 + mean.l1_shared) * planes * turns,
        tail=min(resident * device.processors / cubes, 1),
        few_cubes=1 / resident,
        waiting=versions[0].has_barriers / resident,
        large_cubes=cube_threads / 1024,
        slow_edges=slow_edges / mean.latency if slow_edges else 0,
        spills=min(spills, 0.2) if as_written else spills,
        operations=(operations / 1000) ** 2,
        masked_operations=masked_operations / 1000,
        units=(units * schedule.rounds) ** 0.5,
        repeats=moved.bytes / device.memory_bytes * math.log2(repeats),
        staged=bool(schedule.staging.panels),
        ragged=schedule.staging.segments,
    )
    return terms, round(registers)


def _mean(run: list[tuple[float, Usage]]) -> Usage:
    """The first version, with the counts of an average cube. Each comes with its share of cubes."""
    if len(run) == 1:
        return run[0][1]
    mean = copy.copy(run[0][1])
    for name in Usage.AVERAGED:
        setattr(mean, name, sum([share * getattr(x, name) for share, x in run]))
    return mean


def _versions(options: Options, schedule: Schedule, as_written: bool) -> list[Usage]:
    if as_written:  # it keeps its checks, and its compiler unrolls its loops a little
        return [Usage(options, options.masked, schedule._replace(unroll=4), True, as_written)]
    kind = StagedUsage if schedule.staging.panels else Usage
    found = [kind(options, options.interior, schedule, False)] if schedule.interior else []
    return found + ([kind(options, options.masked, schedule, True)] if schedule.masked else [])


def _cubes(options: Options, schedule: Schedule, active: Sequence[int]) -> tuple[int, float]:
    """How many there are, and the share of them that touches no edge."""
    cubes, interior = schedule.parts, 1.0
    for n, (units, covered) in enumerate(zip(active, reach(schedule), strict=True)):
        count = ceil_div(units, covered)
        edges = 2 if options.borders >> n & 1 else int(covered > 1 and not options.fits(n, covered))
        cubes, interior = cubes * count, interior * max(count - edges, 0) / count
    return cubes, interior
