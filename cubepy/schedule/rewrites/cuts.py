"""Cuts a loop's body into producers, which any thread can run, and each unit's consumer.

                                    producer along i:   left = a[i, k]
acc += a[i, k] * b[k, j]    ->      producer along j:   right = b[k, j]
                                    consumer:           acc += left * right
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import Dependence, ends_early, known_ahead
from cubepy.analysis.uses import backward_slice, operands_within
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.schedules import Staging
from cubepy.ir.types import BOOL
from cubepy.schedule.nests.segments import counter_of

CHUNK = 8  # terms that are joined ahead, where `joined_terms` allows
_SHORTEST_RUN = 16

Key = tuple[int, int]  # of a panel: the axes that its values depend on, and the length of its runs


class Cut(NamedTuple):
    operands: dict[Key, list[Value]]  # that pass through panels; of a run, only the first
    runs: dict[Value, list[Value]]  # by their first items
    checks: dict[Key, list[Op]]  # that the producers of those panels make
    stores: list[Op]  # whose items leave through a panel
    consumer: list[Op]
    ahead: list[Op]  # all that needs nothing from earlier trips

    @property
    def keys(self) -> list[Key]:
        return list(self.operands | self.checks)

    def producer(self, key: Key, given: Container[Value] = ()) -> list[Op]:
        checked = [op.args[0] for op in self.checks.get(key, ())]
        return backward_slice(self.ahead, self.operands.get(key, []) + checked, given)


def cut_loop(
    function: Function,
    loop: Op,
    dependence: Dependence,
    staging: Staging,
    groups: set[int],
    stores: bool,
) -> Cut:
    """Stages the values whose axes are among `groups`."""
    (body,), ahead, axes = loop.regions, known_ahead(loop), dependence.axes
    known, ragged = {op.result for op in ahead}, axes(loop.args[0])
    # A producer must know whether some unit makes a trip: its own unit's count says, or the cube's.
    groups = {group for group in groups if group & ragged in (0, ragged)}
    staged = {x for x in _stageable(loop, ahead, dependence, staging.level) if axes(x) in groups}
    checks = defaultdict(list)
    for op in body.ops:
        if op.attrs.get("redo") and op.args[0] in known and axes(op.args[0]) in groups:
            checks[axes(op.args[0]), 1].append(op)
    outgoing = _outgoing(function, loop, known) if stores else []

    # The consumer keeps all that is left, and whatever that needs on this side of the panels.
    moved = {*ahead, *outgoing, *(op for ops in checks.values() for op in ops)}
    rest = [op for op in body.ops if op not in moved]
    wanted = [*body.yields, *(x for op in rest for x in operands_within(op))]
    wanted += [op.args[2] for op in outgoing]
    kept = backward_slice(ahead, wanted, staged)
    used = dict.fromkeys([*wanted, *(arg for op in kept for arg in op.args)])
    passed = [value for value in used if value in staged]
    runs = {run[0]: run for run in _runs(passed, ahead)} if staging.runs else {}
    later, operands = {value for run in runs.values() for value in run[1:]}, defaultdict(list)
    for value in (value for value in passed if value not in later):
        operands[axes(value), len(runs.get(value, [value]))].append(value)
    consumed = {*kept, *rest, *outgoing}
    consumer = [op for op in body.ops if op in consumed]
    return Cut(dict(operands), runs, dict(checks), outgoing, consumer, ahead)


def _runs(values: list[Value], ahead: list[Op]) -> Iterator[list[Value]]:
    """The loaded values that are consecutive in memory, as the items of `k[j, :]` are."""
    loads = [op for value in values if (op := value.made_by("load"))]
    # A run's producer loads other items than the first, so no index may depend on that one.
    indexing = set(backward_slice(ahead, [arg for op in loads for arg in op.args]))
    affine, rows = Affine(), defaultdict[Hashable, dict[int, Value]](dict)
    for op in (op for op in loads if op not in indexing and op.result.type.bits >= 16):
        index = affine.of(op.args[0])
        rows[op.buffer, op.result.type, op.args[1], index.terms][index.constant] = op.result
    for row in rows.values():
        for _, pairs in itertools.groupby(enumerate(sorted(row)), lambda x: x[1] - x[0]):
            if len(run := [row[offset] for _, offset in pairs]) >= _SHORTEST_RUN:
                yield run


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


def joined_terms(loop: Op, cut: Cut) -> list[tuple[str, Value]]:
    """Each carried value's operation and term, if all that is left is to join staged terms."""
    (body,), staged = loop.regions, {x for own in cut.operands.values() for x in own}
    joins = [value.op for value in body.yields[1:] if value.op in cut.consumer]
    if not loop.attrs.get("terms") or not len(cut.consumer) == len(joins) == len(loop.results):
        return []
    pairs = zip(filter(None, joins), body.params[1:], strict=True)
    terms = [(op.name, op.args[op.args[0] is total]) for op, total in pairs]
    return terms if staged.issuperset(term for _, term in terms) else []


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
