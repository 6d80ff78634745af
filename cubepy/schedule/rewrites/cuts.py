"""Cuts a loop's body into producers, which any thread can run, and each unit's consumer.

                                    producer along i:   left = a[i, k]
acc += a[i, k] * b[k, j]    ->      producer along j:   right = b[k, j]
                                    consumer:           acc += left * right
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import Dependence, ends_early, known_ahead
from cubepy.analysis.uses import backward_slice, operands_within
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.types import BOOL
from cubepy.schedule.nests.segments import counter_of


class Cut(NamedTuple):
    operands: dict[int, list[Value]]  # that pass through panels, by the axes that they depend on
    checks: dict[int, list[Op]]  # that the producers of those panels make, likewise
    stores: list[Op]  # whose items leave through a panel
    consumer: list[Op]
    ahead: list[Op]  # all that needs nothing from earlier trips

    def producer(self, axes: int, given: Container[Value] = ()) -> list[Op]:
        checked = [op.args[0] for op in self.checks.get(axes, ())]
        return backward_slice(self.ahead, self.operands.get(axes, []) + checked, given)


def cut_loop(
    function: Function, loop: Op, dependence: Dependence, level: int, groups: set[int], stores: bool
) -> Cut:
    """Stages the values whose axes are among `groups`. `Staging` says what `level` means."""
    (body,), ahead, axes = loop.regions, known_ahead(loop), dependence.axes
    known, ragged = {op.result for op in ahead}, axes(loop.args[0])
    # A producer must know whether some unit makes a trip: its own unit's count says, or the cube's.
    groups = {group for group in groups if group & ragged in (0, ragged)}
    staged = {x for x in _stageable(loop, ahead, dependence, level) if axes(x) in groups}
    checks = defaultdict(list)
    for op in body.ops:
        if op.attrs.get("redo") and op.args[0] in known and axes(op.args[0]) in groups:
            checks[axes(op.args[0])].append(op)
    outgoing = _outgoing(function, loop, known) if stores else []

    # The consumer keeps all that is left, and whatever that needs on this side of the panels.
    moved = {*ahead, *outgoing, *(op for ops in checks.values() for op in ops)}
    rest = [op for op in body.ops if op not in moved]
    wanted = [*body.yields, *(x for op in rest for x in operands_within(op))]
    wanted += [op.args[2] for op in outgoing]
    kept = backward_slice(ahead, wanted, staged)
    operands = defaultdict(list)
    for value in dict.fromkeys([*wanted, *(arg for op in kept for arg in op.args)]):
        if value in staged:
            operands[axes(value)].append(value)
    consumed = {*kept, *rest, *outgoing}
    consumer = [op for op in body.ops if op in consumed]
    return Cut(dict(operands), dict(checks), outgoing, consumer, ahead)


def _stageable(loop: Op, ahead: list[Op], dependence: Dependence, level: int) -> set[Value]:
    """The items that each trip loads and, as far as `level` allows, the values made from them."""
    found: set[Value] = set()
    for op in ahead:
        sources = {dependence.axes(arg) for arg in op.args if arg in found}
        loads = op.name == "load" and dependence.of(op.result) & dependence.trip[loop]
        keeps_axes = sources == {dependence.axes(op.result)}
        if loads or (level == 1 and keeps_axes) or (level == 2 and sources):
            found.add(op.result)
    # A comparison is cheaper to repeat than to pass on.
    return {value for value in found if value.type is not BOOL or value.made_by("load")}


def for_segments(function: Function) -> Dependence:
    """What depends on the unit only through its place in the segments is the same for a cube."""
    counters = [counter_of(op) for op in function.body.ops if op.attrs.get("segments")]
    return Dependence(function, shared={counter[0] for counter in counters if counter})


def _outgoing(function: Function, loop: Op, known: set[Value]) -> list[Op]:
    """The stores that another thread can make, and later."""
    if loop not in function.body.ops or ends_early(loop):
        return []
    (body,), own = loop.regions, defined_in([loop])
    trip, accesses = body.params[0], [op for op in function.walk() if "buffer" in op.attrs]

    def can_leave(store: Op) -> bool:
        is_known = all(x in known or x is trip or x not in own for x in store.args[:2])
        is_unseen = sum(op.buffer.may_overlap(store.buffer) for op in accesses) == 1
        trips_differ = [x for x, _ in Affine().of(store.args[0]).terms if x in own] == [trip]
        return is_known and is_unseen and trips_differ

    stores = [op for op in body.ops if op.name == "store" and op.buffer.space == "global"]
    return [op for op in stores if len(op.moved) == 1 and can_leave(op)]
