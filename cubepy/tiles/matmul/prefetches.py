"""Finds the loads that a product's computed operands need, to make them one trip ahead.

Their tiles wait in registers meanwhile: see `RegisterPrefetch`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from cubepy.ir.nodes import Const, Function, Op, Region, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.tiles import bits_of
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.matmul.lookahead import Lookahead
from cubepy.tiles.matmul.software_pipelining import RegisterPrefetch
from cubepy.tiles.matmul.staging import SPARE_REGISTER_BITS


def with_innermost_loop(region: Region, loop: Op | None = None) -> Iterator[tuple[Op, Op | None]]:
    """Each operation, with the innermost loop around it."""
    for op in region.ops:
        yield op, loop
        for inner in op.regions:
            yield from with_innermost_loop(inner, op if op.name == "loop" else loop)


def loads_behind(value: Value) -> list[Op]:
    """The loads that a tile is computed from, element by element."""
    pending, seen = [value.op], set[Op]()
    for op in pending:
        if op and op not in seen:
            seen.add(op)
            pending += [x.op for x in op.args] if is_pure(op) and op.name != "tile_mma" else ()
    return [op for op in dict.fromkeys(pending) if op and op.name == "tile_load"]


class Prefetches:
    """`taken` are the loads that are made in some other way."""

    def __init__(
        self, function: Function, products: Iterable[Op], taken: Collection[Op], unit_bits: int
    ) -> None:
        loop_of = dict(with_innermost_loop(function.body))
        self.loads = set[Op]()
        self._lookaheads: dict[Op, Lookahead] = {}
        self._hooks: dict[Op, RegisterPrefetch] = {}
        for product in products:
            if (loop := loop_of[product]) is None:
                continue
            lookahead = Lookahead(loop)
            for load in (load for x in product.args[:2] for load in loads_behind(x)):
                size = len(bits_of(load.attrs["shape"])) - unit_bits
                fixed = load.buffer.invariant and isinstance(load.args[0], Const)
                free = load not in taken and load not in self.loads and loop_of[load] is loop
                if free and fixed and size < SPARE_REGISTER_BITS and lookahead.follow(load):
                    self._lookaheads[product] = lookahead
                    self.loads.add(load)

    def loop_hooks(self, lowering: TileLowering, loop: Op) -> list[RegisterPrefetch]:
        hooks = {
            product: RegisterPrefetch(lowering, lookahead, product)
            for product, lookahead in self._lookaheads.items()
            if lookahead.loop is loop
        }
        self._hooks |= hooks
        return [*hooks.values()]

    def registers_are_free(self, product: Op) -> None:
        """Called once the product's operands have left their registers for shared memory."""
        if product in self._hooks:
            self._hooks[product].start()
