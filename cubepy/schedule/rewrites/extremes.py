"""Turns a search for the best trip, as in an argmax, into a minimum that threads can share.

    for j in range(n):                      for j in range(n):
        if x[j] < best:             ->          least = min(least, (rank of x[j]) << 32 | j)
            best, place = x[j], j           run trip `least & 0xFFFFFFFF` of the loop as written

Of equal terms the same trip wins as before, and a NaN never does, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import ends_early
from cubepy.analysis.ranges import Ranges
from cubepy.analysis.uses import depending_on
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import f32, i32, u32, u64
from cubepy.transforms.dead_code import remove_dead_code


class Search(NamedTuple):
    term: Value
    least: bool  # the least term wins, and not the greatest
    first: bool  # of equal ones the first wins, and not the last


def search_in(function: Function, loop: Op) -> Search | None:
    """If one comparison of a term with the best so far decides all that the loop carries."""
    (body,) = loop.regions
    choices = [value.made_by("select") for value in body.yields[1:]]
    test = choices[0].args[0].op if choices and choices[0] else None
    if not test or test.name not in ("lt", "le") or loop.args[0] is UNBOUNDED or ends_early(loop):
        return None
    carried = depending_on(body.walk(), body.params[1:])
    later = {}
    for choice, old in zip(choices, body.params[1:], strict=True):
        if not choice or choice.args[::2] != [test.result, old] or choice.args[1] in carried:
            return None
        later[old] = choice.args[1]
    least = test.args[1] in later
    term, best = test.args if least else test.args[::-1]
    if later.get(best) is not term or not 1 < term.type.bits <= 32:
        return None
    users = [op for op in body.walk() if not carried.isdisjoint(op.args) and op is not test]
    if set(users) != set(choices) or any(op.name in ("store", "atomic") for op in body.walk()):
        return None
    fits = Ranges(function).of(loop.args[0])[1] <= u32.max
    return Search(term, least, test.name == "lt") if fits else None


def rank_searches(function: Function, numbers: Container[int]) -> Function:
    """Rewrites those of the loops with these {number}s that are searches."""
    loops = [op for op in function.walk() if op.attrs.get("number") in numbers]
    searches = {op: found for op in loops if (found := search_in(function, op))}
    return remove_dead_code(_Ranker(function, searches).run()) if searches else function


class _Ranker(Rewriter):
    def __init__(self, function: Function, searches: dict[Op, Search]) -> None:
        super().__init__(function)
        self.searches = searches

    def visit(self, op: Op) -> Sequence[Value]:
        if not (search := self.searches.get(op)):
            return self.copy(op)
        b, (count, *initial), (body,) = self.b, self.args(op), op.regions

        def turned(word: Value, turns: bool) -> Value:
            return b.op("not", word) if turns else word

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            self.region(body, [number, *initial])
            term = self.get(search.term)
            rank = turned(_rank(b, term), not search.least)
            rank = b.op("select", b.op("eq", term, term), rank, u32.max)
            place = b.cast(turned(b.cast(number, u32), not search.first), u64)
            key = b.op("or", b.op("shl", b.cast(rank, u64), 32), place)
            return [TRUE, b.op("min", carried[0], key)]

        def winner() -> list[Value]:
            number = b.cast(turned(b.cast(least, u32), not search.first), count.type)
            return self.region(body, [number, *initial])[1:]

        (least,) = b.loop(count, [const(u64, u64.max)], trip, **op.attrs)
        return b.if_(b.op("lt", 0, count), winner, lambda: initial)


def _rank(b: Builder, term: Value) -> Value:
    """A u32 that is in the same order as the term. Both zeros have the same."""
    if not term.type.is_float:
        return b.op("xor", b.cast(term, u32), term.type.is_signed << 31)
    bits = b.op("bitcast", b.cast(term, f32), type=i32)
    size = b.op("and", bits, i32.max)
    signed = b.op("select", b.op("lt", bits, 0), b.op("neg", size), size)
    return b.op("xor", b.cast(signed, u32), 1 << 31)
