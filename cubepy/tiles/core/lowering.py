"""Rewrites a tile kernel for units. Each tile becomes the values that one unit holds of it.

x = tile_load @x, ..., shape=(1024,)        a, b, c, d = x[4u], x[4u + 1], ...
y = mul x, 2.0                        ->    e, f, g, h = x[4u + 512], ...
s = tile_reduce y, add                      s = (2a + 2b + ... + 2h), summed over the units
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from cubepy.analysis.expressions import build
from cubepy.analysis.uses import count_uses
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import ceil_quotient
from cubepy.ir.facts import Grid
from cubepy.ir.layouts import Layout
from cubepy.ir.nodes import TRUE, Function, Op, Region, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of, is_padded
from cubepy.mapping.collectives import Collective
from cubepy.mapping.lane_swaps import in_longer_runs
from cubepy.mapping.unit_groups import UnitGroup
from cubepy.tiles.core.gathers import aligned_runs, in_runs
from cubepy.tiles.core.global_memory import Window, load_tile, store_tile, widest_run, window_of
from cubepy.tiles.core.layout_assignment import LayoutAssignment
from cubepy.tiles.core.matmul_interface import MatmulLowering
from cubepy.tiles.core.varying_bits import external_operands
from cubepy.transforms.positions import logical_position

_SMALL_SCRATCH = 4608  # bytes
_SHARED_CUBE_UNITS = 256  # in a cube that holds several small instances


def instances_along(b: Builder, logical: Grid, axis: int) -> Value:
    """The launch's extent, unless the scheduler wrote the kernel and counts its instances."""
    if logical.cubes:
        return build(b, logical.cubes[axis])
    return b.launch_param(logical, "extent", axis)


def _grid(logical: Grid, target: Target, unit_bits: int, alone: bool) -> Grid:
    """The grid that is launched. Unless they must be `alone`, small instances share a cube."""
    fill = min(
        target.plane if target.plane and target.has("simd") else _SHARED_CUBE_UNITS,
        target.max_units,
    )
    # The debugger would take the idle instances of the last cube for units that miss a barrier.
    instances = (
        1 if alone or unit_bits >= 7 or target.has("debugger") else max(fill >> unit_bits, 1)
    )
    folded = (
        logical.folded
        or not logical.small
        or (target.max_count[0] < 2**31 - 1 and not target.has("export"))
    )
    return Grid(
        (instances << unit_bits, 1, 1),
        logical.rank,
        logical.small,
        folded=folded,
        covers=(instances, 1, 1),
        tiled=True,
        cubes=logical.cubes and (ceil_quotient(logical.cubes[0], instances), *logical.cubes[1:]),
    )


class TileLowering:
    """With `low_memory`, an earlier attempt ran out of shared memory."""

    def __init__(
        self, function: Function, target: Target, matmuls: MatmulLowering, low_memory: bool
    ) -> None:
        self.function, self.matmuls, self.b = function, matmuls, Builder()
        self.assignment = LayoutAssignment(function, target, matmuls)
        alone = low_memory or matmuls.shared_bytes > 0
        grid = _grid(function.grid, target, self.assignment.blocking.unit_bits, alone)
        self.grid = dataclasses.replace(grid, resident=matmuls.resident)
        left = min(target.shared_bytes, target.most_shared - matmuls.shared_bytes)
        target = dataclasses.replace(target, shared_bytes=left)
        budget = target.shared_bytes // 8 if low_memory else target.shared_bytes * 3 // 4
        if target.matrices and matmuls.shared_bytes:
            # Narrow factors have a scratch buffer beside the others', and two cubes should fit.
            budget = min(budget // 2, _SMALL_SCRATCH)
        self.units = UnitGroup(
            self.b, self.grid, target, self.assignment.blocking.unit_bits, budget
        )
        self.uses = count_uses(function)
        self.registers: dict[Value, list[Value]] = {}  # a unit's share of each tile, in its layout
        # Tiles that the present region has already converted to another layout.
        self.converted: dict[tuple[Value, Layout], list[Value]] = {}

    def run(self) -> Function:
        b = self.b
        self.index = [b.position(self.grid, "cube", axis) for axis in range(3)]
        self.index[0] = b.op(
            "add", b.op("mul", self.index[0], self.units.instances), self.units.instance()
        )
        exists = b.op("lt", self.index[0], instances_along(b, self.function.grid, 0))
        b.if_(
            exists if self.units.instances > 1 else TRUE,
            lambda: self._region(self.function.body, []),
        )
        return dataclasses.replace(self.function, body=b.region, grid=self.grid)

    def layout(self, value: Value) -> Layout:
        return self.assignment.layouts.get(value) or self.assignment.blocking.layout(
            self.assignment.bits(value)
        )

    def fetch(self, value: Value, layout: Layout) -> list[Value]:
        """The tile's value in each register of this layout, converted if it has another."""
        if not (bits := self.assignment.bits(value)):
            return self.registers.get(value, [value]) * layout.size
        own = layout.within(bits)
        if (value, own) not in self.converted:
            if value in self.assignment.rematerialized and value.op:
                self.converted[value, own] = self._rematerialize(value.op, own)
            else:
                self.converted[value, own] = self.units.convert(
                    self.registers[value], self.layout(value), own
                )
        return self.units.convert(self.converted[value, own], own, layout)

    def scalar(self, value: Value) -> Value:
        """The new value for an old one that is not a tile."""
        return self.registers.get(value, [value])[0]

    def _rematerialize(self, op: Op, layout: Layout) -> list[Value]:
        if op.name == "tile_iota":
            return self.units.coordinates(layout, op.attrs["axis"])
        if op.name == "tile_relabel":
            return self.fetch(op.args[0], layout.before(op))
        return self._elementwise(op, layout)[0]

    def _elementwise(self, op: Op, layout: Layout) -> list[list[Value]]:
        """Repeats a scalar operation for each register. Gives a list for each result."""
        names, results = external_operands(op), []
        for operands in (
            zip(*(self.fetch(value, layout) for value in names), strict=True) if names else [()]
        ):
            copier = Rewriter(self.function, self.b)
            copier.values.update(zip(names, operands, strict=True))
            results.append(copier.copy(op))
        return [list(column) for column in zip(*results, strict=True)]

    def _region(self, region: Region, receivers: Sequence[Value]) -> list[Value]:
        """Lowers a region, and gives what it yields in the layouts of `receivers`."""
        outer, self.converted = self.converted, dict(self.converted)
        for op in region.ops:
            self.b.location = op.location or self.b.location
            self.step(op)
        self.end_region(region)
        yields = self._flattened(region.yields, receivers)
        self.converted = outer
        return yields

    def step(self, op: Op) -> None:
        """Lowers one operation."""
        if op not in self.matmuls.skipped_ops and self.assignment.rematerialized.isdisjoint(
            op.results
        ):
            self.registers.update(zip(op.results, self._lowered(op), strict=True))

    def end_region(self, region: Region) -> None:
        """A hook for subclasses. It runs after a region's operations, and before it yields."""

    def _flattened(self, values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        """The registers of all the values, each in its receiver's layout, as one list."""
        pairs = zip(values, receivers, strict=True)
        return [
            part for value, receiver in pairs for part in self.fetch(value, self.layout(receiver))
        ]

    def _grouped(self, flat: Sequence[Value], receivers: Sequence[Value]) -> list[list[Value]]:
        """The inverse of `_flattened`."""
        parts = iter(flat)
        return [[next(parts) for _ in range(self.layout(receiver).size)] for receiver in receivers]

    def _lowered(self, op: Op) -> list[list[Value]]:
        if self.assignment.is_uniform_control_flow(op):
            return self._if(op) if op.name == "if" else self._loop(op)
        if op.name == "position":
            return [[logical_position(self.b, self.function.grid, op, self.index)]]
        if "buffer" in op.attrs:
            self.order_access(op)
        if op.name == "tile_mma" or op in self.matmuls.own_ops:
            return self.matmuls.lower(self, op)
        if special := getattr(self, "_" + op.name, None) if not op.regions else None:
            return special(op)  # type: ignore[no-any-return]
        return self._elementwise(
            op, self.layout(op.result) if op.results else self.assignment.blocking.layout(())
        )

    def _if(self, op: Op) -> list[list[Value]]:
        before, after = self.units.unsynchronised, []

        def arm(region: Region) -> list[Value]:
            self.units.unsynchronised = list(before)
            yields = self._region(region, op.results)
            after.extend(self.units.unsynchronised)
            return yields

        results = self.b.if_(
            self.scalar(op.args[0]), lambda: arm(op.regions[0]), lambda: arm(op.regions[1])
        )
        self.units.unsynchronised = after
        return self._grouped(results, op.results)

    def _loop(self, op: Op) -> list[list[Value]]:
        (body,) = op.regions
        params = body.params[1:]
        accesses = [inner for inner in body.walk() if "buffer" in inner.attrs]
        before = self.units.unsynchronised + [
            (inner.buffer, "load" not in inner.name, None) for inner in accesses
        ]

        self._convert_invariants(body)
        initial, hooks = self._flattened(op.args[1:], params), self.matmuls.loop_hooks(self, op)

        def trip(number: Value, carried: list[Value]) -> list[Value]:
            self.registers.update(
                zip(body.params, [[number], *self._grouped(carried, params)], strict=True)
            )
            self.units.unsynchronised = list(before)
            hooks.begin_trip(number, carried[len(initial) :])
            yields = self._region(body, [TRUE, *params])
            return yields + hooks.end_trip(number, carried[len(initial) :])

        results = self.b.loop(self.scalar(op.args[0]), initial + hooks.enter(), trip)
        hooks.leave(results[len(initial) :])
        self.units.unsynchronised = before
        pairs = zip(self._grouped(results, params), params, op.results, strict=True)
        return [
            self.units.convert(values, self.layout(p), self.layout(r)) for values, p, r in pairs
        ]

    def _convert_invariants(self, body: Region) -> None:
        """Converts, just once, the tiles from before a loop that it needs in other layouts."""
        inside = {*body.params, *(value for op in body.walk() for value in op.results)}
        layouts = self.assignment.layouts
        for op in (op for op in body.ops if is_pure(op) and op not in self.matmuls.skipped_ops):
            layout, operands = layouts.get(op.results[0]), op.args
            if op.name == "tile_mma":
                layout = self.matmuls.operand_layout(op, 0, self.assignment.blocking)
                operands = op.args[:1]
            elif op.name.startswith("tile_"):
                continue
            for value in operands:
                if layout and value in layouts and value not in inside:
                    self.fetch(value, layout.within(self.assignment.bits(value)))

    def order_access(self, op: Op) -> None:
        """Emits a barrier if this access may conflict with one that another unit has made.

        An instance must see its own accesses in order, whichever of its units make them. Two
        accesses to the same window in the same layout need none: each unit meets only its own.
        """
        if op.buffer.invariant:
            return
        writes, place = "load" not in op.name, None
        if op.name in ("tile_load", "tile_store"):
            layout = self.assignment.operands[op] if writes else self.layout(op.result)
            place = None if None in layout.units else (op.buffer, layout, *op.args[1:])
        for buffer, wrote, earlier in self.units.unsynchronised:
            if (
                (writes or wrote)
                and buffer.may_overlap(op.buffer)
                and (not place or place != earlier)
            ):
                self.units.barrier()
                break
        self.units.unsynchronised.append((op.buffer, writes, place))

    def window(self, op: Op) -> Window:
        return window_of(self.b, op.attrs["shape"], [*map(self.scalar, op.args[1:])])

    # `_lowered` finds the methods below by their operations' names.

    def _tile_load(self, op: Op) -> list[list[Value]]:
        layout, padding = self.layout(op.result), self.scalar(op.args[0])
        packs = self.units.target.has_tensor_cores
        return [load_tile(self.units, op, self.window(op), layout, padding, packs)]

    def _tile_store(self, op: Op) -> list[list[Value]]:
        layout, window = self.assignment.operands[op], self.window(op)
        values, run = self.fetch(op.args[0], layout), widest_run(op, window.offset, window.strides)
        store_tile(self.units, op, window, *in_longer_runs(self.units, layout, values, run))
        return []

    def _each_item(self, op: Op, layout: Layout, is_allowed: Value = TRUE) -> list[Value]:
        """A load, store or atomic for each register."""
        b, attrs = self.b, {k: v for k, v in op.attrs.items() if k != "shape"}
        indexes, masks, *values = (self.fetch(arg, layout) for arg in op.args)
        masks, types = (
            [b.op("and", mask, is_allowed) for mask in masks],
            [x.type for x in op.results],
        )

        def access(masks: Sequence[Value]) -> list[Value]:
            items = zip(indexes, masks, *values, strict=True)
            return [x for item in items for x in b.emit(op.name, [*item], types, **attrs)]

        runs = None if op.name == "atomic" else aligned_runs(op, indexes)
        return in_runs(b, runs, masks, access) if runs else access(masks)

    def _load(self, op: Op) -> list[list[Value]]:
        layout = self.layout(op.results[0])
        if len(op.results) > 1 or layout.size == 1:
            return self._elementwise(op, layout)
        return [self._each_item(op, layout)]

    def _store(self, op: Op) -> list[list[Value]]:
        """Stores and atomics happen once for each element, however many units hold it."""
        layout = self.assignment.operands[op]
        found = self._each_item(op, layout, self.units.owns(layout))
        if found and None in layout.units and op.result in self.uses:
            found = self.units.from_owners(found, layout)
        return [found] * len(op.results)

    _atomic = _store

    def _print(self, op: Op) -> list[list[Value]]:
        mask, *values = map(self.scalar, op.args)
        first = self.units.owns(self.assignment.blocking.layout(()))
        self.b.copy(op, [self.b.op("and", mask, first), *values])
        return []

    def _tile_relabel(self, op: Op) -> list[list[Value]]:
        return [self._rematerialize(op, self.layout(op.result))]

    def _tile_take(self, op: Op) -> list[list[Value]]:
        """A gather from a tile, which goes through shared memory."""
        b, shape, layout = self.b, op.attrs["shape"], self.assignment.operands[op]
        weights = {(axis, bit): math.prod(shape[axis:][1:]) << bit for axis, bit in bits_of(shape)}
        places = [self.fetch(place, self.layout(op.result)) for place in op.args[1:]]
        values, masks = self.fetch(op.args[0], layout), [self.units.owns(layout)] * layout.size
        for axis in (axis for axis in range(-len(shape), 0) if is_padded(shape[axis])):
            pairs = zip(masks, self.units.coordinates(layout, axis), strict=True)
            masks = [b.op("and", mask, b.op("lt", along, shape[axis])) for mask, along in pairs]
        scratch = self.units.scratch(values[0].type, math.prod(shape))
        with self.units.writing_scratch():
            for parts in zip(self.units.addresses(layout, weights), values, masks, strict=True):
                scratch.write(*parts)
        return [[scratch.read(at, values[0].type) for at in each] for each in places]

    def _tile_reduce(self, op: Op) -> list[list[Value]]:
        layout, count = self.assignment.operands[op], len(op.results)
        function, identity = op.attrs["combine"], [*map(self.scalar, op.args[count:])]

        def combine(earlier: list[Value], later: list[Value]) -> list[Value]:
            return Rewriter(function, self.b).region(function.body, [*earlier, *later])

        axes, ordered = op.attrs["axes"], op.attrs["ordered"]
        collective = Collective(self.units, layout, axes, combine, identity, ordered)
        items = dict(
            enumerate(
                map(list, zip(*(self.fetch(x, layout) for x in op.args[:count]), strict=True))
            )
        )
        results = collective.reduce(items) if op.name == "tile_reduce" else collective.scan(items)
        return [list(column) for column in zip(*results, strict=True)]

    _tile_scan = _tile_reduce
