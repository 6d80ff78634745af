"""What a compilation knows about its launch. Facts are coarse, so that few launches differ."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from cubepy.ir.types import DType, ItemType, StructType, VectorType, c128, f32, f64

if TYPE_CHECKING:
    from cubepy.ir.expressions import Expression

Triple = tuple[int, int, int]
Formula = tuple[tuple[Any, ...], ...]  # see `formulas`

# Both leave room under 2^31, so that a neighbour's position or index still fits in 32 bits.
SMALL_GRID = 1 << 30
SMALL_TENSOR = (1 << 31) - (1 << 20)
LARGE = 1 << 60
CLUSTER_WINDOW = 1 << 20  # in a cluster's buffer, the items from one cube's part to the next
THREADS = 256  # in most of the cubes that the passes choose
WIDE_ACCESS = 16  # bytes that one GPU thread can move at once
SECTOR = 32  # bytes: the least that a GPU's caches move


@dataclass(frozen=True)
class Grid:
    """The shape of the launch that a function's positions refer to."""

    dim: Triple = (1, 1, 1)
    rank: int = 3  # the count is 1 along the axes from here on
    small: bool = True  # it has at most SMALL_GRID units
    exact: bool = False  # `forall`: units beyond the extent must not run
    folded: bool = False  # it may have more cubes along an axis than the device allows
    # Once a pass has chosen its own cubes: how many of the user's units each covers, by axis.
    covers: Triple | None = None
    cube_limit: int | None = None  # along X, where a pass's cubes share the work out themselves
    flat: bool = False  # those cubes share out the work of all three axes
    tiled: bool = False  # the user's units are the instances of a tile kernel
    resident: int = 0  # cubes that should fit on one multiprocessor; the driver limits registers
    cluster: Triple = (1, 1, 1)  # cubes in a cluster
    dynamic_shared: int = 0  # bytes; only for targets that must know them when they compile
    # The cubes to start along each axis, where the scheduler's axes are not the user's.
    cubes: tuple[Expression, Expression, Expression] | None = None
    order: tuple[int, ...] = ()  # of the axes as a CPU counts through the cubes, from the fastest

    @property
    def units(self) -> int:
        return math.prod(self.dim)

    @property
    def linear(self) -> bool:
        return self.rank == 1 and self.units == self.dim[0]

    @property
    def most_units(self) -> int:
        # Cubes that a pass chose may reach a little beyond the user's extent.
        return (SMALL_GRID if self.small else LARGE) + (1 << 16 if self.covers else 0)

    @property
    def most_cubes(self) -> int:
        if self.covers and self.rank == 1:
            return self.most_units // max(self.covers[0], 1 if self.tiled else self.units)
        return self.most_units // self.units


class TensorFacts(NamedTuple):
    """What code may assume about a tensor argument. Other facts need another compilation."""

    item: ItemType
    ndim: int = 1
    contiguous: bool = False
    unit_stride: bool = False  # along the last axis
    aligned: bool = False  # the first item, to WIDE_ACCESS bytes
    rows_aligned: bool = False  # and every stride but the last
    small: bool = True  # it spans at most SMALL_TENSOR scalars
    offset: bool = False  # the first item is not at the start of its binding
    by_columns: bool = False  # the last axis but one has stride 1, and the others are aligned
    forward: bool = False  # no stride is negative
    whole_pieces: bool = False  # each line of stride 1 starts and ends at a multiple of 16 bytes
    addressed: bool = False  # it is too large for a binding


@dataclass(frozen=True)
class TensorArgument:
    name: str
    position: int  # among the kernel's flattened run-time arguments
    facts: TensorFacts
    flat: bool  # an `Array`
    aliased: bool


@dataclass(frozen=True)
class ScalarArgument:
    name: str
    position: int
    type: DType
    weak: bool  # declared `int` or `float`


@dataclass(frozen=True)
class ComptimeArgument:
    name: str
    value: Any


@dataclass(frozen=True)
class StructArgument:
    name: str
    cls: type
    fields: tuple[Argument, ...]


Argument = TensorArgument | ScalarArgument | ComptimeArgument | StructArgument


def leaves(arguments: tuple[Argument, ...]) -> list[TensorArgument | ScalarArgument]:
    """The run-time arguments, with structs taken apart, by position."""
    found: list[TensorArgument | ScalarArgument] = []
    for argument in arguments:
        if isinstance(argument, StructArgument):
            found += leaves(argument.fields)
        elif not isinstance(argument, ComptimeArgument):
            found.append(argument)
    return found


def float_type(arguments: Iterable[Argument]) -> DType:
    """How a kernel carries `float`: as f64 if one of its run-time arguments holds that."""
    items = [a.type for a in arguments if isinstance(a, ScalarArgument)]
    pending: list[ItemType] = [
        *items,
        *(a.facts.item for a in arguments if isinstance(a, TensorArgument)),
    ]
    for item in pending:
        if isinstance(item, StructType):
            pending += [field for _, field in item.fields]
        elif isinstance(item, VectorType):
            pending.append(item.element)
    return f64 if f64 in pending or c128 in pending else f32


class Slot(NamedTuple):
    """A number that the host passes to a kernel.

    Of the argument at `position`: `scalar`, `real`, `imag`, `length`, `shape`, `stride`, `offset`,
    `address`. Of the launch: `count` and `extent` (the user's cubes and units), `cubes` (those that
    run, before folding), `program` (its number in fault reports). Of its scalar arguments, by a
    formula: `derived`.
    """

    kind: str
    type: DType
    position: int = -1
    axis: int = 0
    multiple: int = 1  # the value is known to be a multiple of this
    formula: Formula = ()

    @property
    def is_size(self) -> bool:
        """Whether it is an integer that the host knows before it chooses a program."""
        kinds = ("scalar", "shape", "length", "stride", "extent", "count")
        return self.kind in kinds and self.type.is_integer

    @property
    def number(self) -> Slot:
        """The same slot without its `multiple`, to identify the number itself."""
        return self._replace(multiple=1)

    def __repr__(self) -> str:
        if self.formula:
            return f"derived {{{'; '.join(' '.join(map(str, step)) for step in self.formula)}}}"
        of = f" of #{self.position}" if self.position >= 0 else ""
        by_axis = self.kind in ("shape", "stride", "count", "extent", "cubes")
        multiple = f" by {self.multiple}" if self.multiple > 1 else ""
        return f"{self.kind}{f'[{self.axis}]' if by_axis else ''}{of}{multiple}"
