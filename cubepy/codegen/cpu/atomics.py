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
from cubepy.codegen.cpu.scatters import Copy, Places, SimdScatters
from cubepy.codegen.cpu.simd import Mask
from cubepy.codegen.llvm.writer import constant_text, number_text, suffix, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType
from cubepy.transforms.racing_stores import is_one_item

_TIGHT_LOOP = 60  # operations
_ADDRESSES = 8  # that registers can hold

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
        if self.width == 1 or self.is_seldom or len(batch) > 1:
            self._update_by_lane(batch)
            return
        (op,) = batch
        copy, mask = self._copies[_copy_key(op)], self.mask_with(op.args[1])
        places = self.places(copy, op, self._is_alone() if self._locks else "false")
        outside = self.any(self.both(mask, places.outside))
        is_row, is_slow = self.lanes.stride(op.args[0]) == 1, outside
        if is_row:
            is_slow = self.let(f"or i1 {is_slow}, {self._wraps(op, places)}")
        if mask and not (is_row and "avx512bw" in self.features):  # other masks are slow
            is_slow = self.let(f"select i1 {self.every(mask)}, i1 {is_slow}, i1 true")
            mask = None
        update = self._update_row if is_row else self._update_unrolled
        self.either(
            is_slow,
            lambda: self._update_by_lane(batch),
            lambda: update(op, places, mask),
            rare=True,
        )

    def _wraps(self, op: Op, places: Places) -> str:
        """Whether consecutive items fall at both ends of the copy's memory."""
        word, last = op.args[0].type, self.width - 1
        ends = [self.extract(word, places.offsets, str(n)) for n in (last, 0)]
        return self.arithmetic(
            "ne", word, BOOL, [self.arithmetic("sub", word, word, ends), str(last)]
        )

    def _place(self, op: Op, places: Places, offset: str) -> str:
        kind = type_text(op.args[0].type)
        return self.address(f"ptr {places.memory}", op.result.type, kind, offset)

    def _update_row(self, op: Op, places: Places, lanes: Mask) -> None:
        dtype, width = op.result.type, self.width
        kind, name = type_text(dtype, width), f"{suffix(dtype, width)}.p0"
        first = self._place(op, places, self.extract(op.args[0].type, places.offsets, "0"))
        items = f"ptr align {dtype.itemsize}", first.removeprefix("ptr ")
        mask = self.mask_kind, lanes or self.vector(TRUE)
        old = self.call(kind, f"llvm.masked.load.{name}", items, mask, (kind, "zeroinitializer"))
        new = self.combine(op.attrs["kind"], dtype, old, self.vector(op.args[2]), width)
        self.call("void", f"llvm.masked.store.{name}", (kind, new), items, mask)

    def _update_unrolled(self, op: Op, places: Places, _: Mask) -> None:
        """Addresses are fetched in groups, so that no load waits to learn where a store goes."""
        dtype, word = op.result.type, op.args[0].type
        offsets, terms = (
            self._lanes_of(word, places.offsets),
            self._lanes_of(dtype, self.vector(op.args[2])),
        )
        for first in range(0, self.width, _ADDRESSES):
            lanes = range(first, min(first + _ADDRESSES, self.width))
            items = [self._place(op, places, offsets(lane)) for lane in lanes]
            for lane, item in zip(lanes, items, strict=True):
                old = self.let(f"load {type_text(dtype)}, {item}")
                new = self.combine(op.attrs["kind"], dtype, old, terms(lane))
                self.do(f"store {type_text(dtype)} {new}, {item}")

    def _lanes_of(self, dtype: DType, vector: str) -> Callable[[int], str]:
        """Gives a lane's item through memory. Without `volatile`, LLVM would use slow shuffles."""
        kind, item = type_text(dtype, self.width), type_text(dtype)
        self.do(f"store volatile {kind} {vector}, {(array := f'ptr {self.variable(kind)}')}")
        return lambda lane: self.let(
            f"load volatile {item}, {self.address(array, dtype, 'i32', str(lane))}"
        )

    def _update_by_lane(self, batch: list[Op]) -> None:
        first, places = batch[0], [_base_and_offset(op.args[0]) for op in batch]
        copy, word = self._copies[_copy_key(first)], first.args[0].type
        if self.width == 1 or not self.at_hand(*(base for base, _ in places)):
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
