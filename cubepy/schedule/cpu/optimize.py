"""The rewrites for speed on targets whose planes are the lanes of one thread."""

from __future__ import annotations

from cubepy.ir.nodes import Function
from cubepy.ir.notes import Declined, Note
from cubepy.ir.target import Target
from cubepy.schedule.cpu import spread as simd_spread
from cubepy.schedule.cpu.gangs import form_gangs
from cubepy.schedule.cpu.row_loops import CountedLoops, Rows
from cubepy.schedule.cpu.rows import block_rows, row_walkers
from cubepy.schedule.cpu.speculate import speculate
from cubepy.schedule.cpu.totals import mark_totals
from cubepy.schedule.units import global_accesses, independent_units
from cubepy.transforms.invariants import hoist_invariants, hold_in_registers
from cubepy.transforms.refine import refine


def optimize_for_lanes(function: Function, target: Target, notes: list[Note]) -> Function:
    found: list[Note] = []
    gangs = form_gangs(function, target, found)
    bare = _without_checks(gangs if gangs is function else refine(gangs), target, found)
    result = block_rows(bare, target, found)
    in_planes = gangs.grid.covers and gangs.grid.units == target.plane
    if in_planes and function.grid.small and row_walkers(bare, target):
        try:
            result = simd_spread.spread_along_rows(
                Rows(CountedLoops(independent_units(function))), result, found
            )
        except Declined as declined:
            found.append(declined.note(simd_spread.NAME))
    result = mark_totals(result, target, found)
    notes += dict.fromkeys(found)  # both versions of an operation say the same
    return result


def _without_checks(function: Function, target: Target, notes: list[Note]) -> Function:
    function = speculate(function, target, notes)
    loops = [op for op in function.walk() if op.name == "loop"]
    if any(op.name == "store" for op in global_accesses(loops)):
        return hold_in_registers(hoist_invariants(function))
    return function
