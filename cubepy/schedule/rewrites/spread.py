"""Spreads a loop's trips over a unit's threads, its lanes, where their order cannot matter.

    for j in range(n):                  for j in range(lane, n, lanes):
        acc += x[row, j]        ->          acc += x[row, j]
    out[row] = acc                      acc = the lanes' values of acc, joined
                                        if lane == 0: out[row] = acc

Loops that continue one another's sums share the lanes out among them, and join once. Outside such
loops every lane computes the same, and the first alone touches memory that the kernel writes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence

from cubepy.analysis.bounds import SymbolicBounds
from cubepy.analysis.dependence import Dependence, ends_early
from cubepy.analysis.polynomials import Polynomials, coefficient_of, spell
from cubepy.analysis.reductions import accumulators, identity
from cubepy.analysis.uses import depending_on, operands_within
from cubepy.ir.builder import Builder
from cubepy.ir.facts import SMALL_GRID
from cubepy.ir.nodes import TRUE, UNBOUNDED, Function, Op, Value, const, deciders
from cubepy.ir.notes import Declined
from cubepy.ir.ops import synchronises_cube
from cubepy.ir.schedules import Schedule, SpreadLoop
from cubepy.ir.types import i64
from cubepy.schedule.nests.atomics import deferrable
from cubepy.schedule.nests.domain import position
from cubepy.schedule.nests.units import loads_first
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.predication import Predicated

Chain = Sequence[Op]  # loops that continue one another, from the outermost


def check_order_is_free(function: Function, loop: Op) -> None:
    """Raises `Declined` if what one trip carries to the next needs them in order."""
    if loop.args[0] is UNBOUNDED or ends_early(loop):
        raise Declined("the loop can end early", loop)
    accumulators(loop, function.reassociate)


def check_lanes_keep_apart(function: Function, chains: Sequence[Chain]) -> None:
    """Lanes run in no order, so each item that is written must stay with one of them."""
    owner = {op: chain for chain in chains for op in chain[0].regions[0].walk()}
    unseen, polynomials = set(deferrable(function)), Polynomials(64)
    accesses = [op for op in function.walk() if _is_mutable(op) and op not in unseen]
    loops = [op for op in function.walk() if op.name == "loop"]

    def place(op: Op) -> Hashable:
        """Equal for accesses that give each lane the same items; None outside the chains."""
        if (chain := owner.get(op)) is None:
            return None
        trips = {loop.regions[0].params[0]: n for n, loop in enumerate(chain)}
        index = polynomials.of(op.args[0]).items()
        terms = frozenset((frozenset(trips.get(x, x) for x in m), len(m), c) for m, c in index)
        return op.buffer, op.moved[0].type, terms, *(loop.args[0] for loop in chain)

    for write in (op for op in accesses if op.name != "load"):
        if chain := owner.get(write):
            around = [loop for loop in loops if write in loop.walk()]
            apart = around == list(chain) and _trips_differ(Builder(), function, write, chain)
            if write.name == "atomic" or write.buffer.space != "global" or not apart:
                raise Declined("several trips may write the same item", write)
        for other in accesses:
            if other.buffer.may_overlap(write.buffer) and place(other) != place(write):
                raise Declined("this may touch an item that another thread would write", other)
    private = _private(function, set(owner) | {chain[0] for chain in chains}, [])
    for op in function.walk():
        if any(chain[0] in op.walk() for chain in chains):
            needed = deciders(op) + operands_within(op)[len(op.args) :] * (op.name == "loop")
            if not private.isdisjoint(needed):
                raise Declined("this needs an item that the kernel may also write", op)


def _is_mutable(op: Op) -> bool:
    return "buffer" in op.attrs and not op.buffer.invariant and op.buffer.space != "shared"


def _private(function: Function, spread: set[Op], seeds: list[Value]) -> set[Value]:
    """The values that only the first lane has."""
    outside = [op for op in function.walk() if op not in spread]
    seeds += [value for op in outside if _is_mutable(op) for value in op.results]
    return depending_on(outside, seeds)


def _trips_differ(b: Builder, function: Function, store: Op, chain: Chain) -> Value | None:
    """A test that each trip of the chain stores to another item, if there is such a test."""
    bounds, dependence = SymbolicBounds.of_all_units(b, function), Dependence(function)
    index, trips = Polynomials(64).of(store.args[0]), [x.regions[0].params[0] for x in chain]
    moving = sum(dependence.trip[loop] for loop in chain)
    if any(x not in trips and dependence.of(x) & moving for monomial in index for x in monomial):
        return None
    steps = []
    for trip in trips:
        factors = coefficient_of(index, trip)
        known = {m: tuple(filter(None, map(bounds.fixed, m))) for m in factors}
        if not factors or any(len(m) != len(values) for m, values in known.items()):
            return None
        steps.append(b.op("abs", spell(b, {known[m]: c for m, c in factors.items()}, i64)))
    if len(chain) == 1:
        return b.op("ne", steps[0], 0)
    counts = [b.cast(count, i64) for loop in chain if (count := bounds.fixed(loop.args[0]))]
    if len(counts) < len(chain) or len(chain) > 3:
        return None
    # In some order of the loops, each one's step is past all that the ones before it reach.
    some_order: Value = b.op("not", TRUE)
    for order in itertools.permutations(zip(steps, counts, strict=True)):
        reach: Value = const(i64, 0)
        tests = []
        for step, count in order:
            tests.append(b.op("or", b.op("lt", reach, step), b.op("le", count, 1)))
            reach = b.op("add", reach, b.op("mul", step, b.op("sub", count, 1)))
        some_order = b.op("or", some_order, b.all(tests))
    small = [b.op("and", b.op("le", 0, x), b.op("le", x, SMALL_GRID)) for x in steps + counts]
    return b.all([some_order, *small])


def can_be_shared_by_cubes(function: Function, chain: Chain) -> bool:
    """Only one cube of a group goes on after the loop, so the loop must do nearly all the work."""
    ops, loop = function.body.ops, chain[0]
    if loop not in ops or not loop.results:
        return False
    before = [op for top in ops[: ops.index(loop) + 1] for op in top.walk()]
    after = [op for top in ops[ops.index(loop) + 1 :] for op in top.walk()]
    writes = any(op.name in ("store", "atomic") for op in before)
    return not writes and not any(op.name == "loop" for op in after)


def stores_differ(b: Builder, function: Function, schedule: Schedule) -> Value:
    """Emits the test that no two trips of a spread loop store to the same item."""
    numbers, tests = {spread.loop for spread in schedule.spread}, []
    loops = [op for op in function.walk() if op.attrs.get("number") in numbers]
    for store in (op for op in function.walk() if op.name == "store"):
        if chain := [loop for loop in loops if store in loop.walk()]:
            tests.append(_trips_differ(b, function, store, chain) or b.op("not", TRUE))
    return b.all(tests)


def lane_of_thread(b: Builder, schedule: Schedule, thread: Value) -> Value:
    if schedule.lanes_first:
        return b.op("mod", thread, schedule.lanes)
    return b.op("floordiv", thread, schedule.threads // schedule.lanes)


def spread_loops(function: Function, schedule: Schedule) -> Function:
    """Spreads the loops that the schedule names. If it names none, the other lanes only stage."""
    return remove_dead_code(_Spreader(function, schedule).run())


class _Spreader(Predicated):
    def __init__(self, function: Function, schedule: Schedule) -> None:
        super().__init__(function)
        plans = {spread.loop: spread for spread in schedule.spread}
        ops = list(function.walk())
        self.plans = {
            op: plans[op.attrs["number"]] for op in ops if op.attrs.get("number") in plans
        }
        self.inside = {op for loop in self.plans for op in loop.regions[0].walk()}
        self.alone = {
            op for op in ops if op.attrs.get("units") or (not plans and "tile" in op.attrs)
        }
        seeds = [value for op in self.alone for value in op.results]
        self.private = _private(function, self.inside | set(self.plans), seeds)
        self.lane = lane_of_thread(self.b, schedule, position(self.b, 0, "unit"))
        self.parts = schedule.parts
        self.first = self.b.op("eq", self.lane, 0)

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op in self.plans:
            return self._inner(op) if op in self.inside else self._root(op)
        if op.attrs.get("over") == "cube" and op.args[0] in self.private:
            value = self.get(op.args[0])
            return b.copy(
                op, [b.op("select", self.first, value, identity(op.attrs["kind"], value.type))]
            )
        if op in self.inside or self.mask is not TRUE or not self._is_first_lanes(op):
            return super().visit(op)
        if op.regions:
            return b.if_(self.first, lambda: self.copy(op), lambda: self._untouched(op))
        return self.masked(self.first, lambda: Predicated.visit(self, op))

    def _untouched(self, op: Op) -> list[Value]:
        return self.args(op)[1:] if op.name == "loop" else [const(x.type, 0) for x in op.results]

    def _is_first_lanes(self, op: Op) -> bool:
        if op.regions:
            shared = synchronises_cube(op) or any(x in self.plans for x in op.walk())
            return not shared and (op in self.alone or not self.private.isdisjoint(deciders(op)))
        if op.name == "check":
            return op.args[0] in self.private
        own = op.name in ("store", "atomic") and not op.attrs.get("cooperative")
        return own or (op.name == "load" and (_is_mutable(op) or op.result in self.private))

    def _root(self, loop: Op) -> Sequence[Value]:
        """Spreads an outermost loop, and joins the lanes. Only the first has the initial values."""
        b, kinds = self.b, accumulators(loop, reassociate=True)
        count, *initial = self.args(loop)
        count, first = b.op("max", b.cast(count, i64), 0), self.first
        start: Value = const(i64, 0)
        if self.parts > 1:  # each cube takes as many whole blocks
            part, block = position(b, 0, "part"), self.plans[loop].trips.covers
            share = b.op("mul", b.ceil_div(count, block * self.parts), block)
            start, first = b.op("mul", part, share), b.op("and", first, b.op("eq", part, 0))
            count = b.op("min", b.op("max", b.op("sub", count, start), 0), share)
        starts = [
            b.op("select", first, value, identity(kind, value.type))
            for kind, value in zip(kinds, initial, strict=True)
        ]
        partial = self._share(loop, start, count, starts)
        types = [value.type for value in partial]
        return b.emit("plane_reduce", partial, types, over="lanes", kinds=kinds) if partial else []

    def _inner(self, loop: Op) -> Sequence[Value]:
        count, *initial = self.args(loop)
        count = self.b.op("max", self.b.cast(count, i64), 0)
        return self._share(loop, const(i64, 0), count, initial)

    def _share(self, loop: Op, start: Value, count: Value, carried: list[Value]) -> list[Value]:
        """This lane's share of so many trips: whole blocks that need no masks, then the rest."""
        b, plan, trips = self.b, self.plans[loop], self.plans[loop].trips
        inner = math.prod(
            self.plans[x].trips.threads for x in loop.regions[0].walk() if x in self.plans
        )
        lane = b.op("mod", b.op("floordiv", self.lane, inner), trips.threads)
        own, end = b.op("add", start, b.op("mul", lane, trips.width)), b.op("add", start, count)
        if plan.whole:
            return self._block(loop, plan, own, end, carried)

        def whole(number: Value, values: list[Value]) -> list[Value]:
            first = b.op("add", b.op("mul", number, trips.covers), own)
            return [TRUE, *self._block(loop, plan, first, None, values)]

        last = plan._replace(trips=trips._replace(repeats=min(trips.repeats, 2)))
        done, rest = b.op("and", count, -trips.covers), b.op("mod", count, trips.covers)

        def partial(number: Value, values: list[Value]) -> list[Value]:
            first = b.op("add", b.op("add", done, b.op("mul", number, last.trips.covers)), own)
            return [TRUE, *self._block(loop, last, first, end, values)]

        carried = b.loop(b.op("floordiv", count, trips.covers), carried, whole)
        return b.loop(b.ceil_div(rest, last.trips.covers), carried, partial)

    def _block(
        self, loop: Op, plan: SpreadLoop, first: Value, count: Value | None, carried: list[Value]
    ) -> list[Value]:
        """With a `count`, the trips from there on are masked. All loads start before the work."""
        b, (body,), outer = self.b, loop.regions, self.mask
        early, late = loads_first(body)
        trips = []
        for offset in plan.trips.offsets:
            trip = b.op("add", first, offset)
            exists = b.op("lt", trip, count) if count else TRUE
            self.values[body.params[0]] = b.cast(trip, body.params[0].type)
            self.mask = b.op("and", outer, exists)
            self.ops(early)
            known = [body.params[0], *(value for op in early for value in op.results)]
            trips.append((exists, self.mask, {value: self.values[value] for value in known}))
        for exists, self.mask, values in trips:
            self.values.update(values)
            self.values.update(zip(body.params[1:], carried, strict=True))
            self.ops(late)
            pairs = zip(body.yields[1:], carried, strict=True)
            carried = [b.op("select", exists, self.get(new), old) for new, old in pairs]
        self.mask = outer
        return carried
