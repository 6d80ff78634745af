"""The rewrites for speed, in their order. None changes a bit, unless the kernel allows that."""

from __future__ import annotations

from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.passes.merge_accesses import merge_accesses
from cubepy.passes.notes import Note
from cubepy.passes.optimize_simd import optimize_for_lanes
from cubepy.passes.reblock import reblock
from cubepy.passes.refine import refine


def optimize(function: Function, target: Target, notes: list[Note]) -> Function:
    if target.has("simd"):
        return optimize_for_lanes(function, target, notes)
    if (reblocked := reblock(function, target)) is not function:
        function = refine(reblocked)
    return merge_accesses(function)
