"""Computes each element of a result just before it is stored, which keeps few registers live.

    a0 = f x0; a1 = f x1; b0 = g a0; b1 = g a1          a0 = f x0; b0 = g a0; store b0
    store b0; store b1                            ->    a1 = f x1; b1 = g a1; store b1

An exact division or square root holds a branch, across which ptxas overlaps nothing. So the
operands of several are computed together, ahead of the first.
"""

from __future__ import annotations

from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import is_pure

_STORING = frozenset(["store", "tma_store", "fence_async_proxy", "wait_tma_stores", "barrier"])
_BRANCHING, _TOGETHER = ("div", "sqrt"), 8


def compute_at_stores(function: Function) -> Function:
    """Reorders, in place, the regions that hold a TMA store."""
    for region in function.regions():
        if any(op.name == "tma_store" for op in region.ops):
            _reorder(region)
    return function


def _groups(region: Region) -> dict[Op, list[Op]]:
    """For each operation that branches, a few neighbours of which none needs another."""
    groups: dict[Op, list[Op]] = {}
    group, derived = list[Op](), set[Value]()
    for op in region.ops:
        follows = not derived.isdisjoint(op.args)
        if op.name in _BRANCHING:
            if follows or len(group) == _TOGETHER:
                group, derived = [], set()
            group.append(op)
            groups[op] = group
        if follows or op.name in _BRANCHING:
            derived.update(op.results)
    return groups


def _reorder(region: Region) -> None:
    ordered: list[Op] = []
    waiting: dict[Op, None] = {}
    groups = _groups(region)
    for op in region.ops:
        if is_pure(op):
            waiting[op] = None
            continue
        if op.name not in _STORING:
            ordered += waiting
            waiting.clear()
        stack = [op]
        while stack:
            args = (arg for each in groups.get(stack[-1], stack[-1:]) for arg in each.args)
            if needed := next((arg.op for arg in args if arg.op in waiting), None):
                del waiting[needed]
                stack.append(needed)
            else:
                ordered.append(stack.pop())
    region.ops = [*ordered, *waiting]
