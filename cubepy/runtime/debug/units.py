"""The units that run together: a batch of whole cubes, and the subsets that branches leave."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cubepy.ir.facts import Triple
from cubepy.runtime.conversions import NDArray
from cubepy.support.arithmetic import ceil_div

# A value for each unit of the batch, or one NumPy scalar for them all.
Numbers = Any

PLANE = 32


class Units:
    """A subset of a batch's units. It is never empty: None stands for that."""

    def __init__(self, mask: NDArray, count: int) -> None:
        self.mask, self.count = mask, count

    @functools.cached_property
    def index(self) -> NDArray:
        return self.mask.nonzero()[0]

    def where(self, condition: Numbers) -> Units | None:
        """Those for which the condition holds: this very object if that is all of them."""
        if not condition.ndim:
            return self if condition else None
        mask = self.mask & condition
        count = int(np.count_nonzero(mask))
        return self if count == self.count else Units(mask, count) if count else None

    def take(self, values: Numbers) -> NDArray:
        """One value for each of these units."""
        taken: NDArray = values
        if not values.ndim:
            return np.full(self.count, values)
        return taken if self.count == self.mask.size else taken[self.index]

    def spread(self, values: NDArray) -> NDArray:
        """The inverse of `take`. Other units get zero."""
        if self.count == self.mask.size:
            return values
        spread = np.zeros(self.mask.size, values.dtype)
        spread[self.index] = values
        return spread


def _along(linear: Numbers, sizes: Triple, axis: int) -> Numbers:
    return linear // math.prod(sizes[:axis]) % sizes[axis] if sizes[axis] > 1 else np.int64(0)


class Batch:
    """Consecutive cubes of a launch. A unit's `id` counts through the launch, cube by cube."""

    def __init__(self, count: Triple, dim: Triple, first_cube: int, cubes: int) -> None:
        self.count, self.dim, self.cubes = count, dim, cubes
        self.cube_size = math.prod(dim)
        self.size = cubes * self.cube_size
        self.everyone = Units(np.ones(self.size, bool), self.size)
        own = np.arange(self.size, dtype=np.int64)
        self.id = own + first_cube * self.cube_size
        self.cube, self.unit = np.divmod(own, self.cube_size)  # the cube counts within the batch
        self._cube_pos = self.cube + first_cube if cubes > 1 else np.int64(first_cube)
        self._unit_pos = self.unit if self.cube_size > 1 else np.int64(0)
        self.planes = cubes * ceil_div(self.cube_size, PLANE)

    @functools.cached_property
    def lane(self) -> NDArray:
        return self.unit % PLANE

    @functools.cached_property
    def plane(self) -> NDArray:
        """Counted within the batch."""
        plane: NDArray = self.cube * (self.planes // self.cubes) + self.unit // PLANE
        return plane

    def position(self, kind: str, axis: int | None) -> Numbers:
        if kind == "count":
            return np.int64(math.prod(self.count) if axis is None else self.count[axis])
        if kind == "unit":
            return self._unit_pos if axis is None else _along(self._unit_pos, self.dim, axis)
        if kind == "cube":
            return self._cube_pos if axis is None else _along(self._cube_pos, self.count, axis)
        if axis is not None:
            return self.position("cube", axis) * self.dim[axis] + self.position("unit", axis)
        linear = np.int64(0)
        for axis in (2, 1, 0):
            linear = linear * self.count[axis] * self.dim[axis] + self.position(kind, axis)
        return linear

    def register(self, kind: str, axis: int | None) -> Numbers:
        if kind == "plane_dim":
            return np.int32(PLANE)
        if kind in ("lane", "plane"):
            return (self.lane if kind == "lane" else self.unit // PLANE).astype(np.int32)
        return self.position(kind, axis).astype(np.int32)

    def name(self, id: int) -> str:
        cube, unit = divmod(int(id), self.cube_size)
        return f"unit {_shown(unit, self.dim)} of cube {_shown(cube, self.count)}"

    def names(self, mask: NDArray) -> str:
        """Those in the first cube that has any, as in `units 0-3, 8 of cube 2`."""
        index = (mask & (self.cube == self.cube[mask.argmax()])).nonzero()[0]
        if index.size == 1:
            return self.name(self.id[index[0]])
        units = self.unit[index]
        runs = np.split(units, np.flatnonzero(np.diff(units) != 1) + 1)
        shown = [f"{run[0]}-{run[-1]}" if run.size > 1 else str(run[0]) for run in runs[:4]]
        cube = _shown(int(self.id[index[0]]) // self.cube_size, self.count)
        return f"units {', '.join(shown)}{'...' * (len(runs) > 4)} of cube {cube}"


def _shown(linear: int, sizes: Triple) -> str:
    rank = 3 if sizes[2] > 1 else 2 if sizes[1] > 1 else 1
    return str(tuple(int(_along(linear, sizes, a)) for a in range(rank)) if rank > 1 else linear)
