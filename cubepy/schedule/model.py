"""The cost model: predicts a schedule's time on a GPU, without building any code.

The time is the launch's cost plus a smooth maximum of six bounds: the device's memory, its L2
cache, each multiprocessor's L1 cache and issue slots, the latency that too few threads leave
unhidden, and atomics. Each bound is a weighted sum of counts from `usage`, in clock cycles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.schedule.cubes import reach
from cubepy.schedule.options import Options
from cubepy.schedule.traffic import PLANE
from cubepy.schedule.usage import OneByOne, Usage
from cubepy.support.arithmetic import ceil_div

LAUNCH_CYCLES = 3500
MOST_OPERATIONS = 4500  # after unrolling and jamming: more take too long to compile
_LEAST_REGISTERS, _MOST_REGISTERS = 22, 255  # of a thread
_REGISTERS, _CUBES = 1 << 16, 32  # of a multiprocessor
_RESERVED_SHARED = 1024  # bytes, for each cube


class Terms(NamedTuple):
    """What a schedule's time depends on. Counts are for the busiest multiprocessor."""

    memory: float  # cycles at the nominal bandwidth
    loaded_segments: float  # contiguous pieces, over that bandwidth
    stored_segments: float
    loaded_sectors: float  # through the L2 cache
    stored_sectors: float
    stored_again: float  # sectors that are stored a part at a time
    stored_lines: float
    l1: float
    l1_shared: float
    instructions: float  # of whole planes
    addresses: float
    crowded: float
    cubes: float
    latency: float  # of all the waves of cubes
    waves: float
    slowest_cube: float
    longest_row: float
    atomics: float
    # These add a share to the whole time.
    tail: float  # the device fills and drains
    few_cubes: float  # whose phases do not overlap
    large_cubes: float
    spills: float
    operations: float  # in thousands: they take time to compile and to fetch
    masked_operations: float
    units: float  # of a thread
    smoothness: float = 1  # its weight is the exponent of the maximum


# Fitted to timings on an H100, by `python -m benchmarks.plain.calibrate`.
WEIGHTS = Terms(
    memory=1,
    loaded_segments=9,
    stored_segments=13,
    loaded_sectors=0.93,
    stored_sectors=0.62,
    stored_again=2.7,
    stored_lines=1.3,
    l1=0.4,
    l1_shared=1.2,
    instructions=0.2,
    addresses=1.2,
    crowded=0.099,
    cubes=30,
    latency=1.1,
    waves=360,
    slowest_cube=0.3,
    longest_row=20,
    atomics=1.8,
    tail=0.11,
    few_cubes=0.011,
    large_cubes=0.0069,
    spills=0.21,
    operations=0.046,
    masked_operations=0.082,
    units=0.0032,
    smoothness=2.7,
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
    x = Terms(*(term * weight for term, weight in zip(terms, weights, strict=True)))
    bounds = {
        "memory": x.memory + x.loaded_segments + x.stored_segments,
        "the L2 cache": x.loaded_sectors + x.stored_sectors + x.stored_again + x.stored_lines,
        "the L1 cache": x.l1 + x.l1_shared,
        "instructions": x.instructions + x.addresses + x.crowded + x.cubes,
        "latency": x.latency + x.waves + x.slowest_cube + x.longest_row,
        "atomics": x.atomics,
    }
    cycles = sum(bound**x.smoothness for bound in bounds.values()) ** (1 / x.smoothness)
    lost = x.tail + x.few_cubes + x.large_cubes + x.spills
    lost += x.operations + x.masked_operations + x.units
    return cycles * (1 + lost) + LAUNCH_CYCLES, bounds


def terms_of(
    options: Options, schedule: Schedule, target: Target, as_written: bool = False
) -> tuple[Terms, int] | None:
    """With a thread's registers. None if the schedule would not fit on the device."""
    versions, device = _versions(options, schedule, as_written), target.figures
    registers = _LEAST_REGISTERS + max(x.registers for x in versions)
    most_registers = min(_MOST_REGISTERS, _REGISTERS // schedule.threads)
    shared, operations = max(x.shared for x in versions), sum(x.operations for x in versions)
    too_large = operations > MOST_OPERATIONS or registers > most_registers
    if shared > target.shared_bytes or (too_large and not as_written):
        return None
    registers, planes = min(registers, most_registers), ceil_div(schedule.threads, PLANE)
    threads = min(_REGISTERS / registers, device.threads)
    by_shared = target.most_shared / (shared + _RESERVED_SHARED)
    resident = max(int(min(threads / PLANE / planes, by_shared, _CUBES)), 1)

    cubes, interior = _cubes(options, schedule, versions[0].table.active)
    shares = [interior, 1 - interior] if schedule.interior else [1.0]
    masked_operations = sum(x.operations for x in versions if x.masked)
    if len(versions) < len(shares):
        versions.append(OneByOne(options, schedule))
    run = [(share, x) for share, x in zip(shares, versions, strict=True) if share]

    def mean(name: str) -> float:
        return float(sum(share * getattr(x, name) for share, x in run))

    turns = ceil_div(cubes, device.processors)
    waves = turns / resident + 0.5 if turns > resident else 1
    through_l2 = max(cubes / device.processors, turns / 3)  # one multiprocessor may take more
    moved = versions[0].moved(min(cubes, resident * device.processors), device.cache_bytes)
    terms = Terms(
        memory=moved.bytes / device.memory_bytes,
        loaded_segments=moved.loaded_segments / device.memory_bytes,
        stored_segments=moved.stored_segments / device.memory_bytes,
        loaded_sectors=mean("loaded") * through_l2,
        stored_sectors=mean("stored") * through_l2,
        stored_again=mean("stored_again") * through_l2,
        stored_lines=mean("stored_lines") * through_l2,
        l1=mean("l1") * planes * turns,
        l1_shared=mean("l1_shared") * planes * turns,
        instructions=mean("instructions") * planes * turns,
        addresses=mean("addresses") * planes * turns,
        crowded=mean("crowded") * planes * turns,
        cubes=turns,
        latency=mean("latency") * waves,
        waves=waves,
        slowest_cube=max(x.latency for _, x in run),
        longest_row=versions[0].longest_row,
        atomics=mean("atomics") * cubes,
        tail=min(resident * device.processors / cubes, 1),
        few_cubes=1 / resident,
        large_cubes=schedule.threads / 1024,
        spills=max(registers / most_registers - 0.8, 0),
        operations=operations / 1000,
        masked_operations=masked_operations / 1000,
        units=(schedule.units * schedule.rounds) ** 0.5,
    )
    return terms, round(registers)


def _versions(options: Options, schedule: Schedule, as_written: bool) -> list[Usage]:
    if as_written:  # it keeps its checks, and its compiler unrolls its loops a little
        return [Usage(options, options.masked, schedule._replace(unroll=4), True, as_written)]
    found = [Usage(options, options.interior, schedule, False)] if schedule.interior else []
    return found + ([Usage(options, options.masked, schedule, True)] if schedule.masked else [])


def _cubes(options: Options, schedule: Schedule, active: Sequence[int]) -> tuple[int, float]:
    """How many there are, and the share of them that touches no edge."""
    cubes, interior = 1, 1.0
    for n, (units, covered) in enumerate(zip(active, reach(schedule), strict=True)):
        count = ceil_div(units, covered)
        edges = 2 if options.borders >> n & 1 else int(covered > 1 and not options.fits(n, covered))
        cubes, interior = cubes * count, interior * max(count - edges, 0) / count
    return cubes, interior
