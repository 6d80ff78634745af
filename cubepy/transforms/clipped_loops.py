"""Gives a window that is clipped at the grid's edges the same trips in every unit.

    for j in range(max(i - r, 0), min(i + r + 1, n)):       for j in range(i - r, i + r + 1):
        acc += x[j]                                   ->        if 0 <= j < n: acc += x[j]

Units can then run the loop side by side, and those away from the edges drop the guard.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.dependence import LOADED, Dependence, ends_early
from cubepy.analysis.polynomials import Polynomial, Polynomials, difference, spell
from cubepy.ir.nodes import TRUE, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i64
from cubepy.transforms.counted_loops import assume, range_span
from cubepy.transforms.refine import refine

_NO_WRAP = 1 << 60
_FEW_TRIPS = 1 << 16  # so many more trips than were written cost little


class _Window(NamedTuple):
    start: Value  # of the range as written
    starts: list[Value]  # it is the greatest of these, and the window's own is first
    ends: list[Value]  # likewise for the least
    length: Polynomial


def unclip_loops(function: Function) -> Function:
    """The result stands for the function only where no check fails, and it may add checks."""
    dependence, polynomials = Dependence(function), Polynomials(64)
    windows = {
        loop: window
        for loop in dependence.trip
        if dependence.axes(loop.args[0]) and not dependence.of(loop.args[0]) & LOADED
        if not ends_early(loop) and (window := _window(loop.args[0], dependence, polynomials))
    }
    return refine(_Unclipper(function, windows).run()) if windows else function


def _window(count: Value, dependence: Dependence, polynomials: Polynomials) -> _Window | None:
    span = range_span(count).made_by("sub")
    end, start = span.args if span else (count, const(i64, 0))
    starts = op.args if (op := start.made_by("max")) else [start]
    ends = op.args if (op := end.made_by("min")) else [end]
    if count.type is not i64 or len(starts) + len(ends) == 2:
        return None
    pairs = itertools.product(itertools.permutations(starts), itertools.permutations(ends))
    # With `range(max(i - r, 0), min(i + r, n))`, 0 to `n` would do too, but is far longer.
    for own_starts, own_ends in sorted(pairs, key=lambda pair: not dependence.of(pair[0][0])):
        length = difference(polynomials.of(own_ends[0]), polynomials.of(own_starts[0]))
        if not any(dependence.of(*monomial) for monomial in length):
            return _Window(start, [*own_starts], [*own_ends], length)
    return None


class _Unclipper(Rewriter):
    def __init__(self, function: Function, windows: dict[Op, _Window]) -> None:
        super().__init__(function)
        self.windows = windows
        self.counters: dict[frozenset[Value], Value] = {}  # by the two values that make each

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "add" and (counter := self.counters.get(frozenset(op.args))):
            return [counter]
        if (window := self.windows.get(op)) is None:
            return self.copy(op)
        b, (body,) = self.b, op.regions
        (first, *starts), (_, *ends) = ([*map(self.get, x)] for x in (window.starts, window.ends))
        for value in map(self.get, window.starts + window.ends):
            assume(b, b.op("and", b.op("lt", -_NO_WRAP, value), b.op("lt", value, _NO_WRAP)))
        length = spell(b, {tuple(map(self.get, m)): n for m, n in window.length.items()}, i64)
        # A radius of 10**12 is a way to ask for the whole row, and must not take so many trips.
        row = b.op("sub", self.get(window.ends[-1]), self.get(window.starts[-1]))
        assume(
            b, b.op("or", b.op("le", length, _FEW_TRIPS), b.op("le", length, b.op("mul", row, 2)))
        )

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            counter = b.op("add", first, number)
            self.counters[frozenset([window.start, body.params[0]])] = counter
            tests = [b.op("le", x, counter) for x in starts] + [
                b.op("lt", counter, x) for x in ends
            ]
            written = b.op("sub", counter, self.get(window.start))
            results = b.if_(
                b.all(tests), lambda: self.region(body, [written, *carried])[1:], lambda: carried
            )
            return [TRUE, *results]

        return b.loop(length, self.args(op)[1:], trip)
