"""Chooses, at each launch, between a kernel and a variant of it that pays only for some sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

from cubepy.compiler import Compiled, Request, compile_kernel
from cubepy.ir.facts import WIDE_ACCESS, Hint, Lanes, Split, Table, Triple, Variant
from cubepy.launch.geometry import Geometry
from cubepy.launch.runner import Diversion, Run
from cubepy.passes import notes
from cubepy.passes.notes import Note
from cubepy.runtime import watching
from cubepy.runtime.client import Client

# Below these, much of each 2-D cube would be idle or on a border, or the launch is over at once.
FEWEST_UNITS, FEWEST_ROWS, FEWEST_COLUMNS = 1 << 20, 128, 256
# More columns than this keep a large GPU's memory busy as they are.
MOST_COLUMNS, FEWEST_TRIPS = 1 << 15, 256
_BUSY_THREADS, _CUBE, _SECTOR_ITEMS = 1 << 17, 256, 8
# Each cube clears and hands in a whole table, which takes many units to pay for.
MOST_TALLIED, UNITS_FOR_AN_ITEM = 4096, 4096
_KEPT_SHAPES = 256


def _in_rows(request: Request, units: int, columns: int, *pitches: int) -> Split | str:
    if units >= FEWEST_UNITS and FEWEST_COLUMNS <= columns <= units // FEWEST_ROWS:
        grid = Geometry.of_units((columns, -(-units // columns))).grid(request.target, "the device")
        if grid.small:
            return Split(grid.dim, grid.folded, math.gcd(WIDE_ACCESS, columns, *pitches))
    return (
        f"it pays from {FEWEST_UNITS} units, in at least {FEWEST_ROWS} rows of {FEWEST_COLUMNS}; "
        f"this launch has {units} in rows of {columns}"
    )


def _one_lane(request: Request, units: int, *sizes: int) -> Lanes | str:
    if units <= MOST_COLUMNS and max(sizes) >= FEWEST_TRIPS:
        return Lanes(1)
    return (
        f"it pays for up to {MOST_COLUMNS} units, from {FEWEST_TRIPS} trips; "
        f"this launch has {units}, of about {max(sizes)}"
    )


def _many_lanes(request: Request, units: int, *sizes: int) -> Lanes | str:
    if isinstance(refusal := _one_lane(request, units, *sizes), str):
        return refusal
    columns = _power_of_two(units)
    lanes = min(_BUSY_THREADS // columns, _CUBE // min(columns, _SECTOR_ITEMS))
    return Lanes(min(lanes, 32) if max(sizes) < 16 * _CUBE else lanes)


def _table(request: Request, units: int, *lengths: int) -> Table | str:
    size = max(_power_of_two(max(lengths)), _CUBE)
    if size <= MOST_TALLIED and units >= size * UNITS_FOR_AN_ITEM:
        return Table(size)
    return (
        f"it pays for up to {MOST_TALLIED} items, with {UNITS_FOR_AN_ITEM} units for each and "
        f"{_CUBE * UNITS_FOR_AN_ITEM} in all; this launch has {max(lengths)}, and {units} units"
    )


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


# Each takes the units in the launch and the hint's numbers. It gives the variant, or why not.
_CHOOSERS: dict[str, Callable[..., Variant | str]] = {
    notes.SPLIT_POSITION: _in_rows,
    notes.FETCH_COLUMNS: _one_lane,
    notes.SPREAD_COLUMNS: _many_lanes,
    notes.TALLY_ATOMICS: _table,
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
