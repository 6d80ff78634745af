"""Searches for the schedule that the cost model likes best. No code is built or timed.

A `Family` fixes the discrete choices: the order of the axes, and which loops are spread or staged.
Within one, hill climbing doubles and halves the sizes until the prediction stops improving.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cubepy.analysis.expressions import interval
from cubepy.ir.facts import THREADS, WIDE_ACCESS
from cubepy.ir.schedules import ITEMS, TRIPS, Factors, Panel, Schedule, SpreadLoop, Staging
from cubepy.schedule.costs.model import Estimate, estimate
from cubepy.schedule.costs.options import RUN, Chain, Options, subsets
from cubepy.schedule.costs.table import Access, Loop
from cubepy.schedule.costs.traffic import PLANE
from cubepy.schedule.rewrites.cubes import cube_counts, reach
from cubepy.support.arithmetic import (
    ceil_div,
    is_power_of_two,
    next_power_of_two,
    previous_power_of_two,
)

Knobs = dict[tuple[str, int], int]  # each is a size, under its name and its axis or level
_MOST = {"width": 16, "repeats": 32, "unroll": 32, "run": 16, "runs": 16, "depth": 4096}
_MOST |= {"buffers": 2, "rounds": 64, "threads": 1024, "lanes": 1024, "parts": 512}
_MOST_UNITS, _MOST_COVERED, _LARGEST_TABLE = 128, 1 << 16, 8192
_FEW_REGISTERS, _MANY_REGISTERS, _LONG_AXIS = 70, 140, 64
_USUAL_THREADS = 512  # on a multiprocessor, if each has as many registers as that range needs
_WAYS_TO_SHRINK = (
    ("depth",),
    ("lanes",),
    ("width", "unroll"),
    ("depth", "width", "unroll"),
)
_GAIN = 0.997  # a step must gain more than the model's noise


class Candidate(NamedTuple):
    estimate: Estimate
    schedule: Schedule


@dataclass(frozen=True, eq=False)
class Family:
    options: Options
    base: Schedule  # with the choices that are not sizes
    chains: tuple[Chain, ...] = ()
    staged: tuple[tuple[Loop, frozenset[tuple[int, bool]]], ...] = ()
    in_parts: bool = False  # several cubes share the loop

    def start(self) -> Knobs:
        """Cubes of a usual size, in which a thread has one unit."""
        options, base, target = self.options, self.base, self.options.target
        knobs: Knobs = {}
        room = min(THREADS, target.max_units)
        levels = max(map(len, self.chains), default=int(bool(self.staged)))
        for level in range(levels):
            knobs["lanes", level] = 1 if level else self._first_lanes()
        if self.chains and base.lanes_first:  # enough to keep a row in registers, if that can be
            longest = max(chain[-1].trips for chain in self.chains)
            knobs["lanes", 0] = min(
                max(next_power_of_two(int(longest) // 16), 2),
                room if len(self.chains) == 1 else options.target.max_units,
            )
        if self.chains:
            knobs |= {("run", 0): 4 if base.lanes_first else 1, ("runs", 0): 4}
        room = max(room // knobs.get(("lanes", 0), 1), 1)
        blocked = 0 if len(base.order) > 1 else 2
        for n in base.order:
            extent = next_power_of_two(options.masked.active[n])
            last = n == base.order[-1]
            knobs["threads", n] = min(extent, room if last else 16 if self.staged else PLANE, room)
            room //= knobs["threads", n]
            if not options.has_local_memory:
                shares = options.reused >> n & 1 and options.masked.active[n] >= _LONG_AXIS
                knobs["width", n], knobs["repeats", n] = 4 if shares and blocked < 2 else 1, 1
                blocked += bool(shares)
        if base.staging.runs and (sharing := [n for n in base.order if options.reused >> n & 1]):
            knobs |= {("threads", n): 2 * PLANE if n == sharing[0] else 1 for n in base.order}
        if base.exchanges:  # square tiles
            along = base.staging.panels[0].along
            knobs = dict.fromkeys(knobs, 1) | {("threads", base.order[0]): PLANE}
            knobs |= {("threads", along): 4, ("width", along): PLANE // 4}
        threads = math.prod(n for (name, _), n in knobs.items() if name in ("threads", "lanes"))
        widened = ("lanes", 0) if levels else ("threads", base.order[0])
        knobs[widened] *= ceil_div(PLANE, threads)  # a launch of a few units still needs a plane
        spread = {loop for chain in self.chains for loop in chain}
        if any(x.is_unrolled and x not in spread for x in options.masked.loops.values()):
            knobs["unroll", 0] = 4 if self.staged else 1
        if self.staged:
            depth = 1024 if base.staging.segments else 8 if blocked and len(base.order) > 1 else 64
            depth = 8 if base.staging.runs else depth
            knobs |= {("depth", 0): depth, ("buffers", 0): 2}
        if base.table:
            knobs["rounds", 0] = 8
        if self.in_parts:
            each = enumerate(options.masked.active)
            groups = math.prod(ceil_div(units, knobs["threads", n]) for n, units in each)
            parts = next_power_of_two(2 * target.figures.processors // groups)
            most = min(int(self.chains[0][0].trips), _MOST["parts"])
            knobs["parts", 0] = previous_power_of_two(max(min(parts, most), 2))
        return knobs

    def _first_lanes(self) -> int:
        """Where each unit has a row to itself, other threads help to fetch it."""
        if self.chains:
            return 8
        return (
            1
            if len(self.base.order) > 1 or self.base.staging.segments or not self.options.own_rows
            else 8
        )

    def schedule(self, knobs: Knobs) -> Schedule | None:
        """None if the sizes do not go together."""
        options, target, get = self.options, self.options.target, knobs.get
        axes = tuple(
            Factors(knobs["threads", n], get(("width", n), 1), get(("repeats", n), 1))
            for n in range(len(self.base.order))
        )
        lanes = [size for (name, _), size in knobs.items() if name == "lanes"]
        schedule = self.base._replace(
            axes=axes,
            unroll=get(("unroll", 0), 1),
            lanes=math.prod(lanes),
            spread=tuple(x for chain in self.chains for x in _spread(chain, lanes, knobs)),
            parts=get(("parts", 0), 1),
            rounds=get(("rounds", 0), 1),
            sliding=options.sliding(axes)
            if self.base.masked and not self.base.staging.segments
            else 0,
        )
        most = min(target.max_units, target.max_dim[0])
        if not min(PLANE, most) <= schedule.threads <= most or schedule.units > _MOST_UNITS:
            return None
        if max(reach(schedule)) > _MOST_COVERED or 0 < schedule.table < schedule.threads:
            return None
        if self.chains and schedule.lanes == 1:
            return None
        if self.in_parts and not options.has_room_for_parts(schedule, self.chains[0][0]):
            return None
        if (self.staged or schedule.exchanges) and not all(is_power_of_two(x.covers) for x in axes):
            return None
        if self.staged:
            if knobs["depth", 0] < schedule.unroll:
                return None
            staging = self.base.staging._replace(
                panels=self._all_panels, depth=knobs["depth", 0], buffers=knobs["buffers", 0]
            )
            schedule = schedule._replace(staging=staging)
        return schedule

    @functools.cached_property
    def _all_panels(self) -> tuple[Panel, ...]:
        return tuple(x for loop, groups in self.staged for x in self._panels(loop, groups))

    def _panels(self, loop: Loop, groups: frozenset[tuple[int, bool]]) -> Iterator[Panel]:
        """A panel is filled along whatever is closest together in its tensors."""
        table = self.options.masked
        staged = self.options.cut(loop, self.base.staging, groups)
        for (axes, stores, run), (work, _) in staged.producers.items():
            if run > 1:
                width = math.gcd(run, *(_widest(x, RUN) for x in work.accesses if RUN in x.exact))
                yield Panel(loop.number, axes, ITEMS, width, run=run)
                continue
            variables = {loop.bit: TRIPS} | {1 << n: n for n in self.base.order if axes >> n & 1}
            moving = [x for x in work.accesses if loop.bit in x.strides]
            bit = min(
                variables, key=lambda v: sum(min(abs(x.strides.get(v, 0)), 64) for x in moving)
            )
            edge = loop.multiple if bit == loop.bit else table.edge_multiples[variables[bit]]
            wide = [_widest(x, bit) for x in moving if abs(x.exact.get(bit, 0)) == 1]
            yield Panel(
                loop.number, axes, variables[bit], math.gcd(max(wide, default=1), edge), stores
            )

    def moves(self, knobs: Knobs, pairs: bool) -> Iterator[Knobs]:
        """Each size doubled or halved; or with `pairs`, one doubled and another halved."""
        options, table = self.options, self.options.masked
        if not pairs:
            for key, size in knobs.items():
                if 2 * size <= _MOST[key[0]] and is_power_of_two(size):
                    yield {key: 2 * size}
                if size > 1:
                    yield {key: size // 2 if is_power_of_two(size) else 1}
                if key[0] == "width" and size != (extent := table.active[key[1]]) <= _MOST["width"]:
                    if options.fits(key[1], extent):
                        yield {key: extent, ("threads", key[1]): 1, ("repeats", key[1]): 1}
                if key[0] in ("width", "unroll", "run") and size == 1:
                    yield {key: 4}
            return
        threads = [key for key in knobs if key[0] in ("threads", "lanes")]
        units = [key for key in knobs if key[0] in ("width", "repeats", "unroll", "run", "runs")]
        traded = [*itertools.permutations(threads, 2), *itertools.permutations(units, 2)]
        for x, y in itertools.product(units, threads):
            along_trips = x[0] in ("unroll", "run", "runs")
            traded += [(x, y), (y, x)] * (
                y[0] == "lanes" if along_trips else y == ("threads", x[1])
            )
        traded += [(("depth", 0), y) for y in threads if self.staged]
        for y in threads * self.in_parts:
            traded += [(("parts", 0), y), (y, ("parts", 0))]
        for up, down in traded:
            whole = is_power_of_two(knobs[up] * knobs[down])
            if whole and knobs[down] > 1 and 2 * knobs[up] <= _MOST[up[0]]:
                yield {up: 2 * knobs[up], down: knobs[down] // 2}


def _widest(access: Access, variable: int) -> int:
    others = [step for v, step in access.exact.items() if v != variable]
    return min(math.gcd(access.multiple, *others), max(WIDE_ACCESS // access.size, 1))


def _spread(chain: Chain, lanes: list[int], knobs: Knobs) -> Iterator[SpreadLoop]:
    """From the innermost loop. Runs that it has no use for go to the loop around it."""
    runs = knobs["runs", 0]
    for level, loop in enumerate(reversed(chain)):
        threads = math.prod(lanes[level:]) if loop is chain[0] else lanes[level]
        width = 1 if level else knobs["run", 0]
        needed = ceil_div(max(loop.most, 1), threads * width) if loop.most is not None else runs + 1
        yield SpreadLoop(loop.number, Factors(threads, width, min(needed, runs)), needed <= runs)
        runs = previous_power_of_two(runs // needed) if needed <= runs else 1


def families(options: Options, base: Schedule) -> Iterator[Family]:
    orders = list(_orders(options))
    versions = [(True, False), (False, True)] + [(True, True)] * bool(
        options.borders or options.windows
    )
    if options.masked.loops and not (options.borders or options.windows):
        versions = versions[1:]
    for order, (interior, masked) in itertools.product(orders, versions):
        for table in {0, _table_size(options)}:
            yield Family(
                options, base._replace(order=order, interior=interior, masked=masked, table=table)
            )
    for order in orders if not options.has_local_memory else ():
        if panels := tuple(_exchanged(options, order[0])):
            staging = Staging(panels, depth=1)
            yield Family(
                options, base._replace(order=order, interior=False, masked=True, staging=staging)
            )
    for order, chains in itertools.product(orders, [(), *options.spreads()]):
        shared = base._replace(order=order, interior=False, masked=True)
        spread = {op for chain in chains for op in chain[0].op.walk()}
        loops = [loop for loop in options.stageable if loop.op not in spread]
        for first in (True, False) if chains else ():
            yield Family(options, shared._replace(lanes_first=first), chains)
            if options.allows_parts(chains):
                yield Family(options, shared._replace(lanes_first=first), chains, in_parts=True)
        for staging, staged in _stagings(options, loops):
            own = shared._replace(lanes_first=bool(chains), staging=staging)
            yield Family(options, own, chains, staged)


def _exchanged(options: Options, fastest: int) -> Iterator[Panel]:
    for access, axis in options.crossing(fastest).items():
        wide = _widest(access, 1 << axis) if 1 << axis in access.exact else 1
        width = math.gcd(wide, options.masked.edge_multiples[axis])
        if (tensor := access.buffer.argument) is not None:
            yield Panel(None, access.axes, axis, width, tensor=tensor)


def _stagings(
    options: Options, loops: list[Loop]
) -> Iterator[tuple[Staging, tuple[tuple[Loop, frozenset[tuple[int, bool]]], ...]]]:
    """Those that differ in what they stage."""
    seen = set()
    kinds = [Staging(level=n, segments=x) for x in (False, True) for n in range(3)]
    for staging in (*kinds, Staging(runs=True)) if loops else ():
        groups = {loop: options.groups(loop, staging) for loop in loops}
        for chosen in subsets(sorted({group for own in groups.values() for group in own})):
            staged = tuple((x, own) for x in loops if (own := chosen.intersection(groups[x])))
            cuts = [options.cut(loop, staging, own) for loop, own in staged]
            work = tuple(
                (tuple(x.producers), round(sum(x.consumer.instructions.values()))) for x in cuts
            )
            if (staging.segments, work) not in seen:
                seen.add((staging.segments, work))
                yield staging, staged


def _orders(options: Options) -> Iterator[tuple[int, ...]]:
    """Neighbouring threads go along an axis on which some tensor is consecutive."""
    table = options.masked
    accesses = list(table.body.all_accesses())

    def closeness(axis: int) -> float:
        strides = [(abs(x.strides.get(1 << axis, 0)), n, x.op.name) for x, n in accesses]
        total = sum(n * (1 + (kind != "load") / 8) / max(s, 1) for s, n, kind in strides if s)
        return total if table.active[axis] > 1 else -1

    order = sorted(range(len(table.active)), key=closeness, reverse=True)
    yield tuple(order)
    if len(order) > 1 and any(0 < abs(x.strides.get(1 << order[1], 0)) <= 4 for x, _ in accesses):
        yield order[1], order[0], *order[2:]


def _table_size(options: Options) -> int:
    items = max((options.masked.items(op.buffer) for op in options.privatisable), default=0)
    return max(next_power_of_two(items), THREADS) if 0 < items <= _LARGEST_TABLE else 0


class Climber:
    """Hill climbing within one family. It keeps every schedule that it has scored."""

    def __init__(self, family: Family) -> None:
        self.family, self.knobs = family, family.start()
        self.scored: dict[Schedule, Estimate | None] = {}
        self._seconds: dict[tuple[int, ...], float] = {}  # by the knobs, which keep their order
        self.seconds = self.score(self.knobs)
        if self.seconds == math.inf:  # any step that makes it fit is a gain
            smaller = [self._shrunk(names) for names in _WAYS_TO_SHRINK]
            self.knobs = min(smaller, key=self.score)
            self.seconds = self.score(self.knobs)

    def _shrunk(self, names: tuple[str, ...]) -> Knobs:
        """Halves the sizes with these names until the schedule fits, or they can go no lower."""
        knobs, least = self.knobs, {"depth": 4}
        while self.score(knobs) == math.inf:
            own = ((key, size) for key, size in knobs.items() if key[0] in names)
            if not (change := {key: n // 2 for key, n in own if n > least.get(key[0], 1)}):
                break
            knobs = knobs | change
        return knobs

    def score(self, knobs: Knobs) -> float:
        if (key := tuple(knobs.values())) not in self._seconds:
            schedule, options = self.family.schedule(knobs), self.family.options
            if schedule and schedule not in self.scored:
                self.scored[schedule] = estimate(options, schedule, options.target)
            found = self.scored[schedule] if schedule else None
            self._seconds[key] = found.seconds if found else math.inf
        return self._seconds[key]

    def _try(self, change: Knobs) -> bool:
        seconds = self.score(self.knobs | change)
        if better := seconds < self.seconds * _GAIN:
            self.knobs, self.seconds = self.knobs | change, seconds
        return better

    def step(self, pairs: bool) -> bool:
        """Takes the best move, and then those of the others that still help."""
        moves = [
            (self.score(self.knobs | x), n, x)
            for n, x in enumerate(self.family.moves(self.knobs, pairs))
        ]
        good = [change for seconds, _, change in sorted(moves) if seconds < self.seconds * _GAIN]
        return any([self._try(change) for change in good[:3]])

    def climb(self, steps: int, pairs: bool) -> None:
        for _ in range(steps):
            if not self.step(False) and not (pairs and self.step(True)):
                break

    def best(self, count: int) -> list[Candidate]:
        found = [(estimate, x) for x, estimate in self.scored.items() if estimate]
        best = sorted(found, key=lambda pair: pair[0].seconds)[:count]
        return [
            Candidate(estimate, finished(self.family.options, x, estimate)) for estimate, x in best
        ]


def finished(options: Options, schedule: Schedule, found: Estimate | None = None) -> Schedule:
    """The schedule, with the fields that follow from the others: `folded` and `resident`."""
    nest, target = options.nest, options.target
    counts = cube_counts(nest.domain, schedule)
    most = [interval(count, nest.units.grid, options.sizes)[1] for count in counts]
    folded = any(n > limit for n, limit in zip(most, target.max_count, strict=False))
    if not options.sizes:  # `Grid.folded` holds for cubes that cover at least 16 units along X
        folded = nest.units.grid.folded or (folded and reach(schedule)[0] < 16)
    # Left to itself, the driver may save registers by starting each load just before its use, or
    # take a few more than let a further cube fit.
    registers, resident = found.registers if found else 0, 0
    if registers > _MANY_REGISTERS:
        resident = 1
    elif registers > _FEW_REGISTERS:
        resident = _USUAL_THREADS // schedule.threads
    return schedule._replace(folded=folded, resident=resident)


def search(found: list[Family]) -> list[Climber]:
    """From the best. Families that fall far behind are dropped as the climb goes on."""
    climbers = [Climber(family) for family in found]
    for steps, pairs, behind, most in (
        (1, False, 3, 7),
        (2, False, 1.4, 4),
        (3, False, 1.1, 2),
        (6, True, 1, 0),
    ):
        for climber in climbers:
            climber.climb(steps, pairs)
        climbers.sort(key=lambda climber: climber.seconds)
        if most:
            climbers = [x for x in climbers[:most] if x.seconds <= behind * climbers[0].seconds]
    return climbers
