"""What a nest allows: which of its loops can be spread or staged, and which atomics aggregated."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import AXES, Dependence
from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import UNBOUNDED, Op
from cubepy.ir.notes import Declined
from cubepy.ir.schedules import Factors, Schedule, Sizes, Staging
from cubepy.ir.target import Target
from cubepy.schedule.costs.table import Access, Loop, Table, Work
from cubepy.schedule.nests import atomics
from cubepy.schedule.nests.nest import Nest
from cubepy.schedule.nests.normal_form import continues
from cubepy.schedule.nests.segments import counter_of
from cubepy.schedule.nests.speculation import has_span
from cubepy.schedule.rewrites.cubes import MOST_PART_WORDS, MOST_SHARING_CUBES
from cubepy.schedule.rewrites.cuts import cut_loop, for_segments, joined_terms
from cubepy.schedule.rewrites.exchange import can_exchange
from cubepy.schedule.rewrites.extremes import search_in
from cubepy.schedule.rewrites.panels import held_as
from cubepy.schedule.rewrites.spread import (
    can_be_shared_by_cubes,
    check_lanes_keep_apart,
    check_order_is_free,
)
from cubepy.support.arithmetic import ceil_div

_FAR = 8  # items
_FEW_UNITS = 4  # for each multiprocessor
RUN = 1 << 200  # the variable that walks a staged run's items; no loop has this bit
Chain = tuple[Loop, ...]  # loops that continue one another, from the outermost


class Staged(NamedTuple):
    """A loop's work, once it is cut into producers and a consumer."""

    # By a panel's axes, whether it holds stores, and its runs' length; with its values, by size.
    producers: dict[tuple[int, bool, int], tuple[Work, Counter[int]]]
    consumer: Work
    stores: bool
    chunked: bool  # the consumer only joins terms, in any order


class Options:
    """All that the search and the cost model know of one nest, for one class of sizes.

    `masked` and `interior` are the access tables of its two versions. `borders`, `windows` and
    `reused` are sets of axes, as bits.
    """

    def __init__(self, nest: Nest, sizes: Sizes, target: Target, interior: bool = True) -> None:
        """Without `interior` it saves the time of analysing that version."""
        self.nest, self.sizes, self.target = nest, sizes, target
        self.masked = self.interior = Table(nest.masked.function, nest.domain, sizes)
        self.borders = sum(1 << n for n, axis in enumerate(nest.domain.axes) if axis.low != 0)
        self.obstacles: list[Declined] = []  # why loops cannot be spread
        tables = [self.masked]
        if interior and nest.interior is not nest.masked:
            self.interior = Table(nest.interior.function, nest.domain, sizes)
            self.borders |= nest.interior.borders
            tables.append(self.interior)
        self.combined: dict[Op, int] = {}
        self.counters: list[Op] = []
        self.privatisable: list[Op] = []
        self.waited_for: list[Op] = []
        for table in tables:
            function, dependence = table.function, table.dependence
            own = [op for op in function.walk() if op.name == "atomic"]
            self.atomics = len(own)
            if own:
                every = (1 << len(nest.domain.axes)) - 1
                self.combined |= atomics.combinable(function, dependence, every)
                self.counters += atomics.counters(function, dependence, target)
                self.privatisable += atomics.privatisable(function, dependence, target)
                self.waited_for += [op for op in own if count_uses(function)[op.result]]
        self.tables = len({op.buffer for op in self.privatisable})
        self.has_local_memory = any(table.function.buffers_in("local") for table in tables)
        self._staged: dict[Hashable, Staged] = {}

    def fits(self, axis: int, covered: int) -> bool:
        """Whether cubes that cover so many units are sure to end where the domain does."""
        return self.masked.edge_multiples[axis] % covered == 0

    @functools.cached_property
    def windows(self) -> int:
        """The axes along which one unit's item is also its neighbour's."""
        found, accesses = 0, list(self.masked.body.all_accesses())
        most = max((times for _, times in accesses), default=0)
        for access in (access for access, times in accesses if times == most or times > 1):
            steps = [abs(stride) for stride in access.strides.values()]
            for variable, stride in access.strides.items() if has_span(access.op) else ():
                found |= variable * bool(access.halo[variable] or steps.count(abs(stride)) > 1)
        return found & AXES

    @functools.cached_property
    def reused(self) -> int:
        """The axes along which units load the same items in a loop."""
        loads = [x for x, times in self.masked.body.all_accesses() if times > 1]
        return functools.reduce(operator.or_, (AXES & ~x.axes for x in loads), 0)

    @functools.cached_property
    def own_rows(self) -> bool:
        """Whether some innermost loop loads other items for each unit."""
        inner = (loop for loop in self.masked.loops.values() if not loop.body.loops)
        return any(access.axes for loop in inner for access in loop.body.accesses)

    def sliding(self, axes: Sequence[Factors]) -> int:
        """Those of `windows` along which the domain's edge could fall among one thread's units."""
        return self.windows & sum(
            1 << n
            for n, axis in enumerate(axes)
            if axis.units > 1 and not self.fits(n, axis.covers)
            if axis.repeats > 1 or math.gcd(self.masked.edge_multiples[n], 16) % axis.width
        )

    def spreads(self) -> list[tuple[Chain, ...]]:
        """The ways to spread: over the outermost loops that allow it, and over the innermost."""
        found = []
        for outermost in (True, False) if not self.has_local_memory else ():
            chains = list(self._chains(self.masked.body, outermost))
            # A loop that stores may be what makes the lanes meet. Without it the rest may do.
            for kept in (chains, [x for x in chains if not _writes(x[0].op)]):
                try:
                    check_lanes_keep_apart(self.masked.function, [[x.op for x in c] for c in kept])
                except Declined as declined:
                    self.obstacles.append(declined)
                else:
                    found += [tuple(kept)] if kept and tuple(kept) not in found else []
                    break
        return found

    def _chains(self, work: Work, outermost: bool) -> Iterator[Chain]:
        for loop in (loop for loop in work.loops if loop.together):
            inner = list(self._chains(loop.body, outermost))
            chain = [loop]
            while len(chain) < 3 and (below := chain[-1].body.loops):
                if not continues(below[0].op, chain[-1].op) or not below[0].together:
                    break
                chain.append(below[0])
            try:
                if inner and not outermost and len(chain) == 1:
                    raise Declined("")
                if not self._can_rank(loop):
                    check_order_is_free(self.masked.function, loop.op)
                for other in chain[1:]:
                    check_order_is_free(self.masked.function, other.op)
            except Declined as declined:
                self.obstacles += [declined] * bool(declined.reason)
                yield from inner
            else:
                yield tuple(chain)

    def _can_rank(self, loop: Loop) -> bool:
        if self.target.has("simd"):  # its lanes have no quick 64-bit minimum
            return False
        return bool(search_in(self.masked.function, loop.op))

    def crossing(self, fastest: int) -> dict[Access, int]:
        """The loads that neighbours along this axis make far apart, and their own closest axes."""
        table, found = self.masked, {}
        for access in table.body.accesses:
            steps = {v.bit_length() - 1: abs(x) for v, x in access.strides.items()}
            close = [n for n, step in steps.items() if step == 1 and table.active[n] >= _FAR]
            if close and steps.get(fastest, 0) >= _FAR and can_exchange(table.function, access.op):
                found[access] = close[0]
        return found

    def allows_parts(self, chains: tuple[Chain, ...]) -> bool:
        """Whether cubes can share the loop. They need not if the units alone fill the device."""
        few = math.prod(self.masked.active) <= _FEW_UNITS * self.target.figures.processors
        if len(chains) != 1 or not few or self.target.has("export") or not self.sizes:
            return False
        return can_be_shared_by_cubes(self.masked.function, [loop.op for loop in chains[0]])

    def has_room_for_parts(self, schedule: Schedule, loop: Loop) -> bool:
        """Whether the cubes' results fit in their buffer, with one more for their checks."""
        units = [axis.covers for axis in schedule.axes]
        groups = math.prod(map(ceil_div, self.masked.bounds, units))
        words = math.prod(units) * (
            1 + max(sum(ceil_div(x.type.itemsize, 4) for x in loop.op.results), 2)
        )
        return 1 < schedule.parts <= MOST_SHARING_CUBES // groups and words <= MOST_PART_WORDS

    @functools.cached_property
    def stageable(self) -> list[Loop]:
        return [
            loop
            for loop in self.masked.loops.values()
            if loop.together and loop.op.args[0] is not UNBOUNDED
            if any(loop.bit in access.strides for access in loop.body.accesses)
        ]

    def groups(self, loop: Loop, staging: Staging) -> list[tuple[int, bool]]:
        """The panels that the loop could have: their axes, and whether they hold stores."""
        every = {(axes, False) for axes in range(1 << len(self.nest.domain.axes))} | {(AXES, True)}
        if staging.segments:
            if not (loop.op.attrs.get("segments") and counter_of(loop.op)):
                return []
            every = {(0, False)}
        producers = self.cut(loop, staging, frozenset(every)).producers
        return list(dict.fromkeys(key[:2] for key in producers))

    def staged(self, staging: Staging, loop: Loop) -> Staged | None:
        groups = frozenset((x.axes, x.stores) for x in staging.panels if x.loop == loop.number)
        return self.cut(loop, staging, groups) if groups else None

    def cut(self, loop: Loop, staging: Staging, groups: frozenset[tuple[int, bool]]) -> Staged:
        key = loop.number, staging.level, staging.segments, staging.runs, groups
        if key not in self._staged:
            table = self.masked
            dependence = for_segments(table.function) if staging.segments else table.dependence
            self._staged[key] = self._cut(loop, staging, groups, dependence)
        return self._staged[key]

    def _cut(
        self,
        loop: Loop,
        staging: Staging,
        groups: frozenset[tuple[int, bool]],
        dependence: Dependence,
    ) -> Staged:
        table, loads = self.masked, {axes for axes, stores in groups if not stores}
        cut = cut_loop(
            table.function, loop.op, dependence, staging, loads, len(loads) < len(groups)
        )
        producers = {}
        for (axes, run), values in cut.operands.items():
            sizes = Counter(held_as(value.type, self.target).itemsize for value in values)
            work = table.work(cut.producer((axes, run)), loop)
            for access in work.accesses:
                if access.op.result in cut.runs and run > 1:
                    access.strides[RUN] = access.exact[RUN] = 1
                    access.halo[RUN] = 0
            producers[axes, False, run] = work, sizes
        if cut.stores:
            sizes = Counter(held_as(op.args[2].type, self.target).itemsize for op in cut.stores)
            producers[(1 << len(table.extents)) - 1, True, 1] = table.work(cut.stores, loop), sizes
        consumer = [op for op in cut.consumer if op not in cut.stores and op.name != "loop"]
        work = table.work([op for op in consumer if not op.regions or not _holds_loop(op)], loop)
        work.loops = loop.body.loops
        return Staged(producers, work, bool(cut.stores), bool(joined_terms(loop.op, cut)))


def subsets(groups: list[tuple[int, bool]]) -> Iterator[frozenset[tuple[int, bool]]]:
    """All of them, and all but one."""
    for size in range(len(groups), max(len(groups) - 2, 0), -1):
        yield from map(frozenset, itertools.combinations(groups, size))


def _writes(op: Op) -> bool:
    return any(inner.name in ("store", "atomic") for inner in op.walk())


def _holds_loop(op: Op) -> bool:
    return any(inner.name == "loop" for inner in op.walk())
