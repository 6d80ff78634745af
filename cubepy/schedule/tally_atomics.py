"""Gathers the atomics that many units aim at a few items, as in a histogram, in shared memory.

    atomic @counts, bin, 1, kind=add    ->    for many units: atomic @table, bin, 1, kind=add
                                              for each bin: atomic @counts, bin, table[bin]

Only the host knows how few the items are, so `launch.variants` asks for this kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.bounds import Box
from cubepy.analysis.reductions import identity
from cubepy.ir.builder import Builder
from cubepy.ir.facts import THREADS, Hint, Slot, Table
from cubepy.ir.nodes import Buffer, Const, Function, Op, Value, const, undefined
from cubepy.ir.notes import TALLY_ATOMICS, Declined, Note, Offer
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i64, u32, u64
from cubepy.mapping.groups import Groups, share_memory
from cubepy.schedule.combine_atomics import Deferrable
from cubepy.schedule.reblock import Reblocker
from cubepy.transforms.counted_loops import unroll_short_loops


class _Tally(NamedTuple):
    """Shared atomics are quickest on 32-bit integers, so other sums of a constant are counted."""

    buffer: Buffer
    kind: str
    type: DType
    step: Const | None  # what each hit adds, if the table counts hits

    @classmethod
    def of(cls, op: Op) -> _Tally:
        dtype, kind, term = op.result.type, op.attrs["kind"], op.args[2]
        quick = dtype.is_integer and dtype.bits == 32
        step = term if kind == "add" and isinstance(term, Const) and not quick else None
        return cls(op.buffer, kind, dtype, step)

    @property
    def start(self) -> Const:
        return const(u32, 0) if self.step else identity(self.kind, self.type)


def offer_to_tally(units: Function, target: Target, notes: list[Note]) -> Offer | None:
    """Takes what `independent_units` gives. The hint has the lengths of the atomics' tensors."""
    if not any(op.name == "atomic" for op in units.walk()) or not units.grid.small:
        return None
    units = unroll_short_loops(units)
    atomics = [op for op in units.walk() if op.name == "atomic"]
    box = Box.of_all_units(Builder(), units)
    if all(box.fixed(op.args[0]) for op in atomics):
        return None  # they are better combined
    if loop := next((op for op in units.walk() if op.name == "loop"), None):
        raise Declined("it is only for units without long loops", loop)
    deferrable = Deferrable(units)
    for op in atomics:
        deferrable.check(op)
        if _Tally.of(op).start.type.bits > 32 and not target.has("pointers"):
            raise Declined("on this device, values of 64 bits must be constant terms of a sum", op)
    positions = [op.buffer.argument for op in atomics if op.buffer.argument is not None]
    if len(positions) < len(atomics):
        return None

    def tally(table: Table) -> Function:
        tables = _Tables(units, table.size)
        if sum(buffer.bytes for buffer in tables.tables.values()) > target.shared_bytes:
            raise Declined("the tables would not fit in shared memory", atomics[0])
        function = Reblocker(units, tables, table.units).run(target)
        reason = f"each cube gathers its units' updates in a table of {table.size}"
        notes.extend(Note(TALLY_ATOMICS, True, reason, op.location) for op in atomics)
        return function

    lengths = tuple(Slot("length", i64, position) for position in dict.fromkeys(positions))
    return Offer(Hint(TALLY_ATOMICS, lengths), tally)


class _Tables(Rewriter):
    """Items from `size` on are updated as written: strides can put a short tensor's anywhere."""

    BYTES_IN_FLIGHT = 32

    def __init__(self, function: Function, size: int) -> None:
        super().__init__(function)
        self.size = size
        self.tables = {
            tally: Buffer("table", "shared", tally.start.type, size, alignment=8, written=True)
            for tally in (_Tally.of(op) for op in function.walk() if op.name == "atomic")
        }

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "atomic":
            return self.copy(op)
        b, tally, (index, mask, term) = self.b, _Tally.of(op), self.args(op)
        inside = b.op("lt", b.cast(index, u32 if op.buffer.small else u64), self.size)
        hit = const(u32, 1) if tally.step else term

        def update(buffer: Buffer, value: Value) -> None:
            b.atomic(tally.kind, buffer, index, value, mask=mask)

        table = self.tables[tally]
        b.if_(
            b.op("not", inside),
            lambda: update(op.buffer, term),
            lambda: update(table, hit),
            rare=True,
        )
        return [undefined(op.result.type)]

    def _own_items(self, b: Builder, cube: Groups) -> Iterator[tuple[_Tally, Buffer, Value]]:
        for tally, table in self.tables.items():
            for first in range(0, self.size, THREADS):
                yield tally, table, b.op("add", cube.thread, first)

    def start(self, b: Builder, cube: Groups) -> None:
        for tally, table, index in self._own_items(b, cube):
            b.store(table, index, tally.start)
        share_memory(b)

    def finish(self, b: Builder, cube: Groups) -> None:
        share_memory(b)
        for tally, table, index in self._own_items(b, cube):
            found = b.load(table, tally.start.type, index)
            term = b.op("mul", b.cast(found, tally.type), tally.step) if tally.step else found
            # An item that no unit reached may lie beyond the tensor.
            b.atomic(tally.kind, tally.buffer, index, term, mask=b.op("ne", found, tally.start))
