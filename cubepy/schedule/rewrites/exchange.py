"""Passes loads through shared memory where neighbouring threads would read far apart.

                                the cube loads its tile of `x`, with neighbours along `i`
out[i, j] = x[j, i]     ->      barrier
                                out[i, j] = tile[i, j], with neighbours along `j`
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import backward_slice
from cubepy.ir.nodes import Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.schedules import Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import i64
from cubepy.mapping.groups import share_memory
from cubepy.schedule.rewrites.panels import Layout, held_as, places
from cubepy.schedule.rewrites.stage import OtherUnits, Stager
from cubepy.transforms.dead_code import remove_dead_code


def can_exchange(function: Function, load: Op) -> bool:
    """Whether any thread can work out what a unit loads here, and nothing else reads the tensor."""
    ops = function.body.ops
    if load not in ops or not load.is_steady_load or len(load.results) != 1:
        return False
    alone = sum(op.attrs.get("buffer") is load.buffer for op in function.walk()) == 1
    return alone and all(map(is_pure, backward_slice(ops, load.args)))


def exchange_loads(function: Function, schedule: Schedule, target: Target) -> Function:
    return remove_dead_code(_Exchanger(function, schedule, target).run())


class _Exchanger(Stager):
    def visit(self, op: Op) -> Sequence[Value]:
        tensor = op.buffer.argument if op.name == "load" else None
        panel = next((x for x in self.schedule.staging.panels if x.tensor == tensor), None)
        if not panel or not can_exchange(self.function, op):
            return self.copy(op)
        b, dtype, first = self.b, op.result.type, const(i64, 0)
        if self.dependence.axes(op.result) & ~panel.axes:  # a mask at the edges has added one
            return self.copy(op)
        layout = Layout.of(self.schedule, panel, held_as(dtype, self.target).itemsize)
        memory = self.shared.memory("tile", panel.tensor, dtype, layout.items)
        units, points = OtherUnits(self), list(places(b, self.schedule, self.thread, panel))
        items = [units.value(op.result, place, {}) for place, _ in points]
        if self.schedule.rounds > 1:
            share_memory(b)
        for (place, exists), item in zip(points, items, strict=True):
            self.shared.put(memory, layout.locate(b, place, first), item, exists, cooperative=True)
        share_memory(b)
        return [self.shared.take(memory, layout.locate(b, units.here, first), dtype)]
