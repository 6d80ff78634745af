"""Gathers the atomics that many units aim at a few items, as in a histogram, in shared memory.

    atomic @counts, bin, 1, kind=add    ->    for many units: atomic @table, bin, 1, kind=add
                                              for each bin: atomic @counts, bin, table[bin]

Only the host knows how few the items are, so `launch.variants` asks for this kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.ir.builder import Builder
from cubepy.ir.facts import SMALL_GRID, Grid, Hint, Slot
from cubepy.ir.nodes import TRUE, Buffer, Const, Function, Op, Value, const
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i64, u32, u64
from cubepy.passes.box import ANY_SPAN, Box
from cubepy.passes.combine_atomics import Deferrable
from cubepy.passes.counted_loops import unroll_short_loops
from cubepy.passes.dead_code import remove_dead_code
from cubepy.passes.groups import THREADS, share_memory
from cubepy.passes.logical import unflattened
from cubepy.passes.notes import TALLY_ATOMICS, Declined, Note
from cubepy.passes.reductions import identity
from cubepy.passes.units import Unit

_UNITS_FOR_AN_ITEM = 8  # in a cube, at least
_FEWEST_UNITS = 32  # of a thread


class _Tally(NamedTuple):
    """Devices are quick at shared atomics on 32-bit integers alone, so other types are counted."""

    buffer: Buffer
    kind: str
    type: DType
    step: Const | None  # what each hit adds, if the table counts hits

    @classmethod
    def of(cls, op: Op) -> _Tally:
        dtype, kind, term = op.result.type, op.attrs["kind"], op.args[2]
        if dtype.is_integer and dtype.bits == 32:
            return cls(op.buffer, kind, dtype, None)
        if kind == "add" and isinstance(term, Const):
            return cls(op.buffer, kind, dtype, term)
        raise Declined("it is only for 32-bit integers, and for sums of a constant", op)

    @property
    def start(self) -> Const:
        return const(u32, 0) if self.step else identity(self.kind, self.type)


def tally_hint(units: Function, notes: list[Note]) -> Hint | None:
    """Takes what `independent_units` gives. The hint has the lengths of the atomics' tensors."""
    if not any(op.name == "atomic" for op in units.walk()) or not units.grid.small:
        return None
    units = unroll_short_loops(units)
    atomics = [op for op in units.walk() if op.name == "atomic"]
    box = Box(Builder(), units.grid, units.body.ops, dict.fromkeys(range(3), ANY_SPAN))
    if all(box.fixed(op.args[0]) for op in atomics):
        return None  # they are better combined
    try:
        if loop := next((op for op in units.walk() if op.name == "loop"), None):
            raise Declined("it is only for units without long loops", loop)
        deferrable = Deferrable(units)
        for op in atomics:
            deferrable.check(op)
            _Tally.of(op)
    except Declined as declined:
        notes.append(declined.note(TALLY_ATOMICS))
        return None
    positions = [op.buffer.argument for op in atomics if op.buffer.argument is not None]
    lengths = tuple(Slot("length", i64, position) for position in dict.fromkeys(positions))
    return Hint(TALLY_ATOMICS, lengths) if len(positions) == len(atomics) else None


def tally_atomics(units: Function, size: int, target: Target, notes: list[Note]) -> Function:
    """For a kernel that has a hint. Items from `size` on are updated as written."""
    units, b = unroll_short_loops(units), Builder()
    atomics = [op for op in units.walk() if op.name == "atomic"]
    tables = {
        tally: Buffer("table", "shared", tally.start.type, size, alignment=4, written=True)
        for tally in map(_Tally.of, atomics)
    }
    if sum(table.bytes for table in tables.values()) > target.shared_bytes:
        raise Declined("the tables would not fit in shared memory", atomics[0])
    covers = max(_FEWEST_UNITS * THREADS, _UNITS_FOR_AN_ITEM * size)
    folded = SMALL_GRID // covers > target.max_count[0]
    grid = Grid((THREADS, 1, 1), 1, folded=folded, covers=(covers, 1, 1), flat=True)
    thread, cube = (b.position(grid, kind, 0) for kind in ("unit", "cube"))
    own = [b.op("add", thread, first) for first in range(0, size, THREADS)]

    def run_unit(number: Value, _: list[Value]) -> list[Value]:
        place = b.op(
            "add", b.op("add", b.op("mul", cube, covers), b.op("mul", number, THREADS)), thread
        )
        _Tallier(units, b, unflattened(b, units.grid, place), tables).run_here()
        return [TRUE]

    for tally, table in tables.items():
        for index in own:
            b.store(table, index, tally.start)
    share_memory(b)
    b.loop(const(i64, covers // THREADS), [], run_unit, units=True)
    share_memory(b)
    for tally, table in tables.items():
        for index in own:
            found = b.load(table, tally.start.type, index)
            term = b.op("mul", b.cast(found, tally.type), tally.step) if tally.step else found
            # An item that no unit reached may lie beyond the tensor.
            b.atomic(tally.kind, tally.buffer, index, term, mask=b.op("ne", found, tally.start))
    reason = f"each cube gathers {covers} units' updates in a table of {size}"
    notes += [Note(TALLY_ATOMICS, True, reason, op.location) for op in atomics]
    return remove_dead_code(dataclasses.replace(units, body=b.region, grid=grid))


class _Tallier(Unit):
    def __init__(
        self,
        function: Function,
        b: Builder,
        absolute: Sequence[Value],
        tables: dict[_Tally, Buffer],
    ) -> None:
        super().__init__(function, b, absolute)
        self.tables = tables

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "atomic":
            return super().visit(op)
        b, tally, (index, mask, term) = self.b, _Tally.of(op), self.args(op)
        table = self.tables[tally]
        # Strides can put an item of a short tensor anywhere.
        inside = b.op("lt", b.cast(index, u32 if op.buffer.small else u64), table.size or 0)
        hit = const(u32, 1) if tally.step else term
        b.atomic(tally.kind, table, index, hit, mask=b.op("and", mask, inside))
        return b.copy(op, [index, b.op("and", mask, b.op("not", inside)), term])
