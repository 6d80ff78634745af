"""Products on Hopper. One more unit runs ahead of the instance, and has its tiles copied in.

    for k in range(n):           the filler:  for k: wait empty; copy a, b
        a, b = load, load   ->   the rest:    for k: wait full; start acc += a @ b
        acc = mma a, b, acc                          wait for the trip before; release its stages

The filler runs the kernel less its tiles, so any loops and branches will do. A product is awaited
only where its result is needed. Where instances are equally long a cube runs one after another, and
the next one's tiles arrive while this one stores its result.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.uniformity import varying_values
from cubepy.errors import CompileError
from cubepy.ir.mma.matrices import COLUMNS, LANES
from cubepy.ir.nodes import (
    Const,
    Function,
    Op,
    Region,
    Value,
    const,
    deciders,
    undefined,
)
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, i32, i64, u32
from cubepy.ir.warpgroups import GROUP_ROWS, GROUP_UNITS, GroupProduct
from cubepy.tiles.hopper.engine import GroupEngine
from cubepy.tiles.hopper.epilogue import compute_at_stores
from cubepy.tiles.hopper.producer import Filler
from cubepy.tiles.hopper.rings import Rings, Stage, deepen
from cubepy.tiles.hopper.streams import Factor, Plan, Stream
from cubepy.tiles.hopper.tma_stores import BoxStores, box_for_store, repeats, staging_buffer
from cubepy.tiles.lower import Lowering
from cubepy.tiles.shared_tiles import SharedTile
from cubepy.tiles.variation import inputs
from cubepy.transforms.dead_code import simplify

_NAME = "warpgroups"
# With three warpgroups each unit starts with 168 registers. The filler's gives most of them up.
_FILLER_REGISTERS, _WORKER_REGISTERS = 40, 232
_USUAL_PROCESSORS = 132
_LITTLE_WORK = 64  # operations
_FIRST_TURN_BARRIER = 2  # after the cube's and the team's
_SLACK_BYTES = 64  # for the alignment of the buffers


def lower_for_warpgroups(function: Function, target: Target, notes: list[Note]) -> Function | None:
    """None if no product suits them, or shared memory is short."""
    products = [op for op in function.walk() if op.name == "tile_mma"]
    if not products or not function.grid.small:
        return None
    limit = room = target.most_shared - _SLACK_BYTES
    while True:
        plan = Plan(function, target, products)
        notes += [declined.note(_NAME) for declined in plan.declined]
        if not plan.products:
            return None
        lowering, lowered = _Teams(plan, GroupEngine(plan, products)), None
        if lowering.share_out(room):
            with contextlib.suppress(CompileError):
                lowered = simplify(lowering.run())
        if lowered is None:
            notes.append(Note(_NAME, False, "its tiles do not fit in shared memory"))
            return None
        # What the units exchange among themselves is known only now.
        used = lowered.bytes_in("shared")
        if used <= limit:
            notes += lowering.notes()
            return compute_at_stores(lowered)
        room = limit - (used - lowering.own_bytes())


class _Flight(NamedTuple):
    """A product that has been started."""

    op: Op
    instructions: int  # each is awaited apart


class _Teams(Lowering):
    engine: GroupEngine

    def __init__(self, plan: Plan, engine: GroupEngine) -> None:
        super().__init__(plan.function, plan.target, engine, frugal=False)
        self.plan, self.planes = plan, plan.groups * GROUP_UNITS // LANES
        own_length = varying_values(
            plan.function, lambda op: op.name == "position" and op.attrs["kind"] != "count"
        )
        self.persistent = own_length.isdisjoint(v for op in plan.steering() for v in deciders(op))
        filler = GROUP_UNITS if plan.groups > 1 else LANES
        self.grid = dataclasses.replace(self.grid, dim=(self.planes * LANES + filler, 1, 1))
        if self.persistent:
            most = plan.target.processors or _USUAL_PROCESSORS
            self.grid = dataclasses.replace(
                self.grid, rank=1, folded=False, flat=True, cube_limit=most
            )
        self.units.team = self.planes * LANES
        self.boxes = {
            op: box
            for op, layout in self.facts.operands.items()
            if op.name == "tile_store" and (box := box_for_store(plan, op, layout))
        }
        self.staging = staging_buffer(self.planes if self.boxes else 0)
        for loop, carried in plan.carried.items():
            (body,) = loop.regions
            for values in zip(body.yields[1:], body.params[1:], loop.results, strict=True):
                if values[0].op in carried and len(set(map(self.layout, values))) > 1:
                    carried.clear()  # the sums are moved at the end of the trip
        self.stages: dict[Stream, Stage] = {}  # those that are taken and not released
        self.flights: list[_Flight] = []
        self.busy_since = 0  # how many operations there were when the last product started

    def share_out(self, room: int) -> bool:
        return deepen(self.plan.rings, room - self.staging.bytes, self.persistent)

    def own_bytes(self) -> int:
        return self.rings.stages.bytes + self.rings.barriers.bytes + self.staging.bytes

    def notes(self) -> Iterator[Note]:
        yield from self.engine.others.notes
        for op, (_, left, right) in self.plan.products.items():
            depths = [f and self.plan.streams[f.source.load].ring.depth for f in (left, right)]
            first, second = (f"a ring of {depth}" if depth else "registers" for depth in depths)
            yield Note(_NAME, True, f"wgmma, with factors from {first} and {second}", op.location)
        for op in self.boxes:
            yield Note("bulk store", True, "the copy engine stores this tile", op.location)

    def run(self) -> Function:
        b = self.b
        self.rings = Rings(b, self.plan.rings, self.planes)
        self.rings.set_up()
        (self.plane,) = b.emit("same_in_plane", [b.op("register", kind="plane")], [i32])
        b.if_(b.op("le", self.planes, self.plane), self._fill, self._work)
        return dataclasses.replace(self.function, body=b.region, grid=self.grid)

    def _set_registers(self, count: int) -> None:
        if self.plan.groups > 1:
            self.b.emit("set_registers", count=count, more=count == _WORKER_REGISTERS)

    def _fill(self) -> None:
        b, ops = self.b, self.function.body.ops

        def alone() -> None:
            maps = [s.box.map for s in self.plan.streams.values()]
            for described in dict.fromkeys([*maps, *(box.map for box in self.boxes.values())]):
                b.emit("prefetch_map", map=described)
            self._each_instance(lambda: Filler(self.plan, self.rings, self.index).ops(ops))

        self._set_registers(_FILLER_REGISTERS)
        b.if_(b.op("eq", self.plane, self.planes), lambda: b.if_(self._elect(), alone))

    def _work(self) -> None:
        self._set_registers(_WORKER_REGISTERS)
        self.leader = self._elect()
        if self.plan.turns:
            is_second = self.b.op("le", GROUP_UNITS // LANES, self.plane)
            self.b.if_(is_second, lambda: self.b.emit("pass_turn", [self._turn(other=True)]))
        self.stores = BoxStores(self.units, self.staging, self.plane, self.leader)
        self._each_instance(lambda: self._region(self.function.body, []))
        if self.boxes:
            self.stores.finish()

    def _elect(self) -> Value:
        return self.b.emit("elect", [], [BOOL])[0]

    def _each_instance(self, run: Callable[[], object]) -> None:
        b, logical = self.b, self.function.grid
        self.index = [b.position(self.grid, "cube", axis) for axis in range(3)]
        if not self.persistent:
            run()
            return
        counts = [b.cast(b.launch_param(logical, "extent", a), u32) for a in range(logical.rank)]
        cube, cubes = (b.cast(b.position(self.grid, k, 0), u32) for k in ("cube", "count"))
        total = counts[0]
        for count in counts[1:]:
            total = b.op("mul", total, count)

        def instance(trip: Value, _: list[Value]) -> list[Value]:
            rest = b.op("add", b.op("mul", b.cast(trip, u32), cubes), cube)
            for axis, count in enumerate(counts):
                along = b.op("mod", rest, count) if axis < logical.rank - 1 else rest
                self.index[axis] = b.cast(
                    b.op("min", along, logical.most_units), self.index[axis].type
                )
                rest = b.op("floordiv", rest, count)
            run()
            return [const(BOOL, True)]

        trips = b.op("add", b.op("floordiv", b.op("sub", b.op("sub", total, cube), 1), cubes), 1)
        b.loop(b.cast(trips, i32), [], instance, units=True)

    def step(self, op: Op) -> None:
        if self.facts.steers(op):
            self._land(self.flights)
        # The instruction can add to sums that an earlier one is still making.
        needed = op.args[:2] if self._continues(op) else inputs(op)
        self._land([flight for flight in self.flights if flight.op.result in needed])
        if stream := self.plan.streams.get(op):
            holders = [self.plan.last_reader(s) for s in self.stages if s.ring is stream.ring]
            self._land([flight for flight in self.flights if flight.op in holders])
        for stream in self.plan.streams.values():
            if op in stream.readers and stream not in self.stages:
                self.stages[stream] = self.rings.take(stream.ring)
        if op in self.plan.products:
            self.held[op.result] = self._start(op)
            self._take_turns(op)
        elif (stream := self.plan.streams.get(op)) and op in stream.readers:
            self.held[op.result] = self._read(stream)
            self._release(op)
        elif box := self.boxes.get(op):
            self.keep_order(op)
            layout, corner = self.facts.operands[op], box.corner(self.b, self.scalar)
            tile = layout, self.fetch(op.args[0], layout)
            self.stores.store(op, box, corner, tile, repeats(self.plan, op))
        elif carried := self.plan.carried.get(op):
            self._loop_of_products(op, carried)
            self._release(op)
        else:
            super().step(op)
            self._release(op)

    def _turn(self, other: bool) -> Value:
        b = self.b
        return b.op("add", b.op("xor", b.op("shr", self.plane, 2), int(other)), _FIRST_TURN_BARRIER)

    def _take_turns(self, product: Op) -> None:
        ops = self.b.region.ops
        if product in self.plan.turns.values():
            self.b.emit("await_turn", [self._turn(other=False)])
        elif product in self.plan.turns:
            start = max(n for n, op in enumerate(ops) if op.name == "await_turn")
            if any(inner.name == "team_barrier" for op in ops[start:] for inner in op.walk()):
                del ops[start]  # the work needs both warpgroups at once
            else:
                self.b.emit("pass_turn", [self._turn(other=True)])

    def _read(self, stream: Stream) -> list[Value]:
        b, box = self.b, stream.box
        address = self.rings.address(stream.ring, self.stages[stream].number)
        start = b.op("mul", b.cast(b.op("shr", address, 4), i64), 16 // box.map.type.itemsize)
        tile = SharedTile(self.units, self.rings.stages, box.arrangement(*box.shape), start)
        values = tile.read(self.layout(stream.load.result))
        b.emit("fence_boxes")  # the next copy must not overtake these loads
        b.emit("barrier", scope="plane")
        return values

    def _continues(self, op: Op) -> bool:
        earlier = op.args[2].op if op in self.plan.products else None
        return (
            earlier in self.plan.products
            and self.used[op.args[2]] == 1
            and self.facts.operands[op] == self.layout(op.args[2])
            and earlier is not None
            and earlier.attrs["right"][COLUMNS] == op.attrs["right"][COLUMNS]
        )

    def _start(self, op: Op) -> list[Value]:
        b, (step, left, right) = self.b, self.plan.products[op]
        (rows, depth), columns = op.attrs["left"][-2:], op.attrs["right"][COLUMNS]
        how = GroupProduct(step, columns, left and left.panels, right.panels, depth // step.depth)
        layout, start = self.facts.operands[op], op.args[2]
        from_zero = isinstance(start, Const) and start.value == 0
        sums, blocks = self.fetch(start, layout), rows // (self.plan.groups * GROUP_ROWS)
        in_registers = self.engine.operand_layout(op, 0, self.facts.style)
        items = self.fetch(op.args[0], in_registers) if in_registers else []
        results = []
        for block in range(blocks):
            own, each = _part(sums, block, blocks), 1 << step.packed
            words = [
                b.op("pack", *_part(items, block, blocks)[n * each :][:each])
                for n in range(how.left_words)
            ]
            addresses = [
                self._address(left, block) if left else const(i32, 0),
                self._address(right),
            ]
            args = [*addresses, *words, *([] if from_zero else own[: columns // 2])]
            types = [step.result_type] * (columns // 2)
            results += b.emit("group_mma", args, types, buffer=self.rings.stages, product=how)
            results += [undefined(step.result_type)] * (len(own) - len(types))
        self.flights.append(_Flight(op, blocks))
        self.busy_since = b.made
        return results

    def _address(self, factor: Factor, block: int | None = None) -> Value:
        """Of the whole factor, or of one of the warpgroup's blocks of its rows."""
        b, stream, panels = self.b, self.plan.streams[factor.source.load], factor.panels
        address = self.rings.address(stream.ring, self.stages[stream].number)
        if block is None:
            return address
        size = factor.box.map.type.itemsize
        step = panels.place(*((GROUP_ROWS, 0) if panels.along_depth else (0, GROUP_ROWS * size)))
        group = b.op("add", b.op("shr", self.plane, 2), block * self.plan.groups)
        return b.op("add", address, b.op("mul", group, step))

    def _await(self, values: Sequence[Value], pending: int) -> None:
        """Until only so many instructions are running. These values are then complete."""
        parts = [part for value in values for part in self.held[value] if part.id]
        done = self.b.emit("wait_products", parts, [part.type for part in parts], pending=pending)
        renamed = dict(zip(parts, done, strict=True))
        for value in values:
            self.held[value] = [renamed.get(part, part) for part in self.held[value]]

    def _land(self, wanted: Sequence[_Flight]) -> None:
        if not wanted:
            return
        count = self.flights.index(wanted[-1]) + 1
        landed, continued = self.flights[:count], self._continued()
        self.flights = self.flights[count:]
        results = [flight.op.result for flight in landed if flight.op.result not in continued]
        if self.b.made - self.busy_since > _LITTLE_WORK:
            # The driver would move the wait before the work that hides it, but not past a loop.
            stream = self.plan.streams[self.plan.products[landed[-1].op].right.source.load]
            self.rings.await_tile(stream.ring, self.stages[stream])
        self._await(results, sum(flight.instructions for flight in self.flights))
        for flight in landed:
            self._release(flight.op)

    def _continued(self) -> set[Value]:
        return {flight.op.args[2] for flight in self.flights if self._continues(flight.op)}

    def _release(self, reader: Op) -> None:
        for stream in [s for s in self.stages if self.plan.last_reader(s) is reader]:
            self.rings.release(stream.ring, self.stages.pop(stream).number, self.leader)

    def _outlasting(self, carried: Sequence[Op]) -> list[Stream]:
        return [s for s in self.plan.streams.values() if self.plan.last_reader(s) in carried]

    def end_region(self, region: Region) -> None:
        loop = next((op for op in self.plan.carried if op.regions[0] is region), None)
        carried = self.plan.carried[loop] if loop else []
        self._land([flight for flight in self.flights if flight.op not in carried])
        if not carried:
            return
        self._await([], sum(flight.instructions for flight in self.flights))
        self.flights = []
        is_later = self.b.op("lt", 0, self.scalar(region.params[0]))
        for stream in self._outlasting(carried):
            del self.stages[stream]
            earlier = self.rings.taken_earlier(stream.ring, 2)
            self.rings.release(stream.ring, earlier, self.b.op("and", self.leader, is_later))

    def _loop_of_products(self, loop: Op, carried: Sequence[Op]) -> None:
        """Where sums that are still being made meet others, the driver has every product wait."""
        b, initial = self.b, self._handed(loop.args[1:], loop.results)
        computed = dict(self.computed)

        def run() -> list[Value]:
            Lowering.step(self, loop)
            pairs = zip(loop.results, loop.regions[0].yields[1:], strict=True)
            self._await([result for result, value in pairs if value.op in carried], 0)
            for stream in self._outlasting(carried):
                self.rings.release(
                    stream.ring, self.rings.taken_earlier(stream.ring, 1), self.leader
                )
            return [part for result in loop.results for part in self.held[result]]

        results = b.if_(b.op("lt", 0, self.scalar(loop.args[0])), run, lambda: initial)
        self.held.update(zip(loop.results, self._dealt(results, loop.results), strict=True))
        self.computed = computed


def _part(values: Sequence[Value], n: int, parts: int) -> Sequence[Value]:
    size = len(values) // parts
    return values[n * size :][:size]
