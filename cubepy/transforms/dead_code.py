"""Removes operations, results and carried values that nothing observable depends on."""

from __future__ import annotations

from cubepy.ir.nodes import Function, Op, Region, Value, deciders, merged_values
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
    needed: list[Op] = []
    _survey(function.body, None, parents, sources, needed)
    live: set[Value | Op] = set()
    used = list(function.body.yields)
    while needed or used:
        for op in needed:
            if op not in live:
                live.add(op)
                used += deciders(op) if op.regions else op.args
                if op in parents:
                    needed.append(parents[op])
        needed = []
        for value in used:
            if value.id and value not in live:
                live.add(value)
                maker = value.op
                if value in sources:
                    used += sources[value]
                    needed += [maker] if maker else []
                elif maker:
                    live.add(maker)
                    used += maker.args
                    if maker in parents:
                        needed.append(parents[maker])
        used = []
    _sweep(function.body, live)
    return function


def _survey(
    region: Region,
    parent: Op | None,
    parents: dict[Op, Op],
    sources: dict[Value, tuple[Value, Value]],
    observable: list[Op],
) -> None:
    if parent:
        parents.update(dict.fromkeys(region.ops, parent))
    for op in region.ops:
        if op.regions:
            sources.update(merged_values(op))
            for inner in op.regions:
                _survey(inner, op, parents, sources, observable)
        elif op.name in _OBSERVABLE:
            observable.append(op)


def _sweep(region: Region, live: set[Value | Op]) -> None:
    region.ops = list(filter(live.__contains__, region.ops))
    for op in region.ops:
        if op.regions and not live.issuperset(op.results):
            _drop_results(op, live)
        for inner in op.regions:
            _sweep(inner, live)


def _drop_results(op: Op, live: set[Value | Op]) -> None:
    kept = [n for n, result in enumerate(op.results) if result in live]
    if op.name == "loop":
        (body,) = op.regions
        kept = sorted({*kept, *(n for n, p in enumerate(body.params[1:]) if p in live)})
        for values in (op.args, body.params, body.yields):
            values[1:] = [values[n + 1] for n in kept]
    else:
        for arm in op.regions:
            arm.yields = [arm.yields[n] for n in kept]
    op.set_results([op.results[n] for n in kept])
