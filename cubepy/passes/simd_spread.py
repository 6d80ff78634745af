"""Lays the lanes along the row, for launches with too few rows to keep every core busy.

    for j in range(k):               if there are few units, each is a cube:
        acc += w[row * k + j]   ->       for j in range(lane, k, 16): part += w[row * k + j]
                                         acc += plane_sum(part)
                                     else: each cube runs its share of the planes of rows

Outside those loops all lanes compute the same, which the emitter does once, in scalars.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value
from cubepy.ir.ops import Effect, effects
from cubepy.ir.rewriter import Rewriter
from cubepy.passes.affine import Affine
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.notes import Declined, Note
from cubepy.passes.reductions import accumulators, identity
from cubepy.passes.steps import Steps
from cubepy.passes.units import global_accesses

NAME = "lanes along the row"
_FEW_UNITS = 256
_MOST_CUBES = 1024
_SHORTEST_ROW = 32
_JOINED = ("add", "mul", "min", "max", "and", "or")


def spread_few_rows(gangs: Function, alone: Function, notes: list[Note]) -> Function:
    """From the same kernel with a plane of units to a cube, and with one. May raise `Declined`."""
    b, width = Builder(), gangs.grid.units
    spreader = _Spreader(alone, b, width)
    grid = Grid(gangs.grid.dim, 1, covers=(1, 1, 1), cube_limit=_MOST_CUBES)
    units, cube = b.launch_param(grid, "extent"), b.position(grid, "cube", 0)

    def many() -> None:
        planes = b.op("floordiv", b.op("add", units, width - 1), width)
        share = b.op("floordiv", b.op("add", planes, _MOST_CUBES - 1), _MOST_CUBES)
        first = b.op("mul", b.op("min", cube, _MOST_CUBES), share)

        def run(trip: Value, _: list[Value]) -> list[Value]:
            _Plane(gangs, b, b.op("add", first, trip)).ops(gangs.body.ops)
            return [TRUE]

        b.loop(b.op("max", b.op("min", b.op("sub", planes, first), share), 0), [], run)

    b.if_(b.op("le", units, _FEW_UNITS), spreader.body, many)
    reason = f"with at most {_FEW_UNITS} units, each has all the lanes of a thread"
    notes += [Note(NAME, True, reason, loop.location) for loop in spreader.kinds]
    return remove_dead_code(dataclasses.replace(gangs, body=b.region, grid=grid))


class _Plane(Rewriter):
    def __init__(self, function: Function, b: Builder, cube: Value) -> None:
        super().__init__(function, b)
        self.cube = cube

    def visit(self, op: Op) -> Sequence[Value]:
        b, grid = self.b, self.function.grid
        if op.name != "position" or op.attrs["kind"] == "unit":
            return self.copy(op)
        if op.attrs["kind"] == "cube":
            return [self.cube]
        assert op.attrs["kind"] == "absolute"
        return [b.op("add", b.op("mul", self.cube, grid.units), b.position(grid, "unit", 0))]


def _walks_a_row(loop: Op) -> bool:
    steps, trips = Steps.along_trips(loop), integer(loop.args[0])
    walks = any(steps.of(op) == 1 for op in global_accesses([loop]))
    return walks and (trips is None or trips >= _SHORTEST_ROW)


def _joins(loop: Op, reassociate: bool) -> list[str]:
    """How the lanes' results join, if the trips are otherwise independent."""
    if loop.args[0] is UNBOUNDED or loop.regions[0].yields[0] is not TRUE:
        raise Declined("the loop can end early", loop)
    if effects(loop) & Effect.REPORTS:
        raise Declined("the loop holds a check that could not be made ahead", loop)
    steps, accesses = Steps.along_trips(loop), global_accesses([loop])
    for store in (op for op in accesses if op.name == "store"):
        affine = Affine(32 if store.buffer.small else 64)
        items = {
            (op.buffer, op.moved[0].type, affine.of(op.args[0]))
            for op in accesses
            if op.buffer.may_overlap(store.buffer)
        }
        if len(items) > 1 or steps.of(store) not in (1, -1):
            raise Declined("another trip may touch what this writes", store)
    kinds = accumulators(loop, reassociate)
    if not set(kinds) <= set(_JOINED):
        raise Declined("the lanes cannot join what this loop carries", loop)
    return kinds


class _Spreader(Rewriter):
    def __init__(self, function: Function, b: Builder, width: int) -> None:
        super().__init__(function, b)
        self.width = width
        for op in function.walk():
            if op.name in ("atomic", "print") or (
                "buffer" in op.attrs and op.buffer.space == "local"
            ):
                raise Declined("all the lanes would repeat this", op)
        seldom = {x for op in function.walk() if op.attrs.get("rare") for x in op.regions[0].walk()}
        innermost = [
            op
            for op in function.walk()
            if op.name == "loop" and not any(x.name == "loop" for x in op.regions[0].walk())
        ]
        self.kinds = {
            op: _joins(op, function.reassociate)
            for op in innermost
            if op not in seldom and _walks_a_row(op)
        }
        if not self.kinds:
            raise Declined("no innermost loop walks a long row")

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.kinds:
            return self.copy(op)
        b, (count, *initial), kinds = self.b, self.args(op), self.kinds[op]
        lane = b.cast(b.op("register", kind="lane"), count.type)

        def step(number: Value, parts: list[Value]) -> list[Value]:
            trip = b.op("add", b.op("mul", number, self.width), lane)
            inside = b.op("lt", trip, count)
            return [
                TRUE,
                *b.if_(
                    inside, lambda: self.region(op.regions[0], [trip, *parts])[1:], lambda: parts
                ),
            ]

        last = b.op("floordiv", b.op("sub", b.op("max", count, 1), 1), self.width)
        starts = [identity(kind, value.type) for kind, value in zip(kinds, initial, strict=True)]
        parts = b.loop(b.op("add", last, 1), starts, step)
        return [
            b.op(kind, first, b.emit("plane_reduce", [part], [part.type], kind=kind)[0])
            for kind, first, part in zip(kinds, initial, parts, strict=True)
        ]
