"""The cubes of a schedule: how many there are, and where each thread's units lie."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cubepy.analysis.bounds import Span
from cubepy.analysis.expressions import build
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, ceil_quotient, term
from cubepy.ir.facts import Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Buffer, Function, Value, clock, const
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import i64, u32
from cubepy.mapping.groups import Groups
from cubepy.schedule.nests.domain import Domain
from cubepy.schedule.nests.units import Unit
from cubepy.transforms.positions import used_axes

# Where cubes share a loop: how many a launch may have, and the words that each may leave.
MOST_SHARING_CUBES, MOST_PART_WORDS = 1024, 255


def reach(schedule: Schedule) -> list[int]:
    """The units that a cube covers along each axis, in all its rounds."""
    slowest = schedule.rounds_axis
    return [x.covers * schedule.rounds ** (n == slowest) for n, x in enumerate(schedule.axes)]


def device_axes(domain: Domain, schedule: Schedule) -> list[Sequence[int]]:
    """The domain's axes that the device's X, Y and Z count through."""
    if not domain.divisions:
        return [[n] for n in range(len(domain.axes))]
    return [axes for axes in (schedule.order[:1], schedule.order[1:2], schedule.order[2:]) if axes]


def cube_counts(domain: Domain, schedule: Schedule) -> list[Expression]:
    """How many cubes to launch, along each of the device's axes."""
    along = [ceil_quotient(x.extent, n) for x, n in zip(domain.axes, reach(schedule), strict=True)]
    x, *others = (
        functools.reduce(functools.partial(term, "mul"), (along[n] for n in axes))
        for axes in device_axes(domain, schedule)
    )
    return [term("mul", x, schedule.parts), *others]


class Cube:
    """Emits the code that locates a cube and its threads. The other transforms append to its `b`.

    By axis, `corners` is the cube's first unit, `places` the offset from there of the thread's
    first unit, and `firsts` their sum. `thread_bits` are the bits of a thread's number that give
    its place on each axis, and `lane_bits` those that tell one unit's threads apart. `part` tells
    apart the cubes that have the same units.
    """

    def __init__(self, units: Function, domain: Domain, schedule: Schedule, target: Target) -> None:
        """`units` is the kernel as `independent_units` gives it."""
        self.units, self.domain, self.schedule, self.target = units, domain, schedule, target
        self.b = b = Builder()
        for op in units.walk():
            if op.name == "param":
                b.cast(b.copy(op, [])[0], i64 if op.result.type.is_integer else op.result.type)
        self.last_param = clock()
        self.grid = self._grid()
        self.thread = b.position(self.grid, "unit", 0)
        self.groups = Groups(b, target, self.thread, schedule.threads)
        # A thread's number has a digit for each axis, and one for its lane.
        below = schedule.lanes if schedule.lanes_first else 1
        self.thread_bits = [0] * len(schedule.axes)
        self.places: list[Value] = [const(i64, 0)] * len(schedule.axes)
        for n in schedule.order:
            axis = schedule.axes[n]
            digit = b.op("mod", b.op("floordiv", self.thread, below), axis.threads)
            self.places[n] = b.op("mul", digit, axis.width)
            self.thread_bits[n], below = (axis.threads - 1) * below, below * axis.threads
        self.lane_bits = schedule.threads - 1 - sum(self.thread_bits)
        self.part = b.op("mod", b.position(self.grid, "cube", 0), schedule.parts)
        # If a test fails, part 0 runs the units as written, and the later parts do nothing.
        self.is_later_part = b.op("ne", self.part, 0)
        # A counter for each group of such cubes, which the last one clears; then each cube's words.
        words = MOST_SHARING_CUBES * (1 + MOST_PART_WORDS)
        self.totals = Buffer("totals", "global", u32, words, alignment=4, written=True)
        self._first_corners = self._corners()
        self.start_round(const(i64, 0))

    def _grid(self) -> Grid:
        domain, schedule, covered = self.domain, self.schedule, reach(self.schedule)
        along = device_axes(domain, schedule)
        x, y, z = (*(covered[axes[0]] if len(axes) == 1 else 1 for axes in along), 1, 1)[:3]
        counts, is_shared = (*cube_counts(domain, schedule), 1, 1), schedule.parts > 1
        return Grid(
            (schedule.threads, 1, 1),
            len(along),
            self.units.grid.small,
            folded=schedule.folded,
            covers=(1 if is_shared else x, y, z),
            resident=schedule.resident,
            cubes=(counts[0], counts[1], counts[2]) if domain.divisions or is_shared else None,
        )

    def _corners(self) -> list[Value]:
        b, covered, corners = self.b, reach(self.schedule), {}
        for device_axis, axes in enumerate(device_axes(self.domain, self.schedule)):
            rest = b.position(self.grid, "cube", device_axis)
            rest = rest if device_axis else b.op("floordiv", rest, self.schedule.parts)
            for n in axes:
                count = build(b, ceil_quotient(self.domain.axes[n].extent, covered[n]))
                own = rest if n == axes[-1] else b.op("mod", rest, count)
                rest, corners[n] = b.op("floordiv", rest, count), b.op("mul", own, covered[n])
                if integer(count) == 1:
                    corners[n] = const(i64, 0)
                elif len(axes) > 1 or self.schedule.parts > 1:  # for range analysis alone
                    corners[n] = b.op("min", corners[n], self.units.grid.most_units)
        return [corners[n] for n in range(len(covered))]

    def start_round(self, number: Value) -> None:
        b, slowest = self.b, self.schedule.rounds_axis
        self.corners = list(self._first_corners)
        onward = b.op("mul", number, self.schedule.axes[slowest].covers)
        self.corners[slowest] = b.op("add", self.corners[slowest], onward)
        self.firsts = [b.op("add", *pair) for pair in zip(self.corners, self.places, strict=True)]

    def position(self, kind: str, axis: int, offset: int) -> Value:
        """The position of the thread's unit that lies `offset` past its first."""
        if kind in ("unit", "part", "corner"):
            return {"unit": self.thread, "part": self.part}.get(kind) or self.corners[axis]
        return self.b.op("add", (self.places if kind == "offset" else self.firsts)[axis], offset)

    def spans(self, clipped: bool) -> tuple[Value, dict[int, Span]]:
        """Whether the cube lies within the domain, and its span on each axis.

        If `clipped`, whether any of it does, and the spans of that part.
        """
        b, tests, spans = self.b, [], {}
        for n, (axis, first) in enumerate(zip(self.domain.axes, self.corners, strict=True)):
            low, high = build(b, axis.low), build(b, axis.high)
            last = b.op("add", first, self.schedule.axes[n].covers - 1)
            if clipped:
                first = b.op("max", first, low)
                last = b.op("max", b.op("min", last, b.op("sub", high, 1)), 0)
            tests += [
                b.op("le", first, last) if clipped else b.op("le", low, first),
                b.op("lt", last, high),
            ]
            spans[n] = first, last
        return b.all(tests), spans

    def run_as_written(self) -> None:
        """The thread's units one by one, in the first of their lanes."""
        b, schedule = self.b, self.schedule

        def one(number: Value, _: list[Value]) -> list[Value]:
            position = list(self.firsts)
            for n in schedule.order:
                axis = schedule.axes[n]
                run = b.op("mod", b.op("floordiv", number, axis.width), axis.repeats)
                offset = b.op("mul", run, axis.threads * axis.width)
                offset = b.op("add", offset, b.op("mod", number, axis.width))
                position[n] = b.op("add", position[n], offset)
                number = b.op("floordiv", number, axis.units)
            exists, launched = self.domain.as_launched(b, position)
            for n in sorted({0, 1, 2} - {*used_axes(self.units.grid)}):  # these have no guard
                exists = b.op("and", exists, b.op("eq", launched[n], 0))
            b.if_(exists, Unit(self.units, b, launched).run_here)
            return [TRUE]

        # The count is hidden so that no compiler unrolls code that seldom runs.
        count = b.cast(b.op("opaque", const(self.groups.thread.type, schedule.units)), i64)
        count = b.op("min", b.op("max", count, 0), schedule.units)
        first_lane = b.op("eq", b.op("and", self.thread, self.lane_bits), 0)
        b.loop(b.op("select", first_lane, count, 0), [], one, units=True)
