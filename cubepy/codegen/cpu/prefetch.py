"""Which accesses move on through memory, and how far ahead of each the CPU should prefetch."""

from __future__ import annotations

import math
from collections.abc import Hashable

from cubepy.analysis.affine import Affine
from cubepy.analysis.uses import depending_on
from cubepy.ir.nodes import Function, Op, Value
from cubepy.schedule.nests.units import global_accesses

LINE, _AHEAD, _NEAR_AHEAD = 64, 1024, 256  # bytes
_ALL_AHEAD = 2048  # over all streams: a core can wait for only so many lines


def bytes_ahead(function: Function) -> dict[Op, int]:
    ops, accesses = list(function.walk()), global_accesses(function.body.ops)
    tensors = {op.buffer.argument for op in accesses} - {None}
    share = _ALL_AHEAD // (len(tensors) or 1) // LINE * LINE
    found = dict.fromkeys(accesses, min(max(share, _NEAR_AHEAD), _AHEAD))
    # The rounds of a cube move on through memory as the cubes do.
    loops = [op for op in ops if op.name == "loop" and "most" not in op.attrs]
    once = set(accesses).difference(global_accesses(loops))
    for region in function.regions():
        loads = [op for op in region.ops if op in once and op.name == "load"]
        found.update(dict.fromkeys(_followers(loads), 0))
    counts = [op.result for op in ops if _is_count(op)]
    by_count = depending_on(ops, counts) if counts else set()
    for loop in loops:
        # A loop that strides over the grid has a stream for each trip, and they share a cache.
        strides = loop.args[0] in by_count and not loop.attrs
        ahead = _AHEAD if loop.attrs.get("streams") else _NEAR_AHEAD * strides
        found.update(dict.fromkeys(global_accesses([loop]), ahead))
    seldom = {x for op in ops if op.attrs.get("rare") for x in op.regions[0].walk()}
    return {op: ahead for op, ahead in found.items() if op not in seldom}


def _is_count(op: Op) -> bool:
    kind = op.attrs["slot"].kind if op.name == "param" else op.attrs.get("kind")
    return kind == "count"


def _followers(loads: list[Op]) -> list[Op]:
    """The loads that need no prefetch: a stencil's taps on rows that an earlier tap has read."""
    affine = Affine(32)
    streams: dict[Hashable, list[tuple[int, Op]]] = {}
    for op in loads:
        form, row = affine.of(op.args[0]), 0
        terms: set[Hashable] = set()
        for term, factor in form.terms:
            if factors := _row_and_stride(term):
                line = affine.of(factors[0])
                # Where cubes step by several rows, those in between are streams of their own.
                step = math.gcd(*(n for _, n in line.terms)) or 1
                terms.add((line.terms, line.constant % step, factors[1], factor))
                row += line.constant
            else:
                terms.add((term, factor))
        column = round(form.constant * op.result.type.itemsize / LINE)
        streams.setdefault((op.buffer, frozenset(terms), column), []).append((row, op))
    return [op for taps in streams.values() for _, op in sorted(taps, key=lambda x: x[0])[:-1]]


def _row_and_stride(term: Value) -> tuple[Value, Value] | None:
    if product := term.made_by("mul"):
        for row, stride in (product.args, product.args[::-1]):
            if (param := stride.made_by("param")) and param.attrs["slot"].kind == "stride":
                return row, stride
    return None
