"""Finds data races: two units touch the same bytes, one changes them, and nothing orders the two.

The answer does not depend on the order in which the interpreter happens to run the units. Each
cell of memory remembers who touched it and when, and `Ordering` says if that came before.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cubepy.ir.nodes import Op
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.debug.units import PLANE, Batch, Units

# A time has a count of accesses in its high bits. These low bits say which operation made it.
_SITE_BITS = 24
_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("write", "atomic", "read", "atomic read"),
    "atomic": ("write", "read"),
    "atomic read": ("write",),
}


class Ordering:
    """The happens-before relation: which earlier accesses each unit of the batch is ordered after.

    Atomics are judged leniently: what a unit did before an atomic write counts as seen by any unit
    that later uses an atomic's result, whatever their addresses.
    """

    def __init__(self, units: int, cube_size: int, signals: bool) -> None:
        """`signals`: the kernel uses the result of some atomic."""
        self.now = 0
        self._sites: dict[Op, int] = {}
        self._signals = signals
        self._unit_released = np.zeros(units * signals, np.int64)
        self._cube_released = np.zeros(units // cube_size * signals, np.int64)

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self._barrier = np.zeros(batch.cubes, np.int64)
        self._acquired = np.zeros(batch.size, np.int64)
        self._lanes: NDArray | None = None  # for each unit, when it last met each lane

    def tick(self, op: Op) -> int:
        site = self._sites.setdefault(op, len(self._sites))
        self.now = ((self.now >> _SITE_BITS) + 1 << _SITE_BITS) + site
        return self.now

    def op_at(self, time: int) -> Op:
        return list(self._sites)[time % (1 << _SITE_BITS)]

    def sync_cube(self, op: Op, cubes: NDArray) -> None:
        self._barrier[cubes] = self.tick(op)
        if self._signals:
            acquired = self._acquired.reshape(self.batch.cubes, -1)
            acquired[cubes] = acquired[cubes].max(axis=1, keepdims=True)

    def sync_plane(self, op: Op, units: Units) -> None:
        batch, index = self.batch, units.index
        if self._lanes is None:
            self._lanes = np.zeros((batch.size, PLANE), np.int64)
        planes = batch.plane[index]
        self._lanes[index, batch.lane[index]] = self.tick(op)
        starts = np.diff(planes, prepend=-1) != 0
        first, group = starts.nonzero()[0], starts.cumsum() - 1
        for known in (self._lanes, self._acquired):
            known[index] = np.maximum.reduceat(known[index], first)[group]

    def atomic(self, index: NDArray, releases: bool, acquires: bool) -> None:
        batch = self.batch
        if acquires:
            self._acquired[index] = self.now
        if releases and self._signals:
            ids = batch.id[index]
            self._unit_released[ids] = self.now
            self._cube_released[ids // batch.cube_size] = self._barrier[batch.cube[index]]
            if self._lanes is not None:
                rows, lanes = self._lanes[index].nonzero()
                mates = (ids - batch.lane[index])[rows] + lanes
                np.maximum.at(self._unit_released, mates, self._lanes[index[rows], lanes])

    def barrier_needed(self, who: NDArray, when: NDArray, others: NDArray) -> NDArray:
        """Which barrier would order each access before the matching unit of `others`.

        0: it is ordered already; 1: a plane's barrier; 2: a cube's; 3: no barrier would.
        """
        batch = self.batch
        index = others - batch.id[0]
        cube, unit = np.divmod(who, batch.cube_size)
        within = np.where(unit // PLANE == batch.unit[index] // PLANE, 1, 2)
        within *= when > self._barrier[batch.cube[index]]
        return np.where((cube != others // batch.cube_size) & (when != 0), 3, within)

    def precedes(self, who: NDArray, when: NDArray, index: NDArray) -> NDArray:
        """Whether each access, by another unit, comes before what the unit at `index` does now."""
        batch = self.batch
        cube, unit = np.divmod(who, batch.cube_size)
        same_cube = cube == batch.id[index] // batch.cube_size
        ordered: NDArray = same_cube & (when < self._barrier[batch.cube[index]])
        if self._lanes is not None:
            same_plane = same_cube & (unit // PLANE == batch.unit[index] // PLANE)
            ordered |= same_plane & (when < self._lanes[index, unit % PLANE])
        if self._signals:
            released = np.maximum(self._unit_released[who], self._cube_released[cube])
            ordered |= (when < released) & (when < self._acquired[index])
        return ordered


class Race(NamedTuple):
    at: int  # which of the accesses being made
    kind: str  # of the earlier access
    who: int
    when: int


class _Layer(NamedTuple):
    who: NDArray
    when: NDArray  # zero for never


class History:
    """Shadow memory. For each cell and kind of access it keeps the last, and one by another unit.

    Two are enough, since the next unit to come differs from at least one of them. The second is the
    one that needs the widest barrier to be ordered with the last.
    """

    def __init__(self, cells: int, ordering: Ordering) -> None:
        self._cells, self._ordering = cells, ordering
        self._layers: dict[str, list[_Layer]] = {}

    def race(
        self, kind: str, cells: NDArray, index: NDArray, changes: NDArray | None
    ) -> Race | None:
        """`changes` says which writes alter their cell. Writes that agree do not race."""
        ids = self._ordering.batch.id[index]
        for earlier in _CONFLICTS[kind]:
            for layer in self._layers.get(earlier, ()):
                who, when = layer.who[cells], layer.when[cells]
                others = (who != ids) & (when != 0)
                if changes is not None and earlier == "write":
                    others &= changes
                if not (at := others.nonzero()[0]).size:
                    continue
                at = at[~self._ordering.precedes(who[at], when[at], index[at])]
                if at.size:
                    return Race(int(at[0]), earlier, int(who[at[0]]), int(when[at[0]]))
        return None

    def record(self, kind: str, cells: NDArray, index: NDArray) -> None:
        ids, now = self._ordering.batch.id[index], self._ordering.now
        layers = self._layers.get(kind) or self._layers.setdefault(kind, [self._new_layer()])
        last = layers[0]
        before = _Layer(last.who[cells], last.when[cells])
        last.who[cells], last.when[cells] = ids, now
        kept = last.who[cells]
        for who, when, displaced in (
            (*before, (before.who != kept) & (before.when != 0)),
            (ids, np.broadcast_to(now, ids.shape), ids != kept),
        ):
            if not (at := displaced.nonzero()[0][::-1]).size:
                continue
            if len(layers) == 1:
                layers.append(self._new_layer())
            second, barrier_needed = layers[1], self._ordering.barrier_needed
            held = barrier_needed(second.who[cells[at]], second.when[cells[at]], kept[at])
            at = at[barrier_needed(who[at], when[at], kept[at]) >= held]
            second.who[cells[at]] = who[at]
            second.when[cells[at]] = when[at]

    def _new_layer(self) -> _Layer:
        return _Layer(np.zeros(self._cells, np.int64), np.zeros(self._cells, np.int64))


def cell_size(*sizes: int) -> int:
    """The most bytes that accesses of these sizes and offsets never split."""
    return math.gcd(*sizes) or 1
