"""Atomics for a plane of lanes. Only those on global memory take a lock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.llvm.simd_memory import SimdMemory
from cubepy.codegen.llvm.simd_planes import SimdPlanes, identity
from cubepy.codegen.llvm.spelling import number_text, type_text
from cubepy.ir.nodes import Function, Op
from cubepy.ir.types import BOOL, unsigned
from cubepy.passes.uses import count_uses


class _Total(NamedTuple):
    """The variables in which a thread gathers what it owes to one item."""

    index: str  # -1 while it owes nothing
    lanes: str


class SimdAtomics(SimdMemory, SimdPlanes):
    def __init__(self, function: Function, plan: LaunchPlan, width: int) -> None:
        super().__init__(function, plan, width)
        self._uses = count_uses(function)
        self._totals: dict[Op, _Total] = {}

    def _atomic(self, op: Op) -> None:
        kind, dtype = op.attrs["kind"], op.result.type
        one_item = self.lanes.uniform(op.args[0]) and op.buffer.space != "local"
        if not (op.attrs.get("combine") and one_item and not self._uses[op.result]):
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
        dtype, word, index = op.result.type, f"i{self.width}", self.index(op)
        indexes = self._spilled(type_text(index.type), self.indexes(index))
        operands = [self._spilled(type_text(dtype), self.vector(arg)) for arg in op.args[2:]]
        results, waiting = self._spilled(type_text(dtype), "zeroinitializer"), self.variable(word)
        self.do(f"store {word} {self.bits(self.mask_with(op.args[1]))}, ptr {waiting}")
        with self.forever() as end:
            bits = self.let(f"load {word}, ptr {waiting}")
            self.leave_unless(self.let(f"icmp ne {word} {bits}, 0"), end)
            lane = self.lowest_lane(bits)
            at, *values = (
                self.let(f"load {type_text(t)}, {self.address(f'ptr {x}', t, 'i32', lane)}")
                for t, x in [(index.type, indexes), *((dtype, x) for x in operands)]
            )
            old, place = self._update(op, at, values), f"ptr {results}"
            self.do(f"store {type_text(dtype)} {old}, {self.address(place, dtype, 'i32', lane)}")
            rest = self.let(f"and {word} {bits}, {self.let(f'add {word} {bits}, -1')}")
            self.do(f"store {word} {rest}, ptr {waiting}")
        self.fetch([(op.result, results)])

    def _spilled(self, item: str, vector: str) -> str:
        kind = f"<{self.width} x {item}>"
        self.do(f"store {kind} {vector}, ptr {(variable := self.variable(kind))}")
        return variable

    def _defer(self, op: Op, index: str, terms: str) -> None:
        dtype, kind, word = op.result.type, self.kind(op.result), type_text(op.args[0].type)
        neutral = number_text(dtype, identity(op.attrs["kind"], dtype), self.width)
        if op not in self._totals:
            self._totals[op] = new = _Total(self.variable(word), self.variable(kind))
            self.entry.append(f"store {word} -1, ptr {new.index}")
            self.entry.append(f"store {kind} {neutral}, ptr {new.lanes}")
        total = self._totals[op]
        last = self.let(f"load {word}, ptr {total.index}")
        with self.when(self.let(f"icmp ne {word} {last}, {index}"), rare=True):
            self._settle(op, total)
            self.do(f"store {word} {index}, ptr {total.index}")
            self.do(f"store {kind} {neutral}, ptr {total.lanes}")
        so_far = self.let(f"load {kind}, ptr {total.lanes}")
        more = self.combine(op.attrs["kind"], dtype, so_far, terms, self.width)
        self.do(f"store {kind} {more}, ptr {total.lanes}")

    def _settle(self, op: Op, total: _Total) -> None:
        word = type_text(op.args[0].type)
        index = self.let(f"load {word}, ptr {total.index}")
        with self.when(self.let(f"icmp sge {word} {index}, 0")):
            lanes = self.let(f"load {self.kind(op.result)}, ptr {total.lanes}")
            self._update(op, index, [self.reduce(op.attrs["kind"], op.result.type, lanes)])

    def settle_atomics(self) -> None:
        """Makes the updates that are still put off."""
        for op, total in self._totals.items():
            self._settle(op, total)
