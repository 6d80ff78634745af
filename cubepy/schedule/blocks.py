"""Chooses the block of units that each thread takes, from how the accesses lie."""

from __future__ import annotations

import math
from typing import NamedTuple

from cubepy.analysis.steps import Steps
from cubepy.ir.facts import THREADS, WIDE_ACCESS, Triple
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Region
from cubepy.ir.notes import Declined
from cubepy.ir.ops import OPS
from cubepy.schedule.units import global_accesses
from cubepy.transforms.positions import used_axes

ACROSS = 32  # threads along the contiguous axis, where there is a second
ACROSS_TRANSPOSED = 8  # a plane then writes whole sectors along both axes
BYTES_IN_FLIGHT = 16  # of each access, for each thread
_MOST_WORK = 3000  # operations for each thread: a small launch waits for one thread's
_MOST_UNROLLED = 1000  # operations
_MATHS_WORK = 25
_FAR = 128  # items between neighbours' accesses, from which a comptime pitch is a transposition
_SMALL_CUBE = 128  # a device cannot start smaller cubes fast enough to keep its memory busy


class Run(NamedTuple):
    """A thread's units on one axis: `repeats` runs of `width`, with other threads' in between."""

    threads: int = 1
    width: int = 1
    repeats: int = 1

    @property
    def offsets(self) -> list[int]:
        starts = range(0, self.covers, self.threads * self.width)
        return [start + n for start in starts for n in range(self.width)]

    @property
    def units(self) -> int:
        return self.width * self.repeats

    @property
    def covers(self) -> int:
        return self.threads * self.units


class Block(NamedTuple):
    runs: dict[int, Run]  # by axis; only the first has repeats
    in_lines: bool = True  # threads along the first axis share one test, and the units that fail it

    @property
    def shared_axis(self) -> int | None:
        return next(iter(self.runs)) if self.in_lines else None

    @property
    def threads(self) -> int:
        return math.prod(run.threads for run in self.runs.values())

    @property
    def units(self) -> int:
        return math.prod(run.units for run in self.runs.values())

    @property
    def covers(self) -> Triple:
        x, y, z = (self.runs.get(axis, Run()).covers for axis in range(3))
        return x, y, z


def choose_block(function: Function, gathered: int) -> Block:
    """`function` has lost the guards and checks that can be tested ahead.

    If its atomics are gathered, a thread should have so many bytes of each access in flight.
    """
    combining = gathered > 0
    axes = used_axes(function.grid)
    steps = {axis: Steps.along_axis(function, axis) for axis in axes}
    accesses = global_accesses(function.body.ops)
    along = {axis: [op for op in accesses if steps[axis].of(op) in (1, -1)] for axis in axes}
    first, *others = sorted(axes, key=lambda a: (-len({op.buffer for op in along[a]}), a))
    try:
        most = _most_units(function, combining)
        if not along[first] and not combining:
            raise Declined("neighbouring units do not touch neighbouring items", _first(accesses))
    except Declined:
        short = work(function.body) < _MOST_WORK and function.grid.units < _SMALL_CUBE
        if not combining and (others or not short):
            raise
        most = 1
    width = _width(function, steps[first], along[first], most)
    size = max((op.moved[0].type.itemsize for op in along[first]), default=4)
    # A thread that computes for long on few bytes needs more of them on their way.
    busy = size < 4 and width > 1 and work(function.body) > _MATHS_WORK
    in_flight = gathered or BYTES_IN_FLIGHT << (busy and not others)
    wanted = in_flight // max(size, 4 // width)
    repeats = max(min(wanted, most) // width, 1)
    if not others:
        return Block({first: Run(THREADS if combining else _SMALL_CUBE, width, repeats)})
    narrow = function.grid.narrow
    second = max(others, key=lambda axis: narrow[axis] != 1)
    if along[second] and any(_is_far(steps[first].of(op)) for op in along[second]):
        height = _width(function, steps[second], along[second], most // width)
        across = _threads(narrow[first], width, ACROSS_TRANSPOSED // (1 if height > 1 else 2))
        line = Run(across, width, repeats if height == 1 else 1)
        return Block({first: line, second: Run(THREADS // across, height)}, height == 1)
    across = _threads(narrow[first], width, min(ACROSS, max(function.grid.dim[first], 8)))
    if 0 < narrow[first] <= ACROSS and len({steps[first].offset(op) for op in along[first]}) > 1:
        # Each line of threads would touch a border, and so run its units one by one.
        if narrow[first] >= function.grid.dim[first]:
            raise Declined("the rows are too short for units that read their neighbours")
        across = _threads(narrow[first], 1, ACROSS)
        return Block({first: Run(across), second: Run(THREADS // across)})
    if narrow[second] and not narrow[first]:
        down = _threads(narrow[second], 1, THREADS // across)
        return Block({first: Run(THREADS // down, width, repeats), second: Run(down)})
    return Block({first: Run(across, width), second: Run(THREADS // across, repeats)})


def _is_far(step: int | None) -> bool:
    return step is None or abs(step) >= _FAR


def _threads(narrow: int, width: int, most: int) -> int:
    """A power of two, along an axis whose extent may be narrow."""
    return min(1 << (-(-narrow // width) - 1).bit_length(), most) if narrow else most


def _first(ops: list[Op]) -> Op | None:
    return ops[0] if ops else None


def _most_units(function: Function, combining: bool) -> int:
    """How many units one thread can run side by side: a power of two."""
    for op in function.walk():
        if op.name == "check" and not combining:
            raise Declined("this check cannot be made ahead for several units at once", op)
    most = _MOST_WORK // max(work(function.body), 1)
    if most < 2:
        loops = [op for op in function.walk() if op.name == "loop"]
        raise Declined("each unit has enough work to keep a thread busy", _first(loops))
    return 1 << most.bit_length() - 1


def work(region: Region) -> int:
    total = 0
    for op in region.ops:
        inner = sum(map(work, op.regions))
        if op.name == "loop":
            inner *= integer(op.args[0]) or _MOST_WORK
        total += inner + own_work(op)
    return total


def trips_at_once(loop: Op, wanted: int) -> int:
    """A power of two, to unroll the loop by."""
    most = max(min(wanted, _MOST_UNROLLED // work(loop.regions[0])), 4)
    return 1 << most.bit_length() - 1


def own_work(op: Op) -> int:
    return 1 if OPS[op.name].exact or op.name == "fma" else _MATHS_WORK


def _width(function: Function, steps: Steps, accesses: list[Op], most: int) -> int:
    """How many units fill a wide access, or 1 if too few accesses would become wide."""
    sizes = [op.moved[0].type.itemsize for op in accesses]
    if not sizes:
        return 1
    width = min(max(WIDE_ACCESS // max(sizes), 4 // min(sizes)), most)
    moving = [op for op in function.walk() if op.regions and op.args[0] in steps.moving]
    apart = {inner for op in moving for inner in op.walk()}
    # Such an index may well be the next unit's neighbour, but no wide access can be made of it.
    irregular = sum(steps.of(op) is None for op in global_accesses(function.body.ops))

    def becomes_wide(op: Op) -> bool:
        first = steps.offset(op) + (steps.of(op) == -1)
        return (
            op not in apart
            and op.args[1] not in steps.moving
            and steps.alignment(op) >= min(op.moved[0].type.itemsize * width, WIDE_ACCESS)
            and (op.name == "load" or first % width == 0)
        )

    while width > 1:
        narrow = [op for op in accesses if not becomes_wide(op)]
        if 2 * len(narrow) + irregular // 2 < len(accesses) and all(
            op.name == "load" for op in narrow
        ):
            break
        width //= 2
    return width
