"""What a region needs in order to give certain values, and the removal of all else."""

from __future__ import annotations

from collections.abc import Container, Iterable

from cubepy.analysis.bounds import defined_in
from cubepy.analysis.uses import operands_within
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value, deciders, merged_values
from cubepy.ir.ops import OPS, Effect
from cubepy.transforms.dead_code import remove_dead_code


def free_values(op: Op) -> list[Value]:
    """The values from outside that the regions of a branch or loop use."""
    inside = defined_in([op])
    used = operands_within(op)[len(op.args) :]
    return [x for x in dict.fromkeys(used) if x.id and x not in inside]


def needed(region: Region, wanted: Iterable[Value], with_writes: bool = False) -> set[Value]:
    """The values that `wanted`, and perhaps the region's writes, are computed from."""
    inputs: dict[Value | Op, list[Value | Op]] = {}
    pending: list[Value | Op] = list(wanted)

    def survey(ops: list[Op], around: list[Op]) -> None:
        for op in ops:
            inputs[op] = [*(deciders(op) if op.regions else op.args), *around]
            inputs.update({result: [op] for result in op.results})
            for merged, sources in merged_values(op):
                inputs[merged] = [op, *sources]
            for inner in op.regions:
                survey(inner.ops, [op])
            if with_writes and OPS[op.name].effects & Effect.WRITES:
                pending.append(op)

    survey(region.ops, [])
    found: set[Value | Op] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += inputs.get(node, ())
    return {node for node in found if isinstance(node, Value)}


def prune(function: Function) -> Function:
    """Removes dead code in place, and the checks that no longer guard an access.

    The forward launch has reported its faults. An adjoint checks only to stay within its tensors.
    """
    before = {region: region.ops for region in function.regions()}
    for region in before:
        region.ops = [op for op in region.ops if op.name != "check"]
    remove_dead_code(function)
    live = {result for op in function.walk() for result in op.results}
    live.update(param for region in function.regions() for param in region.params)
    for region in function.regions():
        kept, masks = set(region.ops), _mask_parts(region)
        region.ops = []
        for op in before[region]:
            guards = op.name == "check" and op.args[0] in masks
            if op in kept or (guards and all(x in live or not x.id for x in op.args)):
                region.ops.append(op)
                masks -= set(op.args[:guards])  # once is enough
    return function


def checked_conditions(function: Function) -> set[Value]:
    return {op.args[0] for op in function.walk() if op.name == "check"}


def is_checked(mask: Value, conditions: Container[Value]) -> bool:
    """Whether a unit faults if the mask is false, given the conditions that it checks."""
    both = mask.made_by("and")
    is_whole = mask is TRUE or mask in conditions
    return is_whole or bool(both and all(is_checked(x, conditions) for x in both.args))


def _mask_parts(region: Region) -> set[Value]:
    parts = [op.args[1] for op in region.walk() if op.name in ("load", "store", "atomic")]
    found: set[Value] = set()
    while parts:
        if (part := parts.pop()) not in found:
            found.add(part)
            parts += both.args if (both := part.made_by("and")) else ()
    return found
