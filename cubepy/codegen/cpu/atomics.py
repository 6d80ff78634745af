"""Atomics for a plane of lanes. Only those on global memory need atomic instructions.

Where the optimiser has marked one to `combine`, a thread adds into a private total, and applies
that to memory when the index changes or the thread ends. Where the index differs from unit to unit,
`scatters` keeps the totals. A thread that runs the whole launch updates memory directly.

Updates that follow one another, as those of a vector's elements do, share one loop over the lanes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import count_uses
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.scatters import Copy, SimdScatters
from cubepy.codegen.llvm.writer import constant_text, number_text, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import u32, unsigned
from cubepy.transforms.racing_stores import is_one_item

_TIGHT_LOOP = 60  # operations

_Update = Callable[[str, str], object]  # adds a term to the item at an index


class _Total(NamedTuple):
    """The variables in which a thread accumulates its updates to one item."""

    item: str  # the item's index, or `_no_index` while there is no update
    lanes: str


def _no_index(op: Op, lanes: int = 0) -> str:
    """An index that no item has. It is not -1, since a negative stride can give that."""
    return number_text(op.args[0].type, op.args[0].type.min, lanes)


def _copy_key(op: Op) -> Hashable:
    return op.buffer, op.attrs["kind"], op.result.type, op.args[0].type


def _base_and_offset(index: Value) -> tuple[Value, int]:
    add = index.made_by("add")
    offset = integer(add.args[1]) if add else None
    return (add.args[0], offset) if add and offset is not None else (index, 0)


class SimdAtomics(SimdScatters):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        self._uses = count_uses(function)
        self._alone: str | None = None  # what `_is_alone` gives, in a version that knows
        self._totals: dict[Op, _Total] = {}
        self._copies: dict[Hashable, Copy] = {}
        self._batches: dict[Op, list[Op]] = {}

    def _combines(self, op: Op) -> str | None:
        scope: str | None = op.attrs.get("combine")
        return None if scope is None or self._uses[op.result] else scope

    def _shares_item(self, op: Op) -> bool:
        """Whether neighbouring units update the same item."""
        return is_one_item(op.args[0]) if self.width == 1 else self.lanes.uniform(op.args[0])

    def _is_scatter(self, op: Op) -> bool:
        return self._combines(op) == "thread" and not self._shares_item(op)

    def prepare_atomics(self) -> None:
        for op in filter(self._is_scatter, self.function.walk()):
            if _copy_key(op) not in self._copies:
                is_unused = self._is_alone() if self._locks else "false"
                self._copies[_copy_key(op)] = self.new_copy(op, is_unused)

    def ops(self, ops: Sequence[Op]) -> None:
        batch: list[Op] = []
        for op in ops if self._copies else ():
            if self._is_scatter(op):
                if batch and (_copy_key(op), op.args[1]) != (
                    _copy_key(batch[0]),
                    batch[0].args[1],
                ):
                    batch = []
                batch.append(op)
                self._batches[op] = batch
            elif op.regions or not is_pure(op):
                batch = []
        super().ops(ops)

    def _is_alone(self) -> str:
        """Whether this call runs all the cubes of the launch."""
        cubes = self.let(f"mul i64 {self.let('mul i64 %count0, %count1')}, %count2")
        return self.let(f"icmp eq i64 {self.let('sub i64 %last, %first')}, {cubes}")

    def _loop(self, op: Op) -> None:
        """A tight loop of scattered updates gets a version for a thread that is alone."""
        inside = list(op.walk()) if self._locks and self._alone is None else []
        scatters = any(map(self._is_scatter, inside))
        if self.width > 1 or self.is_seldom or not scatters or len(inside) > _TIGHT_LOOP:
            super()._loop(op)
            return
        results, plain = self.variables(op.results), super()._loop

        def version(alone: str) -> None:
            self._alone = alone
            plain(op)
            self.assign(results, op.results)
            self._alone = None

        self.either(self._is_alone(), lambda: version("true"), lambda: version("false"))
        self.fetch(results)

    def _atomic(self, op: Op) -> None:
        kind, dtype = op.attrs["kind"], op.result.type
        if self._is_counter(op):
            self._count_lanes(op)
            return
        if self._is_scatter(op):
            if op is self._batches[op][-1]:
                self._update_batch(self._batches[op])
            return
        if not (self._combines(op) and self._shares_item(op)):
            self._lane_by_lane(op)
            return
        mask, index = self.mask_with(op.args[1]), self.get(op.args[0])
        with self.when(self.any(mask)):
            terms = self.padded(kind, dtype, self.vector(op.args[2]), mask)
            if op.attrs["combine"] == "thread":
                self._defer(op, index, terms)
            else:
                self._update(op, index, [self.reduce(kind, dtype, terms)])

    def _is_counter(self, op: Op) -> bool:
        """Whether each lane adds the same integer to the same item, and uses the old value."""
        dtype, adds = op.result.type, op.attrs["kind"] == "add" and op.buffer.space != "local"
        if not (adds and dtype.is_integer and 1 < self.width <= 32 <= dtype.bits):
            return False
        return bool(self._uses[op.result]) and self.lanes.uniform(op.args[0], op.args[2])

    def _count_lanes(self, op: Op) -> None:
        """One update for the plane. A lane's old value counts the lanes before it that are on."""
        dtype, width, mask = op.result.type, self.width, self.mask_with(op.args[1])
        bits = self.arithmetic("cast", unsigned(width), u32, [self.bits(mask)])

        def total(votes: str, term: str, lanes: int) -> str:
            ones = self.arithmetic("count_ones", u32, u32, [votes], lanes)
            ones = self.arithmetic("cast", u32, dtype, [ones], lanes)
            return self.arithmetic("mul", dtype, dtype, [ones, term], lanes)

        first = self.variable(type_text(dtype))
        self.do(f"store {type_text(dtype)} 0, ptr {first}")
        with self.when(self.any(mask)):
            old = self._update(op, self.get(op.args[0]), [total(bits, self.get(op.args[2]), 0)])
            self.do(f"store {type_text(dtype)} {old}, ptr {first}")
        before = f"<{', '.join(f'i32 {(1 << lane) - 1}' for lane in range(width))}>"
        votes = self.arithmetic("and", u32, u32, [self.splat(u32, bits), before], width)
        start = self.splat(dtype, self.let(f"load {type_text(dtype)}, ptr {first}"))
        earlier = total(votes, self.vector(op.args[2]), width)
        self.values[op.result] = self.arithmetic("add", dtype, dtype, [start, earlier], width)

    def _update(self, op: Op, index: str, operands: Sequence[str]) -> str:
        """One atomic on one item. Gives the old value."""
        if op.buffer.space == "global":
            return self.atomic_instruction(op, self.pointer(op, index), operands, "")
        return self._plain_update(op, index, operands)

    def _lane_by_lane(self, op: Op) -> None:
        dtype, index = op.result.type, self.index(op)
        indexes = self.spilled(type_text(index.type), self.indexes(index))
        operands = [self.spilled(type_text(dtype), self.vector(arg)) for arg in op.args[2:]]
        results = self.spilled(type_text(dtype), "zeroinitializer")
        with self.each_lane(self.mask_with(op.args[1])) as lane:
            at, *values = (
                self._item(t, f"ptr {x}", lane)
                for t, x in [(index.type, indexes), *((dtype, x) for x in operands)]
            )
            self._set_item(dtype, f"ptr {results}", lane, self._update(op, at, values))
        self.fetch([(op.result, results)])

    def _update_batch(self, batch: list[Op]) -> None:
        """Updates of one copy, under one mask, with nothing but arithmetic between them."""
        first, places = batch[0], [_base_and_offset(op.args[0]) for op in batch]
        copy, word = self._copies[_copy_key(first)], first.args[0].type
        if self.width == 1:
            places = [(op.args[0], 0) for op in batch]
        needed = dict.fromkeys([*(base for base, _ in places), *(op.args[2] for op in batch)])
        arrays = {x: f"ptr {self.spilled(type_text(x.type), self.vector(x))}" for x in needed}
        mask = self.mask_with(first.args[1])

        def for_each_term(update: _Update) -> None:
            with self.each_lane(mask) as lane:
                own = {x: self._item(x.type, array, lane) for x, array in arrays.items()}
                for op, (base, offset) in zip(batch, places, strict=True):
                    index = self.let(f"add {type_text(word)} {own[base]}, {offset}")
                    update(index, own[op.args[2]])

        def plainly() -> None:
            for_each_term(lambda index, term: self._plain_update(first, index, [term]))

        def with_others() -> None:
            for_each_term(functools.partial(self.add_to_copy, copy))

        if self._locks:
            self.either(self._alone or self._is_alone(), plainly, with_others)
        else:
            with_others()

    def _defer(self, op: Op, index: str, terms: str) -> None:
        dtype, word = op.result.type, type_text(op.args[0].type)
        kind = type_text(dtype, self.width)
        neutral = constant_text(identity(op.attrs["kind"], dtype), self.width)
        if op not in self._totals:
            self._totals[op] = new = _Total(self.variable(word), self.variable(kind))
            self.entry.append(f"store {word} {_no_index(op)}, ptr {new.item}")
            self.entry.append(f"store {kind} {neutral}, ptr {new.lanes}")
        total = self._totals[op]
        last = self.let(f"load {word}, ptr {total.item}")
        with self.when(self.let(f"icmp ne {word} {last}, {index}"), rare=True):
            self._flush(op, total)
            self.do(f"store {word} {index}, ptr {total.item}")
            self.do(f"store {kind} {neutral}, ptr {total.lanes}")
        so_far = self.let(f"load {kind}, ptr {total.lanes}")
        more = self.combine(op.attrs["kind"], dtype, so_far, terms, self.width)
        self.do(f"store {kind} {more}, ptr {total.lanes}")

    def _flush(self, op: Op, total: _Total) -> None:
        word = type_text(op.args[0].type)
        index = self.let(f"load {word}, ptr {total.item}")
        with self.when(self.let(f"icmp ne {word} {index}, {_no_index(op)}")):
            lanes = self.let(f"load {type_text(op.result.type, self.width)}, ptr {total.lanes}")
            term = self.reduce(op.attrs["kind"], op.result.type, lanes)
            self.shared_update(op, index, term)

    def flush_atomics(self) -> None:
        """Applies the private totals to memory."""
        for op, total in self._totals.items():
            self._flush(op, total)
        for copy in self._copies.values():
            self.apply_copy(copy)
