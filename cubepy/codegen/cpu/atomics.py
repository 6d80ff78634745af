"""Atomics for a plane of lanes. Only those on global memory need atomic instructions.

Where the optimiser has marked one to `combine`, a thread adds into a private total, and applies
that to memory when the index changes or the thread ends.

A scatter's totals are too many to apply with an atomic instruction each. Memory is divided into
stripes, each with a lock. A thread queues its totals by stripe, and applies a whole queue with
plain loads and stores under that lock. A thread that runs the whole launch needs none of this.

Updates that follow one another, as those of a vector's elements do, share one loop over the lanes.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import count_uses
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.memory import SimdMemory
from cubepy.codegen.cpu.planes import SimdPlanes
from cubepy.codegen.llvm.writer import constant_text, number_text, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import Function, Op, Value
from cubepy.ir.ops import is_pure
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i32, u32, unsigned
from cubepy.transforms.racing_stores import is_one_item

_SLOTS = 4096
_MOST_EVICTIONS = 256  # after these the table holds too few of the items, and terms go past it
_TIGHT_LOOP = 60  # operations
_MOST_INLINED = 8  # updates of one table; more of them call one copy of its code
_STRIPES = 64
_QUEUE_LENGTH = 112  # an odd number of cache lines, so that the queues do not crowd into few sets
_SPINS = 4096  # for a lock, before the thread supposes that the holder has lost its core
_BLOCK_BITS = 8  # of the address: blocks of this size belong to the stripes in turn
_GOLDEN_RATIO = 0x61C88647  # a multiplier that scatters neighbouring numbers
_LOCK_BYTES = 64  # each lock has a cache line to itself

_Update = Callable[[str, str], object]  # adds a term to the item at an index


class _Total(NamedTuple):
    """The variables in which a thread accumulates its updates to one item."""

    item: str  # the item's index, or `_no_index` while there is no update
    lanes: str


class _Queues(NamedTuple):
    """For each stripe, the totals that wait for its lock."""

    evictions: str  # a variable, which counts them
    lengths: str
    indexes: str
    terms: str


class _Table(NamedTuple):
    """The same for many items: a direct-mapped cache, keyed by the low bits of the index."""

    op: Op  # one of those that share it
    indexes: str
    totals: str
    queues: _Queues | None  # None if the launch has no locks


def _no_index(op: Op, lanes: int = 0) -> str:
    """An index that no item has. It is not -1, since a negative stride can give that."""
    return number_text(op.args[0].type, op.args[0].type.min, lanes)


def _table_key(op: Op) -> Hashable:
    return op.buffer, op.attrs["kind"], op.result.type, op.args[0].type


def _base_and_offset(index: Value) -> tuple[Value, int]:
    add = index.made_by("add")
    offset = integer(add.args[1]) if add else None
    return (add.args[0], offset) if add and offset is not None else (index, 0)


class SimdAtomics(SimdMemory, SimdPlanes):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        self._uses = count_uses(function)
        self._alone: str | None = None  # what `_is_alone` gives, in a version that knows
        self._totals: dict[Op, _Total] = {}
        self._tables: dict[Hashable, _Table] = {}
        self._outlined: dict[Hashable, _Update] = {}
        self._batches: dict[Op, list[Op]] = {}  # for each scatter, those that are emitted with it
        own = (buffer for buffer in function.buffers if buffer.argument is None)
        self._locks = next((self.bases[buffer] for buffer in own if buffer.name == "locks"), None)

    def _combines(self, op: Op) -> str | None:
        scope: str | None = op.attrs.get("combine")
        return None if scope is None or self._uses[op.result] else scope

    def _shares_item(self, op: Op) -> bool:
        """Whether neighbouring units update the same item."""
        return is_one_item(op.args[0]) if self.width == 1 else self.lanes.uniform(op.args[0])

    def _is_scatter(self, op: Op) -> bool:
        return self._combines(op) == "thread" and not self._shares_item(op)

    def prepare_atomics(self) -> None:
        scatters = list(filter(self._is_scatter, self.function.walk()))
        for op in scatters:
            if (key := _table_key(op)) not in self._tables:
                word, dtype = op.args[0].type, op.result.type
                indexes, totals = (
                    f"ptr {self.allocate(_SLOTS * t.itemsize)}" for t in (word, dtype)
                )
                self._tables[key] = _Table(op, indexes, totals, self._queues_for(op))
                kind, empty = type_text(word, self.width), _no_index(op, self.width)
                with self.counting("i32", "0", str(_SLOTS // self.width)) as (n, _):
                    place = self.let(f"getelementptr {kind}, {indexes}, i32 {n}")
                    self.do(f"store {kind} {empty}, ptr {place}, align 64")
        for key, count in Counter(map(_table_key, scatters)).items():
            if count > _MOST_INLINED:
                self._outlined[key] = self._outline(self._tables[key])

    def ops(self, ops: Sequence[Op]) -> None:
        batch: list[Op] = []
        for op in ops if self._tables else ():
            if self._is_scatter(op):
                if batch and (_table_key(op), op.args[1]) != (
                    _table_key(batch[0]),
                    batch[0].args[1],
                ):
                    batch = []
                batch.append(op)
                self._batches[op] = batch
            elif op.regions or not is_pure(op):
                batch = []
        super().ops(ops)

    def _outline(self, table: _Table) -> _Update:
        """Writes a function that takes a term while other threads run, and gives a call of it."""
        op, name = table.op, f"scatter{len(self._outlined)}"
        types = type_text(op.args[0].type), type_text(op.result.type)
        pointers = [self.base(op), table.indexes, table.totals]
        pointers += [str(self._locks), *table.queues] if table.queues else []
        outer, self.entry, self.lines = (self.entry, self.lines, self.block), [], []
        self._with_others(table, lambda update: update("%index", "%term"))
        body = "\n".join([*self.entry, *self.lines, "ret void"])
        self.entry, self.lines, self.block = outer

        def call(index: str, term: str) -> str:
            return f"void @{name}({', '.join(pointers)}, {types[0]} {index}, {types[1]} {term})"

        self.globals[f"define private {call('%index', '%term')} noinline {{\n{body}\n}}"] = None
        return lambda index, term: self.do(f"call {call(index, term)}")

    def _queues_for(self, op: Op) -> _Queues | None:
        if not self._locks:
            return None
        sizes = [4, *(_QUEUE_LENGTH * x.type.itemsize for x in (op.args[0], op.result))]
        arrays = (f"ptr {self.allocate(_STRIPES * size)}" for size in sizes)
        queues = _Queues(f"ptr {self.variable('i32')}", *arrays)
        self.do(f"store i32 0, {queues.evictions}")
        self.do(f"store <{_STRIPES} x i32> zeroinitializer, {queues.lengths}, align 64")
        return queues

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

    def _plain_update(self, op: Op, index: str, operands: Sequence[str]) -> str:
        dtype, kind, pointer = op.result.type, op.attrs["kind"], self.pointer(op, index)
        text = type_text(dtype)
        old = self.let(f"freeze {text} {self.let(f'load {text}, {pointer}')}")
        if kind == "cas":
            word = unsigned(dtype.bits)
            sides = [self.arithmetic("bitcast", dtype, word, [x]) for x in (old, operands[0])]
            same = self.arithmetic("eq", word, BOOL, sides)
            new = self.arithmetic("select", dtype, dtype, [same, operands[1], old])
        elif kind in ("load", "swap"):
            new = [old, *operands][-1]
        else:
            new = self.combine(kind, dtype, old, operands[0])
        self.do(f"store {text} {new}, {pointer}")
        return old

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
        """Updates of one table, under one mask, with nothing but arithmetic between them."""
        first, places = batch[0], [_base_and_offset(op.args[0]) for op in batch]
        table, word = self._tables[key := _table_key(first)], first.args[0].type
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
            if key in self._outlined:
                for_each_term(self._outlined[key])
            else:
                self._with_others(table, for_each_term)

        if table.queues:
            self.either(self._alone or self._is_alone(), plainly, with_others)
        else:
            with_others()

    def _with_others(self, table: _Table, for_each_term: Callable[[_Update], object]) -> None:
        def to_table() -> None:
            for_each_term(functools.partial(self._add_to_table, table))

        def to_queues() -> None:
            for_each_term(functools.partial(self._hand_in, table))

        if table.queues:
            evictions = self.let(f"load i32, {table.queues.evictions}")
            is_few = self.let(f"icmp ult i32 {evictions}, {_MOST_EVICTIONS}")
            self.either(is_few, to_table, to_queues)
        else:
            to_table()

    def _item(self, dtype: DType, array: str, place: str) -> str:
        return self.let(f"load {type_text(dtype)}, {self.address(array, dtype, 'i32', place)}")

    def _set_item(self, dtype: DType, array: str, place: str, value: str) -> None:
        self.do(f"store {type_text(dtype)} {value}, {self.address(array, dtype, 'i32', place)}")

    def _stripe(self, op: Op, index: str) -> str:
        """By its address, so that tensors which overlap agree on it."""
        address = self.let(f"ptrtoint {self.pointer(op, index)} to i32")
        return self.let(f"and i32 {self.let(f'lshr i32 {address}, {_BLOCK_BITS}')}, {_STRIPES - 1}")

    @contextmanager
    def _holding(self, stripe: str) -> Iterator[None]:
        lock = f"ptr {self.let(f'getelementptr [{_LOCK_BYTES} x i8], {self._locks}, i32 {stripe}')}"
        with self.forever() as held:
            was = self.let(f"atomicrmw xchg {lock}, i32 1 acquire, align 4")
            self.leave_unless(self.let(f"icmp ne i32 {was}, 0"), held, rare=True)
            with self.counting("i64", "0", None) as (spins, free):
                now = self.let(f"load atomic i32, {lock} monotonic, align 4")
                self.leave_unless(self.let(f"icmp ne i32 {now}, 0"), free)
                if hasattr(os, "sched_yield"):
                    with self.when(self.let(f"icmp ugt i64 {spins}, {_SPINS}")):
                        self.call("i32", "sched_yield")
        yield
        self.do(f"store atomic i32 0, {lock} release, align 4")

    def _hand_in(self, table: _Table, index: str, term: str) -> None:
        """Takes a term that has left the table, or has gone past it."""
        op, queues = table.op, table.queues
        if queues is None:
            self._update(op, index, [term])
            return
        stripe = self._stripe(op, index)
        length = self._item(i32, queues.lengths, stripe)
        place = self.let(f"add i32 {self.let(f'mul i32 {stripe}, {_QUEUE_LENGTH}')}, {length}")
        self._set_item(op.args[0].type, queues.indexes, place, index)
        self._set_item(op.result.type, queues.terms, place, term)
        self._set_item(i32, queues.lengths, stripe, self.let(f"add i32 {length}, 1"))
        with self.when(self.let(f"icmp eq i32 {length}, {_QUEUE_LENGTH - 1}"), rare=True):
            self._apply_queue(op, queues, stripe)

    def _apply_queue(self, op: Op, queues: _Queues, stripe: str) -> None:
        first = self.let(f"mul i32 {stripe}, {_QUEUE_LENGTH}")
        last = self.let(f"add i32 {first}, {self._item(i32, queues.lengths, stripe)}")
        with self._holding(stripe), self.counting("i32", first, last) as (place, _):
            index = self._item(op.args[0].type, queues.indexes, place)
            self._plain_update(op, index, [self._item(op.result.type, queues.terms, place)])
        self._set_item(i32, queues.lengths, stripe, "0")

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
            if not self._locks:
                self._update(op, index, [term])
                return
            with self._holding(self._stripe(op, index)):  # a queue's updates are not atomic
                self._plain_update(op, index, [term])

    def _add_to_table(self, table: _Table, index: str, term: str) -> None:
        op, dtype, kind = table.op, table.op.result.type, table.op.attrs["kind"]
        word, item = type_text(op.args[0].type), type_text(dtype)
        slot = self.let(f"and {word} {index}, {_SLOTS - 1}")
        tag = self.address(table.indexes, op.args[0].type, word, slot)
        total = self.address(table.totals, dtype, word, slot)
        last = self.let(f"load {word}, {tag}")
        with self.when(self.let(f"icmp ne {word} {last}, {index}"), rare=True):
            with self.when(self.let(f"icmp ne {word} {last}, {_no_index(op)}")):
                self._hand_in(table, last, self.let(f"load {item}, {total}"))
                if table.queues:
                    evictions = self.let(f"load i32, {table.queues.evictions}")
                    more = self.let(f"add i32 {evictions}, 1")
                    self.do(f"store i32 {more}, {table.queues.evictions}")
            self.do(f"store {word} {index}, {tag}")
            self.do(f"store {item} {constant_text(identity(kind, dtype))}, {total}")
        more = self.combine(kind, dtype, self.let(f"load {item}, {total}"), term)
        self.do(f"store {item} {more}, {total}")

    def _flush_table(self, table: _Table) -> None:
        word, dtype, width = table.op.args[0].type, table.op.result.type, self.width
        with self.counting("i32", "0", str(_SLOTS // width)) as (n, _):
            first = self.let(f"mul i32 {n}, {width}")
            tags = self.address(table.indexes, word, "i32", first)
            indexes = self.let(f"load {type_text(word, width)}, {tags}, align 64")
            taken = self.arithmetic("ne", word, BOOL, [indexes, _no_index(table.op, width)], width)
            with self.each_lane(taken) as lane:
                index = self.let(f"load {type_text(word)}, {self.address(tags, word, 'i32', lane)}")
                total = self.address(
                    table.totals, dtype, "i32", self.let(f"add i32 {first}, {lane}")
                )
                self._hand_in(table, index, self.let(f"load {type_text(dtype)}, {total}"))
        if table.queues:
            self._apply_queues(table.op, table.queues)

    def _apply_queues(self, op: Op, queues: _Queues) -> None:
        """Threads start at different stripes, or they would all wait behind the slowest."""
        mixed = self.let(f"mul i32 {self.let('trunc i64 %first to i32')}, {_GOLDEN_RATIO}")
        start = self.let(f"lshr i32 {mixed}, 16")
        with self.counting("i32", "0", str(_STRIPES)) as (n, _):
            stripe = self.let(f"and i32 {self.let(f'add i32 {start}, {n}')}, {_STRIPES - 1}")
            with self.when(self.let(f"icmp ne i32 {self._item(i32, queues.lengths, stripe)}, 0")):
                self._apply_queue(op, queues, stripe)

    def flush_atomics(self) -> None:
        """Applies the private totals to memory."""
        for op, total in self._totals.items():
            self._flush(op, total)
        for table in self._tables.values():
            self._flush_table(table)
