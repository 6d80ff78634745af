"""Privatisation: a cube gathers its atomics in a table in shared memory, and adds that at its end.

                                    table[:] = 0
atomic_add(counts, v, 1)    ->      atomic_add(table, v, 1), for all the cube's units
                                    atomic_add(counts, k, table[k]), for each k that was hit
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cubepy.analysis.reductions import identity
from cubepy.ir.nodes import Buffer, Const, Function, Op, Value, const, undefined
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.types import DType, u32, u64
from cubepy.mapping.groups import Groups, share_memory, shared_buffer
from cubepy.schedule.nests.atomics import counted_step


class _Table(NamedTuple):
    """Atomics with equal values of these share a table."""

    buffer: Buffer
    kind: str
    type: DType
    step: Const | None  # what each hit adds, if the table counts hits

    @classmethod
    def of(cls, op: Op) -> _Table:
        return cls(op.buffer, op.attrs["kind"], op.result.type, counted_step(op))

    @property
    def start(self) -> Const:
        return const(u32, 0) if self.step else identity(self.kind, self.type)


class Tables:
    """A cube's own copy of the first `size` items of each tensor that its atomics update."""

    def __init__(self, groups: Groups, size: int) -> None:
        self.groups, self.size = groups, size
        self.buffers: dict[_Table, Buffer] = {}

    def redirect(self, function: Function, atomics: Sequence[Op]) -> Function:
        for table in map(_Table.of, atomics):
            self.buffers.setdefault(table, shared_buffer("table", table.start.type, self.size))
        return _Redirector(function, set(atomics), self).run()

    def _own_items(self) -> Iterator[tuple[_Table, Buffer, Value]]:
        groups = self.groups
        for table, buffer in self.buffers.items():
            for first in range(0, self.size, groups.threads):
                yield table, buffer, groups.b.op("add", groups.thread, first)

    def clear(self) -> None:
        for table, buffer, index in self._own_items():
            self.groups.b.store(buffer, index, table.start)
        share_memory(self.groups.b)

    def flush(self) -> None:
        b = self.groups.b
        share_memory(b)
        for table, buffer, index in self._own_items():
            found = b.load(buffer, table.start.type, index)
            term = b.op("mul", b.cast(found, table.type), table.step) if table.step else found
            # An item that no unit reached may lie beyond the tensor.
            b.atomic(table.kind, table.buffer, index, term, mask=b.op("ne", found, table.start))


class _Redirector(Rewriter):
    """Items from `size` on are updated as written: strides can put a short tensor's anywhere."""

    def __init__(self, function: Function, atomics: set[Op], tables: Tables) -> None:
        super().__init__(function)
        self.atomics, self.tables = atomics, tables

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.atomics:
            return self.copy(op)
        b, table, (index, mask, term) = self.b, _Table.of(op), self.args(op)
        inside = b.op("lt", b.cast(index, u32 if op.buffer.small else u64), self.tables.size)

        def update(buffer: Buffer, value: Value) -> None:
            b.atomic(table.kind, buffer, index, value, mask=mask)

        b.if_(
            b.op("not", inside),
            lambda: update(op.buffer, term),
            lambda: update(self.tables.buffers[table], const(u32, 1) if table.step else term),
            rare=True,
        )
        return [undefined(op.result.type)]
