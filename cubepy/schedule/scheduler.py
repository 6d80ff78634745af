"""Chooses a kernel's schedule for the sizes of a launch, and applies it."""

from __future__ import annotations

import contextlib
import functools

from cubepy.analysis.expressions import expression_of
from cubepy.ir.expressions import slots_in
from cubepy.ir.facts import SMALL_GRID, Argument
from cubepy.ir.nodes import Function
from cubepy.ir.notes import Declined, Note
from cubepy.ir.schedules import AS_WRITTEN, Choice, Factors, Schedule, Size, Sizes
from cubepy.ir.target import Target
from cubepy.schedule import explanation
from cubepy.schedule.costs.model import LAUNCH_CYCLES, Estimate, estimate
from cubepy.schedule.costs.options import Options
from cubepy.schedule.nests.nest import Assumed, ByteDotNest, Nest
from cubepy.schedule.nests.units import independent_units
from cubepy.schedule.products.emit import carry_out_product
from cubepy.schedule.products.model import tilings
from cubepy.schedule.rewrites.emit import carry_out
from cubepy.schedule.search import Candidate, Family, families, search
from cubepy.transforms.byte_dots import form_byte_dots
from cubepy.transforms.hoist_checks import hoist_checks
from cubepy.transforms.merge_accesses import merge_accesses
from cubepy.transforms.refine import refine

_SHORTEST = 2.2  # times the cost of a launch: a kernel that takes less has nothing to gain
_WORTH_SPECIALISING = 4  # and from so many times, compiling for the sizes may pay
_LEAST_GAIN = 0.95  # a schedule must be predicted to take less than this share of the time
_KEPT_OF_A_FAMILY = 4
_RUNNER_UP_PENALTY = 1.05  # for each better schedule of the same family


class Scheduler:
    """For one kernel, after `refine`. It keeps what it has analysed for other sizes."""

    nest_type = Nest
    largest_kernel = 5000  # operations; a schedule copies it several times

    def __init__(self, function: Function, arguments: tuple[Argument, ...], target: Target) -> None:
        self.function, self.arguments, self.target = function, arguments, target
        if target.has("dot4"):
            self.nest_type = ByteDotNest
        self._nests: dict[tuple[Assumed, bool], Nest | None] = {}

    @functools.cached_property
    def units(self) -> Function:
        self._require_schedulable()
        return independent_units(self.function)

    def _require_schedulable(self) -> None:
        if sum(1 for _ in self.function.walk()) > self.largest_kernel:
            raise Declined("the kernel is too large to copy")

    def nest(self, assumed: Assumed, split: bool) -> Nest | None:
        if (assumed, split) not in self._nests:
            whole = self.nest(assumed, False) if split else None
            found = (
                whole.split() if whole else self.nest_type.of(self.units, assumed, self.arguments)
            )
            self._nests[assumed, split] = found
        return self._nests[assumed, split]

    def choose(self, sizes: Sizes, rank: int = 0) -> Choice:
        """The schedule that the model likes best, or with `rank` one of the runners-up."""
        try:
            as_written, options = self.as_written(sizes)
            found = [Candidate(as_written, AS_WRITTEN)]
            if as_written.seconds > _SHORTEST * self._launch_seconds:
                found = self.ranked(sizes, found[0])
        except Declined as declined:
            return Choice(AS_WRITTEN, (declined.note(explanation.SCHEDULE),))
        best = found[min(rank, len(found) - 1)]
        nest = self.nest(best.schedule.assumed, best.schedule.split)
        assert nest
        obstacles = tilings(self.nest, best.schedule.assumed, sizes, self.target).obstacles
        notes = explanation.of_choice(nest, best, as_written, options)
        return Choice(best.schedule, (*notes, *obstacles))

    @property
    def _launch_seconds(self) -> float:
        return LAUNCH_CYCLES / self.target.figures.clock

    def assumed(self, sizes: Sizes, as_written: Estimate) -> Assumed:
        """The sizes to specialise on: none, if the launch is too short to repay a compilation."""
        is_short = as_written.seconds < _WORTH_SPECIALISING * self._launch_seconds
        return () if is_short else self.useful_sizes(sizes)

    def useful_sizes(self, sizes: Sizes) -> Assumed:
        """The facts that make code simpler, such as that a filter has 3 taps, or 4 divides `n`."""
        loops, found = [op for op in self.units.walk() if op.name == "loop"], []
        expressions = filter(None, (expression_of(op.args[0]) for op in loops))
        counts = {slot.number for expression in expressions for slot in slots_in(expression)}
        for slot, size in sizes.items():
            useful = slot in counts or slot.kind == "shape" or (slot.kind == "extent" and loops)
            if size.least == size.most and (slot.kind != "length" or slot in counts):
                found.append((slot, size))
            elif slot.kind == "stride" or not 0 <= size.least <= size.most <= SMALL_GRID:
                continue
            elif slot.kind == "scalar" or (size.multiple > 1 and useful):
                found.append((slot, Size(0, SMALL_GRID, size.multiple)))
        return tuple(found)

    def as_written(self, sizes: Sizes) -> tuple[Estimate, Options]:
        nest = self.nest((), False)
        assert nest
        options, dim = Options(nest, sizes, self.target, interior=False), self.function.grid.dim
        axes = tuple(map(Factors, dim[: len(nest.domain.axes)]))
        schedule = Schedule(axes, tuple(range(len(axes))), interior=False, masked=True)
        found = estimate(options, schedule, self.target, as_written=True)
        return found or Estimate(1.0, "registers"), options

    def families(self, sizes: Sizes, assumed: Assumed) -> list[Family]:
        found: list[Family] = []
        # An export's manifest can only count cubes along the user's axes.
        for split in (False, True)[: 1 + (not self.target.has("export"))]:
            with contextlib.suppress(Declined):
                if nest := self.nest(assumed, split):
                    options = Options(nest, sizes, self.target)
                    found += families(options, Schedule(split=split, assumed=assumed))
        return found

    def ranked(self, sizes: Sizes, as_written: Candidate) -> list[Candidate]:
        """The best of each family first, so that the first few differ."""
        assumed = self.assumed(sizes, as_written.estimate)
        climbers = search(self.families(sizes, assumed))
        each = [climber.best(_KEPT_OF_A_FAMILY) for climber in climbers]
        each.append(tilings(self.nest, assumed, sizes, self.target).candidates[:_KEPT_OF_A_FAMILY])
        places = [
            (x.estimate.seconds * _RUNNER_UP_PENALTY**n, x)
            for own in each
            for n, x in enumerate(own)
        ]
        places.append((as_written.estimate.seconds * _LEAST_GAIN, as_written))
        return [candidate for _, candidate in sorted(places, key=lambda place: place[0])]

    def apply(self, schedule: Schedule, notes: list[Note]) -> Function:
        function = self.function
        if schedule.axes:
            try:
                return merge_accesses(self._scheduled(schedule, notes))
            except Declined as declined:
                notes.append(declined.note(explanation.SCHEDULE))
        found: list[Note] = []
        if (hoisted := hoist_checks(function, found)) is not function:
            function = refine(hoisted)
        notes += found
        return merge_accesses(form_byte_dots(function) if self.target.has("dot4") else function)

    def _scheduled(self, schedule: Schedule, notes: list[Note]) -> Function:
        nest = self.nest(schedule.assumed, schedule.split)
        assert nest
        if schedule.product:
            return refine(carry_out_product(nest, schedule, self.target, notes))
        function = refine(carry_out(nest, schedule, self.target))
        notes += explanation.of_transforms(nest, schedule, self.target)
        return function
