"""The adjoint of a loop. It builds that of one trip, and then picks the cheapest way to repeat it.

| the trip's adjoint                             | the loop's adjoint                     |
| ---------------------------------------------- | -------------------------------------- |
| leaves the carried cotangents alone, as in sums | runs forwards, and saves nothing       |
| needs only counters of the forward state       | runs backwards, and saves nothing      |
| needs other state, as in `p *= x[i]`           | runs backwards, from `checkpoints`     |
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import ends_early
from cubepy.analysis.uses import backward_slice, count_uses
from cubepy.autodiff.checkpoints import Reversal, Values
from cubepy.autodiff.liveness import free_values, needed
from cubepy.autodiff.rules import total, working_type
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Region, Undefined, Value, const, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import i32

if TYPE_CHECKING:
    from cubepy.autodiff.reverse import Cotangents, Reverse


class LoopAdjoint:
    def __init__(self, reverse: Reverse, loop: Op) -> None:
        self.reverse, self.b, self.replay, self.loop = reverse, reverse.b, reverse.replay, loop
        (self.body,) = loop.regions
        self.count, *self.initial = self.replay.args(loop)
        self.params, self.yields = self.body.params[1:], self.body.yields[1:]
        self.counters = self._counters()
        merged = zip(self.params, loop.results, strict=True)
        self.active = [n for n, pair in enumerate(merged) if not reverse.active.isdisjoint(pair)]
        self.free = [x for x in free_values(loop) if x in reverse.active]

    def emit(self, cotangents: Cotangents) -> None:
        b, reverse = self.b, self.reverse
        later = [cotangents.get(self.loop.results[n]) or _zero(self.params[n]) for n in self.active]
        extremes = self._extremes(later)
        trip = self._one_trip(later)
        given = trip.params[1 + len(self.params) :]
        changing = [n for n, x in enumerate(given) if trip.yields[n] is not x]
        wanted = [trip.yields[n] for n in changing] + trip.yields[len(given) :]
        used = needed(trip, wanted, with_writes=True)
        kept = self._closure(
            [n for n, x in enumerate(trip.params[1:][: len(self.params)]) if x in used]
        )

        def retreat(number: Value, state: Values, carried: Values) -> Values:
            now = dict(zip(changing, carried, strict=False))
            own = [now.get(n, value) for n, value in enumerate(later)]
            params = [number, *self._whole(kept, state, number), *own]
            found = _inlined(reverse, trip, params)
            sums = zip(carried[len(changing) :], found[len(given) :], strict=True)
            return [found[n] for n in changing] + [total(b, *pair) for pair in sums]

        def advance(number: Value, state: Values) -> Values:
            found = self.replay.region(self.body, [number, *self._whole(kept, state, number)])
            return [found[1 + n] for n in kept]

        start = [later[n] for n in changing] + list(map(_zero, self.free))
        state, trips = [self.initial[n] for n in kept], self._trips()
        if not changing and not reverse.is_ordered(trip):

            def in_order(number: Value, carried: Values) -> Values:
                now, sums = carried[: len(state)], carried[len(state) :]
                return [TRUE, *advance(number, now), *retreat(number, now, sums)]

            found = b.loop(trips, state + start, in_order)[len(state) :]
        else:
            longest = trips
            if any(op.name.startswith("plane_") for op in trip.walk()) and trips.id:
                (most,) = b.emit("plane_reduce", [b.cast(trips, i32)], [i32], kind="max")
                longest = b.cast(most, trips.type)
            bound = self.loop.attrs.get("most") or integer(self.count)
            found = Reversal(b, trips, longest, advance, retreat).run(state, start, bound)
        earlier = dict(enumerate(later)) | dict(zip(changing, found, strict=False))
        for place, n in enumerate(self.active):
            share = extremes[n](self.initial[n]) if n in extremes else earlier[place]
            reverse.add(cotangents, self.loop.args[1 + n], share)
        for value, share in zip(self.free, found[len(changing) :], strict=True):
            reverse.add(cotangents, value, share)

    def _one_trip(self, later: Values) -> Region:
        """(trip, *state, *cotangents) -> (*earlier cotangents, *those of the free values)"""
        types = [x.type for x in (*self.body.params, *later)]
        with self.b.inside(Region(types)) as region:
            number, given = region.params[0], region.params[len(self.body.params) :]
            state = region.params[1 : len(self.body.params)]
            state = self._whole(range(len(state)), state, number)
            seeds = [(self.yields[n], x) for n, x in zip(self.active, given, strict=True)]
            found = self.reverse.region(self.body, [number, *state], seeds)
            wanted = [*(self.params[n] for n in self.active), *self.free]
            region.yields = [found.get(x) or _zero(x) for x in wanted]
        return region

    def _whole(self, kept: Sequence[int], state: Values, number: Value) -> Values:
        """All the carried values at a trip. Only those `kept`, and the counters, are real."""
        b, found = self.b, dict(zip(kept, state, strict=True))
        for n, step in self.counters.items():
            found[n] = b.op("add", self.initial[n], b.op("mul", b.cast(number, step.type), step))
        return [found.get(n) or undefined(x.type) for n, x in enumerate(self.params)]

    def _counters(self) -> dict[int, Value]:
        """The step of each carried integer that grows by the same amount on every trip."""
        b, inside, found = self.b, defined_in([self.loop]), {}
        for n, (param, later) in enumerate(zip(self.params, self.yields, strict=True)):
            if not param.type.is_integer:
                continue
            form = Affine(param.type.bits).of(_if_it_goes_on(later))
            others = sorted(
                ((x, k) for x, k in form.terms if x is not param), key=lambda t: t[0].id
            )
            if form.coefficient(param) == 1 and not any(x in inside for x, _ in others):
                step: Value = const(param.type, form.constant)
                for x, factor in others:
                    term = b.op("mul", b.cast(self.replay.get(x), param.type), factor)
                    step = b.op("add", step, term)
                found[n] = step
        return found

    def _closure(self, wanted: list[int]) -> list[int]:
        """Those carried values, and all that it takes to advance them."""
        if not wanted:
            return []
        with self.b.inside(Region([x.type for x in self.body.params])) as step:
            state = self._whole(range(len(self.params)), step.params[1:], step.params[0])
            later = self.replay.region(self.body, [step.params[0], *state])[1:]
        while True:
            used = needed(step, [later[n] for n in wanted])
            found = [n for n, x in enumerate(step.params[1:]) if x in used or n in wanted]
            if found == wanted:
                return found
            wanted = found

    def _summed(self, start: Value, term: Callable[[], Value]) -> Value:
        """Runs the loop again, to add up something of each trip."""

        def trip(number: Value, carried: Values) -> Values:
            found = self.replay.region(self.body, [number, *carried[1:]])
            return [found[0], self.b.op("add", carried[0], term()), *found[1:]]

        return self.b.loop(self.count, [start, *self.initial], trip)[0]

    def _trips(self) -> Value:
        if not ends_early(self.loop):
            return self.count
        return self._summed(const(self.count.type, 0), lambda: const(self.count.type, 1))

    def _extremes(self, later: Values) -> dict[int, Callable[[Value], Value]]:
        """For each running `max` or `min`: the share of a term, which is that of a tie or else 0.

        So it needs no checkpoints. The term must give the same bits each time that it is computed.
        """
        uses, found = count_uses(Function("", self.body)), {}
        for place, n in enumerate(self.active):
            op, param = self.yields[n].op, self.params[n]
            if not op or op.name not in ("min", "max") or param not in op.args:
                continue
            term = op.args[op.args[0] is param]
            if uses[param] == uses[op.result] == 1 and self._is_reproducible(term):
                found[n] = self._share_of_ties(n, term, later[place])
                self.reverse.extremes[op] = param, term, found[n]
        return found

    def _share_of_ties(self, n: int, term: Value, cotangent: Value) -> Callable[[Value], Value]:
        b, best = self.b, self.replay.get(self.loop.results[n])

        def wins(x: Value) -> Value:
            return b.op("or", b.op("eq", x, best), b.op("ne", x, x))

        first = b.cast(wins(self.initial[n]), i32)
        ties = self._summed(first, lambda: b.cast(wins(self.replay.get(term)), i32))
        each = b.op("div", cotangent, b.cast(ties, cotangent.type))
        return lambda x: b.op("select", wins(x), each, const(each.type, 0))

    def _is_reproducible(self, term: Value) -> bool:
        """Not if it has a sum that may be reordered, or that may or may not become an `fma`."""
        logged = {op.result for op in self.body.ops if op.name == "logged"}
        for op in backward_slice(self.body.ops, [term], logged):
            for inner in op.walk():
                is_sum = inner.name in ("add", "sub") and inner.result.type.is_float
                if inner.name == "loop" or (is_sum and any(x.made_by("mul") for x in inner.args)):
                    return False
        floats = {x for x in self.params if x.type.is_float}
        return floats.isdisjoint(needed(self.body, [term]))


def _zero(value: Value) -> Value:
    return const(working_type(value.type), 0)


def _inlined(reverse: Reverse, region: Region, params: Values) -> Values:
    return Rewriter(Function("", region), reverse.b).region(region, params)


def _if_it_goes_on(value: Value) -> Value:
    """Looks through the branches that leave a loop, on which a carried value is undefined."""
    while op := value.made_by("if"):
        arms = [arm.yields[op.results.index(value)] for arm in op.regions]
        defined = [x for x in arms if not isinstance(x, Undefined)]
        if len(defined) != 1:
            break
        (value,) = defined
    return value
