"""Stages a loop's operands through shared memory, a tile of trips at a time.

    for k in range(n):                      for each tile of trips:
        acc += a[i, k] * b[k, j]    ->          the cube puts this tile of `a` and `b` in place
                                                and starts to load the next, into registers
                                                for k in the tile: acc += left[k, i] * right[k, j]

Any thread can produce any unit's value that needs nothing from earlier trips, so loads are
coalesced, and made once for the cube. Each unit still consumes its own in order, so no bit changes.
Results that a loop stores can leave through a panel in the same way. Where one trip loads a run of
consecutive items, as in `q @ k[j]`, the threads can share those out too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import AXES, LOOPED, MUTABLE, Dependence, ends_early
from cubepy.analysis.uses import backward_slice, operands_within
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import ITEMS, TRIPS, Panel, Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i64
from cubepy.mapping.groups import share_memory
from cubepy.schedule.nests.domain import position
from cubepy.schedule.rewrites.cuts import cut_loop, for_segments
from cubepy.schedule.rewrites.panels import Layout, Panels, Place, held_as, places
from cubepy.transforms.dead_code import remove_dead_code

_PRIVATE = MUTABLE | LOOPED  # another thread could not work such a value out


def stage_loops(
    function: Function, schedule: Schedule, target: Target, kind: type[StagedLoop]
) -> Function:
    """The loops that consume a tile get {tile}. Stores that any thread makes are {cooperative}."""
    return remove_dead_code(_LoopStager(function, schedule, target, kind).run())


class Stager(Rewriter):
    """The base of the passes that fill panels."""

    def __init__(self, function: Function, schedule: Schedule, target: Target) -> None:
        super().__init__(function)
        self.schedule, self.target, self.dependence = schedule, target, Dependence(function)
        self.thread = self.b.op("position", kind="unit", axis=0)
        self.nesting = 0  # staged loops around here, whose panels are in use
        self.shared = Panels(self.b, target)


class _LoopStager(Stager):
    def __init__(
        self, function: Function, schedule: Schedule, target: Target, kind: type[StagedLoop]
    ) -> None:
        super().__init__(function, schedule, target)
        self.kind = kind

    def visit(self, op: Op) -> Sequence[Value]:
        panels = [x for x in self.schedule.staging.panels if x.loop == op.attrs.get("number")]
        if not panels:
            return self.copy(op)
        self.nesting += 1
        results = self.kind(self, op, panels).run()
        self.nesting -= 1
        return results


class OtherUnits:
    """Gives the values from before a loop as any of the cube's units has them."""

    def __init__(self, stager: Stager) -> None:
        self.stager, self.b, self.axes = stager, stager.b, stager.schedule.axes
        self.here: Place = {n: position(self.b, n, "offset") for n in stager.schedule.order}
        self._published: dict[Value, Buffer] = {}

    def value(self, value: Value, place: Place, known: dict[Value, Value]) -> Value:
        """It is computed again where that can be. `known` keeps what is found for this place."""
        if value not in known:
            b, op, stager = self.b, value.op, self.stager
            depends = stager.dependence.of(value)
            # Inside another staged loop, what only that loop's producers need is not at hand.
            if not depends & (AXES | _PRIVATE) and (not op or value in stager.values):
                known[value] = stager.get(value)
            elif op and op.name == "position":
                axis = op.attrs["axis"]
                known[value] = b.op("add", position(b, axis, "corner"), place[axis])
            elif op and (is_pure(op) or op.is_steady_load):
                args = [self.value(arg, place, known) for arg in op.args]
                known.update(zip(op.results, b.copy(op, args), strict=True))
            else:
                index = self._index(place, depends)
                known[value] = stager.shared.take(self._publish(value), index, value.type)
        return known[value]

    def _index(self, place: Place, axes: int) -> Value:
        index: Value = const(i64, 0)
        for n in (n for n in self.here if axes >> n & 1):
            index = self.b.op("add", self.b.op("mul", index, self.axes[n].covers), place[n])
        return index

    def _publish(self, value: Value) -> Buffer:
        """Of the units that have the same value, the first in the cube stores it."""
        if value not in self._published:
            b, stager, axes = self.b, self.stager, self.stager.dependence.axes(value)
            units = math.prod(x.covers for n, x in enumerate(self.axes) if axes >> n & 1)
            name, number = f"own{stager.nesting}", len(self._published)
            memory = self._published[value] = stager.shared.memory(name, number, value.type, units)
            first = b.all([b.op("eq", x, 0) for n, x in self.here.items() if not axes >> n & 1])
            stager.shared.put(memory, self._index(self.here, axes), stager.get(value), first)
            share_memory(b)
        return self._published[value]


class Point(NamedTuple):
    """A place in a panel that this thread fills or empties in every tile."""

    panel: Panel
    place: Place
    exists: Value  # a panel may have fewer places than the cube has threads
    trips: Value  # that some unit makes there
    values: dict[Value, Value]  # from before the loop, as the unit there has them


class StagedLoop:
    def __init__(self, stager: Stager, loop: Op, panels: list[Panel]) -> None:
        self.stager, self.b, self.loop, self.shared = stager, stager.b, loop, stager.shared
        self.schedule, self.dependence = stager.schedule, stager.dependence
        staging = self.schedule.staging
        groups, stores = {x.axes for x in panels if not x.stores}, any(x.stores for x in panels)
        dependence = for_segments(stager.function) if staging.segments else self.dependence
        self.cut = cut_loop(stager.function, loop, dependence, staging, groups, stores)
        self.depth, self.own = staging.depth, defined_in([loop])
        self.buffers = 1 if self.cut.stores else staging.buffers
        self.tiles: dict[Value | Op, tuple[Buffer, Layout]] = {}  # by operand or store
        self.panels = [x for x in panels if x.stores and self.cut.stores]
        for panel in self.panels:
            for store in self.cut.stores:
                self._allot(store, store.args[2].type, panel)
        # The masks at the edges can empty one of the schedule's panels, or break up its runs.
        planned = {(x.axes, x.run): x for x in panels if not x.stores}
        for axes, run in self.cut.keys:
            narrow = Panel(panels[0].loop, axes, ITEMS if run > 1 else TRIPS, 1, run=run)
            self.panels.append(panel := planned.get((axes, run), narrow))
            for value in self.cut.operands.get((axes, run), ()):
                self._allot(value, value.type, panel)
        self.units = OtherUnits(stager)

    def _allot(self, owner: Value | Op, dtype: DType, panel: Panel) -> None:
        stager = self.stager
        layout = Layout.of(self.schedule, panel, held_as(dtype, stager.target).itemsize)
        name, items = f"panel{stager.nesting}", layout.items * self.buffers
        self.tiles[owner] = stager.shared.memory(name, len(self.tiles), dtype, items), layout

    def run(self) -> list[Value]:
        b, loop = self.b, self.loop
        count, *initial = self.stager.args(loop)
        self.count = b.op("max", b.cast(count, i64), 0)
        self.ragged = bool(self.dependence.of(loop.args[0]) & (AXES | _PRIVATE))
        self.longest = self._trips_of_cube()
        share_memory(b)  # an earlier loop may still be reading its panels
        points = [point for panel in self.panels for point in self._points(panel)]
        incoming = [point for point in points if not point.panel.stores]
        outgoing = [point for point in points if point.panel.stores]
        # A tile gets whether the unit is still in the loop, its values, and then the loaded items.
        own = 1 + len(initial)

        def tile(number: Value, carried: list[Value]) -> list[Value]:
            buffer = b.op("mod", number, self.buffers)
            self._fill(incoming, number, buffer, carried[own:])
            share_memory(b)
            fetched = self._fetch(incoming, b.op("add", number, 1))
            going, *results = self._consume(number, buffer, carried[:own])
            if self.buffers == 1:
                share_memory(b)
            for point in outgoing:
                self._drain(point, number)
            any_going = self._over_cube("or", going) if ends_early(loop) else TRUE
            return [any_going, going, *results, *fetched]

        first = [TRUE, *initial, *self._fetch(incoming, const(i64, 0))]
        return b.loop(b.ceil_div(self.longest, self.depth), first, tile)[1:own]

    def _trips_of_cube(self) -> Value:
        return self._over_cube("max", self.count) if self.ragged else self.count

    def _over_cube(self, kind: str, value: Value) -> Value:
        return self.b.emit("plane_reduce", [value], [value.type], kind=kind, over="cube")[0]

    def _counters(self, trip: Value) -> dict[Value, Value]:
        """What a producer starts from, at one of the cube's trips."""
        number = self.loop.regions[0].params[0]
        return {number: self.b.cast(trip, number.type)}

    def _own_part(self, first: Value) -> tuple[Value, Value, Value]:
        """Of a tile: the unit's first trip there, that trip's place, and how many it has there."""
        left = self.b.op("max", self.b.op("sub", self.count, first), 0)
        return first, const(i64, 0), self.b.op("min", left, self.depth)

    def _work(self, panel: Panel) -> list[Op]:
        """What a thread computes at each of its points."""
        if not panel.stores:
            return self.cut.producer((panel.axes, panel.run))
        return backward_slice(self.cut.ahead, [x for op in self.cut.stores for x in op.args[:2]])

    def _points(self, panel: Panel) -> list[Point]:
        b, count = self.b, self.loop.args[0]
        used = [x for op in self._work(panel) for x in op.args]
        used += [x for op in self.cut.stores for x in op.args[:2]] if panel.stores else []
        outer = [x for x in dict.fromkeys(used) if x not in self.own]
        has_own_count = panel.stores or self.dependence.axes(count) & panel.axes
        points = []
        for place, exists in places(b, self.schedule, self.stager.thread, panel):
            values: dict[Value, Value] = {}
            for value in outer:
                self.units.value(value, place, values)
            trips = self.units.value(count, place, values) if has_own_count else self.longest
            points.append(Point(panel, place, exists, b.cast(trips, i64), values))
        return points

    def _at(
        self, point: Point, tile: Value, loaded: dict[Value, Value] | None = None
    ) -> tuple[dict[Value, Value], Value]:
        """The producer's values at a point of a tile, and whether some unit makes that trip."""
        b = self.b
        trip = b.op("add", b.op("mul", tile, self.depth), point.place[TRIPS])
        wanted = b.op("and", point.exists, self._is_made(point, tile, trip))
        values = point.values | self._counters(trip) | (loaded or {})
        for op in self._work(point.panel):
            if op.result not in values:
                args = [values[arg] for arg in op.args]
                if op.name == "load":
                    args[1] = b.op("and", args[1], wanted)
                if point.panel.run > 1 and op.result in self.cut.runs:
                    args[0] = b.op("add", args[0], b.cast(point.place[ITEMS], args[0].type))
                values.update(zip(op.results, b.copy(op, args), strict=True))
        return values, wanted

    def _is_made(self, point: Point, tile: Value, trip: Value) -> Value:
        return self.b.op("lt", trip, point.trips)

    def _loads(self, point: Point) -> list[Value]:
        return [op.result for op in self._work(point.panel) if op.name == "load"]

    def _fetch(self, points: list[Point], tile: Value) -> list[Value]:
        """Only loads are kept: to compute from them now would be to wait for them."""
        found = [(self._at(point, tile)[0], self._loads(point)) for point in points]
        return [values[load] for values, loads in found for load in loads]

    def _fill(self, points: list[Point], tile: Value, buffer: Value, fetched: list[Value]) -> None:
        b, items, zero = self.b, iter(fetched), const(i64, 0)
        for point in points:
            loaded = {value: next(items) for value in self._loads(point)}
            values, wanted = self._at(point, tile, loaded)
            key = point.panel.axes, point.panel.run
            for op in self.cut.checks.get(key, ()):
                passes = b.op("or", values[op.args[0]], b.op("not", wanted))
                b.copy(op, [passes, zero, zero])
            for value in self.cut.operands.get(key, ()):
                memory, layout = self.tiles[value]
                index = layout.locate(b, point.place, buffer)
                self.shared.put(memory, index, values[value], point.exists, cooperative=True)

    def _drain(self, point: Point, tile: Value) -> None:
        b, (values, wanted) = self.b, self._at(point, tile)
        for op in self.cut.stores:
            memory, layout = self.tiles[op]
            index = layout.locate(b, point.place, const(i64, 0))
            item = self.shared.take(memory, index, op.args[2].type, wanted)
            args = [values[op.args[0]], b.op("and", values[op.args[1]], wanted), item]
            b.emit("store", args, buffer=op.buffer, cooperative=True)

    def _consume(self, tile: Value, buffer: Value, carried: list[Value]) -> list[Value]:
        """`carried` starts with whether the unit is still in the loop."""
        b, stager, (body,) = self.b, self.stager, self.loop.regions
        first, in_tile, left = self._own_part(b.op("mul", tile, self.depth))
        sources = {
            value: (operand, n)
            for operands in self.cut.operands.values()
            for operand in operands
            for n, value in enumerate(self.cut.runs.get(operand, [operand]))
        }

        def trip(number: Value, values: list[Value]) -> list[Value]:
            place = self.units.here | {TRIPS: b.op("add", in_tile, number)}
            whole = b.cast(b.op("add", first, number), body.params[0].type)
            stager.values.update(zip(body.params, [whole, *values[1:]], strict=True))
            waiting = dict(sources)

            def take(values: Sequence[Value]) -> None:
                for value in values:
                    if source := waiting.pop(value, None):
                        memory, layout = self.tiles[source[0]]
                        index = layout.locate(b, place | {ITEMS: const(i64, source[1])}, buffer)
                        stager.values[value] = self.shared.take(memory, index, value.type)

            # A run's items are read as they are needed, since there can be too many to hold.
            take([x for x in self.tiles if isinstance(x, Value) and x not in self.cut.runs])
            for op in self.cut.consumer:
                take(operands_within(op))
                if op in self.tiles:
                    memory, layout = self.tiles[op]
                    index = layout.locate(b, place, buffer)
                    self.shared.put(memory, index, stager.get(op.args[2]), TRUE)
                else:
                    stager.ops([op])
            take(body.yields)
            going, *later = map(stager.get, body.yields)
            return [going, going, *later]

        if self.ragged or ends_early(self.loop):
            count = b.op("select", carried[0], left, 0) if ends_early(self.loop) else left
            return b.loop(count, carried, trip, tile="unrolled")

        def full() -> list[Value]:
            return b.loop(const(i64, self.depth), carried, trip, tile="unrolled")

        if Affine().multiple(self.count) % self.depth == 0:
            return full()
        return b.if_(
            b.op("eq", left, self.depth), full, lambda: b.loop(left, carried, trip, tile="last")
        )
