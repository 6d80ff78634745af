"""Moves what every trip repeats out of a loop.

loop k with j:                          a = load @out, r, 0 < k
    a = load @out, r            ->      a = loop k, a with j, a: yield a + term
    store @out, r, a + term             store @out, r, 0 < k, a
"""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.bounds import defined_in
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value
from cubepy.ir.ops import OPS, Effect, is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code, simplify


def hoist_invariants(function: Function) -> Function:
    """Pure operations only. Drivers do this too; here it lets loops share their indexes."""
    function = Rewriter(function).run()
    _hoist(function.body)
    return simplify(function)


def _hoist(region: Region) -> None:
    ops: list[Op] = []
    for op in region.ops:
        for inner in op.regions:
            _hoist(inner)
        if op.name == "loop":
            (body,) = op.regions
            changing, kept = set(body.params), []
            for inner_op in body.ops:
                if is_pure(inner_op) and changing.isdisjoint(inner_op.args):
                    ops.append(inner_op)
                else:
                    kept.append(inner_op)
                    changing.update(inner_op.results)
            body.ops = kept
        ops.append(op)
    region.ops = ops


def hold_in_registers(function: Function) -> Function:
    """Carries the items that a loop updates in place. Their indexes must be hoisted already."""
    if not any(op.name == "loop" and _updated_items(op) for op in function.walk()):
        return function
    return remove_dead_code(_Holder(function).run())


def _updated_items(loop: Op) -> list[Op]:
    """A store for each buffer that the loop touches at one index alone, on every trip."""
    (body,) = loop.regions
    inside = list(body.walk())
    # A fault must leave the earlier trips' stores behind, and other units may be watching.
    if any(OPS[op.name].effects & (Effect.REPORTS | Effect.CONVERGENT) for op in inside):
        return []
    own, plain = defined_in([loop]), set(body.ops)
    stores = {op.buffer: op for op in body.ops if op.name == "store" and op.args[0] not in own}

    def same_item(op: Op, store: Op) -> bool:
        return (
            op in plain
            and op.name in ("load", "store")
            and (op.buffer, op.args[0], op.args[1]) == (store.buffer, store.args[0], TRUE)
            and [value.type for value in op.moved] == [store.moved[0].type]
        )

    accesses = [op for op in inside if "buffer" in op.attrs]
    return [
        store
        for buffer, store in stores.items()
        if buffer.space == "global"
        and all(same_item(op, store) for op in accesses if op.buffer.may_overlap(buffer))
    ]


class _Holder(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.held: dict[object, Value] = {}  # by buffer

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "load" and op.buffer in self.held:
            return [self.held[op.buffer]]
        if op.name == "store" and op.buffer in self.held:
            self.held[op.buffer] = self.get(op.args[2])
            return []
        if op.name != "loop" or not (stores := _updated_items(op)):
            return self.copy(op)
        b, (count, *initial), own = self.b, self.args(op), len(op.results)
        runs, buffers = b.op("lt", 0, count), [store.buffer for store in stores]
        initial += [b.load(s.buffer, s.moved[0].type, self.get(s.args[0]), runs) for s in stores]

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            self.held.update(zip(buffers, carried[own:], strict=True))
            yields = self.region(op.regions[0], [number, *carried[:own]])
            return yields + [self.held.pop(buffer) for buffer in buffers]

        results = b.loop(count, initial, trip, **op.attrs)
        for store, value in zip(stores, results[own:], strict=True):
            b.store(store.buffer, self.get(store.args[0]), value, runs)
        return results[:own]
