"""Lists the tile sizes for a product on the tensor cores, and predicts the time of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cubepy.analysis.expressions import interval
from cubepy.analysis.strides import TYPICAL
from cubepy.analysis.work import own_work
from cubepy.ir.expressions import Expression
from cubepy.ir.nodes import Op, Value
from cubepy.ir.notes import Declined, Note
from cubepy.ir.schedules import TRIPS, Factors, Schedule, Sizes, TileProduct
from cubepy.ir.target import Target
from cubepy.schedule.costs.model import LAUNCH_CYCLES, WEIGHTS, Estimate
from cubepy.schedule.nests.nest import Assumed, Nest
from cubepy.schedule.products.emit import instance_counts
from cubepy.schedule.products.recognition import (
    ProductLoop,
    Products,
    may_hold_products,
    operations_behind,
)
from cubepy.schedule.products.views import Strided, lengths_of, strided
from cubepy.schedule.search import Candidate
from cubepy.support.arithmetic import ceil_div

NAME = "tensor cores"


class _Engine(NamedTuple):
    """One way to use the tensor cores. Its rates are for one multiprocessor and cycle."""

    tiles: tuple[tuple[int, int, int], ...]  # rows, columns, and trips at once
    most_sums: int  # items, over all the accumulators of a cube
    multiply_adds: float
    read: float  # reading a row or column of a tile costs as much as so many multiply-adds
    copied: float  # items that arrive in shared memory


_WARPGROUPS = _Engine(
    tuple((m, n, 64) for m in (128, 64) for n in (256, 128, 64, 32)), 128 * 256, 2048, 24, 31
)
_PLANES = _Engine(
    ((128, 128, 32), (64, 128, 32), (64, 64, 64), (32, 32, 64)), 128 * 128, 1024, 32, 20
)
# How many times longer a factor takes to arrive, than one that is copied in the background.
_THROUGH_REGISTERS, _GATHERED = 3, 12
_TILE_START = 1500  # cycles to fill the pipeline
_LANES = 128  # of a multiprocessor


class _Operand(NamedTuple):
    axis: int  # the rows or the columns
    loop: ProductLoop
    value: Value
    loads: list[Strided | None]  # those that change from trip to trip

    @property
    def direct(self) -> Strided | None:
        """Its view, if the factor is a plain load, with no arithmetic on it."""
        return self.loads[0] if self.value.made_by("load") and len(self.loads) == 1 else None

    @property
    def slowdown(self) -> float:
        if self.direct and self.direct.has_aligned_lines(self.axis, TRIPS):
            return 1
        dense = [x and 1 in (x.strides.get(self.axis), x.strides.get(TRIPS)) for x in self.loads]
        return max(sum(_THROUGH_REGISTERS if each else _GATHERED for each in dense), 1)


class Tilings(NamedTuple):
    candidates: list[Candidate]  # from the fastest
    obstacles: list[Note]  # why a kernel with loops over 16-bit floats has none


def tilings(
    nest_of: Callable[[Assumed, bool], Nest | None], assumed: Assumed, sizes: Sizes, target: Target
) -> Tilings:
    """The schedules that use the tensor cores. `nest_of(assumed, split)` gives the nest."""
    whole = nest_of((), False)
    if not (whole and target.has_tensor_cores and may_hold_products(whole.units)):
        return Tilings([], [])
    found, obstacles = list[Candidate](), list[Note]()
    for split in (False, True):
        try:
            if nest := nest_of(assumed, split):
                found += _candidates(nest, Schedule(split=split, assumed=assumed), sizes, target)
        except Declined as declined:
            obstacles = [declined.note(NAME)]
    return Tilings(sorted(found, key=lambda x: x.estimate.seconds), [] if found else obstacles)


def _candidates(nest: Nest, base: Schedule, sizes: Sizes, target: Target) -> Iterator[Candidate]:
    products = Products(nest.masked.function, target)
    if not (pairs := [*products.axis_pairs(len(nest.domain.axes))]):
        raise Declined("each factor must depend on an axis that the other does not")
    if not nest.units.reassociate:
        raise Declined(
            "they add in another order, which needs reassociate=True", products.loops[0].op
        )
    if target.has("export") or not nest.units.grid.small:
        raise Declined("an export does not get them, nor does a launch of over 2 ** 30 units")
    for pair in pairs:
        yield from _Model(nest, products, pair, sizes).candidates(base)


class _Model:
    def __init__(self, nest: Nest, products: Products, pair: tuple[int, int], sizes: Sizes) -> None:
        self.nest, self.products, self.sizes, self.target = nest, products, sizes, products.target
        self.around = [op for op in products.function.body.ops if op.name != "loop"]
        self.stores = [strided(op, nest.domain, None) for op in self.around if op.name == "store"]
        # Tiles are stored row by row.
        is_dense = any(view and view.strides.get(pair[1]) == 1 for view in self.stores)
        self.rows, self.columns = pair if is_dense else pair[::-1]
        self.operands = [
            _Operand(
                axis,
                loop,
                value,
                [strided(op, nest.domain, loop) for op in self._loads(value, loop)],
            )
            for loop in products.loops
            for each in loop.sums
            for axis, value in zip(
                (self.rows, self.columns),
                products.sides(each, self.rows, self.columns) or (),
                strict=True,
            )
        ]
        self.lengths = [*map(self._most, lengths_of(nest.domain).values())]

    def _loads(self, value: Value, loop: ProductLoop) -> list[Op]:
        dependence = self.products.dependence
        loads = [op for op in operations_behind(value) if op.name == "load"]
        return [op for op in loads if dependence.of(op.result) & dependence.trip[loop.op]]

    def _interval(self, expression: Expression) -> tuple[int, int]:
        return interval(expression, self.nest.units.grid, self.sizes)

    def _most(self, expression: Expression) -> int:
        """The expression's value when each size is the greatest of its class.

        Interval arithmetic would overstate a quotient.
        """
        tops = {slot: size._replace(least=size.most) for slot, size in self.sizes.items()}
        most = interval(expression, self.nest.units.grid, tops)[1]
        return max(most, 1) if most < 1 << 30 else TYPICAL

    def candidates(self, base: Schedule) -> Iterator[Candidate]:
        views = [*self.stores, *(view for operand in self.operands for view in operand.loads)]
        views += [strided(op, self.nest.domain, None) for op in self.around if op.name == "load"]
        if any(self._interval(x)[1] < 0 for view in views if view for x in view.strides.values()):
            raise Declined("a tensor has a negative stride")
        by_tma = self.target.has("warpgroups") and all(
            x.direct and x.direct.suits_tma(x.axis, TRIPS) for x in self.operands
        )
        engine = _WARPGROUPS if by_tma else _PLANES
        for rows, columns, depth in engine.tiles:
            if rows * columns * min(self._live_tiles(), 8) > engine.most_sums:
                continue
            covered = {self.rows: rows, self.columns: columns}
            axes = tuple(Factors(width=covered.get(n, 1)) for n in range(len(self.lengths)))
            product = TileProduct(self.rows, self.columns, depth, by_tma)
            schedule = base._replace(axes=axes, order=tuple(range(len(axes))), product=product)
            counts = (self._interval(x)[1] for x in instance_counts(self.nest.domain, schedule))
            folded = any(n > most for n, most in zip(counts, self.target.max_count, strict=True))
            yield Candidate(
                self._estimate(engine, covered, depth), schedule._replace(folded=folded)
            )

    def _live_tiles(self) -> int:
        """In registers at once: the sums, and what the code around them loads for each unit."""
        both, dependence = 1 << self.rows | 1 << self.columns, self.products.dependence
        loads = [op for op in self.around if op.name == "load"]
        return len(self.products.sums) + sum(
            dependence.axes(x.result) & both == both for x in loads
        )

    def _estimate(self, engine: _Engine, covered: dict[int, int], depth: int) -> Estimate:
        device, (rows, columns) = self.target.figures, covered.values()
        tiles = math.prod(ceil_div(n, covered.get(a, 1)) for a, n in enumerate(self.lengths))
        multiplying = copying = moved = 0.0
        for operand in self.operands:
            count = self._most(operand.loop.trips)
            trips, side = ceil_div(count, depth) * depth, covered[operand.axis]
            multiplying += trips * (rows * columns / 2 + engine.read * side) / engine.multiply_adds
            copying += trips * side * operand.slowdown / engine.copied
            moved += count * operand.value.type.itemsize * self._units(operand.value)
        work = 0
        for op in itertools.chain.from_iterable(op.walk() for op in self.around):
            if "buffer" in op.attrs:
                moved += op.moved[0].type.itemsize * self._units(op.args[0])
            work += own_work(op) * any(value.type.is_float for value in op.args)
        each = max(multiplying, copying) + _TILE_START + rows * columns * work / _LANES
        bounds = {
            NAME if multiplying > copying else "the L2 cache": ceil_div(tiles, device.processors)
            * each,
            "memory": moved / device.memory_bytes * WEIGHTS.memory,
        }
        cycles = sum(x**WEIGHTS.smoothness for x in bounds.values()) ** (1 / WEIGHTS.smoothness)
        return Estimate(
            (LAUNCH_CYCLES + cycles) / device.clock, max(bounds, key=bounds.__getitem__)
        )

    def _units(self, value: Value) -> int:
        """How many distinct values the launch has of it, going by the axes that it depends on."""
        axes = self.products.dependence.axes(value)
        return math.prod(n for axis, n in enumerate(self.lengths) if axes >> axis & 1)


def describe(nest: Nest, schedule: Schedule) -> str:
    assert schedule.product
    rows, columns = (
        f"{schedule.axes[n].covers} units along {nest.domain.axes[n].name}"
        for n in schedule.product[:2]
    )
    return f"a tile product of {rows} by {columns}, {schedule.product.depth} trips at a time"
