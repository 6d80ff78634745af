"""Removes operations, results and carried values that nothing observable depends on."""

from __future__ import annotations

from cubepy.ir.nodes import Function, Op, Region, Value, merged_values
from cubepy.ir.ops import OPS, Effect
from cubepy.ir.rewriter import Rewriter

_OBSERVABLE = frozenset(n for n, i in OPS.items() if i.effects & (Effect.WRITES | Effect.REPORTS))


def simplify(function: Function) -> Function:
    """Folds, shares and removes what a pass has left."""
    return remove_dead_code(Rewriter(remove_dead_code(function)).run())


def remove_dead_code(function: Function) -> Function:
    """In place."""
    parents: dict[Op, Op] = {}
    sources: dict[Value, tuple[Value, Value]] = {}
    pending: list[Value | Op] = list(function.body.yields)
    for op in function.walk():
        if op.regions:
            sources.update(merged_values(op))
            parents.update((inner, op) for region in op.regions for inner in region.ops)
        elif op.name in _OBSERVABLE:
            pending.append(op)
    live: set[Value | Op] = set()
    while pending:
        if (item := pending.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending += sources.get(item, ())
            if item.op:
                pending.append(item.op)
            continue
        pending += item.args[:1] if item.regions else item.args
        if item.name == "loop":
            pending.append(item.regions[0].yields[0])
        if item in parents:
            pending.append(parents[item])
    _sweep(function.body, live)
    return function


def _sweep(region: Region, live: set[Value | Op]) -> None:
    region.ops = [op for op in region.ops if op in live]
    for op in region.ops:
        if not op.regions:
            continue
        kept = [n for n, result in enumerate(op.results) if result in live]
        if op.name == "loop":
            (body,) = op.regions
            kept = sorted({*kept, *(n for n, p in enumerate(body.params[1:]) if p in live)})
            for values in (op.args, body.params, body.yields):
                values[1:] = [values[n + 1] for n in kept]
        else:
            for arm in op.regions:
                arm.yields = [arm.yields[n] for n in kept]
        op.results = [op.results[n] for n in kept]
        for inner in op.regions:
            _sweep(inner, live)
