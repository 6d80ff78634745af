"""Says in words what a schedule does, for `explain`."""

from __future__ import annotations

from collections.abc import Iterator

from cubepy.analysis.dependence import Dependence
from cubepy.ir.facts import Slot, leaves
from cubepy.ir.notes import Note
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.schedule.costs.model import Estimate
from cubepy.schedule.costs.options import Options
from cubepy.schedule.nests import atomics
from cubepy.schedule.nests.nest import Nest
from cubepy.schedule.products.model import describe
from cubepy.schedule.search import Candidate
from cubepy.transforms.unrolling import can_unroll

SCHEDULE = "schedule"
_STAGED = ("loads", "operands", "terms")


def of_choice(
    nest: Nest, best: Candidate, as_written: Estimate, options: Options
) -> tuple[Note, ...]:
    """The prediction, and what kept loops from being spread."""
    predicted = f"predicted {_time(best.estimate)}, bound by {best.estimate.bound}"
    if not best.schedule.axes:
        notes = [Note(SCHEDULE, False, f"none would gain on the cubes as written; {predicted}")]
    else:
        parts = [f"{best.schedule.threads} threads to a cube", *_factors(nest, best.schedule)]
        parts = [describe(nest, best.schedule)] if best.schedule.product else parts
        reason = f"{'; '.join(parts)}; {predicted} (as written, {_time(as_written)})"
        notes = [Note(SCHEDULE, True, reason)]
    options.spreads()
    return (*notes, *(declined.note("spread loops") for declined in options.obstacles))


def _time(estimate: Estimate) -> str:
    seconds = estimate.seconds
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def _factors(nest: Nest, schedule: Schedule) -> Iterator[str]:
    for n in schedule.order:
        if (axis := schedule.axes[n]).covers > 1:
            runs = f"{axis.repeats} runs of " * (axis.repeats > 1)
            units = f"{axis.width} unit{'s' * (axis.width > 1)}"
            yield f"along {nest.domain.axes[n].name}, {axis.threads} with {runs}{units} each"
    if schedule.lanes > 1:
        yield f"{schedule.lanes} for each unit"


def of_transforms(nest: Nest, schedule: Schedule, target: Target) -> Iterator[Note]:
    function = (nest.masked if schedule.masked else nest.interior).function
    fixed = [
        f"{_name(nest, x)} = {size.most}" for x, size in schedule.assumed if size.least == size.most
    ]
    if fixed:
        yield Note("compile for sizes", True, ", ".join(fixed))
    if schedule.split:
        names = ", ".join(axis.name for axis in nest.domain.axes)
        yield Note("split axes", True, f"quotients (/) and remainders (%) are axes: {names}")
    if schedule.units > 1:
        yield Note("unroll and jam", True, f"each thread runs {schedule.units} units side by side")
    for panel in schedule.staging.panels * schedule.exchanges:
        name, axis = leaves(nest.arguments)[panel.tensor].name, nest.domain.axes[panel.along].name
        yield Note("exchange loads", True, f"`{name}` is read along {axis}, into shared memory")
    spread = {plan.loop: plan.trips for plan in schedule.spread}
    staging = schedule.staging
    for op in (op for op in function.walk() if op.name == "loop"):
        if trips := spread.get(op.attrs["number"]):
            reason = (
                f"{trips.threads} threads share the trips, and each takes {trips.units} at once"
            )
            if schedule.parts > 1 and op in function.body.ops:
                reason = f"in each of {schedule.parts} cubes, {reason}"
            yield Note("spread loops", True, reason, op.location)
        elif any(panel.loop == op.attrs["number"] for panel in staging.panels):
            reason = f"{_STAGED[staging.level]} go through shared memory"
            reason += f", in tiles of {staging.depth} trips"
            reason += ", of the cube's rows end to end" * staging.segments
            yield Note("stage loops", True, reason, op.location)
        elif schedule.unroll > 1 and can_unroll(op):
            yield Note("unroll loops", True, f"{schedule.unroll} trips at a time", op.location)
    dependence = Dependence(function)
    wide = schedule.wide_axes
    tabled = atomics.privatisable(function, dependence, target) if schedule.table else []
    aggregated = {
        **dict.fromkeys(
            atomics.combinable(function, dependence, wide), "one atomic for each item and cube"
        ),
        **dict.fromkeys(
            atomics.counters(function, dependence, target),
            "a prefix sum, and one atomic for each cube",
        ),
        **dict.fromkeys(tabled, f"each cube gathers its updates in a table of {schedule.table}"),
    }
    for op, reason in aggregated.items():
        yield Note("aggregate atomics", True, reason, op.location)


def _name(nest: Nest, slot: Slot) -> str:
    if slot.position < 0:
        return f"the {slot.kind} along {'XYZ'[slot.axis]}"
    name = leaves(nest.arguments)[slot.position].name
    return {
        "scalar": name,
        "length": f"len({name})",
        "shape": f"{name}.shape[{slot.axis}]",
        "stride": f"{name}.strides[{slot.axis}]",
    }[slot.kind]
