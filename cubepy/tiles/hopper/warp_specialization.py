"""Splits a kernel into a producer, which starts TMA loads, and consumers, which compute.

    for k in range(n):           producer:   for k: wait empty; start loading a, b
        a, b = load, load   ->   consumers:  for k: wait full; start acc += a @ b
        acc = mma a, b, acc                         wait for trip k - 1; release its stages

The producer is one unit of an extra plane, or an extra warpgroup if it gathers. The consumers are
one or two warpgroups. Both sides follow the kernel's own control flow, so any loops and branches
will do. `wgmma` is asynchronous, and the consumers wait for a product only where they need it.

If all instances make the same trips the kernel is persistent: each cube runs one instance after
another, and the next one's tiles arrive while this one stores its result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.uniformity import varying_values
from cubepy.errors import CompileError
from cubepy.ir.expressions import term
from cubepy.ir.mma import COLUMNS, FP8_DEPTH, LANES
from cubepy.ir.nodes import TRUE, Const, Function, Op, Region, Value, const, deciders, undefined
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, i32, u32
from cubepy.ir.warpgroups import GROUP_ROWS, GROUP_UNITS, Panels, Wgmma
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.support.arithmetic import floor_log2
from cubepy.tiles.core.lowering import TileLowering, instances_along
from cubepy.tiles.core.row_gathers import RowGather
from cubepy.tiles.core.varying_bits import external_operands
from cubepy.tiles.hopper.epilogue import compute_at_stores
from cubepy.tiles.hopper.layouts import WarpgroupLayouts
from cubepy.tiles.hopper.plan import Factor, StagedLoad, WarpgroupPlan
from cubepy.tiles.hopper.producer import Producer
from cubepy.tiles.hopper.ring_buffers import RingBuffers, Stage, choose_depths
from cubepy.tiles.hopper.tma_regions import TmaRegion
from cubepy.tiles.hopper.tma_stores import TmaStores, is_in_loop, region_for_store, staging_buffer
from cubepy.tiles.hopper.transposition import with_computed_factors_left
from cubepy.tiles.hopper.written_factors import WrittenFactor
from cubepy.tiles.matmul.microkernel import operand_bits
from cubepy.transforms.dead_code import simplify

_NAME = "warpgroups"
# With three warpgroups each unit starts with 168 registers. The producer's gives most of them up.
# These are what it keeps, and what the consumers then have.
_REGISTERS, _REGISTERS_WITH_GATHERS = (40, 232), (56, 224)
_USUAL_PROCESSORS = 132
_LITTLE_WORK = 64  # operations: more than this between a product and its wait hide its latency
_FIRST_TURN_BARRIER = 2  # barrier 0 is the whole cube's, and 1 the consumers'
_PART_COLUMNS = 128  # of a product of 8-bit floats, which take 64 registers beside the sums
_SLACK_BYTES = 64  # for the alignment of the buffers


def lower_for_warpgroups(function: Function, target: Target, notes: list[Note]) -> Function | None:
    """None if no product suits `wgmma`, or if the tiles do not fit in shared memory."""
    if not function.grid.small or not any(op.name == "tile_mma" for op in function.walk()):
        return None
    limit = room = target.most_shared - _SLACK_BYTES
    function = with_computed_factors_left(WarpgroupPlan(function, target))
    while True:
        plan = WarpgroupPlan(function, target)
        notes += [declined.note(_NAME) for declined in plan.declined]
        if not plan.products:
            return None
        lowering, lowered = _SpecializedLowering(plan, WarpgroupLayouts(plan)), None
        if lowering.allocate_stages(room):
            with contextlib.suppress(CompileError):
                lowered = simplify(lowering.run())
        if lowered is None:
            notes.append(Note(_NAME, False, "its tiles do not fit in shared memory"))
            return None
        # How much scratch memory the consumers need is known only now. Try again with fewer stages.
        used = lowered.bytes_in("shared")
        if used <= limit:
            notes += lowering.notes()
            return compute_at_stores(lowered)
        room = limit - (used - lowering.own_bytes())


class _PendingProduct(NamedTuple):
    """A product that has been started, and not yet waited for."""

    op: Op
    instructions: int  # how many it counts for in `wait_wgmma`


class _SpecializedLowering(TileLowering):
    """Lowers the kernel for the consumers, and has `Producer` emit the other side."""

    matmuls: WarpgroupLayouts

    def __init__(self, plan: WarpgroupPlan, matmuls: WarpgroupLayouts) -> None:
        super().__init__(plan.function, plan.target, matmuls, low_memory=False)
        self.plan, self.planes = plan, plan.groups * GROUP_UNITS // LANES
        per_instance = varying_values(
            plan.function, lambda op: op.name == "position" and op.attrs["kind"] != "count"
        )
        self.persistent = per_instance.isdisjoint(
            v for op in plan.control_flow() for v in deciders(op)
        )
        producer_units = GROUP_UNITS if plan.groups > 1 or plan.gathers() else LANES
        self.grid = dataclasses.replace(self.grid, dim=(self.planes * LANES + producer_units, 1, 1))
        if self.persistent:
            most = plan.target.processors or _USUAL_PROCESSORS
            self.grid = dataclasses.replace(
                self.grid, rank=1, folded=False, flat=True, cube_limit=most
            )
            if counts := self.grid.cubes:
                total = term("mul", term("mul", counts[0], counts[1]), counts[2])
                self.grid = dataclasses.replace(self.grid, cubes=(term("min", total, most), 1, 1))
        self.units.barrier_units = self.planes * LANES
        self.store_regions = {
            op: region
            for op, layout in self.assignment.operands.items()
            if op.name == "tile_store" and (region := region_for_store(plan, op, layout))
        }
        self.staging = staging_buffer(self.planes if self.store_regions else 0)
        for loop, carried in plan.carried.items():
            (body,) = loop.regions
            for values in zip(body.yields[1:], body.params[1:], loop.results, strict=True):
                if values[0].op in carried and len(set(map(self.layout, values))) > 1:
                    carried.clear()  # a change of layout at the trip's end needs the finished sums
        self.stages: dict[StagedLoad, Stage] = {}  # acquired, and not yet released
        self.written: dict[Op, tuple[Value, Panels]] = {}  # by product: its right factor's place
        self.pending: list[_PendingProduct] = []
        self.already_read: list[StagedLoad] = []  # into registers; see `_release_reads`
        self.busy_since = 0  # how many operations there were when the last product started

    def allocate_stages(self, room: int) -> bool:
        return choose_depths(self.plan.rings, room - self.staging.bytes, self.persistent)

    def own_bytes(self) -> int:
        return self.rings.stages.bytes + self.rings.barriers.bytes + self.staging.bytes

    def notes(self) -> Iterator[Note]:
        yield from self.matmuls.others.notes
        for op, (_, left, right) in self.plan.products.items():
            sources = f"{_source_of(left)} and {_source_of(right)}"
            yield Note(_NAME, True, f"wgmma, with factors from {sources}", op.location)
        for op in self.store_regions:
            yield Note("bulk store", True, "the TMA stores this tile", op.location)

    def run(self) -> Function:
        b = self.b
        self.rings = RingBuffers(b, self.plan.rings, self.planes)
        self.rings.set_up()
        (self.plane,) = b.emit("same_in_plane", [b.op("register", kind="plane")], [i32])
        b.if_(b.op("le", self.planes, self.plane), self._producer, self._consumers)
        return dataclasses.replace(self.function, body=b.region, grid=self.grid)

    def _set_registers(self, is_consumer: bool) -> None:
        if self.plan.groups > 1:
            counts = _REGISTERS_WITH_GATHERS if self.plan.gathers() else _REGISTERS
            self.b.emit("set_registers", count=counts[is_consumer], more=is_consumer)

    def _producer(self) -> None:
        b, ops = self.b, self.function.body.ops
        units = UnitGroup(b, self.grid, self.plan.target, floor_log2(GROUP_UNITS), 0)

        def prefetch_maps() -> None:
            regions = [each.copy for each in self.plan.staged.values()]
            regions += self.store_regions.values()
            for tensor_map in dict.fromkeys(x.map for x in regions if isinstance(x, TmaRegion)):
                b.emit("prefetch_tensor_map", map=tensor_map)

        def run(leader: Value) -> None:
            b.if_(leader, prefetch_maps)
            self._each_instance(
                lambda: Producer(self.plan, self.rings, units, leader, self.index).ops(ops)
            )

        self._set_registers(is_consumer=False)
        is_first = b.op("eq", self.plane, self.planes)
        if self.plan.gathers():
            run(b.op("and", is_first, self._elect()))
            b.emit("commit_copies")
            b.emit("wait_copies", pending=0)  # a unit must outlast its copies
        else:
            b.if_(is_first, lambda: b.if_(self._elect(), lambda: run(TRUE)))

    def _consumers(self) -> None:
        self._set_registers(is_consumer=True)
        self.leader = self._elect()
        if self.plan.ping_pong:
            is_second = self.b.op("le", GROUP_UNITS // LANES, self.plane)
            self.b.if_(is_second, lambda: self.b.emit("pass_turn", [self._turn(other=True)]))
        self.stores = TmaStores(self.units, self.staging, self.plane, self.leader)
        self._each_instance(lambda: self._region(self.function.body, []))
        if self.store_regions:
            self.stores.finish()

    def _elect(self) -> Value:
        return self.b.emit("elect", [], [BOOL])[0]

    def _each_instance(self, run: Callable[[], object]) -> None:
        """Emits `run` for the cube's instance, or in a loop over them if it is persistent."""
        b, logical = self.b, self.function.grid
        self.index = [b.position(self.grid, "cube", axis) for axis in range(3)]
        if not self.persistent:
            run()
            return
        counts = [b.cast(instances_along(b, logical, a), u32) for a in range(logical.rank)]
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
        if self.plan.interrupts_products(op):
            self._wait_for(self.pending)
            self._release_reads()
        # The instruction can add to sums that an earlier one is still making.
        needed = op.args[:2] if self._accumulates(op) else external_operands(op)
        self._wait_for([product for product in self.pending if product.op.result in needed])
        if staged := self.plan.staged.get(op):
            if any(each.ring is staged.ring for each in self.already_read):
                self._release_reads()
            holders = [self.plan.last_reader(s) for s in self.stages if s.ring is staged.ring]
            self._wait_for([product for product in self.pending if product.op in holders])
        for staged in self.plan.staged.values():
            if op in staged.readers and staged not in self.stages:
                self.stages[staged] = self.rings.acquire(staged.ring)
        for factor in self.plan.written:
            if factor.reader is op:
                self._write(factor)
        if op in self.plan.products:
            self.matmuls.prefetches.registers_are_free(op)
        if op in self.plan.products and self.plan.products[op].step.left_type.is_fp8:
            self._wait_for(self.pending)
            self.registers[op.result] = self._product_in_parts(op)
            self._take_turns(op)
            self._release_reads()
            self._release(op)
        elif op in self.plan.products:
            self.registers[op.result] = self._start_product(op)
            self._take_turns(op)
            self._release_reads()
        elif (staged := self.plan.staged.get(op)) and op in staged.readers:
            self.registers[op.result] = self._read(staged)
        elif region := self.store_regions.get(op):
            self.order_access(op)
            layout = self.assignment.operands[op]
            coordinates = region.coordinates(self.b, self.scalar)
            tile = layout, self.fetch(op.args[0], layout)
            self.stores.store(op, region, coordinates, tile, is_in_loop(self.plan, op))
        elif carried := self.plan.carried.get(op):
            self._loop_of_products(op, carried)
            self._release(op)
        else:
            super().step(op)
            self._release(op)

    def _turn(self, other: bool) -> Value:
        """The number of the barrier at which this warpgroup, or the other, waits for its turn."""
        b = self.b
        return b.op("add", b.op("xor", b.op("shr", self.plane, 2), int(other)), _FIRST_TURN_BARRIER)

    def _take_turns(self, product: Op) -> None:
        """Brackets the work between two products, for `WarpgroupPlan.ping_pong`."""
        ops = self.b.region.ops
        if product in self.plan.ping_pong.values():
            self.b.emit("await_turn", [self._turn(other=False)])
        elif product in self.plan.ping_pong:
            start = max(n for n, op in enumerate(ops) if op.name == "await_turn")
            if any(inner.name == "partial_barrier" for op in ops[start:] for inner in op.walk()):
                del ops[start]  # the work needs both warpgroups at once
            else:
                self.b.emit("pass_turn", [self._turn(other=True)])

    def _read(self, staged: StagedLoad) -> list[Value]:
        """Loads a tile from its stage into registers."""
        stage = self.stages[staged].number
        tile = self.rings.shared_tile(self.units, staged.ring, stage, staged.tile)
        self.already_read.append(staged)
        return tile.read(self.layout(staged.load.result))

    def _release_reads(self) -> None:
        """Frees the stages that have been read into registers, unless a product reads them too.

        That takes a fence, which is slow. So it waits for a product to start, and serves them all.
        """
        if self.already_read:
            self.b.emit("fence_async_proxy")  # the next copy must not overtake the loads
            self.b.emit("barrier", scope="plane")
        while self.already_read:
            self._release(self.already_read.pop().load)

    def _write(self, factor: WrittenFactor) -> None:
        value, bits = factor.product.args[1], operand_bits(factor.product, 1)
        self._wait_for([product for product in self.pending if product.op.result is value])
        is_whole = self.assignment.bits(value) == set(bits)
        layout = self.layout(value) if is_whole else self.assignment.blocking.layout(bits)
        values = self.fetch(value, layout)
        self.written[factor.product] = factor.write(self.units, self.rings, layout, values)

    def _right_factor(self, op: Op) -> tuple[Value, Panels]:
        """Its address, and its panels."""
        right = self.plan.products[op].right
        return (
            (self._address(right), right.panels) if isinstance(right, Factor) else self.written[op]
        )

    def _accumulates(self, op: Op) -> bool:
        """Whether it is a product that can add to an earlier one's result with no wait."""
        earlier = op.args[2].op if op in self.plan.products else None
        return (
            earlier in self.plan.products
            and self.uses[op.args[2]] == 1
            and self.assignment.operands[op] == self.layout(op.args[2])
            and earlier is not None
            and earlier.attrs["right"][COLUMNS] == op.attrs["right"][COLUMNS]
        )

    def _start_product(self, op: Op) -> list[Value]:
        b, (step, left, _), (right, panels) = self.b, self.plan.products[op], self._right_factor(op)
        (rows, depth), columns = op.attrs["left"][-2:], op.attrs["right"][COLUMNS]
        how = Wgmma(step, columns, left and left.panels, panels, depth // step.depth)
        layout, start = self.assignment.operands[op], op.args[2]
        from_zero = isinstance(start, Const) and start.value == 0
        sums, blocks = self.fetch(start, layout), rows // (self.plan.groups * GROUP_ROWS)
        in_registers = self.matmuls.operand_layout(op, 0, self.assignment.blocking)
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
                right,
            ]
            args = [*addresses, *words, *([] if from_zero else own[: columns // 2])]
            types = [step.result_type] * (columns // 2)
            results += b.emit("wgmma", args, types, buffer=self.rings.stages, product=how)
            results += [undefined(step.result_type)] * (len(own) - len(types))
        self.pending.append(_PendingProduct(op, blocks))
        self.busy_since = b.made
        return results

    def _product_in_parts(self, op: Op) -> list[Value]:
        """For 8-bit floats, which `wgmma` sums in too few bits: see `ir.mma.Instruction`.

        Each part starts from zero, is waited for, and is added to the sums. Meanwhile the other
        warpgroup keeps the tensor cores busy.
        """
        b, (step, left, _), (right, panels) = self.b, self.plan.products[op], self._right_factor(op)
        (rows, depth), columns = op.attrs["left"][-2:], op.attrs["right"][COLUMNS]
        start, blocks = op.args[2], rows // (self.plan.groups * GROUP_ROWS)
        from_zero = isinstance(start, Const) and start.value == 0
        sums = list(self.fetch(start, self.assignment.operands[op]))
        in_registers = self.matmuls.operand_layout(op, 0, self.assignment.blocking)
        items = self.fetch(op.args[0], in_registers) if in_registers else []
        for block, column, k in itertools.product(
            range(blocks), range(0, columns, _PART_COLUMNS), range(0, depth, FP8_DEPTH)
        ):
            width, steps = min(columns - column, _PART_COLUMNS), min(depth - k, FP8_DEPTH)
            how = Wgmma(step, width, left and left.panels, panels, steps // step.depth)
            addresses = [
                b.op("add", self._address(left, block), left.panels.place(0, k))
                if left
                else const(i32, 0),
                b.op("add", right, panels.place(column, k)),
            ]
            # A unit holds half as many items of the left factor as the summed axis is long.
            words = [] if left else b.words(_part(items, block, blocks)[k // 2 :][: steps // 2])
            types = [step.result_type] * (width // 2)
            terms = b.emit("wgmma", addresses + words, types, buffer=self.rings.stages, product=how)
            first = block * len(sums) // blocks + column // 2
            for n, part in enumerate(b.emit("wait_wgmma", terms, types, pending=0), first):
                sums[n] = part if from_zero and not k else b.op("add", sums[n], part)
        return sums

    def _address(self, factor: Factor, block: int | None = None) -> Value:
        """The address of a factor in its stage, or of one of the warpgroup's blocks of its rows."""
        b, (staged, panels) = self.b, factor
        address = self.rings.address(staged.ring, self.stages[staged].number)
        if block is None:
            return address
        size = staged.tile.type.itemsize
        step = panels.place(*((GROUP_ROWS, 0) if panels.along_depth else (0, GROUP_ROWS * size)))
        group = b.op("add", b.op("shr", self.plane, 2), block * self.plan.groups)
        return b.op("add", address, b.op("mul", group, step))

    def _emit_wait(self, values: Sequence[Value], pending: int) -> None:
        """Waits until at most `pending` instructions are running, which completes `values`."""
        parts = [part for value in values for part in self.registers[value] if part.id]
        done = self.b.emit("wait_wgmma", parts, [part.type for part in parts], pending=pending)
        renamed = dict(zip(parts, done, strict=True))
        for value in values:
            self.registers[value] = [renamed.get(part, part) for part in self.registers[value]]

    def _wait_for(self, wanted: Sequence[_PendingProduct]) -> None:
        """Waits for these products and all earlier ones, and releases the stages that they read."""
        if not wanted:
            return
        count = self.pending.index(wanted[-1]) + 1
        finished, continued = self.pending[:count], self._accumulated_into()
        self.pending = self.pending[count:]
        results = [product.op.result for product in finished if product.op.result not in continued]
        factors = self.plan.products[finished[-1].op][:0:-1]
        staged = next((x.staged for x in factors if isinstance(x, Factor)), None)
        if staged and self.b.made - self.busy_since > _LITTLE_WORK:
            # ptxas would hoist the wait above the work that hides its latency. It hoists nothing
            # past a loop, and this wait for a stage that is already full is a loop.
            self.rings.wait_until_full(staged.ring, self.stages[staged])
        self._emit_wait(results, sum(product.instructions for product in self.pending))
        for product in finished:
            self._release(product.op)

    def _accumulated_into(self) -> set[Value]:
        return {product.op.args[2] for product in self.pending if self._accumulates(product.op)}

    def _release(self, reader: Op) -> None:
        for staged in [s for s in self.stages if self.plan.last_reader(s) is reader]:
            self.rings.release(staged.ring, self.stages.pop(staged).number, self.leader)

    def _read_past_trip(self, carried: Sequence[Op]) -> list[StagedLoad]:
        return [s for s in self.plan.staged.values() if self.plan.last_reader(s) in carried]

    def end_region(self, region: Region) -> None:
        if region in self.plan.arithmetic_arms:
            return
        self._release_reads()
        loop = next((op for op in self.plan.carried if op.regions[0] is region), None)
        carried = self.plan.carried[loop] if loop else []
        self._wait_for([product for product in self.pending if product.op not in carried])
        if not carried:
            return
        self._emit_wait([], sum(product.instructions for product in self.pending))
        self.pending = []
        is_later = self.b.op("lt", 0, self.scalar(region.params[0]))
        for staged in self._read_past_trip(carried):
            del self.stages[staged]
            earlier = self.rings.acquired_earlier(staged.ring, 2)
            self.rings.release(staged.ring, earlier, self.b.op("and", self.leader, is_later))

    def _loop_of_products(self, loop: Op, carried: Sequence[Op]) -> None:
        """Lowers a loop whose products run on from one trip into the next.

        The case of no trips gets a branch of its own, which merges only after the final wait. If
        unfinished sums merged with the initial ones, ptxas would make every product synchronous.
        """
        b, initial = self.b, self._flattened(loop.args[1:], loop.results)
        converted = dict(self.converted)

        def run() -> list[Value]:
            TileLowering.step(self, loop)
            pairs = zip(loop.results, loop.regions[0].yields[1:], strict=True)
            self._emit_wait([result for result, value in pairs if value.op in carried], 0)
            for staged in self._read_past_trip(carried):
                self.rings.release(
                    staged.ring, self.rings.acquired_earlier(staged.ring, 1), self.leader
                )
            return [part for result in loop.results for part in self.registers[result]]

        results = b.if_(b.op("lt", 0, self.scalar(loop.args[0])), run, lambda: initial)
        self.registers.update(zip(loop.results, self._grouped(results, loop.results), strict=True))
        self.converted = converted


def _source_of(factor: Factor | WrittenFactor | None) -> str:
    if not isinstance(factor, Factor):
        return "registers" + ", through shared memory" * bool(factor)
    is_gathered = isinstance(factor.staged.copy, RowGather)
    return f"a ring of {factor.staged.ring.depth}" + " (gathered)" * is_gathered


def _part(values: Sequence[Value], n: int, parts: int) -> Sequence[Value]:
    size = len(values) // parts
    return values[n * size :][:size]
