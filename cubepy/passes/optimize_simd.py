"""The rewrites for speed on targets whose planes are the lanes of one thread."""

from __future__ import annotations

from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.passes.notes import Note
from cubepy.passes.refine import refine
from cubepy.passes.simd_gangs import form_gangs
from cubepy.passes.simd_rows import block_rows
from cubepy.passes.simd_speculate import speculate
from cubepy.passes.simd_totals import mark_totals


def optimize_for_lanes(function: Function, target: Target, notes: list[Note]) -> Function:
    found: list[Note] = []
    if (gangs := form_gangs(function, target, found)) is not function:
        function = refine(gangs)
    function = speculate(function, target, found)
    function = mark_totals(block_rows(function, target, found), target, found)
    notes += dict.fromkeys(found)  # both versions of an operation say the same
    return function
