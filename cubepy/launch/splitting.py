"""Chooses, at each launch, between a flat kernel and the same in rows and columns."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

from cubepy.compiler import Compiled, Request, compile_kernel
from cubepy.ir.facts import WIDE_ACCESS, Split
from cubepy.launch.geometry import Geometry
from cubepy.launch.runner import Diversion, Run
from cubepy.passes.notes import SPLIT_POSITION, Note
from cubepy.runtime import watching
from cubepy.runtime.client import Client

# Below these, much of each 2-D cube would be idle or on a border, or the launch is over at once.
FEWEST_UNITS, FEWEST_ROWS, FEWEST_COLUMNS = 1 << 20, 128, 256
_KEPT_SHAPES = 256


def _split_for(request: Request, units: int, columns: int, *pitches: int) -> Split | None:
    if units < FEWEST_UNITS or not FEWEST_COLUMNS <= columns <= units // FEWEST_ROWS:
        return None
    grid = Geometry.of_units((columns, -(-units // columns))).grid(request.target, "the device")
    multiple = math.gcd(WIDE_ACCESS, columns, *pitches)
    return Split(grid.dim, grid.folded, multiple) if grid.small else None


def diversion(
    client: Client, request: Request, run_of: Callable[[Request, Compiled], Run]
) -> Diversion:
    """Each split kernel is compiled when a launch first needs it."""

    @functools.cache
    def run_for(split: Split) -> Run | None:
        in_rows = dataclasses.replace(request, split=split)
        with watching.preparing("compile", request.kernel.__name__, client):
            compiled = _compiled(in_rows)
            return compiled and run_of(in_rows, compiled)

    @functools.lru_cache(_KEPT_SHAPES)
    def choose(units: int, *pitches: int) -> Run | None:
        split = _split_for(request, units, *pitches)
        return split and run_for(split)

    return Diversion(FEWEST_UNITS, choose)


def notes_of(request: Request, flat: Compiled, units: int, *pitches: int) -> list[Note]:
    """Those of the kernel that this launch would run."""
    reason = (
        f"it pays from {FEWEST_UNITS} units, in at least {FEWEST_ROWS} rows of {FEWEST_COLUMNS}; "
        f"this launch has {units} in rows of {pitches[0]}"
    )
    if split := _split_for(request, units, *pitches):
        if compiled := _compiled(dataclasses.replace(request, split=split)):
            return compiled.notes
        reason = "threads could not take several units of a row at once"
    return [Note(SPLIT_POSITION, False, reason), *flat.notes]


def _compiled(request: Request) -> Compiled | None:
    options = dataclasses.replace(request.options, print_ir=False)
    compiled = compile_kernel(dataclasses.replace(request, options=options))
    return compiled if compiled.program.plan.grid.split_by else None
