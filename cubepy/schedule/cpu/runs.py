"""Makes one access of a lane's neighbouring items, in place of a gather or scatter for each.

    a = load @w, row * k + j                a, b, c, d = load @w, row * k + j
    b = load @w, row * k + j + 1 ...   ->

The emitter moves one vector for each lane, and transposes them in registers. Such runs come from
unrolling a loop along a row, or from units that are jammed along a second axis.
"""

from __future__ import annotations

from cubepy.analysis.affine import Affine
from cubepy.analysis.lanes import Lanes, plane_width
from cubepy.ir.nodes import Function, Op
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.schedule.nests.units import global_accesses
from cubepy.support.arithmetic import previous_power_of_two
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.merge_accesses import Merger
from cubepy.transforms.unrolling import can_unroll, strip_mine

NEAR = 4  # lanes this many items apart share one span of memory
SHORTEST_RUN, LONGEST_RUN = 4, 16
_ROW_TRIPS, _LARGEST_BODY = 8, 100  # that `unroll_row_loops` takes at once; operations


def merge_runs(function: Function, target: Target, notes: list[Note]) -> Function:
    width = plane_width(function, target)
    accesses = global_accesses(function.body.ops)
    if width == 1 or len({(op.name, op.buffer) for op in accesses}) == len(accesses):
        return function
    merger = _RunMerger(function, width)
    merged = merger.run()
    for op, run in merger.runs.items():
        reason = f"each lane moves {len(run)} neighbouring items of `{op.buffer.name}` at a time"
        notes.append(Note("move rows in blocks", True, reason, op.location))
    return remove_dead_code(merged) if merger.runs else function


class _RunMerger(Merger):
    def __init__(self, function: Function, width: int) -> None:
        super().__init__(function)
        self.lanes, self.width = Lanes(function, width), width

    def run_length(self, first: Op, available: int) -> int:
        stride = self.lanes.stride(first.args[0])
        if stride is not None and abs(stride) <= NEAR:  # the lanes' runs may lie end to end
            return abs(stride) if 1 < abs(stride) <= available else 1
        length = min(previous_power_of_two(available), self.width, LONGEST_RUN)
        return length if length >= SHORTEST_RUN else 1


def unroll_row_loops(function: Function, target: Target) -> Function:
    """For kernels with no schedule: the loops in which each lane walks along a row of its own."""
    loops = [op for op in function.walk() if op.name == "loop" and can_unroll(op)]
    if not loops:
        return function
    lanes = Lanes(function, plane_width(function, target))
    seldom = {x for op in function.walk() if op.attrs.get("rare") for x in op.regions[0].walk()}

    def walks_rows(loop: Op) -> bool:
        (body,), affine = loop.regions, Affine(32)
        plain = all(not op.regions and op.name not in ("check", "barrier") for op in body.ops)
        if not plain or len(body.ops) > _LARGEST_BODY or loop in seldom or body.yields[0].id:
            return False
        indexes = [op.args[0] for op in global_accesses(body.ops)]
        walking = [x for x in indexes if abs(affine.of(x).coefficient(body.params[0])) == 1]
        strides = map(lanes.stride, walking)
        return lanes.uniform(loop.args[0]) and any(x is None or abs(x) > NEAR for x in strides)

    return strip_mine(function, dict.fromkeys(filter(walks_rows, loops), _ROW_TRIPS))
