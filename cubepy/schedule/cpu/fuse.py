"""Runs several trips of an outer loop at once, and fuses their inner loops.

    for k in range(n):                      for k in range(0, n, 2):
        for j in range(m):          ->          for j in range(m):
            c[j] += a[k] * b[k, j]                  c[j] = c[j] + a[k] * b[k, j] + a[k + 1] * ...

The trips then share loads and stores, and their sums do not wait for one another. The outer body is
cut into phases at the fused loops. Each phase runs for all the trips, in order, before the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.analysis.dependence import AXES, Dependence, ends_early
from cubepy.analysis.uses import depending_on, operands_within
from cubepy.ir.nodes import TRUE, UNBOUNDED, Buffer, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.unrolling import can_unroll

_Values = dict[Value, Value]  # the new values of one trip of the outer loop


def fusable(function: Function, dependence: Dependence) -> dict[Op, list[Op]]:
    """By outer loop, the inner loops that its trips can share."""
    found = {}
    for outer in (op for op in function.walk() if op.name == "loop" and not can_unroll(op)):
        (body,) = outer.regions
        if outer.args[0] is UNBOUNDED or ends_early(outer) or dependence.of_op(outer) & AXES:
            continue
        if all(x.regions or is_pure(x) or x.name in ("load", "store") for x in body.walk()):
            inner = [op for op in body.ops if op.name == "loop" and _can_fuse(outer, op)]
            choices = [inner, *([loop] for loop in inner)] if inner else []
            if loops := next((x for x in choices if _keeps_order(outer, x)), None):
                found[outer] = loops
    return found


def _can_fuse(outer: Op, inner: Op) -> bool:
    """Whether each item that the inner loop writes belongs to just one of its own trips."""
    (body,), around = inner.regions, outer.regions[0]
    if not can_unroll(inner) or ends_early(inner) or inner.args[0].id > around.opened:
        return False
    ops = list(around.walk())
    mutable = [x for op in ops if op.name == "load" and not op.is_steady_load for x in op.results]
    moving = depending_on(ops, [*around.params, *body.params[1:], *mutable])
    by_trip = depending_on(body.walk(), body.params[:1])
    for store in (op for op in body.walk() if op.name == "store"):
        index, mask = store.args[:2]
        terms = [term for term in Affine(32).of(index).terms if term[0] in by_trip]
        if terms != [(body.params[0], 1)] or index in moving or mask in moving:
            return False
        for op in _touching(store.buffer, list(body.walk())):
            same = (op.buffer, *op.args[:2]) == (store.buffer, index, mask)
            if not (same and op in body.ops and [x.type for x in op.moved] == [store.args[2].type]):
                return False
    return True


def _touching(buffer: Buffer, ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if "buffer" in op.attrs and op.buffer.may_overlap(buffer)]


def _phases(outer: Op, fused: Sequence[Op]) -> list[list[Op]]:
    runs = itertools.groupby(outer.regions[0].ops, lambda op: op if op in fused else None)
    return [list(ops) for _, ops in runs]


def _keeps_order(outer: Op, fused: Sequence[Op]) -> bool:
    """Whether no phase needs what a later one gives in an earlier trip."""
    (body,), phases = outer.regions, _phases(outer, fused)
    inside = [[x for op in phase for x in op.walk()] for phase in phases]
    for buffer in {op.buffer for op in body.walk() if op.name == "store"}:
        if sum(bool(_touching(buffer, ops)) for ops in inside) > 1:
            return False
    made = {x: n for n, phase in enumerate(phases) for op in phase for x in op.results}
    for param, later in zip(body.params[1:], body.yields[1:], strict=True):
        if later not in made:
            return False
        for n, phase in enumerate(phases[: made[later] + 1]):
            is_early = n < made[later] or phase[0] in fused
            if is_early and any(param in operands_within(op) for op in phase):
                return False
    return True


def fuse_trips(function: Function, factor: int) -> Function:
    found = fusable(function, Dependence(function)) if factor > 1 else {}
    return remove_dead_code(_Fuser(function, found, factor).run()) if found else function


class _Fuser(Rewriter):
    def __init__(self, function: Function, found: dict[Op, list[Op]], factor: int) -> None:
        super().__init__(function)
        self.found, self.factor = found, factor

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.found:
            return self.copy(op)
        b, (count, *initial), (body,), factor = self.b, self.args(op), op.regions, self.factor
        count = b.op("max", count, 0)

        def block(number: Value, carried: list[Value]) -> list[Value]:
            first = b.op("mul", number, factor)
            trips = [{body.params[0]: b.op("add", first, n)} for n in range(factor)]
            trips[0].update(zip(body.params[1:], carried, strict=True))
            for phase in _phases(op, self.found[op]):
                if phase[0] in self.found[op]:
                    self._fuse(phase[0], trips)
                for trip, following in zip(trips, [*trips[1:], {}], strict=True):
                    if phase[0] not in self.found[op]:
                        self.values.update(trip)
                        self.ops(phase)
                        trip.update({x: self.values[x] for part in phase for x in part.results})
                    pairs = zip(body.params[1:], body.yields[1:], strict=True)
                    following.update({param: trip[x] for param, x in pairs if x in trip})
            return [TRUE, *(trips[-1][value] for value in body.yields[1:])]

        carried = b.loop(b.op("floordiv", count, factor), initial, block)
        if Affine().multiple(count) % factor == 0:
            return carried
        done = b.op("and", count, -factor)
        return b.loop(
            b.op("mod", count, factor),
            carried,
            lambda trip, values: self.region(body, [b.op("add", done, trip), *values]),
        )

    def _fuse(self, loop: Op, trips: list[_Values]) -> None:
        """An item that the loop writes is loaded for the first trip, and stored for the last."""
        (body,), size = loop.regions, len(loop.results)
        initial = []
        for trip in trips:
            self.values.update(trip)
            initial += self.args(loop)[1:]

        def together(number: Value, carried: list[Value]) -> list[Value]:
            held: dict[Buffer, Value] = {}
            later: list[Value] = []
            for n, trip in enumerate(trips):
                self.values.update(trip)
                own = carried[n * size : (n + 1) * size]
                self.values.update(zip(body.params, [number, *own], strict=True))
                for op in body.ops:
                    if op.name == "store":
                        held[op.buffer] = self.get(op.args[2])
                    if op.name == "load" and op.buffer in held:
                        self.values[op.result] = held[op.buffer]
                    elif op.name != "store" or trip is trips[-1]:
                        self.ops([op])
                later += map(self.get, body.yields[1:])
            return [TRUE, *later]

        results = self.b.loop(self.get(loop.args[0]), initial, together, **loop.attrs)
        for n, trip in enumerate(trips):
            trip.update(zip(loop.results, results[n * size : (n + 1) * size], strict=True))
