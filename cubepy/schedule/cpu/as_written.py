"""The CPU's rewrites for a kernel with no schedule: elementwise, or with units that cooperate.

Independent units are regrouped into planes along X, whatever the size of the cubes written. Then
`speculate` tests guards and checks once for each cube.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.analysis.lanes import Lanes
from cubepy.analysis.uses import depending_on
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.notes import Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.schedule.cpu.runs import merge_runs, unroll_row_loops
from cubepy.schedule.cpu.speculate import speculate
from cubepy.schedule.nests.units import cooperation, global_accesses
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.invariants import hoist_invariants, hold_in_registers
from cubepy.transforms.positions import logical_position, used_axes, within_extent
from cubepy.transforms.refine import refine

FILL_LANES = "fill the SIMD lanes"
_WIDENED_OPS = 200  # in a larger kernel, a wider plane would run out of registers
_NARROWED_OPS = 1500  # and past this, a second register for each value only doubles the code


def run_as_written(function: Function, target: Target, notes: list[Note]) -> Function:
    if (planes := _in_planes(function, target, notes)) is not function:
        function = refine(planes)
    function = speculate(function, notes)
    loops = [op for op in function.walk() if op.name == "loop"]
    if any(op.name == "store" for op in global_accesses(loops)):
        function = hold_in_registers(hoist_invariants(function))
    return merge_runs(unroll_row_loops(function, target), target, notes)


def _in_planes(function: Function, target: Target, notes: list[Note]) -> Function:
    assert target.plane
    if op := cooperation(function):
        notes.append(Note(FILL_LANES, False, "the units of a cube work together", op.location))
        return function
    if op := spin_lock(function):
        notes.append(Note(FILL_LANES, False, "units wait here for a lock", op.location))
        return _Regrouper(function, 1).run()
    sees_cubes = any(op.attrs.get("kind") in ("unit", "cube") for op in function.walk())
    if sees_cubes and function.grid.dim[0] % target.plane == 0:
        notes.append(Note(FILL_LANES, False, "the cubes as written fill them"))
        return function
    width = target.plane
    if "avx512f" not in target.arch and sum(1 for _ in function.walk()) > _NARROWED_OPS:
        width //= 2
    planes = _Regrouper(function, width).run()
    if "avx512bw" in target.arch and (more := _widening(planes, width)) > 1:
        planes = _Regrouper(function, width := width * more).run()
    notes.append(Note(FILL_LANES, True, f"{width} units along X run as the lanes of one thread"))
    return planes


def spin_lock(function: Function) -> Op | None:
    """An atomic that a loop waits on, in a buffer that is written again after the loop.

    In lanes, the unit that holds such a lock would wait for the others to leave the loop.
    """
    ops = list(function.walk()) if function.grid.small else []
    for place, loop in enumerate(ops):
        inside = list(loop.walk()) if loop.name == "loop" else []
        later = ops[place + len(inside) :] if inside else []
        released = {op.buffer for op in later if _overwrites(op)}
        for op in inside:
            contended = op.name == "atomic" and op.buffer in released
            if contended and loop.regions[0].yields[0] in depending_on(inside, op.results):
                return op
    return None


def _overwrites(op: Op) -> bool:
    return op.name == "store" or (op.name == "atomic" and op.attrs["kind"] != "load")


def _widening(planes: Function, width: int) -> int:
    """The factor by which to widen the planes, given AVX-512's registers and masks."""
    ops = list(planes.walk())
    if len(ops) > _WIDENED_OPS or planes.buffers_in("local"):
        return 1
    lanes, loops = Lanes(planes, width), [op for op in ops if op.name == "loop"]
    if loops:  # a second vector hides the latency of the floats that a loop carries
        waits = any(result.type.is_float for loop in loops for result in loop.results)
        return 2 if waits and all(lanes.uniform(x.args[0]) for x in global_accesses(loops)) else 1
    # Narrow items need more lanes to fill a register.
    moving = [op for op in global_accesses(planes.body.ops) if not lanes.uniform(op.args[0])]
    if scattered := [op for op in moving if lanes.stride(op.args[0]) != 1]:
        # A plane's atomics share one test of whether the thread's private copy has their items.
        return 4 if [op.name for op in scattered] == ["atomic"] else 1
    return 4 // max((op.moved[0].type.itemsize for op in moving), default=4)


class _Regrouper(Rewriter):
    def __init__(self, function: Function, width: int) -> None:
        super().__init__(function)
        grid, row = function.grid, (width, 1, 1)
        self.grid = Grid(row, used_axes(grid)[-1] + 1, grid.small, False, grid.folded, row)
        self.absolute: list[Value] = []

    def run(self) -> Function:
        return remove_dead_code(dataclasses.replace(super().run(), grid=self.grid))

    def body(self) -> list[Value]:
        b, grid = self.b, self.grid
        self.absolute = [
            b.op("mul", b.position(grid, "cube", axis), size) for axis, size in enumerate(grid.dim)
        ]
        self.absolute[0] = b.op("add", self.absolute[0], b.position(grid, "unit", 0))
        inside = within_extent(b, self.function.grid, self.absolute)
        return b.if_(inside, super().body)

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [logical_position(self.b, self.function.grid, op, self.absolute)]
        return self.copy(op)
