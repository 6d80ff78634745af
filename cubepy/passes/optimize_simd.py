"""The rewrites for speed on targets whose planes are the lanes of one thread."""

from __future__ import annotations

from cubepy.ir.nodes import Function
from cubepy.ir.target import Target
from cubepy.passes.notes import Note
from cubepy.passes.reblock import reblock
from cubepy.passes.refine import refine


def optimize_for_lanes(function: Function, target: Target, notes: list[Note]) -> Function:
    reblocked = reblock(function, target)
    return function if reblocked is function else refine(reblocked)
