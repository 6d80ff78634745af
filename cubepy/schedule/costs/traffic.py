"""Counts the sectors, cache lines and instructions that one access takes under a schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cubepy.ir.facts import SECTOR, WIDE_ACCESS
from cubepy.ir.schedules import Factors
from cubepy.schedule.costs.table import Access

LINE, PLANE = 128, 32  # bytes that caches look up; threads that access as one

Walk = tuple[float, float]  # a step in bytes, and how many places it visits
Plane = tuple[tuple[int, int], ...]  # how many of a plane's threads lie along each variable


class Footprint(NamedTuple):
    """The memory that some accesses touch, as contiguous segments of equal length."""

    segments: float
    length: float  # of each, in bytes

    def pieces(self, size: int, aligned: int) -> float:
        """The blocks of `size` bytes it touches, if segments start at multiples of `aligned`."""
        return self.segments * max((self.length + size - min(aligned, size)) / size, 1)


def footprint(walks: Iterable[Walk], length: float, gap: float = SECTOR) -> Footprint:
    """Places that are at most `gap` apart count as one segment."""
    segments = 1.0
    for step, count in sorted(walks):
        if step <= length or step <= gap:
            length += step * (count - 1)
        else:
            segments *= count
    return Footprint(segments, length)


def reached(access: Access, counts: Mapping[int, float]) -> Footprint:
    """The items that so many values of each variable touch."""
    key = tuple([counts.get(variable, 1) for variable in access.strides])
    found: Footprint | None = access.memo.get(key)
    if found is None:
        found = access.memo[key] = _reached(access, key)
    return found


def _reached(access: Access, counts: tuple[float, ...]) -> Footprint:
    size, halo = access.size, access.halo
    pairs = zip(access.strides.items(), counts, strict=True)
    walks = [(abs(stride) * size, count, halo[v]) for (v, stride), count in pairs]
    found = footprint([(step, n + more) for step, n, more in walks], size * (1 + halo[0]))
    if len(access.offsets) > 1:  # accesses that lie far apart share nothing
        one = footprint([walk[:2] for walk in walks], size)
        apart = Footprint(one.segments * len(access.offsets), one.length)
        return min(found, apart, key=lambda x: x.pieces(SECTOR, size))
    return found


class Requests(NamedTuple):
    """What a thread issues for one block of its units and trips."""

    instructions: float
    items: float  # in each, on average
    lines: float  # that a plane touches with each
    sectors: float


def requests(access: Access, factors: Mapping[int, Factors], plane: Plane, widest: int) -> Requests:
    """`widest` is what masks allow."""
    own = tuple([(v, factors[v]) for v in access.strides if v in factors])
    found: Requests | None = access.memo.get(key := (own, plane, widest))
    if found is None:
        found = access.memo[key] = _requests(access, dict(own), plane, widest)
    return found


def _requests(access: Access, factors: dict[int, Factors], plane: Plane, widest: int) -> Requests:
    size, width = access.size, min(max(WIDE_ACCESS // access.size, 1), access.multiple, widest)
    for variable, step in access.exact.items():
        run = factors[variable].width if variable in factors else 1
        width = min(width, step * run & -(step * run))
        if access.masked & variable:
            width = 1
    # The other threads matter to a thread's own accesses only where they lie between its runs.
    own = [(v, x if x.repeats > 1 else Factors(1, x.width)) for v, x in factors.items()]
    key = width, tuple([(v, x) for v, x in own if x.units > 1])
    if key not in access.memo:
        access.memo[key] = _instructions(access, *key)
    instructions, items = access.memo[key]
    walks = [
        (abs(access.strides[v]) * factors[v].width * size, n) for v, n in plane if v in factors
    ]
    aligned = LINE if access.multiple * size >= WIDE_ACCESS and not access.halo[0] else size
    lines = footprint(walks, items * size, LINE).pieces(LINE, aligned)
    sectors = footprint(walks, items * size).pieces(SECTOR, aligned)
    return Requests(instructions, items, min(lines, PLANE), min(sectors, PLANE))


def _instructions(
    access: Access, width: int, factors: Iterable[tuple[int, Factors]]
) -> tuple[int, float]:
    """How many a thread issues, if each moves up to `width` items; and their mean items."""
    places, apart = set(access.offsets), 1
    for variable, factor in factors:
        stride = access.strides[variable]
        if abs(stride) > 1e9 or (len(access.offsets) == 1 and abs(stride) > 256):
            apart *= factor.units
        elif variable in access.exact:
            moves = [access.exact[variable] * n for n in factor.offsets]
            places = {(far, near + move) for far, near in places for move in moves}
        else:
            moves = [int(stride * n) for n in factor.offsets]
            places = {(far + move, near) for far, near in places for move in moves}
    if width == 1:
        instructions = len({far + near for far, near in places})
    else:
        chunks = Counter([(far, near // width) for far, near in places])
        instructions = sum(map(int.bit_count, chunks.values()))
    return instructions * apart, min(len(places) / instructions, width)
