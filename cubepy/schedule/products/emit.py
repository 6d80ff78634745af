"""Writes a nest of products as a tile kernel, and has the tile compiler lower it.

    if every check of the launch passes:
        acc = loop ceil(count / depth): tile_mma (tile_load left), (tile_load right), acc
        the code around the loop, on tiles
    else:
        the units one by one, as written

The test is of the whole launch, and not of each cube, because a persistent cube runs many tiles.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from cubepy.analysis.bounds import SymbolicBounds
from cubepy.analysis.expressions import build
from cubepy.ir.builder import Builder
from cubepy.ir.expressions import Expression, ceil_quotient, term
from cubepy.ir.facts import SMALL_TENSOR, Grid
from cubepy.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from cubepy.ir.notes import Note
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.schedules import TRIPS, Schedule
from cubepy.ir.target import Target
from cubepy.ir.types import f32, i32, i64
from cubepy.schedule.nests.domain import Domain
from cubepy.schedule.nests.nest import Nest
from cubepy.schedule.nests.units import Unit
from cubepy.schedule.products.recognition import ProductLoop, Products, operations_behind
from cubepy.schedule.products.views import Strided, lengths_of, strided
from cubepy.tiles.pipeline import lower_tiles
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.positions import all_units, coordinates, unflattened


def carry_out_product(
    nest: Nest, schedule: Schedule, target: Target, notes: list[Note]
) -> Function:
    assert schedule.product
    kernel = _TileKernel(nest, schedule, Products(nest.masked.function, target))
    if not schedule.product.by_tma:
        target = dataclasses.replace(target, features=target.features - {"warpgroups"})
    lowered = lower_tiles(kernel.run(), target, notes)
    b, spans, tests = Builder(), {}, []
    for n, axis in enumerate(nest.domain.axes):
        first, end = build(b, axis.low), build(b, axis.high)
        spans[n] = first, b.op("max", b.op("sub", end, 1), 0)
        tests.append(b.op("lt", first, end))
    bounds = SymbolicBounds(b, nest.units.grid, kernel.products.function.body.ops, spans)
    for loop in kernel.products.loops:
        count = bounds.fixed(loop.op.args[0])
        tests += [b.op("lt", 0, count), b.op("le", count, SMALL_TENSOR)] if count else [FALSE]
    tests += [nest.masked.precondition.test(b, spans), *(view.test(b) for view in kernel.views)]
    b.if_(
        b.op("not", b.all(tests)),
        lambda: _run_as_written(b, nest.units, lowered.grid),
        lambda: Rewriter(lowered, b).region(lowered.body),
        rare=True,
    )
    return remove_dead_code(dataclasses.replace(lowered, body=b.region))


def _run_as_written(b: Builder, units: Function, grid: Grid) -> None:
    """The threads of `grid` take the user's units in turn."""
    cubes, cube = (b.op("position", kind=kind, axis=None) for kind in ("count", "cube"))
    threads = b.op("mul", cubes, grid.units)
    thread = b.op("add", b.op("mul", cube, grid.units), b.position(grid, "unit", 0))

    def one(number: Value, _: list[Value]) -> list[Value]:
        place = b.op("add", b.op("mul", number, threads), thread)
        place = b.op("min", b.op("max", place, 0), units.grid.most_units)  # for range analysis
        Unit(units, b, unflattened(b, units.grid, place)).run_here()
        return [TRUE]

    left = b.op("max", b.op("sub", all_units(b, units.grid), thread), 0)
    b.loop(b.ceil_div(left, threads), [], one, units=True)


def _counts_by_axis(domain: Domain, schedule: Schedule) -> dict[int, Expression]:
    """The tiles along the columns, the rows, and then each batch axis. There is always one."""
    assert schedule.product
    lengths = lengths_of(domain)
    return {
        n: term("max", ceil_quotient(lengths[n], schedule.axes[n].covers), 1)
        for n in (schedule.product.columns, schedule.product.rows, *lengths)
    }


def instance_counts(
    domain: Domain, schedule: Schedule
) -> tuple[Expression, Expression, Expression]:
    columns, rows, *batches = _counts_by_axis(domain, schedule).values()
    return columns, rows, functools.reduce(functools.partial(term, "mul"), [*batches, 1])


class _TileKernel:
    def __init__(self, nest: Nest, schedule: Schedule, products: Products) -> None:
        assert schedule.product
        self.nest, self.domain, self.products, self.b = nest, nest.domain, products, Builder()
        self.rows, self.columns, depth, self.by_tma = schedule.product
        self.views: list[Strided] = []
        # By variable: how many a tile covers, and which tile this instance has.
        self.sizes = {n: axis.covers for n, axis in enumerate(schedule.axes)} | {TRIPS: depth}
        b, counts = self.b, _counts_by_axis(self.domain, schedule)
        self.grid = Grid(
            rank=min(len(counts), 3),
            folded=schedule.folded,
            tiled=True,
            cubes=instance_counts(self.domain, schedule),
        )
        x, y, z = (b.position(self.grid, "absolute", axis) for axis in range(3))
        batches = [build(b, count) for count in counts.values()][2:]
        places = [x, y, *(coordinates(b, z, batches) if batches else ())]
        self.index = dict(zip(counts, places, strict=False))

    def run(self) -> Function:
        """Factors depend on no sum and no store, so the loops can come before all else."""
        function = self.products.function
        totals = {loop.op: (loop, self._multiply(loop)) for loop in self.products.loops}
        around = _OnTiles(self, (self.rows, self.columns), self.index, None)
        around.finish_loop = lambda op: self._results(around, *totals[op])
        around.ops(function.body.ops)
        return remove_dead_code(dataclasses.replace(function, body=self.b.region, grid=self.grid))

    def _multiply(self, loop: ProductLoop) -> list[Value]:
        b, shapes = self.b, [(self.rows, TRIPS), (TRIPS, self.columns)]
        left, right = ((self.sizes[down], self.sizes[along]) for down, along in shapes)

        def trip(number: Value, totals: list[Value]) -> list[Value]:
            sides = [_OnTiles(self, pair, self.index | {TRIPS: number}, loop) for pair in shapes]
            later: list[Value] = [TRUE]
            for each, total in zip(loop.sums, totals, strict=True):
                values = self.products.sides(each, self.rows, self.columns) or ()
                args = [side.factor(x) for side, x in zip(sides, values, strict=True)]
                b.location = loop.op.location
                later.append(
                    b.op("tile_mma", *args, total, type=f32, left=left, right=right, tf32=False)
                )
            return later

        steps = b.ceil_div(b.op("max", build(b, loop.trips), 0), self.sizes[TRIPS])
        if self.by_tma and steps.id:
            # The tile compiler's branch for no trips must stay. If range analysis removed it, LLVM
            # would add its own, which merges unfinished sums and so serialises `wgmma`.
            steps = b.cast(b.op("opaque", b.cast(steps, i32)), i64)
        return b.loop(steps, [const(f32, 0)] * len(loop.sums), trip)

    def _results(self, around: _OnTiles, loop: ProductLoop, totals: list[Value]) -> list[Value]:
        b, results = self.b, []
        for each, total in zip(loop.sums, totals, strict=True):
            for scale in each.scales:
                total = b.op("mul", total, b.cast(around.computed(scale), f32))
            first = around.get(each.first)
            results.append(total if first is const(f32, 0) else b.op("add", total, first))
        return results


class _OnTiles(Rewriter):
    """Copies a unit's code so that it works on tiles. `pair` are their two axes, as variables."""

    finish_loop: Callable[[Op], Sequence[Value]]

    def __init__(
        self,
        kernel: _TileKernel,
        pair: tuple[int, int],
        index: Mapping[int, Value],
        loop: ProductLoop | None,
    ) -> None:
        super().__init__(kernel.products.function, kernel.b)
        self.kernel, self.pair, self.index, self.loop = kernel, pair, index, loop
        self.lengths = lengths_of(kernel.domain)
        if loop:
            self.lengths[TRIPS] = loop.trips
            self.values[loop.trip] = self.b.cast(self._place(TRIPS), loop.trip.type)

    def computed(self, value: Value) -> Value:
        """Copies what it takes to compute the value, wherever in the function that is."""
        needed = set(operations_behind(value))
        for op in self.function.body.ops:
            ops = op.regions[0].ops if op.name == "loop" else [op]
            self.ops([x for x in ops if x in needed and x.result not in self.values])
        return self.get(value)

    def factor(self, value: Value) -> Value:
        """It is zero beyond the last trip, as a tile that comes straight from a view is already."""
        if (tile := self.computed(value)).made_by("tile_load"):
            return tile
        # The mask also gives the tile both its axes, should the value lack one.
        return self.b.op("select", self._inside(self.pair), tile, 0)

    def _place(self, variable: int) -> Value:
        """Along the variable, from its first value."""
        b, size = self.b, self.kernel.sizes[variable]
        first = b.op("mul", self.index[variable], size)
        if variable not in self.pair:
            return first
        axis = self.pair.index(variable) - 2
        return b.op("add", first, b.op("tile_iota", type=i64, axis=axis, size=size))

    def _inside(self, variables: Sequence[int]) -> Value:
        b = self.b
        return b.all([b.op("lt", self._place(x), build(b, self.lengths[x])) for x in variables])

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op.name == "loop":
            return self.finish_loop(op)
        if op.name == "position":
            axis = op.attrs["axis"]
            return [b.op("add", self._place(axis), build(b, self.kernel.domain.axes[axis].low))]
        return self._access(op) if "buffer" in op.attrs else self.copy(op)

    def _access(self, op: Op) -> Sequence[Value]:
        b, kernel, dependence = self.b, self.kernel, self.kernel.products.dependence
        bits = {x: 1 << x for x in self.pair if x != TRIPS}
        bits |= {TRIPS: dependence.trip[self.loop.op]} if self.loop else {}
        along = [x for x in self.pair if op.name == "store" or dependence.of(*op.args) & bits[x]]
        view = strided(op, kernel.domain, self.loop) if along else None
        if view and all(x in view.strides for x in along):
            return self._through_view(op, view)
        index, mask, *stored = self.args(op)
        mask = b.op("and", mask, self._inside(along))
        if not stored:
            return b.copy(op, [index, mask])
        shape = tuple(kernel.sizes[x] for x in self.pair)
        return b.emit("store", [index, mask, *stored], buffer=op.buffer, shape=shape)

    def _through_view(self, op: Op, found: Strided) -> Sequence[Value]:
        b, is_load = self.b, op.name == "load"
        self.kernel.views.append(found)
        variables: list[int | None] = [x for x in found.strides if x not in self.pair]
        variables += [x if x in found.strides else None for x in self.pair]
        view = found.view(variables)
        args = [const(op.result.type, 0) if is_load else self.get(op.args[2])]
        args.append(build(b, view.offset))
        for variable, length, stride in zip(variables, view.shape, view.strides, strict=True):
            index = const(i64, 0) if variable is None else self.index[variable]
            args += [index, build(b, length), build(b, stride)]
        shape = tuple(1 if x is None else self.kernel.sizes[x] for x in variables)
        attrs = {"buffer": op.buffer, "shape": shape}
        attrs |= {"view": view} if found.suits_tma(*self.pair) else {}
        return b.emit(f"tile_{op.name}", args, [x.type for x in op.results], **attrs)
