"""Plans the products that warpgroups do, and the streams of tiles that feed them.

A load can be streamed if a unit that sees no tile can tell when it happens and where it reads.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubepy.analysis.uniformity import varying_values
from cubepy.analysis.uses import count_uses
from cubepy.ir.mma.matrices import COLUMNS, ROWS, Instruction, instruction_for
from cubepy.ir.nodes import UNBOUNDED, Function, Op, deciders
from cubepy.ir.notes import Declined
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.tiles import is_padded
from cubepy.ir.warpgroups import GROUP_ROWS, PANEL_ALIGNMENT, Panels
from cubepy.tiles.hopper.rings import Ring
from cubepy.tiles.hopper.tma_regions import Box, find_box
from cubepy.tiles.matmul.operands import Source, find_source
from cubepy.tiles.variation import Variation, inputs

_MOST_COLUMNS = 256


@dataclass(eq=False)
class Stream:
    load: Op
    box: Box
    # The operations of the load's own region that are, or hold, those that read its stage.
    readers: list[Op] = field(default_factory=list)
    ring: Ring = field(init=False)


class Factor(NamedTuple):
    source: Source
    box: Box
    panels: Panels


class Product(NamedTuple):
    step: Instruction
    left: Factor | None  # None if it comes from registers
    right: Factor


def is_known_ahead(op: Op) -> bool:
    """Whether the unit that fills the rings can do it too."""
    if op.name == "load":
        return op.buffer.invariant
    return bool(op.regions) or (is_pure(op) and not op.name.startswith("tile_"))


class Plan:
    def __init__(self, function: Function, target: Target, products: Sequence[Op]) -> None:
        self.function, self.target = function, target
        self.variation, self.uses = Variation(function), count_uses(function)
        self._unknown = varying_values(function, lambda op: not is_known_ahead(op))
        self._order = {op: n for n, op in enumerate(function.walk())}
        self._parents = {
            inner: op for op in self._order for region in op.regions for inner in region.ops
        }
        self._homes = {op: region for region in function.regions() for op in region.ops}
        self.products: dict[Op, Product] = {}
        self.declined: list[Declined] = []
        self.groups = 0
        for op in sorted(products, key=lambda op: -op.attrs["left"][ROWS]):
            try:
                product, rows = self._product(op), op.attrs["left"][ROWS]
                self.groups = self.groups or 1 + (rows > GROUP_ROWS)
                if rows < self.groups * GROUP_ROWS:
                    raise Declined("it has fewer rows than the kernel's other products", op)
                self.products[op] = product
            except Declined as declined:
                self.declined.append(declined)
        self.streams: dict[Op, Stream] = {}
        for op, product in self.products.items():
            for source, box, _ in filter(None, product[1:]):
                stream = self.streams.setdefault(source.load, Stream(source.load, box))
                home = self._homes[source.load]
                stream.readers += [o for o in (op, *self.around(op)) if self._homes[o] is home]
        self.absorbed = self._absorbed()
        loops = {outer for op in self.products for outer in self.around(op) if outer.name == "loop"}
        for op in self._order:
            if not loops.isdisjoint(self.around(op)) and (own := self._box_for_units(op)):
                self.streams.setdefault(op, Stream(op, own)).readers.append(op)
        self.carried = {op: self._carried(op) for op in self._order if op.name == "loop"}
        self.rings = self._rings()
        self.turns = self._turns()

    def around(self, op: Op) -> list[Op]:
        """The loops and branches that hold it, from the innermost."""
        parent = self._parents.get(op)
        return [parent, *self.around(parent)] if parent else []

    def steering(self) -> list[Op]:
        """The loops and branches that hold streamed loads."""
        return list(dict.fromkeys(outer for load in self.streams for outer in self.around(load)))

    def _product(self, op: Op) -> Product:
        (*batch, rows, depth), (*others, _, columns) = op.attrs["left"], op.attrs["right"]
        step = instruction_for(self.target, op.args[0].type, op.args[1].type, op.attrs["tf32"])
        if step is None or step.result_type is not op.result.type:
            raise Declined("they take f16, bf16 or tf32 summed in f32, and bytes in i32", op)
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
        """The left one is summed along its columns, and the right along its rows."""
        value, shape = op.args[summed == ROWS], op.attrs["right" if summed == ROWS else "left"]
        source = find_source(value, self.uses)
        behind = [source.axis_behind(axis) for axis in (ROWS, COLUMNS)] if source else []
        sizes = [source.load.attrs["shape"][axis] for axis in behind if source and axis]
        if source is None or sizes != list(shape[-2:]):
            raise Declined(
                "the right factor must be loaded, with zeros for padding, from a tensor that the "
                "kernel does not write",
                op,
            )
        if not self._is_foreseen(source.load):
            raise Declined("where or when this tile is loaded depends on another", source.load)
        if not (box := find_box(source.load)):
            raise Declined(
                "the copy engine needs whole axes of an argument: one of stride 1, and the others' "
                "strides and the address in multiples of 16 bytes; and a tile of lines in "
                "multiples of 8, each a multiple of 32 bytes long",
                source.load,
            )
        along_depth = behind[summed] == box.inner
        if not along_depth and value.type.bits != 16:
            raise Declined(f"{value.type} must be contiguous along the summed axis", source.load)
        return Factor(source, box, Panels(box.shape[0], box.map.width, along_depth))

    def _box_for_units(self, op: Op) -> Box | None:
        """For a load whose tile the units need. It too can arrive ahead of its trip."""
        if op.name != "tile_load" or op in self.absorbed or not find_source(op.result, self.uses):
            return None
        box = find_box(op)
        return box if box and not any(map(is_padded, box.shape)) and self._is_foreseen(op) else None

    def _is_foreseen(self, load: Op) -> bool:
        needed = [*load.args]
        for outer in self.around(load):
            needed += deciders(outer)
            if outer.args[0] is UNBOUNDED:  # a fault would end it
                checks = [op for op in self._order if op.name == "check"]
                needed += [v for op in checks for v in op.args]
                needed += [v for op in checks for o in self.around(op) for v in deciders(o)]
        return self._unknown.isdisjoint(needed)

    def _absorbed(self) -> set[Op]:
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
        """The products that need not end with their trip: only the next trip's adds to them."""
        (body,), found = loop.regions, []
        for param, value in zip(body.params[1:], body.yields[1:], strict=True):
            chain = []
            while value.op in self.products and self.uses[value] == 1:
                assert value.op is not None
                if self._homes[value.op] is not body or not self.products[value.op].left:
                    break
                chain.append(value.op)
                value = value.op.args[2]
            if value is param and self.uses[param] == 1:
                found += chain
        # Products end in their order, so one that must end takes all those before it along.
        last = [op for op in body.ops if op in self.products or self.variation.steers(op)]
        while last and not set(last) <= set(found):
            last.pop(0)
        return last

    def _turns(self) -> dict[Op, Op]:
        """Each product that ends the work on another's result, in a trip that has only those two.

        While one warpgroup does that work, the other's products can run. Neither may then wait for
        a stage that the other gives up only in its turn, so no ring may serve the trip twice.
        """
        found = {}
        for (body,) in (loop.regions for loop in self.carried if self.groups == 2):
            ops = [op for op in body.walk() if op.name == "tile_mma" or self.variation.steers(op)]
            rings = [self.streams[op].ring for op in body.ops if op in self.streams]
            if len(ops) == 2 and self.products.keys() >= set(ops) and len(set(rings)) == len(rings):
                derived = {ops[0].result}
                for op in body.ops:
                    derived.update(op.results if derived.intersection(inputs(op)) else ())
                if ops[1].args[0] in derived:
                    found[ops[1]] = ops[0]
        return found

    def last_reader(self, stream: Stream) -> Op:
        return max(stream.readers, key=self._order.__getitem__)

    def outlasts_trip(self, stream: Stream) -> bool:
        reader = self.last_reader(stream)
        return reader in self._parents and reader in self.carried.get(self._parents[reader], ())

    def _rings(self) -> list[Ring]:
        """Loads of one kind of tile share a ring, unless their tiles are needed at once."""
        ends: dict[Ring, tuple[object, int]] = {}
        for stream in sorted(self.streams.values(), key=lambda each: self._order[each.load]):
            kind, size = (stream.box.map, stream.box.shape), stream.box.bytes
            first, reader = stream.load, self.last_reader(stream)
            if outlasts := self.outlasts_trip(stream):
                first = reader = self._parents[reader]
            free = [r for r, (k, end) in ends.items() if k == kind and end < self._order[first]]
            ring = stream.ring = free[0] if free else Ring(size + -size % PANEL_ALIGNMENT)
            ring.depth = max(ring.depth, 1 + outlasts)
            ring.in_loop |= any(outer.name == "loop" for outer in self.around(stream.load))
            ends[ring] = kind, max(map(self._order.__getitem__, reader.walk()))
        return list(ends)
