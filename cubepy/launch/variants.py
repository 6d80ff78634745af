"""Chooses, at each launch, between a kernel and a variant of it that pays only for some sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from cubepy.compiler import Compiled, Request
from cubepy.compiler.driver import compile_kernel
from cubepy.ir import notes
from cubepy.ir.facts import (
    SHORTEST_ROW,
    THREADS,
    WIDE_ACCESS,
    Hint,
    Lanes,
    Length,
    Split,
    Table,
    Triple,
    Variant,
)
from cubepy.ir.notes import Note
from cubepy.launch.geometry import Geometry
from cubepy.launch.runner import Diversion, Run
from cubepy.runtime import watching
from cubepy.runtime.client import Client
from cubepy.support.arithmetic import ceil_div, next_power_of_two

# Below these, much of each 2-D cube would be idle or on a border, or the launch is over at once.
FEWEST_UNITS, FEWEST_ROWS, FEWEST_COLUMNS = 1 << 20, 128, 256
# More columns than these keep a large GPU as busy as the rewrites would.
_MOST_SHARED, _MOST_FETCHED, FEWEST_TRIPS = 1 << 16, 3 << 13, 256
_BUSY_THREADS, _BUSY_CUBES, _LARGEST_CUBE = 1 << 17, 64, 1024
_SECTOR_ITEMS, _LINE_ITEMS, _LOADERS = 8, 32, 8
_MANY_TRIPS, _LANES_FOR_FEW_TRIPS = 4096, 32
# Each cube clears and hands in a whole table, which takes many units to pay for.
_SMALLEST_TABLE, MOST_TALLIED, UNITS_FOR_AN_ITEM = THREADS, 4096, 128
_UNITS_OF_A_CUBE, FEWEST_LONG_CUBES = (1 << 15, 1 << 13), 512
FEWEST_SHORT_ROWS = 1 << 18  # each length compiles again
_KEPT_SHAPES = 256


def _in_rows(request: Request, units: int, columns: int, *pitches: int) -> Split | str:
    if units >= FEWEST_UNITS and FEWEST_COLUMNS <= columns <= units // FEWEST_ROWS:
        grid = Geometry.of_units((columns, ceil_div(units, columns))).grid(
            request.target, "the device"
        )
        if grid.small:
            return Split(grid.dim, grid.folded, math.gcd(WIDE_ACCESS, columns, *pitches))
    return (
        f"it pays from {FEWEST_UNITS} units, in at least {FEWEST_ROWS} rows of {FEWEST_COLUMNS}; "
        f"this launch has {units} in rows of {columns}"
    )


def _trips(sizes: Sequence[int]) -> int:
    return max(size // (by or 1) for size, by in zip(sizes[::2], sizes[1::2], strict=True))


def _not_columns(units: int, trips: int, most: int) -> str | None:
    if units <= most and trips >= FEWEST_TRIPS:
        return None
    return (
        f"it pays for up to {most} units, from {FEWEST_TRIPS} trips; "
        f"this launch has {units}, of about {trips}"
    )


def _fetching_lanes(request: Request, units: int, *sizes: int) -> Lanes | str:
    lanes = min(1 + _LOADERS, request.target.max_units // _LINE_ITEMS)
    return _not_columns(units, _trips(sizes), _MOST_FETCHED) or Lanes(lanes, _LINE_ITEMS)


def _sharing_lanes(request: Request, units: int, *sizes: int) -> Lanes | str:
    """A cube reads whole cache lines, unless there would then be too few cubes."""
    if refusal := _not_columns(units, trips := _trips(sizes), _MOST_SHARED):
        return refusal
    columns, target = next_power_of_two(units), request.target
    across = _LINE_ITEMS if columns >= _BUSY_CUBES * _LINE_ITEMS else min(_SECTOR_ITEMS, columns)
    threads = next_power_of_two(min(_LARGEST_CUBE, target.max_units, target.max_dim[0]) + 1) // 2
    lanes = min(max(_BUSY_THREADS // columns, 4), threads // across)
    return Lanes(min(lanes, _LANES_FOR_FEW_TRIPS) if trips < _MANY_TRIPS else lanes, across)


def _table(request: Request, units: int, *lengths: int) -> Table | str:
    size = max(next_power_of_two(max(lengths)), _SMALLEST_TABLE)
    if size <= MOST_TALLIED and units >= size * UNITS_FOR_AN_ITEM:
        return Table(size, next((n for n in _UNITS_OF_A_CUBE if units >= n * FEWEST_LONG_CUBES), 1))
    return (
        f"it pays for up to {MOST_TALLIED} items, with {UNITS_FOR_AN_ITEM} units for each and "
        f"{_SMALLEST_TABLE * UNITS_FOR_AN_ITEM} in all; this launch has {max(lengths)}, "
        f"and {units} units"
    )


def _length(request: Request, units: int, length: int) -> Length | str:
    if units >= FEWEST_SHORT_ROWS and 0 < length < SHORTEST_ROW:
        return Length(length)
    return (
        f"it pays from {FEWEST_SHORT_ROWS} rows of under {SHORTEST_ROW} items; "
        f"this launch has {units}, of {length}"
    )


# Each takes the units in the launch and the hint's numbers. It gives the variant, or why not.
_CHOOSERS: dict[str, Callable[..., Variant | str]] = {
    notes.SPLIT_POSITION: _in_rows,
    notes.FETCH_COLUMNS: _fetching_lanes,
    notes.SPREAD_COLUMNS: _sharing_lanes,
    notes.TALLY_ATOMICS: _table,
    notes.SHORT_ROWS: _length,
}


def diversion(
    client: Client, request: Request, hint: Hint, run_of: Callable[[Request, Compiled], Run]
) -> Diversion:
    """Each variant is compiled when a launch first needs it."""

    @functools.cache
    def run_for(variant: Variant) -> Run | None:
        varied = dataclasses.replace(request, variant=variant)
        with watching.preparing("compile", request.kernel.__name__, client):
            compiled = _compiled(varied)
            return None if compiled.program.plan.grid.hint else run_of(varied, compiled)

    @functools.lru_cache(_KEPT_SHAPES)
    def choose(extent: Triple, *numbers: int) -> Run | None:
        variant = _CHOOSERS[hint.rewrite](request, math.prod(extent), *numbers)
        return None if isinstance(variant, str) else run_for(variant)

    return choose


def notes_of(
    request: Request, plain: Compiled, hint: Hint, extent: Triple, *numbers: int
) -> list[Note]:
    """Those of the kernel that this launch would run."""
    variant = _CHOOSERS[hint.rewrite](request, math.prod(extent), *numbers)
    if isinstance(variant, str):
        return [Note(hint.rewrite, False, variant), *plain.notes]
    return _compiled(dataclasses.replace(request, variant=variant)).notes


def _compiled(request: Request) -> Compiled:
    """If the rewrite does not apply after all, this is the plain kernel again, with its hint."""
    options = dataclasses.replace(request.options, print_ir=False)
    return compile_kernel(dataclasses.replace(request, options=options))
