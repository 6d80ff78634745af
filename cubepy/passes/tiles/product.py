"""The engine that every target has. It picks each product's method, and its operands' ways in.

An operand that comes straight from a tensor has a `Feed`. Any other stays in registers if the
method can take it there, and else passes through scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cubepy.ir.nodes import Const, Function, Op, Region, Value, const
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.tiles import Bit, bits_of, in_order
from cubepy.passes.tiles.engine import Engine, LoopWatcher
from cubepy.passes.tiles.feeds import SPARE_REGISTER_BITS, Feed, settle
from cubepy.passes.tiles.layouts import Layout, Style
from cubepy.passes.tiles.lookahead import Lookahead
from cubepy.passes.tiles.methods import SUMMED, Held, Method, operand_bits, summed_bits
from cubepy.passes.tiles.operands import Source, find_source
from cubepy.passes.tiles.pipelines import Pipeline, Prefetch, Together
from cubepy.passes.tiles.register_blocks import RegisterBlocks, VectorBlocks
from cubepy.passes.tiles.shared_tiles import Arrangement, SharedTile, wide_bits
from cubepy.passes.tiles.tensor_cores import LANE_BITS, TensorCores, instruction_of
from cubepy.passes.tiles.variation import Variation, product_bits
from cubepy.passes.uniformity import varying_values
from cubepy.passes.uses import count_uses

if TYPE_CHECKING:
    from cubepy.passes.tiles.lower import Lowering

Operand = tuple[Op, int]  # a product, and 0 for its left side or 1 for its right

_MOST_STAGES = 4
_LEAST_FED_BITS = 8  # smaller products are not worth a cube of their own
_LEAST_SCRATCH, _AMPLE_SCRATCH = 4096, 16384  # bytes


def product_engine(
    function: Function,
    target: Target,
    products: Sequence[Op],
    frugal: bool,
    style: Style | None = None,
) -> Engine:
    """For these products. With `frugal`, an earlier attempt ran out of shared memory."""
    return _Products(function, target, products, frugal, style)


def _loops(region: Region, loop: Op | None = None) -> Iterator[tuple[Op, Op | None]]:
    """Each operation, with the innermost loop around it."""
    for op in region.ops:
        yield op, loop
        for inner in op.regions:
            yield from _loops(inner, op if op.name == "loop" else loop)


def _loads_behind(value: Value) -> list[Op]:
    """The loads that a tile is computed from, element by element."""
    pending, seen = [value.op], set[Op]()
    for op in pending:
        if op and op not in seen:
            seen.add(op)
            pending += [x.op for x in op.args] if is_pure(op) and op.name != "tile_mma" else ()
    return [op for op in dict.fromkeys(pending) if op and op.name == "tile_load"]


class _Products(Engine):
    def __init__(
        self,
        function: Function,
        target: Target,
        products: Sequence[Op],
        frugal: bool,
        style: Style | None,
    ) -> None:
        self.target, self.loop_of = target, dict(_loops(function.body))
        sources = {} if frugal else self._sources(function, products)
        self.style = style or self._style(function, products, sources)
        self.unit_bits = self.style.unit_bits
        derived = varying_values(function, lambda op: op.name == "tile_mma")
        chained = {op for op in products if op.args[0] in derived}
        self.methods = {op: self._method(op, bool(chained), op in chained) for op in products}
        self.feeds = {
            (op, side): Feed(source, self.methods[op], side, target, self.unit_bits)
            for (op, side), source in sources.items()
        }
        self.pipelines: dict[Op, tuple[Lookahead, list[Feed], int]] = {}
        self._share_out_memory()
        ahead = [feed for _, feeds, _ in self.pipelines.values() for feed in feeds]
        self.in_place = {feed.load: feed for feed in self.feeds.values() if feed not in ahead}
        self.owned = self.in_place.keys()
        self.absorbed = {op for feed in self.feeds.values() for op in feed.source.relabels}
        self.absorbed |= {feed.load for feed in ahead}
        self.prefetched = {} if frugal or target.has("simd") else self._prefetched()
        self.absorbed |= {load for each in self.prefetched.values() for load in each.loads}
        self._prefetches: dict[Op, Prefetch] = {}
        # Left alone, the driver takes a few registers too many for two such cubes.
        if self.unit_bits == 8 and max(m.layout.size for m in self.methods.values()) <= 64:
            self.resident = 2 * (len(products) == 1 and 2 * self.shared_bytes < target.more_shared)

    def _sources(self, function: Function, products: Sequence[Op]) -> dict[Operand, Source]:
        uses, found = count_uses(function), {}
        for op in products:
            for side in range(2):
                source, bits = find_source(op.args[side], uses), operand_bits(op, side)
                large = max(len(product_bits(op)), len(bits)) >= _LEAST_FED_BITS
                if source and source.private and large and set(source.names.values()) == set(bits):
                    found[op, side] = source
        return found

    def _style(
        self, function: Function, products: Sequence[Op], sources: dict[Operand, Source]
    ) -> Style:
        variation, limit = Variation(function), self.target.max_units.bit_length() - 1
        ops = [op for op in function.walk() if not op.regions]
        most = max(len(variation.domain(op)) for op in ops)
        most = max(most, *(len(operand_bits(op, side)) for op in products for side in range(2)))
        if self.target.has("simd"):
            return Style(min(max(most - 4, min(most, 4)), limit), 0)
        # The sums stay in registers: up to 128 a unit on tensor cores, and else 64 if they can.
        on_cores = [op for op in products if instruction_of(op, self.target)]
        sums = (sum(1 << len(bits) for bits in set(map(product_bits, products))) - 1).bit_length()
        if on_cores:
            sums += any(op.result.type.bits > 32 for op in on_cores)
            wanted = max(min(sums - 3, 7), sums - 7, LANE_BITS)
        else:
            wanted = max(min(sums - 2, 5), min(sums - 4, 7), min(sums - 6, 8), 0)
        moved = [op.args[0].type for op in ops if op.name in ("tile_load", "tile_store")]
        wide = min((wide_bits(item) for item in moved), default=2)
        return Style(min(max(wanted, min(most - 5, 7), most - 7), limit), wide)

    def _method(self, product: Op, by_rows: bool, chained: bool) -> Method:
        if self.target.has("simd"):
            return VectorBlocks(product, self.target, self.unit_bits, by_rows)
        if (how := instruction_of(product, self.target)) and self.unit_bits >= LANE_BITS:
            return TensorCores(product, how, self.unit_bits, by_rows, chained)
        return RegisterBlocks(product, self.target, self.unit_bits)

    def _share_out_memory(self) -> None:
        """Gives each feed a slot, and those of each loop as many more as there is room for."""
        if any(self.loop_of[op] for op, _ in self.feeds):  # the others can share scratch memory
            self.feeds = {key: feed for key, feed in self.feeds.items() if self.loop_of[key[0]]}
        staged = any((op, 1) not in self.feeds for op in self.methods)
        room = self.target.most_shared - (_AMPLE_SCRATCH if staged else _LEAST_SCRATCH)
        if sum(feed.bytes for feed in self.feeds.values()) > room:
            self.feeds = {}
        stages = dict.fromkeys(self.feeds.values(), 1)

        def taken() -> int:
            return sum(feed.bytes * count for feed, count in stages.items())

        loops = dict.fromkeys(self.loop_of[feed.load] for feed in stages)
        for loop in filter(None, () if self.target.has("simd") else loops):
            lookahead = Lookahead(loop)
            feeds = [f for f in stages if self.loop_of[f.load] is loop and f.can_run_ahead]
            feeds = [feed for feed in feeds if lookahead.follow(feed.load)]
            if not (each := sum(feed.bytes for feed in feeds)):
                continue
            # Two cubes on a multiprocessor hide more than a deep pipeline does.
            count = 1 + (room // 2 - taken()) // each
            count = count if count >= 2 else 1 + (room - taken()) // each
            count = min(count, _MOST_STAGES if all(feed.is_async for feed in feeds) else 2)
            if count >= 2:
                self.pipelines[loop] = lookahead, feeds, count
                stages.update(dict.fromkeys(feeds, count))
        for feed, count in stages.items():
            feed.buffer.size = feed.arrangement.size * count
        self.shared_bytes = taken()

    def _prefetched(self) -> dict[Op, Lookahead]:
        """For each product in a loop, the loads behind those of its operands that have no feed."""
        found, taken = {}, {*self.absorbed, *self.owned}
        for product in self.methods:
            if (loop := self.loop_of[product]) is None:
                continue
            lookahead = Lookahead(loop)
            for load in (load for x in product.args[:2] for load in _loads_behind(x)):
                size = len(bits_of(load.attrs["shape"])) - self.unit_bits
                fixed = load.buffer.invariant and isinstance(load.args[0], Const)
                free = load not in taken and self.loop_of[load] is loop
                if free and fixed and size < SPARE_REGISTER_BITS and lookahead.follow(load):
                    found[product] = lookahead
                    taken.add(load)
        return found

    def result_layout(self, product: Op, style: Style) -> Layout:
        return self.methods[product].layout

    def operand_layout(self, product: Op, side: int, style: Style) -> Layout | None:
        return None if side or (product, side) in self.feeds else self.methods[product].held

    def watch(self, lowering: Lowering, loop: Op) -> LoopWatcher:
        prefetches = {
            product: Prefetch(lowering, lookahead, product)
            for product, lookahead in self.prefetched.items()
            if lookahead.loop is loop
        }
        self._prefetches |= prefetches
        pipelines = [Pipeline(lowering, *self.pipelines[loop])] if loop in self.pipelines else []
        return Together([*pipelines, *prefetches.values()])

    def lower(self, lowering: Lowering, op: Op) -> list[list[Value]]:
        if op.name == "tile_mma":
            return [self._product(lowering, op)]
        feed, loop = self.in_place[op], self.loop_of[op]
        if loop:  # the last trip's readers
            settle(lowering.units, [feed])
        feed.fetch_now(lowering.units, lowering.window(op))
        (product,) = (user for (user, _), other in self.feeds.items() if other is feed)
        if self.loop_of[product] is not loop:  # once, and not in every trip
            settle(lowering.units, [feed])
        return [[]]

    def _product(self, lowering: Lowering, op: Op) -> list[Value]:
        units, method = lowering.units, self.methods[op]
        feeds = {side: feed for side in range(2) if (feed := self.feeds.get((op, side)))}
        fresh = [f for f in feeds.values() if self.loop_of[f.load] is self.loop_of[op]]
        settle(units, [feed for feed in fresh if feed.load in self.in_place])
        ready: dict[int, SharedTile | Held] = {
            side: feed.tile(units, feed.slot) for side, feed in feeds.items()
        }
        if layout := self.operand_layout(op, 0, lowering.facts.style):
            ready[0] = _held(lowering, method, 0, layout)
        waiting = {side: _held(lowering, method, side) for side in range(2) if side not in ready}
        sums = lowering.fetch(op.args[2], method.layout)
        for steps, staged in _rounds(lowering, method, waiting):
            if op in self._prefetches:
                self._prefetches[op].start()
            left, right = ((ready | staged)[side] for side in range(2))
            assert isinstance(right, SharedTile)
            sums = method.multiply(units, left, right, steps, sums)
        return sums


def _held(lowering: Lowering, method: Method, side: int, layout: Layout | None = None) -> Held:
    """An operand in registers, with zeros past its end where the method reads there."""
    b, value, bits = lowering.b, method.product.args[side], operand_bits(method.product, side)
    if layout is None:
        whole = lowering.facts.bits(value) == set(bits)
        layout = lowering.layout(value) if whole else lowering.facts.style.blocked(bits)
    values = lowering.fetch(value, layout)
    if method.depth % method.least_depth:
        steps = lowering.units.addresses(layout, {(SUMMED[side], n): 1 << n for n in range(32)})
        zero, pairs = const(value.type, 0), zip(steps, values, strict=True)
        values = [b.op("select", b.op("lt", step, method.depth), x, zero) for step, x in pairs]
    return Held(layout, values)


def _rounds(
    lowering: Lowering, method: Method, operands: dict[int, Held]
) -> Iterator[tuple[range, dict[int, SharedTile]]]:
    """Passes operands through scratch memory, as many steps at a time as fit."""
    if not operands:
        yield range(method.depth), {}
        return
    units, depth_bits = lowering.units, (method.depth - 1).bit_length()

    def later(side: int, kept: int) -> list[Bit]:
        return summed_bits(side, range(kept, depth_bits))

    def arranged(side: int, kept: int) -> Arrangement:
        layout = operands[side].layout
        bits = [x for x in operand_bits(method.product, side) if x not in later(side, kept)]
        first = next(filter(None, (*layout.registers, *layout.units)), (-1, 0))
        order = method.order(side, sorted(in_order(bits), key=lambda bit: bit[0] != first[0]))
        return method.arrange(side, order, layout)

    for kept in range(depth_bits, (method.least_depth - 1).bit_length() - 1, -1):
        arrangements = {side: arranged(side, kept) for side in operands}
        size = sum(each.size for each in arrangements.values())
        if size * method.dtype.itemsize * units.instances <= units.budget:
            break
    scratch, tiles = units.scratch(method.dtype, size), {}
    start = scratch.start
    for side, arrangement in arrangements.items():
        tiles[side] = SharedTile(units, scratch.buffer, arrangement, start)
        start = units.b.op("add", start, arrangement.size)
    for number, first in enumerate(range(0, method.depth, 1 << kept)):
        with units.publishing():
            for side, (layout, values) in operands.items():
                found = list(units.in_round(layout, {}, later(side, kept), number))
                own = tuple(bit for bit in layout.registers if bit not in later(side, kept))
                part = [values[r] for r, _, _ in found]
                tiles[side].write(Layout(own, layout.units), part, found[0][2])
        yield range(first, min(first + (1 << kept), method.depth)), tiles
