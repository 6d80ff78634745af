"""Recognises the carried values of a loop that only gather terms, as `acc = op(acc, term)`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from cubepy.analysis.uses import depending_on
from cubepy.ir.nodes import Const, Op, Value, const, deciders, merged_values
from cubepy.ir.notes import Declined
from cubepy.ir.types import BOOL, DType

_ASSOCIATIVE = ("add", "mul", "min", "max", "fmin", "fmax", "and", "or", "xor")
_ROUNDING = ("add", "mul")


def identity(kind: str, dtype: DType) -> Const:
    least, most = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    table = {"add": -0.0, "mul": 1, "min": most, "max": least, "fmin": math.nan, "fmax": math.nan}
    return const(dtype, (table | {"and": -1, "or": 0, "xor": 0})[kind])


def accumulators(loop: Op, reassociate: bool) -> list[str]:
    """The operation that joins partial results, for each carried value. Else raises `Declined`."""
    return [_Chain(loop, n, reassociate).kind() for n in range(1, len(loop.args))]


class _Chain:
    """Every value that the accumulator reaches must lie on its one way to the next trip."""

    def __init__(self, loop: Op, slot: int, reassociate: bool) -> None:
        self.loop, self.slot, self.reassociate = loop, slot, reassociate
        (self.body,) = loop.regions
        self.reached = depending_on(self.body.walk(), [self.body.params[slot]])
        self.merged = {v: x for op in self.body.walk() for v, x in merged_values(op)}
        self.kinds: set[str] = set()

    def kind(self) -> str:
        chain = {self.body.params[self.slot]}
        pending = [self.body.yields[self.slot]]
        while pending:
            if (value := pending.pop()) not in chain:
                chain.add(value)
                pending += self._sources(value)
            chain.update(self._comparison(value))
        for op in self.body.walk():
            if not self.reached.isdisjoint(self._seen_by(op, chain)):
                raise Declined("this reads a running result, so the order of the trips matters", op)
        others = [value for n, value in enumerate(self.body.yields) if n != self.slot]
        if len(self.kinds) != 1 or not self.reached.isdisjoint(others):
            raise self._no_reduction(self.body.yields[self.slot])
        return self.kinds.pop()

    def _seen_by(self, op: Op, chain: set[Value]) -> Iterator[Value]:
        if not op.regions:
            if not chain.issuperset(op.results) or not op.results:
                yield from op.args
            return
        yield from deciders(op)
        yield from (value for value, _ in merged_values(op) if value not in chain and value.op)

    def _no_reduction(self, value: Value) -> Declined:
        reason = "what this hands to the next trip is not a sum, product, minimum or maximum"
        return Declined(reason, value.op or self.loop)

    def _sources(self, value: Value) -> list[Value]:
        """The earlier states of the accumulator that a state is made from."""
        if value not in self.reached:
            raise self._no_reduction(value)
        if value in self.merged:
            sources = list(self.merged[value])
            if (op := value.op) and op.name == "loop":
                sources.append(op.regions[0].params[1 + op.results.index(value)])
            return sources
        op = value.op
        assert op is not None
        places = [n for n, arg in enumerate(op.args) if arg in self.reached]
        if op.name == "select" and places == [1, 2]:
            return op.args[1:]
        if op.name == "select" and (kind := self._extreme(op)):
            places = places[1:]
        elif (op.name, places) in (("sub", [0]), ("fma", [2])):
            kind = "add"
        elif op.name in _ASSOCIATIVE and len(places) == 1:
            kind = op.name
        else:
            raise self._no_reduction(value)
        # Which of two zeros a comparison keeps depends on their order.
        if value.type.is_float and (kind in _ROUNDING or op.name == "select"):
            if not self.reassociate:
                raise Declined("floats keep their order here unless reassociate=True", op)
        self.kinds.add(kind)
        return [op.args[places[0]]]

    def _extreme(self, select: Op) -> str | None:
        """`min` or `max`, if it is `term if acc < term else acc` or the like."""
        test, term, state = select.args
        op = test.op
        if op is None or op.name not in ("lt", "le") or term in self.reached:
            return None
        if op.args == [state, term]:
            return "max"
        return "min" if op.args == [term, state] else None

    def _comparison(self, value: Value) -> list[Value]:
        """The test inside such a minimum or maximum. Any other use of it is off the chain."""
        op = value.made_by("select")
        return op.args[:1] if op and value.type is not BOOL and self._extreme(op) else []
