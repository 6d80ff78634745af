"""Decides which products use `wgmma`, which loads the producer makes, and which share a ring.

The producer has no tiles but indexes. So it can make a load only if the address, and the loops and
branches around it, depend on no other tile.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubepy.analysis.uniformity import varying_values
from cubepy.analysis.uses import count_uses
from cubepy.ir.mma import COLUMNS, ROWS, Instruction, instruction_for
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region, Value, deciders
from cubepy.ir.notes import Declined
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.tiles import is_padded
from cubepy.ir.warpgroups import GROUP_ROWS, GROUP_UNITS, PANEL_ALIGNMENT, Panels
from cubepy.support.arithmetic import ceil_log2, round_up
from cubepy.tiles.core.row_gathers import RowGather
from cubepy.tiles.core.varying_bits import VaryingBits, external_operands
from cubepy.tiles.hopper.panels import PanelTile
from cubepy.tiles.hopper.ring_buffers import RingBuffer
from cubepy.tiles.hopper.tma_regions import TmaRegion, find_tma_region
from cubepy.tiles.hopper.written_factors import WrittenFactor
from cubepy.tiles.matmul.direct_loads import DirectLoad, find_direct_load, unneeded_ops

_MOST_COLUMNS = 256


@dataclass(eq=False)
class StagedLoad:
    """A load that the producer makes, into a stage of a ring buffer."""

    load: Op
    tile: PanelTile
    copy: TmaRegion | RowGather
    # What reads its stage. For a reader in an inner loop or branch, that loop or branch is listed.
    readers: list[Op] = field(default_factory=list)
    ring: RingBuffer = field(init=False)


class Factor(NamedTuple):
    """An operand that `wgmma` reads from a stage."""

    staged: StagedLoad
    panels: Panels


class Product(NamedTuple):
    step: Instruction
    left: Factor | None  # None if it comes from registers
    right: Factor | WrittenFactor


def producer_can_run(op: Op) -> bool:
    """Whether it is control flow, scalar arithmetic, or a load of memory that never changes."""
    if op.name == "load":
        return op.buffer.invariant
    return bool(op.regions) or (is_pure(op) and not op.name.startswith("tile_"))


def _only_computes(op: Op) -> bool:
    return all(x.name == "if" or (is_pure(x) and x.name != "tile_mma") for x in op.walk())


class WarpgroupPlan:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.varying_bits, self.uses = VaryingBits(function), count_uses(function)
        self._unknown = varying_values(function, lambda op: not producer_can_run(op))
        self._order = {op: n for n, op in enumerate(function.walk())}
        self._parents = {
            inner: op for op in self._order for region in op.regions for inner in region.ops
        }
        self._homes = {op: region for region in function.regions() for op in region.ops}
        self._homes_of_values = {
            value: region
            for region in function.regions()
            for value in (*region.params, *(x for op in region.ops for x in op.results))
        }
        # Of the branches that only compute. Products whose results they do not use run on.
        self.arithmetic_arms = {
            arm for op in self._order if _only_computes(op) for arm in op.regions
        }
        self._candidates: dict[Op, StagedLoad] = {}
        self.products: dict[Op, Product] = {}
        self.declined: list[Declined] = []
        self.groups = 0  # consumer warpgroups: one or two
        self.all_products = [op for op in self._order if op.name == "tile_mma"]
        for op in sorted(self.all_products, key=lambda op: -op.attrs["left"][ROWS]):
            try:
                product, rows = self._product(op), op.attrs["left"][ROWS]
                self.groups = self.groups or 1 + (rows > GROUP_ROWS)
                if rows < self.groups * GROUP_ROWS:
                    raise Declined("it has fewer rows than the kernel's other products", op)
                self.products[op] = product
            except Declined as declined:
                self.declined.append(declined)
        self.staged: dict[Op, StagedLoad] = {}
        self.written: list[WrittenFactor] = []
        operands = []
        for op, product in self.products.items():
            for value, factor in zip(op.args, product[1:], strict=False):
                if isinstance(factor, WrittenFactor):
                    self.written.append(factor)
                elif factor:
                    self.staged[factor.staged.load] = factor.staged
                    factor.staged.readers.append(self._around(op, self._homes[factor.staged.load]))
                    operands.append(value)
        self.skipped_ops = unneeded_ops(function, self.uses, self.varying_bits, operands)
        loops = {
            outer for op in self.products for outer in self.enclosing(op) if outer.name == "loop"
        }
        for op in self._order:
            if not loops.isdisjoint(self.enclosing(op)) and (own := self._region_for_registers(op)):
                self.staged.setdefault(op, StagedLoad(op, own.tile, own)).readers.append(op)
        self.carried = {op: self._carried(op) for op in self._order if op.name == "loop"}
        self.rings = self._rings()
        self.ping_pong = self._ping_pong()

    def enclosing(self, op: Op) -> list[Op]:
        """The loops and branches that hold it, from the innermost."""
        parent = self._parents.get(op)
        return [parent, *self.enclosing(parent)] if parent else []

    def _around(self, op: Op, region: Region) -> Op:
        """The operation of that region which is or holds this one."""
        return next(outer for outer in (op, *self.enclosing(op)) if self._homes[outer] is region)

    def control_flow(self) -> list[Op]:
        """The loops and branches that hold staged loads."""
        return list(dict.fromkeys(outer for load in self.staged for outer in self.enclosing(load)))

    def gathers(self) -> list[RowGather]:
        return [each.copy for each in self.staged.values() if isinstance(each.copy, RowGather)]

    def interrupts_products(self, op: Op) -> bool:
        """Whether it is a loop or branch before which all products must have finished."""
        is_uniform = self.varying_bits.is_uniform_control_flow(op)
        return is_uniform and op.regions[0] not in self.arithmetic_arms

    def _product(self, op: Op) -> Product:
        (*batch, rows, depth), (*others, _, columns) = op.attrs["left"], op.attrs["right"]
        step = instruction_for(self.target, op.args[0].type, op.args[1].type, op.attrs["tf32"])
        if step is None or step.result_type is not op.result.type:
            raise Declined("they sum fp8, f16, bf16 or tf32 in f32, and i8 or u8 in i32", op)
        column_step = 8 if step.left_type.is_float else 16
        fits = rows >= GROUP_ROWS and columns <= _MOST_COLUMNS and math.prod(batch + others) == 1
        if not fits or is_padded(rows) or depth % step.depth or columns % column_step:
            raise Declined(
                f"they take one matrix of 64, 128 or 256 rows, with up to {_MOST_COLUMNS} columns "
                f"in steps of {column_step}, and a summed axis in steps of {step.depth}",
                op,
            )
        left = None
        with contextlib.suppress(Declined):
            left = self._factor(op, COLUMNS)
        if find_direct_load(op.args[1], self.uses, self.varying_bits):
            return Product(step, left, self._factor(op, ROWS))
        if not left and find_direct_load(op.args[0], self.uses, self.varying_bits):
            self._factor(op, COLUMNS)  # raises: `mma.sync` has a pipeline for that load
        # Otherwise too little would overlap, and several cubes with `mma.sync` are faster.
        in_loop = any(outer.name == "loop" for outer in self.enclosing(op))
        if not in_loop or not (left or rows > GROUP_ROWS):
            raise Declined(
                "with a right factor that is computed, the product must be in a loop, and have a "
                "loaded left factor or 128 rows or more",
                op,
            )
        home = self._homes_of_values.get(op.args[1], self.function.body)
        return Product(step, left, WrittenFactor(op, self._around(op, home)))

    def _factor(self, op: Op, summed: int) -> Factor:
        """The left operand if `summed` is COLUMNS, or the right one if it is ROWS."""
        value, shape = op.args[summed == ROWS], op.attrs["right" if summed == ROWS else "left"]
        source = find_direct_load(value, self.uses, self.varying_bits)
        behind = [source.loaded_axis(axis) for axis in (ROWS, COLUMNS)] if source else []
        sizes = [source.shape[axis] for axis in behind if source and axis]
        if source and source.gather:
            shape = [1 << ceil_log2(size) for size in shape]
        if source is None or sizes != list(shape[-2:]):
            raise Declined("a loaded factor may be transposed, but its axes must stay whole", op)
        staged = self._candidates.get(source.load) or self._staged_load(source)
        self._candidates[source.load], tile = staged, staged.tile
        along_depth = behind[summed] == tile.inner
        if not along_depth and value.type.bits != 16:
            raise Declined(f"{value.type} must be contiguous along the summed axis", source.load)
        return Factor(staged, Panels(tile.rows, tile.width, along_depth))

    def _staged_load(self, source: DirectLoad) -> StagedLoad:
        load, gather, shape = source.load, source.gather, source.shape
        if not self._producer_can_locate(load, gather.scalars if gather else load.args):
            raise Declined("where or when this tile is loaded depends on another", load)
        if gather:
            outer = gather.bits[-1][0]
            tile = PanelTile(load.result.type, -1, outer, shape[outer], shape[-1])
            if not tile.width:
                raise Declined("gathered rows must be 32 bytes long or more", load)
            return StagedLoad(load, tile, gather)
        if not (region := find_tma_region(load, self.target)):
            raise Declined(
                "the TMA needs an axis of stride 1, with the other strides and the address in "
                "multiples of 16 bytes, as must be any bounds along that axis that the kernel "
                "sets; and a tile of lines in multiples of 8, each a multiple of 32 bytes long",
                load,
            )
        return StagedLoad(load, region.tile, region)

    def _region_for_registers(self, op: Op) -> TmaRegion | None:
        """For a load that no `wgmma` reads. The TMA can prefetch it all the same."""
        if (
            op.name != "tile_load"
            or op in self.skipped_ops
            or not find_direct_load(op.result, self.uses)
        ):
            return None
        region = find_tma_region(op, self.target)
        if not region or is_padded(region.tile.rows) or is_padded(region.tile.length):
            return None
        return region if self._producer_can_locate(op, op.args) else None

    def _producer_can_locate(self, load: Op, operands: Sequence[Value]) -> bool:
        needed = [*operands]
        for outer in self.enclosing(load):
            needed += deciders(outer)
            if outer.args[0] is UNBOUNDED:  # a fault would end it
                checks = [op for op in self._order if op.name == "check"]
                needed += [v for op in checks for v in op.args]
                needed += [v for op in checks for o in self.enclosing(op) for v in deciders(o)]
        return self._unknown.isdisjoint(needed)

    def _carried(self, loop: Op) -> list[Op]:
        """The products that may still be running when the next trip of the loop starts.

        Nothing reads their results but the next trip's products, which add to them.
        """
        (body,), found = loop.regions, []
        for param, value in zip(body.params[1:], body.yields[1:], strict=True):
            chain = []
            while value.op in self.products and self.uses[value] == 1:
                assert value.op is not None
                step, left, _ = self.products[value.op]
                if self._homes[value.op] is not body or not left or step.left_type.is_fp8:
                    break
                chain.append(value.op)
                value = value.op.args[2]
            if value is param and self.uses[param] == 1:
                found += chain
        # Products complete in order, so to wait for one is to wait for all those before it.
        last = [
            op
            for op in body.ops
            if op in self.products or self.varying_bits.is_uniform_control_flow(op)
        ]
        while last and not set(last) <= set(found):
            last.pop(0)
        return last

    def _ping_pong(self) -> dict[Op, Op]:
        """Finds trips with work between their products, such as attention's softmax.

        Some products come first, and the left factors of all the others are computed from their
        results. It maps the last of the second kind to the last of the first. The two warpgroups
        take turns at the work between, so that one's products run while the other does it. Neither
        may then wait for a stage that the other releases only in its own turn, so the trip must not
        use a ring twice.
        """
        found = {}
        for (body,) in (loop.regions for loop in self.carried if self.groups == 2):
            ops = [
                op for op in body.walk() if op.name == "tile_mma" or self.interrupts_products(op)
            ]
            rings = [self.staged[op].ring for op in body.ops if op in self.staged]
            if not self.products.keys() >= set(ops) or len(set(rings)) < len(rings):
                continue
            derived = {op.result for op in ops}
            for op in body.ops:
                derived.update(op.results if derived.intersection(external_operands(op)) else ())
            first = [op for op in ops if op.args[0] not in derived]
            if first and first == ops[:-1][: len(first)]:
                found[ops[-1]] = first[-1]
        return found

    def last_reader(self, staged: StagedLoad) -> Op:
        return max(staged.readers, key=self._order.__getitem__)

    def is_read_past_trip(self, staged: StagedLoad) -> bool:
        reader = self.last_reader(staged)
        return reader in self._parents and reader in self.carried.get(self._parents[reader], ())

    def _rings(self) -> list[RingBuffer]:
        """Loads of one kind of tile share a ring, unless their tiles are needed at once."""
        ends: dict[RingBuffer, tuple[object, int]] = {}
        for staged in sorted(self.staged.values(), key=lambda each: self._order[each.load]):
            copy, tile = staged.copy, staged.tile
            size, kind = round_up(tile.bytes, PANEL_ALIGNMENT), object()
            # To share the smallest stages would save little, and might prevent ping-pong.
            if isinstance(copy, TmaRegion) and size > PANEL_ALIGNMENT:
                kind = copy.map, tile.rows, tile.length
            first, reader = staged.load, self.last_reader(staged)
            if outlasts := self.is_read_past_trip(staged):
                first = reader = self._parents[reader]
            free = [r for r, (k, end) in ends.items() if k == kind and end < self._order[first]]
            ring = staged.ring = free[0] if free else RingBuffer(size)
            ring.fillers = 1 if isinstance(copy, TmaRegion) else GROUP_UNITS
            ring.depth = max(ring.depth, 1 + outlasts)
            ring.in_loop |= any(outer.name == "loop" for outer in self.enclosing(staged.load))
            ends[ring] = kind, max(map(self._order.__getitem__, reader.walk()))
        for factor in self.written:
            outlasts = factor.reader in self.carried.get(
                self._parents.get(factor.reader, factor.reader), ()
            )
            factor.ring.depth = 2 + outlasts
        return [*ends, *(factor.ring for factor in self.written)]
