"""The rewrites for speed, in their order. None changes a bit, unless the kernel allows that."""

from __future__ import annotations

import dataclasses
from typing import Any

from cubepy.ir.facts import Hint, Lanes, Split, Variant
from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.passes import reblock, spread_rows, stage_rows
from cubepy.passes.columns import column_hint, walk_columns
from cubepy.passes.hoist_checks import hoist_checks
from cubepy.passes.merge_accesses import merge_accesses
from cubepy.passes.narrow import narrow_integers
from cubepy.passes.notes import Declined, Note
from cubepy.passes.optimize_simd import optimize_for_lanes
from cubepy.passes.refine import refine
from cubepy.passes.rows import Rows
from cubepy.passes.split_position import split_hint, split_position
from cubepy.passes.tally_atomics import tally_atomics, tally_hint
from cubepy.passes.units import independent_units

_LARGEST_KERNEL = 5000  # operations; the rewrites copy it several times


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

    def decline(declined: Declined, *names: str) -> None:
        notes.extend(map(declined.note, names))

    row_rewrites = {
        spread_rows.NAME: spread_rows.spread_rows,
        stage_rows.NAME: stage_rows.stage_rows,
    }
    if not any(op.name == "loop" for op in function.walk()):
        row_rewrites = {}
    try:
        if sum(1 for _ in function.walk()) > _LARGEST_KERNEL:
            raise Declined("the kernel is too large to copy")
        units = independent_units(function)
    except Declined as declined:
        decline(declined, *row_rewrites, reblock.NAME)
        return function
    try:
        rows = Rows(units) if row_rewrites else None
    except Declined as declined:
        decline(declined, *row_rewrites)
        rows = None
    for name, rewrite in row_rewrites.items():
        try:
            if rows:
                return rewrite(rows, target, notes)
        except Declined as declined:
            decline(declined, name)
    # An export has one kernel for all launches.
    hint = None if target.has("export") else _hint(units, bool(row_rewrites), notes)
    if hint and variant:
        try:
            return _varied(units, hint, variant, target, notes)
        except Declined as declined:
            notes[:] = [note for note in notes if not note.fired]
            decline(declined, hint.rewrite)
    try:
        function = reblock.reblock(units, target, notes)
    except Declined as declined:
        decline(declined, reblock.NAME)
    return _with_facts(function, hint=hint) if hint else function


def _hint(units: Function, has_loops: bool, notes: list[Note]) -> Hint | None:
    columns = column_hint(units, notes) if has_loops else None
    return columns or split_hint(units, notes) or tally_hint(units, notes)


def _varied(
    units: Function, hint: Hint, variant: Variant, target: Target, notes: list[Note]
) -> Function:
    if isinstance(variant, Split):
        in_rows = reblock.reblock(split_position(units, variant, notes), target, notes)
        return _with_facts(in_rows, split_by=hint.numbers[0])
    if isinstance(variant, Lanes):
        return walk_columns(units, variant.number, notes)
    return tally_atomics(units, variant.size, target, notes)


def _with_facts(function: Function, **facts: Any) -> Function:
    return dataclasses.replace(function, grid=dataclasses.replace(function.grid, **facts))


def _needs_64_bits(function: Function) -> bool:
    ops = [op for op in narrow_integers(function).walk() if op.name not in ("position", "cast")]
    return any(value.type is i64 and value.id for op in ops for value in op.args + op.results)
