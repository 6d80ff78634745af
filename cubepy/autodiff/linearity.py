"""Whether a hand-written rule is linear in its cotangent, as forward mode needs it to be."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.analysis.uses import depending_on
from cubepy.autodiff.rules import IDENTITIES, is_zero
from cubepy.ir.nodes import Function, Op, Undefined, Value, deciders, merged_values


def is_linear(rule: Function, cotangents: Sequence[Value]) -> bool:
    """It goes by the operations alone, so it may miss a rule that is linear by cancellation."""
    ops = list(rule.walk())
    varied = depending_on(ops, cotangents)

    def are_terms(values: Sequence[Value]) -> bool:
        return all(x in varied or is_zero(x) or isinstance(x, Undefined) for x in values)

    def keeps_linear(op: Op) -> bool:
        if op.regions:
            merges = (sources for merged, sources in merged_values(op) if merged in varied)
            return varied.isdisjoint(deciders(op)) and all(map(are_terms, merges))
        if not (inputs := [n for n, x in enumerate(op.args) if x in varied]):
            return True
        if op.name in ("mul", "chain", "div"):
            return inputs == [0] or (inputs == [1] and op.name != "div")
        if op.name == "select":
            return 0 not in inputs and are_terms(op.args[1:])
        is_sum = op.name in ("add", "sub", "neg") or op.name in IDENTITIES
        return is_sum and op.result.type.is_float and are_terms(op.args)

    return are_terms(rule.body.yields) and all(map(keeps_linear, ops))
