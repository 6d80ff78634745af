"""Atomics for a plane of lanes. Only those on global memory need atomic instructions.

Where the optimiser has marked one to `combine`, a thread adds into a private total, and applies
that to memory when the index changes or the thread ends.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cubepy.analysis.reductions import identity
from cubepy.analysis.uses import count_uses
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.memory import SimdMemory
from cubepy.codegen.cpu.planes import SimdPlanes
from cubepy.codegen.llvm.writer import constant_text, number_text, type_text
from cubepy.ir.nodes import Function, Op
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, unsigned

_SLOTS = 4096


class _Total(NamedTuple):
    """The variables in which a thread accumulates its updates to one item."""

    item: str  # the item's index, or `_no_index` while there is no update
    lanes: str


class _Table(NamedTuple):
    """The same for many items: a direct-mapped cache, keyed by the low bits of the index."""

    op: Op  # one of those that share it
    indexes: str
    totals: str


def _no_index(op: Op, lanes: int = 0) -> str:
    """An index that no item has. It is not -1, since a negative stride can give that."""
    return number_text(op.args[0].type, op.args[0].type.min, lanes)


def _table_key(op: Op) -> Hashable:
    return op.buffer, op.attrs["kind"], op.result.type, op.args[0].type


class SimdAtomics(SimdMemory, SimdPlanes):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        self._uses = count_uses(function)
        self._totals: dict[Op, _Total] = {}
        self._tables: dict[Hashable, _Table] = {}

    def _combines(self, op: Op) -> str | None:
        scope: str | None = op.attrs.get("combine")
        return None if scope is None or self._uses[op.result] else scope

    def prepare_atomics(self) -> None:
        for op in self.function.walk():
            if self._combines(op) != "thread" or self.lanes.uniform(op.args[0]):
                continue
            if (key := _table_key(op)) not in self._tables:
                word, dtype = op.args[0].type, op.result.type
                indexes, totals = (
                    f"ptr {self.allocate(_SLOTS * t.itemsize)}" for t in (word, dtype)
                )
                self._tables[key] = _Table(op, indexes, totals)
                kind, empty = type_text(word, self.width), _no_index(op, self.width)
                with self.counting("i32", "0", str(_SLOTS // self.width)) as (n, _):
                    place = self.let(f"getelementptr {kind}, {indexes}, i32 {n}")
                    self.do(f"store {kind} {empty}, ptr {place}, align 64")

    def _atomic(self, op: Op) -> None:
        kind, dtype = op.attrs["kind"], op.result.type
        if not (self._combines(op) and self.lanes.uniform(op.args[0])):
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
        dtype, kind, pointer = op.result.type, op.attrs["kind"], self.pointer(op, index)
        if op.buffer.space == "global":
            return self.atomic_instruction(op, pointer, operands, "")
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
                self.let(f"load {type_text(t)}, {self.address(f'ptr {x}', t, 'i32', lane)}")
                for t, x in [(index.type, indexes), *((dtype, x) for x in operands)]
            )
            if self._combines(op) == "thread":
                self._add_to_table(self._tables[_table_key(op)], at, values[0])
            else:
                place = self.address(f"ptr {results}", dtype, "i32", lane)
                self.do(f"store {type_text(dtype)} {self._update(op, at, values)}, {place}")
        self.fetch([(op.result, results)])

    def _defer(self, op: Op, index: str, terms: str) -> None:
        dtype, kind, word = op.result.type, self.kind(op.result), type_text(op.args[0].type)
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
            lanes = self.let(f"load {self.kind(op.result)}, ptr {total.lanes}")
            self._update(op, index, [self.reduce(op.attrs["kind"], op.result.type, lanes)])

    def _add_to_table(self, table: _Table, index: str, term: str) -> None:
        op, dtype, kind = table.op, table.op.result.type, table.op.attrs["kind"]
        word, item = type_text(op.args[0].type), type_text(dtype)
        slot = self.let(f"and {word} {index}, {_SLOTS - 1}")
        tag = self.address(table.indexes, op.args[0].type, word, slot)
        total = self.address(table.totals, dtype, word, slot)
        last = self.let(f"load {word}, {tag}")
        with self.when(self.let(f"icmp ne {word} {last}, {index}"), rare=True):
            with self.when(self.let(f"icmp ne {word} {last}, {_no_index(op)}")):
                self._update(op, last, [self.let(f"load {item}, {total}")])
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
                self._update(table.op, index, [self.let(f"load {type_text(dtype)}, {total}")])

    def flush_atomics(self) -> None:
        """Applies the private totals to memory."""
        for op, total in self._totals.items():
            self._flush(op, total)
        for table in self._tables.values():
            self._flush_table(table)
