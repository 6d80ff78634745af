"""Fills the lanes where the launch is only a few units wide along its consecutive axis.

out[y, x] = a[y, x]       for n in range(3):
for x in range(3)    ->       flat = 16 * n + lane;  y, x = y0 + flat // 3, flat % 3
                              if both strides are 3: out[3 * y0 + flat] = a[3 * y0 + flat]
                              else: as written, which gathers
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.steps import Steps
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.schedule.units import Unit, global_accesses
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import used_axes


def wrap_lanes(units: Function, lanes: int, along: int, beside: int) -> Function:
    """Takes what `independent_units` gives. A cube takes `lanes` whole rows."""
    b, old, width = Builder(), units.grid, units.grid.narrow[along]
    x, y, z = ({along: width, beside: lanes}.get(axis, 1) for axis in range(3))
    grid = Grid((lanes, 1, 1), used_axes(old)[-1] + 1, old.small, False, old.folded, (x, y, z))
    corner = [b.op("mul", b.position(grid, "cube", a), size) for a, size in enumerate((x, y, z))]
    pitches = _pitches(units, along, beside)

    def run(function: Function) -> None:
        def step(trip: Value, _: list[Value]) -> list[Value]:
            flat = b.op("add", b.op("mul", trip, lanes), b.position(grid, "unit", 0))
            absolute = list(corner)
            absolute[along] = b.op("mod", flat, width)
            absolute[beside] = b.op("add", corner[beside], b.op("floordiv", flat, width))
            place = b.op("add", b.op("mul", corner[beside], width), flat)
            _Wrapped(function, b, absolute, {along: 1, beside: width}, place).run_here()
            return [TRUE]

        b.loop(const(i64, width), [], step, units=True, streams=True)

    dense = b.all([b.op("eq", b.copy(op, [])[0], width) for op in pitches])
    b.if_(dense, lambda: run(_Dense(units, pitches, width).run()), lambda: run(units))
    return remove_dead_code(dataclasses.replace(units, body=b.region, grid=grid))


def _pitches(units: Function, along: int, beside: int) -> list[Op]:
    """The launch's numbers that say how far apart rows lie."""
    affine, found = Affine(), []
    within, across = (Steps.along_axis(units, axis) for axis in (along, beside))
    for access in (op for op in global_accesses(units.body.ops) if within.of(op) == 1):
        for term, factor in sorted(affine.of(access.args[0]).terms, key=lambda t: t[0].id):
            if factor == 1 and term in across.moving and (product := term.made_by("mul")):
                plain = [op.args[0] if (op := x.made_by("cast")) else x for x in product.args]
                found += [op for x in plain if (op := x.made_by("param")) and x.type.is_signed]
    return list(dict.fromkeys(found))


class _Dense(Rewriter):
    def __init__(self, function: Function, pitches: Collection[Op], width: int) -> None:
        super().__init__(function)
        self.pitches, self.width = pitches, width

    def visit(self, op: Op) -> Sequence[Value]:
        return [const(op.result.type, self.width)] if op in self.pitches else self.copy(op)


class _Wrapped(Unit):
    """`place` is the sum of the absolute positions, each times its weight."""

    def __init__(
        self,
        function: Function,
        b: Builder,
        absolute: Sequence[Value],
        weights: dict[int, int],
        place: Value,
    ) -> None:
        super().__init__(function, b, absolute)
        self.weights, self.place, self.affine = weights, place, Affine()

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name not in ("load", "store") or op.args[0].type is not i64:
            return super().visit(op)
        b, form, factors, others = self.b, self.affine.of(op.args[0]), {}, []
        for term, factor in sorted(form.terms, key=lambda t: t[0].id):
            if (position := term.made_by("position")) and position.attrs["axis"] in self.weights:
                factors[position.attrs["axis"]] = factor
            else:
                others.append((term, factor))
        if factors != self.weights:
            return super().visit(op)
        index = b.op("add", self.place, form.constant)
        for term, factor in others:
            index = b.op("add", index, b.op("mul", b.cast(self.get(term), i64), factor))
        return b.copy(op, [index, *self.args(op)[1:]])
