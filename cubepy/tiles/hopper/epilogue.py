"""Computes each element of a result just before it is stored, so that few registers are live at
once.

    a0 = f x0; a1 = f x1; b0 = g a0; b1 = g a1          a0 = f x0; b0 = g a0; store b0
    store b0; store b1                            ->    a1 = f x1; b1 = g a1; store b1
"""

from __future__ import annotations

from cubepy.ir.nodes import Function, Op, Region
from cubepy.ir.ops import is_pure

_STORING = frozenset(["store", "tma_store", "fence_async_proxy", "wait_tma_stores", "barrier"])


def compute_at_stores(function: Function) -> Function:
    """Reorders, in place, the regions that hold a TMA store."""
    for region in function.regions():
        if any(op.name == "tma_store" for op in region.ops):
            _reorder(region)
    return function


def _reorder(region: Region) -> None:
    ordered: list[Op] = []
    waiting: dict[Op, None] = {}
    for op in region.ops:
        if is_pure(op):
            waiting[op] = None
            continue
        if op.name not in _STORING:
            ordered += waiting
            waiting.clear()
        stack = [op]
        while stack:
            if needed := next((arg.op for arg in stack[-1].args if arg.op in waiting), None):
                del waiting[needed]
                stack.append(needed)
            else:
                ordered.append(stack.pop())
    region.ops = [*ordered, *waiting]
