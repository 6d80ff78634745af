"""Moves what every trip repeats out of a loop.

loop k with j:                          a = load @out, r, 0 < k
    a = load @out, r            ->      a = loop k, a with j, a: yield a + term
    store @out, r, a + term             store @out, r, 0 < k, a
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from cubepy.analysis.bounds import defined_in
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code, simplify

_MOST_HELD = 64  # loaded values; more would leave a thread no registers


def hoist_invariants(function: Function, loads: bool = False) -> Function:
    """Pure operations and, with `loads`, those of memory that never changes."""
    function = Rewriter(function).run()
    _hoist(function.body, _MOST_HELD * loads)
    return simplify(function)


def _hoist(region: Region, most_loads: int) -> None:
    ops, region.ops = region.ops, []
    b = Builder(region)
    for op in ops:
        for inner in op.regions:
            _hoist(inner, most_loads)
        if op.name == "loop":
            (body,), room = op.regions, most_loads
            changing, kept = set(body.params), []
            for inner_op in body.ops:
                loads = inner_op.is_steady_load and room > 0
                if not ((loads or is_pure(inner_op)) and changing.isdisjoint(inner_op.args)):
                    kept.append(inner_op)
                    changing.update(inner_op.results)
                    continue
                if loads:  # a loop of no trips may have no valid index
                    inner_op.args[1] = b.op("and", inner_op.args[1], b.op("lt", 0, op.args[0]))
                    room -= 1
                region.ops.append(inner_op)
            body.ops = kept
        region.ops.append(op)


def hold_in_registers(function: Function, despite_checks: bool = False) -> Function:
    """Carries the items that loops update in place. Their indexes must be hoisted already.

    A fault must leave the earlier trips' stores behind. So loops with checks are left as they are,
    unless the caller will run a unit that faults again from its start.
    """
    while held := {
        op: stores
        for op in function.walk()
        if op.name == "loop" and (stores := _updated_items(op, despite_checks))
    }:
        function = hoist_invariants(remove_dead_code(_Holder(function, held).run()))
    return function


def _updated_items(loop: Op, despite_checks: bool) -> list[Op]:
    """A store for each buffer that the loop touches at one index alone, on every trip."""
    (body,) = loop.regions
    inside = [op for op in body.walk() if not (despite_checks and op.name == "check")]
    if any(OPS[op.name].effects & (Effect.REPORTS | Effect.CONVERGENT) for op in inside):
        return []
    own, plain = defined_in([loop]), set(body.ops)
    stores = {
        op.buffer: op for op in body.ops if op.name == "store" and own.isdisjoint(op.args[:2])
    }

    def same_item(op: Op, store: Op) -> bool:
        return (
            op in plain
            and op.name in ("load", "store")
            and (op.buffer, op.args[:2]) == (store.buffer, store.args[:2])
            and [value.type for value in op.moved] == [store.moved[0].type]
        )

    accesses = [op for op in inside if "buffer" in op.attrs]
    return [
        store
        for buffer, store in stores.items()
        if buffer.space == "global"
        and all(same_item(op, store) for op in accesses if op.buffer.may_overlap(buffer))
    ]


def _starting_stores(function: Function, updated: dict[Op, list[Op]]) -> Iterator[tuple[Op, Op]]:
    """Pairs a loop's store with one that sets its item just before the loop, as `y[i] = 0` does.

    The store after the loop then does the work of both.
    """
    for region in function.regions():
        acting = [op for op in region.ops if not (is_pure(op) or op.is_steady_load)]
        for last, loop in itertools.pairwise(acting):
            for store in updated.get(loop, ()) if last.name == "store" else ():
                same = (last.buffer, last.args[:2]) == (store.buffer, store.args[:2])
                if same and [x.type for x in last.moved] == [store.moved[0].type]:
                    yield store, last


class _Holder(Rewriter):
    def __init__(self, function: Function, updated: dict[Op, list[Op]]) -> None:
        super().__init__(function)
        self.updated = updated
        self.held: dict[object, Value] = {}  # by buffer
        self.starts = dict(_starting_stores(function, updated))

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.starts.values():
            return []
        if op.name == "load" and op.buffer in self.held:
            return [self.held[op.buffer]]
        if op.name == "store" and op.buffer in self.held:
            self.held[op.buffer] = self.get(op.args[2])
            return []
        if not (stores := self.updated.get(op)):
            return self.copy(op)
        b, (count, *initial), own = self.b, self.args(op), len(op.results)
        buffers = [store.buffer for store in stores]
        masks = [b.op("and", self.get(s.args[1]), b.op("lt", 0, count)) for s in stores]
        for n, store in enumerate(stores):
            if start := self.starts.get(store):
                masks[n] = self.get(store.args[1])
                initial.append(self.get(start.args[2]))
            else:
                index = self.get(store.args[0])
                initial.append(b.load(store.buffer, store.moved[0].type, index, masks[n]))

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            self.held.update(zip(buffers, carried[own:], strict=True))
            yields = self.region(op.regions[0], [number, *carried[:own]])
            return yields + [self.held.pop(buffer) for buffer in buffers]

        results = b.loop(count, initial, trip, **op.attrs)
        for store, value, mask in zip(stores, results[own:], masks, strict=True):
            b.store(store.buffer, self.get(store.args[0]), value, mask)
        return results[:own]
