"""Def-use queries: counts of uses, and forward and backward slices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence

from cubepy.ir.nodes import Function, Op, Value, deciders, merged_values


def operands_within(op: Op) -> list[Value]:
    """Every value that the operation, or anything inside it, reads or yields."""
    found: list[Value] = []
    for inner in op.walk():
        found += inner.args
        for region in inner.regions:
            found += region.yields
    return found


def count_uses(function: Function) -> Counter[Value]:
    used = list(function.body.yields)
    for op in function.body.ops:
        used += operands_within(op) if op.regions else op.args
    return Counter(used)


def depending_on(ops: Iterable[Op], seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and every value of `ops` that they can change, other than through memory."""
    dependents: dict[Value, list[Value]] = defaultdict(list)
    for op in ops:
        for value in deciders(op) if op.regions else op.args:
            dependents[value] += op.results
        for merged, sources in merged_values(op) if op.regions else ():
            for source in sources:
                dependents[source].append(merged)
    found: set[Value] = set()
    pending = list(seeds)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += dependents.get(value, ())
    return found


def backward_slice(
    ops: Sequence[Op], wanted: Iterable[Value], given: Container[Value] = ()
) -> list[Op]:
    """Those of `ops`, in order, that it takes to compute `wanted` from the `given` values."""
    needed, found = {value for value in wanted if value not in given}, []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(value for value in operands_within(op) if value not in given)
    return found[::-1]
