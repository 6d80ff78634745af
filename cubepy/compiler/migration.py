"""Compiles an exported SPIR-V module again, for a device that cannot run it as it is.

The module is read back into the IR and lowered as a kernel is. So it gets the workarounds for Metal
and Direct3D, and whatever the device lacks is emulated, whichever release exported it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from cubepy.codegen.abi import Program, plan_launch
from cubepy.codegen.spirv import emitter
from cubepy.codegen.spirv.reader import read_module
from cubepy.compiler.pipeline import lowered_for
from cubepy.ir.reports import Reports
from cubepy.ir.target import Target
from cubepy.transforms.dead_code import remove_dead_code


def migrate(program: Program, target: Target, overlapping: Collection[int]) -> Program:
    """`overlapping` has the positions of the tensors that overlap a written one."""
    old = program.plan
    function = remove_dead_code(read_module(program.binary, old, overlapping))
    for buffer in function.buffers:
        buffer.reread &= target.has("coherent")
    # The module has its own checks and their numbers, so the lowering must add none.
    function, _ = lowered_for(function, dataclasses.replace(target, loop_limit=None), (), False)
    plan = plan_launch(function, target, Reports(old.faults, old.prints, old.number), old.slots)
    grid = dataclasses.replace(old.grid, dim=function.grid.dim)
    return emitter.emit(function, dataclasses.replace(plan, grid=grid, cost=old.cost), target)
