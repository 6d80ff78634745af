"""Who uses each value."""

from __future__ import annotations

from collections import Counter

from cubepy.ir.nodes import Function, Op, Value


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
