"""Counts what code uses when some of its values pass through panels in shared memory."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping

from cubepy.analysis.dependence import ends_early
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.schedules import ITEMS, TRIPS, Factors, Panel
from cubepy.schedule.costs.options import RUN, Staged
from cubepy.schedule.costs.table import Loop, Work
from cubepy.schedule.costs.traffic import LINE, PLANE, footprint, requests
from cubepy.schedule.costs.usage import (
    ALONE,
    BARRIER,
    BARRIER_LATENCY,
    EXIT,
    L1_LATENCY,
    TRIP,
    Usage,
    recurrence,
    words_in,
)
from cubepy.schedule.rewrites.cuts import CHUNK
from cubepy.schedule.rewrites.panels import Layout, held_as
from cubepy.support.arithmetic import ceil_div, next_power_of_two

_SHARED_WORD = 0.55  # cycles, for each word that a thread gets
_SCATTERED_BANKS = 2.3  # cycles, for a plane to read anywhere in shared memory
_UNDER_LOAD = 2  # times a load's latency, for a whole tile to arrive
_MOST_PREFETCHED = 16  # words that a thread takes from a panel before it uses them
_PLANE_SCHEDULERS = 4  # of a multiprocessor


class StagedUsage(Usage):
    def _in_blocks(self, loop: Loop, trips: float, times: float, live: float) -> float:
        if staged := self.masked and self.options.staged(self.schedule.staging, loop):
            return self._staged(loop, staged, trips, times, live)
        return super()._in_blocks(loop, trips, times, live)

    def _work(self, work: Work, times: float, trips: int, live: float, chain: float = 0) -> float:
        if not (work is self.table.body and self.schedule.exchanges):
            return super()._work(work, times, trips, live, chain)
        panels, latency = {panel.tensor: panel for panel in self.schedule.staging.panels}, 0.0
        exchanged = {
            x: panels[x.buffer.argument] for x in work.accesses if x.buffer.argument in panels
        }
        for access, panel in exchanged.items():
            size = held_as(access.op.result.type, self.options.target).itemsize
            own = Work(Counter({0: 2}), [access], operations=2)
            issue, wait, words = self._produce(None, panel, own, {size: 1}, times)
            self.shared += Layout.of(self.schedule, panel, size).items * size
            self.instructions += times * (issue + self._copies(panel.axes) + BARRIER)
            self.l1_shared += times * self._copies(panel.axes)
            self.registers = max(self.registers, live + words)
            latency += wait + issue * ALONE + BARRIER_LATENCY
        rest = dataclasses.replace(work, accesses=[x for x in work.accesses if x not in exchanged])
        return latency + super()._work(rest, times, trips, live, chain)

    def _staged(self, loop: Loop, staged: Staged, trips: float, times: float, live: float) -> float:
        schedule, staging = self.schedule, self.schedule.staging
        tiles = trips / staging.depth + 0.5 if loop.by_data else max(trips / staging.depth, 1)
        if staging.segments:
            rows = math.prod(x.covers for n, x in enumerate(schedule.axes) if loop.axes >> n & 1)
            tiles = rows * loop.trips / staging.depth + 0.5
        buffers = 1 if staged.stores else staging.buffers
        producing = wait = taking = reading = 0.0
        shared = 0
        for panel in (panel for panel in staging.panels if panel.loop == loop.number):
            work, sizes = staged.producers[panel.axes, panel.stores, panel.run]
            issue, own_wait, words = self._produce(loop, panel, work, sizes, times * tiles)
            producing, wait, live = producing + issue, max(wait, own_wait), live + words
            for size, values in sizes.items():
                layout = Layout.of(schedule, panel, size)
                shared += layout.items * size * values * buffers
                count, words, cycles = self._take(panel, layout, size)
                taking, reading = taking + values * count, reading + values * count * cycles
                live += min(values * count * words, _MOST_PREFETCHED)
        self.shared = max(self.shared, shared + staged.chunked * shared // CHUNK)

        # Lanes that only help to load skip the loop, where they have planes of their own.
        helpers = not schedule.spread and not schedule.lanes_first
        consuming = max(1 / schedule.lanes, 1 / self.planes) if helpers else 1.0
        if staged.chunked:  # whole chunks, and the single terms at either end
            trips = min(trips, trips / CHUNK + 1.5 * CHUNK)
        blocks, before = trips / schedule.unroll, self.instructions
        runs = times * blocks * consuming
        block = self._work(staged.consumer, runs, schedule.unroll, live, recurrence(loop))
        self.instructions += runs * (
            taking + TRIP / 2 + EXIT * ends_early(loop.op) * schedule.unroll
        )
        idle = max(_PLANE_SCHEDULERS / (self.planes * consuming) - 1, 0) * (consuming < 1)
        self.crowded += (self.instructions - before) * idle
        self.operations += round(self.operations * 0.3)  # the last tile has its own code
        barriers = 3 - buffers + 2 * ends_early(loop.op) + staged.chunked
        self.instructions += times * tiles * (producing + barriers * BARRIER)
        self.l1_shared += runs * reading

        block += taking * ALONE + L1_LATENCY
        in_tile = (
            min(trips, staging.depth) / schedule.unroll if staging.segments else blocks / tiles
        )
        consumer, producer = block * in_tile, producing * ALONE
        overlapped = max(consumer, producer) if helpers and buffers == 2 else consumer + producer
        tile = max(overlapped, _UNDER_LOAD * wait + producer / 2) + barriers * BARRIER_LATENCY
        if loop.by_data:
            full = block * staging.depth / schedule.unroll / (CHUNK if staged.chunked else 1)
            self.longest_row = (tile - consumer + full) * loop.trips / staging.depth
        return tile * tiles + wait * (1 + loop.by_data)

    def _take(self, panel: Panel, layout: Layout, size: int) -> tuple[float, float, float]:
        """A block's reads of one value of a panel: how many, and the words and cycles of each."""
        schedule, along = self.schedule, next(iter(layout.sizes))
        run = {TRIPS: schedule.unroll, ITEMS: panel.run}.get(along) or schedule.axes[along].width
        width = 1 if schedule.staging.segments else min(run, WIDE_ACCESS // size)
        lines = math.prod(n for v, n in self._plane() if v & panel.axes) * width * size / LINE
        lines *= run / width if along >= 0 else 1  # a thread's runs lie between other threads'
        if along == ITEMS:  # threads whose units lie evenly apart meet in the same banks
            lines *= max(
                (self.factors[v].width for v, _ in self._plane() if v & panel.axes), default=1
            )
        words = words_in(width, size)
        cycles = max(
            _SCATTERED_BANKS if schedule.staging.segments else lines, words * _SHARED_WORD, 1
        )
        return self._copies(panel.axes) * schedule.unroll * panel.run / width, words, cycles

    def _produce(
        self, loop: Loop | None, panel: Panel, work: Work, sizes: Mapping[int, int], tiles: float
    ) -> tuple[float, float, float]:
        """For one tile of a panel: a thread's instructions, its wait, and the words it holds."""
        schedule, trip = self.schedule, loop.bit if loop else 2 * RUN
        counts = {RUN: next_power_of_two(panel.run), trip: schedule.staging.depth}
        counts |= {1 << n: schedule.axes[n].covers for n in schedule.order if panel.axes >> n & 1}
        along = {TRIPS: trip, ITEMS: RUN}.get(panel.along) or 1 << panel.along
        width, total = min(panel.width, counts[along]), math.prod(counts.values())
        runs = ceil_div(total, schedule.threads * width)
        busy = max(min(total / (schedule.threads * width), 1), 1 / self.planes)
        factors, plane, left = {}, [], PLANE
        for variable in sorted(counts, key=lambda v: v != along):
            own = width if variable == along else 1
            threads = max(min(counts[variable] // own, left), 1)
            factors[variable], left = Factors(threads, own), left // threads
            plane.append((variable, threads))
        issue: float = sum(work.instructions.values()) * runs * width
        self.operations += round(runs * width * (2 * work.operations + 8))
        wait, words = (
            0.0,
            runs * bool(panel.axes) * (1.0 + 2 * bool(loop and loop.by_data)),
        )  # its addresses
        outer = self.factors
        self.factors = outer | {
            trip: Factors(1, schedule.staging.depth),
            RUN: Factors(1, panel.run),
        }
        self.covered[RUN] = panel.run
        edge = {trip: loop.multiple if loop else 1, RUN: width}.get(along)
        edge = edge or self.table.edge_multiples[panel.along]
        for access in work.accesses:
            # The bytes of one trip have one mask, so they are loaded together.
            together = access.exact.get(along, 1) if access.size == 1 else 1
            made = requests(access, factors, tuple(plane), math.gcd(edge * together, WIDE_ACCESS))
            count = made.instructions * runs
            issue += self._access(access, made, count * busy, tiles) / busy
            if access.op.name == "load":
                words += count * words_in(made.items, access.size)
                wait = max(wait, self._wait(access, made, count * tiles))
        self.factors = outer
        for size, values in sizes.items():
            turned = next(iter(Layout.of(schedule, panel, size).sizes)) != panel.along
            wide = 1 if turned else min(width, WIDE_ACCESS // size)
            stores = values * runs * width / wide
            lines = max(footprint([(size * wide, PLANE)], size).length / LINE, 1)
            issue += stores
            self.l1_shared += tiles * busy * stores * lines * (1 + turned)
        return issue * busy, wait, words
