"""Unrolls loops, fully or by a factor. The trips keep their order.

for j in range(n):              for first in range(0, n - 3, 4):
    acc += x[j]         ->          a, b, c, d = x[first], x[first + 1], ...
                                    acc = acc + a + b + c + d
                                the last n % 4 trips, as written
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import ends_early, known_ahead
from cubepy.analysis.uses import backward_slice
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.predication import Predicated

_MOST_AHEAD = 16  # loads in a trip; more would hold too many registers


def unroll_fully(function: Function, loops: Container[Op]) -> Function:
    """The loops must have constant counts, and not end early."""
    return remove_dead_code(_Unroller(function, loops).run())


class _Unroller(Rewriter):
    def __init__(self, function: Function, loops: Container[Op]) -> None:
        super().__init__(function)
        self.loops = loops

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.loops:
            return self.copy(op)
        carried = self.args(op)[1:]
        for trip in range(integer(op.args[0]) or 0):
            carried = self.region(op.regions[0], [const(op.args[0].type, trip), *carried])[1:]
        return carried


def can_unroll(loop: Op) -> bool:
    """Whether it is counted, and innermost."""
    innermost = not any(op.name == "loop" for op in loop.regions[0].walk())
    return innermost and loop.args[0] is not UNBOUNDED


def strip_mine(function: Function, factors: Mapping[Op, int]) -> Function:
    """Unrolls counted loops by powers of two, or whole. A block's loads start before its work."""
    return _StripMiner(function, factors).run() if factors else function


class _StripMiner(Predicated):
    def __init__(self, function: Function, factors: Mapping[Op, int]) -> None:
        super().__init__(function)
        self.factors = factors

    def visit(self, op: Op) -> Sequence[Value]:
        if (factor := self.factors.get(op)) is None:
            return super().visit(op)
        b, (count, *initial), (body,) = self.b, self.args(op), op.regions
        ahead = known_ahead(op)
        loads = [x.result for x in ahead if x.name == "load"]
        early = backward_slice(ahead, loads if len(loads) <= _MOST_AHEAD else [])
        late = [x for x in body.ops if x not in set(early)]
        count = b.op("max", count, 0)

        def block(number: Value, carried: list[Value]) -> list[Value]:
            trips = []
            for n in range(factor):
                trip = {body.params[0]: b.op("add", b.op("mul", number, factor), n)}
                self.values.update(trip)
                self.ops(early)
                trips.append(trip | {x.result: self.values[x.result] for x in early})
            going, *carried = self._in_turn(op, late, trips, carried[1:])
            return [going, going, *carried]

        going, *carried = b.loop(b.op("floordiv", count, factor), [TRUE, *initial], block)
        if (integer(count) or Affine().multiple(count)) % factor == 0:
            return carried
        done, rest = b.op("and", count, -factor), b.op("mod", count, factor)
        return b.loop(
            b.op("select", going if ends_early(op) else TRUE, rest, 0),
            carried,
            lambda trip, values: self.region(body, [b.op("add", done, trip), *values]),
        )

    def _in_turn(
        self, loop: Op, ops: list[Op], trips: list[dict[Value, Value]], carried: list[Value]
    ) -> list[Value]:
        """Gives whether to go on, then the carried values. Trips after an early end are masked."""
        b, (body,) = self.b, loop.regions
        for trip in trips:
            self.values.update(trip)
            self.values.update(zip(body.params[1:], carried, strict=True))
            self.ops(ops)
            go_on, *later = map(self.get, body.yields)
            carried = [
                b.op("select", self.mask, *pair) for pair in zip(later, carried, strict=True)
            ]
            self.mask = b.op("and", self.mask, go_on)
        going, self.mask = self.mask, TRUE
        return [going, *carried]
