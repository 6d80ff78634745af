"""Searches for the CPU schedule that the cost model likes best, by coordinate descent.

A `Family` fixes what the lanes lie along: one of the nest's axes, or the trips of some loops.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.ir.schedules import Factors, Schedule, SpreadLoop, Staging
from cubepy.schedule.costs.options import Chain
from cubepy.schedule.cpu.facts import Facts
from cubepy.schedule.cpu.model import estimate
from cubepy.schedule.cpu.runs import NEAR
from cubepy.schedule.rewrites.cubes import reach
from cubepy.schedule.search import Candidate, finished

Knobs = Mapping[str, Any]
_SPREAD_LANES = 16
_MOST_COVERED, _MOST_UNITS = 1 << 16, 16
_REGISTER_BLOCKS = (32, 6), (64, 4), (64, 6)  # lanes and units
_MOST_PACKED = 1 << 19  # items in a thread's panels
_GAIN = 0.985  # a step must gain more than the model's noise


@dataclass(frozen=True, eq=False)
class Family:
    facts: Facts
    base: Schedule  # with the choices that are not knobs
    along: int  # the axis of the lanes, or of neighbouring units if the lanes share loops out
    chains: tuple[Chain, ...] = ()

    def values(self) -> dict[str, Sequence[Any]]:
        """The values that each knob can take. The descent starts from the first."""
        options = self.facts.options
        table = options.masked
        axes = [n for n, units in enumerate(table.active) if units > 1]
        # Units cannot share a loop that they disagree on, nor a local array.
        ragged = sum({1 << n for x in self.facts.loops for n in axes if x.axes >> n & 1})
        jammable = [] if options.has_local_memory else [n for n in axes if not ragged >> n & 1]
        # Which axis the rounds go along, how many units are jammed along it, and whether to pack.
        blocks = [(self.along, 1, False)]
        for n in axes:
            sizes = [1, 2, 4] if self.chains else [1, 2, 3, 4, 6, 8, 12, 16]
            if n not in jammable or (n == self.along and not self.chains):
                sizes = [1]
            packs = [False, True][: 1 + bool(self.facts.operands and not self.chains)]
            blocks += [(n, x, pack) for x in sizes if x <= table.active[n] for pack in packs]
        if self.facts.operands and not self.chains:
            blocks.append((self.along, 1, True))
        short = [n for n in jammable if n != self.along and table.bounds[n] <= NEAR]
        unrolls = not self.chains and any(x.is_unrolled for x in table.loops.values())
        widest = max((x.size for x, _ in table.body.all_accesses()), default=4)
        lanes = [16, 1, 8, 32, 64][: 4 + (64 * widest <= 4 * self.facts.machine.vector)]
        if self.chains:  # four vectors hide the latency of what a loop carries
            lanes = sorted({_SPREAD_LANES, self.facts.machine.vector})
        return {
            "block": list(dict.fromkeys(blocks)),
            "short": [(), *[tuple(short)] * bool(short)],  # axes that each lane takes whole
            "unroll": [1, 2, 4, 8, 16] if unrolls else [1],
            "lanes": lanes,
            "fused": [1, 2, 4] if self.facts.fused and not self.chains else [1],
            "rounds": [16, 1, 4, 64, 256, 1024],
            "interior": [False, True],
            "streams": [False, True],  # the rounds follow the lanes, though units are jammed
        }

    def schedule(self, knobs: Knobs) -> Schedule | None:
        """None if the values do not go together."""
        options, table = self.facts.options, self.facts.options.masked
        (blocked, units, packs), lanes = knobs["block"], knobs["lanes"]
        axes = [Factors()] * len(table.active)
        for n in knobs["short"]:
            axes[n] = Factors(width=table.bounds[n])
        if not self.chains:
            axes[self.along] = Factors(lanes)
        if units > 1:
            axes[blocked] = Factors(width=units)
        others = [n for n in self._by_closeness() if n not in (self.along, blocked)]
        streams = blocked == self.along or (knobs["streams"] and units > 1 and not packs)
        others.insert(0 if streams else len(others), blocked)
        whole = all(options.fits(n, axis.covers) for n, axis in enumerate(axes))
        has_edges = bool(options.borders) or not whole
        schedule = self.base._replace(
            axes=tuple(axes),
            order=tuple(dict.fromkeys([self.along, *others])),
            streams=streams,
            rounds=1 if packs and streams else knobs["rounds"],
            interior=knobs["interior"] or not has_edges,
            masked=has_edges,
            sliding=1 << self.along if lanes > 1 and not self.chains else 0,
            unroll=knobs["unroll"],
            fused=knobs["fused"],
            lanes=lanes if self.chains else 1,
            spread=tuple(x for chain in self.chains for x in _spread(chain, lanes, units)),
        )
        if max(reach(schedule)) > _MOST_COVERED or schedule.units > _MOST_UNITS:
            return None
        if lanes == 1 and schedule.unroll > 1:  # LLVM unrolls and vectorises scalar loops itself
            return None
        if not packs:
            return schedule
        depths = self.facts.depths(schedule)
        depth = max(depths, default=0)
        fits = 0 < depth * len(depths) * lanes <= _MOST_PACKED and lanes > 1
        return schedule._replace(staging=Staging(depth=int(depth))) if fits else None

    def _by_closeness(self) -> list[int]:
        """The axes, from the one along which the items lie closest together."""
        table = self.facts.options.masked
        accesses = [access for access, _ in table.body.all_accesses()]

        def distance(axis: int) -> float:
            return sum(math.log1p(abs(x.strides.get(1 << axis, 0))) for x in accesses)

        return sorted(range(len(table.active)), key=distance)


def _spread(chain: Chain, lanes: int, units: int) -> Iterator[SpreadLoop]:
    """The innermost loop takes all the lanes."""
    for loop in chain:
        threads = lanes if loop is chain[-1] else 1
        whole = loop.most is not None and loop.most <= threads
        yield SpreadLoop(loop.number, Factors(threads), whole)


def families(facts: Facts, base: Schedule) -> Iterator[Family]:
    table = facts.options.masked
    axes = [n for n, units in enumerate(table.active) if units > 1] or [0]
    yield from (Family(facts, base, along) for along in axes)
    for chains in facts.options.spreads():
        yield from (Family(facts, base, along, chains) for along in axes)


class Descent:
    def __init__(self, family: Family) -> None:
        self.family, self.values = family, family.values()
        self.knobs = {name: values[0] for name, values in self.values.items()}
        self.best: Candidate | None = None
        self._tried: set[Schedule] = set()
        self._try({})

    @property
    def seconds(self) -> float:
        return self.best.estimate.seconds if self.best else math.inf

    def _try(self, change: Knobs) -> bool:
        schedule = self.family.schedule({**self.knobs, **change})
        if schedule is None or schedule in self._tried:
            return False
        self._tried.add(schedule)
        found = estimate(self.family.facts, schedule)
        if better := found.seconds < self.seconds * _GAIN:
            self.knobs, self.best = {**self.knobs, **change}, Candidate(found, schedule)
        return better

    def _joint_changes(self) -> Iterator[Knobs]:
        """Changes of several knobs that only help together, which the descent would miss."""
        family, blocks = self.family, self.values["block"]
        if family.facts.options.borders:  # the version with no masks needs rounds to gain from
            yield from ({"block": blocks[0], "interior": True, "rounds": n} for n in (16, 64))
        # Jammed units share a window's loads only in the version with no masks.
        windows = family.facts.options.windows & ~(1 << family.along)
        sharing = {"interior": True, "streams": True, "rounds": 64}
        for block in (x for x in blocks if windows >> x[0] & 1 and x[1] in (2, 4)):
            for unroll in self.values["unroll"][::3]:
                yield {"block": block, "unroll": unroll, **sharing}
        # A transposition may write along its rows, and read whole lines of its columns.
        yield from ({"block": x, "streams": True} for x in blocks if x[1:] == (_MOST_UNITS, False))
        # More lanes leave registers for fewer units.
        for lanes, units in _REGISTER_BLOCKS if family.facts.operands else ():
            fitting = (x for x in blocks if x[1] == units and lanes in self.values["lanes"])
            yield from ({"block": block, "lanes": lanes} for block in fitting if block[2])

    def sweep(self) -> bool:
        """Tries every value of each knob in turn. Gives whether any helped."""
        changes: list[Knobs] = [{name: x} for name, values in self.values.items() for x in values]
        changes += self._joint_changes()
        # One lane is a poor start for the other knobs, so it is tried last and by itself.
        scalar = {name: values[0] for name, values in self.values.items()} | {"lanes": 1}
        changes = [x for x in changes if x != {"lanes": 1} or len(self.values["lanes"]) == 1]
        scalars = [scalar, scalar | {"rounds": 1}] * (1 in self.values["lanes"])
        return any([self._try(x) for x in changes + scalars])


def search(found: list[Family]) -> list[Candidate]:
    """The best of each family, from the best. Those that fall far behind are left early."""
    descents = [Descent(family) for family in found]
    active = descents
    for behind in (2.0, 1.3, 1.0):
        active = [x for x in active if x.sweep()]
        best = min(x.seconds for x in descents)
        active = [x for x in active if x.seconds <= best * behind]
    return [
        x.best._replace(schedule=finished(x.family.facts.options, x.best.schedule))
        for x in sorted(descents, key=lambda x: x.seconds)
        if x.best
    ]
