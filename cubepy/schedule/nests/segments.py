"""Finds loops over segments that lie end to end, as the rows of a CSR matrix do.

    for p in range(starts[row], starts[row + 1]):

The rows of a cube then make one range of `p`. Its threads can load that range together, however
uneven the rows are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import ends_early
from cubepy.analysis.reductions import accumulators, identity
from cubepy.analysis.uses import operands_within
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value
from cubepy.ir.notes import Declined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.transforms.counted_loops import assume, range_span


def mark_segments(function: Function) -> Function:
    """Such a loop gets {segments}, and may take it that no segment ends before it starts."""
    loops = [op for op in function.body.ops if op.name == "loop" and _walks_segment(op)]
    return _Marker(function, loops).run() if loops else function


def separate_terms(function: Function) -> Function:
    """Each trip of such a loop makes its terms and then joins them, if their order cannot matter.

    The loop gets {terms}.
    """
    kinds = {}
    for op in function.body.ops:
        if op.attrs.get("segments") and op.results:
            with contextlib.suppress(Declined):
                kinds[op] = accumulators(op, function.reassociate)
    return _Separator(function, kinds).run() if kinds else function


def counter_of(loop: Op) -> tuple[Value, Value] | None:
    """`start + trip` and `start`, if that is the loop's only use of its trip."""
    (body,) = loop.regions
    trip = body.params[0]
    sums = [op for op in body.ops if op.name == "add" and trip in op.args]
    if len(sums) != 1 or operands_within(loop).count(trip) != 1 or trip.type is not i64:
        return None
    return sums[0].result, sums[0].args[sums[0].args[0] is trip]


def _span(loop: Op) -> Op | None:
    """The subtraction that gives the count. A slice's is kept from being negative."""
    count, clamp = range_span(loop.args[0]), loop.args[0].made_by("max")
    return (clamp.args[0] if clamp and integer(clamp.args[1]) == 0 else count).made_by("sub")


def _walks_segment(loop: Op) -> bool:
    span, counter = _span(loop), counter_of(loop)
    if not span or not counter or span.args[1] is not counter[1] or ends_early(loop):
        return False
    end, start = ((cast.args[0] if (cast := x.made_by("cast")) else x).op for x in span.args)
    if not (end and start and end.is_steady_load and start.is_steady_load):
        return False
    if (end.buffer, end.result.type, len(end.results)) != (start.buffer, start.result.type, 1):
        return False
    later, first = (Affine().of(op.args[0]) for op in (end, start))
    follows = [factor == 1 and term.made_by("position") for term, factor in first.terms]
    return (
        (later.terms, later.constant) == (first.terms, first.constant + 1)
        and len(follows) == 1
        and all(follows)
        and end.args[1] is start.args[1] is TRUE
    )


class _Marker(Rewriter):
    def __init__(self, function: Function, loops: list[Op]) -> None:
        super().__init__(function)
        self.loops = loops

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        b, (count, *initial) = self.b, self.args(op)
        span = _span(op)
        assert span
        end, start = self.args(span)
        assume(b, b.all([b.op("le", 0, start), b.op("le", start, end)]))
        return b.loop(
            count,
            initial,
            lambda trip, carried: self.region(op.regions[0], [trip, *carried]),
            segments=True,
        )


class _Separator(Rewriter):
    def __init__(self, function: Function, kinds: dict[Op, list[str]]) -> None:
        super().__init__(function)
        self.kinds = kinds

    def visit(self, op: Op) -> Sequence[Value]:
        if not (kinds := self.kinds.get(op)):
            return self.copy(op)
        b, (count, *initial) = self.b, self.args(op)

        def trip(number: Value, totals: list[Value]) -> list[Value]:
            nothing = map(identity, kinds, (total.type for total in totals))
            going, *terms = self.region(op.regions[0], [number, *nothing])
            return [going, *map(b.op, kinds, totals, terms)]

        return b.loop(count, initial, trip, **op.attrs, terms=True)
