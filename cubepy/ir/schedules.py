"""A schedule as a value: how a kernel's units and loops are laid over threads, or SIMD lanes.

`cubepy.schedule` chooses one and carries it out. The same schedule always gives the same code.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cubepy.ir.facts import Slot
from cubepy.ir.notes import Note
from cubepy.support.arithmetic import next_power_of_two

# Where an axis is expected, these stand for a loop's trips, and for the items of a run.
TRIPS, ITEMS = -1, -2
ALWAYS_EXACT, _ALSO_EXACT = 64, (80, 96, 128)
_LARGEST_MULTIPLE = 16


class Size(NamedTuple):
    """What a compilation knows of one of a launch's numbers. Many launches share one."""

    least: int
    most: int
    multiple: int = 1

    @classmethod
    def of(cls, number: int, exactly: bool = True) -> Size:
        """Small numbers as they are, and others to within half an octave."""
        if exactly and (0 <= number <= ALWAYS_EXACT or number in _ALSO_EXACT):
            return cls(number, number)
        multiple = math.gcd(number, _LARGEST_MULTIPLE) if exactly and number % 4 == 0 else 1
        top = next_power_of_two(max(abs(number), ALWAYS_EXACT))
        middle = top * 3 // 4
        low, high = (top // 2 + 1, middle) if abs(number) <= middle else (middle + 1, top)
        if top == ALWAYS_EXACT:
            low, high = 0, top
        return cls(low, high, multiple) if number >= 0 else cls(-high, -low, multiple)


Sizes = Mapping[Slot, Size]  # by `Slot.number`


class Factors(NamedTuple):
    """How a cube covers one axis. Each thread takes `repeats` runs of `width` adjacent units."""

    threads: int = 1
    width: int = 1
    repeats: int = 1

    @property
    def units(self) -> int:
        return self.width * self.repeats

    @property
    def covers(self) -> int:
        return self.threads * self.width * self.repeats

    @property
    def offsets(self) -> list[int]:
        """Of a thread's units from its first. Other threads' runs lie between its own."""
        starts = range(0, self.covers, self.threads * self.width)
        return [start + n for start in starts for n in range(self.width)]


class SpreadLoop(NamedTuple):
    """A loop whose trips are shared out among a unit's threads."""

    loop: int  # its number in the nest
    trips: Factors  # `repeats` is how many runs a thread has under way at once
    whole: bool = False  # one such block covers all the trips, so no loop is left


class Panel(NamedTuple):
    """The values of a loop that depend on the same axes, and pass through shared memory."""

    loop: int | None
    axes: int  # a bit for each
    along: int  # neighbouring threads fetch neighbours along this axis, `TRIPS` or `ITEMS`
    width: int  # and each takes so many at once
    stores: bool = False  # it holds results on their way out, and not operands
    run: int = 1  # each value is so many consecutive items, which threads share out too
    tensor: int = -1  # with no `loop`, the argument whose load it turns round


class Staging(NamedTuple):
    """Which values of which loops pass through shared memory, a tile of trips at a time."""

    panels: tuple[Panel, ...] = ()
    depth: int = 0  # trips in a tile
    level: int = 0  # what is staged: 0 loaded items, 1 operands made from them, 2 whole terms
    buffers: int = 1
    segments: bool = False  # a tile is of the rows of a whole cube, which lie end to end
    runs: bool = False  # consecutive items that one trip loads stay together


class TileProduct(NamedTuple):
    """The kernel's loops are matrix products on tensor cores. A cube's units are one tile."""

    rows: int  # an axis
    columns: int
    depth: int  # trips at once
    by_tma: bool  # with Hopper's TMA and warpgroups


class Schedule(NamedTuple):
    """The choices for one kernel. With no axes, it runs as written, in the user's own cubes."""

    axes: tuple[Factors, ...] = ()
    order: tuple[int, ...] = ()  # of the axes, from the one along which neighbouring threads lie
    split: bool = False  # positions that the kernel takes apart by division are several axes
    assumed: tuple[tuple[Slot, Size], ...] = ()  # what the code takes for granted of the launch
    interior: bool = True  # there is a version with no masks, for cubes away from the edges
    masked: bool = False  # and one with masks; cubes that neither suits run their units one by one
    sliding: int = 0  # a bit for each axis along which a thread's units share a window's items
    unroll: int = 1  # trips at once, of the innermost loops that keep their order
    lanes: int = 1  # threads for each unit
    lanes_first: bool = True  # a unit's threads are neighbours, rather than far apart
    spread: tuple[SpreadLoop, ...] = ()
    parts: int = 1  # cubes that share the one spread loop of the same units
    staging: Staging = Staging()
    table: int = 0  # items of each tensor that a cube privatises in shared memory, for atomics
    rounds: int = 1  # blocks of units that a cube runs one after another
    streams: bool = False  # they follow one another along the fastest axis, and not the slowest
    resident: int = 0  # cubes that must fit on one multiprocessor; 0 leaves it to the driver
    folded: bool = False  # there may be more cubes along an axis than the device allows
    product: TileProduct | None = None
    fused: int = 1  # trips of an outer loop that share its inner loops, on a CPU

    @property
    def threads(self) -> int:
        threads = self.lanes
        for axis in self.axes:
            threads *= axis.threads
        return threads

    @property
    def exchanges(self) -> bool:
        """Whether its panels hold tiles of tensors, and not a loop's operands."""
        return any(panel.loop is None for panel in self.staging.panels)

    @property
    def rounds_axis(self) -> int:
        return self.order[0 if self.streams else -1]

    @property
    def wide_axes(self) -> int:
        """A bit for each axis along which a cube has several units."""
        return sum(1 << n for n, axis in enumerate(self.axes) if axis.covers > 1)

    @property
    def units(self) -> int:
        """That one thread runs side by side."""
        units = 1
        for axis in self.axes:
            units *= axis.width * axis.repeats
        return units


AS_WRITTEN = Schedule()


class Choice(NamedTuple):
    schedule: Schedule
    notes: tuple[Note, ...] = ()  # why, for `explain`
