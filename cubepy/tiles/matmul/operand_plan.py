"""Decides how each operand of a product gets from its tensor to the microkernel.

    pipelined      copied into shared memory some trips ahead, in two or more stages
    unpipelined    copied into shared memory where the kernel loads it
    borrowing      for a product outside the loop: copied into a pipelined operand's idle buffer
    prefetched     loaded into registers one trip ahead, because the kernel computes on it first

Any other operand is an ordinary tile. The stages are limited by the target's shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from cubepy.analysis.uses import count_uses
from cubepy.ir.nodes import Function, Op
from cubepy.ir.notes import Note
from cubepy.ir.target import Target
from cubepy.mapping.shared_tiles import SharedTile
from cubepy.tiles.core.lowering import TileLowering
from cubepy.tiles.core.matmul_interface import LoopHooks
from cubepy.tiles.core.varying_bits import VaryingBits, product_bits
from cubepy.tiles.matmul.direct_loads import find_direct_load, unneeded_ops
from cubepy.tiles.matmul.lookahead import Lookahead
from cubepy.tiles.matmul.microkernel import Microkernel, operand_bits
from cubepy.tiles.matmul.prefetches import Prefetches, loads_behind, with_innermost_loop
from cubepy.tiles.matmul.software_pipelining import (
    CarriedPipeline,
    CombinedHooks,
    SharedPipeline,
)
from cubepy.tiles.matmul.staging import (
    SPARE_REGISTER_BITS,
    GatheredOperand,
    LoadedOperand,
    StagedOperand,
    wait_for_operands,
)

_NAME = "load ahead"
_MOST_STAGES = 4
_LEAST_STAGED_BITS = 8  # smaller products are not worth a cube of their own
_LEAST_SCRATCH, _AMPLE_SCRATCH = 4096, 16384  # bytes
_Key = tuple[Op, int]  # a product, and 0 for its left side or 1 for its right


def _lend_buffers(
    lenders: Sequence[StagedOperand], wanting: Mapping[_Key, StagedOperand]
) -> Iterator[tuple[_Key, StagedOperand]]:
    """Gives those operands that found a buffer. Each is loaded late, just before its product."""
    lent = set[tuple[Op, StagedOperand]]()
    for (product, side), operand in wanting.items():
        for lender in lenders:
            fits = operand.buffer.item is lender.buffer.item and operand.bytes <= lender.bytes
            if fits and (product, lender) not in lent:
                lent.add((product, lender))
                operand.buffer = lender.buffer
                yield (product, side), operand
                break


def _fetch_now(lowering: TileLowering, operand: StagedOperand) -> None:
    place = operand.locate(lowering.b, [*map(lowering.scalar, operand.scalars)])
    operand.fetch_now(lowering.units, place)


class OperandPlan:
    """With `low_memory` it reserves no shared memory, and every operand is an ordinary tile."""

    def __init__(
        self,
        function: Function,
        target: Target,
        microkernels: Mapping[Op, Microkernel],
        unit_bits: int,
        low_memory: bool,
    ) -> None:
        self.target, self.microkernels, self.unit_bits = target, microkernels, unit_bits
        self.loop_of = dict(with_innermost_loop(function.body))
        self._regions = [*function.regions()]
        self._uses, self._varying_bits = count_uses(function), VaryingBits(function)
        self.staged = {} if low_memory else dict(self._find_staged())
        self.pipelines: dict[Op, tuple[Lookahead, list[StagedOperand], int]] = {}  # with the stages
        outside = self._set_aside_those_outside_loops()
        self.shared_bytes = self._allocate_stages()
        ahead = [operand for _, operands, _ in self.pipelines.values() for operand in operands]
        self.unpipelined = {
            operand.load: key for key, operand in self.staged.items() if operand not in ahead
        }
        self._borrowers = dict(_lend_buffers(ahead, outside))
        self.staged |= self._borrowers
        operands = [product.args[side] for product, side in self.staged]
        self.skipped_ops = unneeded_ops(function, self._uses, self._varying_bits, operands)
        self.skipped_ops -= self.unpipelined.keys()
        early = () if low_memory or target.has("simd") else microkernels
        taken = {*self.skipped_ops, *self.unpipelined}
        self.prefetches = Prefetches(function, early, taken, unit_bits)
        self.skipped_ops |= self.prefetches.loads

    def _find_staged(self) -> Iterator[tuple[_Key, StagedOperand]]:
        for_gathers = self._varying_bits if self.target.has("async_copy") else None
        for op, microkernel in self.microkernels.items():
            for side in range(2):
                source = find_direct_load(op.args[side], self._uses, for_gathers)
                bits = operand_bits(op, side)
                large = max(len(product_bits(op)), len(bits)) >= _LEAST_STAGED_BITS
                if not (source and source.single_use and large):
                    continue
                if set(source.bit_map.values()) != set(bits):
                    continue
                if not side and self._stays_in_registers(microkernel, source.load):
                    continue
                if not source.gather:
                    yield (
                        (op, side),
                        LoadedOperand(source, microkernel, side, self.target, self.unit_bits),
                    )
                elif (
                    rows := GatheredOperand(source, microkernel, side, self.unit_bits)
                ).is_possible:
                    yield (op, side), rows

    def _stays_in_registers(self, microkernel: Microkernel, load: Op) -> bool:
        """Whether to keep there a left operand that every trip uses, such as attention's queries.

        Vulkan has too little shared memory to spare for it.
        """
        layout, loop = microkernel.left_in_registers, self.loop_of[microkernel.product]
        is_reused = loop is not None and load not in loop.walk()
        fits = layout is not None and len(layout.registers) <= SPARE_REGISTER_BITS
        return bool(self.target.matrices) and is_reused and fits

    def _set_aside_those_outside_loops(self) -> dict[_Key, StagedOperand]:
        """If some products are in loops, those that run only once get no buffers of their own."""
        outside = [key for key in self.staged if not self.loop_of[key[0]]]
        if len(outside) == len(self.staged):
            return {}
        return {key: self.staged.pop(key) for key in outside}

    def _allocate_stages(self) -> int:
        """Gives each operand one stage, and those in loops more if they fit. Returns the bytes."""
        uses_scratch = any((op, 1) not in self.staged for op in self.microkernels)
        ample = self.target.most_shared // 4 if self.target.matrices else _AMPLE_SCRATCH
        reserved = ample if uses_scratch else _LEAST_SCRATCH
        room = self.target.most_shared - reserved
        if sum(operand.bytes for operand in self.staged.values()) > room:
            self.staged = {}
        stages = dict.fromkeys(self.staged.values(), 1)

        def taken() -> int:
            return sum(operand.bytes * count for operand, count in stages.items())

        loops = dict.fromkeys(self.loop_of[operand.load] for operand in stages)
        for loop in filter(None, () if self.target.has("simd") else loops):
            lookahead = Lookahead(loop)
            operands = [
                operand
                for operand in stages
                if self.loop_of[operand.load] is loop and operand.can_run_ahead
            ]
            operands = [
                operand for operand in operands if lookahead.follow(operand.load, operand.scalars)
            ]
            if not (each := sum(operand.bytes for operand in operands)):
                continue
            # Two cubes on a multiprocessor hide more latency than a deep pipeline does.
            count = 1 + (room // 2 - taken()) // each
            count = count if count >= 2 else 1 + (room - taken()) // each
            count = min(count, _MOST_STAGES if all(operand.is_async for operand in operands) else 2)
            if self.target.matrices:  # a second stage only saves a barrier, so it must cost no cube
                two_cubes = min(room, self.target.figures.shared_bytes // 2 - reserved)
                count = 1 + (taken() + each <= two_cubes)
            if count >= 2 or self.target.matrices:
                self.pipelines[loop] = lookahead, operands, count
                stages.update(dict.fromkeys(operands, count))
        for operand, count in stages.items():
            operand.buffer.size = operand.shared_layout.size * count
        return taken()

    def notes(self) -> Iterator[Note]:
        early = dict.fromkeys(self.prefetches.loads, "in registers")
        for _, operands, stages in self.pipelines.values():
            copied = f"copied in the background, in {stages} stages"
            early |= {
                operand.load: copied if operand.is_async else "in registers" for operand in operands
            }
        for product in () if self.target.has("simd") else self.microkernels:
            for load in (load for side in range(2) for load in self._loads_of(product, side)):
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

    def _loads_of(self, product: Op, side: int) -> list[Op]:
        operand = self.staged.get((product, side))
        return [operand.load] if operand else loads_behind(product.args[side])

    def loop_hooks(self, lowering: TileLowering, loop: Op) -> LoopHooks:
        prefetches = self.prefetches.loop_hooks(lowering, loop)
        kind = CarriedPipeline if self.target.matrices else SharedPipeline
        pipelines = [kind(lowering, *self.pipelines[loop])] if loop in self.pipelines else []
        early = [(product, load) for load, (product, _) in self.unpipelined.items()]
        if any(self.loop_of[pair[0]] is loop and self._arrives_with(*pair) for pair in early):
            pipelines[0].waits_at_end = True
        return CombinedHooks([*pipelines, *prefetches])

    def fetch(self, lowering: TileLowering, load: Op) -> None:
        """Lowers a load that is `unpipelined`."""
        (product, _), operand = self.unpipelined[load], self.staged[self.unpipelined[load]]
        # The last trip may still be reading the buffer, or a persistent kernel's last instance.
        if self.loop_of[load] or lowering.grid.cube_limit:
            wait_for_operands(lowering.units, [operand])
        _fetch_now(lowering, operand)
        if self.loop_of[product] is not self.loop_of[load] and not self._arrives_with(
            product, load
        ):
            wait_for_operands(lowering.units, [operand])  # once, and not in every trip

    def _arrives_with(self, product: Op, load: Op) -> bool:
        """Whether the first wait of the pipeline around the product covers that earlier copy."""
        loop, operand = self.loop_of[product], self.staged[self.unpipelined[load]]
        ahead = self.pipelines[loop][1] if loop in self.pipelines else []
        is_next = any(load in region.ops and loop in region.ops for region in self._regions)
        return is_next and operand.is_async and any(each.is_async for each in ahead)

    def wait_for(self, lowering: TileLowering, product: Op) -> dict[int, SharedTile]:
        """Waits for the product's staged operands, and gives them by side."""
        operands = {
            side: operand for side in range(2) if (operand := self.staged.get((product, side)))
        }
        units, late = lowering.units, [x for (op, _), x in self._borrowers.items() if op is product]
        wait_for_operands(units, late)  # for the buffers' last readers
        for operand in late:
            _fetch_now(lowering, operand)
        fresh = [
            operand
            for operand in operands.values()
            if self.loop_of[operand.load] is self.loop_of[product]
            and operand.load in self.unpipelined
        ]
        wait_for_operands(units, late + fresh)
        return {side: operand.tile(units, operand.stage) for side, operand in operands.items()}
