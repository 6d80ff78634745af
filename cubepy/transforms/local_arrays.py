"""Scalar replacement: a local array whose indexes are all constants becomes plain values.

store @sums, 0, 0.0                     s = loop n, 0.0 with j, s:
loop n with j:                  ->          yield s + term
    store @sums, 0, (load @sums, 0) + term
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from cubepy.ir.folding import integer
from cubepy.ir.nodes import Buffer, Function, Op, Region, Value, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType
from cubepy.transforms.dead_code import remove_dead_code

_Item = tuple[Buffer, int | None, DType]
_MOST_ITEMS = 256


def replace_local_arrays(function: Function) -> Function:
    accesses: dict[Buffer, list[Op]] = defaultdict(list)
    for op in function.walk():
        if "buffer" in op.attrs and op.buffer.space == "local":
            accesses[op.buffer].append(op)
    replaced = {op for ops in accesses.values() if _is_replaceable(ops) for op in ops}
    return remove_dead_code(_Replacer(function, replaced).run()) if replaced else function


def _item(access: Op) -> _Item:
    return access.buffer, integer(access.args[0]), access.moved[0].type


def _is_replaceable(accesses: list[Op]) -> bool:
    if any(op.name not in ("load", "store") or len(op.moved) != 1 for op in accesses):
        return False
    _, indexes, types = map(set, zip(*map(_item, accesses), strict=True))
    return None not in indexes and len(types) == 1 and len(indexes) <= _MOST_ITEMS


class _Replacer(Rewriter):
    def __init__(self, function: Function, accesses: set[Op]) -> None:
        super().__init__(function)
        self.accesses = accesses
        self.items: dict[_Item, Value] = {}

    def _now(self, item: _Item) -> Value:
        return self.items.get(item) or undefined(item[2])

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.accesses and op.name == "load":
            return [self._now(_item(op))]
        if op in self.accesses:
            _, mask, value = self.args(op)
            self.items[_item(op)] = self.b.op("select", mask, value, self._now(_item(op)))
            return []
        stores = (x for x in op.walk() if x.name == "store" and x in self.accesses)
        changed = list(dict.fromkeys(map(_item, stores))) if op.regions else []
        return self._through(op, changed) if changed else self.copy(op)

    def _through(self, op: Op, changed: list[_Item]) -> Sequence[Value]:
        """Copies a branch or loop, with a further result for each item that it may change."""
        own, args, before = len(op.results), self.args(op), [*map(self._now, changed)]

        def run(region: Region, items: list[Value], params: Sequence[Value] = ()) -> list[Value]:
            self.items.update(zip(changed, items, strict=True))
            return self.region(region, params) + [*map(self._now, changed)]

        if op.name == "if":
            then, otherwise = op.regions
            results = self.b.if_(
                args[0], lambda: run(then, before), lambda: run(otherwise, before), **op.attrs
            )
        else:
            results = self.b.loop(
                args[0],
                args[1:] + before,
                lambda trip, values: run(op.regions[0], values[own:], [trip, *values[:own]]),
                **op.attrs,
            )
        self.items.update(zip(changed, results[own:], strict=True))
        return results[:own]
