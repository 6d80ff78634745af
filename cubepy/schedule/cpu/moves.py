"""The cycles of a schedule's loads, stores and atomics on a CPU, in the emitter's forms."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from cubepy.analysis.dependence import LOADED, MUTABLE, ends_early
from cubepy.analysis.strides import SCATTERED
from cubepy.ir.schedules import Schedule
from cubepy.schedule.costs.table import Access, Loop, Table
from cubepy.schedule.cpu.facts import Facts
from cubepy.schedule.cpu.machine import L1, L2, L3, LINE
from cubepy.schedule.cpu.runs import LONGEST_RUN, NEAR, SHORTEST_RUN
from cubepy.schedule.cpu.uneven import allows_blocks

# In cycles.
_ATOMIC, _LOCKED = 9.0, 12  # for each lane
_PRIVATE_COPY = 24  # for a plane to test that the thread's own copy has its items
_CONTENDED = 50  # more for a locked update, for each other core that makes it too
_QUEUED = 4  # times that, where a cube reserves tickets: short cubes would queue for the counter
_MANY_PAGES = 64 << 10  # bytes
_LONGEST_BATCH = 12  # of atomics


class _Footprint(NamedTuple):
    """What the lanes and the jammed units of one access touch at a time."""

    piece: float  # the bytes that lie together
    pieces: float  # how many such runs there are
    longest_stride: float  # in bytes, between neighbouring lanes or units


class Moves:
    """For one round of one version of the code, with all its lanes and jammed units."""

    def __init__(
        self, facts: Facts, table: Table, schedule: Schedule, masked: bool, as_written: bool
    ) -> None:
        self.facts, self.table, self.schedule = facts, table, schedule
        self.costs = facts.machine.costs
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

    def _copies(self, axes: int) -> int:
        return math.prod(units for bit, units in self.jammed if axes & bit)

    def is_packed(self, access: Access) -> bool:
        operand = self.facts.operands.get(access.op) if self.schedule.staging.depth else None
        return bool(operand and operand.is_packed_by(self.schedule))

    def is_widened(self, access: Access) -> bool:
        is_scheduled = bool(self.across) and not self.as_written
        return is_scheduled and access.op in self.facts.widened[self.schedule.order[0]]

    def access(
        self, access: Access, loops: tuple[Loop, ...], in_lanes: bool, unroll: int
    ) -> tuple[float, float]:
        """The cycles for its instructions, and for the cache lines that it brings in."""
        count = len(access.offsets) * self.copies(access.axes) * access.share
        across = loops[-1].bit if in_lanes else self.across
        if access.op.name == "atomic":
            return count * self._atomic(access, across), 0
        if access.buffer.space != "global":
            varies = across in access.strides
            plain = self.costs.vector if access.op.name == "load" else self.costs.store
            return count * (self.costs.gather * self.lanes if varies else plain * self.vectors), 0
        own = count * self._instructions(access, across, loops, unroll)
        # Units that share a narrow item share its conversion too.
        conversions = count * self.costs.conversion * self.vectors * (access.size < 4)
        own -= (own + conversions) * (1 - self._distinct(access, loops, unroll))
        lines = self._lines(access, across, loops)
        if self.is_widened(access):
            own += count * self.costs.widening / self.lanes * self.vectors
        if not self.is_packed(access):
            return own, lines
        operand = self.facts.operands[access.op]
        trips = math.prod(self.facts.trips[loop].trips for loop in operand.loops)
        self.packing += trips * (own + lines + count * self.costs.store * self.vectors)
        self.code += 2 * own
        held = trips * count * self.lanes * 4
        per_line = (
            0.2 if held <= L1 else self.costs.panel_line if held <= L2 / 2 else self.costs.next_line
        )
        return count * self.costs.load * self.vectors, count * per_line * self.lanes * 4 / LINE

    def _distinct(self, access: Access, loops: tuple[Loop, ...], unroll: int) -> float:
        """The share of the loads that remain, where the windows of jammed units overlap."""
        step = access.strides.get(loops[-1].bit, 0) if loops else 0
        for bit, units in self.jammed if access.op.is_steady_load and self.across else ():
            stride = access.strides.get(bit)
            if not stride or self.overhang & bit or not (access.halo[bit] or step == stride):
                continue
            trips = range(unroll if step == stride else 1)
            window = {round(far + near + n * step) for far, near in access.offsets for n in trips}
            items = len({place + round(n * stride) for place in window for n in range(units)})
            # What the next rows of the window will need must stay in registers until then.
            held = (items - len(window) + units) * self.vectors * (1 + (access.size < 4))
            if held <= self.facts.machine.registers:
                return items / (len(window) * units)
        return 1

    def _atomic(self, access: Access, across: int) -> float:
        options, threads = self.facts.options, self.facts.machine.threads
        contended = _LOCKED + _CONTENDED * (threads - 1)  # cores that share a counter take turns
        if access.op in self.facts.reserved and not self.as_written and self.schedule.units == 1:
            self.packing += contended * _QUEUED
            return (
                self.vectors * 4 + self.costs.misprediction / 2
                if self.lanes > 1
                else 2 * self.costs.store
            )
        if access.op in options.waited_for:
            return _LOCKED * self.lanes if access.strides else contended
        if self.lanes == 1:  # with other threads, it must test that its own copy has the item
            return _ATOMIC if threads > 1 else self.costs.store
        if across not in access.strides:
            return self.costs.vector * self.vectors
        if len(access.offsets) == 1 and self.schedule.units == 1:
            if access.exact.get(across) == 1 and access.size >= 4:  # a row is one update
                return self.vectors * 4 * self.costs.store
            if not access.masked:
                return self.lanes * 2 * self.costs.store + _PRIVATE_COPY
        together = min(len(access.offsets), _LONGEST_BATCH)  # they share the loop over the lanes
        return self.lanes * (2 * self.costs.store + (_ATOMIC - 2 * self.costs.store) / together)

    def _instructions(
        self, access: Access, across: int, loops: tuple[Loop, ...], unroll: int
    ) -> float:
        costs, loads, stride = self.costs, access.op.name == "load", access.strides.get(across, 0)
        plain = costs.load if loads else costs.store
        if self.lanes == 1 or not stride or (self.as_written and abs(stride) < 1 / 32):
            return costs.broadcast if loads else plain
        if loops and (walks := self.uneven.get(loops[-1].op)):
            if access.op not in walks:
                return self.lanes * costs.uneven_gather
            return self.vectors * costs.transpose + self.lanes * (plain + 2 * costs.scalar) / unroll
        vectors = max(self.vectors * access.size / 4, 1)
        is_constant = (self.as_written and stride == 1) or access.exact.get(across) == stride
        masked = bool((self.overhang | access.masked) & across)
        if abs(stride) == 1 and is_constant:
            has_masks = access.size >= 4 or self.facts.machine.vector == 64
            plain = costs.unaligned if loads and len(access.offsets) > 1 else plain
            return vectors * plain * (1 + masked * (1 if has_masks else 12))
        run = self._run(access, loops, unroll)
        if masked and abs(stride) <= NEAR:  # the mask must be spread out too
            plain += 4 * costs.vector
        if abs(stride) <= NEAR and is_constant:
            if run >= abs(stride):
                return vectors * (plain + abs(stride) * costs.vector)
            if loads:
                return vectors * abs(stride) * (plain + 2 * costs.vector) * (1 + masked)
        elif run >= SHORTEST_RUN and not access.is_scattered:
            each = (plain + costs.scalar + costs.masked_run * masked) / min(
                run, self.lanes, LONGEST_RUN
            )
            return self.vectors * costs.transpose + self.lanes * each
        passes = 1 + self.facts.takes_tickets  # the first counts the tickets
        return self.lanes * costs.gather * passes if loads else self._scatter(access, across)

    def _scatter(self, access: Access, across: int) -> float:
        """An index from a table is checked, and leads anywhere. Tickets name neighbours."""
        by_table = self.table.dependence.of(access.op.args[0]) & (LOADED | MUTABLE) == LOADED
        compresses = self.facts.machine.vector == 64 and self.lanes == 16 and access.size == 4
        if compresses and self.facts.takes_tickets and not by_table:
            return 4 * self.costs.store
        uneven = bool(access.masked & across)  # a loop takes the lanes that are on
        return self.lanes * self.costs.scatter * (1 + by_table) + self.costs.misprediction * uneven

    def _run(self, access: Access, loops: tuple[Loop, ...], unroll: int) -> int:
        """How many neighbouring items a lane moves one after another."""
        near = sorted({offset for _, offset in access.offsets})
        run = len(near) if near[-1] - near[0] == len(near) - 1 else 1
        for bit, units in self.jammed:
            if access.exact.get(bit) == run and not self.overhang & bit:
                run *= units if units <= NEAR else units & -units  # blocks are powers of two
        if loops and abs(access.exact.get(loops[-1].bit, 0)) == run:
            rivals = [x for x in loops[-1].body.accesses if x.buffer.may_overlap(access.buffer)]
            alone = access.buffer.invariant or len(rivals) == 1
            steady = not access.masked & loops[-1].bit and not loops[-1].axes & self.across
            if alone and steady and not (ends_early(loops[-1].op) and access.op.name == "store"):
                run *= unroll
        return run

    def _lines(self, access: Access, across: int, loops: tuple[Loop, ...]) -> float:
        """The cycles for cache lines, in each trip of the innermost loop, or else in each round."""
        footprint = self._footprint(access, across)
        step = self._step(access, across, loops)
        if step <= max(footprint.piece, LINE):  # the hardware follows some streams
            lines = footprint.pieces * step / LINE
            return lines * self._streamed_line(access, footprint) * access.share
        # On average, as pieces lie end to end, they straddle this many bytes more.
        straddled = LINE - math.gcd(round(footprint.piece), LINE)
        lines = footprint.pieces * (footprint.piece + straddled) / LINE * access.share
        if step >= SCATTERED / 1e3:
            return lines * (self._bytes(access) > L1) * self.costs.far_line_in_l2
        if loops:
            return self._far_lines_in_loop(access, loops, lines)
        return self._far_lines_in_round(access, footprint, lines)

    def _bytes(self, access: Access) -> float:
        return self.table.items(access.buffer) * access.size

    def _footprint(self, access: Access, across: int) -> _Footprint:
        block = [(across, self.lanes), *self.jammed] if across else self.jammed
        steps = sorted((abs(access.strides.get(bit, 0)) * access.size, n) for bit, n in block)
        piece, pieces = float(access.size), 1.0
        if len(access.offsets) > 1:
            piece += min(access.halo[0] * access.size, len(access.offsets) * LINE)
        for step, n in steps:
            if step <= max(piece, LINE / 2):
                piece += step * (n - 1)
            else:
                pieces *= n
        return _Footprint(piece, pieces, steps[-1][0] if steps else 0)

    def _step(self, access: Access, across: int, loops: tuple[Loop, ...]) -> float:
        """The bytes by which the footprint moves on, from one trip or round to the next."""
        schedule = self.schedule
        if loops:
            bit, times = loops[-1].bit, self.lanes if across == loops[-1].bit else 1
        else:
            order = [schedule.rounds_axis] * (schedule.rounds > 1) + [*schedule.order]
            long = [n for n in order if self.table.active[n] > schedule.axes[n].covers]
            axis = (long or order)[0]
            bit, times = 1 << axis, schedule.axes[axis].covers
        return abs(access.strides.get(bit, 0)) * access.size * times

    def _streamed_line(self, access: Access, footprint: _Footprint) -> float:
        """The cycles for one line, where each piece goes on from where it last ended."""
        # A spread loop prefetches its row only if no units are jammed. On a Xeon that
        # is worth more than jamming, for data that the caches cannot hold.
        has_avx512 = self.facts.machine.vector == 64
        needs_prefetch = bool(self.spread) and has_avx512 and self._bytes(access) > L3
        is_crowded = footprint.pieces > (1 if needs_prefetch else 16)
        cycles = self.costs.crowded_line if is_crowded else self.costs.next_line
        cycles += self.costs.stream * bool(self.across and self.jammed and self.schedule.streams)
        are_far_apart = footprint.pieces > 1 and footprint.longest_stride > _MANY_PAGES
        return cycles + self.costs.far_stream * are_far_apart

    def _far_lines_in_loop(self, access: Access, loops: tuple[Loop, ...], lines: float) -> float:
        """They cost less if all that the loops touch stays in a cache."""
        touched = lines * LINE * math.prod(x.trips for x in loops if x.bit in access.strides)
        if touched <= L1 / 2 and not access.axes >> self.schedule.rounds_axis & 1:
            return lines * self.costs.next_line / min(self.schedule.rounds, 8)
        return lines * (self.costs.far_line_in_l2 if touched <= L2 / 8 else self.costs.far_line)

    def _far_lines_in_round(self, access: Access, footprint: _Footprint, lines: float) -> float:
        schedule, costs = self.schedule, self.costs
        if not self.facts.compulsory:
            return lines * costs.far_line
        stay_cached = lines * schedule.rounds * LINE <= L2 / 2
        if schedule.streams and footprint.piece < LINE and stay_cached:
            return lines * costs.revisited_line
        is_load = access.op.name == "load"
        return lines * costs.far_line_in_memory * (1 if is_load else costs.far_store)
