"""Packs the operands that a cube reads again and again into local arrays, as BLAS packs panels.

    for each round, with its own i:             for k in range(n): panel[k] = b[j, k]
        for k in range(n):              ->      for each round, with its own i:
            acc += a[i, k] * b[j, k]                for k in range(n): acc += a[i, k] * panel[k]

The lanes' local arrays are interleaved. So `panel[k]` is one aligned vector, and the next follows
it, even where the lanes' items of `b` lie far apart, are masked, or are of a narrower type.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import SymbolicBounds
from cubepy.analysis.dependence import AXES, LOOPED, MUTABLE, Dependence, ends_early
from cubepy.analysis.uses import count_uses
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Argument
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Region, Value, const, undefined
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import Schedule
from cubepy.ir.types import BOOL, i64
from cubepy.schedule.nests.speculation import has_span, within_tensor
from cubepy.schedule.rewrites.cubes import Cube
from cubepy.transforms.dead_code import remove_dead_code


class Operand(NamedTuple):
    """A load in a loop, of memory that the kernel does not write."""

    load: Op
    axes: int  # that it, or the way to it, depends on
    loops: tuple[Op, ...]  # around it, from the outermost: those that it depends on
    repeated: tuple[Op, ...]  # and the others

    def is_packed_by(self, schedule: Schedule) -> bool:
        """Whether a lane has one copy of it, which stays the same and is used more than once."""
        jammed = sum(1 << n for n, axis in enumerate(schedule.axes) if axis.units > 1)
        if self.axes & jammed or not self.axes >> schedule.order[0] & 1:
            return False
        if schedule.rounds > 1:
            return not self.axes >> schedule.rounds_axis & 1
        return bool(self.repeated)


def find_operands(function: Function, dependence: Dependence) -> list[Operand]:
    found: list[Operand] = []
    bounds = SymbolicBounds.of_all_units(Builder(), function)

    def visit(region: Region, loops: tuple[Op, ...], decided_by: int) -> None:
        for op in region.ops:
            if op.regions and not (op.name == "loop" and ends_early(op)):
                inner = (*loops, op) if op.name == "loop" else loops
                for arm in op.regions:
                    visit(arm, inner, decided_by | dependence.of_op(op))
            elif op.is_steady_load and loops and len(op.results) == 1:
                needs = decided_by | dependence.of_op(op)
                own = tuple(x for x in loops if needs & dependence.trip[x])
                counted = all(bounds.fixed(x.args[0]) is not None for x in own)
                # Packing cuts other loops short, so it would not have their results.
                is_known = not needs & (MUTABLE | LOOPED)
                if own and counted and is_known and op.result.type is not BOOL:
                    others = tuple(x for x in loops if x not in own)
                    found.append(Operand(op, needs & AXES, own, others))

    if not _has_checks(function) or all(has_span(x) for x in function.walk() if x.is_steady_load):
        visit(function.body, (), 0)
    return found


def _has_checks(function: Function) -> bool:
    return any(op.name == "check" for op in function.walk())


class Panels:
    """The panels of one version of a unit's code. Each holds up to `staging.depth` trips."""

    def __init__(
        self, function: Function, schedule: Schedule, arguments: tuple[Argument, ...]
    ) -> None:
        self.function, self.depth, self.arguments = function, schedule.staging.depth, arguments
        self.has_checks = _has_checks(function)
        found = find_operands(function, Dependence(function)) if self.depth else []
        uses = count_uses(function)
        casts = {op.args[0]: op for op in function.walk() if op.name == "cast"}
        # A load whose only use is to be converted is packed after that.
        self.operands: dict[Op, Operand] = {}
        for operand in (x for x in found if x.is_packed_by(schedule)):
            cast = casts.get(operand.load.result) if uses[operand.load.result] == 1 else None
            beside = cast and any({cast, operand.load} <= set(r.ops) for r in function.regions())
            converts = cast and beside and cast.result.type is not BOOL
            self.operands[cast if cast and converts else operand.load] = operand
        self.groups: dict[tuple[object, ...], list[Op]] = {}
        for op, operand in self.operands.items():
            self.groups.setdefault((op.result.type, *operand.loops), []).append(op)
        self.places: dict[Op, tuple[Buffer, int, int]] = {}  # and the items for each trip
        for ops in self.groups.values():
            dtype, size = ops[0].result.type, self.depth * len(ops)
            panel = Buffer("panel", "local", dtype, size, written=True, filled=True)
            self.places |= {op: (panel, n, len(ops)) for n, op in enumerate(ops)}

    def fit(self, b: Builder) -> Value:
        """Whether the loops are short enough for the panels."""
        bounds, tests = SymbolicBounds.of_all_units(b, self.function), []
        for ops in self.groups.values():
            total: Value = const(i64, 1)
            for loop in self.operands[ops[0]].loops:
                count = b.op("max", _count(b, bounds, loop), 0)
                count = b.op("min", count, self.depth + 1)
                total = b.op("min", b.op("mul", total, count), self.depth + 1)
            tests.append(b.op("le", total, self.depth))
        return b.all(tests)

    def fill(self, cube: Cube) -> None:
        """Appends the packing at the cube's builder."""
        if self.operands:
            copy_for_first_unit(remove_dead_code(_Packer(self).run()), cube)

    def reader(self) -> Function:
        """The unit's code, with {packed} loads from the panels."""
        return remove_dead_code(_Reader(self).run()) if self.operands else self.function


def _count(b: Builder, bounds: SymbolicBounds, loop: Op) -> Value:
    count = bounds.fixed(loop.args[0])
    assert count
    return b.cast(count, i64)


class _WithPanels(Rewriter):
    def __init__(self, panels: Panels) -> None:
        super().__init__(panels.function)
        self.panels, bounds = panels, SymbolicBounds.of_all_units(self.b, panels.function)
        loops = [loop for operand in panels.operands.values() for loop in operand.loops]
        self.counts = {loop: _count(self.b, bounds, loop) for loop in loops}

    def place(self, op: Op) -> tuple[Buffer, Value]:
        b, (panel, number, pitch) = self.b, self.panels.places[op]
        index: Value = const(i64, 0)
        for loop in self.panels.operands[op].loops:
            trip = b.cast(self.get(loop.regions[0].params[0]), i64)
            index = b.op("add", b.op("mul", index, self.counts[loop]), trip)
        return panel, b.op("add", b.op("mul", index, pitch), number)


class _Reader(_WithPanels):
    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.panels.operands:
            return self.copy(op)
        panel, index = self.place(op)
        axes = self.panels.operands[op].axes
        return [self.b.load(panel, op.result.type, index, TRUE, packed=axes)]


class _Packer(_WithPanels):
    """Keeps only what leads to the operands. A loop that none depends on makes one trip."""

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op in self.panels.operands:
            (value,) = self._within_tensor(op)
            b.store(*self.place(op), value)
            return [value]
        if op.name == "loop" and op not in self.counts and op in self._repeated:
            count, *initial = self.args(op)
            return self._loop(op, b.op("min", count, 1), initial)
        if op.regions or is_pure(op) or op.is_steady_load:
            return self._within_tensor(op)
        return [undefined(value.type) for value in op.results]

    def _within_tensor(self, op: Op) -> Sequence[Value]:
        """A load may be safe only because the unit has passed a check, which packing omits."""
        if not (op.is_steady_load and self.panels.has_checks):
            return self.copy(op)
        b, (index, mask) = self.b, self.args(op)
        is_safe = within_tensor(b, self.panels.arguments, op, index)
        return b.copy(op, [index, b.op("and", mask, is_safe)])

    @functools.cached_property
    def _repeated(self) -> set[Op]:
        return {loop for operand in self.panels.operands.values() for loop in operand.repeated}


def copy_for_first_unit(function: Function, cube: Cube) -> list[Value]:
    """Appends the code for the first of each lane's units in this round. Gives what it yields."""
    return _Placed(function, cube).region(function.body)


class _Placed(Rewriter):
    def __init__(self, function: Function, cube: Cube) -> None:
        super().__init__(function, cube.b)
        self.cube = cube

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "position":
            return [self.cube.position(op.attrs["kind"], op.attrs["axis"], 0)]
        return self.copy(op)
