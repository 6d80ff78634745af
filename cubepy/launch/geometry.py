"""A launch's count and dim: checks them, and finds the few facts that its code is compiled for.

They are CUDA's `gridDim` and `blockDim`. Users' pickles refer to `Geometry`, so it must stay here.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.errors import ArgumentTypeError, ArgumentValueError
from cubepy.ir.facts import SMALL_GRID, Grid, Triple
from cubepy.ir.target import Target
from cubepy.runtime.operator_context import concrete
from cubepy.support.arithmetic import ceil_div

_MOST_CUBES = 2**31 - 1  # along an axis
_MOST_UNITS = 1 << 47
# The compiler may choose smaller cubes than the user's. `Grid.folded` allows for cubes that cover
# this many units along X; a schedule with smaller ones decides on folding for itself.
_FEWEST_COVERED = 16
_COUNT_LIMITS = (65535, _MOST_CUBES)  # every device's limit is one of these, or is treated as one
_FORALL_DIMS: dict[int, Triple] = {1: (256, 1, 1), 2: (32, 8, 1), 3: (32, 4, 2)}


def as_triple(value: Any, what: str, least: int) -> Triple:
    parts = value if isinstance(value, tuple | list) else (value,)
    try:
        sizes = [operator.index(concrete(part)) for part in parts]
    except TypeError:
        raise ArgumentTypeError(
            f"{what} must be an int or a tuple of up to three, not {value!r}"
        ) from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ArgumentValueError(
            f"{what} must be one to three ints of {least} or more, not {value!r}"
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def as_option(dim: Sequence[int]) -> str:
    """A dim as the command line's `--cube-dim` takes it."""
    return ",".join(map(str, dim)).removesuffix(",1").removesuffix(",1")


@dataclass(frozen=True, slots=True)
class Geometry:
    """The size of one launch: `count` cubes of `dim` units."""

    count: Triple
    dim: Triple
    extent: Triple  # the units along each axis
    exact: bool = False  # no unit beyond the extent may run, as under `forall`

    @classmethod
    def of_cubes(cls, count: Any, dim: Any) -> Geometry:
        """For `kernel[count, dim]`."""
        (x, y, z), sizes = as_triple(count, "count", 0), as_triple(dim, "dim", 1)
        return cls((x, y, z), sizes, (x * sizes[0], y * sizes[1], z * sizes[2]))._within_limits()

    @classmethod
    def of_units(cls, extent: Any, tile: Any = None) -> Geometry:
        """For `kernel.forall(extent)`. `tile` is the dim, if the user chose one."""
        x, y, z = as_triple(extent, "the extent", 0)
        dim = as_triple(tile, "dim", 1) if tile else _FORALL_DIMS[3 if z > 1 else 2 if y > 1 else 1]
        return cls(
            (ceil_div(x, dim[0]), ceil_div(y, dim[1]), ceil_div(z, dim[2])), dim, (x, y, z), True
        )._within_limits()

    def _within_limits(self) -> Geometry:
        if max(self.count) > _MOST_CUBES or math.prod(self.extent) > _MOST_UNITS:
            raise ArgumentValueError(
                f"count {self.count} is over the limit of {_MOST_CUBES} cubes along an axis, "
                f"or {_MOST_UNITS} units in all"
            )
        return self

    def facts(self) -> tuple[Any, ...]:
        """What the code depends on. Launches that agree on these can run the same code.

        The last says, for each axis, how many of `_COUNT_LIMITS` its count of cubes may exceed.
        """
        rank = 3 if self.count[2] > 1 else 2 if self.count[1] > 1 else 1
        small = math.prod(self.count) * math.prod(self.dim) <= SMALL_GRID
        most = (max(self.count[0], ceil_div(self.extent[0], _FEWEST_COVERED)), *self.extent[1:])
        beyond = tuple(sum(cubes > limit for limit in _COUNT_LIMITS) for cubes in most)
        return self.dim, rank, small, self.exact, beyond

    def grid(self, target: Target, device: str) -> Grid:
        check_dim(self.dim, target, device)
        dim, rank, small, exact, beyond = self.facts()
        # More cubes than the device allows along an axis are folded into its other axes.
        folded = any(
            n > (limit >= _MOST_CUBES) for n, limit in zip(beyond, target.max_count, strict=True)
        )
        return Grid(dim, rank, small, exact, folded)


def check_dim(dim: Triple, target: Target, device: str) -> None:
    if math.prod(dim) > target.max_units or any(map(operator.gt, dim, target.max_dim)):
        raise ArgumentValueError(
            f"dim {dim} is over the limit of {device}: at most {target.max_units} units in a "
            f"cube, and {target.max_dim} along the axes"
        )
