"""Which accesses move on through memory, and how far ahead of each the CPU should prefetch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import ends_early
from cubepy.analysis.uses import depending_on
from cubepy.ir.nodes import Function, Op, Value
from cubepy.schedule.nests.units import global_accesses

LINE, _AHEAD, _NEAR_AHEAD = 64, 1024, 256  # bytes
_ALL_AHEAD = 2048  # over all streams: a core can wait for only so many lines
_WIDEST_ROUND = 256  # items
_MOST_SCALAR_ACCESSES = 6  # in a loop that has room for a prefetch beside each load


def bytes_ahead(function: Function) -> dict[Op, int]:
    ops, accesses = list(function.walk()), global_accesses(function.body.ops)
    tensors = {op.buffer.argument for op in accesses} - {None}
    share = _ALL_AHEAD // (len(tensors) or 1) // LINE * LINE
    found = dict.fromkeys(accesses, min(max(share, _NEAR_AHEAD), _AHEAD))
    # The rounds of a cube move on through memory as the cubes do.
    loops = [op for op in ops if op.name == "loop" and "most" not in op.attrs]
    affine = Affine(32)
    for rounds in (op for op in ops if op.attrs.get("most", 1) > 1):
        trip = rounds.regions[0].params[0]
        steps = {op: affine.of(op.args[0]).coefficient(trip) for op in global_accesses([rounds])}
        # Where they go down a column, a line far along the row would be evicted before its turn.
        if not any("most" in op.attrs for op in rounds.regions[0].walk()):
            found |= {
                op: 2 * LINE for op, step in steps.items() if not 0 < abs(step) <= _WIDEST_ROUND
            }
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


def _in_innermost_loops(function: Function) -> Iterator[tuple[Op, list[Op]]]:
    """Each such loop that does not seldom run, with its accesses."""
    ops = list(function.walk())
    seldom = {x for op in ops if op.attrs.get("rare") for x in op.regions[0].walk()}
    for loop in (op for op in ops if op.name == "loop" and op not in seldom):
        inside = (op for op in loop.regions[0].walk() if op not in seldom)
        if not any(op.name == "loop" for op in inside):
            yield loop, [op for op in global_accesses([loop]) if op not in seldom]


def run_bytes_ahead(function: Function) -> dict[Op, int]:
    """For loads by which each lane walks along a row of its own, half a line or more at a time."""
    found, affine = {}, Affine(32)
    for loop, accesses in _in_innermost_loops(function):
        by_data = depending_on(loop.regions[0].walk(), [x for op in accesses for x in op.results])
        gathers = any(op.args[0] in by_data for op in accesses)  # and so has no loads to spare
        for op in () if gathers else accesses:
            step = affine.of(op.args[0]).coefficient(loop.regions[0].params[0])
            if step == len(op.moved) and step * op.moved[0].type.itemsize >= LINE // 2:
                found[op] = _NEAR_AHEAD
    return found


def scalar_bytes_ahead(function: Function) -> dict[Op, int]:
    """For one lane, in the loops that LLVM cannot vectorise: a prefetch would stop it in others.

    Stores leave the core in order, so each to an item that data choose would wait for its line in
    turn. A prefetch of the item itself lets those waits overlap.
    """
    found, affine = dict[Op, int](), Affine(32)
    for loop, accesses in _in_innermost_loops(function):
        (body,) = loop.regions
        moving = depending_on(body.walk(), body.params)
        loaded = [x for op in accesses for x in op.results if x in moving]
        by_data = depending_on(body.walk(), loaded)
        scattered = [op for op in accesses if op.args[0] in by_data]
        found |= {op: 0 for op in scattered if op.name == "store"}
        is_search = ends_early(loop) and not loop.attrs.get("units")
        is_serial = scattered or is_search
        for op in accesses if is_serial and len(accesses) <= _MOST_SCALAR_ACCESSES else ():
            if op.name == "load" and affine.of(op.args[0]).coefficient(body.params[0]) == 1:
                found[op] = _AHEAD
    return found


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
