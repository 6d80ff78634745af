"""Lets the cubes at a domain's edge run the fast code, though some of their units lie outside.

    acc += a[i, k] * b[k, j]    ->    acc += a[min(i, m - 1), k] * b[k, min(j, n - 1)]
    out[i, j] = acc                   if i < m and j < n: out[i, j] = acc

Such a unit repeats the work of one inside, and touches nothing that the kernel writes.

Along a sliding window that would keep neighbours from sharing their loads. There the position stays
as it is: loads are kept within their tensor instead, and masks keep the unit out of branches and
loops. A load is masked only along the axes that it depends on, which is safe because the domain is
a box: some unit inside it loads the same item.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.analysis.dependence import AXES, MUTABLE, Dependence
from cubepy.analysis.expressions import build
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.schedules import Schedule
from cubepy.schedule.nests.domain import position
from cubepy.schedule.nests.nest import Nest
from cubepy.schedule.nests.speculation import has_span, nearest_item, within_tensor
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.predication import Predicated


def guard_edges(
    function: Function, nest: Nest, schedule: Schedule, masks_loads: bool = False
) -> Function:
    """With `masks_loads`, loads along a sliding axis keep their indexes, as SIMD lanes need."""
    return remove_dead_code(_Edges(function, nest, schedule, masks_loads).run())


class _Edges(Predicated):
    def __init__(
        self, function: Function, nest: Nest, schedule: Schedule, masks_loads: bool
    ) -> None:
        super().__init__(function)
        self.masks_loads = masks_loads
        b, self.dependence = self.b, Dependence(function)
        self.arguments, self.sliding = nest.arguments, schedule.sliding
        self.unknown = 0  # the axes along which the unit may be outside here
        # Some unit makes these, so their tensors are not empty.
        self.certain = {op for op in function.walk() if op.name == "load" and op.args[1] is TRUE}
        self.inside: list[Value] = []
        self.positions: list[Value] = []
        for n, (axis, factors) in enumerate(zip(nest.domain.axes, schedule.axes, strict=True)):
            at, low, high = position(b, n), build(b, axis.low), build(b, axis.high)
            above = TRUE if axis.low == 0 else b.op("le", low, at)
            self.inside.append(b.op("and", above, b.op("lt", at, high)))
            overhangs = axis.multiple % factors.covers != 0
            self.unknown |= overhangs << n
            if overhangs and not self.sliding >> n & 1:
                # Whole runs move together, so that they stay neighbours.
                widths = [x.width for x in schedule.staging.panels if x.along == n]
                size = math.gcd(axis.multiple, max([factors.width, *widths]), 16)
                run, last = b.op("floordiv", at, size), b.op("sub", b.op("floordiv", high, size), 1)
                run = b.op("max", b.op("min", run, last), b.op("floordiv", low, size))
                at = b.op("add", b.op("mul", run, size), b.op("mod", at, size))
            self.positions.append(at)

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.name == "position":
            return [self.positions[op.attrs["axis"]]]
        if is_pure(op) or op.name == "barrier":
            return self.copy(op)
        depends = self.dependence.of_op(op)
        if ("buffer" in op.attrs and not op.is_steady_load) or depends & MUTABLE:
            depends = AXES
        elif not op.attrs.get("units"):
            depends &= self.sliding
        axes = self.unknown & depends
        within = axes and has_span(op) and not self.masks_loads
        if within and op in self.certain:
            index, own = self.args(op)
            return b.copy(op, [nearest_item(b, self.arguments, op, index), own])
        mask = b.all([test for n, test in enumerate(self.inside) if axes >> n & 1])
        if within:
            mask = within_tensor(b, self.arguments, op, self.get(op.args[0]))
        outer, self.unknown = self.unknown, self.unknown & ~axes
        if op.name == "loop" and op.args[0] is not UNBOUNDED:
            count, *initial = self.args(op)
            results: Sequence[Value] = self._loop(op, b.op("select", mask, count, 0), initial)
        else:
            results = self.masked(mask, lambda: Predicated.visit(self, op))
        self.unknown = outer
        return results
