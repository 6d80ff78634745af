"""Uniformity analysis: which values can differ between the units of a group."""

from __future__ import annotations

from collections.abc import Callable

from cubepy.analysis.uses import depending_on
from cubepy.ir.nodes import Function, Op, Value


def differs_in_cube(op: Op) -> bool:
    """Whether an operation gives the units of one cube different results from equal operands."""
    if op.name in ("position", "register"):
        return op.attrs["kind"] not in ("cube", "count", "plane_dim")
    if op.name == "load":
        return not op.buffer.invariant
    if op.name in ("mma", "load_matrices", "wgmma", "elect"):
        return True
    return op.name in ("atomic", "inline_ptx") or op.name.startswith(("plane_", "masked_"))


def varying_values(
    function: Function, differs: Callable[[Op], bool] = differs_in_cube
) -> set[Value]:
    """The results of the operations that `differs` picks, and all that depends on them.

    Inside a loop only the units that are still in it are compared, so its trip number is uniform.
    """
    ops = list(function.walk())
    return depending_on(ops, [value for op in ops if differs(op) for value in op.results])
