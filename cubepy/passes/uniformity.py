"""Uniformity analysis: which values can differ between the units of a group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from cubepy.ir.nodes import Function, Op, Value, merged_values


def differs_in_cube(op: Op) -> bool:
    """Whether an operation gives the units of one cube different results from equal operands."""
    if op.name in ("position", "register"):
        return op.attrs["kind"] not in ("cube", "count", "plane_dim")
    if op.name == "load":
        return not op.buffer.invariant
    if op.name in ("mma", "load_matrices", "group_mma", "elect"):
        return True
    return op.name in ("atomic", "inline_ptx") or op.name.startswith(("plane_", "masked_"))


def varying_values(
    function: Function, differs: Callable[[Op], bool] = differs_in_cube
) -> set[Value]:
    """The results of the operations that `differs` picks, and all that depends on them.

    Inside a loop only the units that are still in it are compared, so its trip number is uniform.
    """
    dependents: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for op in function.walk():
        if differs(op):
            pending += op.results
        deciders = op.args[:1] if op.regions else op.args
        if op.name == "loop":
            deciders = [*deciders, op.regions[0].yields[0]]
        for value in deciders:
            dependents[value] += op.results
        for merged, sources in merged_values(op) if op.regions else ():
            for source in sources:
                dependents[source].append(merged)
    varying: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in varying:
            varying.add(value)
            pending += dependents.get(value, ())
    return varying
