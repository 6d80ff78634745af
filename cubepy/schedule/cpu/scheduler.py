"""Chooses a kernel's schedule for a CPU, and applies it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from cubepy.analysis.dependence import LOADED, Dependence
from cubepy.analysis.launch_numbers import numbers_that_matter
from cubepy.ir.nodes import Function
from cubepy.ir.notes import Declined, Note
from cubepy.ir.schedules import AS_WRITTEN, Choice, Factors, Schedule, Sizes
from cubepy.schedule import explanation
from cubepy.schedule.costs.model import Estimate
from cubepy.schedule.costs.options import Options
from cubepy.schedule.cpu import search
from cubepy.schedule.cpu.as_written import FILL_LANES, run_as_written, spin_lock
from cubepy.schedule.cpu.emit import carry_out
from cubepy.schedule.cpu.facts import Facts
from cubepy.schedule.cpu.model import estimate
from cubepy.schedule.cpu.runs import merge_runs
from cubepy.schedule.cpu.sink import sink_to_uses
from cubepy.schedule.cpu.totals import mark_totals
from cubepy.schedule.cpu.uneven import allows_blocks, uneven_loops
from cubepy.schedule.nests.nest import Assumed, Nest
from cubepy.schedule.nests.units import global_accesses
from cubepy.schedule.scheduler import Scheduler
from cubepy.schedule.search import Candidate
from cubepy.transforms.refine import refine

# Launches that take less than so many seconds on one thread share one program, whatever their
# sizes, since another would take longer to compile than it could save.
_BRIEF = 20e-6
_WORTH_SPECIALISING = 200e-6
_SHORT_ROW = 64  # `speculate` removes few divisions of a position by less than this
_LEAST_GAIN = 0.9
_LEAST_GAIN_ON_STREAMS = 0.85  # for a kernel with no loops, which waits for memory anyway


class _CompactNest(Nest):
    compact = True


def _scatters(function: Function) -> bool:
    """Whether data choose where it stores."""
    dependence, accesses = Dependence(function), global_accesses(function.body.ops)
    return any(op.name == "store" and dependence.of(op.args[0]) & LOADED for op in accesses)


class CpuScheduler(Scheduler):
    nest_type = _CompactNest
    largest_kernel = 3000

    def _require_schedulable(self) -> None:
        super()._require_schedulable()
        if op := spin_lock(self.function):
            raise Declined("units wait here for a lock", op)

    def choose(self, sizes: Sizes, rank: int = 0) -> Choice:
        if not (numbers_that_matter(self.function) or _scatters(self.function)):
            return Choice(AS_WRITTEN)
        try:
            facts = self._facts(sizes, (), False)
            assert facts
            alone = self._in_planes(facts, threads=1).seconds
            assumed = self.useful_sizes(sizes) if alone > _WORTH_SPECIALISING else ()
            found = self._for_any_size if sizes and alone < _BRIEF else []
            if not found or self._on_one_thread(facts, found[0].schedule) > 2 * _BRIEF:
                found = self.best(sizes, assumed, facts)
        except Declined as declined:
            return Choice(AS_WRITTEN, (declined.note(explanation.SCHEDULE),))
        best = found[min(rank, len(found) - 1)]
        return Choice(best.schedule, tuple(self._reasons(best, facts, bool(sizes))))

    @functools.cached_property
    def _for_any_size(self) -> list[Candidate]:
        return self.best({}, ())

    def _on_one_thread(self, facts: Facts, schedule: Schedule) -> float:
        return estimate(facts, schedule, threads=1).seconds if schedule.axes else 0

    def _facts(self, sizes: Sizes, assumed: Assumed, split: bool) -> Facts | None:
        nest = self.nest(assumed, split)
        return Facts(Options(nest, sizes, self.target), self.target) if nest else None

    def _in_planes(self, facts: Facts, threads: int = 0) -> Estimate:
        """The predicted time of the kernel under `run_as_written`."""
        axes = range(len(facts.options.nest.domain.axes))
        factors = tuple(Factors(1 if n else self.target.plane or 1) for n in axes)
        return estimate(facts, Schedule(factors, tuple(axes), streams=True), True, threads)

    def cpu_families(
        self, sizes: Sizes, assumed: Assumed, known: Facts | None = None
    ) -> list[search.Family]:
        """`known` is of the nest as written, if that has been analysed."""
        found: list[search.Family] = []
        # An export's manifest can only count cubes along the user's axes.
        for split in (False, True)[: 1 + (bool(sizes) and not self.target.has("export"))]:
            with contextlib.suppress(Declined):
                facts = known if known and not (assumed or split) else None
                if facts := facts or self._facts(sizes, assumed, split):
                    found += search.families(facts, Schedule(split=split, assumed=assumed))
        return found

    def best(self, sizes: Sizes, assumed: Assumed, known: Facts | None = None) -> list[Candidate]:
        """From the best, with at most one of each family."""
        families = self.cpu_families(sizes, assumed, known)
        found = search.search(families) if families else []
        split = [x.facts.options.masked for x in families if x.base.split]
        if not found or all(min(x.extents[:-1]) >= _SHORT_ROW for x in split):
            facts = known or self._facts(sizes, (), False)
            assert facts
            plain = self._in_planes(facts)
            only_streams = not facts.loops and plain.seconds < facts.with_memory(0)
            gain = _LEAST_GAIN_ON_STREAMS if only_streams else _LEAST_GAIN
            to_beat = facts.with_memory(plain.seconds) * gain
            place = sum(facts.with_memory(x.estimate.seconds) < to_beat for x in found)
            found.insert(place, Candidate(plain, AS_WRITTEN))
        return found

    def _reasons(self, best: Candidate, facts: Facts, is_sized: bool) -> Iterator[Note]:
        schedule, bound = best.schedule, f"bound by {best.estimate.bound}"
        if not schedule.axes:
            yield Note(explanation.SCHEDULE, False, f"none would gain on planes along X; {bound}")
        else:
            nest = self.nest(schedule.assumed, schedule.split)
            assert nest
            axis = nest.domain.axes[schedule.rounds_axis].name
            rounds = f"a cube runs up to {schedule.rounds} rounds along {axis}; "
            seconds = facts.with_memory(best.estimate.seconds)
            predicted = f"predicted {seconds * 1e3:.3g} ms, " * is_sized
            reason = f"{rounds * (schedule.rounds > 1)}{predicted}{bound}"
            yield Note(explanation.SCHEDULE, True, reason)
        facts.options.spreads()
        yield from (declined.note("spread loops") for declined in facts.options.obstacles)

    def apply(self, schedule: Schedule, notes: list[Note]) -> Function:
        found: list[Note] = []
        function = None
        if schedule.axes:
            try:
                function = self._scheduled(schedule, found)
            except Declined as declined:
                found.append(declined.note(explanation.SCHEDULE))
        function = function or run_as_written(self.function, self.target, found)
        function = mark_totals(function, self.target, found)
        notes += dict.fromkeys(found)  # each version of an operation says the same
        return function

    def _scheduled(self, schedule: Schedule, notes: list[Note]) -> Function:
        nest = self.nest(schedule.assumed, schedule.split)
        assert nest
        function = refine(carry_out(nest, schedule, self.target))
        along = nest.domain.axes[schedule.order[0]].name
        if schedule.threads == 1:
            notes.append(Note(FILL_LANES, False, "one unit at a time is faster"))
        elif not schedule.spread:
            reason = f"{schedule.threads} units along {along} run as the lanes of one thread"
            notes.append(Note(FILL_LANES, True, reason))
        if schedule.staging.depth:
            reason = f"a cube copies up to {schedule.staging.depth} trips' operands to a panel"
            notes.append(Note("pack operands", True, reason))
        unit = nest.masked.function
        if allows_blocks(schedule) and uneven_loops(unit, Dependence(unit), schedule.order[0]):
            reason = "lanes run blocks of trips while enough have some left, then one by one"
            notes.append(Note("share uneven loops", True, reason))
        if schedule.fused > 1:
            reason = f"{schedule.fused} trips of an outer loop share its inner loops"
            notes.append(Note("fuse trips", True, reason))
        if any(buffer.name == "ticket" for buffer in function.buffers_in("shared")):
            notes.append(Note("reserve tickets", True, "each cube adds to the counter once"))
        transforms = explanation.of_transforms(nest, schedule, self.target)
        notes += (note for note in transforms if note.rewrite != "aggregate atomics")
        return sink_to_uses(merge_runs(function, self.target, notes))
