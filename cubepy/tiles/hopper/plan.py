"""Decides which products use `wgmma`, which loads use the TMA, and which loads share a ring buffer.

The producer computes no tiles. So a load can use the TMA only if its address, and the loops and
branches around it, depend on no tile.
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
from cubepy.ir.nodes import UNBOUNDED, Function, Op, deciders
from cubepy.ir.notes import Declined
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.tiles import is_padded
from cubepy.ir.warpgroups import GROUP_ROWS, PANEL_ALIGNMENT, Panels
from cubepy.support.arithmetic import round_up
from cubepy.tiles.core.varying_bits import VaryingBits, external_operands
from cubepy.tiles.hopper.ring_buffers import RingBuffer
from cubepy.tiles.hopper.tma_regions import TmaRegion, find_tma_region
from cubepy.tiles.matmul.direct_loads import DirectLoad, find_direct_load

_MOST_COLUMNS = 256


@dataclass(eq=False)
class TmaLoad:
    load: Op
    region: TmaRegion
    # What reads its stage. For a reader in an inner loop or branch, that loop or branch is listed.
    readers: list[Op] = field(default_factory=list)
    ring: RingBuffer = field(init=False)


class Factor(NamedTuple):
    """An operand that `wgmma` reads from a ring buffer."""

    source: DirectLoad
    region: TmaRegion
    panels: Panels


class Product(NamedTuple):
    step: Instruction
    left: Factor | None  # None if it comes from registers
    right: Factor


def producer_can_run(op: Op) -> bool:
    """Whether it is control flow, scalar arithmetic, or a load of memory that never changes."""
    if op.name == "load":
        return op.buffer.invariant
    return bool(op.regions) or (is_pure(op) and not op.name.startswith("tile_"))


class WarpgroupPlan:
    def __init__(self, function: Function, target: Target, products: Sequence[Op]) -> None:
        self.function, self.target = function, target
        self.varying_bits, self.uses = VaryingBits(function), count_uses(function)
        self._unknown = varying_values(function, lambda op: not producer_can_run(op))
        self._order = {op: n for n, op in enumerate(function.walk())}
        self._parents = {
            inner: op for op in self._order for region in op.regions for inner in region.ops
        }
        self._homes = {op: region for region in function.regions() for op in region.ops}
        self.products: dict[Op, Product] = {}
        self.declined: list[Declined] = []
        self.groups = 0  # consumer warpgroups: one or two
        for op in sorted(products, key=lambda op: -op.attrs["left"][ROWS]):
            try:
                product, rows = self._product(op), op.attrs["left"][ROWS]
                self.groups = self.groups or 1 + (rows > GROUP_ROWS)
                if rows < self.groups * GROUP_ROWS:
                    raise Declined("it has fewer rows than the kernel's other products", op)
                self.products[op] = product
            except Declined as declined:
                self.declined.append(declined)
        self.tma_loads: dict[Op, TmaLoad] = {}
        for op, product in self.products.items():
            for source, region, _ in filter(None, product[1:]):
                tma_load = self.tma_loads.setdefault(source.load, TmaLoad(source.load, region))
                home = self._homes[source.load]
                tma_load.readers += [o for o in (op, *self.enclosing(op)) if self._homes[o] is home]
        self.skipped_ops = self._skipped_ops()
        loops = {
            outer for op in self.products for outer in self.enclosing(op) if outer.name == "loop"
        }
        for op in self._order:
            if not loops.isdisjoint(self.enclosing(op)) and (own := self._region_for_registers(op)):
                self.tma_loads.setdefault(op, TmaLoad(op, own)).readers.append(op)
        self.carried = {op: self._carried(op) for op in self._order if op.name == "loop"}
        self.rings = self._rings()
        self.ping_pong = self._ping_pong()

    def enclosing(self, op: Op) -> list[Op]:
        """The loops and branches that hold it, from the innermost."""
        parent = self._parents.get(op)
        return [parent, *self.enclosing(parent)] if parent else []

    def control_flow(self) -> list[Op]:
        """The loops and branches that hold TMA loads."""
        return list(
            dict.fromkeys(outer for load in self.tma_loads for outer in self.enclosing(load))
        )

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
        right, left = self._factor(op, ROWS), None
        with contextlib.suppress(Declined):
            left = self._factor(op, COLUMNS)
        return Product(step, left, right)

    def _factor(self, op: Op, summed: int) -> Factor:
        """The left operand if `summed` is COLUMNS, or the right one if it is ROWS."""
        value, shape = op.args[summed == ROWS], op.attrs["right" if summed == ROWS else "left"]
        source = find_direct_load(value, self.uses)
        behind = [source.loaded_axis(axis) for axis in (ROWS, COLUMNS)] if source else []
        sizes = [source.load.attrs["shape"][axis] for axis in behind if source and axis]
        if source is None or sizes != list(shape[-2:]):
            raise Declined(
                "the right factor must be loaded, with zeros for padding, from a tensor that the "
                "kernel does not write",
                op,
            )
        if not self._producer_can_locate(source.load):
            raise Declined("where or when this tile is loaded depends on another", source.load)
        if not (region := find_tma_region(source.load)):
            raise Declined(
                "the TMA needs whole axes of an argument: one of stride 1, and the others' "
                "strides and the address in multiples of 16 bytes; and a tile of lines in "
                "multiples of 8, each a multiple of 32 bytes long",
                source.load,
            )
        along_depth = behind[summed] == region.inner
        if not along_depth and value.type.bits != 16:
            raise Declined(f"{value.type} must be contiguous along the summed axis", source.load)
        return Factor(source, region, Panels(region.shape[0], region.map.width, along_depth))

    def _region_for_registers(self, op: Op) -> TmaRegion | None:
        """For a load that no `wgmma` reads. The TMA can prefetch it all the same."""
        if (
            op.name != "tile_load"
            or op in self.skipped_ops
            or not find_direct_load(op.result, self.uses)
        ):
            return None
        region = find_tma_region(op)
        return (
            region
            if region and not any(map(is_padded, region.shape)) and self._producer_can_locate(op)
            else None
        )

    def _producer_can_locate(self, load: Op) -> bool:
        needed = [*load.args]
        for outer in self.enclosing(load):
            needed += deciders(outer)
            if outer.args[0] is UNBOUNDED:  # a fault would end it
                checks = [op for op in self._order if op.name == "check"]
                needed += [v for op in checks for v in op.args]
                needed += [v for op in checks for o in self.enclosing(op) for v in deciders(o)]
        return self._unknown.isdisjoint(needed)

    def _skipped_ops(self) -> set[Op]:
        """The loads and relabels whose tiles no unit needs to hold."""
        left = self.uses.copy()
        chains = set[Op]()
        for op, product in self.products.items():
            for value, factor in zip(op.args, product[1:], strict=False):
                if factor:
                    left[value] -= 1
                    chains.update([factor.source.load, *factor.source.relabels])
        for op in sorted(chains, key=self._order.__getitem__, reverse=True):
            left[op.args[0]] -= op.name == "tile_relabel" and not left[op.result]
        return {op for op in chains if not left[op.result]}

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
        """Finds trips with two products and other work between them, such as attention's softmax.

        It maps the second product to the first. The two warpgroups take turns at the work between,
        so that one's products run while the other does it. Neither may then wait for a stage that
        the other releases only in its own turn, so the trip must not use a ring twice.
        """
        found = {}
        for (body,) in (loop.regions for loop in self.carried if self.groups == 2):
            ops = [
                op
                for op in body.walk()
                if op.name == "tile_mma" or self.varying_bits.is_uniform_control_flow(op)
            ]
            rings = [self.tma_loads[op].ring for op in body.ops if op in self.tma_loads]
            if len(ops) == 2 and self.products.keys() >= set(ops) and len(set(rings)) == len(rings):
                derived = {ops[0].result}
                for op in body.ops:
                    derived.update(
                        op.results if derived.intersection(external_operands(op)) else ()
                    )
                if ops[1].args[0] in derived:
                    found[ops[1]] = ops[0]
        return found

    def last_reader(self, tma_load: TmaLoad) -> Op:
        return max(tma_load.readers, key=self._order.__getitem__)

    def is_read_past_trip(self, tma_load: TmaLoad) -> bool:
        reader = self.last_reader(tma_load)
        return reader in self._parents and reader in self.carried.get(self._parents[reader], ())

    def _rings(self) -> list[RingBuffer]:
        """Loads of one kind of tile share a ring, unless their tiles are needed at once."""
        ends: dict[RingBuffer, tuple[object, int]] = {}
        for tma_load in sorted(self.tma_loads.values(), key=lambda each: self._order[each.load]):
            kind, size = (tma_load.region.map, tma_load.region.shape), tma_load.region.bytes
            first, reader = tma_load.load, self.last_reader(tma_load)
            if outlasts := self.is_read_past_trip(tma_load):
                first = reader = self._parents[reader]
            free = [r for r, (k, end) in ends.items() if k == kind and end < self._order[first]]
            ring = tma_load.ring = free[0] if free else RingBuffer(round_up(size, PANEL_ALIGNMENT))
            ring.depth = max(ring.depth, 1 + outlasts)
            ring.in_loop |= any(outer.name == "loop" for outer in self.enclosing(tma_load.load))
            ends[ring] = kind, max(map(self._order.__getitem__, reader.walk()))
        return list(ends)
