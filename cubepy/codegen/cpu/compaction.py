"""Counters from which a plane's lanes take tickets, and the stores to the places that those name.

The lanes that are on get consecutive tickets. So their items are moved together in a register, and
stored as one span, which is much quicker than a scatter.
"""

from __future__ import annotations

from cubepy.analysis.affine import Affine
from cubepy.codegen.abi import LaunchPlan
from cubepy.codegen.cpu.atomics import SimdAtomics
from cubepy.codegen.cpu.memory import Index
from cubepy.codegen.llvm.emitter import in_memory
from cubepy.codegen.llvm.writer import suffix, type_text
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Function, Op, Value
from cubepy.ir.target import Target
from cubepy.ir.types import BOOL, DType, i32, u32, u64, unsigned

_WORD = 32  # lanes whose votes are counted together
_COMPRESSED = 16  # lanes in a plane that one instruction can move together


class SimdCompaction(SimdAtomics):
    def __init__(self, function: Function, plan: LaunchPlan, target: Target) -> None:
        super().__init__(function, plan, target)
        self._steps: dict[Value, int] = {}  # by ticket: from one lane's to the next one's

    def _atomic(self, op: Op) -> None:
        if self._is_counter(op):
            self._count_lanes(op)
        else:
            super()._atomic(op)

    def _is_counter(self, op: Op) -> bool:
        """Whether each lane adds the same integer to the same item, and uses the old value."""
        dtype, adds = op.result.type, op.attrs["kind"] == "add" and op.buffer.space != "local"
        if not (adds and dtype.is_integer and dtype.bits >= 32 and 1 < self.width <= 2 * _WORD):
            return False
        return bool(self._uses[op.result]) and self.lanes.uniform(op.args[0], op.args[2])

    def _how_many(self, bits: str) -> str:
        word = unsigned(self.width)
        ones = self.arithmetic("count_ones", word, word, [bits])
        return self.arithmetic("cast", word, u32, [ones])

    def _count_lanes(self, op: Op) -> None:
        """One update for the plane. A lane's old value counts the lanes before it that are on."""
        dtype, width, mask = op.result.type, self.width, self.mask_with(op.args[1])
        bits = self.bits(mask)

        def total(count: str, term: str, lanes: int) -> str:
            count = self.arithmetic("cast", u32, dtype, [count], lanes)
            return self.arithmetic("mul", dtype, dtype, [count, term], lanes)

        first = self.variable(type_text(dtype))
        self.do(f"store {type_text(dtype)} 0, ptr {first}")
        with self.when(self.any(mask)):
            term = total(self._how_many(bits), self.get(op.args[2]), 0)
            old = self._update(op, self.get(op.args[0]), [term])
            self.do(f"store {type_text(dtype)} {old}, ptr {first}")
        start = self.splat(dtype, self.let(f"load {type_text(dtype)}, ptr {first}"))
        earlier = total(self._lanes_before(bits), self.vector(op.args[2]), width)
        self.values[op.result] = self.arithmetic("add", dtype, dtype, [start, earlier], width)
        self._steps[op.result] = integer(op.args[2]) or 0

    def _lanes_before(self, bits: str) -> str:
        """For each lane, how many of the bits below its own are set."""
        width, found = self.width, "zeroinitializer"
        bits = self.arithmetic("cast", unsigned(width), u64, [bits])
        for start in range(0, width, _WORD):
            word = self.arithmetic("cast", u64, u32, [self.let(f"lshr i64 {bits}, {start}")])
            below = (((1 << lane) - 1) >> start & u32.max for lane in range(width))
            masks = f"<{', '.join(f'i32 {mask}' for mask in below)}>"
            votes = self.arithmetic("and", u32, u32, [self.splat(u32, word), masks], width)
            ones = self.arithmetic("count_ones", u32, u32, [votes], width)
            found = self.arithmetic("add", u32, u32, [found, ones], width)
        return found

    def _likely_stride(self, index: Value) -> int:
        """From one lane that is on to the next, if tickets alone make the lanes' indexes differ."""
        varying = [(x, n) for x, n in Affine(32).of(index).terms if not self.lanes.uniform(x)]
        return sum(self._steps.get(x, 0) * n for x, n in varying) if len(varying) == 1 else 0

    def _compressed(self, dtype: DType, vector: str, mask: str) -> str:
        """As integers: LLVM aborts on some vectors of floats."""
        width, word = self.width, unsigned(dtype.bits)
        kind, name = (
            type_text(word, width),
            f"llvm.experimental.vector.compress.{suffix(word, width)}",
        )
        bits = self.arithmetic("bitcast", dtype, word, [vector], width)
        bits = self.call(
            kind, name, (kind, bits), (self.mask_kind, mask), (kind, "zeroinitializer")
        )
        return self.arithmetic("bitcast", word, dtype, [bits], width)

    def _store(self, op: Op) -> None:
        """Whether the indexes do follow one another is tested, since some lanes may have left."""
        dtype, word, width = op.moved[0].type, op.args[0].type, self.width
        plainly, is_global = super()._store, op.buffer.space == "global"
        # LLVM compresses more than a register through the stack, with a misaligned store.
        is_one_register = width == _COMPRESSED and dtype.bits == word.bits == 32
        can_compress = "avx512f" in self.features and is_one_register
        suits = self._steps and is_global and can_compress and not self.is_seldom
        stride = self._likely_stride(op.args[0]) if suits else 0
        if stride <= 0 or not (span := self._span(op, Index(word, "", stride))):
            plainly(op)
            return
        mask = self.mask_with(op.args[1]) or self.vector(TRUE)
        indexes = self._compressed(word, self.vector(op.args[0]), mask)
        index = Index(word, self.extract(word, indexes, "0"), stride)
        count = self.splat(i32, self._how_many(self.bits(mask)))
        first_few = self.arithmetic("lt", i32, BOOL, [self.ramp(i32, "0", 1), count], width)
        differ = self.arithmetic("ne", word, BOOL, [indexes, self.indexes(index)], width)

        def scattered() -> None:
            with self._without_copies(seldom=True):
                plainly(op)

        def together() -> None:
            items = [self._compressed(in_memory(dtype), self.vector(x), mask) for x in op.moved]
            self._store_span(op, index, span, items, first_few)

        self.either(self.any(self.both(first_few, differ)), scattered, together, rare=True)
