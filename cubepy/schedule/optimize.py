"""The rewrites for speed, in their order. None changes a bit, unless the kernel allows that."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from cubepy.ir.facts import Split, Variant
from cubepy.ir.nodes import Function
from cubepy.ir.notes import FETCH_COLUMNS, SPREAD_COLUMNS, TALLY_ATOMICS, Declined, Note, Offer
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.schedule import reblock, spread_rows, stage_rows
from cubepy.schedule.columns import Columns
from cubepy.schedule.cpu.optimize import optimize_for_lanes
from cubepy.schedule.fetch_columns import offer_to_fetch
from cubepy.schedule.rows import CountedLoops, Rows
from cubepy.schedule.short_rows import offer_to_unroll
from cubepy.schedule.split_position import split_hint, split_position
from cubepy.schedule.spread_columns import offer_to_spread
from cubepy.schedule.tally_atomics import offer_to_tally
from cubepy.schedule.units import independent_units
from cubepy.transforms.hoist_checks import hoist_checks
from cubepy.transforms.merge_accesses import merge_accesses
from cubepy.transforms.narrow import narrow_integers
from cubepy.transforms.refine import refine

_LARGEST_KERNEL = 5000  # operations; the rewrites copy it several times
_ROW_REWRITES = {spread_rows.NAME: spread_rows.spread_rows, stage_rows.NAME: stage_rows.stage_rows}
_COLUMN_REWRITES = {SPREAD_COLUMNS: offer_to_spread, FETCH_COLUMNS: offer_to_fetch}
_T = TypeVar("_T")


def optimize(
    function: Function, target: Target, notes: list[Note], variant: Variant | None = None
) -> Function:
    if target.has("simd"):
        return optimize_for_lanes(function, target, notes)
    found: list[Note] = []
    rewritten = _choose_cubes(function, target, found, variant)
    if rewritten.body is function.body:
        function = rewritten
        rewritten = hoist_checks(function, found)
    if rewritten is not function:
        rewritten = refine(rewritten)
        if not target.has("i64") and _needs_64_bits(rewritten):
            rewritten = function
            why = "its tests need 64-bit integers, which the device lacks"
            found = [
                note._replace(fired=False, reason=why) if note.fired else note for note in found
            ]
    notes += found
    return merge_accesses(rewritten)


def _choose_cubes(
    function: Function, target: Target, notes: list[Note], variant: Variant | None
) -> Function:
    """The first that applies of the rewrites that change which thread runs each unit."""
    has_loops = any(op.name == "loop" for op in function.walk())
    row_rewrites = _ROW_REWRITES if has_loops else {}
    units = _attempt(notes, [*row_rewrites, reblock.NAME], _units_to_copy, function)
    if units is None:
        return function
    counted = CountedLoops(units) if has_loops else None
    rows = _attempt(notes, row_rewrites, Rows, counted) if counted else None

    def for_any_launch() -> Function:
        for name, rewrite in row_rewrites.items():
            if rows and (found := _attempt(notes, [name], rewrite, rows, target, notes)):
                return found
        return _attempt(notes, [reblock.NAME], reblock.reblock, units, target, notes) or function

    # An export has one kernel for all launches.
    offer = None if target.has("export") else _offer(units, counted, rows, target, notes)
    if offer is None:
        return for_any_launch()
    varied = variant and _attempt(notes, [offer.hint.rewrite], offer.take, variant)
    return varied or _with_facts(for_any_launch(), hint=offer.hint)


def _attempt(
    notes: list[Note], names: Iterable[str], step: Callable[..., _T], *args: Any
) -> _T | None:
    """If the step is declined, that is noted of these rewrites, in place of what it had fired."""
    known = len(notes)
    try:
        return step(*args)
    except Declined as declined:
        notes[known:] = [note for note in notes[known:] if not note.fired]
        notes.extend(map(declined.note, names))
        return None


def _units_to_copy(function: Function) -> Function:
    if sum(1 for _ in function.walk()) > _LARGEST_KERNEL:
        raise Declined("the kernel is too large to copy")
    return independent_units(function)


def _offer(
    units: Function,
    counted: CountedLoops | None,
    rows: Rows | None,
    target: Target,
    notes: list[Note],
) -> Offer | None:
    if rows:
        return offer_to_unroll(rows, notes)
    # Where there are no columns either, the row rewrites have given the reason.
    if counted and units.grid.linear and (columns := _attempt(notes, [], Columns, counted)):
        for name, offer_for in _COLUMN_REWRITES.items():
            if offer := _attempt(notes, [name], offer_for, columns, target, notes):
                return offer
    if hint := split_hint(units, notes):

        def in_rows(split: Split) -> Function:
            function = reblock.reblock(split_position(units, split, notes), target, notes)
            return _with_facts(function, split_by=hint.numbers[0])

        return Offer(hint, in_rows)
    return _attempt(notes, [TALLY_ATOMICS], offer_to_tally, units, target, notes)


def _with_facts(function: Function, **facts: Any) -> Function:
    return dataclasses.replace(function, grid=dataclasses.replace(function.grid, **facts))


def _needs_64_bits(function: Function) -> bool:
    ops = [op for op in narrow_integers(function).walk() if op.name not in ("position", "cast")]
    return any(value.type is i64 and value.id for op in ops for value in op.args + op.results)
