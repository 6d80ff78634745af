"""The rewrites for speed on targets whose planes are the lanes of one thread."""

from __future__ import annotations

from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.passes.invariants import hoist_invariants, hold_in_registers
from cubepy.passes.notes import Note
from cubepy.passes.refine import refine
from cubepy.passes.simd_gangs import form_gangs
from cubepy.passes.simd_rows import block_rows
from cubepy.passes.simd_speculate import speculate
from cubepy.passes.simd_totals import mark_totals
from cubepy.passes.units import global_accesses


def optimize_for_lanes(function: Function, target: Target, notes: list[Note]) -> Function:
    found: list[Note] = []
    if (gangs := form_gangs(function, target, found)) is not function:
        function = refine(gangs)
    function = speculate(function, target, found)
    loops = [op for op in function.walk() if op.name == "loop"]
    if any(op.name == "store" for op in global_accesses(loops)):
        function = hold_in_registers(hoist_invariants(function))
    function = mark_totals(block_rows(function, target, found), target, found)
    notes += dict.fromkeys(found)  # both versions of an operation say the same
    return function
