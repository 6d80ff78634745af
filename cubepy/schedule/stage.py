"""Stages a loop's operands through shared memory, a tile of trips at a time.

    for k in range(n):                      for each tile of trips:
        acc += a[i, k] * b[k, j]    ->          the cube puts this tile of `a` and `b` in place
                                                and starts to load the next, into registers
                                                for k in the tile: acc += left[k, i] * right[k, j]

Any thread can produce any unit's value that needs nothing from earlier trips, so loads are
coalesced, and made once for the cube. Each unit still consumes its own in order, so no bit changes.
Results that a loop stores can leave through a panel in the same way.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from cubepy.analysis.affine import Affine
from cubepy.analysis.bounds import defined_in
from cubepy.analysis.dependence import AXES, LOOPED, MUTABLE, Dependence, ends_early, known_ahead
from cubepy.analysis.uses import backward_slice, operands_within
from cubepy.ir.builder import Builder
from cubepy.ir.facts import WIDE_ACCESS
from cubepy.ir.nodes import TRUE, Buffer, Function, Op, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import TRIPS, Panel, Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i64, u32, unsigned
from cubepy.mapping.groups import share_memory, shared_buffer
from cubepy.schedule.domain import position
from cubepy.schedule.segments import counter_of
from cubepy.transforms.dead_code import remove_dead_code

_PRIVATE = MUTABLE | LOOPED  # another thread could not work such a value out


class Cut(NamedTuple):
    """Where a loop's body is cut into what the cube produces and what each unit consumes."""

    operands: dict[int, list[Value]]  # by the axes that they depend on
    checks: dict[int, list[Op]]  # that the producers of those make
    stores: list[Op]
    consumer: list[Op]
    ahead: list[Op]

    def producer(self, axes: int, given: Container[Value] = ()) -> list[Op]:
        checked = [op.args[0] for op in self.checks.get(axes, ())]
        return backward_slice(self.ahead, self.operands.get(axes, []) + checked, given)


def cut_loop(
    function: Function, loop: Op, dependence: Dependence, level: int, groups: set[int], stores: bool
) -> Cut:
    """Stages the values whose axes are among `groups`. `Staging` says what `level` means."""
    (body,), ahead, axes = loop.regions, known_ahead(loop), dependence.axes
    ragged, made = axes(loop.args[0]), set[Value]()
    for op in ahead:
        sources = [arg for arg in op.args if arg in made]
        if op.name == "load" and dependence.of(op.result) & dependence.trip[loop]:
            made.add(op.result)
        elif sources and (level > 1 or (level and {*map(axes, sources)} == {axes(op.result)})):
            made.add(op.result)
    # A producer must know whether some unit makes a trip: its own unit's count says, or the cube's.
    groups = {group for group in groups if group & ragged in (0, ragged)}
    loads = {op.result for op in ahead if op.name == "load"}
    staged = {x for x in made if axes(x) in groups and (x.type is not BOOL or x in loads)}
    checks = defaultdict(list)
    known = {op.result for op in ahead}
    for op in body.ops:
        if op.attrs.get("redo") and op.args[0] in known and axes(op.args[0]) in groups:
            checks[axes(op.args[0])].append(op)
    outgoing = _outgoing(function, loop, known) if stores else []
    moved = {*ahead, *outgoing, *(op for ops in checks.values() for op in ops)}
    rest = [op for op in body.ops if op not in moved]
    wanted = [*body.yields, *(x for op in rest for x in operands_within(op))]
    wanted += [op.args[2] for op in outgoing]
    kept = backward_slice(ahead, wanted, staged)
    operands = defaultdict(list)
    for value in dict.fromkeys([*wanted, *(arg for op in kept for arg in op.args)]):
        if value in staged:
            operands[axes(value)].append(value)
    consumer = {*kept, *rest, *outgoing}
    return Cut(
        dict(operands), dict(checks), outgoing, [x for x in body.ops if x in consumer], ahead
    )


def for_segments(function: Function) -> Dependence:
    """What depends on the unit only through its place in the segments is the same for a cube."""
    counters = [counter_of(op) for op in function.body.ops if op.attrs.get("segments")]
    return Dependence(function, shared={counter[0] for counter in counters if counter})


def _outgoing(function: Function, loop: Op, known: set[Value]) -> list[Op]:
    """The stores that another thread can make, late: each trip has its own item, and none reads."""
    (body,), inner = loop.regions, defined_in([loop]) - known - {loop.regions[0].params[0]}
    accesses = [op for op in function.walk() if "buffer" in op.attrs]
    own = defined_in([loop])
    return [
        op
        for op in body.ops
        if op.name == "store" and op.buffer.space == "global" and len(op.moved) == 1
        if loop in function.body.ops and not ends_early(loop) and inner.isdisjoint(op.args[:2])
        if sum(other.buffer.may_overlap(op.buffer) for other in accesses) == 1
        if [x for x, _ in Affine().of(op.args[0]).terms if x in own] == body.params[:1]
    ]


def held_as(dtype: DType, target: Target) -> DType:
    """Without pointers, threads that shared a word of a panel would need atomics."""
    return u32 if dtype is BOOL or (dtype.bits < 32 and not target.has("pointers")) else dtype


class Layout(NamedTuple):
    """Of one value's panel. Its items lie along the units where a thread takes runs of them."""

    sizes: dict[int, int]  # by axis, from the fastest
    pitch: int  # of the lines along the fastest

    @classmethod
    def of(cls, schedule: Schedule, axes: int, itemsize: int) -> Layout:
        own = sorted(
            (n for n in schedule.order if axes >> n & 1), key=lambda n: -schedule.axes[n].width
        )
        by_units = bool(own) and schedule.axes[own[0]].width > 1
        order = [*own, TRIPS] if by_units else [TRIPS, *own]
        sizes = {
            n: schedule.staging.depth if n == TRIPS else schedule.axes[n].covers for n in order
        }
        line, wide = sizes[order[0]], max(WIDE_ACCESS // itemsize, 1)
        # An odd number of wide accesses in each line puts neighbouring lines in different banks.
        return cls(sizes, line + wide if own and line % (2 * wide) == 0 else line)

    @property
    def items(self) -> int:
        return self.pitch * math.prod([*self.sizes.values()][1:])

    def locate(self, b: Builder, place: dict[int, Value], buffer: Value) -> Value:
        total, step = b.op("mul", buffer, self.items), 1
        for n, (axis, size) in enumerate(self.sizes.items()):
            total = b.op("add", total, b.op("mul", place[axis], step))
            step *= size if n else self.pitch
        return total


def stage_loops(function: Function, schedule: Schedule, target: Target) -> Function:
    """The loops that consume a tile get {tile}. Stores that any thread makes are {cooperative}."""
    return remove_dead_code(_Stager(function, schedule, target).run())


class _Stager(Rewriter):
    def __init__(self, function: Function, schedule: Schedule, target: Target) -> None:
        super().__init__(function)
        self.schedule, self.target, self.dependence = schedule, target, Dependence(function)
        self.thread = self.b.op("position", kind="unit", axis=0)
        self.nesting = 0  # staged loops around here, whose panels are in use
        self._memory: dict[tuple[str, int, DType], Buffer] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        panels = [x for x in self.schedule.staging.panels if x.loop == op.attrs.get("number")]
        if not panels:
            return self.copy(op)
        kind = _StagedSegments if self.schedule.staging.segments else _StagedLoop
        self.nesting += 1
        results = kind(self, op, panels).run()
        self.nesting -= 1
        return results

    def memory(self, name: str, number: int, dtype: DType, items: int) -> Buffer:
        """Later loops use the same memory again."""
        buffer = self._memory.setdefault((name, number, dtype), shared_buffer(name, dtype, 0))
        buffer.size = max(buffer.size or 0, items)
        return buffer

    def put(self, memory: Buffer, index: Value, value: Value, mask: Value, **attrs: bool) -> None:
        b = self.b
        if value.type is not memory.item and value.type is not BOOL:
            value = b.op("bitcast", value, type=unsigned(value.type.bits))
        assert isinstance(memory.item, DType)
        b.emit("store", [index, mask, b.cast(value, memory.item)], buffer=memory, **attrs)

    def take(self, memory: Buffer, index: Value, dtype: DType, mask: Value = TRUE) -> Value:
        assert isinstance(memory.item, DType)
        b, found = self.b, self.b.load(memory, memory.item, index, mask)
        if dtype in (memory.item, BOOL):
            return b.cast(found, dtype)
        return b.op("bitcast", b.cast(found, unsigned(dtype.bits)), type=dtype)


class _Point(NamedTuple):
    """A place in a panel that this thread fills or empties in every tile."""

    panel: Panel
    place: dict[int, Value]  # offsets in the cube, and the trip's in the tile
    exists: Value  # a panel may have fewer places than the cube has threads
    trips: Value  # that some unit makes there
    values: dict[Value, Value]  # from before the loop, as the unit there has them


class _StagedLoop:
    def __init__(self, stager: _Stager, loop: Op, panels: list[Panel]) -> None:
        self.stager, self.b, self.loop = stager, stager.b, loop
        self.schedule, self.dependence = stager.schedule, stager.dependence
        staging = self.schedule.staging
        groups, stores = {x.axes for x in panels if not x.stores}, any(x.stores for x in panels)
        dependence = for_segments(stager.function) if staging.segments else self.dependence
        self.cut = cut_loop(stager.function, loop, dependence, staging.level, groups, stores)
        self.depth, self.own = staging.depth, defined_in([loop])
        self.buffers = 1 if self.cut.stores else staging.buffers
        self.tiles: dict[Value | Op, tuple[Buffer, Layout]] = {}
        filled = {*self.cut.operands, *self.cut.checks}
        # The masks at the edges can leave a panel with nothing to hold.
        self.panels = [x for x in panels if (self.cut.stores if x.stores else x.axes in filled)]
        for panel in self.panels:
            for thing in self.cut.stores if panel.stores else self.cut.operands.get(panel.axes, ()):
                dtype = held_as(
                    (thing.args[2] if isinstance(thing, Op) else thing).type, stager.target
                )
                layout = Layout.of(self.schedule, panel.axes, dtype.itemsize)
                memory = stager.memory(
                    f"panel{stager.nesting}", len(self.tiles), dtype, layout.items * self.buffers
                )
                self.tiles[thing] = memory, layout
        self.offsets = {n: position(self.b, n, "offset") for n in self.schedule.order}
        self.published: dict[Value, Buffer] = {}

    def run(self) -> list[Value]:
        b, loop, leaves = self.b, self.loop, ends_early(self.loop)
        count, *initial = self.stager.args(loop)
        self.count = b.op("max", b.cast(count, i64), 0)
        self.ragged = bool(self.dependence.of(loop.args[0]) & (AXES | _PRIVATE))
        self.longest = self._trips_of_cube()
        share_memory(b)  # an earlier loop may still be reading its panels
        points = [point for panel in self.panels for point in self._points(panel)]
        incoming = [point for point in points if not point.panel.stores]
        own = 1 + len(initial)

        def tile(number: Value, carried: list[Value]) -> list[Value]:
            buffer = b.op("mod", number, self.buffers)
            self._fill(incoming, number, buffer, carried[own:])
            share_memory(b)
            fetched = self._fetch(incoming, b.op("add", number, 1))
            going, *results = self._consume(number, buffer, carried[:own])
            if self.buffers == 1:
                share_memory(b)
            for point in points[len(incoming) :]:
                self._drain(point, number)
            on = (
                b.emit("plane_reduce", [going], [BOOL], kind="or", over="cube")[0]
                if leaves
                else TRUE
            )
            return [on, going, *results, *fetched]

        first = [TRUE, *initial, *self._fetch(incoming, const(i64, 0))]
        return b.loop(b.ceil_div(self.longest, self.depth), first, tile)[1:own]

    def _trips_of_cube(self) -> Value:
        if not self.ragged:
            return self.count
        return self.b.emit("plane_reduce", [self.count], [i64], kind="max", over="cube")[0]

    def _counters(self, trip: Value) -> dict[Value, Value]:
        """What a producer starts from, at one of the cube's trips."""
        number = self.loop.regions[0].params[0]
        return {number: self.b.cast(trip, number.type)}

    def _own_part(self, first: Value) -> tuple[Value, Value, Value]:
        """Of a tile: the unit's first trip there, that trip's place, and how many it has there."""
        left = self.b.op("max", self.b.op("sub", self.count, first), 0)
        return first, const(i64, 0), self.b.op("min", left, self.depth)

    def _work(self, panel: Panel) -> list[Op]:
        if not panel.stores:
            return self.cut.producer(panel.axes)
        return backward_slice(self.cut.ahead, [x for op in self.cut.stores for x in op.args[:2]])

    def _points(self, panel: Panel) -> list[_Point]:
        """Neighbouring threads take neighbouring runs along `panel.along`."""
        b, schedule, thread = self.b, self.schedule, self.stager.thread
        axes = [n for n in schedule.order if panel.axes >> n & 1]
        order = sorted([TRIPS, *axes], key=lambda n: n != panel.along)
        sizes = [self.depth if n == TRIPS else schedule.axes[n].covers for n in order]
        width = min(panel.width, sizes[0])
        total, step = math.prod(sizes), schedule.threads * width
        exists = b.op("lt", thread, total // width) if total < step else TRUE
        used = [x for op in self._work(panel) for x in op.args]
        used += [x for op in self.cut.stores for x in op.args[:2]] * panel.stores
        own_count = self.dependence.axes(self.loop.args[0]) & panel.axes or panel.stores
        outer = [x for x in dict.fromkeys(used) if x not in self.own]
        points = []
        for number in (first + n for first in range(0, total, step) for n in range(width)):
            place, below = {}, 1
            for axis, size in zip(order, sizes, strict=True):
                base = b.op("mod", b.op("floordiv", b.op("mul", thread, width), below), size)
                reached = below < step and below * size > width
                place[axis] = b.op(
                    "add", base if reached else const(i64, 0), number // below % size
                )
                below *= size
            values: dict[Value, Value] = {}
            for value in outer:
                self._elsewhere(value, place, values)
            count = self.longest
            if own_count:
                count = b.cast(self._elsewhere(self.loop.args[0], place, values), i64)
            points.append(_Point(panel, place, exists, count, values))
        return points

    def _elsewhere(self, value: Value, place: dict[int, Value], known: dict[Value, Value]) -> Value:
        """A value from before the loop, as the unit at another place in the cube has it."""
        if value not in known:
            b, op, depends = self.b, value.op, self.dependence.of(value)
            # Inside another staged loop, what only that loop's producers need is not at hand.
            if not depends & (AXES | _PRIVATE) and (not op or value in self.stager.values):
                known[value] = self.stager.get(value)
            elif op and op.name == "position":
                axis = op.attrs["axis"]
                known[value] = b.op("add", position(b, axis, "corner"), place[axis])
            elif op and (is_pure(op) or op.is_steady_load):
                args = [self._elsewhere(arg, place, known) for arg in op.args]
                known.update(zip(op.results, b.copy(op, args), strict=True))
            else:
                index = self._among_units(place, depends)
                known[value] = self.stager.take(self._publish(value), index, value.type)
        return known[value]

    def _among_units(self, place: dict[int, Value], axes: int) -> Value:
        index: Value = const(i64, 0)
        for n in (n for n in self.offsets if axes >> n & 1):
            index = self.b.op(
                "add", self.b.op("mul", index, self.schedule.axes[n].covers), place[n]
            )
        return index

    def _publish(self, value: Value) -> Buffer:
        """Of the units that have the same value, the first in the cube stores it."""
        if value not in self.published:
            b, stager, axes = self.b, self.stager, self.dependence.axes(value)
            units = math.prod(x.covers for n, x in enumerate(self.schedule.axes) if axes >> n & 1)
            dtype = held_as(value.type, stager.target)
            memory = self.published[value] = stager.memory(
                f"own{stager.nesting}", len(self.published), dtype, units
            )
            first = b.all([b.op("eq", x, 0) for n, x in self.offsets.items() if not axes >> n & 1])
            stager.put(memory, self._among_units(self.offsets, axes), stager.get(value), first)
            share_memory(b)
        return self.published[value]

    def _at(
        self, point: _Point, tile: Value, loaded: dict[Value, Value] | None = None
    ) -> tuple[dict[Value, Value], Value]:
        """The producer's values at a point of a tile, and whether some unit makes that trip."""
        b = self.b
        trip = b.op("add", b.op("mul", tile, self.depth), point.place[TRIPS])
        wanted = b.op("and", point.exists, b.op("lt", trip, point.trips))
        values = point.values | self._counters(trip) | (loaded or {})
        for op in self._work(point.panel):
            if op.result not in values:
                args = [values[arg] for arg in op.args]
                if op.name == "load":
                    args[1] = b.op("and", args[1], wanted)
                values.update(zip(op.results, b.copy(op, args), strict=True))
        return values, wanted

    def _loads(self, point: _Point) -> list[Value]:
        return [op.result for op in self._work(point.panel) if op.name == "load"]

    def _fetch(self, points: list[_Point], tile: Value) -> list[Value]:
        """Only loads are kept: to compute from them now would be to wait for them."""
        found = [(self._at(point, tile)[0], self._loads(point)) for point in points]
        return [values[load] for values, loads in found for load in loads]

    def _fill(self, points: list[_Point], tile: Value, buffer: Value, fetched: list[Value]) -> None:
        b, items, zero = self.b, iter(fetched), const(i64, 0)
        for point in points:
            values, wanted = self._at(
                point, tile, dict(zip(self._loads(point), items, strict=False))
            )
            for op in self.cut.checks.get(point.panel.axes, ()):
                passes = b.op("or", values[op.args[0]], b.op("not", wanted))
                b.copy(op, [passes, zero, zero])
            for value in self.cut.operands.get(point.panel.axes, ()):
                memory, layout = self.tiles[value]
                index = layout.locate(b, point.place, buffer)
                self.stager.put(memory, index, values[value], point.exists, cooperative=True)

    def _drain(self, point: _Point, tile: Value) -> None:
        b, (values, wanted) = self.b, self._at(point, tile)
        for op in self.cut.stores:
            memory, layout = self.tiles[op]
            index = layout.locate(b, point.place, const(i64, 0))
            item = self.stager.take(memory, index, op.args[2].type, wanted)
            args = [values[op.args[0]], b.op("and", values[op.args[1]], wanted), item]
            b.emit("store", args, buffer=op.buffer, cooperative=True)

    def _consume(self, tile: Value, buffer: Value, carried: list[Value]) -> list[Value]:
        """`carried` starts with whether the unit is still in the loop."""
        b, stager, (body,) = self.b, self.stager, self.loop.regions
        first, in_tile, left = self._own_part(b.op("mul", tile, self.depth))

        def trip(number: Value, values: list[Value]) -> list[Value]:
            place = self.offsets | {TRIPS: b.op("add", in_tile, number)}
            whole = b.cast(b.op("add", first, number), body.params[0].type)
            stager.values.update(zip(body.params, [whole, *values[1:]], strict=True))
            for value, (memory, layout) in self.tiles.items():
                if isinstance(value, Value):
                    index = layout.locate(b, place, buffer)
                    stager.values[value] = stager.take(memory, index, value.type)
            for op in self.cut.consumer:
                if op in self.tiles:
                    memory, layout = self.tiles[op]
                    stager.put(
                        memory, layout.locate(b, place, buffer), stager.get(op.args[2]), TRUE
                    )
                else:
                    stager.ops([op])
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


class _StagedSegments(_StagedLoop):
    """The cube's trips run from its first row's start to its last row's end. See `segments`."""

    def _trips_of_cube(self) -> Value:
        b, found = self.b, counter_of(self.loop)
        assert found
        self.counter, start = found
        first: dict[int, Value] = {n: const(i64, 0) for n in self.offsets}
        last: dict[int, Value] = {
            n: const(i64, self.schedule.axes[n].covers - 1) for n in self.offsets
        }
        self.low, self.start = self._elsewhere(start, first, {}), self.stager.get(start)
        end = b.op("add", *(self._elsewhere(x, last, {}) for x in (start, self.loop.args[0])))
        return b.op("max", b.op("sub", end, self.low), 0)

    def _work(self, panel: Panel) -> list[Op]:
        return self.cut.producer(panel.axes, [self.counter])

    def _counters(self, trip: Value) -> dict[Value, Value]:
        return {self.counter: self.b.op("add", self.low, trip)}

    def _own_part(self, first: Value) -> tuple[Value, Value, Value]:
        b = self.b
        start = b.op("sub", b.op("sub", self.start, self.low), first)
        begin, end = (
            b.op("min", b.op("max", x, 0), self.depth)
            for x in (start, b.op("add", start, self.count))
        )
        return b.op("sub", begin, start), begin, b.op("max", b.op("sub", end, begin), 0)
