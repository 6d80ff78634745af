"""Plans how the products' operands come from their tensors, within the shared memory there is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Const, Function, Op, Region, Value
from cubepy.ir.notes import Note
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of
from cubepy.tiles.engine import LoopWatcher
from cubepy.tiles.matmul.feeds import SPARE_REGISTER_BITS, Feed, settle
from cubepy.tiles.matmul.lookahead import Lookahead
from cubepy.tiles.matmul.methods import Method, operand_bits
from cubepy.tiles.matmul.operands import find_source
from cubepy.tiles.matmul.pipelines import Pipeline, Prefetch, Together
from cubepy.tiles.shared_tiles import SharedTile
from cubepy.tiles.units import Units
from cubepy.tiles.variation import product_bits

if TYPE_CHECKING:
    from cubepy.tiles.lower import Lowering

_NAME = "load ahead"
_MOST_STAGES = 4
_LEAST_FED_BITS = 8  # smaller products are not worth a cube of their own
_LEAST_SCRATCH, _AMPLE_SCRATCH = 4096, 16384  # bytes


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


class Supply:
    """With `frugal`, it takes no memory, and every operand is loaded where the kernel says."""

    def __init__(
        self,
        function: Function,
        target: Target,
        methods: Mapping[Op, Method],
        unit_bits: int,
        frugal: bool,
    ) -> None:
        self.target, self.methods, self.unit_bits = target, methods, unit_bits
        self.loop_of = dict(_loops(function.body))
        # By the product, and 0 for its left side or 1 for its right.
        self.feeds = {} if frugal else dict(self._feeds(function))
        self.pipelines: dict[Op, tuple[Lookahead, list[Feed], int]] = {}  # with the stages
        self.shared_bytes = self._share_out_memory()
        ahead = [feed for _, feeds, _ in self.pipelines.values() for feed in feeds]
        self.in_place = {feed.load: key for key, feed in self.feeds.items() if feed not in ahead}
        self.absorbed = {op for feed in self.feeds.values() for op in feed.source.relabels}
        self.absorbed |= {feed.load for feed in ahead}
        self.prefetched = {} if frugal or target.has("simd") else self._prefetched()
        self.absorbed |= {load for each in self.prefetched.values() for load in each.loads}
        self._prefetches: dict[Op, Prefetch] = {}

    def _feeds(self, function: Function) -> Iterator[tuple[tuple[Op, int], Feed]]:
        uses = count_uses(function)
        for op, method in self.methods.items():
            for side in range(2):
                source, bits = find_source(op.args[side], uses), operand_bits(op, side)
                large = max(len(product_bits(op)), len(bits)) >= _LEAST_FED_BITS
                if source and source.private and large and set(source.names.values()) == set(bits):
                    yield (op, side), Feed(source, method, side, self.target, self.unit_bits)

    def _share_out_memory(self) -> int:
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
        return taken()

    def _prefetched(self) -> dict[Op, Lookahead]:
        """For each product in a loop, the loads behind those of its operands that have no feed."""
        found, taken = {}, {*self.absorbed, *self.in_place}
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

    def notes(self) -> Iterator[Note]:
        early = {load: "in registers" for each in self.prefetched.values() for load in each.loads}
        for _, feeds, stages in self.pipelines.values():
            copied = f"copied in the background, in {stages} stages"
            early |= {feed.load: copied if feed.is_async else "in registers" for feed in feeds}
        for product in () if self.target.has("simd") else self.methods:
            for load in (load for x in product.args[:2] for load in _loads_behind(x)):
                if load in early:
                    yield Note(_NAME, True, early[load], load.location)
                elif loop := self.loop_of[load]:
                    if not load.buffer.invariant:
                        why = "the kernel may write that tensor"
                    elif not Lookahead(loop).follow(load):
                        why = "its index, or whether the loop goes on, depends on a tile"
                    else:
                        why = "the tiles leave no room for more"
                    yield Note(_NAME, False, why, load.location)

    def watch(self, lowering: Lowering, loop: Op) -> LoopWatcher:
        prefetches = {
            product: Prefetch(lowering, lookahead, product)
            for product, lookahead in self.prefetched.items()
            if lookahead.loop is loop
        }
        self._prefetches |= prefetches
        pipelines = [Pipeline(lowering, *self.pipelines[loop])] if loop in self.pipelines else []
        return Together([*pipelines, *prefetches.values()])

    def fetch(self, lowering: Lowering, load: Op) -> None:
        """For a load that is `in_place`."""
        (product, _), feed = self.in_place[load], self.feeds[self.in_place[load]]
        if self.loop_of[load]:  # the last trip's readers
            settle(lowering.units, [feed])
        feed.fetch_now(lowering.units, lowering.window(load))
        if self.loop_of[product] is not self.loop_of[load]:  # once, and not in every trip
            settle(lowering.units, [feed])

    def arrived(self, units: Units, product: Op) -> dict[int, SharedTile]:
        """Waits for the operands that have feeds, and gives them by side."""
        feeds = {side: feed for side in range(2) if (feed := self.feeds.get((product, side)))}
        fresh = [f for f in feeds.values() if self.loop_of[f.load] is self.loop_of[product]]
        settle(units, [feed for feed in fresh if feed.load in self.in_place])
        return {side: feed.tile(units, feed.slot) for side, feed in feeds.items()}

    def registers_are_free(self, product: Op) -> None:
        """Its operands have gone to shared memory."""
        if product in self._prefetches:
            self._prefetches[product].start()
